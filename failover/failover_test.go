package failover_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/failover"
	"github.com/httpretry/httpretry/internal/testutil"
)

var (
	healthy    = testutil.Delay(20*time.Millisecond, testutil.Respond(200))
	noSuchHost = testutil.FailWith(&net.OpError{Op: "dial", Err: &net.DNSError{Err: "no such host", IsNotFound: true}})
)

func newReplicas(t *testing.T, a, b, c testutil.RoundTripFunc) (*httpretry.Transport, map[string]*testutil.ScriptedTransport) {
	hosts := map[string]*testutil.ScriptedTransport{"a": testutil.NewScriptedTransport(t, a), "b": testutil.NewScriptedTransport(t, b), "c": testutil.NewScriptedTransport(t, c), "other": testutil.NewScriptedTransport(t, testutil.Respond(503))}
	inner := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) { return hosts[req.URL.Host].RoundTrip(req) })
	return &httpretry.Transport{Base: &failover.Transport{Base: inner, Hosts: []string{"a", "b", "c"}}}, hosts
}

func Example() {
	inner := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
		fmt.Println("sent to", req.URL.Host)
		if req.URL.Host == "a" {
			return nil, testutil.ErrRefused
		}
		return testutil.Respond(200)(req)
	})

	replicas := &failover.Transport{Hosts: []string{"a", "b", "c"}}
	client := &http.Client{Transport: &httpretry.Transport{Base: replicas}}

	replicas.Base = inner
	if resp, err := client.Get("http://a/orders"); err == nil {
		_ = resp.Body.Close()
	}
	// Output:
	// sent to a
	// sent to b
}

func TestCallsSucceedWithTwoOfThreeHostsFailing(t *testing.T) {
	for name, fault := range map[string]testutil.RoundTripFunc{
		"refused": testutil.FailWith(testutil.ErrRefused), "reset": testutil.FailWith(testutil.ErrReset), "500": testutil.Respond(500), "503": testutil.Delay(20*time.Millisecond, testutil.Respond(503)), "no such host": noSuchHost,
		"503 for 600s": testutil.Respond(503, "Retry-After", "600"), "429 for 600s": testutil.Respond(429, "Retry-After", "600"), "429": testutil.Respond(429),
		"exhausted quota": testutil.Respond(429, "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "600"), "hung": testutil.Hang,
	} {
		for traffic, interval := range map[string]time.Duration{"low traffic": 30 * time.Second, "high traffic": 5 * time.Millisecond} {
			testutil.RunSynctest(t, name+" "+traffic, func(t *testing.T) {
				tr, hosts := newReplicas(t, fault, fault, healthy)
				tr.Policy.AttemptTimeout = 100 * time.Millisecond
				callCount := int(min(3000, 10*time.Minute/interval))
				results := testutil.RunAtInterval(callCount, interval, func(int) testutil.Result { return testutil.Get(t.Context(), tr, "http://b/") })
				assert.Equal(t, callCount, testutil.CountIf(results, func(r testutil.Result) bool { return testutil.IsSuccess(r) && r.Elapsed < 3*time.Second }))
				assert.Less(t, hosts["a"].RequestCount()+hosts["b"].RequestCount(), 100)
			})
		}
	}
}

func TestPOSTFailsOverOnlyIfUnprocessed(t *testing.T) {
	for name, c := range map[string]struct {
		fault          testutil.RoundTripFunc
		expectFailover bool
	}{
		"refused": {testutil.FailWith(testutil.ErrRefused), true}, "no such host": {noSuchHost, true}, "429": {testutil.Respond(429, "Retry-After", "600"), true},
		"reset": {testutil.FailWith(testutil.ErrReset), false}, "503": {testutil.Respond(503, "Retry-After", "600"), false},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr, _ := newReplicas(t, c.fault, healthy, healthy)
			r := testutil.Do(tr, testutil.NewRequest(t.Context(), "POST", "http://a/", nil))
			assert.Equal(t, c.expectFailover, testutil.IsSuccess(r))
			if r.Status == 503 {
				assert.Equal(t, "600", r.Header.Get("Retry-After"))
			}
			assert.Equal(t, 200, testutil.Do(tr, testutil.NewRequest(t.Context(), "POST", "http://a/", nil)).Status, "the next POST avoids the ejected host")
		})
	}
}

