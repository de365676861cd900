package breaker_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/breaker"
	"github.com/httpretry/httpretry/internal/testutil"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

const cooldownDuration = time.Minute

// A cooldownBreaker opens after 2 failures.
type cooldownBreaker struct{ breaker.Breaker }

func newOpenCooldownBreaker(t *testing.T) *cooldownBreaker {
	b := &cooldownBreaker{}
	require.False(t, b.recordOutcome(b.RecordAttempt(), breaker.Unavailable).Opened)
	require.True(t, b.recordOutcome(b.RecordAttempt(), breaker.Unavailable).Opened)
	return b
}

func (b *cooldownBreaker) recordOutcome(sequence uint64, class breaker.OutcomeClass) breaker.Report {
	return b.RecordFailure(breaker.Outcome{Request: newRequest(time.Minute), Sequence: sequence, Class: class, Latency: time.Minute},
		breaker.Settings{FailureThreshold: 2, LowTrafficThreshold: 2, Cooldown: cooldownDuration})
}

// tryAdmit reports whether a call is admitted. Its method and path differ from those that failed.
func (b *cooldownBreaker) tryAdmit() bool {
	request := breaker.Request{Method: "POST", Path: "/other", CallTimeout: breaker.NoDeadline, FailFastDisabled: true}
	_, result := b.Wait(request, waitqueue.Waiter{Deadline: time.Now().Add(time.Hour)}, 100, func(breaker.Status, time.Time) {
		panic("a call was queued during a cooldown")
	})
	return result != waitqueue.Full
}

// startProbe waits for the cooldown, checks that exactly one call is then admitted, and returns its sequence.
func (b *cooldownBreaker) startProbe(t *testing.T) uint64 {
	t.Helper()
	time.Sleep(cooldownDuration - time.Nanosecond)
	require.False(t, b.tryAdmit(), "admitted during the cooldown")
	time.Sleep(time.Nanosecond)
	require.True(t, b.tryAdmit(), "rejected after the cooldown")
	require.False(t, b.tryAdmit(), "admitted a second probe")
	require.True(t, b.Status(breaker.Request{}).Open)
	return b.RecordAttempt()
}

func TestCooldownProbe(t *testing.T) {
	testutil.RunSynctest(t, "success closes the breaker", func(t *testing.T) {
		b := newOpenCooldownBreaker(t)
		assert.True(t, b.RecordSuccess(b.startProbe(t), true, 0))
		assert.False(t, b.Status(breaker.Request{}).Open)
		assert.True(t, b.tryAdmit())
	})
	testutil.RunSynctest(t, "failure starts a whole cooldown", func(t *testing.T) {
		b := newOpenCooldownBreaker(t)
		for _, class := range []breaker.OutcomeClass{breaker.Unavailable, breaker.ServerError, breaker.TimedOut, breaker.DeadlineExceeded} {
			probe := b.startProbe(t)
			time.Sleep(time.Second)
			assert.Equal(t, time.Now().Add(cooldownDuration), b.recordOutcome(probe, class).NextProbe, "class %d", class)
		}
	})
	testutil.RunSynctest(t, "inconclusive outcome admits another probe", func(t *testing.T) {
		b := newOpenCooldownBreaker(t)
		b.recordOutcome(b.startProbe(t), breaker.Neutral)
		assert.True(t, b.tryAdmit())
		assert.False(t, b.tryAdmit())
	})
	testutil.RunSynctest(t, "probe that is slower than the cooldown closes the breaker", func(t *testing.T) {
		b := newOpenCooldownBreaker(t)
		slowProbe := b.startProbe(t)
		b.startProbe(t)
		assert.True(t, b.RecordSuccess(slowProbe, true, 0))
	})
}

func TestCooldownIgnoresAttemptsSentBeforeItStarted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b cooldownBreaker
		b.recordOutcome(b.RecordAttempt(), breaker.Unavailable)
		succeeding, failing := b.RecordAttempt(), b.RecordAttempt()
		require.True(t, b.recordOutcome(b.RecordAttempt(), breaker.TimedOut).Opened)
		assert.False(t, b.RecordSuccess(succeeding, false, 0))

		probe := b.startProbe(t)
		assert.False(t, b.RecordSuccess(succeeding, false, 0))
		b.recordOutcome(failing, breaker.Unavailable)
		assert.True(t, b.RecordSuccess(probe, true, 0))
	})
}
