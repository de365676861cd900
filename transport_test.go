package httpretry_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jarcoal/httpmock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestAttemptHeader(t *testing.T) {
	for setting, name := range map[string]string{"": "Retry-Attempt", "x-try": "X-Try", httpretry.NoAttemptHeader: ""} {
		testutil.RunSynctest(t, setting, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Respond(500))
			testutil.Get(t.Context(), &httpretry.Transport{Base: base, AttemptHeader: setting}, testutil.URL)
			require.Len(t, base.Requests, 4)
			for n, req := range base.Requests {
				expected := http.Header{}
				if n > 0 && name != "" {
					expected.Set(name, fmt.Sprint(n))
				}
				assert.Equal(t, expected, req.Header)
			}
		})
	}
}

func TestRoundTripReturnsLastOutcomeUnchanged(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for _, size := range []int{0, 30, 64 << 10, 64<<10 + 1, 1 << 20} {
			body := `{"error":"` + strings.Repeat("x", size) + `"}`
			s := p.Serve(t, testutil.NewStatusHandler(500, body))
			result := testutil.GetWithEvents(t.Context(), testutil.NewFastTransport(s.Pool), s.URL)
			require.NoError(t, result.Err)
			assert.Equal(t, 500, result.Status)
			assert.True(t, body == result.Body, "size %d", size)
			assert.EqualValues(t, 4, s.Requests.Load())
			assert.Equal(t, httpretry.ReasonAttemptsUsed, result.StopEvent().Reason)
		}
	})
	testutil.RunSynctest(t, "error", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.FailWith(testutil.ErrReset))
		result := testutil.Get(t.Context(), &httpretry.Transport{Base: base}, testutil.URL)
		assert.Same(t, testutil.ErrReset, result.Err)
	})
}

func TestRetriesReuseConnection(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		chunked := func(w http.ResponseWriter, r *http.Request) {
			testutil.NewStatusHandler(503, "busy")(w, r)
			w.(http.Flusher).Flush()
		}
		for _, failure := range []http.HandlerFunc{testutil.NewStatusHandler(503, "busy"), chunked, testutil.NewStatusHandler(503, testutil.GenerateRandomString(64<<10))} {
			s := p.Serve(t, failure, testutil.NewStatusHandler(200, "ok"))
			s.Pool.MaxConnsPerHost = 1
			transport := testutil.NewFastTransport(s.Pool)
			assert.Equal(t, "okok", testutil.Get(t.Context(), transport, s.URL).Body+testutil.Get(t.Context(), transport, s.URL).Body)
			assert.EqualValues(t, 1, s.Dials.Load())
		}
	})
}

func TestRepeatedFailuresEvictConnection(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for method, calls := range map[string]int{"GET": 1, "POST": 12} {
			var firstAddr atomic.Value
			s := p.Serve(t, func(w http.ResponseWriter, r *http.Request) {
				if firstAddr.CompareAndSwap(nil, r.RemoteAddr); firstAddr.Load() == r.RemoteAddr {
					w.WriteHeader(503)
				}
			})
			transport := testutil.NewFastTransport(s.Pool)
			for range calls - 1 { // a POST is not retried, so the breaker's probe evicts the connection
				testutil.Do(transport, testutil.NewRequest(t.Context(), method, s.URL, nil))
			}
			for range 20 {
				assert.Equal(t, 200, testutil.Do(transport, testutil.NewRequest(t.Context(), method, s.URL, nil)).Status, method)
			}
			assert.EqualValues(t, 2, s.Dials.Load(), "the healthy connection must be reused")
		}
	})
}

func TestUpgradedConnectionIsWritable(t *testing.T) {
	for name, policy := range map[string]httpretry.Policy{
		"default":             {},
		"timeout and hedging": {AttemptTimeout: time.Minute, HedgeAfter: 1},
		"BufferResponse":      {BufferResponse: 1 << 20},
		"Classify": {Classify: func(_ *http.Request, resp *http.Response, _ error) httpretry.Verdict {
			_, _ = io.ReadAll(resp.Body)
			return httpretry.VerdictDefault
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := testutil.Protocol("HTTP1").Serve(t, testutil.NewStatusHandler(503, ""), func(w http.ResponseWriter, _ *http.Request) {
				conn, buffered, _ := w.(http.Hijacker).Hijack()
				defer conn.Close()
				_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
				_, _ = io.Copy(conn, buffered)
			})
			policy.BaseDelay = 1
			transport := &httpretry.Transport{Base: s.Pool, Policy: policy}
			resp, err := transport.RoundTrip(testutil.NewRequest(t.Context(), "GET", s.URL, nil, "Connection", "Upgrade", "Upgrade", "echo"))
			require.NoError(t, err)
			defer resp.Body.Close()
			_, err = io.WriteString(resp.Body.(io.Writer), "ping")
			require.NoError(t, err)
			require.NoError(t, resp.Body.(interface{ CloseWrite() error }).CloseWrite())
			echo, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			assert.Equal(t, "ping", string(echo))
		})
	}
}

