// Package recipes contains the code that the manual quotes, so that it is
// compiled and tested. It is not a stable API: copy what you need.
package recipes

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/httpretry/httpretry"
)

// StopOnPOSTResponse never retries a POST that received a response, even a 429
// or one with X-Should-Retry.
func StopOnPOSTResponse(req *http.Request, resp *http.Response, _ error) httpretry.Verdict {
	if resp != nil && req.Method == http.MethodPost {
		return httpretry.VerdictStop
	}
	return httpretry.VerdictDefault
}

// ClassifyNginxRateLimit treats a 503, the default status of nginx's limit_req, as throttling.
func ClassifyNginxRateLimit(_ *http.Request, resp *http.Response, _ error) httpretry.Verdict {
	if resp != nil && resp.StatusCode == http.StatusServiceUnavailable {
		return httpretry.VerdictRateLimit
	}
	return httpretry.VerdictDefault
}

// ClassifyGitHubRateLimit detects GitHub's primary and secondary rate limits.
func ClassifyGitHubRateLimit(req *http.Request, resp *http.Response, _ error) httpretry.Verdict {
	if resp == nil {
		return httpretry.VerdictDefault
	}
	rejected := resp.StatusCode == http.StatusForbidden || resp.StatusCode == http.StatusTooManyRequests
	hasLimitHeader := resp.Header.Get("Retry-After") != "" || resp.Header.Get("X-RateLimit-Remaining") == "0"
	switch {
	case hasLimitHeader && rejected:
		return httpretry.VerdictRateLimit
	case hasLimitHeader && strings.HasSuffix(req.URL.Path, "/graphql"): // GraphQL reports throttling as a 200 with no data
		var payload struct {
			Data   *struct{}
			Errors []struct{ Type string }
		}
		_ = json.NewDecoder(resp.Body).Decode(&payload)
		if payload.Data == nil && len(payload.Errors) > 0 && strings.HasPrefix(payload.Errors[0].Type, "RATE_LIMIT") {
			return httpretry.VerdictRateLimit
		}
	case rejected:
		if body, _ := io.ReadAll(resp.Body); bytes.Contains(body, []byte("secondary rate limit")) {
			resp.Header = http.Header{"Retry-After": {"60"}} // the caller still receives the original headers
			return httpretry.VerdictRateLimit
		}
	}
	return httpretry.VerdictDefault
}

// KeyByGitHubResource is a Transport.Key that separates GitHub's per-resource quotas.
func KeyByGitHubResource(req *http.Request) string {
	for _, resource := range []string{"/graphql", "/search/code", "/search/"} {
		if strings.HasPrefix(strings.TrimPrefix(strings.TrimPrefix(req.URL.Path, "/api"), "/v3"), resource) {
			return req.URL.Host + resource
		}
	}
	return req.URL.Host
}

// GitHubPolicy waits for GitHub's rate limits to reset, and queues new calls until then.
func GitHubPolicy() httpretry.Policy {
	policy := httpretry.Policy{Classify: ClassifyGitHubRateLimit, Pace: true, RateLimitWait: 65 * time.Minute}
	return policy
}

// StopOnInsufficientQuota does not retry a 429 that reports an exhausted billing quota.
func StopOnInsufficientQuota(_ *http.Request, resp *http.Response, _ error) httpretry.Verdict {
	if resp != nil && resp.StatusCode == http.StatusTooManyRequests {
		if body, _ := io.ReadAll(resp.Body); bytes.Contains(body, []byte("insufficient_quota")) {
			return httpretry.VerdictStop
		}
	}
	return httpretry.VerdictDefault
}

// WithStartupWait returns a context whose calls wait up to 5 minutes for their host to start.
func WithStartupWait(ctx context.Context) context.Context {
	ctx = httpretry.WithPolicy(ctx, func(p *httpretry.Policy) { p.MaxWait = 5 * time.Minute })
	return ctx
}

// WithHealthCheckPolicy returns a context whose calls make one attempt, with a 2s timeout.
func WithHealthCheckPolicy(ctx context.Context) context.Context {
	ctx = httpretry.WithPolicy(ctx, func(p *httpretry.Policy) {
		*p = httpretry.Policy{MaxAttempts: 1, AttemptTimeout: 2 * time.Second}
	})
	return ctx
}

// DisableRetries turns off transport's retries and circuit breaker, for tests that expect one attempt.
func DisableRetries(transport *httpretry.Transport) {
	transport.Policy, transport.Breaker = httpretry.Policy{MaxAttempts: 1}, httpretry.NoBreaker
}

// DisableDelays removes p's backoff, retry budget and pacing, for tests.
func DisableDelays(p *httpretry.Policy) {
	p.MaxAttempts, p.Backoff = cmp.Or(p.MaxAttempts, 4), func(int) time.Duration { return 0 }
	p.Budget, p.Pace = httpretry.NoBudget, false
}

// ClassifyConsulHealth does not retry the 429 and 503 that mean "warning" and "critical".
func ClassifyConsulHealth(req *http.Request, resp *http.Response, _ error) httpretry.Verdict {
	isHealthStatus := resp != nil && (resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode == http.StatusServiceUnavailable)
	if isHealthStatus && strings.HasPrefix(req.URL.Path, "/v1/agent/health/service/") {
		return httpretry.VerdictStop
	}
	return httpretry.VerdictDefault
}

type modelKey struct{}

// WithModel returns a context for calls to one model.
func WithModel(ctx context.Context, model string) context.Context {
	return context.WithValue(ctx, modelKey{}, model)
}

// KeyByModel is a Transport.Key that gives each model its own breaker, budget and rate limits.
func KeyByModel(req *http.Request) string {
	model, _ := req.Context().Value(modelKey{}).(string)
	return req.URL.Host + " " + model
}
