package attempt_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/attempt"
	"github.com/httpretry/httpretry/internal/route"
	"github.com/httpretry/httpretry/internal/testutil"
)

// emitEvents calls the trace hooks of req that the words of events name.
func emitEvents(req *http.Request, events string, cancel func()) {
	trace := httptrace.ContextClientTrace(req.Context())
	for event := range strings.FieldsSeq(events) {
		switch event {
		case "get", "getOther":
			trace.GetConn(event)
		case "new", "reused":
			trace.GotConn(httptrace.GotConnInfo{Reused: event == "reused"})
		case "headers":
			if trace.WroteHeaders != nil {
				trace.WroteHeaders()
			}
		case "cancel":
			cancel()
		}
	}
}

// newScriptedPool returns an http.Transport that passes requests for scheme to script.
func newScriptedPool(scheme string, script http.RoundTripper) *http.Transport {
	pool := &http.Transport{}
	pool.RegisterProtocol(scheme, script)
	return pool
}

func TestIsUnprocessed(t *testing.T) {
	const resend = "get reused headers get"
	for name, c := range map[string]struct {
		events, method, key          string
		lastUnprocessed, rejected    bool
		isStream                     bool
		expectedAny, expectedNetHTTP bool // for any Base, and for an http.Transport
	}{
		"no connection, with any error":    {events: "get", expectedAny: true, expectedNetHTTP: true},
		"a mock's dial error":              {lastUnprocessed: true, expectedAny: true, expectedNetHTTP: true},
		"a mock's other error":             {},
		"a lost connection":                {events: "get reused headers"},
		"a dial error from the body":       {events: "get reused headers", lastUnprocessed: true},
		"a refused stream":                 {events: "get new headers", lastUnprocessed: true, rejected: true, expectedAny: true, expectedNetHTTP: true},
		"the cause of a cancellation":      {events: "get new headers cancel", lastUnprocessed: true, rejected: true},
		"no headers written":               {events: "get reused", expectedNetHTTP: true},
		"no headers written yet":           {events: "get reused cancel"},
		"a resend's dial error":            {events: resend, lastUnprocessed: true, expectedNetHTTP: true},
		"a resend's canceled dial":         {events: resend + " cancel", expectedNetHTTP: true},
		"a resend's proxy error":           {events: "get reused headers getOther", lastUnprocessed: true, expectedNetHTTP: true},
		"a dialer's own request":           {events: "get reused headers getOther"},
		"a resend's lost connection":       {events: resend + " new headers"},
		"a resend's refused stream":        {events: resend + " new headers", lastUnprocessed: true, rejected: true, expectedNetHTTP: true},
		"the same without GetBody":         {events: resend + " new headers", lastUnprocessed: true, rejected: true, isStream: true, expectedNetHTTP: true},
		"a GET's resend":                   {events: resend, method: "GET", lastUnprocessed: true},
		"a GET's refused resend":           {events: resend + " new headers", method: "GET", lastUnprocessed: true, rejected: true},
		"a GET's resend, new connection":   {events: "get new headers get", method: "GET", lastUnprocessed: true, expectedNetHTTP: true},
		"a keyed resend":                   {events: resend, key: "Idempotency-Key", lastUnprocessed: true},
		"a resend with the prefixed key":   {events: resend, key: "X-Idempotency-Key", lastUnprocessed: true},
		"a keyed resend without a GetBody": {events: resend, key: "Idempotency-Key", lastUnprocessed: true, isStream: true, expectedNetHTTP: true},
	} {
		for _, kind := range []string{"other", "net/http", "router", "wrapped router", "custom HTTP/2", "custom scheme"} {
			ctx, cancel := context.WithCancel(t.Context())
			req := testutil.NewRequest(ctx, cmp.Or(c.method, "POST"), testutil.URL, map[bool]io.Reader{true: testutil.InfiniteReader}[c.isStream])
			req.Header[cmp.Or(c.key, "Accept")] = nil
			a := attempt.Attempt{Req: req, TraceConns: true}
			var base http.RoundTripper = testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				emitEvents(req, c.events, cancel)
				return nil, testutil.ErrInjected
			})
			expected, pool := c.expectedAny, newScriptedPool("http", base)
			switch kind {
			case "net/http":
				base, expected = pool, c.expectedNetHTTP
			case "router":
				base, expected = &struct{ http.RoundTripper }{pool}, c.expectedNetHTTP
				a.Selection = &route.Selection{Router: base, RouterBase: pool}
			case "wrapped router":
				a.Selection = &route.Selection{Router: &struct{ http.RoundTripper }{pool}, RouterBase: pool}
			case "custom HTTP/2":
				pool.TLSNextProto = map[string]func(string, *tls.Conn) http.RoundTripper{"h2": func(string, *tls.Conn) http.RoundTripper { return nil }}
				base = pool
			case "custom scheme":
				req.URL.Scheme, base = "custom", newScriptedPool("custom", base)
			}
			a.Send(base)
			assert.Equal(t, expected, a.IsUnprocessed(c.lastUnprocessed, c.rejected), "%s, Base: %s", name, kind)
			cancel()
		}
	}
}

func TestMayHaveRunEarlierSend(t *testing.T) {
	for name, c := range map[string]struct {
		events, method      string
		isWrapped, expected bool
	}{
		"one send":                     {events: "get reused", method: "GET", isWrapped: true},
		"net/http's resend of a POST":  {events: "get reused get new", method: "POST"},
		"net/http's resend of a GET":   {events: "get reused get new", method: "GET", expected: true},
		"a wrapper's resend of a POST": {events: "get reused get new", method: "POST", isWrapped: true, expected: true},
	} {
		var base http.RoundTripper = testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			emitEvents(req, c.events, nil)
			return testutil.Respond(402)(req)
		})
		if !c.isWrapped {
			base = newScriptedPool("http", base)
		}
		a := attempt.Attempt{Req: testutil.NewRequest(t.Context(), c.method, testutil.URL, nil), TraceConns: true}
		a.Send(base)
		assert.Equal(t, c.expected, a.MayHaveRunEarlierSend(), name)
	}
}
