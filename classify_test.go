package httpretry_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestDefaultRetryableStatuses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := httpretry.Policy{MaxAttempts: 3}
		for status := 200; status < 620; status++ {
			expected := 1
			if status == 429 || status/100 == 5 && !slices.Contains([]int{501, 505, 506, 508, 510, 511, 525, 526}, status) {
				expected = 3
			}
			assert.Equal(t, expected, testutil.CountAttempts(t, policy, testutil.Respond(status), "GET"), status)
			assert.Equal(t, expected, testutil.CountAttempts(t, policy, testutil.Respond(status, "Retry-After", "1"), "GET"), "%d with Retry-After", status)
		}
	})
}

func TestShouldRetryHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, name := range []string{"X-Should-Retry", "Stripe-Should-Retry"} {
			for _, tc := range []struct {
				status   int
				value    string
				expected int
			}{{503, "false", 1}, {429, " False ", 1}, {503, "true, false", 1}, {409, "true", 4}, {400, "TRUE", 4}, {200, "true", 1}, {503, "maybe", 4}} {
				assert.Equal(t, tc.expected, testutil.CountAttempts(t, fourAttempts, testutil.Respond(tc.status, name, tc.value), "GET"), "%s %v", name, tc)
			}
		}
	})
}

func TestAlsoRetryAndNeverRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := httpretry.Policy{AlsoRetry: []int{409}, NeverRetry: []int{500, 429}, MaxAttempts: 4}
		for status, expected := range map[int]int{409: 4, 500: 1, 429: 1, 503: 4, 404: 1} {
			assert.Equal(t, expected, testutil.CountAttempts(t, policy, testutil.Respond(status), "GET"), status)
		}
		assert.Equal(t, 1, testutil.CountAttempts(t, policy, testutil.Respond(500, "X-Should-Retry", "true"), "GET"))
		assert.Equal(t, 1, testutil.CountAttempts(t, policy, testutil.Respond(409), "POST"))
	})
}

