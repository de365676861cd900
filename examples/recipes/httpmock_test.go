package recipes_test

// The manual quotes these tests.

import (
	"net/http"
	"net/http/httptest"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jarcoal/httpmock"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/examples/recipes"
)

func TestRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		httpmock.Activate(t)
		httpmock.RegisterResponder("GET", "https://api.test/orders",
			httpmock.NewStringResponder(503, "busy").HeaderSet(http.Header{"Retry-After": {"30"}}).
				Then(httpmock.NewStringResponder(200, "ok")))

		client := &http.Client{Transport: &httpretry.Transport{}}
		resp, err := client.Get("https://api.test/orders") // the 30s delay elapses in virtual time
		require.NoError(t, err)
		defer resp.Body.Close()
		require.Equal(t, 200, resp.StatusCode)
		require.Equal(t, 2, httpmock.GetTotalCallCount())
	})
}

func installMock(client *http.Client) (*httpretry.Transport, *httpmock.MockTransport) {
	transport, mock := client.Transport.(*httpretry.Transport), httpmock.NewMockTransport()
	transport.Base = mock
	recipes.DisableDelays(&transport.Policy)
	return transport, mock
}

func TestErrorCases(t *testing.T) {
	client := httpretry.NewClient()
	_, mock := installMock(client)
	for _, status := range []int{400, 404, 429, 500, 502, 503, 504} {
		mock.RegisterResponder("GET", "https://api.test/orders", httpmock.NewStringResponder(status, ""))
		resp, err := client.Get("https://api.test/orders")
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		require.Equal(t, status, resp.StatusCode)
	}
}

func TestAttempts(t *testing.T) {
	client := httpretry.NewClient()
	transport, mock := installMock(client)
	transport.Policy.MaxAttempts = 3
	mock.RegisterNoResponder(httpmock.NewErrorResponder(syscall.ECONNRESET))

	_, err := client.Get("https://api.test/orders")
	require.ErrorIs(t, err, syscall.ECONNRESET)
	require.Equal(t, 3, mock.GetTotalCallCount())
}

func TestOutageWithTestServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		recoveryTime := time.Now().Add(10 * time.Second)
		server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if time.Now().Before(recoveryTime) {
				w.WriteHeader(503)
			}
		}))
		client := &http.Client{Transport: &httpretry.Transport{Base: server.Client().Transport}}
		resp, err := client.Get("http://api.test/orders")
		require.NoError(t, err)
		defer resp.Body.Close()
		require.Equal(t, 200, resp.StatusCode)
	})
}
