package redisbudget_test

import (
	"context"
	"net"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
)

// A redisServer is a real redis-server if one is installed, and otherwise miniredis.
type redisServer struct {
	t            testing.TB
	addr         string
	args         []string
	kill         func()
	commandCount atomic.Int64 // EVALSHA commands sent by its clients
}

func hasRedisServer(t testing.TB) bool {
	_, err := exec.LookPath("redis-server")
	if os.Getenv("CI") != "" {
		require.NoError(t, err)
	}
	return err == nil
}

func findFreeAddr(t testing.TB) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

func extractPort(addr string) string {
	_, port, _ := net.SplitHostPort(addr)
	return port
}

func startRedis(t testing.TB, args ...string) *redisServer {
	s := &redisServer{t: t, addr: findFreeAddr(t), args: args}
	s.start()
	t.Cleanup(func() { s.kill() })
	return s
}

// start starts the server with no data, always on the same address.
func (s *redisServer) start() {
	if hasRedisServer(s.t) {
		cmd := exec.Command("redis-server", append([]string{"--bind", "127.0.0.1", "--port", extractPort(s.addr), "--save", "", "--dir", s.t.TempDir()}, s.args...)...)
		require.NoError(s.t, cmd.Start())
		s.kill = func() {
			_ = cmd.Process.Kill()
			_ = cmd.Wait()
		}
	} else {
		mini := miniredis.NewMiniRedis()
		require.NoError(s.t, mini.StartAddr(s.addr))
		s.kill = mini.Close
	}
	waitUntil(s.t, func() bool {
		conn, err := net.Dial("tcp", s.addr)
		return err == nil && conn.Close() == nil
	})
}

func (s *redisServer) newClient() *redis.Client { return s.newClientFor(s.t) }

// newClientFor returns a client that is closed when t ends.
func (s *redisServer) newClientFor(t testing.TB) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: s.addr})
	client.AddHook(s)
	t.Cleanup(func() { _ = client.Close() })
	require.NoError(t, client.Ping(context.Background()).Err())
	return client
}

func (s *redisServer) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if cmd.Name() == "evalsha" {
			s.commandCount.Add(1)
		}
		return next(ctx, cmd)
	}
}

func (*redisServer) DialHook(next redis.DialHook) redis.DialHook { return next }

func (*redisServer) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func waitUntil(t testing.TB, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, 20*time.Second, 5*time.Millisecond)
}
