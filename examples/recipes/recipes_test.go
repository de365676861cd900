package recipes_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jarcoal/httpmock"
	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/examples/recipes"
	"github.com/httpretry/httpretry/internal/testutil"
)

func respondWithText(status int, body string, headers ...string) testutil.RoundTripFunc {
	return func(req *http.Request) (*http.Response, error) {
		resp, err := testutil.Respond(status, headers...)(req)
		resp.Body = testutil.TrackBody(strings.NewReader(body))
		return resp, err
	}
}

func TestStopOnPOSTResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := httpretry.Policy{Classify: recipes.StopOnPOSTResponse, MaxAttempts: 3}
		assert.Equal(t, 1, testutil.CountAttempts(t, policy, testutil.Respond(429), "POST"))
		assert.Equal(t, 1, testutil.CountAttempts(t, policy, testutil.Respond(500, "X-Should-Retry", "true"), "POST"))
		assert.Equal(t, 3, testutil.CountAttempts(t, policy, testutil.FailWith(testutil.ErrRefused), "POST"))
		assert.Equal(t, 3, testutil.CountAttempts(t, policy, testutil.Respond(429), "GET"))
	})
}

func TestGitHubPolicyWaitsForRateLimits(t *testing.T) {
	const secondary = `{"message":"You have exceeded a secondary rate limit."}`
	for name, c := range map[string]struct {
		first   testutil.RoundTripFunc
		status  int
		seconds float64
	}{
		"secondary":         {respondWithText(403, secondary, "X-RateLimit-Remaining", "4000", "X-RateLimit-Reset", "3000"), 200, 60},
		"secondary, as 429": {respondWithText(429, secondary), 200, 60},
		"with Retry-After":  {respondWithText(403, secondary, "Retry-After", "30"), 200, 30},
		"primary":           {respondWithText(403, "", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "3000"), 200, 3000},
		"forbidden":         {respondWithText(403, "no", "X-RateLimit-Remaining", "4000"), 403, 0},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, c.first, testutil.Respond(200)), Policy: recipes.GitHubPolicy()}
			results := testutil.RunAtInterval(2, time.Millisecond, func(int) testutil.Result {
				return testutil.Do(tr, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil))
			})
			assert.Equal(t, c.status, results[0].Status)
			for _, r := range results {
				assert.InDelta(t, c.seconds+0.5, r.Elapsed.Seconds(), 0.6, "the throttled call and the new call both wait")
			}
		})
	}
	testutil.RunSynctest(t, "the synthetic Retry-After is not returned to the caller", func(t *testing.T) {
		r := testutil.Get(testutil.WithSingleAttempt(t.Context()), &httpretry.Transport{Base: testutil.NewScriptedTransport(t, respondWithText(403, secondary)), Policy: recipes.GitHubPolicy()}, testutil.URL)
		assert.Empty(t, r.Header)
		assert.Equal(t, secondary, r.Body)
	})
}

func TestStopOnInsufficientQuota(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := httpretry.Policy{Classify: recipes.StopOnInsufficientQuota, MaxAttempts: 3}
		assert.Equal(t, 1, testutil.CountAttempts(t, policy, respondWithText(429, `{"error":{"code":"insufficient_quota"}}`), "POST"))
		assert.Equal(t, 3, testutil.CountAttempts(t, policy, respondWithText(429, `{"error":{"code":"rate_limit_exceeded"}}`), "POST"))
	})
}

func TestWithStartupWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.FailWith(&net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}}))
		for i, step := range []testutil.RoundTripFunc{testutil.FailWith(testutil.ErrRefused), testutil.FailWith(io.EOF), testutil.Respond(503), testutil.Respond(200)} {
			time.AfterFunc(time.Duration(i+1)*time.Minute, func() { base.SetSteps(step) })
		}
		r := testutil.Get(recipes.WithStartupWait(t.Context()), &httpretry.Transport{Base: base}, testutil.URL)
		assert.Equal(t, 200, r.Status)
		assert.InDelta(t, 242, r.Elapsed.Seconds(), 2)
	})
}

func TestKeyByGitHubResourceIsolatesQuotas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		exhausted := testutil.Respond(200, "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", fmt.Sprint(time.Now().Add(50*time.Minute).Unix()))
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, exhausted, testutil.Respond(200)), Policy: recipes.GitHubPolicy(), Key: recipes.KeyByGitHubResource}
		testutil.Get(t.Context(), tr, "https://api.test/repos/o/graphql")
		for _, path := range []string{"/graphql", "/api/graphql", "/search/issues", "/api/v3/search/code"} {
			assert.Zero(t, testutil.Get(t.Context(), tr, "https://api.test"+path).Elapsed, path)
		}
		assert.Equal(t, 50*time.Minute, testutil.Get(t.Context(), tr, "https://api.test/user").Elapsed)
	})
}

