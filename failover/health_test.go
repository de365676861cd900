package failover_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/testutil"
)

func TestCallsReturnToRecoveredHost(t *testing.T) {
	for name, c := range map[string]struct {
		fault                  testutil.RoundTripFunc
		minSeconds, maxSeconds float64
	}{"refused": {testutil.FailWith(testutil.ErrRefused), 30, 40.1}, "Retry-After": {testutil.Respond(503, "Retry-After", "45"), 45, 45.1}} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr, hosts := newReplicas(t, c.fault, healthy, healthy)
			start := time.Now()
			time.AfterFunc(30*time.Second, func() { hosts["a"].SetSteps(healthy) })
			results := testutil.RunAtInterval(6000, 10*time.Millisecond, func(int) testutil.Result {
				return testutil.Do(tr, testutil.NewRequest(t.Context(), "PUT", "http://a/", strings.NewReader("x")))
			})
			assert.Equal(t, 6000, testutil.CountIf(results, testutil.IsSuccess))
			last := hosts["b"].Requests[hosts["b"].RequestCount()-1]
			assert.True(t, c.minSeconds <= last.At.Sub(start).Seconds() && last.At.Sub(start).Seconds() <= c.maxSeconds, last.At.Sub(start))
			assert.Equal(t, []string{"b", "x"}, []string{last.Host, last.Body})
			assert.Zero(t, hosts["c"].RequestCount())
		})
	}
}

func TestLowTrafficClientEjectsUnhealthyHost(t *testing.T) {
	for name, fault := range map[string]testutil.RoundTripFunc{"503": testutil.Respond(503), "hung": testutil.Hang} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr, hosts := newReplicas(t, fault, healthy, healthy)
			tr.Policy.AttemptTimeout = time.Second
			call := func(i int) testutil.Result { return sendPost(t, tr, fmt.Sprint("http://a/orders/", i)) }
			assert.GreaterOrEqual(t, testutil.CountIf(testutil.RunAtInterval(40, 15*time.Second, call), testutil.IsSuccess), 38)

			hosts["a"].SetSteps(healthy)
			testutil.RunAtInterval(40, 15*time.Second, call)
			assert.Greater(t, hosts["a"].RequestCount(), 30, "non-idempotent requests must eventually probe the host")
		})
	}
}

func TestEjectionIsScopedToPathAndCredential(t *testing.T) {
	for name, c := range map[string]struct {
		status           int
		path, credential string
	}{"path": {500, "/export", "valid"}, "credential": {429, "/items", "exhausted"}} {
		for _, interval := range []time.Duration{10 * time.Millisecond, 7 * time.Second} {
			testutil.RunSynctest(t, name, func(t *testing.T) {
				host := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
					if req.URL.Path == c.path && req.Header.Get("Authorization") == c.credential {
						return testutil.Respond(c.status)(req)
					}
					return healthy(req)
				})
				tr, _ := newReplicas(t, host, host, host)
				get := func(path, credential string) testutil.Result {
					return testutil.DoWithEvents(tr, testutil.NewRequest(t.Context(), "GET", "http://a"+path, nil, "Authorization", credential))
				}
				var failingCalls sync.WaitGroup
				failingCalls.Go(func() {
					testutil.RunAtInterval(12, 5*time.Second, func(int) testutil.Result { return get(c.path, c.credential) })
				})
				results := testutil.RunAtInterval(int(time.Minute/interval), interval, func(int) testutil.Result { return get("/items", "valid") })
				assert.Zero(t, testutil.CountIf(results, func(r testutil.Result) bool { return r.StopEvent().Host != "a" || r.StopEvent().Attempt != 1 }))
				failingCalls.Wait()
			})
		}
	}
}
