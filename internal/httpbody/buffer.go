package httpbody

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/httpretry/httpretry/internal/header"
)

var errTruncated = errors.New("httpretry: response body truncated: its connection was released for a retry")

// A bufferedBody is a response body with a prefix in memory. It still yields the
// entire body, so a failed response can release its connection during a backoff
// and be returned if there is no retry. A goroutine fills the buffer, so a
// stalled body cannot block the call.
type bufferedBody struct {
	ctx       context.Context
	src       io.ReadCloser
	limit     int64
	startedAt time.Time
	progress  chan struct{} // signaled when buf grows
	done      chan struct{} // closed when fillBuffer returns

	closeOnce sync.Once
	closeErr  error

	mu            sync.Mutex
	buf           []byte
	err           error       // the error that ended src
	stopBuffering bool        // Read or Close was called
	drainTimer    *time.Timer // set by DrainAsync

	drainMu       sync.Mutex // held while abort modifies the response
	drainCanceled bool       // the response is returned to the caller
}

// startBuffering starts reading up to limit bytes of resp.Body into memory.
// It returns nil if resp has no body to read.
func startBuffering(ctx context.Context, resp *http.Response, limit int64) *bufferedBody {
	if resp == nil || !HasContent(resp.Body) || resp.StatusCode == http.StatusSwitchingProtocols {
		return nil
	}
	body, ok := resp.Body.(*bufferedBody)
	if !ok || body.limit < limit {
		body = &bufferedBody{ctx: ctx, src: resp.Body, limit: limit, startedAt: time.Now(), progress: make(chan struct{}, 1), done: make(chan struct{})}
		go body.fillBuffer(resp.ContentLength)
		resp.Body = body // net/http sets trailers on resp, so it cannot be copied
	}
	return body
}

// streamTypes are the prefixes of streaming media types, which are never buffered.
var streamTypes = [...]string{
	"text/event-stream", "application/x-ndjson", "application/grpc", "application/connect+", "multipart/x-mixed-replace",
}

// Buffer reads up to limit bytes of resp.Body into memory, and returns any read
// error. A body of unknown length that is idle for StallTimeout is treated as a
// stream, and is not buffered further.
func Buffer(ctx context.Context, resp *http.Response, limit int64) error {
	contentType := header.Get(resp.Header, "Content-Type")
	for _, streamType := range streamTypes {
		if _, ok := header.CutPrefix(contentType, streamType); ok {
			return nil
		}
	}
	body := startBuffering(ctx, resp, min(limit, math.MaxInt-1))
	if body == nil {
		return nil
	}
	idleTimeout := StallTimeout
	if resp.ContentLength > 0 {
		idleTimeout = math.MaxInt64
	}
	for more := true; more; {
		more = body.waitForBuffer(time.Now().Add(idleTimeout), body.progress)
	}
	body.mu.Lock()
	defer body.mu.Unlock()
	if body.err == io.EOF { //nolint:errorlint // only a bare io.EOF ends a body
		return nil
	}
	return body.err
}

// fillBuffer reads src until it ends, the buffer exceeds limit or stopBuffering
// is set. size is the response's ContentLength.
func (body *bufferedBody) fillBuffer(size int64) {
	defer close(body.done)
	if size <= 0 {
		size = bytes.MinRead
	}
	buf := make([]byte, 0, min(size, body.limit, maxPreallocation)+1)
	for {
		buf = slices.Grow(buf, 1)
		n, err := body.src.Read(buf[len(buf):min(cap(buf), int(body.limit)+1)])
		buf = buf[:len(buf)+n]

		body.mu.Lock()
		// Read may have consumed a prefix of the buffer while src.Read blocked.
		body.buf = buf[len(buf)-n-len(body.buf):]
		if body.err == nil {
			body.err = err
		}
		stopped, isFull := body.stopBuffering, len(buf) > int(body.limit)
		if body.drainTimer != nil && err != nil {
			body.drainTimer.Stop()
		} else if body.drainTimer != nil && isFull {
			body.drainTimer.Reset(0)
		}
		body.mu.Unlock()

		if err != nil {
			_ = body.closeSource() // Close reports it
			return
		}
		if stopped || isFull {
			return
		}
		select {
		case body.progress <- struct{}{}:
		default:
		}
	}
}

func (body *bufferedBody) isDone() bool {
	select {
	case <-body.done:
		return true
	default:
		return false
	}
}

// waitForBuffer blocks until fillBuffer returns, deadline passes or ctx ends.
// It returns true if it receives from progress first.
func (body *bufferedBody) waitForBuffer(deadline time.Time, progress <-chan struct{}) bool {
	if body.isDone() {
		return false
	}
	timer := time.NewTimer(time.Until(deadline))
	defer timer.Stop()
	select {
	case <-progress:
		return true
	case <-body.done:
	case <-timer.C:
	case <-body.ctx.Done():
	}
	return false
}

// readBuffered moves buffered bytes to p, and stops the buffering.
func (body *bufferedBody) readBuffered(p []byte) (int, error) {
	body.mu.Lock()
	defer body.mu.Unlock()
	body.stopBuffering = true
	n := copy(p, body.buf)
	body.buf = body.buf[n:]
	if len(body.buf) > 0 {
		return n, nil
	}
	body.buf = nil
	return n, body.err
}

func (body *bufferedBody) Read(p []byte) (int, error) {
	done := body.isDone()
	n, err := body.readBuffered(p)
	if n > 0 || err != nil || len(p) == 0 {
		return n, err
	}
	if done {
		return body.src.Read(p)
	}
	select {
	case <-body.done:
		return body.Read(p)
	case <-body.ctx.Done():
		return 0, body.ctx.Err()
	}
}

// Close closes src. The buffered bytes remain readable.
func (body *bufferedBody) Close() error {
	body.truncate()
	return body.closeSource()
}

// truncate ends the body at the bytes that are buffered.
func (body *bufferedBody) truncate() {
	body.mu.Lock()
	body.stopBuffering = true
	if body.err == nil {
		body.err = errTruncated
	}
	body.mu.Unlock()
	if !body.isDone() {
		// Let a non-blocking Read return first: the in-memory bodies of mocks
		// do not support a concurrent Close.
		select {
		case <-body.done:
		case <-time.After(time.Millisecond):
		}
	}
}

func (body *bufferedBody) closeSource() error {
	if peeked, ok := body.src.(*bufferedBody); ok {
		return peeked.closeSource() // its Close would wait again, possibly with a mutex held
	}
	body.closeOnce.Do(func() { body.closeErr = body.src.Close() })
	return body.closeErr
}
