package httpretry

import (
	"cmp"
	"context"
	"errors"
	"math"

	"github.com/httpretry/httpretry/internal/admission"
)

const (
	defaultRatio   = 0.1
	defaultReserve = 50
)

// A Budget is a retry budget: a token bucket for each destination that limits
// retries to a share of its traffic. Each call deposits a fraction of a token,
// and each retry, hedge or resumed download withdraws one. A retry needs no token
// after a 429 or an unsent attempt, when it moves to a healthy replica, and
// while a destination that has recovered from an outage keeps succeeding.
// A call that succeeds gets its tokens back, so only wasted retries drain the bucket.
//
// Its methods must be safe for concurrent use.
type Budget interface {
	// Earn deposits the share of one call. It is called for every call, and must not block.
	Earn(Destination)
	// Spend withdraws the token for one retry, and reports whether there was one.
	Spend(context.Context, Destination) bool
	// Refund returns one token. It is called once for each token of a call that
	// has succeeded, and must not block. Of the tokens that a low-traffic process
	// spent after a 503, a 504 or a timeout, only the last is returned.
	Refund(Destination)
	// Credit returns the number of tokens.
	Credit(context.Context, Destination) float64
}

// NoBudget as [Policy.Budget] allows every retry.
var NoBudget Budget = noBudget{}

type noBudget struct{}

func (noBudget) Earn(Destination)                            {}
func (noBudget) Spend(context.Context, Destination) bool     { return true }
func (noBudget) Refund(Destination)                          {}
func (noBudget) Credit(context.Context, Destination) float64 { return math.Inf(1) }

// LocalBudget is the in-memory [Budget] that a [Transport] uses by default.
// Create one to change its settings, or to share it between Transports. The zero
// value is ready to use. It must not be copied or modified after first use.
type LocalBudget struct {
	// Ratio is the number of tokens that each call deposits. A retry costs 1. Zero means 0.1.
	Ratio float64

	// Reserve is the initial number of tokens of a destination. Time refills the
	// bucket up to Reserve, at one token per 10s, and deposits up to ten times
	// Reserve. Zero means 50.
	//
	// After a 503, a 504 or a timeout, a low-traffic process, which is idle for over
	// 100ms between calls, may use only 4% of Reserve, or 2 tokens if that is more,
	// and one more token for a call that has waited for 20s while no call succeeded.
	Reserve int

	// Strict disables refunds, so that Ratio limits all retries and not only wasted ones.
	Strict bool

	buckets admission.Buckets
}

// Earn implements [Budget].
func (b *LocalBudget) Earn(d Destination) { new(b.config()).Deposit(d.id) }

// Spend implements [Budget].
func (b *LocalBudget) Spend(ctx context.Context, d Destination) bool {
	return new(b.config()).Withdraw(ctx, d.id)
}

// Refund implements [Budget].
func (b *LocalBudget) Refund(d Destination) { new(b.config()).Refund(d.id) }

// Credit implements [Budget].
func (b *LocalBudget) Credit(ctx context.Context, d Destination) float64 {
	return new(b.config()).Balance(ctx, d.id)
}

func (b *LocalBudget) config() admission.Budget {
	return admission.Budget{
		Buckets: &b.buckets, Ratio: cmp.Or(b.Ratio, defaultRatio), Reserve: float64(cmp.Or(b.Reserve, defaultReserve)), Strict: b.Strict,
	}
}

func (b *LocalBudget) validate() error {
	if b == nil {
		return errors.New("httpretry: Policy.Budget is a nil pointer; must be a non-nil pointer or a nil interface")
	}
	return cmp.Or(checkNonNegative("LocalBudget.Ratio", b.Ratio), checkNonNegative("LocalBudget.Reserve", b.Reserve))
}

func (p *Policy) budgetConfig(defaultBudget *LocalBudget) admission.Budget {
	switch budget := p.Budget.(type) {
	case nil:
		return defaultBudget.config()
	case *LocalBudget:
		return budget.config()
	}
	return admission.Budget{Custom: (*budgetAdapter)(p)}
}

// budgetAdapter adapts Policy.Budget to [admission.CustomBudget]. Converting
// a *Policy allocates nothing, unlike wrapping the interface value.
type budgetAdapter Policy

func (a *budgetAdapter) Deposit(d admission.Destination) { a.Budget.Earn(Destination{d}) }
func (a *budgetAdapter) Refund(d admission.Destination)  { a.Budget.Refund(Destination{d}) }

func (a *budgetAdapter) Withdraw(ctx context.Context, d admission.Destination) bool {
	return a.Budget.Spend(ctx, Destination{d})
}

func (a *budgetAdapter) Balance(ctx context.Context, d admission.Destination) float64 {
	return a.Budget.Credit(ctx, Destination{d})
}
