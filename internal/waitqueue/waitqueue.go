// Package waitqueue implements the priority queue in which calls wait for an
// outage or a rate limit to end.
//
// It follows TCP's slow start and retransmission timer (RFC 5681, RFC 6298).
// Each release consumes a token, and successes add tokens, so two tokens per
// success double the concurrency on each round trip. Without tokens, one call is
// released as a probe after each probe interval. That interval equals the time
// since the last success, which makes it an exponential backoff. It is clamped to
// [MinProbeInterval] (100ms) and [MaxProbeInterval] (1.25s), and jitter subtracts
// up to 20%. [Queue.DeferProbe] extends it, but not within deferralMargin (5s) of a
// call's deadline.
//
// Invariants:
//
//   - Eligible calls are released in order of Waiter.StartedAt, except by
//     [Queue.ReleaseUrgent] and as deferred probes, which rotate.
//   - No call is released before its Waiter.RetryAfterEnd, or blocks past its
//     Waiter.Deadline.
//   - A probe is due within one interval, whatever the result of the previous
//     probe, and however many throttled responses arrive.
//   - An empty queue has no timer and no goroutine.
package waitqueue

import (
	"cmp"
	"container/heap"
	"slices"
	"sync"
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
)

// The default range of the probe interval.
const (
	MinProbeInterval = 100 * time.Millisecond
	MaxProbeInterval = 1250 * time.Millisecond
)

// MinTimerInterval is the resolution of a timer.
const MinTimerInterval = time.Millisecond

// deferralMargin is the time before a call's deadline in which probes are not
// deferred, so that a rate limit that ends before the deadline is still detected.
const deferralMargin = 4 * MaxProbeInterval

const timerSlack = 5 * time.Millisecond // timer lateness up to this value does not shift later releases

// A Queue is a priority queue of blocked calls. The zero value is empty. Its owner
// bounds its length, and must hold its mutex to use any method or field.
type Queue struct {
	sync.Mutex

	// SpacingFactor is the ratio of the interval between two token releases to the
	// interval between the calls' start times. Zero releases them simultaneously.
	SpacingFactor float64
	// ProbeIntervalFloor, if > 0, is the minimum probe interval. It overrides Waiter.MaxProbeInterval.
	ProbeIntervalFloor time.Duration
	// AccelerateProbes divides the probe interval by the number of pending probes. A rate
	// limiter rejects quickly, so a probe without a response was probably accepted.
	AccelerateProbes bool
	// Interval, if not nil, replaces the probe interval. It is called for each release
	// without a token, and returns the time until the next.
	Interval func(now time.Time) time.Duration

	ready             entryHeap   // eligible calls, by StartedAt
	delayed           entryHeap   // calls in backoff, by BackoffEnd
	lastSequence      uint64      // of the latest entry
	undeferrableCount int         // blocked calls without Waiter.Deferrable
	timer             *time.Timer // nil while the queue is empty

	tokens            int
	pendingProbes     int       // probes since the last success or throttled response
	throttled         bool      // RecordThrottle was called after the last release
	failingSince      time.Time // start of the failures, or time of the last success
	nextProbeAt       time.Time // end of the current probe interval
	deferredUntil     time.Time // see DeferProbe; zero after a release or a success
	releasedAt        time.Time // time of the last release
	releasedStartedAt time.Time // StartedAt of the last released call
}

// Len returns the number of blocked calls.
func (q *Queue) Len() int { return len(q.ready) + len(q.delayed) }

// NextProbe returns the end of the current probe interval.
func (q *Queue) NextProbe() time.Time { return q.nextProbeAt }

// FailingSince returns the start of the failures, or the time of the last success.
func (q *Queue) FailingSince() time.Time { return q.failingSince }

// Start discards the tokens and starts the first probe interval, for failures that began at failingSince.
func (q *Queue) Start(failingSince time.Time) {
	now := time.Now()
	q.tokens, q.pendingProbes, q.failingSince, q.throttled = 0, 0, failingSince, false
	q.deferredUntil = time.Time{}
	q.releasedStartedAt = now // do not space the first release from the previous outage's calls
	q.nextProbeAt = now.Add(q.computeProbeInterval(now))
	q.dispatch()
}

