package blackbox

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/failover"
	"github.com/httpretry/httpretry/internal/testutil"
)

func newH2CPool(t *testing.T) *http.Transport {
	pool := &http.Transport{Protocols: &http.Protocols{}}
	pool.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(pool.CloseIdleConnections)
	return pool
}

// dialInSequence makes pool dial addrs in order, and then the last one repeatedly.
// The dial of "" blocks until the test ends.
func dialInSequence(t *testing.T, pool *http.Transport, addrs ...string) {
	var dialCount atomic.Int32
	pool.Proxy = nil
	pool.DialContext = func(context.Context, string, string) (net.Conn, error) {
		addr := addrs[min(int(dialCount.Add(1)), len(addrs))-1]
		if addr == "" {
			<-t.Context().Done()
			return nil, testutil.ErrInjected
		}
		return net.Dial("tcp", addr[strings.LastIndex(addr, "/")+1:])
	}
}

func serveGoAway(t *testing.T, code uint32) string {
	return serveRawHTTP2(t, func(uint32) []byte { return encodeFrame(frameGoAway, 0, "", 0, code) })
}

func serveH2C(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols = newH2CPool(t).Protocols
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}

// The first connection rejects the POST with a GOAWAY, and net/http's resend fails.
func TestFailedResendAfterGoAway(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		resendAddr     string
		attemptTimeout time.Duration
		isUnprocessed  bool
	}{
		"refused dial":    {resendAddr: testutil.FindClosedPort(t), isUnprocessed: true},
		"dial timeout":    {attemptTimeout: time.Second, isUnprocessed: true},
		"rejected stream": {resendAddr: serveGoAway(t, codeEnhanceYourCalm), isUnprocessed: true},
		"reset stream":    {resendAddr: serveRawHTTP2(t, func(stream uint32) []byte { return encodeFrame(frameReset, stream, "", codeInternal) })},
	} {
		var group sync.WaitGroup
		for _, kind := range []string{"http.Transport", "NewClient", "failover", "wrapper", "failover over a wrapper", "wrapper over failover"} {
			for _, hasHook := range []bool{false, true} {
				var executionCount atomic.Int32
				pool := newH2CPool(t)
				transport := testutil.NewFastTransport(pool)
				hosts := []string{"api.test", "replica.test"}
				switch kind {
				case "NewClient":
					transport = httpretry.NewClient().Transport.(*httpretry.Transport)
					transport.Policy.MaxDelay = time.Millisecond
					transport.Base.(*http.Transport).Protocols, pool = pool.Protocols, transport.Base.(*http.Transport)
				case "failover":
					transport.Base = &failover.Transport{Base: pool, Hosts: hosts}
				case "wrapper":
					transport.Base = testutil.RoundTripFunc(pool.RoundTrip)
				case "failover over a wrapper":
					transport.Base = &failover.Transport{Base: testutil.RoundTripFunc(pool.RoundTrip), Hosts: hosts}
				case "wrapper over failover":
					transport.Base = testutil.RoundTripFunc((&failover.Transport{Base: pool, Hosts: hosts}).RoundTrip)
				}
				transport.Policy.AttemptTimeout = c.attemptTimeout
				if hasHook {
					transport.OnEvent = func(context.Context, httpretry.Event) {}
				}
				dialInSequence(t, pool, serveGoAway(t, codeNone), c.resendAddr, serveH2C(t, func(http.ResponseWriter, *http.Request) { executionCount.Add(1) }))
				group.Go(func() {
					result := testutil.Do(transport, testutil.NewRequest(t.Context(), "POST", testutil.URL, strings.NewReader("charge")))
					if c.isUnprocessed && !strings.Contains(kind, "wrapper") {
						assert.NoError(t, result.Err, "%s, %s", name, kind)
						assert.EqualValues(t, 1, executionCount.Load(), "%s, %s", name, kind)
					} else {
						assert.Error(t, result.Err, "%s, %s", name, kind)
						assert.Zero(t, executionCount.Load(), "%s, %s", name, kind)
					}
				})
			}
		}
		group.Wait()
	}
}

