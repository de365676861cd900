package idempotency

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestKeyHeadersDeclareIdempotency(t *testing.T) {
	for _, name := range []string{
		"Idempotency-Key", "x-idempotency-key", "Paypal-Request-Id", "Repeatability-Request-ID", "chargebee-idempotency-key", "Cko-Idempotency-Key",
		"Klarna-Idempotency-Key", "opc-retry-token", "X-Payout-Idempotency", "X-Refund-Idempotency", "X-Transfer-Idempotency",
	} {
		assert.True(t, IsDeclared(http.Header{name: {"k"}}), name)
		assert.False(t, IsDeclared(http.Header{name: {" "}}), name)
	}
	assert.True(t, IsDeclared(http.Header{"Idempotency-Key": nil}))
	assert.False(t, HasKey(http.Header{"Idempotency-Key": nil}))
	assert.True(t, IsDeclared(http.Header{"X-Idempotency-Key": {}}))
	assert.False(t, IsDeclared(http.Header{"Paypal-Request-Id": nil, "I-Twilio-Idempotency-Token": {"k"}, "X-Goog-Gcs-Idempotency-Token": {"k"}}))
}

func TestIsReadOnly(t *testing.T) {
	for _, method := range []string{"", "GET", "HEAD", "OPTIONS", "TRACE", "QUERY", "PROPFIND", "REPORT", "SEARCH"} {
		assert.True(t, IsReadOnly(method), method)
	}
	for _, method := range []string{"PUT", "DELETE", "POST", "PATCH", "CONNECT", "get"} {
		assert.False(t, IsReadOnly(method), method)
	}
}

func TestThrottledConnectRequestMayHaveBeenProcessed(t *testing.T) {
	assert.True(t, IsThrottleUnprocessed(&http.Request{}))
	assert.False(t, IsThrottleUnprocessed(&http.Request{Header: http.Header{"connect-protocol-version": {"1"}}}))
}
