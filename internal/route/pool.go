package route

import (
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/httpretry/httpretry/internal/idempotency"
)

// A Pool is a list of replicas and their health. It is safe for concurrent use.
type Pool struct {
	hosts []string // in order of preference

	mu          sync.Mutex
	health      []health // by index in hosts
	activeIndex int      // of the host with the latest success, or 0
}

// NewPool returns a Pool in which every host is healthy.
func NewPool(hosts []string) *Pool {
	return &Pool{hosts: hosts, health: make([]health, len(hosts))}
}

// Select returns the index of the host for an attempt, and records it in s.
// redirectIndex is that of the host to which req was redirected, or -1.
// s is nil if the attempt does not come from the retry loop.
func (p *Pool) Select(req *http.Request, s *Selection, redirectIndex int) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	var index int
	switch {
	case s != nil && (s.Planned != "" || s.Attempted.Latest() != ""):
		index = p.selectForRetry(req, s)
	case redirectIndex >= 0:
		index = redirectIndex
	case s != nil:
		index = p.selectForNewCall(req, s.Retryable)
	default:
		index = p.selectForNewCall(req, idempotency.IsReadOnly(req.Method))
	}
	p.health[index].sentAt = time.Now()
	if s != nil {
		s.pool, s.Host = p, p.hosts[index]
		s.Attempted.add(s.Host)
	}
	return index
}

// selectForNewCall returns the first host that is healthy or due for a probe, or else the best.
func (p *Pool) selectForNewCall(req *http.Request, retryable bool) int {
	for i := range p.health {
		h := &p.health[i]
		if !h.isEjectedFor(req) {
			return i
		}
		if h.isProbeDue(retryable) {
			h.failures.extendEjection(time.Now()) // one probe at a time
			return i
		}
	}
	candidates := p.rank(req, &AttemptedHosts{}, nil)
	best := &candidates[0]
	for _, c := range candidates {
		// A first attempt cannot wait, so it avoids a pending Retry-After if it can be retried soon.
		if retryable && best.retryAfter > 0 && c.retryAfter == 0 && !c.shared.last.TimedOut {
			return c.index
		}
	}
	return selectFastProbe(candidates, best, retryable).index
}

// selectForRetry returns the planned host, unless that is unhealthy and another
// has recovered during the wait. A hedge has no plan, and gets the best host.
func (p *Pool) selectForRetry(req *http.Request, s *Selection) int {
	candidates := p.rank(req, s.Attempted, nil)
	planned := slices.IndexFunc(candidates, func(c candidate) bool { return p.hosts[c.index] == s.Planned })
	isResume := s.Attempted.Latest() == ""
	switch {
	case len(candidates) == 0: // a concurrent hedge excluded the last host
		return 0
	case planned >= 0 && (isResume || candidates[planned].tier == healthy || candidates[0].tier != healthy):
		return candidates[planned].index
	}
	return candidates[0].index
}

// RecordFailure records that req failed at a host.
func (p *Pool) RecordFailure(index int, req *http.Request, failure Failure) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.health[index].recordFailure(req, failure)
}

// RecordSuccess records that a host served a request that was sent at sentAt.
func (p *Pool) RecordSuccess(index int, sentAt time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.health[index].recordSuccess(sentAt)
	p.activeIndex = index
}

// IsFailing reports whether a host is ejected for req, or has failed in the call of s.
func (p *Pool) IsFailing(index int, req *http.Request, s *Selection) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	attempts := s.Attempted.get(p.hosts[index])
	return attempts.outcome.Retryable || attempts.excluded || attempts.redirected || p.health[index].isEjectedFor(req)
}
