package blackbox

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

type errorClass int

const (
	permanent errorClass = iota
	possiblyProcessed
	unprocessed
	unprocessedNotHostSpecific // and not counted by the breaker
)

// assertErrorClass provokes an error that contains text, and checks its effect on an
// idempotent request, a non-idempotent request and the breaker.
func assertErrorClass(t *testing.T, expected errorClass, text string, base http.RoundTripper, url string, headers ...string) {
	t.Helper()
	for method, retried := range map[string]bool{"PUT": expected != permanent, "POST": expected >= unprocessed} {
		var lastErr error
		tr := testutil.NewFastTransport(testutil.RoundTripFunc(func(req *http.Request) (resp *http.Response, err error) {
			resp, lastErr = base.RoundTrip(req)
			return resp, lastErr
		}))
		tr.Policy.MaxAttempts = 2
		tr.Breaker = &httpretry.Breaker{Failures: 2}
		// Without GetBody, net/http cannot resend the request.
		req := testutil.WithContentLength(testutil.NewRequest(t.Context(), method, url, testutil.TrackBody(strings.NewReader("payload")), headers...), 7)
		r := testutil.DoWithEvents(tr, req)
		require.ErrorContains(t, r.Err, text)
		assert.Equal(t, lastErr, r.Err)
		assert.Equal(t, retried, r.StopEvent().Attempt == 2, "%s retried after %v", method, r.Err)
		if !retried {
			testutil.DoWithEvents(tr, testutil.WithContentLength(testutil.NewRequest(t.Context(), method, url, testutil.TrackBody(strings.NewReader("payload")), headers...), 7))
		}
		assert.Equal(t, expected == possiblyProcessed || expected == unprocessed, tr.Health(req).Open, "breaker after %v", r.Err)
	}
}

func readRequest(conn net.Conn) {
	if req, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
		_, _ = io.Copy(io.Discard, req.Body)
	}
}

func discardInput(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }

func resetOnClose(conn net.Conn) { _ = conn.(*net.TCPConn).SetLinger(0) }

func TestConnectionErrors(t *testing.T) {
	const shortTimeout = 20 * time.Millisecond
	closedAddr, stalled := testutil.FindClosedPort(t), testutil.Listen(t, discardInput)
	proxy := http.ProxyURL(&url.URL{Scheme: "http", Host: closedAddr})

	assertErrorClass(t, unprocessed, "refused", &http.Transport{}, "http://"+closedAddr)
	assertErrorClass(t, unprocessedNotHostSpecific, "proxyconnect", &http.Transport{Proxy: proxy}, "http://"+stalled)
	assertErrorClass(t, unprocessed, "timeout", &http.Transport{DialContext: (&net.Dialer{Timeout: 1}).DialContext}, "http://"+stalled)
	assertErrorClass(t, unprocessed, "TLS handshake timeout", &http.Transport{TLSHandshakeTimeout: shortTimeout}, "https://"+stalled)

	assertErrorClass(t, possiblyProcessed, "awaiting response headers", &http.Transport{ResponseHeaderTimeout: shortTimeout}, "http://"+stalled)
	assertErrorClass(t, possiblyProcessed, "EOF", &http.Transport{}, "http://"+testutil.Listen(t, readRequest))
	assertErrorClass(t, possiblyProcessed, "", &http.Transport{}, "http://"+testutil.Listen(t, func(c net.Conn) { readRequest(c); resetOnClose(c) }))
	serveText := func(text string) string {
		return testutil.Listen(t, func(c net.Conn) { readRequest(c); _, _ = io.WriteString(c, text) })
	}
	assertErrorClass(t, possiblyProcessed, "unexpected EOF", &http.Transport{}, "http://"+serveText("HTTP/1.1 200 OK\r\nServer: x\r\n"))

	assertErrorClass(t, permanent, "malformed", &http.Transport{}, "http://"+serveText("graceful shutdown GOAWAY\r\n\r\n"))
	assertErrorClass(t, permanent, "invalid port", &http.Transport{}, "http://127.0.0.1:99999")
	assertErrorClass(t, permanent, "unsupported protocol", &http.Transport{}, "gopher://"+stalled)
	assertErrorClass(t, permanent, "invalid header", &http.Transport{}, "http://"+stalled, "X-Name", "a\nb")
	assertErrorClass(t, permanent, testutil.ErrInjected.Error(), testutil.FailWith(testutil.ErrInjected), testutil.URL)

	rejectingDialer := &net.Dialer{Control: func(string, string, syscall.RawConn) error { return errors.New("refused: a private address") }}
	assertErrorClass(t, permanent, "a private address", &http.Transport{DialContext: rejectingDialer.DialContext}, "http://"+stalled)
	assertErrorClass(t, unprocessed, "no such file", &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", "no.sock")
	}}, testutil.URL)
}

