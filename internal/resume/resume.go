// Package resume continues an interrupted download with a Range request
// (RFC 9110, section 14).
//
// The caller reads each byte once, and all bytes belong to one representation. A
// response is accepted only if it has the same strong ETag and exactly the
// requested range. An ETag may derive from only a file's size and modification
// time, as in nginx, so the last overlapSize (1 KiB) bytes are requested again
// and compared. If Range cannot be changed, the original request is repeated and
// the delivered bytes are skipped.
package resume

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"

	"github.com/httpretry/httpretry/internal/header"
	"github.com/httpretry/httpretry/internal/httpbody"
)

const (
	// MinSize is the minimum Content-Length of a download that is resumed.
	MinSize     = 1 << 20
	overlapSize = 1 << 10
)

// ErrRangeMismatch reports a resume response that does not continue the download.
var ErrRangeMismatch = errors.New("httpretry: resume response mismatch: its ETag, encoding or range differs from the requested one")

// An Interruption describes a read error in a response body.
type Interruption struct {
	Err      error
	Progress int64         // bytes delivered since the previous interruption
	Request  *http.Request // requests the remaining bytes
	// Matches reports whether a response to Request continues the download.
	Matches func(*http.Response) bool
}

// A FetchFunc returns a response that satisfies Interruption.Matches, or the
// error for Read to return.
type FetchFunc func(Interruption) (*http.Response, error)

// A resumableBody is a response body that requests the remaining bytes after a read error.
type resumableBody struct {
	// Only Read uses these.
	req       *http.Request
	fetch     FetchFunc
	fullRange byteRange
	offset    int64  // of the next byte for the caller
	tail      []byte // up to overlapSize bytes before offset
	progress  int64
	resumed   bool
	readErr   error // of the current body
	finalErr  error

	mu     sync.Mutex // Close may run concurrently with Read
	body   io.ReadCloser
	closed bool
	cancel context.CancelFunc // of req, from the first resume on
}

// Wrap makes resp.Body resumable if resp has a strong ETag and supports ranges.
func Wrap(req *http.Request, resp *http.Response, fetch FetchFunc) {
	if fullRange, ok := parseByteRange(resp); ok && httpbody.HasContent(resp.Body) {
		resp.Body = &resumableBody{req: req, fetch: fetch, fullRange: fullRange, offset: fullRange.first, body: resp.Body, tail: make([]byte, 0, overlapSize)}
	}
}

func (b *resumableBody) Read(p []byte) (int, error) {
	for b.finalErr == nil {
		if b.readErr != nil {
			b.finalErr = b.resume()
			continue
		}
		n, err := b.readCurrentBody(p)
		if err == io.EOF || err != nil && b.offset > b.fullRange.last { //nolint:errorlint // only a bare io.EOF ends a body
			b.finalErr = err
		} else {
			b.readErr = err
		}
		if n > 0 || err == nil {
			return n, nil
		}
	}
	if b.cancel != nil { // only Read sets it
		b.cancel()
	}
	return 0, b.finalErr
}

func (b *resumableBody) readCurrentBody(p []byte) (int, error) {
	n, err := b.body.Read(p) // only Read replaces d.body
	if b.resumed {
		// net/http checks the length of the first body, but not of a chunked 206.
		if remaining := b.fullRange.last + 1 - b.offset; int64(n) > remaining {
			n, err = int(remaining), ErrRangeMismatch
		} else if int64(n) < remaining && err == io.EOF {
			err = io.ErrUnexpectedEOF
		}
	}
	b.offset, b.progress = b.offset+int64(n), b.progress+int64(n)
	newTail := p[max(0, n-overlapSize):n]
	oldTail := b.tail[max(0, len(b.tail)+len(newTail)-overlapSize):]
	b.tail = append(append(b.tail[:0], oldTail...), newTail...)
	return n, err
}

// resume replaces the failed body, or returns the error that ends the download.
func (b *resumableBody) resume() error {
	if !b.replaceBody(http.NoBody) {
		return b.readErr
	}
	req, expected := b.req.Clone(b.req.Context()), b.fullRange
	tailStart := b.offset - int64(len(b.tail))
	if !isRangeImmutable(req) {
		expected.first = tailStart
		if req.Header == nil {
			req.Header = http.Header{}
		}
		header.Set(req.Header, "Range", fmt.Sprintf("bytes=%d-%d", expected.first, expected.last))
		header.Set(req.Header, "If-Range", expected.etag)
	}
	resp, err := b.fetch(Interruption{Err: b.readErr, Progress: b.progress, Request: req, Matches: func(resp *http.Response) bool {
		return httpbody.HasContent(resp.Body) && expected.matchesResponse(resp)
	}})
	if err != nil {
		return err
	}
	if !b.replaceBody(resp.Body) {
		httpbody.Discard(resp)
		return b.readErr
	}
	b.resumed, b.progress = true, 0

	overlap := make([]byte, len(b.tail))
	_, err = io.CopyN(io.Discard, resp.Body, tailStart-expected.first)
	if err == nil {
		_, err = io.ReadFull(resp.Body, overlap)
	}
	if err == nil && !bytes.Equal(overlap, b.tail) {
		b.replaceBody(http.NoBody)
		return b.readErr
	}
	b.readErr = err
	if err == io.EOF { //nolint:errorlint // only a bare io.EOF ends a body
		b.readErr = io.ErrUnexpectedEOF
	}
	return nil
}

// replaceBody closes the current body and installs next. It returns false after Close.
func (b *resumableBody) replaceBody(next io.ReadCloser) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return false
	}
	if b.cancel == nil {
		var ctx context.Context
		ctx, b.cancel = context.WithCancel(b.req.Context())
		b.req = b.req.WithContext(ctx)
	}
	httpbody.Close(b.body)
	b.body = next
	return true
}

func (b *resumableBody) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil
	}
	b.closed = true
	if b.cancel != nil {
		defer b.cancel()
	}
	return b.body.Close()
}
