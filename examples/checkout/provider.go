package main

import (
	"math/rand/v2"
	"net/http"
	"sync"
)

const declineRate = 0.05

// A provider is a payment API that deduplicates charges by idempotency key, and
// loses lossRate of its responses after it has processed the request.
type provider struct {
	keyHeader string

	mu             sync.Mutex
	statusByKey    map[string]int
	chargesByOrder map[string]int
}

func newProvider(keyHeader string) *provider {
	return &provider{keyHeader: keyHeader, statusByKey: map[string]int{}, chargesByOrder: map[string]int{}}
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	status := p.processCharge(r.Header.Get(p.keyHeader), r.FormValue("order"))
	if rand.Float64() < lossRate {
		panic(http.ErrAbortHandler) // closes the connection without a response
	}
	w.WriteHeader(status)
}

// processCharge charges or declines an order. For a repeated key, it only returns the stored status.
func (p *provider) processCharge(key, orderID string) (status int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if status, ok := p.statusByKey[key]; ok {
		return status
	}
	status = http.StatusPaymentRequired
	if rand.Float64() >= declineRate {
		status = http.StatusCreated
		p.chargesByOrder[orderID]++
	}
	if key != "" {
		p.statusByKey[key] = status
	}
	return status
}

func (p *provider) countCharges(orderID string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.chargesByOrder[orderID]
}
