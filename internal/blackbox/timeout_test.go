package blackbox

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/attempt"
	"github.com/httpretry/httpretry/internal/testutil"
)

// startSubtest runs a subtest that mostly sleeps, outside the limit of -parallel.
func startSubtest(t *testing.T, group *sync.WaitGroup, name string, test func(*testing.T)) {
	group.Go(func() { t.Run(name, test) })
}

func TestStallTimeoutAbortsUpload(t *testing.T) {
	t.Parallel()
	content := testutil.GenerateRandomString(2 << 20) // exceeds the socket buffers and the HTTP/2 window
	var group sync.WaitGroup
	defer group.Wait()
	for _, protocol := range []testutil.Protocol{"HTTP1", "HTTP2"} {
		for _, kind := range []string{"buffer", "file"} {
			for method, retried := range map[string]bool{"PUT": true, "POST": false} {
				startSubtest(t, &group, fmt.Sprintf("%s %s %s", protocol, kind, method), func(t *testing.T) {
					release := make(chan struct{})
					defer close(release)
					s := protocol.Serve(t, func(http.ResponseWriter, *http.Request) { <-release }, func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
					s.Pool.DialContext = dialWithSmallSendBuffer
					tr := testutil.NewFastTransport(s.Pool)
					tr.Policy.StallTimeout = 500 * time.Millisecond
					r := testutil.Do(tr, testutil.RewindableBodies[kind](t, method, s.URL, content))
					if retried {
						require.Equal(t, 200, r.Status)
						return
					}
					var timeout net.Error
					require.ErrorAs(t, r.Err, &timeout)
					assert.True(t, timeout.Timeout())
					assert.ErrorContains(t, r.Err, "StallTimeout")
				})
			}
		}
	}
}

func TestStallTimeoutAllowsSlowUpload(t *testing.T) {
	for name, c := range map[string]struct{ source, link, response time.Duration }{
		"a slow link": {link: 900 * time.Millisecond}, "a slow source": {source: time.Minute}, "a slow response": {response: time.Hour},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			tr := &httpretry.Transport{Policy: httpretry.Policy{StallTimeout: time.Second}}
			tr.Base = testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				buffer := make([]byte, 1<<20)
				for err := error(nil); err == nil; time.Sleep(c.link) {
					_, err = req.Body.Read(buffer)
				}
				return testutil.Delay(c.response, testutil.Respond(200))(req)
			})
			body := io.LimitReader(testutil.ReaderFunc(func(p []byte) (int, error) { time.Sleep(c.source); return len(p), nil }), 5<<20)
			assert.Equal(t, 200, testutil.Do(tr, testutil.NewRequest(t.Context(), "POST", testutil.URL, body)).Status)
		})
	}
}

// net/http takes the body of a resend from GetBody.
func TestStallTimeoutCoversGetBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := attempt.Attempt{Req: testutil.NewRequest(t.Context(), "PUT", testutil.URL, strings.NewReader("data")), StallTimeout: time.Second}
		a.Send(testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			require.NoError(t, req.Body.Close())
			resentBody, err := req.GetBody()
			require.NoError(t, err)
			defer resentBody.Close()
			_, err = resentBody.Read(make([]byte, 1))
			require.NoError(t, err)
			return testutil.Hang(req)
		}))
		assert.ErrorContains(t, a.Err, "StallTimeout")
		assert.Equal(t, time.Second, a.Elapsed())
	})
}

// A pausingConn stops reading after remaining bytes, until resume is closed.
type pausingConn struct {
	net.Conn
	remaining int
	resume    <-chan struct{}
}

func (c *pausingConn) Read(p []byte) (int, error) {
	if c.remaining <= 0 {
		<-c.resume
	}
	n, err := c.Conn.Read(p)
	c.remaining -= n
	return n, err
}

// A pausingListener pauses its first connection after 100 KiB.
type pausingListener struct {
	net.Listener
	resume      <-chan struct{}
	acceptCount atomic.Int32
}

func (l *pausingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil || l.acceptCount.Add(1) > 1 {
		return conn, err
	}
	return &pausingConn{conn, 100 << 10, l.resume}, nil
}

