package httpretry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jarcoal/httpmock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestInstalledAsDefaultTransport(t *testing.T) {
	s := testutil.Protocol("HTTP1").Serve(t, testutil.NewStatusHandler(503, ""), testutil.NewStatusHandler(200, "ok"))
	original := http.DefaultTransport
	defer func() { http.DefaultTransport = original }()
	http.DefaultTransport = testutil.NewFastTransport(nil)
	assert.Equal(t, "ok", testutil.Get(t.Context(), http.DefaultTransport, s.URL).Body)
	http.DefaultClient.CloseIdleConnections() // Serve checks that this reached the pool
}

func TestWrappedAndInstalledAsDefaultTransport(t *testing.T) {
	original := http.DefaultTransport
	defer func() { http.DefaultTransport = original }()
	for _, suffix := range []string{"", "/v2"} {
		s, transport, wrapperCalls := testutil.Protocol("HTTP1").Serve(t, testutil.NewStatusHandler(503, ""), testutil.NewStatusHandler(200, "ok")), testutil.NewFastTransport(nil), 0
		http.DefaultTransport = idleClosingTransport{testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			wrapperCalls++
			req = req.Clone(req.Context())
			req.URL.Path += suffix
			return transport.RoundTrip(req)
		}), transport.CloseIdleConnections}
		assert.Equal(t, "ok", testutil.Get(t.Context(), http.DefaultTransport, s.URL).Body)
		assert.EqualValues(t, 2, s.Requests.Load())

		wrapperCalls = 0
		assert.Equal(t, "ok", testutil.Get(t.Context(), http.DefaultTransport, s.URL).Body)
		assert.Equal(t, 1, wrapperCalls, "the detected cycle must be cached")
		http.DefaultClient.CloseIdleConnections() // Serve checks that this reached the pool
	}

	testutil.RunSynctest(t, "nested call from a mock is not a cycle", func(t *testing.T) {
		httpmock.Activate(t)
		transport := &httpretry.Transport{}
		httpmock.RegisterResponder("GET", "http://api.test/inner", httpmock.NewStringResponder(200, "inner"))
		httpmock.RegisterResponder("GET", testutil.URL, func(req *http.Request) (*http.Response, error) {
			return transport.RoundTrip(testutil.NewRequest(req.Context(), "GET", "http://api.test/inner", nil))
		})
		assert.Equal(t, "inner", testutil.Get(t.Context(), transport, testutil.URL).Body)
	})
}

type idleClosingTransport struct {
	testutil.RoundTripFunc
	closeIdle func()
}

func (it idleClosingTransport) CloseIdleConnections() { it.closeIdle() }

func TestNewClientReusesConnectionsAcrossBursts(t *testing.T) {
	const burstSize = 20
	arrived, release := make(chan struct{}), make(chan struct{})
	s := testutil.Protocol("HTTP1").Serve(t, func(w http.ResponseWriter, r *http.Request) {
		arrived <- struct{}{}
		<-release
		testutil.NewStatusHandler(200, "ok")(w, r)
	})
	client := httpretry.NewClient()
	defer client.CloseIdleConnections()
	for range 5 {
		go func() {
			for range burstSize {
				<-arrived
			}
			for range burstSize {
				release <- struct{}{}
			}
		}()
		testutil.RunConcurrently(burstSize, func(int) testutil.Result { return testutil.Get(t.Context(), client.Transport, s.URL) })
	}
	assert.EqualValues(t, burstSize, s.Dials.Load())
	assert.Positive(t, client.Transport.(*httpretry.Transport).Base.(*http.Transport).HTTP2.SendPingTimeout)
}

// doScripted calls Do with a client whose Base runs steps. It closes any response, and returns its status.
func doScripted(t *testing.T, method string, steps ...testutil.RoundTripFunc) (int, *httpretry.RetryError) {
	t.Helper()
	client := &http.Client{Transport: &httpretry.Transport{Base: testutil.NewScriptedTransport(t, steps...), Policy: fourAttempts}, Timeout: time.Minute}
	resp, err := httpretry.Do(client, testutil.NewRequest(t.Context(), method, "http://SECRET:SECRET@api.test/SECRET?SECRET", nil))
	if err == nil {
		require.NoError(t, resp.Body.Close())
		return resp.StatusCode, nil
	}
	require.Nil(t, resp)
	assert.NotContains(t, fmt.Sprintf("%v %+v", err, err), "SECRET")
	retryErr, ok := errors.AsType[*httpretry.RetryError](err)
	require.True(t, ok, "error has type %T", err)
	return retryErr.StatusCode, retryErr
}

