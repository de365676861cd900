// Package breaker implements a consecutive-failure circuit breaker for one
// destination. While it is open, calls block in a [waitqueue.Queue], whose
// periodic probes replace a separate half-open state.
//
// # Opening
//
// The breaker opens after Settings.FailureThreshold consecutive failures, or
// Settings.LowTrafficThreshold that span minLowTrafficSpan (500ms), if they
// outnumber the attempts in flight. If all are 500s, or the destination is flaky,
// they must also span minInconclusiveSpan (10s). Expired deadlines count only
// toward LowTrafficThreshold, and only if the attempt used 90% of the call's timeout
// and took at most maxDeadlineLatency (10s).
//
// # Partial failures
//
// A failure is not counted if an attempt sent after it has already succeeded. It still
// makes the destination flaky. A timeout does not indicate overload while the latest
// success exceeded the minimum latency by under a quarter of the timeout's, until the
// failures span 10s.
//
// # While open
//
// It blocks only requests that match the [Pattern] of the failed ones. If every
// failure was an expired deadline, it blocks only calls with at most twice that
// timeout. It stops blocking staleMargin (2s) after the maximum probe interval
// passes without a failure. A [waitqueue.Shedder] rejects calls that start after
// [waitqueue.OutageGracePeriod] (20s); a caller that never shares the queue waits
// to be the probe instead. A gap without attempts that makes the failures stale
// restarts the grace period, unless that has already passed, or calls are waiting
// in the queue or for a retry token.
//
// # Recovery
//
// A success closes it. Each success of a queued call releases two more, at up to
// twice their arrival rate (recoverySpacingFactor). New calls bypass the backlog,
// as does a queued call that has used half of its timeout.
//
// # Overload
//
// A timeout with a latency of at least minOverloadLatency (500ms) indicates
// overload. The in-flight and minInconclusiveSpan conditions then do not apply, and
// the probe interval is at least callsPerProbe (10) times the process's idle time,
// up to 10s. The backlog drains at a fifth of its arrival rate
// (overloadSpacingFactor) and strictly in order, a slow success releases only one
// call, and one more timeout reopens the breaker while calls are queued.
//
// # Cooldown
//
// With Settings.Cooldown, it opens by the same rules, but then has no queue, pattern,
// staleness or grace period. It rejects every call until the cooldown ends, and
// then admits one probe, which is the half-open state. Only a probe can close it.
//
// # Invariants
//
//   - The success of an attempt that was sent before the first of the consecutive
//     failures neither resets them nor closes the breaker.
//   - A healthy breaker takes no lock to admit or record an attempt.
//   - No callback runs with the lock held.
//   - It stores only hashes of methods and paths.
package breaker

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

// NoDeadline is the Request.CallTimeout of a call without a deadline.
const NoDeadline time.Duration = math.MaxInt64

// A Request describes a call to the breaker.
type Request struct {
	Method, Path     string
	StartedAt        time.Time     // start of the call
	CallTimeout      time.Duration // from StartedAt to the call's deadline
	IsFirstAttempt   bool          // the call has sent no attempt
	FailFastDisabled bool          // the call also waits after the grace period
}

// A Status is the breaker's state with respect to one request.
type Status struct {
	Open             bool // the breaker is open, and its failures are not stale
	Blocks           bool // Open, and the failures apply to the request
	AfterGracePeriod bool // the call started after the outage's grace period
	CoolingDown      bool // Open with Settings.Cooldown, so a call is rejected instead of queued
	Cause            string
	NextProbe        time.Time
	WaiterCount      int
}

// A Breaker guards one destination. Its zero value is closed.
type Breaker struct {
	// tracking is false while the breaker holds no failure state.
	tracking atomic.Bool
	// lastSequence numbers attempts in send order. Completion order is biased:
	// a failure often takes a millisecond, and a success seconds.
	lastSequence atomic.Uint64
	successes    successSamples

	queue           waitqueue.Queue // its mutex guards the fields below
	open            bool
	failures        failureSequence
	cooldown        cooldown
	recovered       bool          // the breaker has closed, with no failure since
	recoveryTokens  int           // see TakeRecoveryToken
	successCount    uint64        // excludes attempts sent before the first consecutive failure
	flakiness       int           // each success adds the failures that preceded it, minus 1
	lastSentAt      time.Time     // send time of the latest attempt
	overloadLatency time.Duration // of the latest timeout that indicated overload, or 0
}

// IsHealthy reports whether b holds no failure state. A nil Breaker is healthy.
func (b *Breaker) IsHealthy() bool { return b == nil || !b.tracking.Load() }

