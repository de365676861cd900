package blackbox

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/idempotency/idempotencytest"
	"github.com/httpretry/httpretry/internal/testutil"
)

// failAtRandom responds with status with probability failureRate, and otherwise with 200.
func failAtRandom(failureRate float64, status int) testutil.RoundTripFunc {
	var mu sync.Mutex
	rng := rand.New(rand.NewPCG(1, 2))
	return testutil.Delay(50*time.Millisecond, func(req *http.Request) (*http.Response, error) {
		mu.Lock()
		defer mu.Unlock()
		if rng.Float64() < failureRate {
			return testutil.Respond(status)(req)
		}
		return testutil.Respond(200)(req)
	})
}

func TestConcurrentWritesToOneURLAllSucceed(t *testing.T) {
	for method, status := range map[string]int{"PUT": 503, "PATCH": 429} {
		testutil.RunSynctest(t, method, func(t *testing.T) {
			tr := &httpretry.Transport{Base: failAtRandom(0.1, status), Policy: httpretry.Policy{MaxAttempts: 10}}
			testutil.RunConcurrently(4, func(worker int) testutil.Result {
				for i := range 250 {
					time.Sleep(400 * time.Millisecond)
					assert.Equal(t, 200, testutil.Do(tr, testutil.NewRequest(t.Context(), method, testutil.URL, strings.NewReader(fmt.Sprint(worker, i)))).Status)
				}
				return testutil.Result{}
			})
		})
	}
}

func TestConcurrentWritesToOneURLAreIndependent(t *testing.T) {
	testutil.RunSynctest(t, "different credentials", func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.NewScriptedTransport(t, testutil.Delay(time.Second, testutil.Respond(503)), testutil.Respond(200))}
		results := testutil.RunAtInterval(2, 500*time.Millisecond, func(i int) testutil.Result {
			return testutil.Do(tr, testutil.NewRequest(t.Context(), "PUT", "http://api.test/me", nil, "Cookie", fmt.Sprint("user=", i)))
		})
		assert.Equal(t, 2, testutil.CountIf(results, testutil.IsSuccess))
	})
	testutil.RunSynctest(t, "different bodies", func(t *testing.T) {
		tr := &httpretry.Transport{Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			if req.ContentLength == int64(len("bad")) {
				return testutil.Respond(503)(req)
			}
			return testutil.Respond(200)(req)
		})}
		results := testutil.RunAtInterval(2, 150*time.Millisecond, func(i int) testutil.Result {
			return testutil.Do(tr, testutil.NewRequest(t.Context(), "PUT", testutil.URL, strings.NewReader([]string{"bad", "good"}[i])))
		})
		assert.Equal(t, []any{200, time.Duration(0)}, []any{results[1].Status, results[1].Elapsed})
	})
}

func TestWritesToOneURLResumeAfterAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(503))
		time.AfterFunc(5*time.Second, func() { base.SetSteps(testutil.Respond(200)) })
		tr := &httpretry.Transport{Base: base}
		results := testutil.RunAtInterval(100, 200*time.Millisecond, func(int) testutil.Result {
			return testutil.Do(tr, testutil.NewRequest(t.Context(), "PUT", testutil.URL, nil))
		})
		assert.Equal(t, 100, testutil.CountIf(results, func(r testutil.Result) bool { return testutil.IsSuccess(r) && r.Elapsed < 10*time.Second }))
	})
}

func TestNonIdempotentRequestIsRetriedOnlyIfUnprocessed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for line, req := range idempotencytest.ParseRequests(t, idempotencytest.NonIdempotent) {
			assertAttemptCount(t, 1, req, testutil.FailWith(testutil.ErrReset), line)
			assertAttemptCount(t, 1, req, testutil.Respond(504), line)
			assertAttemptCount(t, 4, req, testutil.FailWith(testutil.ErrRefused), line)
		}
	})
}

func TestIdempotentRequestResemblingARuleIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for line, req := range idempotencytest.ParseRequests(t, idempotencytest.Idempotent) {
			assertAttemptCount(t, 4, req, testutil.FailWith(testutil.ErrReset), line)
		}
	})
}

func TestPOSTWithVendorIdempotencyKeyIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for name, expected := range map[string]int{
			"Opc-Retry-Token": 4, "X-Payout-Idempotency": 4, "X-Refund-Idempotency": 4, "X-Transfer-Idempotency": 4,
			"Opc-Request-Id": 1, "I-Twilio-Idempotency-Token": 1,
		} {
			assertAttemptCount(t, expected, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil, name, "key"), testutil.Respond(504), name)
			assertAttemptCount(t, 1, testutil.NewRequest(t.Context(), "POST", testutil.URL, nil, name, ""), testutil.Respond(504), name)
		}
	})
}

// assertAttemptCount sends req with a limit of 4 attempts, with and without an event hook.
func assertAttemptCount(t *testing.T, expected int, req *http.Request, step testutil.RoundTripFunc, description string) {
	t.Helper()
	base := testutil.NewScriptedTransport(t, step)
	testutil.Do(testutil.NewMaxAttemptsTransport(base, 4), req)
	assert.Equal(t, expected, base.RequestCount(), description)
	assert.Equal(t, expected, testutil.DoWithEvents(testutil.NewMaxAttemptsTransport(step, 4), req).StopEvent().Attempt, description)
}
