package blackbox

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func newTrippedTransport(t *testing.T) (*httpretry.Transport, *testutil.ScriptedTransport) {
	base := testutil.NewScriptedTransport(t, testutil.Respond(503))
	tr := &httpretry.Transport{Base: base}
	testutil.TripBreaker(t, tr)
	return tr, base
}

func withSingleAttemptAndMaxWait(ctx context.Context) context.Context {
	return httpretry.WithPolicy(ctx, func(p *httpretry.Policy) { p.MaxAttempts, p.MaxWait = 1, time.Minute })
}

func isCircuitOpenResult(r testutil.Result) bool { return errors.Is(r.Err, httpretry.ErrCircuitOpen) }

func TestBreakerQueuesUnsentCallsDuringShortOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr, base := newTrippedTransport(t)
		time.AfterFunc(2*time.Second, func() {
			assert.Equal(t, 200, testutil.GetHealth(t, tr, testutil.URL).Waiting+base.RequestCount()-10)
			assert.Less(t, base.RequestCount(), 10+16)
			base.SetSteps(testutil.Respond(200))
		})
		results := testutil.RunAtInterval(200, 10*time.Millisecond, func(int) testutil.Result {
			return testutil.Do(tr, testutil.NewRequest(t.Context(), "POST", testutil.URL, strings.NewReader("charge")))
		})
		// Only the probes fail.
		assert.GreaterOrEqual(t, testutil.CountIf(results, testutil.IsSuccess), 200-16)
		assert.Equal(t, 10+200, base.RequestCount(), "each is sent once")

		countPer100ms := map[int64]int{}
		for _, req := range base.Requests[10:] {
			countPer100ms[req.At.UnixMilli()/100]++
		}
		for _, n := range countPer100ms {
			assert.LessOrEqual(t, n, 22, "the backlog drains at twice its arrival rate")
		}
	})
}

func TestLongOutageFailsFast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr, base := newTrippedTransport(t)
		testutil.RunAtInterval(2200, 10*time.Millisecond, func(int) testutil.Result {
			return testutil.Get(testutil.WithTimeout(t, 100*time.Millisecond), tr, testutil.URL)
		})
		time.Sleep(time.Until(testutil.GetHealth(t, tr, testutil.URL).NextProbe))
		require.Equal(t, 503, testutil.Get(testutil.WithSingleAttempt(t.Context()), tr, testutil.URL).Status, "this call is the probe, so the next is rejected")

		sent, body := base.RequestCount(), testutil.TrackBody(strings.NewReader("x"))
		r := testutil.DoWithEvents(tr, testutil.NewRequest(t.Context(), "GET", testutil.URL, body))
		assert.Zero(t, r.Elapsed)
		assert.Equal(t, sent, base.RequestCount())
		assert.EqualValues(t, 1, body.Closes.Load())
		assert.Equal(t, httpretry.ReasonCircuitOpen, r.StopEvent().Reason)

		require.ErrorIs(t, r.Err, httpretry.ErrCircuitOpen)
		var open *httpretry.CircuitOpenError
		require.ErrorAs(t, r.Err, &open)
		assert.Regexp(t, `^httpretry: circuit open: not sent to "api.test", whose last failure was 503; next probe in [\d.]+m?s$`, open.Error())
		assert.False(t, open.RetryableError())
		assert.Equal(t, httpretry.Health{Open: true, Cause: "503", NextProbe: open.NextProbe, Credit: testutil.GetHealth(t, tr, testutil.URL).Credit}, testutil.GetHealth(t, tr, testutil.URL))
		time.Sleep(time.Until(open.NextProbe))
		assert.Equal(t, 503, testutil.Get(t.Context(), tr, testutil.URL).Status)
		assert.Equal(t, open.NextProbe, base.Requests[sent].At)
	})
}

func TestRetryRejectedByBreakerReturnsLastResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Delay(time.Millisecond, testutil.Respond(503)))}
		results := testutil.RunConcurrently(50, func(int) testutil.Result { return testutil.GetWithEvents(t.Context(), tr, testutil.URL) })
		assert.Equal(t, 50, testutil.CountIf(results, func(r testutil.Result) bool { return r.Body == "Service Unavailable" && r.Elapsed < 22*time.Second }))
		assert.Greater(t, testutil.CountIf(results, func(r testutil.Result) bool { return r.StopEvent().Reason == httpretry.ReasonCircuitOpen }), 40)
	})
}

func TestBreakerEmitsStateChangeEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var changes []string
		base := testutil.NewScriptedTransport(t, testutil.Respond(502))
		tr := &httpretry.Transport{Base: base, OnEvent: func(_ context.Context, e httpretry.Event) {
			if e.Kind != httpretry.EventStop {
				changes = append(changes, fmt.Sprint(e.Kind, " ", e.Host, " ", e.Status))
			}
		}}
		testutil.TripBreaker(t, tr)
		base.SetSteps(testutil.Respond(404))
		testutil.Get(t.Context(), tr, testutil.URL)
		assert.Equal(t, []string{"breaker_opened api.test 502", "breaker_wait api.test 0", "breaker_closed api.test 404"}, changes)
	})
}

func newLongPollContext(t *testing.T) context.Context { return testutil.WithTimeout(t, 30*time.Second) }

func TestBreakerOpensByOutcomeClass(t *testing.T) {
	for name, c := range map[string]struct {
		step  testutil.RoundTripFunc
		ctx   func(*testing.T) context.Context
		opens bool
	}{
		"503":                {testutil.Respond(503), (*testing.T).Context, true},
		"504":                {testutil.Respond(504), (*testing.T).Context, true},
		"long polls":         {testutil.Hang, newLongPollContext, false},
		"connection refused": {testutil.FailWith(testutil.ErrRefused), (*testing.T).Context, true},
		"expired deadlines":  {testutil.Hang, func(t *testing.T) context.Context { return testutil.WithTimeout(t, time.Second) }, true},
		"cancellation":       {testutil.Hang, func(t *testing.T) context.Context { return testutil.CancelAfter(t, time.Second) }, false},
		"429":                {testutil.Respond(429), (*testing.T).Context, false},
		"404":                {testutil.Respond(404), (*testing.T).Context, false},
		"409 in AlsoRetry":   {testutil.Respond(409), (*testing.T).Context, false},
		"local error":        {testutil.FailWith(testutil.ErrInjected), (*testing.T).Context, false},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, c.step), Policy: httpretry.Policy{AlsoRetry: []int{409}}}
			testutil.RunAtInterval(50, 20*time.Millisecond, func(int) testutil.Result { return testutil.Get(c.ctx(t), tr, testutil.URL) })
			assert.Equal(t, c.opens, testutil.GetHealth(t, tr, testutil.URL).Open)
		})
	}
	testutil.RunSynctest(t, "a low-traffic client", func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(503))}
		for range 5 {
			require.False(t, testutil.GetHealth(t, tr, testutil.URL).Open)
			testutil.Get(testutil.WithSingleAttempt(t.Context()), tr, testutil.URL)
			time.Sleep(time.Second)
		}
		assert.True(t, testutil.GetHealth(t, tr, testutil.URL).Open)
	})
	testutil.RunSynctest(t, "not request body read errors", func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(200))}
		for range 50 {
			testutil.Do(tr, testutil.NewRequest(t.Context(), "PUT", testutil.URL, iotest.ErrReader(testutil.ErrReset)))
		}
		assert.False(t, testutil.GetHealth(t, tr, testutil.URL).Open)
	})
	testutil.RunSynctest(t, "not a few callers with short timeouts", func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Delay(100*time.Millisecond, testutil.Respond(200)))}
		tr.OnEvent = func(_ context.Context, e httpretry.Event) { assert.NotEqual(t, httpretry.EventBreakerOpened, e.Kind) }
		testutil.RunConcurrently(6, func(i int) (r testutil.Result) {
			for end := time.Now().Add(3 * time.Second); time.Now().Before(end); {
				r = testutil.Get(testutil.WithTimeout(t, map[bool]time.Duration{true: time.Millisecond, false: time.Minute}[i > 0]), tr, testutil.URL)
			}
			return r
		})
	})
}

