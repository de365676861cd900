package connhealth_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/connhealth"
)

func TestShouldRetireConnAfterTwoFailures(t *testing.T) {
	var tracker connhealth.Tracker
	assert.False(t, tracker.RecordFailure())
	tracker.RecordSuccess()
	assert.False(t, tracker.RecordFailure())
	assert.False(t, tracker.ShouldRetireConn(), "a single failure")
	assert.True(t, tracker.RecordFailure())
	assert.True(t, tracker.ShouldRetireConn())
	assert.False(t, tracker.ShouldRetireConn(), "the count was reset")
}

func TestRecordLostConnDetectsStalePool(t *testing.T) {
	var tracker connhealth.Tracker
	now := time.Now()
	assert.False(t, tracker.RecordLostConn(now, now.Add(-time.Hour)), "the first lost connection")
	assert.False(t, tracker.RecordLostConn(now, time.Time{}), "a new connection")
	assert.False(t, tracker.RecordLostConn(now, now.Add(time.Second)), "a connection used after the previous failure")
	assert.True(t, tracker.RecordLostConn(now, now.Add(-time.Second)))
}
