package httpretry_test

import (
	"context"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

var fourAttempts = httpretry.Policy{MaxAttempts: 4}

func TestValidationErrorNamesField(t *testing.T) {
	cyclic := &httpretry.Transport{}
	cyclic.Base = cyclic
	for field, transport := range map[string]*httpretry.Transport{
		"Transport.Base":              cyclic,
		"Transport.AttemptHeader":     {AttemptHeader: "Retry: Attempt"},
		"Policy.MaxAttempts":          {Policy: httpretry.Policy{MaxAttempts: -1}},
		"Policy.BaseDelay":            {Policy: httpretry.Policy{BaseDelay: -time.Second}},
		"Policy.MaxDelay":             {Policy: httpretry.Policy{MaxDelay: -time.Second}},
		"Policy.MaxWait":              {Policy: httpretry.Policy{MaxWait: -time.Second}},
		"Policy.RateLimitWait":        {Policy: httpretry.Policy{RateLimitWait: -time.Second}},
		"Policy.BufferResponse":       {Policy: httpretry.Policy{BufferResponse: -1}},
		"Policy.AttemptTimeout":       {Policy: httpretry.Policy{AttemptTimeout: -time.Second}},
		"Policy.HedgeAfter":           {Policy: httpretry.Policy{HedgeAfter: -time.Second}},
		"Policy.StallTimeout":         {Policy: httpretry.Policy{StallTimeout: -time.Second}},
		"Policy.MaxBodyCopy":          {Policy: httpretry.Policy{MaxBodyCopy: -2}},
		"Policy.AlsoRetry":            {Policy: httpretry.Policy{AlsoRetry: []int{200}}},
		"Policy.NeverRetry":           {Policy: httpretry.Policy{NeverRetry: []int{5000}}},
		"Policy.Budget":               {Policy: httpretry.Policy{Budget: (*httpretry.LocalBudget)(nil)}},
		"LocalBudget.Ratio":           {Policy: httpretry.Policy{Budget: &httpretry.LocalBudget{Ratio: math.NaN()}}},
		"LocalBudget.Reserve":         {Policy: httpretry.Policy{Budget: &httpretry.LocalBudget{Reserve: -1}}},
		"Breaker.Failures":            {Breaker: &httpretry.Breaker{Failures: -1}},
		"Breaker.QuietFailures":       {Breaker: &httpretry.Breaker{QuietFailures: -1}},
		"Breaker.MaxWait":             {Breaker: &httpretry.Breaker{MaxWait: -time.Second}},
		"Breaker.MaxWaiters":          {Breaker: &httpretry.Breaker{MaxWaiters: -1}},
		"Breaker.Cooldown":            {Breaker: &httpretry.Breaker{Cooldown: -1}},
		"Policy.IdempotencyKeyHeader": {Policy: httpretry.Policy{IdempotencyKeyHeader: "Key: 1"}},
	} {
		if transport.Base == nil {
			transport.Base = testutil.Respond(200)
		}
		body := testutil.TrackBody(strings.NewReader("x"))
		assert.ErrorContains(t, testutil.Do(transport, testutil.NewRequest(t.Context(), "PUT", testutil.URL, body)).Err, field)
		assert.EqualValues(t, 1, body.Closes.Load(), field)
	}
	ctx := httpretry.WithPolicy(t.Context(), func(p *httpretry.Policy) { p.MaxAttempts = -3 })
	assert.ErrorContains(t, testutil.Get(ctx, &httpretry.Transport{Base: testutil.Respond(200)}, testutil.URL).Err, "Policy.MaxAttempts")
}

func TestWithPolicyModifiesCopy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(409)), Policy: httpretry.Policy{AlsoRetry: []int{408}}}
		ctx := httpretry.WithPolicy(t.Context(), func(p *httpretry.Policy) { p.AlsoRetry[0], p.MaxAttempts = 409, 2 })
		childCtx := httpretry.WithPolicy(ctx, func(p *httpretry.Policy) { p.MaxAttempts++ })
		assert.Equal(t, 3, testutil.GetWithEvents(childCtx, transport, testutil.URL).StopEvent().Attempt)
		assert.Equal(t, 2, testutil.GetWithEvents(ctx, transport, testutil.URL).StopEvent().Attempt)
		assert.Equal(t, 1, testutil.GetWithEvents(t.Context(), transport, testutil.URL).StopEvent().Attempt)
	})
}

