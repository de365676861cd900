package blackbox

import (
	"math"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jarcoal/httpmock"
	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
)

func TestOpenBreakerIsKeptForAnHourAfterCooldown(t *testing.T) {
	const failureThreshold = 3
	for name, tc := range map[string]struct {
		cooldown, idleTime time.Duration
		expectedAttempts   int
	}{
		"one probe":        {20 * time.Second, time.Hour, 1},
		"expired":          {20 * time.Second, 2 * time.Hour, failureThreshold},
		"maximum cooldown": {math.MaxInt64, 2 * time.Hour, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				base := httpmock.NewMockTransport()
				base.RegisterResponder(http.MethodGet, "http://api.test/", httpmock.NewStringResponder(http.StatusServiceUnavailable, ""))
				client := &http.Client{Transport: &httpretry.Transport{
					Base: base, Policy: httpretry.Policy{MaxAttempts: 1},
					Breaker: &httpretry.Breaker{Failures: failureThreshold, Cooldown: tc.cooldown},
				}}
				countAttempts := func() int {
					base.ZeroCallCounters()
					for range 10 {
						if resp, err := client.Get("http://api.test/"); err == nil {
							assert.NoError(t, resp.Body.Close())
						}
					}
					return base.GetTotalCallCount()
				}
				assert.Equal(t, failureThreshold, countAttempts())
				time.Sleep(tc.idleTime)
				assert.Equal(t, tc.expectedAttempts, countAttempts())
			})
		})
	}
}
