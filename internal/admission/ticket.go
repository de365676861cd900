package admission

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/breaker"
	"github.com/httpretry/httpretry/internal/header"
	"github.com/httpretry/httpretry/internal/ratelimit"
)

// A Ticket is one call's access to a [Controller]. It is not safe for concurrent use.
// It stays on the caller's stack, so no goroutine or stored closure may capture it.
type Ticket struct {
	// Config must be set before [Controller.Begin], and not changed afterwards.
	Config Config

	controller   *Controller
	req          *http.Request
	attemptCount int

	destination Destination       // computed on first use
	state       *destinationState // nil while the destination has no recent failure
	breaker     *breaker.Breaker  // likewise
	retry       *retryState       // nil until the call fails or has to queue
}

// retryState is the state of a call that has failed, or has to queue.
type retryState struct {
	backoff.State
	grant grant // of the attempt in flight

	backoffEnd, retryAfterEnd time.Time
	firstThrottledAt          time.Time
	breakerStatus             breaker.Status // when the breaker last blocked or rejected the call

	refundableTokens int               // refunded if the call succeeds
	expiredLimit     backoff.TimeLimit // see ExpiredLimit

	needsToken       bool // the next attempt has yet to take a token
	wasProbe         bool // the last attempt was the breaker's probe
	belowMinProgress bool // the last resume delivered too few bytes to be refunded
}

// A grant records how an attempt was admitted.
type grant struct {
	byBreaker, byRateLimit bool
	lowTrafficToken        bool // it took a token that is refunded only if this attempt succeeds
}

// Begin starts the call that sends req, and deposits its share of the budget.
func (c *Controller) Begin(t *Ticket, req *http.Request) {
	t.controller, t.req = c, req
	t.lookUpState()
	if t.Config.Budget.needsDeposits() {
		t.Config.Budget.Deposit(t.getDestination())
	}
	if t.state != nil {
		t.state.idle.RecordCallStart()
	}
}

// BeginSent is Begin for a call whose first attempt was sent while [Controller.IsUntracked] was true.
func (c *Controller) BeginSent(t *Ticket, req *http.Request) {
	t.controller, t.req, t.attemptCount = c, req, 1
}

// End records that the call has returned.
func (t *Ticket) End() {
	if t.state != nil {
		t.state.idle.RecordCallEnd()
	}
}

// A Permit describes how to send one attempt.
type Permit struct {
	Sequence  uint64 // orders attempts by when they were sent; pass it back in the Outcome
	TraceConn bool   // the Outcome should identify the attempt's connection
	CloseConn bool   // the attempt's connection should not be reused
}

// Start counts an attempt that is about to be sent. hasTimeout means that it has an AttemptTimeout.
func (t *Ticket) Start(hasTimeout bool) Permit {
	permit := Permit{TraceConn: t.attemptCount > 0 || hasTimeout && t.controller.dialer != nil}
	if t.state != nil && t.state.conns.IsFailing() {
		permit.TraceConn, permit.CloseConn = true, t.state.conns.ShouldRetireConn()
	}
	permit.Sequence = t.breaker.RecordAttempt()
	t.attemptCount++
	return permit
}

// AttemptCount returns the number of attempts started.
func (t *Ticket) AttemptCount() int { return t.attemptCount }

// Backoff returns the call's limits and history, or nil if it has neither failed nor queued.
func (t *Ticket) Backoff() *backoff.State {
	if t.retry == nil {
		return nil
	}
	return &t.retry.State
}

// InitBackoff is Backoff, but it creates the state if necessary, after an attempt with the given latency.
func (t *Ticket) InitBackoff(latency time.Duration) *backoff.State {
	t.initRetryState(latency)
	return &t.retry.State
}

// MaxRetryAfter returns the longest Retry-After that fits the call's limits,
// after an attempt with the given latency.
func (t *Ticket) MaxRetryAfter(latency time.Duration) time.Duration {
	t.initRetryState(latency)
	return t.retry.MaxRetryAfter(latency)
}

// LastBreakerStatus returns the destination's last failure and next probe
// time, as of when the breaker last blocked or rejected the call.
func (t *Ticket) LastBreakerStatus() (cause string, nextProbe time.Time) {
	if t.retry == nil {
		return "", time.Time{}
	}
	return t.retry.breakerStatus.Cause, t.retry.breakerStatus.NextProbe
}

