package admission

import (
	"cmp"
	"time"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/breaker"
	"github.com/httpretry/httpretry/internal/ratelimit"
	"github.com/httpretry/httpretry/internal/timeutil"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

const (
	maxTokenWaiters      = 64 // for one destination; calls with FailFastDisabled are exempt
	maxTokenPollInterval = 2 * time.Second
)

// A Denial is the reason why an attempt is not admitted.
type Denial uint8

// The results of [Ticket.Acquire] and [Ticket.Expire].
const (
	Admitted Denial = iota
	Canceled
	TimedOut    // the call's time limit or deadline
	NoToken     // the budget
	QueueFull   // the rate limit's queue
	CircuitOpen // the breaker
)

// A NotifyFunc is called at the start of each wait. duration is exact for
// [backoff.DelayWait], which precedes every retry, and otherwise an upper bound.
type NotifyFunc func(kind backoff.WaitKind, duration time.Duration)

// Acquire waits until the next attempt may be sent: for delay if it is a retry,
// and then for the rate limit, the breaker and the budget.
func (t *Ticket) Acquire(delay time.Duration, notify NotifyFunc) (denial Denial) {
	if t.attemptCount > 0 {
		if denial = t.waitForDelay(delay, notify); denial != Admitted {
			return denial
		}
	}
	if t.req.Context().Err() != nil {
		return Canceled
	}
	if t.Config.Pace && !t.isRerouted() || t.isThrottled() {
		denial = t.waitForRateLimit(notify)
	}
	for denial == Admitted {
		if t.retry != nil {
			t.lookUpState() // it may have changed during a wait
		}
		if t.breaker.IsTripped() && !t.isRerouted() {
			denial = t.waitForBreaker(notify)
		}
		if denial == Admitted && t.needsToken() {
			denial = t.waitForToken(notify)
		}
		if !t.needsToken() {
			break
		}
	}
	return denial
}

// Expire ends a call for which [backoff.State.Next] returned TimeExhausted, and returns the cause.
//
// If many consecutive calls are throttled with a Retry-After that is too long for them,
// it delays them, so that a worker pool does not fail all of its jobs at once.
func (t *Ticket) Expire(notify NotifyFunc) Denial {
	r := t.retry
	category := r.CategoryOf(r.Last)
	r.expiredLimit = r.TightestLimit(category)
	if !t.isThrottled() || r.Last.RetryAfter == 0 {
		if category == backoff.FailureTime && t.isBlocked() {
			return CircuitOpen // the same result as if the time had expired in the breaker's queue
		}
		return TimedOut
	}
	end := timeutil.Min(t.touchLimiter(0).ScheduleRejection(), time.Now().Add(r.WaitTimeout(backoff.RateLimitTime)))
	if !time.Now().Before(end) {
		return TimedOut
	}
	t.startWait(backoff.QueueWait, end, notify)
	defer r.EndWait(backoff.QueueWait, backoff.RateLimitTime)
	return cmp.Or(t.sleepUntil(end), TimedOut)
}

func (t *Ticket) isThrottled() bool { return t.retry != nil && t.retry.Last.Kind == backoff.Throttled }

// isRerouted reports whether the next attempt only moves to another replica, and so shares the last one's admission.
func (t *Ticket) isRerouted() bool { return t.retry != nil && t.retry.Last.Kind == backoff.Rerouted }

func (t *Ticket) needsToken() bool { return t.retry != nil && t.retry.needsToken }

// waitForDelay takes the retry's token and then sleeps, so that the two waits overlap. A call
// that the breaker blocks takes its token later. A throttled call sleeps in the rate limit's queue.
func (t *Ticket) waitForDelay(delay time.Duration, notify NotifyFunc) Denial {
	r, now := t.retry, time.Now()
	r.backoffEnd, r.retryAfterEnd = now.Add(delay), now.Add(r.Last.RetryAfter)
	status := t.breaker.Status(t.newBreakerRequest())
	if status.CoolingDown && r.backoffEnd.Before(status.NextProbe) { // the retry would be rejected after its delay
		r.breakerStatus = status
		return CircuitOpen
	}
	if r.needsToken && !status.Blocks {
		if denial := t.waitForToken(notify); denial != Admitted {
			return denial
		}
	}
	notify(backoff.DelayWait, max(0, time.Until(r.backoffEnd)))
	if t.isThrottled() || !time.Now().Before(r.backoffEnd) {
		return Admitted
	}
	r.StartWait()
	defer r.EndWait(backoff.DelayWait, r.CategoryOf(r.Last))
	return t.sleepUntil(r.backoffEnd)
}

// waitForRateLimit queues a throttled call, or any call if Config.Pace is set.
func (t *Ticket) waitForRateLimit(notify NotifyFunc) Denial {
	t.initRetryState(0)
	r, throttled, category := t.retry, t.isThrottled(), backoff.RateLimitTime
	if throttled {
		category = r.CategoryOf(r.Last)
	}
	waiter, sendOnTimeout := t.newWaiter(r.WaitTimeout(category)), !throttled
	if throttled {
		waiter.BackoffEnd, waiter.RetryAfterEnd = r.backoffEnd, r.retryAfterEnd
		waiter.Deferrable = r.Last.RetryAfter == 0 && waiter.MaxProbeInterval == 0 && !waiter.HasCustomBackoff
		if r.ThrottlesByCount {
			waiter.Deadline, sendOnTimeout = timeutil.Min(waiter.Deadline, r.retryAfterEnd.Add(r.MaxBackoff())), true
		}
		waiter.Deadline = timeutil.Max(waiter.Deadline, r.backoffEnd)
	} else { // it has no 429 to return, so half of its time is reserved for the attempt
		waiter.Deadline = timeutil.Min(waiter.Deadline, time.Now().Add(r.UntilDeadline()/2))
	}

	var extraTTL time.Duration
	if waiter.Deferrable {
		extraTTL = ratelimit.MaxProbeDeferral
	}
	limiter, onWait := t.touchLimiter(extraTTL), func() { t.startWait(backoff.QueueWait, waiter.Deadline, notify) }
	var result waitqueue.Result
	if t.Config.Pace {
		waiter.MaxProbeInterval, waiter.HasCustomBackoff = 0, false
		if r.ThrottleCount() > 1 { // requeue at the back, so that a permanently throttled call cannot starve others
			waiter.StartedAt = time.Now()
		}
		result = limiter.Pacer.Wait(waiter, onWait)
	} else {
		result = limiter.Wait(waiter, onWait)
	}
	r.EndWait(backoff.QueueWait, category)
	r.grant.byRateLimit = throttled
	switch {
	case result == waitqueue.Canceled:
		return Canceled
	case result == waitqueue.Full && throttled:
		return QueueFull
	case result == waitqueue.TimedOut && !sendOnTimeout:
		r.expiredLimit = r.TightestLimit(category)
		return TimedOut
	}
	return Admitted
}

// waitForBreaker blocks the call until it is chosen as a probe, or the destination has recovered.
func (t *Ticket) waitForBreaker(notify NotifyFunc) Denial {
	t.initRetryState(0)
	r, config := t.retry, &t.Config.Breaker
	waiter := t.newWaiter(min(r.WaitTimeout(backoff.FailureTime), config.MaxWait-r.Waited(backoff.BreakerWait)))
	if r.wasProbe && !t.isThrottled() { // requeue at the back, so that probes rotate among calls
		waiter.StartedAt = time.Now()
	}
	status, result := t.breaker.Wait(t.newBreakerRequest(), waiter, config.MaxWaiters, func(status breaker.Status, end time.Time) {
		r.breakerStatus = status
		t.startWait(backoff.BreakerWait, end, notify)
	})
	r.EndWait(backoff.BreakerWait, backoff.FailureTime)
	if t.attemptCount == 0 {
		r.AfterGracePeriod = status.AfterGracePeriod
	}
	switch result {
	case waitqueue.Bypassed, waitqueue.Released:
		r.grant.byBreaker, r.wasProbe = result == waitqueue.Released, result == waitqueue.Released && status.Blocks
		return Admitted
	case waitqueue.Canceled:
		return Canceled
	}
	r.breakerStatus = status
	if t.attemptCount > 0 && result == waitqueue.TimedOut && r.WaitTimeout(backoff.FailureTime) <= 0 {
		r.expiredLimit = r.TightestLimit(backoff.FailureTime)
	}
	return CircuitOpen
}

// waitForToken takes the token for a retry, polling the budget if it is empty. It
// returns Admitted with needsToken still set if the breaker opens meanwhile.
//
// Waiting slows a worker pool to the capacity of a server that sheds load.
// Failing immediately would only make each worker fail its next job too.
func (t *Ticket) waitForToken(notify NotifyFunc) Denial {
	t.touchState(0)
	r := t.retry
	t.tryWithdraw(false)
	if !r.needsToken {
		return Admitted
	}
	waiterCount := t.state.tokenWaiterCount.Add(1)
	defer t.state.tokenWaiterCount.Add(-1)
	if waiterCount > maxTokenWaiters && !r.FailFastDisabled {
		return NoToken
	}
	end := time.Now().Add(r.WaitTimeout(backoff.FailureTime))
	if !r.FailFastDisabled && r.MaxDelay < backoff.DefaultMaxDelay { // a short MaxDelay also shortens this wait
		end = timeutil.Min(end, r.backoffEnd.Add(2*r.MaxDelay))
	}
	defer r.EndWait(backoff.BudgetWait, backoff.FailureTime)
	for r.needsToken {
		if !time.Now().Before(end) {
			return NoToken
		}
		t.startWait(backoff.BudgetWait, end, notify)
		interval := max(waitqueue.MinTimerInterval, timeutil.Scale(min(maxTokenPollInterval, r.MaxDelay), timeutil.Jitter()))
		if denial := t.sleepUntil(timeutil.Min(time.Now().Add(interval), end)); denial != Admitted || t.isBlocked() {
			return denial
		}
		t.tryWithdraw(!time.Now().Before(end) && t.hasOutlastedGracePeriod())
	}
	return Admitted
}

// hasOutlastedGracePeriod reports whether the call has spent the whole grace period in what
// may be a restart. A server that sheds load would have served some other call meanwhile.
func (t *Ticket) hasOutlastedGracePeriod() bool {
	return time.Since(t.retry.StartedAt) >= waitqueue.OutageGracePeriod && !t.breaker.HasSucceededWithin(waitqueue.OutageGracePeriod)
}

// tryWithdraw takes a token for the next retry, if one is available now. With isFinalPoll,
// a low-traffic call may use the whole bucket, so that it survives a restart.
func (t *Ticket) tryWithdraw(isFinalPoll bool) {
	r, budget, idleTime := t.retry, &t.Config.Budget, t.state.idle.IdleTime()
	switch {
	case t.breaker.TakeRecoveryToken():
		r.needsToken = false
	case r.Last.MayBeOverload && idleTime > lowTrafficIdleTime:
		if budget.withdrawLowTraffic(t.req.Context(), t.getDestination(), idleTime) || isFinalPoll && budget.Withdraw(t.req.Context(), t.getDestination()) {
			r.needsToken, r.grant.lowTrafficToken = false, !r.belowMinProgress
		}
	case budget.Withdraw(t.req.Context(), t.getDestination()):
		r.needsToken = false
		if !r.belowMinProgress {
			r.refundableTokens++
		}
	}
}

// startWait starts and announces a wait, unless one is in progress.
func (t *Ticket) startWait(kind backoff.WaitKind, end time.Time, notify NotifyFunc) {
	if t.retry.StartWait() {
		notify(kind, time.Until(end))
	}
}

func (t *Ticket) sleepUntil(end time.Time) Denial {
	waiter := t.newWaiter(time.Until(end))
	if waiter.Await(nil) == waitqueue.Canceled {
		return Canceled
	}
	return Admitted
}

func (t *Ticket) newWaiter(timeout time.Duration) waitqueue.Waiter {
	r := t.retry
	return waitqueue.Waiter{
		StartedAt: r.StartedAt, Deadline: time.Now().Add(timeout),
		MaxProbeInterval: r.MaxProbeInterval, HasCustomBackoff: r.HasCustomBackoff() && t.attemptCount > 0,
		Done: t.req.Context().Done(), Cancel: t.req.Cancel, //nolint:staticcheck // http.Client.Timeout still uses Request.Cancel
	}
}
