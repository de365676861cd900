// Command checkout sends charges to a local payment provider that loses 20% of its
// responses. Idempotency keys prevent a retry from charging twice, and
// RetryError.OutcomeUnknown identifies the orders that must be reconciled.
package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/httpretry/httpretry"
)

const (
	keyHeader   = "X-Charge-Key"
	lossRate    = 0.2
	workerCount = 16
)

// An outcome is what the client knows about a charge.
type outcome int

const (
	outcomeFailed    outcome = iota // the card was not charged
	outcomeSucceeded                // the card was charged once
	outcomeUnknown                  // the order must be reconciled with the provider's records
)

func main() {
	provider := newProvider(keyHeader)
	server := httptest.NewServer(provider)
	defer server.Close()
	fmt.Print(reconcile(chargeOrders(context.Background(), server.URL, 1000), provider))
}

func newPaymentClient() *http.Client {
	client := httpretry.NewClient()
	client.Timeout = 30 * time.Second
	client.Transport.(*httpretry.Transport).Policy = httpretry.Policy{
		IdempotencyKeyHeader: keyHeader,
		MaxAttempts:          3,
		BaseDelay:            time.Millisecond, // the provider is on this machine
		// The default budget allows too few retries for a provider that loses so many responses.
		Budget: &httpretry.LocalBudget{Ratio: 0.5},
	}
	return client
}

// chargeOrder charges one order. The Transport adds the idempotency key.
func chargeOrder(ctx context.Context, client *http.Client, providerURL string, orderID int) outcome {
	form := url.Values{"order": {strconv.Itoa(orderID)}, "amount": {"500"}}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, providerURL+"/charges", strings.NewReader(form.Encode()))
	if err != nil {
		return outcomeFailed
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")

	resp, err := httpretry.Do(client, req)
	if retryErr, ok := errors.AsType[*httpretry.RetryError](err); ok && retryErr.OutcomeUnknown {
		return outcomeUnknown
	}
	if err != nil {
		return outcomeFailed
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusCreated { // a declined card, for example
		return outcomeFailed
	}
	return outcomeSucceeded
}

// chargeOrders charges orders 0 to orderCount-1 concurrently, and returns their outcomes by order ID.
func chargeOrders(ctx context.Context, providerURL string, orderCount int) []outcome {
	client := newPaymentClient()
	defer client.CloseIdleConnections()
	outcomes := make([]outcome, orderCount)
	var workers sync.WaitGroup
	for worker := range workerCount {
		workers.Go(func() {
			for orderID := worker; orderID < orderCount; orderID += workerCount {
				outcomes[orderID] = chargeOrder(ctx, client, providerURL, orderID)
			}
		})
	}
	workers.Wait()
	return outcomes
}

// A report compares the client's outcomes with the provider's records.
type report struct {
	attemptedCount, chargeCount, unknownCount int

	duplicateCount  int // charges beyond the first of an order
	mismatchedCount int // orders whose known outcome contradicts the provider's records
}

func reconcile(outcomes []outcome, p *provider) report {
	r := report{attemptedCount: len(outcomes)}
	for orderID, result := range outcomes {
		chargeCount := p.countCharges(strconv.Itoa(orderID))
		r.chargeCount += chargeCount
		r.duplicateCount += max(0, chargeCount-1)
		if result == outcomeUnknown {
			r.unknownCount++
		} else if (result == outcomeSucceeded) != (chargeCount > 0) {
			r.mismatchedCount++
		}
	}
	return r
}

func (r report) String() string {
	return fmt.Sprintf(`charges attempted:   %d
charges made:        %d
outcomes unknown:    %d
duplicate charges:   %d
mismatched outcomes: %d
`, r.attemptedCount, r.chargeCount, r.unknownCount, r.duplicateCount, r.mismatchedCount)
}
