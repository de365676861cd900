package blackbox

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestAttemptTimeout(t *testing.T) {
	testutil.RunSynctest(t, "retries an idempotent request", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Hang, testutil.Respond(200))
		tr := testutil.NewTimeoutTransport(base, time.Second)
		r := testutil.GetWithEvents(t.Context(), tr, testutil.URL)
		assert.Equal(t, "OK", r.Body)
		assert.Equal(t, time.Second, r.Elapsed)
		assert.Equal(t, "timeout", r.Events[0].Cause)
		assert.Equal(t, "1", base.Requests[1].Header.Get("Retry-Attempt"))
		assert.InDelta(t, 50, testutil.GetHealth(t, tr, testutil.URL).Credit, 0.01, "the token was refunded")
		assert.Error(t, base.Requests[1].Context().Err(), "the attempt's context is canceled when its body ends")
	})
	testutil.RunSynctest(t, "does not retry a POST", func(t *testing.T) {
		r := testutil.DoWithEvents(testutil.NewTimeoutTransport(testutil.NewScriptedTransport(t, testutil.Hang), time.Second), testutil.NewRequest(t.Context(), "POST", testutil.URL, nil))
		assert.ErrorIs(t, r.Err, context.DeadlineExceeded)
		assert.Equal(t, httpretry.ReasonUnsafe, r.StopEvent().Reason)
	})
	testutil.RunSynctest(t, "closes a response that arrives after the timeout", func(t *testing.T) {
		respondAfterCancel := func(req *http.Request) (*http.Response, error) {
			<-req.Context().Done()
			return testutil.Respond(200)(req)
		}
		assert.Equal(t, "Accepted", testutil.Get(t.Context(), testutil.NewTimeoutTransport(testutil.NewScriptedTransport(t, respondAfterCancel, testutil.Respond(202)), time.Second), testutil.URL).Body)
	})
	testutil.RunSynctest(t, "opens the breaker", func(t *testing.T) {
		testutil.TripBreaker(t, testutil.NewTimeoutTransport(testutil.NewScriptedTransport(t, testutil.Hang), time.Millisecond))
	})
}

func TestAttemptTimeoutOnRealConnections(t *testing.T) {
	t.Parallel()
	var group sync.WaitGroup
	defer group.Wait()
	for _, p := range []testutil.Protocol{"HTTP1", "HTTP2"} {
		startSubtest(t, &group, string(p), func(t *testing.T) {
			s := p.Serve(t, testutil.NeverRespond)
			stalled, _ := io.Pipe()
			for _, body := range []io.Reader{nil, strings.NewReader("x"), stalled} {
				_, err := (&http.Client{Transport: testutil.NewTimeoutTransport(s.Pool, 30*time.Millisecond)}).Do(testutil.NewRequest(t.Context(), "PUT", s.URL, body))
				var urlErr *url.Error
				require.ErrorAs(t, err, &urlErr)
				assert.True(t, urlErr.Timeout())
				assert.ErrorContains(t, err, "AttemptTimeout")
			}
		})
	}
}

func TestAttemptTimeoutExcludesResponseBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, func(req *http.Request) (*http.Response, error) {
			slow := testutil.ReaderFunc(func([]byte) (int, error) {
				_, err := testutil.Delay(time.Hour, testutil.FailWith(io.EOF))(req)
				return 0, err
			})
			return testutil.RespondWithBody(200, testutil.TrackBody(io.MultiReader(slow, strings.NewReader("event"))))(req)
		})
		assert.Equal(t, "event", testutil.Get(t.Context(), testutil.NewTimeoutTransport(base, time.Second), testutil.URL).Body)
	})
}

const ms = time.Millisecond

func newHedgingTransport(base http.RoundTripper) *httpretry.Transport {
	return &httpretry.Transport{Base: base, Policy: httpretry.Policy{HedgeAfter: 60 * ms, MaxAttempts: 2}}
}

func TestHedgeOutcomes(t *testing.T) {
	ignoreCancel := func(req *http.Request) (*http.Response, error) {
		time.Sleep(time.Second)
		return testutil.Respond(202)(req)
	}
	for name, c := range map[string]struct {
		first, second    testutil.RoundTripFunc
		status, attempts int
		elapsed          time.Duration
	}{
		"a response before HedgeAfter":         {testutil.Delay(59*ms, testutil.Respond(200)), nil, 200, 1, 59 * ms},
		"the hedge wins":                       {testutil.Hang, testutil.Delay(10*ms, testutil.Respond(200)), 200, 2, 70 * ms},
		"the first attempt wins":               {testutil.Delay(70*ms, testutil.Respond(404)), testutil.Hang, 404, 2, 70 * ms},
		"a loser that ignores cancel":          {ignoreCancel, testutil.Respond(200), 200, 2, 60 * ms},
		"a fast failure does not win":          {testutil.Delay(time.Second, testutil.Respond(200)), testutil.Respond(503), 200, 2, time.Second},
		"a permanent error does not win":       {testutil.Delay(time.Second, testutil.Respond(200)), testutil.FailWith(testutil.ErrInjected), 200, 2, time.Second},
		"a response outranks an error":         {testutil.Delay(time.Second, testutil.FailWith(testutil.ErrReset)), testutil.Respond(503), 503, 2, time.Second},
		"Retry-After outranks a plain failure": {testutil.Delay(time.Second, testutil.Respond(500)), testutil.Respond(429, "Retry-After", "9"), 429, 2, time.Second},
		"X-Should-Retry outranks Retry-After":  {testutil.Delay(time.Second, testutil.Respond(429, "Retry-After", "9")), testutil.Respond(500, "X-Should-Retry", "false"), 500, 2, time.Second},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, c.first, c.second)
			r := testutil.GetWithEvents(t.Context(), newHedgingTransport(base), testutil.URL)
			assert.Equal(t, http.StatusText(c.status), r.Body)
			assert.Equal(t, c.elapsed, r.Elapsed)
			assert.Equal(t, c.attempts, r.StopEvent().Attempt)
			time.Sleep(time.Second)
			for _, attempt := range base.Requests {
				assert.Error(t, attempt.Context().Err())
			}
		})
	}
}

