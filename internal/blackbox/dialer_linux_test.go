package blackbox

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/connhealth"
	"github.com/httpretry/httpretry/internal/testutil"
)

// stubTwoAddressDNS resolves every name to 127.0.0.1 and 127.0.0.2, and returns a free
// port.
func stubTwoAddressDNS(t *testing.T) (port string) {
	dns := testutil.Listen(t, func(conn net.Conn) {
		var size uint16
		_ = binary.Read(conn, binary.BigEndian, &size)
		message := make([]byte, size)
		if _, err := io.ReadFull(conn, message); err != nil {
			return
		}
		message = message[:12+strings.IndexByte(string(message[12:]), 0)+5] // the header and the question
		message[2], message[3], message[11] = 0x81, 0x80, 0
		if isA := message[len(message)-3] == 1; isA {
			message[7] = 2
			for _, last := range []byte{1, 2} {
				message = append(message, 0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 127, 0, 0, last)
			}
		}
		_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(message))), message...))
	})
	original := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = original })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return (&net.Dialer{Resolver: original}).Dial("tcp", dns)
	}}
	return strings.TrimPrefix(testutil.FindClosedPort(t), "127.0.0.1")
}

type closingListener struct{ net.Listener }

func (l closingListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		_ = conn.Close()
	}
}

func TestNewClientFailsOverToAnotherAddress(t *testing.T) {
	for _, protocol := range []string{"http", "https", "h2"} {
		for _, fault := range []string{"closes", "503"} {
			t.Run(protocol+" "+fault, func(t *testing.T) {
				port := stubTwoAddressDNS(t)
				var tlsConfig *tls.Config
				for addr, status := range map[string]int{"127.0.0.1": 503, "127.0.0.2": 200} {
					l, err := net.Listen("tcp", addr+port)
					require.NoError(t, err)
					if status == 503 && fault == "closes" {
						l = closingListener{l}
					}
					s := &httptest.Server{Listener: l, EnableHTTP2: protocol == "h2", Config: &http.Server{Handler: testutil.NewStatusHandler(status, ""), ErrorLog: log.New(io.Discard, "", 0)}}
					if protocol == "http" {
						s.Start()
					} else {
						s.StartTLS()
						tlsConfig = s.Client().Transport.(*http.Transport).TLSClientConfig
					}
					t.Cleanup(s.Close)
				}
				tr := httpretry.NewClient().Transport.(*httpretry.Transport)
				defer tr.CloseIdleConnections()
				tr.Policy.MaxDelay = time.Millisecond
				pool := tr.Base.(*http.Transport)
				pool.Proxy, pool.TLSClientConfig = nil, tlsConfig

				scheme := strings.Replace(protocol, "h2", "https", 1)
				r := testutil.GetWithEvents(t.Context(), tr, scheme+"://example.com"+port) // the name in the test certificate
				assert.Equal(t, 200, r.Status)
				assert.LessOrEqual(t, r.StopEvent().Attempt, 4)
				tr.CloseIdleConnections()
				assert.Equal(t, 1, testutil.GetWithEvents(t.Context(), tr, scheme+"://example.com"+port).StopEvent().Attempt, "the failed address is still ejected")
				if tlsConfig != nil {
					assert.ErrorContains(t, testutil.Get(t.Context(), tr, "https://other.test"+port).Err, "certificate")
				}
			})
		}
	}
}

func TestDialerRotatesThroughAvoidedAddresses(t *testing.T) {
	port := stubTwoAddressDNS(t)
	var d connhealth.Dialer
	dialHost := func() string {
		conn, err := d.DialContext(t.Context(), "tcp", "api.test"+port)
		require.NoError(t, err)
		defer conn.Close()
		return strings.TrimSuffix(conn.RemoteAddr().String(), port)
	}
	for _, addr := range []string{"127.0.0.1", "127.0.0.2"} {
		l, err := net.Listen("tcp", addr+port)
		require.NoError(t, err)
		defer l.Close()
	}
	for _, expected := range []string{"127.0.0.1", "127.0.0.2", "127.0.0.1", "127.0.0.2"} {
		assert.Equal(t, expected, dialHost())
		d.AvoidAddress(expected + port)
	}
}

// dropPackets makes addr drop SYN packets, by filling a listener's accept queue.
func dropPackets(t *testing.T, addr string) {
	l, err := net.Listen("tcp", addr)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	raw, err := l.(*net.TCPListener).SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { assert.NoError(t, syscall.Listen(int(fd), 0)) }))
	filler, err := net.Dial("tcp", addr)
	require.NoError(t, err)
	t.Cleanup(func() { _ = filler.Close() })
}

func serveAt(t *testing.T, addr string, handler http.HandlerFunc) {
	l, err := net.Listen("tcp", addr)
	require.NoError(t, err)
	s := &httptest.Server{Listener: l, Config: &http.Server{Handler: handler}}
	s.Start()
	t.Cleanup(s.Close)
}

func newPooledTransport(t *testing.T) *httpretry.Transport {
	tr := httpretry.NewClient().Transport.(*httpretry.Transport)
	tr.Policy.MaxDelay, tr.Base.(*http.Transport).Proxy = time.Millisecond, nil
	t.Cleanup(tr.CloseIdleConnections)
	return tr
}

// A dial whose packets are dropped takes at least 15s, far longer than these timeouts.
func TestUnresponsiveAddress(t *testing.T) {
	t.Run("does not block the fallback to an ejected address", func(t *testing.T) {
		port := stubTwoAddressDNS(t)
		var requests atomic.Int32
		serveAt(t, "127.0.0.1"+port, func(w http.ResponseWriter, _ *http.Request) {
			if requests.Add(1) <= 3 {
				w.WriteHeader(503)
			}
		})
		dropPackets(t, "127.0.0.2"+port)
		assert.Equal(t, 200, testutil.Get(testutil.WithTimeout(t, 5*time.Second), newPooledTransport(t), "http://api.test"+port).Status)
	})
	for name, makeUnresponsive := range map[string]func(*testing.T, string){
		"drops packets": dropPackets, "never responds": func(t *testing.T, addr string) { serveAt(t, addr, testutil.NeverRespond) },
	} {
		t.Run("is ejected when it "+name, func(t *testing.T) {
			port := stubTwoAddressDNS(t)
			makeUnresponsive(t, "127.0.0.1"+port)
			serveAt(t, "127.0.0.2"+port, testutil.NewStatusHandler(200, ""))
			tr := newPooledTransport(t)
			tr.Policy.MaxAttempts, tr.Policy.AttemptTimeout = 2, 500*time.Millisecond
			assert.Equal(t, 200, testutil.Get(t.Context(), tr, "http://api.test"+port).Status)
		})
	}
}

func TestDialerReturnsUnderlyingError(t *testing.T) {
	port := stubTwoAddressDNS(t)
	var d connhealth.Dialer
	for _, addr := range []string{"127.0.0.1", "127.0.0.2"} {
		_, err := d.DialContext(t.Context(), "tcp", "api.test"+port)
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
		d.AvoidAddress(addr + port)
	}
}