func TestBreakerRecoversAfterAnyProbeOutcome(t *testing.T) {
	for name, probeStep := range map[string]testutil.RoundTripFunc{
		"hangs":     testutil.Hang,
		"cancelled": testutil.FailWith(context.Canceled),
		"panics":    func(*http.Request) (*http.Response, error) { panic("probe") },
		"404":       testutil.Respond(404),
		"429":       testutil.Respond(429),
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr, base := newTrippedTransport(t)
			base.SetSteps(probeStep, testutil.Respond(200))
			go func() {
				defer func() { _ = recover() }()
				testutil.Get(withSingleAttemptAndMaxWait(t.Context()), tr, testutil.URL)
			}()
			time.Sleep(150 * time.Millisecond)
			require.Equal(t, 11, base.RequestCount())
			r := testutil.Get(t.Context(), tr, testutil.URL)
			assert.Equal(t, 200, r.Status)
			assert.Less(t, r.Elapsed, 300*time.Millisecond)
			assert.False(t, testutil.GetHealth(t, tr, testutil.URL).Open)
		})
	}
}

func TestStaleOutcomesDoNotChangeBreakerState(t *testing.T) {
	testutil.RunSynctest(t, "a success sent before the breaker opened", func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Delay(time.Second, testutil.Respond(200)), testutil.Respond(503))}
		go testutil.Get(t.Context(), tr, testutil.URL)
		synctest.Wait()
		testutil.TripBreaker(t, tr)
		time.Sleep(2 * time.Second)
		assert.True(t, testutil.GetHealth(t, tr, testutil.URL).Open)
	})
	testutil.RunSynctest(t, "failures sent before the breaker closed", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Delay(time.Second, testutil.Respond(503)))
		tr := &httpretry.Transport{Base: base}
		for range 100 {
			go testutil.Get(testutil.WithSingleAttempt(t.Context()), tr, testutil.URL)
		}
		synctest.Wait()
		base.SetSteps(testutil.Respond(503))
		testutil.TripBreaker(t, tr)
		base.SetSteps(testutil.Respond(200))
		testutil.Get(t.Context(), tr, testutil.URL)
		time.Sleep(2 * time.Second)
		assert.False(t, testutil.GetHealth(t, tr, testutil.URL).Open)
	})
}

func TestBreakerDoesNotRejectSequentialCaller(t *testing.T) {
	for name, nextURL := range map[string]string{"another route": "http://api.test/healthy", "the same URL": testutil.URL} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Respond(500))
			tr := &httpretry.Transport{Base: base}
			for range 100 {
				require.Equal(t, 500, testutil.Get(t.Context(), tr, testutil.URL).Status)
			}
			base.SetSteps(testutil.Respond(200))
			r := testutil.Get(t.Context(), tr, nextURL)
			assert.Equal(t, 200, r.Status)
			assert.Equal(t, nextURL != testutil.URL, r.Elapsed == 0)
		})
	}
	closedURL := "http://" + testutil.FindClosedPort(t)
	testutil.RunSynctest(t, "no server", func(t *testing.T) {
		tr := &httpretry.Transport{Base: &http.Transport{}}
		for range 50 {
			r := testutil.Get(t.Context(), tr, closedURL)
			require.ErrorContains(t, r.Err, "refused")
			require.NotErrorIs(t, r.Err, httpretry.ErrCircuitOpen)
		}
	})
}

func TestTransportIsReusableAcrossSynctestBubbles(t *testing.T) {
	tr := &httpretry.Transport{Base: testutil.Respond(503)}
	for range 3 {
		synctest.Test(t, func(t *testing.T) {
			testutil.TripBreaker(t, tr)
			time.Sleep(time.Second)
			testutil.RunConcurrently(5, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) })
		})
	}
}

