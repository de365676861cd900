// Package ttlmap implements a bounded concurrent map whose entries expire [TTL]
// (1 minute) after their last [Map.Touch]. It holds per-destination failure state.
//
// A timer deletes expired entries once per TTL. An insertion into a map with
// [MaxEntries] (10,000) entries first evicts the quarter that expires earliest.
//
// Invariants:
//
//   - A map never holds more than MaxEntries entries.
//   - Touch never shortens an entry's lifetime, or moves a live value.
//   - [Map.Peek] and [Map.IsEmpty] take no lock.
//   - A sweep that leaves the map empty schedules no further timer.
package ttlmap

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
)

const (
	// TTL is the lifetime of an entry after its last Touch.
	TTL = time.Minute
	// MaxEntries is the capacity of a Map.
	MaxEntries = 10_000
)

// A Map maps a hash to a V, which must do its own locking. The zero value is empty.
type Map[V any] struct {
	entries sync.Map // of *entry[V]
	count   atomic.Int32

	mu      sync.Mutex // guards insertions, deletions and the entries' timestamps
	sweepAt time.Time
}

type entry[V any] struct {
	key                  uint64
	touchedAt, expiresAt time.Time
	value                V
}

// isLive reports whether e exists and has not expired. An entry touched after now has
// expired: the clock moves backwards when a test enters a new synctest bubble.
func (e *entry[V]) isLive(now time.Time) bool {
	return e != nil && now.Before(e.expiresAt) && !now.Before(e.touchedAt)
}

func (m *Map[V]) loadEntry(key uint64) *entry[V] {
	found, _ := m.entries.Load(key)
	e, _ := found.(*entry[V])
	return e
}

// IsEmpty reports whether the map has no entries, live or expired.
func (m *Map[V]) IsEmpty() bool { return m.count.Load() == 0 }

// Peek returns key's value, or nil. It takes no lock, and the value may have expired.
func (m *Map[V]) Peek(key uint64) *V {
	e := m.loadEntry(key)
	if e == nil {
		return nil
	}
	return &e.value
}

// Get returns key's value, or nil if there is none or it has expired.
func (m *Map[V]) Get(key uint64) *V {
	m.mu.Lock()
	defer m.mu.Unlock()
	e := m.loadEntry(key)
	if !e.isLive(time.Now()) {
		return nil
	}
	return &e.value
}

// Touch returns key's value, creating it if it is missing or expired, and keeps it
// for at least TTL plus extraTTL.
func (m *Map[V]) Touch(key uint64, extraTTL time.Duration) *V {
	m.mu.Lock()
	defer m.mu.Unlock()
	now, e := time.Now(), m.loadEntry(key)
	if !e.isLive(now) {
		e = m.addEntry(key, now)
	}
	e.touchedAt, e.expiresAt = now, timeutil.Max(e.expiresAt, now.Add(TTL).Add(extraTTL))
	return &e.value
}

func (m *Map[V]) addEntry(key uint64, now time.Time) *entry[V] {
	if m.count.Load() >= MaxEntries {
		m.sweep(now, MaxEntries-MaxEntries/4)
	}
	e := &entry[V]{key: key}
	_, replaced := m.entries.Swap(key, e)
	if !replaced {
		m.count.Add(1)
	}
	m.scheduleSweep(now)
	return e
}

func (m *Map[V]) scheduleSweep(now time.Time) {
	if wait := m.sweepAt.Sub(now); wait > 0 && wait <= TTL {
		return
	}
	m.sweepAt = now.Add(TTL)
	time.AfterFunc(TTL, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		now := time.Now()
		m.sweep(now, MaxEntries)
		if !m.IsEmpty() {
			m.scheduleSweep(now)
		}
	})
}

// sweep leaves at most maxCount entries, all of them live.
func (m *Map[V]) sweep(now time.Time, maxCount int) {
	var entries []*entry[V]
	for _, e := range m.entries.Range {
		entries = append(entries, e.(*entry[V]))
	}
	slices.SortFunc(entries, func(a, b *entry[V]) int { return b.expiresAt.Compare(a.expiresAt) })
	for i, e := range entries {
		if i >= maxCount || !e.isLive(now) {
			m.entries.Delete(e.key)
			m.count.Add(-1)
		}
	}
}
