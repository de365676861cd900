package route_test

import (
	"net/http"
	"net/url"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/route"
)

var (
	hosts   = []string{"a", "b"}
	request = &http.Request{Method: http.MethodGet, URL: &url.URL{Path: "/"}}

	unavailable = route.Failure{}
	unreachable = route.Failure{Unreachable: true}
	timedOut    = route.Failure{TimedOut: true}
	throttled   = route.Failure{Throttled: true, RetryAfter: 30 * time.Second}
)

// A call drives a Pool as the retry loop and package failover do.
type call struct {
	pool      *route.Pool
	limits    backoff.State
	attempted route.AttemptedHosts
	last      *route.Selection
}

func newCall(pool *route.Pool, maxAttempts int) *call {
	return &call{pool: pool, limits: backoff.NewState(&backoff.Config{MaxAttempts: maxAttempts}, time.Now(), time.Time{})}
}

func (c *call) selectHost() int {
	c.last = &route.Selection{Attempted: &c.attempted, Retryable: true, Planned: c.last.NextHost()}
	return c.pool.Select(request, c.last, -1)
}

// failAttempt sends an attempt that fails, and returns the failure that the loop would record.
func (c *call) failAttempt(failure route.Failure) backoff.Failure {
	c.pool.RecordFailure(c.selectHost(), request, failure)
	o := admission.Outcome{RetryAfter: failure.RetryAfter, Class: admission.Unavailable, Retryable: true}
	if failure.Throttled {
		o.Kind = backoff.Throttled
	}
	c.last.PlanRetry(request, &o, &c.limits)
	c.limits.Record(o.Failure, backoff.Observation{})
	return o.Failure
}

func TestPlanRetryReportsBestHost(t *testing.T) {
	for name, c := range map[string]struct {
		a, b         route.Failure
		maxAttempts  int
		expectedHost string
		expected     backoff.Failure
	}{
		"throttled over unreachable":   {throttled, unreachable, 3, "a", backoff.Failure{Kind: backoff.Throttled, RetryAfter: 30 * time.Second}},
		"probe within Retry-After":     {throttled, unreachable, 0, "b", backoff.Failure{Kind: backoff.Rerouted, RetryAfter: time.Second}},
		"Retry-After beyond the limit": {route.Failure{RetryAfter: time.Hour, Throttled: true}, timedOut, 0, "b", backoff.Failure{}},
		"shorter Retry-After":          {route.Failure{RetryAfter: time.Minute}, route.Failure{RetryAfter: time.Second}, 3, "b", backoff.Failure{RetryAfter: time.Second}},
		"first host over responding":   {unreachable, unavailable, 0, "a", backoff.Failure{}},
		"responding over unreachable":  {route.Failure{RetryAfter: time.Second}, unreachable, 3, "a", backoff.Failure{RetryAfter: time.Second}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				call := newCall(route.NewPool(hosts), c.maxAttempts)
				assert.Equal(t, backoff.Failure{Kind: backoff.Rerouted}, call.failAttempt(c.a))
				assert.Equal(t, c.expected, call.failAttempt(c.b))
				assert.Equal(t, c.expectedHost, call.last.NextHost())
			})
		})
	}
}

func TestOnlyProbeOfUnresponsiveHostIsRerouted(t *testing.T) {
	for expectedKind, failure := range map[backoff.Kind]route.Failure{backoff.Rerouted: unreachable, backoff.Transient: unavailable} {
		synctest.Test(t, func(t *testing.T) {
			pool := route.NewPool(hosts)
			pool.RecordFailure(1, request, failure)
			call := newCall(pool, 0)
			call.failAttempt(unavailable)
			assert.Equal(t, "a", call.last.NextHost())
			assert.Equal(t, expectedKind, call.failAttempt(unavailable).Kind)
			assert.Equal(t, "b", call.last.NextHost(), "no host is usable, so b is probed")
			assert.Equal(t, backoff.Transient, call.failAttempt(failure).Kind)
			assert.Equal(t, "a", call.last.NextHost())
		})
	}
}

func TestExhaustedCallReservesNoProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := route.NewPool(hosts)
		pool.RecordFailure(1, request, timedOut)
		pool.RecordFailure(0, request, unavailable)
		newCall(pool, 1).failAttempt(unavailable)
		assert.Equal(t, 1, newCall(pool, 0).selectHost(), "the probe of b is still due")
	})
}

func TestSelectPrefersHostThatRecoversDuringBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		call := newCall(route.NewPool(hosts), 0)
		call.failAttempt(unavailable)
		call.failAttempt(unreachable)
		assert.Equal(t, "a", call.last.NextHost())
		call.pool.RecordSuccess(1, time.Now())
		assert.Equal(t, 1, call.selectHost())
	})
}

func TestExcludeReportsRemainingHosts(t *testing.T) {
	call := newCall(route.NewPool(hosts), 0)
	call.selectHost()
	assert.True(t, call.last.Exclude())
	assert.Equal(t, 1, call.selectHost())
	assert.False(t, call.last.Exclude())
}
