package httpretry

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/httpretry/httpretry/internal/logsampler"
)

// Log returns a [Transport.OnEvent] hook that writes to logger, or to the default
// logger if that is nil. A call that succeeds without a retry or a wait logs nothing.
// Retries, waits and recoveries are logged at Info; a call that gives up, reaches its
// deadline or has an unknown outcome, and a breaker that opens, at Warn; and any other
// first attempt that was canceled or not retryable at Debug.
//
// Lines are sampled: for each host, kind and reason, 10 per second keep their level.
// The others are logged at Debug, and the next sampled line has their count as "omitted".
//
// Every line has "elapsed", the time since the call started. A retry has its delay
// as "wait", a queue has "max_wait", and a stop has the total as "waited". If they
// are set, a line also has "cause", "reason", "limit", "retry_after" and "outcome_unknown".
//
// No path, query, credential, header or error text is logged.
func Log(logger *slog.Logger) func(context.Context, Event) {
	var sampler logsampler.Sampler
	return func(ctx context.Context, e Event) {
		if e.Reason == ReasonSucceeded && e.Attempt == 1 && e.Wait == 0 && !e.OutcomeUnknown {
			return
		}
		attrs := []slog.Attr{
			slog.String("method", e.Method), slog.String("host", e.Host),
			slog.Int("attempt", e.Attempt), slog.Duration("elapsed", e.Elapsed),
		}
		if key := waitKeys[e.Kind]; key != "" {
			attrs = append(attrs, slog.Duration(key, e.Wait))
		}
		if e.Cause != "" {
			attrs = append(attrs, slog.String("cause", e.Cause))
		}
		if e.Reason != "" {
			attrs = append(attrs, slog.String("reason", string(e.Reason)))
		}
		if e.Limit != "" {
			attrs = append(attrs, slog.String("limit", e.Limit))
		}
		if e.RetryAfter > 0 {
			attrs = append(attrs, slog.Duration("retry_after", e.RetryAfter))
		}
		if e.OutcomeUnknown {
			attrs = append(attrs, slog.Bool("outcome_unknown", true))
		}
		level := selectLogLevel(e)
		if level > slog.LevelDebug {
			sampled, omittedCount := sampler.Sample(logsampler.Key{Host: e.Host, Kind: string(e.Kind), Reason: string(e.Reason)})
			if !sampled {
				level = slog.LevelDebug
			}
			if omittedCount > 0 {
				attrs = append(attrs, slog.Int("omitted", omittedCount))
			}
		}
		cmp.Or(logger, slog.Default()).LogAttrs(ctx, level, "httpretry: "+string(e.Kind), attrs...)
	}
}

// waitKeys are the attribute names of Event.Wait, whose meaning depends on the kind of event.
var waitKeys = map[EventKind]string{
	EventRetry: "wait", EventResume: "wait", EventStop: "waited",
	EventBreakerWait: "max_wait", EventBudgetWait: "max_wait", EventRateLimitWait: "max_wait",
}

func selectLogLevel(e Event) slog.Level {
	switch {
	case e.Attempt <= 1 && e.Wait == 0 && e.Limit == "" && !e.OutcomeUnknown && (e.Reason == ReasonNotRetryable || e.Reason == ReasonCanceled):
		return slog.LevelDebug
	case e.Kind == EventBreakerOpened, e.OutcomeUnknown, e.Kind == EventStop && e.Reason != ReasonSucceeded:
		return slog.LevelWarn
	}
	return slog.LevelInfo
}
