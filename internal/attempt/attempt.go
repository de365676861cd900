// Package attempt sends one attempt of a request. It enforces the timeouts by context
// cancellation, runs hedged requests (Dean and Barroso, "The Tail at Scale"), and uses
// httptrace to prove that a request was unprocessed.
//
// Invariants:
//   - The context of an attempt is canceled when its response body ends, and no earlier.
//   - A response that is not handed to the caller is closed.
//   - An attempt is reported as unprocessed only if that holds for every send in it.
package attempt

import (
	"net/http"
	"time"

	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/route"
	"github.com/httpretry/httpretry/internal/timeutil"
)

// An Attempt is one call of Base.RoundTrip: its request, options and result.
type Attempt struct {
	Req *http.Request

	// Options. If none is set, Send only calls Base.RoundTrip.
	Timeout      time.Duration    // until the response headers arrive
	StallTimeout time.Duration    // per write of the request body, and per Read of the response body
	TraceConns   bool             // trace connections, for IsUnprocessed and ConnInfo
	TraceDials   bool             // also trace dials, so that ConnInfo covers a failed handshake
	Selection    *route.Selection // passed to a Base that selects a host

	Resp      *http.Response
	Err       error
	StartedAt time.Duration // a reading of timeutil.Monotonic

	trace *trace
}

// Send sends Req through base, and sets Resp, Err and StartedAt.
func (a *Attempt) Send(base http.RoundTripper) {
	req := a.Req
	if a.Selection != nil {
		req = req.WithContext(route.NewContext(req.Context(), a.Selection))
	}
	var upload *uploadMonitor
	if a.StallTimeout > 0 && httpbody.HasContent(req.Body) {
		upload = &uploadMonitor{timeout: a.StallTimeout}
	}
	if a.TraceConns || a.TraceDials || upload != nil {
		a.trace = newTrace(a, req, base, upload)
		req = &a.trace.req
	}
	a.StartedAt = timeutil.Monotonic()
	if a.Timeout == 0 && a.StallTimeout == 0 {
		a.Resp, a.Err = base.RoundTrip(req)
	} else {
		a.Resp, a.Err = sendWithTimeouts(base, req, a.Timeout, a.StallTimeout, upload)
	}
	if a.trace != nil {
		a.trace.recordReturn(a.Err)
	}
	if req != a.Req && a.Resp != nil && a.Resp.Request == req {
		a.Resp.Request = a.Req // hide the derived request from the caller
	}
	if a.Err != nil && a.Selection.IsRouted() && a.Selection.Host != req.URL.Host {
		a.Err = &route.Error{Host: a.Selection.Host, Err: a.Err}
	}
}

// Elapsed returns the time since Send started, or 0 if Send was not called.
func (a *Attempt) Elapsed() time.Duration {
	if a.StartedAt == 0 {
		return 0
	}
	return timeutil.Monotonic() - a.StartedAt
}

// IsRedirected reports whether Resp belongs to a redirect that Base followed.
func (a *Attempt) IsRedirected() bool {
	final := a.Resp.Request
	return final != nil && (final.Response != a.Req.Response && final.Response != nil ||
		final.Method != a.Req.Method && final.Method != "")
}
