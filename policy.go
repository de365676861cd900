package httpretry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/httpretry/httpretry/internal/backoff"
)

// Off disables the settings whose comments mention it. Zero means the default.
const Off = -1

// A Policy determines which outcomes are retried, how often and after what delay.
// The zero value is the default. [WithPolicy] modifies it for one request. It can be
// read from and written to JSON and YAML: see [Policy.UnmarshalJSON].
//
// MaxAttempts and MaxWait limit a call:
//
//   - With neither set, it gets 4 attempts while other calls succeed, 20s in an
//     outage, and 2 minutes under a rate limit.
//   - With MaxAttempts, it ends when a plain retry loop would.
//   - With MaxWait, it retries for that long.
//   - With both, it ends at whichever limit comes first.
//
// Neither interrupts an attempt: use a context deadline or AttemptTimeout for that.
type Policy struct {
	// MaxAttempts limits the attempts, including the first, so 1 disables retries.
	// Zero means 4 for a 500, for a status in AlsoRetry, and while other calls
	// succeed; 16 while none do; and 40 for 429s. MaxWait removes all of these
	// defaults except the 4 for a 500, and RateLimitWait removes the 40.
	MaxAttempts int

	// MaxWait limits a call's duration from its first failure or wait. Setting it
	// also disables failing fast in a long outage, and retries "no such host".
	//
	// Zero means 20s, though slow attempts still get the first 4. With MaxAttempts set,
	// zero limits the total of all waits to the sum of the maximum backoffs.
	MaxWait time.Duration

	// RateLimitWait limits the time spent on delays that the server requests, with a
	// 429 or Retry-After, and on Pace. A Retry-After that exceeds it or the deadline
	// ends the call, except on a 5xx other than 503, where it is ignored.
	// The total of all waits is at most the greater of this and MaxWait.
	//
	// Zero means MaxWait if that is set, and otherwise 2 minutes. With only
	// MaxAttempts set, a 429 waits at most for its Retry-After and one backoff.
	RateLimitWait time.Duration

	// BaseDelay and MaxDelay configure exponential backoff with full jitter: the delay
	// before retry n, from 0, is uniform in [0, min(MaxDelay, BaseDelay×2ⁿ)], and a
	// Retry-After replaces it. With MaxAttempts unset, the jitter narrows from the fourth
	// failure on, and the longer of the two applies. A short MaxDelay also shortens the
	// breaker's probe interval. Zero means 200ms, and the greater of 5s and BaseDelay.
	BaseDelay, MaxDelay time.Duration

	// Backoff, if set, returns the delay before a retry, counted from 0. It replaces
	// BaseDelay, MaxDelay and the jitter, but Retry-After takes precedence. It is also
	// called in advance for the retries that MaxAttempts allows, so it must be stateless.
	// From retry 15 on, a result <= 0 is treated as an overflow, and replaced with the
	// longest of the first 15 delays.
	Backoff func(retry int) time.Duration `json:"-" yaml:"-"`

	// Pace enables adaptive client-side rate limiting: it estimates the server's
	// limit, and delays new calls too. Use it for an API that bans clients who cause
	// many 429s. Leave it off if one credential has several limits on one host,
	// unless [Transport.Key] distinguishes them.
	Pace bool

	// AlsoRetry and NeverRetry adjust the retryable statuses, which by default are
	// 429, and 5xx except 501, 505, 506, 508, 510, 511, 525 and 526. They accept
	// statuses from 400 to 599. NeverRetry takes precedence, even over X-Should-Retry.
	AlsoRetry, NeverRetry []int

	// Classify, if set, can override the classification of an attempt, including a
	// success. It is not called for an attempt that the context ended, an abandoned
	// hedge, or a read error after RoundTrip has returned.
	//
	// It receives a copy of the response, or an error. resp.Body yields the first
	// 64 KiB as they arrive, for up to a second, and any read error. The caller still
	// receives the whole body, but waits while Classify reads. To supply a Retry-After,
	// Classify may set resp.Header to a new map. It must not modify req or the original map.
	Classify func(req *http.Request, resp *http.Response, err error) Verdict `json:"-" yaml:"-"`

	// SafePOST declares POST requests idempotent, as GraphQL queries are.
	SafePOST bool

	// IdempotencyKeyHeader names the header in which the server accepts an idempotency
	// key. A request with a value in it is idempotent. A POST or PATCH without a key gets
	// a random UUID in it, which is the same for all attempts and for a 307 or 308 redirect.
	// The caller's request is not modified; Response.Request has the key. Set it only
	// if the server deduplicates by this header. Empty means that no key is added.
	//
	// Each call gets a new key. If the caller or an SDK repeats calls, it must set the key itself.
	IdempotencyKeyHeader string

	// UnsafePUT declares PUT and DELETE requests non-idempotent. Use it for APIs whose
	// preconditions or side effects are not visible in the URL or the headers, such as Kubernetes.
	UnsafePUT bool

	// MaxBodyCopy is the number of bytes of a body that are buffered for replay as they
	// are sent. It is the last resort, for a body that is not a regular file and has
	// neither GetBody nor Seek. Zero means 64 KiB, and [Off] means none.
	MaxBodyCopy int64

	// BufferResponse is the number of bytes of a response body to read before returning
	// it, so that a body truncated by then is retried like a lost connection. The remainder
	// is streamed. Upgrades and event streams are not buffered, nor is a body of unknown
	// length once it has been idle for a second. Zero means none.
	BufferResponse int64

	// BeforeRetry, if set, runs immediately before each retry, and before a first
	// attempt that has waited. It may modify the request's headers and URL, for example
	// to sign it again. The call keeps the budget and breaker of its original destination.
	// It may read Body, but cannot change the body that is sent. An error ends the call
	// with its last outcome, or with that error if nothing was sent.
	BeforeRetry func(*http.Request) error `json:"-" yaml:"-"`

	// AttemptTimeout limits the time from the start of an attempt to its response
	// headers, including the dial and the upload. The attempt is then retried if it is
	// idempotent or unsent. Unlike [http.Client.Timeout], which covers the whole call,
	// it never interrupts a response body. Zero means no limit.
	AttemptTimeout time.Duration

	// StallTimeout is the idle timeout of a body. An upload that makes no progress for
	// this long fails like a lost connection. A response body is resumed if possible,
	// and otherwise Read returns a timeout. It does not cover the wait for the response
	// headers. Zero means no limit.
	//
	// The socket's send buffer hides an upload's progress: the server must read about
	// half of that buffer (2 MiB with Linux's defaults) within each StallTimeout.
	StallTimeout time.Duration

	// HedgeAfter sends a second attempt of a read-only request if the first has no
	// response after this long. The first final response below 500 is returned. A hedge
	// counts as an attempt, and costs a token that is not refunded. Zero means never.
	HedgeAfter time.Duration

	// DisableResume disables resumed downloads. By default, when the response body of a
	// GET is truncated, Read requests the remainder, provided that the response has at
	// least 1 MiB, a strong ETag and Accept-Ranges: bytes.
	DisableResume bool

	// Budget is the retry budget. Nil means a [LocalBudget] that is private to the
	// Transport, and [NoBudget] means no limit. To set it in a file, see [Policy.UnmarshalJSON].
	Budget Budget `json:"-" yaml:"-"`

	failsOnUnknownHost bool // overrides MaxWait's retries of "no such host"; set by ToolPolicy
}

