package httpretry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"uuid"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

// BeforeRetry aborts the retry after the response body has been buffered.
func TestBufferedResponseIsReturnedIntact(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for _, size := range []int{10, 64 << 10, 1 << 20} {
			body := testutil.GenerateRandomString(size)
			s := p.Serve(t, func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Trailer", "Checksum")
				testutil.NewStatusHandler(503, body)(w, r)
				w.Header().Set("Checksum", "abc")
			})
			transport := testutil.NewFastTransport(s.Pool)
			transport.Policy.BeforeRetry = func(*http.Request) error { return testutil.ErrInjected }
			resp, err := transport.RoundTrip(testutil.NewRequest(t.Context(), "GET", s.URL, nil))
			require.NoError(t, err)
			actual, err := io.ReadAll(resp.Body)
			require.NoError(t, errors.Join(err, resp.Body.Close()))
			assert.True(t, body == string(actual), "size %d", size)
			assert.Equal(t, "abc", resp.Trailer.Get("Checksum"))
		}
	})
	testutil.RunSynctest(t, "slow body", func(t *testing.T) {
		pr, pw := io.Pipe()
		go func() {
			_, _ = io.WriteString(pw, "first ")
			time.Sleep(time.Minute)
			_, _ = io.WriteString(pw, "last")
			pw.CloseWithError(testutil.ErrInjected)
		}()
		policy := httpretry.Policy{BeforeRetry: func(*http.Request) error { return testutil.ErrInjected }}
		base := testutil.NewScriptedTransport(t, testutil.RespondWithBody(503, pr))
		result := testutil.Get(t.Context(), &httpretry.Transport{Base: base, Policy: policy}, testutil.URL)
		assert.Equal(t, "first last", result.Body)
		assert.Same(t, testutil.ErrInjected, result.ReadErr)
	})
}

func TestUnterminatedErrorBodyDoesNotBlockRetry(t *testing.T) {
	testutil.RunSynctest(t, "stalled", func(t *testing.T) {
		stalled, _ := io.Pipe()
		base := testutil.NewScriptedTransport(t, testutil.RespondWithBody(503, stalled), testutil.Respond(200))
		result := testutil.Get(t.Context(), &httpretry.Transport{Base: base}, testutil.URL)
		assert.Equal(t, 200, result.Status)
		assert.InDelta(t, 1, result.Elapsed.Seconds(), 0.01)
	})
	testutil.RunSynctest(t, "infinite", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.RespondWithBody(503, testutil.TrackBody(testutil.InfiniteReader)), testutil.Respond(200))
		result := testutil.Get(t.Context(), &httpretry.Transport{Base: base}, testutil.URL)
		assert.Equal(t, 200, result.Status)
		assert.LessOrEqual(t, result.Elapsed, 200*time.Millisecond)
	})
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		s := p.Serve(t,
			func(w http.ResponseWriter, r *http.Request) {
				w.WriteHeader(503)
				w.(http.Flusher).Flush()
				testutil.NeverRespond(w, r)
			},
			func(w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(503)
				_, _ = io.Copy(w, testutil.InfiniteReader)
			},
			testutil.NewStatusHandler(200, "ok"))
		s.Pool.MaxConnsPerHost = 1
		assert.Equal(t, "ok", testutil.Get(testutil.WithTimeout(t, time.Minute), testutil.NewFastTransport(s.Pool), s.URL).Body)
	})
}

