package blackbox

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestRetryAfterThatExceedsTheLimits(t *testing.T) {
	for _, c := range []struct {
		status         int
		retryAfter     string
		policy         httpretry.Policy
		timeout        time.Duration
		expectedStatus int
		expectedWait   time.Duration // within 2s
	}{
		{502, "60", httpretry.Policy{}, 30 * time.Second, 200, 0},
		{522, "120", httpretry.Policy{}, 30 * time.Second, 200, 0},
		{502, "60", httpretry.ServicePolicy(), time.Hour, 200, 0},
		{522, "120", httpretry.ServicePolicy(), time.Hour, 200, 0},
		{500, "30", httpretry.Policy{}, 30*time.Second + 150*time.Millisecond, 200, 0}, // no time would remain for the attempt
		{502, "60", httpretry.Policy{}, time.Hour, 200, time.Minute},
		{503, "60", httpretry.Policy{}, 30 * time.Second, 503, 0},
		{429, "60", httpretry.ServicePolicy(), time.Hour, 429, 0},
		{403, "60", httpretry.Policy{AlsoRetry: []int{403}}, 30 * time.Second, 403, 0}, // GitHub's secondary rate limit
	} {
		testutil.RunSynctest(t, fmt.Sprint(c.status, " ", c.retryAfter, " ", c.timeout), func(t *testing.T) {
			failure := testutil.Delay(100*time.Millisecond, testutil.Respond(c.status, "Retry-After", c.retryAfter))
			transport := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, failure, testutil.Respond(200)), Policy: c.policy}
			result := testutil.Get(testutil.WithTimeout(t, c.timeout), transport, testutil.URL)
			assert.Equal(t, c.expectedStatus, result.Status)
			assert.GreaterOrEqual(t, result.Elapsed, c.expectedWait)
			assert.Less(t, result.Elapsed, c.expectedWait+2*time.Second)
		})
	}
}
