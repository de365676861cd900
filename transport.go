package httpretry

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/attempt"
	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/basetransport"
	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/idempotency"
	"github.com/httpretry/httpretry/internal/resume"
	"github.com/httpretry/httpretry/internal/route"
	"github.com/httpretry/httpretry/internal/timeutil"
)

// NoAttemptHeader as [Transport.AttemptHeader] sends retries without that header.
const NoAttemptHeader = "-"

// Transport is an [http.RoundTripper] that retries. The zero value is ready to
// use. Create one and reuse it: it holds the state of the retry budget, the
// circuit breaker and the rate limits. It is safe for concurrent use, and must
// not be copied or modified after first use. If a setting is invalid, each
// request fails with an error that names the field and its value.
type Transport struct {
	// Base sends each attempt. Nil means [http.DefaultTransport] at the time of
	// the request, or the original one if that variable leads back to this Transport.
	Base http.RoundTripper

	// Policy determines what is retried, how often and after what delay.
	Policy Policy

	// Breaker is the circuit breaker. Nil means a private one with the default
	// settings, and [NoBreaker] means none.
	Breaker *Breaker

	// Key, if set, names the destination whose budget, breaker and rate limits a
	// request uses, instead of its scheme, host and port. It may be called any
	// number of times for a request, or not at all. Its result is never logged.
	Key func(*http.Request) string

	// AttemptHeader names the header that numbers retries from 1. Empty means
	// "Retry-Attempt", and [NoAttemptHeader] means none.
	AttemptHeader string

	// OnEvent, if set, is called for each wait, retry, stop and breaker transition.
	// It runs on the caller's goroutine, with the request's context and no lock held.
	OnEvent func(context.Context, Event)

	validated     atomic.Bool
	controller    admission.Controller
	defaultBudget LocalBudget // used if Policy.Budget is nil
	defaultBase   basetransport.Resolver
	hostSelection route.Detector
}

// RoundTrip implements [http.RoundTripper]. It returns the outcome of the last
// attempt: the response with a nil error, whatever its status, or Base's error.
// That error is wrapped only if package failover sent the attempt to another host.
// RoundTrip returns the context's error if the context ends during a wait, and
// [ErrCircuitOpen] if the breaker admitted no attempt.
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	base := t.Base
	if base == nil {
		var isCycle bool
		if base, isCycle = t.defaultBase.Resolve(t, req); isCycle {
			return base.RoundTrip(req)
		}
	}
	if !t.isPlainGET(req) || !t.isUntracked(req) {
		return t.runCall(base, req, nil)
	}

	// Skip the loop if a plain GET succeeds, the destination has no state and OnEvent is nil.
	sentAt := timeutil.Monotonic()
	resp, err := base.RoundTrip(req)
	if err == nil && resp != nil && resp.StatusCode < 400 && resp.ContentLength < resume.MinSize && t.OnEvent == nil && t.isUntracked(req) {
		return resp, nil
	}
	return t.runCall(base, req, &attempt.Attempt{Req: req, Resp: resp, Err: err, StartedAt: sentAt})
}

// CloseIdleConnections closes those of Base, if it has such a method.
func (t *Transport) CloseIdleConnections() {
	if t.Base == nil {
		t.defaultBase.CloseIdleConnections()
		return
	}
	(&http.Client{Transport: t.Base}).CloseIdleConnections()
}

// isPlainGET reports whether req is an idempotent GET, and no setting affects a successful first attempt.
func (t *Transport) isPlainGET(req *http.Request) bool {
	p, ctx := &t.Policy, req.Context()
	return t.validated.Load() && t.hostSelection.IsUnsupported() && t.Breaker == nil &&
		p.Budget == nil && p.Classify == nil && !p.Pace &&
		p.AttemptTimeout == 0 && p.StallTimeout == 0 && p.HedgeAfter == 0 && p.BufferResponse == 0 &&
		req.Method == http.MethodGet && req.URL != nil && !httpbody.HasContent(req.Body) &&
		ctx.Err() == nil && getOptions(ctx) == nil && idempotency.IsIdempotent(req)
}

func (t *Transport) isUntracked(req *http.Request) bool {
	return t.controller.IsUntracked(req, t.Key, &t.defaultBudget.buckets)
}

// configure sets config to the Transport's settings under policy p.
func (t *Transport) configure(config *admission.Config, p *Policy) {
	config.Key, config.Pace = t.Key, p.Pace
	config.Backoff, config.Budget, config.Breaker = p.backoffConfig(), p.budgetConfig(&t.defaultBudget), t.Breaker.config()
}

