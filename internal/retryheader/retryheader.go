// Package retryheader detects from its headers that a request is a retry, and
// propagates that through the context from a handler to its outgoing calls.
package retryheader

import (
	"context"
	"net/http"
	"strconv"
	"strings"

	"github.com/httpretry/httpretry/internal/header"
)

// DefaultName is the default name of the attempt header.
const DefaultName = "Retry-Attempt"

// IsRetry reports whether h carries the attempt header, or the retry header of an SDK or a proxy.
func IsRetry(h http.Header) bool {
	return HasRetryCount(h, DefaultName) || HasRetryCount(h, "X-Stainless-Retry-Count") || // the OpenAI and Anthropic SDKs
		HasRetryCount(h, "Grpc-Previous-Rpc-Attempts") || // gRFC A6
		isAfterFirstAttempt(h, "X-Envoy-Attempt-Count", "") ||
		isAfterFirstAttempt(h, "Amz-Sdk-Request", "attempt=") || // "attempt=2; max=3"
		isAfterFirstAttempt(h, "X-Goog-Api-Client", "gccl-attempt-count/") // "gl-go/1.25 gccl-attempt-count/2"
}

// isAfterFirstAttempt reports whether the named header has a field that consists of
// prefix and a 1-based attempt number greater than 1.
func isAfterFirstAttempt(h http.Header, name, prefix string) bool {
	for _, line := range header.Values(h, name) {
		for field := range strings.FieldsFuncSeq(line, func(r rune) bool { return r == ' ' || r == ';' || r == ',' }) {
			if count, ok := strings.CutPrefix(field, prefix); ok {
				if n, _ := strconv.Atoi(count); n > 1 {
					return true
				}
			}
		}
	}
	return false
}

// HasRetryCount reports whether the named header, a retry count, is neither blank nor "0".
func HasRetryCount(h http.Header, name string) bool {
	count := header.Get(h, name)
	return count != "" && count != "0"
}

type inheritedKey struct{}

// MarkInherited returns a context that marks its calls as made on behalf of a retry.
func MarkInherited(ctx context.Context) context.Context {
	return context.WithValue(ctx, inheritedKey{}, true)
}

// IsInherited reports whether ctx descends from [MarkInherited].
func IsInherited(ctx context.Context) bool {
	return ctx.Value(inheritedKey{}) != nil
}
