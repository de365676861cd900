package blackbox

import (
	"context"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

// serveWithIdleConns returns a server whose pool has 16 idle connections. isPooled reports
// whether a request arrived on one of them.
func serveWithIdleConns(t *testing.T, handle func(w http.ResponseWriter, r *http.Request, isPooled bool)) *testutil.Server {
	var pooledAddrs sync.Map
	var arrived sync.WaitGroup
	arrived.Add(16)
	s := testutil.Protocol("HTTP1").Serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/warm" {
			_, isPooled := pooledAddrs.Load(r.RemoteAddr)
			handle(w, r, isPooled)
			return
		}
		pooledAddrs.Store(r.RemoteAddr, true)
		arrived.Done()
		arrived.Wait()
		testutil.NewStatusHandler(200, "warm")(w, r)
	})
	s.Pool.MaxIdleConnsPerHost = 16
	testutil.RunConcurrently(16, func(int) testutil.Result { return testutil.Get(t.Context(), s.Pool, s.URL+"/warm") })
	s.Requests.Store(0)
	return s
}

// resetStaleConn resets a pooled connection, as a NAT does after its idle timeout.
func resetStaleConn(w http.ResponseWriter, _ *http.Request, isPooled bool) {
	if isPooled {
		conn, _, _ := w.(http.Hijacker).Hijack()
		_ = conn.(*net.TCPConn).SetLinger(0)
		_ = conn.Close()
	}
}

func sendPUT(t *testing.T, rt http.RoundTripper, url string) testutil.Result {
	return testutil.DoWithEvents(rt, testutil.NewRequest(t.Context(), "PUT", url, strings.NewReader("x")))
}

func TestStaleIdleConnections(t *testing.T) {
	t.Run("are closed together", func(t *testing.T) {
		s := serveWithIdleConns(t, resetStaleConn)
		r := sendPUT(t, &httpretry.Transport{Base: s.Pool, Policy: httpretry.Policy{MaxAttempts: 4}}, s.URL)
		assert.Equal(t, []int{200, 3}, []int{r.Status, r.StopEvent().Attempt})
		assert.LessOrEqual(t, r.Events[0].Wait+r.Events[1].Wait, 600*time.Millisecond)
	})
	t.Run("do not count as failures if Base has no CloseIdleConnections", func(t *testing.T) {
		s := serveWithIdleConns(t, resetStaleConn)
		r := sendPUT(t, &httpretry.Transport{Base: testutil.RoundTripFunc(s.Pool.RoundTrip)}, s.URL)
		assert.Equal(t, []int{200, 17}, []int{r.Status, r.StopEvent().Attempt})
		assert.Zero(t, r.Events[15].Wait)
	})
	t.Run("fail 2 POSTs of 16", func(t *testing.T) {
		s := serveWithIdleConns(t, resetStaleConn)
		tr, failureCount := testutil.NewFastTransport(s.Pool), 0
		for range 16 {
			if testutil.Do(tr, testutil.NewRequest(t.Context(), "POST", s.URL, strings.NewReader("x"))).Err != nil {
				failureCount++
			}
		}
		assert.Equal(t, 2, failureCount)
	})
	t.Run("do not exempt a request that aborts every connection from MaxAttempts", func(t *testing.T) {
		s := serveWithIdleConns(t, func(w http.ResponseWriter, r *http.Request, _ bool) { testutil.AbortConnection(w, r) })
		require.Error(t, sendPUT(t, testutil.NewMaxAttemptsTransport(s.Pool, 3), s.URL).Err)
		assert.EqualValues(t, 3, s.Requests.Load())
	})
}

func TestHealthyConnectionsAreReused(t *testing.T) {
	var requestCount atomic.Int32
	s := serveWithIdleConns(t, func(w http.ResponseWriter, _ *http.Request, _ bool) {
		if requestCount.Add(1)%3 == 0 {
			w.WriteHeader(503)
		}
	})
	tr := testutil.NewFastTransport(s.Pool)
	for range 100 {
		require.Equal(t, 200, testutil.Get(context.Background(), tr, s.URL).Status)
	}
	assert.EqualValues(t, 16, s.Dials.Load())
}

func TestLongPollDeadlineDoesNotRetireConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Hang)
		tr := &httpretry.Transport{Base: base}
		for i := range 5 {
			testutil.Get(testutil.WithTimeout(t, 25*time.Second), tr, testutil.URL)
			assert.False(t, base.Requests[i].Close)
		}
	})
}

// A pipeListener accepts the server ends of in-memory connections.
type pipeListener struct {
	conns chan net.Conn
	done  <-chan struct{}
}

func (l pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.done:
		return nil, net.ErrClosed
	}
}

func (pipeListener) Close() error   { return nil }
func (pipeListener) Addr() net.Addr { return &net.TCPAddr{} }

func TestUnhealthyPoolIsReplacedWithinTenSeconds(t *testing.T) {
	for _, latency := range []time.Duration{5 * time.Millisecond, 50 * time.Millisecond, 400 * time.Millisecond} {
		testutil.RunSynctest(t, latency.String(), func(t *testing.T) {
			type dialedKey struct{}
			migratedAt, l := time.Now().Add(2*time.Second), pipeListener{make(chan net.Conn), t.Context().Done()}
			server := &http.Server{
				ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
					return context.WithValue(ctx, dialedKey{}, time.Now())
				},
				Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if r.Context().Value(dialedKey{}).(time.Time).Before(migratedAt) && time.Now().After(migratedAt) {
						time.Sleep(time.Millisecond)
						w.WriteHeader(503)
						return
					}
					time.Sleep(latency)
				}),
			}
			go func() { _ = server.Serve(l) }()
			t.Cleanup(func() { _ = server.Close() })
			tr := &httpretry.Transport{Base: &http.Transport{MaxIdleConnsPerHost: 256, DialContext: func(context.Context, string, string) (net.Conn, error) {
				clientConn, serverConn := net.Pipe()
				l.conns <- serverConn
				return clientConn, nil
			}}}
			testutil.RunConcurrently(50, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) })
			results := testutil.RunAtInterval(3000, 10*time.Millisecond, func(int) testutil.Result { return testutil.Get(t.Context(), tr, testutil.URL) })
			assert.Equal(t, 3000, testutil.CountIf(results, func(r testutil.Result) bool { return testutil.IsSuccess(r) && r.Elapsed < 10*time.Second }))
		})
	}
}
