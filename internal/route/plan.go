package route

import (
	"net/http"
	"slices"
	"time"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/waitqueue"
)

// Exclude excludes the host of a routed attempt for the rest of the call, and
// reports whether a host remains that the call could retry.
func (s *Selection) Exclude() bool {
	s.Attempted.update(s.Host, func(a *hostAttempts) { a.excluded = true })
	return slices.ContainsFunc(s.pool.hosts, func(host string) bool {
		a := s.Attempted.get(host)
		return !a.excluded && !a.redirected
	})
}

// HasHealthyUntried reports whether a healthy host remains that the call has not tried.
func (s *Selection) HasHealthyUntried(req *http.Request) bool {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	return slices.ContainsFunc(s.pool.rank(req, s.Attempted, nil), func(c candidate) bool { return c.tier == healthy && !c.isTried() })
}

// PlanRetry selects the host for the retry of a routed attempt, whose retryable
// outcome is o. It then changes o to describe that host instead.
func (s *Selection) PlanRetry(req *http.Request, o *admission.Outcome, limits *backoff.State) {
	s.Attempted.update(s.Host, func(a *hostAttempts) {
		a.outcome, a.retryAfterEnd, a.redirected = *o, time.Now().Add(o.RetryAfter), s.RedirectsToFailingHost
	})
	p := s.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	candidates := p.rank(req, s.Attempted, limits)
	if len(candidates) == 0 { // a hedge has excluded every host
		return
	}
	s.Superseded = s.RedirectsToFailingHost ||
		o.Unsent && slices.ContainsFunc(candidates, func(c candidate) bool { return c.outcome.Status != 0 && !c.redirected })

	next, predicted := s.selectNext(candidates, o, limits)
	s.next = p.hosts[next.index]
	o.Failure, o.Class, o.Unsent = predicted.Failure, predicted.Class, predicted.Unsent
}

// selectNext applies the selection rule. It returns the next host, and the
// outcome that determines the retry's delay and admission. The pool's mutex must be held.
func (s *Selection) selectNext(candidates []candidate, last *admission.Outcome, limits *backoff.State) (*candidate, admission.Outcome) {
	rerouted := admission.Outcome{Kind: backoff.Rerouted, Latency: last.Latency}
	if first := &candidates[0]; first.tier == healthy && !first.isTried() {
		if last.Class == admission.Healthy { // such as a status in AlsoRetry, which is no failure of a host
			unchanged := *last
			unchanged.RetryAfter = 0
			return first, unchanged
		}
		return first, rerouted
	}

	best, isPermitted := findPermitted(candidates, limits)
	predicted := best.predictOutcome()
	if !best.outcome.Retryable && !best.isUsable() {
		predicted.Unsent = last.Unsent // otherwise each call would reach every failing host without a token
	}
	if best.retryAfter > 0 {
		// The margin is for the jitter that is added to the probe's delay.
		if probed, delay := s.reserveScheduledProbe(candidates, best.retryAfter/10*9, limits); probed != nil {
			rerouted.RetryAfter = delay
			return probed, rerouted
		}
		return best, predicted
	}

	probed := selectFastProbe(candidates, best, s.Retryable)
	if probed == best || !isPermitted || probed.isTried() && !limits.HasSpare(limits.MaxBackoff()+2*probed.shared.last.Latency) {
		return best, predicted
	}
	s.pool.health[probed.index].sentAt = time.Now() // reserves the probe
	if failure := probed.shared.last; failure.Unreachable || failure.TimedOut && !best.shared.last.TimedOut {
		return probed, rerouted // it adds no load to a host that responds
	}
	if predicted.Kind == backoff.ServerError {
		predicted.Kind = backoff.Transient // the 500 of best is counted once, after the probe
	}
	return probed, predicted
}

// findPermitted returns the first candidate at which limits permit a retry, or else the first and false.
func findPermitted(candidates []candidate, limits *backoff.State) (*candidate, bool) {
	for i := range candidates {
		c := &candidates[i]
		// A host in a long outage is no reason to continue a call that would fail fast there.
		isLongOutage := i > 0 && c.shared.count > 0 && limits.StartedAt.Sub(c.shared.startedAt) > waitqueue.OutageGracePeriod
		if c.tier != redirecting && limits.Permits(c.predictOutcome().Failure, isLongOutage) {
			return c, true
		}
	}
	return &candidates[0], false
}

// reserveScheduledProbe returns the host whose next probe is the first to end within timeout,
// and the delay before that probe. It returns nil if there is none.
func (s *Selection) reserveScheduledProbe(candidates []candidate, timeout time.Duration, limits *backoff.State) (probed *candidate, delay time.Duration) {
	for i := range candidates {
		c := &candidates[i]
		wait := max(0, time.Until(c.shared.ejectedUntil))
		duration := wait + c.shared.last.Latency
		if c.retryAfter == 0 && c.shared.count > 0 && duration < timeout && limits.HasSpare(duration) && (probed == nil || wait < delay) {
			probed, delay = c, wait
		}
	}
	if probed != nil {
		s.pool.health[probed.index].failures.extendEjection(time.Now().Add(delay))
	}
	return probed, delay
}