func TestCancellation(t *testing.T) {
	testutil.RunSynctest(t, "before the call", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		base, body := testutil.NewScriptedTransport(t, testutil.Respond(200)), testutil.TrackBody(strings.NewReader("x"))
		result := testutil.DoWithEvents(&httpretry.Transport{Base: base}, testutil.NewRequest(ctx, "PUT", testutil.URL, body))
		assert.Equal(t, context.Canceled, result.Err)
		assert.Zero(t, base.RequestCount())
		assert.EqualValues(t, 1, body.Closes.Load())
	})
	for name, step := range map[string]testutil.RoundTripFunc{"while waiting": testutil.Respond(503, "Retry-After", "30"), "in flight": testutil.Hang} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, step)
			result := testutil.GetWithEvents(testutil.CancelAfter(t, time.Second), &httpretry.Transport{Base: base}, testutil.URL)
			assert.Equal(t, context.Canceled, result.Err)
			assert.Equal(t, time.Second, result.Elapsed)
			assert.Equal(t, httpretry.ReasonCanceled, result.StopEvent().Reason)
			assert.Equal(t, 1, base.RequestCount())
		})
	}
	testutil.RunSynctest(t, "by Request.Cancel", func(t *testing.T) {
		req, cancel := testutil.NewRequest(t.Context(), "GET", testutil.URL, nil), make(chan struct{})
		req.Cancel = cancel //nolint:staticcheck // as http.Client does
		time.AfterFunc(time.Second, func() { close(cancel) })
		result := testutil.Do(&httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(503, "Retry-After", "30"))}, req)
		assert.Equal(t, context.Canceled, result.Err)
		assert.Equal(t, time.Second, result.Elapsed)
	})
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		s := p.Serve(t, testutil.NeverRespond)
		for range 40 { // Client.Timeout's two timers race
			transport := testutil.NewFastTransport(s.Pool)
			var stop httpretry.Event
			transport.OnEvent = func(_ context.Context, e httpretry.Event) { stop = e }
			_, err := (&http.Client{Transport: transport, Timeout: 5 * time.Millisecond}).Get(s.URL)
			var timeout net.Error
			require.ErrorAs(t, err, &timeout)
			assert.True(t, timeout.Timeout())
			assert.Equal(t, httpretry.ReasonCanceled, stop.Reason)
			assert.LessOrEqual(t, stop.Attempt, 1)
		}
	})
}

func TestBaseErrorIsPreservedAtDeadline(t *testing.T) {
	baseErr := errors.New("error from Base")
	base := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
		select {
		case <-req.Context().Done():
		case <-req.Cancel: //nolint:staticcheck // as http.Client does
		}
		return nil, baseErr
	})
	synctest.Test(t, func(t *testing.T) {
		assert.Same(t, baseErr, testutil.Get(testutil.WithTimeout(t, time.Second), &httpretry.Transport{Base: base}, testutil.URL).Err)

		req, cancel := testutil.NewRequest(t.Context(), "GET", testutil.URL, nil), make(chan struct{})
		req.Cancel = cancel //nolint:staticcheck // as http.Client does
		time.AfterFunc(time.Second, func() { close(cancel) })
		assert.Same(t, baseErr, testutil.Do(&httpretry.Transport{Base: base}, req).Err)
	})
}

