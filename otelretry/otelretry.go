// Package otelretry records the events of an [httpretry.Transport] as OpenTelemetry
// metrics and span events, and traces its attempts.
//
// # Metrics
//
// These metrics have the attributes http.request.method, server.address and,
// if the URL has one, server.port:
//
//	httpretry.call.attempts             histogram  the attempts of every call; 0 if none was sent
//	httpretry.retries                   counter    httpretry.kind (retry, hedge, resume), error.type
//	httpretry.wait.duration             histogram  as above; the backoff or Retry-After before each (0 for a hedge), in seconds
//	httpretry.waits                     counter    httpretry.kind (breaker_wait, budget_wait, rate_limit_wait), error.type
//	httpretry.held.duration             histogram  as httpretry.stops; a call's total time in those waits, in seconds
//	httpretry.rate_limit.wait.duration  histogram  the part of that total spent in a rate limit queue
//	httpretry.stops                     counter    httpretry.reason, httpretry.limit, error.type
//	httpretry.call.duration             histogram  as above; the call's duration, including attempts
//	httpretry.breaker.changes           counter    httpretry.breaker.state (open, closed); no method
//
// httpretry.limit is [httpretry.Event.Limit], if a limit ended the call. error.type is
// [httpretry.Event.Cause] with underscores, such as "503" or "connection_refused". For a
// stop it is absent after a success, "timeout" if the call's deadline expired, "canceled"
// if its context was canceled, and "_OTHER" if the failure has no cause.
//
// A call whose first attempt succeeds without a wait records only httpretry.call.attempts,
// and does not allocate. Each redirect counts as a call. So does each resume of a
// download, whose attempts include the earlier ones.
//
// # Spans
//
// Each retry, hedge, resume and wait adds an event, such as "httpretry.retry" or
// "httpretry.breaker_wait", to the span in the request's context. The last event of such
// a call, or of one that fails, is "httpretry.stop". It has the attributes of httpretry.stops,
// httpretry.attempts, and httpretry.elapsed and httpretry.waited in seconds.
// [NewTransport] adds a span for each attempt.
//
// # Cardinality
//
// Every attribute that this package adds has bounded cardinality, and none contains a
// path, query, credential or header. Nonstandard methods, and every host and port after
// the first 100, are reported as "_OTHER". httpretry.call.attempts has a separate limit
// of 100, so that healthy hosts do not displace failing ones from the other metrics.
package otelretry

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/httpretry/httpretry"
)

