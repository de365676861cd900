// Package idempotencytest provides example requests for the rule table of package idempotency.
package idempotencytest

import (
	_ "embed"
	"net/http"
	"strings"
	"testing"
)

var (
	// NonIdempotent lists at least one request for each rule.
	//go:embed non_idempotent.txt
	NonIdempotent string
	// Idempotent lists similar requests that match no rule.
	//go:embed idempotent.txt
	Idempotent string
)

// ParseRequests returns the requests in list, keyed by their lines.
func ParseRequests(t testing.TB, list string) map[string]*http.Request {
	t.Helper()
	requests := map[string]*http.Request{}
	for line := range strings.Lines(list) {
		if line[0] == '#' {
			continue
		}
		fields := strings.Fields(line)
		if fields[1][0] == '/' {
			fields[1] = "http://api.test" + fields[1]
		}
		req, err := http.NewRequestWithContext(t.Context(), fields[0], fields[1], nil)
		if err != nil {
			t.Fatal(err)
		}
		for _, field := range fields[2:] {
			name, value, _ := strings.Cut(field, ":")
			req.Header[name] = []string{strings.ReplaceAll(value, "+", " ")} // Header.Set would canonicalize name
		}
		requests[strings.TrimSpace(line)] = req
	}
	return requests
}
