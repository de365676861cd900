package httpretry_test

import (
	"fmt"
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
	"github.com/httpretry/httpretry/failover"
	"github.com/httpretry/httpretry/internal/testutil"
)

// Special values for the expected parameter of assertRetryDelay.
const (
	ordinaryBackoff time.Duration = 0
	noRetry         time.Duration = -1
)

func assertRetryDelay(t *testing.T, expected time.Duration, status int, headers ...string) {
	t.Helper()
	r := testutil.Get(t.Context(), &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(status, headers...), testutil.Respond(200))}, testutil.URL)
	switch expected {
	case noRetry:
		assert.True(t, r.Status == status && r.Elapsed == 0, "headers %q: status %d after %v", headers, r.Status, r.Elapsed)
	case ordinaryBackoff:
		assert.True(t, r.Status == 200 && r.Elapsed <= 200*time.Millisecond, "headers %q: status %d after %v", headers, r.Status, r.Elapsed)
	default:
		assert.True(t, r.Status == 200 && r.Elapsed >= expected && r.Elapsed <= expected+expected/10, "headers %q: status %d after %v", headers, r.Status, r.Elapsed)
	}
}

func TestRetryAfterFormats(t *testing.T) {
	const date = "Thu, 01 May 2025 22:01:48 GMT" // 30s before 1746136938
	synctest.Test(t, func(t *testing.T) {
		for expected, values := range map[time.Duration][]string{
			30 * time.Second: {
				"30", " 30 ", "30.0", "30s", "0m30s", "30000ms", "030", "5, 30, soon", "1746136938", "1746136938000",
				"Thu, 01 May 2025 22:02:18 GMT", "Thursday, 01-May-25 22:02:18 GMT", "Thu May  1 22:02:18 2025",
				"Thu, 01 May 2025 22:02:18 UTC", "Thu, 01 May 2025 22:02:18 +0000", "Fri, 02 May 2025 00:02:18 +0200",
				"Mon, 01 May 2025 22:02:18 GMT", "Thu, 1 May 2025 22:02:18 GMT", "2025-05-01T22:02:18Z",
				"Thu, 01 May 2025 22:02:00 GMT, Thu, 01 May 2025 22:02:18 GMT",
			},
			493 * time.Millisecond: {"0.493", ".493"},
			120 * time.Second:      {"0,120", "2m0s"},
			ordinaryBackoff: {
				"0", "-43", "-1m", "", "soon", "NaN", "Inf", "1e3", "0x10", "1_0", "1.2.3", ".", "1746136000",
				"Thu, 01 May 2025 22:00:00 GMT", "Thu, 01 May 2025 22:02:18 PST",
			},
			noRetry: {"3600", "121", "31536000", "2147483647", strings.Repeat("9", 30), strings.Repeat("9", 400), "Fri, 31 Dec 9999 23:59:59 GMT"},
		} {
			for _, value := range values {
				assertRetryDelay(t, expected, 503, "Retry-After", value, "Date", date)
			}
		}
		assertRetryDelay(t, 20*time.Second, 503, "Retry-After", "3", "Retry-After", "20")
	})
}

func TestRetryAfterUsesLocalClockWithoutValidDateHeader(t *testing.T) {
	for _, date := range []string{"", "yesterday"} {
		for name, format := range map[string]func(time.Time) string{
			"date": func(at time.Time) string { return at.UTC().Format(http.TimeFormat) },
			"unix": func(at time.Time) string { return fmt.Sprint(at.Unix()) },
		} {
			testutil.RunSynctest(t, name, func(t *testing.T) {
				value := format(time.Now().Add(30 * time.Second))
				time.Sleep(250 * time.Millisecond)
				assertRetryDelay(t, 29750*time.Millisecond, 429, "Retry-After", value, "Date", date)
			})
		}
	}
}

