package recipes_test

// The README quotes this code.

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jarcoal/httpmock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

var client = &http.Client{Transport: &httpretry.Transport{}}

func fetch(ctx context.Context, url string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second) // covers all attempts
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK { // the last attempt's response is not an error
		return nil, fmt.Errorf("status %d", resp.StatusCode)
	}
	return io.ReadAll(resp.Body)
}

func TestReadme(t *testing.T) {
	testutil.RunSynctest(t, "GET with a deadline", func(t *testing.T) {
		httpmock.Activate(t)
		httpmock.RegisterResponder("GET", testutil.URL, httpmock.NewStringResponder(503, "").Then(httpmock.NewStringResponder(200, "ok")))
		body, err := fetch(t.Context(), testutil.URL)
		require.NoError(t, err)
		assert.Equal(t, "ok", string(body))
	})
	testutil.RunSynctest(t, "POST with an idempotency key", func(t *testing.T) {
		req, orderID := testutil.NewRequest(t.Context(), "POST", testutil.URL, strings.NewReader("amount=500")), "42"
		req.Header.Set("Idempotency-Key", "charge-"+orderID) // one key per charge
		transport := &httpretry.Transport{Policy: httpretry.ServicePolicy()}
		transport.Base = testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.Respond(200))
		assert.Equal(t, 200, testutil.Do(transport, req).Status)
	})
	synctest.Test(t, func(t *testing.T) {
		transport, ctx := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(404))}, t.Context()

		// Log each retry, and each call that fails.
		transport.OnEvent = httpretry.Log(slog.Default())

		// Retry a 404 for a minute, for the requests that use this context.
		ctx = httpretry.WithPolicy(ctx, func(p *httpretry.Policy) { p.AlsoRetry, p.MaxWait = []int{404}, time.Minute })

		// Make five attempts, a second apart.
		transport.Policy = httpretry.Policy{MaxAttempts: 5, Backoff: func(int) time.Duration { return time.Second }}

		assert.Equal(t, 4*time.Second, testutil.Get(ctx, transport, testutil.URL).Elapsed)
		assert.Equal(t, time.Minute, testutil.Get(ctx, &httpretry.Transport{Base: transport.Base}, testutil.URL).Elapsed)
	})
}

func TestFetch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // backoff delays use virtual time
		httpmock.Activate(t)
		httpmock.RegisterNoResponder(httpmock.NewStringResponder(503, "").Then(httpmock.NewStringResponder(200, "ok")))
		_, err := fetch(t.Context(), "https://api.test/orders")
		require.NoError(t, err)
	})
}
