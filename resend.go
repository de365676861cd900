package httpretry

import (
	"net/http"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/attempt"
	"github.com/httpretry/httpretry/internal/header"
	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/idempotency"
	"github.com/httpretry/httpretry/internal/neterr"
	"github.com/httpretry/httpretry/internal/resume"
)

// This file has the two ways to send a read again before an attempt has failed or after
// the call has returned: hedged requests and resumed downloads.

// minResumeProgress is the number of bytes that a resume must deliver for the next one's token to be refunded.
const minResumeProgress = 64 << 10

// canResend reports whether neither the body nor the settings limit the call to one attempt.
func (c *call) canResend() bool {
	return c.body == nil && c.policy.MaxAttempts != 1 && !c.isNestedRetry()
}

func (c *call) isResendableRead() bool {
	return c.canResend() && idempotency.IsReadOnly(c.req.Method) && c.policy.isIdempotent(c.req)
}

func (c *call) shouldHedge(req *http.Request) bool {
	return c.policy.HedgeAfter > 0 && c.ticket.AttemptCount() == 0 && c.isResendableRead() && header.Get(req.Header, "Upgrade") == ""
}

// sendHedged sends req, and a second copy after Policy.HedgeAfter. It sets c.last
// to the first final response below 500, or to the preferable of two failures.
func (c *call) sendHedged(req *http.Request) {
	acquireToken, refundToken := c.ticket.HedgeFuncs()
	race := attempt.NewRace(c.ctx, c.policy.HedgeAfter, acquireToken, refundToken)
	defer race.Close()
	var attempts [2]attemptResult
	startAttempt := func(req *http.Request) {
		index := c.ticket.AttemptCount()
		c.prepareAttempt(&attempts[index], req)
		race.Start(index, attempts[index].Attempt, c.base)
	}

	var other attemptResult
	defer func() { httpbody.Discard(other.Resp) }()
	startAttempt(req)
	for race.IsRunning() {
		completed, index := race.Next()
		if completed == nil { // the hedge is due
			hedge, stop := c.buildRequest()
			c.stopErr = nil // the call continues without a hedge
			if stop == "" {
				c.mayHaveRun = true // c.last describes only one of the two attempts
				c.emit(EventHedge, "", 0)
				startAttempt(hedge)
			} else {
				refundToken()
			}
			continue
		}
		other, c.last = c.last, attempts[index]
		c.last.Attempt = *completed
		c.report(&c.last)
		if c.last.Err == nil && c.last.stop != "" && c.last.statusCode() < 500 {
			return
		}
		if other.isPreferredTo(&c.last) {
			other, c.last = c.last, other
		}
		if race.IsRunning() {
			httpbody.DrainAsync(c.ctx, c.last.Resp) // the other attempt may need the connection
		}
	}
}

// isPreferredTo prefers a response to an error, then a final response, then the longer Retry-After.
func (a *attemptResult) isPreferredTo(other *attemptResult) bool {
	return a.Resp != nil && (other.Resp == nil || other.stop == "" && (a.stop != "" || a.outcome.RetryAfter > other.outcome.RetryAfter))
}

// makeResumable wraps the body of a large download, so that a read error triggers a range request.
func (c *call) makeResumable() {
	resp := c.last.Resp
	if resp == nil || resp.ContentLength < resume.MinSize || c.policy.DisableResume {
		return
	}
	if getMethod(c.req) == http.MethodGet && c.isResendableRead() {
		resume.Wrap(c.req, resp, new(*c).resumeDownload)
	}
}

// resumeDownload is a [resume.FetchFunc]. It treats the read error as a failed attempt, and reenters the retry loop.
func (c *call) resumeDownload(interruption resume.Interruption) (*http.Response, error) {
	c.req, c.ctx, c.returned = interruption.Request, interruption.Request.Context(), false
	fault := neterr.Classify(interruption.Err)
	if !fault.Transient || c.contextErr() != nil {
		return nil, interruption.Err
	}
	defer c.cleanUp()
	if interruption.Progress > 0 || !c.resuming { // progress renews the limits, so only the budget bounds a series of short resumes
		c.ticket.RenewLimits(c.resuming && interruption.Progress < minResumeProgress)
	}
	c.ticket.Resume(c.req)
	c.resuming, c.matchesDownload, c.attemptedHosts = true, interruption.Matches, nil
	c.last = attemptResult{Req: c.req, Err: interruption.Err, Selection: c.last.Selection.ForResume(), outcome: admission.Outcome{Cause: fault.Cause}}

	stop := c.runLoop()
	if stop == ReasonSucceeded && (c.last.Resp == nil || !interruption.Matches(c.last.Resp)) {
		stop = c.fail(ReasonNotRetryable, resume.ErrRangeMismatch)
	}
	c.finish(stop)
	switch stop {
	case ReasonSucceeded:
		c.returned = true
		return c.last.Resp, nil
	case ReasonCanceled:
		return nil, c.last.Err
	}
	return nil, interruption.Err
}
