package blackbox

import (
	"encoding/json"
	"math"
	"math/rand/v2"
	"net/http"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

// failFor returns a server that responds with failure for duration, and then with 200.
func failFor(duration time.Duration, failure testutil.RoundTripFunc) testutil.RoundTripFunc {
	end := time.Now().Add(duration)
	return testutil.Delay(time.Millisecond, func(req *http.Request) (*http.Response, error) {
		if time.Now().Before(end) {
			return failure(req)
		}
		return testutil.Respond(200)(req)
	})
}

// overflowingBackoffs exceed the range of time.Duration before retry 100.
var overflowingBackoffs = map[string]func(int) time.Duration{
	"shift":        func(n int) time.Duration { return min(time.Second<<n, 30*time.Second) },
	"double shift": func(n int) time.Duration { return min(time.Second<<(2*n), 30*time.Second) },
	"product":      func(n int) time.Duration { return min(time.Duration(1<<n)*time.Second, 30*time.Second) },
	"power":        func(n int) time.Duration { return min(time.Duration(math.Pow(2, float64(n))*1e9), 30*time.Second) },
}

func TestOverflowingBackoffKeepsBreakerEnabled(t *testing.T) {
	for name, backoff := range overflowingBackoffs {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			outageEnd := time.Now().Add(15 * time.Second)
			base := testutil.NewScriptedTransport(t, failFor(15*time.Second, testutil.FailWith(testutil.ErrRefused)))
			transport := &httpretry.Transport{Base: base, Policy: httpretry.Policy{MaxAttempts: 100, Backoff: backoff}}
			results := testutil.RunAtInterval(1000, 15*time.Millisecond, func(int) testutil.Result { return testutil.Get(t.Context(), transport, testutil.URL) })
			assert.Equal(t, 1000, testutil.CountIf(results, testutil.IsSuccess))
			attemptsInOutage := 0
			for _, request := range base.Requests {
				if request.At.Before(outageEnd) {
					attemptsInOutage++
				}
			}
			assert.Less(t, attemptsInOutage, 100)
		})
	}
}

func TestOverflowingBackoffKeepsItsLongestDelay(t *testing.T) {
	for name, backoff := range overflowingBackoffs {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.FailWith(testutil.ErrRefused))
			testutil.Get(t.Context(), &httpretry.Transport{Base: base, Policy: httpretry.Policy{MaxAttempts: 100, Backoff: backoff}}, testutil.URL)
			require.Len(t, base.Requests, 100)
			for i := 6; i < 100; i++ {
				assert.Equal(t, 30*time.Second, base.Requests[i].At.Sub(base.Requests[i-1].At), "attempt %d", i)
			}
		})
	}
}

func TestBreakerWaitCountsAgainstCustomBackoffTotal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &httpretry.Transport{Base: testutil.FailWith(testutil.ErrRefused)}
		testutil.TripBreaker(t, transport)
		ctx := httpretry.WithPolicy(t.Context(), func(p *httpretry.Policy) {
			p.MaxAttempts, p.Backoff = 5, func(int) time.Duration { return time.Second }
		})
		results := testutil.RunAtInterval(20, 700*time.Millisecond, func(int) testutil.Result { return testutil.GetWithEvents(ctx, transport, testutil.URL) })
		assert.Positive(t, testutil.CountIf(results, func(r testutil.Result) bool { return r.CountEvents(httpretry.EventBreakerWait) > 0 }))
		for _, result := range results {
			assert.LessOrEqual(t, result.Elapsed, 4*time.Second)
		}
	})
}

func TestHealthMarshalsWithNoBudget(t *testing.T) {
	health := testutil.GetHealth(t, &httpretry.Transport{Policy: httpretry.Policy{Budget: httpretry.NoBudget}}, testutil.URL)
	data, err := json.Marshal(health)
	require.NoError(t, err)
	var decoded httpretry.Health
	require.NoError(t, json.Unmarshal(data, &decoded))
	assert.Equal(t, math.MaxFloat64, decoded.Credit)
}

