// Package retrychain prevents retry amplification in a chain of services.
//
// With four attempts at each of four hops, a failing last service receives
// 256 requests per call. If the intermediate services use [Handler], it receives 4.
package retrychain

import (
	"net/http"
	"sync/atomic"

	"github.com/felixge/httpsnoop"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/retryheader"
)

// Handler is middleware that limits the retries of the outgoing calls that next
// makes with its request's context, through any [httpretry.Transport].
//
// If the incoming request is a retry, each outgoing call gets one attempt and
// propagates the attempt header. A retry is detected by a header named Retry-Attempt,
// or by the retry header of Envoy, gRPC or an AWS, Google, OpenAI or Anthropic SDK.
// A client that forges one only disables retries for its own request.
//
// If an outgoing call exhausts its retries or the retry budget, or is stopped by an
// open circuit breaker, a full wait queue or X-Should-Retry: false, and next then
// responds with a 5xx, Handler adds X-Should-Retry: false to the response.
//
// The ResponseWriter keeps its optional interfaces, such as [http.Flusher].
func Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var retryExhausted atomic.Bool
		ctx := httpretry.WithEvents(r.Context(), func(e httpretry.Event) {
			if isRetryExhausted(e) {
				retryExhausted.Store(true)
			}
		})
		if retryheader.IsRetry(r.Header) {
			ctx = retryheader.MarkInherited(ctx)
		}
		next.ServeHTTP(httpsnoop.Wrap(w, httpsnoop.Hooks{
			WriteHeader: func(writeHeader httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc {
				return func(status int) {
					if status >= 500 && retryExhausted.Load() {
						w.Header().Set("X-Should-Retry", "false")
					}
					writeHeader(status)
				}
			},
		}), r.WithContext(ctx))
	})
}

// isRetryExhausted reports whether e ends a call that a retry by the upstream client would only repeat.
func isRetryExhausted(e httpretry.Event) bool {
	switch e.Reason {
	case httpretry.ReasonNoCredit, httpretry.ReasonCircuitOpen, httpretry.ReasonLineFull, httpretry.ReasonVetoed:
		return true
	case httpretry.ReasonAttemptsUsed, httpretry.ReasonOutOfTime:
		return e.Attempt > 1 // if this call made no retry, the upstream client may retry
	}
	return false
}
