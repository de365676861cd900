package httpretry_test

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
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
	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestRoundTripEmitsRetryAndStopEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.FailWith(testutil.ErrReset), testutil.Respond(200))
		var events []httpretry.Event
		transport := &httpretry.Transport{Base: base, OnEvent: func(_ context.Context, e httpretry.Event) { events = append(events, e) }}
		result := testutil.GetWithEvents(t.Context(), transport, testutil.URL)

		assert.Equal(t, "OK", result.Body)
		require.Len(t, base.Requests, 3)
		firstDelay, secondDelay := base.Requests[1].At.Sub(base.Requests[0].At), base.Requests[2].At.Sub(base.Requests[1].At)
		assert.Equal(t, []httpretry.Event{
			{Kind: httpretry.EventRetry, Method: "GET", Host: "api.test", Attempt: 1, Wait: firstDelay, Status: 503, Cause: "503"},
			{Kind: httpretry.EventRetry, Method: "GET", Host: "api.test", Attempt: 2, Elapsed: firstDelay, Wait: secondDelay, Cause: "connection lost", Err: testutil.ErrReset},
			{Kind: httpretry.EventStop, Method: "GET", Host: "api.test", Attempt: 3, Elapsed: firstDelay + secondDelay, Wait: firstDelay + secondDelay, Status: 200, Reason: httpretry.ReasonSucceeded},
		}, events)
		assert.Equal(t, events, result.Events)
	})
}

func TestStopEventReportsMayHaveRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		getMayHaveRun := func(steps ...testutil.RoundTripFunc) bool {
			base := testutil.NewScriptedTransport(t, append(steps, testutil.Respond(404))...)
			result := testutil.DoWithEvents(&httpretry.Transport{Base: base}, testutil.NewRequest(t.Context(), "DELETE", testutil.URL, nil))
			require.Equal(t, 404, result.Status)
			return result.StopEvent().MayHaveRun
		}
		assert.True(t, getMayHaveRun(testutil.FailWith(testutil.ErrReset)))
		assert.True(t, getMayHaveRun(testutil.Respond(503), testutil.Respond(429)))
		assert.False(t, getMayHaveRun(testutil.FailWith(testutil.ErrRefused), testutil.Respond(429)))
		assert.False(t, getMayHaveRun())
	})
}

func TestStopEventNamesLimit(t *testing.T) {
	unavailable := testutil.Respond(503)
	for name, test := range map[string]struct {
		step    testutil.RoundTripFunc
		policy  httpretry.Policy
		breaker *httpretry.Breaker
		timeout time.Duration
		limit   string
	}{
		"permanent status":          {step: testutil.Respond(404)},
		"500s":                      {step: testutil.Respond(500), limit: "MaxAttempts"},
		"MaxAttempts":               {step: unavailable, policy: fourAttempts, limit: "MaxAttempts"},
		"host is down":              {step: testutil.FailWith(testutil.ErrRefused), limit: "MaxWait"},
		"host is down, NoBreaker":   {step: testutil.FailWith(testutil.ErrRefused), breaker: httpretry.NoBreaker, limit: "MaxWait"},
		"MaxWait":                   {step: unavailable, policy: httpretry.Policy{MaxWait: time.Minute}, limit: "MaxWait"},
		"Breaker.Cooldown":          {step: unavailable, breaker: &httpretry.Breaker{Cooldown: time.Minute}, limit: "Breaker"},
		"429s":                      {step: testutil.Respond(429), policy: httpretry.Policy{RateLimitWait: time.Minute}, limit: "RateLimitWait"},
		"long Retry-After":          {step: testutil.Respond(503, "Retry-After", "600"), limit: "RateLimitWait"},
		"budget":                    {step: testutil.Respond(500), policy: httpretry.Policy{MaxAttempts: 3, Budget: &httpretry.LocalBudget{Reserve: 1}}, limit: "Budget"},
		"deadline during failures":  {step: unavailable, timeout: 10 * time.Second, limit: "Deadline"},
		"deadline during 429s":      {step: testutil.Respond(429), timeout: 10 * time.Second, limit: "Deadline"},
		"deadline during a request": {step: testutil.Hang, timeout: time.Second, limit: "Deadline"},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			for range 30 { // the jitter must not change the limit
				transport := &httpretry.Transport{Base: test.step, Policy: test.policy, Breaker: test.breaker}
				stop := testutil.GetWithEvents(testutil.WithTimeout(t, cmp.Or(test.timeout, time.Hour)), transport, testutil.URL).StopEvent()
				require.Equal(t, test.limit, stop.Limit, "%+v", stop)
			}
		})
	}
}