func TestDoSelectsResponseOrRetryError(t *testing.T) {
	respond, reset, refused := testutil.Respond, testutil.FailWith(testutil.ErrReset), testutil.FailWith(testutil.ErrRefused)
	redirect := func(status int) testutil.RoundTripFunc { return respond(status, "Location", "/SECRET/next") }
	type steps = []testutil.RoundTripFunc
	for name, test := range map[string]struct {
		method                  string
		steps                   steps
		status                  int
		isError, outcomeUnknown bool
	}{
		"success after a retry":        {"PUT", steps{reset, respond(200)}, 200, false, false},
		"404 to a read after a retry":  {"GET", steps{reset, respond(404)}, 404, false, false},
		"declined charge":              {"POST", steps{respond(429), respond(402)}, 402, false, false},
		"404 after a 303":              {"POST", steps{redirect(303), respond(404)}, 404, false, false},
		"retryable status of a read":   {"GET", steps{respond(503)}, 503, true, false},
		"throttled write":              {"POST", steps{respond(429)}, 429, true, false},
		"unsent write":                 {"POST", steps{refused}, 0, true, false},
		"unsent write after a 307":     {"POST", steps{redirect(307), refused}, 0, true, false},
		"redirect loop of a read":      {"GET", steps{redirect(302)}, 0, true, false},
		"lost response":                {"POST", steps{reset}, 0, true, true},
		"Client.Timeout":               {"POST", steps{testutil.Hang}, 0, true, true},
		"503 to a write":               {"POST", steps{respond(503)}, 503, true, true},
		"vetoed 500 to a write":        {"POST", steps{respond(500, "Stripe-Should-Retry", "false")}, 500, true, true},
		"401 after a lost response":    {"PUT", steps{reset, respond(401)}, 401, true, true},
		"lost response, 307 and 401":   {"PUT", steps{reset, redirect(307), respond(401)}, 401, true, true},
		"lost response, 307 and error": {"PUT", steps{reset, redirect(307), refused}, 0, true, true},
		"error after a 303":            {"POST", steps{redirect(303), refused}, 0, true, true},
		"redirect loop after a 303":    {"POST", steps{redirect(303)}, 0, true, true},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			status, retryErr := doScripted(t, test.method, test.steps...)
			assert.Equal(t, test.status, status)
			assert.Equal(t, test.isError, retryErr != nil)
			assert.Equal(t, test.outcomeUnknown, retryErr != nil && retryErr.OutcomeUnknown)
		})
	}
}

func TestRetryErrorDescribesCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, retryErr := doScripted(t, "PUT", testutil.Delay(time.Second, testutil.FailWith(testutil.ErrReset)))
		assert.Regexp(t, `^httpretry: PUT "api.test" gave up after 4 attempts in [45][.\d]*s: reason attempts_used, cause connection lost, limit MaxAttempts, outcome unknown$`, retryErr.Error())
		assert.ErrorIs(t, retryErr, testutil.ErrReset)

		_, retryErr = doScripted(t, "GET", testutil.Hang)
		assert.EqualError(t, retryErr, `httpretry: GET "api.test" gave up after 1 attempt in 1m0s: reason canceled, cause timeout, limit Deadline`)
		assert.ErrorIs(t, retryErr, context.DeadlineExceeded)
	})
}

func TestDoLimitsSizeAndDurationOfErrorBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, retryErr := doScripted(t, "POST", testutil.RespondWithBody(503, io.NopCloser(testutil.InfiniteReader)))
		assert.Len(t, retryErr.Body, 4096)

		stalledBody, writer := io.Pipe()
		go func() { _, _ = io.WriteString(writer, "SECRET") }()
		start := time.Now()
		_, retryErr = doScripted(t, "POST", testutil.RespondWithBody(503, stalledBody))
		assert.Equal(t, "SECRET", string(retryErr.Body))
		assert.Less(t, time.Since(start), 2*time.Second)
	})
}

func TestDoReleasesConnectionOfStalledErrorBody(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, protocol testutil.Protocol) {
		t.Parallel()
		s := protocol.Serve(t, func(w http.ResponseWriter, r *http.Request) { // Serve fails the test if a connection leaks
			testutil.NewStatusHandler(503, "partial")(w, r)
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		})
		_, err := httpretry.Do(&http.Client{Transport: &httpretry.Transport{Base: s.Pool}}, testutil.NewRequest(context.Background(), "POST", s.URL, nil))
		assert.ErrorContains(t, err, "cause 503")
	})
}

func TestDoWithHTTPMock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mock := httpmock.NewMockTransport()
		mock.RegisterResponder("POST", testutil.URL, httpmock.NewStringResponder(503, "maintenance"))
		client := &http.Client{Transport: &httpretry.Transport{Base: mock, Policy: httpretry.Policy{MaxAttempts: 2, IdempotencyKeyHeader: "X-Token"}}}
		_, err := httpretry.Do(client, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil))
		var retryErr *httpretry.RetryError
		require.ErrorAs(t, err, &retryErr)
		assert.Equal(t, "maintenance", string(retryErr.Body))
		assert.Equal(t, 2, mock.GetTotalCallCount())
	})
}

func TestDoWithoutTransportReportsUnknownOutcome(t *testing.T) {
	_, err := httpretry.Do(&http.Client{Transport: testutil.FailWith(testutil.ErrReset)}, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil))
	assert.Regexp(t, `^httpretry: POST "api.test" .* outcome unknown$`, err)
}