func TestRetryOfStalledHTTP2UploadUsesNewConnection(t *testing.T) {
	t.Parallel()
	content := testutil.GenerateRandomString(2 << 20)
	var group sync.WaitGroup
	defer group.Wait()
	for name, windowSize := range map[string]int{"the socket is full": 16 << 20, "the flow-control window is full": 64 << 10} {
		startSubtest(t, &group, name, func(t *testing.T) {
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				size, _ := io.Copy(io.Discard, r.Body)
				fmt.Fprint(w, size)
			}))
			listener := &pausingListener{Listener: server.Listener, resume: t.Context().Done()}
			server.Listener, server.EnableHTTP2, server.Config.ErrorLog = listener, true, log.New(io.Discard, "", 0)
			server.Config.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerConnection: windowSize, MaxReceiveBufferPerStream: windowSize}
			server.StartTLS()
			t.Cleanup(server.Close)
			pool := server.Client().Transport.(*http.Transport)
			pool.DialContext = dialWithSmallSendBuffer

			transport := testutil.NewFastTransport(pool)
			transport.Policy.StallTimeout = 500 * time.Millisecond
			result := testutil.DoWithEvents(transport, testutil.NewRequest(testutil.WithTimeout(t, 10*time.Second), "PUT", server.URL, strings.NewReader(content)))
			require.NoError(t, result.Err)
			assert.Equal(t, fmt.Sprint(len(content)), result.Body)
			assert.Equal(t, 2, result.StopEvent().Attempt)
			assert.EqualValues(t, 2, listener.acceptCount.Load())
		})
	}
}

// The last Read of the body has returned io.EOF, and its bytes exceed the flow-control window.
func TestStallInLastHTTP2WriteKeepsOtherStreams(t *testing.T) {
	t.Parallel()
	started, release := make(chan struct{}), make(chan struct{})
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/other" {
			close(started)
		}
		<-release
	}))
	server.EnableHTTP2, server.Config.HTTP2 = true, &http.HTTP2Config{MaxReceiveBufferPerStream: 1 << 10}
	server.StartTLS()
	defer server.Close()
	transport := testutil.NewFastTransport(server.Client().Transport)
	transport.Policy.StallTimeout = 300 * time.Millisecond

	other := make(chan testutil.Result)
	go func() {
		other <- testutil.Do(transport, testutil.NewRequest(t.Context(), "POST", server.URL+"/other", nil))
	}()
	<-started
	time.Sleep(100 * time.Millisecond) // let the client apply the server's SETTINGS
	result := testutil.Do(transport, testutil.NewRequest(testutil.WithTimeout(t, 10*time.Second), "POST", server.URL, strings.NewReader(testutil.GenerateRandomString(8<<10))))
	assert.ErrorContains(t, result.Err, "upload stalled")
	close(release)
	assert.Equal(t, 200, (<-other).Status)
}

func dialWithSmallSendBuffer(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	return conn, conn.(*net.TCPConn).SetWriteBuffer(64 << 10)
}

// The kernel wakes a blocked writer only after part of the send buffer has drained,
// so the buffer's size sets the minimum rate that StallTimeout accepts.
func TestSlowReaderDoesNotStallUploadWithSmallSendBuffer(t *testing.T) {
	t.Parallel()
	server := testutil.Protocol("HTTP1").Serve(t, func(_ http.ResponseWriter, r *http.Request) {
		for end := time.Now().Add(2200 * time.Millisecond); time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
			_, _ = io.CopyN(io.Discard, r.Body, 8<<10)
		}
		_, _ = io.Copy(io.Discard, r.Body)
	})
	server.Pool.DialContext = dialWithSmallSendBuffer
	transport := &httpretry.Transport{Base: server.Pool, Policy: httpretry.Policy{StallTimeout: 2 * time.Second}}
	result := testutil.Do(transport, testutil.NewRequest(t.Context(), "POST", server.URL, io.LimitReader(testutil.InfiniteReader, 8<<20)))
	assert.Equal(t, 200, result.Status, result.Err)
}
