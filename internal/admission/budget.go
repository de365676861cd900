package admission

import (
	"context"
	"time"

	"github.com/httpretry/httpretry/internal/tokenbucket"
	"github.com/httpretry/httpretry/internal/ttlmap"
)

// Each process of a fleet has its own reserve, so a low-traffic process may use only
// a share of it against a server that may be overloaded. A process has low traffic
// if it is idle between calls, which a loop or a busy service is not.
const (
	lowTrafficIdleTime   = 100 * time.Millisecond
	lowTrafficShare      = 0.04
	minLowTrafficReserve = 2
)

// Buckets holds a token bucket for each destination. The zero value is ready to use.
type Buckets struct {
	byDestination ttlmap.Map[tokenbucket.Bucket]
}

// A CustomBudget is an httpretry.Budget other than a LocalBudget.
type CustomBudget interface {
	Deposit(Destination)
	Withdraw(context.Context, Destination) bool
	Refund(Destination)
	Balance(context.Context, Destination) float64
}

// A Budget is the retry budget of a call: Custom if that is set, and otherwise Buckets.
type Budget struct {
	Custom CustomBudget

	Buckets        *Buckets
	Ratio, Reserve float64
	Strict         bool
}

// Deposit adds the share of one call.
func (b *Budget) Deposit(d Destination) {
	if b.Custom != nil {
		b.Custom.Deposit(d)
		return
	}
	b.Buckets.byDestination.Peek(d.hash).Deposit(b.Ratio, b.Reserve)
}

// Withdraw takes one token, and reports whether there was one.
func (b *Budget) Withdraw(ctx context.Context, d Destination) bool {
	if b.Custom != nil {
		return b.Custom.Withdraw(ctx, d)
	}
	return b.touchBucket(d).Withdraw(b.Reserve)
}

// Refund returns one token.
func (b *Budget) Refund(d Destination) {
	switch {
	case b.Custom != nil:
		b.Custom.Refund(d)
	case !b.Strict:
		b.Buckets.byDestination.Peek(d.hash).Deposit(1, b.Reserve)
	}
}

// Balance returns the number of tokens.
func (b *Budget) Balance(ctx context.Context, d Destination) float64 {
	if b.Custom != nil {
		return b.Custom.Balance(ctx, d)
	}
	return b.Buckets.byDestination.Get(d.hash).Balance(b.Reserve)
}

// needsDeposits reports false while every destination has exactly its reserve.
func (b *Budget) needsDeposits() bool { return b.Custom != nil || !b.Buckets.byDestination.IsEmpty() }

// touchBucket returns d's bucket and renews its TTL. Custom must be nil.
func (b *Budget) touchBucket(d Destination) *tokenbucket.Bucket {
	return b.Buckets.byDestination.Touch(d.hash, 0)
}

// withdrawLowTraffic is Withdraw for a process that is idle for idleTime between calls.
func (b *Budget) withdrawLowTraffic(ctx context.Context, d Destination, idleTime time.Duration) bool {
	if b.Custom != nil {
		return b.Custom.Withdraw(ctx, d)
	}
	return b.touchBucket(d).WithdrawShare(max(minLowTrafficReserve, b.Reserve*lowTrafficShare), b.Reserve, idleTime)
}