func TestOutcomeIsUnknownOnlyIfDeadlineExpiresAfterDial(t *testing.T) {
	for _, method := range []string{"POST", "PUT"} {
		for _, dialCompletes := range []bool{false, true} {
			testutil.RunSynctest(t, fmt.Sprint(method, " dialCompletes=", dialCompletes), func(t *testing.T) {
				pool := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
					if !dialCompletes {
						<-t.Context().Done()
						return nil, t.Context().Err()
					}
					client, server := net.Pipe()
					go func() { _, _ = io.Copy(io.Discard, server) }()
					return client, nil
				}}
				req := testutil.NewRequest(testutil.WithTimeout(t, time.Second), method, testutil.URL, strings.NewReader("amount=5"))
				stop := testutil.DoWithEvents(&httpretry.Transport{Base: pool, Policy: keyedPolicy}, req).StopEvent()
				assert.Equal(t, "Deadline", stop.Limit)
				assert.Equal(t, dialCompletes, stop.OutcomeUnknown)
			})
		}
	}
}

func TestConflictIsDefinitiveUnlessCallerSetKey(t *testing.T) {
	transport := &httpretry.Transport{Base: testutil.Respond(409), Policy: keyedPolicy}
	for key, expected := range map[string]bool{"": false, "order-1": true} {
		result := testutil.DoWithEvents(transport, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil, "X-Token", key))
		assert.Equal(t, expected, result.StopEvent().OutcomeUnknown, "key %q", key)
	}
}

func TestOutcomeIsUnknownIfLosingHedgeMayHaveRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Hang, testutil.Respond(404))
		transport := &httpretry.Transport{Base: base, Policy: httpretry.Policy{HedgeAfter: time.Second}}
		result := testutil.DoWithEvents(transport, testutil.NewRequest(t.Context(), "GET", "http://api.test/_search/scroll", nil, "Idempotency-Key", "k"))
		assert.Equal(t, 404, result.Status)
		assert.True(t, result.StopEvent().OutcomeUnknown)
	})
}

// A modelServer injects random faults into in-memory HTTP/1 connections, and records what it processes.
type modelServer struct {
	mu             sync.Mutex
	rng            *rand.Rand
	processedKeys  []string
	ambiguousCount int // faults that the client cannot distinguish from a processed request
	history        []string
}

// pickAction returns one of actions at random, and records it.
func (s *modelServer) pickAction(actions ...string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.history = append(s.history, testutil.PickRandom(s.rng, actions...))
	return s.history[len(s.history)-1]
}

func (s *modelServer) dial(context.Context, string, string) (net.Conn, error) {
	if s.pickAction("accept", "accept", "accept", "refuse") == "refuse" {
		return nil, testutil.ErrRefused
	}
	client, server := net.Pipe()
	go s.serveConn(server)
	return client, nil
}

