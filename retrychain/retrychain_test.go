package retrychain_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/jarcoal/httpmock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/retrychain"
)

// newProxyHandler returns a handler that calls url with its request's context, and responds with status on failure.
func newProxyHandler(tr *httpretry.Transport, url string, status int) http.Handler {
	tr.Policy.MaxDelay = 1
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		req, _ := http.NewRequestWithContext(r.Context(), http.MethodGet, url, nil)
		resp, err := tr.RoundTrip(req)
		if err == nil {
			defer resp.Body.Close()
		}
		if err != nil || resp.StatusCode != http.StatusOK {
			w.WriteHeader(status)
		}
	})
}

func startServer(t *testing.T, h http.Handler) string {
	s := httptest.NewServer(h)
	t.Cleanup(s.Close)
	return s.URL
}

func serveRequest(h http.Handler, headers ...string) *httptest.ResponseRecorder {
	req, w := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	h.ServeHTTP(w, req)
	return w
}

func TestHandlerLimitsAmplificationOverFourHops(t *testing.T) {
	// With the budget and the breaker disabled, only Handler limits the requests.
	newUnlimitedTransport := func() *httpretry.Transport {
		return &httpretry.Transport{Breaker: httpretry.NoBreaker, Policy: httpretry.Policy{Budget: httpretry.NoBudget}}
	}
	for expected, wrap := range map[int32]func(http.Handler) http.Handler{4: retrychain.Handler, 256: func(h http.Handler) http.Handler { return h }} {
		var requestCount atomic.Int32
		url := startServer(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			requestCount.Add(1)
			w.WriteHeader(500)
		}))
		for range 3 {
			url = startServer(t, wrap(newProxyHandler(newUnlimitedTransport(), url, 500)))
		}
		assert.Equal(t, 500, serveRequest(newProxyHandler(newUnlimitedTransport(), url, 500)).Code)
		assert.Equal(t, expected, requestCount.Load())
	}
}

func TestHandlerPropagatesAttemptHeader(t *testing.T) {
	for _, retryHeader := range [][]string{{"Retry-Attempt", "3"}, {"Retry-Attempt", "-99"}, {"X-Stainless-Retry-Count", "1"}, {"Amz-Sdk-Request", "attempt=2; max=3"}} {
		attemptHeaders := make(chan string, 16)
		url := startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			attemptHeaders <- r.Header.Get("Retry-Attempt")
			w.WriteHeader(503)
		}))
		url = startServer(t, retrychain.Handler(newProxyHandler(&httpretry.Transport{}, url, 502)))
		w := serveRequest(retrychain.Handler(newProxyHandler(&httpretry.Transport{}, url, 502)), retryHeader...)
		require.Len(t, attemptHeaders, 1, retryHeader)
		assert.Equal(t, "1", <-attemptHeaders)
		assert.Empty(t, w.Header(), "expected no X-Should-Retry, because the upstream client owns the retries")
	}
}

func TestHandlerSetsShouldRetryFalseAfterRetriesAreExhausted(t *testing.T) {
	respondWith := func(code int) httpmock.Responder { return httpmock.NewStringResponder(code, "") }
	for name, c := range map[string]struct {
		downstream          httpmock.Responder
		tr                  *httpretry.Transport
		handlerStatus       int
		expectedShouldRetry string
	}{
		"attempts exhausted":        {respondWith(503), &httpretry.Transport{}, 500, "false"},
		"budget exhausted":          {respondWith(503), &httpretry.Transport{Policy: httpretry.Policy{Budget: &httpretry.LocalBudget{Reserve: 1}}}, 500, "false"},
		"open breaker":              {respondWith(503), &httpretry.Transport{Breaker: &httpretry.Breaker{Failures: 2, MaxWait: httpretry.Off}}, 500, "false"},
		"downstream X-Should-Retry": {respondWith(503).HeaderSet(http.Header{"X-Should-Retry": {"false"}}), &httpretry.Transport{}, 500, "false"},
		"not a 5xx":                 {respondWith(503), &httpretry.Transport{}, 404, ""},
		"not retryable":             {respondWith(400), &httpretry.Transport{}, 500, ""},
		"retries disabled":          {respondWith(503), &httpretry.Transport{Policy: httpretry.Policy{MaxAttempts: 1}}, 500, ""},
	} {
		mock := httpmock.NewMockTransport()
		mock.RegisterNoResponder(c.downstream)
		c.tr.Base = mock
		w := serveRequest(retrychain.Handler(newProxyHandler(c.tr, "http://api.test", c.handlerStatus)))
		assert.Equal(t, c.handlerStatus, w.Code, name)
		assert.Equal(t, c.expectedShouldRetry, w.Header().Get("X-Should-Retry"), name)
	}
}

func TestHandlerPreservesResponseWriterInterfaces(t *testing.T) {
	resp, err := http.Get(startServer(t, retrychain.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		assert.Implements(t, (*http.Flusher)(nil), w)
		assert.Implements(t, (*io.ReaderFrom)(nil), w)
		assert.NoError(t, http.NewResponseController(w).EnableFullDuplex())
		conn, _, _ := w.(http.Hijacker).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 418 Hijacked\r\n\r\n")
	}))))
	require.NoError(t, err)
	defer resp.Body.Close()
	assert.Equal(t, 418, resp.StatusCode)
}