func TestBreakerWaitLimits(t *testing.T) {
	measureWaits := func(t *testing.T, breaker *httpretry.Breaker, policy httpretry.Policy, ctx func() context.Context) (maxElapsed time.Duration, immediateCount int) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(503)), Breaker: breaker, Policy: policy}
		testutil.TripBreaker(t, tr)
		testutil.Do(tr, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil)) // extends the failure pattern to POSTs, which are not retried
		for _, r := range testutil.RunConcurrently(50, func(int) testutil.Result {
			return testutil.Do(tr, testutil.NewRequest(ctx(), "POST", testutil.URL, nil))
		}) {
			require.True(t, r.Status == 503 || isCircuitOpenResult(r) || errors.Is(r.Err, context.Canceled), r.Err)
			if maxElapsed = max(maxElapsed, r.Elapsed); r.Elapsed == 0 {
				immediateCount++
			}
		}
		return maxElapsed, immediateCount
	}
	synctest.Test(t, func(t *testing.T) {
		maxElapsed, _ := measureWaits(t, nil, httpretry.Policy{}, t.Context)
		assert.Equal(t, 20*time.Second, maxElapsed)
		maxElapsed, _ = measureWaits(t, &httpretry.Breaker{MaxWait: 5 * time.Second}, httpretry.Policy{MaxWait: time.Hour}, t.Context)
		assert.Equal(t, 5*time.Second, maxElapsed)
		maxElapsed, _ = measureWaits(t, &httpretry.Breaker{MaxWait: time.Hour}, httpretry.Policy{}, t.Context)
		assert.Equal(t, 20*time.Second, maxElapsed, "Breaker.MaxWait is only an upper bound")
		maxElapsed, _ = measureWaits(t, nil, httpretry.Policy{MaxAttempts: 3}, t.Context)
		assert.Equal(t, 600*time.Millisecond, maxElapsed, "two backoffs")
		maxElapsed, _ = measureWaits(t, nil, httpretry.Policy{MaxWait: 30 * time.Second}, t.Context)
		assert.Equal(t, 30*time.Second, maxElapsed)
		maxElapsed, _ = measureWaits(t, nil, httpretry.Policy{MaxWait: time.Second}, t.Context)
		assert.Equal(t, time.Second, maxElapsed)
		maxElapsed, _ = measureWaits(t, nil, httpretry.Policy{}, func() context.Context { return testutil.WithTimeout(t, 2*time.Second) })
		assert.Equal(t, 1800*time.Millisecond, maxElapsed)
		maxElapsed, _ = measureWaits(t, nil, httpretry.Policy{}, func() context.Context { return testutil.CancelAfter(t, time.Second) })
		assert.Equal(t, time.Second, maxElapsed)
		_, immediateCount := measureWaits(t, &httpretry.Breaker{MaxWaiters: 20}, httpretry.Policy{}, t.Context)
		assert.Equal(t, 30, immediateCount)
		_, immediateCount = measureWaits(t, &httpretry.Breaker{MaxWait: httpretry.Off}, httpretry.Policy{}, t.Context)
		assert.Equal(t, 50, immediateCount)
	})
}

func TestOnEventRunsWithoutLocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type nested struct{}
		seenKinds := sync.Map{}
		base := testutil.NewScriptedTransport(t, testutil.Respond(503))
		tr := &httpretry.Transport{Base: base}
		tr.OnEvent = func(ctx context.Context, e httpretry.Event) {
			if ctx.Value(nested{}) == nil {
				seenKinds.Store(e.Kind, true)
				time.Sleep(10 * time.Millisecond)
				testutil.GetHealth(t, tr, testutil.URL)
				if e.Kind != httpretry.EventRetry {
					testutil.Get(testutil.WithSingleAttempt(context.WithValue(ctx, nested{}, true)), tr, testutil.URL)
				}
			}
		}
		time.AfterFunc(time.Second, func() { base.SetSteps(testutil.Respond(200)) })
		results := testutil.RunConcurrently(30, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) })
		assert.Equal(t, 30, testutil.CountIf(results, testutil.IsSuccess))
		for _, kind := range []httpretry.EventKind{httpretry.EventRetry, httpretry.EventStop, httpretry.EventBreakerOpened} {
			_, ok := seenKinds.Load(kind)
			assert.True(t, ok, kind)
		}
	})
}