func TestNilContextOptionsAreIgnored(t *testing.T) {
	ctx := httpretry.WithEvents(httpretry.WithPolicy(t.Context(), nil), nil)
	assert.Equal(t, 500, testutil.Get(ctx, testutil.NewFastTransport(testutil.Respond(500)), testutil.URL).Status)
}

func TestAttemptCountAndDuration(t *testing.T) {
	type bounds struct{ min, max float64 }
	respond, refused, reset := testutil.Respond, testutil.FailWith(testutil.ErrRefused), testutil.FailWith(testutil.ErrReset)
	noSuchHost := testutil.FailWith(&net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}})
	oneMinuteWait, twoHourRateLimitWait := httpretry.Policy{MaxWait: time.Minute}, httpretry.Policy{RateLimitWait: 2 * time.Hour}
	longDelays := httpretry.Policy{MaxAttempts: 11, BaseDelay: time.Minute, MaxDelay: 5 * time.Minute}
	for name, tc := range map[string]struct {
		step              testutil.RoundTripFunc
		policy            httpretry.Policy
		othersSucceed     bool // concurrent calls to the same host succeed
		attempts, seconds bounds
	}{
		"500":                               {step: respond(500), attempts: bounds{4, 4}, seconds: bounds{0, 1.4}},
		"504":                               {step: respond(504), attempts: bounds{10, 16}, seconds: bounds{20, 20}},
		"connection reset":                  {step: reset, attempts: bounds{10, 16}, seconds: bounds{20, 20}},
		"502":                               {step: respond(502), attempts: bounds{10, 16}, seconds: bounds{20, 20}},
		"connection refused":                {step: refused, attempts: bounds{10, 16}, seconds: bounds{20, 20}},
		"slow 504":                          {step: testutil.Delay(30*time.Second, respond(504)), attempts: bounds{4, 4}, seconds: bounds{120, 121.4}},
		"AlsoRetry status":                  {step: respond(404), policy: httpretry.Policy{AlsoRetry: []int{404}}, attempts: bounds{4, 4}, seconds: bounds{0, 1.4}},
		"503 with Retry-After":              {step: respond(503, "Retry-After", "1"), attempts: bounds{16, 16}, seconds: bounds{20, 35}},
		"503 while others succeed":          {step: respond(503), othersSucceed: true, attempts: bounds{4, 4}, seconds: bounds{0, 1.4}},
		"503 with tiny delays":              {step: respond(503), policy: httpretry.Policy{MaxDelay: time.Millisecond}, attempts: bounds{16, 16}, seconds: bounds{0, 0.016}},
		"429":                               {step: respond(429), attempts: bounds{15, 28}, seconds: bounds{100, 120}},
		"429, short Retry-After":            {step: respond(429, "Retry-After", "1"), attempts: bounds{30, 40}, seconds: bounds{100, 120}},
		"429, long Retry-After":             {step: respond(429, "Retry-After", "50"), attempts: bounds{3, 3}, seconds: bounds{100, 103}},
		"429 while others succeed":          {step: respond(429), othersSucceed: true, attempts: bounds{30, 40}, seconds: bounds{100, 120}},
		"MaxAttempts, 503":                  {step: respond(503), policy: httpretry.Policy{MaxAttempts: 6}, attempts: bounds{6, 6}, seconds: bounds{0, 6.2}},
		"MaxAttempts, 429":                  {step: respond(429), policy: fourAttempts, attempts: bounds{4, 4}, seconds: bounds{0, 1.4}},
		"MaxAttempts above 40, 429":         {step: respond(429, "Retry-After", "1"), policy: httpretry.Policy{MaxAttempts: 50}, attempts: bounds{50, 50}, seconds: bounds{49, 62}},
		"long delays, 503":                  {step: respond(503), policy: longDelays, attempts: bounds{11, 11}, seconds: bounds{120, 42 * 60}},
		"long delays, 429":                  {step: respond(429), policy: longDelays, attempts: bounds{11, 11}, seconds: bounds{120, 42 * 60}},
		"MaxWait, 503":                      {step: respond(503), policy: oneMinuteWait, attempts: bounds{20, 40}, seconds: bounds{60, 60}},
		"MaxWait, 503, others succeed":      {step: respond(503), policy: oneMinuteWait, othersSucceed: true, attempts: bounds{20, 40}, seconds: bounds{60, 60}},
		"MaxWait, AlsoRetry status":         {step: respond(404), policy: httpretry.Policy{MaxWait: time.Minute, AlsoRetry: []int{404}}, attempts: bounds{20, 40}, seconds: bounds{60, 60}},
		"MaxWait, 500":                      {step: respond(500), policy: httpretry.Policy{MaxWait: 65 * time.Minute}, attempts: bounds{4, 4}, seconds: bounds{0, 1.4}},
		"MaxWait, 500, others succeed":      {step: respond(500), policy: oneMinuteWait, othersSucceed: true, attempts: bounds{4, 4}, seconds: bounds{0, 1.4}},
		"MaxWait, 429":                      {step: respond(429, "Retry-After", "1"), policy: oneMinuteWait, attempts: bounds{15, 61}, seconds: bounds{59, 60}},
		"RateLimitWait, 429":                {step: respond(429), policy: twoHourRateLimitWait, attempts: bounds{130, 180}, seconds: bounds{7200, 7200}},
		"RateLimitWait, Retry-After":        {step: respond(503, "Retry-After", "3000"), policy: twoHourRateLimitWait, attempts: bounds{3, 3}, seconds: bounds{6000, 6002}},
		"RateLimitWait, connection refused": {step: refused, policy: twoHourRateLimitWait, attempts: bounds{10, 16}, seconds: bounds{20, 20}},
		"no such host":                      {step: noSuchHost, attempts: bounds{1, 1}, seconds: bounds{0, 0}},
		"MaxWait, no such host":             {step: noSuchHost, policy: oneMinuteWait, attempts: bounds{20, 40}, seconds: bounds{60, 60}},
		"BaseDelay above the 5s cap":        {step: respond(500), policy: httpretry.Policy{BaseDelay: time.Hour, MaxWait: 24 * time.Hour, MaxAttempts: 4}, attempts: bounds{4, 4}, seconds: bounds{15, 3 * 3600}},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, tc.step)
			transport := &httpretry.Transport{Policy: tc.policy, Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				if req.URL.Path == "/other" {
					return respond(200)(req)
				}
				return base.RoundTrip(req)
			})}
			ctx, cancel := context.WithCancel(t.Context())
			defer time.Sleep(time.Second)
			defer cancel()
			go func() {
				for ; tc.othersSucceed && ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
					testutil.Get(ctx, transport, "http://api.test/other")
				}
			}()
			result := testutil.Get(t.Context(), transport, testutil.URL)
			assert.NotErrorIs(t, result.Err, httpretry.ErrCircuitOpen)
			assert.GreaterOrEqual(t, float64(base.RequestCount()), tc.attempts.min, "attempts")
			assert.LessOrEqual(t, float64(base.RequestCount()), tc.attempts.max, "attempts")
			assert.GreaterOrEqual(t, result.Elapsed.Seconds(), tc.seconds.min, "seconds")
			assert.LessOrEqual(t, result.Elapsed.Seconds(), tc.seconds.max, "seconds")
		})
	}
}

func TestFailureDuringRecoveryIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		steps := append(slices.Repeat([]testutil.RoundTripFunc{testutil.FailWith(testutil.ErrRefused)}, 7), testutil.FailWith(testutil.ErrReset), testutil.Respond(504), testutil.Respond(200))
		assert.Equal(t, 200, testutil.Get(t.Context(), &httpretry.Transport{Base: testutil.NewScriptedTransport(t, steps...)}, testutil.URL).Status)
	})
}

func TestRetryAfterIsLimitedByRateLimitWaitAndDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, tc := range []struct {
			newContext func() context.Context
			retryAfter string
			attempts   int
			maxElapsed time.Duration
		}{
			{t.Context, "50", 3, 110 * time.Second},
			{t.Context, "120", 2, 120 * time.Second},
			{func() context.Context { return testutil.WithTimeout(t, time.Second) }, "10", 1, 0},
			{func() context.Context { return testutil.WithTimeout(t, time.Second) }, "1", 1, 0},
			{func() context.Context { return testutil.WithTimeout(t, 1001*time.Millisecond) }, "1", 2, 1001 * time.Millisecond},
		} {
			base := testutil.NewScriptedTransport(t, testutil.Respond(503, "Retry-After", tc.retryAfter))
			result := testutil.GetWithEvents(tc.newContext(), &httpretry.Transport{Base: base}, testutil.URL)
			assert.Equal(t, "Service Unavailable", result.Body)
			assert.Equal(t, httpretry.ReasonOutOfTime, result.StopEvent().Reason)
			assert.Equal(t, tc.attempts, result.StopEvent().Attempt, tc.retryAfter)
			assert.LessOrEqual(t, result.Elapsed, tc.maxElapsed)
		}
	})
}

