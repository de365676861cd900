package breaker

import (
	"time"

	"github.com/httpretry/httpretry/internal/waitqueue"
)

// A cooldown is the state of an open breaker with Settings.Cooldown.
type cooldown struct {
	duration       time.Duration
	end            time.Time
	halfOpen       bool   // a probe has been admitted, and has not completed
	sequenceBefore uint64 // of the last attempt sent before the first incomplete probe
}

func (b *Breaker) isCoolingDown() bool { return b.open && b.cooldown.duration > 0 }

// admitProbe admits one call after the cooldown ends. It also starts the next
// cooldown, so that a probe that never completes cannot keep the breaker open forever.
func (c *cooldown) admitProbe(now time.Time, lastSequence uint64) waitqueue.Result {
	if now.Before(c.end) {
		return waitqueue.Full
	}
	if !c.halfOpen { // otherwise the earlier probe is slower than the cooldown, and may still succeed
		c.halfOpen, c.sequenceBefore = true, lastSequence
	}
	c.end = now.Add(c.duration)
	return waitqueue.Released
}

func (c *cooldown) isProbe(sequence uint64) bool { return c.halfOpen && sequence > c.sequenceBefore }

// recordProbeFailure restarts the cooldown. If the probe was inconclusive, such as
// a 429 or a cancellation, the next call is admitted as another probe.
func (c *cooldown) recordProbeFailure(now time.Time, isConclusive bool) {
	c.halfOpen, c.end = false, now
	if isConclusive {
		c.end = now.Add(c.duration)
	}
}

// isFailure reports whether o counts as a failure under s. With a cooldown, so does a deadline
// later than maxDeadlineLatency: otherwise a host that never responds could not open the breaker.
func (s *Settings) isFailure(o Outcome) bool {
	if s.Cooldown > 0 && o.Class == DeadlineExceeded {
		return o.usedCallTimeout()
	}
	return o.CountsAsFailure()
}
