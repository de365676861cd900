package httpbody

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"
)

const (
	verifyReadTimeout = 10 * time.Second // limits each Read that verifies a rewind
	scratchSize       = 32 << 10         // as in io.Copy
)

var errVerifyTimeout = errors.New("httpretry: cannot verify the request body: Read timed out")

// discard hides the ReadFrom of io.Discard, whose 8 KiB buffer quadruples the number of Reads.
var discard = struct{ io.Writer }{io.Discard}

// Rewind revokes all readers, and returns one that yields the body from its start.
func (b *ReplayableBody) Rewind(ctx context.Context) (io.ReadCloser, error) {
	b.mu.Lock()
	b.generation++
	previous := b.current
	b.mu.Unlock()
	Close(previous)
	return b.open(ctx)
}

// CheckRewind returns an error if Rewind is certain to fail, so that a call does
// not wait for a retry that it cannot send. For a buffered stream, that depends
// on whether a Read in progress returns in time. b may be nil.
func (b *ReplayableBody) CheckRewind(ctx context.Context) error {
	switch {
	case b == nil:
		return nil
	case b.IsConsumed():
		return errConsumed
	case b.strategy != useBuffer:
		return nil
	}
	next, err := b.Rewind(ctx)
	Close(next)
	return err
}

// GetBody replaces a non-nil Request.GetBody, so that net/http's own resends are verified too.
func (b *ReplayableBody) GetBody() (io.ReadCloser, error) {
	b.mu.Lock()
	finished := b.finished
	b.mu.Unlock()
	if finished { // called through Response.Request
		return b.getBody()
	}
	return b.open(b.ctx)
}

