package httpretry

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/attempt"
	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/header"
	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/idempotency"
	"github.com/httpretry/httpretry/internal/neterr"
	"github.com/httpretry/httpretry/internal/retryheader"
)

// A Verdict is the result of [Policy.Classify] for an attempt.
type Verdict int

// The verdicts. A retry is still subject to the call's limits, the budget and the breaker.
const (
	VerdictDefault   Verdict = iota // use the built-in classification
	VerdictStop                     // return this outcome
	VerdictRetry                    // retry if the request is idempotent or was not processed
	VerdictRateLimit                // treat this response as a 429, so that any request is retried; for an error, VerdictRetry
	VerdictRepeat                   // retry, and declare the request idempotent
)

// An attemptResult is an attempt and its classification.
type attemptResult struct {
	attempt.Attempt
	outcome admission.Outcome
	stop    Reason // empty if the outcome is retryable

	requestedDelay time.Duration // the response's Retry-After, even if the call ignores it

	unprocessed        bool // there is proof that the server did not process it; see isIdempotent
	declaredIdempotent bool // Classify returned VerdictRepeat
}

func (a *attemptResult) statusCode() int {
	if a.Resp == nil {
		return 0
	}
	return a.Resp.StatusCode
}

// isRejectedByBase reports whether the circuit breaker of a nested Transport rejected the attempt.
func (a *attemptResult) isRejectedByBase() bool {
	return a.Err != nil && errors.Is(a.Err, ErrCircuitOpen)
}

// isBodyChanged reports whether the attempt was aborted because its body failed verification.
func (a *attemptResult) isBodyChanged() bool {
	return a.Err != nil && errors.Is(a.Err, httpbody.ErrBodyChanged)
}

// isSuperseded reports whether the caller gets the previous attempt's result instead of a's, if there is one.
func (a *attemptResult) isSuperseded() bool {
	return a.isRejectedByBase() || a.isBodyChanged() || a.Selection.IsSuperseded()
}

// mayHaveRunKey marks the context of Response.Request if the server may have processed an earlier send.
type mayHaveRunKey struct{}

// describesOnlySend reports whether a.Resp follows neither a redirect within Base, nor
// an attempt of a nested Transport that may have been processed.
func (a *attemptResult) describesOnlySend() bool {
	return !a.IsRedirected() && (a.Resp.Request == nil || a.Resp.Request.Context().Value(mayHaveRunKey{}) == nil)
}

// annotateResponse sets Response.Request of a write for the layers above. A redirect takes
// its idempotency key from there. An outer Transport must not treat a 429 as proof that
// the request was unprocessed if an earlier send may have been: its retry would get a new key.
func (c *call) annotateResponse() {
	a := &c.last
	if a.Resp == nil {
		return
	}
	if a.Resp.Request == nil && c.policy.hasConfiguredKey(a.Req) {
		a.Resp.Request = a.Req
	}
	if a.Resp.StatusCode >= 400 && (c.mayHaveRun || a.MayHaveRunEarlierSend()) && !isReadOnly(c.req) {
		sent := cmp.Or(a.Resp.Request, a.Req)
		a.Resp.Request = sent.WithContext(context.WithValue(sent.Context(), mayHaveRunKey{}, true))
	}
}

