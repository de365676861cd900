package backoff_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestAttemptLimits(t *testing.T) {
	const unlimited = 100
	type failures = []backoff.Failure
	observeOutage := func(int) backoff.Observation { return backoff.Observation{SuccessCount: 7} }
	observeSuccesses := func(attempt int) backoff.Observation { return backoff.Observation{SuccessCount: uint64(attempt)} }
	observeResponse := func(int) backoff.Observation { return backoff.Observation{Responded: true} }
	// The breaker blocks the call until attempt 5, and other calls succeed until lastSuccess.
	observeBreaker := func(lastSuccess int) func(int) backoff.Observation {
		return func(attempt int) backoff.Observation {
			return backoff.Observation{BreakerBlocks: attempt <= 5, SuccessCount: uint64(min(attempt, lastSuccess))}
		}
	}
	for name, test := range map[string]struct {
		config   backoff.Config
		failures failures // the last one repeats
		observe  func(attempt int) backoff.Observation
		expected int
	}{
		"outage":                    {backoff.Config{}, failures{transient}, observeOutage, 16},
		"other calls succeed":       {backoff.Config{}, failures{transient}, observeSuccesses, 4},
		"a healthy server responds": {backoff.Config{}, failures{transient}, observeResponse, 4},
		"failures during an outage are not isolated": {backoff.Config{}, failures{transient}, observeBreaker(unlimited), 5 + 4},
		"successes before an outage are ignored":     {backoff.Config{}, failures{transient}, observeBreaker(5), 16},
		"in progress":                                {backoff.Config{}, failures{inProgress}, observeResponse, 16},
		"500":                                        {backoff.Config{}, failures{serverError}, observeOutage, 4},
		"500s count as failures":                     {backoff.Config{}, failures{serverError, serverError, transient}, observeOutage, 16},
		"429":                                        {backoff.Config{}, failures{throttled}, observeSuccesses, 40},
		"failures do not count as 429s":              {backoff.Config{}, failures{transient, throttled}, observeOutage, 1 + 40},
		"other kinds do not count as failures":       {backoff.Config{}, failures{throttled, staleConn, rerouted, transient}, observeOutage, 3 + 16},
		"rerouted":                                   {backoff.Config{}, failures{rerouted}, observeOutage, unlimited},
		"RateLimitWait removes the limit on 429s":    {backoff.Config{RateLimitWait: time.Hour}, failures{throttled}, observeOutage, unlimited},
		"MaxWait removes the limit on failures":      {backoff.Config{MaxWait: time.Hour}, failures{transient}, observeSuccesses, unlimited},
		"MaxWait keeps the limit on 500s":            {backoff.Config{MaxWait: time.Hour}, failures{serverError}, observeOutage, 4},
		"MaxAttempts replaces the limit on 500s":     {backoff.Config{MaxAttempts: 50}, failures{serverError}, observeSuccesses, 50},
		"MaxAttempts counts every kind":              {backoff.Config{MaxAttempts: 5}, failures{transient, throttled, staleConn, rerouted}, observeOutage, 5},
		"MaxAttempts and MaxWait":                    {backoff.Config{MaxAttempts: 6, MaxWait: time.Hour}, failures{serverError}, observeOutage, 6},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			s, attempt := newState(test.config, 0), 1
			for ; attempt < unlimited; attempt++ {
				if _, stop := failAttempt(s, test.failures[min(attempt, len(test.failures))-1], test.observe(attempt)); stop != backoff.Continue {
					assert.Equal(t, backoff.AttemptsExhausted, stop)
					break
				}
			}
			assert.Equal(t, test.expected, attempt)
		})
	}
}

func TestExhaustedLimitStopsOnlyItsOwnKind(t *testing.T) {
	for name, test := range map[string]struct {
		recorded []backoff.Failure
		next     backoff.Failure
	}{
		"a 503 after four 500s":                {slices.Repeat([]backoff.Failure{serverError}, 4), transient},
		"a 429 after 16 failures":              {slices.Repeat([]backoff.Failure{transient}, 16), throttled},
		"a rerouted attempt after 16 failures": {slices.Repeat([]backoff.Failure{transient}, 16), rerouted},
	} {
		s := newState(backoff.Config{}, 0)
		for _, f := range test.recorded {
			s.Record(f, backoff.Observation{})
		}
		_, stop := failAttempt(s, test.next, backoff.Observation{})
		assert.Equal(t, backoff.Continue, stop, name)
	}
}

func TestThrottleCountExcludesOtherKinds(t *testing.T) {
	s := newState(backoff.Config{}, 0)
	for _, f := range []backoff.Failure{throttled, transient, staleConn, throttled, rerouted} {
		s.Record(f, backoff.Observation{})
	}
	assert.Equal(t, 2, s.ThrottleCount())
}
