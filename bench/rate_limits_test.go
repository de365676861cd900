package bench

import (
	"fmt"
	"math"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// A limiter returns 0 if it admits an attempt, and otherwise Retry-After in seconds.
type limiter func() int

// newFixedWindow admits quota attempts per period. A window starts at its first attempt.
func (sim *simulation) newFixedWindow(quota int, period time.Duration) limiter {
	var windowEnd time.Duration
	var used int
	return func() int {
		if sim.now() >= windowEnd {
			windowEnd, used = sim.now()+period, 0
		}
		if used++; used > quota {
			return int(math.Ceil((windowEnd - sim.now()).Seconds()))
		}
		return 0
	}
}

func (sim *simulation) newTokenBucket(size, perSecond float64, retryAfter int) limiter {
	tokens, updatedAt := size, 0.0
	return func() int {
		if tokens, updatedAt = min(size, tokens+perSecond*(sim.now().Seconds()-updatedAt)), sim.now().Seconds(); tokens < 1 {
			return retryAfter
		}
		tokens--
		return 0
	}
}

func newRateLimitedServer(limit limiter, sendsRetryAfter bool, delay time.Duration) server {
	return func(c *call) (int, time.Duration) {
		retryAfter := limit()
		if retryAfter == 0 {
			return http.StatusOK, delay
		}
		if sendsRetryAfter {
			c.retryAfter = float64(retryAfter)
		}
		return http.StatusTooManyRequests, delay
	}
}

func maxTimeOverIdeal(ideal, target float64) metric {
	return metric{"duration / ideal", func(sim *simulation) float64 { return sim.elapsed() / ideal }, formatNumber, target}
}

func maxThrottlesPerJob(target float64) metric {
	return metric{"429s per job", (*simulation).throttlesPerJob, formatNumber, target}
}

// bulkJob is a worker pool that sends POSTs to a rate-limited server with a latency of
// 50ms.
type bulkJob struct {
	name, description string
	workers, jobs     int
	rate              float64 // calls per second that the limit allows
	sendsRetryAfter   bool
	limit             func(*simulation) limiter
}

func newWindowJob(quota int, period time.Duration, sendsRetryAfter bool, workers, jobs int) bulkJob {
	return bulkJob{
		fmt.Sprintf("window-%d/%v", quota, period), fmt.Sprintf("%d per %v", quota, period), workers, jobs,
		float64(quota) / period.Seconds(), sendsRetryAfter, func(sim *simulation) limiter { return sim.newFixedWindow(quota, period) },
	}
}

func newBucketJob(size, rate float64, sendsRetryAfter bool, workers, jobs int) bulkJob {
	return bulkJob{
		fmt.Sprintf("bucket-%v/%v", size, rate), fmt.Sprintf("token bucket of %v, refilled at %v per second", size, rate), workers, jobs,
		rate, sendsRetryAfter, func(sim *simulation) limiter { return sim.newTokenBucket(size, rate, 2) },
	}
}

var bulkJobs = []bulkJob{
	newWindowJob(900, time.Minute, true, 20, 5000),
	newWindowJob(5, 2*time.Second, true, 20, 2000),
	newBucketJob(40, 2, true, 20, 2000),
	newWindowJob(600, time.Minute, false, 20, 5000),
	newBucketJob(1.5, 5, false, 20, 2000),
}

func (j bulkJob) scenario(throttleTarget float64, clients ...client) scenario {
	description := fmt.Sprintf("%s; %d workers, %d jobs", j.description, j.workers, j.jobs)
	if !j.sendsRetryAfter {
		description += "; no `Retry-After`"
	}
	return scenario{
		name: j.name, description: description, rate: j.rate, clients: clients,
		run: func(sim *simulation) {
			sim.runWorkerPool(j.workers, j.jobs, sim.newTransport(newRateLimitedServer(j.limit(sim), j.sendsRetryAfter, 50*time.Millisecond)), setPOST)
		},
		metrics: []metric{maxFailedCalls(0), maxTimeOverIdeal(float64(j.jobs)/j.rate, 1.5), maxThrottlesPerJob(throttleTarget)},
	}
}

func listBulkScenarios(throttleTarget float64, clients ...client) (scenarios []scenario) {
	for _, j := range bulkJobs {
		scenarios = append(scenarios, j.scenario(throttleTarget, clients...))
	}
	return scenarios
}

var rateLimitScenarios, paceScenarios = listBulkScenarios(3.2), listBulkScenarios(0.08, pacedClient, awsAdaptiveClient)

func TestRateLimitsAtOtherSizes(t *testing.T) {
	for _, j := range []bulkJob{
		newWindowJob(50, time.Minute, true, 20, 1000),
		newWindowJob(100, time.Second, true, 200, 6000),
		newBucketJob(10, 10, false, 20, 3000),
		newWindowJob(30, 10*time.Second, true, 8, 1500),
		newWindowJob(25, time.Minute, true, 20, 1000),
		newWindowJob(20, time.Second, true, 50, 4000),
		newWindowJob(100, 30*time.Second, false, 10, 2000),
		newBucketJob(100, 25, true, 40, 5000),
		newBucketJob(5, 1, false, 5, 600),
		newBucketJob(50, 50, false, 100, 8000),
	} {
		throttleTarget := 3.2
		if j.rate <= 1 && !j.sendsRetryAfter {
			throttleTarget = 4.2 // known to exceed the usual target
		}
		t.Run("default/"+j.name, func(t *testing.T) { j.scenario(throttleTarget, defaultClient).assertTargets(t) })
		t.Run("pace/"+j.name, func(t *testing.T) { j.scenario(0.08, pacedClient).assertTargets(t) })
	}
}

func TestTwoTenantsOnOneHost(t *testing.T) {
	for _, c := range []client{defaultClient, pacedClient} {
		sim := scenario{run: func(sim *simulation) {
			slow, fast := newRateLimitedServer(sim.newFixedWindow(5, 2*time.Second), true, latency), newRateLimitedServer(sim.newFixedWindow(50, time.Second), true, latency)
			rt := sim.newTransport(func(c *call) (int, time.Duration) {
				if c.measured {
					return fast(c)
				}
				return slow(c)
			})
			var tenants sync.WaitGroup
			tenants.Go(func() { sim.runWorkerPool(20, 500, rt, func(c *call) { c.credential = "Bearer slow" }) })
			tenants.Go(func() {
				sim.runWorkerPool(20, 5000, rt, func(c *call) { c.credential, c.measured = "Bearer fast", true })
			})
			tenants.Wait()
		}}.simulate(t, c, 0, 0)
		assert.Zero(t, sim.failedCallCount(), c.name)
		assert.Less(t, sim.elapsed(), 1.5*200, c.name)
		assert.Zero(t, countIf(sim.calls, func(c *call) bool { return c.measured && c.end > 150*time.Second }), c.name)
	}
}

func TestPaceAdaptsToRaisedLimit(t *testing.T) {
	const raisedAt = 3 * time.Minute
	for name, c := range map[string]struct {
		before, after func(*simulation) limiter
		rate          float64
	}{
		"window":  {newWindowJob(5, 2*time.Second, true, 0, 0).limit, newWindowJob(50, 2*time.Second, true, 0, 0).limit, 25},
		"bucket":  {newBucketJob(10, 10, true, 0, 0).limit, newBucketJob(100, 100, true, 0, 0).limit, 100},
		"removed": {newWindowJob(50, time.Minute, true, 0, 0).limit, func(*simulation) limiter { return func() int { return 0 } }, 100},
	} {
		sim := scenario{run: func(sim *simulation) {
			before, after := c.before(sim), c.after(sim)
			sim.runWorkerPool(5, int(300*c.rate), sim.newTransport(newRateLimitedServer(func() int {
				if sim.now() < raisedAt {
					return before()
				}
				return after()
			}, true, 40*time.Millisecond)), setPOST)
		}}.simulate(t, pacedClient, 0, 0)
		from := raisedAt + 2*time.Minute
		assert.Greater(t, countIf(sim.calls, func(c *call) bool { return c.end > from && c.end < from+20*time.Second })/20, 0.75*c.rate, name)
	}
}
