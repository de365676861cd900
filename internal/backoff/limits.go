// Package backoff decides whether and when one call makes its next attempt.
//
// The algorithm is capped exponential backoff with full jitter, bounded by attempt
// counts and by two time limits: MaxWait for failures, and RateLimitWait for
// delays that the server requests. Without MaxAttempts, the jitter narrows from
// the fourth failure on, so that 16 attempts span 20s and 40 span 2 minutes. The mean
// delay then settles at 2.2s, or 3.5s after 429s. A Retry-After replaces the backoff,
// with a jitter of up to 10% or 1s, whichever is less.
//
// Invariants:
//
//   - A retry is never scheduled before its Retry-After.
//   - The waits of a call add up to at most the greater of its two time limits.
//   - A delay leaves the next attempt as much time as the last one took.
//
// The package has no locks, performs no I/O and never sleeps.
package backoff

import (
	"cmp"
	"math"
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
)

const (
	defaultAttempts  = 4  // while other calls succeed
	outageAttempts   = 16 // while no call succeeds
	throttleAttempts = 40
	defaultMaxWait   = 20 * time.Second
	defaultBaseDelay = 200 * time.Millisecond
	minTimerInterval = time.Millisecond
	unlimited        = math.MaxInt
)

// The defaults that other packages use.
const (
	DefaultMaxDelay      = 5 * time.Second
	DefaultRateLimitWait = 2 * time.Minute
)

// NoTimeout is the time limit of a call without a deadline.
const NoTimeout time.Duration = math.MaxInt64

// Config holds the fields of httpretry.Policy with the same names. Zero means the default.
type Config struct {
	MaxAttempts            int
	MaxWait, RateLimitWait time.Duration
	BaseDelay, MaxDelay    time.Duration
	Backoff                func(retry int) time.Duration
}

// Limits is a [Config] with every default resolved.
type Limits struct {
	MaxDelay      time.Duration // with a custom backoff, the longest of its first 15 delays
	RateLimitWait time.Duration
	// MaxProbeInterval is the longest that the call waits for its turn to probe. Zero means no limit.
	MaxProbeInterval time.Duration
	// FailFastDisabled makes the call wait for the breaker and the budget,
	// regardless of the age of the outage and the number of waiters.
	FailFastDisabled bool
	// ThrottlesByCount means that the attempt count ends a series of 429s, and maxWait bounds only its waits.
	ThrottlesByCount bool

	failuresByCount bool // the same for other failures
	maxWait         time.Duration
	untimedFailures int // below this failure count, attempt latency is not charged to maxWait

	maxAttempts         int
	maxServerErrors     int
	maxFailures         int // retryable outcomes other than 429
	maxIsolatedFailures int // the same, while other calls succeed
	maxThrottles        int

	failsFast     bool // a call that starts after the outage grace period gets one attempt
	baseDelay     time.Duration
	customBackoff func(retry int) time.Duration
	reducedJitter bool
}

func newLimits(c *Config) Limits {
	l := Limits{
		maxAttempts: unlimited, maxServerErrors: unlimited, maxFailures: unlimited, maxIsolatedFailures: unlimited, maxThrottles: unlimited,
		maxWait: c.MaxWait, RateLimitWait: cmp.Or(c.RateLimitWait, c.MaxWait, DefaultRateLimitWait), FailFastDisabled: c.MaxWait > 0,
		baseDelay: cmp.Or(c.BaseDelay, defaultBaseDelay), MaxDelay: cmp.Or(c.MaxDelay, max(DefaultMaxDelay, c.BaseDelay)), customBackoff: c.Backoff,
	}
	if c.Backoff != nil && c.MaxAttempts != 1 {
		l.MaxDelay = 0
		for retry := range min(cmp.Or(c.MaxAttempts, outageAttempts), outageAttempts) - 1 {
			l.MaxDelay = max(l.MaxDelay, c.Backoff(retry))
		}
	}
	switch {
	case c.MaxAttempts > 0 && c.MaxWait > 0:
		l.maxAttempts = c.MaxAttempts
	case c.MaxAttempts > 0:
		l.maxAttempts, l.maxWait, l.untimedFailures = c.MaxAttempts, l.sumMaxBackoffs(c.MaxAttempts-1), unlimited
		l.failuresByCount, l.ThrottlesByCount = true, c.RateLimitWait == 0
	case c.MaxWait > 0:
		l.maxServerErrors, l.reducedJitter = defaultAttempts, true
	default:
		l.maxServerErrors, l.maxIsolatedFailures, l.maxFailures, l.reducedJitter = defaultAttempts, defaultAttempts, outageAttempts, true
		l.maxWait, l.untimedFailures, l.failsFast = defaultMaxWait, defaultAttempts, true
		if c.RateLimitWait == 0 {
			l.maxThrottles = throttleAttempts
		}
	}

	longest := l.MaxDelay
	if c.Backoff == nil && c.MaxAttempts > 1 && l.maxBackoff(c.MaxAttempts-2)/4 < minTimerInterval { // a tiny BaseDelay never reaches MaxDelay
		longest = l.maxBackoff(c.MaxAttempts - 2)
	}
	if longest < DefaultMaxDelay {
		l.MaxProbeInterval = max(1, longest/4)
	}
	return l
}

// HasCustomBackoff reports whether Config.Backoff is set.
func (l *Limits) HasCustomBackoff() bool { return l.customBackoff != nil }

// maxBackoff returns the upper bound of the delay before a retry, counted from 0.
func (l *Limits) maxBackoff(retry int) time.Duration {
	retry = max(0, retry)
	switch {
	case l.customBackoff != nil:
		delay := l.customBackoff(retry)
		if delay <= 0 && retry >= outageAttempts-1 { // an exponential function has overflowed
			return l.MaxDelay
		}
		return max(0, delay)
	case l.baseDelay <= l.MaxDelay>>retry:
		return l.baseDelay << retry
	}
	return l.MaxDelay
}

func (l *Limits) sumMaxBackoffs(retryCount int) time.Duration {
	const sampleCount = 64 // any doubling has reached its cap by then
	sum := 0.0
	for retry := range min(retryCount, sampleCount) {
		sum += float64(l.maxBackoff(retry))
	}
	if retryCount > sampleCount {
		sum += float64(retryCount-sampleCount) * float64(l.maxBackoff(sampleCount))
	}
	return min(timeutil.Scale(1, sum), NoTimeout/2)
}
