package integration

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func waitForListener(t testing.TB, addr string) {
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	}, 20*time.Second, 5*time.Millisecond, "no listener on %s after 20s", addr)
}

// An endpoint is a listen address and its HTTP version.
type endpoint struct {
	protocol, addr string
}

// newClient returns a default client for the endpoint's protocol, without TLS.
func (e endpoint) newClient(t testing.TB) *http.Client {
	client := httpretry.NewClient()
	if e.protocol == "HTTP2" {
		pool := client.Transport.(*httpretry.Transport).Base.(*http.Transport)
		pool.Protocols = &http.Protocols{}
		pool.Protocols.SetUnencryptedHTTP2(true)
	}
	t.Cleanup(client.CloseIdleConnections)
	return client
}

// startNginx runs nginx on loopback, adding httpBlock and serverBlock to its configuration.
func startNginx(t testing.TB, httpBlock, serverBlock string) []endpoint {
	dir, endpoints := t.TempDir(), []endpoint{{"HTTP1", testutil.FindClosedPort(t)}, {"HTTP2", testutil.FindClosedPort(t)}}
	config := fmt.Sprintf(`daemon off; master_process off; pid pid; error_log error.log crit;
		events { worker_connections 4096; }
		http {
			access_log off; sendfile on;
			client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
			%s
			server { listen %s; listen %s http2; %s }
		}`, httpBlock, endpoints[0].addr, endpoints[1].addr, serverBlock)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "nginx.conf"), []byte(config), 0o600))
	startProgram(t, "nginx", "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	for _, e := range endpoints {
		waitForListener(t, e.addr)
	}
	return endpoints
}

func startProgram(t testing.TB, name string, args ...string) {
	program, err := exec.LookPath(name)
	if err != nil && os.Getenv("CI") == "" {
		t.Skip(name, "is not installed")
	}
	require.NoError(t, err)
	cmd := exec.Command(program, args...)
	cmd.Stderr = os.Stderr
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { killProcess(cmd) })
}

func killProcess(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

// A truncatingProxy is a TCP proxy that truncates the response stream of its first
// maxTruncations connections after byteLimit bytes.
type truncatingProxy struct {
	addr           string
	maxTruncations atomic.Int32
	stall          atomic.Bool // stop forwarding instead of closing the connection
}

func startTruncatingProxy(t *testing.T, target string, maxTruncations int32, byteLimit int64, beforeTruncate func()) *truncatingProxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	proxy := &truncatingProxy{addr: listener.Addr().String()}
	relay := func(client net.Conn) {
		defer client.Close()
		server, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		clientClosed := make(chan struct{})
		go func() {
			defer close(clientClosed)
			defer server.Close()
			_, _ = io.Copy(server, client)
		}()
		if proxy.maxTruncations.Load() == maxTruncations {
			_, _ = io.Copy(client, server)
		} else if _, err := io.CopyN(client, server, byteLimit); err == nil {
			if proxy.maxTruncations.Add(1); beforeTruncate != nil {
				beforeTruncate()
			}
			if proxy.stall.Load() {
				<-clientClosed
			}
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go relay(client)
		}
	}()
	return proxy
}
