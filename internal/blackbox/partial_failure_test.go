package blackbox

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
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

var partialFailureSeeds = flag.Uint64("partial-failure-seeds", 60, "seeds of each partial failure property")

// A switchableServer responds with its current step. Unlike a ScriptedTransport, it keeps no requests.
type switchableServer struct {
	step atomic.Pointer[testutil.RoundTripFunc]
}

func (s *switchableServer) set(step testutil.RoundTripFunc) { s.step.Store(&step) }

func (s *switchableServer) RoundTrip(req *http.Request) (*http.Response, error) {
	return (*s.step.Load())(req)
}

var respondOK = testutil.Delay(20*time.Millisecond, testutil.Respond(200))

// failFirstAttempts fails the first count attempts of each call.
func failFirstAttempts(count int, failure testutil.RoundTripFunc) testutil.RoundTripFunc {
	return func(req *http.Request) (*http.Response, error) {
		if retry, _ := strconv.Atoi(req.Header.Get("Retry-Attempt")); retry < count {
			return failure(req)
		}
		return respondOK(req)
	}
}

// failWithProbability fails each attempt independently.
func failWithProbability(seed uint64, probability float64, failure, success testutil.RoundTripFunc) testutil.RoundTripFunc {
	var mu sync.Mutex
	rng := rand.New(rand.NewPCG(seed, 2))
	return func(req *http.Request) (*http.Response, error) {
		mu.Lock()
		fails := rng.Float64() < probability
		mu.Unlock()
		if fails {
			return failure(req)
		}
		return success(req)
	}
}

func countFailures(results []testutil.Result) int {
	return len(results) - testutil.CountIf(results, testutil.IsSuccess)
}

func TestBurstSurvivesTwoOutagesAndBudgetRecovers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const callCount = 5000
		var server switchableServer
		var successCount atomic.Int32
		healthy := testutil.Delay(20*time.Millisecond, func(req *http.Request) (*http.Response, error) {
			successCount.Add(1)
			return testutil.Respond(200)(req)
		})
		startOutage := func() {
			server.set(testutil.Delay(5*time.Millisecond, testutil.Respond(503)))
			time.AfterFunc(2*time.Second, func() { server.set(healthy) })
		}
		startOutage()
		go func() {
			for successCount.Load() < callCount/3 && t.Context().Err() == nil {
				time.Sleep(time.Millisecond)
			}
			startOutage()
		}()
		transport := &httpretry.Transport{Base: &server}
		results := testutil.RunConcurrently(callCount, func(int) testutil.Result { return testutil.Get(t.Context(), transport, testutil.URL) })
		assert.LessOrEqual(t, countFailures(results), callCount/100)

		for second := range 600 {
			server.set(respondOK)
			if second%20 == 0 {
				server.set(failFirstAttempts(1, testutil.Respond(503)))
			}
			testutil.Get(t.Context(), transport, testutil.URL)
			time.Sleep(time.Second)
		}
		server.set(failFirstAttempts(1, testutil.Respond(503)))
		result := testutil.Get(t.Context(), transport, testutil.URL)
		assert.Equal(t, 200, result.Status)
		assert.Less(t, result.Elapsed, time.Second)
	})
}

func TestExhaustedBudgetRecoversDuringBrownout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const callsPerSecond = 30
		var server switchableServer
		unavailable := testutil.Delay(5*time.Millisecond, testutil.Respond(503))
		transport := &httpretry.Transport{Base: &server}
		server.set(failWithProbability(1, 0.6, unavailable, respondOK))
		time.AfterFunc(30*time.Second, func() {
			assert.Less(t, testutil.GetHealth(t, transport, testutil.URL).Credit, 10.0)
			server.set(failWithProbability(1, 0.35, unavailable, respondOK))
		})
		results := testutil.RunAtInterval(120*callsPerSecond, time.Second/callsPerSecond, func(int) testutil.Result { return testutil.Get(t.Context(), transport, testutil.URL) })
		lastMinute := results[60*callsPerSecond:]
		assert.Less(t, countFailures(lastMinute), len(lastMinute)/20)
	})
}

func TestCallAfterSurvivedOutageIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var server switchableServer
		server.set(failFor(15*time.Second, testutil.Respond(503)))
		transport := &httpretry.Transport{Base: &server}
		for range 10 {
			require.Equal(t, 200, testutil.Get(t.Context(), transport, testutil.URL).Status)
			time.Sleep(time.Second)
		}
		server.set(failFirstAttempts(1, testutil.Respond(503)))
		result := testutil.Get(t.Context(), transport, testutil.URL)
		assert.Equal(t, 200, result.Status)
		assert.Less(t, result.Elapsed, 2*time.Second)
	})
}

