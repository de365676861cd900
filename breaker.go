package httpretry

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/backoff"
)

const (
	defaultFailureThreshold = 10
	defaultMaxWaiters       = 1 << 16
)

// A Breaker is a circuit breaker. It opens when every attempt to a destination
// fails, and then admits only probes until one succeeds. It blocks only requests
// whose method and path resemble those that failed.
//
// During the first 20s of an outage, the grace period, blocked calls wait in a
// queue. After that, new calls fail fast with [ErrCircuitOpen] unless they have a
// [Policy.MaxWait]. A caller with no concurrent calls waits to be the probe instead.
//
// Create one to change its settings, or to share it between Transports. The zero
// value is ready to use. It must not be copied or modified after first use.
// To set it in a file, see [Breaker.UnmarshalJSON].
type Breaker struct {
	// Failures is the number of consecutive failures that opens the breaker. They
	// must also span 10s if the destination has recently mixed many failures with
	// its successes. Zero means 10, and also requires 10s if all failures are 500s,
	// which the requests themselves often cause.
	Failures int

	// QuietFailures is the threshold for low traffic: this many consecutive failures
	// open the breaker if they span 500ms. Expired deadlines of the caller count
	// only toward this threshold. Zero means half of Failures.
	QuietFailures int

	// MaxWait limits how long the breaker blocks one call. It never extends the
	// limits of the call's [Policy]. Zero means no limit, and [Off] means no wait.
	MaxWait time.Duration

	// MaxWaiters is the number of calls that may wait for one destination. Zero means 65,536.
	MaxWaiters int

	// Cooldown selects the classic circuit breaker, without a queue or a grace period.
	// Once open, it rejects every call to the destination immediately with
	// [ErrCircuitOpen] for this long, and then admits one probe. A successful probe
	// closes it, and a failed one starts another cooldown. Failures are remembered
	// for at least this long, and an open breaker for an hour longer. An expired deadline of
	// any length counts as a failure. Zero means the queueing behavior described above.
	Cooldown time.Duration

	breakers admission.Breakers
}

// NoBreaker as [Transport.Breaker] disables the circuit breaker.
var NoBreaker = &Breaker{}

var defaultBreaker Breaker

func (b *Breaker) validate() error {
	return cmp.Or(
		checkNonNegative("Breaker.Failures", b.Failures),
		checkNonNegative("Breaker.QuietFailures", b.QuietFailures),
		checkNonNegativeOrOff("Breaker.MaxWait", b.MaxWait),
		checkNonNegative("Breaker.MaxWaiters", b.MaxWaiters),
		checkNonNegative("Breaker.Cooldown", b.Cooldown),
	)
}

// config resolves the defaults. b may be nil.
func (b *Breaker) config() (config admission.BreakerConfig) {
	switch b {
	case nil:
		b = &defaultBreaker
	case NoBreaker:
		config.Disabled = true
	default:
		config.Shared = &b.breakers
	}
	config.FailureThreshold, config.DelayOpenOn500 = cmp.Or(b.Failures, defaultFailureThreshold), b.Failures == 0
	config.LowTrafficThreshold = cmp.Or(b.QuietFailures, config.FailureThreshold-config.FailureThreshold/2)
	config.MaxWait, config.MaxWaiters = cmp.Or(b.MaxWait, backoff.NoTimeout), cmp.Or(b.MaxWaiters, defaultMaxWaiters)
	config.Cooldown = b.Cooldown
	return config
}

// ErrCircuitOpen matches, with [errors.Is], the error of a request that was not
// sent because the breaker is open. After a redirect, it describes only the last request.
var ErrCircuitOpen = errors.New("httpretry: circuit open")

// CircuitOpenError is the error that matches [ErrCircuitOpen].
type CircuitOpenError struct {
	Host      string
	Cause     string    // of the destination's last failure, as in [Event]
	NextProbe time.Time // when the breaker next admits a probe
}

func (e *CircuitOpenError) Error() string {
	return fmt.Sprintf("%v: not sent to %q, whose last failure was %s; next probe in %v",
		ErrCircuitOpen, e.Host, e.Cause, max(0, time.Until(e.NextProbe)).Round(time.Millisecond))
}

// Unwrap returns [ErrCircuitOpen].
func (*CircuitOpenError) Unwrap() error { return ErrCircuitOpen }

// RetryableError returns false, so that the AWS SDK does not retry.
func (*CircuitOpenError) RetryableError() bool { return false }