func TestAllHostsFail(t *testing.T) {
	testutil.RunSynctest(t, "the shortest Retry-After applies", func(t *testing.T) {
		tr, hosts := newReplicas(t, testutil.Respond(503, "Retry-After", "600"), testutil.Respond(503, "Retry-After", "30"), testutil.Respond(503, "Retry-After", "600"))
		time.AfterFunc(time.Second, func() { hosts["b"].SetSteps(healthy) })
		r := testutil.Get(t.Context(), tr, "http://a/")
		assert.Equal(t, 200, r.Status)
		assert.InDelta(t, 30.5, r.Elapsed.Seconds(), 0.6)
	})
	testutil.RunSynctest(t, "no host name resolves", func(t *testing.T) {
		tr, _ := newReplicas(t, noSuchHost, noSuchHost, noSuchHost)
		r := testutil.GetWithEvents(t.Context(), tr, "http://a/")
		var dns *net.DNSError
		require.ErrorAs(t, r.Err, &dns)
		assert.Equal(t, []any{true, 3}, []any{dns.IsNotFound, r.StopEvent().Attempt})
	})
	testutil.RunSynctest(t, "the first host to recover is selected", func(t *testing.T) {
		tr, hosts := newReplicas(t, testutil.FailWith(testutil.ErrRefused), noSuchHost, testutil.FailWith(testutil.ErrRefused))
		time.AfterFunc(8*time.Second, func() { hosts["c"].SetSteps(healthy) })
		assert.Equal(t, 200, testutil.Get(t.Context(), tr, "http://a/").Status)
	})
}

func TestFailoverIgnoresUnlistedHostsAndCancellations(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr, hosts := newReplicas(t, testutil.Hang, healthy, healthy)
		assert.Equal(t, 503, testutil.Get(testutil.WithSingleAttempt(t.Context()), tr, "http://other/").Status)
		testutil.Get(testutil.CancelAfter(t, time.Millisecond), tr, "http://a/")
		hosts["a"].SetSteps(testutil.Respond(404), testutil.FailWith(testutil.ErrRefused))
		assert.Equal(t, 404, testutil.Get(t.Context(), tr, "http://C:80/").Status, "a cancellation must not eject the host")

		req := testutil.NewRequest(t.Context(), "GET", "http://a/", nil)
		req.Host = "virtual.test"
		testutil.Do(tr, req)
		assert.Equal(t, []string{"a", "virtual.test"}, []string{req.URL.Host, hosts["b"].Requests[0].Host})
	})
}

func TestInvalidHostsFailEachRequest(t *testing.T) {
	body := testutil.TrackBody(strings.NewReader("x"))
	r := testutil.Do(&failover.Transport{Hosts: []string{"a", "https://user:secret@b"}}, testutil.NewRequest(t.Context(), "PUT", testutil.URL, body))
	assert.EqualError(t, r.Err, `failover: Transport.Hosts[1] must be "host" or "host:port"`)
	assert.EqualValues(t, 1, body.Closes.Load())
}

func TestHealthyCallDoesNotAllocate(t *testing.T) {
	ok := &http.Response{StatusCode: 200}
	tr := &failover.Transport{Hosts: []string{"api.test", "b"}, Base: testutil.RoundTripFunc(func(*http.Request) (*http.Response, error) { return ok, nil })}
	req := testutil.NewRequest(t.Context(), "GET", testutil.URL, nil)
	assert.Zero(t, testing.AllocsPerRun(100, func() { _, _ = tr.RoundTrip(req) }))
}

