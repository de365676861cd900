package route_test

import (
	"context"
	"io"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/route"
)

func TestErrorPreservesCauseAndTimeout(t *testing.T) {
	for cause, timeout := range map[error]bool{io.EOF: false, context.DeadlineExceeded: true} {
		err := &url.Error{Err: &route.Error{Host: "b", Err: cause}}
		assert.ErrorIs(t, err, cause)
		assert.Equal(t, timeout, err.Timeout())
	}
}