// TakeRecoveryToken reports whether a retry may bypass the retry budget. Each
// success after an outage adds two recovery tokens, so that an exhausted budget
// does not block the backlog. A failure resets them to 0.
func (b *Breaker) TakeRecoveryToken() bool {
	if b == nil {
		return false
	}
	b.queue.Lock()
	defer b.queue.Unlock()
	hasToken := b.recoveryTokens > 0
	b.recoveryTokens = max(0, b.recoveryTokens-1)
	return hasToken
}

// IsTripped reports whether the breaker has opened, and no success has closed it.
func (b *Breaker) IsTripped() bool {
	if b.IsHealthy() {
		return false
	}
	b.queue.Lock()
	defer b.queue.Unlock()
	return b.open
}

// Status returns the breaker's state for r. It has no side effects.
func (b *Breaker) Status(r Request) Status {
	if b.IsHealthy() {
		return Status{}
	}
	b.queue.Lock()
	defer b.queue.Unlock()
	return b.getStatus(r, time.Now())
}

func (b *Breaker) getStatus(r Request, now time.Time) Status {
	s := Status{WaiterCount: b.queue.Len()}
	if b.isCoolingDown() {
		s.Open, s.Blocks, s.CoolingDown, s.Cause, s.NextProbe = true, true, true, b.failures.cause, b.cooldown.end
		return s
	}
	covered := b.open && b.failures.covers(r)
	s.AfterGracePeriod = covered && b.failures.shedder.IsAfterGracePeriod(r.StartedAt)
	if b.open && now.Before(b.failures.staleAt) {
		s.Open, s.Blocks, s.Cause, s.NextProbe = true, covered, b.failures.cause, b.queue.NextProbe()
	}
	return s
}

// Wait blocks until r is admitted or rejected. Before it blocks, it calls onBlock,
// without the lock, with the latest time at which it returns.
func (b *Breaker) Wait(r Request, waiter waitqueue.Waiter, maxWaiters int, onBlock func(s Status, deadline time.Time)) (Status, waitqueue.Result) {
	b.queue.Lock()
	defer b.queue.Unlock()
	now, deadline := time.Now(), waiter.Deadline
	s := b.getStatus(r, now)
	if !s.Blocks {
		return s, waitqueue.Bypassed
	}
	if s.CoolingDown {
		return s, b.cooldown.admitProbe(now, b.lastSequence.Load())
	}
	if b.queue.Len() >= maxWaiters {
		return s, waitqueue.Full
	}
	if r.IsFirstAttempt {
		b.failures.shedder.RecordArrival(now)
	}
	b.failures.hasConcurrentWaiters = b.failures.hasConcurrentWaiters || b.queue.Len() > 0
	if s.AfterGracePeriod && !r.FailFastDisabled {
		rejectAt := b.failures.shedder.ScheduleRejection(now)
		if !b.failures.hasConcurrentWaiters { // a sequential caller becomes the probe, and receives the server's response
			rejectAt = timeutil.Max(rejectAt, s.NextProbe)
		}
		deadline = timeutil.Min(deadline, rejectAt)
	}

	waiter.UrgentAt = r.StartedAt.Add(r.CallTimeout / 2)
	for {
		// After UrgentAt, the call leaves the queue as soon as the breaker stops blocking it.
		allowsUrgent := b.overloadLatency == 0
		urgent := allowsUrgent && !now.Before(waiter.UrgentAt)
		switch {
		case !s.Blocks && (urgent || !now.Before(deadline)):
			return s, waitqueue.Bypassed
		case urgent:
			waiter.Deadline = timeutil.Min(deadline, b.failures.staleAt)
		case allowsUrgent:
			waiter.Deadline = timeutil.Min(deadline, waiter.UrgentAt)
		default:
			waiter.Deadline = deadline
		}
		result := b.queue.Wait(waiter, func() { onBlock(s, deadline) })
		now = time.Now()
		s = b.getStatus(r, now)
		if result != waitqueue.TimedOut || s.Blocks && !now.Before(deadline) {
			return s, result
		}
	}
}

// RecordAttempt records that an attempt is being sent, and returns its Outcome.Sequence.
func (b *Breaker) RecordAttempt() uint64 {
	if b == nil {
		return 0
	}
	if b.IsHealthy() {
		return b.lastSequence.Load()
	}
	b.queue.Lock()
	defer b.queue.Unlock()
	b.failures.inFlightCount++
	b.lastSentAt = time.Now()
	return b.lastSequence.Add(1)
}