func (s *modelServer) serveConn(conn net.Conn) {
	defer conn.Close()
	for reader := bufio.NewReader(conn); ; {
		req, err := http.ReadRequest(reader)
		if err != nil {
			return
		}
		_, _ = io.Copy(io.Discard, req.Body)
		action := "200"
		if req.Method != "GET" {
			action = s.pickAction("process 200", "process 303", "process 500", "process 503", "process close", "process close", "process hang",
				"close", "503", "307", "401", "409", "429", "429", "429")
		}
		action, isProcessed := strings.CutPrefix(action, "process ")
		s.mu.Lock()
		if isProcessed {
			s.processedKeys = append(s.processedKeys, req.Header.Get("Idempotency-Key"))
		} else if action == "close" || action == "503" || action == "409" {
			s.ambiguousCount++
		}
		s.mu.Unlock()
		switch action {
		case "close":
			return
		case "hang":
			_, _ = io.Copy(io.Discard, conn)
			return
		}
		fmt.Fprintf(conn, "HTTP/1.1 %s Status\r\nLocation: /next\r\nContent-Length: 0\r\n\r\n", action)
	}
}

func TestOutcomeUnknownMatchesModelServer(t *testing.T) {
	var unknownCount, unprocessedCount int
	for seed := range uint64(1500) {
		synctest.Test(t, func(t *testing.T) {
			rng, server := rand.New(rand.NewPCG(seed, 0)), &modelServer{rng: rand.New(rand.NewPCG(seed, 1))}
			pool := &http.Transport{DialContext: server.dial}
			defer pool.CloseIdleConnections()
			if rng.IntN(2) == 0 { // net/http resends only on a reused connection
				testutil.Get(t.Context(), pool, testutil.URL)
			}
			policy := httpretry.Policy{
				MaxAttempts: 1 + rng.IntN(3), SafePOST: rng.IntN(4) == 0, AttemptTimeout: testutil.PickRandom(rng, 0, time.Second),
				IdempotencyKeyHeader: testutil.PickRandom(rng, "", "Idempotency-Key", "Idempotency-Key"),
			}
			var transport http.RoundTripper = &httpretry.Transport{Base: pool, Policy: policy}
			isNested := rng.IntN(3) == 0
			if isNested {
				transport = &httpretry.Transport{Base: transport, Policy: httpretry.Policy{MaxAttempts: 2}}
			}
			var lastStop httpretry.Event
			isRedirected := false
			client := &http.Client{Transport: transport, Timeout: time.Minute, CheckRedirect: func(*http.Request, []*http.Request) error {
				isRedirected = true
				return nil
			}}
			method, body := testutil.PickRandom(rng, "POST", "POST", "PATCH", "PUT"), io.Reader(strings.NewReader("amount=5"))
			if rng.IntN(4) == 0 {
				body = testutil.TrackBody(body) // no GetBody, so a 307 is not followed
			}
			ctx := httpretry.WithEvents(t.Context(), func(e httpretry.Event) { lastStop = e })

			resp, err := httpretry.Do(client, testutil.NewRequest(ctx, method, testutil.URL, body))
			httpbody.Discard(resp)
			synctest.Wait()
			scenario := fmt.Sprintf("seed %d: %s, nested %t, server %q: %v", seed, method, isNested, server.history, err)
			require.LessOrEqual(t, len(slices.Compact(slices.Clone(server.processedKeys))), 1, "several keys; %s", scenario)
			retryErr, _ := errors.AsType[*httpretry.RetryError](err)
			switch isUnknown := retryErr != nil && retryErr.OutcomeUnknown; {
			case resp != nil && resp.StatusCode == 200:
				require.False(t, lastStop.OutcomeUnknown, scenario)
			case len(server.processedKeys) > 0:
				require.True(t, isUnknown, scenario)
				require.True(t, lastStop.OutcomeUnknown || isRedirected, scenario)
				unknownCount++
			case server.ambiguousCount == 0 && !isNested: // an outer Transport cannot tell why its Base resent
				require.False(t, isUnknown || lastStop.OutcomeUnknown, scenario)
				unprocessedCount++
			}
		})
	}
	assert.Greater(t, unknownCount, 300)
	assert.Greater(t, unprocessedCount, 100)
}
