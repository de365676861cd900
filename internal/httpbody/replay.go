package httpbody

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"sync"
	"time"
)

// lockTimeout limits the wait for a Read in progress. It exceeds StallTimeout,
// after which that Read is interrupted.
const lockTimeout = 2 * StallTimeout

var (
	errAttemptEnded = errors.New("httpretry: request body read after its attempt ended")
	errReadBlocked  = errors.New("httpretry: cannot rewind the request body: a Read is blocked, and Close did not interrupt it")
	errConsumed     = errors.New("httpretry: the request body is consumed and cannot be rewound")
)

// A strategy is the way in which a body is rewound.
type strategy uint8

const (
	useBuffer  strategy = iota // replay the bytes read so far, then continue with the body
	useFile                    // seek a regular *os.File, and check its size and modification time
	useGetBody                 // call Request.GetBody, and verify the bytes
	useSeek                    // call the body's Seek, and verify the bytes
)

func (s strategy) needsChecksum() bool { return s == useGetBody || s == useSeek }

// A ReplayableBody provides a request's body to each attempt in turn.
//
// net/http may read a body after RoundTrip has returned, and closes it when it
// is done. So each attempt gets an attemptReader, which is revoked before the
// body is rewound. That reader also detects the body's own errors, which
// net/http would report as network errors.
type ReplayableBody struct {
	ctx           context.Context
	strategy      strategy
	getBody       func() (io.ReadCloser, error)
	contentLength int64
	original      *source   // Request.Body
	seeker        io.Seeker // Request.Body, if it can seek
	startOffset   int64     // the initial offset of seeker
	file          *os.File  // Request.Body, for useFile
	fileInfo      fs.FileInfo
	stopAfterFunc func() bool
	readLock      chan struct{} // a semaphore, held while the body is read or rewound

	mu          sync.Mutex
	fingerprint fingerprint
	buffer      []byte
	bufferedAll bool // the body ends where buffer does
	bufferLimit int64
	current     *attemptReader
	generation  int  // readers of earlier generations are revoked
	needsRewind bool // the body may have been read since current was created
	consumed    bool // the body cannot be rewound
	failed      bool // the body returned an error, or failed verification
	finished    bool
}

// A source is a body that must be closed once: Request.Body, or a result of GetBody.
type source struct {
	io.ReadCloser
	closed bool // guarded by ReplayableBody.mu
}

// NewReplayableBody owns req.Body until Finish, and returns the first attempt's
// reader. bufferLimit is the capacity of the replay buffer; with 0, a body that
// has neither GetBody nor Seek can be rewound only until it is read. The body is
// closed when ctx ends, because HTTP/1 does not return from a canceled request
// while a Read of its body blocks.
func NewReplayableBody(ctx context.Context, req *http.Request, bufferLimit int64) (*ReplayableBody, io.ReadCloser) {
	b := &ReplayableBody{
		ctx: ctx, getBody: req.GetBody, contentLength: req.ContentLength, bufferLimit: bufferLimit,
		original: &source{ReadCloser: req.Body}, readLock: make(chan struct{}, 1),
	}
	b.selectStrategy(req.Body)
	first := b.newReader(b.original, req.Body)
	first.isFirst, b.current = true, first
	if ctx.Done() != nil {
		b.stopAfterFunc = context.AfterFunc(ctx, func() { b.closeSource(b.currentReader().source) })
	}
	return b, first
}

func (b *ReplayableBody) selectStrategy(body io.Reader) {
	seeker, canSeek := body.(io.Seeker)
	if file, ok := body.(fs.File); ok && canSeek {
		// A device can accept Seek and still return different bytes.
		info, err := file.Stat()
		b.fileInfo, canSeek = info, err == nil && info.Mode().IsRegular()
	}
	if canSeek {
		if offset, err := seeker.Seek(0, io.SeekCurrent); err == nil {
			b.seeker, b.startOffset = seeker, offset
		}
	}
	// Only the exact type is trusted: one that embeds *os.File can override Read.
	// A generated file, as in /proc, has size 0.
	switch file, isFile := body.(*os.File); {
	case isFile && b.seeker != nil && b.fileInfo.Size() > 0:
		b.strategy, b.file = useFile, file
	case b.getBody != nil:
		b.strategy = useGetBody
	case b.seeker != nil:
		b.strategy = useSeek
	}
}

func (b *ReplayableBody) currentReader() *attemptReader {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.current
}

// HasFailed reports whether the body returned an error or failed verification. b may be nil.
func (b *ReplayableBody) HasFailed() bool {
	if b == nil {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.failed
}

// IsConsumed reports whether a rewind is known to be impossible.
func (b *ReplayableBody) IsConsumed() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.consumed || b.failed
}

// IsSendfileActive reports whether the kernel is still copying the body to a
// socket. Only closing that connection stops it.
func (b *ReplayableBody) IsSendfileActive() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.current.inSendfile
}

func (b *ReplayableBody) lockRead(ctx context.Context) error {
	select {
	case b.readLock <- struct{}{}:
		return nil
	default:
	}
	select {
	case b.readLock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(lockTimeout):
		return errReadBlocked
	}
}

func (b *ReplayableBody) unlockRead() { <-b.readLock }

// Finish ends the call. If hasResponse is set, the last attempt's upload may
// still be in progress, and closing its reader closes the body.
func (b *ReplayableBody) Finish(hasResponse bool) {
	if b.stopAfterFunc != nil {
		b.stopAfterFunc()
	}
	b.mu.Lock()
	b.finished, b.buffer, b.bufferLimit = true, nil, 0
	last := b.current
	uploadEnded := last.closed || !hasResponse
	b.mu.Unlock()
	if uploadEnded {
		b.closeSource(last.source)
		b.closeSource(b.original)
	}
}

func (b *ReplayableBody) closeSource(s *source) {
	b.mu.Lock()
	wasClosed := s.closed
	s.closed, b.consumed = true, b.consumed || b.strategy != useGetBody
	b.mu.Unlock()
	if !wasClosed {
		Close(s.ReadCloser)
	}
}

func (b *ReplayableBody) isClosed(s *source) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return s.closed
}
