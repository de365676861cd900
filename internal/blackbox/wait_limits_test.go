package blackbox

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

// A timedCall records one call as its caller and the server observed it.
type timedCall struct {
	policy     httpretry.Policy
	timeout    time.Duration
	start      time.Time
	eventTimes []time.Time
	attempts   []timedAttempt
	testutil.Result
}

type timedAttempt struct {
	start, end time.Time
	status     int // or 0 for an error
	retryAfter time.Duration
}

type timedCallKey struct{}

// newTimedFaultyServer simulates a server with a random, possibly permanent fault.
// It records each attempt in the request's timedCall.
func newTimedFaultyServer(rng *rand.Rand) testutil.RoundTripFunc {
	var mu sync.Mutex
	faultEnd := time.Now().Add(testutil.PickRandom(rng, time.Second, 10*time.Second, time.Minute, 1000*time.Hour))
	statuses := testutil.PickRandom(rng, []int{0}, []int{500}, []int{503}, []int{504}, []int{429}, []int{429, 503}, []int{200, 503}, []int{0, 200, 429, 500, 502})
	retryAfter, latency := testutil.PickRandom(rng, 0, 0, 1, 7, 500), testutil.PickRandom(rng, time.Millisecond, 30*time.Millisecond, 900*time.Millisecond, 9*time.Second)
	return func(req *http.Request) (*http.Response, error) {
		mu.Lock()
		attempt := timedAttempt{start: time.Now(), status: testutil.PickRandom(rng, statuses...)}
		if attempt.start.After(faultEnd) {
			attempt.status = 200
		}
		mu.Unlock()
		step := testutil.Respond(attempt.status)
		switch attempt.status {
		case 0:
			step = testutil.FailWith(testutil.ErrRefused)
		case 429, 503:
			attempt.retryAfter, step = time.Duration(retryAfter)*time.Second, testutil.Respond(attempt.status, "Retry-After", strconv.Itoa(retryAfter))
		}
		resp, err := testutil.Delay(latency, step)(req)
		attempt.end = time.Now()
		call := req.Context().Value(timedCallKey{}).(*timedCall)
		call.attempts = append(call.attempts, attempt)
		return resp, err
	}
}

func pickWaitPolicy(rng *rand.Rand) httpretry.Policy {
	return httpretry.Policy{
		MaxAttempts:   testutil.PickRandom(rng, 0, 0, 0, 1, 3, 11),
		MaxWait:       testutil.PickRandom(rng, 0, 0, 0, time.Second, 45*time.Second),
		RateLimitWait: testutil.PickRandom(rng, 0, 0, 0, 2*time.Second, 5*time.Minute),
		BaseDelay:     testutil.PickRandom(rng, 0, 0, 50*time.Millisecond, time.Minute),
		MaxDelay:      testutil.PickRandom(rng, 0, 0, 200*time.Millisecond, 5*time.Minute),
		Pace:          rng.IntN(6) == 0,
	}
}

func (call *timedCall) run(rt http.RoundTripper, method, url string) {
	ctx := httpretry.WithPolicy(context.WithValue(context.Background(), timedCallKey{}, call), func(p *httpretry.Policy) { *p = call.policy })
	ctx = httpretry.WithEvents(ctx, func(httpretry.Event) { call.eventTimes = append(call.eventTimes, time.Now()) })
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(call.timeout, 10_000*time.Hour))
	defer cancel()
	call.start = time.Now()
	call.Result = testutil.DoWithEvents(rt, testutil.NewRequest(ctx, method, url, nil))
}

