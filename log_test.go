package httpretry_test

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

// newTestLogger returns a debug-level text logger that omits timestamps.
func newTestLogger(out *bytes.Buffer) *slog.Logger {
	return slog.New(slog.NewTextHandler(out, &slog.HandlerOptions{Level: slog.LevelDebug, ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}}))
}

func TestLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		base := testutil.NewScriptedTransport(t,
			testutil.Respond(200), testutil.Respond(404), testutil.FailWith(testutil.ErrReset), testutil.Respond(200), testutil.Respond(503))
		transport := testutil.NewFastTransport(base)
		transport.OnEvent = httpretry.Log(newTestLogger(&out))
		for _, method := range []string{"GET", "GET", "GET", "POST"} {
			testutil.Do(transport, testutil.NewRequest(t.Context(), method, testutil.URL, nil))
		}
		assert.Equal(t, `level=DEBUG msg="httpretry: stop" method=GET host=api.test attempt=1 elapsed=0s waited=0s cause=404 reason=not_retryable
level=INFO msg="httpretry: retry" method=GET host=api.test attempt=1 elapsed=0s wait=0s cause="connection lost"
level=INFO msg="httpretry: stop" method=GET host=api.test attempt=2 elapsed=0s waited=0s reason=succeeded
level=WARN msg="httpretry: stop" method=POST host=api.test attempt=1 elapsed=0s waited=0s cause=503 reason=unsafe outcome_unknown=true
`, out.String())
	})
}

func TestLogsErrorsAndHealthOmitSecrets(t *testing.T) {
	const secretURL = "http://SECRET:SECRET@api.test/SECRET?SECRET=SECRET#SECRET"
	for name, step := range map[string]testutil.RoundTripFunc{
		"response": testutil.Respond(503, "Retry-After", "SECRET", "X-Token", "SECRET"),
		"error":    testutil.FailWith(&url.Error{Op: "Get", URL: secretURL, Err: testutil.ErrRefused}),
		"timeout":  testutil.Hang,
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			var out bytes.Buffer
			transport := testutil.NewTimeoutTransport(testutil.NewScriptedTransport(t, step), time.Millisecond)
			transport.OnEvent, transport.Key = httpretry.Log(newTestLogger(&out)), func(*http.Request) string { return "SECRET" }
			transport.Breaker = &httpretry.Breaker{MaxWait: httpretry.Off}
			req := testutil.NewRequest(t.Context(), "GET", secretURL, nil, "Authorization", "SECRET", "Idempotency-Key", "SECRET")
			for range 10 {
				result := testutil.DoWithEvents(transport, req)
				if !errors.Is(result.Err, testutil.ErrRefused) { // Base's own error is returned unchanged, with its URL
					fmt.Fprintf(&out, "%v %#v %+v\n", result.Err, result.Err, result.Events[len(result.Events)-1].Cause)
				}
			}
			fmt.Fprintf(&out, "%+v", transport.Health(req))
			assert.Contains(t, out.String(), "breaker_opened")
			assert.Contains(t, out.String(), "circuit open")
			assert.NotContains(t, strings.ToUpper(out.String()), "SECRET")
		})
	}
}

func TestLogReportsElapsedAndWaitedTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		respondSlowly := func(status int) testutil.RoundTripFunc {
			return testutil.Delay(10*time.Second, testutil.Respond(status))
		}
		base := testutil.NewScriptedTransport(t, testutil.Respond(200), respondSlowly(503), respondSlowly(503), respondSlowly(200))
		transport := &httpretry.Transport{Base: base, OnEvent: httpretry.Log(newTestLogger(&out))}
		transport.Policy.Backoff = func(int) time.Duration { return 50 * time.Millisecond }
		testutil.Get(t.Context(), transport, testutil.URL) // the next call starts with a healthy destination
		testutil.Get(t.Context(), transport, testutil.URL)
		assert.Contains(t, out.String(), "attempt=3 elapsed=30.1s waited=100ms reason=succeeded")
	})
}

func TestLogSamplingIsPerHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		transport := &httpretry.Transport{Base: testutil.Respond(503), Breaker: httpretry.NoBreaker, OnEvent: httpretry.Log(newTestLogger(&out))}
		for _, url := range append(slices.Repeat([]string{testutil.URL}, 100), "http://other.test") {
			testutil.Do(transport, testutil.NewRequest(t.Context(), "POST", url, nil))
		}
		assert.Equal(t, 11, strings.Count(out.String(), "level=WARN"))
		assert.Regexp(t, `WARN.*host=other.test`, out.String())
	})
}

func TestLogSamplesBreakerWaits(t *testing.T) {
	for _, calls := range []int{400, 10_000} {
		testutil.RunSynctest(t, fmt.Sprint(calls), func(t *testing.T) {
			var out bytes.Buffer
			var recovered atomic.Bool
			transport := &httpretry.Transport{OnEvent: httpretry.Log(newTestLogger(&out)), Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				if recovered.Load() {
					return testutil.Respond(200)(req)
				}
				return testutil.Respond(503)(req)
			})}
			testutil.TripBreaker(t, transport)
			time.AfterFunc(18*time.Second, func() { recovered.Store(true) })
			results := testutil.RunAtInterval(calls, 18*time.Second/time.Duration(calls), func(int) testutil.Result { return testutil.Get(t.Context(), transport, testutil.URL) })
			require.Equal(t, calls, testutil.CountIf(results, testutil.IsSuccess))

			output := out.String()
			assert.GreaterOrEqual(t, strings.Count(output, "httpretry: breaker_wait"), calls)
			assert.Equal(t, calls, strings.Count(output, "reason=succeeded"))
			assert.Regexp(t, `level=INFO msg="httpretry: breaker_wait" method=GET host=api.test attempt=0 elapsed=0s max_wait=20s cause=503 omitted=\d+`, output)
			assert.Regexp(t, `level=INFO msg="httpretry: stop" method=GET host=api.test attempt=1 elapsed=\S+ waited=1\d\.\d+s reason=succeeded`, output)
			assert.Less(t, strings.Count(output, "\n")-strings.Count(output, "level="+slog.LevelDebug.String()), 400)
		})
	}
}

func TestLogWarnsOfUnknownOutcomeBeforeRedirect(t *testing.T) {
	var out bytes.Buffer
	httpretry.Log(newTestLogger(&out))(t.Context(), httpretry.Event{Kind: httpretry.EventStop, Reason: httpretry.ReasonSucceeded, Attempt: 1, Status: 307, OutcomeUnknown: true})
	assert.Regexp(t, "^level=WARN .* outcome_unknown=true", out.String())
}

func TestLogSamplesExpiredDeadlines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		steps := slices.Repeat([]testutil.RoundTripFunc{testutil.Respond(200), testutil.Respond(200), testutil.Hang}, 30)
		transport := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, steps...), OnEvent: httpretry.Log(newTestLogger(&out))}
		for range steps {
			testutil.Get(testutil.WithTimeout(t, 10*time.Millisecond), transport, testutil.URL)
		}
		const line = `msg="httpretry: stop" method=GET host=api.test attempt=1 elapsed=10ms waited=0s cause=timeout reason=canceled limit=Deadline`
		assert.Equal(t, 10, strings.Count(out.String(), "level=WARN "+line))
		assert.Equal(t, 20, strings.Count(out.String(), "level=DEBUG "+line))
	})
}

func TestLogNamesLimitThatRetryAfterExceeds(t *testing.T) {
	for limit, durations := range map[string]struct{ rateLimitWait, timeout time.Duration }{
		"RateLimitWait": {30 * time.Second, time.Minute},
		"Deadline":      {time.Minute, 30 * time.Second},
	} {
		testutil.RunSynctest(t, limit, func(t *testing.T) {
			var out bytes.Buffer
			transport := &httpretry.Transport{Base: testutil.Respond(429, "Retry-After", "37"), OnEvent: httpretry.Log(newTestLogger(&out))}
			transport.Policy.RateLimitWait = durations.rateLimitWait
			testutil.Get(testutil.WithTimeout(t, durations.timeout), transport, testutil.URL)
			assert.Regexp(t, "^level=WARN .* cause=429 reason=out_of_time limit="+limit+" retry_after=37s\n$", out.String())
		})
	}
}
