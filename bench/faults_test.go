package bench

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"
)

var faultScenarios = []scenario{
	newSingleCallScenario(2*time.Second, http.StatusServiceUnavailable, "503", nil),
	newSingleCallScenario(14*time.Second, connRefused, "a POST, connection refused", setPOST),
	newRestartScenario(2*time.Second, 0.055), // the first 15 failures are a larger fraction of a short outage
	newRestartScenario(14*time.Second, 0.05),
	{
		name: "restart-fleet", description: "500 clients, 1 call per second each; all fail for 8s", rate: 500, faultDuration: 8 * time.Second,
		run:     func(sim *simulation) { sim.runFleet(30*time.Second, sim.serveOutage) },
		metrics: []metric{maxFailedCalls(0), maxAmplificationDuringFault(noTarget)},
	},
	newWorkerPoolScenario(14*time.Second, 0),
	newWorkerPoolScenario(time.Minute, 100),
	{
		name: "outage", description: "all fail for 60s", faultDuration: time.Minute, run: runOutage,
		metrics: []metric{maxAmplificationDuringFault(0.015), failsFastAfter(22 * time.Second), {"recovery time", (*simulation).recoveryTime, formatSeconds, 1.5}},
	},
	{
		name: "hang", description: "no responses for 60s; 2s deadlines", faultDuration: time.Minute,
		run:     func(sim *simulation) { sim.runThroughFault(sim.serveHang, setTimeout(2*time.Second)) },
		metrics: []metric{maxAmplificationDuringFault(noTarget)},
	},
	{
		name: "overload", description: "one queue, capacity 125% of the traffic, and 37.5% for 10s; 504 after 1s, but the request is still processed; 90s", faultDuration: 10 * time.Second, seeds: 9,
		run: func(sim *simulation) {
			var idleAt time.Duration
			sim.runOpenLoop(90*time.Second, nil, sim.newTransport(func(*call) (int, time.Duration) {
				idleAt = max(idleAt, sim.now())
				capacity := 1.25 * sim.rate
				if sim.isFaultActive(idleAt) {
					capacity = 0.375 * sim.rate
				}
				if idleAt += time.Duration(float64(time.Second) / capacity); idleAt-sim.now() > time.Second {
					return http.StatusGatewayTimeout, time.Second
				}
				return http.StatusOK, max(latency, idleAt-sim.now())
			}))
		},
		metrics: []metric{maxFailureRate(0.06)},
	},
	{
		name: "fleet-shedding", description: "500 clients, 1 call per second each, on a server that sheds 10%; 3 minutes", rate: 500, seeds: 1,
		run:     func(sim *simulation) { sim.runFleet(3*time.Minute, sim.newSheddingServer(0.9, 0.2)) },
		metrics: []metric{maxFailureRate(0.23), maxAmplification(1.55)},
	},
	{
		name: "fleet-shedding-strict", description: "the same, with `LocalBudget.Strict`", rate: 500, seeds: 1, clients: []client{strictBudgetClient},
		run:     func(sim *simulation) { sim.runFleet(3*time.Minute, sim.newSheddingServer(0.9, 0.2)) },
		metrics: []metric{maxFailureRate(noTarget), maxAmplification(1.25)},
	},
	{
		name: "free-shedding", description: "one client, 100 calls per second, on a server that sheds 10% at no cost; 3 minutes", rate: 100,
		run: func(sim *simulation) {
			sim.runOpenLoop(3*time.Minute, nil, sim.newTransport(sim.newSheddingServer(0.9, 0)))
		},
		// This fault resembles a brownout, in which the retries of calls that succeed are refunded too.
		metrics: []metric{maxFailureRate(noTarget), maxAmplification(1.65)},
	},
	{name: "flaky", description: "5% of attempts fail", run: runFlaky(0.05), metrics: []metric{maxFailureRate(0.0002)}},
	{name: "brownout", description: "40% of attempts fail", run: runFlaky(0.4), metrics: []metric{maxFailureRate(0.05), maxAmplification(1.7)}},
	{
		name: "brownout-strict", description: "the same, with `LocalBudget.Strict`", run: runFlaky(0.4),
		clients: []client{strictBudgetClient}, metrics: []metric{maxFailureRate(noTarget), maxAmplification(1.13)},
	},
	{
		name: "brownout-ratio", description: "the same, with `LocalBudget.Ratio` 0.5", run: runFlaky(0.4),
		clients: []client{halfRatioClient}, metrics: []metric{maxFailureRate(0.04), maxAmplification(1.7)},
	},
	newFailingPathScenario("failing-path", 502, "/repos/*/stats", "/repos/ab/issues", isolationMetrics...),
	newFailingPathScenario("shared-path-500", 500, "/q", "/q", isolationMetrics...),
	newFailingPathScenario("shared-path-504", 504, "/q", "/q", maxMeasuredFailureRate(0.25)),
	{
		name: "failing-host", description: "half of the calls go to another host, which is down",
		run: func(sim *simulation) {
			sim.runForMinute(func(c *call) (int, time.Duration) {
				return respondUnavailableIf(!c.measured)
			}, func(c *call) {
				if c.measured = sim.withProbability(0.5); c.measured {
					c.host = "other.test"
				}
			})
		},
		metrics: isolationMetrics,
	},
	newIdleScenario(6 * time.Second),
	{
		name: "long-polls", description: "20 watchers whose empty long polls end at their own 25s deadline", rate: 1,
		run: func(sim *simulation) {
			rt := sim.newTransport(func(*call) (int, time.Duration) { return http.StatusOK, time.Hour })
			var watchers sync.WaitGroup
			for i := range 20 {
				watchers.Go(func() {
					time.Sleep(time.Duration(i) * 300 * time.Millisecond)
					sim.runWorkerPool(1, 10, rt, setTimeout(25*time.Second))
				})
			}
			watchers.Wait()
		},
		metrics: []metric{{"polls not sent", func(sim *simulation) float64 {
			return countIf(sim.calls, func(c *call) bool { return c.attempts == 0 })
		}, formatNumber, 0}},
	},
}

