package bench

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

type scenario struct {
	name, description string
	rate              float64       // calls per second; 0 means 200
	faultDuration     time.Duration // 0 if the fault is permanent
	attemptTimeout    time.Duration // for every client that retries; 0 means none
	run               func(*simulation)
	metrics           []metric
	clients           []client // httpretry first; nil means allClients
	seeds             int      // runs per test: many if a run is short or noisy, 1 if it is long; 0 means 3
}

func (s scenario) getClients() []client {
	if s.clients != nil {
		return s.clients
	}
	return allClients
}

type metric struct {
	name    string
	measure func(*simulation) float64
	format  func(float64) string
	target  float64 // upper bound
}

var noTarget = math.Inf(1)

func formatPercent(x float64) string { return formatNumber(100*x) + "%" }

func formatSeconds(x float64) string {
	if x > 0 && x < 1 {
		return formatNumber(1000*x) + "ms"
	}
	return formatNumber(x) + "s"
}

func formatNumber(x float64) string {
	switch {
	case x >= 100:
		return fmt.Sprintf("%.0f", x)
	case x < 1:
		return fmt.Sprintf("%.2g", x)
	}
	return fmt.Sprintf("%.3g", x)
}

// simulate runs s once in virtual time. A faultDuration of 0 means s.faultDuration.
func (s scenario) simulate(t *testing.T, c client, seed uint64, faultDuration time.Duration) (sim *simulation) {
	synctest.Test(t, func(*testing.T) {
		sim = &simulation{
			client: c, rate: cmp.Or(s.rate, 200), faultDuration: cmp.Or(faultDuration, s.faultDuration), attemptTimeout: s.attemptTimeout,
			start: time.Now(), rng: rand.New(rand.NewPCG(seed, 0)),
		}
		s.run(sim)
	})
	return sim
}

// runInParallel calls run for each index below n, on one goroutine per CPU.
func runInParallel(n int, run func(index int)) {
	var next atomic.Int64
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for index := int(next.Add(1)) - 1; index < n; index = int(next.Add(1)) - 1 {
				run(index)
			}
		})
	}
	workers.Wait()
}

func respondUnavailableIf(fails bool) (int, time.Duration) {
	if fails {
		return http.StatusServiceUnavailable, latency
	}
	return http.StatusOK, latency
}

func (sim *simulation) serveOutage(*call) (int, time.Duration) {
	return respondUnavailableIf(sim.isFaultActive(sim.now()))
}

// runForMinute sends one minute of open-loop traffic to s.
func (sim *simulation) runForMinute(s server, configure func(*call)) {
	sim.runOpenLoop(time.Minute, configure, sim.newTransport(s))
}

// runThroughFault sends open-loop traffic to s until 15s after the fault.
func (sim *simulation) runThroughFault(s server, configure func(*call)) {
	sim.runOpenLoop(faultStart+sim.faultDuration+15*time.Second, configure, sim.newTransport(s))
}

func runOutage(sim *simulation) { sim.runThroughFault(sim.serveOutage, nil) }

func maxFailureRate(target float64) metric {
	return metric{"failure rate", (*simulation).failureRate, formatPercent, target}
}
func maxFailedCalls(target float64) metric {
	return metric{"failed calls", (*simulation).failedCallCount, formatNumber, target}
}
func maxAmplification(target float64) metric {
	return metric{"amplification", (*simulation).amplification, formatNumber, target}
}
func maxPeakRate(target float64) metric {
	return metric{"peak rate", (*simulation).peakRate, formatNumber, target}
}

func maxAmplificationDuringFault(target float64) metric {
	return metric{"amplification during the fault", (*simulation).amplificationDuringFault, formatNumber, target}
}

func maxMedianLatency(name string, target float64, match func(*simulation, *call) bool) metric {
	return metric{name, func(sim *simulation) float64 {
		return sim.latencyQuantile(0.5, func(c *call) bool { return match(sim, c) })
	}, formatSeconds, target}
}

func setPOST(c *call) { c.method = http.MethodPost }

func setTimeout(d time.Duration) func(*call) { return func(c *call) { c.timeout = d } }

// runFleet distributes open-loop traffic over 500 client instances.
func (sim *simulation) runFleet(d time.Duration, s server) {
	clients := make([]http.RoundTripper, 500)
	for i := range clients {
		clients[i] = sim.newTransport(s)
	}
	sim.runOpenLoop(d, nil, clients...)
}

// newOutageServer returns a server that responds with status during the fault.
func (sim *simulation) newOutageServer(status int) server {
	return func(*call) (int, time.Duration) {
		if sim.isFaultActive(sim.now()) {
			return status, latency
		}
		return http.StatusOK, latency
	}
}

func (sim *simulation) newFlakyServer(status int, fraction float64) server {
	return func(*call) (int, time.Duration) {
		if sim.withProbability(fraction) {
			return status, latency
		}
		return http.StatusOK, latency
	}
}

// A group is the scenarios of one table. The clients of its first scenario are the columns.
type group struct {
	name      string
	scenarios []scenario
}

var groups = []group{
	{"faults", faultScenarios},
	{"backends", backendScenarios},
	{"rate-limits", rateLimitScenarios},
	{"pace", paceScenarios},
	{"tail-latency", tailLatencyScenarios},
	{"many-hosts", manyHostsScenarios},
}
