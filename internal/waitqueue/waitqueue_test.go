package waitqueue_test

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/testutil"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

const ms = time.Millisecond

// A testQueue is a Queue that records the release time of each call.
type testQueue struct {
	waitqueue.Queue
	start        time.Time
	releaseTimes map[int]time.Duration
	calls        sync.WaitGroup
}

// newTestQueue returns a queue whose failures began outageAge ago.
func newTestQueue(outageAge time.Duration) *testQueue {
	q := &testQueue{start: time.Now(), releaseTimes: map[int]time.Duration{}}
	q.Start(q.start.Add(-outageAge))
	return q
}

// enqueueCall blocks call i, whose StartedAt is i seconds after q.start minus one minute.
func (q *testQueue) enqueueCall(i int, waiter waitqueue.Waiter) {
	waiter.StartedAt, waiter.Deadline = q.start.Add(time.Duration(i)*time.Second-time.Minute), q.start.Add(time.Minute)
	q.calls.Go(func() {
		q.Lock()
		defer q.Unlock()
		if q.Wait(waiter, func() {}) == waitqueue.Released {
			q.releaseTimes[i] = time.Since(q.start)
		}
	})
	synctest.Wait()
}

func (q *testQueue) enqueueCalls(n int) {
	for i := n - 1; i >= 0; i-- {
		q.enqueueCall(i, waitqueue.Waiter{})
	}
}

func (q *testQueue) runAt(d time.Duration, f func()) {
	time.Sleep(time.Until(q.start.Add(d)))
	q.Lock()
	defer q.Unlock()
	f()
}

func (q *testQueue) assertReleasedBetween(t *testing.T, i int, from, to time.Duration) {
	t.Helper()
	q.calls.Wait()
	assert.True(t, from <= q.releaseTimes[i] && q.releaseTimes[i] <= to, "call %d released at %v; expected %v to %v", i, q.releaseTimes[i], from, to)
}

func TestProbeInterval(t *testing.T) {
	testutil.RunSynctest(t, "equals the outage age, and releases the oldest call", func(t *testing.T) {
		q := newTestQueue(0)
		q.enqueueCalls(10)
		q.assertReleasedBetween(t, 0, 80*ms, 100*ms)
		q.assertReleasedBetween(t, 3, q.releaseTimes[2]*18/10, q.releaseTimes[2]*2)
		q.assertReleasedBetween(t, 9, q.releaseTimes[8]+time.Second, q.releaseTimes[8]+1250*ms)
	})
	testutil.RunSynctest(t, "is at least ProbeIntervalFloor", func(t *testing.T) {
		q := newTestQueue(time.Hour)
		q.ProbeIntervalFloor = 5 * time.Second
		q.enqueueCall(0, waitqueue.Waiter{})
		q.enqueueCall(1, waitqueue.Waiter{MaxProbeInterval: ms})
		q.calls.Wait()
		q.assertReleasedBetween(t, 1, q.releaseTimes[0]+4*time.Second, q.releaseTimes[0]+5*time.Second)
	})
	testutil.RunSynctest(t, "Waiter.MaxProbeInterval does not delay other calls", func(t *testing.T) {
		q := newTestQueue(time.Hour)
		q.enqueueCall(0, waitqueue.Waiter{MaxProbeInterval: ms})
		q.enqueueCall(1, waitqueue.Waiter{MaxProbeInterval: 900 * ms})
		q.enqueueCall(2, waitqueue.Waiter{})
		q.assertReleasedBetween(t, 1, 900*ms, 900*ms)
		q.assertReleasedBetween(t, 2, time.Second, 1250*ms)
	})
	testutil.RunSynctest(t, "shrinks with AccelerateProbes until a probe is throttled", func(t *testing.T) {
		q := newTestQueue(time.Hour)
		q.AccelerateProbes = true
		q.enqueueCalls(50)
		var releasedCount int
		q.runAt(4*time.Second, func() { q.RecordThrottle(0); releasedCount = 50 - q.Len() })
		assert.Greater(t, releasedCount, 4)
		q.assertReleasedBetween(t, releasedCount+1, 6*time.Second, 6500*ms)
	})
	testutil.RunSynctest(t, "is replaced by Interval", func(t *testing.T) {
		q := newTestQueue(0)
		q.Interval = func(time.Time) time.Duration { return 3 * time.Second }
		q.ScheduleProbe(q.start.Add(time.Second))
		q.enqueueCalls(3)
		q.assertReleasedBetween(t, 2, 7*time.Second, 7*time.Second)
	})
}

func TestTokens(t *testing.T) {
	testutil.RunSynctest(t, "each releases one call", func(t *testing.T) {
		q := newTestQueue(time.Hour)
		q.enqueueCalls(3)
		q.runAt(ms, func() { q.RecordSuccess(2) })
		q.assertReleasedBetween(t, 1, ms, ms)
		q.assertReleasedBetween(t, 2, ms+1, 101*ms)
	})
	testutil.RunSynctest(t, "are spaced, and discarded by RecordThrottle", func(t *testing.T) {
		q := newTestQueue(time.Hour)
		q.SpacingFactor = 0.5
		q.enqueueCalls(4)
		q.runAt(0, func() { q.RecordSuccess(4) })
		q.runAt(1100*ms, func() { q.RecordThrottle(3 * time.Second) })
		q.assertReleasedBetween(t, 2, time.Second, time.Second)
		q.assertReleasedBetween(t, 3, 4100*ms, 4100*ms)
	})
}

