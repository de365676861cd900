package ratelimit

import (
	"cmp"
	"math"
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

const (
	rateDoublingTime   = 40 * time.Second     // the rate doubles in this time from the start of an epoch
	rateLifetime       = 2 * rateDoublingTime // pacing stops at this epoch age, at 16 times the initial rate
	rateDecreaseFactor = 0.94                 // multiplies a rate that has reached the limit
	burstWindow        = time.Second
	// minDefaultPause covers the default first backoff, so that the throttled call is released next.
	minDefaultPause = 200 * time.Millisecond

	// maxConsecutiveDecreases is the number of consecutive rate decreases after which
	// 429s count as independent of the rate.
	maxConsecutiveDecreases = 6
	minRateDecrease         = 0.02    // a smaller relative decrease is convergence to a real limit
	toleratedThrottleRatio  = 1.0 / 8 // 429s per attempt, above which they always lower the rate
	toleratedThrottleBurst  = 5       // 429s in excess of that ratio
)

// A Pacer spaces calls evenly to minimize 429s. Like TCP BBR, it estimates its rate
// from accepted calls, and probes for a higher one.
//
// A 429 starts a pause, and the first release after the pause starts an epoch. The
// initial rate is an epoch's accepted calls divided by its duration, including the
// pause. Within an epoch the rate grows by the factor 2^((age/rateDoublingTime)²), so
// it stays near a constant limit and soon reaches a raised one. The next 429
// multiplies it by rateDecreaseFactor and by the unpaused fraction of the epoch.
//
// A call that is throttled repeatedly while others succeed, for example because it
// is too large, does not affect the rate.
//
// Some 429s occur at any rate, and would decrease it without bound. After
// maxConsecutiveDecreases, pacing therefore stops until 429s exceed toleratedThrottleRatio.
type Pacer struct {
	queue waitqueue.Queue // its mutex guards the fields below

	rate           float64 // calls per second at epochStart, or 0 for unlimited
	epochStart     time.Time
	acceptedCount  int       // the epoch's attempts minus its 429s
	limitReachedAt time.Time // when the epoch reached the limit; zero unless paused
	pausedAt       time.Time // when the response that started the pause arrived

	succeededAt        time.Time // send time of the latest successful attempt
	firstThrottledAt   time.Time // time of the first 429 since that success
	throttleCount      int       // 429s since that success
	throttledCallCount int       // those that were a call's first 429

	decreaseCount  int     // consecutive epochs that decreased the rate
	throttleTokens float64 // a token bucket: each release adds toleratedThrottleRatio, and each 429 removes 1

	// The estimated quota and the start of the last epoch with an accepted call.
	quota      float64
	quotaStart time.Time

	// Accepted calls, decayed exponentially over burstWindow, to measure a burst after idle time.
	burstCount     float64
	burstUpdatedAt time.Time
}

// Wait is [waitqueue.Queue.Wait] for any call, throttled or not. The estimated rate may
// be far below the limit, so a call that times out is Bypassed, except during a pause.
func (p *Pacer) Wait(waiter waitqueue.Waiter, onBlock func()) waitqueue.Result {
	p.queue.Lock()
	defer p.queue.Unlock()
	if p.queue.Len() >= MaxWaiters {
		return waitqueue.Full
	}
	if p.queue.Interval == nil {
		p.queue.Interval, p.epochStart = p.recordRelease, time.Now()
	}
	result := p.queue.Wait(waiter, onBlock)
	if result == waitqueue.TimedOut && p.limitReachedAt.IsZero() {
		return waitqueue.Bypassed
	}
	return result
}

// A Throttle describes a 429 response.
type Throttle struct {
	SentAt           time.Time // send time of the attempt
	FirstThrottledAt time.Time // time of the call's first 429, or zero if this is the first
	RetryAfter       time.Duration
}

// RecordThrottle records a 429. Without a RetryAfter, the pause equals the time since
// the first consecutive 429, up to maxDefaultPause.
func (p *Pacer) RecordThrottle(t Throttle, maxDefaultPause time.Duration) {
	p.queue.Lock()
	defer p.queue.Unlock()
	if t.SentAt.Before(p.epochStart) {
		return // the attempt belongs to an earlier epoch
	}
	now := time.Now()
	p.addAccepted(now, -1)
	if t.FirstThrottledAt.IsZero() {
		p.throttledCallCount++
	} else if !p.succeededAt.Before(t.FirstThrottledAt) {
		return // another call has succeeded since this call's first 429
	}
	p.throttleCount++
	if p.throttleTokens--; p.throttleTokens < 0 {
		p.throttleTokens, p.decreaseCount = 0, 0
	}
	if !p.limitReachedAt.IsZero() || p.decreaseCount >= maxConsecutiveDecreases {
		return
	}
	if p.firstThrottledAt.IsZero() {
		p.firstThrottledAt = now
	}
	p.startPause(t.SentAt, now.Add(cmp.Or(t.RetryAfter, min(p.computeDefaultPause(now), maxDefaultPause))))
	p.queue.DeferProbe(computeProbeDeferral(p.firstThrottledAt))
}

// computeDefaultPause returns the pause for a 429 without Retry-After.
func (p *Pacer) computeDefaultPause(now time.Time) time.Duration {
	pause := max(now.Sub(p.firstThrottledAt), minDefaultPause)
	switch {
	case p.isSingleCallThrottled(): // the call's own backoff spaces its attempts
		return minDefaultPause
	case p.rate > 0:
		return max(pause, timeutil.Scale(time.Second, 2/p.rate))
	}
	return pause
}

// isSingleCallThrottled reports whether the 429s since the last success are repeated 429s of one call.
func (p *Pacer) isSingleCallThrottled() bool { return p.throttleCount > 1 && p.throttledCallCount <= 1 }

// RecordSuccess records a response other than 429. wasThrottled is true if its call received
// a 429 earlier. quotaResetDelay is the time until an exhausted quota resets, or 0.
func (p *Pacer) RecordSuccess(sentAt time.Time, wasThrottled bool, quotaResetDelay time.Duration) {
	p.queue.Lock()
	defer p.queue.Unlock()
	now := time.Now()
	p.succeededAt = timeutil.Max(p.succeededAt, sentAt)
	if !sentAt.Before(p.firstThrottledAt) {
		if !wasThrottled && p.isSingleCallThrottled() { // only one call was throttled; reset the rate estimate
			p.rate, p.quota, p.epochStart, p.acceptedCount, p.limitReachedAt = 0, 0, now, 0, time.Time{}
			p.queue.ScheduleProbe(now)
		}
		p.firstThrottledAt, p.throttleCount, p.throttledCallCount = time.Time{}, 0, 0
	}
	switch {
	case quotaResetDelay > 0 && p.limitReachedAt.IsZero():
		p.startPause(now, now.Add(quotaResetDelay))
	case quotaResetDelay == 0 && !p.limitReachedAt.IsZero() && sentAt.After(p.pausedAt):
		p.queue.ScheduleProbe(now) // an attempt sent during the pause succeeded, so end the pause
	}
}

func (p *Pacer) startPause(limitAt, until time.Time) {
	p.limitReachedAt, p.pausedAt = limitAt, time.Now()
	p.queue.ScheduleProbe(until)
}

// recordRelease implements Queue.Interval. The first release after a pause starts an epoch.
func (p *Pacer) recordRelease(now time.Time) time.Duration {
	if !p.limitReachedAt.IsZero() {
		p.startEpoch(now)
	}
	p.throttleTokens = min(p.throttleTokens+toleratedThrottleRatio, toleratedThrottleBurst)
	p.addAccepted(now, 1)
	rate := p.computeRate(now)
	if rate == 0 {
		return 0
	}
	return timeutil.Scale(time.Second, min(1/rate, rateLifetime.Seconds()))
}

// startEpoch ends the pause, and estimates the new epoch's rate from the previous one.
func (p *Pacer) startEpoch(now time.Time) {
	previousRate := p.rate
	p.quota, p.quotaStart = p.estimateQuota(now)
	p.rate = divideByDuration(p.quota, p.quotaStart, now)
	p.epochStart, p.acceptedCount, p.limitReachedAt = now, 0, time.Time{}

	if p.rate >= (1-minRateDecrease)*previousRate {
		p.decreaseCount = 0
	} else if p.decreaseCount++; p.decreaseCount >= maxConsecutiveDecreases {
		p.rate, p.quota = 0, 0
	}
}

func (p *Pacer) addAccepted(now time.Time, calls int) {
	p.acceptedCount += calls
	p.burstCount = p.burstCount*math.Exp(-float64(now.Sub(p.burstUpdatedAt))/float64(burstWindow)) + float64(calls)
	p.burstUpdatedAt = now
}

func (p *Pacer) computeRate(now time.Time) float64 {
	age := now.Sub(p.epochStart)
	if age >= rateLifetime {
		return 0
	}
	x := float64(age) / float64(rateDoublingTime)
	return p.rate * math.Exp2(x*x)
}

// estimateQuota returns the number of calls that the limit allows between since and end, the end of the pause.
func (p *Pacer) estimateQuota(end time.Time) (calls float64, since time.Time) {
	finalRate, burstStart := p.computeRate(p.limitReachedAt), p.limitReachedAt.Add(-burstWindow)
	switch {
	case p.acceptedCount <= 0:
		return p.quota, p.quotaStart
	case finalRate > 0:
		return max(1, rateDecreaseFactor*finalRate*p.limitReachedAt.Sub(p.epochStart).Seconds()), p.epochStart
	case divideByDuration(p.burstCount, burstStart, end) > divideByDuration(float64(p.acceptedCount), p.epochStart, end):
		return p.burstCount, burstStart
	}
	return float64(p.acceptedCount), p.epochStart
}

func divideByDuration(calls float64, from, to time.Time) float64 {
	return calls / max(1, to.Sub(from)).Seconds()
}

func (p *Pacer) getStatus() (waiterCount int, rate float64) {
	p.queue.Lock()
	defer p.queue.Unlock()
	now := time.Now()
	if p.limitReachedAt.IsZero() {
		return p.queue.Len(), p.computeRate(now)
	}
	end := timeutil.Max(now, p.queue.NextProbe())
	calls, since := p.estimateQuota(end)
	return p.queue.Len(), divideByDuration(calls, since, end)
}