// Calls with random policies share one Transport to a faulty server. Each call
// must obey the documented limits on attempts and waits.
func TestCallsObeyWaitLimits(t *testing.T) {
	eventCounts := map[string]int{}
	for seed := range uint64(500) {
		synctest.Test(t, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 5))
			transport := &httpretry.Transport{Base: newTimedFaultyServer(rand.New(rand.NewPCG(seed, 6)))}
			policies, method := []httpretry.Policy{pickWaitPolicy(rng), pickWaitPolicy(rng)}, testutil.PickRandom(rng, "GET", "GET", "PUT")
			calls, interval := make([]timedCall, testutil.PickRandom(rng, 1, 5, 40, 80)), testutil.PickRandom(rng, 0, 150*time.Millisecond, time.Second)
			for i := range calls {
				calls[i] = timedCall{policy: testutil.PickRandom(rng, policies...), timeout: testutil.PickRandom(rng, 0, 0, 0, 3*time.Second, 30*time.Second)}
			}
			testutil.RunAtInterval(len(calls), interval, func(i int) testutil.Result {
				calls[i].run(transport, method, testutil.URL)
				return testutil.Result{}
			})
			for i := range calls {
				calls[i].assertLimits(t)
				for _, e := range calls[i].Events {
					eventCounts[string(e.Kind)+string(e.Reason)]++
				}
			}
		})
		require.False(t, t.Failed(), "seed %d", seed)
	}
	for _, event := range []string{
		"breaker_wait", "budget_wait", "rate_limit_wait",
		"stopsucceeded", "stopattempts_used", "stopout_of_time", "stopno_credit", "stopcircuit_open",
	} {
		assert.Greater(t, eventCounts[event], 20, event)
	}
}

// computeWaitLimits returns MaxWait and RateLimitWait with their defaults applied.
func computeWaitLimits(p httpretry.Policy) (maxWait, rateLimitWait time.Duration) {
	maxWait = cmp.Or(p.MaxWait, 20*time.Second)
	if p.MaxAttempts > 0 && p.MaxWait == 0 {
		maxWait = 0
		for n := range p.MaxAttempts - 1 {
			maxWait += min(cmp.Or(p.BaseDelay, 200*time.Millisecond)<<n, cmp.Or(p.MaxDelay, max(p.BaseDelay, 5*time.Second)))
		}
	}
	return maxWait, cmp.Or(p.RateLimitWait, p.MaxWait, 2*time.Minute)
}