func TestClassify(t *testing.T) {
	classifyByBody := httpretry.Policy{Classify: func(_ *http.Request, resp *http.Response, _ error) httpretry.Verdict {
		defer resp.Body.Close()
		if prefix, _ := io.ReadAll(resp.Body); strings.HasPrefix(string(prefix), "try again") && len(prefix) <= 64<<10 {
			return httpretry.VerdictRetry
		}
		return httpretry.VerdictDefault
	}}
	for _, size := range []int{0, 1 << 20} {
		testutil.RunSynctest(t, fmt.Sprint("leaves the body intact/", size), func(t *testing.T) {
			tail := testutil.GenerateRandomString(size)
			base := testutil.NewScriptedTransport(t,
				testutil.RespondWithBody(200, testutil.TrackBody(strings.NewReader("try again"+tail))),
				testutil.RespondWithBody(200, testutil.TrackBody(strings.NewReader("done"+tail))))
			assert.True(t, "done"+tail == testutil.Get(t.Context(), &httpretry.Transport{Base: base, Policy: classifyByBody}, testutil.URL).Body)
		})
	}
	testutil.RunSynctest(t, "does not truncate an event stream", func(t *testing.T) {
		pr, pw := io.Pipe()
		go func() {
			for i := range 3 {
				_, _ = fmt.Fprint(pw, i)
				time.Sleep(time.Minute)
			}
			_ = pw.Close()
		}()
		base := testutil.NewScriptedTransport(t, testutil.RespondWithBody(200, pr))
		result := testutil.Get(t.Context(), &httpretry.Transport{Base: base, Policy: classifyByBody}, testutil.URL)
		assert.Equal(t, time.Second, result.Elapsed)
		assert.Equal(t, "012", result.Body)
	})
	testutil.RunSynctest(t, "verdicts", func(t *testing.T) {
		newPolicyWithVerdict := func(v httpretry.Verdict) httpretry.Policy {
			return httpretry.Policy{MaxAttempts: 4, Classify: func(*http.Request, *http.Response, error) httpretry.Verdict { return v }}
		}
		assert.Equal(t, 1, testutil.CountAttempts(t, newPolicyWithVerdict(httpretry.VerdictStop), testutil.Respond(503), "GET"))
		assert.Equal(t, 4, testutil.CountAttempts(t, newPolicyWithVerdict(httpretry.VerdictDefault), testutil.Respond(503), "GET"))
		assert.Equal(t, 4, testutil.CountAttempts(t, newPolicyWithVerdict(httpretry.VerdictRetry), testutil.FailWith(testutil.ErrInjected), "GET"))
		assert.Equal(t, 1, testutil.CountAttempts(t, newPolicyWithVerdict(httpretry.VerdictRetry), testutil.FailWith(testutil.ErrInjected), "POST"))
		assert.Equal(t, 4, testutil.CountAttempts(t, newPolicyWithVerdict(httpretry.VerdictRepeat), testutil.Respond(503), "PATCH"))
		assert.Equal(t, 4, testutil.CountAttempts(t, newPolicyWithVerdict(httpretry.VerdictRepeat), testutil.FailWith(testutil.ErrReset), "POST"))
		assert.Equal(t, 4, testutil.CountAttempts(t, newPolicyWithVerdict(httpretry.VerdictRateLimit), testutil.Respond(403), "POST"))
		assert.Equal(t, 1, testutil.CountAttempts(t, newPolicyWithVerdict(httpretry.VerdictRateLimit), testutil.FailWith(testutil.ErrReset), "POST"), "VerdictRateLimit requires a response")
		noSuchHost := testutil.FailWith(&net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}})
		assert.Equal(t, 4, testutil.CountAttempts(t, newPolicyWithVerdict(httpretry.VerdictRetry), noSuchHost, "POST"), "the request was not sent")
	})
	testutil.RunSynctest(t, "reads a stream's first message without delay", func(t *testing.T) {
		pr, pw := io.Pipe()
		go func() {
			_, _ = io.WriteString(pw, "first")
			time.Sleep(time.Minute)
			_ = pw.Close()
		}()
		policy := httpretry.Policy{Classify: func(_ *http.Request, resp *http.Response, _ error) httpretry.Verdict {
			n, _ := resp.Body.Read(make([]byte, 100))
			assert.Equal(t, len("first"), n)
			return httpretry.VerdictDefault
		}}
		base := testutil.NewScriptedTransport(t, testutil.RespondWithBody(200, pr))
		result := testutil.Get(t.Context(), &httpretry.Transport{Base: base, Policy: policy}, testutil.URL)
		assert.Zero(t, result.Elapsed)
		assert.Equal(t, "first", result.Body)
	})
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		s := p.Serve(t, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", "100")
			_, _ = io.WriteString(w, "truncated")
			w.(http.Flusher).Flush()
			testutil.AbortConnection(w, r)
		}, testutil.NewStatusHandler(200, "complete"))
		transport := testutil.NewFastTransport(s.Pool)
		transport.Policy.Classify = func(_ *http.Request, resp *http.Response, _ error) httpretry.Verdict {
			if resp != nil {
				if _, err := io.ReadAll(resp.Body); err != nil {
					return httpretry.VerdictRetry
				}
			}
			return httpretry.VerdictDefault
		}
		assert.Equal(t, "complete", testutil.Get(t.Context(), transport, s.URL).Body, "Classify must see the read error of a truncated body")
	})
}

func TestOnlyIdempotentRequestsAreRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for expected, requests := range map[int][][]string{
			4: {
				{"GET"}, {"HEAD"}, {"OPTIONS"}, {"TRACE"}, {"QUERY"}, {"PROPFIND"}, {"REPORT"}, {"SEARCH"}, {"PUT"}, {"DELETE"},
				{"GET", "If-Match", `"a"`}, {"PUT", "X-Notify", "1"},
				{"POST", "Idempotency-Key", "k"}, {"PATCH", "X-Idempotency-Key", "k"}, {"POST", "idempotency-key", "k"},
				{"PUT", "If-Match", `"a"`, "Idempotency-Key", "k"}, {"POST", "PayPal-Request-Id", "k"}, {"POST", "Repeatability-Request-ID", "k"},
				{"POST", "Cko-Idempotency-Key", "k"}, {"POST", "Klarna-Idempotency-Key", "k"},
				{"PUT", "X-Amz-Meta-Action", "x"}, {"PUT", "X-Amz-Copy-Source-If-Match", `"a"`}, {"PUT", "If-Match", "*"},
			},
			1: {
				{"POST"}, {"PATCH"}, {"CONNECT"}, {"LOCK"}, {"MOVE"}, {"POST", "Idempotency-Key", " "},
				{"PUT", "If-None-Match", "*"}, {"PUT", "if-match", `"a"`}, {"DELETE", "If-Unmodified-Since", "x"},
				{"PUT", "If", "(<token>)"}, {"PUT", "X-Goog-If-Generation-Match", "0"},
			},
		} {
			for _, req := range requests {
				assert.Equal(t, expected, testutil.CountAttempts(t, httpretry.Policy{}, testutil.Respond(500), req[0], req[1:]...), req)
			}
		}
		for _, method := range []string{"PUT", "DELETE"} {
			assert.Equal(t, 1, testutil.CountAttempts(t, httpretry.Policy{UnsafePUT: true}, testutil.Respond(500), method))
			assert.Equal(t, 4, testutil.CountAttempts(t, httpretry.Policy{UnsafePUT: true}, testutil.Respond(500), method, "Idempotency-Key", "k"))
			assert.Equal(t, 4, testutil.CountAttempts(t, httpretry.Policy{UnsafePUT: true, MaxAttempts: 4}, testutil.FailWith(testutil.ErrRefused), method))
		}
		assert.Equal(t, 4, testutil.CountAttempts(t, httpretry.Policy{SafePOST: true}, testutil.Respond(500), "POST"))
		assert.Equal(t, 1, testutil.CountAttempts(t, httpretry.Policy{SafePOST: true}, testutil.Respond(500), "PATCH"))
	})
}

func TestPOSTIsRetriedOnlyIfUnprocessed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		respond, failWith := testutil.Respond, testutil.FailWith
		for expected, steps := range map[int][]testutil.RoundTripFunc{
			4: {failWith(testutil.ErrRefused), respond(429), respond(500, "X-Should-Retry", "true")},
			1: {
				failWith(testutil.ErrReset), respond(503), respond(502, "Retry-After", "1"),
				respond(503, "Retry-After", "1"), respond(503, "Retry-After", "soon"), respond(503, "Retry-After", "0"),
			},
		} {
			for i, step := range steps {
				assert.Equal(t, expected, testutil.CountAttempts(t, fourAttempts, step, "POST"), "step %d", i)
			}
		}
		assert.Equal(t, 1, testutil.CountAttempts(t, fourAttempts, testutil.Respond(429), "POST", "Connect-Protocol-Version", "1"))
		base := testutil.NewScriptedTransport(t, testutil.Respond(429), testutil.Respond(500))
		result := testutil.DoWithEvents(&httpretry.Transport{Base: base}, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil))
		assert.Equal(t, httpretry.ReasonUnsafe, result.StopEvent().Reason)
		assert.Equal(t, 2, base.RequestCount())
	})
}

func TestNonIdempotentRequestIsProcessedOnce(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		failures := []http.HandlerFunc{testutil.AbortConnection, serveBackendFetchFailed}
		for _, status := range []int{500, 502, 503, 504} {
			failures = append(failures, testutil.NewStatusHandler(status, ""))
		}
		for _, failure := range failures {
			s := p.Serve(t, failure)
			testutil.Do(testutil.NewFastTransport(s.Pool), testutil.NewRequest(t.Context(), "POST", s.URL, strings.NewReader("charge")))
			assert.EqualValues(t, 1, s.Requests.Load())

			s = p.Serve(t, failure, func(w http.ResponseWriter, r *http.Request) {
				testutil.NewStatusHandler(200, r.Header.Get("Idempotency-Key"))(w, r)
			})
			assert.Equal(t, "k1", testutil.Do(testutil.NewFastTransport(s.Pool), testutil.NewRequest(t.Context(), "POST", s.URL, strings.NewReader("charge"), "Idempotency-Key", "k1")).Body)
		}
		for _, query := range []string{"?comp=appendblock", "?cas=7", "?ifGenerationMatch=0"} {
			s := p.Serve(t, testutil.AbortConnection)
			assert.Error(t, testutil.Do(testutil.NewFastTransport(s.Pool), testutil.NewRequest(t.Context(), "PUT", s.URL+query, strings.NewReader("new"))).Err)
			assert.EqualValues(t, 1, s.Requests.Load(), query)
		}
		s := p.Serve(t, testutil.NewStatusHandler(504, ""), testutil.NewStatusHandler(412, ""))
		assert.Equal(t, 504, testutil.Do(testutil.NewFastTransport(s.Pool), testutil.NewRequest(t.Context(), "PUT", s.URL, strings.NewReader("new"), "If-None-Match", "*")).Status)
	})
}

