package testutil

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"testing"
	"time"
)

// Server is a loopback HTTP server and a connection pool configured for it.
type Server struct {
	URL      string
	Pool     *http.Transport
	Requests atomic.Int32
	Dials    atomic.Int32
}

// Protocol is "HTTP1" or "HTTP2".
type Protocol string

// ForEachProtocol runs f as a subtest for each Protocol.
func ForEachProtocol(t *testing.T, f func(*testing.T, Protocol)) {
	for _, p := range []Protocol{"HTTP1", "HTTP2"} {
		t.Run(string(p), func(t *testing.T) { f(t, p) })
	}
}

// Serve starts a Server that uses one handler per request, in order, and then repeats the
// last. The test fails if it leaks a connection.
func (p Protocol) Serve(t *testing.T, handlers ...http.HandlerFunc) *Server {
	s := &Server{}
	var openConns atomic.Int32
	srv := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assertTrue(t, (p == "HTTP2") == (r.ProtoMajor == 2), fmt.Sprintf("request protocol is %s; expected %s", r.Proto, p))
		handlers[min(int(s.Requests.Add(1)), len(handlers))-1](w, r)
	}))
	srv.Config.ErrorLog = log.New(io.Discard, "", 0)
	srv.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			s.Dials.Add(1)
			openConns.Add(1)
		case http.StateClosed, http.StateHijacked:
			openConns.Add(-1)
		}
	}
	srv.EnableHTTP2 = p == "HTTP2"
	if srv.EnableHTTP2 {
		srv.StartTLS()
	} else {
		srv.Start()
	}
	s.URL, s.Pool = srv.URL, srv.Client().Transport.(*http.Transport)
	t.Cleanup(func() {
		for tick, end := time.Tick(time.Millisecond), time.Now().Add(10*time.Second); openConns.Load() != 0 && end.After(<-tick); {
			s.Pool.CloseIdleConnections()
		}
		assertTrue(t, openConns.Load() == 0, fmt.Sprintf("%d connections leaked", openConns.Load()))
		srv.CloseClientConnections()
		srv.Close()
	})
	return s
}

// NewStatusHandler returns a handler that responds with status and body.
func NewStatusHandler(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// NewRecordingHandler returns a handler that sends the request body to bodies and then
// responds with status.
func NewRecordingHandler(bodies chan<- string, status int) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		bodies <- string(body)
		w.WriteHeader(status)
	}
}

// AbortConnection reads the request body and aborts without a response.
func AbortConnection(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	panic(http.ErrAbortHandler)
}

// NeverRespond reads the request body and blocks until the request is canceled.
func NeverRespond(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	<-r.Context().Done()
}

// Listen starts a loopback TCP listener that passes each connection to handle, and returns
// its address.
func Listen(t *testing.T, handle func(net.Conn)) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				defer context.AfterFunc(t.Context(), func() { _ = conn.Close() })()
				handle(conn)
			}()
		}
	}()
	return listener.Addr().String()
}

// These ports are below the ephemeral range, so the kernel assigns them to no other socket.
const firstPort, portCount = 12_000, 20_000

var portsTried atomic.Int64

// FindClosedPort returns a loopback address with no listener.
func FindClosedPort(t testing.TB) string {
	for range portCount {
		// Test processes run in parallel and have adjacent PIDs, so spread their ranges.
		port := firstPort + (int64(os.Getpid())*997+portsTried.Add(1))%portCount
		if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			requireNoError(t, listener.Close())
			return listener.Addr().String()
		}
	}
	t.Fatalf("no free port in %d-%d", firstPort, firstPort+portCount-1)
	return ""
}

// TruncateAfter returns a writer that aborts the response after n bytes of its body.
func TruncateAfter(w http.ResponseWriter, n int) http.ResponseWriter { return &truncatingWriter{w, n} }

type truncatingWriter struct {
	http.ResponseWriter
	remaining int
}

func (w *truncatingWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p[:min(len(p), w.remaining)])
	if w.remaining -= n; n < len(p) {
		w.ResponseWriter.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	}
	return n, err
}
