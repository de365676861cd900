package breaker_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/breaker"
	"github.com/httpretry/httpretry/internal/testutil"
	"github.com/httpretry/httpretry/internal/timeutil"
)

// observeSuccesses completes one attempt after another, with the given latencies.
func (b *testBreaker) observeSuccesses(latencies ...time.Duration) {
	for _, latency := range latencies {
		sentAt := timeutil.Monotonic()
		time.Sleep(latency)
		b.ObserveSuccess(sentAt)
	}
}

func (b *testBreaker) recordFailureSentAt(sentAt time.Duration, class breaker.OutcomeClass) breaker.Report {
	outcome := breaker.Outcome{Request: newRequest(breaker.NoDeadline), Class: class, SentAt: sentAt, Latency: timeutil.Monotonic() - sentAt}
	return b.RecordFailure(outcome, settings)
}

// recordTimeout sends an attempt that times out after 1s.
func (b *testBreaker) recordTimeout() breaker.Report {
	sentAt := timeutil.Monotonic()
	time.Sleep(time.Second)
	return b.recordFailureSentAt(sentAt, breaker.TimedOut)
}

func TestSupersededFailuresCountOnlyAsFlakiness(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b testBreaker
		sentAt := timeutil.Monotonic()
		time.Sleep(ms)
		b.observeSuccesses(ms)
		for range 100 {
			assert.True(t, b.recordFailureSentAt(sentAt, breaker.Unavailable).IsPartial)
		}
		assert.False(t, b.IsTripped())

		for range 10 {
			assert.False(t, b.recordFailureSentAt(timeutil.Monotonic(), breaker.Unavailable).IsPartial)
		}
		assert.False(t, b.IsTripped(), "the failures of a flaky destination must span 10s")
		time.Sleep(10 * time.Second)
		assert.True(t, b.recordFailureSentAt(timeutil.Monotonic(), breaker.Unavailable).Opened)
	})
}

func TestTimeoutIsPartialWhileSuccessesHaveNormalLatency(t *testing.T) {
	for name, c := range map[string]struct {
		latencies []time.Duration
		expected  bool
	}{
		"no success":                    {nil, false},
		"one fast success":              {[]time.Duration{240 * ms}, true},
		"too few samples for a minimum": {[]time.Duration{800 * ms, 800 * ms}, false},
		"steady latency":                {[]time.Duration{800 * ms, 700 * ms, 900 * ms}, true},
		"rising latency":                {[]time.Duration{100 * ms, 20 * ms, 280 * ms}, false},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			var b testBreaker
			b.observeSuccesses(c.latencies...)
			for range 10 {
				assert.Equal(t, c.expected, b.recordTimeout().IsPartial)
			}
			assert.False(t, b.recordTimeout().IsPartial, "timeouts that span 10s indicate overload")
		})
	}
}

// The attempts of a released backlog are sent together, and the last to complete shows the queue.
func TestSlowSuccessInBurstIndicatesOverload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b testBreaker
		sentAt := timeutil.Monotonic()
		for range 9 {
			time.Sleep(100 * ms)
			b.ObserveSuccess(sentAt)
		}
		assert.False(t, b.recordTimeout().IsPartial)
	})
}
