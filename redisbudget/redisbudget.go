// Package redisbudget is a retry budget that a fleet of processes shares
// through Redis.
//
// It is for many low-traffic replicas. With one budget per process, each would
// spend its own reserve in an outage.
//
// Each destination has a token bucket in a Redis hash, which a Lua script updates
// atomically. A withdrawal is one command. Deposits and refunds are batched, and
// flushed in the background at most once a second. A key expires one minute
// after the last attempted withdrawal.
//
// A call that needs no retry never waits for Redis, and a Redis error fails no
// call. While Redis is slow or unavailable, each process falls back to its local
// budget, and probes Redis at most once a second until it recovers.
package redisbudget

import (
	"cmp"
	"context"
	"crypto/fips140"
	"crypto/sha256"
	_ "embed"
	"encoding/hex"
	"errors"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/httpretry/httpretry"
)

// These match [httpretry.LocalBudget], as TestBalanceMatchesLocalBudget verifies.
const (
	defaultRatio       = 0.1
	defaultReserve     = 50
	capacityMultiplier = 10
	refillInterval     = 10 * time.Second
	keyTTL             = time.Minute
)

const (
	maxTokens       = 1e15 // keeps script arguments finite and within int64
	maxDestinations = 10_000
	maxCallerWait   = 50 * time.Millisecond  // also limited to 10% of the time to the caller's deadline
	commandTimeout  = 250 * time.Millisecond // a slower command starts the fallback
	probeInterval   = time.Second            // between commands during the fallback
	flushInterval   = time.Second            // minimum time between one destination's flushes
	denialCacheTTL  = 100 * time.Millisecond // how long Spend reuses a denial from Redis
)

//go:embed budget.lua
var scriptSource string

// newScript lets Redis compute the script's SHA-1 digest if this process must not,
// under GODEBUG=fips140=only. Only then is SCRIPT LOAD needed, which an ACL may
// deny and which contacts every node of a cluster.
func newScript() *redis.Script {
	if fips140.Enforced() {
		return redis.NewScriptServerSHA(scriptSource)
	}
	return redis.NewScript(scriptSource)
}

// Budget is an [httpretry.Budget] stored in Redis. Set its fields before first
// use, to the same values on every replica. It does not need to be closed.
type Budget struct {
	// LocalBudget supplies Ratio, Reserve and Strict, and is the fallback. It
	// decides one retry if Redis has not responded within 50ms, or 10% of the time
	// to the call's deadline, and all retries after an error or a 250ms timeout.
	httpretry.LocalBudget

	// Prefix is the key prefix, which a hash of the destination follows. [New]
	// sets it to "httpretry:".
	Prefix string

	// OnFallback, if set, is called with the cause when the fallback starts,
	// and with nil when Redis recovers. It may run on any goroutine.
	OnFallback func(error)

	client redis.UniversalClient
	script *redis.Script

	mu          sync.Mutex
	states      map[httpretry.Destination]*destinationState
	nextProbeAt time.Time // zero while Redis is healthy
}

// New returns a budget for [httpretry.Policy.Budget]. It does not contact Redis.
// It panics if client is nil.
func New(client redis.UniversalClient) *Budget {
	if client == nil {
		panic("redisbudget: New: client is nil; must be a Redis client")
	}
	return &Budget{Prefix: "httpretry:", client: client, script: newScript(), states: map[httpretry.Destination]*destinationState{}}
}

// Earn implements [httpretry.Budget]. Deposits are sent to Redis in batches.
func (b *Budget) Earn(d httpretry.Destination) {
	b.LocalBudget.Earn(d)
	b.addToBatch(d, cmp.Or(b.Ratio, defaultRatio), 0)
}

// Refund implements [httpretry.Budget]. Refunds are batched with the deposits.
func (b *Budget) Refund(d httpretry.Destination) {
	if b.LocalBudget.Refund(d); !b.Strict {
		b.addToBatch(d, 0, 1)
	}
}