func TestFailedResendAfterGoAwayWithNilBase(t *testing.T) {
	pool, original := newH2CPool(t), http.DefaultTransport
	dialInSequence(t, pool, serveGoAway(t, codeNone), testutil.FindClosedPort(t), serveH2C(t, testutil.NewStatusHandler(201, "")))
	http.DefaultTransport = pool
	defer func() { http.DefaultTransport = original }()
	result := testutil.DoWithEvents(testutil.NewFastTransport(nil), testutil.NewRequest(t.Context(), "POST", testutil.URL, strings.NewReader("charge")))
	assert.Equal(t, []int{201, 2}, []int{result.Status, result.StopEvent().Attempt})
}

// A writeFailingConn fails each Write, without sending a byte, once isBroken is set.
type writeFailingConn struct {
	net.Conn
	isBroken *atomic.Bool
}

func (c writeFailingConn) Write(p []byte) (int, error) {
	if c.isBroken.Load() {
		return 0, &net.OpError{Op: "write", Err: syscall.EPIPE}
	}
	return c.Conn.Write(p)
}

// A reused HTTP/1 connection fails, and the dial of net/http's resend is refused.
func TestFailedResendOverHTTP1(t *testing.T) {
	for name, c := range map[string]struct {
		header     []string
		failsWrite bool
	}{
		"nothing was written":               {failsWrite: true},
		"processed, with an empty key":      {header: []string{"Idempotency-Key", ""}},
		"processed, with an empty X- key":   {header: []string{"X-Idempotency-Key", ""}},
		"processed, and not resent by HTTP": {},
	} {
		var executionCount, dialCount atomic.Int32
		var isBroken atomic.Bool
		server := testutil.Protocol("HTTP1").Serve(t, testutil.NewStatusHandler(200, "idle"), func(w http.ResponseWriter, r *http.Request) {
			if executionCount.Add(1); !c.failsWrite {
				testutil.AbortConnection(w, r)
			}
		})
		closedAddr := testutil.FindClosedPort(t)
		server.Pool.DialContext = func(_ context.Context, network, addr string) (net.Conn, error) {
			switch dialCount.Add(1) {
			case 1:
				conn, err := net.Dial(network, addr)
				return writeFailingConn{conn, &isBroken}, err
			case 2:
				addr = closedAddr
			}
			return net.Dial(network, addr)
		}
		server.Pool.MaxConnsPerHost = 1 // the POST waits for the GET's connection
		transport := testutil.NewFastTransport(server.Pool)
		require.Equal(t, "idle", testutil.Get(t.Context(), transport, server.URL).Body)
		isBroken.Store(c.failsWrite)
		result := testutil.Do(transport, testutil.NewRequest(t.Context(), "POST", server.URL, strings.NewReader("charge"), c.header...))
		assert.Equal(t, c.failsWrite, result.Err == nil, "%s: %v", name, result.Err)
		assert.EqualValues(t, 1, executionCount.Load(), name)
	}
}

// The server resets a new connection before net/http writes the request.
func TestResetBeforeWriteIsRetried(t *testing.T) {
	server := testutil.Protocol("HTTP1").Serve(t, testutil.NewStatusHandler(201, ""))
	connected, closed := make(chan struct{}), make(chan struct{})
	resettingAddr := testutil.Listen(t, func(conn net.Conn) { <-connected; resetOnClose(conn) })
	var hasDialed atomic.Bool
	server.Pool.DialContext = func(_ context.Context, network, addr string) (net.Conn, error) {
		if hasDialed.Swap(true) {
			return net.Dial(network, addr)
		}
		defer close(connected)
		conn, err := net.Dial(network, resettingAddr)
		return closeNotifyingConn{conn, sync.OnceFunc(func() { close(closed) })}, err
	}
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) {
		<-closed
		time.Sleep(100 * time.Millisecond) // let the writer goroutine exit
	}})
	result := testutil.DoWithEvents(testutil.NewFastTransport(server.Pool), testutil.NewRequest(ctx, "POST", server.URL, strings.NewReader("charge")))
	assert.Equal(t, []int{201, 2}, []int{result.Status, result.StopEvent().Attempt}, result.Err)
}

