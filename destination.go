package httpretry

import (
	"math"
	"net/http"
	"time"

	"github.com/httpretry/httpretry/internal/admission"
)

// A Destination identifies the state of a [Budget] and a [Breaker]: a scheme,
// host and port, or a result of [Transport.Key]. It is comparable.
type Destination struct {
	id admission.Destination
}

// String returns "scheme://host[:port]", or the result of [Transport.Key].
func (d Destination) String() string { return d.id.String() }

// Health is a snapshot of a destination's state.
type Health struct {
	Open      bool      // the breaker is open; Cause and NextProbe are set only then
	Cause     string    // of the last failure, as in [Event]
	NextProbe time.Time // when the breaker next admits a probe
	Waiting   int       // calls in the breaker's queue

	Credit float64 // tokens in the retry budget; math.MaxFloat64 with [NoBudget]

	RateLimited int     // calls in the rate limit queue of the request's credential
	Pace        float64 // calls per second that [Policy.Pace] allows, or 0 for no limit
}

// Health returns the state of req's destination. It does not send req or change any state.
func (t *Transport) Health(req *http.Request) Health {
	var config admission.Config
	t.configure(&config, &t.Policy)
	health := Health(t.controller.Health(req, &config))
	health.Credit = min(health.Credit, math.MaxFloat64) // JSON cannot represent +Inf
	return health
}