func TestDelayHeaderPrecedence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, name := range []string{"Retry-After-Ms", "X-Ms-Retry-After-Ms", "X-Amz-Retry-After"} {
			assertRetryDelay(t, 250*time.Millisecond, 503, name, "250", "Retry-After", "9")
			assertRetryDelay(t, 9*time.Second, 503, name, "soon", "Retry-After", "9")
		}
		for _, prefix := range []string{"X-RateLimit", "X-Rate-Limit", "RateLimit"} {
			reset, remaining := prefix+"-Reset", prefix+"-Remaining"
			for _, value := range []string{"30", "1746136938", "1746136938000"} {
				assertRetryDelay(t, 30*time.Second, 429, reset, value, remaining, "0", "Date", "Thu, 01 May 2025 22:01:48 GMT")
			}
			assertRetryDelay(t, 30*time.Second, 429, reset, "30")
			assertRetryDelay(t, 2*time.Second, 429, reset, "30", "Retry-After", "2")
			assertRetryDelay(t, ordinaryBackoff, 429, reset, "30", remaining, "17")
			assertRetryDelay(t, ordinaryBackoff, 503, reset, "30", remaining, "0")
		}
	})
}

func TestVendorDelayHeaders(t *testing.T) {
	const date = "Thu, 01 May 2025 22:01:48 GMT"
	synctest.Test(t, func(t *testing.T) {
		for expected, responses := range map[time.Duration][][]string{
			30 * time.Second: {
				{"RateLimit", `default;a=0;w=30`},
				{"RateLimit", `day;a=900;w=8000, "minute";w=30;a=0;pk=:cHsdsRa894==:`},
				{"RateLimit", `"default";r=0;t=30;w=60`},
				{"RateLimit", `"default";r=0;t=30`},
				{"RateLimit", `"day";r=900;t=8000, "min,ute;t=99";r=0;t=30;pk=:cHsdsRa894==:`},
				{"RateLimit", `"a\"b";r=0; t=5`, "RateLimit", `burst;t=30;r=0`},
				{"RateLimit", "limit=100, remaining=0, reset=30"},
				{"RateLimit", `"default";r=0;t=90`, "Retry-After", "30"},
				{"RateLimit-Remaining", "0;w=21600", "RateLimit-Reset", "30"},
				{"X-RateLimit-Remaining-Tokens", "0", "X-RateLimit-Reset-Tokens", "30s", "X-RateLimit-Remaining-Requests", "7", "X-RateLimit-Reset-Requests", "1m0s"},
				{"X-RateLimit-Remaining-Tokens", "0", "X-RateLimit-Reset-Tokens", "120ms", "X-RateLimit-Remaining-Requests", "0", "X-RateLimit-Reset-Requests", "30s"},
				{"Anthropic-RateLimit-Input-Tokens-Remaining", "0", "Anthropic-RateLimit-Input-Tokens-Reset", "2025-05-01T22:02:18Z",
					"Anthropic-RateLimit-Requests-Remaining", "49", "Anthropic-RateLimit-Requests-Reset", "2025-05-01T22:02:50Z"},
			},
			time.Second: {
				{"X-RateLimit-Remaining", "0, 14000", "X-RateLimit-Reset", "1, 1419704"},
				{"X-RateLimit-Remaining", "14000", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "1419704", "X-RateLimit-Reset", "1"},
				{"X-RateLimit-Remaining", "0, 0", "X-RateLimit-Reset", "1, 1419704", "X-RateLimit-Limit", "50, 0"},
				{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "1, 1419704"},
				{"X-RateLimit-Reset", "1, 1419704"},
			},
			time.Minute:      {{"Retry-After", "1m0s"}, {"X-RateLimit-Reset-After", "60"}, {"X-RateLimit-Reset-After", "60.000", "X-RateLimit-Reset", "1746136938"}},
			65 * time.Second: {{"RateLimit-Reset", "65"}},
			72 * time.Second: {{"X-RateLimit-Reset", "2025-05-01T22:03Z"}},
			ordinaryBackoff: {
				{"RateLimit", `default;a=5;w=30`},
				{"RateLimit", `default;w=30`},
				{"RateLimit-Remaining", "0", "RateLimit-Reset", "66"},
				{"RateLimit", `"default";r=5;t=30`},
				{"RateLimit", `"default";t=30`},
				{"X-RateLimit-Remaining", "3, 14000", "X-RateLimit-Reset", "1, 1419704"},
				{"X-RateLimit-Remaining", "-1", "X-RateLimit-Reset", "30"},
				{"RateLimit-Remaining", "76;w=21600", "RateLimit-Reset", "30"},
				{"X-RateLimit-Remaining-Tokens", "0", "X-RateLimit-Reset-Tokens", "6m0s"},
				{"X-RateLimit-Remaining-Tokens", "9", "X-RateLimit-Reset-Tokens", "20s"},
				{"X-RateLimit-Reset-Tokens", "20s"},
			},
			noRetry: {{"RateLimit", `default;a=0;w=3000`}, {"RateLimit-Reset", "3000", "X-RateLimit-Reset", "3000"}, {"RateLimit", `"default";r=0;t=3000`}, {"X-RateLimit-Remaining", "1, 0", "X-RateLimit-Reset", "1, 1419704"}},
		} {
			for _, headers := range responses {
				assertRetryDelay(t, expected, 429, append(headers, "Date", date)...)
				if !slices.Contains(headers, "Retry-After") {
					assertRetryDelay(t, ordinaryBackoff, 503, headers...)
				}
			}
		}

		refill := func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: 429, Body: http.NoBody, Header: http.Header{"x-ratelimit-remaining-tokens": {" 0"}, "x-ratelimit-reset-tokens": {"1m0s"}}}, nil
		}
		r := testutil.Get(t.Context(), &httpretry.Transport{Base: testutil.NewScriptedTransport(t, refill, testutil.Respond(200)), Policy: httpretry.Policy{MaxWait: time.Hour}}, testutil.URL)
		assert.InDelta(t, 60.5, r.Elapsed.Seconds(), 0.5, "the refill time is within MaxWait")
		r = testutil.Get(t.Context(), &httpretry.Transport{Base: testutil.NewScriptedTransport(t, refill, testutil.Respond(200)), Policy: httpretry.Policy{MaxWait: 30 * time.Second}}, testutil.URL)
		assert.True(t, r.Status == 200 && r.Elapsed < time.Second, "the refill time exceeds MaxWait: status %d after %v", r.Status, r.Elapsed)
	})
}

