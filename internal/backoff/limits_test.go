package backoff_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/backoff"
)

func TestTimeLimits(t *testing.T) {
	for name, test := range map[string]struct {
		config                 backoff.Config
		maxWait, rateLimitWait time.Duration
	}{
		"default":                           {backoff.Config{}, 20 * time.Second, 2 * time.Minute},
		"RateLimitWait defaults to MaxWait": {backoff.Config{MaxWait: time.Hour}, time.Hour, time.Hour},
		"both are set":                      {backoff.Config{MaxWait: time.Hour, RateLimitWait: time.Second}, time.Hour, time.Second},
		"MaxAttempts sums the backoffs":     {backoff.Config{MaxAttempts: 4}, (200 + 400 + 800) * ms, 2 * time.Minute},
		"the sum of 1000 backoffs":          {backoff.Config{MaxAttempts: 1001, BaseDelay: 5 * time.Second}, 5000 * time.Second, 2 * time.Minute},
		"the sum saturates":                 {backoff.Config{MaxAttempts: math.MaxInt, BaseDelay: time.Hour}, backoff.NoTimeout / 2, 2 * time.Minute},
	} {
		s := newState(test.config, 0)
		assert.Equal(t, test.maxWait, s.Remaining(backoff.FailureTime), name)
		assert.Equal(t, test.rateLimitWait, s.Remaining(backoff.RateLimitTime), name)
		assert.Equal(t, test.config.MaxWait > 0, s.FailFastDisabled, name)
	}
}

func TestMaxDelayAndMaxProbeInterval(t *testing.T) {
	linearBackoff := func(retry int) time.Duration { return time.Duration(retry+1) * 100 * ms }
	unusedBackoff := func(int) time.Duration { panic("Config.Backoff was called with MaxAttempts 1") }
	for name, test := range map[string]struct {
		config                     backoff.Config
		maxDelay, maxProbeInterval time.Duration
	}{
		"default":                         {backoff.Config{}, 5 * time.Second, 0},
		"long BaseDelay":                  {backoff.Config{BaseDelay: time.Minute}, time.Minute, 0},
		"short MaxDelay":                  {backoff.Config{MaxDelay: time.Second}, time.Second, 250 * ms},
		"few attempts":                    {backoff.Config{MaxAttempts: 2}, 5 * time.Second, 0},
		"backoffs below 4ms":              {backoff.Config{MaxAttempts: 3, BaseDelay: ms}, 5 * time.Second, ms / 2},
		"custom backoff":                  {backoff.Config{Backoff: linearBackoff}, 1500 * ms, 375 * ms},
		"custom backoff with 3 attempts":  {backoff.Config{Backoff: linearBackoff, MaxAttempts: 3}, 200 * ms, 50 * ms},
		"custom backoff with 99 attempts": {backoff.Config{Backoff: linearBackoff, MaxAttempts: 99}, 1500 * ms, 375 * ms},
		"custom backoff with 1 attempt":   {backoff.Config{Backoff: unusedBackoff, MaxAttempts: 1}, 5 * time.Second, 0},
		"custom backoff of 0":             {backoff.Config{Backoff: newConstantBackoff(0)}, 0, 1},
	} {
		s := newState(test.config, 0)
		assert.Equal(t, test.maxDelay, s.MaxDelay, name)
		assert.Equal(t, test.maxProbeInterval, s.MaxProbeInterval, name)
		assert.Equal(t, test.config.Backoff != nil, s.HasCustomBackoff(), name)
	}
}

func TestMaxBackoff(t *testing.T) {
	exponentialBackoff := func(retry int) time.Duration { return time.Second << retry }
	for name, test := range map[string]struct {
		config       backoff.Config
		failureCount int
		expected     time.Duration
	}{
		"before any failure":         {backoff.Config{}, 0, 200 * ms},
		"doubles":                    {backoff.Config{}, 5, 3200 * ms},
		"is capped":                  {backoff.Config{}, 6, 5 * time.Second},
		"does not overflow":          {backoff.Config{}, 100, 5 * time.Second},
		"MaxDelay below BaseDelay":   {backoff.Config{MaxDelay: ms}, 1, ms},
		"custom is not capped":       {backoff.Config{Backoff: exponentialBackoff}, 21, time.Second << 20},
		"custom overflows":           {backoff.Config{Backoff: exponentialBackoff}, 100, time.Second << 14},
		"custom is negative at once": {backoff.Config{Backoff: func(retry int) time.Duration { return time.Duration(retry - 1) }}, 1, 0},
	} {
		s := newState(test.config, 0)
		for range test.failureCount {
			s.Record(transient, backoff.Observation{})
		}
		assert.Equal(t, test.expected, s.MaxBackoff(), name)
	}
}
