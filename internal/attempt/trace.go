package attempt

import (
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptrace"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/route"
)

// A trace records the httptrace events of an attempt. One RoundTrip can send a request
// several times, because net/http resends and Base may retry or follow redirects. Its
// error describes only the last send.
type trace struct {
	req          http.Request
	hooks        httptrace.ClientTrace
	upload       *uploadMonitor // nil unless StallTimeout applies to the request body
	isReplayable bool           // see isReplayable

	base       http.RoundTripper
	selection  *route.Selection // may be nil
	isCanceled bool             // by the caller or by a timeout; set when RoundTrip returns

	mu           sync.Mutex // a dial can outlive its attempt
	firstAddr    string     // of the first GetConn
	pendingAddr  string     // of a GetConn that no GotConn has followed
	connCount    int
	wroteHeaders bool // in any send
	mayReplay    bool // HTTP/1 may have resent the request after it was processed
	conn         net.Conn
	idleSince    time.Time
	dialedAddr   string
}

// newTrace returns a trace whose req is a traced copy of req. Each hook costs an
// allocation, so it installs only those that a can use.
func newTrace(a *Attempt, req *http.Request, base http.RoundTripper, upload *uploadMonitor) *trace {
	t := &trace{upload: upload, isReplayable: isReplayable(req), base: base, selection: a.Selection}
	t.hooks.GetConn, t.hooks.GotConn = t.recordGetConn, t.recordGotConn
	if _, isTransport := base.(*http.Transport); isTransport || a.Selection != nil || upload != nil {
		t.hooks.WroteHeaders = t.recordWroteHeaders
	}
	if upload != nil {
		t.hooks.WroteRequest = func(httptrace.WroteRequestInfo) { upload.recordIdle() }
	}
	if a.TraceDials {
		t.hooks.ConnectDone = t.recordConnectDone
	}
	t.req = *req.WithContext(httptrace.WithClientTrace(req.Context(), &t.hooks))
	return t
}

func (t *trace) recordGetConn(addr string) {
	if t.upload != nil {
		t.upload.recordIdle()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.firstAddr == "" {
		t.firstAddr = addr
	}
	t.pendingAddr = addr
}

func (t *trace) recordGotConn(info httptrace.GotConnInfo) {
	if t.upload != nil {
		t.upload.recordGotConn(info.Conn, mayQueueStreams(t.getSender()))
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.connCount++
	t.mayReplay = t.mayReplay || t.isReplayable && info.Reused && !isHTTP2(info.Conn)
	t.conn, t.pendingAddr, t.idleSince = info.Conn, "", time.Time{}
	if info.WasIdle && info.Reused {
		t.idleSince = time.Now().Add(-info.IdleTime)
	}
}

func (t *trace) recordWroteHeaders() {
	if t.upload != nil {
		t.upload.recordWroteHeaders()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.wroteHeaders = true
}

func (t *trace) recordConnectDone(_, addr string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil {
		t.dialedAddr = addr
	}
}

// getSender returns Base, or the transport under a Base that only selects hosts.
func (t *trace) getSender() http.RoundTripper {
	if t.selection != nil && t.selection.Router == t.base {
		return t.selection.RouterBase
	}
	return t.base
}

// recordReturn is called when Base has returned. err may be nil.
func (t *trace) recordReturn(err error) {
	_, timedOut := err.(timeoutError) //nolint:errorlint // sendWithTimeouts returns it unwrapped
	select {
	case <-t.req.Cancel: //nolint:staticcheck // http.Client.Timeout closes it
		t.isCanceled = true
	default:
		t.isCanceled = timedOut || t.req.Context().Err() != nil
	}
}

// ConnInfo returns the attempt's remote address, and the time when its connection became
// idle. Each is zero if unknown.
func (a *Attempt) ConnInfo() (addr string, idleSince time.Time) {
	t := a.trace
	if t == nil {
		return "", time.Time{}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.conn == nil || t.conn.RemoteAddr() == nil {
		return t.dialedAddr, t.idleSince
	}
	return t.conn.RemoteAddr().String(), t.idleSince
}

// IsUnprocessed reports whether no send of this attempt can have been processed.
// lastUnprocessed means that Err proves this for the last send, and rejected that
// this send had a connection.
//
// An [http.Transport] resends a request only in these cases:
//
//   - HTTP/2 (canRetryError): REFUSED_STREAM, a GOAWAY below the stream, or a
//     connection that became unusable before the stream was created.
//   - HTTP/1 (shouldRetryRequest): a reused connection failed, and either no byte was
//     written or the request is replayable.
//
// Only a replayable request can have been processed by then. For any other, it is
// sufficient that the last send was unprocessed.
func (a *Attempt) IsUnprocessed(lastUnprocessed, rejected bool) bool {
	t := a.trace
	if t == nil {
		return lastUnprocessed
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.connCount == 0 {
		// If Base calls no trace hook, as with a mock, the error is the only evidence.
		return t.firstAddr != "" || lastUnprocessed
	}
	// HTTP/1 returns the cause of a cancellation, which may be another request's error.
	lastUnprocessed = lastUnprocessed && !t.isCanceled
	isStandardBase := isStandardTransport(t.getSender(), &t.req)
	switch {
	case lastUnprocessed && rejected:
		return t.connCount == 1 || isStandardBase && !t.mayReplay
	case !isStandardBase:
		return false
	case !t.wroteHeaders && !t.isCanceled:
		return true // unless it is canceled, RoundTrip waits for its writer goroutine
	}
	// The last send got no connection. A dialer inherits the trace, so a GetConn for
	// another address may belong to a request of its own, such as DNS over HTTPS.
	return !t.mayReplay && t.pendingAddr != "" && (lastUnprocessed || t.pendingAddr == t.firstAddr)
}

// MayHaveRunEarlierSend reports whether the trace shows several sends, and one before
// the last may have been processed. Resp and Err describe only the last.
func (a *Attempt) MayHaveRunEarlierSend() bool {
	t := a.trace
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.connCount > 1 && (t.mayReplay || !isStandardTransport(t.getSender(), &t.req))
}

// isReplayable reports whether HTTP/1 resends req when a reused connection fails after req
// was written. As in net/http, a key counts even if its value is empty.
func isReplayable(req *http.Request) bool {
	if httpbody.HasContent(req.Body) && req.GetBody == nil {
		return false
	}
	switch req.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	_, hasKey := req.Header["Idempotency-Key"]
	_, hasPrefixedKey := req.Header["X-Idempotency-Key"]
	return hasKey || hasPrefixedKey
}

// isStandardTransport reports whether net/http's own implementation has sent req. Others
// have other resend rules: older versions of golang.org/x/net/http2, which install
// themselves in TLSNextProto, also resend after PROTOCOL_ERROR.
//
// It must be called after RoundTrip, which initializes TLSNextProto.
func isStandardTransport(base http.RoundTripper, req *http.Request) bool {
	transport, ok := base.(*http.Transport)
	if !ok || req.URL == nil || req.URL.Scheme != "http" && req.URL.Scheme != "https" {
		return false
	}
	for _, upgrade := range transport.TLSNextProto {
		if !strings.HasPrefix(runtime.FuncForPC(reflect.ValueOf(upgrade).Pointer()).Name(), "net/http.") {
			return false
		}
	}
	return true
}

// isHTTP2 reports whether conn has negotiated HTTP/2. It is false for unencrypted HTTP/2.
func isHTTP2(conn net.Conn) bool {
	secure, ok := conn.(*tls.Conn)
	return ok && secure.ConnectionState().NegotiatedProtocol == "h2"
}
