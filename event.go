package httpretry

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/idempotency"
	"github.com/httpretry/httpretry/internal/timeutil"
)

// An Event reports a step of a call to [Transport.OnEvent] and [WithEvents].
// Apart from Err, it contains no header value and no part of the URL but the host.
type Event struct {
	Kind EventKind

	Method string
	Host   string // of the last attempt, with the port if the URL has one

	// Attempt is the number of attempts sent so far.
	Attempt int

	// Wait is the backoff or Retry-After before a retry or a resume. For the other
	// waits it is an upper bound. For EventStop it is the total of all waits.
	Wait time.Duration

	// Elapsed is the time since the call started, including attempts.
	Elapsed time.Duration

	// Held and Queued are set for EventStop. Held is the part of Wait spent on the
	// breaker, the budget and the rate limit queue. Queued is that queue's part of Held.
	Held, Queued time.Duration

	// Status is the status code of the last attempt, or 0 if it got no response.
	Status int

	// Cause names the last attempt's failure, if any, from a small set of values that
	// are safe to log: a status such as "503", or a phrase such as "connection refused".
	// If the breaker blocks or rejects a first attempt, it is the destination's last failure.
	Cause string

	// Reason is set for EventStop.
	Reason Reason

	// Limit is set for EventStop if a limit ended the call, and names the one to change:
	// "MaxAttempts", "MaxWait", "RateLimitWait", "Budget", "Breaker" or "Deadline".
	// It is empty for ReasonLineFull, because no setting changes that queue's capacity.
	Limit string

	// RetryAfter is the delay that the last response requested, if its outcome was retryable.
	RetryAfter time.Duration

	// OutcomeUnknown is set for EventStop if the request is not read-only, the server
	// may have processed it, and the call ended without a definitive response. The
	// caller must then reconcile, or repeat the request with the same idempotency key.
	//
	// A 2xx or a 303 is definitive. Another status below 500 is definitive unless it is
	// retryable, is a 409 to a request with the caller's own key, or follows an attempt that
	// may have been processed.
	//
	// Each redirect that [http.Client] follows is a separate call with its own EventStop. [Do] combines them.
	OutcomeUnknown bool

	// MayHaveRun is set for EventStop if the request is not read-only, and the
	// server may have processed an attempt before the last. That attempt may
	// then be the cause of a 404 to a DELETE.
	MayHaveRun bool

	// Err is the error that stopped the call, such as that of GetBody or
	// Policy.BeforeRetry, or else the last attempt's. Its text comes from
	// other packages, and may contain a URL.
	Err error
}

// An EventKind is the kind of an [Event].
type EventKind string

// The kinds of event. A wait is reported when it starts.
const (
	EventRetry         EventKind = "retry"           // a retry is scheduled after a backoff or Retry-After
	EventResume        EventKind = "resume"          // the same, for the remainder of a truncated download
	EventBreakerWait   EventKind = "breaker_wait"    // the call waits in the breaker's queue
	EventBudgetWait    EventKind = "budget_wait"     // the call waits for a retry token
	EventRateLimitWait EventKind = "rate_limit_wait" // the call waits in a rate limit's queue
	EventHedge         EventKind = "hedge"           // a hedged attempt is being sent
	EventStop          EventKind = "stop"            // a call or a resume has ended; not emitted if a setting or Request.URL is invalid
	EventBreakerOpened EventKind = "breaker_opened"  // the destination's breaker has opened
	EventBreakerClosed EventKind = "breaker_closed"  // the destination's breaker has closed
)

// A Reason is why a call sent no more attempts.
type Reason string

// The reasons to stop.
const (
	ReasonSucceeded    Reason = "succeeded"     // a status below 400
	ReasonNotRetryable Reason = "not_retryable" // a permanent status or error
	ReasonVetoed       Reason = "vetoed"        // X-Should-Retry or Stripe-Should-Retry is false
	ReasonUnsafe       Reason = "unsafe"        // the request is not idempotent, and may have been processed
	ReasonBodyGone     Reason = "body_gone"     // the request body failed, or cannot be replayed
	ReasonAlreadyRetry Reason = "already_retry" // the request is a retry of an outer layer
	ReasonAttemptsUsed Reason = "attempts_used" // see Policy.MaxAttempts
	ReasonOutOfTime    Reason = "out_of_time"   // the wait would exceed MaxWait, RateLimitWait or the deadline
	ReasonNoCredit     Reason = "no_credit"     // the retry budget has no token
	ReasonLineFull     Reason = "line_full"     // the rate limit's queue is full
	ReasonCircuitOpen  Reason = "circuit_open"  // the breaker rejected the attempt, or was open when the time expired
	ReasonHookFailed   Reason = "hook_failed"   // Policy.BeforeRetry returned an error
	ReasonCanceled     Reason = "canceled"      // the context was canceled, or its deadline expired
)