// getAttemptedHosts returns the hosts of a call's attempts, from its events.
func getAttemptedHosts(r testutil.Result) (hosts string) {
	for _, e := range r.Events {
		hosts += e.Host
	}
	return hosts
}

func sendPost(t *testing.T, rt http.RoundTripper, url string, headers ...string) testutil.Result {
	return testutil.Do(rt, testutil.NewRequest(t.Context(), "POST", url, nil, headers...))
}

func TestRetrySelectsUntriedHost(t *testing.T) {
	for name, c := range map[string]struct {
		fault  testutil.RoundTripFunc
		policy httpretry.Policy
	}{
		"hung":                {testutil.Hang, httpretry.Policy{AttemptTimeout: 5 * time.Second, MaxAttempts: 3}},
		"status in AlsoRetry": {testutil.Respond(404), httpretry.Policy{AlsoRetry: []int{404}}},
		"VerdictRetry": {testutil.Respond(202), httpretry.Policy{Classify: func(_ *http.Request, resp *http.Response, _ error) httpretry.Verdict {
			return map[int]httpretry.Verdict{202: httpretry.VerdictRetry}[resp.StatusCode]
		}}},
	} {
		for _, wrapped := range []bool{false, true} {
			testutil.RunSynctest(t, name, func(t *testing.T) {
				tr, _ := newReplicas(t, c.fault, c.fault, healthy)
				tr.Policy = c.policy
				if wrapped {
					tr.Base = testutil.RoundTripFunc(tr.Base.RoundTrip)
				}
				r := testutil.GetWithEvents(t.Context(), tr, "http://a/")
				assert.Equal(t, []any{200, "abc"}, []any{r.Status, getAttemptedHosts(r)})
			})
		}
	}
	testutil.RunSynctest(t, "hedge", func(t *testing.T) {
		tr, hosts := newReplicas(t, testutil.Hang, healthy, healthy)
		tr.Policy.HedgeAfter = 50 * time.Millisecond
		r := testutil.GetWithEvents(t.Context(), tr, "http://c/")
		assert.Equal(t, []any{200, "ab", 70 * time.Millisecond}, []any{r.Status, getAttemptedHosts(r), r.Elapsed})
		results := testutil.RunAtInterval(1000, 10*time.Millisecond, func(int) testutil.Result { return testutil.Get(testutil.WithTimeout(t, time.Second), tr, "http://a/") })
		assert.Equal(t, 1000, testutil.CountIf(results, testutil.IsSuccess))
		assert.Less(t, hosts["a"].RequestCount(), 10)
	})
	testutil.RunSynctest(t, "deadline closer than AttemptTimeout", func(t *testing.T) {
		tr, _ := newReplicas(t, testutil.Hang, testutil.Delay(5*time.Millisecond, testutil.Respond(200)), healthy)
		tr.Policy.AttemptTimeout = 1200 * time.Millisecond
		assert.Equal(t, 200, testutil.Get(testutil.WithTimeout(t, 2*time.Second), tr, "http://a/").Status)
	})
}

func TestEventsLogAndErrorsNameSelectedHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		tr, _ := newReplicas(t, testutil.FailWith(testutil.ErrRefused), testutil.Respond(503), testutil.Hang)
		tr.Policy.MaxAttempts, tr.Policy.AttemptTimeout = 3, time.Second
		tr.OnEvent = httpretry.Log(slog.New(slog.NewTextHandler(&out, nil)))
		r := testutil.GetWithEvents(t.Context(), testutil.RoundTripFunc((&http.Client{Transport: tr}).Do), "http://a/")
		assert.Equal(t, "abc", getAttemptedHosts(r))
		assert.Regexp(t, `host=b .*cause=503`, out.String())
		assert.ErrorContains(t, r.Err, `sent to "c"`)
		assert.True(t, os.IsTimeout(r.Err))
	})
}