func TestPollerWithRecentFailureSurvivesRestart(t *testing.T) {
	for _, interval := range []time.Duration{time.Second, 5 * time.Second, 15 * time.Second} {
		for _, failure := range []testutil.RoundTripFunc{testutil.Respond(503), testutil.Respond(504), testutil.FailWith(testutil.ErrReset)} {
			testutil.RunSynctest(t, interval.String(), func(t *testing.T) {
				var server switchableServer
				transport := &httpretry.Transport{Base: &server}
				for _, newStep := range []func() testutil.RoundTripFunc{
					func() testutil.RoundTripFunc { return failFirstAttempts(1, failure) },
					func() testutil.RoundTripFunc { return respondOK },
					func() testutil.RoundTripFunc { return failFor(18*time.Second, failure) },
				} {
					server.set(newStep())
					assert.Equal(t, 200, testutil.Get(t.Context(), transport, testutil.URL).Status)
					time.Sleep(interval)
				}
			})
		}
	}
}

const gatewayTimeoutIndex, hangIndex = 3, 6

var randomFailures = []testutil.RoundTripFunc{
	testutil.Delay(5*time.Millisecond, testutil.Respond(500)),
	testutil.Delay(5*time.Millisecond, testutil.Respond(502)),
	testutil.Delay(5*time.Millisecond, testutil.Respond(503)),
	testutil.Delay(time.Second, testutil.Respond(504)),
	testutil.Delay(time.Millisecond, testutil.FailWith(testutil.ErrRefused)),
	testutil.Delay(5*time.Millisecond, testutil.FailWith(testutil.ErrReset)),
	testutil.Hang,
}

// measureRetries returns how many calls of a fixed series of faults succeed.
func measureRetries(ctx context.Context, transport *httpretry.Transport, server *switchableServer) (successCounts [3]int) {
	get := func(int) testutil.Result {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		return testutil.Get(ctx, transport, testutil.URL)
	}
	server.set(failFirstAttempts(1, testutil.Respond(503)))
	if result := get(0); testutil.IsSuccess(result) && result.Elapsed < 300*time.Millisecond {
		successCounts[0] = 1
	}
	server.set(failFirstAttempts(2, testutil.Respond(500)))
	successCounts[1] = testutil.CountIf(testutil.RunConcurrently(20, get), testutil.IsSuccess)
	if transport.Policy.MaxAttempts == 0 {
		server.set(failFor(10*time.Second, testutil.Respond(502)))
		successCounts[2] = testutil.CountIf(testutil.RunAtInterval(30, 300*time.Millisecond, get), testutil.IsSuccess)
	}
	return successCounts
}

// After any faults, and then ten minutes with occasional failures, a Transport retries as a new one does.
func TestTransportRecoversFromAnyFaultSequence(t *testing.T) {
	t.Parallel()
	failures := append([]testutil.RoundTripFunc{testutil.Respond(429), testutil.Respond(429, "Retry-After", "30")}, randomFailures...)
	for seed := range *partialFailureSeeds {
		testutil.RunSynctest(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 1))
			var server switchableServer
			policy := testutil.PickRandom(rng, httpretry.Policy{}, httpretry.Policy{}, httpretry.ServicePolicy(), httpretry.ToolPolicy())
			policy.AttemptTimeout = testutil.PickRandom(rng, 0, 2*time.Second)
			transport := &httpretry.Transport{Base: &server, Policy: policy}
			get := func(int) testutil.Result {
				return testutil.Get(testutil.WithTimeout(t, 30*time.Second), transport, testutil.URL)
			}

			var calls sync.WaitGroup
			for range 1 + rng.IntN(5) {
				duration, callCount := testutil.PickRandom(rng, time.Second, 5*time.Second, 30*time.Second), testutil.PickRandom(rng, 1, 10, 150)
				server.set(failWithProbability(seed, testutil.PickRandom(rng, 0, 0.5, 1, 1), testutil.PickRandom(rng, failures...), respondOK))
				interval := testutil.PickRandom(rng, 0, duration/time.Duration(callCount))
				calls.Go(func() { testutil.RunAtInterval(callCount, interval, get) })
				time.Sleep(duration)
			}
			// One call in each 30s fails once, which keeps the destination's state from expiring.
			interval, occasionalFailure := testutil.PickRandom(rng, time.Second, 3*time.Second, 6*time.Second), testutil.PickRandom(rng, randomFailures[:hangIndex]...)
			for elapsed := time.Duration(0); elapsed < 10*time.Minute; elapsed += interval {
				server.set(respondOK)
				if elapsed%(30*time.Second) == 0 {
					server.set(failFirstAttempts(1, occasionalFailure))
				}
				get(0)
				time.Sleep(interval)
			}
			calls.Wait()

			health := testutil.GetHealth(t, transport, testutil.URL)
			assert.False(t, health.Open)
			assert.GreaterOrEqual(t, health.Credit, 50.0)
			actual := measureRetries(t.Context(), transport, &server)
			assert.Equal(t, measureRetries(t.Context(), &httpretry.Transport{Base: &server, Policy: policy}, &server), actual, "interval %v, MaxAttempts %d, %+v", interval, policy.MaxAttempts, health)
		})
	}
}