func TestHedge(t *testing.T) {
	testutil.RunSynctest(t, "has an attempt header, costs a token and emits an event", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Hang, testutil.Respond(200))
		tr := newHedgingTransport(base)
		r := testutil.DoWithEvents(tr, testutil.NewRequest(t.Context(), "QUERY", testutil.URL, strings.NewReader("q")))
		assert.Equal(t, httpretry.Event{Kind: httpretry.EventHedge, Method: "QUERY", Host: "api.test", Attempt: 1, Elapsed: 60 * time.Millisecond}, r.Events[0])
		assert.Equal(t, "1", base.Requests[1].Header.Get("Retry-Attempt"))
		assert.Equal(t, "q", base.Requests[1].Body)
		assert.InDelta(t, 49, testutil.GetHealth(t, tr, testutil.URL).Credit, 0.01)
	})
	testutil.RunSynctest(t, "is followed by retries", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Delay(time.Second, testutil.Respond(500)))
		testutil.Get(t.Context(), &httpretry.Transport{Base: base, Policy: httpretry.Policy{HedgeAfter: ms}}, testutil.URL)
		require.Equal(t, 4, base.RequestCount())
		assert.Equal(t, "3", base.Requests[3].Header.Get("Retry-Attempt"))
	})
	testutil.RunSynctest(t, "is canceled with the call", func(t *testing.T) {
		r := testutil.Get(testutil.CancelAfter(t, time.Second), newHedgingTransport(testutil.NewScriptedTransport(t, testutil.Hang, testutil.Respond(503))), testutil.URL)
		assert.Equal(t, context.Canceled, r.Err)
		assert.Equal(t, time.Second, r.Elapsed)
	})
	testutil.RunSynctest(t, "panics on the caller's goroutine", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Hang, func(*http.Request) (*http.Response, error) { panic("base") })
		assert.PanicsWithValue(t, "base", func() { testutil.Get(t.Context(), newHedgingTransport(base), testutil.URL) })
	})
	testutil.RunSynctest(t, "stays within the budget", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Delay(time.Second, testutil.Respond(200)))
		tr := newHedgingTransport(base)
		assert.Equal(t, 1000, testutil.CountIf(testutil.RunConcurrently(1000, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) }), testutil.IsSuccess))
		assert.Equal(t, 1050, base.RequestCount())
	})
	testutil.RunSynctest(t, "is not sent to an open circuit", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(503))
		tr := newHedgingTransport(base)
		testutil.TripBreaker(t, tr)
		base.SetSteps(testutil.Delay(time.Second, testutil.Respond(200)))
		assert.Equal(t, 200, testutil.GetWithEvents(t.Context(), tr, testutil.URL).Status)
		assert.Equal(t, 11, base.RequestCount())
	})
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		s := p.Serve(t, testutil.NeverRespond, testutil.NewStatusHandler(200, testutil.GenerateRandomString(1<<20)))
		assert.True(t, testutil.GenerateRandomString(1<<20) == testutil.GetWithEvents(t.Context(), newHedgingTransport(s.Pool), s.URL).Body)
	})
}

func TestIneligibleRequestsAreNotHedged(t *testing.T) {
	for name, newRequest := range map[string]func(ctx context.Context) *http.Request{
		"PUT":    func(ctx context.Context) *http.Request { return testutil.NewRequest(ctx, "PUT", testutil.URL, nil) },
		"DELETE": func(ctx context.Context) *http.Request { return testutil.NewRequest(ctx, "DELETE", testutil.URL, nil) },
		"keyed POST": func(ctx context.Context) *http.Request {
			return testutil.NewRequest(ctx, "POST", testutil.URL, nil, "Idempotency-Key", "k")
		},
		"a retry": func(ctx context.Context) *http.Request {
			return testutil.NewRequest(ctx, "GET", testutil.URL, nil, "Retry-Attempt", "1")
		},
		"an upgrade": func(ctx context.Context) *http.Request {
			return testutil.NewRequest(ctx, "GET", testutil.URL, nil, "Upgrade", "websocket")
		},
		"a GET that advances a cursor": func(ctx context.Context) *http.Request {
			return testutil.NewRequest(ctx, "GET", testutil.URL+"/_search/scroll", nil)
		},
		"a stream": func(ctx context.Context) *http.Request {
			return testutil.NewRequest(ctx, "QUERY", testutil.URL, testutil.TrackBody(strings.NewReader("q")))
		},
		"a GetBody that returns the same reader": func(ctx context.Context) *http.Request {
			req := testutil.NewRequest(ctx, "QUERY", testutil.URL, strings.NewReader("q"))
			req.GetBody = func() (io.ReadCloser, error) { return req.Body, nil }
			return req
		},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Delay(time.Second, testutil.Respond(200)))
			tr := newHedgingTransport(base)
			tr.Policy.SafePOST = true
			testutil.Do(tr, newRequest(t.Context()))
			assert.Equal(t, 1, base.RequestCount())
		})
	}
}

