package admission

import (
	"cmp"
	"time"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/breaker"
	"github.com/httpretry/httpretry/internal/ratelimit"
	"github.com/httpretry/httpretry/internal/timeutil"
)

// An OutcomeClass is what an attempt indicates about its destination.
type OutcomeClass = breaker.OutcomeClass

// The outcome classes, which package breaker defines.
const (
	Neutral          = breaker.Neutral
	Healthy          = breaker.Healthy
	Unavailable      = breaker.Unavailable
	ServerError      = breaker.ServerError
	ResponseTimeout  = breaker.TimedOut
	DeadlineExceeded = breaker.DeadlineExceeded
)

// openBreakerTTL is how long an open breaker is kept after its cooldown. Once it
// expires, a dead destination gets a threshold's worth of attempts instead of one probe.
const openBreakerTTL = time.Hour

// An Outcome is the classified result of an attempt.
type Outcome struct {
	backoff.Failure // Latency may be zero if Class is Healthy and Retryable is false

	Sequence  uint64        // from the attempt's Permit
	SentAt    time.Duration // by timeutil.Monotonic
	Class     OutcomeClass
	Cause     string // of a failure; safe to log
	Status    int    // 0 if there is no response
	Retryable bool
	Unsent    bool // the attempt cost the server nothing

	// QuotaResetDelay is how long the response says that no quota remains. Only Config.Pace uses it.
	QuotaResetDelay time.Duration

	// The connection of a failed attempt. Either is zero if it is unknown.
	RemoteAddr string
	IdleSince  time.Time
}

func (o *Outcome) age() time.Duration { return timeutil.Monotonic() - o.SentAt }

// Feedback is the effect of an [Outcome] on the shared state.
type Feedback struct {
	BreakerOpened, BreakerClosed bool
	CloseIdleConns               bool // the pool's idle connections are probably stale
}

// Report records the outcome of an attempt, and refines o.Failure with what other attempts
// show: Kind becomes [backoff.StaleConn] for a stale connection, and MayBeOverload is cleared
// for a partial failure.
func (t *Ticket) Report(o *Outcome) (feedback Feedback) {
	if t.state == nil {
		t.lookUpState() // another call may have failed during the attempt
	}
	if o.Retryable || o.Class.IsFailure() {
		t.initRetryState(o.Latency)
		isFirstFailure := t.state == nil
		t.touchState(0)
		if isFirstFailure {
			t.state.idle.RecordCallEnd() // the next call's idle time is measured from here
		}
		if t.Config.Budget.Custom == nil {
			t.Config.Budget.touchBucket(t.getDestination()) // if it expired, a long outage would get a new reserve
		}
	}

	observation := backoff.Observation{Responded: o.Class == Healthy}
	if o.Class == Healthy {
		feedback.BreakerClosed = t.reportSuccess(o)
	} else if t.state != nil || t.breaker != nil {
		observation, feedback = t.reportFailure(o)
	}
	if o.Retryable {
		r := t.retry
		r.Record(o.Failure, observation)
		r.needsToken = !o.Unsent && o.Kind != backoff.Throttled && o.Kind != backoff.Rerouted
		if o.Kind == backoff.Throttled {
			r.firstThrottledAt = cmp.Or(r.firstThrottledAt, time.Now())
		}
	}
	return feedback
}

// reportSuccess records a response from a healthy server, and reports whether it closed the breaker.
func (t *Ticket) reportSuccess(o *Outcome) (closed bool) {
	var granted grant
	if t.retry != nil {
		granted, t.retry.grant = t.retry.grant, grant{}
	}
	if t.retry != nil && !o.Retryable && o.Status < 500 {
		t.refundTokens(granted.lowTrafficToken)
	}
	if t.state != nil {
		t.state.conns.RecordSuccess()
	}
	if limiter := t.state.findLimiter(t.req); limiter != nil {
		limiter.RecordSuccess(granted.byRateLimit)
		if t.Config.Pace && o.Status != 0 {
			t.touchLimiter(o.QuotaResetDelay).Pacer.RecordSuccess(time.Now().Add(-o.age()), granted.byRateLimit, o.QuotaResetDelay)
		}
	}
	t.breaker.ObserveSuccess(o.SentAt)
	return !t.breaker.IsHealthy() && t.breaker.RecordSuccess(o.Sequence, granted.byBreaker, cmp.Or(o.Latency, o.age()))
}