// open returns a reader that replaces the current one. If that is still open,
// Base needs a copy, for example to sign it, and both remain usable.
func (b *ReplayableBody) open(ctx context.Context) (io.ReadCloser, error) {
	if err := b.lockRead(ctx); err != nil {
		return nil, err
	}
	defer b.unlockRead()
	if b.IsConsumed() {
		return nil, errConsumed
	}
	b.mu.Lock()
	previous := b.current
	isCopy, needsRewind := !previous.closed, b.needsRewind || previous.source.closed
	b.mu.Unlock()

	var next *attemptReader
	var err error
	switch {
	case isCopy && b.strategy == useFile:
		return io.NopCloser(io.NewSectionReader(b.file, b.startOffset, math.MaxInt64)), nil
	case isCopy:
		next, err = b.reopen()
	case !needsRewind:
		next = &attemptReader{body: b, cursor: previous.cursor}
	case b.strategy.needsChecksum():
		next, err = b.reopenVerified(ctx, previous)
	default:
		next, err = b.reopen()
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	if err != nil {
		b.failed = b.failed || !isCopy
		return nil, err
	}
	next.generation, next.isCopy, b.needsRewind = b.generation, isCopy, isCopy
	if !isCopy {
		previous.revoked, b.current = true, next
	}
	return next, nil
}

// reopen applies the strategy once, without reading.
func (b *ReplayableBody) reopen() (*attemptReader, error) {
	next := b.newReader(b.original, b.original)
	switch b.strategy {
	case useBuffer:
		b.mu.Lock()
		defer b.mu.Unlock()
		next.prefix, next.endsAfterPrefix = b.buffer, b.bufferedAll
		return next, nil
	case useGetBody:
		return b.callGetBody()
	case useFile:
		info, err := b.file.Stat()
		if err != nil {
			return nil, err
		}
		if info.Size() != b.fileInfo.Size() || !info.ModTime().Equal(b.fileInfo.ModTime()) {
			return nil, fmt.Errorf("%w: the file was modified at %v", ErrBodyChanged, info.ModTime())
		}
	}
	_, err := b.seeker.Seek(b.startOffset, io.SeekStart)
	return next, err
}

func (b *ReplayableBody) callGetBody() (*attemptReader, error) {
	offset := b.originalOffset()
	body, err := b.getBody()
	switch {
	case err != nil:
		return nil, err
	case body == nil:
		return nil, fmt.Errorf("%w: Request.GetBody returned nil", ErrBodyChanged)
	case b.originalOffset() != offset:
		// GetBody rewound the file behind Request.Body, as the Azure SDK's does.
		// Closing its result would close that file for later attempts.
		return b.newReader(b.original, body), nil
	}
	return b.newReader(&source{ReadCloser: body}, body), nil
}

// originalOffset returns the offset of Request.Body, or -1 if it is unknown.
func (b *ReplayableBody) originalOffset() int64 {
	if b.seeker != nil && !b.isClosed(b.original) {
		if offset, err := b.seeker.Seek(0, io.SeekCurrent); err == nil {
			return offset
		}
	}
	return -1
}

// reopenVerified rewinds the body and compares it with the fingerprint before any
// of it is sent, because a server may act on a prefix of a request. A body longer
// than headSize is therefore rewound twice: once to verify it, and once to send it.
func (b *ReplayableBody) reopenVerified(ctx context.Context, previous *attemptReader) (*attemptReader, error) {
	err := b.completeFingerprint(ctx, previous)
	b.release(previous)
	if err != nil {
		return nil, err
	}
	expected := b.getFingerprint()
	length := expected.length
	if expected.complete {
		length++ // to reach io.EOF
	}
	if length > headSize {
		verifier, err := b.reopenAndCopy(ctx, discard, length)
		if err != nil {
			return nil, err
		}
		b.release(verifier)
	}
	length = min(length, headSize)
	head := bytes.NewBuffer(make([]byte, 0, length+bytes.MinRead))
	next, err := b.reopenAndCopy(ctx, head, length)
	if err != nil {
		return nil, err
	}
	next.prefix, next.endsAfterPrefix = head.Bytes(), int64(head.Len()) < length
	return next, nil
}

// completeFingerprint reads what an interrupted attempt left unread. A prefix
// alone cannot prove a rewind: a body of zeros matches it at any offset.
//
// GetBody, unlike an inherited Seek, is a declaration that the body can be
// replayed, and its body may be a slow or endless stream, or a download whose
// connection closed during the backoff. So that is read only until StallTimeout or
// an error, and the fingerprint may remain incomplete.
func (b *ReplayableBody) completeFingerprint(ctx context.Context, r *attemptReader) error {
	if b.getFingerprint().complete {
		return nil
	}
	if b.strategy == useSeek {
		_, err := io.Copy(discard, timeoutReader{ctx, r, verifyReadTimeout})
		return err
	}
	scratch := make([]byte, scratchSize)
	for start := time.Now(); time.Since(start) < StallTimeout && !b.isClosed(r.source); {
		_, err := timeoutReader{ctx, r, StallTimeout}.Read(scratch)
		if errors.Is(err, errReadBlocked) || err != nil && b.IsConsumed() {
			return err
		}
		if err != nil {
			break
		}
	}
	return ctx.Err()
}

// reopenAndCopy rewinds the body and copies up to limit bytes of it to w.
func (b *ReplayableBody) reopenAndCopy(ctx context.Context, w io.Writer, limit int64) (*attemptReader, error) {
	r, err := b.reopen()
	if err != nil {
		return nil, err
	}
	if _, err = io.Copy(w, io.LimitReader(timeoutReader{ctx, r, verifyReadTimeout}, limit)); err != nil {
		b.release(r)
		return nil, err
	}
	return r, nil
}

// release closes r's source before the next call of GetBody, as net/http does.
// A Request.Body that can seek stays open, because GetBody may read from it.
func (b *ReplayableBody) release(r *attemptReader) {
	if r.source != b.original || b.seeker == nil {
		b.closeSource(r.source)
	}
}

func (b *ReplayableBody) getFingerprint() fingerprint {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.fingerprint
}

// A timeoutReader reads a source outside an attempt. When timeout passes, it
// closes the source to interrupt the Read. If the Read still does not return, or
// ctx ends, it abandons the Read, so p must not be reused after an error.
type timeoutReader struct {
	ctx     context.Context
	reader  *attemptReader
	timeout time.Duration
}

func (t timeoutReader) Read(p []byte) (int, error) {
	if err := t.ctx.Err(); err != nil {
		return 0, err
	}
	var n int
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		n, err = t.reader.readSource(p)
	}()
	select {
	case <-done:
		return n, err
	case <-t.ctx.Done():
		return 0, t.ctx.Err()
	case <-time.After(t.timeout):
	}
	go t.reader.body.closeSource(t.reader.source) // some bodies make Close wait for Read
	select {
	case <-done:
		return 0, fmt.Errorf("%w after %v", errVerifyTimeout, t.timeout)
	case <-t.ctx.Done():
		return 0, t.ctx.Err()
	case <-time.After(StallTimeout):
		return 0, errReadBlocked
	}
}