func (call *timedCall) assertLimits(t *testing.T) {
	p, stop, ended := call.policy, call.StopEvent(), call.start.Add(call.Elapsed)
	description := fmt.Sprintf("%+v, deadline %v: %s after %d attempts in %v", p, call.timeout, stop.Reason, stop.Attempt, call.Elapsed)
	maxWait, rateLimitWait := computeWaitLimits(p)

	var waited, requestedDelay time.Duration
	var throttleCount, serverErrors int
	var last timedAttempt
	rateLimited, idleSince := p.Pace, call.start
	for _, attempt := range append(slices.Clone(call.attempts), timedAttempt{start: ended}) {
		if attempt.start.After(idleSince) {
			assert.Contains(t, call.eventTimes, idleSince, "an event must be emitted when a wait starts: %s", description)
		}
		waited, idleSince = waited+attempt.start.Sub(idleSince), attempt.end
		if attempt.end.IsZero() {
			break
		}
		assert.GreaterOrEqual(t, attempt.start.Sub(last.end), last.retryAfter, description)
		throttleCount, serverErrors = throttleCount+countTrue(attempt.status == 429), serverErrors+countTrue(attempt.status == 500)
		last, rateLimited, requestedDelay = attempt, rateLimited || attempt.status == 429 || attempt.retryAfter > 0, requestedDelay+attempt.retryAfter
	}
	failures := len(call.attempts) - throttleCount - countTrue(last.status == 200 || stop.Reason == httpretry.ReasonCanceled)
	assert.Equal(t, waited, stop.Wait, description)

	// Upper bounds.
	switch {
	case !rateLimited:
		assert.LessOrEqual(t, waited, maxWait, description)
	case p.MaxAttempts > 0 && p.MaxWait == 0 && p.RateLimitWait == 0 && !p.Pace && stop.Reason != httpretry.ReasonOutOfTime:
		assert.LessOrEqual(t, waited, 2*maxWait+requestedDelay+requestedDelay/10, description)
	}
	assert.LessOrEqual(t, waited, max(maxWait, rateLimitWait), description)
	switch {
	case p.MaxAttempts > 0:
		assert.LessOrEqual(t, len(call.attempts), p.MaxAttempts, description)
	case p.MaxWait == 0:
		assert.LessOrEqual(t, failures, 16, description)
		assert.True(t, throttleCount <= 40 || p.RateLimitWait > 0, description)
	}
	assert.True(t, p.MaxAttempts > 0 || serverErrors <= 4+countTrue(stop.Reason == httpretry.ReasonCanceled), description)

	// Lower bounds: the limit that the stop event names must have been reached.
	switch stop.Reason {
	case httpretry.ReasonAttemptsUsed:
		reachedDefaultLimit := serverErrors == 4 || p.MaxWait == 0 && (failures >= 4 || throttleCount == 40 && p.RateLimitWait == 0)
		assert.True(t, len(call.attempts) == p.MaxAttempts || p.MaxAttempts == 0 && reachedDefaultLimit, description)
	case httpretry.ReasonOutOfTime:
		allowed := maxWait
		if last.retryAfter > 0 || last.status == 429 {
			allowed = rateLimitWait
		}
		needed := call.Elapsed + last.retryAfter
		nearDeadline := call.timeout > 0 && needed+max(last.end.Sub(last.start), time.Second)+1 >= call.timeout
		assert.True(t, needed >= allowed || nearDeadline, description)
	case httpretry.ReasonCanceled:
		assert.Equal(t, call.timeout, call.Elapsed, description)
		assert.Equal(t, ended, last.end, "the deadline must expire during an attempt, not during a wait: %s", description)
	default:
		assert.Contains(t, []httpretry.Reason{httpretry.ReasonSucceeded, httpretry.ReasonNoCredit, httpretry.ReasonCircuitOpen}, stop.Reason)
	}
}

func countTrue(condition bool) int {
	if condition {
		return 1
	}
	return 0
}

func TestMaxAttemptsBoundsTotalWait(t *testing.T) {
	for attempts, maxElapsed := range map[int]time.Duration{1: 0, 3: 150 * time.Millisecond} {
		for name, step := range map[string]testutil.RoundTripFunc{"refused": testutil.FailWith(testutil.ErrRefused), "503": testutil.Respond(503), "429": testutil.Respond(429)} {
			testutil.RunSynctest(t, fmt.Sprint(attempts, " ", name), func(t *testing.T) {
				transport := &httpretry.Transport{Base: step, Policy: httpretry.Policy{MaxAttempts: attempts, BaseDelay: 50 * time.Millisecond, MaxDelay: 200 * time.Millisecond}}
				results := testutil.RunAtInterval(2400, 10*time.Millisecond, func(int) testutil.Result { return testutil.Get(t.Context(), transport, testutil.URL) })
				assert.Zero(t, testutil.CountIf(results, func(r testutil.Result) bool { return r.Elapsed > maxElapsed }))
			})
		}
	}
}

