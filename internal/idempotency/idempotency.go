// Package idempotency determines from a request alone whether it is idempotent.
//
// It follows RFC 9110 9.2, except for the requests in a rule table. The table is
// indexed by method, and then by the name of a path segment, header or query
// parameter, so a request is compared only with rules that share a name with it.
// Every GET rule is keyed by a path segment: the headers and the query of a GET
// are read only after a segment has matched.
package idempotency

import (
	"net/http"

	"github.com/httpretry/httpretry/internal/header"
)

// IsReadOnly reports whether method is safe (RFC 9110 9.2.1, and the IANA method registry).
func IsReadOnly(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace,
		"QUERY", "PROPFIND", "REPORT", "SEARCH":
		return true
	}
	return false
}

// HasKey reports whether h has an idempotency key that is not blank.
func HasKey(h http.Header) bool {
	for name, values := range h {
		if len(values) > 0 && isKeyHeader(name) && isNotBlank(values[0]) {
			return true
		}
	}
	return false
}

// IsDeclared reports whether h has an idempotency key, or a key header with no
// values, which net/http does not send and documents as declaring idempotency.
func IsDeclared(h http.Header) bool {
	for name, values := range h {
		if len(values) == 0 && (header.Equal(name, "Idempotency-Key") || header.Equal(name, "X-Idempotency-Key")) {
			return true
		}
	}
	return HasKey(h)
}

// isKeyHeader excludes the idempotency tokens of Twilio and Google Cloud Storage,
// which do not guarantee deduplication.
func isKeyHeader(name string) bool {
	return header.HasSuffix(name, "Idempotency-Key", "PayPal-Request-Id",
		"Repeatability-Request-ID",                                               // OASIS, used by Azure
		"Opc-Retry-Token",                                                        // Oracle Cloud
		"X-Payout-Idempotency", "X-Refund-Idempotency", "X-Transfer-Idempotency", // Razorpay
	)
}

// IsThrottleUnprocessed reports whether a 429 response proves that req was not
// processed. The Connect protocol also uses 429 for a handler's resource_exhausted
// error (connectrpc/connect-go protocol_connect.go).
func IsThrottleUnprocessed(req *http.Request) bool {
	return header.Get(req.Header, "Connect-Protocol-Version") == ""
}
