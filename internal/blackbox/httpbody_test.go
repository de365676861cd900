package blackbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestBodyIsReplayed(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for name, newBody := range testutil.RewindableBodies {
			for _, size := range []int{1, 20 << 10, 64 << 10} {
				received, content := make(chan string, 2), testutil.GenerateRandomString(size)
				s := p.Serve(t, testutil.NewRecordingHandler(received, 503), testutil.NewRecordingHandler(received, 200))
				require.Equal(t, 200, testutil.Do(testutil.NewFastTransport(s.Pool), newBody(t, "PUT", s.URL, content)).Status, name)
				for range 2 {
					assert.True(t, content == <-received, "%s of %d", name, size)
				}
			}
		}
	})
}

// countReads returns a Base that adds to count the request bytes that pass through
// Read. The bytes that sendfile transfers are not counted.
func countReads(base http.RoundTripper, count *atomic.Int64) testutil.RoundTripFunc {
	return func(req *http.Request) (*http.Response, error) {
		body, counted := req.Body, *req
		counted.Body = struct {
			io.Reader
			io.Closer
			syscall.Conn
		}{testutil.ReaderFunc(func(p []byte) (int, error) {
			n, err := body.Read(p)
			count.Add(int64(n))
			return n, err
		}), body, body.(syscall.Conn)}
		return base.RoundTrip(&counted)
	}
}

func TestFileIsReplayedFromItsOffset(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for _, isPlain := range []bool{true, false} {
			received, content := make(chan string, 2), testutil.GenerateRandomString(300<<10)
			s := p.Serve(t, testutil.NewRecordingHandler(received, 503), testutil.NewRecordingHandler(received, 200))
			file, size := testutil.OpenTempFile(t, content, 100), len(content)-100
			req := testutil.WithContentLength(testutil.NewRequest(t.Context(), "PUT", s.URL, file), size)
			if isPlain {
				req.Body = file.File
			}
			var bytesRead atomic.Int64
			require.Equal(t, 200, testutil.Do(testutil.NewFastTransport(countReads(s.Pool, &bytesRead)), req).Status)
			for range 2 {
				assert.True(t, content[100:] == <-received)
			}
			assert.Eventually(t, func() bool { _, err := file.Stat(); return err != nil }, 5*time.Second, time.Millisecond, "the file is closed")
			switch {
			case !isPlain:
				assert.EqualValues(t, 3*size, file.BytesRead.Load(), "two attempts and one verification call the overridden Read")
				assert.EqualValues(t, 1, file.Closes.Load())
			case p == "HTTP2":
				assert.EqualValues(t, 2*size, bytesRead.Load())
			case runtime.GOOS == "linux":
				assert.Less(t, bytesRead.Load(), int64(16<<10), "sendfile transfers the rest")
			}
		}
	})
}

func TestRetryAfterResponseDuringUpload(t *testing.T) {
	content := testutil.GenerateRandomString(8 << 20)
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for _, name := range []string{"buffer", "file", "seeker of unknown length"} {
			for _, errorBody := range []string{"", testutil.GenerateRandomString(100 << 10)} {
				received := make(chan string, 1)
				s := p.Serve(t, testutil.NewStatusHandler(503, errorBody), testutil.NewRecordingHandler(received, 200))
				require.Equal(t, 200, testutil.Do(testutil.NewFastTransport(s.Pool), testutil.RewindableBodies[name](t, "PUT", s.URL, content)).Status, name)
				assert.True(t, content == <-received, name)
			}
		}
	})
}

