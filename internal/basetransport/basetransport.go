// Package basetransport resolves a nil Transport.Base to [http.DefaultTransport].
//
// That variable may hold a mock, the retrying Transport itself, or a wrapper around
// it. The package detects such a cycle with a marker in the request's context,
// and then uses the original default transport, so that no request recurses forever.
package basetransport

import (
	"context"
	"net/http"
	"reflect"
	"sync/atomic"
)

// maxDepth is the number of nested requests for other resources that are not treated as a cycle.
const maxDepth = 3

var original = http.DefaultTransport

// A Resolver resolves the nil Base of one Transport. The zero value is ready to use.
type Resolver struct {
	cyclicType atomic.Pointer[reflect.Type] // a type of http.DefaultTransport that has led back to the Transport
	closing    atomic.Bool                  // CloseIdleConnections is in progress
}

// Resolve returns the base for req, and whether req is one of owner's own attempts that has returned to it.
func (r *Resolver) Resolve(owner http.RoundTripper, req *http.Request) (base http.RoundTripper, isCycle bool) {
	current := http.DefaultTransport
	if _, isStandard := current.(*http.Transport); isStandard {
		return current, false
	}
	// A mock's responder may send its own request with the attempt's context,
	// and a wrapper may change the URL, so neither test is sufficient alone.
	currentType := reflect.TypeOf(current)
	if last, ok := req.Context().Value((*markingTransport)(r)).(*marker); ok && (last.host == req.URL.Host && last.path == req.URL.Path || last.depth >= maxDepth) {
		r.cyclicType.Store(new(currentType))
		return original, true
	}
	if cyclic := r.cyclicType.Load(); current == owner || cyclic != nil && *cyclic == currentType {
		return original, false
	}
	return (*markingTransport)(r), false
}

// CloseIdleConnections closes those of http.DefaultTransport, or of the original one if that leads back here.
func (r *Resolver) CloseIdleConnections() {
	base := original
	if r.closing.CompareAndSwap(false, true) {
		defer r.closing.Store(false)
		base = http.DefaultTransport
	}
	(&http.Client{Transport: base}).CloseIdleConnections()
}

// markingTransport sends through a replaced http.DefaultTransport. It is also the context key of its marker.
type markingTransport Resolver

type marker struct {
	host, path string
	depth      int
}

func (m *markingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	next := &marker{host: req.URL.Host, path: req.URL.Path}
	if last, ok := req.Context().Value(m).(*marker); ok {
		next.depth = last.depth + 1
	}
	marked := req.WithContext(context.WithValue(req.Context(), m, next))
	resp, err := http.DefaultTransport.RoundTrip(marked)
	if resp != nil && resp.Request == marked {
		resp.Request = req
	}
	return resp, err
}