// classify sets the classification of a completed attempt.
func (c *call) classify(a *attemptResult) {
	p, o := c.policy, &a.outcome
	o.Status, o.SentAt = a.statusCode(), a.StartedAt
	if a.Err == nil && o.Status < 400 { // including a nil response, which http.Client reports
		a.stop, o.Class = ReasonSucceeded, admission.Healthy
		if p.Classify == nil && p.BufferResponse == 0 && !p.Pace && !a.Selection.IsRouted() {
			return
		}
	}
	o.Latency = a.Elapsed()
	switch {
	case a.Err != nil:
		p.classifyError(a, c.contextErr(), c.body.HasFailed())
	case o.Status >= 400:
		p.classifyStatus(a, c.mayHaveRun && p.hasIdempotencyKey(a.Req) || p.hasConfiguredKey(a.Req) && a.MayHaveRunEarlierSend())
	}
	if p.BufferResponse > 0 && a.Resp != nil && a.stop != "" && !c.resuming {
		c.bufferResponse(a)
	}
	if a.Selection.IsRouted() {
		c.classifyRouted(a)
	}
	resp := a.Resp
	if p.Classify != nil && a.stop != ReasonCanceled {
		resp = httpbody.Peek(c.ctx, a.Resp)
		a.applyVerdict(p.Classify(a.Req, resp, a.Err))
	}
	if a.stop == "" && resp != nil {
		c.applyRetryAfter(a, resp.Header)
	}
	if p.Pace && a.Resp != nil && o.Class == admission.Healthy {
		o.QuotaResetDelay = parseQuotaResetDelay(a.Resp.Header, p.maxUpperBound())
	}
	if o.Class.IsFailure() {
		o.RemoteAddr, o.IdleSince = a.ConnInfo()
	}
	o.Retryable, o.TimedOut = a.stop == "", o.Cause == neterr.Timeout
	o.MayBeOverload = o.Status == http.StatusServiceUnavailable || o.Class == admission.ResponseTimeout
	if a.Selection.IsRouted() {
		c.planFailover(a)
	}
}

// classifyStatus classifies a status of 400 or more. keyInUse means that the server
// may have received an earlier attempt with the same idempotency key.
func (p *Policy) classifyStatus(a *attemptResult, keyInUse bool) {
	o, status := &a.outcome, a.Resp.StatusCode
	hasShouldRetry := func(value string) bool {
		return header.HasToken(a.Resp.Header, "X-Should-Retry", value) || header.HasToken(a.Resp.Header, "Stripe-Should-Retry", value)
	}
	o.Cause = strconv.Itoa(status)
	vetoed, requested := hasShouldRetry("false"), hasShouldRetry("true")
	a.unprocessed = (status == http.StatusTooManyRequests && idempotency.IsThrottleUnprocessed(a.Req) || requested && !vetoed) && a.describesOnlySend()
	switch {
	case vetoed:
		a.markFinal(ReasonVetoed)
	case slices.Contains(p.NeverRetry, status):
		a.markFinal(ReasonNotRetryable)
	case status == http.StatusTooManyRequests:
		o.Kind = backoff.Throttled
	case status == http.StatusConflict && keyInUse: // draft-ietf-httpapi-idempotency-key-header
		o.Kind, o.Class = backoff.InProgress, admission.Healthy
	case requested, isTransientStatus(status), slices.Contains(p.AlsoRetry, status):
		a.markRetryableStatus()
	default:
		a.markFinal(ReasonNotRetryable)
	}
}

func isTransientStatus(status int) bool {
	switch status {
	case 501, 505, 506, 508, 510, 511, 525, 526: // a retry would get the same response
		return false
	}
	return status >= 500 && status <= 599
}

func (a *attemptResult) markFinal(reason Reason) {
	a.stop = reason
	if a.Resp != nil && a.Resp.StatusCode != http.StatusTooManyRequests {
		a.outcome.Class = admission.Healthy
	}
}

// markRetryableStatus sets the kind and the class of a response that is to be retried.
func (a *attemptResult) markRetryableStatus() {
	o := &a.outcome
	o.Kind = backoff.Transient
	switch {
	case o.Status == http.StatusInternalServerError:
		o.Kind, o.Class = backoff.ServerError, admission.ServerError
	case o.Status == http.StatusGatewayTimeout:
		o.Class = admission.ResponseTimeout
	case o.Status > 500:
		o.Class = admission.Unavailable
	case o.Status != http.StatusTooManyRequests:
		o.Class = admission.Healthy
	}
}

