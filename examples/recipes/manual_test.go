package recipes_test

// The manual's pages on idempotency, body replay, the breaker, the budget, timeouts
// and troubleshooting quote this code.

import (
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jarcoal/httpmock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestGeneratedKeyAllowsRetryOfPOST(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &httpretry.Transport{Policy: httpretry.Policy{IdempotencyKeyHeader: "Idempotency-Key"}}
		transport.Base = testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.Respond(201))
		req := testutil.NewRequest(t.Context(), "POST", testutil.URL, strings.NewReader("amount=500"))
		assert.Equal(t, 201, testutil.Do(transport, req).Status)
	})
}

func TestGetBodyAllowsRetryOfLargeUpload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 1 << 20
		source := strings.NewReader(strings.Repeat("x", size))
		req := testutil.NewRequest(t.Context(), "PUT", testutil.URL, io.NewSectionReader(source, 0, size))
		req.ContentLength = size
		req.GetBody = func() (io.ReadCloser, error) {
			return io.NopCloser(io.NewSectionReader(source, 0, size)), nil // an independent reader
		}
		base := testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.Respond(200))
		assert.Equal(t, 200, testutil.Do(&httpretry.Transport{Base: base}, req).Status)
	})
}

func TestBreakerMaxWaitLimitsQueuedCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &httpretry.Transport{Breaker: &httpretry.Breaker{Failures: 20, MaxWait: 5 * time.Second}}
		transport.Base = testutil.Respond(503)
		results := testutil.RunAtInterval(100, 10*time.Millisecond, func(int) testutil.Result {
			return testutil.Get(t.Context(), transport, testutil.URL)
		})
		// Jitter decides which of the queued calls become probes.
		assert.Greater(t, testutil.CountIf(results, func(r testutil.Result) bool {
			return errors.Is(r.Err, httpretry.ErrCircuitOpen) && r.Elapsed == 5*time.Second
		}), 50)
	})
}

func TestCooldownRejectsWithoutWaiting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &httpretry.Transport{Breaker: &httpretry.Breaker{Cooldown: 5 * time.Minute}}
		transport.Base = testutil.Respond(503)
		assert.Equal(t, 503, testutil.Get(t.Context(), transport, testutil.URL).Status)
		time.Sleep(4 * time.Minute)
		rejected := testutil.Get(t.Context(), transport, testutil.URL)
		require.ErrorIs(t, rejected.Err, httpretry.ErrCircuitOpen)
		assert.Zero(t, rejected.Elapsed)
	})
}

func TestHigherRatioCoversWastedRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := httpretry.Policy{Budget: &httpretry.LocalBudget{Ratio: 0.5}}
		countDeniedCalls := func(policy httpretry.Policy) (count int) {
			transport := &httpretry.Transport{Policy: policy}
			for i := range 1600 {
				status := 200
				if i%16 == 0 { // the share of calls whose 4 attempts all reach a dead backend
					status = 500
				}
				transport.Base = testutil.Respond(status)
				if testutil.GetWithEvents(t.Context(), transport, testutil.URL).CountEvents(httpretry.EventBudgetWait) > 0 {
					count++
				}
			}
			return count
		}
		assert.Positive(t, countDeniedCalls(httpretry.Policy{}))
		assert.Zero(t, countDeniedCalls(policy))
	})
}

func TestAttemptTimeoutRetriesWithinClientTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := &http.Client{
			Timeout:   30 * time.Second, // the whole call
			Transport: &httpretry.Transport{Policy: httpretry.Policy{AttemptTimeout: 5 * time.Second}},
		}
		client.Transport.(*httpretry.Transport).Base = testutil.NewScriptedTransport(t, testutil.Delay(time.Hour, testutil.Respond(500)), testutil.Respond(200))
		resp, err := client.Get(testutil.URL)
		require.NoError(t, err)
		defer resp.Body.Close()
		assert.Equal(t, 200, resp.StatusCode)
	})
}

func TestBeforeRetryBypassesCachedError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := httpretry.Policy{BeforeRetry: func(req *http.Request) error {
			query := req.URL.Query()
			query.Set("cache_bust", rand.Text())
			req.URL.RawQuery = query.Encode()
			return nil
		}}
		cdn := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			if req.URL.String() == testutil.URL {
				return testutil.Respond(502, "Age", "5")(req)
			}
			return testutil.Respond(200)(req)
		})
		assert.Equal(t, 502, testutil.Get(t.Context(), &httpretry.Transport{Base: cdn}, testutil.URL).Status)
		assert.Equal(t, 200, testutil.Get(t.Context(), &httpretry.Transport{Base: cdn, Policy: policy}, testutil.URL).Status)
	})
}

// A redirectFollower follows redirects within one attempt.
type redirectFollower struct{ *http.Client }

func (f redirectFollower) RoundTrip(req *http.Request) (*http.Response, error) { return f.Do(req) }

var mirrorClient = &http.Client{Transport: &httpretry.Transport{Base: redirectFollower{&http.Client{}}}}

func TestRedirectFollowerRetriesFromOriginalURL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		redirectTo := func(url string) httpmock.Responder {
			return httpmock.NewStringResponder(302, "").HeaderSet(http.Header{"Location": {url}})
		}
		httpmock.Activate(t)
		httpmock.RegisterResponder("GET", testutil.URL, redirectTo("https://mirror1.test/f").Then(redirectTo("https://mirror2.test/f")))
		httpmock.RegisterResponder("GET", "https://mirror1.test/f", httpmock.NewErrorResponder(&net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}))
		httpmock.RegisterResponder("GET", "https://mirror2.test/f", httpmock.NewStringResponder(200, "ok"))
		resp, err := mirrorClient.Get(testutil.URL)
		require.NoError(t, err)
		defer resp.Body.Close()
		assert.Equal(t, 200, resp.StatusCode)
	})
}
