package admission_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/backoff"
)

// A mockBudget has no refill, and denies every withdrawal before availableAt.
type mockBudget struct {
	mu          sync.Mutex
	balance     float64
	availableAt time.Time
	deposits    []string // the destination of each
}

func (b *mockBudget) Deposit(d admission.Destination) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.deposits = append(b.deposits, d.String())
}

func (b *mockBudget) Refund(admission.Destination) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.balance++
}

func (b *mockBudget) Balance(context.Context, admission.Destination) float64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.balance
}

func (b *mockBudget) Withdraw(context.Context, admission.Destination) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.balance < 1 || time.Now().Before(b.availableAt) {
		return false
	}
	b.balance--
	return true
}

func TestTokensSpentByCall(t *testing.T) {
	type outcomes = []admission.Outcome
	notFound := admission.Outcome{Class: admission.Healthy, Status: 404}
	notImplemented := admission.Outcome{Class: admission.Healthy, Status: 501}
	inProgress := admission.Outcome{Kind: backoff.InProgress, Class: admission.Healthy, Status: 409, Retryable: true}
	for name, test := range map[string]struct {
		outcomes outcomes
		expected float64
	}{
		"each retry takes one":              {outcomes{badGateway, connReset, badGateway}, 2},
		"none after an unsent attempt":      {outcomes{connRefused, badGateway}, 0},
		"none after a 429":                  {outcomes{throttled, badGateway}, 0},
		"none after a rerouted attempt":     {outcomes{rerouted, badGateway}, 0},
		"a success refunds all":             {outcomes{badGateway, badGateway, throttled, badGateway, success}, 0},
		"a success refunds only those":      {outcomes{connRefused, success}, 0},
		"a final 4xx refunds all":           {outcomes{badGateway, badGateway, notFound}, 0},
		"a final 5xx refunds none":          {outcomes{badGateway, notImplemented}, 1},
		"a retryable response refunds none": {outcomes{badGateway, inProgress}, 1},
	} {
		for budgetName, custom := range map[string]admission.CustomBudget{"local": nil, "custom": &mockBudget{balance: reserve}} {
			runFixture(t, budgetName+": "+name, func(t *testing.T, f *fixture) {
				f.Budget.Custom = custom
				f.runCall(test.outcomes...)
				assert.InDelta(t, test.expected, reserve-f.getHealth().Credit, 0.1)
			})
		}
	}
	runFixture(t, "Strict refunds none", func(t *testing.T, f *fixture) {
		f.Budget.Strict = true
		f.runCall(badGateway, badGateway, success)
		assert.EqualValues(t, reserve-2, f.getHealth().Credit)
	})
}

func TestEachCallDepositsOnce(t *testing.T) {
	runFixture(t, "Ratio", func(t *testing.T, f *fixture) {
		f.Budget.Ratio = 0.25
		f.runCall(badGateway, badGateway)
		f.runCall(connRefused, success)
		assert.Equal(t, reserve-1+0.25, f.getHealth().Credit)
	})
}

func TestEmptyBudgetHasNoDebt(t *testing.T) {
	runFixture(t, "probes wait for the refill", func(t *testing.T, f *fixture) {
		f.Budget.Reserve = 1
		c := f.openBreaker()
		c.sendAttempts(badGateway, badGateway)
		assert.InDelta(t, 10, c.elapsed.Seconds(), 1.5)
	})
}

// beginLowTrafficCall begins a call after the process has been idle for idleTime.
func (f *fixture) beginLowTrafficCall(idleTime time.Duration) *call {
	f.Breaker.Disabled = true
	f.runCall(badGateway).End()
	time.Sleep(idleTime)
	return f.beginCall()
}

func TestLowTrafficCallUsesShareOfReserve(t *testing.T) {
	for name, test := range map[string]struct {
		reserve  float64
		idleTime time.Duration
		outcome  admission.Outcome
		expected int // retries without a wait
	}{
		"4%":                            {100, 101 * ms, overloaded, 4},
		"at least 2":                    {10, 101 * ms, overloaded, 2},
		"not with 100ms of idle time":   {10, 100 * ms, overloaded, 10},
		"not without possible overload": {10, time.Second, badGateway, 10},
	} {
		runFixture(t, name, func(t *testing.T, f *fixture) {
			f.Budget.Reserve = test.reserve
			c, actual := f.beginLowTrafficCall(test.idleTime), 0
			for c.sendAttempts(test.outcome); c.acquire(0) == admission.Admitted && c.elapsed == 0 && actual < 1000; actual++ {
				c.sendAdmitted(test.outcome)
			}
			assert.Equal(t, test.expected, actual)
		})
	}
	runFixture(t, "not with a custom budget", func(t *testing.T, f *fixture) {
		f.Budget.Custom = &mockBudget{balance: 3}
		f.beginLowTrafficCall(time.Second).sendAttempts(overloaded, overloaded, overloaded, overloaded)
		assert.Zero(t, f.getHealth().Credit)
	})
	runFixture(t, "a success refunds only the last token", func(t *testing.T, f *fixture) {
		f.beginLowTrafficCall(time.Second).sendAttempts(overloaded, overloaded, success)
		assert.EqualValues(t, reserve-1, f.getHealth().Credit)
	})
	runFixture(t, "the token of a failed attempt is never refunded", func(t *testing.T, f *fixture) {
		f.beginLowTrafficCall(time.Second).sendAttempts(overloaded, connRefused, success)
		assert.EqualValues(t, reserve-1, f.getHealth().Credit)
	})
	runFixture(t, "idle time starts at the first failure, even if that call has not ended", func(t *testing.T, f *fixture) {
		f.runCall(badGateway)
		time.Sleep(time.Second)
		f.runCall(overloaded, overloaded, success)
		assert.EqualValues(t, reserve-1, f.getHealth().Credit)
	})
	runFixture(t, "the duration of a call is not idle time", func(t *testing.T, f *fixture) {
		c := f.runCall(badGateway)
		time.Sleep(time.Second)
		c.End()
		f.runCall(overloaded, overloaded, success)
		assert.EqualValues(t, reserve, f.getHealth().Credit)
	})
}

func TestLowTrafficCallGetsTokenAtEndOfGracePeriod(t *testing.T) {
	for name, test := range map[string]struct {
		maxWait   time.Duration
		otherCall admission.Outcome // 10s into the wait
		expected  admission.Denial
	}{
		"MaxWait is shorter":     {19 * time.Second, badGateway, admission.NoToken},
		"MaxWait is equal":       {20 * time.Second, badGateway, admission.Admitted},
		"MaxWait is longer":      {30 * time.Second, badGateway, admission.Admitted},
		"another call succeeded": {20 * time.Second, success, admission.NoToken},
	} {
		runFixture(t, name, func(t *testing.T, f *fixture) {
			f.Backoff.MaxWait = test.maxWait
			other, c := f.beginCall(), f.beginLowTrafficCall(time.Second)
			withdraw, _ := c.HedgeFuncs()
			for range reserve / 2 { // refills cannot restore the share within maxWait
				withdraw(t.Context())
			}
			c.sendAttempts(overloaded)
			time.AfterFunc(10*time.Second, func() { other.sendAdmitted(test.otherCall) })
			c.assertAcquire(0, test.expected, test.maxWait)
		})
	}
}
