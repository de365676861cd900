package backoff

import (
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
)

// A StopReason is the limit that prevents another attempt.
type StopReason uint8

// The results of [State.Next].
const (
	Continue           StopReason = iota
	AttemptsExhausted             // an attempt count is at its limit
	GracePeriodExpired            // the call started in a long outage, and fails fast
	TimeExhausted                 // the delay does not fit a time limit or the deadline
)

// A State is the retry history and the time accounting of one call.
type State struct {
	Limits
	StartedAt   time.Time
	CallTimeout time.Duration // from StartedAt to the deadline, or NoTimeout
	// AfterGracePeriod is set while the call is known to have started after the outage grace period.
	AfterGracePeriod bool
	Last             Failure // the argument of the latest Next

	history
	waits
}

// NewState returns the state of a call that started at startedAt. A zero deadline means none.
func NewState(config *Config, startedAt, deadline time.Time) State {
	s := State{Limits: newLimits(config), StartedAt: startedAt, CallTimeout: NoTimeout}
	if !deadline.IsZero() {
		s.CallTimeout = deadline.Sub(startedAt)
	}
	return s
}

// Record counts f against the call's limits.
func (s *State) Record(f Failure, o Observation) {
	if s.delayedSince.IsZero() {
		s.delayedSince = time.Now()
	} else if s.CategoryOf(f) == RateLimitTime && s.Last.Kind != Rerouted { // a rerouted attempt is not a retry
		s.charged[RateLimitTime] += f.Latency
	}
	s.AfterGracePeriod = s.AfterGracePeriod && o.AfterGracePeriod
	s.add(f.Kind, o)
}

// ThrottleCount returns the number of 429s recorded.
func (s *State) ThrottleCount() int { return s.throttleCount }

// MaxBackoff returns the upper bound of the backoff before the next attempt.
func (s *State) MaxBackoff() time.Duration { return s.maxBackoff(s.retryableCount - 1) }

// Next returns the delay before the attempt that follows f, or the reason to make none.
// f must have been recorded.
func (s *State) Next(f Failure) (time.Duration, StopReason) {
	s.Last = f
	if s.exhausts(&s.Limits, f.Kind) {
		return 0, AttemptsExhausted
	}
	if s.failsFast && s.AfterGracePeriod && f.Kind != Throttled && f.Kind != Rerouted {
		return 0, GracePeriodExpired
	}

	// A backoff is shortened to fit, so that the last attempt is sent at the limit. A custom
	// backoff is exempt from a limit derived from it, until other waits use part of that limit.
	jitter, remaining := timeutil.Jitter(), s.Remaining(s.CategoryOf(f))
	maxRetryAfter, maxDelay := s.deadlineLimits()
	byCount := s.failuresByCount && (f.Kind != Throttled || s.ThrottlesByCount)
	backoff := max(0, min(s.sampleBackoff(f.Kind, jitter), maxDelay))
	if s.customBackoff == nil || !byCount || s.Waited(BreakerWait)+s.Waited(BudgetWait)+s.charged[RateLimitTime] > 0 {
		backoff = max(0, min(backoff, remaining))
	}
	if f.RetryAfter == 0 {
		if maxDelay <= 0 || remaining <= 0 && !byCount {
			return 0, TimeExhausted
		}
		return backoff, Continue
	}

	slack := min(remaining, maxRetryAfter) - f.RetryAfter
	if slack < 0 {
		return 0, TimeExhausted
	}
	if s.customBackoff != nil {
		return f.RetryAfter, Continue
	}
	delay := f.RetryAfter + timeutil.Scale(min(f.RetryAfter/10, time.Second, slack/2), jitter)
	if s.reducedJitter && s.retryableCount >= defaultAttempts { // a short Retry-After must not exhaust the attempts
		delay = max(delay, backoff)
	}
	return delay, Continue
}

// Permits reports whether Next would continue the call if f were recorded.
// afterGracePeriod means that f is part of an outage that was already long when the call started.
func (s *State) Permits(f Failure, afterGracePeriod bool) bool {
	next := *s
	next.add(f.Kind, Observation{SuccessCount: s.baselineSuccessCount})
	next.AfterGracePeriod = afterGracePeriod
	_, stop := next.Next(f)
	return stop == Continue
}

// HasSpare reports whether an optional attempt that takes duration leaves the call
// time for another, and at least the default number of attempts.
func (s *State) HasSpare(duration time.Duration) bool {
	return min(s.maxAttempts-s.retryableCount, s.maxFailures-s.failureCount)-2 >= defaultAttempts && duration < s.WaitTimeout(s.CategoryOf(s.Last))
}

// sampleBackoff returns the backoff for a jitter in [0, 1).
func (s *State) sampleBackoff(kind Kind, jitter float64) time.Duration {
	count := s.failureCount
	if kind == Throttled {
		count = s.throttleCount
	}
	switch {
	case kind == Rerouted: // the next attempt goes to another host
		return 0
	case s.customBackoff != nil:
		return s.MaxBackoff()
	case kind == StaleConn: // the next attempt uses another connection
		return 0
	case !s.reducedJitter:
		return timeutil.Scale(s.MaxBackoff(), jitter)
	case count < defaultAttempts:
		return timeutil.Scale(s.maxBackoff(count-1), jitter)
	case kind == Throttled: // a mean of 3.5s by default
		return timeutil.Scale(s.maxBackoff(count-1), 0.4+0.6*jitter)
	}
	return timeutil.Scale(s.maxBackoff(count), 0.36+0.16*jitter) // a mean of 2.2s by default
}
