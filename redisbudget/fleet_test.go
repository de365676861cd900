package redisbudget_test

import (
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/redisbudget"
)

// simulateOutage makes one call per second from each of 400 Transports. The host
// is healthy for 2s and then returns 503 for 2s. The counts cover only the outage.
func simulateOutage(t testing.TB, newBudget func() httpretry.Budget) (calls, attempts float64) {
	const replicaCount = 400
	var outageStart time.Time
	var callCount, attemptCount atomic.Int64
	inOutage := func() bool { return time.Since(outageStart) >= 0 && time.Since(outageStart) < 2*time.Second }
	host := roundTripFunc(func(*http.Request) (*http.Response, error) {
		if !inOutage() {
			return &http.Response{StatusCode: 200, Body: http.NoBody}, nil
		}
		attemptCount.Add(1)
		return &http.Response{StatusCode: 503, Body: http.NoBody}, nil
	})
	fleet := make([]*httpretry.Transport, replicaCount)
	for i := range fleet {
		fleet[i] = &httpretry.Transport{Base: host, Policy: httpretry.Policy{Budget: newBudget(), MaxAttempts: 4}}
	}

	outageStart = time.Now().Add(2 * time.Second)
	var callers sync.WaitGroup
	for i := range 4 * replicaCount {
		callers.Go(func() {
			<-time.After(time.Until(outageStart) + time.Duration(i-2*replicaCount)*time.Second/replicaCount)
			if inOutage() {
				callCount.Add(1)
			}
			getStatus(t, fleet[i%replicaCount], "http://api.test")
		})
	}
	callers.Wait()
	return float64(callCount.Load()), float64(attemptCount.Load())
}

// Virtual time stops during Redis I/O, so CPU load cannot trigger the fallback.
func TestSharedBudgetLimitsFleetAmplification(t *testing.T) {
	s := startRedis(t)
	synctest.Test(t, func(t *testing.T) {
		calls, attempts := simulateOutage(t, func() httpretry.Budget { return nil })
		assert.Greater(t, attempts/calls, 2.0)

		calls, attempts = simulateOutage(t, func() httpretry.Budget { return redisbudget.New(s.newClientFor(t)) })
		assert.LessOrEqual(t, attempts/calls, 1.4)
		assert.Greater(t, attempts-calls, 50.0, "the reserve is used")
		time.Sleep(time.Minute) // for the last flush
	})
}

// BenchmarkFleet measures amplification in real time, so that the replicas and Redis share a clock.
func BenchmarkFleet(b *testing.B) {
	for b.Loop() {
		calls, attempts := simulateOutage(b, func() httpretry.Budget { return nil })
		b.ReportMetric(attempts/calls, "amplification-local")

		s := startRedis(b)
		calls, attempts = simulateOutage(b, func() httpretry.Budget { return redisbudget.New(s.newClient()) })
		b.ReportMetric(attempts/calls, "amplification-shared")
		b.ReportMetric(float64(s.commandCount.Load())/calls, "commands/call")
	}
}

// simulateOverload makes one call per second from each of 400 Transports for a
// minute. The host has capacity for 90% of them, queues up to 200ms of work, and
// sheds the rest with 503s that each cost 20% of serviceTime.
func simulateOverload(newPolicy func() httpretry.Policy) (failedPercent, amplification float64) {
	const replicaCount, calls, serviceTime = 400, 400 * 60, time.Second / 360
	var mu sync.Mutex
	var idleAt time.Time
	var attempts, failed atomic.Int64
	host := roundTripFunc(func(*http.Request) (*http.Response, error) {
		attempts.Add(1)
		mu.Lock()
		defer mu.Unlock()
		queueDelay := max(0, time.Until(idleAt))
		if queueDelay > 200*time.Millisecond {
			idleAt = idleAt.Add(serviceTime / 5)
			return &http.Response{StatusCode: 503, Body: http.NoBody}, nil
		}
		idleAt = time.Now().Add(queueDelay + serviceTime)
		return &http.Response{StatusCode: 200, Body: http.NoBody}, nil
	})
	fleet := make([]*http.Client, replicaCount)
	for i := range fleet {
		fleet[i] = &http.Client{Transport: &httpretry.Transport{Base: host, Policy: newPolicy()}}
	}
	var callers sync.WaitGroup
	rng, nextArrival := rand.New(rand.NewPCG(1, 2)), time.Now()
	for range calls {
		client := fleet[rng.IntN(replicaCount)]
		nextArrival = nextArrival.Add(time.Duration(rng.ExpFloat64() * float64(time.Second) / replicaCount))
		<-time.After(time.Until(nextArrival))
		callers.Go(func() {
			if resp, err := client.Get("http://api.test"); err != nil || resp.StatusCode != 200 {
				failed.Add(1)
			}
		})
	}
	callers.Wait()
	return 100 * float64(failed.Load()) / calls, float64(attempts.Load()) / calls
}

// BenchmarkFleetOverload takes over a minute per sub-benchmark.
func BenchmarkFleetOverload(b *testing.B) {
	s := startRedis(b)
	for name, newPolicy := range map[string]func() httpretry.Policy{
		"no retries": func() httpretry.Policy { return httpretry.Policy{MaxAttempts: 1} },
		"local":      func() httpretry.Policy { return httpretry.Policy{} },
		"shared":     func() httpretry.Policy { return httpretry.Policy{Budget: redisbudget.New(s.newClient())} },
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				failed, amplification := simulateOverload(newPolicy)
				b.ReportMetric(failed, "%failed")
				b.ReportMetric(amplification, "amplification")
			}
		})
	}
}
