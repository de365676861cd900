package admission_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/ratelimit"
	"github.com/httpretry/httpretry/internal/testutil"
)

// acquireInBackground returns once c.acquire has blocked. The wait ends with the test.
func (c *call) acquireInBackground(delay time.Duration) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.acquire(delay)
	}()
	c.t.Cleanup(func() { <-done })
	synctest.Wait()
}

func TestAcquireWaitsForDelay(t *testing.T) {
	runFixture(t, "not before a first attempt", func(t *testing.T, f *fixture) {
		c := f.beginCall()
		c.assertAcquire(time.Second, admission.Admitted, 0)
		assert.Empty(t, c.waits)
	})
	runFixture(t, "a backoff is charged to MaxWait", func(t *testing.T, f *fixture) {
		c := f.runCall(badGateway)
		c.assertAcquire(time.Second, admission.Admitted, time.Second)
		assert.Equal(t, []wait{{backoff.DelayWait, time.Second}}, c.waits)
		assert.Equal(t, 19*time.Second, c.Backoff().Remaining(backoff.FailureTime))
	})
	runFixture(t, "a Retry-After is not charged to MaxWait", func(t *testing.T, f *fixture) {
		c := f.runCall(withRetryAfter(badGateway, time.Second))
		c.assertAcquire(time.Second, admission.Admitted, time.Second)
		assert.Equal(t, 20*time.Second, c.Backoff().Remaining(backoff.FailureTime))
	})
}

func TestCancellationEndsEveryWait(t *testing.T) {
	for name, test := range map[string]struct {
		setUp   func(*fixture)
		outcome admission.Outcome
		delay   time.Duration
	}{
		"backoff":    {func(*fixture) {}, badGateway, time.Second},
		"rate limit": {func(*fixture) {}, throttled, time.Second},
		"budget":     {func(f *fixture) { f.Budget.Custom = &mockBudget{} }, badGateway, 0},
		"breaker":    {func(f *fixture) { f.Breaker.FailureThreshold = 1 }, badGateway, 0},
	} {
		runFixture(t, name+" by the context", func(t *testing.T, f *fixture) {
			test.setUp(f)
			c := f.beginRequest(newRequest(testutil.CancelAfter(t, 10*ms), defaultURL))
			c.sendAttempts(test.outcome)
			c.assertAcquire(test.delay, admission.Canceled, 10*ms)
		})
		runFixture(t, name+" by Request.Cancel", func(t *testing.T, f *fixture) {
			test.setUp(f)
			req := newRequest(t.Context(), defaultURL)
			req.Cancel = testutil.CancelAfter(t, 10*ms).Done() //nolint:staticcheck // http.Client.Timeout still uses Request.Cancel
			c := f.beginRequest(req)
			c.sendAttempts(test.outcome)
			c.assertAcquire(test.delay, admission.Canceled, 10*ms)
		})
	}
	runFixture(t, "before the first attempt", func(t *testing.T, f *fixture) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		f.beginRequest(newRequest(ctx, defaultURL)).assertAcquire(0, admission.Canceled, 0)
	})
}