// startCluster starts a server for each handler, and returns a client that fails over between them.
func startCluster(t *testing.T, useTLS bool, handlers ...http.HandlerFunc) (*http.Client, []*httptest.Server) {
	replicas := &failover.Transport{}
	var servers []*httptest.Server
	for _, handler := range handlers {
		s := httptest.NewUnstartedServer(handler)
		s.Config.ErrorLog, s.EnableHTTP2 = log.New(io.Discard, "", 0), useTLS
		if useTLS {
			s.StartTLS()
		} else {
			s.Start()
		}
		t.Cleanup(s.Close)
		servers, replicas.Hosts, replicas.Base = append(servers, s), append(replicas.Hosts, s.Listener.Addr().String()), s.Client().Transport
	}
	return &http.Client{Transport: testutil.NewFastTransport(replicas)}, servers
}

func TestFailoverOnLoopback(t *testing.T) {
	for _, useTLS := range []bool{false, true} {
		t.Run(fmt.Sprint("a follower redirects to the leader, TLS ", useTLS), func(t *testing.T) {
			var leader string
			client, servers := startCluster(t, useTLS,
				func(w http.ResponseWriter, r *http.Request) {
					http.Redirect(w, r, leader, http.StatusTemporaryRedirect)
				},
				func(w http.ResponseWriter, r *http.Request) {
					if r.URL.Path == "/" {
						http.Redirect(w, r, "/relative", http.StatusTemporaryRedirect)
					}
				})
			leader = servers[1].URL
			assert.Equal(t, 200, sendPost(t, testutil.RoundTripFunc(client.Do), servers[0].URL).Status)
		})
		t.Run(fmt.Sprint("a signature keeps its Host, TLS ", useTLS), func(t *testing.T) {
			client, servers := startCluster(t, useTLS, testutil.NewStatusHandler(503, ""), func(w http.ResponseWriter, r *http.Request) { testutil.NewStatusHandler(200, r.Host)(w, r) })
			getReceivedHost := func(query string, headers ...string) string {
				return testutil.Do(client.Transport, testutil.NewRequest(t.Context(), "GET", servers[0].URL+query, nil, headers...)).Body
			}
			signed := servers[0].Listener.Addr().String()
			assert.Equal(t, signed, getReceivedHost("", "Authorization", "AWS4-HMAC-SHA256 Credential=id, SignedHeaders=host;x-amz-date, Signature=1"))
			assert.Equal(t, signed, getReceivedHost("?X-Amz-SignedHeaders=host"))
			assert.Equal(t, servers[1].Listener.Addr().String(), getReceivedHost("", "Authorization", "Bearer t"))
		})
	}
	t.Run("a certificate has expired", func(t *testing.T) {
		client, servers := startCluster(t, true, testutil.NewStatusHandler(200, "a"), testutil.NewStatusHandler(200, "b"))
		replicas := client.Transport.(*httpretry.Transport).Base.(*failover.Transport)
		roots, current := x509.NewCertPool(), replicas.Base
		roots.AddCert(servers[0].Certificate())
		expired := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, Time: func() time.Time { return servers[0].Certificate().NotAfter.Add(time.Hour) }}}
		replicas.Base = testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			if req.URL.Host == replicas.Hosts[0] {
				return expired.RoundTrip(req)
			}
			return current.RoundTrip(req)
		})
		r := testutil.DoWithEvents(client.Transport, testutil.NewRequest(t.Context(), "POST", servers[0].URL, strings.NewReader("charge")))
		assert.Equal(t, []string{"b", "bad certificate"}, []string{r.Body, r.Events[0].Cause})
	})
}

