package blackbox

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestOnlyPaceDelaysANewCall(t *testing.T) {
	for _, pace := range []bool{false, true} {
		testutil.RunSynctest(t, fmt.Sprint(pace), func(t *testing.T) {
			var logged bytes.Buffer
			tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(200), testutil.Respond(200), testutil.Respond(429, "Retry-After", "4"), testutil.Respond(200)), Policy: httpretry.Policy{Pace: pace}}
			tr.OnEvent = httpretry.Log(slog.New(slog.NewTextHandler(&logged, nil)))
			newTenantRequest := func(tenant string) *http.Request {
				return testutil.NewRequest(t.Context(), "POST", testutil.URL, nil, "Authorization", tenant)
			}
			testutil.Do(tr, newTenantRequest("a"))
			testutil.Do(tr, newTenantRequest("a"))
			throttled := make(chan testutil.Result)
			go func() { throttled <- testutil.DoWithEvents(tr, newTenantRequest("a")) }()
			synctest.Wait()

			assert.Equal(t, httpretry.Health{Credit: 50, RateLimited: 1, Pace: map[bool]float64{true: 0.5}[pace]}, tr.Health(newTenantRequest("a")))
			assert.Equal(t, httpretry.Health{Credit: 50}, tr.Health(newTenantRequest("b")))
			assert.Zero(t, testutil.Do(tr, newTenantRequest("b")).Elapsed, "another tenant")
			assert.Equal(t, pace, testutil.Do(tr, newTenantRequest("a")).Elapsed > 0)

			r := <-throttled
			assert.Equal(t, 200, r.Status)
			assert.InDelta(t, 4.2, r.Events[0].Wait.Seconds(), 0.2)
			assert.Equal(t, []httpretry.Event{
				{Kind: httpretry.EventRetry, Method: "POST", Host: "api.test", Attempt: 1, Wait: r.Events[0].Wait, Status: 429, Cause: "429", RetryAfter: 4 * time.Second},
				{Kind: httpretry.EventRateLimitWait, Method: "POST", Host: "api.test", Attempt: 1, Wait: 2 * time.Minute, Status: 429, Cause: "429", RetryAfter: 4 * time.Second},
			}, r.Events[:2])
			assert.Contains(t, logged.String(), "httpretry: rate_limit_wait")
		})
	}
}

func TestRateLimitQueueExitConditions(t *testing.T) {
	testutil.RunSynctest(t, "cancellation", func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(429, "Retry-After", "60"))}
		r := testutil.Get(testutil.CancelAfter(t, time.Second), tr, testutil.URL)
		assert.Equal(t, context.Canceled, r.Err)
		assert.Zero(t, testutil.GetHealth(t, tr, testutil.URL).RateLimited)
	})
	testutil.RunSynctest(t, "an unsent call is sent at half of its timeout", func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(429, "Retry-After", "60"), testutil.Respond(200)), Policy: httpretry.Policy{Pace: true}}
		testutil.Get(testutil.WithSingleAttempt(t.Context()), tr, testutil.URL)
		r := testutil.Get(testutil.WithTimeout(t, 10*time.Second), tr, testutil.URL)
		assert.Equal(t, []any{200, 5 * time.Second}, []any{r.Status, r.Elapsed})
	})
	testutil.RunSynctest(t, "a full queue returns the 429", func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(429, "Retry-After", "100"))}
		results := testutil.RunAtInterval(10_010, time.Millisecond, func(int) testutil.Result { return testutil.GetWithEvents(t.Context(), tr, testutil.URL) })
		assert.Equal(t, 10, testutil.CountIf(results, func(r testutil.Result) bool {
			return r.StopEvent().Reason == httpretry.ReasonLineFull && r.Elapsed == 0 && r.Body == "Too Many Requests"
		}))
	})
}

func TestRateLimitWaitDoesNotConsumeOutageGracePeriod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Delay(time.Millisecond, testutil.Respond(429, "Retry-After", "60")))
		time.AfterFunc(55*time.Second, func() { base.SetSteps(testutil.FailWith(testutil.ErrRefused)) })
		time.AfterFunc(75*time.Second, func() { base.SetSteps(testutil.Respond(200)) })
		tr := &httpretry.Transport{Base: base}
		assert.Equal(t, 20, testutil.CountIf(testutil.RunConcurrently(20, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) }), testutil.IsSuccess))
	})
}

