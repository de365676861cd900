package tokenbucket

import (
	"sync/atomic"
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
)

// An IdleTracker estimates the idle time between a process's calls to one destination,
// so that limits can scale with its traffic. The zero value has recorded no call.
type IdleTracker struct {
	activeAt atomic.Int64 // timeutil.Monotonic at the last start or end of a call
	idleTime atomic.Int64
}

// minIdleTime is the idle time below which calls count as a loop or a busy service.
const minIdleTime = 2 * time.Millisecond

// RecordCallStart records the start of a call, and updates the estimate.
func (t *IdleTracker) RecordCallStart() {
	idleTime := t.recordActivity()
	switch {
	case idleTime >= minIdleTime: // one short sample may be an outlier, so the estimate at most halves
		t.idleTime.Store(int64(max(idleTime, t.IdleTime()/2)))
	case t.IdleTime() != 0:
		t.idleTime.Store(0)
	}
}

// RecordCallEnd records the end of a call, or the destination's first failure.
func (t *IdleTracker) RecordCallEnd() { t.recordActivity() }

// recordActivity updates activeAt, and returns the time since its previous value. It
// skips updates below minIdleTime/10, to avoid cache-line contention in a busy service.
func (t *IdleTracker) recordActivity() time.Duration {
	now, last := timeutil.Monotonic(), time.Duration(t.activeAt.Load())
	if last == 0 {
		t.activeAt.Store(int64(now))
		return 0
	}
	if now-last > minIdleTime/10 {
		t.activeAt.Store(int64(now))
	}
	return now - last
}

// IdleTime returns the estimated idle time before a call.
func (t *IdleTracker) IdleTime() time.Duration { return time.Duration(t.idleTime.Load()) }