// No preset has an AttemptTimeout, because any value would interrupt some valid
// upload or slow response. This limit is longer than any healthy body is idle.
const presetStallTimeout = 10 * time.Minute

// ServicePolicy is for a server that handles interactive requests. A call makes up to
// 3 attempts, and waits at most 150ms after failures and 1s under a rate limit.
func ServicePolicy() Policy {
	return Policy{MaxAttempts: 3, BaseDelay: 50 * time.Millisecond, MaxDelay: 200 * time.Millisecond, RateLimitWait: time.Second}
}

// ToolPolicy is for a command-line tool. A call retries for 30s after failures and
// for 5 minutes under a rate limit, and its StallTimeout is 10 minutes. It
// fails immediately on a host that does not exist.
func ToolPolicy() Policy {
	return Policy{MaxWait: 30 * time.Second, RateLimitWait: 5 * time.Minute, StallTimeout: presetStallTimeout, failsOnUnknownHost: true}
}

// BatchPolicy is for an unattended job. A call retries for 5 minutes after failures
// and for 2 hours under a rate limit, and its StallTimeout is 10 minutes.
func BatchPolicy() Policy {
	return Policy{MaxWait: 5 * time.Minute, RateLimitWait: 2 * time.Hour, StallTimeout: presetStallTimeout}
}

func (p *Policy) backoffConfig() backoff.Config {
	return backoff.Config{
		MaxAttempts: p.MaxAttempts, MaxWait: p.MaxWait, RateLimitWait: p.RateLimitWait,
		BaseDelay: p.BaseDelay, MaxDelay: p.MaxDelay, Backoff: p.Backoff,
	}
}