// The OpenAI SDK's GetBody for a *bytes.Reader rewinds the same reader.
func TestGetBodyThatRewindsSharedReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := strings.NewReader("0123456789")
		lock := make(chan struct{}, 1) // orders the reads for the race detector
		body := testutil.TrackBody(testutil.ReaderFunc(func(p []byte) (int, error) {
			lock <- struct{}{}
			defer func() { <-lock }()
			return source.Read(p)
		}))
		req := testutil.NewRequest(t.Context(), "PUT", testutil.URL, body)
		req.GetBody = func() (io.ReadCloser, error) {
			lock <- struct{}{}
			defer func() { <-lock }()
			_, err := source.Seek(0, io.SeekStart)
			return body, err
		}
		second := testutil.NewScriptedTransport(t, testutil.Respond(200))
		r := testutil.Do(testutil.NewFastTransport(testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			if req.Header.Get("Retry-Attempt") != "" {
				return testutil.Delay(2*time.Millisecond, second.RoundTrip)(req)
			}
			time.AfterFunc(time.Millisecond, func() { _, _ = req.Body.Read(make([]byte, 4)) })
			return testutil.Respond(503)(req)
		})), req)
		require.Equal(t, 200, r.Status)
		assert.Equal(t, "0123456789", second.Requests[0].Body)
	})
}

func TestStreamIsSentOnce(t *testing.T) {
	content := testutil.GenerateRandomString(64<<10 + 1)
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		newPipe := func() io.Reader {
			pr, pw, err := os.Pipe()
			require.NoError(t, err)
			go func() {
				_, _ = io.WriteString(pw, content)
				_ = pw.Close()
			}()
			return pr
		}
		for _, size := range []int{0, -1, len(content)} {
			for _, body := range []io.Reader{testutil.TrackBody(strings.NewReader(content)), newPipe()} {
				received := make(chan string, 4)
				s := p.Serve(t, testutil.NewRecordingHandler(received, 503))
				r := testutil.DoWithEvents(testutil.NewFastTransport(s.Pool), testutil.WithContentLength(testutil.NewRequest(t.Context(), "PUT", s.URL, body), size))
				assert.Equal(t, 503, r.Status)
				assert.Equal(t, httpretry.ReasonBodyGone, r.StopEvent().Reason)
				require.Len(t, received, 1)
				assert.True(t, content == <-received)
			}
		}
	})
}

func TestDeviceIsNotRewound(t *testing.T) {
	device, err := os.Open(os.DevNull)
	require.NoError(t, err)
	defer device.Close()
	synctest.Test(t, func(t *testing.T) {
		tr := testutil.NewFastTransport(testutil.NewScriptedTransport(t, testutil.Respond(503)))
		tr.Policy.MaxBodyCopy = httpretry.Off
		r := testutil.DoWithEvents(tr, testutil.NewRequest(t.Context(), "PUT", testutil.URL, device))
		assert.Equal(t, httpretry.ReasonBodyGone, r.StopEvent().Reason)
	})
}

func TestMaxBodyCopy(t *testing.T) {
	for _, c := range []struct {
		limit            int64
		size, attempts   int
		hasContentLength bool
	}{
		{1 << 20, 1 << 20, 4, true}, {10, 11, 1, true}, {httpretry.Off, 1, 1, true},
		{1 << 20, 1 << 20, 4, false}, {10, 11, 1, false}, {0, 2, 4, false}, {0, 64<<10 + 1, 1, false},
	} {
		testutil.RunSynctest(t, fmt.Sprint(c), func(t *testing.T) {
			base, content := testutil.NewScriptedTransport(t, testutil.Respond(500)), testutil.GenerateRandomString(c.size)
			req := testutil.RewindableBodies["small stream"](t, "PUT", testutil.URL, content)
			if !c.hasContentLength {
				req.ContentLength = 0
			}
			testutil.Do(&httpretry.Transport{Base: base, Policy: httpretry.Policy{MaxBodyCopy: c.limit}}, req)
			require.Equal(t, c.attempts, base.RequestCount())
			for _, req := range base.Requests {
				assert.True(t, content == req.Body)
				assert.Nil(t, req.GetBody)
			}
		})
	}
}

