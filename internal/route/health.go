package route

import (
	"net/http"
	"time"

	"github.com/httpretry/httpretry/internal/breaker"
	"github.com/httpretry/httpretry/internal/header"
	"github.com/httpretry/httpretry/internal/timeutil"
)

const (
	// A failing host is ejected for as long as it has been failing, within these limits.
	minEjection, maxEjection = time.Second, 5 * time.Minute
	// A request that cannot be retried probes a host only this long after its ejection.
	nonRetryableProbeDelay = 10 * time.Minute
	// A host with a success within this window is not ejected by its first failure.
	recentSuccessWindow = 10 * time.Second
)

// A Failure describes an attempt that failed at a host.
type Failure struct {
	Unreachable bool // it got no connection
	TimedOut    bool
	Throttled   bool // status 429
	RetryAfter  time.Duration
	Latency     time.Duration
}

// health is passive health checking for one host. The zero value is a healthy host.
type health struct {
	sentAt, succeededAt time.Time
	failures            failureSequence
}

// A failureSequence is a host's consecutive failures since its last success.
type failureSequence struct {
	count               int
	last                Failure
	startedAt, failedAt time.Time
	ejectedUntil        time.Time

	// What the failed requests have in common.
	pattern       breaker.Pattern
	credential    uint64
	anyCredential bool
}

// covers reports whether the failures apply to req. An unreachable host fails every request.
func (f *failureSequence) covers(req *http.Request) bool {
	return f.count > 0 && (f.last.Unreachable ||
		f.pattern.Covers(breaker.NewPattern(req.Method, req.URL.Path)) && (f.anyCredential || f.credential == header.HashCredential(req.Header)))
}

func (f *failureSequence) retryAfterEnd() time.Time { return f.failedAt.Add(f.last.RetryAfter) }

// extendEjection schedules the probe that follows one at probeAt.
func (f *failureSequence) extendEjection(probeAt time.Time) {
	f.ejectedUntil = timeutil.Max(f.ejectedUntil, probeAt.Add(min(max(probeAt.Sub(f.startedAt), minEjection), maxEjection)))
}

func (h *health) isEjected() bool {
	f := &h.failures
	return f.count > 1 || f.count == 1 && (f.last.Unreachable || f.startedAt.Sub(h.succeededAt) > recentSuccessWindow)
}

func (h *health) isEjectedFor(req *http.Request) bool { return h.isEjected() && h.failures.covers(req) }

// isProbeDue reports whether a first attempt may probe the host. Any request
// may probe an unreachable host, because a failed connection is always retryable.
func (h *health) isProbeDue(retryable bool) bool {
	overdue := time.Since(timeutil.Max(h.failures.ejectedUntil, h.failures.retryAfterEnd()))
	return overdue >= nonRetryableProbeDelay || overdue >= 0 && (retryable || h.failures.last.Unreachable)
}

func (h *health) recordFailure(req *http.Request, failure Failure) {
	now, f := time.Now(), &h.failures
	pattern, credential := breaker.NewPattern(req.Method, req.URL.Path), header.HashCredential(req.Header)
	if f.count == 0 {
		*f = failureSequence{startedAt: now, pattern: pattern, credential: credential}
	}
	f.count++
	f.last, f.failedAt = failure, now
	f.pattern, f.anyCredential = f.pattern.Merge(pattern), f.anyCredential || f.credential != credential
	f.extendEjection(now)
}

func (h *health) recordSuccess(sentAt time.Time) {
	if h.isEjected() && sentAt.Before(h.failures.failedAt) {
		return // a request sent before the last failure does not show a recovery
	}
	h.succeededAt, h.failures = time.Now(), failureSequence{}
}
