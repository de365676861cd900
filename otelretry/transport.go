package otelretry

import (
	"context"
	"net/http"
	"sync/atomic"

	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/httpretry/httpretry"
)

// NewTransport wraps transport.Base in otelhttp, so that each attempt has a span, and
// returns the RoundTripper to use in place of transport. The span of each retry, hedge,
// resume and redirect has http.request.resend_count, whatever the AttemptHeader. Unlike
// this package's own attributes, otelhttp's include the request's URL, as url.full.
//
// Call it once, after setting Base and before the first request. A nil Base means
// the current [http.DefaultTransport]. It does not set OnEvent; see [New].
func NewTransport(transport *httpretry.Transport, options ...otelhttp.Option) http.RoundTripper {
	base := transport.Base
	if base == nil {
		base = http.DefaultTransport
	}
	transport.Base = &layer{otelhttp.NewTransport(resendRecorder{base}, options...), base}
	return &layer{callStarter{transport}, transport}
}

// A layer forwards CloseIdleConnections past a RoundTripper that lacks the method.
type layer struct {
	http.RoundTripper
	next http.RoundTripper
}

func (l *layer) CloseIdleConnections() { (&http.Client{Transport: l.next}).CloseIdleConnections() }

// callState is in the context of each attempt. The attempt header cannot replace it: that
// may be disabled, and package retrychain also sets it on a first attempt.
type callState struct {
	sendCount    atomic.Int64 // hedged attempts are concurrent
	callerSpanID trace.SpanID
}

type callStateKey struct{}

func getCallState(ctx context.Context) *callState {
	state, _ := ctx.Value(callStateKey{}).(*callState)
	return state
}

// A callStarter runs above the retry loop, and adds a callState to the context.
type callStarter struct{ next http.RoundTripper }

func (s callStarter) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	state := &callState{callerSpanID: trace.SpanContextFromContext(ctx).SpanID()}
	if redirect := req.Response; redirect != nil && redirect.Request != nil {
		if previous := getCallState(redirect.Request.Context()); previous != nil {
			state.sendCount.Store(previous.sendCount.Load())
		}
	}
	return s.next.RoundTrip(req.WithContext(context.WithValue(ctx, callStateKey{}, state)))
}

// A resendRecorder runs below otelhttp, where the context has the attempt's span.
type resendRecorder struct{ next http.RoundTripper }

func (r resendRecorder) RoundTrip(req *http.Request) (*http.Response, error) {
	if state := getCallState(req.Context()); state != nil {
		resendCount, span := state.sendCount.Add(1)-1, trace.SpanFromContext(req.Context())
		// An attempt that an otelhttp filter excludes has no span of its own.
		if resendCount > 0 && span.SpanContext().SpanID() != state.callerSpanID {
			span.SetAttributes(semconv.HTTPRequestResendCountKey.Int64(resendCount))
		}
	}
	return r.next.RoundTrip(req)
}
