// Package ratelimit queues the calls that one server-side rate limit throttles.
//
// [Limiter] treats a 429 as TCP treats packet loss: releases stop, one probe is sent
// per probe interval, and successes restore the concurrency by slow start. The
// success of a throttled call releases two calls, and that of any other call, one.
// A success after newWindowThreshold (5s) without one indicates a new quota window:
// backoffs end, and as many calls are released as the previous window accepted, up
// to maxWindowBurst (64).
//
// Some servers count rejected requests, so that frequent probes sustain a lockout. The
// probe interval therefore grows to a quarter of the time since the last success, up
// to [MaxProbeDeferral] (1 minute), while every queued call is Waiter.Deferrable.
//
// [Pacer] is the opt-in alternative. It also queues new calls, and releases them at
// an estimated rate.
//
// Invariants:
//
//   - Limiter never delays a call that has not been throttled.
//   - No call is released before its own Retry-After ends.
//   - Each queue holds at most [MaxWaiters] calls.
package ratelimit

import (
	"cmp"
	"time"

	"github.com/httpretry/httpretry/internal/waitqueue"
)

const (
	// MaxWaiters is the capacity of one queue.
	MaxWaiters = 10_000
	// MaxProbeDeferral is the longest probe interval. The owner must keep a Limiter
	// for this long after a Deferrable call is queued.
	MaxProbeDeferral = time.Minute

	newWindowThreshold = 5 * time.Second // a success after this long without one starts a quota window
	maxWindowBurst     = 64              // maximum tokens at the start of a quota window
	// maxImmediateRejections is the number of consecutive calls that fail without delay
	// because Retry-After exceeds their limits. More probably come from a worker pool.
	maxImmediateRejections = 10
)

// A Limiter is the state of one destination and credential. Its zero value is empty.
type Limiter struct {
	Pacer Pacer

	queue                 waitqueue.Queue // its mutex guards the fields below
	windowSuccesses       int             // in the current quota window, or 0 if its start was not observed
	consecutiveRejections int
	shedder               waitqueue.Shedder
}

// RecordThrottle records a 429. isFirstThrottle is true for a call's first 429.
func (l *Limiter) RecordThrottle(retryAfter time.Duration, isFirstThrottle bool) {
	l.queue.Lock()
	defer l.queue.Unlock()
	l.queue.AccelerateProbes = true
	if isFirstThrottle && l.queue.Len() == 0 || l.queue.FailingSince().IsZero() {
		l.queue.Start(time.Now())
	}
	// retryAfter may apply to a narrower limit, so it delays other calls by at most MaxProbeInterval.
	l.queue.RecordThrottle(min(retryAfter, waitqueue.MaxProbeInterval))
	l.queue.DeferProbe(computeProbeDeferral(l.queue.FailingSince()))
}

// computeProbeDeferral returns the probe interval for 429s without a success since throttledSince.
func computeProbeDeferral(throttledSince time.Time) time.Duration {
	return min(time.Since(throttledSince)/4, MaxProbeDeferral)
}

// RecordSuccess records a response other than 429. wasThrottled is true if its call received a 429 earlier.
func (l *Limiter) RecordSuccess(wasThrottled bool) {
	l.queue.Lock()
	defer l.queue.Unlock()
	l.consecutiveRejections = 0
	tokens := 1
	if wasThrottled {
		tokens = 2
	}
	newWindow := time.Since(l.queue.FailingSince()) > newWindowThreshold
	if newWindow {
		// Release the previous window's quota immediately, before new calls consume it.
		tokens, l.windowSuccesses = max(tokens, min(cmp.Or(l.windowSuccesses, maxWindowBurst), maxWindowBurst)), 0
	}
	if wasThrottled || l.windowSuccesses > 0 {
		l.windowSuccesses++
	}
	l.queue.RecordSuccess(tokens)
	if newWindow {
		l.queue.EndBackoffs()
	}
}

// Wait is [waitqueue.Queue.Wait] for a throttled call.
func (l *Limiter) Wait(waiter waitqueue.Waiter, onBlock func()) waitqueue.Result {
	l.queue.Lock()
	defer l.queue.Unlock()
	if l.queue.Len() >= MaxWaiters {
		return waitqueue.Full
	}
	return l.queue.Wait(waiter, onBlock)
}

// ScheduleRejection returns when to fail a call whose Retry-After exceeds its limits.
// After maxImmediateRejections it delays calls, so that a worker pool does not rapidly fail all its jobs.
func (l *Limiter) ScheduleRejection() time.Time {
	l.queue.Lock()
	defer l.queue.Unlock()
	now := time.Now()
	l.consecutiveRejections++
	switch {
	case l.consecutiveRejections <= maxImmediateRejections:
		l.shedder = waitqueue.Shedder{FailingSince: now}
		return now
	case l.shedder.IsAfterGracePeriod(now):
		return l.shedder.ScheduleRejection(now)
	}
	l.shedder.RecordArrival(now)
	return now.Add(waitqueue.OutageGracePeriod)
}

// Status returns the number of queued calls, and the Pacer's rate in calls per second, or 0.
func (l *Limiter) Status() (waiterCount int, pace float64) {
	waiterCount, pace = l.Pacer.getStatus()
	l.queue.Lock()
	defer l.queue.Unlock()
	return waiterCount + l.queue.Len(), pace
}