func TestIdempotentCallsSucceedWhileOneHostIsHealthy(t *testing.T) {
	failoverCount := 0
	for seed := range uint64(50) {
		synctest.Test(t, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 9))
			var names []string
			steps := map[string]testutil.RoundTripFunc{}
			for i := range 2 + rng.IntN(5) {
				names = append(names, fmt.Sprint("host", i))
				steps[names[i]] = testutil.PickRandom(rng, nil, testutil.FailWith(testutil.ErrRefused), testutil.Hang, testutil.Delay(time.Millisecond, testutil.Respond(503)), testutil.Respond(429), testutil.Respond(429, "Retry-After", "600"))
			}
			steps[testutil.PickRandom(rng, names...)] = nil
			faultStart := time.Now().Add(testutil.PickRandom(rng, 0, time.Second))

			var mu sync.Mutex
			executionCounts := map[string]int{}
			inner := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				step := steps[req.URL.Host]
				if step == nil || time.Now().Before(faultStart) {
					step = healthy
				}
				resp, err := step(req)
				if mayBeProcessed := !errors.Is(err, testutil.ErrRefused) && (err != nil || resp.StatusCode != 429); mayBeProcessed {
					mu.Lock()
					defer mu.Unlock()
					executionCounts[req.URL.Path]++
				}
				return resp, err
			})
			tr := &httpretry.Transport{
				Base:   &failover.Transport{Base: inner, Hosts: names},
				Policy: httpretry.Policy{MaxAttempts: testutil.PickRandom(rng, 0, len(names)), AttemptTimeout: testutil.PickRandom(rng, 100*time.Millisecond, time.Second, 8*time.Second)},
			}
			interval, postPeriod := testutil.PickRandom(rng, time.Minute, 15*time.Second, time.Second, 50*time.Millisecond, 5*time.Millisecond), testutil.PickRandom(rng, 1000, 3)
			results := testutil.RunAtInterval(int(min(600, 30*time.Minute/interval)), interval, func(i int) testutil.Result {
				method, path := "GET", fmt.Sprint("/items/", i)
				if i%postPeriod == 1 {
					method = "POST"
				}
				r := testutil.DoWithEvents(tr, testutil.NewRequest(context.Background(), method, "http://host0"+path, nil))
				mu.Lock()
				defer mu.Unlock()
				assert.True(t, method == "GET" && testutil.IsSuccess(r) || method == "POST" && executionCounts[path] <= 1, "%s %s", method, r.StopEvent().Reason)
				return r
			})
			failoverCount += testutil.CountIf(results, func(r testutil.Result) bool { return r.StopEvent().Attempt > 2 })
		})
		require.False(t, t.Failed(), "seed %d", seed)
	}
	assert.Greater(t, failoverCount, 20)
}

func TestToolPolicyTriesEveryHostName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr, _ := newReplicas(t, noSuchHost, noSuchHost, noSuchHost)
		tr.Policy = httpretry.ToolPolicy()
		assert.Equal(t, "abc", getAttemptedHosts(testutil.GetWithEvents(t.Context(), tr, "http://a/")))
	})
}