func TestSmallBodyOfUnknownLengthIsReplayed(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		pr, pw := io.Pipe()
		go func() {
			_, _ = io.WriteString(pw, "{}")
			_ = pw.Close()
		}()
		for _, body := range []io.Reader{testutil.TrackBody(strings.NewReader("{}")), pr} {
			received := make(chan string, 2)
			s := p.Serve(t, testutil.NewRecordingHandler(received, 429), testutil.NewRecordingHandler(received, 200))
			require.Equal(t, 200, testutil.Do(testutil.NewFastTransport(s.Pool), testutil.NewRequest(t.Context(), "POST", s.URL, body)).Status)
			assert.Equal(t, "{}{}", <-received+<-received)
		}
	})
	testutil.RunSynctest(t, "stalled stream ends the call before Retry-After", func(t *testing.T) {
		stalled, _ := io.Pipe()
		result := testutil.DoWithEvents(&httpretry.Transport{Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			go func() { _, _ = io.Copy(io.Discard, req.Body) }()
			return testutil.Delay(time.Millisecond, testutil.Respond(429, "Retry-After", "60"))(req)
		})}, testutil.NewRequest(t.Context(), "POST", testutil.URL, stalled))
		assert.Equal(t, httpretry.ReasonBodyGone, result.StopEvent().Reason)
		assert.Less(t, result.Elapsed, 1100*time.Millisecond)
	})
}

func TestBodyCopyIsReleasedAfterFinalResponse(t *testing.T) {
	transport := &httpretry.Transport{Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
		_, err := io.CopyN(io.Discard, req.Body, 60<<10)
		return &http.Response{StatusCode: 200, Request: req}, err
	})}
	responses, heapBefore := make([]*http.Response, 200), testutil.MeasureLiveHeap()
	for i := range responses {
		responses[i], _ = transport.RoundTrip(testutil.NewRequest(context.Background(), "PUT", testutil.URL, testutil.InfiniteReader))
	}
	assert.Less(t, (testutil.MeasureLiveHeap()-heapBefore)/200, int64(4<<10))
	runtime.KeepAlive(responses)
}

func TestBufferResponse(t *testing.T) {
	content := testutil.GenerateRandomString(160_000)
	newTruncatingHandler := func(hasLength bool) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if hasLength {
				w.Header().Set("Content-Length", fmt.Sprint(len(content)))
			}
			testutil.NewStatusHandler(200, content)(testutil.TruncateAfter(w, 100_000), r)
		}
	}
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for _, tc := range []struct {
			bufferSize         int64
			method             string
			hasLength, retried bool
		}{
			{1 << 20, "GET", true, true}, {1 << 20, "GET", false, true}, {120_000, "GET", true, true},
			{0, "GET", true, false}, {1000, "GET", true, false}, {1 << 20, "POST", true, false},
		} {
			s := p.Serve(t, newTruncatingHandler(tc.hasLength), testutil.NewStatusHandler(200, content))
			transport := testutil.NewFastTransport(s.Pool)
			transport.Policy.BufferResponse = tc.bufferSize
			result := testutil.Do(transport, testutil.NewRequest(t.Context(), tc.method, s.URL, nil))
			assert.Equal(t, 200, result.Status, tc)
			assert.Equal(t, tc.retried, result.ReadErr == nil && result.Body == content, tc)
			assert.True(t, tc.retried || result.ReadErr != nil && strings.HasPrefix(content, result.Body), "the caller must receive the truncated body and its read error: %v", tc)
		}
	})
	for contentType, delay := range map[string]time.Duration{"Text/Event-Stream; charset=utf-8": 0, "application/json": time.Second} {
		testutil.RunSynctest(t, "stream of "+contentType, func(t *testing.T) {
			pr, pw := io.Pipe()
			go func() {
				_, _ = io.WriteString(pw, "first ")
				time.Sleep(time.Hour)
				_, _ = io.WriteString(pw, "last")
				_ = pw.Close()
			}()
			result := testutil.Get(t.Context(), &httpretry.Transport{Policy: httpretry.Policy{BufferResponse: 1 << 20}, Base: testutil.NewScriptedTransport(t, func(*http.Request) (*http.Response, error) {
				return &http.Response{StatusCode: 200, Header: http.Header{"Content-Type": {contentType}}, ContentLength: -1, Body: pr}, nil
			})}, testutil.URL)
			assert.Equal(t, []any{delay, "first last"}, []any{result.Elapsed, result.Body})
		})
	}
}

var keyedPolicy = httpretry.Policy{IdempotencyKeyHeader: "X-Token"}