// classifyError classifies an attempt without a response. It needs contextErr because
// dial and header timeouts also match context.DeadlineExceeded.
func (p *Policy) classifyError(a *attemptResult, contextErr error, bodyFailed bool) {
	o, fault := &a.outcome, neterr.Classify(a.Err)
	o.Cause, a.unprocessed = fault.Cause, a.IsUnprocessed(fault.Unprocessed, fault.Rejected)
	o.Unsent = a.unprocessed || fault.Unprocessed
	switch {
	case errors.Is(contextErr, context.DeadlineExceeded):
		a.stop, o.Cause, o.Class = ReasonCanceled, neterr.Timeout, admission.DeadlineExceeded
		if fault.Unprocessed && fault.HostSpecific && !bodyFailed {
			o.Class = admission.Unavailable
		}
	case contextErr != nil:
		a.stop, o.Cause = ReasonCanceled, "canceled"
	case bodyFailed: // even if the body's error resembles a network error
		a.stop, o.Cause, a.unprocessed, o.Unsent = ReasonBodyGone, "request body failed", false, false
	case a.isRejectedByBase():
		a.stop, o.Cause = ReasonCircuitOpen, "circuit open"
	case !fault.Transient && (fault != neterr.NoSuchHost || p.MaxWait == 0 || p.failsOnUnknownHost):
		a.stop = ReasonNotRetryable
	case fault.HostSpecific && fault.Cause == neterr.Timeout && !o.Unsent:
		o.Class = admission.ResponseTimeout
	case fault.HostSpecific:
		o.Class = admission.Unavailable
	}
}

// applyRetryAfter sets the delay that a retryable response requests. If that exceeds the
// call's limits, it is ignored on a 5xx other than 503: the RFCs define Retry-After for no
// other 5xx, and Cloudflare attaches a constant to its own.
func (c *call) applyRetryAfter(a *attemptResult, h http.Header) {
	o := &a.outcome
	isThrottled, limit := o.Kind == backoff.Throttled, c.ticket.MaxRetryAfter(o.Latency)
	a.requestedDelay = retryAfter(h, isThrottled, min(limit, c.policy.maxUpperBound()))
	if a.requestedDelay <= limit || isThrottled || o.Status < 500 || o.Status == http.StatusServiceUnavailable {
		o.RetryAfter = a.requestedDelay
	}
}

// bufferResponse applies Policy.BufferResponse to a final response. If its body is
// truncated and there is no retry, the caller receives the truncated body.
func (c *call) bufferResponse(a *attemptResult) {
	err := httpbody.Buffer(c.ctx, a.Resp, c.policy.BufferResponse)
	if err == nil || a.stop == ReasonVetoed || c.contextErr() != nil {
		return
	}
	if fault := neterr.Classify(err); fault.Transient {
		o := &a.outcome
		a.stop, a.unprocessed = "", false
		o.Kind, o.Class, o.Cause, o.Latency = backoff.Transient, admission.Unavailable, fault.Cause, a.Elapsed()
	}
}

func (a *attemptResult) applyVerdict(v Verdict) {
	switch o := &a.outcome; v {
	case VerdictStop:
		a.markFinal(cmp.Or(a.stop, ReasonNotRetryable))
	case VerdictRetry, VerdictRepeat, VerdictRateLimit:
		a.stop, a.declaredIdempotent = "", v == VerdictRepeat
		if a.Resp == nil {
			return
		}
		o.Cause = strconv.Itoa(o.Status)
		if v == VerdictRateLimit {
			o.Kind, o.Class, a.unprocessed = backoff.Throttled, admission.Neutral, a.describesOnlySend()
		} else {
			a.markRetryableStatus()
		}
	}
}

// classifyRouted makes a result retryable if it is final for only one of several replicas:
// a permanent error such as an invalid certificate, other content in response
// to a resume, or a redirect to a failing replica.
func (c *call) classifyRouted(a *attemptResult) {
	o := &a.outcome
	switch {
	case a.Selection.RedirectsToFailingHost:
		a.stop, a.unprocessed, o.Class, o.Cause = "", !a.IsRedirected(), admission.Neutral, strconv.Itoa(o.Status)
	case a.Err != nil && a.stop == ReasonNotRetryable, a.Resp != nil && a.stop != "" && c.matchesDownload != nil && !c.matchesDownload(a.Resp):
		if a.Selection.Exclude() {
			a.stop, o.Class = "", admission.Neutral
		}
	}
}

// planFailover selects the replica for the retry, and makes the outcome describe that replica.
func (c *call) planFailover(a *attemptResult) {
	switch o := &a.outcome; {
	case o.Retryable && c.isSafeToRetry(a):
		a.Selection.PlanRetry(a.Req, o, c.ticket.InitBackoff(o.Latency))
	case o.Class != admission.Healthy && a.Selection.HasHealthyUntried(a.Req): // the destination is available
		o.Kind, o.Class = backoff.Rerouted, admission.Neutral
	}
}