func TestRetrySelectsBestHost(t *testing.T) {
	refused := testutil.FailWith(testutil.ErrRefused)
	for name, policy := range map[string]httpretry.Policy{"default": {}, "one attempt to spare": {MaxAttempts: 3}} {
		testutil.RunSynctest(t, "a throttling host outranks an unreachable one, "+name, func(t *testing.T) {
			tr, hosts := newReplicaPair(t, policy)
			hosts["a"].SetSteps(testutil.Respond(429, "Retry-After", "30"), healthy)
			hosts["b"].SetSteps(refused)
			r := testutil.GetWithEvents(t.Context(), tr, "http://a/")
			assert.Equal(t, []any{200, "a"}, []any{r.Status, r.StopEvent().Host})
			assert.InDelta(t, 30.6, r.Elapsed.Seconds(), 0.6)
			assert.LessOrEqual(t, hosts["b"].RequestCount(), 6, "probes at 0, 1, 2, 4, 8 and 16s")
		})
	}
	testutil.RunSynctest(t, "a probe finds a host that recovers during another's Retry-After", func(t *testing.T) {
		tr, hosts := newReplicaPair(t, httpretry.Policy{})
		hosts["a"].SetSteps(testutil.Respond(429, "Retry-After", "100"))
		hosts["b"].SetSteps(refused, refused, healthy)
		r := testutil.Get(t.Context(), tr, "http://a/")
		assert.Equal(t, 200, r.Status)
		assert.Less(t, r.Elapsed, 3*time.Second)
	})
	for _, idleTime := range []time.Duration{0, time.Hour} {
		testutil.RunSynctest(t, fmt.Sprint("one 503 outranks a hung host after ", idleTime), func(t *testing.T) {
			tr, hosts := newReplicaPair(t, httpretry.Policy{})
			hosts["a"].SetSteps(testutil.Respond(503), healthy)
			hosts["b"].SetSteps(testutil.Hang)
			require.Error(t, testutil.Get(testutil.WithTimeout(t, 10*time.Second), tr, "http://a/").Err, "b is not yet known to hang")
			require.Equal(t, 200, testutil.Get(t.Context(), tr, "http://a/").Status)

			time.Sleep(idleTime)
			hosts["a"].SetSteps(testutil.Respond(503), healthy)
			r := testutil.GetWithEvents(testutil.WithTimeout(t, 10*time.Second), tr, "http://a/")
			assert.Equal(t, []any{200, "aa"}, []any{r.Status, getAttemptedHosts(r)})
		})
	}
	for _, status := range []int{429, 503} {
		testutil.RunSynctest(t, fmt.Sprint("another call's Retry-After applies, status ", status), func(t *testing.T) {
			tr, hosts := newReplicaPair(t, httpretry.Policy{})
			hosts["a"].SetSteps(testutil.Respond(status, "Retry-After", "10"), healthy)
			hosts["b"].SetSteps(testutil.Respond(503))
			results := testutil.RunAtInterval(5, 100*time.Millisecond, func(int) testutil.Result { return testutil.Get(t.Context(), tr, "http://a/") })
			assert.Equal(t, 5, testutil.CountIf(results, testutil.IsSuccess))
			assert.GreaterOrEqual(t, hosts["a"].Requests[1].At.Sub(hosts["a"].Requests[0].At), 10*time.Second)
		})
	}
	testutil.RunSynctest(t, "another call's Retry-After is waived if it exceeds the limits", func(t *testing.T) {
		tr, hosts := newReplicaPair(t, httpretry.ServicePolicy())
		hosts["a"].SetSteps(testutil.Respond(503, "Retry-After", "600"), healthy)
		hosts["b"].SetSteps(refused)
		r := testutil.Get(t.Context(), tr, "http://a/")
		assert.Equal(t, []any{503, 1}, []any{r.Status, hosts["a"].RequestCount()}, "a's response supersedes b's dial error")
		assert.Equal(t, 200, testutil.Get(t.Context(), tr, "http://a/").Status)
	})
	testutil.RunSynctest(t, "a 502's Retry-After is ignored if it exceeds the limits", func(t *testing.T) {
		tr, hosts := newReplicaPair(t, httpretry.ServicePolicy())
		hosts["a"].SetSteps(testutil.Respond(502, "Retry-After", "60"), healthy)
		hosts["b"].SetSteps(refused)
		r := testutil.GetWithEvents(t.Context(), tr, "http://a/")
		assert.Equal(t, []any{200, "aba"}, []any{r.Status, getAttemptedHosts(r)})
	})
	testutil.RunSynctest(t, "a host's 500s do not end a call while another restarts", func(t *testing.T) {
		tr, hosts := newReplicaPair(t, httpretry.Policy{})
		hosts["a"].SetSteps(testutil.Respond(500))
		hosts["b"].SetSteps(refused)
		time.AfterFunc(15*time.Second, func() { hosts["b"].SetSteps(healthy) })
		assert.Equal(t, 200, testutil.Get(t.Context(), tr, "http://a/").Status)
	})
	testutil.RunSynctest(t, "a host in a long outage does not prolong a call", func(t *testing.T) {
		tr, hosts := newReplicaPair(t, httpretry.Policy{})
		hosts["a"].SetSteps(testutil.Respond(503), healthy)
		hosts["b"].SetSteps(refused)
		require.Equal(t, 200, testutil.Get(t.Context(), tr, "http://a/").Status)
		time.Sleep(time.Minute)
		hosts["a"].SetSteps(testutil.Respond(429, "Retry-After", "600"))
		r := testutil.Get(t.Context(), tr, "http://a/")
		assert.Equal(t, []any{429, time.Duration(0)}, []any{r.Status, r.Elapsed})
	})
	testutil.RunSynctest(t, "an ejected host is probed once no host is usable", func(t *testing.T) {
		tr, hosts := newReplicaPair(t, httpretry.ServicePolicy())
		hosts["a"].SetSteps(refused)
		testutil.RunAtInterval(520, time.Second, func(int) testutil.Result { return testutil.Get(t.Context(), tr, "http://a/") })
		hosts["a"].SetSteps(healthy)
		hosts["b"].SetSteps(refused)
		r := testutil.GetWithEvents(t.Context(), tr, "http://a/")
		assert.Equal(t, []any{200, "bba"}, []any{r.Status, getAttemptedHosts(r)})
	})
	testutil.RunSynctest(t, "a dead host does not take every probe of an open breaker", func(t *testing.T) {
		tr, hosts := newReplicaPair(t, httpretry.Policy{})
		hosts["a"].SetSteps(noSuchHost)
		time.AfterFunc(5*time.Second, func() { hosts["b"].SetSteps(testutil.Respond(503, "Retry-After", "5")) })
		time.AfterFunc(14*time.Second, func() { hosts["b"].SetSteps(healthy) })
		results := testutil.RunAtInterval(200, 100*time.Millisecond, func(int) testutil.Result { return testutil.Get(t.Context(), tr, "http://a/") })
		assert.Equal(t, 200, testutil.CountIf(results, testutil.IsSuccess))
	})
	testutil.RunSynctest(t, "a custom Backoff does not delay the move to a healthy host", func(t *testing.T) {
		tr, hosts := newReplicaPair(t, httpretry.Policy{Backoff: func(int) time.Duration { return 5 * time.Second }})
		hosts["a"].SetSteps(refused)
		r := testutil.Get(t.Context(), tr, "http://a/")
		assert.Equal(t, []any{200, 20 * time.Millisecond}, []any{r.Status, r.Elapsed})
	})
	testutil.RunSynctest(t, "ToolPolicy retries one host although another does not exist", func(t *testing.T) {
		tr, hosts := newReplicaPair(t, httpretry.ToolPolicy())
		hosts["a"].SetSteps(testutil.Respond(503), healthy)
		hosts["b"].SetSteps(noSuchHost)
		r := testutil.GetWithEvents(t.Context(), tr, "http://a/")
		assert.Equal(t, []any{200, "aba"}, []any{r.Status, getAttemptedHosts(r)})
	})
}

