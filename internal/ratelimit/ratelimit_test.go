package ratelimit_test

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/ratelimit"
	"github.com/httpretry/httpretry/internal/testutil"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

const ms = time.Millisecond

// enqueueThrottledCalls blocks n throttled calls, with a backoff of one hour if inBackoff
// is true. It returns a function that counts the released ones.
func enqueueThrottledCalls(t *testing.T, l *ratelimit.Limiter, n int, inBackoff bool) (countReleased func() int) {
	var calls sync.WaitGroup
	t.Cleanup(calls.Wait)
	waiter := waitqueue.Waiter{Deadline: time.Now().Add(2 * time.Hour), Done: t.Context().Done()}
	if inBackoff {
		waiter.BackoffEnd = time.Now().Add(time.Hour)
	}
	l.RecordThrottle(0, true)
	for range n {
		calls.Go(func() { l.Wait(waiter, func() {}) })
	}
	synctest.Wait()
	return func() int {
		synctest.Wait()
		waiterCount, _ := l.Status()
		return n - waiterCount
	}
}

func TestSuccessesAddTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l ratelimit.Limiter
		countReleased := enqueueThrottledCalls(t, &l, 9, false)
		l.RecordSuccess(false)
		assert.Equal(t, 1, countReleased())
		l.RecordSuccess(true)
		assert.Equal(t, 3, countReleased())
	})
}

func TestRetryAfterDelaysOtherCallsByMaxProbeInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l ratelimit.Limiter
		start := time.Now()
		l.RecordThrottle(time.Hour, true)
		l.Wait(waitqueue.Waiter{Deadline: start.Add(time.Hour)}, func() {})
		assert.Equal(t, waitqueue.MaxProbeInterval, time.Since(start))
	})
}

func TestNewQuotaWindowReleasesBurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l ratelimit.Limiter
		countReleased := enqueueThrottledCalls(t, &l, 200, true)
		time.Sleep(time.Minute)
		l.RecordSuccess(true)
		assert.Equal(t, 64, countReleased(), "the maximum burst, without a previous window")
	})
	synctest.Test(t, func(t *testing.T) {
		var l ratelimit.Limiter
		l.RecordSuccess(true)
		for range 9 {
			l.RecordSuccess(false)
		}
		countReleased := enqueueThrottledCalls(t, &l, 200, true)
		time.Sleep(time.Minute)
		l.RecordSuccess(true)
		assert.Equal(t, 10, countReleased(), "the previous window's success count")
	})
}

func TestScheduleRejection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l ratelimit.Limiter
		for range 10 {
			assert.Zero(t, time.Until(l.ScheduleRejection()))
		}
		assert.Equal(t, waitqueue.OutageGracePeriod, time.Until(l.ScheduleRejection()))
		time.Sleep(waitqueue.OutageGracePeriod)
		assert.Zero(t, time.Until(l.ScheduleRejection()), "a call that comes alone")
		assert.Equal(t, 10*time.Second, time.Until(l.ScheduleRejection()))
		l.RecordSuccess(false)
		assert.Zero(t, time.Until(l.ScheduleRejection()))
	})
}

func TestProbeIntervalIsQuarterOfTimeSinceSuccess(t *testing.T) {
	for sinceSuccess, expected := range map[time.Duration]time.Duration{40 * time.Second: 10 * time.Second, time.Hour: time.Minute} {
		testutil.RunSynctest(t, sinceSuccess.String(), func(t *testing.T) {
			var l ratelimit.Limiter
			l.RecordThrottle(0, false) // not a first 429, as after the eviction of a Limiter
			time.Sleep(sinceSuccess)
			l.RecordThrottle(0, false)
			start := time.Now()
			l.Wait(waitqueue.Waiter{Deadline: start.Add(time.Hour), Deferrable: true}, func() {})
			assert.InDelta(t, 0.9, time.Since(start).Seconds()/expected.Seconds(), 0.1)
		})
	}
}
