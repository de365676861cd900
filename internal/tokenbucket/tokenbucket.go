// Package tokenbucket implements a retry budget, as in Finagle and gRPC: a token
// bucket into which calls deposit, and from which each retry withdraws one token.
//
// A bucket starts with its reserve (50 by default). Deposits (0.1 per call by
// default) raise the balance up to capacityFactor (10) times the reserve. Time adds
// one token per refillInterval (10s), up to the reserve.
//
// A low-traffic process may be one of a fleet whose combined reserves would overload
// the server. [IdleTracker] detects such a process, and [Bucket.WithdrawShare] limits
// it to a part of the reserve.
//
// Invariants:
//
//   - Successful withdrawals never exceed the reserve plus deposits plus refills.
//   - The balance is never negative, so time alone restores the reserve within
//     refillInterval per token.
//   - Deposits take no lock, and are ignored before the first withdrawal.
package tokenbucket

import (
	"math"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// refillInterval is the time in which one token is refilled. With a shorter one, a
	// fleet of low-traffic clients could add 50% to a server's load indefinitely.
	refillInterval = 10 * time.Second
	// capacityFactor is the maximum balance, as a multiple of the reserve.
	capacityFactor = 10

	epsilon = 1e-9 // tolerance for float64 rounding error
)

// A Bucket holds one destination's retry tokens. Until the first withdrawal its
// balance is the reserve, as is that of a nil Bucket.
type Bucket struct {
	initialized atomic.Bool
	balance     atomic.Uint64 // the bits of a float64

	mu          sync.Mutex // serializes withdrawals and refills
	refilledAt  time.Time
	withdrawnAt time.Time
}

// Deposit adds amount tokens, up to capacityFactor times reserve.
func (b *Bucket) Deposit(amount, reserve float64) {
	if b != nil && b.initialized.Load() {
		b.addTokens(amount, capacityFactor*reserve)
	}
}

// Withdraw removes one token, and reports whether one was available.
func (b *Bucket) Withdraw(reserve float64) bool { return b.WithdrawShare(reserve, reserve, 0) }

// WithdrawShare is Withdraw for a process that may use only share tokens of reserve.
// If idleTime is at least refillInterval, it may also withdraw one token per
// refillInterval, so that an earlier burst does not block its retries for minutes.
func (b *Bucket) WithdrawShare(share, reserve float64, idleTime time.Duration) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refill(reserve)
	floor := max(0, reserve-share)
	if min(idleTime, time.Since(b.withdrawnAt)) >= refillInterval {
		floor = 0
	}
	if b.loadBalance() < floor+1-epsilon {
		return false
	}
	b.addTokens(-1, math.Inf(1))
	b.withdrawnAt = time.Now()
	return true
}

// Balance returns the number of available tokens.
func (b *Bucket) Balance(reserve float64) float64 {
	if b == nil || !b.initialized.Load() {
		return reserve
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refill(reserve)
	return max(0, b.loadBalance()) // epsilon allows a tiny negative balance
}

func (b *Bucket) loadBalance() float64 { return math.Float64frombits(b.balance.Load()) }

// addTokens adds amount to the balance, but does not raise it above ceiling.
func (b *Bucket) addTokens(amount, ceiling float64) {
	for {
		old := b.balance.Load()
		balance := math.Float64frombits(old)
		if balance >= ceiling || b.balance.CompareAndSwap(old, math.Float64bits(min(balance+amount, ceiling))) {
			return
		}
	}
}

// refill initializes the balance to reserve, or adds the tokens accrued since refilledAt.
func (b *Bucket) refill(reserve float64) {
	now, amount := time.Now(), reserve
	if b.initialized.Load() {
		amount = float64(now.Sub(b.refilledAt)) / float64(refillInterval)
	}
	b.addTokens(amount, reserve)
	b.initialized.Store(true)
	b.refilledAt = now
}
