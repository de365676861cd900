package recipes_test

// The pages on observability, configuration and rate limits quote this code.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func sendAndLog(client *http.Client, req *http.Request, logger *slog.Logger) (*http.Response, error) {
	resp, err := httpretry.Do(client, req)
	if retryErr, ok := errors.AsType[*httpretry.RetryError](err); ok && retryErr.OutcomeUnknown {
		logger.Error("the write may have been processed; reconcile it", "err", retryErr)
	}
	return resp, err
}

func TestSendAndLogReportsOnlyUnknownOutcome(t *testing.T) {
	for method, isLogged := range map[string]bool{"POST": true, "GET": false} {
		testutil.RunSynctest(t, method, func(t *testing.T) {
			var output strings.Builder
			client := &http.Client{Transport: &httpretry.Transport{Base: testutil.Respond(502)}}
			_, err := sendAndLog(client, testutil.NewRequest(t.Context(), method, testutil.URL, nil), slog.New(slog.NewTextHandler(&output, nil)))
			require.ErrorContains(t, err, "cause 502")
			assert.Equal(t, isLogged, strings.Contains(output.String(), "reason unsafe, cause 502, outcome unknown"))
		})
	}
}

func withProgress(ctx context.Context, stderr io.Writer) context.Context {
	ctx = httpretry.WithEvents(ctx, func(e httpretry.Event) {
		if e.Kind != httpretry.EventStop && e.Wait > 0 {
			fmt.Fprintf(stderr, "%s: %s, up to %v\n", e.Host, e.Kind, e.Wait.Round(time.Second))
		}
	})
	return ctx
}

func TestWithProgressPrintsEachWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var output strings.Builder
		transport := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(503, "Retry-After", "2"), testutil.Respond(200))}
		testutil.Get(withProgress(t.Context(), &output), transport, "http://api.test")
		assert.Equal(t, "api.test: retry, up to 2s\n", output.String())
	})
}

func TestWithPolicyOverridesModifiedPreset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := httpretry.ServicePolicy()
		policy.AttemptTimeout = 2 * time.Second
		transport := &httpretry.Transport{Policy: policy}

		transport.Base = testutil.NewScriptedTransport(t, testutil.Hang)
		ctx := t.Context()
		assert.Equal(t, 3, testutil.GetWithEvents(ctx, transport, testutil.URL).StopEvent().Attempt)

		ctx = httpretry.WithPolicy(ctx, func(p *httpretry.Policy) { p.MaxAttempts = 1 })
		assert.Equal(t, 2*time.Second, testutil.Get(ctx, transport, testutil.URL).Elapsed)
	})
}

func TestPaceDelaysNewCallUntilQuotaResets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &httpretry.Transport{Policy: httpretry.Policy{Pace: true, RateLimitWait: 10 * time.Minute}}

		exhausted := testutil.Respond(200, "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "300")
		transport.Base = testutil.NewScriptedTransport(t, exhausted, testutil.Respond(200))
		assert.Zero(t, testutil.Get(t.Context(), transport, testutil.URL).Elapsed)
		assert.Equal(t, 5*time.Minute, testutil.Get(t.Context(), transport, testutil.URL).Elapsed)
	})
}