// refundTokens returns the tokens of a call that has succeeded, whose retries were therefore not wasted.
func (t *Ticket) refundTokens(hasLowTrafficToken bool) {
	count := t.retry.refundableTokens
	if hasLowTrafficToken {
		count++
	}
	t.retry.refundableTokens = 0
	for range count {
		t.Config.Budget.Refund(t.getDestination())
	}
}

// reportFailure records a failed, throttled or canceled attempt.
func (t *Ticket) reportFailure(o *Outcome) (_ backoff.Observation, feedback Feedback) {
	t.initRetryState(o.Latency)
	r, sentAt := t.retry, time.Now().Add(-o.age())
	if o.Kind != backoff.Rerouted {
		r.grant = grant{}
	}
	if o.Kind == backoff.Throttled && o.Retryable {
		t.reportThrottle(o.RetryAfter, sentAt)
	}
	outcome := breaker.Outcome{Request: t.newBreakerRequest(), Sequence: o.Sequence, SentAt: o.SentAt, Class: o.Class, Latency: o.Latency, Cause: o.Cause}
	if outcome.CountsAsFailure() {
		outcome.IdleTime = t.state.idle.IdleTime()
		outcome.HasTokenWaiters = t.state.tokenWaiterCount.Load() > 0
		feedback.CloseIdleConns = t.reportConnFailure(o, sentAt)
	}
	if o.Kind == backoff.StaleConn {
		outcome.Class = Neutral
	}
	if t.breaker == nil {
		return backoff.Observation{}, feedback
	}
	config := &t.Config.Breaker
	report := t.breaker.RecordFailure(outcome, breaker.Settings{
		FailureThreshold: config.FailureThreshold, LowTrafficThreshold: config.LowTrafficThreshold,
		DelayOpenOn500: config.DelayOpenOn500, Disabled: config.Disabled, Cooldown: config.Cooldown,
	})
	if report.CoolingDown {
		config.Shared.byDestination.Touch(t.getDestination().hash, min(config.Cooldown, backoff.NoTimeout-openBreakerTTL)+openBreakerTTL)
	}
	feedback.BreakerOpened = report.Opened
	o.MayBeOverload = o.MayBeOverload && !report.IsPartial
	return backoff.Observation{BreakerBlocks: report.Blocks, AfterGracePeriod: report.AfterGracePeriod, SuccessCount: report.SuccessCount}, feedback
}

func (t *Ticket) reportThrottle(retryAfter time.Duration, sentAt time.Time) {
	r, limiter := t.retry, t.touchLimiter(retryAfter)
	if t.Config.Pace {
		throttle := ratelimit.Throttle{SentAt: sentAt, FirstThrottledAt: r.firstThrottledAt, RetryAfter: retryAfter}
		limiter.Pacer.RecordThrottle(throttle, min(r.MaxDelay, backoff.DefaultMaxDelay))
	} else {
		limiter.RecordThrottle(retryAfter, r.ThrottleCount() == 0)
	}
}

// reportConnFailure steers later attempts away from the connection and the
// address of o. It reports whether the other idle connections are probably stale.
func (t *Ticket) reportConnFailure(o *Outcome, sentAt time.Time) (othersAreStale bool) {
	conns, connLost := &t.state.conns, o.Status == 0 && o.Retryable && !o.Unsent
	// With the breaker open, probes would take seconds to retire each pooled connection.
	if connLost || t.breaker.IsTripped() {
		othersAreStale = conns.RecordLostConn(sentAt, o.IdleSince)
	}
	if othersAreStale && connLost {
		o.Kind = backoff.StaleConn
		return true
	}
	if isConsecutive := conns.RecordFailure(); isConsecutive || o.Class == ResponseTimeout {
		t.controller.dialer.AvoidAddress(o.RemoteAddr)
	}
	return othersAreStale
}
