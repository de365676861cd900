package backoff_test

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/testutil"
	"github.com/httpretry/httpretry/internal/timeutil"
)

const ms = time.Millisecond

var (
	transient   = backoff.Failure{Kind: backoff.Transient}
	serverError = backoff.Failure{Kind: backoff.ServerError}
	throttled   = backoff.Failure{Kind: backoff.Throttled}
	inProgress  = backoff.Failure{Kind: backoff.InProgress}
	staleConn   = backoff.Failure{Kind: backoff.StaleConn}
	rerouted    = backoff.Failure{Kind: backoff.Rerouted}
)

// newState returns the state of a call that starts now. A timeout of 0 means no deadline.
func newState(config backoff.Config, timeout time.Duration) *backoff.State {
	var deadline time.Time
	if timeout > 0 {
		deadline = time.Now().Add(timeout)
	}
	return new(backoff.NewState(&config, time.Now(), deadline))
}

func newConstantBackoff(delay time.Duration) func(int) time.Duration {
	return func(int) time.Duration { return delay }
}

func setJitter(t *testing.T, jitter func() float64) {
	original := timeutil.Jitter
	timeutil.Jitter = jitter
	t.Cleanup(func() { timeutil.Jitter = original })
}

func fixJitter(t *testing.T, jitter float64) { setJitter(t, func() float64 { return jitter }) }

// failAttempt sleeps for f.Latency, records f, and returns the result of Next.
func failAttempt(s *backoff.State, f backoff.Failure, o backoff.Observation) (time.Duration, backoff.StopReason) {
	time.Sleep(f.Latency)
	s.Record(f, o)
	return s.Next(f)
}

func chargeWait(s *backoff.State, kind backoff.WaitKind, category backoff.WaitCategory, duration time.Duration) {
	s.StartWait()
	time.Sleep(duration)
	s.EndWait(kind, category)
}

// failAttempts repeats f, and waits for each delay, until the call stops or has failed maxCount times.
func failAttempts(s *backoff.State, f backoff.Failure, maxCount int) (delays []time.Duration, stop backoff.StopReason) {
	for range maxCount {
		var delay time.Duration
		if delay, stop = failAttempt(s, f, backoff.Observation{}); stop != backoff.Continue {
			break
		}
		chargeWait(s, backoff.DelayWait, s.CategoryOf(f), delay)
		delays = append(delays, delay.Round(ms))
	}
	return delays, stop
}

