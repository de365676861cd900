package breaker_test

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/breaker"
	"github.com/httpretry/httpretry/internal/testutil"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

const ms = time.Millisecond

var settings = breaker.Settings{FailureThreshold: 10, LowTrafficThreshold: 5, DelayOpenOn500: true}

type testBreaker struct{ breaker.Breaker }

func newRequest(callTimeout time.Duration) breaker.Request {
	return breaker.Request{Method: "GET", Path: "/", StartedAt: time.Now(), CallTimeout: callTimeout, IsFirstAttempt: true}
}

// recordFailures records n failures, interval apart. Each has a CallTimeout equal to its latency.
func (b *testBreaker) recordFailures(n int, interval time.Duration, class breaker.OutcomeClass, latency time.Duration) {
	for range n {
		time.Sleep(interval)
		b.RecordFailure(breaker.Outcome{Request: newRequest(latency), Sequence: b.RecordAttempt(), Class: class, Latency: latency}, settings)
	}
}

func (b *testBreaker) recordUnavailable(n int, interval time.Duration) {
	b.recordFailures(n, interval, breaker.Unavailable, 0)
}
func (b *testBreaker) recordHealthy()            { b.RecordSuccess(b.RecordAttempt(), false, 0) }
func (b *testBreaker) getStatus() breaker.Status { return b.Status(newRequest(breaker.NoDeadline)) }

// enqueueCalls blocks n calls, and returns a function that counts the released ones.
func (b *testBreaker) enqueueCalls(t *testing.T, n int, callTimeout time.Duration) (countReleased func() int) {
	var calls sync.WaitGroup
	t.Cleanup(calls.Wait)
	for range n {
		calls.Go(func() {
			waiter := waitqueue.Waiter{Deadline: time.Now().Add(time.Hour), Done: t.Context().Done()}
			b.Wait(newRequest(callTimeout), waiter, n, func(breaker.Status, time.Time) {})
		})
	}
	synctest.Wait()
	return func() int {
		synctest.Wait()
		return n - b.getStatus().WaiterCount
	}
}

func TestBlockingScope(t *testing.T) {
	testutil.RunSynctest(t, "expired deadlines block calls with up to twice the timeout", func(t *testing.T) {
		var b testBreaker
		b.recordFailures(6, 100*ms, breaker.DeadlineExceeded, 300*ms)
		assert.True(t, b.Status(newRequest(600*ms)).Blocks)
		assert.False(t, b.Status(newRequest(700*ms)).Blocks)
	})
	testutil.RunSynctest(t, "stale failures block no call", func(t *testing.T) {
		var b testBreaker
		b.recordUnavailable(10, 0)
		time.Sleep(3200 * ms)
		assert.True(t, b.getStatus().Blocks)
		time.Sleep(50 * ms)
		assert.False(t, b.getStatus().Blocks)

		sequence := b.RecordAttempt()
		time.Sleep(30 * time.Second)
		b.RecordFailure(breaker.Outcome{Request: newRequest(0), Sequence: sequence, Class: breaker.Unavailable, Latency: 30 * time.Second}, settings)
		assert.False(t, b.getStatus().Blocks, "the failure of an attempt sent 30s ago is stale")
	})
	testutil.RunSynctest(t, "idle time resets only an unexpired grace period", func(t *testing.T) {
		var b testBreaker
		b.recordUnavailable(10, 0)
		b.recordUnavailable(1, 30*time.Second)
		assert.False(t, b.getStatus().AfterGracePeriod)
		b.recordUnavailable(20, time.Second)
		b.recordUnavailable(1, 30*time.Second)
		assert.True(t, b.getStatus().AfterGracePeriod)
	})
}

func TestBacklogRelease(t *testing.T) {
	testutil.RunSynctest(t, "only the success of a queued call adds tokens", func(t *testing.T) {
		var b testBreaker
		b.recordUnavailable(10, 0)
		countReleased := b.enqueueCalls(t, 9, breaker.NoDeadline)
		b.RecordSuccess(b.RecordAttempt(), true, time.Minute)
		assert.Equal(t, 2, countReleased())
		b.recordHealthy()
		assert.Equal(t, 2, countReleased())
		for range 20 {
			time.Sleep(10 * ms)
			b.recordHealthy()
		}
		assert.Greater(t, countReleased(), 2, "other successes must not postpone probes")
	})
	for class, expected := range map[breaker.OutcomeClass]int{breaker.Unavailable: 50, breaker.TimedOut: 0} {
		testutil.RunSynctest(t, "after half of the call timeout", func(t *testing.T) {
			var b testBreaker
			b.recordFailures(10, 0, class, time.Second)
			countReleased := b.enqueueCalls(t, 50, 20*ms)
			time.Sleep(15 * ms)
			require.Zero(t, countReleased())
			b.recordHealthy()
			assert.Equal(t, expected, countReleased())
		})
	}
	testutil.RunSynctest(t, "after overload", func(t *testing.T) {
		var b testBreaker
		b.recordFailures(10, 0, breaker.TimedOut, time.Second)
		countReleased := b.enqueueCalls(t, 9, breaker.NoDeadline)
		b.RecordSuccess(b.RecordAttempt(), true, 300*ms)
		assert.Equal(t, 1, countReleased(), "a slow success adds one token")
		b.RecordSuccess(b.RecordAttempt(), true, 200*ms)
		assert.Equal(t, 3, countReleased())
		b.recordFailures(1, 0, breaker.TimedOut, time.Second)
		assert.True(t, b.IsTripped(), "one timeout reopens the breaker")
	})
	for idleTime, expected := range map[time.Duration]time.Duration{0: 100 * ms, 300 * ms: 3 * time.Second, time.Hour: 10 * time.Second} {
		testutil.RunSynctest(t, "probe interval scales with idle time under overload", func(t *testing.T) {
			var b testBreaker
			for range 10 {
				b.RecordFailure(breaker.Outcome{Request: newRequest(0), Sequence: b.RecordAttempt(), Class: breaker.TimedOut, Latency: time.Second, IdleTime: idleTime}, settings)
			}
			assert.InEpsilon(t, expected.Seconds(), time.Until(b.getStatus().NextProbe).Seconds(), 0.2)
		})
	}
}

func TestRecoveryTokens(t *testing.T) {
	var b testBreaker
	b.recordUnavailable(1, 0)
	b.recordHealthy()
	assert.False(t, b.TakeRecoveryToken(), "the breaker never opened")
	b.recordUnavailable(10, 0)
	b.recordHealthy()
	assert.Equal(t, []bool{true, true, false}, []bool{b.TakeRecoveryToken(), b.TakeRecoveryToken(), b.TakeRecoveryToken()})
	b.recordHealthy()
	b.recordUnavailable(1, 0)
	assert.False(t, b.TakeRecoveryToken())
}