// RecordThrottle discards the tokens, and starts a probe interval of at least
// minInterval. It does so at most once per release; otherwise a stream of
// throttled responses would postpone the probe indefinitely.
func (q *Queue) RecordThrottle(minInterval time.Duration) {
	q.tokens, q.pendingProbes = 0, 0
	if !q.throttled {
		now := time.Now()
		q.throttled, q.nextProbeAt = true, now.Add(max(q.computeProbeInterval(now), minInterval))
	}
	q.dispatch()
}

// ScheduleProbe sets the time of the next probe.
func (q *Queue) ScheduleProbe(at time.Time) {
	q.nextProbeAt, q.deferredUntil = at, time.Time{}
	q.dispatch()
}

// DeferProbe postpones the next probe until interval, less jitter, from now. It applies
// only while every call is Deferrable, and has no effect if the probe is already
// deferred. A release or a success cancels it.
func (q *Queue) DeferProbe(interval time.Duration) {
	if q.deferredUntil.IsZero() && interval > MaxProbeInterval {
		q.deferredUntil = time.Now().Add(subtractJitter(interval))
		q.dispatch()
	}
}

// RecordSuccess adds tokens, and resets the probe interval to MinProbeInterval.
func (q *Queue) RecordSuccess(tokens int) {
	q.failingSince = time.Now()
	q.nextProbeAt = q.failingSince.Add(MinProbeInterval)
	q.tokens, q.pendingProbes, q.deferredUntil = q.tokens+tokens, 0, time.Time{}
	q.dispatch()
}

// EndBackoffs makes every call eligible at its RetryAfterEnd instead of its BackoffEnd.
func (q *Queue) EndBackoffs() {
	for _, e := range q.delayed {
		e.key = e.RetryAfterEnd
	}
	heap.Init(&q.delayed)
	q.dispatch()
}

// ReleaseUrgent releases, without tokens, the eligible calls whose UrgentAt has passed.
func (q *Queue) ReleaseUrgent() {
	now := time.Now()
	for _, e := range slices.Clone(q.ready) {
		if !e.UrgentAt.After(now) {
			e.release()
		}
	}
	q.dispatch()
}

// Wait blocks until w is released, times out or is canceled. Before it blocks, it
// unlocks the queue and calls onBlock, twice if w is Deferrable and nears its deadline.
func (q *Queue) Wait(w Waiter, onBlock func()) Result {
	if w.Deferrable {
		early := w
		early.Deadline = w.Deadline.Add(-deferralMargin)
		if result := q.waitOnce(early, onBlock); result != TimedOut {
			return result
		}
	}
	q.undeferrableCount++
	defer func() {
		q.undeferrableCount--
		q.dispatch()
	}()
	return q.waitOnce(w, onBlock)
}

func (q *Queue) waitOnce(w Waiter, onBlock func()) Result {
	q.lastSequence++
	e := &entry{Waiter: w, sequence: q.lastSequence, released: make(chan struct{})}
	e.enqueue(&q.delayed, w.BackoffEnd)
	defer func() { // also if onBlock panics
		e.dequeue()
		q.dispatch()
	}()
	q.dispatch()

	result := TimedOut
	if e.owner != nil && time.Now().Before(w.Deadline) {
		result = q.block(e, onBlock)
		q.dispatch() // the release may be due at the same time as the deadline
	}
	if e.owner == nil && result != Canceled {
		return Released
	}
	return result
}

func (q *Queue) block(e *entry, onBlock func()) Result {
	q.Unlock()
	defer q.Lock()
	onBlock()
	return e.Await(e.released)
}

