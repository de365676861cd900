package bench

import (
	"net/http"
	"time"

	"github.com/httpretry/httpretry"
)

// In backendScenarios, a load balancer with no health checks sends each attempt to a
// random backend. The targets are relative to go-retryablehttp with 3 attempts, which
// fails about 3.4% of calls with a dead backend and 13% with a hung one.
var backendScenarios = []scenario{
	{
		name: "dead-backend", description: "1 of 3 backends responds with 503; 30 calls per second for 3 minutes; `ServicePolicy`", rate: 30,
		clients: []client{newPolicyClient("httpretry", httpretry.ServicePolicy()), noRetryClient, retryablehttpServiceClient},
		run: func(sim *simulation) {
			sim.runOpenLoop(3*time.Minute, nil, sim.newTransport(sim.newFlakyServer(http.StatusServiceUnavailable, 1.0/3)))
		},
		metrics: []metric{maxFailureRate(0.034 + 0.02), maxAmplification(noTarget)},
	},
	{
		name: "hung-backend", description: "1 of 2 backends never responds; the same traffic; 2s deadlines; attempt timeout 600ms; default policy",
		rate: 30, attemptTimeout: 600 * time.Millisecond, run: runWithHungBackend,
		clients: []client{defaultClient, noRetryClient, retryablehttpServiceClient},
		metrics: []metric{maxFailureRate(0.4), maxAmplification(noTarget)},
	},
	{
		name: "hung-backend-ratio", description: "the same, with `LocalBudget.Ratio` 0.5",
		rate: 30, attemptTimeout: 600 * time.Millisecond, run: runWithHungBackend,
		clients: []client{halfRatioClient},
		metrics: []metric{maxFailureRate(0.13 + 0.05), maxAmplification(noTarget)},
	},
}

func runWithHungBackend(sim *simulation) {
	sim.runOpenLoop(3*time.Minute, setTimeout(2*time.Second), sim.newTransport(func(*call) (int, time.Duration) {
		if sim.withProbability(0.5) {
			return http.StatusOK, time.Hour
		}
		return http.StatusOK, latency
	}))
}