func TestRetryAfterIsJittered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			if req.Header.Get("Retry-Attempt") == "" {
				return testutil.Respond(429, "Retry-After", "1")(req)
			}
			return testutil.Respond(200)(req)
		})}
		retryTimes := map[time.Duration]bool{}
		for _, r := range testutil.RunConcurrently(200, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) }) {
			assert.Equal(t, 200, r.Status)
			assert.GreaterOrEqual(t, r.Elapsed, time.Second)
			retryTimes[r.Elapsed.Truncate(10*time.Millisecond)] = true
		}
		assert.GreaterOrEqual(t, len(retryTimes), 9)
	})
}

// A quotaServer responds with 429 when it has no tokens. Each response has the
// headers headerPrefix-Remaining and headerPrefix-Reset, the Unix time at which
// it has capacity tokens again.
type quotaServer struct {
	headerPrefix     string
	capacity, tokens int
	// It adds refillCount tokens at each refillInterval. With a refillCount of capacity, it is a fixed window.
	refillCount     int
	refillInterval  time.Duration
	sendsRetryAfter bool

	mu            sync.Mutex
	refilledAt    time.Time
	throttleCount int
}

func (s *quotaServer) RoundTrip(req *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refilledAt.IsZero() {
		s.refilledAt = time.Now()
	}
	for time.Since(s.refilledAt) >= s.refillInterval {
		s.tokens, s.refilledAt = min(s.capacity, s.tokens+s.refillCount), s.refilledAt.Add(s.refillInterval)
	}
	status := 200
	if s.tokens == 0 {
		status = 429
		s.throttleCount++
	} else {
		s.tokens--
	}
	resetAt := s.refilledAt.Add(time.Duration((s.capacity-s.tokens+s.refillCount-1)/s.refillCount) * s.refillInterval)
	headers := []string{s.headerPrefix + "-Remaining", fmt.Sprint(s.tokens), s.headerPrefix + "-Reset", fmt.Sprint(resetAt.Unix())}
	if status == 429 && s.sendsRetryAfter {
		headers = append(headers, "Retry-After", fmt.Sprint(time.Until(resetAt).Seconds()))
	}
	return testutil.Respond(status, headers...)(req)
}