// Spend implements [httpretry.Budget], with one atomic script.
func (b *Budget) Spend(ctx context.Context, d httpretry.Destination) bool {
	if b.isDenialCached(d) {
		return false
	}
	balance, ok := b.queryBalance(ctx, d, true)
	if ok && balance < 1 {
		b.cacheDenial(d)
		return false
	}
	// Withdraw locally too, so that a fallback does not start with a full reserve.
	return b.LocalBudget.Spend(ctx, d) || ok
}

// Credit implements [httpretry.Budget].
func (b *Budget) Credit(ctx context.Context, d httpretry.Destination) float64 {
	if balance, ok := b.queryBalance(ctx, d, false); ok {
		return balance
	}
	return b.LocalBudget.Credit(ctx, d)
}

// queryBalance returns d's balance before the optional withdrawal. ok is false
// if Redis is unavailable or does not respond within maxCallerWait.
func (b *Budget) queryBalance(ctx context.Context, d httpretry.Destination, withdraw bool) (balance float64, ok bool) {
	result := b.startScript(d, withdraw)
	if result == nil {
		return 0, false
	}
	timeout := maxCallerWait
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/10)
	}
	timer := time.NewTimer(timeout)
	defer timer.Stop()
	select {
	case balance, ok = <-result:
	case <-timer.C:
	case <-ctx.Done():
	}
	return balance, ok
}

// startScript runs the script with d's batch on a new goroutine, so that its
// result is recorded even if the caller stops waiting. The channel receives the
// balance, or is closed after an error. During the fallback the channel is nil,
// and the command, if admitted, is a probe that withdraws nothing.
func (b *Budget) startScript(d httpretry.Destination, withdraw bool) <-chan float64 {
	admitted, isProbe := b.admitCommand()
	if !admitted {
		return nil
	}
	digest, batch, reserve := sha256.Sum256([]byte(d.String())), b.takeBatch(d), min(float64(cmp.Or(b.Reserve, defaultReserve)), maxTokens)
	deposit := min(batch.deposit, maxTokens)
	keys := []string{b.Prefix + hex.EncodeToString(digest[:16])}
	result := make(chan float64, 1)
	go func() {
		defer close(result)
		ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
		defer cancel()
		// By default go-redis ignores a context's deadline once it is connected.
		stopTimeout := context.AfterFunc(ctx, func() { b.recordResult(context.DeadlineExceeded, isProbe) })
		thousandths, err := b.script.Run(ctx, b.client, keys, withdraw && !isProbe, isProbe, deposit, batch.getAge().Milliseconds(), batch.refundCount,
			reserve, capacityMultiplier*reserve, refillInterval.Milliseconds(), keyTTL.Milliseconds()).Int64()
		if err == nil {
			result <- float64(thousandths) / 1000
		}
		// A scheduled flush may run after the program has closed the client; ignore that error.
		if stopTimeout() && (withdraw || !errors.Is(err, redis.ErrClosed)) {
			b.recordResult(err, isProbe)
		}
	}()
	if isProbe {
		return nil
	}
	return result
}

// admitCommand admits every command while Redis is healthy, and one probe per
// probeInterval during the fallback.
func (b *Budget) admitCommand() (admitted, isProbe bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	admitted, isProbe = !now.Before(b.nextProbeAt), !b.nextProbeAt.IsZero()
	if admitted && isProbe {
		b.nextProbeAt = now.Add(probeInterval)
	}
	return admitted, isProbe
}

// recordResult starts or ends the fallback. Only a successful probe ends it,
// because only a probe always performs a write.
func (b *Budget) recordResult(err error, isProbe bool) {
	if err == nil && !isProbe {
		return
	}
	b.mu.Lock()
	changed := b.nextProbeAt.IsZero() != (err == nil)
	b.nextProbeAt = time.Time{}
	if err != nil {
		b.nextProbeAt = time.Now().Add(probeInterval)
	}
	b.mu.Unlock()
	if changed && b.OnFallback != nil {
		b.OnFallback(err)
	}
}