// New returns a hook for [httpretry.Transport.OnEvent]. One hook can serve many
// Transports. For the global provider, pass otel.GetMeterProvider().
func New(provider metric.MeterProvider) (func(context.Context, httpretry.Event), error) {
	if provider == nil {
		return nil, errors.New("otelretry: New: provider is nil; must be a MeterProvider")
	}
	meter := provider.Meter("github.com/httpretry/httpretry/otelretry")
	r := &recorder{}
	buckets := metric.WithExplicitBucketBoundaries(0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
	var errs [9]error
	r.retries, errs[0] = meter.Int64Counter("httpretry.retries", metric.WithUnit("{retry}"),
		metric.WithDescription("Retries, hedges and resumes that were scheduled."))
	r.stops, errs[1] = meter.Int64Counter("httpretry.stops", metric.WithUnit("{call}"),
		metric.WithDescription("Calls that failed, waited or were retried, by stop reason."))
	r.breakerChanges, errs[2] = meter.Int64Counter("httpretry.breaker.changes", metric.WithUnit("{change}"),
		metric.WithDescription("Circuit breaker state transitions."))
	r.retryDelays, errs[3] = meter.Float64Histogram("httpretry.wait.duration", metric.WithUnit("s"),
		metric.WithDescription("The delay before a retry, hedge or resume."),
		buckets)
	r.rateLimitWaits, errs[4] = meter.Float64Histogram("httpretry.rate_limit.wait.duration", metric.WithUnit("s"),
		metric.WithDescription("The time that a call spent in a rate limit queue."), buckets)
	r.queueWaits, errs[5] = meter.Int64Counter("httpretry.waits", metric.WithUnit("{wait}"),
		metric.WithDescription("Waits for the breaker, the budget or a rate limit."))
	r.blockedDurations, errs[6] = meter.Float64Histogram("httpretry.held.duration", metric.WithUnit("s"),
		metric.WithDescription("The total time that a call waited for the breaker, the budget or a rate limit, if nonzero."), buckets)
	r.callDurations, errs[7] = meter.Float64Histogram("httpretry.call.duration", metric.WithUnit("s"),
		metric.WithDescription("The duration of a call that failed, waited or was retried."), buckets)
	r.attemptCounts, errs[8] = meter.Int64Histogram("httpretry.call.attempts", metric.WithUnit("{attempt}"),
		metric.WithDescription("The number of attempts that a call sent."),
		metric.WithExplicitBucketBoundaries(0, 1, 2, 3, 4, 5, 8, 16, 40))
	return r.recordEvent, errors.Join(errs[:]...)
}

type recorder struct {
	retries, queueWaits, stops, breakerChanges                   metric.Int64Counter
	retryDelays, blockedDurations, rateLimitWaits, callDurations metric.Float64Histogram
	attemptCounts                                                metric.Int64Histogram

	calledHosts hostTable // for attemptCounts
	eventHosts  hostTable // for the other instruments
}

func (r *recorder) recordEvent(ctx context.Context, e httpretry.Event) {
	if e.Kind == httpretry.EventStop {
		r.attemptCounts.Record(ctx, int64(e.Attempt), r.calledHosts.getOrAdd(e.Host).getCallOptions(e.Method)...)
	}
	if e.Reason == httpretry.ReasonSucceeded && e.Attempt == 1 && e.Wait == 0 {
		return
	}
	server := r.eventHosts.getOrAdd(e.Host)
	callAttrs := server.buildCallAttrs(e.Method)
	addEvent := func(attrs ...attribute.KeyValue) {
		attrs = append(attrs, attribute.Float64("httpretry.elapsed", e.Elapsed.Seconds()))
		trace.SpanFromContext(ctx).AddEvent("httpretry."+string(e.Kind), trace.WithAttributes(attrs...))
	}
	switch e.Kind {
	case httpretry.EventStop:
		attrs := appendStopAttrs(e, callAttrs...)
		option := metric.WithAttributes(attrs...)
		r.stops.Add(ctx, 1, option)
		r.callDurations.Record(ctx, e.Elapsed.Seconds(), option)
		if e.Held > 0 {
			r.blockedDurations.Record(ctx, e.Held.Seconds(), option)
		}
		if e.Queued > 0 {
			r.rateLimitWaits.Record(ctx, e.Queued.Seconds(), server.getCallOptions(e.Method)...)
		}
		addEvent(append(attrs, attribute.Int("httpretry.attempts", e.Attempt), attribute.Float64("httpretry.waited", e.Wait.Seconds()))...)
	case httpretry.EventBreakerOpened:
		r.breakerChanges.Add(ctx, 1, metric.WithAttributes(server.serverAttrs...), metric.WithAttributes(attribute.String("httpretry.breaker.state", "open")))
	case httpretry.EventBreakerClosed:
		r.breakerChanges.Add(ctx, 1, metric.WithAttributes(server.serverAttrs...), metric.WithAttributes(attribute.String("httpretry.breaker.state", "closed")))
	case httpretry.EventBreakerWait, httpretry.EventBudgetWait, httpretry.EventRateLimitWait:
		attrs := appendCause(e, callAttrs...)
		r.queueWaits.Add(ctx, 1, metric.WithAttributes(attrs...))
		addEvent(attrs...)
	case httpretry.EventRetry, httpretry.EventHedge, httpretry.EventResume:
		attrs := appendCause(e, callAttrs...)
		option := metric.WithAttributes(attrs...)
		r.retries.Add(ctx, 1, option)
		r.retryDelays.Record(ctx, e.Wait.Seconds(), option)

		// e.Attempt, the number of attempts made, is the ordinal of the next resend.
		attrs = append(attrs, semconv.HTTPRequestResendCount(e.Attempt), attribute.Float64("httpretry.wait", e.Wait.Seconds()))
		if e.Status != 0 {
			attrs = append(attrs, semconv.HTTPResponseStatusCode(e.Status))
		}
		addEvent(attrs...)
	}
}

func appendCause(e httpretry.Event, attrs ...attribute.KeyValue) []attribute.KeyValue {
	attrs = append(attrs, attribute.String("httpretry.kind", string(e.Kind)))
	if e.Cause != "" {
		attrs = append(attrs, newErrorType(e.Cause))
	}
	return attrs
}

func appendStopAttrs(e httpretry.Event, attrs ...attribute.KeyValue) []attribute.KeyValue {
	attrs = append(attrs, attribute.String("httpretry.reason", string(e.Reason)))
	if e.Limit != "" {
		attrs = append(attrs, attribute.String("httpretry.limit", e.Limit))
	}
	switch {
	case e.Reason == httpretry.ReasonSucceeded:
		return attrs
	case e.Reason != httpretry.ReasonCanceled:
		return append(attrs, newErrorType(cmp.Or(e.Cause, otherValue)))
	// If the context ends during a wait, e.Cause describes the preceding attempt instead.
	case e.Limit == "Deadline":
		return append(attrs, newErrorType("timeout"))
	}
	return append(attrs, newErrorType("canceled"))
}

func newErrorType(cause string) attribute.KeyValue {
	return semconv.ErrorTypeKey.String(strings.ReplaceAll(cause, " ", "_"))
}