func TestRetryIsSkippedNearDeadline(t *testing.T) {
	for _, status := range []int{429, 503} {
		testutil.RunSynctest(t, fmt.Sprint(status), func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Delay(900*time.Millisecond, testutil.Respond(status, "Retry-After", "4")))
			result := testutil.Get(t.Context(), testutil.RoundTripFunc((&http.Client{Transport: &httpretry.Transport{Base: base}, Timeout: 5 * time.Second}).Do), testutil.URL)
			assert.Equal(t, status, result.Status)
			assert.Equal(t, 900*time.Millisecond, result.Elapsed)
		})
		testutil.RunSynctest(t, fmt.Sprint(status, " without Retry-After"), func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Delay(time.Millisecond, testutil.Respond(status)))
			result := testutil.Get(testutil.WithTimeout(t, 5*time.Second), &httpretry.Transport{Base: base}, testutil.URL)
			assert.Equal(t, http.StatusText(status), result.Body)
			assert.InDelta(t, 4.5, result.Elapsed.Seconds(), 0.01, "10% of the timeout must remain for reading the response")
		})
	}
}

func TestBackoffIsFullJitter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const calls = 1000
		policy := httpretry.Policy{MaxAttempts: 8, Budget: httpretry.NoBudget}
		transport := &httpretry.Transport{Base: testutil.Respond(503), Policy: policy, Breaker: httpretry.NoBreaker}
		results := testutil.RunConcurrently(calls, func(int) testutil.Result { return testutil.GetWithEvents(t.Context(), transport, testutil.URL) })
		for retryIndex, maxSeconds := range []float64{0.2, 0.4, 0.8, 1.6, 3.2, 5, 5} {
			var fractions []float64
			for _, result := range results {
				fractions = append(fractions, result.Events[retryIndex].Wait.Seconds()/maxSeconds)
			}
			slices.Sort(fractions)
			assert.LessOrEqual(t, fractions[calls-1], 1.0)
			for _, quantile := range []float64{0.02, 0.5, 0.98} {
				assert.InDelta(t, quantile, fractions[int(quantile*calls)], 0.1, "retry %d", retryIndex)
			}
		}
	})
}