// newSingleCallScenario makes one call at the start of an outage.
func newSingleCallScenario(faultDuration time.Duration, status int, failure string, configure func(*call)) scenario {
	return scenario{
		name: fmt.Sprint("single-call-", faultDuration), description: fmt.Sprintf("one call at the start of a %v outage: %s", faultDuration, failure), rate: 1, faultDuration: faultDuration, seeds: 41,
		run: func(sim *simulation) {
			time.Sleep(faultStart)
			sim.makeCall(sim.newTransport(sim.newOutageServer(status)), configure)
		},
		metrics: []metric{maxFailedCalls(0)},
	}
}

func newRestartScenario(faultDuration time.Duration, amplification float64) scenario {
	return scenario{
		name: fmt.Sprint("restart-", faultDuration), description: fmt.Sprint("all fail for ", faultDuration), faultDuration: faultDuration, run: runOutage, seeds: 21,
		metrics: []metric{maxFailedCalls(0), maxAmplificationDuringFault(amplification), maxPeakRate(3.5)},
	}
}

func newWorkerPoolScenario(faultDuration time.Duration, maxFailed float64) scenario {
	return scenario{
		name: fmt.Sprint("workers-", faultDuration), description: fmt.Sprint("8 workers, 10,000 jobs; all fail for ", faultDuration), rate: 400, faultDuration: faultDuration,
		run:     func(sim *simulation) { sim.runWorkerPool(8, 10_000, sim.newTransport(sim.serveOutage), nil) },
		metrics: []metric{maxFailedCalls(maxFailed)},
	}
}

func runFlaky(fraction float64) func(*simulation) {
	return func(sim *simulation) {
		sim.runForMinute(sim.newFlakyServer(http.StatusServiceUnavailable, fraction), nil)
	}
}

// serveHang never responds during the fault.
func (sim *simulation) serveHang(*call) (int, time.Duration) {
	if sim.isFaultActive(sim.now()) {
		return http.StatusOK, time.Hour
	}
	return http.StatusOK, latency
}

// newSheddingServer returns a server that queues up to 200ms of work and rejects the
// rest with 503. capacity is a fraction of the call rate, and rejectionCost is a
// fraction of a request's service time.
func (sim *simulation) newSheddingServer(capacity, rejectionCost float64) server {
	var idleAt time.Duration
	serviceTime := time.Duration(float64(time.Second) / (capacity * sim.rate))
	return func(*call) (int, time.Duration) {
		if idleAt = max(idleAt, sim.now()); idleAt-sim.now() > 200*time.Millisecond {
			idleAt += time.Duration(rejectionCost * float64(serviceTime))
			return respondUnavailableIf(true)
		}
		idleAt += serviceTime
		return http.StatusOK, max(latency, idleAt-sim.now())
	}
}

func failsFastAfter(d time.Duration) metric {
	return maxMedianLatency(fmt.Sprintf("median time to fail, after %v", d), 0.001, func(_ *simulation, c *call) bool { return !c.succeeded && c.start >= faultStart+d })
}

func maxMeasuredFailureRate(target float64) metric {
	return metric{"failure rate of healthy calls", (*simulation).measuredFailureRate, formatPercent, target}
}

var isolationMetrics = []metric{maxMeasuredFailureRate(0), {"maximum latency of healthy calls", func(sim *simulation) float64 { return sim.latencyQuantile(0.999, isMeasured) }, formatSeconds, latency.Seconds()}}

// newFailingPathScenario sends 20 calls per second to failingPath, which responds with
// status, and 1 measured call per second to healthyPath. A * in failingPath is replaced
// with a random segment.
func newFailingPathScenario(name string, status int, failingPath, healthyPath string, metrics ...metric) scenario {
	return scenario{
		name: name, description: fmt.Sprintf("20 calls per second to `%s` get %d; 1 per second to `%s` is healthy", failingPath, status, healthyPath), rate: 21, seeds: 41,
		run: func(sim *simulation) {
			sim.runForMinute(func(c *call) (int, time.Duration) {
				if c.measured {
					return http.StatusOK, latency
				}
				return status, latency
			}, func(c *call) {
				c.measured, c.path = sim.withProbability(1.0/21), healthyPath
				if !c.measured {
					c.path = strings.Replace(failingPath, "*", fmt.Sprint(sim.rng.IntN(26)), 1)
				}
			})
		},
		metrics: metrics,
	}
}

func newIdleScenario(idle time.Duration) scenario {
	return scenario{
		name: fmt.Sprint("idle-", idle), description: fmt.Sprintf("12 POSTs during a 30ms outage; %v later, 50 concurrent POSTs", idle), rate: 1,
		run: func(sim *simulation) {
			rt := sim.newTransport(func(*call) (int, time.Duration) { return respondUnavailableIf(sim.now() < 30*time.Millisecond) })
			sim.runWorkerPool(12, 12, rt, setPOST)
			time.Sleep(idle)
			sim.runWorkerPool(50, 50, rt, func(c *call) { c.method, c.measured = http.MethodPost, true })
		},
		metrics: isolationMetrics,
	}
}