// options are the per-request settings in a context. They share one key, so that a call needs one lookup.
type options struct {
	edits     []func(*Policy)
	observers []func(Event)
}

type optionsKey struct{}

func getOptions(ctx context.Context) *options {
	o, _ := ctx.Value(optionsKey{}).(*options)
	return o
}

func withOptions(ctx context.Context, added options) context.Context {
	if o := getOptions(ctx); o != nil {
		added = options{slices.Concat(o.edits, added.edits), slices.Concat(o.observers, added.observers)}
	}
	return context.WithValue(ctx, optionsKey{}, &added)
}

// WithPolicy returns a context whose requests use the Transport's [Policy] as
// modified by edit. It works through any SDK that propagates its context. edit
// runs on a new copy for each request, after the edits of parent contexts.
func WithPolicy(ctx context.Context, edit func(*Policy)) context.Context {
	if edit == nil {
		return ctx
	}
	return withOptions(ctx, options{edits: []func(*Policy){edit}})
}

// resolvePolicy validates the Transport's settings, and returns its Policy with the edits of o, which may be nil.
func (t *Transport) resolvePolicy(o *options) (*Policy, error) {
	if !t.validated.Load() {
		if err := t.validate(); err != nil {
			return nil, err
		}
		t.validated.Store(true)
	}
	if o == nil || len(o.edits) == 0 {
		return &t.Policy, nil
	}
	edited := t.Policy
	edited.AlsoRetry, edited.NeverRetry = slices.Clone(edited.AlsoRetry), slices.Clone(edited.NeverRetry)
	for _, edit := range o.edits {
		edit(&edited)
	}
	return &edited, edited.validate()
}

func (t *Transport) validate() error {
	if base, _ := t.Base.(*Transport); base == t {
		return errors.New("httpretry: Transport.Base is the Transport itself; must be another RoundTripper or nil")
	}
	return cmp.Or(
		checkHeaderName("Transport.AttemptHeader", t.AttemptHeader),
		cmp.Or(t.Breaker, &defaultBreaker).validate(),
		t.Policy.validate(),
	)
}

func (p *Policy) validate() error {
	var budgetErr error
	// An interface, so that a budget which embeds LocalBudget is checked too.
	if budget, ok := p.Budget.(interface{ validate() error }); ok {
		budgetErr = budget.validate()
	}
	return cmp.Or(
		checkNonNegative("Policy.MaxAttempts", p.MaxAttempts),
		checkNonNegative("Policy.BaseDelay", p.BaseDelay),
		checkNonNegative("Policy.MaxDelay", p.MaxDelay),
		checkNonNegative("Policy.MaxWait", p.MaxWait),
		checkNonNegative("Policy.RateLimitWait", p.RateLimitWait),
		checkNonNegative("Policy.BufferResponse", p.BufferResponse),
		checkNonNegative("Policy.AttemptTimeout", p.AttemptTimeout),
		checkNonNegative("Policy.StallTimeout", p.StallTimeout),
		checkNonNegative("Policy.HedgeAfter", p.HedgeAfter),
		checkNonNegativeOrOff("Policy.MaxBodyCopy", p.MaxBodyCopy),
		checkHeaderName("Policy.IdempotencyKeyHeader", p.IdempotencyKeyHeader),
		checkStatuses("Policy.AlsoRetry", p.AlsoRetry),
		checkStatuses("Policy.NeverRetry", p.NeverRetry),
		budgetErr,
	)
}

func checkNonNegative[T ~int | ~int64 | ~float64](field string, value T) error {
	if value >= 0 {
		return nil
	}
	return fmt.Errorf("httpretry: %s is %v; must be >= 0", field, value)
}

func checkNonNegativeOrOff[T ~int64](field string, value T) error {
	if value >= Off {
		return nil
	}
	return fmt.Errorf("httpretry: %s is %v; must be >= 0 or Off", field, value)
}

func checkStatuses(field string, statuses []int) error {
	for _, status := range statuses {
		if status < 400 || status > 599 {
			return fmt.Errorf("httpretry: %s contains %d; each status must be from 400 to 599", field, status)
		}
	}
	return nil
}

// checkHeaderName accepts an empty name, or a token as defined by RFC 9110 5.6.2.
func checkHeaderName(field, name string) error {
	if strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r) }) {
		return fmt.Errorf("httpretry: %s is %q; must be a valid header name", field, name)
	}
	return nil
}
