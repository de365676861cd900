package tokenbucket_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/tokenbucket"
)

func TestIdleTimeEstimate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tracker tokenbucket.IdleTracker
		tracker.RecordCallStart()
		assert.Zero(t, tracker.IdleTime(), "the first call has no idle time")
		time.Sleep(time.Minute)
		tracker.RecordCallEnd()
		time.Sleep(time.Second)
		tracker.RecordCallStart()
		assert.Equal(t, time.Second, tracker.IdleTime())
		time.Sleep(10 * time.Millisecond)
		tracker.RecordCallStart()
		assert.Equal(t, 500*time.Millisecond, tracker.IdleTime())
		tracker.RecordCallStart()
		assert.Zero(t, tracker.IdleTime(), "back-to-back calls reset the estimate")
	})
}