// A call is the state of one RoundTrip. It stays on the stack so that a successful
// call does not allocate: no goroutine or stored closure may capture it.
//
// A method that returns a Reason returns "" if the call continues.
type call struct {
	transport *Transport
	base      http.RoundTripper
	policy    *Policy
	options   *options // from the context, or nil
	req       *http.Request
	ctx       context.Context
	startedAt time.Duration // by timeutil.Monotonic; set only if the call has a hook
	ticket    admission.Ticket

	hasGeneratedKey bool // req's idempotency key is new, so no other call has used it

	unsentBody io.ReadCloser            // the request's body, while the call must close it
	body       *httpbody.ReplayableBody // set once that body is wrapped for replay
	snapshot   httpbody.Snapshot        // set instead if that body is in memory

	last            attemptResult
	previous        *attemptResult            // returned if the last attempt is superseded
	attemptedHosts  *route.AttemptedHosts     // set if Base may select hosts
	nextHost        string                    // the replica that is planned for the next attempt
	mayHaveRun      bool                      // the server may have processed an attempt before the last
	stopErr         error                     // why the call stopped, if the last outcome does not show it
	resuming        bool                      // the attempts request the remainder of a download
	matchesDownload func(*http.Response) bool // set while resuming
	returned        bool                      // the caller owns the last outcome
}

// runCall runs a call to completion. first is its first attempt, if RoundTrip has already sent it.
func (t *Transport) runCall(base http.RoundTripper, req *http.Request, first *attempt.Attempt) (_ *http.Response, err error) {
	var c call
	c.transport, c.base, c.req, c.ctx, c.unsentBody = t, base, req, req.Context(), req.Body
	defer c.cleanUp()
	if req.URL == nil {
		return nil, errors.New("httpretry: Request.URL is nil")
	}
	c.options = getOptions(c.ctx)
	if c.policy, err = t.resolvePolicy(c.options); err != nil {
		return nil, err
	}
	if c.policy.IdempotencyKeyHeader != "" {
		c.req = c.policy.withIdempotencyKey(req)
		c.hasGeneratedKey = c.req != req && req.Response == nil
	}
	t.configure(&c.ticket.Config, c.policy)
	if first != nil {
		t.controller.BeginSent(&c.ticket, c.req)
		c.startedAt, c.last.Attempt = first.StartedAt, *first
		c.report(&c.last)
	} else {
		if c.hasHooks() {
			c.startedAt = timeutil.Monotonic()
		}
		t.controller.Begin(&c.ticket, c.req)
	}
	c.finish(c.runLoop())
	c.ticket.End()
	c.makeResumable()
	c.returned = true
	return c.last.Resp, c.last.Err
}

// runLoop sends attempts until one is final, or there is a reason to send no more.
func (c *call) runLoop() Reason {
	for c.last.stop == "" {
		delay, stop := c.decide()
		if stop != "" {
			return stop
		}
		if denial := c.ticket.Acquire(delay, c.notifyWait); denial != admission.Admitted {
			return c.deny(denial)
		}
		req, stop := c.buildRequest()
		if stop != "" {
			return stop
		}
		c.savePreviousAttempt()
		if c.shouldHedge(req) {
			c.sendHedged(req)
			continue
		}
		c.prepareAttempt(&c.last, req)
		c.last.Send(c.base)
		c.report(&c.last)
	}
	return c.last.stop
}

// decide returns the delay before the next attempt, or the reason to send none.
// Idempotency is checked before the limits, so that no setting overrides it.
// The body is checked last, because that can block.
func (c *call) decide() (time.Duration, Reason) {
	switch a := &c.last; {
	case c.ticket.AttemptCount() == 0:
		return 0, ""
	case c.contextErr() != nil:
		return 0, ReasonCanceled
	case !c.isSafeToRetry(a):
		return 0, ReasonUnsafe
	case c.isNestedRetry():
		return 0, ReasonAlreadyRetry
	}
	delay, stop := c.ticket.Backoff().Next(c.last.outcome.Failure)
	switch stop {
	case backoff.AttemptsExhausted:
		return 0, ReasonAttemptsUsed
	case backoff.GracePeriodExpired:
		return 0, ReasonCircuitOpen
	case backoff.TimeExhausted:
		return 0, denialReasons[c.ticket.Expire(c.notifyWait)]
	}
	if c.body.CheckRewind(c.ctx) != nil {
		return 0, c.fail(ReasonBodyGone, nil)
	}
	return delay, ""
}

var denialReasons = [...]Reason{
	admission.Canceled: ReasonCanceled, admission.TimedOut: ReasonOutOfTime, admission.NoToken: ReasonNoCredit,
	admission.QueueFull: ReasonLineFull, admission.CircuitOpen: ReasonCircuitOpen,
}

