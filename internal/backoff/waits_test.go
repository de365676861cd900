package backoff_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestWaitIsChargedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newState(backoff.Config{}, 0)
		assert.False(t, s.IsDelayed())
		assert.True(t, s.StartWait())
		assert.True(t, s.IsDelayed())
		time.Sleep(time.Second)
		assert.False(t, s.StartWait(), "a wait is in progress")
		time.Sleep(time.Second)
		s.EndWait(backoff.BudgetWait, backoff.FailureTime)
		s.EndWait(backoff.DelayWait, backoff.FailureTime)
		chargeWait(s, backoff.BudgetWait, backoff.FailureTime, time.Second)

		assert.Equal(t, 3*time.Second, s.Waited(backoff.BudgetWait))
		assert.Zero(t, s.Waited(backoff.DelayWait))
		assert.Equal(t, 17*time.Second, s.Remaining(backoff.FailureTime))
	})
}

func TestCategoryOf(t *testing.T) {
	for name, test := range map[string]struct {
		config   backoff.Config
		failure  backoff.Failure
		expected backoff.WaitCategory
	}{
		"failure":                    {backoff.Config{}, transient, backoff.FailureTime},
		"429":                        {backoff.Config{}, throttled, backoff.RateLimitTime},
		"Retry-After":                {backoff.Config{MaxAttempts: 3}, backoff.Failure{RetryAfter: 1}, backoff.RateLimitTime},
		"429 with MaxAttempts alone": {backoff.Config{MaxAttempts: 3}, throttled, backoff.FailureTime},
		"429 with RateLimitWait":     {backoff.Config{MaxAttempts: 3, RateLimitWait: time.Second}, throttled, backoff.RateLimitTime},
		"429 with MaxWait":           {backoff.Config{MaxAttempts: 3, MaxWait: time.Second}, throttled, backoff.RateLimitTime},
	} {
		assert.Equal(t, test.expected, newState(test.config, 0).CategoryOf(test.failure), name)
	}
}

func TestCategoriesShareTheGreaterLimit(t *testing.T) {
	for name, test := range map[string]struct{ longer, shorter backoff.WaitCategory }{
		"MaxWait is greater":       {backoff.FailureTime, backoff.RateLimitTime},
		"RateLimitWait is greater": {backoff.RateLimitTime, backoff.FailureTime},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			limits := map[backoff.WaitCategory]time.Duration{test.longer: time.Minute, test.shorter: 10 * time.Second}
			s := newState(backoff.Config{MaxWait: limits[backoff.FailureTime], RateLimitWait: limits[backoff.RateLimitTime]}, 0)
			chargeWait(s, backoff.DelayWait, test.shorter, 4*time.Second)
			assert.Equal(t, 6*time.Second, s.Remaining(test.shorter))
			assert.Equal(t, 56*time.Second, s.Remaining(test.longer))
			chargeWait(s, backoff.DelayWait, test.longer, 55*time.Second)
			assert.Equal(t, time.Second, s.Remaining(test.shorter))
		})
	}
}

func TestAttemptLatencyIsCharged(t *testing.T) {
	type failures = []backoff.Failure
	for name, test := range map[string]struct {
		config   backoff.Config
		failures failures // each takes 1s
		category backoff.WaitCategory
		expected time.Duration
	}{
		"not before the fourth failure":   {backoff.Config{}, failures{transient, transient, transient}, backoff.FailureTime, 0},
		"for all retries from the fourth": {backoff.Config{}, failures{transient, transient, transient, transient}, backoff.FailureTime, 3 * time.Second},
		"for all retries with MaxWait":    {backoff.Config{MaxWait: time.Minute}, failures{transient, transient}, backoff.FailureTime, time.Second},
		"never with MaxAttempts alone":    {backoff.Config{MaxAttempts: 9}, failures{transient, transient, transient, transient}, backoff.FailureTime, 0},
		"for throttled retries":           {backoff.Config{}, failures{throttled, throttled, throttled}, backoff.RateLimitTime, 2 * time.Second},
		"not after a rerouted attempt":    {backoff.Config{}, failures{rerouted, throttled}, backoff.RateLimitTime, 0},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			s := newState(test.config, 0)
			limit := s.Remaining(test.category)
			for _, f := range test.failures {
				f.Latency = time.Second
				failAttempt(s, f, backoff.Observation{})
			}
			assert.Equal(t, test.expected, limit-s.Remaining(test.category))
		})
	}
}

func TestWaitTimeoutAndTightestLimit(t *testing.T) {
	slow := backoff.Failure{Latency: 3 * time.Second}
	for name, test := range map[string]struct {
		timeout  time.Duration
		failure  backoff.Failure
		expected time.Duration
		limit    backoff.TimeLimit
	}{
		"MaxWait":                           {0, slow, 20 * time.Second, backoff.MaxWaitLimit},
		"RateLimitWait":                     {time.Hour, throttled, 2 * time.Minute, backoff.RateLimitWaitLimit},
		"reserves a tenth of the timeout":   {5 * time.Second, transient, 4500 * ms, backoff.DeadlineLimit},
		"reserves at most 1s":               {15 * time.Second, transient, 14 * time.Second, backoff.DeadlineLimit},
		"reserves the last latency":         {10 * time.Second, slow, 4*time.Second - 1, backoff.DeadlineLimit},
		"ignores a timeout's latency":       {10 * time.Second, backoff.Failure{Latency: slow.Latency, TimedOut: true}, 6 * time.Second, backoff.DeadlineLimit},
		"ignores another replica's latency": {10 * time.Second, backoff.Failure{Latency: slow.Latency, Kind: backoff.Rerouted}, 6 * time.Second, backoff.DeadlineLimit},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			s := newState(backoff.Config{}, test.timeout)
			failAttempt(s, test.failure, backoff.Observation{})
			assert.Equal(t, test.expected, s.WaitTimeout(s.CategoryOf(test.failure)))
			assert.Equal(t, test.limit, s.TightestLimit(s.CategoryOf(test.failure)))
		})
	}
}

func TestTightestLimitIsDeadlineIfBothHaveExpired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newState(backoff.Config{MaxWait: time.Second}, 10*time.Second)
		chargeWait(s, backoff.DelayWait, backoff.FailureTime, 10*time.Second)
		assert.Equal(t, backoff.DeadlineLimit, s.TightestLimit(backoff.FailureTime))
	})
}

func TestMaxRetryAfterIsTheLongestThatNextAccepts(t *testing.T) {
	for _, timeout := range []time.Duration{0, time.Minute} {
		for earlierCount := range 2 {
			for excess, expected := range []backoff.StopReason{backoff.Continue, backoff.TimeExhausted} {
				synctest.Test(t, func(t *testing.T) {
					s := newState(backoff.Config{}, timeout)
					failAttempts(s, throttled, earlierCount)
					f := backoff.Failure{Kind: backoff.Throttled, Latency: time.Second}
					time.Sleep(f.Latency)
					f.RetryAfter = s.MaxRetryAfter(f.Latency) + time.Duration(excess)
					s.Record(f, backoff.Observation{})
					_, actual := s.Next(f)
					assert.Equal(t, expected, actual, "timeout %v, %d earlier 429s, Retry-After %v", timeout, earlierCount, f.RetryAfter)
				})
			}
		}
	}
}
