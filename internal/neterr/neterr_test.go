package neterr_test

import (
	"crypto/tls"
	"errors"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/neterr"
)

// These errors require a race inside net/http or resource exhaustion. Package blackbox
// provokes the others.
func TestClassifyNondeterministicErrors(t *testing.T) {
	retired := neterr.Fault{Cause: "connection retired", Transient: true, Unprocessed: true, Rejected: true}
	for err, expected := range map[error]neterr.Fault{
		errors.New("net/http: cannot rewind body after connection loss"):         retired,
		errors.New("http2: client conn not usable"):                              retired,
		errors.New("http2: client conn is closed"):                               {Cause: "connection lost", Transient: true, HostSpecific: true},
		errors.New("http2: client connection force closed via ClientConn.Close"): {Cause: "connection lost", Transient: true, HostSpecific: true},
		net.ErrClosed: {Cause: "connection lost", Transient: true, HostSpecific: true},
		tls.RecordHeaderError{Msg: "oversized record received"}:                            {Cause: "connection lost", Transient: true, HostSpecific: true},
		&net.OpError{Op: "dial", Err: syscall.EADDRNOTAVAIL}:                               {Cause: syscall.EADDRNOTAVAIL.Error(), Transient: true, Unprocessed: true},
		&net.DNSError{Err: "dial udp: socket: " + syscall.EMFILE.Error()}:                  {Cause: "local error", Unprocessed: true},
		&net.OpError{Op: "read"}:                                                           {Cause: "connection lost", Transient: true, HostSpecific: true},
		errors.New(`malformed HTTP response "net/http: cannot rewind body" "Bad Gateway"`): neterr.Unknown,
	} {
		assert.Equal(t, expected, neterr.Classify(err))
	}
}