func TestAcquireWaitsForToken(t *testing.T) {
	for name, test := range map[string]struct {
		config   backoff.Config
		expected time.Duration
	}{
		"default timeout":                      {backoff.Config{}, 20 * time.Second},
		"a short MaxDelay shortens the wait":   {backoff.Config{MaxDelay: time.Second}, 2500 * ms},
		"MaxWait takes priority over MaxDelay": {backoff.Config{MaxDelay: time.Second, MaxWait: time.Minute}, time.Minute},
	} {
		runFixture(t, name, func(t *testing.T, f *fixture) {
			f.Backoff, f.Budget.Custom = test.config, &mockBudget{}
			c := f.runCall(badGateway)
			c.assertAcquire(500*ms, admission.NoToken, test.expected)
			assert.Equal(t, []wait{{backoff.BudgetWait, test.expected}}, c.waits)
			assert.Equal(t, test.expected, c.Backoff().Waited(backoff.BudgetWait))
		})
	}
	runFixture(t, "the wait overlaps the backoff", func(t *testing.T, f *fixture) {
		f.Budget.Custom = &mockBudget{balance: 1, availableAt: time.Now().Add(1500 * ms)}
		c := f.runCall(badGateway)
		c.assertAcquire(5*time.Second, admission.Admitted, 5*time.Second)
		assert.Equal(t, []wait{{backoff.BudgetWait, 20 * time.Second}, {backoff.DelayWait, 3 * time.Second}}, c.waits)
	})
	runFixture(t, "at most 64 calls wait, except with MaxWait", func(_ *testing.T, f *fixture) {
		f.Budget.Custom, f.Breaker.Disabled = &mockBudget{}, true
		for range 63 {
			f.runCall(badGateway).acquireInBackground(0)
		}
		f.runCall(badGateway).assertAcquire(0, admission.NoToken, 20*time.Second)
		synctest.Wait()
		for range 64 {
			f.runCall(badGateway).acquireInBackground(0)
		}
		f.runCall(badGateway).assertAcquire(0, admission.NoToken, 0)
		f.Backoff.MaxWait = time.Second
		f.runCall(badGateway).assertAcquire(0, admission.NoToken, time.Second)
	})
	runFixture(t, "a recovery token replaces an empty budget", func(_ *testing.T, f *fixture) {
		f.Budget.Custom = &mockBudget{}
		c := f.openBreaker()
		f.runCall(success)
		c.assertAcquire(0, admission.Admitted, 0)
	})
	runFixture(t, "a blocked call takes its token after the breaker releases it", func(t *testing.T, f *fixture) {
		f.Budget.Custom = &mockBudget{balance: 1}
		c := f.openBreaker()
		c.acquireInBackground(0)
		assert.EqualValues(t, 1, f.getHealth().Credit)
		time.Sleep(100 * ms)
		assert.Zero(t, f.getHealth().Credit)
	})
	runFixture(t, "the call moves to the breaker's queue if that opens", func(t *testing.T, f *fixture) {
		f.Budget.Custom, f.Breaker.FailureThreshold = &mockBudget{}, 2
		c := f.runCall(badGateway)
		c.acquireInBackground(0)
		time.Sleep(990 * ms)
		f.runCall(badGateway)
		time.Sleep(20 * ms)
		assert.Equal(t, 1, f.getHealth().Waiting)
	})
}

