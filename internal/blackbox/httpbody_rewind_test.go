package blackbox

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"crypto/aes"
	"crypto/cipher"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func newEncryptingReader(r io.Reader) io.Reader {
	block, _ := aes.NewCipher(make([]byte, 16))
	return cipher.StreamReader{S: cipher.NewCTR(block, make([]byte, 16)), R: r}
}

func newCompressingReader(r io.Reader) io.Reader {
	var output bytes.Buffer
	compressor, _ := gzip.NewWriterLevel(&output, gzip.HuffmanOnly)
	return testutil.ReaderFunc(func(p []byte) (int, error) {
		for output.Len() == 0 {
			if _, err := io.CopyN(compressor, r, 16<<10); err != nil {
				_ = compressor.Close()
				break
			}
		}
		return output.Read(p)
	})
}

// newChecksummingReader appends to r the CRC of every byte that it has ever read.
func newChecksummingReader(r io.Reader) io.Reader {
	sum, footerOffset := crc32.NewIEEE(), 0
	return testutil.ReaderFunc(func(p []byte) (int, error) {
		if n, err := io.TeeReader(r, sum).Read(p); n > 0 || err == nil {
			footerOffset = 0
			return n, nil
		}
		n, err := bytes.NewReader(sum.Sum(nil)[footerOffset:]).Read(p)
		footerOffset += n
		return n, err
	})
}

func newCountingReader(r io.Reader) io.Reader {
	total := 0
	return testutil.ReaderFunc(func(p []byte) (int, error) {
		n, err := r.Read(p)
		total += n
		return n, err
	})
}

type seekFunc func(offset int64, whence int) (int64, error)

func (f seekFunc) Seek(offset int64, whence int) (int64, error) { return f(offset, whence) }

var (
	noOpSeeker    = seekFunc(func(int64, int) (int64, error) { return 0, nil })
	failingSeeker = seekFunc(func(_ int64, whence int) (int64, error) {
		if whence == io.SeekCurrent {
			return 0, nil
		}
		return 0, testutil.ErrInjected
	})
)

// An overridingFile inherits Seek, Stat, SyscallConn and WriteTo from its file.
type overridingFile struct {
	*os.File
	reader io.Reader
}

func (f overridingFile) Read(p []byte) (int, error) { return f.reader.Read(p) }

func TestIncorrectSeekIsNeverTrusted(t *testing.T) {
	content := testutil.GenerateRandomString(200_000)
	encrypted, err := io.ReadAll(newEncryptingReader(strings.NewReader(content)))
	require.NoError(t, err)
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for name, seeker := range map[string]io.Seeker{"inherited": nil, "no-op": noOpSeeker, "failing": failingSeeker} {
			for _, hasGetBody := range []bool{true, false} {
				for _, contentLength := range []int{-1, len(content)} {
					label := fmt.Sprintf("%s Seek, GetBody %t, ContentLength %d", name, hasGetBody, contentLength)
					newBody := func() (io.ReadCloser, error) {
						file := testutil.OpenTempFile(t, content, 0).File
						if seeker == nil {
							return overridingFile{file, newEncryptingReader(file)}, nil
						}
						return testutil.Seekable{Reader: newEncryptingReader(file), Seeker: seeker, Closer: file}, nil
					}
					received := make(chan string, 4)
					s := p.Serve(t, testutil.NewRecordingHandler(received, 503), testutil.NewRecordingHandler(received, 200))
					body, _ := newBody()
					req := testutil.WithContentLength(testutil.NewRequest(t.Context(), "PUT", s.URL, body), contentLength)
					expected := []any{503, httpretry.ReasonBodyGone, 1}
					if hasGetBody {
						req.GetBody, expected = newBody, []any{200, httpretry.ReasonSucceeded, 2}
					}
					r := testutil.DoWithEvents(testutil.NewFastTransport(s.Pool), req)
					assert.Equal(t, expected, []any{r.Status, r.StopEvent().Reason, len(received)}, label)
					for range len(received) {
						assert.True(t, string(encrypted) == <-received, label)
					}
				}
			}
		}
	})
}

// net/http resends a keyed request through GetBody if its reused connection closes.
func TestResendByNetHTTPIsVerified(t *testing.T) {
	for next, expectedStatus := range map[string]int{"payload": 200, "PAYLOAD": 0, "": 0} {
		received := make(chan string, 4)
		s := testutil.Protocol("HTTP1").Serve(t, testutil.NewStatusHandler(200, ""), testutil.AbortConnection, testutil.NewRecordingHandler(received, 200))
		tr := testutil.NewFastTransport(s.Pool)
		require.Equal(t, 200, testutil.Get(t.Context(), tr, s.URL).Status)
		req := testutil.NewRequest(t.Context(), "POST", s.URL, testutil.TrackBody(strings.NewReader("payload")), "Idempotency-Key", "k")
		req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(next)), nil }
		r := testutil.DoWithEvents(tr, req)
		require.Equal(t, expectedStatus, r.Status, next)
		if expectedStatus == 200 {
			assert.Equal(t, "payload", <-received)
		} else {
			assert.Equal(t, httpretry.ReasonBodyGone, r.StopEvent().Reason)
			assert.EqualValues(t, 2, s.Requests.Load())
		}
	}
}

