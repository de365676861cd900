package blackbox

import (
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/failover"
	"github.com/httpretry/httpretry/internal/testutil"
)

// net/http resends a GET after a reused connection fails. If that dial is refused,
// the error describes only the resend, and the first send may have been processed.
func TestNonIdempotentGETIsNotRetriedAfterRefusedResend(t *testing.T) {
	for name, send := range map[string]func(http.RoundTripper, *http.Request) testutil.Result{"no hook": testutil.Do, "hook": testutil.DoWithEvents} {
		for _, usesFailover := range []bool{true, false} {
			var pageCount atomic.Int32
			var primary *httptest.Server
			primary = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				if pageCount.Add(1) == 2 {
					_ = primary.Listener.Close()
					panic(http.ErrAbortHandler)
				}
				_, _ = io.WriteString(w, "page")
			}))
			t.Cleanup(primary.Close)
			replica := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { pageCount.Add(1) }))
			t.Cleanup(replica.Close)

			retryCount := 0
			transport := testutil.NewFastTransport(primary.Client().Transport)
			transport.Policy.BeforeRetry = func(*http.Request) error { retryCount++; return nil }
			if usesFailover {
				transport.Base = &failover.Transport{Base: transport.Base, Hosts: []string{primary.Listener.Addr().String(), replica.Listener.Addr().String()}}
			}
			scroll := func() testutil.Result {
				return send(transport, testutil.NewRequest(t.Context(), "GET", primary.URL+"/_search/scroll", nil))
			}
			require.Equal(t, "page", scroll().Body, name)
			result := scroll()
			assert.Error(t, result.Err, name)
			assert.Zero(t, retryCount, name)
			assert.EqualValues(t, 2, pageCount.Load(), name)
			if len(result.Events) > 0 {
				assert.Equal(t, httpretry.ReasonUnsafe, result.StopEvent().Reason)
			}
		}
	}
}
