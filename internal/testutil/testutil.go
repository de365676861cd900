// Package testutil provides test fixtures shared between packages: scripted
// transports, request bodies and loopback servers.
package testutil

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/httpretry/httpretry"
)

// URL is the default request URL for mock transports.
const URL = "http://api.test/things"

// Errors for mock transports to return.
var (
	ErrRefused  = &net.OpError{Op: "dial", Net: "tcp", Err: errors.New("connection refused")}
	ErrReset    = &net.OpError{Op: "read", Net: "tcp", Err: errors.New("connection reset by peer")}
	ErrInjected = errors.New("injected error")
)

// RunSynctest runs a subtest in virtual time, where a leaked goroutine fails it.
func RunSynctest(t *testing.T, name string, f func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, f) })
}

// RoundTripFunc adapts a function to http.RoundTripper. It is also one step of a
// ScriptedTransport.
type RoundTripFunc func(*http.Request) (*http.Response, error)

func (f RoundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// Respond returns a step that responds with status and headers, given as name-value pairs.
// The body is the status text.
func Respond(status int, headers ...string) RoundTripFunc {
	return func(*http.Request) (*http.Response, error) {
		h := http.Header{}
		for pair := range slices.Chunk(headers, 2) {
			h.Add(pair[0], pair[1])
		}
		return &http.Response{StatusCode: status, Header: h, Body: io.NopCloser(strings.NewReader(http.StatusText(status)))}, nil
	}
}

// RespondWithBody returns a step that responds with status and body.
func RespondWithBody(status int, body io.ReadCloser) RoundTripFunc {
	return func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: status, Header: http.Header{}, Body: body}, nil
	}
}

// FailWith returns a step that fails with err.
func FailWith(err error) RoundTripFunc {
	return func(*http.Request) (*http.Response, error) { return nil, err }
}

// Delay returns a step that runs next after d, unless the request is canceled first.
func Delay(d time.Duration, next RoundTripFunc) RoundTripFunc {
	return func(req *http.Request) (*http.Response, error) {
		select {
		case <-time.After(d):
			return next(req)
		case <-req.Context().Done():
			return nil, req.Context().Err()
		}
	}
}

// Hang is a step that blocks until the request is canceled.
var Hang = Delay(1000*time.Hour, Respond(200))

// ScriptedTransport is a mock Base that runs one step per request, in order, and then
// repeats the last. The test fails unless each response body is closed exactly once.
type ScriptedTransport struct {
	mu       sync.Mutex
	steps    []RoundTripFunc
	Requests []RecordedRequest
	bodies   []*TrackedBody
}

// RecordedRequest is a request that a ScriptedTransport received, with its body and
// arrival time.
type RecordedRequest struct {
	*http.Request
	Body string
	At   time.Time
}

// NewScriptedTransport returns a ScriptedTransport. Call it inside a synctest bubble.
func NewScriptedTransport(t *testing.T, steps ...RoundTripFunc) *ScriptedTransport {
	s := &ScriptedTransport{steps: steps}
	t.Cleanup(func() {
		synctest.Wait()
		for i, body := range s.bodies {
			assertTrue(t, body.Closes.Load() == 1, fmt.Sprintf("response body %d was closed %d times", i, body.Closes.Load()))
		}
	})
	return s
}

func (s *ScriptedTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	var body []byte
	var err error
	if req.Body != nil {
		body, err = io.ReadAll(req.Body)
		_ = req.Body.Close()
	}
	s.mu.Lock()
	s.Requests = append(s.Requests, RecordedRequest{req, string(body), time.Now()})
	step := s.steps[0]
	if len(s.steps) > 1 {
		s.steps = s.steps[1:]
	}
	s.mu.Unlock()
	if err != nil {
		return nil, err
	}

	resp, err := step(req)
	if resp != nil {
		tracked := TrackBody(resp.Body)
		resp.Body = tracked
		s.mu.Lock()
		s.bodies = append(s.bodies, tracked)
		s.mu.Unlock()
	}
	return resp, err
}

// SetSteps replaces the remaining steps.
func (s *ScriptedTransport) SetSteps(steps ...RoundTripFunc) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.steps = steps
}

// RequestCount returns the number of requests received.
func (s *ScriptedTransport) RequestCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.Requests)
}

// TrackedBody counts its Close calls, and hides every method of its reader except Read.
type TrackedBody struct {
	io.Reader
	Closes atomic.Int32
}

// TrackBody wraps r in a TrackedBody.
func TrackBody(r io.Reader) *TrackedBody { return &TrackedBody{Reader: r} }

func (b *TrackedBody) Close() error {
	b.Closes.Add(1)
	if closer, ok := b.Reader.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

// ReaderFunc adapts a function to io.Reader.
type ReaderFunc func([]byte) (int, error)

func (f ReaderFunc) Read(p []byte) (int, error) { return f(p) }

// InfiniteReader reports every read as complete and never returns io.EOF.
var InfiniteReader = ReaderFunc(func(p []byte) (int, error) { return len(p), nil })

// NewRequest builds a request with headers given as name-value pairs. It panics on an
// invalid method or url.
func NewRequest(ctx context.Context, method, url string, body io.Reader, headers ...string) *http.Request {
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		panic(err)
	}
	for pair := range slices.Chunk(headers, 2) {
		req.Header[pair[0]] = append(req.Header[pair[0]], pair[1]) // not canonicalized
	}
	return req
}

// Result is everything that a caller can observe about a call.
type Result struct {
	Status  int
	Header  http.Header
	Body    string
	Err     error
	ReadErr error
	Elapsed time.Duration // until RoundTrip returned
	Events  []httpretry.Event
}