// ExpiredLimit returns the time limit that caused a TimedOut or CircuitOpen denial.
// It returns NoTimeLimit if the breaker's own rules ended the call.
func (t *Ticket) ExpiredLimit() backoff.TimeLimit {
	if t.retry == nil {
		return backoff.NoTimeLimit
	}
	return t.retry.expiredLimit
}

// RenewLimits discards the call's history, for a download that has made progress.
// If belowMinProgress is set, the tokens of its next attempts are not refunded.
func (t *Ticket) RenewLimits(belowMinProgress bool) {
	t.retry = nil
	t.initRetryState(0)
	t.retry.belowMinProgress = belowMinProgress
}

// Resume records a response body's read error as a failure, so that the call can
// continue with req. RenewLimits must have been called at least once.
func (t *Ticket) Resume(req *http.Request) {
	t.req = req
	t.retry.Record(backoff.Failure{}, backoff.Observation{Responded: true})
	t.retry.needsToken = true
	t.touchState(0)
	t.state.conns.RecordFailure() // a stalled HTTP/2 connection stays in the pool
}

// HedgeFuncs returns functions that take and return the token of a hedged attempt.
// Unlike the Ticket, they may be used on any goroutine.
func (t *Ticket) HedgeFuncs() (acquire func(context.Context) bool, refund func()) {
	controller, shared, budget, destination := t.controller, t.Config.Breaker.Shared, t.Config.Budget, t.getDestination()
	acquire = func(ctx context.Context) bool {
		_, b := controller.lookUp(destination, shared)
		return !b.Status(breaker.Request{}).Open && budget.Withdraw(ctx, destination)
	}
	return acquire, func() { budget.Refund(destination) }
}

func (t *Ticket) getDestination() Destination {
	if t.destination.hash == 0 {
		t.destination = newDestination(t.req, t.Config.Key)
	}
	return t.destination
}

// lookUpState sets t.state and t.breaker, if any destination has state.
func (t *Ticket) lookUpState() {
	if shared := t.Config.Breaker.Shared; !t.controller.destinations.IsEmpty() || shared != nil && !shared.byDestination.IsEmpty() {
		t.state, t.breaker = t.controller.lookUp(t.getDestination(), shared)
	}
}

// touchState sets t.state and t.breaker, creating them if necessary, and extends the state's TTL by extraTTL.
func (t *Ticket) touchState(extraTTL time.Duration) {
	hash := t.getDestination().hash
	t.state = t.controller.destinations.Touch(hash, extraTTL)
	t.breaker = &t.state.breaker
	if shared := t.Config.Breaker.Shared; shared != nil {
		t.breaker = shared.byDestination.Touch(hash, t.Config.Breaker.Cooldown)
	}
}

// touchLimiter returns the rate limiter of the call's credential, and extends its TTL by extraTTL.
func (t *Ticket) touchLimiter(extraTTL time.Duration) *ratelimit.Limiter {
	extraTTL = min(extraTTL, t.retry.RateLimitWait)
	t.touchState(extraTTL)
	return t.state.limiters.Touch(header.HashCredential(t.req.Header), extraTTL)
}

// initRetryState creates t.retry if necessary, for a call that started age ago.
func (t *Ticket) initRetryState(age time.Duration) {
	if t.retry != nil {
		return
	}
	var deadline time.Time
	if d, ok := t.req.Context().Deadline(); ok {
		deadline = d
	}
	t.retry = &retryState{State: backoff.NewState(&t.Config.Backoff, time.Now().Add(-age), deadline)}
}

func (t *Ticket) newBreakerRequest() breaker.Request {
	r := t.retry
	return breaker.Request{
		Method: cmp.Or(t.req.Method, http.MethodGet), Path: t.req.URL.Path, StartedAt: r.StartedAt, CallTimeout: r.CallTimeout,
		IsFirstAttempt: t.attemptCount == 0, FailFastDisabled: r.FailFastDisabled || t.attemptCount > 0 && !r.AfterGracePeriod,
	}
}

// isBlocked reports whether the breaker is open for requests like this one.
func (t *Ticket) isBlocked() bool { return t.breaker.Status(t.newBreakerRequest()).Blocks }
