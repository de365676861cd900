package breaker

import (
	"sync/atomic"
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
)

const (
	// successResolution is the minimum interval between samples, which limits contention in a busy service.
	successResolution = 200 * time.Microsecond
	// minBaselineSamples is the number of samples before their minimum latency is trusted as the baseline.
	minBaselineSamples = 3
)

// successSamples describes the successful attempts since the destination's first failure.
// It has no lock: a lost update only skips a sample.
type successSamples struct {
	count                   atomic.Int64
	sampledAt, lastSentAt   atomic.Int64 // the latest completion and send times, by timeutil.Monotonic
	lastLatency, minLatency atomic.Int64
}

// ObserveSuccess records an attempt of class Healthy that was sent at sentAt, by
// timeutil.Monotonic. Unlike RecordSuccess, it is also needed while b is healthy. b may be nil.
func (b *Breaker) ObserveSuccess(sentAt time.Duration) {
	if b == nil {
		return
	}
	s, now := &b.successes, timeutil.Monotonic()
	isFirst, latency := s.count.Load() == 0, int64(now-sentAt)
	if !isFirst && (now-time.Duration(s.sampledAt.Load())).Abs() < successResolution {
		return
	}
	if isFirst || latency < s.minLatency.Load() {
		s.minLatency.Store(latency)
	}
	if !s.hasOneAfter(sentAt) {
		s.lastSentAt.Store(int64(sentAt))
	}
	s.lastLatency.Store(latency)
	s.sampledAt.Store(int64(now))
	s.count.Add(1)
}

// HasSucceededWithin reports whether an attempt that was sent within the last duration has succeeded.
func (b *Breaker) HasSucceededWithin(duration time.Duration) bool {
	return b.successes.hasOneAfter(timeutil.Monotonic() - duration)
}

func (s *successSamples) hasOneAfter(sentAt time.Duration) bool {
	return s.count.Load() > 0 && time.Duration(s.lastSentAt.Load()) > sentAt
}

// hasQueueDelayBelow reports whether the latest success exceeded the baseline
// latency by less than limit. As in TCP Vegas, the baseline is the minimum.
func (s *successSamples) hasQueueDelayBelow(limit time.Duration) bool {
	count, delay := s.count.Load(), s.lastLatency.Load()
	if count >= minBaselineSamples {
		delay -= s.minLatency.Load()
	}
	return count > 0 && time.Duration(delay) < limit
}