func TestAcquireWaitsForBreaker(t *testing.T) {
	runFixture(t, "a first attempt becomes the probe", func(t *testing.T, f *fixture) {
		f.openBreaker()
		c := f.beginCall()
		c.assertAcquire(0, admission.Admitted, 90*ms)
		assert.Equal(t, []wait{{backoff.BreakerWait, 20 * time.Second}}, c.waits)
		assert.Equal(t, 90*ms, c.Backoff().Waited(backoff.BreakerWait))
		cause, nextProbe := c.LastBreakerStatus()
		assert.Equal(t, "502", cause)
		assert.Equal(t, time.Now(), nextProbe)
	})
	runFixture(t, "a breaker opens during a backoff that outlasts the destination's state", func(t *testing.T, f *fixture) {
		f.Backoff.MaxWait = time.Hour
		f.runCall(badGateway).acquireInBackground(90 * time.Second)
		time.Sleep(90*time.Second - ms)
		f.openBreaker()
		time.Sleep(2 * ms)
		assert.Equal(t, 1, f.getHealth().Waiting)
	})
	runFixture(t, "a request with another path is not blocked", func(t *testing.T, f *fixture) {
		f.openBreaker()
		f.beginRequest(newRequest(t.Context(), defaultURL+"other")).assertAcquire(0, admission.Admitted, 0)
	})
	runFixture(t, "a rerouted attempt shares the probe's admission", func(_ *testing.T, f *fixture) {
		f.openBreaker()
		f.runCall(rerouted).assertAcquire(0, admission.Admitted, 0)
	})
	runFixture(t, "a failed probe is requeued behind later calls", func(t *testing.T, f *fixture) {
		f.openBreaker()
		first := f.runCall(badGateway)
		later := f.beginCall()
		later.acquireInBackground(0)
		time.Sleep(ms)
		assert.Equal(t, admission.Admitted, first.acquire(0))
		assert.Zero(t, f.getHealth().Waiting)
	})
	runFixture(t, "BreakerConfig.MaxWait limits the sum of a call's waits", func(t *testing.T, f *fixture) {
		f.Breaker.MaxWait = 100 * ms
		f.openBreaker()
		c := f.runCall(badGateway)
		c.assertAcquire(0, admission.CircuitOpen, 10*ms)
		assert.Equal(t, backoff.NoTimeLimit, c.ExpiredLimit())
	})
	runFixture(t, "the call's MaxWait expires", func(t *testing.T, f *fixture) {
		f.Backoff.MaxWait = 50 * ms
		c := f.openBreaker()
		c.assertAcquire(0, admission.CircuitOpen, 50*ms)
		assert.Equal(t, backoff.MaxWaitLimit, c.ExpiredLimit())
	})
	runFixture(t, "the queue is full", func(t *testing.T, f *fixture) {
		f.Breaker.MaxWaiters = 1
		f.openBreaker().acquireInBackground(0)
		c := f.beginCall()
		c.assertAcquire(0, admission.CircuitOpen, 0)
		cause, _ := c.LastBreakerStatus()
		assert.Equal(t, "502", cause)
	})
	runFixture(t, "a call fails fast only if it was blocked after the grace period", func(t *testing.T, f *fixture) {
		f.openBreaker()
		for startedAt := time.Now(); time.Since(startedAt) < 20*time.Second; {
			assert.False(t, f.runCall(badGateway).Backoff().AfterGracePeriod)
		}
		assert.True(t, f.runCall(badGateway).Backoff().AfterGracePeriod)

		c := f.beginRequest(newRequest(t.Context(), defaultURL+"other"))
		c.sendAttempts(badGateway, badGateway)
		assert.Contains(t, c.waits, wait{backoff.BreakerWait, 20 * time.Second}, "its first attempt was not blocked")
	})
	for delay, expected := range map[time.Duration]admission.Denial{5*time.Second - 1: admission.CircuitOpen, 5 * time.Second: admission.Admitted} {
		runFixture(t, "a cooldown of 5s and a delay of "+delay.String(), func(t *testing.T, f *fixture) {
			f.Breaker.Shared, f.Breaker.Cooldown = &admission.Breakers{}, 5*time.Second
			c := f.openBreaker()
			assert.Equal(t, expected, c.acquire(delay))
			assert.Equal(t, expected == admission.Admitted, c.elapsed > 0, "a rejected retry does not sleep")
		})
	}
}

func TestAcquireWaitsForRateLimit(t *testing.T) {
	runFixture(t, "a throttled call spends its delay in its credential's queue", func(t *testing.T, f *fixture) {
		c := f.beginRequest(newRequest(t.Context(), defaultURL, "Authorization", "a"))
		c.sendAttempts(throttled)
		c.acquireInBackground(time.Second)
		assert.Equal(t, 1, f.getHealth("Authorization", "a").RateLimited)
		assert.Zero(t, f.getHealth("Authorization", "b").RateLimited)
		synctest.Sleep(time.Second)
		assert.Equal(t, []wait{{backoff.DelayWait, time.Second}, {backoff.QueueWait, 2 * time.Minute}}, c.waits)
		assert.Equal(t, time.Second, c.Backoff().Waited(backoff.QueueWait))
	})
	runFixture(t, "a new call is not queued", func(_ *testing.T, f *fixture) {
		f.runCall(withRetryAfter(throttled, time.Second))
		f.beginCall().assertAcquire(0, admission.Admitted, 0)
	})
	runFixture(t, "RateLimitWait expires before the probe", func(t *testing.T, f *fixture) {
		f.Backoff.RateLimitWait = 50 * ms
		c := f.runCall(throttled)
		c.assertAcquire(0, admission.TimedOut, 50*ms)
		assert.Equal(t, backoff.RateLimitWaitLimit, c.ExpiredLimit())
	})
	runFixture(t, "with MaxAttempts alone, the retry is sent after its longest backoff", func(_ *testing.T, f *fixture) {
		f.Backoff = backoff.Config{MaxAttempts: 5, BaseDelay: 20 * ms}
		f.runCall(throttled).assertAcquire(0, admission.Admitted, 20*ms)
		f.runCall(withRetryAfter(throttled, time.Second)).assertAcquire(1050*ms, admission.Admitted, 1050*ms) // but never before its delay
	})
	for name, test := range map[string]struct {
		config     backoff.Config
		outcome    admission.Outcome
		isDeferred bool
	}{
		"default":        {backoff.Config{}, throttled, true},
		"Retry-After":    {backoff.Config{}, withRetryAfter(throttled, ms), false},
		"short MaxDelay": {backoff.Config{MaxDelay: 4 * time.Second}, throttled, false},
	} {
		runFixture(t, "probe interval after 20s of 429s: "+name, func(t *testing.T, f *fixture) {
			f.Backoff = test.config
			c := f.beginCall()
			for startedAt := time.Now(); time.Since(startedAt) < 20*time.Second; {
				c.sendAttempts(test.outcome)
			}
			assert.Equal(t, test.isDeferred, c.elapsed > 2*time.Second, "interval %v", c.elapsed)
		})
	}
}