func TestRestartingHostOutranksPermanentlyFailingHost(t *testing.T) {
	for _, fault := range []string{"500", "503", "503 for 5s", "429", "reset"} {
		for _, c := range []struct {
			restarting, failing string
			hasServed           bool
		}{{"a", "b", false}, {"a", "b", true}, {"b", "a", true}} {
			testutil.RunSynctest(t, fmt.Sprint(fault, c), func(t *testing.T) {
				tr, hosts := newReplicaPair(t, httpretry.Policy{MaxAttempts: 3})
				hosts[c.failing].SetSteps(faults[fault])
				if c.hasServed {
					require.Equal(t, 200, testutil.Get(t.Context(), tr, "http://a/").Status)
				}
				hosts[c.restarting].SetSteps(faults["refused"], healthy)
				assert.Equal(t, 200, testutil.Get(t.Context(), tr, "http://a/").Status)
			})
		}
	}
}

func TestBudgetBoundsRetriesWhileEveryHostFails(t *testing.T) {
	for name, c := range map[string]struct {
		fault    string
		breaker  *httpretry.Breaker
		policy   httpretry.Policy
		interval time.Duration
	}{
		"NoBreaker":          {fault: "503", breaker: httpretry.NoBreaker, interval: 20 * time.Millisecond},
		"low traffic":        {fault: "503", interval: 2 * time.Second},
		"low traffic, hung":  {fault: "hung", policy: httpretry.Policy{AttemptTimeout: time.Second}, interval: 5 * time.Second},
		"Backoff returns 0s": {fault: "503", policy: httpretry.Policy{Backoff: func(int) time.Duration { return 0 }}, interval: 20 * time.Millisecond},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			const callCount, reserve = 1000, 70 // the default of 50 tokens, and the retries before the hosts are ejected
			fault := testutil.Delay(5*time.Millisecond, faults[c.fault])
			tr, hosts := newReplicas(t, fault, fault, fault)
			tr.Breaker, tr.Policy = c.breaker, c.policy
			testutil.RunAtInterval(callCount, c.interval, func(int) testutil.Result { return testutil.Get(t.Context(), tr, "http://a/") })
			assert.LessOrEqual(t, hosts["a"].RequestCount()+hosts["b"].RequestCount()+hosts["c"].RequestCount(), callCount*11/10+reserve)
		})
	}
}