// deny returns the Reason for a denied attempt.
func (c *call) deny(denial admission.Denial) Reason {
	if denial != admission.CircuitOpen {
		return denialReasons[denial]
	}
	cause, nextProbe := c.ticket.LastBreakerStatus()
	return c.fail(ReasonCircuitOpen, &CircuitOpenError{Host: c.req.URL.Host, Cause: cause, NextProbe: nextProbe})
}

// savePreviousAttempt releases the last attempt's connection, and clears c.last for the next.
func (c *call) savePreviousAttempt() {
	if c.ticket.AttemptCount() == 0 {
		return
	}
	c.releaseConnection()
	c.mayHaveRun = c.mayHaveRun || !c.last.unprocessed || c.last.MayHaveRunEarlierSend()
	c.nextHost = c.last.Selection.NextHost()
	if !c.last.isSuperseded() {
		c.previous = new(c.last)
	}
	c.last = attemptResult{}
}

// prepareAttempt configures a to send req, and counts it.
func (c *call) prepareAttempt(a *attemptResult, req *http.Request) {
	a.Timeout, a.StallTimeout = c.policy.AttemptTimeout, c.policy.StallTimeout
	if c.resuming && a.Timeout == 0 { // it may get the connection that stalled
		a.Timeout = a.StallTimeout
	}
	isIdempotent := c.policy.isIdempotent(req)
	if c.ticket.AttemptCount() > 0 || !c.transport.hostSelection.IsUnsupported() {
		if c.attemptedHosts == nil {
			c.attemptedHosts = &route.AttemptedHosts{}
		}
		a.Selection = &route.Selection{Attempted: c.attemptedHosts, Retryable: isIdempotent && c.canResend(), Planned: c.nextHost}
	}
	permit := c.ticket.Start(a.Timeout > 0)
	if permit.CloseConn {
		req = withConnectionClose(req)
	}
	a.Req, a.TraceDials, a.outcome.Sequence = req, permit.TraceConn, permit.Sequence
	// net/http or Base may resend an idempotent write, and only a trace shows that.
	a.TraceConns = !isIdempotent || (c.hasHooks() || c.policy.hasConfiguredKey(req)) && !isReadOnly(req)
}

// report classifies an attempt, and reports it to the state that calls share.
func (c *call) report(a *attemptResult) {
	c.transport.hostSelection.Observe(a.Selection)
	c.classify(a)
	if !a.isSuperseded() {
		c.previous = nil
	}
	feedback := c.ticket.Report(&a.outcome)
	if feedback.CloseIdleConns {
		(&http.Client{Transport: c.base}).CloseIdleConnections()
	}
	if feedback.BreakerOpened {
		c.emit(EventBreakerOpened, "", 0)
	}
	if feedback.BreakerClosed {
		c.emit(EventBreakerClosed, "", 0)
	}
}

// finish selects the caller's result, and emits the stop event.
func (c *call) finish(stop Reason) {
	if c.previous != nil && c.last.isSuperseded() {
		httpbody.Discard(c.last.Resp)
		c.mayHaveRun = c.mayHaveRun || c.last.isBodyChanged() // the server may have received a prefix, or an earlier send
		c.last = *c.previous
	}
	if stop == ReasonCanceled && c.last.stop != ReasonCanceled { // a canceled attempt keeps its own error
		c.stopErr = c.contextErr()
	}
	c.emit(EventStop, stop, 0)
	if c.stopErr != nil && (stop == ReasonCanceled || c.ticket.AttemptCount() == 0) {
		httpbody.Discard(c.last.Resp)
		c.last.Resp, c.last.Err = nil, c.stopErr
	}
	httpbody.CancelDrain(c.last.Resp)
	c.annotateResponse()
}

// cleanUp closes every body that the caller does not receive, even if a hook panics.
func (c *call) cleanUp() {
	if !c.returned {
		httpbody.Discard(c.last.Resp)
	}
	if c.body != nil {
		c.body.Finish(c.returned && c.last.Resp != nil)
	}
	httpbody.Close(c.unsentBody)
}

// fail records err and returns reason, unless the call has been canceled.
func (c *call) fail(reason Reason, err error) Reason {
	if c.contextErr() != nil {
		return ReasonCanceled
	}
	c.stopErr = err
	return reason
}

// contextErr returns the context's error, even before the context reports it:
// [http.Client.Timeout] closes Request.Cancel from a separate timer.
func (c *call) contextErr() error {
	if err := c.ctx.Err(); err != nil {
		return err
	}
	if deadline, ok := c.ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		return context.DeadlineExceeded
	}
	select {
	case <-c.req.Cancel: //nolint:staticcheck // see the function's comment
		return context.Canceled
	default:
		return nil
	}
}
