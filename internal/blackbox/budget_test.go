package blackbox

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

// newExhaustedBudgetTransport returns a Transport whose budget for testutil.URL is exhausted.
func newExhaustedBudgetTransport(t *testing.T, base *testutil.ScriptedTransport) *httpretry.Transport {
	tr := &httpretry.Transport{Base: base, Breaker: httpretry.NoBreaker, Policy: httpretry.Policy{MaxDelay: time.Millisecond}}
	for testutil.GetHealth(t, tr, testutil.URL).Credit >= 0.8 {
		testutil.Get(t.Context(), tr, testutil.URL)
	}
	return tr
}

func TestRetryTokenCost(t *testing.T) {
	for name, c := range map[string]struct {
		steps  []testutil.RoundTripFunc
		strict bool
		spent  float64
	}{
		"a successful retry is refunded":          {steps: []testutil.RoundTripFunc{testutil.Respond(500), testutil.Respond(200)}},
		"a 404 is refunded":                       {steps: []testutil.RoundTripFunc{testutil.Respond(500), testutil.Respond(404)}},
		"Strict disables refunds":                 {steps: []testutil.RoundTripFunc{testutil.Respond(500), testutil.Respond(200)}, strict: true, spent: 1},
		"a successful call gets every token back": {steps: []testutil.RoundTripFunc{testutil.Respond(500), testutil.Respond(500), testutil.Respond(500), testutil.Respond(200)}},
		"a failed call gets no token back":        {steps: []testutil.RoundTripFunc{testutil.Respond(500)}, spent: 3},
		"an unsent attempt is free":               {steps: []testutil.RoundTripFunc{testutil.FailWith(testutil.ErrRefused), testutil.FailWith(testutil.ErrRefused), testutil.Respond(200)}, strict: true},
		"a 429 is free":                           {steps: []testutil.RoundTripFunc{testutil.Respond(429)}, strict: true},
		"probes cost tokens":                      {steps: []testutil.RoundTripFunc{testutil.Respond(503)}, spent: 15},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr := testutil.NewFastTransport(testutil.NewScriptedTransport(t, c.steps...))
			tr.Policy.Budget = &httpretry.LocalBudget{Strict: c.strict}
			testutil.Get(t.Context(), tr, testutil.URL)
			assert.InDelta(t, 50-c.spent, testutil.GetHealth(t, tr, testutil.URL).Credit, 0.05)
		})
	}
}

func TestBacklogAfterRecoveryBypassesBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Delay(time.Millisecond, testutil.Respond(503)))
		time.AfterFunc(time.Second, func() { base.SetSteps(testutil.Respond(200)) })
		tr := &httpretry.Transport{Base: base, Policy: httpretry.Policy{Budget: &httpretry.LocalBudget{Reserve: 1, Strict: true}}}
		assert.Equal(t, 500, testutil.CountIf(testutil.RunConcurrently(500, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) }), testutil.IsSuccess))
	})
}

func TestLowTrafficClientKeepsItsRetries(t *testing.T) {
	for _, period := range []time.Duration{30 * time.Second, time.Minute} {
		testutil.RunSynctest(t, period.String(), func(t *testing.T) {
			tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(500))}
			for range 100 {
				require.Equal(t, 4, testutil.GetWithEvents(t.Context(), tr, testutil.URL).StopEvent().Attempt)
				time.Sleep(period)
			}
		})
	}
}

func TestSuccessesRefillExhaustedBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(500))
		tr := newExhaustedBudgetTransport(t, base)
		r := testutil.GetWithEvents(t.Context(), tr, testutil.URL)
		assert.Equal(t, "Internal Server Error", r.Body)
		assert.InDelta(t, 0.0025, r.Elapsed.Seconds(), 0.0005, "a backoff and two MaxDelays")
		assert.Equal(t, httpretry.ReasonNoCredit, r.StopEvent().Reason)

		base.SetSteps(testutil.Respond(200))
		for range 1000 {
			testutil.GetWithEvents(t.Context(), tr, testutil.URL)
		}
		base.SetSteps(testutil.Respond(503), testutil.Respond(200))
		assert.Equal(t, 200, testutil.GetWithEvents(t.Context(), tr, testutil.URL).Status)
	})
}

func TestSimultaneousFailuresStayWithinTheBudget(t *testing.T) {
	for name, breaker := range map[string]*httpretry.Breaker{"default": nil, "no breaker": httpretry.NoBreaker} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Delay(time.Millisecond, testutil.Respond(503)))
			tr := &httpretry.Transport{Base: base, Breaker: breaker}
			results := testutil.RunConcurrently(1000, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) })
			assert.Equal(t, 1000, testutil.CountIf(results, func(r testutil.Result) bool { return r.Body == "Service Unavailable" }))
			assert.LessOrEqual(t, base.RequestCount(), 1000+50+30)
			if breaker != nil {
				assert.GreaterOrEqual(t, testutil.CountIf(results, func(r testutil.Result) bool { return r.Elapsed == time.Millisecond }), 1000-50-64, "calls beyond the reserve and the waiter limit fail immediately")
			}
		})
	}
}