func TestRoundTripDoesNotModifyRequest(t *testing.T) {
	testutil.RunSynctest(t, "Base adds a header", func(t *testing.T) {
		inner := testutil.NewScriptedTransport(t, testutil.Respond(503))
		base := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			req.Header.Add("Via", "inner")
			return inner.RoundTrip(req)
		})
		req := testutil.NewRequest(t.Context(), "GET", testutil.URL, nil)
		testutil.Do(&httpretry.Transport{Base: base}, req)
		assert.Equal(t, http.Header{"Via": {"inner"}}, req.Header)
	})
	testutil.RunSynctest(t, "request shared between goroutines", func(t *testing.T) {
		req := testutil.NewRequest(t.Context(), "GET", testutil.URL, nil, "Accept", "*/*")
		transport := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(503)), Policy: httpretry.Policy{BeforeRetry: func(req *http.Request) error {
			req.URL.RawQuery = "signature=new"
			req.Header.Add("Accept", "more")
			return nil
		}}}
		testutil.RunConcurrently(20, func(int) testutil.Result { return testutil.Do(transport, req) })
		assert.Equal(t, http.Header{"Accept": {"*/*"}}, req.Header)
		assert.Equal(t, testutil.URL, req.URL.String())
	})
}

func TestBeforeRetry(t *testing.T) {
	for name, newRequest := range testutil.RewindableBodies {
		testutil.RunSynctest(t, "signs body: "+name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Respond(503, "Retry-After", "10"), testutil.Respond(200))
			sign := func(req *http.Request) error {
				body, err := io.ReadAll(req.Body)
				req.Header.Set("Signature", fmt.Sprint(string(body), req.Header["Retry-Attempt"], time.Now().Unix()))
				return err
			}
			testutil.Do(&httpretry.Transport{Base: base, Policy: httpretry.Policy{BeforeRetry: sign}}, newRequest(t, "PUT", testutil.URL, "payload"))
			require.Len(t, base.Requests, 2)
			assert.Empty(t, base.Requests[0].Header)
			assert.Equal(t, fmt.Sprint("payload[1] ", base.Requests[1].At.Unix()), base.Requests[1].Header.Get("Signature"))
			assert.Equal(t, "payload", base.Requests[1].Body)
		})
	}
	testutil.RunSynctest(t, "returns an error", func(t *testing.T) {
		policy := httpretry.Policy{BeforeRetry: func(*http.Request) error { return testutil.ErrInjected }}
		base := testutil.NewScriptedTransport(t, testutil.Respond(503))
		result := testutil.GetWithEvents(t.Context(), &httpretry.Transport{Base: base, Policy: policy}, testutil.URL)
		assert.Equal(t, "Service Unavailable", result.Body)
		assert.Equal(t, httpretry.ReasonHookFailed, result.StopEvent().Reason)
		assert.Same(t, testutil.ErrInjected, result.StopEvent().Err)
	})
}

func TestBeforeRetryCanChangeHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.Respond(200))
		transport := &httpretry.Transport{Base: base, Policy: httpretry.Policy{Budget: &httpretry.LocalBudget{Strict: true}}}
		transport.Policy.BeforeRetry = func(req *http.Request) error {
			req.URL.Host = "replica.test"
			return nil
		}
		assert.Equal(t, 200, testutil.Get(t.Context(), transport, testutil.URL).Status)
		assert.Equal(t, "replica.test", base.Requests[1].URL.Host)
		assert.InDelta(t, 49, testutil.GetHealth(t, transport, testutil.URL).Credit, 0.1, "the token must be withdrawn from the original host's budget")
	})
}

func TestBeforeRetryRunsAfterBreakerWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Delay(time.Millisecond, testutil.Respond(503)))
		time.AfterFunc(8*time.Second, func() { base.SetSteps(testutil.Respond(200)) })
		transport := &httpretry.Transport{Base: base, Policy: httpretry.Policy{BeforeRetry: func(req *http.Request) error {
			req.Header.Set("Signed", time.Now().Format(time.RFC3339Nano))
			return nil
		}}}
		assert.Equal(t, 30, testutil.CountIf(testutil.RunConcurrently(30, func(int) testutil.Result { return testutil.Get(t.Context(), transport, testutil.URL) }), testutil.IsSuccess))
		for _, retry := range base.Requests[30:] {
			signedAt, _ := time.Parse(time.RFC3339Nano, retry.Header.Get("Signed"))
			assert.Zero(t, retry.At.Sub(signedAt))
		}
	})
}

