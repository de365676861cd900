package bench

import (
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/httpretry/httpretry"
)

// In each scenario, the breaker, the budget or a wait queue could fail calls needlessly.
func TestRegressions(t *testing.T) {
	for _, s := range regressionScenarios {
		t.Run(s.name, func(t *testing.T) { s.assertTargets(t) })
	}
}

func maxFailedCallsAfter(at time.Duration, target float64) metric {
	return metric{"failed calls after recovery", func(sim *simulation) float64 {
		return countIf(sim.calls, func(c *call) bool { return !c.succeeded && c.start >= at })
	}, formatNumber, target}
}

func maxMeasuredLatency(target float64) metric {
	return metric{"maximum latency", func(sim *simulation) float64 { return sim.latencyQuantile(0.9999, isMeasured) }, formatSeconds, target}
}

func maxFailureRateDuringFault(target float64) metric {
	return metric{"failure rate", func(sim *simulation) float64 {
		return sim.failedCallCount() / countIf(sim.calls, sim.startedDuringFault)
	}, formatPercent, target}
}

func markMeasured(c *call) { c.measured = true }

func (sim *simulation) pickDuration(from, to time.Duration) time.Duration {
	return from + time.Duration(sim.rng.Int64N(int64(to-from)))
}

// newFaultyServer returns a server that delegates to faulty during the fault, and
// otherwise succeeds after healthyLatency.
func (sim *simulation) newFaultyServer(healthyLatency time.Duration, faulty server) server {
	return func(c *call) (int, time.Duration) {
		if sim.isFaultActive(sim.now()) {
			return faulty(c)
		}
		return http.StatusOK, healthyLatency
	}
}

func respondWith(status int) server {
	return func(*call) (int, time.Duration) { return status, latency }
}

func runConcurrently(tasks ...func()) {
	var wg sync.WaitGroup
	for _, task := range tasks {
		wg.Go(task)
	}
	wg.Wait()
}

func newTightDeadlineScenario(healthyLatency time.Duration) scenario {
	return scenario{
		name: fmt.Sprint("one worker with 1s deadlines and a latency of ", healthyLatency, " recovers"), faultDuration: 3 * time.Second, seeds: 11,
		run: func(sim *simulation) {
			sim.runWorkerPool(1, 100, sim.newTransport(sim.newFaultyServer(healthyLatency, respondWith(503))), setTimeout(time.Second))
		},
		metrics: []metric{maxFailedCallsAfter(faultStart+8*time.Second, 0)},
	}
}

func newRepeatedCallScenario(name string, idleTime time.Duration) scenario {
	return scenario{
		name: "calls " + name + " apart to an unavailable host fail fast", seeds: 11,
		run: func(sim *simulation) {
			rt := sim.newTransport(respondWith(connRefused))
			sim.makeCall(rt, nil)
			for range 10 {
				time.Sleep(idleTime)
				sim.makeCall(rt, markMeasured)
			}
		},
		metrics: []metric{maxMeasuredLatency(0.1), {"attempts", func(sim *simulation) float64 { return float64(len(sim.attempts)) }, formatNumber, 16 + 10}},
	}
}

func newShortOutageScenario(name string, status int) scenario {
	return scenario{
		name: "calls survive 8s of " + name, faultDuration: 8 * time.Second, rate: 20,
		run: func(sim *simulation) {
			runConcurrently(
				func() { time.Sleep(faultStart); sim.makeCall(sim.newTransport(sim.newOutageServer(status)), nil) },
				func() { sim.runThroughFault(sim.newOutageServer(status), nil) })
		},
		metrics: []metric{maxFailedCalls(0)},
	}
}

func newLongRateLimitScenario(name string, j bulkJob) scenario {
	s := j.scenario(noTarget, newPolicyClient("RateLimitWait", httpretry.Policy{RateLimitWait: 2 * time.Hour}))
	s.name = "RateLimitWait outlasts " + name
	return s
}