func TestMockErrors(t *testing.T) {
	assertErrorClass(t, possiblyProcessed, "reset", testutil.FailWith(syscall.ECONNRESET), testutil.URL)
	assertErrorClass(t, possiblyProcessed, "pipe", testutil.FailWith(fmt.Errorf("mock: %w", syscall.EPIPE)), testutil.URL)
	assertErrorClass(t, unprocessed, "refused", testutil.FailWith(syscall.ECONNREFUSED), testutil.URL)
	assertErrorClass(t, unprocessed, "boom", testutil.FailWith(&net.OpError{Op: "dial", Err: errors.New("boom")}), testutil.URL)
	assertErrorClass(t, unprocessed, "refused", testutil.FailWith(&net.OpError{Op: "dial", Addr: &net.TCPAddr{}, Err: errors.New("connection refused")}), testutil.URL)
}

func TestProxyErrors(t *testing.T) {
	newProxyTransport := func(scheme string, handle func(net.Conn)) *http.Transport {
		return &http.Transport{Proxy: http.ProxyURL(&url.URL{Scheme: scheme, Host: testutil.Listen(t, handle)})}
	}
	for status, class := range map[int]errorClass{429: unprocessedNotHostSpecific, 502: unprocessed, 503: unprocessed, 504: unprocessed, 403: permanent, 407: permanent} {
		assertErrorClass(t, class, http.StatusText(status), newProxyTransport("http", func(conn net.Conn) {
			readRequest(conn)
			fmt.Fprintf(conn, "HTTP/1.1 %d %s\r\n\r\n", status, http.StatusText(status))
		}), "https://api.test")
	}
	assertErrorClass(t, unprocessed, "EOF", newProxyTransport("http", readRequest), "https://api.test")

	for reply, class := range map[byte]errorClass{1: unprocessed, 2: permanent, 3: unprocessed, 4: unprocessed, 5: unprocessed, 6: unprocessed, 7: permanent} {
		assertErrorClass(t, class, "socks connect", newProxyTransport("socks5", func(conn net.Conn) {
			_, _ = conn.Write([]byte{5, 0, 5, reply, 0, 1, 0, 0, 0, 0, 0, 0})
			discardInput(conn)
		}), testutil.URL)
	}
	assertErrorClass(t, unprocessedNotHostSpecific, "socks connect", newProxyTransport("socks5", func(net.Conn) {}), testutil.URL)
}