func TestCustomBackoff(t *testing.T) {
	const s = time.Second
	type durations = []time.Duration
	respond := testutil.Respond
	constant := func(d time.Duration) func(int) time.Duration { return func(int) time.Duration { return d } }
	for name, tc := range map[string]struct {
		policy httpretry.Policy
		step   testutil.RoundTripFunc
		delays []time.Duration
	}{
		"five attempts, 1s apart":         {httpretry.Policy{MaxAttempts: 5, Backoff: constant(s)}, respond(503), durations{s, s, s, s}},
		"lookup table":                    {httpretry.Policy{MaxAttempts: 3, Backoff: func(n int) time.Duration { return durations{s, 7 * s}[n] }}, respond(429), durations{s, 7 * s}},
		"open breaker":                    {httpretry.Policy{MaxAttempts: 20, Backoff: constant(s / 5)}, testutil.FailWith(testutil.ErrRefused), slices.Repeat(durations{s / 5}, 19)},
		"rate limit":                      {httpretry.Policy{MaxAttempts: 20, Backoff: constant(s / 5), RateLimitWait: time.Hour}, respond(429), slices.Repeat(durations{s / 5}, 19)},
		"retry index starts at 0":         {httpretry.Policy{MaxDelay: 1, Backoff: func(n int) time.Duration { return time.Duration(n) * s }}, respond(500), durations{0, s, 2 * s}},
		"Retry-After takes precedence":    {httpretry.Policy{MaxAttempts: 3, Backoff: constant(9 * s)}, respond(429, "Retry-After", "2"), durations{2 * s, 2 * s}},
		"MaxWait shortens the last delay": {httpretry.Policy{MaxWait: 5 * s, Backoff: constant(3 * s)}, respond(503), durations{3 * s, 2 * s}},
		"negative delay is zero":          {httpretry.Policy{MaxAttempts: 2, Backoff: constant(-s)}, respond(503), durations{0}},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, tc.step)
			testutil.Get(t.Context(), &httpretry.Transport{Base: base, Policy: tc.policy}, testutil.URL)
			var delays []time.Duration
			for i, retry := range base.Requests[1:] {
				delays = append(delays, retry.At.Sub(base.Requests[i].At))
			}
			assert.Equal(t, tc.delays, delays)
		})
	}
}

func TestBackoffWithExtremeDelays(t *testing.T) {
	for _, baseDelay := range []time.Duration{1, time.Second, math.MaxInt64} {
		for _, maxDelay := range []time.Duration{1, time.Second, math.MaxInt64} {
			testutil.RunSynctest(t, fmt.Sprint(baseDelay, maxDelay), func(t *testing.T) {
				policy := httpretry.Policy{MaxAttempts: 1000, BaseDelay: baseDelay, MaxDelay: maxDelay, MaxWait: 24 * time.Hour, Budget: httpretry.NoBudget}
				result := testutil.GetWithEvents(t.Context(), &httpretry.Transport{Base: testutil.Respond(503), Policy: policy, Breaker: httpretry.NoBreaker}, testutil.URL)
				for _, e := range result.Events[:len(result.Events)-1] {
					require.True(t, e.Wait >= 0 && e.Wait <= maxDelay, e.Wait)
				}
				assert.Equal(t, 503, result.Status)
				assert.Equal(t, maxDelay != math.MaxInt64, result.StopEvent().Attempt == 1000)
			})
		}
	}
}

// newFaultyServer simulates a server with a fault that starts now and lasts for duration.
func newFaultyServer(fault string, duration time.Duration) testutil.RoundTripFunc {
	var mu sync.Mutex
	faultEnd, idleAt := time.Now().Add(duration), time.Now()
	return func(req *http.Request) (*http.Response, error) {
		remaining := time.Until(faultEnd)
		switch {
		case remaining <= 0:
		case fault == "outage":
			return nil, testutil.ErrRefused
		case fault == "rate limit":
			return testutil.Respond(429, "Retry-After", fmt.Sprint(int(remaining.Seconds())+1))(req)
		default: // overload: it processes 10 requests a second, including those that timed out at its gateway
			mu.Lock()
			queueDelay := max(0, time.Until(idleAt))
			idleAt = time.Now().Add(queueDelay + 100*time.Millisecond)
			mu.Unlock()
			return testutil.Delay(min(queueDelay, time.Second), testutil.Respond(map[bool]int{true: 504, false: 200}[queueDelay > time.Second]))(req)
		}
		return testutil.Respond(200)(req)
	}
}

