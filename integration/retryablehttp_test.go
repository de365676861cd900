package integration

import (
	"context"
	"crypto/tls"
	"io"
	"maps"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/testutil"
)

var failureModes = map[string]testutil.RoundTripFunc{
	"refused": testutil.FailWith(testutil.ErrRefused), "EOF": testutil.FailWith(io.EOF), "no response": testutil.Hang,
	"500": testutil.Respond(500), "503": testutil.Delay(10*time.Millisecond, testutil.Respond(503)), "504": testutil.Delay(900*time.Millisecond, testutil.Respond(504)),
	"429": testutil.Respond(429), "Retry-After": testutil.Respond(429, "Retry-After", "200"),
}

// runWithEachClient returns the result of run for four clients: go-retryablehttp,
// convertRetryableClient, wrapRetryableClient, and convertRetryableClient with the
// default budget and breaker.
func runWithEachClient[T any](t *testing.T, failure testutil.RoundTripFunc, configure func(*retryablehttp.Client), run func(*testing.T, http.RoundTripper, *testutil.ScriptedTransport) T) (results [4]T) {
	for i := range results {
		synctest.Test(t, func(t *testing.T) {
			base, c := testutil.NewScriptedTransport(t, failure), retryablehttp.NewClient()
			c.Logger, c.HTTPClient = nil, &http.Client{Transport: base, Timeout: time.Second}
			configure(c)
			client := c.StandardClient()
			switch i {
			case 1:
				client = &http.Client{Transport: convertRetryableClient(c)}
			case 2:
				wrapRetryableClient(c)
			case 3:
				transport := convertRetryableClient(c)
				transport.Breaker, transport.Policy.Budget = nil, nil
				client = &http.Client{Transport: transport}
			}
			results[i] = run(t, roundTripFunc(client.Do), base)
		})
	}
	return results
}

func TestConvertedClientMatchesAttemptTimes(t *testing.T) {
	all := maps.Clone(failureModes)
	maps.Copy(all, map[string]testutil.RoundTripFunc{
		"404": testutil.Respond(404), "501": testutil.Respond(501), "505": testutil.Respond(505), "X-Should-Retry: false": testutil.Respond(503, "X-Should-Retry", "false"),
		"Retry-After on a 500": testutil.Respond(500, "Retry-After", "9"), "X-RateLimit-Reset": testutil.Respond(429, "X-RateLimit-Reset", "600"),
		"no such host":    testutil.FailWith(&net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}}),
		"bad certificate": testutil.FailWith(&tls.CertificateVerificationError{Err: io.EOF}),
	})
	for name, failure := range all {
		for settings, configure := range map[string]func(*retryablehttp.Client){
			"defaults": func(*retryablehttp.Client) {},
			"2 retries": func(c *retryablehttp.Client) {
				c.RetryMax, c.RetryWaitMin, c.RetryWaitMax = 2, 100*time.Millisecond, 400*time.Millisecond
			},
			"30 retries": func(c *retryablehttp.Client) {
				c.RetryMax, c.RetryWaitMin, c.RetryWaitMax = 30, 10*time.Millisecond, 300*time.Millisecond
			},
			"no retries": func(c *retryablehttp.Client) { c.RetryMax = 0 },
			"custom Backoff": func(c *retryablehttp.Client) {
				c.Backoff = func(_, _ time.Duration, retry int, _ *http.Response) time.Duration {
					return time.Duration(7-retry) * time.Second
				}
			},
			"custom CheckRetry, as in go-gitlab's WithoutRetries": func(c *retryablehttp.Client) {
				c.CheckRetry = func(context.Context, *http.Response, error) (bool, error) { return false, nil }
			},
		} {
			times := runWithEachClient(t, failure, configure, func(t *testing.T, rt http.RoundTripper, base *testutil.ScriptedTransport) (times []time.Duration) {
				start := time.Now()
				r := testutil.Get(t.Context(), rt, apiURL)
				for _, sent := range base.Requests {
					times = append(times, sent.At.Sub(start))
				}
				return append(times, r.Elapsed)
			})
			assert.Equal(t, [4][]time.Duration{times[0], times[0], times[0], times[0]}, times, "%s, %s", name, settings)
		}
	}
}

// Each outage is slightly shorter than go-retryablehttp's total backoff for its RetryMax.
func TestConvertedClientSurvivesSameOutages(t *testing.T) {
	for name, failure := range failureModes {
		for retryMax, duration := range map[int]time.Duration{2: 2900 * time.Millisecond, 4: 14900 * time.Millisecond, 6: time.Minute} {
			for _, calls := range []int{1, 100} {
				succeeded := runWithEachClient(t, failure, func(c *retryablehttp.Client) { c.RetryMax = retryMax }, func(t *testing.T, rt http.RoundTripper, base *testutil.ScriptedTransport) int {
					time.AfterFunc(duration, func() { base.SetSteps(testutil.Respond(200)) })
					return testutil.CountIf(testutil.RunAtInterval(calls, 100*time.Millisecond, func(int) testutil.Result { return testutil.Get(t.Context(), rt, apiURL) }), testutil.IsSuccess)
				})
				assert.Equal(t, []int{calls, calls, calls}, succeeded[:3], "%s, RetryMax %d", name, retryMax)
				if succeeded[3] < calls {
					t.Logf("%s, RetryMax %d: %d of %d succeeded with the budget and the breaker", name, retryMax, succeeded[3], calls)
				}
			}
		}
	}
}