func TestSingleAttemptRecipesNeverWait(t *testing.T) {
	for _, step := range []testutil.RoundTripFunc{testutil.Respond(503), testutil.Respond(429, "Retry-After", "9"), testutil.FailWith(testutil.ErrRefused)} {
		synctest.Test(t, func(t *testing.T) {
			start, base := time.Now(), testutil.NewScriptedTransport(t, step)
			withoutRetries, healthChecker := &httpretry.Transport{Base: base}, &httpretry.Transport{Base: step, Policy: recipes.GitHubPolicy()}
			recipes.DisableRetries(withoutRetries)
			for range 100 {
				testutil.Do(withoutRetries, testutil.NewRequest(t.Context(), "PUT", testutil.URL, nil))
				assert.False(t, testutil.IsSuccess(testutil.Get(recipes.WithHealthCheckPolicy(t.Context()), healthChecker, testutil.URL)))
			}
			assert.Equal(t, 100, base.RequestCount())
			assert.Zero(t, time.Since(start))
		})
	}
}

func TestClassifyGitHubRateLimitForGraphQL(t *testing.T) {
	for body, attempts := range map[string]int{
		`{"errors":[{"type":"RATE_LIMITED","message":"API rate limit exceeded"}]}`: 2,
		`{"data":{"viewer":{}}}`:                                  1, // the last call that the quota allowed
		`{"data":{"made":{}},"errors":[{"type":"RATE_LIMITED"}]}`: 1,
	} {
		synctest.Test(t, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, respondWithText(200, body, "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "3000"), testutil.Respond(200))
			r := testutil.Do(&httpretry.Transport{Base: base, Policy: recipes.GitHubPolicy()}, testutil.NewRequest(t.Context(), "POST", "http://api.test/graphql", nil))
			assert.Equal(t, attempts, base.RequestCount(), body)
			assert.InDelta(t, 3000*(attempts-1), r.Elapsed.Seconds(), 1)
		})
	}
}

func TestKeyByModelIsolatesBreakers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr := &httpretry.Transport{Key: recipes.KeyByModel, Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			return testutil.Delay(20*time.Millisecond, testutil.Respond(map[string]int{"big": 529, "small": 200}[req.Header.Get("Model")]))(req)
		})}
		fallbacks := testutil.RunAtInterval(3000, 20*time.Millisecond, func(i int) testutil.Result {
			model := map[bool]string{true: "small", false: "big"}[i%20 == 0]
			return testutil.Do(tr, testutil.NewRequest(recipes.WithModel(t.Context(), model), "POST", testutil.URL, nil, "Model", model))
		})
		assert.Equal(t, 150, testutil.CountIf(fallbacks, func(r testutil.Result) bool { return testutil.IsSuccess(r) && r.Elapsed == 20*time.Millisecond }))
	})
}

func TestDisableDelaysAppliesToEveryPolicy(t *testing.T) {
	for _, policy := range []httpretry.Policy{
		{}, httpretry.ServicePolicy(), httpretry.ToolPolicy(), httpretry.BatchPolicy(), recipes.GitHubPolicy(),
		{MaxAttempts: 10, Backoff: func(int) time.Duration { return time.Hour }},
	} {
		recipes.DisableDelays(&policy)
		checkStatuses := func(t *testing.T, base http.RoundTripper, url string) {
			tr := &httpretry.Transport{Base: base, Policy: policy}
			for _, status := range slices.Repeat([]int{500, 503, 503, 429, 504, 502, 200}, 10) {
				r := testutil.GetWithEvents(t.Context(), tr, fmt.Sprint(url, "?", status))
				assert.Equal(t, status, r.Status)
				assert.True(t, r.StopEvent().Attempt == policy.MaxAttempts || status == 200)
				assert.Zero(t, r.StopEvent().Wait)
			}
		}
		parseStatus := func(req *http.Request) int {
			status, _ := strconv.Atoi(req.URL.RawQuery)
			return status
		}
		mock := httpmock.NewMockTransport()
		mock.RegisterNoResponder(func(req *http.Request) (*http.Response, error) {
			return httpmock.NewStringResponse(parseStatus(req), ""), nil
		})
		checkStatuses(t, mock, testutil.URL)
		server := testutil.Protocol("HTTP1").Serve(t, func(w http.ResponseWriter, r *http.Request) { w.WriteHeader(parseStatus(r)) })
		checkStatuses(t, server.Pool, server.URL)
	}
}
