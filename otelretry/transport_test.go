package otelretry_test

import (
	"bytes"
	"cmp"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/otelretry"
)

const noResendCount = -1

// listResendCounts returns the http.request.resend_count of each span, in order of start.
func (tel *telemetry) listResendCounts() (counts []int64) {
	for _, span := range tel.spans.Started() {
		counts = append(counts, getResendCount(span))
	}
	return counts
}

func getResendCount(span sdktrace.ReadOnlySpan) int64 {
	attrs := attribute.NewSet(span.Attributes()...)
	if value, ok := attrs.Value("http.request.resend_count"); ok {
		return value.AsInt64()
	}
	return noResendCount
}

func (tel *telemetry) newClient(tr *httpretry.Transport, options ...otelhttp.Option) *http.Client {
	return &http.Client{Transport: otelretry.NewTransport(tr, append(options, otelhttp.WithTracerProvider(tel.tracerProvider))...)}
}

func TestNewTransportRecordsResendCount(t *testing.T) {
	content := make([]byte, 4<<20)
	unavailable := func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) }
	redirect := func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, "/moved", http.StatusFound) }
	hang := func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	truncate := func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Accept-Ranges", "bytes")
		w.Header().Set("Content-Length", strconv.Itoa(len(content)))
		_, _ = w.Write(content[:1<<20])
	}
	for name, tc := range map[string]struct {
		handlers   []http.HandlerFunc // for the requests before the one that succeeds
		hedgeAfter time.Duration
		expected   []int64
	}{
		"success":  {expected: []int64{noResendCount}},
		"retry":    {handlers: []http.HandlerFunc{unavailable, unavailable}, expected: []int64{noResendCount, 1, 2}},
		"redirect": {handlers: []http.HandlerFunc{unavailable, redirect, unavailable}, expected: []int64{noResendCount, 1, 2, 3}},
		"hedge":    {handlers: []http.HandlerFunc{hang}, hedgeAfter: time.Second, expected: []int64{noResendCount, 1}},
		"resume":   {handlers: []http.HandlerFunc{truncate}, expected: []int64{noResendCount, 1}},
	} {
		for _, attemptHeader := range []string{"", "X-Attempt", httpretry.NoAttemptHeader} {
			t.Run(name+"/"+cmp.Or(attemptHeader, "default"), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					var requestCount atomic.Int64
					server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
						w.Header().Set("ETag", `"1"`)
						if index := int(requestCount.Add(1)) - 1; index < len(tc.handlers) {
							tc.handlers[index](w, r)
							return
						}
						http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
					}))
					tel := newTelemetry(t)
					resp, err := tel.newClient(&httpretry.Transport{
						Base: server.Client().Transport, AttemptHeader: attemptHeader, Policy: httpretry.Policy{HedgeAfter: tc.hedgeAfter},
					}).Get("http://api.test/")
					require.NoError(t, err)
					defer resp.Body.Close()
					size, err := io.Copy(io.Discard, resp.Body)
					require.NoError(t, err)
					assert.EqualValues(t, len(content), size)
					assert.Equal(t, tc.expected, tel.listResendCounts())
				})
			})
		}
	}
}

func TestNewTransportCountsConcurrentCallsSeparately(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Retry-Attempt") == "" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer server.Close()
	tel := newTelemetry(t)
	client := tel.newClient(&httpretry.Transport{Policy: httpretry.Policy{MaxDelay: time.Millisecond}})
	defer client.CloseIdleConnections()
	var calls sync.WaitGroup
	for range 3 {
		req := newRequest(t.Context(), t, server.URL)
		calls.Go(func() {
			if resp, err := httpretry.Do(client, req); assert.NoError(t, err) {
				assert.NoError(t, resp.Body.Close())
			}
		})
	}
	calls.Wait()
	assert.ElementsMatch(t, slices.Repeat([]int64{noResendCount, 1}, 3), tel.listResendCounts())
}

func TestNewTransportDoesNotModifyCallerSpanOfFilteredRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tel := newTelemetry(t)
		client := tel.newClient(&httpretry.Transport{Base: newStatusTransport(503, ""), Policy: httpretry.ServicePolicy()},
			otelhttp.WithFilter(func(*http.Request) bool { return false }))
		tel.sendRequest(t, client.Transport, "GET", "http://api.test/", nil)
		assert.Equal(t, []int64{noResendCount}, tel.listResendCounts())
	})
}

type closeCounter struct {
	http.RoundTripper
	closeCount int
}

func (c *closeCounter) CloseIdleConnections() { c.closeCount++ }

func TestNewTransportForwardsCloseIdleConnections(t *testing.T) {
	base := &closeCounter{}
	newTelemetry(t).newClient(&httpretry.Transport{Base: base}).CloseIdleConnections()
	assert.Equal(t, 1, base.closeCount)
}