func TestPresetsSurviveFaultsAndBoundWaits(t *testing.T) {
	for name, tc := range map[string]struct {
		policy               httpretry.Policy
		survivable, maxWaits map[string]time.Duration
	}{
		"service": {httpretry.ServicePolicy(), nil, map[string]time.Duration{"outage": 150 * time.Millisecond, "overload": 150 * time.Millisecond, "rate limit": time.Second}},
		"tool": {
			httpretry.ToolPolicy(), map[string]time.Duration{"outage": 28 * time.Second, "overload": 15 * time.Second, "rate limit": 290 * time.Second},
			map[string]time.Duration{"outage": 30 * time.Second, "overload": 30 * time.Second, "rate limit": 5 * time.Minute},
		},
		"batch": {
			httpretry.BatchPolicy(), map[string]time.Duration{"outage": 290 * time.Second, "overload": time.Minute, "rate limit": 110 * time.Minute},
			map[string]time.Duration{"outage": 5 * time.Minute, "overload": 5 * time.Minute, "rate limit": 2 * time.Hour},
		},
	} {
		for fault, maxWait := range tc.maxWaits {
			runCalls := func(t *testing.T, calls int, duration time.Duration) []testutil.Result {
				transport := &httpretry.Transport{Base: newFaultyServer(fault, duration), Policy: tc.policy}
				return testutil.RunAtInterval(calls, 40*time.Millisecond, func(int) testutil.Result { return testutil.GetWithEvents(t.Context(), transport, testutil.URL) })
			}
			testutil.RunSynctest(t, name+" bounds its wait in a permanent "+fault, func(t *testing.T) {
				results := runCalls(t, 1000, 100*time.Hour)
				assert.Zero(t, testutil.CountIf(results, func(r testutil.Result) bool { return r.StopEvent().Wait > maxWait }))
			})
			if duration, ok := tc.survivable[fault]; ok {
				testutil.RunSynctest(t, name+" survives a transient "+fault, func(t *testing.T) {
					assert.Equal(t, 60, testutil.CountIf(runCalls(t, 60, duration), testutil.IsSuccess))
				})
			}
		}
	}
}

func TestPresetsDoNotAbortSlowSuccessfulCall(t *testing.T) {
	for _, policy := range []httpretry.Policy{httpretry.ServicePolicy(), httpretry.ToolPolicy(), httpretry.BatchPolicy()} {
		synctest.Test(t, func(t *testing.T) {
			newSlowReader := func(interval time.Duration, size int64) io.Reader {
				return io.LimitReader(testutil.ReaderFunc(func([]byte) (int, error) { time.Sleep(interval); return 1, nil }), size)
			}
			policy.SafePOST = true
			base := testutil.NewScriptedTransport(t, testutil.Delay(15*time.Minute, testutil.RespondWithBody(200, testutil.TrackBody(newSlowReader(90*time.Second, 3)))))
			result := testutil.Do(&httpretry.Transport{Base: base, Policy: policy}, testutil.NewRequest(t.Context(), "POST", testutil.URL, newSlowReader(time.Second, 128)))
			assert.Equal(t, []any{200, nil, 3, 1}, []any{result.Status, result.ReadErr, len(result.Body), base.RequestCount()})
		})
	}
}

func TestToolPolicyFailsFastOnUnknownHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		noSuchHost := testutil.FailWith(&net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}})
		assert.Equal(t, 1, testutil.CountAttempts(t, httpretry.ToolPolicy(), noSuchHost, "GET"))
		assert.Greater(t, testutil.CountAttempts(t, httpretry.ToolPolicy(), testutil.FailWith(&net.OpError{Op: "dial", Err: &net.DNSError{IsTimeout: true}}), "GET"), 10)
	})
}

func TestToolPolicyWithClassifyFailsFastOnUnknownHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := httpretry.ToolPolicy()
		policy.Classify = func(*http.Request, *http.Response, error) httpretry.Verdict { return httpretry.VerdictDefault }
		assert.Equal(t, 1, testutil.CountAttempts(t, policy, testutil.FailWith(&net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}}), "GET"))
	})
}