// serveBackendFetchFailed imitates Varnish's response to a backend crash, which
// can occur after the request was processed.
func serveBackendFetchFailed(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Retry-After", "0.01")
	testutil.NewStatusHandler(503, "Backend fetch failed")(w, r)
}

func TestResponseAfterRedirectDoesNotProveUnprocessed(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		serveShouldRetry := func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("X-Should-Retry", "true")
			testutil.NewStatusHandler(500, "")(w, r)
		}
		for _, next := range []http.HandlerFunc{testutil.NewStatusHandler(429, ""), serveShouldRetry} {
			s := p.Serve(t, http.RedirectHandler("/receipt", http.StatusSeeOther).ServeHTTP, next)
			redirectingBase := testutil.RoundTripFunc((&http.Client{Transport: s.Pool}).Do)
			result := testutil.DoWithEvents(testutil.NewFastTransport(redirectingBase), testutil.NewRequest(t.Context(), "POST", s.URL, strings.NewReader("charge")))
			assert.Equal(t, httpretry.ReasonUnsafe, result.StopEvent().Reason)
			assert.EqualValues(t, 2, s.Requests.Load())
		}

		// A client that wraps the Transport follows a redirect with a separate call.
		s := p.Serve(t, http.RedirectHandler("/moved", http.StatusTemporaryRedirect).ServeHTTP, testutil.NewStatusHandler(429, ""), testutil.NewStatusHandler(200, "ok"))
		client := testutil.RoundTripFunc((&http.Client{Transport: testutil.NewFastTransport(s.Pool)}).Do)
		assert.Equal(t, "ok", testutil.Do(client, testutil.NewRequest(t.Context(), "POST", s.URL, strings.NewReader("charge"))).Body)
	})
}

func TestIdempotencyKeyConflict(t *testing.T) {
	type steps = []testutil.RoundTripFunc
	respond, refused, reset := testutil.Respond, testutil.FailWith(testutil.ErrRefused), testutil.FailWith(testutil.ErrReset)
	for name, tc := range map[string]struct {
		steps            []testutil.RoundTripFunc
		key              string
		status, attempts int
	}{
		"retried":                               {steps{respond(504), respond(409), respond(200)}, "k", 200, 3},
		"retried beyond four attempts":          {slices.Concat(steps{reset}, slices.Repeat(steps{respond(409)}, 6), steps{respond(201)}), "k", 201, 8},
		"returned if it persists":               {steps{respond(504), respond(409)}, "k", 409, 16},
		"final on the first attempt":            {steps{respond(409)}, "k", 409, 1},
		"final after unprocessed attempts":      {steps{refused, respond(429), respond(409)}, "k", 409, 3},
		"final with Stripe-Should-Retry: false": {steps{respond(504), respond(409, "Stripe-Should-Retry", "false")}, "k", 409, 2},
		"final without a key":                   {steps{respond(504), respond(409)}, "", 409, 2},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, tc.steps...)
			transport := testutil.NewFastTransport(base)
			transport.Policy.SafePOST = true
			result := testutil.Do(transport, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil, "Idempotency-Key", tc.key))
			assert.Equal(t, http.StatusText(tc.status), result.Body)
			assert.NoError(t, result.ReadErr)
			assert.Equal(t, tc.attempts, base.RequestCount())
		})
	}
}

func TestConflictWithNilIdempotencyKeyIsFinal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		req := testutil.NewRequest(t.Context(), "POST", testutil.URL, nil)
		req.Header["Idempotency-Key"] = nil
		result := testutil.DoWithEvents(&httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.Respond(409))}, req)
		assert.Equal(t, []int{409, 2}, []int{result.Status, result.StopEvent().Attempt})
	})
}