// WithEvents returns a context whose requests also report their events to
// observe. A call's EventStop has its number of attempts and the reason why it
// ended. observe runs on the goroutine of each request that uses the context.
func WithEvents(ctx context.Context, observe func(Event)) context.Context {
	if observe == nil {
		return ctx
	}
	return withOptions(ctx, options{observers: []func(Event){observe}})
}

var waitEventKinds = [...]EventKind{
	backoff.DelayWait: EventRetry, backoff.BudgetWait: EventBudgetWait, backoff.BreakerWait: EventBreakerWait, backoff.QueueWait: EventRateLimitWait,
}

// notifyWait is an [admission.NotifyFunc]. It also releases the last response's connection for the duration of the wait.
func (c *call) notifyWait(wait backoff.WaitKind, duration time.Duration) {
	if duration > 0 {
		httpbody.DrainAsync(c.ctx, c.last.Resp)
	}
	kind := waitEventKinds[wait]
	if kind == EventRetry && c.resuming {
		kind = EventResume
	}
	c.emit(kind, "", duration)
}

func (c *call) hasHooks() bool { return c.transport.OnEvent != nil || c.options != nil }

// emit passes an event to the hooks. No lock is held.
func (c *call) emit(kind EventKind, reason Reason, wait time.Duration) {
	if !c.hasHooks() {
		return
	}
	e := Event{
		Kind: kind, Reason: reason, Wait: wait, Method: getMethod(c.req), Host: c.lastHost(), Elapsed: timeutil.Monotonic() - c.startedAt,
		Attempt: c.ticket.AttemptCount(), Status: c.last.statusCode(), Cause: c.last.outcome.Cause, Err: c.last.Err,
		RetryAfter: c.last.requestedDelay,
		MayHaveRun: kind == EventStop && c.mayHaveRun && !idempotency.IsReadOnly(c.req.Method),
	}
	if kind == EventStop {
		e.Limit, e.OutcomeUnknown = c.getLimit(reason), c.isOutcomeUnknown()
	}
	if e.Attempt == 0 {
		e.Cause, _ = c.ticket.LastBreakerStatus()
	}
	if state := c.ticket.Backoff(); kind == EventStop && state != nil {
		e.Queued = state.Waited(backoff.QueueWait)
		e.Held = e.Queued + state.Waited(backoff.BreakerWait) + state.Waited(backoff.BudgetWait)
		e.Wait = e.Held + state.Waited(backoff.DelayWait)
	}
	if c.stopErr != nil {
		e.Err = c.stopErr
	}
	if c.transport.OnEvent != nil {
		c.transport.OnEvent(c.ctx, e)
	}
	if c.options != nil {
		for _, observe := range c.options.observers {
			observe(e)
		}
	}
}

// getLimit returns [Event.Limit] for a call that stops for reason.
func (c *call) getLimit(reason Reason) string {
	switch reason {
	case ReasonAttemptsUsed:
		return "MaxAttempts"
	case ReasonNoCredit:
		return "Budget"
	case ReasonCanceled:
		if errors.Is(c.contextErr(), context.DeadlineExceeded) {
			return "Deadline"
		}
	case ReasonOutOfTime, ReasonCircuitOpen:
		return timeLimitNames[c.ticket.ExpiredLimit()]
	}
	return ""
}

var timeLimitNames = [...]string{
	backoff.NoTimeLimit: "Breaker", backoff.MaxWaitLimit: "MaxWait", backoff.RateLimitWaitLimit: "RateLimitWait", backoff.DeadlineLimit: "Deadline",
}

// lastHost returns the host that the last attempt was sent to.
func (c *call) lastHost() string {
	switch {
	case c.last.Selection.IsRouted():
		return c.last.Selection.Host
	case c.last.Req != nil:
		return c.last.Req.URL.Host
	}
	return cmp.Or(c.attemptedHosts.Latest(), c.req.URL.Host)
}
