package integration

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

// A cluster is a set of backends behind HAProxy in TCP mode, which assigns
// connections round-robin, starting with the first backend.
type cluster struct {
	endpoint
	connCount atomic.Int32 // connections accepted by the backends
}

func (lb *cluster) startBackend(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols = &http.Protocols{}
	server.Config.Protocols.SetHTTP1(lb.protocol == "HTTP1")
	server.Config.Protocols.SetUnencryptedHTTP2(lb.protocol == "HTTP2")
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			lb.connCount.Add(1)
		}
	}
	server.Start()
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func (lb *cluster) startHAProxy(t *testing.T, backends ...string) {
	lb.addr = testutil.FindClosedPort(t)
	ready, path := testutil.FindClosedPort(t), filepath.Join(t.TempDir(), "haproxy.cfg")
	config := fmt.Sprintf("global\n maxconn 400\n nbthread 1\ndefaults\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n"+
		"listen app\n bind %s\n balance roundrobin\n", lb.addr)
	for i, addr := range backends {
		config += fmt.Sprintf(" server s%d %s\n", i, addr)
	}
	require.NoError(t, os.WriteFile(path, []byte(config+"frontend ready\n bind "+ready+"\n"), 0o600))
	startProgram(t, "haproxy", "-db", "-q", "-f", path)
	waitForListener(t, ready)
}

func runWithClusters(t *testing.T, test func(*testing.T, *cluster)) {
	t.Parallel()
	for _, protocol := range []string{"HTTP1", "HTTP2"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			test(t, &cluster{protocol: protocol})
		})
	}
}

func (lb *cluster) countFailedCalls(t *testing.T, client *http.Client, method string, workers, callCount int) int {
	failed, _ := runWorkerPool(workers, callCount, func(int) error { return sendRequest(t.Context(), client, method, "http://"+lb.addr, nil) })
	return failed
}

func serveOK(http.ResponseWriter, *http.Request) {}

func serveUnavailable(w http.ResponseWriter, _ *http.Request) {
	w.WriteHeader(http.StatusServiceUnavailable)
}

func TestOneUnhealthyBackendOfFour(t *testing.T) {
	runWithClusters(t, func(t *testing.T, lb *cluster) {
		for _, c := range []struct {
			method  string
			workers int
		}{{"GET", 1}, {"GET", 20}, {"POST", 1}} {
			lb.startHAProxy(t, lb.startBackend(t, serveUnavailable), lb.startBackend(t, serveOK), lb.startBackend(t, serveOK), lb.startBackend(t, serveOK))
			failed := lb.countFailedCalls(t, lb.newClient(t), c.method, c.workers, 2000)
			t.Logf("%+v: %d of 2,000 failed", c, failed)
			assert.LessOrEqual(t, failed, 20, c)
		}
	})
}

func TestRetryAvoidsUnresponsiveConnection(t *testing.T) {
	runWithClusters(t, func(t *testing.T, lb *cluster) {
		unresponsive, err := net.Listen("tcp", "127.0.0.1:0") // the kernel completes the handshake, but Accept is never called
		require.NoError(t, err)
		defer unresponsive.Close()
		lb.startHAProxy(t, unresponsive.Addr().String(), lb.startBackend(t, serveOK))
		client := lb.newClient(t)
		client.Transport.(*httpretry.Transport).Policy.AttemptTimeout = 2 * time.Second
		assert.Zero(t, lb.countFailedCalls(t, client, "GET", 1, 1))
	})
}

func TestIntermittentFailuresReuseConnections(t *testing.T) {
	runWithClusters(t, func(t *testing.T, lb *cluster) {
		lb.startHAProxy(t, lb.startBackend(t, func(w http.ResponseWriter, r *http.Request) {
			if rand.IntN(20) == 0 {
				serveUnavailable(w, r)
			}
		}))
		assert.LessOrEqual(t, lb.countFailedCalls(t, lb.newClient(t), "GET", 8, 5000), 2)
		t.Logf("%d connections for 5,000 calls", lb.connCount.Load())
		assert.LessOrEqual(t, lb.connCount.Load(), int32(50))
	})
}

// runAtFixedRate starts n calls, one per period, and returns the number that failed.
func runAtFixedRate(n int, period time.Duration, call func(i int) error) int {
	var calls sync.WaitGroup
	var failed atomic.Int32
	for i, tick := 0, time.Tick(period); i < n; i++ {
		<-tick
		calls.Go(func() {
			if call(i) != nil {
				failed.Add(1)
			}
		})
	}
	calls.Wait()
	return int(failed.Load())
}

func TestOneUnhealthyBackendOfTwo(t *testing.T) {
	runWithClusters(t, func(t *testing.T, lb *cluster) {
		startDelayedBackend := func(d time.Duration, handler http.HandlerFunc) string {
			return lb.startBackend(t, func(w http.ResponseWriter, r *http.Request) {
				<-time.After(d) // so that calls overlap, and the pool has several connections
				handler(w, r)
			})
		}
		for _, latencies := range [][2]time.Duration{{20, 20}, {0, 200}, {100, 10}} {
			lb.startHAProxy(t, startDelayedBackend(latencies[0]*time.Millisecond, serveUnavailable), startDelayedBackend(latencies[1]*time.Millisecond, serveOK))
			client, before := lb.newClient(t), lb.connCount.Load()
			failed := runAtFixedRate(400, 10*time.Millisecond, func(int) error { return sendRequest(t.Context(), client, "GET", "http://"+lb.addr, nil) })
			t.Logf("latencies %dms: %d of 400 failed, on %d connections", latencies, failed, lb.connCount.Load()-before)
			assert.LessOrEqual(t, failed, 12)
		}
	})
}