func TestLargeStreamUsesConstantMemory(t *testing.T) {
	const size = 256 << 20
	for _, status := range []int{200, 503} {
		var received atomic.Int64
		s := testutil.Protocol("HTTP1").Serve(t, func(w http.ResponseWriter, r *http.Request) {
			n, _ := io.CopyBuffer(struct{ io.Writer }{io.Discard}, r.Body, make([]byte, 1<<20))
			received.Add(n)
			w.WriteHeader(status)
		})
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		req := testutil.NewRequest(t.Context(), "PUT", s.URL, io.LimitReader(testutil.InfiniteReader, size))
		req.ContentLength = size
		assert.Equal(t, status, testutil.Do(testutil.NewFastTransport(s.Pool), req).Status)
		runtime.ReadMemStats(&after)
		assert.EqualValues(t, int64(size), received.Load())
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(8<<20))
	}
}

func TestCancellationInterruptsStalledBody(t *testing.T) {
	for _, d := range []time.Duration{100 * time.Millisecond, time.Minute} {
		testutil.RunSynctest(t, d.String(), func(t *testing.T) {
			pr, _ := io.Pipe()
			body := testutil.TrackBody(pr)
			r := testutil.Do(&httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(200))}, testutil.WithContentLength(testutil.NewRequest(testutil.CancelAfter(t, d), "PUT", testutil.URL, body), 20<<10))
			assert.Equal(t, context.Canceled, r.Err)
			assert.InDelta(t, d, r.Elapsed, float64(time.Millisecond))
			assert.EqualValues(t, 1, body.Closes.Load())
		})
	}
}

func TestStalledSeekerIsInterrupted(t *testing.T) {
	pr, _ := io.Pipe()
	s := testutil.Protocol("HTTP2").Serve(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	body := testutil.TrackBody(pr)
	r := testutil.DoWithEvents(testutil.NewFastTransport(s.Pool), testutil.NewRequest(testutil.WithTimeout(t, time.Minute), "PUT", s.URL, testutil.Seekable{Reader: body, Seeker: strings.NewReader(""), Closer: body}))
	require.Error(t, r.Err)
	assert.NotEqual(t, httpretry.ReasonCanceled, r.StopEvent().Reason)
	assert.EqualValues(t, 1, body.Closes.Load())
}

func TestPipeWhoseWriterWaitsForTheResponse(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for _, size := range []int{-1, len("hello again")} {
			s := p.Serve(t, func(w http.ResponseWriter, r *http.Request) {
				control := http.NewResponseController(w)
				assert.NoError(t, errors.Join(control.EnableFullDuplex(), control.Flush()))
				_, _ = io.Copy(w, r.Body)
			})
			pr, pw := io.Pipe()
			responded := make(chan struct{})
			go func() {
				_, _ = io.WriteString(pw, "hello")
				<-responded
				_, _ = io.WriteString(pw, " again")
				_ = pw.Close()
			}()
			resp, err := testutil.NewFastTransport(s.Pool).RoundTrip(testutil.WithContentLength(testutil.NewRequest(testutil.WithTimeout(t, time.Minute), "PUT", s.URL, pr), size))
			require.NoError(t, err)
			close(responded)
			echo, err := io.ReadAll(resp.Body)
			require.NoError(t, errors.Join(err, resp.Body.Close()))
			assert.Equal(t, "hello again", string(echo))
		}
	})
}

func TestExpectContinue(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for _, body := range []io.Reader{testutil.TrackBody(strings.NewReader("payload")), strings.NewReader("payload")} {
			received := make(chan string, 1)
			s := p.Serve(t, testutil.NewStatusHandler(503, ""), testutil.NewRecordingHandler(received, 200))
			s.Pool.ExpectContinueTimeout = time.Minute
			tr := testutil.NewFastTransport(testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				assert.Equal(t, "100-continue", req.Header.Get("Expect"))
				return s.Pool.RoundTrip(req)
			}))
			tr.Policy.MaxBodyCopy = httpretry.Off
			require.Equal(t, 200, testutil.Do(tr, testutil.WithContentLength(testutil.NewRequest(t.Context(), "PUT", s.URL, body, "Expect", "100-continue"), 7)).Status, "nothing is read ahead")
			assert.Equal(t, "payload", <-received)
		}
	})
}