// listNumericSettings returns every exported numeric field of transport's Policy, LocalBudget and Breaker.
func listNumericSettings(transport *httpretry.Transport) (names []string, values []reflect.Value) {
	for _, settings := range []any{&transport.Policy, transport.Policy.Budget, transport.Breaker} {
		for field, value := range reflect.ValueOf(settings).Elem().Fields() {
			if field.IsExported() && (value.CanInt() || value.CanFloat()) {
				names, values = append(names, reflect.TypeOf(settings).Elem().Name()+"."+field.Name), append(values, value)
			}
		}
	}
	return names, values
}

func newConfigurableTransport() *httpretry.Transport {
	return &httpretry.Transport{Policy: httpretry.Policy{Budget: &httpretry.LocalBudget{}}, Breaker: &httpretry.Breaker{}}
}

// An extremeLevel is a value for each type of numeric setting.
type extremeLevel struct {
	count    int64
	duration time.Duration
	ratio    float64
}

var (
	minimumLevel = extremeLevel{1, 1, math.SmallestNonzeroFloat64}
	largeLevel   = extremeLevel{1 << 30, 10_000 * time.Hour, 1e9}
	maximumLevel = extremeLevel{math.MaxInt64, math.MaxInt64, math.Inf(1)}
)

// runWithSettings sends 30 calls into a 3s fault, with the numeric settings at the given indexes set to level.
func runWithSettings(t *testing.T, indexes []int, level extremeLevel, failure testutil.RoundTripFunc) (successCount, attemptCount int) {
	synctest.Test(t, func(t *testing.T) {
		transport := newConfigurableTransport()
		_, settings := listNumericSettings(transport)
		for _, i := range indexes {
			switch setting := settings[i]; {
			case setting.CanFloat():
				setting.SetFloat(level.ratio)
			case setting.Type() == reflect.TypeFor[time.Duration]():
				setting.SetInt(int64(level.duration))
			default:
				setting.SetInt(level.count)
			}
		}
		base := testutil.NewScriptedTransport(t, failFor(3*time.Second, failure))
		transport.Base = base
		results := testutil.RunAtInterval(30, 50*time.Millisecond, func(i int) testutil.Result {
			ctx := testutil.WithTimeout(t, time.Hour)
			if i%2 == 0 {
				return testutil.GetWithEvents(ctx, transport, testutil.URL)
			}
			return testutil.DoWithEvents(transport, testutil.NewRequest(ctx, "PUT", testutil.URL, testutil.TrackBody(strings.NewReader("body"))))
		})
		for _, result := range results {
			assert.Less(t, result.Elapsed, time.Hour)
			for _, event := range result.Events {
				assert.True(t, event.Wait >= 0 && event.Wait < time.Hour, "%s has Wait %v", event.Kind, event.Wait)
			}
		}
		successCount, attemptCount = testutil.CountIf(results, testutil.IsSuccess), base.RequestCount()
	})
	return successCount, attemptCount
}

// A setting at its maximum behaves like a large one, and one at its minimum does not prevent a call from ending.
func TestNumericSettingsAtTheirLimits(t *testing.T) {
	names, _ := listNumericSettings(newConfigurableTransport())
	require.GreaterOrEqual(t, len(names), 16)
	failures := []testutil.RoundTripFunc{testutil.Respond(503), testutil.Respond(429, "Retry-After", "1"), testutil.FailWith(testutil.ErrRefused)}
	for seed := range 6 * len(names) {
		rng := rand.New(rand.NewPCG(uint64(seed), 0))
		indexes, failure := []int{seed % len(names)}, failures[seed/len(names)%len(failures)]
		if seed >= len(failures)*len(names) {
			indexes = append(indexes, rng.Perm(len(names))[:3]...)
		}
		expectedSuccesses, expectedAttempts := runWithSettings(t, indexes, largeLevel, failure)
		successCount, attemptCount := runWithSettings(t, indexes, maximumLevel, failure)
		assert.InDelta(t, expectedSuccesses, successCount, 5)
		assert.InEpsilon(t, expectedAttempts, attemptCount, 0.5)

		_, attemptCount = runWithSettings(t, indexes, minimumLevel, failure)
		assert.LessOrEqual(t, attemptCount, 30*40)
		require.False(t, t.Failed(), "seed %d: settings %v of %v", seed, indexes, names)
	}
}