func TestBeforeRetryRunsForDelayedFirstAttempt(t *testing.T) {
	for name, tc := range map[string]struct {
		failure testutil.RoundTripFunc
		method  string
		pace    bool
	}{
		"breaker": {testutil.FailWith(testutil.ErrRefused), "POST", false},
		"Pace":    {testutil.Respond(429, "Retry-After", "15"), "POST", true},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			var hookCalls atomic.Int32
			sign := func(req *http.Request) error {
				hookCalls.Add(1)
				req.Header.Set("Signed", time.Now().Format(time.RFC3339Nano))
				return nil
			}
			base := testutil.NewScriptedTransport(t, tc.failure)
			time.AfterFunc(15*time.Second, func() { base.SetSteps(testutil.Respond(200)) })
			transport := &httpretry.Transport{Base: base, Policy: httpretry.Policy{BeforeRetry: sign, Pace: tc.pace}}
			results := testutil.RunAtInterval(60, 250*time.Millisecond, func(i int) testutil.Result {
				body := testutil.TrackBody(strings.NewReader("payload"))
				return testutil.DoWithEvents(transport, testutil.NewRequest(t.Context(), tc.method, testutil.URL, body, "Signed", time.Now().Format(time.RFC3339Nano), "Call", fmt.Sprint(i)))
			})
			assert.Equal(t, 60, testutil.CountIf(results, testutil.IsSuccess))

			firstAttempts := 0
			for _, sent := range base.Requests {
				assert.Equal(t, sent.At.Format(time.RFC3339Nano), sent.Header.Get("Signed"))
				assert.Equal(t, "payload", sent.Body)
				if sent.Header.Get("Retry-Attempt") == "" {
					firstAttempts++
				}
			}
			undelayedCalls := testutil.CountIf(results, func(r testutil.Result) bool { return r.Events[0].Attempt > 0 })
			assert.Equal(t, 60, firstAttempts, "a first attempt must have no Retry-Attempt header")
			assert.Less(t, undelayedCalls, 10)
			assert.EqualValues(t, base.RequestCount()-undelayedCalls, hookCalls.Load(), "BeforeRetry must run once for each retry or delayed first attempt, and for no other")
		})
	}
	testutil.RunSynctest(t, "hook error prevents the attempt", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(503))
		transport := &httpretry.Transport{Base: base, Policy: httpretry.Policy{BeforeRetry: func(*http.Request) error { return testutil.ErrInjected }}}
		testutil.TripBreaker(t, transport)
		body := testutil.TrackBody(strings.NewReader("x"))
		assert.Same(t, testutil.ErrInjected, testutil.Do(transport, testutil.NewRequest(t.Context(), "GET", testutil.URL, body)).Err)
		assert.EqualValues(t, 1, body.Closes.Load())
	})
}

func TestUpstreamRetryGetsSingleAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for expected, headers := range map[int][][]string{
			1: {{"Retry-Attempt", "1"}, {"retry-attempt", "2"}, {"X-Stainless-Retry-Count", "1"}, {"Amz-Sdk-Request", "attempt=2; max=3"}, {"amz-sdk-request", "ttl=20270101T000000Z; attempt=10"},
				{"X-Envoy-Attempt-Count", "2"}, {"Grpc-Previous-Rpc-Attempts", "1"}, {"X-Goog-Api-Client", "gl-go/1.25 gccl-attempt-count/2"}},
			4: {{"Retry-Attempt", "0"}, {"X-Stainless-Retry-Count", "0"}, {"Amz-Sdk-Request", "attempt=1; max=3"}},
		} {
			for _, header := range headers {
				assert.Equal(t, expected, testutil.CountAttempts(t, httpretry.Policy{}, testutil.Respond(500), "GET", header...), header)
			}
		}
		for _, name := range []string{"", "X-Try"} {
			base := testutil.NewScriptedTransport(t, testutil.Respond(500))
			testutil.Get(t.Context(), &httpretry.Transport{AttemptHeader: name, Base: &httpretry.Transport{AttemptHeader: name, Base: base}}, testutil.URL)
			assert.Equal(t, 4+3, base.RequestCount())
		}
	})
}

