package bench

import (
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
)

const (
	hostCount, deadHostCount = 2000, 200
	deliveriesPerHost        = 10
	deliveryWorkerCount      = 64
	dialTimeoutDuration      = 10 * time.Second

	// Both libraries use these breaker settings.
	failureThreshold = 5
	longCooldown     = 5 * time.Minute
	shortCooldown    = 20 * time.Second // expires during a run
)

func newCooldownClient(cooldown time.Duration) client {
	return client{name: "httpretry", checksIdempotency: true, newTransport: func(base http.RoundTripper, _ time.Duration) http.RoundTripper {
		return &httpretry.Transport{
			Base: base, Policy: httpretry.ServicePolicy(),
			Breaker: &httpretry.Breaker{Failures: failureThreshold, QuietFailures: failureThreshold, Cooldown: cooldown},
		}
	}}
}

// newFailsafePerHostClient has the settings of newCooldownClient: a breaker for each host, one
// probe after the cooldown, and no retry of a rejected attempt. It has no retry budget.
func newFailsafePerHostClient(cooldown time.Duration) client {
	return client{name: failsafeClient.name, newTransport: func(base http.RoundTripper, _ time.Duration) http.RoundTripper {
		policy := httpretry.ServicePolicy()
		// Half of each delay, plus or minus 100%, is full jitter.
		retry := failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(policy.MaxAttempts).
			WithBackoff(policy.BaseDelay/2, policy.MaxDelay/2).WithJitterFactor(1).AbortOnErrors(circuitbreaker.ErrOpen).Build()
		var transports sync.Map // by host
		return roundTripFunc(func(req *http.Request) (*http.Response, error) {
			transport, ok := transports.Load(req.URL.Host)
			if !ok {
				breaker := newFailsafeBreakerBuilder(cooldown).WithFailureThreshold(failureThreshold).WithSuccessThreshold(1).Build()
				transport, _ = transports.LoadOrStore(req.URL.Host, failsafehttp.NewRoundTripper(base, retry, breaker))
			}
			return transport.(http.RoundTripper).RoundTrip(req)
		})
	}}
}

func listCooldownClients(cooldown time.Duration) []client {
	return []client{newCooldownClient(cooldown), noRetryClient, newFailsafePerHostClient(cooldown)}
}

// newDeliveryScenario sends POSTs from a worker pool to hostCount hosts. Of the dead hosts,
// timeoutCount time out on dial and the others refuse. The deliveries are in random order,
// or consecutive for each host if isGrouped is true.
func newDeliveryScenario(name, description string, timeoutCount int, isGrouped bool, cooldown time.Duration) scenario {
	return scenario{
		name: name, description: description, clients: listCooldownClients(cooldown),
		metrics: []metric{
			{"total time", (*simulation).elapsed, formatSeconds, noTarget},
			{"dials to dead hosts", (*simulation).countUnmeasuredAttempts, formatNumber, noTarget},
			{"failure rate of healthy hosts", (*simulation).measuredFailureRate, formatPercent, 0},
		},
		run: func(sim *simulation) {
			hosts, faults := listHosts(hostCount), map[string]int{}
			for i, hostIndex := range sim.rng.Perm(hostCount)[:deadHostCount] {
				faults[hosts[hostIndex]] = connRefused
				if i < timeoutCount {
					faults[hosts[hostIndex]] = dialTimeout
				}
			}
			queue := slices.Repeat(hosts, deliveriesPerHost)
			if isGrouped {
				slices.Sort(queue)
			} else {
				sim.rng.Shuffle(len(queue), func(i, j int) { queue[i], queue[j] = queue[j], queue[i] })
			}
			transport := sim.newTransport(func(c *call) (int, time.Duration) {
				switch faults[c.host] {
				case connRefused:
					return connRefused, latency
				case dialTimeout:
					return dialTimeout, dialTimeoutDuration
				}
				return http.StatusOK, latency + time.Duration(sim.rng.ExpFloat64()*float64(130*time.Millisecond))
			})
			sim.runWorkerPool(deliveryWorkerCount, len(queue), transport, func(c *call) {
				c.method, c.host, c.measured = http.MethodPost, queue[0], faults[queue[0]] == 0
				queue = queue[1:]
			})
		},
	}
}

func (sim *simulation) countUnmeasuredAttempts() (count float64) {
	for _, c := range sim.calls {
		if !c.measured {
			count += float64(c.attempts)
		}
	}
	return count
}

var deliveryScenarios = []scenario{
	newDeliveryScenario("dead-hosts", "64 workers send 10 POSTs to each of 2,000 hosts, in random order; the mean latency is 150ms; "+
		"100 hosts refuse, and dials to 100 time out after 10s; a cooldown of 5 minutes", deadHostCount/2, false, longCooldown),
	newDeliveryScenario("dead-hosts-refusing", "all 200 dead hosts refuse", 0, false, longCooldown),
	newDeliveryScenario("dead-hosts-timing-out", "dials to all 200 dead hosts time out", deadHostCount, false, longCooldown),
	newDeliveryScenario("dead-hosts-short-cooldown", "the same, with a cooldown of 20s", deadHostCount, false, shortCooldown),
	newDeliveryScenario("dead-hosts-grouped", "as dead-hosts, but each host's POSTs are consecutive", deadHostCount/2, true, longCooldown),
}

var manyHostsScenarios = append(slices.Clip(deliveryScenarios), scenario{
	name: "dead-webhook", description: "one host drops packets for an hour; a POST every 5s; dials time out after 10s; a cooldown of 5 minutes",
	clients: listCooldownClients(longCooldown),
	metrics: []metric{{"dials", (*simulation).countUnmeasuredAttempts, formatNumber, 70}},
	run: func(sim *simulation) {
		transport := sim.newTransport(func(*call) (int, time.Duration) { return dialTimeout, dialTimeoutDuration })
		var calls sync.WaitGroup
		for sim.now() < time.Hour {
			calls.Go(func() { sim.makeCall(transport, setPOST) })
			time.Sleep(5 * time.Second)
		}
		calls.Wait()
	},
})

func TestManyHostsAreServedWithin10PercentOfFailsafe(t *testing.T) {
	for _, s := range deliveryScenarios {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			actual, peer := s.simulate(t, s.clients[0], 0, 0), s.simulate(t, s.clients[2], 0, 0)
			t.Logf("httpretry: %.1fs, %.0f dials to dead hosts; failsafe-go: %.1fs, %.0f",
				actual.elapsed(), actual.countUnmeasuredAttempts(), peer.elapsed(), peer.countUnmeasuredAttempts())
			assert.LessOrEqual(t, actual.elapsed(), 1.1*peer.elapsed(), "total time in seconds")
			assert.Zero(t, actual.measuredFailureRate()+peer.measuredFailureRate(), "failure rate of healthy hosts")
		})
	}
}