func (c *call) isSafeToRetry(a *attemptResult) bool {
	return a.unprocessed || a.declaredIdempotent || c.policy.isIdempotent(a.Req)
}

// isIdempotent reports whether req may be retried even if the server processed it.
//
// Any other request is retried only with proof that it was not processed.
// The only accepted proofs are these:
//
//   - The attempt requested a connection and never got one (httptrace's GetConn
//     without GotConn). This covers every send within the attempt.
//   - Base reports nothing to httptrace, and its error comes from a dial, a DNS
//     lookup or a TLS handshake timeout, all of which precede the request.
//   - The server rejected the stream, and no other send can have preceded it:
//     REFUSED_STREAM or a GOAWAY with a lower stream ID (RFC 9113 8.7), or
//     H3_REQUEST_REJECTED (RFC 9114 4.1.1). A connection that net/http found closed
//     before it wrote the request counts in the same way.
//   - Base is an [http.Transport], directly or under package failover, and either no
//     send wrote its headers, or the last send is unprocessed by one of these proofs
//     and net/http resends such a request only if it was unprocessed.
//   - The response to this request, not to a redirect of it, has X-Should-Retry or
//     Stripe-Should-Retry: true, or is a 429 (RFC 6585 4) other than a Connect RPC's.
//     If Base is another Transport, none of its earlier attempts may have been processed.
//   - Policy.Classify returns [VerdictRateLimit] for such a response.
//   - Under package failover, such a response redirects the same method and URI to a
//     failing replica. [http.Client] would resend the request too.
//
// A 503 is not proof, with or without Retry-After: Varnish and nginx send one
// when a backend crashes after processing the request.
func (p *Policy) isIdempotent(req *http.Request) bool {
	var byMethod bool
	switch req.Method {
	case http.MethodPost:
		byMethod = p.SafePOST
	case http.MethodPut, http.MethodDelete:
		byMethod = !p.UnsafePUT && idempotency.IsIdempotent(req)
	default:
		byMethod = isReadOnly(req)
	}
	return byMethod || idempotency.IsDeclared(req.Header) || p.hasConfiguredKey(req)
}

// hasIdempotencyKey reports whether req sends a key, in a well-known header or in IdempotencyKeyHeader.
func (p *Policy) hasIdempotencyKey(req *http.Request) bool {
	return idempotency.HasKey(req.Header) || p.hasConfiguredKey(req)
}

func (p *Policy) hasConfiguredKey(req *http.Request) bool {
	return p.IdempotencyKeyHeader != "" && header.Get(req.Header, p.IdempotencyKeyHeader) != ""
}

// isOutcomeUnknown implements [Event.OutcomeUnknown].
func (c *call) isOutcomeUnknown() bool {
	a, status := &c.last, c.last.statusCode()
	earlierMayHaveRun := c.mayHaveRun || a.MayHaveRunEarlierSend()
	switch isFinal := a.Resp != nil && a.stop != ""; {
	case c.ticket.AttemptCount() == 0, a.unprocessed && !earlierMayHaveRun:
		return false
	case isFinal && (status < 300 || status == http.StatusSeeOther):
		return false
	case status == http.StatusConflict && !c.hasGeneratedKey && c.policy.hasIdempotencyKey(a.Req):
		// Another request with this key may be in progress.
	case isFinal && status < 500 && !earlierMayHaveRun && a.describesOnlySend(): // an error status describes only its own attempt
		return false
	}
	return !isReadOnly(c.req)
}

// isReadOnly reports whether req has no side effects.
func isReadOnly(req *http.Request) bool {
	return idempotency.IsReadOnly(req.Method) && idempotency.IsIdempotent(req)
}

// isNestedRetry reports whether the request is a retry of an outer layer. Such a request
// gets one attempt, so that the attempts of the layers add instead of multiplying.
func (c *call) isNestedRetry() bool {
	return retryheader.IsRetry(c.req.Header) || retryheader.HasRetryCount(c.req.Header, c.transport.AttemptHeader) || c.inheritsRetry()
}

// inheritsRetry reports whether package retrychain is serving a retry. That package
// always sets options too, so other calls need no second context lookup.
func (c *call) inheritsRetry() bool { return c.options != nil && retryheader.IsInherited(c.ctx) }
