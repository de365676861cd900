package admission_test

import (
	"context"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/testutil"
	"github.com/httpretry/httpretry/internal/timeutil"
)

const (
	ms               = time.Millisecond
	defaultURL       = "http://api.test/"
	failureThreshold = 10
	reserve          = 50
)

var (
	success     = admission.Outcome{Class: admission.Healthy, Status: 200}
	badGateway  = admission.Outcome{Class: admission.Unavailable, Status: 502, Cause: "502", Retryable: true}
	overloaded  = admission.Outcome{Class: admission.Unavailable, Status: 503, Cause: "503", Retryable: true, MayBeOverload: true}
	throttled   = admission.Outcome{Kind: backoff.Throttled, Status: 429, Retryable: true}
	rerouted    = admission.Outcome{Kind: backoff.Rerouted, Status: 502, Retryable: true}
	connRefused = admission.Outcome{Class: admission.Unavailable, Retryable: true, Unsent: true}
	connReset   = admission.Outcome{Class: admission.Unavailable, Retryable: true}
)

func withRetryAfter(o admission.Outcome, retryAfter time.Duration) admission.Outcome {
	o.RetryAfter = retryAfter
	return o
}

// A fixture is a Controller and the configuration of its next calls.
type fixture struct {
	admission.Controller
	admission.Config
	t *testing.T
}

// newFixture returns the defaults of httpretry, but without deposits and with a
// jitter of 0.5: the budget is polled every 1s, and the first probe interval is 90ms.
func newFixture(t *testing.T) *fixture {
	original := timeutil.Jitter
	timeutil.Jitter = func() float64 { return 0.5 }
	t.Cleanup(func() { timeutil.Jitter = original })
	return &fixture{
		t:       t,
		Budget:  admission.Budget{Buckets: &admission.Buckets{}, Reserve: reserve},
		Breaker: admission.BreakerConfig{FailureThreshold: failureThreshold, LowTrafficThreshold: failureThreshold, MaxWait: backoff.NoTimeout, MaxWaiters: 100},
	}
}

// runFixture runs test in a synctest bubble, as a subtest.
func runFixture(t *testing.T, name string, test func(*testing.T, *fixture)) {
	testutil.RunSynctest(t, name, func(t *testing.T) { test(t, newFixture(t)) })
}

func newRequest(ctx context.Context, url string, headers ...string) *http.Request {
	return testutil.NewRequest(ctx, http.MethodGet, url, nil, headers...)
}

func (f *fixture) beginRequest(req *http.Request) *call {
	c := &call{t: f.t, Config: f.Config}
	f.Begin(&c.Ticket, req)
	return c
}

func (f *fixture) beginCall() *call { return f.beginRequest(newRequest(f.t.Context(), defaultURL)) }

// runCall begins a call, and sends one attempt for each outcome.
func (f *fixture) runCall(outcomes ...admission.Outcome) *call {
	f.t.Helper()
	c := f.beginCall()
	c.sendAttempts(outcomes...)
	return c
}

// openBreaker fails calls until the breaker opens, and returns the last one.
func (f *fixture) openBreaker() (last *call) {
	for range failureThreshold {
		last = f.runCall(badGateway)
	}
	require.True(f.t, last.feedback.BreakerOpened)
	return last
}

func (f *fixture) getHealth(headers ...string) admission.Health {
	return f.Health(newRequest(f.t.Context(), defaultURL, headers...), &f.Config)
}

// A wait is one call of a NotifyFunc.
type wait struct {
	kind     backoff.WaitKind
	duration time.Duration
}

// A call drives a Ticket as the retry loop does.
type call struct {
	admission.Ticket
	t *testing.T

	permit   admission.Permit
	sentAt   time.Duration
	outcome  admission.Outcome // as modified by Report
	feedback admission.Feedback
	waits    []wait        // of the last acquire or expire
	elapsed  time.Duration // likewise
}

func (c *call) recordWaits(block func(admission.NotifyFunc) admission.Denial) admission.Denial {
	startedAt := time.Now()
	c.waits = nil
	denial := block(func(kind backoff.WaitKind, duration time.Duration) { c.waits = append(c.waits, wait{kind, duration}) })
	c.elapsed = time.Since(startedAt)
	return denial
}

// acquire calls Acquire with delay in place of the result of Next.
func (c *call) acquire(delay time.Duration) admission.Denial {
	if c.AttemptCount() > 0 {
		c.Backoff().Next(c.outcome.Failure)
	}
	return c.recordWaits(func(notify admission.NotifyFunc) admission.Denial { return c.Acquire(delay, notify) })
}

func (c *call) expire() admission.Denial {
	c.Backoff().Next(c.outcome.Failure)
	return c.recordWaits(c.Expire)
}

func (c *call) startAttempt() { c.permit, c.sentAt = c.Start(false), timeutil.Monotonic() }

