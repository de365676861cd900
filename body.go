package httpretry

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"uuid"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/header"
	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/retryheader"
)

const defaultMaxBodyCopy = 64 << 10

// hasInMemoryBody reports whether http.NewRequest made req's body from a buffer or a
// string. Such a body cannot fail or block, so it needs only a [httpbody.Snapshot] and
// no wrapper. That avoids allocations, and lets net/http write the body together with
// the headers.
//
// Any other body is wrapped in a [httpbody.ReplayableBody]: its GetBody may rewind
// one shared reader, as openai-go's does.
func hasInMemoryBody(req *http.Request) bool {
	if req.GetBody == nil || reflect.TypeOf(req.Body) != inMemoryBodyType {
		return false
	}
	return slices.Contains(inMemoryGetBodyFuncs[:], reflect.ValueOf(req.GetBody).Pointer())
}

var inMemoryBodyType, inMemoryGetBodyFuncs = func() (bodyType reflect.Type, funcs [3]uintptr) {
	for i, body := range []io.Reader{bytes.NewReader([]byte{0}), bytes.NewBufferString("0"), strings.NewReader("0")} {
		req, _ := http.NewRequest(http.MethodPut, "", body)
		bodyType, funcs[i] = reflect.TypeOf(req.Body), reflect.ValueOf(req.GetBody).Pointer()
	}
	return bodyType, funcs
}()

// bodyCopyLimit returns how many bytes of req's body may be buffered for replay.
func (p *Policy) bodyCopyLimit(req *http.Request) int64 {
	limit := cmp.Or(p.MaxBodyCopy, defaultMaxBodyCopy)
	if p.MaxAttempts == 1 || limit < 0 || req.ContentLength > limit {
		return 0
	}
	return limit
}

// buildRequest returns the request for the next attempt. A first attempt uses
// the caller's own request unless its body or header has to change.
func (c *call) buildRequest() (*http.Request, Reason) {
	state := c.ticket.Backoff()
	if c.ctx.Err() != nil || state != nil && c.contextErr() != nil {
		return nil, ReasonCanceled
	}
	req, retryNumber := c.req, c.ticket.AttemptCount()
	isRetry := retryNumber > 0
	if !isRetry && c.inheritsRetry() {
		retryNumber = 1
	}
	runHook := c.policy.BeforeRetry != nil && (isRetry || state != nil && state.IsDelayed())
	if retryNumber > 0 || runHook {
		req = withRetryNumber(req, c.transport.AttemptHeader, retryNumber)
	}
	if !isRetry && httpbody.HasContent(req.Body) && (!hasInMemoryBody(req) || !c.snapshot.Capture(req)) {
		var body io.ReadCloser
		c.body, body = httpbody.NewReplayableBody(c.ctx, req, c.policy.bodyCopyLimit(req))
		c.unsentBody = nil
		if !runHook {
			return withBody(req, body, c.body), ""
		}
	}
	if runHook {
		return c.runBeforeRetry(req)
	}
	if isRetry {
		return c.withRewoundBody(req)
	}
	c.unsentBody = nil
	return req, ""
}

// runBeforeRetry returns req, which must be a copy, as modified by Policy.BeforeRetry.
func (c *call) runBeforeRetry(req *http.Request) (*http.Request, Reason) {
	// The hook gets a separate reader, so that it cannot consume the attempt's body.
	req, stop := c.withRewoundBody(req)
	if stop != "" {
		return nil, stop
	}
	defer httpbody.Close(req.Body)
	req.URL = req.URL.Clone()
	err := c.policy.BeforeRetry(req)
	if err == nil && req.URL == nil {
		err = errors.New("httpretry: Policy.BeforeRetry set Request.URL to nil")
	}
	if err != nil {
		return nil, c.fail(ReasonHookFailed, err)
	}
	out := *req
	out.Body, out.ContentLength, out.GetBody = c.req.Body, c.req.ContentLength, c.req.GetBody
	return c.withRewoundBody(&out)
}

// withRewoundBody returns req, which must be a copy, with a body that starts at the first byte.
func (c *call) withRewoundBody(req *http.Request) (*http.Request, Reason) {
	var body io.ReadCloser
	var err error
	switch {
	case c.body != nil:
		if c.body.IsSendfileActive() {
			c.releaseConnection()
		}
		body, err = c.body.Rewind(c.ctx)
	case httpbody.HasContent(c.req.Body):
		body, err = c.snapshot.GetBody()
		req.GetBody = c.snapshot.GetBody
	default:
		return req, "" // nil or http.NoBody, which differ on the wire
	}
	if err != nil {
		return nil, c.fail(ReasonBodyGone, err)
	}
	return withBody(req, body, c.body), ""
}

// releaseConnection closes the last response, whose connection the retry may need.
// It buffers as much of the response's body as arrives in time.
func (c *call) releaseConnection() {
	state := c.ticket.Backoff()
	timeout := min(httpbody.StallTimeout, state.Remaining(backoff.FailureTime)/2, state.UntilDeadline()/2)
	httpbody.DrainAndClose(c.ctx, c.last.Resp, max(time.Millisecond, timeout))
}

// The functions below make shallow copies, because Request.Clone would lose
// trailers that are set while the body is read.

// withBody returns req with another body. replayable is the source of that body, or nil.
func withBody(req *http.Request, body io.ReadCloser, replayable *httpbody.ReplayableBody) *http.Request {
	out := *req
	out.Body = body
	// GetBody is never added, because net/http would use it for resends that the loop cannot see.
	if replayable != nil && req.GetBody != nil {
		out.GetBody = replayable.GetBody
	}
	return &out
}

// withRetryNumber returns req with a copy of its header, which has the attempt header unless retryNumber is 0.
func withRetryNumber(req *http.Request, attemptHeader string, retryNumber int) *http.Request {
	out := withClonedHeader(req)
	if retryNumber > 0 && attemptHeader != NoAttemptHeader {
		header.Set(out.Header, cmp.Or(attemptHeader, retryheader.DefaultName), strconv.Itoa(retryNumber))
	}
	return out
}

// withIdempotencyKey returns req with a key in Policy.IdempotencyKeyHeader, if it is a POST or PATCH without one.
func (p *Policy) withIdempotencyKey(req *http.Request) *http.Request {
	if req.Method != http.MethodPost && req.Method != http.MethodPatch || p.hasIdempotencyKey(req) {
		return req
	}
	var key string
	if redirect := req.Response; redirect != nil && redirect.Request != nil { // an attempt before the redirect may have been processed
		key = header.Get(redirect.Request.Header, p.IdempotencyKeyHeader)
	}
	out := withClonedHeader(req)
	header.Set(out.Header, p.IdempotencyKeyHeader, cmp.Or(key, uuid.NewV4().String()))
	return out
}

func withClonedHeader(req *http.Request) *http.Request {
	out := *req
	out.Header = req.Header.Clone()
	if out.Header == nil {
		out.Header = http.Header{}
	}
	return &out
}

// withConnectionClose returns req with Close set, so that its connection is not reused.
func withConnectionClose(req *http.Request) *http.Request {
	out := *req
	out.Close = req.Close || header.Get(req.Header, "Upgrade") == "" // "Connection: close" would break an upgrade
	return &out
}

func getMethod(req *http.Request) string { return cmp.Or(req.Method, http.MethodGet) }