func TestBodyThatFailsIsNotRetried(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		s := p.Serve(t, testutil.NewRecordingHandler(make(chan string, 100), 503))
		for _, size := range []int{-1, 20 << 10, 1 << 20} {
			for _, kind := range []string{"stream", "seeker", "GetBody", "wrapped after NewRequest"} {
				for _, readErr := range []error{testutil.ErrInjected, &net.OpError{Op: "read", Err: testutil.ErrInjected}, &net.OpError{Op: "dial", Err: testutil.ErrInjected}} {
					newBody := func() (io.ReadCloser, error) {
						return testutil.TrackBody(io.MultiReader(strings.NewReader(testutil.GenerateRandomString(10<<10)), iotest.ErrReader(readErr))), nil
					}
					body, _ := newBody()
					req := testutil.WithContentLength(testutil.NewRequest(t.Context(), map[bool]string{true: "POST", false: "PUT"}[size < 0], s.URL, body), size)
					switch kind {
					case "seeker":
						req.Body = testutil.Seekable{Reader: body, Seeker: strings.NewReader(""), Closer: body}
					case "GetBody":
						req.GetBody = newBody
					case "wrapped after NewRequest":
						req.GetBody = testutil.NewRequest(t.Context(), "PUT", s.URL, strings.NewReader("x")).GetBody
					}
					tr := testutil.NewFastTransport(s.Pool)
					tr.Breaker = &httpretry.Breaker{Failures: 1}
					r := testutil.DoWithEvents(tr, req)
					assert.ErrorIs(t, r.Err, testutil.ErrInjected, "%s of %d", kind, size)
					assert.LessOrEqual(t, r.StopEvent().Attempt, 1, "%s of %d", kind, size)
					assert.False(t, tr.Health(req).Open, "%s of %d", kind, size)
				}
			}
		}
	})
}

type failAfterFirstSeek struct{ used bool }

func (s *failAfterFirstSeek) Seek(int64, int) (int64, error) {
	if s.used {
		return 0, testutil.ErrInjected
	}
	s.used = true
	return 0, nil
}

func TestFailedRewindReturnsLastResponse(t *testing.T) {
	for _, kind := range []string{"GetBody", "Seek"} {
		testutil.RunSynctest(t, kind, func(t *testing.T) {
			body := testutil.TrackBody(strings.NewReader("payload"))
			req := testutil.NewRequest(t.Context(), "PUT", testutil.URL, testutil.Seekable{Reader: body, Seeker: &failAfterFirstSeek{}, Closer: body})
			if kind == "GetBody" {
				req.GetBody = func() (io.ReadCloser, error) { return nil, testutil.ErrInjected }
			}
			r := testutil.DoWithEvents(&httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(503))}, req)
			assert.Equal(t, "Service Unavailable", r.Body)
			assert.Same(t, testutil.ErrInjected, r.StopEvent().Err)
			assert.Equal(t, 1, r.StopEvent().Attempt)
			assert.EqualValues(t, 1, body.Closes.Load())
		})
	}
}

