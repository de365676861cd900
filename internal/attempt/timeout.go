package attempt

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/httpretry/httpretry/internal/httpbody"
)

// timeoutError behaves like net/http's timeout errors. It must be returned unwrapped,
// because url.Error.Timeout uses a type assertion.
type timeoutError string

const errHedgeWon timeoutError = "httpretry: attempt canceled: the hedged request completed first"

func newAttemptTimeoutError(timeout time.Duration) error {
	return timeoutError(fmt.Sprintf("httpretry: no response headers within Policy.AttemptTimeout (%v)", timeout))
}

// newStallError takes "upload" or "download" as direction.
func newStallError(direction string, stallTimeout time.Duration) error {
	return timeoutError(fmt.Sprintf("httpretry: %s stalled: no progress within Policy.StallTimeout (%v)", direction, stallTimeout))
}

func (e timeoutError) Error() string      { return string(e) }
func (timeoutError) Timeout() bool        { return true }
func (timeoutError) Temporary() bool      { return true }
func (timeoutError) Is(target error) bool { return target == context.DeadlineExceeded }

// A timedAttempt holds the state of sendWithTimeouts in one allocation.
type timedAttempt struct {
	req     http.Request
	reqBody io.Closer
	body    cancelingBody

	finish        sync.Once // run by abort or by the return of RoundTrip, whichever is first
	abortErr      error
	uploadStalled bool
}

// sendWithTimeouts is base.RoundTrip with a timeout for the response headers and a
// stallTimeout for the response body. Each may be 0, and upload may be nil.
func sendWithTimeouts(base http.RoundTripper, req *http.Request, timeout, stallTimeout time.Duration, upload *uploadMonitor) (resp *http.Response, err error) {
	ctx, cancel := context.WithCancelCause(req.Context())
	t := &timedAttempt{req: *req.WithContext(ctx), reqBody: req.Body, body: cancelingBody{cancel: cancel, stallTimeout: stallTimeout}}
	defer func() { t.body.wrap(resp) }()
	if timeout > 0 {
		defer time.AfterFunc(timeout, func() { t.abort(newAttemptTimeoutError(timeout), false) }).Stop()
	}
	if upload != nil {
		upload.attempt = t
		upload.wrapBody(&t.req)
	}
	resp, err = base.RoundTrip(&t.req)
	t.finish.Do(func() {})
	if t.abortErr == nil {
		return resp, err
	}
	httpbody.Discard(resp) // the cancellation has invalidated its body
	if t.uploadStalled {
		upload.releaseConn(req.Context(), base)
	}
	return nil, t.abortErr
}

// abort fails the attempt with cause, unless RoundTrip has returned.
func (t *timedAttempt) abort(cause error, uploadStalled bool) {
	t.finish.Do(func() {
		t.abortErr, t.uploadStalled = cause, uploadStalled
		t.body.cancel(cause) // the cause lets Base distinguish a timeout from a cancellation
		// HTTP/1 does not return from a canceled request while a Read of its body blocks. Every
		// body passed to Send tolerates a second Close.
		httpbody.Close(t.reqBody)
	})
}

// A cancelingBody cancels an attempt's context when the response body is closed or fully
// read; an earlier cancellation would invalidate the body.
type cancelingBody struct {
	cancel       context.CancelCauseFunc
	stallTimeout time.Duration // limits each Read, unless it is 0

	src       io.ReadCloser
	closeOnce sync.Once
	closeErr  error
	timer     *time.Timer
	stalled   bool
}

// wrap makes b the body of resp. If resp is nil or has no body, it cancels at once.
func (b *cancelingBody) wrap(resp *http.Response) {
	if resp == nil || !httpbody.HasContent(resp.Body) {
		b.cancel(nil)
		return
	}
	b.src, resp.Body = resp.Body, b
	if conn, upgraded := b.src.(io.Writer); upgraded && resp.StatusCode == http.StatusSwitchingProtocols {
		b.stallTimeout, resp.Body = 0, cancelingConn{b, conn} // an upgraded connection may be idle
	}
}

func (b *cancelingBody) Read(p []byte) (int, error) {
	switch {
	case b.stalled:
		return 0, newStallError("download", b.stallTimeout)
	case b.timer != nil:
		b.timer.Reset(b.stallTimeout)
	case b.stallTimeout > 0:
		b.timer = time.AfterFunc(b.stallTimeout, func() {
			b.cancel(nil) // first, since some bodies make Close wait for Read
			_ = b.Close()
		})
	}
	n, err := b.src.Read(p)
	if b.timer != nil && !b.timer.Stop() && err != io.EOF { //nolint:errorlint // only an unwrapped io.EOF ends a body
		b.stalled, err = true, newStallError("download", b.stallTimeout)
	}
	if err != nil {
		b.cancel(nil) // some callers do not close a body after EOF
	}
	return n, err
}

func (b *cancelingBody) Close() error {
	defer b.cancel(nil)
	b.closeOnce.Do(func() { b.closeErr = b.src.Close() })
	return b.closeErr
}

type cancelingConn struct {
	*cancelingBody
	io.Writer
}

func (c cancelingConn) CloseWrite() error {
	if conn, ok := c.Writer.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}
