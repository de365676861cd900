package bench

import (
	"cmp"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

var scenarioSeed = flag.Uint64("seed", 1, "seed of the random scenarios")

// parameters describe one random scenario: a workload and a server of finite capacity.
type parameters struct {
	rate            float64 // calls per second without a fault
	workers         int     // 0 means an open-loop workload
	processes       int
	latency         time.Duration
	timeout         time.Duration
	attemptTimeout  time.Duration
	faultDuration   time.Duration
	postFraction    float64 // of calls, POSTs with no idempotency key
	headroom        float64 // the server's capacity as a multiple of rate
	sheds           bool    // at capacity, the server responds with 503 instead of queueing
	failure         int     // status of a failed attempt
	severity        float64 // from 0 to 1
	sendsRetryAfter bool    // a 429 has a Retry-After
	exportFraction  float64 // of calls, sent to a second route and not measured
}

// A faultType generates the random scenarios of one row of the report.
type faultType struct {
	name                   string
	seed                   uint64  // selects its random scenarios
	minSeconds, maxSeconds float64 // range of the fault's duration
	transient              bool    // short enough that every call could succeed with retries
	inSummary              bool    // has a row in the README
	adjust                 func(*parameters)
	// newServer injects the fault into a healthy server.
	newServer func(sim *simulation, params parameters, healthy server) server
}

// failAttemptsIf returns a newServer function whose server, during the fault, fails the
// attempts that shouldFail selects.
func failAttemptsIf(shouldFail func(*simulation, parameters, *call) bool) func(*simulation, parameters, server) server {
	return func(sim *simulation, params parameters, healthy server) server {
		return func(c *call) (int, time.Duration) {
			if sim.isFaultActive(sim.now()) && shouldFail(sim, params, c) {
				return params.failure, min(params.latency, latency)
			}
			return healthy(c)
		}
	}
}

func isAnyAttempt(*simulation, parameters, *call) bool { return true }

func newDegradedServer(sim *simulation, params parameters, _ server) server {
	return sim.newQueueingServer(params, 0.9-0.6*params.severity)
}

func useWorkerPool(params *parameters) { params.workers, params.timeout = max(params.workers, 4), 0 }

// hangAttemptsIf is like failAttemptsIf, but the selected attempts get no response.
func hangAttemptsIf(shouldHang func(*simulation, parameters, *call) bool) func(*simulation, parameters, server) server {
	return func(sim *simulation, params parameters, healthy server) server {
		return func(c *call) (int, time.Duration) {
			if sim.isFaultActive(sim.now()) && shouldHang(sim, params, c) {
				return sim.serveHang(c)
			}
			return healthy(c)
		}
	}
}

// reachesFaultyBackend models a load balancer that picks a random backend for each
// attempt. One backend of 10, 4, 3 or 2 is faulty.
func reachesFaultyBackend(sim *simulation, params parameters, _ *call) bool {
	backendCounts := []float64{10, 4, 3, 2}
	return sim.withProbability(1 / backendCounts[int(params.severity*float64(len(backendCounts)))])
}

var faultTypes = []faultType{
	{
		name: "restart, up to 18s", seed: 18, minSeconds: 0.3, maxSeconds: 18, transient: true, inSummary: true,
		newServer: failAttemptsIf(isAnyAttempt),
	},
	{
		name: "flapping", seed: 8, minSeconds: 30, maxSeconds: 45, transient: true,
		newServer: failAttemptsIf(func(sim *simulation, params parameters, _ *call) bool {
			period := 2 + 12*params.severity
			return math.Mod((sim.now()-faultStart).Seconds(), period) < period/2
		}),
	},
	{
		name: "partial: 3% to 90% of attempts fail", seed: 26, minSeconds: 30, maxSeconds: 45, transient: true,
		newServer: failAttemptsIf(func(sim *simulation, params parameters, _ *call) bool {
			return sim.withProbability(0.03 * math.Pow(30, params.severity))
		}),
	},
	{
		name: "dead backend: 10% to 50% of backends, for 60s", seed: 101, minSeconds: 60, maxSeconds: 60, transient: true, inSummary: true,
		newServer: failAttemptsIf(reachesFaultyBackend),
	},
	{
		name: "hung backend: the same, with an attempt timeout", seed: 102, minSeconds: 60, maxSeconds: 60, transient: true,
		adjust: func(params *parameters) {
			params.timeout = cmp.Or(params.timeout, 2*time.Second)
			params.attemptTimeout = params.timeout * 3 / 10
		},
		newServer: hangAttemptsIf(reachesFaultyBackend),
	},
	{
		name: "overload, with 504s", seed: 19, minSeconds: 5, maxSeconds: 30, transient: true, inSummary: true,
		adjust:    func(params *parameters) { params.sheds, params.rate = false, max(params.rate, 20) },
		newServer: newDegradedServer,
	},
	{
		name: "shedding, with 503s", seed: 19, minSeconds: 5, maxSeconds: 30, transient: true,
		adjust:    func(params *parameters) { params.sheds, params.rate = true, max(params.rate, 20) },
		newServer: newDegradedServer,
	},
	{
		name: "fleet: 30 to 300 low-traffic processes, overloaded", seed: 53, minSeconds: 5, maxSeconds: 60, transient: true,
		adjust: func(params *parameters) {
			params.workers, params.processes = 0, []int{30, 100, 300}[int(params.rate*1000)%3]
			params.rate = 30 * math.Pow(5, math.Log(params.rate)/math.Log(150)) // maps 1-150 to 30-150
		},
		newServer: func(sim *simulation, params parameters, _ server) server {
			return sim.newQueueingServer(params, 0.95-0.35*params.severity)
		},
	},
	{
		name: "failing route: calls to the other routes", seed: 31, minSeconds: 30, maxSeconds: 45, transient: true,
		adjust: func(params *parameters) {
			params.workers, params.failure, params.exportFraction = 0, max(params.failure, 500), 0.2+0.75*params.severity
		},
		newServer: failAttemptsIf(func(_ *simulation, _ parameters, c *call) bool { return !c.measured }),
	},
	{
		name: "rate limit: windows and buckets", seed: 33, minSeconds: 1, maxSeconds: 60, transient: true, inSummary: true,
		adjust: useWorkerPool,
		newServer: func(sim *simulation, params parameters, _ server) server {
			allowedRate := max(0.5, params.rate*(0.8-0.55*params.severity))
			limit := sim.newFixedWindow(int(max(1, allowedRate*min(sim.faultDuration.Seconds(), 20))), sim.faultDuration)
			if params.sheds {
				limit = sim.newTokenBucket(max(1.5, allowedRate), allowedRate, 1)
			}
			return newRateLimitedServer(limit, params.sendsRetryAfter, params.latency)
		},
	},
	{
		name: "concurrency limit", seed: 24, minSeconds: 1, maxSeconds: 2, transient: true,
		adjust: useWorkerPool,
		newServer: func(sim *simulation, params parameters, _ server) server {
			return sim.newConcurrencyLimitedServer(max(1, int(float64(params.workers)*(0.8-0.55*params.severity))), params.latency)
		},
	},
	{
		name: "outage, 30s to 60s", seed: 18, minSeconds: 30, maxSeconds: 60, inSummary: true,
		newServer: failAttemptsIf(isAnyAttempt),
	},
	{
		name: "hang: no responses, up to 40s", seed: 21, minSeconds: 2, maxSeconds: 40,
		adjust:    func(params *parameters) { params.timeout = max(params.timeout, 3*time.Second) },
		newServer: hangAttemptsIf(isAnyAttempt),
	},
}

// newQueueingServer returns a server with one queue. During the fault its capacity is
// fraction of the call rate. When the queue is long, it either sheds load, at 20% of a
// request's cost, or its gateway responds with 504 and the request is still processed.
func (sim *simulation) newQueueingServer(params parameters, fraction float64) server {
	var idleAt time.Duration
	return func(*call) (int, time.Duration) {
		idleAt = max(idleAt, sim.now())
		queueDelay, capacity := idleAt-sim.now(), max(20, params.rate*params.headroom)
		if fraction < 1 && sim.isFaultActive(idleAt) {
			capacity = fraction * params.rate
		}
		serviceTime := toDuration(1 / capacity)
		if params.sheds && queueDelay > 400*time.Millisecond {
			idleAt = min(idleAt+serviceTime/5, sim.now()+time.Second)
			return http.StatusServiceUnavailable, min(params.latency, latency)
		}
		idleAt += serviceTime
		if queueDelay > time.Second {
			return http.StatusGatewayTimeout, time.Second
		}
		return http.StatusOK, queueDelay + toDuration(params.latency.Seconds()*(0.25+1.5*sim.rng.Float64()))
	}
}

// newConcurrencyLimitedServer returns a server that processes n requests concurrently and
// responds to the rest with 429.
func (sim *simulation) newConcurrencyLimitedServer(n int, meanLatency time.Duration) server {
	busyUntil := make([]time.Duration, n)
	return func(*call) (int, time.Duration) {
		free := slices.IndexFunc(busyUntil, func(end time.Duration) bool { return end <= sim.now() })
		if free < 0 {
			return http.StatusTooManyRequests, min(meanLatency, 10*time.Millisecond)
		}
		serviceTime := toDuration(meanLatency.Seconds() * (0.5 + sim.rng.Float64()))
		busyUntil[free] = sim.now() + serviceTime
		return http.StatusOK, serviceTime
	}
}

func toDuration(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func pickRandom[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

// generateParameters returns the parameters of the fault type's nth random scenario.
func (fault faultType) generateParameters(n int) parameters {
	rng := rand.New(rand.NewPCG(*scenarioSeed, uint64(n)<<16+fault.seed))
	logUniform := func(low, high float64) float64 { return low * math.Pow(high/low, rng.Float64()) }
	params := parameters{
		rate: logUniform(1, 150), workers: pickRandom(rng, 0, 0, int(logUniform(1, 64))), processes: pickRandom(rng, 1, 1, 1, 4, 30),
		latency: toDuration(logUniform(0.005, 2)), timeout: time.Second * pickRandom[time.Duration](rng, 0, 0, 3, 10, 30),
		postFraction: pickRandom(rng, 0, 0, 0.3), headroom: pickRandom(rng, 1.3, 2, 10), sheds: rng.IntN(2) == 0,
		failure: pickRandom(rng, connRefused, connLost, 502, 503), severity: rng.Float64(), sendsRetryAfter: rng.IntN(2) == 0,
	}
	if fault.adjust != nil {
		fault.adjust(&params)
	}
	maxLatency := 2 * time.Second
	if params.timeout > 0 {
		maxLatency = params.timeout / 20
	}
	params.latency = min(params.latency, maxLatency)
	if params.workers > 0 { // a pool's rate is determined by its size and the latency
		params.latency = min(toDuration(float64(params.workers)/params.rate), maxLatency)
		params.workers = max(1, int(params.rate*params.latency.Seconds()))
		params.rate, params.processes = float64(params.workers)/params.latency.Seconds(), min(params.processes, params.workers)
	}
	params.faultDuration = toDuration(logUniform(fault.minSeconds, fault.maxSeconds))
	return params
}

func (fault faultType) run(sim *simulation, params parameters) {
	const runDuration = 75 * time.Second
	serve, transports := fault.newServer(sim, params, sim.newQueueingServer(params, 1)), make([]http.RoundTripper, params.processes)
	for i := range transports {
		transports[i] = sim.newTransport(serve)
	}
	configure := func(c *call) {
		c.timeout, c.measured, c.path = params.timeout, true, fmt.Sprint("/items/", len(sim.calls))
		if sim.withProbability(params.postFraction) {
			setPOST(c)
		}
		if sim.withProbability(params.exportFraction) {
			c.measured, c.path = false, c.path+"/export"
		}
	}
	if params.workers == 0 {
		sim.runOpenLoop(runDuration, configure, transports...)
		return
	}
	var processes sync.WaitGroup
	for _, rt := range transports {
		processes.Go(func() {
			sim.runWorkerPool(params.workers/params.processes, 1+int(params.rate*runDuration.Seconds())/params.processes, rt, configure)
		})
	}
	processes.Wait()
}

// A randomSuite runs scenarioCount random scenarios of each fault type. It caches the
// results, so that each combination of scenario and client is simulated once.
type randomSuite struct {
	faultTypes    []faultType
	scenarioCount int
	results       sync.Map // randomRunKey to randomResult
}

type randomRunKey struct {
	faultName, clientName string
	params                parameters
}

type randomResult struct{ failureRate, amplification float64 }

// A requestMix selects the methods of a random scenario's calls.
type requestMix int

const (
	withPOSTs      requestMix = iota // in a third of the scenarios, 30% of calls are non-idempotent
	idempotentOnly                   // the same scenarios, with each POST replaced by a GET
)

// getResult returns the client's result for the fault type's nth scenario.
func (suite *randomSuite) getResult(t *testing.T, fault faultType, n int, mix requestMix, c client) randomResult {
	params := fault.generateParameters(n)
	if mix == idempotentOnly || !c.checksIdempotency {
		params.postFraction = 0
	}
	key := randomRunKey{fault.name, c.name, params}
	if cached, ok := suite.results.Load(key); ok {
		return cached.(randomResult)
	}
	sim := scenario{
		rate: params.rate, faultDuration: params.faultDuration, attemptTimeout: params.attemptTimeout,
		run: func(sim *simulation) { fault.run(sim, params) },
	}.simulate(t, c, uint64(n), 0)
	result := randomResult{sim.measuredFailureRate(), sim.amplification()}
	suite.results.Store(key, result)
	return result
}

// A summary is a client's means over a set of scenarios. A regression is a scenario
// whose failure rate is over 2 percentage points higher than with no retries.
type summary struct {
	randomResult
	regressions int
}

func (s *summary) addWeighted(result randomResult, weight float64) {
	s.failureRate += weight * result.failureRate
	s.amplification += weight * result.amplification
}

// summarize returns the client's summary for each fault type, and an overall summary
// whose means cover the transient faults and whose regressions cover all faults.
func (suite *randomSuite) summarize(t *testing.T, mix requestMix, c client) (byFault []summary, overall summary) {
	type comparison struct{ actual, baseline randomResult }
	comparisons := make([]comparison, len(suite.faultTypes)*suite.scenarioCount)
	runInParallel(len(comparisons), func(i int) {
		fault, n := suite.faultTypes[i/suite.scenarioCount], i%suite.scenarioCount
		comparisons[i] = comparison{suite.getResult(t, fault, n, mix, c), suite.getResult(t, fault, n, mix, noRetryClient)}
	})

	byFault = make([]summary, len(suite.faultTypes))
	for i, pair := range comparisons {
		faultSummary := &byFault[i/suite.scenarioCount]
		faultSummary.addWeighted(pair.actual, 1/float64(suite.scenarioCount))
		if pair.actual.failureRate > pair.baseline.failureRate+0.02 {
			faultSummary.regressions++
			overall.regressions++
		}
	}
	transientCount := countIf(suite.faultTypes, func(fault faultType) bool { return fault.transient })
	for i, fault := range suite.faultTypes {
		if fault.transient {
			overall.addWeighted(byFault[i].randomResult, 1/transientCount)
		}
	}
	return byFault, overall
}

// "make bench" runs more scenarios.
func TestRandomScenarios(t *testing.T) {
	t.Parallel()
	suite := &randomSuite{faultTypes: faultTypes, scenarioCount: 8}
	_, actual := suite.summarize(t, withPOSTs, defaultClient)
	_, peer := suite.summarize(t, withPOSTs, retryablehttpClient)
	t.Logf("httpretry %+v, go-retryablehttp %+v", actual, peer)
	assert.Less(t, actual.failureRate, peer.failureRate*0.6)
	assert.Less(t, actual.amplification, peer.amplification*1.1)
	assert.LessOrEqual(t, actual.regressions, suite.scenarioCount*len(faultTypes)/10)
}

func TestRandomFleetScenarios(t *testing.T) {
	t.Parallel()
	i := slices.IndexFunc(faultTypes, func(fault faultType) bool { return strings.HasPrefix(fault.name, "fleet") })
	suite := &randomSuite{faultTypes: faultTypes[i : i+1], scenarioCount: 20}
	measureFailureRate := func(c client) float64 {
		_, overall := suite.summarize(t, withPOSTs, c)
		t.Logf("%s %+v", c.name, overall)
		return overall.failureRate
	}
	assert.Less(t, measureFailureRate(defaultClient), measureFailureRate(noRetryClient)+0.015)
	assert.Less(t, measureFailureRate(serviceClient), measureFailureRate(retryablehttpServiceClient)*0.8)
}

// httpretry does not retry a POST after a dead backend's 502, 503 or lost connection.
func TestIdempotentOnlyRemovesPOSTs(t *testing.T) {
	t.Parallel()
	i := slices.IndexFunc(faultTypes, func(fault faultType) bool { return strings.HasPrefix(fault.name, "dead backend") })
	suite := &randomSuite{faultTypes: faultTypes[i : i+1], scenarioCount: 20}
	_, mixed := suite.summarize(t, withPOSTs, halfRatioClient)
	_, idempotent := suite.summarize(t, idempotentOnly, halfRatioClient)
	assert.Less(t, idempotent.failureRate, mixed.failureRate)
}