func TestNestedTransportWithOpenBreaker(t *testing.T) {
	for name, step := range map[string]testutil.RoundTripFunc{"response": testutil.Respond(502), "error": testutil.FailWith(testutil.ErrReset)} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, step)
			inner := &httpretry.Transport{Base: base, Breaker: &httpretry.Breaker{Failures: 1, MaxWait: httpretry.Off}, Policy: httpretry.Policy{MaxAttempts: 1}}
			result := testutil.DoWithEvents(testutil.NewFastTransport(inner), testutil.NewRequest(t.Context(), "PUT", testutil.URL, strings.NewReader("x")))
			assert.True(t, result.Body == "Bad Gateway" && result.ReadErr == nil || errors.Is(result.Err, testutil.ErrReset), "%+v", result)
			assert.Equal(t, httpretry.ReasonCircuitOpen, result.StopEvent().Reason)
			result = testutil.Do(testutil.NewFastTransport(inner), testutil.NewRequest(t.Context(), "PUT", testutil.URL, nil))
			assert.ErrorIs(t, result.Err, httpretry.ErrCircuitOpen, "a call with no attempt must return ErrCircuitOpen")
		})
	}
}

// ScriptedTransport fails the test if a response body is not closed.
func TestHookPanicClosesBodies(t *testing.T) {
	panicOn := func(kind httpretry.EventKind) func(*httpretry.Transport) {
		return func(transport *httpretry.Transport) {
			transport.OnEvent = func(_ context.Context, e httpretry.Event) {
				if e.Kind == kind {
					panic("hook")
				}
			}
		}
	}
	for name, installHook := range map[string]func(*httpretry.Transport){
		"retry event": panicOn(httpretry.EventRetry),
		"stop event":  panicOn(httpretry.EventStop),
		"BeforeRetry": func(transport *httpretry.Transport) {
			transport.Policy.BeforeRetry = func(*http.Request) error { panic("hook") }
		},
		"Key": func(transport *httpretry.Transport) { transport.Key = func(*http.Request) string { panic("hook") } },
		"Classify": func(transport *httpretry.Transport) {
			transport.Policy.Classify = func(*http.Request, *http.Response, error) httpretry.Verdict { panic("hook") }
		},
	} {
		for _, hedgeAfter := range []time.Duration{0, time.Millisecond} {
			testutil.RunSynctest(t, name, func(t *testing.T) {
				base := testutil.NewScriptedTransport(t, testutil.Delay(time.Second, testutil.Respond(503)), testutil.Respond(503), testutil.Respond(200))
				transport := &httpretry.Transport{Base: base, Policy: httpretry.Policy{HedgeAfter: hedgeAfter}}
				installHook(transport)
				file := testutil.OpenTempFile(t, "payload", 0)
				assert.PanicsWithValue(t, "hook", func() { testutil.Do(transport, testutil.NewRequest(t.Context(), "PUT", testutil.URL, file)) })
				assert.EqualValues(t, 1, file.Closes.Load())
				transport.Base = testutil.NewScriptedTransport(t, testutil.Delay(time.Second, testutil.Respond(503)), testutil.Respond(503), testutil.Respond(200))
				assert.PanicsWithValue(t, "hook", func() { testutil.Get(t.Context(), transport, "http://other.test") })
			})
		}
	}
}

func TestHookPanicRemovesCallFromWaitQueue(t *testing.T) {
	for kind, status := range map[httpretry.EventKind]int{httpretry.EventRateLimitWait: 429, httpretry.EventBreakerWait: 503} {
		testutil.RunSynctest(t, string(kind), func(t *testing.T) {
			transport := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(status)), Breaker: &httpretry.Breaker{Failures: 1}}
			testutil.Get(testutil.WithSingleAttempt(t.Context()), transport, testutil.URL)
			ctx := httpretry.WithEvents(t.Context(), func(e httpretry.Event) {
				if e.Kind == kind {
					panic("hook")
				}
			})
			assert.Panics(t, func() { testutil.Get(ctx, transport, testutil.URL) })
			health := testutil.GetHealth(t, transport, testutil.URL)
			assert.Zero(t, health.Waiting+health.RateLimited)
		})
	}
}

