package ratelimit_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/ratelimit"
	"github.com/httpretry/httpretry/internal/testutil"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

// measurePacedCalls passes n sequential calls through the Pacer, and returns the elapsed time.
func measurePacedCalls(l *ratelimit.Limiter, n int) time.Duration {
	start := time.Now()
	for range n {
		l.Pacer.Wait(waitqueue.Waiter{Deadline: time.Now().Add(time.Hour)}, func() {})
	}
	return time.Since(start)
}

func getRate(l *ratelimit.Limiter) float64 {
	_, rate := l.Status()
	return rate
}

func TestPacer(t *testing.T) {
	// newPacedLimiter records 100 accepted calls, and then a 429 with a RetryAfter of 10s.
	newPacedLimiter := func(t *testing.T) *ratelimit.Limiter {
		l := &ratelimit.Limiter{}
		assert.Zero(t, measurePacedCalls(l, 101))
		l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now(), RetryAfter: 10 * time.Second}, time.Second)
		assert.Equal(t, 10*time.Second, measurePacedCalls(l, 1))
		return l
	}
	testutil.RunSynctest(t, "spaces calls at an increasing rate", func(t *testing.T) {
		l := newPacedLimiter(t)
		assert.InDelta(t, 1, measurePacedCalls(l, 10).Seconds(), 0.01)
		time.Sleep(39 * time.Second)
		assert.InDelta(t, 20, getRate(l), 0.1)
		time.Sleep(41 * time.Second)
		assert.Zero(t, measurePacedCalls(l, 1000))
	})
	testutil.RunSynctest(t, "decreases the rate by the paused fraction of the epoch", func(t *testing.T) {
		l := newPacedLimiter(t)
		measurePacedCalls(l, 20)
		l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now().Add(-time.Minute), RetryAfter: time.Hour}, time.Second) // from an earlier epoch
		l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now(), RetryAfter: 2 * time.Second}, time.Second)
		assert.InDelta(t, 0.94*10/2, getRate(l), 0.05)
	})
	testutil.RunSynctest(t, "admits a call that times out, except during a pause", func(t *testing.T) {
		l := newPacedLimiter(t)
		waitBriefly := func() waitqueue.Result {
			return l.Pacer.Wait(waitqueue.Waiter{Deadline: time.Now().Add(ms)}, func() {})
		}
		assert.Equal(t, waitqueue.Bypassed, waitBriefly())
		l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now(), RetryAfter: time.Second}, time.Second)
		assert.Equal(t, waitqueue.TimedOut, waitBriefly())
	})
	testutil.RunSynctest(t, "excludes idle time before a burst from the estimate", func(t *testing.T) {
		var l ratelimit.Limiter
		measurePacedCalls(&l, 1)
		time.Sleep(time.Hour)
		measurePacedCalls(&l, 101)
		l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now(), RetryAfter: 9 * time.Second}, time.Second)
		assert.InDelta(t, 10, getRate(&l), 0.1)
	})
	testutil.RunSynctest(t, "default pause grows with consecutive 429s", func(t *testing.T) {
		var l ratelimit.Limiter
		var pauses []time.Duration
		for range 7 {
			pauses = append(pauses, measurePacedCalls(&l, 1))
			l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now(), RetryAfter: 0}, time.Second)
		}
		assert.Equal(t, []time.Duration{0, 200 * ms, 200 * ms, 400 * ms, 800 * ms, time.Second, time.Second}, pauses)
	})
	testutil.RunSynctest(t, "resets the rate if only one call was throttled", func(t *testing.T) {
		firstThrottledAt := time.Now()
		l := newPacedLimiter(t)
		l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now(), FirstThrottledAt: firstThrottledAt}, time.Second)
		assert.Positive(t, measurePacedCalls(l, 1))
		l.Pacer.RecordSuccess(time.Now(), false, 0)
		l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now(), FirstThrottledAt: firstThrottledAt}, time.Second)
		assert.Zero(t, measurePacedCalls(l, 100))
	})
	testutil.RunSynctest(t, "pauses on an exhausted quota until a later success", func(t *testing.T) {
		var l ratelimit.Limiter
		measurePacedCalls(&l, 1)
		l.Pacer.RecordSuccess(time.Now(), false, 30*time.Minute)
		l.Pacer.RecordSuccess(time.Now(), false, 0)
		time.AfterFunc(time.Minute, func() { l.Pacer.RecordSuccess(time.Now(), false, 0) })
		assert.Equal(t, time.Minute, measurePacedCalls(&l, 1))
	})
}

func TestPacerStopsAfterConsecutiveDecreases(t *testing.T) {
	// throttleEvery sends count groups of period calls, and throttles the last call of each.
	throttleEvery := func(l *ratelimit.Limiter, period, count int) {
		for range count {
			measurePacedCalls(l, period)
			l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now(), RetryAfter: time.Second}, time.Second)
		}
	}
	testutil.RunSynctest(t, "until 429s exceed the tolerated ratio", func(t *testing.T) {
		var l ratelimit.Limiter
		throttleEvery(&l, 20, 6)
		assert.Positive(t, getRate(&l), "an initial estimate and 5 decreases")
		throttleEvery(&l, 20, 100)
		assert.Zero(t, measurePacedCalls(&l, 100))
		throttleEvery(&l, 1, 5)
		assert.Zero(t, getRate(&l), "a burst of 5 is tolerated")
		throttleEvery(&l, 1, 1)
		assert.Equal(t, time.Second, measurePacedCalls(&l, 1))
	})
	testutil.RunSynctest(t, "not if every 5th attempt is throttled", func(t *testing.T) {
		var l ratelimit.Limiter
		for range 20 {
			throttleEvery(&l, 5, 1)
			assert.Positive(t, getRate(&l))
		}
	})
	testutil.RunSynctest(t, "not while the rate converges", func(t *testing.T) {
		var l ratelimit.Limiter
		for range 100 { // a fixed window of 5 calls per 2s
			for windowEnd, count := time.Now(), 0; ; {
				measurePacedCalls(&l, 1)
				if !time.Now().Before(windowEnd) {
					windowEnd, count = time.Now().Add(2*time.Second), 0
				}
				if count++; count > 5 {
					l.Pacer.RecordThrottle(ratelimit.Throttle{SentAt: time.Now(), RetryAfter: time.Until(windowEnd)}, time.Second)
					break
				}
			}
			assert.Positive(t, getRate(&l))
		}
	})
}