func TestOpenBreakerBlocksOnlyMatchingRoutes(t *testing.T) {
	for name, c := range map[string]struct {
		failingMethod, paths, method, path string
		bypasses                           bool
	}{
		"the failing path":                 {"GET", "/a", "GET", "/a", false},
		"another path":                     {"GET", "/a", "GET", "/b", true},
		"a deeper path":                    {"GET", "/a", "GET", "/a/b", true},
		"another method":                   {"POST", "/a", "GET", "/a", true},
		"a wildcard segment":               {"GET", "/u/ann /u/bob", "GET", "/u/cy", false},
		"outside the wildcard's prefix":    {"GET", "/u/ann /u/bob", "GET", "/orders", true},
		"another last segment":             {"GET", "/repos/a/stats /repos/b/stats", "GET", "/repos/a/issues", true},
		"any depth under a common prefix":  {"GET", "/v1/a /v1/b/c", "GET", "/v1/x/y/z", false},
		"outside the common prefix":        {"GET", "/v1/a /v1/b/c", "GET", "/v2/a", true},
		"any path without a common prefix": {"GET", "/a /b/c", "GET", "/z", false},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(503)), Policy: httpretry.Policy{MaxAttempts: 1}}
			paths := strings.Fields(c.paths)
			for i := range 10 {
				testutil.Do(tr, testutil.NewRequest(t.Context(), c.failingMethod, "http://api.test"+paths[i%len(paths)], nil))
			}
			require.True(t, testutil.GetHealth(t, tr, testutil.URL).Open)
			assert.Equal(t, c.bypasses, testutil.Do(tr, testutil.NewRequest(withSingleAttemptAndMaxWait(t.Context()), c.method, "http://api.test"+c.path, nil)).Elapsed == 0)
		})
	}
}

func TestBacklogDrainsWhenProbesStopFailing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr, base := newTrippedTransport(t)
		base.SetSteps(testutil.Respond(503), testutil.Delay(time.Minute, testutil.Respond(200)))
		results := testutil.RunAtInterval(100, 10*time.Millisecond, func(int) testutil.Result { return testutil.GetWithEvents(t.Context(), tr, testutil.URL) })
		assert.Equal(t, 100, testutil.CountIf(results, testutil.IsSuccess))
		assert.Equal(t, 1, testutil.CountIf(results, func(r testutil.Result) bool { return r.CountEvents(httpretry.EventBreakerClosed) > 0 }))
	})
}

func TestProbesRotateAmongCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr, base := newTrippedTransport(t)
		testutil.RunAtInterval(100, time.Millisecond, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) })
		for _, probe := range base.Requests {
			assert.Empty(t, probe.Header.Get("Retry-Attempt"))
		}
	})
}

// The low-traffic token limit leaves gaps between attempts, which are not idle time.
func TestLowTrafficProcessFailsFastInLongOutage(t *testing.T) {
	for _, interval := range []time.Duration{time.Second, 2 * time.Second, 3 * time.Second, 5 * time.Second} {
		testutil.RunSynctest(t, interval.String(), func(t *testing.T) {
			transport := &httpretry.Transport{Base: testutil.Respond(503)}
			results := testutil.RunAtInterval(int(3*time.Minute/interval), interval, func(int) testutil.Result { return testutil.Get(t.Context(), transport, testutil.URL) })
			assert.Zero(t, testutil.CountIf(results[time.Minute/interval:], func(r testutil.Result) bool { return r.Elapsed > 15*time.Second }))
		})
	}
}
