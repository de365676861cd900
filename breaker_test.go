package httpretry_test

import (
	"encoding/json"
	"math"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestSlow504sAreTreatedAsOverload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &httpretry.Transport{Base: testutil.Delay(time.Second, testutil.Respond(504))}
		testutil.RunAtInterval(20, time.Millisecond, func(int) testutil.Result { return testutil.Get(t.Context(), transport, testutil.URL) })
		shortWaitCtx := httpretry.WithPolicy(t.Context(), func(p *httpretry.Policy) { p.MaxAttempts, p.MaxDelay = 1, 10*time.Millisecond })
		results := testutil.RunConcurrently(5, func(i int) testutil.Result {
			time.Sleep(time.Duration(i) * 10 * time.Millisecond)
			return testutil.Get(shortWaitCtx, transport, testutil.URL)
		})
		assert.GreaterOrEqual(t, testutil.CountIf(results, func(r testutil.Result) bool { return r.Err != nil }), 4, "an overloaded host must not be probed early")
	})
}

func TestSingleCallToUnavailableHostHasDeterministicReason(t *testing.T) {
	for _, step := range []testutil.RoundTripFunc{testutil.FailWith(testutil.ErrRefused), testutil.Delay(20*time.Millisecond, testutil.Respond(503))} {
		synctest.Test(t, func(t *testing.T) {
			for range 200 {
				require.Equal(t, httpretry.ReasonCircuitOpen, testutil.GetWithEvents(t.Context(), &httpretry.Transport{Base: step}, testutil.URL).StopEvent().Reason)
			}
		})
	}
}

func TestCooldownLimitsDialsToUnresponsiveHost(t *testing.T) {
	dialTimeout := testutil.Delay(10*time.Second, testutil.FailWith(&net.OpError{Op: "dial", Net: "tcp", Err: os.ErrDeadlineExceeded}))
	for name, step := range map[string]testutil.RoundTripFunc{"dial timeout": dialTimeout, "expired deadline": testutil.Hang} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, step)
			transport := &httpretry.Transport{Base: base, Policy: httpretry.ServicePolicy(), Breaker: &httpretry.Breaker{Cooldown: 5 * time.Minute}}
			testutil.RunAtInterval(720, 5*time.Second, func(i int) testutil.Result {
				if i >= 12 {
					assert.True(t, testutil.GetHealth(t, transport, testutil.URL).Open, "call %d", i)
				}
				return testutil.Do(transport, testutil.NewRequest(testutil.WithTimeout(t, 35*time.Second), "POST", testutil.URL, nil))
			})
			t.Log("dials:", base.RequestCount())
			assert.LessOrEqual(t, base.RequestCount(), 70)
			assert.Greater(t, base.Requests[base.RequestCount()-1].At.Sub(base.Requests[0].At), 50*time.Minute, "probes must continue")
		})
	}
}

func TestCooldownRejectsImmediatelyAndAdmitsOneProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(503))
		transport := &httpretry.Transport{Base: base, Policy: httpretry.BatchPolicy(), Breaker: &httpretry.Breaker{Cooldown: time.Hour}}
		testutil.TripBreaker(t, transport)
		cooldownEnd := time.Now().Add(time.Hour)
		base.SetSteps(testutil.Delay(time.Second, testutil.Respond(200)))

		time.Sleep(59 * time.Minute)
		rejected := testutil.GetWithEvents(t.Context(), transport, "http://api.test/other")
		assert.Equal(t, &httpretry.CircuitOpenError{Host: "api.test", Cause: "503", NextProbe: cooldownEnd}, rejected.Err)
		assert.Zero(t, rejected.Elapsed)
		assert.Equal(t, "Breaker", rejected.StopEvent().Limit)

		time.Sleep(time.Minute)
		get := func(int) testutil.Result { return testutil.Get(t.Context(), transport, testutil.URL) }
		assert.Equal(t, 1, testutil.CountIf(testutil.RunConcurrently(20, get), testutil.IsSuccess))
		assert.False(t, testutil.GetHealth(t, transport, testutil.URL).Open)
		assert.Equal(t, 20, testutil.CountIf(testutil.RunConcurrently(20, get), testutil.IsSuccess))
	})
}

func TestCooldownEndsRetriesWithLastResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &httpretry.Transport{Base: testutil.Respond(503), Breaker: &httpretry.Breaker{Failures: 3, QuietFailures: 3, Cooldown: math.MaxInt64}}
		result := testutil.GetWithEvents(t.Context(), transport, testutil.URL)
		assert.Equal(t, "Service Unavailable", result.Body)
		assert.Equal(t, 3, result.StopEvent().Attempt)
		assert.Equal(t, "Breaker", result.StopEvent().Limit)
	})
}

func TestCooldownRemembersInfrequentFailures(t *testing.T) {
	for cooldown, expectedOpen := range map[time.Duration]bool{10 * time.Minute: true, time.Minute: false} {
		testutil.RunSynctest(t, cooldown.String(), func(t *testing.T) {
			transport := &httpretry.Transport{Base: testutil.Respond(503), Breaker: &httpretry.Breaker{Cooldown: cooldown}}
			testutil.RunAtInterval(5, 10*time.Minute, func(int) testutil.Result {
				return testutil.Get(testutil.WithSingleAttempt(t.Context()), transport, testutil.URL)
			})
			assert.Equal(t, expectedOpen, testutil.GetHealth(t, transport, testutil.URL).Open)
		})
	}
}

func TestCooldownAndIdempotencyKeyHeaderFromFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(503))
		transport := &httpretry.Transport{Base: base}
		file := `{"policy": {"idempotency_key_header": "X-Token"}, "breaker": {"failures": 2, "quiet_failures": 2, "cooldown": "5m"}}`
		require.NoError(t, json.Unmarshal([]byte(file), transport))
		testutil.Do(transport, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil))
		require.Len(t, base.Requests, 2)
		assert.NotEmpty(t, base.Requests[1].Header.Get("X-Token"))
		assert.Equal(t, 5*time.Minute, time.Until(testutil.GetHealth(t, transport, testutil.URL).NextProbe))
	})
}