func TestPermanentlyThrottledCallDoesNotLowerPace(t *testing.T) {
	for _, earlierCallCount := range []int{0, 1, 30} {
		for _, startDelay := range []time.Duration{time.Millisecond, 300 * time.Millisecond, 10 * time.Second, 130 * time.Second} {
			for _, workerCount := range []int{1, 20} {
				testutil.RunSynctest(t, fmt.Sprint(earlierCallCount, startDelay, workerCount), func(t *testing.T) {
					tr := &httpretry.Transport{Policy: httpretry.Policy{Pace: true}, Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
						if req.URL.RawQuery == "oversized" {
							return testutil.Respond(429)(req)
						}
						return testutil.Delay(150*time.Millisecond, testutil.Respond(200))(req)
					})}
					testutil.RunAtInterval(earlierCallCount, time.Second, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) })
					time.Sleep(30 * time.Second)
					go testutil.Get(t.Context(), tr, testutil.URL+"?oversized")
					time.Sleep(startDelay)
					start := time.Now()
					testutil.RunConcurrently(workerCount, func(int) (r testutil.Result) {
						for range 20 / workerCount {
							assert.Equal(t, 200, testutil.Get(t.Context(), tr, testutil.URL).Status)
						}
						return r
					})
					assert.LessOrEqual(t, time.Since(start), 3500*time.Millisecond, "20 sequential calls of 150ms take 3s")
				})
			}
		}
	}
}

func TestRateLimitQueueDrainsBeforeSlowResponsesArrive(t *testing.T) {
	for _, headers := range [][]string{nil, {"Retry-After", "1"}} {
		testutil.RunSynctest(t, fmt.Sprint(headers), func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Delay(10*time.Millisecond, testutil.Respond(429, headers...)))
			time.AfterFunc(time.Second, func() { base.SetSteps(testutil.Delay(10*time.Second, testutil.Respond(200))) })
			tr := &httpretry.Transport{Base: base}
			assert.Equal(t, 200, testutil.CountIf(testutil.RunConcurrently(200, func(int) testutil.Result {
				return testutil.Get(testutil.WithTimeout(t, 30*time.Second), tr, testutil.URL)
			}), testutil.IsSuccess))
		})
	}
}

// newLimitedServer responds after 50ms, with 200 if allow returns true and otherwise with 429.
func newLimitedServer(allow func(*http.Request) bool, throttleHeaders ...string) testutil.RoundTripFunc {
	var mu sync.Mutex
	return func(req *http.Request) (*http.Response, error) {
		mu.Lock()
		allowed := allow(req)
		mu.Unlock()
		respond := testutil.Respond(429, throttleHeaders...)
		if allowed {
			respond = testutil.Respond(200)
		}
		return testutil.Delay(50*time.Millisecond, respond)(req)
	}
}

// newLockoutServer throttles every request for duration, and oversized requests permanently.
func newLockoutServer(duration time.Duration, throttleHeaders ...string) testutil.RoundTripFunc {
	end := time.Now().Add(duration)
	return newLimitedServer(func(req *http.Request) bool { return time.Now().After(end) && req.URL.RawQuery != "oversized" }, throttleHeaders...)
}

// countFailedJobs sends jobCount GETs from workerCount workers.
func countFailedJobs(t *testing.T, tr *httpretry.Transport, workerCount, jobCount int) int {
	var startedCount, failedCount atomic.Int64
	testutil.RunConcurrently(workerCount, func(int) (r testutil.Result) {
		for startedCount.Add(1) <= int64(jobCount) {
			if r = testutil.Get(t.Context(), tr, testutil.URL); !testutil.IsSuccess(r) {
				failedCount.Add(1)
			}
		}
		return r
	})
	return int(failedCount.Load())
}