func TestPerCallPolicyDoesNotAffectOtherCalls(t *testing.T) {
	withPolicy := func(t *testing.T, edit func(*httpretry.Policy)) context.Context {
		return httpretry.WithPolicy(t.Context(), edit)
	}
	testutil.RunSynctest(t, "long delays", func(t *testing.T) {
		transport := &httpretry.Transport{Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			if req.URL.RawQuery == "" && req.Header.Get("Retry-Attempt") != "" {
				return testutil.Respond(200)(req)
			}
			return testutil.Respond(429)(req)
		})}
		results := testutil.RunAtInterval(20, time.Millisecond, func(i int) testutil.Result {
			if i%5 == 4 {
				return testutil.Get(withPolicy(t, func(p *httpretry.Policy) { p.BaseDelay = time.Minute }), transport, testutil.URL+"?slow")
			}
			return testutil.Get(t.Context(), transport, testutil.URL)
		})
		assert.Equal(t, 16, testutil.CountIf(results, func(r testutil.Result) bool { return testutil.IsSuccess(r) && r.Elapsed < time.Second }))
	})
	testutil.RunSynctest(t, "no budget", func(t *testing.T) {
		transport := &httpretry.Transport{Base: testutil.Respond(500), Breaker: httpretry.NoBreaker}
		results := testutil.RunAtInterval(101, time.Millisecond, func(i int) testutil.Result {
			if i == 100 {
				return testutil.GetWithEvents(withPolicy(t, func(p *httpretry.Policy) { p.Budget = httpretry.NoBudget }), transport, testutil.URL)
			}
			return testutil.GetWithEvents(t.Context(), transport, testutil.URL)
		})
		assert.Positive(t, testutil.CountIf(results, func(r testutil.Result) bool { return r.CountEvents(httpretry.EventBudgetWait) > 0 }))
		assert.Equal(t, []int{4, 0}, []int{results[100].StopEvent().Attempt, results[100].CountEvents(httpretry.EventBudgetWait)})
	})
}

func TestRetryAfterBeyondDeadlineReturnsImmediately(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		result := testutil.Get(testutil.WithTimeout(t, 30*time.Second), &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(429, "Retry-After", "60"))}, testutil.URL)
		assert.Equal(t, []any{429, time.Duration(0)}, []any{result.Status, result.Elapsed})
	})
}

func TestPaceWaitsForResetOfExhaustedQuota(t *testing.T) {
	for name, headers := range map[string]func(remaining int, reset time.Time) []string{
		"GitHub": func(remaining int, reset time.Time) []string {
			return []string{"X-RateLimit-Remaining", fmt.Sprint(remaining), "X-RateLimit-Reset", fmt.Sprint(reset.Unix())}
		},
		"IETF draft": func(remaining int, reset time.Time) []string {
			return []string{"RateLimit", fmt.Sprintf(`"default";r=%d;t=%.0f`, remaining, time.Until(reset).Seconds()+0.5)}
		},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			var reset time.Time
			var remaining, throttleCount int
			start := time.Now()
			transport := &httpretry.Transport{Policy: httpretry.Policy{Pace: true}, Base: testutil.Delay(20*time.Millisecond, func(req *http.Request) (*http.Response, error) {
				if !time.Now().Before(reset) {
					reset, remaining = time.Now().Truncate(time.Minute).Add(time.Minute), 30
				}
				if remaining == 0 {
					throttleCount++
					return testutil.Respond(429, headers(0, reset)...)(req)
				}
				remaining--
				return testutil.Respond(200, headers(remaining, reset)...)(req)
			})}
			for range 300 {
				require.Equal(t, 200, testutil.Get(t.Context(), transport, testutil.URL).Status)
			}
			assert.Zero(t, throttleCount)
			assert.Less(t, time.Since(start), 12*time.Minute)
		})
	}
	for name, headers := range map[string][]string{
		"refill time":                     {"X-RateLimit-Remaining-Requests", "0", "X-RateLimit-Reset-Requests", "1m"},
		"reset without a remaining count": {"X-RateLimit-Reset", "60", "RateLimit", "a;t=60"},
		"remaining quota":                 {"X-RateLimit-Remaining", "3, 14000", "X-RateLimit-Reset", "1, 1419704"},
		"unparsable count":                {"X-RateLimit-Remaining", "unlimited", "X-RateLimit-Reset", "60"},
		"cached response":                 {"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "60", "Age", "300"},
	} {
		testutil.RunSynctest(t, "no wait for "+name, func(t *testing.T) {
			transport := &httpretry.Transport{Base: testutil.Respond(200, headers...), Policy: httpretry.Policy{Pace: true}}
			assert.Zero(t, testutil.Get(t.Context(), transport, testutil.URL).Elapsed+testutil.Get(t.Context(), transport, testutil.URL).Elapsed)
		})
	}
}