func TestWireFormatMatchesBaseTransport(t *testing.T) {
	newTrailerRequest := func(url string) *http.Request {
		req := testutil.NewRequest(t.Context(), "PUT", url, nil)
		req.Trailer = http.Header{"Checksum": nil}
		req.GetBody = func() (io.ReadCloser, error) {
			req.Trailer["Checksum"] = nil
			return testutil.TrackBody(io.MultiReader(strings.NewReader("payload"), testutil.ReaderFunc(func([]byte) (int, error) {
				req.Trailer.Set("Checksum", "abc")
				return 0, io.EOF
			}))), nil
		}
		req.Body, _ = req.GetBody()
		return req
	}
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for expected, newRequest := range map[string]func(string) *http.Request{
			`"" 0`:           func(url string) *http.Request { return testutil.NewRequest(t.Context(), "PUT", url, nil) },
			`0 []`:           func(url string) *http.Request { return testutil.NewRequest(t.Context(), "PUT", url, http.NoBody) },
			`Checksum:[abc]`: newTrailerRequest,
		} {
			wire := make(chan string, 5)
			s := p.Serve(t, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				r.Header.Del("Retry-Attempt")
				wire <- fmt.Sprintf("%q %d %v %v %v", body, r.ContentLength, r.TransferEncoding, r.Header, r.Trailer)
				w.WriteHeader(503)
			})
			testutil.Do(s.Pool, newRequest(s.URL))
			testutil.Do(testutil.NewMaxAttemptsTransport(s.Pool, 2), newRequest(s.URL))
			require.Len(t, wire, 3)
			baseline := <-wire
			assert.Contains(t, baseline, expected)
			for range 2 {
				assert.Equal(t, baseline, <-wire)
			}
		}
	})
}

func TestEarlierAttemptCannotReadRewoundBody(t *testing.T) {
	var first io.Reader
	r := testutil.Do(testutil.NewFastTransport(testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
		if first == nil {
			first = req.Body
			return testutil.Respond(503)(req)
		}
		_, err := first.Read(make([]byte, 4))
		assert.Error(t, err)
		return testutil.RespondWithBody(200, req.Body)(req)
	})), testutil.RewindableBodies["file"](t, "PUT", testutil.URL, "0123456789"))
	assert.Equal(t, "0123456789", r.Body)
}

func TestSharedSlowReaderIsSentCompletely(t *testing.T) {
	content := testutil.GenerateRandomString(3 << 20)
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for range 5 {
			received := make(chan string, 1)
			s := p.Serve(t, testutil.NewStatusHandler(503, testutil.GenerateRandomString(100<<10)), testutil.NewRecordingHandler(received, 200))
			source := strings.NewReader(content)
			slow := testutil.ReaderFunc(func(p []byte) (int, error) {
				for range 200 {
					runtime.Gosched()
				}
				return source.Read(p)
			})
			req := testutil.NewRequest(t.Context(), "PUT", s.URL, slow)
			req.GetBody = func() (io.ReadCloser, error) {
				_, err := source.Seek(0, io.SeekStart)
				return io.NopCloser(slow), err
			}
			require.Equal(t, 200, testutil.Do(testutil.NewFastTransport(s.Pool), req).Status)
			assert.True(t, content == <-received)
		}
	})
}

func TestUnreadStreamIsRetried(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		received, closedAddr := make(chan string, 1), testutil.FindClosedPort(t)
		s := p.Serve(t, testutil.NewRecordingHandler(received, 200))
		var dials atomic.Int32
		s.Pool.DialContext = func(_ context.Context, network, addr string) (net.Conn, error) {
			if dials.Add(1) < 3 {
				addr = closedAddr
			}
			return net.Dial(network, addr)
		}
		pr, pw := io.Pipe()
		go func() {
			_, err := io.WriteString(pw, "charge")
			pw.CloseWithError(err)
		}()
		require.Equal(t, 200, testutil.Do(testutil.NewFastTransport(s.Pool), testutil.NewRequest(t.Context(), "POST", s.URL, pr)).Status)
		assert.Equal(t, "charge", <-received)
	})
}