// getDistinctKeys returns the values of keyedPolicy's header that base received, without consecutive duplicates.
func getDistinctKeys(base *testutil.ScriptedTransport) (keys []string) {
	for _, req := range base.Requests {
		keys = append(keys, req.Header.Get("X-Token"))
	}
	return slices.Compact(keys)
}

func TestIdempotencyKeyIsSameForAllAttemptsOfCall(t *testing.T) {
	reset, redirect, ok := testutil.FailWith(testutil.ErrReset), testutil.Respond(307, "Location", "/next"), testutil.Respond(200)
	for name, steps := range map[string][]testutil.RoundTripFunc{
		"retries":   {reset, testutil.Respond(503), testutil.Respond(409), ok},
		"redirects": {reset, redirect, testutil.Respond(308, "Location", "/last"), reset, ok},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, slices.Concat(steps, steps)...)
			client := &http.Client{Transport: &httpretry.Transport{Base: base, Policy: keyedPolicy}}
			var returnedKeys []string
			for _, method := range []string{"POST", "PATCH"} {
				req := testutil.NewRequest(t.Context(), method, testutil.URL, strings.NewReader("amount=5"))
				resp, err := client.Do(req)
				require.NoError(t, err)
				require.NoError(t, resp.Body.Close())
				assert.Equal(t, 200, resp.StatusCode)
				assert.Empty(t, req.Header, "the caller's request was modified")
				returnedKeys = append(returnedKeys, resp.Request.Header.Get("X-Token"))
			}
			assert.Equal(t, returnedKeys, getDistinctKeys(base))
			_, err := uuid.Parse(returnedKeys[0])
			assert.NoError(t, err)
		})
	}
}

func TestIdempotencyKeyIsAddedOnlyToPOSTOrPATCHWithoutOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, req := range []*http.Request{
			testutil.NewRequest(t.Context(), "GET", testutil.URL, nil),
			testutil.NewRequest(t.Context(), "PUT", testutil.URL, nil),
			testutil.NewRequest(t.Context(), "POST", testutil.URL, nil, "x-token", "order-1"),
			testutil.NewRequest(t.Context(), "POST", testutil.URL, nil, "Idempotency-Key", "order-1"),
		} {
			base := testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.Respond(200))
			assert.Equal(t, 200, testutil.Do(&httpretry.Transport{Base: base, Policy: keyedPolicy}, req).Status)
			assert.Equal(t, []string{""}, getDistinctKeys(base), "%s %v", req.Method, req.Header)
		}
	})
}

func TestOuterTransportDoesNotRepeatChargeWithNewKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sendCharge := func(firstStep testutil.RoundTripFunc) (*testutil.ScriptedTransport, testutil.Result) {
			base := testutil.NewScriptedTransport(t, firstStep, testutil.Respond(429), testutil.Respond(200))
			inner := &httpretry.Transport{Base: base, Policy: keyedPolicy}
			inner.Policy.MaxAttempts = 2
			return base, testutil.DoWithEvents(&httpretry.Transport{Base: inner}, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil))
		}
		base, result := sendCharge(testutil.FailWith(testutil.ErrReset))
		assert.Len(t, getDistinctKeys(base), 1)
		assert.Equal(t, 429, result.Status)
		assert.True(t, result.StopEvent().OutcomeUnknown)

		_, result = sendCharge(testutil.Respond(429))
		assert.Equal(t, 200, result.Status, "an unprocessed request must be retried")
	})
}

func TestConflictAfterResendByNetHTTPIsRetried(t *testing.T) {
	ok := testutil.NewStatusHandler(200, "")
	s := testutil.Protocol("HTTP1").Serve(t, ok, testutil.AbortConnection, testutil.NewStatusHandler(409, ""), ok)
	transport := testutil.NewFastTransport(s.Pool)
	transport.Policy.IdempotencyKeyHeader = "Idempotency-Key"
	testutil.Get(t.Context(), transport, s.URL) // net/http resends only on a reused connection
	assert.Equal(t, 200, testutil.Do(transport, testutil.NewRequest(t.Context(), "POST", s.URL, strings.NewReader("amount=5"))).Status)
}