func TestNextDelays(t *testing.T) {
	linearBackoff := func(retry int) time.Duration { return time.Duration(retry+1) * time.Second }
	retryAfter := func(d time.Duration) backoff.Failure { return backoff.Failure{Kind: backoff.Throttled, RetryAfter: d} }
	for name, test := range map[string]struct {
		config     backoff.Config
		timeout    time.Duration
		failure    backoff.Failure
		expectedMs []int              // with a jitter of 0.5
		stop       backoff.StopReason // after those delays
	}{
		"default jitter narrows from the fourth failure": {failure: transient, expectedMs: []int{100, 200, 400, 1408, 2200, 2200}},
		"default jitter narrows from the fourth 429":     {failure: throttled, expectedMs: []int{100, 200, 400, 1120, 2240, 3500, 3500}},
		"MaxAttempts keeps full jitter": {
			config: backoff.Config{MaxAttempts: 8}, failure: transient,
			expectedMs: []int{100, 200, 400, 800, 1600, 2500, 2500}, stop: backoff.AttemptsExhausted,
		},
		"the last backoff ends at MaxWait": {
			config: backoff.Config{MaxWait: time.Second}, failure: transient,
			expectedMs: []int{100, 200, 400, 300}, stop: backoff.TimeExhausted,
		},
		"the last backoff ends at RateLimitWait": {
			config: backoff.Config{MaxAttempts: 10, RateLimitWait: 500 * ms}, failure: throttled,
			expectedMs: []int{100, 200, 200}, stop: backoff.TimeExhausted,
		},
		"the last backoff leaves a tenth of the timeout": {
			timeout: time.Second, failure: transient, expectedMs: []int{100, 200, 400, 200}, stop: backoff.TimeExhausted,
		},
		"a stale connection has no backoff": {failure: staleConn, expectedMs: []int{0, 0}},
		"a custom backoff has no jitter":    {config: backoff.Config{Backoff: linearBackoff}, failure: transient, expectedMs: []int{1000, 2000, 3000}},
		"a custom backoff applies to a stale connection": {
			config: backoff.Config{Backoff: linearBackoff}, failure: staleConn, expectedMs: []int{1000, 2000},
		},
		"a rerouted attempt has no backoff": {config: backoff.Config{Backoff: linearBackoff}, failure: rerouted, expectedMs: []int{0, 0}},
		"MaxWait shortens a custom backoff": {
			config: backoff.Config{MaxAttempts: 5, MaxWait: 2500 * ms, Backoff: linearBackoff}, failure: transient,
			expectedMs: []int{1000, 1500}, stop: backoff.TimeExhausted,
		},
		"MaxAttempts alone sends every attempt without any delay": {
			config: backoff.Config{MaxAttempts: 3, Backoff: newConstantBackoff(0)}, failure: throttled,
			expectedMs: []int{0, 0}, stop: backoff.AttemptsExhausted,
		},
		"Retry-After jitter is at most a tenth":          {failure: retryAfter(4 * time.Second), expectedMs: []int{4200}},
		"Retry-After jitter is at most 1s":               {failure: retryAfter(time.Minute), expectedMs: []int{60500}},
		"Retry-After jitter is at most half of the rest": {failure: retryAfter(119 * time.Second), expectedMs: []int{119250}, stop: backoff.TimeExhausted},
		"Retry-After equal to RateLimitWait fits":        {failure: retryAfter(2 * time.Minute), expectedMs: []int{120000}, stop: backoff.TimeExhausted},
		"Retry-After above RateLimitWait stops":          {failure: retryAfter(2*time.Minute + 1), stop: backoff.TimeExhausted},
		"Retry-After that ends at the deadline stops":    {timeout: time.Second, failure: retryAfter(time.Second), stop: backoff.TimeExhausted},
		"Retry-After may use the last tenth of the timeout": {
			timeout: time.Second, failure: retryAfter(960 * ms), expectedMs: []int{970}, stop: backoff.TimeExhausted,
		},
		"Retry-After replaces a custom backoff":       {config: backoff.Config{Backoff: linearBackoff}, failure: retryAfter(100 * ms), expectedMs: []int{100, 100}},
		"a backoff extends the fourth Retry-After":    {failure: retryAfter(20 * ms), expectedMs: []int{21, 21, 21, 1120}},
		"MaxAttempts does not extend any Retry-After": {config: backoff.Config{MaxAttempts: 9}, failure: retryAfter(20 * ms), expectedMs: []int{21, 21, 21, 21}},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			fixJitter(t, 0.5)
			count := len(test.expectedMs)
			if test.stop != backoff.Continue {
				count++
			}
			delays, stop := failAttempts(newState(test.config, test.timeout), test.failure, count)
			var actualMs []int
			for _, delay := range delays {
				actualMs = append(actualMs, int(delay/ms))
			}
			assert.Equal(t, test.expectedMs, actualMs)
			assert.Equal(t, test.stop, stop)
		})
	}
}

func TestDefaultAttemptsSpanMaxWaitWithAnyJitter(t *testing.T) {
	for _, jitter := range []float64{0, 0.5, 0.999} {
		synctest.Test(t, func(t *testing.T) {
			fixJitter(t, jitter)
			s := newState(backoff.Config{}, 0)
			failAttempts(s, transient, 100)
			assert.Equal(t, 20*time.Second, s.Waited(backoff.DelayWait), "jitter %v", jitter)
		})
	}
}

func TestOtherWaitsShortenCustomBackoff(t *testing.T) {
	for kind, expected := range map[backoff.WaitKind]time.Duration{
		backoff.DelayWait: 10 * time.Second, backoff.BudgetWait: 5 * time.Second, backoff.BreakerWait: 5 * time.Second,
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newState(backoff.Config{MaxAttempts: 3, Backoff: newConstantBackoff(10 * time.Second)}, 0)
			chargeWait(s, kind, backoff.FailureTime, 15*time.Second)
			actual, _ := failAttempt(s, transient, backoff.Observation{})
			assert.Equal(t, expected, actual, "after 15s of 20s in WaitKind %d", kind)
		})
	}
}

func TestMaxAttemptsAloneRetriesWithoutDelayAfterTimeLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newState(backoff.Config{MaxAttempts: 3}, 0)
		chargeWait(s, backoff.DelayWait, backoff.RateLimitTime, 2*time.Minute)
		delay, stop := failAttempt(s, transient, backoff.Observation{})
		assert.Zero(t, delay)
		assert.Equal(t, backoff.Continue, stop)
	})
}

