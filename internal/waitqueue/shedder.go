package waitqueue

import (
	"time"

	"github.com/httpretry/httpretry/internal/timeutil"
)

// OutageGracePeriod is the duration of an outage after which new calls are rejected.
const OutageGracePeriod = 20 * time.Second

const (
	rejectionBurst    = 5 * time.Second       // bucket capacity, as a duration of rejections; at least one rejection
	maxRejectionDelay = OutageGracePeriod / 2 // the longest delay before a rejection
)

// A Shedder schedules the rejection of calls that start after the grace period.
// It is a leaky bucket whose rate is twice the arrival rate during the grace
// period. An open-loop service therefore fails fast, while a worker pool, whose
// arrivals stopped when its workers blocked, does not rapidly fail all its jobs.
type Shedder struct {
	FailingSince time.Time // start of the outage

	arrivalCount int // during the grace period
	lastRejectAt time.Time
}

// IsAfterGracePeriod reports whether startedAt is at least OutageGracePeriod after FailingSince.
func (s *Shedder) IsAfterGracePeriod(startedAt time.Time) bool {
	return startedAt.Sub(s.FailingSince) >= OutageGracePeriod
}

// RecordArrival counts a new call, if now is within the grace period.
func (s *Shedder) RecordArrival(now time.Time) {
	if !s.IsAfterGracePeriod(now) {
		s.arrivalCount++
	}
}

// ScheduleRejection reserves the next rejection, and returns its time.
func (s *Shedder) ScheduleRejection(now time.Time) time.Time {
	interval := OutageGracePeriod / time.Duration(2*max(1, s.arrivalCount))
	s.lastRejectAt = timeutil.Max(s.lastRejectAt, now.Add(-max(rejectionBurst, interval))).Add(interval)
	s.lastRejectAt = timeutil.Min(s.lastRejectAt, now.Add(maxRejectionDelay))
	return s.lastRejectAt
}
