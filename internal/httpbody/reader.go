package httpbody

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"
)

// An attemptReader is one attempt's revocable view of a ReplayableBody.
type attemptReader struct {
	body       *ReplayableBody
	generation int
	isFirst    bool // the first attempt's reader, whose bytes are correct by definition
	isCopy     bool // opened by Base in addition to the attempt's reader
	cursor

	// Guarded by ReplayableBody.mu.
	started, reading, inSendfile, sawEOF bool
	closed, revoked                      bool
	stallTimer                           *time.Timer // see startStallTimer
}

// A cursor is a position in the body. It is guarded by ReplayableBody.readLock.
type cursor struct {
	source          *source   // what to close
	reader          io.Reader // what to read after prefix
	prefix          []byte
	endsAfterPrefix bool
	checksum        checksum // of the bytes taken from reader
	mismatch        error
}

func (b *ReplayableBody) newReader(s *source, reader io.Reader) *attemptReader {
	return &attemptReader{body: b, cursor: cursor{source: s, reader: reader}}
}

// withReadLock calls read with exclusive access to the body, unless r is revoked.
func (r *attemptReader) withReadLock(isSendfile bool, read func() error) error {
	b := r.body
	b.mu.Lock()
	sawEOF := r.sawEOF
	b.mu.Unlock()
	if sawEOF {
		return io.EOF
	}
	err := b.lockRead(context.Background())
	if err != nil {
		return err
	}
	defer b.unlockRead()

	b.mu.Lock()
	if r.generation != b.generation || r.revoked {
		b.mu.Unlock()
		return errAttemptEnded
	}
	r.started, r.reading, r.inSendfile, b.needsRewind = true, true, isSendfile, true
	b.consumed = b.consumed || b.strategy == useBuffer && b.bufferLimit == 0
	r.startStallTimer()
	b.mu.Unlock()

	err = read()

	b.mu.Lock()
	defer b.mu.Unlock()
	if r.stallTimer != nil && !r.stallTimer.Stop() {
		b.consumed = b.consumed || b.strategy != useGetBody // the source is about to be closed
	}
	if err != nil && err != io.EOF && r.source.closed && b.ctx.Err() != nil { //nolint:errorlint // only a bare io.EOF ends a body
		err = b.ctx.Err() // cancellation interrupted the Read
	}
	r.stallTimer = nil
	r.reading, r.inSendfile, r.sawEOF = false, false, err == io.EOF //nolint:errorlint // as above
	// An error that follows closeSource is not a failure of the body.
	b.failed = b.failed || err != nil && !r.sawEOF && !r.source.closed && !isSendfile
	return err
}

// startStallTimer closes the source if a Read of a closed reader blocks for
// StallTimeout, because net/http relies on Close to interrupt that Read. Read and
// Close can start in either order. The caller holds ReplayableBody.mu.
func (r *attemptReader) startStallTimer() {
	if r.closed && r.reading && r.stallTimer == nil && !r.source.closed {
		r.stallTimer = time.AfterFunc(StallTimeout, func() { r.body.closeSource(r.source) })
	}
}

func (r *attemptReader) Read(p []byte) (n int, err error) {
	err = r.withReadLock(false, func() (err error) {
		switch {
		case len(r.prefix) > 0:
			n = copy(p, r.prefix)
			r.prefix = r.prefix[n:]
		case r.endsAfterPrefix:
			r.prefix, err = nil, io.EOF
		default:
			r.prefix = nil
			n, err = r.readSource(p)
		}
		return err
	})
	if err == io.EOF { //nolint:errorlint // as above
		Close(r) // mock transports do not close request bodies
	}
	return n, err
}

// readSource reads from the caller's body, and buffers or verifies the result.
// It withholds the bytes of a Read that fails verification.
func (r *attemptReader) readSource(p []byte) (int, error) {
	if r.mismatch != nil {
		return 0, r.mismatch
	}
	n, err := r.reader.Read(p)

	b := r.body
	b.mu.Lock()
	defer b.mu.Unlock()
	// Some bodies return io.EOF once closed, and a truncated upload must not look complete.
	if err == io.EOF && r.source.closed {
		err = errAttemptEnded
	}
	eof := err == io.EOF
	switch {
	case b.strategy == useBuffer:
		b.appendToBuffer(p[:n], eof)
	case b.strategy.needsChecksum():
		mismatch := r.checksum.update(&b.fingerprint, p[:n], eof)
		// HTTP/1 completes a request at ContentLength, before a longer body's checksum is compared.
		if mismatch == nil && b.contentLength > 0 && r.checksum.offset > b.contentLength {
			mismatch = fmt.Errorf("httpretry: the request body is longer than its ContentLength of %d", b.contentLength)
		}
		b.consumed = b.consumed || mismatch != nil
		if mismatch != nil && (!r.isFirst || r.closed) {
			r.mismatch = mismatch
			return 0, mismatch
		}
	}
	return n, err
}

// appendToBuffer adds p to the replay buffer. The caller holds b.mu.
func (b *ReplayableBody) appendToBuffer(p []byte, eof bool) {
	if int64(len(b.buffer)+len(p)) > b.bufferLimit {
		b.buffer, b.bufferLimit, b.consumed = nil, 0, true
		return
	}
	if b.buffer == nil && b.contentLength > 0 {
		b.buffer = make([]byte, 0, min(b.contentLength, b.bufferLimit, maxPreallocation))
	}
	b.buffer, b.bufferedAll = append(b.buffer, p...), eof
}

// Close leaves the source open if a rewind could need it.
func (r *attemptReader) Close() error {
	b := r.body
	b.mu.Lock()
	// At a GOAWAY, HTTP/2 closes a body that it has not read, and then sends it.
	r.closed, r.revoked = true, r.revoked || r.started
	isLast := r == b.current && (b.consumed || b.failed || b.finished)
	if !isLast {
		r.startStallTimer()
	}
	b.mu.Unlock()
	if isLast || r.isCopy && r.source != b.original {
		b.closeSource(r.source)
	}
	if isLast {
		b.closeSource(b.original)
	}
	return nil
}

// SyscallConn lets package net upload a plain file with sendfile.
func (r *attemptReader) SyscallConn() (syscall.RawConn, error) {
	if r.body.strategy != useFile {
		return nil, errors.ErrUnsupported
	}
	raw, err := r.body.file.SyscallConn()
	return lockedRawConn{raw, r}, err
}

// A lockedRawConn holds the read lock for the duration of sendfile.
type lockedRawConn struct {
	syscall.RawConn
	reader *attemptReader
}

func (c lockedRawConn) Read(read func(fd uintptr) bool) error {
	return c.reader.withReadLock(true, func() error { return c.RawConn.Read(read) })
}