// runJobs makes 100 calls from workerCount workers, asserts that all succeed, and returns the total time.
func runJobs(t *testing.T, server http.RoundTripper, policy httpretry.Policy, workerCount int) time.Duration {
	t.Helper()
	tr := &httpretry.Transport{Base: testutil.Delay(20*time.Millisecond, server.RoundTrip), Policy: policy}
	start, results := time.Now(), make([]testutil.Result, 100)
	testutil.RunConcurrently(workerCount, func(worker int) testutil.Result {
		for job := worker; job < len(results); job += workerCount {
			results[job] = testutil.Get(t.Context(), tr, testutil.URL)
		}
		return testutil.Result{}
	})
	assert.Equal(t, len(results), testutil.CountIf(results, testutil.IsSuccess), "successful calls")
	return time.Since(start)
}

// forEachWorkload runs test with and without Pace, for several worker counts.
func forEachWorkload(t *testing.T, name string, policy httpretry.Policy, test func(t *testing.T, policy httpretry.Policy, workerCount int)) {
	t.Helper()
	for _, policy.Pace = range []bool{false, true} {
		for _, workerCount := range []int{1, 100} {
			testutil.RunSynctest(t, fmt.Sprintf("%s/pace=%t/workers=%d", name, policy.Pace, workerCount), func(t *testing.T) { test(t, policy, workerCount) })
		}
	}
}

func TestRateLimitResetOfTokenBucketIsUpperBound(t *testing.T) {
	for name, policy := range map[string]httpretry.Policy{"default": {}, "batch": httpretry.BatchPolicy()} {
		for _, capacity := range []int{120, 3600} {
			forEachWorkload(t, fmt.Sprintf("%s/capacity=%d", name, capacity), policy, func(t *testing.T, policy httpretry.Policy, workerCount int) {
				server := &quotaServer{headerPrefix: "RateLimit", capacity: capacity, tokens: 20, refillCount: 1, refillInterval: time.Second}
				assert.Less(t, runJobs(t, server, policy, workerCount), 3*time.Minute)
			})
		}
	}
}

func TestRateLimitResetOfFixedWindowFailsNoCall(t *testing.T) {
	for name, c := range map[string]struct {
		policy          httpretry.Policy
		window          time.Duration
		sendsRetryAfter bool
	}{
		"default, 1m":                 {httpretry.Policy{}, time.Minute, false},
		"default, 70s":                {httpretry.Policy{}, 70 * time.Second, false},
		"3 attempts, 1m":              {httpretry.Policy{MaxAttempts: 3}, time.Minute, false},
		"3 attempts, 90s":             {httpretry.Policy{MaxAttempts: 3}, 90 * time.Second, false},
		"5 attempts, 15m":             {httpretry.Policy{MaxAttempts: 5, RateLimitWait: time.Hour}, 15 * time.Minute, false},
		"batch, 15m":                  {httpretry.BatchPolicy(), 15 * time.Minute, false},
		"3 attempts, 15m Retry-After": {httpretry.Policy{MaxAttempts: 3, RateLimitWait: time.Hour}, 15 * time.Minute, true},
	} {
		forEachWorkload(t, name, c.policy, func(t *testing.T, policy httpretry.Policy, workerCount int) {
			server := &quotaServer{headerPrefix: "RateLimit", capacity: 70, tokens: 70, refillCount: 70, refillInterval: c.window, sendsRetryAfter: c.sendsRetryAfter}
			assert.Less(t, runJobs(t, server, policy, workerCount), c.window+2*time.Minute)
		})
	}
}

func TestRateLimitResetEndsProbeDeferral(t *testing.T) {
	for _, window := range []time.Duration{100 * time.Second, 15 * time.Minute, time.Hour} {
		for _, workerCount := range []int{1, 100} {
			testutil.RunSynctest(t, fmt.Sprint(window, "/", workerCount), func(t *testing.T) {
				server := &quotaServer{headerPrefix: "RateLimit", capacity: 70, tokens: 70, refillCount: 70, refillInterval: window}
				assert.Less(t, runJobs(t, server, httpretry.BatchPolicy(), workerCount), window+5*time.Second)
			})
		}
	}
}

func TestPaceAvoidsThrottlingWithRateLimitReset(t *testing.T) {
	for window, maxAttempts := range map[time.Duration]int{time.Minute: 0, 90 * time.Second: 1} {
		testutil.RunSynctest(t, window.String(), func(t *testing.T) {
			server := &quotaServer{headerPrefix: "RateLimit", capacity: 30, tokens: 30, refillCount: 30, refillInterval: window}
			runJobs(t, server, httpretry.Policy{Pace: true, MaxAttempts: maxAttempts}, 1)
			assert.Zero(t, server.throttleCount)
		})
	}
}