func TestBodyThatChangesAfterVerificationIsNotAccepted(t *testing.T) {
	content := testutil.GenerateRandomString(200_000)
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for _, contentLength := range []int{-1, len(content)} {
			s := p.Serve(t, testutil.NewRecordingHandler(make(chan string, 1), 503), func(_ http.ResponseWriter, r *http.Request) {
				_, err := io.ReadAll(r.Body)
				assert.Error(t, err, "the server received a complete body")
			})
			req := testutil.WithContentLength(testutil.NewRequest(t.Context(), "PUT", s.URL, testutil.TrackBody(strings.NewReader(content))), contentLength)
			next := content
			req.GetBody = func() (io.ReadCloser, error) {
				defer func() { next = content[:100_000] + content[:100_000] }()
				return io.NopCloser(strings.NewReader(next)), nil
			}
			r := testutil.DoWithEvents(testutil.NewFastTransport(s.Pool), req)
			assert.Equal(t, 503, r.Status, r.Err)
			assert.Equal(t, []any{httpretry.ReasonBodyGone, 2}, []any{r.StopEvent().Reason, r.StopEvent().Attempt})
		}
	})
}

// For any wrapper, Seek and GetBody, and wherever attempts stop reading, every
// attempt sends a prefix of the original bytes, and a correct rewind is retried.
func TestRetrySendsSameBytesProperty(t *testing.T) {
	wrappers := map[string]func(io.Reader) io.Reader{
		"counting": newCountingReader, "encrypting": newEncryptingReader, "compressing": newCompressingReader,
		"checksumming": newChecksummingReader, "buffering": func(r io.Reader) io.Reader { return bufio.NewReader(r) },
	}
	contents := []string{testutil.GenerateRandomString(150_000), strings.Repeat("\x00", 150_000)}
	outcomes := map[httpretry.Reason]int{}
	for seed := range uint64(600) {
		rng := rand.New(rand.NewPCG(seed, 0))
		content := testutil.PickRandom(rng, contents...)[:testutil.PickRandom(rng, 1, 5000, 5000, 64<<10, 150_000)]
		wrapperKind := testutil.PickRandom(rng, "counting", "encrypting", "compressing", "checksumming", "buffering")
		seekKind := testutil.PickRandom(rng, "none", "correct", "inherited", "failing", "no-op")
		getBodyKind := testutil.PickRandom(rng, "none", "none", "none", "new", "shared", "inherited", "exhausted", "other")
		synctest.Test(t, func(t *testing.T) {
			wrap := wrappers[wrapperKind]
			expected, err := io.ReadAll(wrap(strings.NewReader(content)))
			require.NoError(t, err)
			source := io.NewSectionReader(strings.NewReader(content), 0, int64(len(content)))
			wrapper := wrap(source)
			body := testutil.TrackBody(testutil.ReaderFunc(func(p []byte) (int, error) { return wrapper.Read(p) }))
			correctSeeker := seekFunc(func(offset int64, whence int) (int64, error) {
				if whence == io.SeekStart {
					wrapper = wrap(source)
				}
				return source.Seek(offset, whence)
			})
			req := testutil.WithContentLength(testutil.NewRequest(t.Context(), "PUT", testutil.URL, body), testutil.PickRandom(rng, -1, len(expected)))
			if seeker := map[string]io.Seeker{"correct": correctSeeker, "inherited": source, "failing": failingSeeker, "no-op": noOpSeeker}[seekKind]; seeker != nil {
				req.Body = testutil.Seekable{Reader: body, Seeker: seeker, Closer: body}
			}
			newRewindingGetBody := func(seeker io.Seeker) func() (io.ReadCloser, error) {
				return func() (io.ReadCloser, error) {
					_, err := seeker.Seek(0, io.SeekStart)
					return io.NopCloser(body), err
				}
			}
			req.GetBody = map[string]func() (io.ReadCloser, error){
				"new":       func() (io.ReadCloser, error) { return io.NopCloser(wrap(strings.NewReader(content))), nil },
				"other":     func() (io.ReadCloser, error) { return io.NopCloser(wrap(strings.NewReader(content[1:] + "?"))), nil },
				"shared":    newRewindingGetBody(correctSeeker),
				"inherited": newRewindingGetBody(source),
				"exhausted": newRewindingGetBody(noOpSeeker),
			}[getBodyKind]

			failuresLeft := 1 + rng.IntN(2)
			r := testutil.DoWithEvents(testutil.NewFastTransport(testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				defer req.Body.Close()
				status, limit := 200, math.MaxInt
				if failuresLeft--; failuresLeft >= 0 {
					status, limit = 503, testutil.PickRandom(rng, 0, 1, rng.IntN(len(expected)), len(expected), limit)
				}
				actual, err := io.ReadAll(io.LimitReader(req.Body, int64(limit)))
				assert.NoError(t, err)
				assert.True(t, bytes.Equal(expected[:min(limit, len(expected))], actual), "an attempt sent different bytes")
				return testutil.Respond(status)(req)
			})), req)

			isCorrect := getBodyKind == "new" || getBodyKind == "shared" ||
				getBodyKind == "none" && (seekKind == "correct" || seekKind == "inherited" && wrapperKind == "counting")
			if isCorrect || r.Status == 200 {
				assert.Equal(t, "OK", r.Body)
			} else {
				assert.Equal(t, []any{"Service Unavailable", httpretry.ReasonBodyGone}, []any{r.Body, r.StopEvent().Reason})
			}
			assert.EqualValues(t, 1, body.Closes.Load())
			outcomes[r.StopEvent().Reason]++
		})
		require.False(t, t.Failed(), "seed %d: %s wrapper, %s Seek, %s GetBody", seed, wrapperKind, seekKind, getBodyKind)
	}
	assert.Greater(t, outcomes[httpretry.ReasonSucceeded], 100)
	assert.Greater(t, outcomes[httpretry.ReasonBodyGone], 100)
}

