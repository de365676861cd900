package integration

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"

	"github.com/httpretry/httpretry/internal/testutil"
)

func startTLSServer(t *testing.T, handler http.Handler) (*httptest.Server, *tls.Config) {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	return server, &tls.Config{RootCAs: server.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs}
}

type connKey struct{}

// otherTransports each serve a handler, and return its URL and a Base that connects to it.
var otherTransports = map[string]func(*testing.T, http.Handler) (string, http.RoundTripper){
	"x/net/http2": func(t *testing.T, handler http.Handler) (string, http.RoundTripper) {
		server, config := startTLSServer(t, handler)
		base := &http2.Transport{TLSClientConfig: config}
		t.Cleanup(base.CloseIdleConnections)
		return server.URL, base
	},
	"x/net/http2 inside net/http": func(t *testing.T, handler http.Handler) (string, http.RoundTripper) {
		server, config := startTLSServer(t, handler)
		base := &http.Transport{TLSClientConfig: config}
		require.NoError(t, http2.ConfigureTransport(base))
		t.Cleanup(base.CloseIdleConnections)
		return server.URL, base
	},
	"http3": serveHTTP3,
}

func serveHTTP3(t *testing.T, handler http.Handler) (string, http.RoundTripper) {
	tlsServer, config := startTLSServer(t, nil)
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	server := &http3.Server{
		Handler: handler, TLSConfig: &tls.Config{Certificates: tlsServer.TLS.Certificates},
		ConnContext: func(ctx context.Context, conn *quic.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
	}
	go func() { _ = server.Serve(socket) }()
	base := &http3.Transport{TLSClientConfig: config}
	t.Cleanup(func() { _ = errors.Join(base.Close(), server.Close(), socket.Close()) })
	return "https://" + socket.LocalAddr().String(), base
}

// newFailOnceHandler serves the first request with first, and responds "ok" to the rest.
func newFailOnceHandler(first http.HandlerFunc) (http.HandlerFunc, *atomic.Int32) {
	var requests atomic.Int32
	return func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) == 1 {
			first(w, r)
		} else {
			_, _ = io.WriteString(w, "ok")
		}
	}, &requests
}

// sendStreamBody sends a body with no GetBody, so that only Transport can replay it.
func sendStreamBody(t *testing.T, base http.RoundTripper, method, url string) testutil.Result {
	return testutil.DoWithEvents(testutil.NewMaxAttemptsTransport(base, 2), testutil.RewindableBodies["small stream"](t, method, url, "payload"))
}

func TestStreamResetOnOtherTransports(t *testing.T) {
	for name, serve := range otherTransports {
		for method, expectedRequests := range map[string]int32{"PUT": 2, "POST": 1} {
			handler, requests := newFailOnceHandler(testutil.AbortConnection)
			url, base := serve(t, handler)
			r := sendStreamBody(t, base, method, url)
			assert.Equal(t, "stream reset", r.Events[0].Cause, "%s: %v", name, r.Events[0].Err)
			assert.Equal(t, expectedRequests, requests.Load(), name)
			assert.Equal(t, method == "PUT", r.Body == "ok", name)
		}
	}
}

func TestTruncatedDownloadResumesOnOtherTransports(t *testing.T) {
	data := []byte(testutil.GenerateRandomString(8 << 20))
	for name, serve := range otherTransports {
		url, base := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("ETag", `"v1"`)
			http.ServeContent(testutil.TruncateAfter(w, 3<<20), r, "", time.Time{}, bytes.NewReader(data))
		}))
		r := testutil.GetWithEvents(t.Context(), testutil.NewFastTransport(base), url)
		assert.True(t, string(data) == r.Body, "%s: %v, %v", name, r.Err, r.ReadErr)
		assert.GreaterOrEqual(t, r.StopEvent().Attempt, 3, name)
	}
}

func TestHTTP3Errors(t *testing.T) {
	for method, retried := range map[string]bool{"PUT": true, "POST": false} {
		handler, _ := newFailOnceHandler(func(_ http.ResponseWriter, r *http.Request) {
			_ = r.Context().Value(connKey{}).(*quic.Conn).CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeNoError), "H3_REQUEST_REJECTED")
		})
		url, base := serveHTTP3(t, handler)
		r := sendStreamBody(t, base, method, url)
		assert.Equal(t, retried, r.Body == "ok", "a closed connection, %s: %v", method, r.Events[0].Err)
	}

	for code, attempts := range map[http3.ErrCode][2]int{http3.ErrCodeRequestRejected: {2, 2}, http3.ErrCodeExcessiveLoad: {2, 1}, http3.ErrCodeVersionFallback: {1, 1}} {
		tlsServer, config := startTLSServer(t, nil)
		listener, err := quic.ListenAddr("127.0.0.1:0", &tls.Config{Certificates: tlsServer.TLS.Certificates, NextProtos: []string{http3.NextProtoH3}}, nil)
		require.NoError(t, err)
		defer listener.Close()
		go func() {
			for conn, err := listener.Accept(t.Context()); err == nil; conn, err = listener.Accept(t.Context()) {
				go func() {
					for stream, err := conn.AcceptStream(t.Context()); err == nil; stream, err = conn.AcceptStream(t.Context()) {
						stream.CancelWrite(quic.StreamErrorCode(code))
					}
				}()
			}
		}()
		base, url := &http3.Transport{TLSClientConfig: config}, "https://"+listener.Addr().String()
		defer base.Close()
		assert.Equal(t, attempts, [2]int{sendStreamBody(t, base, "PUT", url).StopEvent().Attempt, sendStreamBody(t, base, "POST", url).StopEvent().Attempt}, code)
	}

	t.Run("handshake timeout", func(t *testing.T) {
		socket, err := net.ListenPacket("udp", "127.0.0.1:0")
		require.NoError(t, err)
		defer socket.Close()
		base := &http3.Transport{QUICConfig: &quic.Config{HandshakeIdleTimeout: 50 * time.Millisecond}}
		defer base.Close()
		r := sendStreamBody(t, base, "POST", "https://"+socket.LocalAddr().String())
		assert.Equal(t, []any{2, "timeout"}, []any{r.StopEvent().Attempt, r.StopEvent().Cause}, r.Err)
	})
	t.Run("bad certificate", func(t *testing.T) {
		url, _ := serveHTTP3(t, newJSONHandler(""))
		base := &http3.Transport{}
		defer base.Close()
		r := sendStreamBody(t, base, "PUT", url)
		assert.Equal(t, []any{1, "bad certificate"}, []any{r.StopEvent().Attempt, r.StopEvent().Cause}, r.Err)
	})
}