// The rate is estimated from the 20 remaining tokens, and is too low to send 80 calls within RateLimitWait.
func TestPaceFailsNoCallWhenItUnderestimatesTheQuota(t *testing.T) {
	for name, server := range map[string]*quotaServer{
		"no headers":      {headerPrefix: "Unknown"},
		"Retry-After":     {headerPrefix: "Unknown", sendsRetryAfter: true},
		"RateLimit-Reset": {headerPrefix: "RateLimit"},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			server.capacity, server.tokens, server.refillCount, server.refillInterval = 100, 20, 100, time.Minute
			assert.Less(t, runJobs(t, server, httpretry.Policy{Pace: true}, 100), 121*time.Second)
		})
	}
}

func TestXRateLimitResetIsBinding(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &quotaServer{headerPrefix: "X-RateLimit", capacity: 5000, tokens: 20, refillCount: 5000, refillInterval: time.Hour}
		assert.GreaterOrEqual(t, runJobs(t, server, httpretry.BatchPolicy(), 100), time.Hour)
		assert.Equal(t, 80, server.throttleCount, "expected one 429 for each job without a token")
	})
}

func TestRateLimitDraftWindowDelaysAllJobs(t *testing.T) {
	for name, policy := range map[string]httpretry.Policy{"default": {}, "batch": httpretry.BatchPolicy()} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Respond(429, "RateLimit", "default;a=0;w=30"))
			time.AfterFunc(30*time.Second, func() { base.SetSteps(testutil.Respond(200)) })
			assert.InDelta(t, 31, runJobs(t, base, policy, 100).Seconds(), 1)
			assert.Equal(t, 200, base.RequestCount())
		})
	}
}

func TestFailoverEjectsHostOnlyForBindingResetTime(t *testing.T) {
	for name, expectedHost := range map[string]string{"RateLimit-Reset": "a.test", "X-RateLimit-Reset": "b.test"} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, testutil.Respond(429, name, "3600"), testutil.Respond(200))
			tr := &httpretry.Transport{Base: &failover.Transport{Base: base, Hosts: []string{"a.test", "b.test"}}}
			for range 2 {
				assert.Equal(t, 200, testutil.Get(t.Context(), tr, "http://a.test").Status)
				time.Sleep(10 * time.Second)
			}
			require.Equal(t, 3, base.RequestCount())
			assert.Equal(t, expectedHost, base.Requests[2].URL.Host)
		})
	}
}

// FuzzTimingHeaders checks that for any header values the call gets a response
// within 2 minutes, and is never retried before an integer Retry-After.
func FuzzTimingHeaders(f *testing.F) {
	for _, seed := range []string{"30", "6m0s", `"a";r=0;t=30, "b\"";t=5`, "limit=1, remaining=0, reset=9", "0.493", "0,120", "a;a=0;w=30", "1746136938", "NaN", "Thu, 01 May 2025 22:02:18 GMT", "Thu May  1 22:02:18 2025"} {
		f.Add(seed, "", "", "Thu, 01 May 2025 22:01:48 GMT", uint8(7))
		f.Add("", seed, seed, seed, uint8(0))
	}
	f.Fuzz(func(t *testing.T, retryAfter, millis, reset, date string, seconds uint8) {
		synctest.Test(t, func(t *testing.T) {
			step := testutil.Respond(429, "Retry-After", retryAfter, "Retry-After", fmt.Sprint(seconds),
				"Retry-After-Ms", millis, "X-RateLimit-Reset", reset, "Date", date,
				"RateLimit", reset, "RateLimit-Reset", reset, "X-RateLimit-Reset-After", reset, "X-RateLimit-Reset-Tokens", reset, "X-RateLimit-Remaining-Tokens", millis)
			r := testutil.Get(t.Context(), &httpretry.Transport{Base: testutil.NewScriptedTransport(t, step, testutil.Respond(200))}, testutil.URL)
			require.NoError(t, r.Err)
			assert.LessOrEqual(t, r.Elapsed, 2*time.Minute)
			if r.Status == 429 {
				assert.Zero(t, r.Elapsed)
			} else if millis == "" {
				assert.GreaterOrEqual(t, r.Elapsed, time.Duration(seconds)*time.Second)
			}
		})
	})
}