func TestFailedHedgedAttemptReleasesConnection(t *testing.T) {
	hedged := make(chan struct{})
	s := testutil.Protocol("HTTP1").Serve(t, func(w http.ResponseWriter, r *http.Request) {
		<-hedged
		testutil.NewStatusHandler(503, "busy")(w, r)
	}, testutil.NewStatusHandler(200, "ok"))
	s.Pool.MaxConnsPerHost = 1
	tr := newHedgingTransport(s.Pool)
	tr.OnEvent = func(_ context.Context, e httpretry.Event) {
		if e.Kind == httpretry.EventHedge {
			close(hedged)
		}
	}
	assert.Equal(t, "ok", testutil.Get(testutil.WithTimeout(t, 10*time.Second), tr, s.URL).Body)
}

func TestAttemptContextIsCanceledAtEOFWithoutClose(t *testing.T) {
	for name, policy := range map[string]httpretry.Policy{"AttemptTimeout": {AttemptTimeout: time.Hour}, "HedgeAfter": {HedgeAfter: time.Hour}, "StallTimeout": {StallTimeout: time.Hour}} {
		tr, before := &httpretry.Transport{Base: testutil.Respond(200), Policy: policy}, testutil.MeasureLiveHeap()
		for range 5_000 {
			resp, err := tr.RoundTrip(testutil.NewRequest(t.Context(), "GET", testutil.URL, nil))
			require.NoError(t, err)
			_, _ = io.Copy(io.Discard, resp.Body)
		}
		assert.Less(t, testutil.MeasureLiveHeap()-before, int64(125<<10), name)
	}
}

func TestPOSTThatTimesOutWhileConnectingIsRetried(t *testing.T) {
	t.Parallel()
	s := testutil.Protocol("HTTP1").Serve(t, testutil.NewStatusHandler(200, "ok"))
	var dials atomic.Int32
	s.Pool.DialContext = func(_ context.Context, network, addr string) (net.Conn, error) {
		if dials.Add(1) == 1 {
			<-t.Context().Done()
			return nil, testutil.ErrInjected
		}
		return net.Dial(network, addr)
	}
	assert.Equal(t, "ok", testutil.Do(testutil.NewTimeoutTransport(s.Pool, 500*ms), testutil.NewRequest(t.Context(), "POST", s.URL, strings.NewReader("charge"))).Body)
}

func TestStallTimeout(t *testing.T) {
	testutil.RunSynctest(t, "counts only the time in Read", func(t *testing.T) {
		pr, pw := io.Pipe()
		go func() {
			for range 5 {
				_, _ = io.WriteString(pw, "x")
				time.Sleep(900 * ms)
			}
		}()
		resp, err := (&httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.RespondWithBody(200, pr)), Policy: httpretry.Policy{StallTimeout: time.Second}}).RoundTrip(testutil.NewRequest(t.Context(), "GET", testutil.URL, nil))
		require.NoError(t, err)
		defer resp.Body.Close()
		time.Sleep(time.Hour)
		start := time.Now()
		actual, err := io.ReadAll(resp.Body)
		assert.Equal(t, "xxxxx", string(actual))
		assert.ErrorContains(t, err, "StallTimeout")
		assert.Equal(t, 4*900*ms+time.Second, time.Since(start))
	})
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		s := p.Serve(t, func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			testutil.NeverRespond(w, r)
		})
		r := testutil.Get(t.Context(), &httpretry.Transport{Base: s.Pool, Policy: httpretry.Policy{StallTimeout: 30 * ms}}, s.URL)
		assert.True(t, os.IsTimeout(r.ReadErr), r.ReadErr)
	})
}

type blockingBudget struct{ httpretry.Budget }

func (blockingBudget) Spend(ctx context.Context, _ httpretry.Destination) bool {
	<-ctx.Done()
	return false
}

func TestBlockedBudgetDoesNotDelayResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr := newHedgingTransport(testutil.NewScriptedTransport(t, testutil.Delay(70*ms, testutil.Respond(200))))
		tr.Policy.Budget = blockingBudget{httpretry.NoBudget}
		assert.Equal(t, 70*ms, testutil.Get(t.Context(), tr, testutil.URL).Elapsed)
	})
}
