package breaker_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/breaker"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestOpenThresholds(t *testing.T) {
	for name, c := range map[string]struct{ belowThreshold, reachThreshold func(*testBreaker) }{
		"10 failures":           {func(b *testBreaker) { b.recordUnavailable(9, 0) }, func(b *testBreaker) { b.recordUnavailable(1, 0) }},
		"5 failures over 500ms": {func(b *testBreaker) { b.recordUnavailable(5, 100*ms) }, func(b *testBreaker) { b.recordUnavailable(1, 100*ms) }},
		"more failures than attempts in flight": {func(b *testBreaker) {
			b.recordUnavailable(1, 0)
			for range 20 {
				b.RecordAttempt()
			}
			b.recordUnavailable(19, 0)
		}, func(b *testBreaker) { b.recordUnavailable(1, 0) }},
		"500s for 10s":               {func(b *testBreaker) { b.recordFailures(10, time.Second, breaker.ServerError, 0) }, func(b *testBreaker) { b.recordFailures(1, time.Second, breaker.ServerError, 0) }},
		"500s and one other failure": {func(b *testBreaker) { b.recordFailures(20, 0, breaker.ServerError, 0) }, func(b *testBreaker) { b.recordUnavailable(1, 0) }},
		"flaky destination for 10s": {func(b *testBreaker) {
			b.recordUnavailable(9, 0)
			b.recordHealthy()
			b.recordUnavailable(10, time.Second)
		}, func(b *testBreaker) { b.recordUnavailable(1, time.Second) }},
		"destination that is no longer flaky": {func(b *testBreaker) {
			b.recordUnavailable(9, 0)
			b.recordHealthy()
			b.recordHealthy()
			b.recordHealthy()
			b.recordHealthy()
			b.recordUnavailable(9, 0)
		}, func(b *testBreaker) { b.recordUnavailable(1, 0) }},
		"expired deadlines over 500ms": {func(b *testBreaker) { b.recordFailures(50, 0, breaker.DeadlineExceeded, ms) }, func(b *testBreaker) { b.recordFailures(1, 500*ms, breaker.DeadlineExceeded, ms) }},
		"timeouts on a flaky destination": {func(b *testBreaker) {
			b.recordUnavailable(9, 0)
			b.recordHealthy()
			b.recordFailures(9, 0, breaker.TimedOut, time.Second)
		}, func(b *testBreaker) { b.recordFailures(1, 0, breaker.TimedOut, time.Second) }},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			var b testBreaker
			c.belowThreshold(&b)
			assert.False(t, b.IsTripped())
			c.reachThreshold(&b)
			assert.True(t, b.IsTripped())
		})
	}
}

func TestIgnoredOutcomes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b testBreaker
		b.recordFailures(20, time.Second, breaker.DeadlineExceeded, 11*time.Second)
		for range 20 {
			time.Sleep(time.Second)
			b.RecordFailure(breaker.Outcome{Request: newRequest(time.Second), Class: breaker.DeadlineExceeded, Latency: 600 * ms}, settings)
		}
		assert.True(t, b.IsHealthy(), "long polls, and attempts with Latency below 90% of CallTimeout")

		earlySequence := b.RecordAttempt()
		b.recordUnavailable(10, 0)
		assert.False(t, b.RecordSuccess(earlySequence, false, 0), "a success sent before the first failure")
		assert.True(t, b.RecordSuccess(b.RecordAttempt(), false, 0))
		for range 9 {
			b.recordHealthy()
		}
		assert.True(t, b.IsHealthy())
	})
}
