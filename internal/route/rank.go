package route

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/backoff"
)

// A tier orders hosts by how likely an attempt is to succeed, best first.
type tier uint8

const (
	healthy      tier = iota
	throttling        // the Retry-After of its 429 is pending
	active            // it is ejected, but has the pool's latest success, so its outage is the shortest
	delayed           // the Retry-After of its 5xx is pending
	failing           // it is ejected after a response or a lost connection
	unresponsive      // it is ejected after a failed connection or a timeout
	redirecting       // it redirects this call to a failing host
)

// A candidate is a host as one call sees it.
type candidate struct {
	hostAttempts // by this call

	index      int
	tier       tier
	shared     failureSequence // of all calls; zero unless it applies to the request
	retryAfter time.Duration   // the remainder of a Retry-After that any call received
	sentAt     time.Time       // when any call last used an ejected host, or this call any other
}

// rank returns the hosts that the call has not excluded, best first.
// limits is nil if the attempt cannot wait. p.mu must be held.
func (p *Pool) rank(req *http.Request, attempted *AttemptedHosts, limits *backoff.State) []candidate {
	candidates := make([]candidate, 0, len(p.hosts))
	for i, host := range p.hosts {
		h, c := &p.health[i], candidate{index: i, hostAttempts: attempted.get(host)}
		if c.excluded {
			continue
		}
		if h.failures.covers(req) {
			c.shared = h.failures
		}
		c.retryAfter, c.sentAt = max(0, time.Until(c.retryAfterEnd), time.Until(c.shared.retryAfterEnd())), c.lastSentAt
		// The shared Retry-After binds a call only if it can wait that long. A client
		// of that host alone would send an attempt, and obey only its own response.
		waived := limits != nil && c.retryAfter > 0 && !c.retryAfterEnd.After(time.Now()) && !limits.Permits(c.predictOutcome().Failure, false)
		ejected := c.shared.count > 0 && h.isEjected()
		if ejected {
			c.sentAt = h.sentAt
		}
		switch {
		case c.redirected:
			c.tier = redirecting
		case waived:
			c.tier, c.retryAfter = failing, 0
		case c.retryAfter > 0 && c.predictOutcome().Kind == backoff.Throttled:
			c.tier = throttling
		case c.retryAfter > 0:
			c.tier = delayed
		case !ejected:
			c.tier = healthy
		case i == p.activeIndex:
			c.tier = active
		case c.shared.last.Unreachable || c.shared.last.TimedOut:
			c.tier = unresponsive
		default:
			c.tier = failing
		}
		candidates = append(candidates, c)
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int {
		return cmp.Or(
			cmp.Compare(a.tier, b.tier),
			cmp.Compare(a.retryAfter, b.retryAfter),
			a.sentAt.Compare(b.sentAt), // round-robin among equals, and untried hosts first
		)
	})
	return candidates
}

// isUsable reports whether the host is healthy, or has failed only once since its last success.
func (c *candidate) isUsable() bool { return c.tier == healthy || c.shared.count < 2 }

// selectFastProbe returns best if it is usable. Otherwise it returns the least recently used
// of best and the hosts that have been idle for minEjection, to find the first that recovers.
func selectFastProbe(candidates []candidate, best *candidate, retryable bool) *candidate {
	if best.isUsable() {
		return best
	}
	selected := best
	for i := range candidates {
		c := &candidates[i]
		// A throttled request is retried safely, so one that the probe could lose stays with best.
		isSafe := retryable || c.shared.last.Unreachable || !best.shared.last.Throttled
		isDue := c.retryAfter == 0 && time.Since(c.sentAt) >= max(minEjection, 2*c.shared.last.Latency)
		if isSafe && isDue && c.sentAt.Before(selected.sentAt) {
			selected = c
		}
	}
	return selected
}

// predictOutcome returns the outcome that a client of this host alone would be retrying:
// the call's last one there, or else one that matches what other calls received.
func (c *candidate) predictOutcome() admission.Outcome {
	o := c.outcome
	switch {
	case o.Retryable:
	case c.shared.last.Throttled:
		o.Kind = backoff.Throttled
	default:
		o.Class, o.Unsent = admission.Unavailable, true // the call has cost this host nothing
	}
	o.RetryAfter = c.retryAfter
	return o
}
