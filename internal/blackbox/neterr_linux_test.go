package blackbox

import (
	"context"
	"net"
	"net/http"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/testutil"
)

func TestLocalErrorsArePermanent(t *testing.T) {
	url := "http://" + testutil.Listen(t, discardInput)
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	assertErrorClass(t, permanent, "too many open files", &http.Transport{DialContext: func(_ context.Context, network, addr string) (net.Conn, error) {
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max})
		defer func() { _ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit) }()
		return net.Dial(network, addr)
	}}, url)

	// Inject the errno of a firewall or sandbox, which an unprivileged test cannot provoke.
	for _, errno := range []syscall.Errno{syscall.EPERM, syscall.EACCES} {
		dialer := &net.Dialer{Control: func(string, string, syscall.RawConn) error { return os.NewSyscallError("connect", errno) }}
		assertErrorClass(t, permanent, errno.Error(), &http.Transport{DialContext: dialer.DialContext}, url)
	}
}
