package breaker

import (
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

const (
	minLowTrafficSpan   = 500 * time.Millisecond // minimum span of Settings.LowTrafficThreshold failures
	minInconclusiveSpan = 10 * time.Second       // minimum span if all failures are 500s, or the destination is flaky
	maxFlakiness        = 10                     // a destination is flaky above half of this value

	staleMargin        = 2 * time.Second        // failures are stale this long after the maximum probe interval
	minOverloadLatency = 500 * time.Millisecond // a timeout with at least this latency indicates overload
	fastLatencyDivisor = 4                      // a delay is short if it is below a quarter of a timeout's latency
	maxDeadlineLatency = 10 * time.Second       // a later deadline may be the normal end of a long poll

	// The backlog drains at twice its arrival rate, or at a fifth of it after overload.
	recoverySpacingFactor, overloadSpacingFactor = 0.5, 5
	// Under overload, a process sends one probe per callsPerProbe idle times, so that
	// a fleet's probes are a fixed fraction of its normal traffic.
	callsPerProbe            = 10
	maxOverloadProbeInterval = waitqueue.OutageGracePeriod / 2
)

// An OutcomeClass classifies an attempt by what it indicates about the destination's health.
type OutcomeClass uint8

// The outcome classes.
const (
	Neutral          OutcomeClass = iota // a 429, a cancellation, or a local or proxy error
	Healthy                              // a response that is not a transient failure
	Unavailable                          // a network error, or a 5xx other than 500 and 504
	ServerError                          // a 500, which is often specific to the request
	TimedOut                             // a 504, or a timeout while waiting for the response
	DeadlineExceeded                     // the caller's deadline expired; it may be too short
)

// IsFailure reports whether c is a failure of the destination.
func (c OutcomeClass) IsFailure() bool { return c >= Unavailable }

// An Outcome is the result of one attempt.
type Outcome struct {
	Request
	Sequence uint64        // from Breaker.RecordAttempt
	SentAt   time.Duration // by timeutil.Monotonic
	Class    OutcomeClass
	Latency  time.Duration
	Cause    string
	IdleTime time.Duration // the process's idle time between calls
	// HasTokenWaiters means that other calls wait for the retry budget.
	HasTokenWaiters bool
}

// Settings are the thresholds at which a breaker opens.
type Settings struct {
	FailureThreshold    int  // consecutive failures
	LowTrafficThreshold int  // consecutive failures that span minLowTrafficSpan
	DelayOpenOn500      bool // failures that are all 500s must span minInconclusiveSpan
	Disabled            bool
	Cooldown            time.Duration // if set, an open breaker rejects all calls for this long
}

// A Report is the breaker's state after it has recorded a failure.
type Report struct {
	Status
	Opened bool
	// IsPartial means that other attempts show the failure to be neither an outage nor overload.
	IsPartial bool
	// SuccessCount differs between two reports if an attempt succeeded between them.
	SuccessCount uint64
}

// A failureSequence describes the consecutive failures since the last success.
type failureSequence struct {
	count                int
	startSequence        uint64 // of the last attempt sent before the first failure
	inFlightCount        int    // incomplete attempts sent after the first failure
	hasNon500            bool
	pattern              Pattern       // matches every failed request
	maxExpiredTimeout    time.Duration // the longest expired timeout, or NoDeadline after any other failure
	cause                string        // of the latest failure
	hasConcurrentWaiters bool          // at least two calls have been queued simultaneously

	firstFailedAt, lastFailedAt time.Time
	staleAt                     time.Time         // when the failures stop blocking calls
	shedder                     waitqueue.Shedder // rejects new calls after the grace period
}

// covers reports whether the failures apply to req.
func (f *failureSequence) covers(req Request) bool {
	return req.CallTimeout/2 <= f.maxExpiredTimeout && f.pattern.Covers(NewPattern(req.Method, req.Path))
}

// RecordSuccess records an attempt of class Healthy, and reports whether it closed
// the breaker. released is true if the queue released the attempt.
func (b *Breaker) RecordSuccess(sequence uint64, released bool, latency time.Duration) (closed bool) {
	b.queue.Lock()
	defer b.queue.Unlock()
	if b.failures.count > 0 && sequence <= b.failures.startSequence {
		return false // sent before the first failure, so it does not indicate recovery
	}
	if b.isCoolingDown() && !b.cooldown.isProbe(sequence) {
		return false
	}
	closed, b.open = b.open, false
	b.recovered = b.recovered || closed
	if b.recovered {
		b.recoveryTokens += 2
	}
	b.flakiness = max(0, min(maxFlakiness, b.flakiness+b.failures.count)-1)
	b.failures.count = 0
	b.successCount++

	switch {
	case !released: // only successes of queued calls raise the drain rate
	case b.overloadLatency > 0 && latency >= b.overloadLatency/fastLatencyDivisor:
		b.queue.RecordSuccess(1) // latency is still high, so keep the concurrency constant
	default:
		b.queue.RecordSuccess(2)
	}
	if closed && b.overloadLatency == 0 {
		b.queue.ReleaseUrgent()
	}
	if b.flakiness == 0 && b.queue.Len() == 0 {
		b.overloadLatency, b.queue.ProbeIntervalFloor = 0, 0
		b.tracking.Store(false)
	}
	return closed
}

// RecordFailure records an outcome of any class other than Healthy.
func (b *Breaker) RecordFailure(o Outcome, s Settings) Report {
	b.queue.Lock()
	defer b.queue.Unlock()
	now, report := time.Now(), Report{SuccessCount: b.successCount}
	if o.Sequence > b.failures.startSequence {
		b.failures.inFlightCount = max(0, b.failures.inFlightCount-1)
	}
	if b.isCoolingDown() && b.cooldown.isProbe(o.Sequence) {
		b.cooldown.recordProbeFailure(now, s.isFailure(o))
	}
	if s.isFailure(o) {
		b.tracking.Store(true)
		b.recovered, b.recoveryTokens = false, 0
		superseded := b.successes.hasOneAfter(o.SentAt)
		isOverload := !superseded && b.indicatesOverload(o, now)
		report.IsPartial = superseded || o.isSlowTimeout() && !isOverload
		if superseded {
			b.flakiness = min(maxFlakiness, b.flakiness+1)
		} else {
			b.appendFailure(o, isOverload, now)
			report.Opened = !b.open && !s.Disabled && b.shouldOpen(o, isOverload, s, now)
		}
	}
	if report.Opened {
		b.open, b.cooldown = true, cooldown{duration: s.Cooldown, end: now.Add(s.Cooldown)}
		if b.overloadLatency == 0 {
			b.queue.SpacingFactor = recoverySpacingFactor
		}
		b.queue.Start(b.failures.shedder.FailingSince)
	}
	report.Status = b.getStatus(o.Request, now)
	return report
}

// CountsAsFailure reports whether o counts as a failure of the destination.
func (o *Outcome) CountsAsFailure() bool {
	if o.Class == DeadlineExceeded {
		return o.Latency <= maxDeadlineLatency && o.usedCallTimeout()
	}
	return o.Class.IsFailure()
}

// usedCallTimeout reports whether Latency is at least 90% of CallTimeout.
func (o *Outcome) usedCallTimeout() bool { return o.Latency >= o.CallTimeout-o.CallTimeout/10 }

func (o *Outcome) isSlowTimeout() bool {
	return (o.Class == TimedOut || o.Class == DeadlineExceeded) && o.Latency >= minOverloadLatency
}

// indicatesOverload reports whether o is a slow timeout, unless the latest success had normal latency
// and the failures since are brief. An overloaded server delays every request, so
// a mix of normal successes and timeouts indicates a hung backend behind a load balancer.
func (b *Breaker) indicatesOverload(o Outcome, now time.Time) bool {
	isBrief := b.failures.count == 0 || now.Sub(b.failures.firstFailedAt) < minInconclusiveSpan
	return o.isSlowTimeout() && (!isBrief || !b.successes.hasQueueDelayBelow(o.Latency/fastLatencyDivisor))
}

// appendFailure adds o to the failure sequence, or starts a sequence with it.
func (b *Breaker) appendFailure(o Outcome, isOverload bool, now time.Time) {
	if isOverload {
		b.overloadLatency, b.queue.SpacingFactor = o.Latency, overloadSpacingFactor
		b.queue.ProbeIntervalFloor = min(max(callsPerProbe*o.IdleTime, waitqueue.MinProbeInterval), maxOverloadProbeInterval)
	}
	f, sentAt, staleAfter := &b.failures, now.Add(-o.Latency), b.queue.ProbeIntervalLimit()+staleMargin
	wasIdle := sentAt.Sub(f.lastFailedAt) > staleAfter && !o.HasTokenWaiters && b.queue.Len() == 0
	switch {
	case f.count == 0:
		*f = failureSequence{firstFailedAt: now, startSequence: b.lastSequence.Load(), pattern: NewPattern(o.Method, o.Path), shedder: waitqueue.Shedder{FailingSince: now}}
	case wasIdle && !f.shedder.IsAfterGracePeriod(f.lastFailedAt.Add(waitqueue.MaxProbeInterval)):
		f.shedder = waitqueue.Shedder{FailingSince: now} // idle time does not count toward the grace period
	}
	f.count++
	f.hasNon500 = f.hasNon500 || o.Class != ServerError
	f.pattern = f.pattern.Merge(NewPattern(o.Method, o.Path))
	if o.Class == DeadlineExceeded {
		f.maxExpiredTimeout = max(f.maxExpiredTimeout, o.Latency)
	} else {
		f.maxExpiredTimeout = NoDeadline
	}
	// Measure staleness from the latest send time, which may be that of an attempt in flight.
	f.cause, f.lastFailedAt, f.staleAt = o.Cause, now, timeutil.Max(sentAt, b.lastSentAt).Add(staleAfter)
}

// shouldOpen reports whether the failure sequence, which ends with o, indicates an outage.
func (b *Breaker) shouldOpen(o Outcome, isOverload bool, s Settings, now time.Time) bool {
	f := &b.failures
	span := now.Sub(f.firstFailedAt)
	// A burst of expired deadlines may come from one caller with a short timeout.
	thresholdReached := f.count >= s.FailureThreshold && o.Class != DeadlineExceeded || f.count >= s.LowTrafficThreshold && span >= minLowTrafficSpan
	if isOverload {
		return thresholdReached || b.queue.Len() > 0
	}
	inconclusive := b.flakiness > maxFlakiness/2 || s.DelayOpenOn500 && !f.hasNon500
	return thresholdReached && f.count > f.inFlightCount && (!inconclusive || span >= minInconclusiveSpan)
}