func TestRepeatedThrottlesDoNotPostponeProbes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newTestQueue(0)
		q.enqueueCalls(2)
		for i := range 500 {
			q.runAt(time.Duration(i)*10*ms, func() { q.RecordThrottle(time.Second) })
		}
		q.assertReleasedBetween(t, 1, 2*time.Second, 2300*ms)
	})
}

func TestOutOfOrderRelease(t *testing.T) {
	testutil.RunSynctest(t, "a call is skipped until BackoffEnd or EndBackoffs", func(t *testing.T) {
		q := newTestQueue(0)
		q.enqueueCall(0, waitqueue.Waiter{BackoffEnd: q.start.Add(30 * time.Second), RetryAfterEnd: q.start.Add(10 * time.Second)})
		q.enqueueCall(1, waitqueue.Waiter{})
		q.runAt(5*time.Second, q.EndBackoffs)
		q.assertReleasedBetween(t, 1, 80*ms, 100*ms)
		q.assertReleasedBetween(t, 0, 10*time.Second, 10*time.Second)
	})
	testutil.RunSynctest(t, "a custom backoff applies to the only waiter", func(t *testing.T) {
		q := newTestQueue(time.Hour)
		q.enqueueCall(0, waitqueue.Waiter{BackoffEnd: q.start.Add(ms), HasCustomBackoff: true})
		q.assertReleasedBetween(t, 0, ms, ms)
		q.enqueueCall(1, waitqueue.Waiter{})
		q.enqueueCall(2, waitqueue.Waiter{HasCustomBackoff: true})
		q.assertReleasedBetween(t, 2, time.Second, 1250*ms)
	})
	testutil.RunSynctest(t, "an urgent call needs no token", func(t *testing.T) {
		q := newTestQueue(time.Hour)
		q.enqueueCall(0, waitqueue.Waiter{UrgentAt: q.start.Add(time.Hour)})
		q.enqueueCall(1, waitqueue.Waiter{UrgentAt: q.start})
		q.runAt(ms, q.ReleaseUrgent)
		q.assertReleasedBetween(t, 1, ms, ms)
		q.assertReleasedBetween(t, 0, time.Second, 1250*ms)
	})
}

func TestWaitTimeoutAndCancellation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, blockCount := newTestQueue(time.Hour), 0
		q.Lock()
		defer q.Unlock()
		onBlock := func() { blockCount++ }
		assert.Equal(t, waitqueue.TimedOut, q.Wait(waitqueue.Waiter{Deadline: q.start}, onBlock))
		assert.Zero(t, blockCount)
		assert.Equal(t, waitqueue.TimedOut, q.Wait(waitqueue.Waiter{Deadline: q.start.Add(ms)}, onBlock))
		assert.Equal(t, waitqueue.Canceled, q.Wait(waitqueue.Waiter{Deadline: q.start.Add(time.Hour), Done: testutil.CancelAfter(t, ms).Done()}, onBlock))
		assert.Equal(t, []int{2, 0}, []int{blockCount, q.Len()})
	})
}

func TestDeferProbe(t *testing.T) {
	const s = time.Second
	deferrable := waitqueue.Waiter{Deferrable: true}
	newDeferredQueue := func(interval time.Duration) *testQueue {
		q := newTestQueue(time.Hour)
		q.runAt(0, func() { q.DeferProbe(interval) })
		return q
	}
	testutil.RunSynctest(t, "postpones one probe, which is the longest-queued call", func(t *testing.T) {
		q := newDeferredQueue(10 * s)
		q.enqueueCall(1, deferrable)
		q.enqueueCall(0, deferrable)
		q.runAt(5*s, func() { q.DeferProbe(time.Hour) })
		q.assertReleasedBetween(t, 1, 8*s, 10*s)
		q.assertReleasedBetween(t, 0, 9*s, 11250*ms)
	})
	testutil.RunSynctest(t, "is suspended while a call is not Deferrable", func(t *testing.T) {
		q := newDeferredQueue(10 * s)
		q.enqueueCall(0, waitqueue.Waiter{})
		q.assertReleasedBetween(t, 0, s, 1250*ms)
		q.runAt(2*s, func() { q.DeferProbe(10 * s) })
		q.enqueueCall(1, deferrable)
		q.assertReleasedBetween(t, 1, 10*s, 12*s)
	})
	testutil.RunSynctest(t, "ends 5s before a deadline", func(t *testing.T) {
		q := newDeferredQueue(time.Hour)
		q.enqueueCall(0, deferrable)
		q.assertReleasedBetween(t, 0, 55*s, 55*s)
	})
	for name, cancel := range map[string]func(*testQueue){
		"RecordSuccess": func(q *testQueue) { q.RecordSuccess(0) },
		"ScheduleProbe": func(q *testQueue) { q.ScheduleProbe(time.Now()) },
		"Start":         func(q *testQueue) { q.Start(time.Now()) },
	} {
		testutil.RunSynctest(t, "is canceled by "+name, func(t *testing.T) {
			q := newDeferredQueue(time.Hour)
			q.enqueueCall(0, deferrable)
			q.runAt(3*s, func() { cancel(q) })
			q.assertReleasedBetween(t, 0, 3*s, 3100*ms)
		})
	}
}