var regressionScenarios = []scenario{
	newTightDeadlineScenario(600 * time.Millisecond),
	newTightDeadlineScenario(950 * time.Millisecond),
	{
		name: "a permanently throttled call does not delay others", rate: 5,
		run: func(sim *simulation) {
			rt := sim.newTransport(func(c *call) (int, time.Duration) {
				if c.measured && c.attempts > 1 {
					return http.StatusOK, latency
				}
				return http.StatusTooManyRequests, latency
			})
			runConcurrently(func() { sim.makeCall(rt, nil) }, func() { time.Sleep(time.Second); sim.runOpenLoop(time.Minute, markMeasured, rt) })
		},
		metrics: []metric{maxMeasuredFailureRate(0), maxMeasuredLatency(3)},
	},
	{
		name: "1,000 workers with slow responses exhaust each window",
		run: func(sim *simulation) {
			limit := newRateLimitedServer(sim.newFixedWindow(5000, time.Minute), true, latency)
			sim.runWorkerPool(1000, 20_000, sim.newTransport(func(c *call) (int, time.Duration) {
				status, delay := limit(c)
				if status == http.StatusOK {
					delay = sim.pickDuration(2*time.Second, 10*time.Second)
				}
				return status, delay
			}), setPOST)
		},
		metrics: []metric{maxFailedCalls(0)},
	},
	{
		name: "8 workers, concurrency limit of 5",
		run: func(sim *simulation) {
			sim.runWorkerPool(8, 1000, sim.newTransport(sim.newConcurrencyLimitedServer(5, 2*time.Second)), setPOST)
		},
		metrics: []metric{maxFailureRate(0.02)},
	},
	{
		name: "10 processes on one key, with Retry-After in milliseconds",
		run: func(sim *simulation) {
			limit := newRateLimitedServer(sim.newTokenBucket(10, 10, 1), false, latency)
			serve := func(c *call) (int, time.Duration) {
				c.retryAfter = 0.1
				return limit(c)
			}
			var processes sync.WaitGroup
			for range 10 {
				processes.Go(func() { sim.runWorkerPool(4, 300, sim.newTransport(serve), setPOST) })
			}
			processes.Wait()
		},
		metrics: []metric{maxFailureRate(0.002)},
	},
	{
		name: "an 8s outage whose 503s take up to 2s", faultDuration: 8 * time.Second, seeds: 11,
		run: func(sim *simulation) {
			sim.runThroughFault(sim.newFaultyServer(latency, func(*call) (int, time.Duration) { return 503, sim.pickDuration(0, 2*time.Second) }), nil)
		},
		metrics: []metric{maxFailureRateDuringFault(0.06)},
	},
	{
		name: "an 8s outage where half of the responses are 429", faultDuration: 8 * time.Second,
		run: func(sim *simulation) {
			sim.runThroughFault(sim.newFaultyServer(latency, func(*call) (int, time.Duration) { return pickRandom(sim.rng, 429, 503), latency }), nil)
		},
		metrics: []metric{maxFailureRateDuringFault(0.06)},
	},
	{
		name: "a POST with a 5s deadline, behind a backlog with no deadlines", faultDuration: 14 * time.Second, rate: 50,
		run: func(sim *simulation) {
			rt := sim.newTransport(sim.newFaultyServer(time.Second, respondWith(connRefused)))
			runConcurrently(func() { sim.runOpenLoop(30*time.Second, nil, rt) }, func() {
				time.Sleep(faultStart + sim.faultDuration - 500*time.Millisecond)
				sim.makeCall(rt, func(c *call) { c.method, c.timeout, c.measured = http.MethodPost, 5*time.Second, true })
			})
		},
		metrics: []metric{maxMeasuredFailureRate(0)},
	},
	{
		name: "fast 504s are not an overload", faultDuration: time.Second,
		run: func(sim *simulation) {
			sim.runThroughFault(sim.newFaultyServer(1500*time.Millisecond, respondWith(504)), setTimeout(10*time.Second))
		},
		metrics: []metric{maxFailedCalls(0)},
	},
	{
		name: "one caller's short deadlines do not block another", seeds: 5,
		run: func(sim *simulation) {
			rt := sim.newTransport(func(*call) (int, time.Duration) { return http.StatusOK, 500 * time.Millisecond })
			runConcurrently(func() { sim.runOpenLoop(2*time.Minute, setTimeout(300*time.Millisecond), rt) }, func() {
				for range 4 {
					time.Sleep(25 * time.Second)
					sim.makeCall(rt, markMeasured)
				}
			})
		},
		metrics: []metric{maxMeasuredFailureRate(0), maxMeasuredLatency(0.5)},
	},
	{
		name: "30s dial timeouts block no call after recovery", faultDuration: 5 * time.Minute,
		run: func(sim *simulation) {
			rt := sim.newTransport(sim.newFaultyServer(latency, func(*call) (int, time.Duration) { return dialTimeout, 30 * time.Second }))
			var calls sync.WaitGroup
			for ; sim.isFaultActive(sim.now()) || sim.now() < faultStart; time.Sleep(2 * time.Second) {
				calls.Go(func() { sim.makeCall(rt, nil) })
			}
			time.Sleep(25 * time.Second)
			sim.runWorkerPool(50, 50, rt, markMeasured)
			calls.Wait()
		},
		metrics: []metric{maxMeasuredFailureRate(0)},
	},
	{
		name: "dial timeouts with no waiting call to send as a probe", faultDuration: 5 * time.Minute, rate: 20,
		clients: []client{newPolicyClient("single attempt", httpretry.Policy{MaxAttempts: 1})},
		run: func(sim *simulation) {
			rt := sim.newTransport(sim.newFaultyServer(latency, func(*call) (int, time.Duration) { return dialTimeout, 30 * time.Second }))
			runConcurrently(func() { sim.runOpenLoop(faultStart+sim.faultDuration, nil, rt) }, func() {
				time.Sleep(faultStart + sim.faultDuration + 25*time.Second)
				sim.runWorkerPool(50, 50, rt, markMeasured)
			})
		},
		metrics: []metric{maxMeasuredFailureRate(0)},
	},
	newRepeatedCallScenario("6s", 6*time.Second),
	newRepeatedCallScenario("10s", 10*time.Second),
	{
		name: "a call survives a short outage long after another", rate: 1,
		run: func(sim *simulation) {
			rt := sim.newTransport(func(*call) (int, time.Duration) { return respondUnavailableIf(sim.now() < 45*time.Second) })
			sim.runWorkerPool(12, 12, rt, setTimeout(100*time.Millisecond))
			time.Sleep(40 * time.Second)
			sim.makeCall(rt, markMeasured)
		},
		metrics: []metric{maxMeasuredFailureRate(0)},
	},
	{
		name: "high traffic fails fast during a minute of 500s", faultDuration: time.Minute,
		run:     func(sim *simulation) { sim.runThroughFault(sim.newOutageServer(500), nil) },
		metrics: []metric{maxAmplificationDuringFault(0.3), failsFastAfter(22 * time.Second)},
	},
	{
		name: "fast failures among slow successes are not an outage",
		run: func(sim *simulation) {
			sim.runForMinute(func(*call) (int, time.Duration) {
				if sim.withProbability(0.3) {
					return respondUnavailableIf(true)
				}
				return http.StatusOK, 10 * time.Second
			}, setPOST)
		},
		metrics: []metric{maxFailureRate(0.32), {"p99 latency", (*simulation).p99Latency, formatSeconds, 10}},
	},
	newShortOutageScenario("EOF", connLost), newShortOutageScenario("504", 504), newShortOutageScenario("521", 521),
	newLongRateLimitScenario("1,000 per hour", newWindowJob(1000, time.Hour, true, 16, 3000)),
	newLongRateLimitScenario("1,000 per hour with no Retry-After", newWindowJob(1000, time.Hour, false, 16, 3000)),
	newLongRateLimitScenario("100 per minute for 128 workers", newWindowJob(100, time.Minute, true, 128, 1000)),
	{
		name: "a pool with deadlines shorter than the window fails few jobs",
		run: func(sim *simulation) {
			sim.runWorkerPool(16, 3000, sim.newTransport(newRateLimitedServer(sim.newFixedWindow(600, time.Minute), true, 50*time.Millisecond)), setTimeout(30*time.Second))
		},
		metrics: []metric{maxFailedCalls(350)},
	},
}