// StopEvent returns the call's last event.
func (r Result) StopEvent() httpretry.Event { return r.Events[len(r.Events)-1] }

// CountEvents returns the number of the call's events of the given kind.
func (r Result) CountEvents(kind httpretry.EventKind) (n int) {
	for _, e := range r.Events {
		if e.Kind == kind {
			n++
		}
	}
	return n
}

// DoWithEvents is Do, and also collects the call's events.
func DoWithEvents(rt http.RoundTripper, req *http.Request) Result {
	var events []httpretry.Event
	r := Do(rt, req.WithContext(httpretry.WithEvents(req.Context(), func(e httpretry.Event) { events = append(events, e) })))
	r.Events = events
	return r
}

// GetWithEvents is DoWithEvents for a GET of url.
func GetWithEvents(ctx context.Context, rt http.RoundTripper, url string) Result {
	return DoWithEvents(rt, NewRequest(ctx, "GET", url, nil))
}

// Do sends req with its context unchanged, and reads and closes the response body.
func Do(rt http.RoundTripper, req *http.Request) (r Result) {
	start := time.Now()
	resp, err := rt.RoundTrip(req)
	r.Elapsed, r.Err = time.Since(start), err
	if err == nil {
		body, err := io.ReadAll(resp.Body)
		_ = resp.Body.Close()
		r.Status, r.Header, r.Body, r.ReadErr = resp.StatusCode, resp.Header, string(body), err
	}
	return r
}

// Get is Do for a GET of url.
func Get(ctx context.Context, rt http.RoundTripper, url string) Result {
	return Do(rt, NewRequest(ctx, "GET", url, nil))
}

// WithTimeout returns a context whose deadline is d from now.
func WithTimeout(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// CancelAfter returns a context with no deadline that is canceled after d.
func CancelAfter(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(d, cancel)
	return ctx
}

// WithSingleAttempt returns a context that sets Policy.MaxAttempts to 1.
func WithSingleAttempt(ctx context.Context) context.Context {
	return httpretry.WithPolicy(ctx, func(p *httpretry.Policy) { p.MaxAttempts = 1 })
}

// RunConcurrently runs n calls concurrently and returns their results by index.
func RunConcurrently(n int, call func(i int) Result) []Result {
	results := make([]Result, n)
	var wg sync.WaitGroup
	for i := range results {
		wg.Go(func() { results[i] = call(i) })
	}
	wg.Wait()
	return results
}

// CountIf returns the number of results that satisfy f.
func CountIf(results []Result, f func(Result) bool) (n int) {
	for _, r := range results {
		if f(r) {
			n++
		}
	}
	return n
}

// IsSuccess reports whether the call returned status 200.
func IsSuccess(r Result) bool { return r.Status == 200 }

// NewFastTransport returns a Transport with delays of at most 10ms, for tests in real
// time.
func NewFastTransport(base http.RoundTripper) *httpretry.Transport {
	return &httpretry.Transport{Base: base, Policy: httpretry.Policy{BaseDelay: 1, MaxDelay: 10 * time.Millisecond}}
}

// GetHealth returns the Health of url's destination.
func GetHealth(t *testing.T, tr *httpretry.Transport, url string) httpretry.Health {
	return tr.Health(NewRequest(t.Context(), "GET", url, nil))
}

// TripBreaker opens the breaker for URL with 10 single-attempt calls. tr.Base must fail
// them.
func TripBreaker(t *testing.T, tr *httpretry.Transport) {
	t.Helper()
	for range 10 {
		assertTrue(t, !GetHealth(t, tr, URL).Open, "the breaker opened before 10 failures")
		Get(WithSingleAttempt(t.Context()), tr, URL)
	}
	assertTrue(t, GetHealth(t, tr, URL).Open, "the breaker is closed after 10 failures")
}

// RunAtInterval starts n calls, interval apart, and returns their results by index.
func RunAtInterval(n int, interval time.Duration, call func(i int) Result) []Result {
	results := make([]Result, n)
	var wg sync.WaitGroup
	for i := range results {
		if i > 0 {
			time.Sleep(interval) // not in the goroutine: -race is slow with many live goroutines
		}
		wg.Go(func() { results[i] = call(i) })
	}
	wg.Wait()
	return results
}

// CountAttempts returns the number of attempts that one call makes if Base always runs
// step.
func CountAttempts(t *testing.T, policy httpretry.Policy, step RoundTripFunc, method string, headers ...string) int {
	base := NewScriptedTransport(t, step)
	Do(&httpretry.Transport{Base: base, Policy: policy}, NewRequest(t.Context(), method, URL, nil, headers...))
	return base.RequestCount()
}

// NewTimeoutTransport is NewFastTransport with Policy.AttemptTimeout set to timeout.
func NewTimeoutTransport(base http.RoundTripper, timeout time.Duration) *httpretry.Transport {
	tr := NewFastTransport(base)
	tr.Policy.AttemptTimeout = timeout
	return tr
}

// PickRandom returns one of choices, chosen uniformly.
func PickRandom[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertTrue(t *testing.T, ok bool, message string) {
	t.Helper()
	if !ok {
		t.Error(message)
	}
}

// NewMaxAttemptsTransport is NewFastTransport with Policy.MaxAttempts set to attempts.
func NewMaxAttemptsTransport(base http.RoundTripper, attempts int) *httpretry.Transport {
	tr := NewFastTransport(base)
	tr.Policy.MaxAttempts = attempts
	return tr
}

// MeasureLiveHeap returns the bytes of heap in use after garbage collection.
func MeasureLiveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second cycle empties each sync.Pool
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
