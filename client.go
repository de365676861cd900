package httpretry

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-cleanhttp"

	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/idempotency"
	"github.com/httpretry/httpretry/internal/neterr"
)

// NewClient returns a client with a default [Transport] and a private connection
// pool, which switches to another address of a host when one keeps failing.
// To change a setting, use client.Transport.(*Transport) before the first request.
// httpmock.Activate does not replace this pool: in a test, set Base to a mock transport.
func NewClient() *http.Client {
	pool := cleanhttp.DefaultPooledTransport()
	// Large enough that a busy service does not redial after each burst.
	pool.MaxIdleConns, pool.MaxIdleConnsPerHost = 1024, 256
	// Without pings, every call on a dead HTTP/2 connection would hang.
	pool.HTTP2 = &http.HTTP2Config{SendPingTimeout: 15 * time.Second, PingTimeout: 5 * time.Second}
	transport := &Transport{Base: pool}
	pool.DialContext = transport.controller.NewDialFunc(net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second})
	if runtime.GOOS == "js" {
		pool.DialContext = nil // with a dial function, net/http does not use the browser's fetch
	}
	return &http.Client{Transport: transport}
}

// maxErrorBodySize limits [RetryError.Body].
const maxErrorBodySize = 4 << 10

// Do calls client.Do, and returns a [*RetryError] if the call ends with an error, a
// retryable status, or another status that leaves the outcome of a write unknown (see
// [Event]). It then closes the response. Any other response, such as a 404 to a GET, is
// returned unchanged. The client must send its requests through a [Transport].
func Do(client *http.Client, req *http.Request) (*http.Response, error) {
	startedAt := time.Now()
	recorder := stopRecorder{method: getMethod(req)}
	resp, err := client.Do(req.WithContext(WithEvents(req.Context(), recorder.record)))
	stops := recorder.load()
	stop := stops.last
	if err == nil && !stops.isFailure(resp.StatusCode) {
		return resp, nil
	}

	retryErr := &RetryError{
		Attempts: stop.Attempt, Elapsed: time.Since(startedAt), Reason: stop.Reason, Limit: stop.Limit,
		method: recorder.method, host: stop.Host, cause: stop.Cause, err: err,
	}
	if stop.Reason == "" || stop.Reason == ReasonSucceeded { // the error is not from an attempt: a rejected redirect, for example
		retryErr.Reason, retryErr.cause = ReasonNotRetryable, neterr.Unknown.Cause
	}
	if req.URL != nil {
		retryErr.host = cmp.Or(stop.Host, req.URL.Host)
		// Without an event, the client may have no Transport, so nothing proves that req was unsent.
		retryErr.OutcomeUnknown = (stops.outcomeUnknown || stops.accepted || stop.Reason == "") && !isReadOnly(req)
	}
	if err == nil {
		defer httpbody.Discard(resp) // Peek replaces resp.Body
		retryErr.StatusCode = resp.StatusCode
		// Peek limits the time that a stalled body can take.
		retryErr.Body, _ = io.ReadAll(io.LimitReader(httpbody.Peek(req.Context(), resp).Body, maxErrorBodySize))
	}
	return nil, retryErr
}

// A stopSummary combines the stop events of a request, its redirects and any nested Transport.
type stopSummary struct {
	last           Event
	outcomeUnknown bool // some call had an unknown outcome
	accepted       bool // the server processed the request, or may have done so before it redirected
}

// isFailure reports whether Do returns an error for a response with status.
func (s *stopSummary) isFailure(status int) bool {
	if s.last.Status != status { // a layer above the Transport has replaced the response
		return false
	}
	isRetryable := s.last.Reason != ReasonSucceeded && s.last.Reason != ReasonNotRetryable && s.last.Reason != ReasonVetoed
	return isRetryable || s.outcomeUnknown && status >= 300 && status != http.StatusSeeOther
}

// A stopRecorder builds the stopSummary of a request with the given method.
type stopRecorder struct {
	method string

	mu      sync.Mutex // a nested Transport may run on a hedge's goroutine
	summary stopSummary
}

func (r *stopRecorder) record(e Event) {
	if e.Kind != EventStop {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	s := &r.summary
	s.last, s.outcomeUnknown = e, s.outcomeUnknown || e.OutcomeUnknown
	// A 307 or 308 asks for the request again. Any other redirect may follow its processing.
	isResendRequested := e.Status == http.StatusTemporaryRedirect || e.Status == http.StatusPermanentRedirect
	if e.Reason == ReasonSucceeded && !isResendRequested && (e.Method == r.method || !idempotency.IsReadOnly(e.Method)) {
		s.accepted = true
	}
}

func (r *stopRecorder) load() stopSummary {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.summary
}

// A RetryError is returned by [Do] for a call that gave up. After a redirect,
// Attempts, Reason and Limit describe the last request.
type RetryError struct {
	Attempts int
	Elapsed  time.Duration
	Reason   Reason
	Limit    string // as in [Event]

	// StatusCode is that of the last response, or 0 if the call ended with an error.
	StatusCode int
	// OutcomeUnknown means that the server may have processed the request. See [Event].
	OutcomeUnknown bool
	// Body is up to the first 4 KiB of the last response's body.
	Body []byte

	method, host, cause string
	err                 error
}

// Error returns a message that contains no path, query, header or body.
func (e *RetryError) Error() string {
	var text strings.Builder
	fmt.Fprintf(&text, "httpretry: %s %q gave up after %d attempt", e.method, e.host, e.Attempts)
	if e.Attempts != 1 {
		text.WriteByte('s')
	}
	fmt.Fprintf(&text, " in %v: reason %s", e.Elapsed.Round(time.Millisecond), e.Reason)
	if e.cause != "" {
		text.WriteString(", cause " + e.cause)
	}
	if e.Limit != "" {
		text.WriteString(", limit " + e.Limit)
	}
	if e.OutcomeUnknown {
		text.WriteString(", outcome unknown")
	}
	return text.String()
}

// Unwrap returns the error of client.Do, whose text contains the URL, or nil if the call ended with a response.
func (e *RetryError) Unwrap() error { return e.err }
