package redisbudget

import (
	"time"

	"github.com/httpretry/httpretry"
)

// A destinationState is this process's local state for one destination. Healthy
// destinations have one too, because another replica may need their deposits.
type destinationState struct {
	batch
	flushScheduled bool
	deniedAt       time.Time
}

// A batch holds the deposits and refunds that have not been sent to Redis.
type batch struct {
	deposit     float64
	refundCount int
	startedAt   time.Time
}

// hasWholeToken tolerates float64 rounding error.
func (b batch) hasWholeToken() bool { return b.deposit+float64(b.refundCount) >= 0.999 }

func (b batch) getAge() time.Duration { return time.Since(b.startedAt) }

// getState returns d's state, and creates it if needed. b.mu must be held.
func (b *Budget) getState(d httpretry.Destination) *destinationState {
	state := b.states[d]
	if state == nil {
		if len(b.states) == maxDestinations {
			clear(b.states) // discards about one flushInterval of deposits
		}
		state = &destinationState{startedAt: time.Now()}
		b.states[d] = state
	}
	return state
}

// addToBatch schedules a background flush once d's batch has a whole token. A
// smaller batch is sent only with the next Spend or Credit, so a low-traffic
// replica sends few commands.
func (b *Budget) addToBatch(d httpretry.Destination, deposit float64, refundCount int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	state := b.getState(d)
	state.deposit += deposit
	state.refundCount += refundCount
	if state.flushScheduled || !state.hasWholeToken() {
		return
	}
	state.flushScheduled = true
	time.AfterFunc(max(flushInterval-state.getAge(), time.Until(b.nextProbeAt)), func() {
		b.mu.Lock()
		needsFlush := state.hasWholeToken() // false if Spend or Credit has sent the batch
		b.mu.Unlock()
		if needsFlush {
			b.startScript(d, false)
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		state.flushScheduled = false
	})
}

// takeBatch returns and resets d's batch. A batch is not restored after an
// error, because Redis may have applied it.
func (b *Budget) takeBatch(d httpretry.Destination) batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	state := b.getState(d)
	taken := state.batch
	state.batch = batch{startedAt: time.Now()}
	return taken
}

// isDenialCached reports whether Redis denied d a token within denialCacheTTL,
// so that an empty bucket does not cost one command per call.
func (b *Budget) isDenialCached(d httpretry.Destination) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return time.Since(b.getState(d).deniedAt) < denialCacheTTL
}

func (b *Budget) cacheDenial(d httpretry.Destination) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.getState(d).deniedAt = time.Now()
}
