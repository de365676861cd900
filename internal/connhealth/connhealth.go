// Package connhealth implements passive health checking of connections and IP addresses,
// similar to Envoy's outlier detection.
//
// A connection is retired after 2 consecutive failures. The idle pool is considered stale
// when a connection fails that has been idle since before an earlier failure. An ejected
// address is skipped for a minute, unless no other address connects within 100ms.
//
// Invariant: ejection changes only the order of dials, so it never makes a reachable host
// unreachable.
package connhealth

import (
	"sync/atomic"
	"time"
)

// A Tracker records the connection failures of one destination. The zero value is healthy.
type Tracker struct {
	consecutiveFailures atomic.Int32
	lastLostAt          atomic.Pointer[time.Time] // send time of the last attempt that lost its connection
}

// IsFailing reports whether the last attempt failed.
func (t *Tracker) IsFailing() bool { return t.consecutiveFailures.Load() > 0 }

// ShouldRetireConn reports whether the next attempt should close its connection, and if so
// resets the count. It is true after 2 consecutive failures: the pool of net/http is LIFO,
// so the next attempt gets the connection that failed last.
func (t *Tracker) ShouldRetireConn() bool {
	n := t.consecutiveFailures.Load()
	return n >= 2 && t.consecutiveFailures.CompareAndSwap(n, 0)
}

// RecordSuccess resets the count of consecutive failures.
func (t *Tracker) RecordSuccess() {
	if t.IsFailing() {
		t.consecutiveFailures.Store(0)
	}
}

// RecordFailure counts a failure, and reports whether the previous attempt also failed.
func (t *Tracker) RecordFailure() (isConsecutive bool) { return t.consecutiveFailures.Add(1) > 1 }

// RecordLostConn records an attempt sent at sentAt that failed on a connection idle since
// idleSince (zero if unknown). It reports whether the other idle connections are probably
// stale, as after a NAT timeout or a DNS change: this connection has been idle since
// before the previous failure.
func (t *Tracker) RecordLostConn(sentAt, idleSince time.Time) (poolIsStale bool) {
	last := t.lastLostAt.Swap(&sentAt)
	return last != nil && !idleSince.IsZero() && idleSince.Before(*last)
}
