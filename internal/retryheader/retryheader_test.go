package retryheader_test

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/retryheader"
)

func TestIsRetry(t *testing.T) {
	for name, values := range map[string]struct{ first, retry string }{
		"Retry-Attempt":           {"0", "1"},
		"X-Stainless-Retry-Count": {"0", "1"},
		"x-envoy-attempt-count":   {"1", " 2"},
		"Amz-Sdk-Request":         {"attempt=1; max=3", "ttl=20270101T000000Z; attempt=10"},
		"X-Goog-Api-Client":       {"gl-go/2 gccl-attempt-count/1", "gccl-invocation-id/7 gccl-attempt-count/2 gl-go/1.25"},
	} {
		assert.False(t, retryheader.IsRetry(http.Header{name: {values.first}}), name)
		assert.True(t, retryheader.IsRetry(http.Header{name: {values.retry}}), name)
	}
}

func TestMarkInheritedPropagatesToDerivedContexts(t *testing.T) {
	assert.False(t, retryheader.IsInherited(t.Context()))
	assert.True(t, retryheader.IsInherited(context.WithoutCancel(retryheader.MarkInherited(t.Context()))))
}
