// Package admission owns all state that calls share, and every wait.
//
// The algorithm is acquire and report, as in the AWS SDK's retry middleware. Before
// each attempt, a call's [Ticket] waits for its backoff, the destination's rate
// limit, the circuit breaker and a retry token. After the attempt, the ticket
// reports the outcome to those mechanisms.
//
// A call without a token polls the budget at random intervals of up to
// maxTokenPollInterval (2s). Unless FailFastDisabled is set, at most maxTokenWaiters (64)
// calls do so for one destination, and a MaxDelay under 5s limits that wait to twice
// MaxDelay beyond the backoff. Under possible overload, a process that is idle for over
// lowTrafficIdleTime (100ms) between calls may use only lowTrafficShare (4%) of the reserve.
//
// Invariants:
//
//   - A destination has state only after a failure or with Config.Pace. It expires after a minute
//     without either, plus any Retry-After, probe interval or cooldown.
//     While no destination has state, a call takes no lock and allocates nothing.
//   - Every wait is bounded by the call's [backoff.State], ends when the request is
//     canceled, and is announced when it starts, with no lock held.
//   - A retry takes a token unless its previous attempt was unsent, throttled or rerouted,
//     or the breaker grants a recovery token.
//   - A call that succeeds gets its tokens back, so that only wasted retries drain the budget.
//     Of those that a low-traffic process took under possible overload, only the last returns.
package admission

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/breaker"
	"github.com/httpretry/httpretry/internal/connhealth"
	"github.com/httpretry/httpretry/internal/header"
	"github.com/httpretry/httpretry/internal/ratelimit"
	"github.com/httpretry/httpretry/internal/tokenbucket"
	"github.com/httpretry/httpretry/internal/ttlmap"
)

// A Controller holds the state of one Transport's destinations. The zero value is ready to use.
type Controller struct {
	destinations ttlmap.Map[destinationState]
	dialer       *connhealth.Dialer // nil unless NewDialFunc was called
}

// Config is the configuration of one call.
type Config struct {
	Key     func(*http.Request) string // names the request's Destination; nil means its origin
	Backoff backoff.Config
	Budget  Budget
	Breaker BreakerConfig
	Pace    bool
}

// BreakerConfig holds the settings of httpretry.Breaker, with every default resolved.
type BreakerConfig struct {
	Shared *Breakers // nil means the Controller's own; must be set if Cooldown is

	FailureThreshold, LowTrafficThreshold int
	MaxWait, Cooldown                     time.Duration
	MaxWaiters                            int
	DelayOpenOn500                        bool
	// Disabled keeps the breaker closed. It still records whether other calls succeed.
	Disabled bool
}

// Breakers holds circuit breakers that several Controllers share. The zero value is ready to use.
type Breakers struct {
	byDestination ttlmap.Map[breaker.Breaker]
}

type destinationState struct {
	breaker          breaker.Breaker // unused if BreakerConfig.Shared is set
	tokenWaiterCount atomic.Int32
	limiters         ttlmap.Map[ratelimit.Limiter] // by credential
	conns            connhealth.Tracker
	idle             tokenbucket.IdleTracker
}

// findLimiter returns the rate limiter of req's credential, or nil. s may be nil.
func (s *destinationState) findLimiter(req *http.Request) *ratelimit.Limiter {
	if s == nil || s.limiters.IsEmpty() {
		return nil
	}
	return s.limiters.Get(header.HashCredential(req.Header))
}

// lookUp returns the state and the breaker of d, either of which may be nil.
// It takes a lock, to check for expiry, only if d has recent failures.
func (c *Controller) lookUp(d Destination, shared *Breakers) (state *destinationState, b *breaker.Breaker) {
	state = c.destinations.Peek(d.hash)
	if state != nil && !state.breaker.IsHealthy() {
		state = c.destinations.Get(d.hash)
	}
	switch {
	case shared != nil:
		b = shared.byDestination.Peek(d.hash)
		if !b.IsHealthy() {
			b = shared.byDestination.Get(d.hash)
		}
	case state != nil:
		b = &state.breaker
	}
	return state, b
}

// IsUntracked reports whether req's destination has no state in c or in buckets. Its
// attempt then has nothing to wait for, and its success has nothing to report.
func (c *Controller) IsUntracked(req *http.Request, key func(*http.Request) string, buckets *Buckets) bool {
	if c.destinations.IsEmpty() && buckets.byDestination.IsEmpty() {
		return true
	}
	hash := newDestination(req, key).hash
	return c.destinations.Peek(hash) == nil && buckets.byDestination.Peek(hash) == nil
}

// NewDialFunc returns a dial function that avoids the addresses at which
// c's attempts fail. It must be called before c is used.
func (c *Controller) NewDialFunc(dialer net.Dialer) func(ctx context.Context, network, addr string) (net.Conn, error) {
	c.dialer = &connhealth.Dialer{Net: dialer}
	return c.dialer.DialContext
}

// Health has the fields of httpretry.Health.
type Health struct {
	Open        bool
	Cause       string
	NextProbe   time.Time
	Waiting     int
	Credit      float64
	RateLimited int
	Pace        float64
}

// Health returns the state of req's destination, and changes nothing.
func (c *Controller) Health(req *http.Request, config *Config) Health {
	destination := newDestination(req, config.Key)
	state, b := c.lookUp(destination, config.Breaker.Shared)
	status := b.Status(breaker.Request{})
	health := Health{Open: status.Open, Cause: status.Cause, NextProbe: status.NextProbe, Waiting: status.WaiterCount}
	health.Credit = config.Budget.Balance(req.Context(), destination)
	if limiter := state.findLimiter(req); limiter != nil {
		health.RateLimited, health.Pace = limiter.Status()
	}
	return health
}