func TestTLSErrors(t *testing.T) {
	secure, plain := testutil.Protocol("HTTP2").Serve(t, testutil.AbortConnection), testutil.Protocol("HTTP1").Serve(t, testutil.AbortConnection)
	assertErrorClass(t, permanent, "certificate", &http.Transport{}, secure.URL)
	assertErrorClass(t, permanent, "remote error", &http.Transport{TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS10, MaxVersion: tls.VersionTLS10}}, secure.URL)

	broken := httptest.NewUnstartedServer(nil)
	broken.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return nil, testutil.ErrInjected }}
	broken.Config.ErrorLog = log.New(io.Discard, "", 0)
	broken.StartTLS()
	defer broken.Close()
	assertErrorClass(t, unprocessed, "internal error", &http.Transport{}, broken.URL)

	readClientHello := func(conn net.Conn) { _, _ = conn.Read(make([]byte, 4096)) }
	assertErrorClass(t, unprocessed, "", &http.Transport{}, "https://"+testutil.Listen(t, readClientHello))
	assertErrorClass(t, unprocessed, "", &http.Transport{}, "https://"+testutil.Listen(t, func(c net.Conn) { readClientHello(c); resetOnClose(c) }))

	_, err := (&http.Client{Transport: testutil.NewFastTransport(&http.Transport{})}).Get(strings.Replace(plain.URL, "http", "https", 1))
	assert.ErrorIs(t, err, http.ErrSchemeMismatch)
	assert.EqualValues(t, 1, plain.Dials.Load())
}

func TestDNSErrors(t *testing.T) {
	newDNSTransport := func(code byte) *http.Transport {
		addr := testutil.Listen(t, func(conn net.Conn) {
			var size uint16
			_ = binary.Read(conn, binary.BigEndian, &size)
			message := make([]byte, size)
			if _, err := io.ReadFull(conn, message); err == nil && size > 4 {
				message[2], message[3] = message[2]|0x80, 0x80|code // the query, as a response
				_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, size), message...))
			}
		})
		resolver := &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) { return net.Dial("tcp", addr) }}
		return &http.Transport{DialContext: (&net.Dialer{Resolver: resolver}).DialContext}
	}
	assertErrorClass(t, unprocessed, "server misbehaving", newDNSTransport(2), "http://api.test.")
	assertErrorClass(t, permanent, "no such host", newDNSTransport(3), "http://api.test.")
}

type closeNotifyingConn struct {
	net.Conn
	onClose func()
}

func (c closeNotifyingConn) Close() error {
	defer c.onClose()
	return c.Conn.Close()
}

func TestServerClosedIdleConnection(t *testing.T) {
	addr := testutil.Listen(t, func(net.Conn) {})
	assertErrorClass(t, unprocessed, "server closed idle connection", testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
		closed := make(chan struct{})
		pool := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
			conn, err := net.Dial("tcp", addr)
			return closeNotifyingConn{conn, sync.OnceFunc(func() { close(closed) })}, err
		}}
		trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { <-closed }}
		return pool.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	}), "http://"+addr)
}

func TestResetMidUpload(t *testing.T) {
	addr := testutil.Listen(t, func(conn net.Conn) {
		_, _ = io.CopyN(io.Discard, conn, 100<<10)
		resetOnClose(conn)
	})
	content := testutil.GenerateRandomString(2 << 20)
	for _, name := range []string{"buffer", "file", "seeker of unknown length"} {
		r := testutil.DoWithEvents(testutil.NewMaxAttemptsTransport(&http.Transport{DialContext: dialWithSmallSendBuffer}, 4), testutil.RewindableBodies[name](t, "PUT", "http://"+addr, content))
		assert.Equal(t, 4, r.StopEvent().Attempt, "%s: %v", name, r.Err)
	}
}

func TestDialErrorAfterRedirectInBaseIsNotUnprocessed(t *testing.T) {
	closedAddr := "http://" + testutil.FindClosedPort(t)
	s := testutil.Protocol("HTTP1").Serve(t, http.RedirectHandler(closedAddr, http.StatusSeeOther).ServeHTTP)
	assertErrorClass(t, possiblyProcessed, "refused", testutil.RoundTripFunc((&http.Client{Transport: s.Pool}).Do), s.URL)
}

