package integration

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/httpretry/httpretry"
)

// A fault responds instead of the backend. Calling process runs the backend and
// discards its response.
type fault func(w http.ResponseWriter, process func())

// A faultServer applies the next queued fault to each request, and forwards
// requests to the backend once the queue is empty.
type faultServer struct {
	url string

	mu              sync.Mutex
	faults          []fault
	requests        []*http.Request
	writeCount      int // processed writes, deduplicated by idempotency key
	idempotencyKeys map[string]bool
}

func startFaultServer(t *testing.T, backend http.Handler) *faultServer {
	f := &faultServer{idempotencyKeys: map[string]bool{}}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		serve := func(w http.ResponseWriter) {
			f.mu.Lock()
			if key := r.Header.Get("Idempotency-Key"); r.Method != http.MethodGet && !f.idempotencyKeys[key] {
				f.writeCount++
				f.idempotencyKeys[key] = key != ""
			}
			f.mu.Unlock()
			backend.ServeHTTP(w, r)
		}

		f.mu.Lock()
		f.requests = append(f.requests, r.Clone(r.Context()))
		var next fault
		if len(f.faults) > 0 {
			next, f.faults = f.faults[0], f.faults[1:]
		}
		f.mu.Unlock()
		if next == nil {
			serve(w)
		} else {
			next(w, func() { serve(httptest.NewRecorder()) })
		}
	}))
	t.Cleanup(server.Close)
	f.url = server.URL
	return f
}

// setFaults replaces the fault queue and resets the request history.
func (f *faultServer) setFaults(faults ...fault) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.faults, f.requests, f.writeCount = faults, nil, 0
}

func (f *faultServer) getHistory() (requests []*http.Request, writes int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.requests, f.writeCount
}

func (f *faultServer) requestCount() int {
	requests, _ := f.getHistory()
	return len(requests)
}

func respondWith(status int, body string, headers ...string) fault {
	return func(w http.ResponseWriter, _ func()) {
		w.Header().Set("Content-Type", "application/json")
		for i := 0; i < len(headers); i += 2 {
			w.Header().Set(headers[i], headers[i+1])
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func dropConnection(http.ResponseWriter, func()) { panic(http.ErrAbortHandler) }

func afterProcessing(next fault) fault {
	return func(w http.ResponseWriter, process func()) {
		process()
		next(w, nil)
	}
}

func newJSONHandler(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, body)
	}
}

// withoutBackoff returns a context whose calls retry with no backoff delay.
func withoutBackoff(t *testing.T) context.Context {
	return httpretry.WithPolicy(t.Context(), func(p *httpretry.Policy) { p.MaxDelay = 1 })
}
