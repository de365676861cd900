// Package neterr classifies the errors of a RoundTripper: by type where the type is
// exported, then by type name, then by message prefix. It covers net/http, crypto/tls,
// golang.org/x/net/http2, quic-go's http3, and HTTP and SOCKS proxies.
//
// Invariants: an unrecognized error is permanent and possibly processed, and a Cause
// contains no text from the request or the server.
package neterr

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/url"
	"os"
	"reflect"
	"strings"
	"syscall"
)

// A Fault is the classification of an error.
type Fault struct {
	Cause        string // a fixed label, since the error message can contain a URL
	Transient    bool   // a retry may succeed
	Unprocessed  bool   // the send that returned this error was not processed
	Rejected     bool   // Unprocessed, although the send had a connection
	HostSpecific bool   // caused by the host, not by the client machine, a proxy or one connection
}

// Timeout is the Cause of every timeout.
const Timeout = "timeout"

// Faults that callers compare against.
var (
	Unknown    = Fault{Cause: "other error"}
	NoSuchHost = Fault{Cause: "no such host", Unprocessed: true}
)

var (
	timedOut       = Fault{Cause: Timeout, Transient: true, HostSpecific: true}
	lostConn       = Fault{Cause: "connection lost", Transient: true, HostSpecific: true}
	lostBeforeSend = Fault{Cause: "connection lost", Transient: true, Unprocessed: true, Rejected: true, HostSpecific: true}
	resetStream    = Fault{Cause: "stream reset", Transient: true, HostSpecific: true}
	refusedStream  = Fault{Cause: "stream refused", Transient: true, Unprocessed: true, Rejected: true, HostSpecific: true}
	retiredConn    = Fault{Cause: "connection retired", Transient: true, Unprocessed: true, Rejected: true} // normal for a healthy server
	proxyGateway   = Fault{Cause: "proxy cannot connect", Transient: true, HostSpecific: true}
	proxyThrottled = Fault{Cause: "proxy busy", Transient: true}
	localFault     = Fault{Cause: "local error", Unprocessed: true}
	badCertificate = Fault{Cause: "bad certificate", Unprocessed: true}
)

func newConnectFault(cause string) Fault {
	return Fault{Cause: cause, Transient: true, Unprocessed: true, HostSpecific: true}
}

// Classify returns the classification of err.
func Classify(err error) Fault {
	if nested, ok := errors.AsType[*url.Error](err); ok {
		// Base uses an http.Client, so the error may belong to a redirect that followed a
		// processed request.
		f := Classify(nested.Err)
		f.Unprocessed = false
		return f
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return classifyOpError(op)
	}
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return classifyDNSError(dns)
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return badCertificate
	}
	if record, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		if record.Conn != nil { // set only for the first record: the server does not use TLS
			return Unknown
		}
		return lostConn
	}
	for e := err; e != nil; e = errors.Unwrap(e) {
		if f, ok := classifyByTypeName(e); ok {
			return f
		}
		if f, ok := classifyByText(e.Error()); ok {
			return f
		}
	}
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return timedOut
	}
	switch {
	case matchesAny(err, syscall.ECONNREFUSED): // only a mock returns an unwrapped errno
		return newConnectFault(syscall.ECONNREFUSED.Error())
	case matchesAny(err, io.EOF, io.ErrUnexpectedEOF, net.ErrClosed, syscall.ECONNRESET, syscall.ECONNABORTED, syscall.EPIPE):
		return lostConn
	}
	return Unknown
}

func classifyOpError(op *net.OpError) Fault {
	if op.Err == nil { // constructed by a mock; its Error method would panic
		op = &net.OpError{Op: op.Op, Err: io.EOF}
	}
	switch op.Op {
	case "dial":
		return classifyDialError(op)
	case "proxyconnect", "socks connect":
		f, fromProxy := socksReplies[op.Err.Error()]
		if !fromProxy {
			f = Classify(op.Err)
			f.HostSpecific = false // the host may be reachable without this proxy
		}
		f.Unprocessed = true
		return f
	case "read", "write":
		return lostConn
	case "readfrom":
		// io.Copy failed on the body or on the socket. Only a socket error is transient.
		inner, isOp := errors.AsType[*net.OpError](op.Err)
		_, isSyscall := errors.AsType[*os.SyscallError](op.Err)
		if isOp && inner.Op == "write" || !isOp && (isSyscall || errors.Is(op.Err, net.ErrClosed)) {
			return lostConn
		}
	case "local error", "remote error":
		if transientAlerts[op.Err.Error()] {
			return lostConn
		}
	}
	return Unknown
}