func TestResponseHeaderTimeoutKeepsTimeoutMethod(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		s := p.Serve(t, testutil.NeverRespond)
		s.Pool.ResponseHeaderTimeout = 20 * time.Millisecond
		var stop httpretry.Event
		ctx := httpretry.WithEvents(testutil.WithTimeout(t, time.Minute), func(e httpretry.Event) { stop = e })
		_, err := (&http.Client{Transport: testutil.NewMaxAttemptsTransport(s.Pool, 4)}).Do(testutil.NewRequest(ctx, "GET", s.URL, nil))
		var urlErr *url.Error
		require.ErrorAs(t, err, &urlErr)
		assert.True(t, urlErr.Timeout())
		assert.Equal(t, 4, stop.Attempt)
	})
}

// Frame types and error codes of RFC 9113.
const (
	frameData, frameReset, frameSettings, frameGoAway                                  = 0, 3, 4, 7
	codeNone, codeProtocol, codeInternal, codeRefused, codeEnhanceYourCalm, codeHTTP11 = 0, 1, 2, 7, 11, 13
)

func encodeFrame(frameType byte, stream uint32, text string, words ...uint32) []byte {
	b := binary.BigEndian.AppendUint32([]byte{0, 0, byte(4*len(words) + len(text)), frameType, 0}, stream)
	for _, word := range words {
		b = binary.BigEndian.AppendUint32(b, word)
	}
	return append(b, text...)
}

// serveRawHTTP2 writes the frame from respond after each complete request, and half-closes
// the connection after a GOAWAY.
func serveRawHTTP2(t *testing.T, respond func(stream uint32) []byte) string {
	return "http://" + testutil.Listen(t, func(conn net.Conn) {
		_, _ = io.CopyN(io.Discard, conn, int64(len("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")))
		_, _ = conn.Write(encodeFrame(frameSettings, 0, ""))
		for head := make([]byte, 9); ; {
			if _, err := io.ReadFull(conn, head); err != nil {
				return
			}
			_, _ = io.CopyN(io.Discard, conn, int64(binary.BigEndian.Uint32(head)>>8))
			if head[3] != frameData || head[4]&1 == 0 {
				continue
			}
			out := respond(binary.BigEndian.Uint32(head[5:]))
			_, _ = conn.Write(out)
			if len(out) > 0 && out[3] == frameGoAway {
				_ = conn.(*net.TCPConn).CloseWrite()
			}
		}
	})
}

func TestHTTP2Errors(t *testing.T) {
	pool := &http.Transport{Protocols: &http.Protocols{}}
	pool.Protocols.SetUnencryptedHTTP2(true)
	resetWith := func(code uint32) string {
		return serveRawHTTP2(t, func(stream uint32) []byte { return encodeFrame(frameReset, stream, "", code) })
	}
	goAway := func(lastStream, code uint32, debug string) string {
		return serveRawHTTP2(t, func(uint32) []byte { return encodeFrame(frameGoAway, 0, debug, lastStream, code) })
	}
	assertErrorClass(t, unprocessed, "REFUSED_STREAM", pool, resetWith(codeRefused))
	assertErrorClass(t, permanent, "HTTP_1_1_REQUIRED", pool, resetWith(codeHTTP11))
	assertErrorClass(t, possiblyProcessed, "INTERNAL_ERROR", pool, resetWith(codeInternal))
	assertErrorClass(t, possiblyProcessed, "PROTOCOL_ERROR", pool, resetWith(codeProtocol))
	assertErrorClass(t, unprocessedNotHostSpecific, "graceful shutdown GOAWAY", pool, goAway(0, codeNone, ""))
	assertErrorClass(t, unprocessed, "received GOAWAY from server", pool, goAway(0, codeEnhanceYourCalm, ""))
	assertErrorClass(t, possiblyProcessed, "GOAWAY and closed", pool, goAway(1, codeNone, "graceful shutdown GOAWAY REFUSED_STREAM"))

	pinging := &http.Transport{Protocols: pool.Protocols, HTTP2: &http.HTTP2Config{SendPingTimeout: 50 * time.Millisecond, PingTimeout: time.Millisecond}}
	assertErrorClass(t, possiblyProcessed, "client connection lost", pinging, serveRawHTTP2(t, func(uint32) []byte { return nil }))

	addr := testutil.Listen(t, func(conn net.Conn) { _ = conn.(*net.TCPConn).CloseWrite(); discardInput(conn) })
	assertErrorClass(t, unprocessed, "could not be established", testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
		closed := make(chan struct{})
		pool := &http.Transport{Protocols: pool.Protocols, DialContext: func(context.Context, string, string) (net.Conn, error) {
			conn, err := net.Dial("tcp", addr)
			return closeNotifyingConn{conn, sync.OnceFunc(func() { close(closed) })}, err
		}}
		trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { <-closed }}
		return pool.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	}), "http://"+addr)
}

