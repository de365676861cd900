package admission_test

import (
	"net"
	"net/http/httptrace"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/admission"
	"github.com/httpretry/httpretry/internal/backoff"
)

func TestReportOpensBreaker(t *testing.T) {
	serverError := admission.Outcome{Kind: backoff.ServerError, Class: admission.ServerError, Status: 500, Retryable: true}
	for name, test := range map[string]struct {
		config   admission.BreakerConfig
		outcome  admission.Outcome
		expected bool // after 2 outcomes, 1s apart
	}{
		"FailureThreshold":    {admission.BreakerConfig{FailureThreshold: 2, LowTrafficThreshold: 3}, serverError, true},
		"LowTrafficThreshold": {admission.BreakerConfig{FailureThreshold: 3, LowTrafficThreshold: 2}, badGateway, true},
		"below both":          {admission.BreakerConfig{FailureThreshold: 3, LowTrafficThreshold: 3}, badGateway, false},
		"not retryable":       {admission.BreakerConfig{FailureThreshold: 2, LowTrafficThreshold: 2}, admission.Outcome{Class: admission.Unavailable}, true},
		"429":                 {admission.BreakerConfig{FailureThreshold: 2, LowTrafficThreshold: 2}, throttled, false},
		"DelayOpenOn500":      {admission.BreakerConfig{FailureThreshold: 2, LowTrafficThreshold: 2, DelayOpenOn500: true}, serverError, false},
		"Disabled":            {admission.BreakerConfig{FailureThreshold: 2, LowTrafficThreshold: 2, Disabled: true}, badGateway, false},
	} {
		runFixture(t, name, func(t *testing.T, f *fixture) {
			f.Breaker = test.config
			assert.False(t, f.runCall(test.outcome).feedback.BreakerOpened)
			time.Sleep(time.Second)
			assert.Equal(t, test.expected, f.runCall(test.outcome).feedback.BreakerOpened)
		})
	}
}

func TestReportClosesBreaker(t *testing.T) {
	runFixture(t, "the probe's success releases two calls", func(t *testing.T, f *fixture) {
		f.openBreaker()
		probe := f.beginCall()
		probe.assertAcquire(0, admission.Admitted, 90*ms)
		for range 3 {
			f.beginCall().acquireInBackground(0)
		}
		probe.sendAdmitted(success)
		assert.Equal(t, admission.Feedback{BreakerClosed: true}, probe.feedback)
		time.Sleep(50 * ms)
		assert.Equal(t, 1, f.getHealth().Waiting)
	})
	runFixture(t, "not for an attempt sent before the failures", func(t *testing.T, f *fixture) {
		c := f.beginCall()
		c.startAttempt()
		f.openBreaker()
		c.reportOutcome(success)
		assert.Zero(t, c.feedback)
		assert.True(t, f.getHealth().Open)
	})
}

func TestReportRecordsWhetherOtherCallsSucceed(t *testing.T) {
	for name, test := range map[string]struct {
		own, other admission.Outcome
		expected   backoff.StopReason // after 4 attempts
	}{
		"others fail":               {badGateway, badGateway, backoff.Continue},
		"others succeed":            {badGateway, success, backoff.AttemptsExhausted},
		"a healthy server responds": {admission.Outcome{Class: admission.Healthy, Status: 404, Retryable: true}, badGateway, backoff.AttemptsExhausted},
	} {
		runFixture(t, name, func(t *testing.T, f *fixture) {
			c := f.runCall(test.own)
			f.runCall(test.other)
			c.sendAttempts(test.own, test.own, test.own)
			_, actual := c.Backoff().Next(c.outcome.Failure)
			assert.Equal(t, test.expected, actual)
		})
	}
}

