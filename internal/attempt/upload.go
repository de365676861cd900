package attempt

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"
)

const (
	// maxReadSize limits the bytes written between two Reads of a request body, so that a
	// slow link is not mistaken for a stall. HTTP/2 reads up to 512 KiB at a time.
	maxReadSize = 32 << 10

	// maxAbortDelay limits how long the writer of a stalled upload may take to react to
	// its cancellation before its connection is closed.
	maxAbortDelay = time.Second

	// pollInterval is the period of releaseConn's checks.
	pollInterval = 20 * time.Millisecond
)

// An uploadMonitor is a watchdog timer for the write of a request. It runs from GotConn
// to WroteHeaders, between Reads of the body, and from the last Read to WroteRequest.
// It excludes the dial, the waits for a stream and for 100 Continue, and the time inside Read.
//
// Cancellation does not interrupt an HTTP/2 write to a full socket, and that write blocks
// every other stream. So if the timer expires after the body is closed and before
// WroteRequest, the monitor closes the connection. A writer that only waits for flow
// control does react to cancellation, and the other streams are then unaffected.
type uploadMonitor struct {
	attempt *timedAttempt
	timeout time.Duration

	mu        sync.Mutex
	timer     *time.Timer
	conn      net.Conn
	isWriting bool // from WroteHeaders to WroteRequest
	isReading bool // inside Read
	isAborted bool // the body was closed while isWriting
}

// wrapBody makes the body of req, and those from its GetBody, report to m.
func (m *uploadMonitor) wrapBody(req *http.Request) {
	req.Body = &monitoredBody{ReadCloser: req.Body, monitor: m}
	if getBody := req.GetBody; getBody != nil {
		req.GetBody = func() (io.ReadCloser, error) {
			body, err := getBody()
			if err != nil {
				return nil, err
			}
			return &monitoredBody{ReadCloser: body, monitor: m}, nil
		}
	}
}

// setTimer restarts or stops the timer. m.mu must be held.
func (m *uploadMonitor) setTimer(run bool) {
	switch {
	case run && m.timer == nil:
		m.timer = time.AfterFunc(m.timeout, m.handleTimeout)
	case run:
		m.timer.Reset(m.timeout)
	case m.timer != nil:
		m.timer.Stop()
	}
}

// mayQueueStreams reports whether sender may make a request wait, after GotConn, until its
// connection is below the server's stream limit. quic-go does that, and a wrapper may hide either.
func mayQueueStreams(sender http.RoundTripper) bool {
	transport, ok := sender.(*http.Transport)
	return !ok || transport.HTTP2 != nil && transport.HTTP2.StrictMaxConcurrentRequests
}

func (m *uploadMonitor) recordGotConn(conn net.Conn, mayQueue bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.conn, m.isWriting, m.isAborted = conn, false, false
	m.setTimer(!mayQueue)
}

func (m *uploadMonitor) recordWroteHeaders() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.isWriting = true
	m.setTimer(false)
}

// recordIdle is called on GetConn and WroteRequest, when no write is pending.
func (m *uploadMonitor) recordIdle() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.isWriting, m.isAborted = false, false
	m.setTimer(false)
}

func (m *uploadMonitor) handleTimeout() {
	m.mu.Lock()
	conn, isBlocked := m.conn, m.isAborted
	m.mu.Unlock()
	m.attempt.abort(newStallError("upload", m.timeout), true)
	if !isBlocked {
		return
	}
	// Close only a socket: the net.Conn that quic-go reports panics on Close.
	switch socket := conn.(type) {
	case *tls.Conn:
		_ = socket.NetConn().Close()
	case syscall.Conn:
		_ = conn.Close()
	}
}

// releaseConn is called after a stall, so that the next attempt gets another connection.
// It waits until the writer has returned or ctx is done, for at most 2*maxAbortDelay.
func (m *uploadMonitor) releaseConn(ctx context.Context, base http.RoundTripper) {
	m.mu.Lock()
	conn, isWriting := m.conn, m.isWriting
	if m.isAborted && !m.isReading {
		m.timer.Reset(min(m.timeout, maxAbortDelay))
	}
	m.mu.Unlock()
	for start := time.Now(); isWriting && ctx.Err() == nil && time.Since(start) < 2*maxAbortDelay; {
		time.Sleep(pollInterval)
		conn, isWriting = m.getState()
	}
	// HTTP/1 has closed the connection. HTTP/2 keeps it, even if the server no longer
	// grants flow control, and it can be closed safely only if it has no other streams.
	if isHTTP2(conn) {
		time.Sleep(pollInterval) // no hook reports the removal of the stream
		(&http.Client{Transport: base}).CloseIdleConnections()
	}
}

func (m *uploadMonitor) getState() (conn net.Conn, isWriting bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.conn, m.isWriting
}

type monitoredBody struct {
	io.ReadCloser
	monitor  *uploadMonitor
	isClosed bool // guarded by monitor.mu, since Close may be concurrent with Read
}

func (b *monitoredBody) Read(p []byte) (int, error) {
	m := b.monitor
	m.mu.Lock()
	m.isReading = true
	m.setTimer(false)
	m.mu.Unlock()

	n, err := b.ReadCloser.Read(p[:min(len(p), maxReadSize)])

	m.mu.Lock()
	defer m.mu.Unlock()
	m.isReading = false
	m.setTimer(m.isWriting || err == nil && !b.isClosed)
	return n, err
}

func (b *monitoredBody) Close() error {
	m := b.monitor
	m.mu.Lock()
	b.isClosed, m.isAborted = true, m.isWriting
	m.setTimer(m.isWriting && !m.isReading)
	m.mu.Unlock()
	return b.ReadCloser.Close()
}