// dispatch releases the calls that are due, and sets the timer for the next event.
func (q *Queue) dispatch() {
	now := time.Now()
	for len(q.delayed) > 0 && !q.delayed[0].key.After(now) {
		e := q.delayed[0]
		e.dequeue()
		e.enqueue(&q.ready, e.StartedAt)
	}
	for len(q.ready) > 0 && !q.computeReleaseTime().After(now) {
		q.releaseNext(now)
	}

	var next time.Time
	if len(q.ready) > 0 {
		next = q.computeReleaseTime()
	}
	if len(q.delayed) > 0 && (next.IsZero() || q.delayed[0].key.Before(next)) {
		next = q.delayed[0].key
	}
	q.setTimer(next)
}

// computeReleaseTime returns the earliest release time of the oldest eligible call.
func (q *Queue) computeReleaseTime() time.Time {
	e := q.ready[0]
	switch {
	case 0 < e.MaxProbeInterval && e.MaxProbeInterval < MinTimerInterval: // sub-millisecond delays occur in tests, which expect every attempt to be sent
		return q.releasedAt
	case e.HasCustomBackoff && q.Len() == 1:
		return q.releasedAt
	case q.isProbeDeferred():
		return timeutil.Max(q.nextProbeAt, q.deferredUntil)
	case q.tokens == 0 && e.MaxProbeInterval > 0 && q.ProbeIntervalFloor == 0:
		return timeutil.Min(q.nextProbeAt, q.releasedAt.Add(e.MaxProbeInterval))
	case q.tokens == 0:
		return q.nextProbeAt
	}
	return q.releasedAt.Add(timeutil.Scale(max(0, e.StartedAt.Sub(q.releasedStartedAt)), q.SpacingFactor))
}

func (q *Queue) releaseNext(now time.Time) {
	at, e := q.computeReleaseTime(), q.ready[0]
	if q.isProbeDeferred() {
		// A deferral outlasts every backoff, so rotate: the oldest call may be permanently throttled.
		e = slices.MinFunc(q.ready, func(a, b *entry) int { return cmp.Compare(a.sequence, b.sequence) })
	}
	if now.Sub(at) > timerSlack {
		at = now
	}
	switch {
	case q.tokens > 0:
		q.tokens--
	case q.nextProbeAt.After(now): // an early release for the Waiter's own settings does not restart the interval
	case q.Interval != nil:
		q.nextProbeAt = at.Add(q.Interval(now))
	case q.AccelerateProbes:
		q.pendingProbes++
		q.nextProbeAt = now.Add(q.computeProbeInterval(now) / time.Duration(q.pendingProbes))
	default:
		q.nextProbeAt = now.Add(q.computeProbeInterval(now))
	}
	q.releasedAt, q.releasedStartedAt, q.throttled, q.deferredUntil = at, e.StartedAt, false, time.Time{}
	e.release()
}

func (q *Queue) isProbeDeferred() bool {
	return q.tokens == 0 && q.undeferrableCount == 0 && !q.deferredUntil.IsZero()
}

// computeProbeInterval returns the time until the next probe.
func (q *Queue) computeProbeInterval(now time.Time) time.Duration {
	return subtractJitter(min(max(now.Sub(q.failingSince), MinProbeInterval, q.ProbeIntervalFloor), q.ProbeIntervalLimit()))
}

// subtractJitter shortens interval by up to 20%, to desynchronize processes.
func subtractJitter(interval time.Duration) time.Duration {
	return interval - timeutil.Scale(interval/5, timeutil.Jitter())
}

// ProbeIntervalLimit returns the maximum probe interval.
func (q *Queue) ProbeIntervalLimit() time.Duration {
	return max(MaxProbeInterval, q.ProbeIntervalFloor)
}

// setTimer sets the timer, or stops it if next is zero.
func (q *Queue) setTimer(next time.Time) {
	switch {
	case next.IsZero() && q.timer != nil:
		q.timer.Stop()
		q.timer = nil // a timer must not be reused outside the synctest bubble that created it
	case next.IsZero():
	case q.timer != nil:
		q.timer.Reset(time.Until(next))
	default:
		q.timer = time.AfterFunc(time.Until(next), func() {
			q.Lock()
			defer q.Unlock()
			q.dispatch()
		})
	}
}