func TestAcquirePacesNewCalls(t *testing.T) {
	for name, test := range map[string]struct{ timeout, expected time.Duration }{
		"until Retry-After ends":        {time.Hour, 10 * time.Second},
		"for at most half of a timeout": {4 * time.Second, 2 * time.Second},
	} {
		runFixture(t, name, func(t *testing.T, f *fixture) {
			f.Pace = true
			f.runCall(withRetryAfter(throttled, 10*time.Second))
			f.beginRequest(newRequest(testutil.WithTimeout(t, test.timeout), defaultURL)).assertAcquire(0, admission.Admitted, test.expected)
		})
	}
	runFixture(t, "ahead of a call that is throttled repeatedly", func(t *testing.T, f *fixture) {
		f.Pace = true
		f.runCall(success) // gives the pacer a rate
		c := f.runCall(throttled, throttled)
		f.beginCall().acquireInBackground(0)
		time.Sleep(ms)
		assert.Equal(t, admission.Admitted, c.acquire(0))
		assert.Zero(t, f.getHealth().RateLimited)
	})
	runFixture(t, "but not a rerouted attempt", func(_ *testing.T, f *fixture) {
		f.Pace = true
		c := f.runCall(rerouted)
		f.runCall(withRetryAfter(throttled, 10*time.Second))
		c.assertAcquire(0, admission.Admitted, 0)
	})
}

func TestFullRateLimitQueueRejectsOnlyThrottledCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.Pace = true
		c := f.runCall(withRetryAfter(throttled, 10*time.Second))
		for range ratelimit.MaxWaiters {
			f.beginCall().acquireInBackground(0)
		}
		c.assertAcquire(10*time.Second, admission.QueueFull, 0)
		f.beginCall().assertAcquire(0, admission.Admitted, 0)
	})
}

func TestExpire(t *testing.T) {
	runFixture(t, "names the time limit", func(t *testing.T, f *fixture) {
		c := f.runCall(badGateway)
		assert.Equal(t, admission.TimedOut, c.expire())
		assert.Equal(t, backoff.MaxWaitLimit, c.ExpiredLimit())
	})
	runFixture(t, "names an open breaker, unless Retry-After is the cause", func(t *testing.T, f *fixture) {
		assert.Equal(t, admission.CircuitOpen, f.openBreaker().expire())
		assert.Equal(t, admission.TimedOut, f.runCall(withRetryAfter(overloaded, time.Hour)).expire())
	})
	runFixture(t, "delays calls after 10 whose Retry-After is too long", func(t *testing.T, f *fixture) {
		f.Backoff.RateLimitWait = 5 * time.Second
		for i := range 11 {
			c := f.runCall(withRetryAfter(throttled, time.Hour))
			assert.Equal(t, admission.TimedOut, c.expire())
			if i < 10 {
				assert.Empty(t, c.waits)
				continue
			}
			assert.Equal(t, []wait{{backoff.QueueWait, 5 * time.Second}}, c.waits)
			assert.Equal(t, 5*time.Second, c.Backoff().Waited(backoff.QueueWait))
		}
	})
}