func TestDuplexStreamIsNotDelayed(t *testing.T) {
	for _, size := range []int{-1, 100} {
		testutil.RunSynctest(t, fmt.Sprint(size), func(t *testing.T) {
			pr, pw := io.Pipe()
			var sent io.Closer
			r := testutil.Do(testutil.NewFastTransport(testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				sent = req.Body
				go func() { _, _ = io.ReadAll(req.Body) }()
				return testutil.Respond(200)(req)
			})), testutil.WithContentLength(testutil.NewRequest(t.Context(), "POST", testutil.URL, pr), size))
			assert.Zero(t, r.Elapsed)

			_, err := io.WriteString(pw, "still open")
			require.NoError(t, err)
			synctest.Wait()
			require.NoError(t, sent.Close())
			_, err = io.WriteString(pw, "x")
			assert.ErrorIs(t, err, io.ErrClosedPipe, "Close interrupts the blocked Read at once")
		})
	}
}

func TestFileWithOneAttempt(t *testing.T) {
	content := testutil.GenerateRandomString(1 << 20)
	s := testutil.Protocol("HTTP1").Serve(t, testutil.AbortConnection)
	var bytesRead atomic.Int64
	tr := testutil.NewMaxAttemptsTransport(countReads(s.Pool, &bytesRead), 1)
	tr.Policy.AttemptTimeout, tr.Breaker = time.Minute, &httpretry.Breaker{Failures: 1}
	file := testutil.OpenTempFile(t, content, 0).File
	require.Error(t, testutil.Do(tr, testutil.WithContentLength(testutil.NewRequest(t.Context(), "PUT", s.URL, file), len(content))).Err)
	assert.True(t, testutil.GetHealth(t, tr, s.URL).Open, "the breaker counts the lost connection")
	if runtime.GOOS == "linux" {
		assert.Less(t, bytesRead.Load(), int64(16<<10), "sendfile transfers the rest")
	}
}

// The Azure SDK's GetBody seeks and returns the request's own file.
func TestGetBodyThatReturnsTheSameFile(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		received, file := make(chan string, 3), testutil.OpenTempFile(t, "payload", 0)
		s := p.Serve(t, testutil.NewRecordingHandler(received, 503), testutil.NewRecordingHandler(received, 503), testutil.NewRecordingHandler(received, 200))
		req := testutil.WithContentLength(testutil.NewRequest(t.Context(), "PUT", s.URL, file), len("payload"))
		req.GetBody = func() (io.ReadCloser, error) {
			_, err := file.Seek(0, io.SeekStart)
			return file, err
		}
		require.Equal(t, 200, testutil.Do(testutil.NewFastTransport(s.Pool), req).Status)
		assert.Equal(t, "payloadpayloadpayload", <-received+<-received+<-received)
		assert.Eventually(t, func() bool { return file.Closes.Load() == 1 }, 10*time.Second, time.Millisecond)
	})
}

func TestRetryProceedsInSynctestWhenResponseBodyStalls(t *testing.T) {
	for name, c := range map[string]struct {
		header http.Header
		policy httpretry.Policy
	}{
		"chunked":        {},
		"Content-Length": {header: http.Header{"Content-Length": {"100"}}},
		"long wait":      {header: http.Header{"Retry-After": {"5"}}},
		"AttemptTimeout": {policy: httpretry.Policy{AttemptTimeout: time.Minute}},
		"Classify peeks": {policy: httpretry.Policy{Classify: func(_ *http.Request, resp *http.Response, _ error) (verdict httpretry.Verdict) {
			_, _ = io.Copy(io.Discard, resp.Body)
			return verdict
		}}},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Header.Get("Retry-Attempt") != "" {
					return
				}
				maps.Copy(w.Header(), c.header)
				testutil.NewStatusHandler(503, "partial")(w, r)
				assert.NoError(t, http.NewResponseController(w).Flush())
				<-r.Context().Done()
			}))
			r := testutil.Get(t.Context(), &httpretry.Transport{Base: server.Client().Transport, Policy: c.policy}, testutil.URL)
			assert.Equal(t, 200, r.Status)
			assert.Less(t, r.Elapsed, 7*time.Second)
		})
	}
}
