package backoff

import "time"

// A Kind classifies a retryable outcome, and selects the limits that apply to it.
type Kind uint8

// The kinds of retryable outcome.
const (
	Transient   Kind = iota // any failure other than those below
	ServerError             // status 500
	Throttled               // status 429
	InProgress              // the server is processing an earlier attempt with the same idempotency key
	StaleConn               // the pooled connection had been closed while idle
	Rerouted                // the next attempt goes to an untried healthy replica, or probes one
)

// A Failure is an attempt with a retryable outcome.
type Failure struct {
	Kind       Kind
	RetryAfter time.Duration
	Latency    time.Duration
	TimedOut   bool // Latency is that of a timeout, and does not predict a response's
	// MayBeOverload is set for a 503, a 504 and a response timeout.
	MayBeOverload bool
}

// An Observation is the state of the destination when a [Failure] was reported.
type Observation struct {
	Responded        bool   // the failure is a response from a healthy server, such as a status in AlsoRetry
	BreakerBlocks    bool   // the breaker is open for this call
	AfterGracePeriod bool   // the call started after the outage grace period
	SuccessCount     uint64 // changes whenever an attempt of any call succeeds
}

// A history counts the retryable outcomes of a call.
type history struct {
	retryableCount   int
	throttleCount    int
	failureCount     int // excludes Throttled, StaleConn and Rerouted
	serverErrorCount int // included in failureCount
	isolatedCount    int // failures since the breaker last blocked the call; earlier ones belong to the outage

	baselineSuccessCount uint64 // Observation.SuccessCount at the first failure, or when the breaker last blocked the call
	hasBaseline          bool
	othersSucceed        bool
}

func (h *history) add(kind Kind, o Observation) {
	h.retryableCount++
	switch kind {
	case Throttled:
		h.throttleCount++
		return
	case StaleConn, Rerouted:
		return
	case ServerError:
		h.serverErrorCount++
	}
	h.failureCount++
	h.isolatedCount++
	if o.BreakerBlocks {
		h.isolatedCount = 0
	}
	if o.Responded {
		h.othersSucceed = true
		return
	}
	if o.BreakerBlocks || !h.hasBaseline {
		h.baselineSuccessCount, h.hasBaseline = o.SuccessCount, true
	}
	h.othersSucceed = o.SuccessCount != h.baselineSuccessCount
}

func (h *history) exhausts(l *Limits, kind Kind) bool {
	switch {
	case h.retryableCount >= l.maxAttempts, kind == ServerError && h.serverErrorCount >= l.maxServerErrors:
		return true
	case kind == Rerouted:
		return false
	case kind == Throttled:
		return h.throttleCount >= l.maxThrottles
	}
	return h.failureCount >= l.maxFailures || h.othersSucceed && h.isolatedCount >= l.maxIsolatedFailures && kind != InProgress
}