// A Base may resend a request, and return only the second error.
func TestDialErrorAfterResendInBaseIsNotUnprocessed(t *testing.T) {
	var executionCount atomic.Int32
	url, closedAddr := serveRawHTTP2(t, func(stream uint32) []byte {
		executionCount.Add(1)
		return encodeFrame(frameReset, stream, "", codeProtocol)
	}), testutil.FindClosedPort(t)
	pool := &http.Transport{Protocols: &http.Protocols{}}
	pool.Protocols.SetUnencryptedHTTP2(true)
	resending := testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
		_, _ = pool.RoundTrip(req)
		return pool.RoundTrip(testutil.NewRequest(req.Context(), "POST", "http://"+closedAddr, strings.NewReader("charge")))
	})
	r := testutil.DoWithEvents(testutil.NewFastTransport(resending), testutil.NewRequest(t.Context(), "POST", url, strings.NewReader("charge")))
	assert.ErrorIs(t, r.Err, syscall.ECONNREFUSED)
	assert.Equal(t, httpretry.ReasonUnsafe, r.StopEvent().Reason)
	assert.EqualValues(t, 1, executionCount.Load())
}

// A corruptingConn flips one bit in each direction.
type corruptingConn struct {
	net.Conn
	readOffset, writeOffset int // bytes before the corrupted one; negative for none
}

func flipBit(p []byte, offset *int) {
	if *offset >= 0 && *offset < len(p) {
		p[*offset] ^= 1
	}
	*offset -= len(p)
}

func (c *corruptingConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	flipBit(p[:n], &c.readOffset)
	return n, err
}

func (c *corruptingConn) Write(p []byte) (int, error) {
	p = slices.Clone(p)
	flipBit(p, &c.writeOffset)
	return c.Conn.Write(p)
}

func TestCorruptedTLSRecordIsRetried(t *testing.T) {
	content := testutil.GenerateRandomString(2 << 20)
	for _, http2 := range []bool{false, true} {
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if _, err := io.Copy(io.Discard, r.Body); err != nil {
				panic(http.ErrAbortHandler)
			}
			w.Header().Set("ETag", `"v1"`)
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content))
		}))
		server.EnableHTTP2, server.Config.ErrorLog = http2, log.New(io.Discard, "", 0)
		server.StartTLS()
		defer server.Close()
		for method, first := range map[string]corruptingConn{"GET": {readOffset: 500_000, writeOffset: -1}, "PUT": {readOffset: -1, writeOffset: 500_000}} {
			pool, dials := server.Client().Transport.(*http.Transport).Clone(), atomic.Int32{}
			pool.DialContext = func(_ context.Context, network, addr string) (conn net.Conn, err error) {
				if conn, err = net.Dial(network, addr); dials.Add(1) > 1 {
					return conn, err
				}
				first.Conn = conn
				return &first, err
			}
			defer pool.CloseIdleConnections()
			body := map[string]io.Reader{"PUT": strings.NewReader(content)}[method]
			r := testutil.Do(testutil.NewFastTransport(pool), testutil.NewRequest(t.Context(), method, server.URL, body))
			assert.True(t, content == r.Body, "%s: %v, %v", method, r.Err, r.ReadErr)
			assert.EqualValues(t, 2, dials.Load())
		}
	}
}