// While at least half of the attempts succeed, the breaker makes no workload fail more calls than with no retries.
//
// That is exact where a retry can complete a call. Elsewhere every rejection is an additional failure,
// and 5 consecutive failures by chance are indistinguishable from an outage, so the total is bounded.
func TestBreakerIsHarmlessWhileHalfOfAttemptsSucceed(t *testing.T) {
	t.Parallel()
	const callCount = 300
	var unretryableCallCount, additionalFailures int
	for seed := range *partialFailureSeeds * 2 {
		testutil.RunSynctest(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 3))
			failureIndex, probability := rng.IntN(len(randomFailures)), testutil.PickRandom(rng, 0.2, 0.4, 0.5, 0.5)
			timeout, latency := testutil.PickRandom(rng, 2*time.Second, 10*time.Second), testutil.PickRandom(rng, 5*time.Millisecond, 100*time.Millisecond, 500*time.Millisecond)
			policy := testutil.PickRandom(rng, httpretry.Policy{}, httpretry.ServicePolicy(), httpretry.ToolPolicy())
			policy.AttemptTimeout = testutil.PickRandom(rng, 0, timeout*3/10)
			method := testutil.PickRandom(rng, "GET", "GET", "POST")
			workerCount, processCount := testutil.PickRandom(rng, 0, 0, 1, 16), testutil.PickRandom(rng, 1, 1, 10)
			interval := testutil.PickRandom(rng, 5*time.Millisecond, 50*time.Millisecond, time.Second)

			// The outcome of each call's first attempt is fixed, and is its outcome with no retries.
			var firstAttemptFails [callCount]bool
			expectedFailures := int(probability * callCount)
			for _, index := range rng.Perm(callCount)[:expectedFailures] {
				firstAttemptFails[index] = true
			}
			failure, success := randomFailures[failureIndex], testutil.Delay(latency, testutil.Respond(200))
			retry := failWithProbability(seed, probability, failure, success)
			server := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				switch index, _ := strconv.Atoi(req.URL.RawQuery); {
				case req.Header.Get("Retry-Attempt") != "":
					return retry(req)
				case firstAttemptFails[index]:
					return failure(req)
				}
				return success(req)
			})
			transports := make([]httpretry.Transport, processCount)
			for i := range transports {
				transports[i].Base, transports[i].Policy = server, policy
			}
			workers := make(chan struct{}, cmp.Or(workerCount, callCount))
			if workerCount > 0 {
				interval = time.Microsecond
			}
			results := testutil.RunAtInterval(callCount, interval, func(i int) testutil.Result {
				workers <- struct{}{}
				defer func() { <-workers }()
				return testutil.Do(&transports[i%processCount], testutil.NewRequest(testutil.WithTimeout(t, timeout), method, fmt.Sprint(testutil.URL, "?", i), nil))
			})
			isSlowFailure, isHang := failureIndex == gatewayTimeoutIndex || failureIndex == hangIndex, failureIndex == hangIndex
			if method == "POST" || isSlowFailure && timeout < 10*time.Second || isHang && policy.AttemptTimeout == 0 {
				unretryableCallCount += callCount
				additionalFailures += max(0, countFailures(results)-expectedFailures)
				return
			}
			assert.LessOrEqual(t, countFailures(results), expectedFailures,
				"%s, failure %d with probability %v, latency %v, timeout %v, %d workers, %d processes, interval %v, MaxAttempts %d, MaxWait %v, AttemptTimeout %v",
				method, failureIndex, probability, latency, timeout, workerCount, processCount, interval, policy.MaxAttempts, policy.MaxWait, policy.AttemptTimeout)
		})
	}
	t.Logf("%d additional failures in %d calls that a retry cannot complete", additionalFailures, unretryableCallCount)
	assert.LessOrEqual(t, additionalFailures, unretryableCallCount/200)
}

// With full refunds, a fleet that shares one budget would keep a server that sheds load overloaded.
func TestLowTrafficProcessGetsOnlyLastTokenBackFromAnyBudget(t *testing.T) {
	type customBudget struct{ httpretry.LocalBudget }
	for name, budget := range map[string]httpretry.Budget{"local": &httpretry.LocalBudget{}, "custom": &customBudget{}} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			var server switchableServer
			transport := &httpretry.Transport{Base: &server, Policy: httpretry.Policy{Budget: budget}}
			for failureCount := 1; failureCount <= 2; failureCount++ {
				time.Sleep(time.Second)
				server.set(failFirstAttempts(failureCount, testutil.Respond(503)))
				require.Equal(t, 200, testutil.Get(t.Context(), transport, testutil.URL).Status)
			}
			assert.InDelta(t, 49, testutil.GetHealth(t, transport, testutil.URL).Credit, 0.3)
		})
	}
}
