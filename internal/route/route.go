// Package route selects a replica for each attempt. An attempt's context carries a
// [Selection] between the retry loop and package failover, which owns a [Pool].
//
// The algorithm is priority-ordered selection with passive health checks and outlier
// ejection. A retry goes at once to a healthy host that the call has not tried.
// Otherwise it goes to the best-ranked host that the call's limits permit, after the
// backoff and that host's Retry-After. Any other host gets only probes: on its ejection
// schedule (minEjection to maxEjection), or once per minEjection while no host is usable.
//
// Invariants:
//
//   - The breaker, the budget, the rate limiter and the backoff see the outcomes of
//     the best host, as they would if it were the only one.
//   - Only these retries bypass them, as [backoff.Rerouted]: a move to an untried healthy host,
//     a probe of an unresponsive one, and a scheduled probe during the best host's Retry-After.
//   - A Retry-After or a permanent error applies only to the host that caused it.
//   - Pool.mu is acquired before AttemptedHosts.mu.
package route

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/httpretry/httpretry/internal/admission"
)

// AttemptedHosts is the history of one call at each host. Its zero value is empty.
type AttemptedHosts struct {
	mu     sync.Mutex // a hedge is concurrent with the first attempt
	byHost []hostAttempts
	latest string
}

// hostAttempts is the history of one call at one host.
type hostAttempts struct {
	host          string
	excluded      bool // it returned a permanent error
	redirected    bool // its last response redirected to a failing host
	lastSentAt    time.Time
	retryAfterEnd time.Time
	outcome       admission.Outcome // the last retryable one
}

func (a *hostAttempts) isTried() bool { return !a.lastSentAt.IsZero() }

func (a *AttemptedHosts) get(host string) hostAttempts {
	a.mu.Lock()
	defer a.mu.Unlock()
	if i := a.findIndex(host); i >= 0 {
		return a.byHost[i]
	}
	return hostAttempts{}
}

func (a *AttemptedHosts) findIndex(host string) int {
	return slices.IndexFunc(a.byHost, func(attempts hostAttempts) bool { return attempts.host == host })
}

func (a *AttemptedHosts) update(host string, change func(*hostAttempts)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := a.findIndex(host)
	if i < 0 {
		i, a.byHost = len(a.byHost), append(a.byHost, hostAttempts{host: host})
	}
	change(&a.byHost[i])
}

// add records that an attempt is being sent to host.
func (a *AttemptedHosts) add(host string) {
	a.update(host, func(attempts *hostAttempts) { attempts.lastSentAt, a.latest = time.Now(), host })
}

// Latest returns the host that was added last, or "". a may be nil.
func (a *AttemptedHosts) Latest() string {
	if a == nil {
		return ""
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.latest
}

// A Selection is the host selection of one attempt.
type Selection struct {
	// The loop sets these.
	Attempted *AttemptedHosts
	Retryable bool   // the request can be retried after any failure
	Planned   string // the NextHost of the previous attempt

	// The Base sets these before it returns.
	Supported bool   // the Base selects hosts
	Host      string // the selected host, or "" if the request names no replica
	// Router is the Base that selects hosts, and RouterBase the transport to which it
	// passes the attempt, exactly once.
	Router, RouterBase http.RoundTripper
	// RedirectsToFailingHost means that the response redirects the same request to a
	// failing replica. Following it would start a new call, with no backoff.
	RedirectsToFailingHost bool

	// Superseded is set by PlanRetry if the caller is better served by the previous
	// attempt's result: this one is such a redirect, or was not sent after another host responded.
	Superseded bool

	pool *Pool
	next string
}

type contextKey struct{}

// NewContext returns a context that carries selection.
func NewContext(ctx context.Context, selection *Selection) context.Context {
	return context.WithValue(ctx, contextKey{}, selection)
}

// FromContext returns the selection in ctx, or nil.
func FromContext(ctx context.Context) *Selection {
	selection, _ := ctx.Value(contextKey{}).(*Selection)
	return selection
}

// IsRouted reports whether a Base selected the attempt's host. s may be nil.
func (s *Selection) IsRouted() bool { return s != nil && s.Host != "" }

// IsSuperseded returns s.Superseded. s may be nil.
func (s *Selection) IsSuperseded() bool { return s != nil && s.Superseded }

// NextHost returns the host that is planned for the next attempt, or "". s may be nil.
func (s *Selection) NextHost() string {
	if s == nil {
		return ""
	}
	return s.next
}

// ForResume returns a Selection whose NextHost is the host of s, because
// replicas may have different ETags for the same content. s may be nil.
func (s *Selection) ForResume() *Selection {
	if s == nil {
		return nil
	}
	return &Selection{Host: s.Host, next: s.Host}
}

// An Error wraps an error from a host other than the one in the request's URL.
type Error struct {
	Host string
	Err  error
}

func (e *Error) Error() string { return fmt.Sprintf("httpretry: sent to %q: %v", e.Host, e.Err) }

func (e *Error) Unwrap() error { return e.Err }

// Timeout is for url.Error, which does not unwrap errors.
func (e *Error) Timeout() bool {
	inner, ok := errors.AsType[net.Error](e.Err)
	return ok && inner.Timeout()
}

// Temporary makes Error a [net.Error].
func (e *Error) Temporary() bool { return e.Timeout() }
