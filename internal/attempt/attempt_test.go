package attempt_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/attempt"
)

func TestIsRedirected(t *testing.T) {
	previous := &http.Response{}
	for final, expected := range map[*http.Request]bool{
		nil: false, {}: false, {Method: "POST", Response: previous}: false,
		{Method: "GET"}: true, {Method: "POST", Response: &http.Response{}}: true,
	} {
		a := attempt.Attempt{Req: &http.Request{Method: "POST", Response: previous}, Resp: &http.Response{Request: final}}
		assert.Equal(t, expected, a.IsRedirected(), final)
	}
}
