package backoff

import (
	"cmp"
	"time"
)

// A WaitCategory is the time limit that a wait is charged to.
type WaitCategory uint8

// The categories.
const (
	FailureTime   WaitCategory = iota // Config.MaxWait
	RateLimitTime                     // Config.RateLimitWait
)

// A WaitKind is what a call waits for.
type WaitKind uint8

// The kinds of wait.
const (
	DelayWait WaitKind = iota // a backoff or a Retry-After
	BudgetWait
	BreakerWait
	QueueWait // a rate limit's queue
	waitKindCount
)

// waits accounts for the time that a call has spent.
type waits struct {
	delayedSince  time.Time // the first failure or wait
	waitStartedAt time.Time // zero unless the call is waiting
	waited        [waitKindCount]time.Duration
	charged       [2]time.Duration // by category; RateLimitTime includes the attempts between its waits
}

// StartWait starts a wait, and reports false if one is already in progress.
func (w *waits) StartWait() bool {
	if !w.waitStartedAt.IsZero() {
		return false
	}
	w.waitStartedAt = time.Now()
	w.delayedSince = cmp.Or(w.delayedSince, w.waitStartedAt)
	return true
}

// EndWait charges the wait in progress, if any.
func (w *waits) EndWait(kind WaitKind, category WaitCategory) {
	if w.waitStartedAt.IsZero() {
		return
	}
	duration := time.Since(w.waitStartedAt)
	w.waitStartedAt = time.Time{}
	w.waited[kind] += duration
	w.charged[category] += duration
}

// Waited returns the total duration of the completed waits of one kind.
func (w *waits) Waited(kind WaitKind) time.Duration { return w.waited[kind] }

// IsDelayed reports whether the call has failed or waited.
func (w *waits) IsDelayed() bool { return !w.delayedSince.IsZero() }

// CategoryOf returns the time limit that the wait after f is charged to.
func (s *State) CategoryOf(f Failure) WaitCategory {
	if f.RetryAfter > 0 || f.Kind == Throttled && !s.ThrottlesByCount {
		return RateLimitTime
	}
	return FailureTime
}

// Remaining returns the unused part of a time limit. Both categories together
// never exceed the greater of the two limits.
func (s *State) Remaining(category WaitCategory) time.Duration {
	throttled, failing := s.charged[RateLimitTime], s.charged[FailureTime]
	if s.failureCount >= s.untimedFailures && s.IsDelayed() {
		failing = time.Since(s.delayedSince) - throttled
	}
	total := max(s.maxWait, s.RateLimitWait) - failing - throttled
	if category == RateLimitTime {
		return min(s.RateLimitWait-throttled, total)
	}
	return min(s.maxWait-failing, total)
}

// WaitTimeout returns the limit for a wait that may not lead to an attempt.
func (s *State) WaitTimeout(category WaitCategory) time.Duration {
	_, maxDelay := s.deadlineLimits()
	return min(s.Remaining(category), maxDelay)
}

// A TimeLimit identifies one of the limits on a call's waits.
type TimeLimit uint8

// The time limits.
const (
	NoTimeLimit TimeLimit = iota
	MaxWaitLimit
	RateLimitWaitLimit
	DeadlineLimit
)

// TightestLimit returns the limit that bounds a wait of the category.
func (s *State) TightestLimit(category WaitCategory) TimeLimit {
	switch _, maxDelay := s.deadlineLimits(); {
	case maxDelay <= max(0, s.Remaining(category)):
		return DeadlineLimit
	case category == RateLimitTime:
		return RateLimitWaitLimit
	}
	return MaxWaitLimit
}

// MaxRetryAfter returns the longest Retry-After that fits, after an attempt
// with the given latency that has not been recorded yet.
func (s *State) MaxRetryAfter(latency time.Duration) time.Duration {
	remaining := s.Remaining(RateLimitTime)
	if s.IsDelayed() {
		remaining -= latency
	}
	return min(remaining, s.UntilDeadline()-latency-1)
}

// UntilDeadline returns the time to the call's deadline, or NoTimeout.
func (s *State) UntilDeadline() time.Duration {
	if s.CallTimeout == NoTimeout {
		return NoTimeout
	}
	return s.CallTimeout - time.Since(s.StartedAt)
}

// deadlineLimits returns the longest waits that the deadline allows. Both leave the next
// attempt the latency of the last. maxDelay also leaves the caller a tenth of
// CallTimeout, up to 1s, to read the last response.
func (s *State) deadlineLimits() (maxRetryAfter, maxDelay time.Duration) {
	remaining := s.UntilDeadline()
	maxRetryAfter = remaining - 1
	if !s.Last.TimedOut && s.Last.Kind != Rerouted { // otherwise Latency does not predict the next attempt's
		maxRetryAfter -= s.Last.Latency
	}
	return maxRetryAfter, min(maxRetryAfter, remaining-min(s.CallTimeout/10, time.Second))
}
