package neterr

import (
	"regexp"
	"strings"
)

// This file matches errors that have no distinct type.

// textFaults are matched by prefix, so that server-controlled text, such as GOAWAY debug
// data, cannot match.
var textFaults = []struct {
	prefix, contains string
	fault            Fault
}{
	{"net/http: TLS handshake timeout", "", newConnectFault(Timeout)},
	// HTTP/1 sets this error, and closes the socket, only while no request is registered
	// on the connection. A request is registered before it is written.
	{"http: server closed idle connection", "", lostBeforeSend},
	{"http: unexpected EOF reading trailer", "", lostConn},
	{"http: suspiciously long trailer", "", lostConn}, // also returned for a truncated trailer
	{"net/http: fetch() failed", "", lostConn},        // the browser does not report whether the request was sent
	{"http2: client connection lost", "", lostConn},
	{"http2: client conn could not be established", "", lostBeforeSend}, // returned before the stream is created
	{"http2: client connection force closed", "", lostConn},             // the write of another stream failed
	{"http2: client conn is closed", "", lostConn},
	{"http2: Transport received GOAWAY from server", "", refusedStream},
	{"http2: Transport received Server's graceful shutdown GOAWAY", "", retiredConn},
	{"http2: client conn not usable", "", retiredConn},
	{"http2: Transport: cannot retry err", "graceful shutdown GOAWAY", retiredConn},
	{"http2: Transport: cannot retry err", "REFUSED_STREAM", refusedStream},
	{"http2: Transport: cannot retry err", "stream error", resetStream},
	// net/http rewinds a body only after it has decided that a resend is safe.
	{"net/http: cannot rewind body after connection loss", "", retiredConn},
	{"connection in graceful shutdown", "", retiredConn}, // http3
}

// truncatedHeaderPattern matches the error for a response that ends inside a header line.
// net/http discards the EOF and reports the partial line as malformed.
var truncatedHeaderPattern = regexp.MustCompile(`^malformed (` +
	`HTTP response "(H|HT|HTT|HTTP|HTTP/|HTTP/1|HTTP/1\.[01]?)"|` +
	`HTTP status code "(\d{0,2}|\d{3}\\r)"|` +
	`MIME header: missing colon: "([\w!#$%&'*+.^|~-]*|\\r)"|` +
	`MIME header line: .*(\r|\\r"))$`)

// connectPhrases are the reason phrases of proxies for 429, 502, 503 and 504. The error
// for a rejected CONNECT contains only the phrase.
var connectPhrases = map[string]Fault{
	"too many requests":               proxyThrottled,
	"bad gateway":                     proxyGateway,
	"proxy error":                     proxyGateway,
	"service unavailable":             proxyGateway,
	"service temporarily unavailable": proxyGateway,
	"gateway timeout":                 proxyGateway,
	"gateway time-out":                proxyGateway,
}

// socksReplies are the replies of RFC 1928 section 6 that mean the host is unreachable.
var socksReplies = map[string]Fault{
	"unknown error general SOCKS server failure": proxyGateway,
	"unknown error network unreachable":          proxyGateway,
	"unknown error host unreachable":             proxyGateway,
	"unknown error connection refused":           proxyGateway,
	"unknown error TTL expired":                  proxyGateway,
}

// transientAlerts are the TLS alerts for data corrupted in transit, and for an internal
// error of the peer (RFC 8446 section 6.2).
var transientAlerts = map[string]bool{"tls: bad record MAC": true, "tls: record overflow": true, "tls: internal error": true}

func classifyByText(text string) (Fault, bool) {
	for _, known := range textFaults {
		if strings.HasPrefix(text, known.prefix) && strings.Contains(text, known.contains) {
			return known.fault, true
		}
	}
	if truncatedHeaderPattern.MatchString(text) {
		return lostConn, true
	}
	f, ok := connectPhrases[strings.ToLower(strings.TrimSpace(text))]
	return f, ok
}