func TestResumeReturnsToServingHost(t *testing.T) {
	content, refused := testutil.GenerateRandomString(2<<20), testutil.FailWith(testutil.ErrRefused)
	serve := func(etag string, truncate bool) testutil.RoundTripFunc {
		return func(req *http.Request) (*http.Response, error) {
			recorder := httptest.NewRecorder()
			recorder.Header().Set("ETag", etag)
			http.ServeContent(recorder, req, "", time.Time{}, strings.NewReader(content))
			resp := recorder.Result()
			if truncate {
				resp.Body = io.NopCloser(io.MultiReader(io.LimitReader(resp.Body, 1<<20), iotest.ErrReader(testutil.ErrReset)))
			}
			return resp, nil
		}
	}
	type steps = []testutil.RoundTripFunc
	truncated, original, other := serve(`"1"`, true), serve(`"1"`, false), serve(`"2"`, false)
	for name, c := range map[string]struct {
		a, b           steps
		expectedCounts []int
	}{
		"another ETag":               {steps{truncated, original}, steps{other}, []int{2, 0}},
		"served by the second host":  {steps{refused, other}, steps{truncated, original}, []int{1, 2}},
		"the serving host restarts":  {steps{truncated, refused, refused, original}, steps{other}, []int{4, 1}},
		"the same ETag, after crash": {steps{truncated, refused}, steps{original}, []int{2, 1}},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr, hosts := newReplicaPair(t, httpretry.Policy{})
			hosts["a"].SetSteps(c.a...)
			hosts["b"].SetSteps(c.b...)
			r := testutil.Get(t.Context(), tr, "http://a/")
			require.NoError(t, r.ReadErr)
			assert.Zero(t, strings.Compare(content, r.Body))
			assert.Equal(t, c.expectedCounts, []int{hosts["a"].RequestCount(), hosts["b"].RequestCount()})
		})
	}
}

// newReplicaPair returns a Transport over hosts a and b, which are healthy.
func newReplicaPair(t *testing.T, policy httpretry.Policy) (*httpretry.Transport, map[string]*testutil.ScriptedTransport) {
	tr, hosts := newReplicas(t, healthy, healthy, healthy)
	tr.Policy, tr.Base.(*failover.Transport).Hosts = policy, []string{"a", "b"}
	return tr, hosts
}