func classifyDialError(op *net.OpError) Fault {
	if dns, ok := errors.AsType[*net.DNSError](op.Err); ok {
		return classifyDNSError(dns)
	}
	if _, ok := errors.AsType[*net.AddrError](op.Err); ok {
		return Fault{Cause: "bad address"}
	}
	errno, isErrno := errors.AsType[syscall.Errno](op.Err)
	switch {
	case matchesAny(op.Err, syscall.EMFILE, syscall.ENFILE, syscall.ENOBUFS, syscall.ENOMEM, os.ErrPermission):
		return localFault
	case op.Timeout():
		return newConnectFault(Timeout)
	case isErrno:
		f := newConnectFault(errno.Error())             // "connection refused", "no route to host"
		f.HostSpecific = errno != syscall.EADDRNOTAVAIL // local ephemeral ports are exhausted
		return f
	case op.Addr != nil && !strings.HasSuffix(op.Err.Error(), syscall.ECONNREFUSED.Error()):
		// Package net sets Addr, and returns an errno or a timeout unless Dialer.Control rejected
		// the address. Mocks rarely set Addr.
		return Fault{Cause: "dial forbidden", Unprocessed: true}
	}
	return newConnectFault("dial failed")
}

func classifyDNSError(dns *net.DNSError) Fault {
	switch {
	case dns.IsNotFound:
		return NoSuchHost
	case strings.HasSuffix(dns.Err, syscall.EMFILE.Error()): // DNSError keeps only the message of its cause
		return localFault
	}
	return newConnectFault("DNS failure")
}

// Error codes of RFC 9113 7, RFC 9114 8.1 and RFC 9000 20.1.
const (
	h2RefusedStream, h2InadequateSecurity, h2HTTP11Required = 0x7, 0xc, 0xd
	h3RequestRejected, h3VersionFallback                    = 0x10b, 0x110
	quicConnectionRefused                                   = 0x2
)

// classifyByTypeName matches error types that cannot be imported: those of net/http are
// internal, and the others would add module dependencies.
func classifyByTypeName(err error) (Fault, bool) {
	v := reflect.Indirect(reflect.ValueOf(err))
	if v.Kind() != reflect.Struct {
		return Unknown, false
	}
	getCode := func(field string) uint64 {
		if f := v.FieldByName(field); f.IsValid() && f.CanUint() {
			return f.Uint()
		}
		return 0
	}
	switch v.Type().String() {
	case "http2.StreamError":
		switch getCode("Code") {
		case h2RefusedStream:
			return refusedStream, true
		case h2InadequateSecurity, h2HTTP11Required:
			return Unknown, true
		}
		return resetStream, true
	case "http2.GoAwayError", "qerr.StatelessResetError":
		return lostConn, true
	case "http3.Error", "quic.StreamError", "qerr.ApplicationError":
		switch getCode("ErrorCode") {
		case h3RequestRejected:
			return refusedStream, true
		case h3VersionFallback:
			return Unknown, true
		}
		return resetStream, true
	case "qerr.HandshakeTimeoutError":
		return newConnectFault(Timeout), true
	case "qerr.TransportError":
		if getCode("ErrorCode") <= quicConnectionRefused { // includes NO_ERROR and INTERNAL_ERROR
			return lostConn, true
		}
		return Unknown, true // although it matches net.ErrClosed
	case "qerr.VersionNegotiationError":
		return Unknown, true
	}
	return Unknown, false
}

func matchesAny(err error, targets ...error) bool {
	for _, target := range targets {
		if errors.Is(err, target) {
			return true
		}
	}
	return false
}