func TestHTTPMock(t *testing.T) {
	newFlakyResponder := func() httpmock.Responder {
		return httpmock.NewStringResponder(503, "busy").
			Then(httpmock.NewErrorResponder(testutil.ErrRefused)).
			Then(httpmock.NewStringResponder(200, "ok"))
	}
	testutil.RunSynctest(t, "Activate with a nil Base", func(t *testing.T) {
		transport := &httpretry.Transport{}
		httpmock.Activate(t)
		httpmock.RegisterResponder("GET", testutil.URL, newFlakyResponder())
		assert.Equal(t, "ok", testutil.Get(t.Context(), transport, testutil.URL).Body)
		assert.Equal(t, 3, httpmock.GetTotalCallCount())
	})
	testutil.RunSynctest(t, "MockTransport as Base", func(t *testing.T) {
		mock := httpmock.NewMockTransport()
		mock.RegisterResponder("PUT", testutil.URL, newFlakyResponder())
		file := testutil.OpenTempFile(t, "payload", 0)
		assert.Equal(t, "ok", testutil.Do(&httpretry.Transport{Base: mock}, testutil.NewRequest(t.Context(), "PUT", testutil.URL, file)).Body)
		assert.Equal(t, 3, mock.GetTotalCallCount())
	})
	testutil.RunSynctest(t, "nil Header and Body", func(t *testing.T) {
		minimalBase := testutil.RoundTripFunc(func(*http.Request) (*http.Response, error) { return &http.Response{StatusCode: 503}, nil })
		req := testutil.NewRequest(t.Context(), "GET", testutil.URL, nil)
		req.Header = nil
		resp, err := (&httpretry.Transport{Base: minimalBase}).RoundTrip(req)
		require.NoError(t, err)
		assert.Equal(t, &http.Response{StatusCode: 503}, resp)
	})
}

func TestMockedFailuresOnSharedTransportReturnQuickly(t *testing.T) {
	statuses := slices.Repeat([]int{500, 502, 503, 504, 429, 503, 503, 502, 200, 500, 429, 404, 503}, 4)
	for _, policy := range []httpretry.Policy{
		{MaxDelay: time.Millisecond}, {MaxAttempts: 3, MaxDelay: time.Millisecond}, {MaxAttempts: 3, BaseDelay: time.Millisecond},
		{MaxAttempts: 3, BaseDelay: 1, MaxDelay: time.Millisecond}, {MaxAttempts: 3, BaseDelay: time.Microsecond},
	} {
		for _, method := range []string{"GET", "POST"} {
			for name, workers := range map[string]int{"sequential": 1, "concurrent": len(statuses)} {
				testutil.RunSynctest(t, method+" "+name, func(t *testing.T) {
					transport := &httpretry.Transport{Policy: policy}
					transport.Base = testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
						status, _ := strconv.Atoi(req.Header.Get("Mock-Status"))
						return testutil.Respond(status)(req)
					})
					testutil.RunConcurrently(workers, func(workerIndex int) (result testutil.Result) {
						for i := workerIndex; i < 3*len(statuses); i += workers {
							expected := statuses[i%len(statuses)]
							result = testutil.Do(transport, testutil.NewRequest(t.Context(), method, testutil.URL, nil, "Mock-Status", fmt.Sprint(expected)))
							assert.Equal(t, expected, result.Status)
							assert.Less(t, result.Elapsed, 50*time.Millisecond)
						}
						return result
					})
				})
			}
		}
	}
}

func TestSuccessfulCallsDoNotAllocate(t *testing.T) {
	okResponse := &http.Response{StatusCode: 200, Body: http.NoBody}
	base := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
		switch req.URL.Path {
		case "/503":
			return testutil.Respond(503)(req)
		case "/429":
			return testutil.Respond(429)(req)
		}
		return okResponse, nil
	})
	for state, failingURLs := range map[string][]string{
		"no failures":               nil,
		"OnEvent and shared budget": nil,
		"another host failed":       {"http://other.test/503", "http://other.test/429"},
		"same host failed earlier":  {"http://api.test/503", "http://api.test/429"},
	} {
		transport := testutil.NewFastTransport(base)
		if state == "OnEvent and shared budget" {
			transport.OnEvent, transport.Policy.Budget = httpretry.Log(nil), &httpretry.LocalBudget{}
		}
		for _, url := range failingURLs {
			testutil.Get(t.Context(), transport, url)
		}
		for _, req := range []*http.Request{
			testutil.NewRequest(testutil.WithTimeout(t, time.Hour), "GET", testutil.URL, nil),
			testutil.NewRequest(t.Context(), "PUT", testutil.URL, bytes.NewReader(make([]byte, 1<<20))),
			testutil.NewRequest(t.Context(), "POST", testutil.URL, strings.NewReader("{}"), "Idempotency-Key", "k"),
		} {
			maxAllocs := 0.0
			if transport.OnEvent != nil && req.Method != "GET" { // traced for Event.OutcomeUnknown
				maxAllocs = 4
			}
			assert.LessOrEqual(t, testing.AllocsPerRun(200, func() { _, _ = transport.RoundTrip(req) }), maxAllocs, "%s: %s", state, req.Method)
		}
		nonIdempotent := testutil.NewRequest(t.Context(), "POST", testutil.URL, strings.NewReader("{}"))
		assert.LessOrEqual(t, testing.AllocsPerRun(200, func() { _, _ = transport.RoundTrip(nonIdempotent) }), 4.0, state)
	}
}

