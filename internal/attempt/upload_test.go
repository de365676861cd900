package attempt_test

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/attempt"
	"github.com/httpretry/httpretry/internal/testutil"
)

type trackedConn struct {
	net.Conn
	isClosed atomic.Bool
}

func (c *trackedConn) Close() error {
	c.isClosed.Store(true)
	return nil
}

func TestUploadMonitor(t *testing.T) {
	const stallTimeout = 10 * time.Second
	// In a script, "wait" blocks for an hour or until cancellation.
	for name, c := range map[string]struct {
		script                        string
		expectedStall, expectedClosed bool
	}{
		"blocked before the headers":       {script: "tls wait close", expectedStall: true},
		"blocked in a socket write":        {script: "tls headers read wait close", expectedStall: true, expectedClosed: true},
		"blocked in the last write":        {script: "tls headers readAll wait close", expectedStall: true, expectedClosed: true},
		"blocked in flow control":          {script: "tls headers read wait close wrote", expectedStall: true},
		"blocked on a connection of QUIC":  {script: "quic headers read wait close", expectedStall: true},
		"blocked after an early response":  {script: "tls headers read close", expectedClosed: true},
		"paused during a duplex response":  {script: "tls headers read"},
		"waiting for the dial of a resend": {script: "tls get wait"},
		"waiting for 100 Continue":         {script: "tls headers wait readAll wrote"},
		"waiting for the response":         {script: "tls headers readAll close wrote wait"},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			conn := &trackedConn{}
			a := attempt.Attempt{Req: testutil.NewRequest(t.Context(), "PUT", testutil.URL, strings.NewReader("data")), StallTimeout: stallTimeout}
			base := &http.Transport{Protocols: new(http.Protocols)}
			base.RegisterProtocol(a.Req.URL.Scheme, testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				trace := httptrace.ContextClientTrace(req.Context())
				steps := map[string]func(){
					"get":     func() { trace.GetConn("api.test:80") },
					"tls":     func() { trace.GotConn(httptrace.GotConnInfo{Conn: tls.Client(conn, &tls.Config{})}) },
					"quic":    func() { trace.GotConn(httptrace.GotConnInfo{Conn: conn}) },
					"headers": trace.WroteHeaders,
					"read":    func() { _, _ = req.Body.Read(make([]byte, 1)) },
					"readAll": func() { _, _ = io.ReadAll(req.Body) },
					"close":   func() { _ = req.Body.Close() },
					"wrote":   func() { trace.WroteRequest(httptrace.WroteRequestInfo{}) },
					"wait":    func() { _, _ = testutil.Delay(time.Hour, testutil.Respond(200))(req) },
				}
				for step := range strings.FieldsSeq(c.script) {
					steps[step]()
				}
				return testutil.Respond(200)(req)
			}))
			a.Send(base)
			if c.expectedStall {
				assert.ErrorContains(t, a.Err, "upload stalled: no progress within Policy.StallTimeout (10s)")
				assert.InDelta(t, 11, a.Elapsed().Seconds(), 1)
				assert.Equal(t, c.expectedClosed, conn.isClosed.Load(), "when Send returns")
			} else {
				assert.NoError(t, a.Err)
			}
			time.Sleep(time.Hour)
			assert.Equal(t, c.expectedClosed, conn.isClosed.Load())
		})
	}
}

func TestWaitForStreamIsNoStall(t *testing.T) {
	const stallTimeout = 200 * time.Millisecond
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet { // it occupies the only stream
			_ = http.NewResponseController(w).Flush()
			time.Sleep(2 * stallTimeout)
		}
	}))
	server.EnableHTTP2, server.Config.HTTP2 = true, &http.HTTP2Config{MaxConcurrentStreams: 1}
	server.StartTLS()
	defer server.Close()
	transport := server.Client().Transport.(*http.Transport)
	transport.HTTP2 = &http.HTTP2Config{StrictMaxConcurrentRequests: true}

	for name, base := range map[string]http.RoundTripper{"direct": transport, "wrapped": testutil.RoundTripFunc(transport.RoundTrip)} {
		t.Run(name, func(t *testing.T) {
			resp, err := transport.RoundTrip(testutil.NewRequest(t.Context(), "GET", server.URL, nil))
			require.NoError(t, err)
			defer func() { _ = resp.Body.Close() }()
			a := attempt.Attempt{Req: testutil.NewRequest(t.Context(), "POST", server.URL, strings.NewReader("data")), StallTimeout: stallTimeout}
			a.Send(base)
			require.NoError(t, a.Err)
			assert.NoError(t, a.Resp.Body.Close())
		})
	}
}