func TestPartialFailureIsNotOverload(t *testing.T) {
	for name, test := range map[string]struct {
		later    admission.Outcome
		expected bool
	}{"a later attempt has succeeded": {success, false}, "a later attempt has failed": {badGateway, true}} {
		runFixture(t, name, func(t *testing.T, f *fixture) {
			c := f.runCall(badGateway)
			c.startAttempt()
			time.Sleep(ms)
			f.runCall(test.later)
			c.reportOutcome(overloaded)
			assert.Equal(t, test.expected, c.outcome.MayBeOverload)
		})
	}
}

func TestSuccessReleasesThrottledCalls(t *testing.T) {
	runFixture(t, "two for a throttled call, and one for any other", func(t *testing.T, f *fixture) {
		probe := f.runCall(throttled)
		probe.assertAcquire(0, admission.Admitted, 90*ms)
		for range 5 {
			f.runCall(throttled).acquireInBackground(0)
		}
		probe.sendAdmitted(success)
		assert.Equal(t, 3, f.getHealth().RateLimited)
		f.runCall(success)
		assert.Equal(t, 2, f.getHealth().RateLimited)
	})
}

func TestQuotaResetDelayPausesOnlyPacedCalls(t *testing.T) {
	for name, expected := range map[string]time.Duration{"Pace": 90 * time.Second, "default": 0} {
		runFixture(t, name, func(_ *testing.T, f *fixture) {
			f.Pace = expected > 0
			f.runCall(admission.Outcome{Class: admission.Healthy, Status: 200, QuotaResetDelay: 90 * time.Second})
			time.Sleep(80 * time.Second) // longer than the TTL
			f.beginCall().assertAcquire(0, admission.Admitted, max(0, expected-80*time.Second))
		})
	}
}

func TestReportDetectsStaleConnection(t *testing.T) {
	for name, test := range map[string]struct {
		outcome  admission.Outcome
		idleTime time.Duration // of its connection; the previous failure was 1s ago
		expected bool
	}{
		"idle since before the previous failure": {connReset, 2 * time.Second, true},
		"used since the previous failure":        {connReset, ms, false},
		"a response":                             {badGateway, 2 * time.Second, false},
		"an unsent attempt":                      {connRefused, 2 * time.Second, false},
	} {
		runFixture(t, name, func(t *testing.T, f *fixture) {
			f.Breaker.FailureThreshold = 2
			f.runCall(connReset)
			time.Sleep(time.Second)
			test.outcome.IdleSince = time.Now().Add(-test.idleTime)
			c := f.runCall(test.outcome)
			assert.Equal(t, test.expected, c.outcome.Kind == backoff.StaleConn)
			assert.Equal(t, admission.Feedback{CloseIdleConns: test.expected, BreakerOpened: !test.expected}, c.feedback)
		})
	}
	runFixture(t, "with the breaker open, responses also close idle connections", func(t *testing.T, f *fixture) {
		outcome := badGateway
		outcome.IdleSince = time.Now()
		f.openBreaker()
		c := f.runCall(outcome, outcome)
		assert.True(t, c.feedback.CloseIdleConns)
		assert.Equal(t, backoff.Transient, c.outcome.Kind)
	})
}

func TestReportEjectsAddress(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	for name, test := range map[string]struct {
		class        admission.OutcomeClass
		failureCount int
		expected     bool
	}{
		"one failure":  {admission.Unavailable, 1, false},
		"two failures": {admission.Unavailable, 2, true},
		"one timeout":  {admission.ResponseTimeout, 1, true},
	} {
		runFixture(t, name, func(t *testing.T, f *fixture) {
			dial, address := f.NewDialFunc(net.Dialer{}), listener.Addr().String()
			for range test.failureCount {
				f.runCall(admission.Outcome{Class: test.class, RemoteAddr: address})
			}
			var isSkipped bool // the dialer skips an ejected address, and then falls back to it
			trace := &httptrace.ClientTrace{ConnectDone: func(_, _ string, err error) { isSkipped = isSkipped || err != nil }}
			conn, err := dial(httptrace.WithClientTrace(t.Context(), trace), "tcp", address)
			require.NoError(t, err)
			defer conn.Close()
			assert.Equal(t, test.expected, isSkipped)
		})
	}
}