func TestWaitingCallReleasesConnection(t *testing.T) {
	for _, size := range []int{100 << 10, 4 << 20} {
		s := testutil.Protocol("HTTP1").Serve(t, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/limited" {
				w.Header().Set("Retry-After", "100")
				testutil.NewStatusHandler(429, testutil.GenerateRandomString(size))(w, r)
			}
		})
		s.Pool.MaxConnsPerHost = 4
		waiting := make(chan struct{}, 4)
		transport := &httpretry.Transport{Base: s.Pool, OnEvent: func(_ context.Context, e httpretry.Event) {
			if e.Kind == httpretry.EventRateLimitWait {
				waiting <- struct{}{}
			}
		}}
		ctx, cancel := context.WithCancel(t.Context())
		testutil.RunConcurrently(5, func(i int) testutil.Result {
			if i < 4 {
				return testutil.Get(ctx, transport, s.URL+"/limited")
			}
			defer cancel()
			for range 4 {
				<-waiting
			}
			assert.Equal(t, 200, testutil.Get(testutil.WithTimeout(t, 20*time.Second), transport, s.URL).Status)
			return testutil.Result{}
		})
	}
	testutil.RunSynctest(t, "stalled response body", func(t *testing.T) {
		pr, _ := io.Pipe()
		body := testutil.TrackBody(pr)
		time.AfterFunc(1100*time.Millisecond, func() { assert.EqualValues(t, 1, body.Closes.Load()) })
		testutil.Get(t.Context(), &httpretry.Transport{Base: testutil.NewScriptedTransport(t, func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: 503, Header: http.Header{"Retry-After": {"30"}}, Body: body}, nil
		}, testutil.Respond(200))}, testutil.URL)
	})
}

// With -v, this test prints the memory usage that the documentation states.
func TestWaitingCallMemoryUsage(t *testing.T) {
	respondWithSize := func(status, size int) testutil.RoundTripFunc {
		return func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: status, ContentLength: int64(size), Body: io.NopCloser(io.LimitReader(testutil.InfiniteReader, int64(size)))}, nil
		}
	}
	for name, tc := range map[string]struct {
		step            testutil.RoundTripFunc
		calls, maxBytes int64
	}{
		"open breaker, unread 64 KiB request body": {testutil.FailWith(testutil.ErrRefused), 10_000, 4 << 10},
		"rate limit, 200-byte response":            {respondWithSize(429, 200), 10_000, 5 << 10},
		"rate limit, 64 KiB response":              {respondWithSize(429, 64<<10), 20, 80 << 10},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			transport := &httpretry.Transport{Base: tc.step}
			if strings.HasPrefix(name, "open breaker") {
				testutil.TripBreaker(t, transport)
			}
			ctx, heapBefore := testutil.CancelAfter(t, 16*time.Second), testutil.MeasureLiveHeap()
			var stats runtime.MemStats
			runtime.ReadMemStats(&stats)
			stackBefore := int64(stats.StackInuse)
			time.AfterFunc(15*time.Second, func() {
				heapPerCall := (testutil.MeasureLiveHeap() - heapBefore) / tc.calls
				runtime.ReadMemStats(&stats)
				t.Logf("%d bytes of heap and %d of stack per call", heapPerCall, (int64(stats.StackInuse)-stackBefore)/tc.calls)
				assert.Less(t, heapPerCall, tc.maxBytes)
			})
			results := testutil.RunConcurrently(int(tc.calls), func(int) testutil.Result {
				return testutil.Do(transport, testutil.WithContentLength(testutil.NewRequest(ctx, "GET", testutil.URL, io.LimitReader(testutil.InfiniteReader, 64<<10)), 64<<10))
			})
			assert.EqualValues(t, tc.calls, testutil.CountIf(results, func(r testutil.Result) bool { return errors.Is(r.Err, context.Canceled) }))
		})
	}
}