func TestNextFailsFastAfterGracePeriod(t *testing.T) {
	for name, test := range map[string]struct {
		config          backoff.Config
		failure         backoff.Failure
		outageContinues bool
		expected        backoff.StopReason
	}{
		"default":          {backoff.Config{}, transient, true, backoff.GracePeriodExpired},
		"the outage ended": {backoff.Config{}, transient, false, backoff.Continue},
		"throttled":        {backoff.Config{}, throttled, true, backoff.Continue},
		"rerouted":         {backoff.Config{}, rerouted, true, backoff.Continue},
		"MaxAttempts":      {backoff.Config{MaxAttempts: 3}, transient, true, backoff.Continue},
		"MaxWait":          {backoff.Config{MaxWait: time.Minute}, transient, true, backoff.Continue},
	} {
		s := newState(test.config, 0)
		s.AfterGracePeriod = true
		_, actual := failAttempt(s, test.failure, backoff.Observation{AfterGracePeriod: test.outageContinues})
		assert.Equal(t, test.expected, actual, name)
	}

	_, stop := failAttempt(newState(backoff.Config{}, 0), transient, backoff.Observation{AfterGracePeriod: true})
	assert.Equal(t, backoff.Continue, stop, "Record never sets AfterGracePeriod")
}

func TestPermitsPredictsNextWithoutSideEffects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newState(backoff.Config{}, 0)
		for range 3 {
			failAttempt(s, serverError, backoff.Observation{SuccessCount: 7})
		}
		before := *s
		assert.False(t, s.Permits(serverError, false), "the fourth 500")
		assert.True(t, s.Permits(transient, false), "Permits assumes that no other call has succeeded")
		assert.False(t, s.Permits(transient, true), "after the grace period")
		assert.Equal(t, before, *s)
	})
}

func TestHasSpare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newState(backoff.Config{MaxAttempts: 7, MaxWait: time.Minute}, 0)
		failAttempt(s, transient, backoff.Observation{})
		assert.True(t, s.HasSpare(time.Minute-1))
		assert.False(t, s.HasSpare(time.Minute), "no time remains for another attempt")
		failAttempt(s, transient, backoff.Observation{})
		assert.False(t, s.HasSpare(0), "fewer than 4 attempts remain")
	})
}

func TestRandomCallsSatisfyInvariants(t *testing.T) {
	for seed := range uint64(2000) {
		synctest.Test(t, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 0))
			setJitter(t, rng.Float64)
			pickDuration := func(limit time.Duration) time.Duration { // 0 with a probability of 0.5
				return testutil.PickRandom(rng, 0, time.Duration(rng.Int64N(int64(limit))))
			}
			config := backoff.Config{
				MaxAttempts: testutil.PickRandom(rng, 0, 0, 1, 3, 30), MaxWait: pickDuration(time.Minute), RateLimitWait: pickDuration(time.Minute),
				BaseDelay: pickDuration(3 * time.Second), MaxDelay: pickDuration(10 * time.Second),
			}
			if rng.IntN(4) == 0 {
				config.Backoff = newConstantBackoff(pickDuration(5 * time.Second))
			}
			s := newState(config, pickDuration(time.Minute))
			timeLimit := max(s.Remaining(backoff.FailureTime), s.Remaining(backoff.RateLimitTime))

			for attemptCount := 1; ; attemptCount++ {
				require.Less(t, attemptCount, 1000, "seed %d: the call does not stop", seed)
				f := testutil.PickRandom(rng, transient, transient, serverError, throttled, throttled, inProgress, staleConn, rerouted)
				f.RetryAfter, f.Latency, f.TimedOut = pickDuration(10*time.Second), pickDuration(2*time.Second), rng.IntN(5) == 0
				delay, stop := failAttempt(s, f, backoff.Observation{SuccessCount: rng.Uint64N(2), BreakerBlocks: rng.IntN(2) == 0})
				if stop != backoff.Continue {
					return
				}
				chargeWait(s, backoff.DelayWait, s.CategoryOf(f), delay)

				require.GreaterOrEqual(t, delay, f.RetryAfter, "seed %d: delay is below Retry-After", seed)
				require.LessOrEqual(t, s.Waited(backoff.DelayWait), timeLimit, "seed %d: waits exceed both time limits", seed)
				require.NotEqual(t, config.MaxAttempts, attemptCount, "seed %d: retry after MaxAttempts", seed)
				if f.TimedOut || f.Kind == backoff.Rerouted { // Latency does not predict the next attempt's
					f.Latency = 0
				}
				require.Greater(t, s.UntilDeadline(), f.Latency, "seed %d: the next attempt cannot finish before the deadline", seed)
			}
		})
	}
}
