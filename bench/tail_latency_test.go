package bench

import (
	"net/http"
	"time"

	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/hedgepolicy"

	"github.com/httpretry/httpretry"
)

var hedgingClients = []client{
	newPolicyClient("httpretry", httpretry.Policy{HedgeAfter: 60 * time.Millisecond}), noRetryClient,
	{name: "failsafe-go", newTransport: func(base http.RoundTripper, _ time.Duration) http.RoundTripper {
		return failsafehttp.NewRoundTripper(base, hedgepolicy.NewWithDelay[*http.Response](60*time.Millisecond))
	}},
}

func runWithSlowResponses(fraction float64, delay time.Duration) func(*simulation) {
	return func(sim *simulation) {
		sim.runForMinute(func(*call) (int, time.Duration) {
			if sim.withProbability(fraction) {
				return http.StatusOK, delay
			}
			return http.StatusOK, latency
		}, func(c *call) { c.timeout = 30 * time.Second })
	}
}

var tailLatencyScenarios = []scenario{
	{
		name: "slow-tail", description: "3% of responses take 3s; hedge after 60ms", clients: hedgingClients, run: runWithSlowResponses(0.03, 3*time.Second),
		metrics: []metric{{"p99 latency", (*simulation).p99Latency, formatSeconds, 0.1}, maxAmplification(1.05)},
	},
	{
		name: "all-slow", description: "every response takes 3s; hedge after 60ms", clients: hedgingClients, run: runWithSlowResponses(1, 3*time.Second),
		metrics: []metric{maxAmplification(1.12)}, // the budget's 10%, plus its reserve
	},
	{
		name: "attempt-timeout", description: "3% of attempts hang; 30s deadlines; attempt timeout 100ms", attemptTimeout: 100 * time.Millisecond,
		clients: []client{defaultClient, noRetryClient, failsafeClient}, run: runWithSlowResponses(0.03, time.Hour),
		metrics: []metric{{"p99 latency", (*simulation).p99Latency, formatSeconds, 0.35}, maxFailureRate(0.0002)},
	},
}
