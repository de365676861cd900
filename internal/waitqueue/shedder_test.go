package waitqueue_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/waitqueue"
)

func TestShedderLimitsRejectionRate(t *testing.T) {
	now := time.Now()
	s := waitqueue.Shedder{FailingSince: now}
	for range 10 {
		s.RecordArrival(now)
	}
	now = now.Add(waitqueue.OutageGracePeriod)
	assert.True(t, s.IsAfterGracePeriod(now) && !s.IsAfterGracePeriod(now.Add(-1)))
	s.RecordArrival(now) // after the grace period, so not counted
	var delays []float64
	for range 17 {
		delays = append(delays, max(0, s.ScheduleRejection(now).Sub(now).Seconds()))
	}
	assert.Equal(t, []float64{0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 10, 10}, delays)
}
