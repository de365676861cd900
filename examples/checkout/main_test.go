package main

import (
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
)

func runCheckout(t *testing.T, p *provider, orderCount int) []outcome {
	server := httptest.NewServer(p)
	defer server.Close()
	return chargeOrders(t.Context(), server.URL, orderCount)
}

func TestNoChargeIsDuplicatedOrUnreported(t *testing.T) {
	p := newProvider(keyHeader)
	outcomes := runCheckout(t, p, 10_000)
	actual := reconcile(outcomes, p)
	t.Log("\n", actual)
	assert.Zero(t, actual.duplicateCount)
	assert.Zero(t, actual.mismatchedCount)
	assert.Greater(t, actual.chargeCount, 9000)
	assert.Less(t, actual.unknownCount, 500, "without retries, about 2,000 outcomes are unknown")

	for orderID, result := range outcomes {
		if result == outcomeUnknown {
			outcomes[orderID] = outcomeFailed
		}
	}
	assert.Positive(t, reconcile(outcomes, p).mismatchedCount, "a client that ignores OutcomeUnknown must miss some charges")
}

func TestProviderThatIgnoresKeysChargesTwice(t *testing.T) {
	p := newProvider("X-Other-Key")
	assert.Positive(t, reconcile(runCheckout(t, p, 300), p).duplicateCount)
}