func TestRetriesDoNotSustainSlidingWindowLockout(t *testing.T) {
	for name, c := range map[string]struct {
		policy      httpretry.Policy
		workerCount int
	}{
		"sequential":              {httpretry.Policy{}, 1},
		"BatchPolicy, 30 workers": {httpretry.BatchPolicy(), 30},
		"Pace, 4 workers":         {httpretry.Policy{Pace: true}, 4},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			var window []time.Time // includes rejected requests
			tr := &httpretry.Transport{Policy: c.policy, Base: newLimitedServer(func(*http.Request) bool {
				window = append(slices.DeleteFunc(window, func(at time.Time) bool { return time.Since(at) >= time.Minute }), time.Now())
				return len(window) <= 10
			})}
			assert.Zero(t, countFailedJobs(t, tr, c.workerCount, 30))
		})
	}
}

func TestEndOfRateLimitIsDetected(t *testing.T) {
	const s = time.Second
	for name, c := range map[string]struct {
		policy                       httpretry.Policy
		headers                      []string
		lockout, timeout, maxElapsed time.Duration
	}{
		"within a quarter of its duration": {lockout: 60 * s, timeout: time.Hour, maxElapsed: 76 * s},
		"within a minute":                  {policy: httpretry.BatchPolicy(), lockout: 1800 * s, timeout: time.Hour, maxElapsed: 1861 * s},
		"shortly before the deadline":      {lockout: 57 * s, timeout: 60 * s, maxElapsed: 60 * s},
		"shortly before RateLimitWait":     {lockout: 117 * s, timeout: time.Hour, maxElapsed: 121 * s},
		"after Retry-After":                {headers: []string{"Retry-After", "2"}, lockout: 90 * s, timeout: time.Hour, maxElapsed: 96 * s},
		"within a short MaxDelay":          {policy: httpretry.Policy{MaxDelay: s, RateLimitWait: time.Hour}, lockout: 90 * s, timeout: time.Hour, maxElapsed: 92 * s},
		"within a custom Backoff": {
			policy:  httpretry.Policy{Backoff: func(int) time.Duration { return 6 * s }, RateLimitWait: time.Hour},
			lockout: 300 * s, timeout: time.Hour, maxElapsed: 307 * s,
		},
	} {
		for _, callCount := range []int{1, 10} {
			testutil.RunSynctest(t, fmt.Sprint(name, "/", callCount), func(t *testing.T) {
				tr := &httpretry.Transport{Policy: c.policy, Base: newLockoutServer(c.lockout, c.headers...)}
				for _, r := range testutil.RunConcurrently(callCount, func(int) testutil.Result {
					return testutil.Get(testutil.WithTimeout(t, c.timeout), tr, testutil.URL)
				}) {
					assert.Equal(t, 200, r.Status)
					assert.LessOrEqual(t, r.Elapsed, c.maxElapsed)
				}
			})
		}
	}
}

func TestPermanentlyThrottledCallDoesNotTakeEveryProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr := &httpretry.Transport{Policy: httpretry.BatchPolicy(), Base: newLockoutServer(time.Minute)}
		go testutil.Get(t.Context(), tr, testutil.URL+"?oversized")
		time.Sleep(time.Second)
		r := testutil.Get(t.Context(), tr, testutil.URL)
		assert.Equal(t, 200, r.Status)
		assert.Less(t, r.Elapsed, 95*time.Second, "the lockout and two probe intervals")
	})
}

func TestRateLimitStateOutlivesProbeInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Delay(time.Second, testutil.Respond(429)))
		tr := &httpretry.Transport{Policy: httpretry.BatchPolicy(), Base: base}
		for range 10 {
			go testutil.Get(t.Context(), tr, testutil.URL)
		}
		time.Sleep(5 * time.Minute)
		sentCount := base.RequestCount()
		time.Sleep(100 * time.Minute)
		assert.InDelta(t, 110, base.RequestCount()-sentCount, 10, "one probe every 49s to 61s")
	})
}

func TestPaceToleratesRateIndependentThrottling(t *testing.T) {
	for _, headers := range [][]string{nil, {"Retry-After", "1"}} {
		testutil.RunSynctest(t, fmt.Sprint(headers), func(t *testing.T) {
			start, attemptCount := time.Now(), 0
			tr := &httpretry.Transport{Policy: httpretry.Policy{Pace: true}, Base: newLimitedServer(func(*http.Request) bool {
				attemptCount++
				return attemptCount%20 != 0
			}, headers...)}
			assert.Zero(t, countFailedJobs(t, tr, 8, 5000))
			assert.Less(t, time.Since(start), 6*time.Minute)
		})
	}
}