func TestStateIsKeyedByDestination(t *testing.T) {
	testutil.RunSynctest(t, "scheme, host and port", func(t *testing.T) {
		tr := newExhaustedBudgetTransport(t, testutil.NewScriptedTransport(t, testutil.Respond(503)))
		assert.Less(t, testutil.GetHealth(t, tr, "http://user@api.test:80/other").Credit, 1.0)
		for _, url := range []string{"https://api.test", "http://api.test:8080", "http://other.test"} {
			assert.InDelta(t, 50, testutil.GetHealth(t, tr, url).Credit, 0, url)
		}
	})
	testutil.RunSynctest(t, "a key function, and state shared by Transports", func(t *testing.T) {
		budget, breaker := &httpretry.LocalBudget{Reserve: 7, Ratio: 1e-9}, &httpretry.Breaker{Failures: 2}
		newTransport := func() *httpretry.Transport {
			return &httpretry.Transport{
				Base: testutil.Respond(503), Breaker: breaker, Policy: httpretry.Policy{Budget: budget, MaxAttempts: 2},
				Key: func(req *http.Request) string { return req.URL.Query().Get("tenant") },
			}
		}
		testutil.Get(t.Context(), newTransport(), "http://one.test/?tenant=a")
		a, b := testutil.GetHealth(t, newTransport(), "http://two.test/?tenant=a"), testutil.GetHealth(t, newTransport(), "http://one.test/?tenant=b")
		assert.True(t, a.Open)
		assert.InDelta(t, 6, a.Credit, 0.2)
		assert.Equal(t, httpretry.Health{Credit: 7}, b)
	})
}

func TestManyHostsUseBoundedMemory(t *testing.T) {
	for status, limit := range map[int]int64{200: 1 << 20, 503: 16 << 20} {
		testutil.RunSynctest(t, fmt.Sprint(status), func(t *testing.T) {
			tr := &httpretry.Transport{Policy: httpretry.Policy{MaxDelay: 1}, Base: testutil.RespondWithBody(status, http.NoBody)}
			req, before := testutil.NewRequest(t.Context(), "GET", testutil.URL, nil), testutil.MeasureLiveHeap()
			for i := range 36_000 {
				req.URL.Host = fmt.Sprint("host", i, ".test")
				tr.Policy.MaxAttempts = 1 + i/24_000 // retries are slow under -race, and the last ones fill the budget's map
				_, _ = tr.RoundTrip(req)
			}
			assert.Less(t, testutil.MeasureLiveHeap()-before, limit)
			assert.Equal(t, status == 503, tr.Health(req).Credit < 50, "the newest host is still tracked")
		})
	}
}

// For any settings, failed retries are at most 10% of calls, plus the reserve, the
// time-based refill, and the negative balance that recovery tokens may cause.
// A retry is wasted if its call fails anyway.
func TestWastedRetriesStayWithinRatioForAnySettings(t *testing.T) {
	const span = 300 * time.Second
	// Retries with recovery tokens are not charged, and some are in flight when the next outage starts.
	const recoveryAllowance = 8
	budgetLimitedCount := 0
	for seed := range uint64(120) {
		synctest.Test(t, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 8))
			policy := httpretry.Policy{
				MaxAttempts: testutil.PickRandom(rng, 0, 0, 2, 3, 30), MaxWait: testutil.PickRandom(rng, 0, 0, time.Second, 10*time.Second),
				BaseDelay: testutil.PickRandom(rng, 0, time.Millisecond, 50*time.Millisecond), MaxDelay: testutil.PickRandom(rng, 0, 0, 200*time.Millisecond, time.Second),
			}
			if policy.MaxWait == 0 && rng.IntN(4) == 0 {
				policy.MaxDelay = time.Millisecond
			}
			callCount, failure := testutil.PickRandom(rng, 30, 300, 1500), testutil.PickRandom(rng, testutil.Respond(500), testutil.Respond(502), testutil.Respond(503), testutil.Respond(504), testutil.FailWith(testutil.ErrReset))
			failureRatio, healthySeconds, latency := testutil.PickRandom(rng, 1, 1, 0.9, 0.5), testutil.PickRandom[int64](rng, 0, 0, 3), testutil.PickRandom(rng, time.Millisecond, time.Second)
			var wastedRetries, recoveryCount atomic.Int64
			start := time.Now()
			tr := &httpretry.Transport{Policy: policy, Breaker: testutil.PickRandom(rng, nil, nil, httpretry.NoBreaker)}
			tr.Base = testutil.Delay(latency, func(req *http.Request) (*http.Response, error) {
				if time.Now().Unix()%15 < healthySeconds || rand.Float64() >= failureRatio {
					return testutil.Respond(200)(req)
				}
				return failure(req)
			})
			testutil.RunAtInterval(callCount, span/time.Duration(callCount), func(int) testutil.Result {
				result := testutil.GetWithEvents(t.Context(), tr, testutil.URL)
				recoveryCount.Add(int64(result.CountEvents(httpretry.EventBreakerClosed)))
				if !testutil.IsSuccess(result) {
					wastedRetries.Add(int64(max(0, result.StopEvent().Attempt-1)))
				}
				return result
			})
			maxWastedRetries := 0.1*float64(callCount) + 50 + time.Since(start).Seconds()/10 + float64(recoveryAllowance*recoveryCount.Load())
			assert.LessOrEqual(t, float64(wastedRetries.Load()), maxWastedRetries, "seed %d", seed)
			if float64(wastedRetries.Load()) > maxWastedRetries/2 {
				budgetLimitedCount++
			}
		})
	}
	assert.Greater(t, budgetLimitedCount, 30, "scenarios that use over half of the budget")
}

func TestAllCallsWithMaxWaitWaitForTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		faultEnd := time.Now().Add(10 * time.Second)
		tr := &httpretry.Transport{Policy: httpretry.Policy{MaxWait: 5 * time.Minute}}
		tr.Base = testutil.Delay(100*time.Millisecond, func(req *http.Request) (*http.Response, error) {
			if time.Now().Before(faultEnd) && rand.IntN(2) == 0 {
				return testutil.Respond(503)(req)
			}
			return testutil.Respond(200)(req)
		})
		testutil.RunConcurrently(200, func(int) (r testutil.Result) {
			for range 50 {
				assert.Equal(t, 200, testutil.Get(t.Context(), tr, testutil.URL).Status)
			}
			return r
		})
	})
}

// Both fault patterns return 503. A process with over 100ms of idle time between calls is low-traffic.
func TestOnlyLowTrafficProcessWaitsForTokens(t *testing.T) {
	failTwice := func(req *http.Request) bool { return req.Header.Get("Retry-Attempt") != "2" }
	failOneInThree := func(req *http.Request) bool { return req.Header.Get("Retry-Attempt") != "3" && rand.IntN(3) == 0 }
	for name, c := range map[string]struct {
		shouldFail func(*http.Request) bool
		callCount  int
		idleTime   time.Duration
		maxDelay   time.Duration
		waits      bool
	}{
		"a single call":                 {shouldFail: failTwice, callCount: 1},
		"a loop":                        {shouldFail: failTwice, callCount: 50},
		"a loop with 90ms idle time":    {shouldFail: failTwice, callCount: 50, idleTime: 90 * time.Millisecond},
		"1ms MaxDelay":                  {shouldFail: failTwice, callCount: 50, maxDelay: time.Millisecond},
		"a loop, random failures":       {shouldFail: failOneInThree, callCount: 200},
		"1ms MaxDelay, random failures": {shouldFail: failOneInThree, callCount: 200, maxDelay: time.Millisecond},
		"one call every 2s":             {shouldFail: failTwice, callCount: 5, idleTime: 2 * time.Second, waits: true},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr := &httpretry.Transport{Policy: httpretry.Policy{MaxDelay: c.maxDelay}}
			tr.Base = testutil.Delay(20*time.Millisecond, func(req *http.Request) (*http.Response, error) {
				if c.shouldFail(req) {
					return testutil.Respond(503)(req)
				}
				return testutil.Respond(200)(req)
			})
			waits := 0
			for range c.callCount {
				r := testutil.GetWithEvents(t.Context(), tr, testutil.URL)
				require.Equal(t, 200, r.Status)
				waits += r.CountEvents(httpretry.EventBudgetWait)
				time.Sleep(c.idleTime)
			}
			assert.Equal(t, c.waits, waits > 0)
		})
	}
}

func TestEarlierBurstDoesNotBlockLowTrafficRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(500))
		tr := &httpretry.Transport{Base: base}
		for range 3 {
			testutil.Get(t.Context(), tr, testutil.URL)
		}
		time.Sleep(10 * time.Second)
		base.SetSteps(testutil.Respond(503), testutil.Respond(200))
		r := testutil.GetWithEvents(t.Context(), tr, testutil.URL)
		assert.Equal(t, 200, r.Status)
		assert.Zero(t, r.CountEvents(httpretry.EventBudgetWait))
	})
}