func (c *call) reportOutcome(o admission.Outcome) {
	o.Sequence, o.SentAt, o.Latency = c.permit.Sequence, c.sentAt, timeutil.Monotonic()-c.sentAt
	c.feedback = c.Report(&o)
	c.outcome = o
}

// sendAdmitted sends an attempt for which acquire has returned.
func (c *call) sendAdmitted(o admission.Outcome) {
	c.startAttempt()
	c.reportOutcome(o)
}

// sendAttempts sends one attempt for each outcome, without a backoff.
func (c *call) sendAttempts(outcomes ...admission.Outcome) {
	c.t.Helper()
	for _, o := range outcomes {
		require.Equal(c.t, admission.Admitted, c.acquire(0))
		c.sendAdmitted(o)
	}
}

// assertAcquire asserts the result of acquire(delay), and how long it blocks.
func (c *call) assertAcquire(delay time.Duration, expected admission.Denial, expectedElapsed time.Duration) {
	c.t.Helper()
	assert.Equal(c.t, expected, c.acquire(delay))
	assert.Equal(c.t, expectedElapsed, c.elapsed)
}

func TestSuccessfulCallAllocatesNothing(t *testing.T) {
	f, req := newFixture(t), newRequest(t.Context(), defaultURL)
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		ticket, outcome := admission.Ticket{Config: f.Config}, success
		f.Begin(&ticket, req)
		ticket.Acquire(0, nil)
		ticket.Start(false)
		ticket.Report(&outcome)
		ticket.End()
	}))
}

func TestStartReturnsPermit(t *testing.T) {
	runFixture(t, "a connection is closed after 2 consecutive failures", func(t *testing.T, f *fixture) {
		for i, expected := range []admission.Permit{
			{}, {Sequence: 1, TraceConn: true}, {Sequence: 2, TraceConn: true, CloseConn: true}, {Sequence: 3, TraceConn: true},
		} {
			assert.Equal(t, expected, f.runCall(badGateway).permit, "call %d", i)
		}
		f.runCall(success)
		assert.False(t, f.runCall(success).permit.TraceConn, "a success resets the failures")
	})
	runFixture(t, "a retry is traced", func(t *testing.T, f *fixture) {
		assert.True(t, f.runCall(rerouted, success).permit.TraceConn)
	})
	runFixture(t, "a first attempt is traced with a timeout and a dialer", func(t *testing.T, f *fixture) {
		assert.False(t, f.beginCall().Start(true).TraceConn)
		f.NewDialFunc(net.Dialer{})
		assert.False(t, f.beginCall().Start(false).TraceConn)
		assert.True(t, f.beginCall().Start(true).TraceConn)
	})
}

func TestBeginSentCountsTheFirstAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		c := &call{t: t, Config: f.Config, sentAt: timeutil.Monotonic()}
		f.BeginSent(&c.Ticket, newRequest(t.Context(), defaultURL))
		c.reportOutcome(badGateway)
		assert.Equal(t, 1, c.AttemptCount())
		c.assertAcquire(time.Second, admission.Admitted, time.Second)
	})
}

func TestBackoffStateCoversTheFirstAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, startedAt := newFixture(t).beginRequest(newRequest(testutil.WithTimeout(t, time.Minute), defaultURL)), time.Now()
		assert.Nil(t, c.Backoff())
		time.Sleep(time.Second)
		assert.Equal(t, 58*time.Second-1, c.MaxRetryAfter(time.Second))
		assert.Equal(t, startedAt, c.Backoff().StartedAt)
		assert.Same(t, c.Backoff(), c.InitBackoff(0))
	})
}

func TestResumeTakesToken(t *testing.T) {
	for belowMinProgress, expectedBalance := range map[bool]float64{false: reserve, true: reserve - 1} {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t)
			c := f.runCall(throttled, success)
			c.RenewLimits(belowMinProgress)
			assert.Zero(t, c.Backoff().ThrottleCount(), "RenewLimits discards the history")
			c.Resume(newRequest(t.Context(), defaultURL))
			c.assertAcquire(0, admission.Admitted, 0)
			assert.EqualValues(t, reserve-1, f.getHealth().Credit)
			assert.True(t, f.beginCall().Start(false).TraceConn, "the read error counts against the connection")
			c.sendAdmitted(success)
			assert.Equal(t, expectedBalance, f.getHealth().Credit, "belowMinProgress %v", belowMinProgress)
		})
	}
}

func TestHedgeNeedsTokenAndClosedBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.Budget.Reserve = 1
		acquire, refund := f.beginCall().HedgeFuncs()
		assert.True(t, acquire(t.Context()))
		assert.False(t, acquire(t.Context()), "the budget is empty")
		refund()
		f.openBreaker()
		assert.False(t, acquire(t.Context()), "the breaker is open")
		assert.EqualValues(t, 1, f.getHealth().Credit)
	})
}