// A Base that buffers the body can resend it even though the request has no GetBody.
func TestRejectedResendInBaseIsNotUnprocessed(t *testing.T) {
	var executionCount atomic.Int32
	processingURL := serveH2C(t, func(http.ResponseWriter, *http.Request) { executionCount.Add(1) })
	rejectingURL, pool := serveGoAway(t, codeEnhanceYourCalm), newH2CPool(t)
	base := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
		body, _ := io.ReadAll(req.Body)
		testutil.Do(pool, testutil.NewRequest(req.Context(), "POST", processingURL, bytes.NewReader(body)))
		return pool.RoundTrip(testutil.NewRequest(req.Context(), "POST", rejectingURL, bytes.NewReader(body)))
	})
	result := testutil.DoWithEvents(testutil.NewFastTransport(base), testutil.NewRequest(t.Context(), "POST", processingURL, testutil.TrackBody(strings.NewReader("charge"))))
	assert.Equal(t, httpretry.ReasonUnsafe, result.StopEvent().Reason)
	assert.EqualValues(t, 1, executionCount.Load())
}

func TestGracefulRestartsLoseNoPOST(t *testing.T) {
	t.Parallel()
	const restartCount, workerCount, callsPerRestart = 10, 16, 100
	var executed sync.Map
	var executionCount, callCount, retryCount atomic.Int32
	addr := testutil.FindClosedPort(t)
	certified := httptest.NewTLSServer(nil)
	certified.Close()
	startServer := func() *http.Server {
		listener, err := net.Listen("tcp", addr)
		require.NoError(t, err)
		server := &http.Server{
			TLSConfig: &tls.Config{Certificates: certified.TLS.Certificates},
			ErrorLog:  log.New(io.Discard, "", 0),
			Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				assert.Equal(t, 2, r.ProtoMajor)
				id, _ := io.ReadAll(r.Body)
				_, isDuplicate := executed.LoadOrStore(string(id), true)
				assert.False(t, isDuplicate, "POST %s executed twice", id)
				executionCount.Add(1)
			}),
		}
		go func() { _ = server.ServeTLS(listener, "", "") }()
		t.Cleanup(func() { _ = server.Close() })
		return server
	}

	transport := httpretry.NewClient().Transport.(*httpretry.Transport)
	defer transport.CloseIdleConnections()
	pool := transport.Base.(*http.Transport)
	pool.Proxy, pool.TLSClientConfig = nil, certified.Client().Transport.(*http.Transport).TLSClientConfig
	transport.Policy.BaseDelay, transport.Policy.MaxDelay = 10*time.Millisecond, 50*time.Millisecond
	transport.Policy.MaxWait = time.Minute
	transport.Policy.BeforeRetry = func(*http.Request) error { retryCount.Add(1); return nil }

	server := startServer()
	var isDone atomic.Bool
	var workers sync.WaitGroup
	stopWorkers := func() { isDone.Store(true); workers.Wait() }
	defer stopWorkers()
	for range workerCount {
		workers.Go(func() {
			for !isDone.Load() {
				id := fmt.Sprint(callCount.Add(1))
				result := testutil.Do(transport, testutil.NewRequest(t.Context(), "POST", "https://"+addr, strings.NewReader(id)))
				assert.Equal(t, 200, result.Status, "POST %s: %v", id, result.Err)
			}
		})
	}
	for range restartCount {
		target := executionCount.Load() + callsPerRestart
		require.Eventually(t, func() bool { return executionCount.Load() >= target }, 30*time.Second, time.Millisecond)
		require.NoError(t, server.Shutdown(testutil.WithTimeout(t, 30*time.Second)))
		time.Sleep(20 * time.Millisecond)
		server = startServer()
	}
	stopWorkers()
	assert.Equal(t, callCount.Load(), executionCount.Load())
	assert.GreaterOrEqual(t, retryCount.Load(), int32(restartCount))
	t.Logf("%d POSTs, %d retries", callCount.Load(), retryCount.Load())
}
