package httpbody

import (
	"context"
	"math"
	"net/http"
	"time"
)

// MaxBufferSize limits the bytes buffered for a failed response during a wait.
const MaxBufferSize = 256 << 10

// DrainAsync releases resp's connection in the background, as soon as the body is
// in memory, exceeds MaxBufferSize or has been read for StallTimeout.
func DrainAsync(ctx context.Context, resp *http.Response) {
	body := startBuffering(ctx, resp, MaxBufferSize)
	if body == nil {
		return
	}
	body.mu.Lock()
	defer body.mu.Unlock()
	if body.drainTimer != nil || body.err != nil { // scheduled, or already released
		return
	}
	delay := StallTimeout - time.Since(body.startedAt)
	if int64(len(body.buf)) > body.limit {
		delay = 0
	}
	body.drainTimer = time.AfterFunc(delay, func() {
		body.drainMu.Lock()
		canceled := body.drainCanceled
		body.drainMu.Unlock()
		if !canceled {
			body.abort(resp)
		}
	})
}

// CancelDrain keeps resp's connection open, unless DrainAsync has already released it.
func CancelDrain(resp *http.Response) {
	if resp == nil {
		return
	}
	if body, ok := resp.Body.(*bufferedBody); ok {
		body.drainMu.Lock()
		defer body.drainMu.Unlock()
		body.drainCanceled = true
	}
}

// DrainAndClose releases resp's connection before it returns. The bytes that
// arrive within timeout of the start of buffering remain readable.
func DrainAndClose(ctx context.Context, resp *http.Response, timeout time.Duration) {
	body := startBuffering(ctx, resp, MaxBufferSize)
	if body != nil {
		body.waitForBuffer(body.startedAt.Add(timeout), nil)
	}
	Discard(resp)
}

// Discard closes a response that is not returned to the caller. resp may be nil.
func Discard(resp *http.Response) {
	if resp == nil {
		return
	}
	if body, ok := resp.Body.(*bufferedBody); ok {
		body.abort(resp)
	} else {
		Close(resp.Body)
	}
}

// abort closes body, which is resp.Body, and makes HTTP/1 close the connection
// at once if a Read is blocked.
//
// After Close, net/http drains a body in the background unless resp.ContentLength
// is large (persistConn.readLoop). That drain waits on a mutex behind the blocked
// Read, which stops the clock of testing/synctest before the drain can time out.
func (body *bufferedBody) abort(resp *http.Response) {
	body.truncate()
	if resp.ProtoMajor == 1 && !body.isDone() {
		body.drainMu.Lock()
		defer body.drainMu.Unlock()
		if !body.drainCanceled { // otherwise the caller may be reading resp
			defer func(length int64) { resp.ContentLength = length }(resp.ContentLength)
			resp.ContentLength = math.MaxInt64
		}
	}
	_ = body.closeSource()
}
