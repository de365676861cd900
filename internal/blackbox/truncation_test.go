package blackbox

import (
	"context"
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

var everyByte = flag.Bool("every-byte", false, "truncate TLS connections at every offset")

// A truncatingConn returns io.EOF after remaining bytes.
type truncatingConn struct {
	net.Conn
	remaining int
	truncated *atomic.Bool
}

func (c *truncatingConn) Read(p []byte) (int, error) {
	if c.remaining == 0 {
		c.truncated.Store(true)
		return 0, io.EOF
	}
	n, err := c.Conn.Read(p[:min(len(p), c.remaining)])
	c.remaining -= n
	return n, err
}

// For any truncation of the server's bytes, a PUT must succeed and a POST must execute at
// most once.
func TestResponseTruncatedAtEveryOffset(t *testing.T) {
	t.Parallel()
	for _, protocol := range []string{"HTTP1", "HTTP1 chunked", "h2c", "TLS", "TLS HTTP2", "TLS CONNECT"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			var posted sync.Map
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodPost {
					_, isRepeat := posted.LoadOrStore(r.URL.Path, true)
					assert.False(t, isRepeat, "POST executed twice at offset %s", r.URL.Path)
				}
				_, _ = io.Copy(io.Discard, r.Body)
				if protocol == "HTTP1 chunked" {
					w.Header().Set("Trailer", "Sum")
					defer w.Header().Set("Sum", "1")
				}
				_, _ = io.WriteString(w, "complete")
			}))
			server.Config.ErrorLog, server.EnableHTTP2 = log.New(io.Discard, "", 0), protocol == "TLS HTTP2"
			if protocol == "h2c" {
				server.Config.Protocols = &http.Protocols{}
				server.Config.Protocols.SetUnencryptedHTTP2(true)
			}
			if strings.HasPrefix(protocol, "TLS") {
				server.StartTLS()
			} else {
				server.Start()
			}
			defer server.Close()
			template := server.Client().Transport.(*http.Transport)
			if protocol == "h2c" {
				template.Protocols = server.Config.Protocols
			}
			if template.TLSClientConfig != nil && !*everyByte {
				template.TLSClientConfig.CurvePreferences = []tls.CurveID{tls.X25519} // a shorter handshake
			}
			if protocol == "TLS CONNECT" {
				template.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: serveConnectProxy(t, server.Listener.Addr().String())})
			}

			for offset := 0; ; offset += getStride(protocol, offset) {
				path := fmt.Sprint("/", offset)
				r, truncated := sendTruncated(t, template, offset, "PUT", server.URL+path)
				require.Equal(t, "complete", r.Body, "offset %d: %v, %v", offset, r.Err, r.ReadErr)
				require.NoError(t, r.ReadErr, "offset %d", offset)
				if !truncated {
					assert.Greater(t, offset, 50)
					return
				}
				r, _ = sendTruncated(t, template, offset, "POST", server.URL+path)
				require.Contains(t, []httpretry.Reason{httpretry.ReasonSucceeded, httpretry.ReasonUnsafe}, r.StopEvent().Reason, "offset %d: %v", offset, r.Err)
			}
		})
	}
}

// getStride samples the offsets of TLS connections, whose handshakes are slow, unless
// -every-byte is set.
func getStride(protocol string, offset int) int {
	exhaustiveSize := 10 // covers the first record header
	if protocol == "TLS CONNECT" {
		exhaustiveSize = 50 // covers the proxy's response
	}
	if strings.HasPrefix(protocol, "TLS") && offset > exhaustiveSize && !*everyByte {
		return 149
	}
	return 1
}

func sendTruncated(t *testing.T, template *http.Transport, offset int, method, url string) (testutil.Result, bool) {
	var dialed, truncated atomic.Bool
	pool := template.Clone()
	defer pool.CloseIdleConnections()
	pool.DialContext = func(_ context.Context, network, addr string) (net.Conn, error) {
		conn, err := net.Dial(network, addr)
		isRepeat := dialed.Swap(true)
		if err != nil || isRepeat {
			return conn, err
		}
		return &truncatingConn{conn, offset, &truncated}, nil
	}
	tr := &httpretry.Transport{Base: pool, Policy: httpretry.Policy{MaxDelay: time.Millisecond, BufferResponse: 1 << 10}}
	r := testutil.DoWithEvents(tr, testutil.NewRequest(t.Context(), method, url, strings.NewReader("x")))
	return r, truncated.Load()
}

func serveConnectProxy(t *testing.T, addr string) string {
	return testutil.Listen(t, func(conn net.Conn) {
		readRequest(conn)
		server, err := net.Dial("tcp", addr)
		if err != nil {
			return
		}
		_, _ = io.WriteString(conn, "HTTP/1.1 200 Connection established\r\nVia: test\r\n\r\n")
		go func() {
			_, _ = io.Copy(server, conn)
			_ = server.Close()
		}()
		_, _ = io.Copy(conn, server)
	})
}