func TestRetryIgnoresStaleInMemoryGetBody(t *testing.T) {
	for _, replacement := range []io.Reader{strings.NewReader("new"), bytes.NewReader([]byte("new")), bytes.NewBufferString("new"), bufio.NewReader(strings.NewReader("new"))} {
		synctest.Test(t, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.Respond(200))
			req := testutil.NewRequest(t.Context(), "PUT", testutil.URL, strings.NewReader("old"))
			req.Body = io.NopCloser(replacement)
			r := testutil.Do(testutil.NewFastTransport(base), req)
			_, isStream := replacement.(*bufio.Reader)
			assert.Equal(t, isStream, r.Status == 503, "%T", replacement)
			for _, sent := range base.Requests {
				assert.Equal(t, "new", sent.Body, "%T", replacement)
			}
		})
	}
}

func TestMaximumBufferLimitsWithHugeContentLength(t *testing.T) {
	for _, contentLength := range []int64{1 << 40, math.MaxInt64} {
		synctest.Test(t, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Respond(503), func(req *http.Request) (*http.Response, error) {
				resp, err := testutil.Respond(200)(req)
				resp.ContentLength = contentLength
				return resp, err
			})
			req := testutil.NewRequest(t.Context(), "PUT", testutil.URL, testutil.TrackBody(strings.NewReader("payload")))
			req.ContentLength = contentLength
			r := testutil.Do(&httpretry.Transport{Base: base, Policy: httpretry.Policy{MaxBodyCopy: math.MaxInt64, BufferResponse: math.MaxInt64}}, req)
			require.Equal(t, "OK", r.Body)
			assert.Equal(t, "payload", base.Requests[1].Body)
		})
	}
}

// A request that is sent again has an exhausted Body. net/http then uses GetBody, on a reused connection.
func TestReusedRequestIsRetriedWithGetBody(t *testing.T) {
	received := make(chan string, 4)
	s := testutil.Protocol("HTTP1").Serve(t, testutil.NewRecordingHandler(received, 200), testutil.NewRecordingHandler(received, 503), testutil.NewRecordingHandler(received, 200))
	tr := testutil.NewFastTransport(s.Pool)
	req := testutil.NewRequest(t.Context(), "PUT", s.URL, strings.NewReader("payload"))
	for range 2 {
		r := testutil.Do(tr, req)
		require.Equal(t, 200, r.Status, r.Err)
	}
	require.Len(t, received, 3)
	for range 3 {
		assert.Equal(t, "payload", <-received)
	}
}

func TestOutcomeIsUnknownAfterBodyChangesDuringRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		content, attemptCount := "payload", 0
		req := testutil.NewRequest(t.Context(), "POST", testutil.URL, testutil.TrackBody(strings.NewReader(content)), "Idempotency-Key", "k")
		req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(content)), nil }
		r := testutil.DoWithEvents(testutil.NewFastTransport(testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			_, _ = io.Copy(io.Discard, req.Body)
			if attemptCount++; attemptCount == 1 {
				return testutil.Respond(429)(req)
			}
			content = "PAYLOAD"
			_, err := req.GetBody() // as net/http does when a reused connection closes
			return nil, err
		})), req)
		assert.Equal(t, []any{429, httpretry.ReasonBodyGone, true}, []any{r.Status, r.StopEvent().Reason, r.StopEvent().OutcomeUnknown})
	})
}
