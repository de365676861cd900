package basetransport_test

import (
	"context"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/basetransport"
	"github.com/httpretry/httpretry/internal/testutil"
)

var original = http.DefaultTransport

func setDefaultTransport(t *testing.T, transport http.RoundTripper) {
	http.DefaultTransport = transport
	t.Cleanup(func() { http.DefaultTransport = original })
}

func newRequest(ctx context.Context, path string) *http.Request {
	return testutil.NewRequest(ctx, http.MethodGet, "http://api.test"+path, nil)
}

// An owner is a Transport with a nil Base. It counts the requests for the
// original default transport instead of sending them.
type owner struct {
	basetransport.Resolver
	originalCount, cycleCount int
}

func (o *owner) RoundTrip(req *http.Request) (*http.Response, error) {
	base, isCycle := o.Resolve(o, req)
	if isCycle {
		o.cycleCount++
	}
	if base == original {
		o.originalCount++
		return &http.Response{Request: req}, nil
	}
	return base.RoundTrip(req)
}

func (o *owner) get(t *testing.T) {
	req := newRequest(t.Context(), "/")
	resp, err := o.RoundTrip(req)
	require.NoError(t, err)
	assert.Same(t, req, resp.Request)
}

// A mock counts its calls, and runs its hooks if they are set.
type mock struct {
	requestCount, closeCount int
	onRequest                func(*http.Request)
	onClose                  func()
}

func (m *mock) RoundTrip(req *http.Request) (*http.Response, error) {
	if m.requestCount++; m.onRequest != nil && m.requestCount < 100 {
		m.onRequest(req)
	}
	return &http.Response{Request: req}, nil
}

func (m *mock) CloseIdleConnections() {
	if m.closeCount++; m.onClose != nil && m.closeCount < 100 {
		m.onClose()
	}
}

func TestResolveReturnsAnyStandardTransportUnwrapped(t *testing.T) {
	for _, expected := range []http.RoundTripper{original, &http.Transport{}} {
		setDefaultTransport(t, expected)
		var o owner
		actual, isCycle := o.Resolve(&o, newRequest(t.Context(), "/"))
		assert.Same(t, expected, actual)
		assert.False(t, isCycle)
	}
}

func TestResolveReturnsOriginalIfDefaultIsTheOwner(t *testing.T) {
	var o owner
	setDefaultTransport(t, &o)
	o.get(t)
	assert.Equal(t, 1, o.originalCount)
	assert.Zero(t, o.cycleCount)
}

func TestResolveDetectsWrapperAroundTheOwner(t *testing.T) {
	var o owner
	wrapper := &mock{onRequest: func(req *http.Request) { _, _ = o.RoundTrip(req) }}
	setDefaultTransport(t, wrapper)
	o.get(t)
	o.get(t)
	assert.Equal(t, 2, o.originalCount)
	assert.Equal(t, 1, o.cycleCount)
	assert.Equal(t, 1, wrapper.requestCount, "the second request bypasses the wrapper")

	setDefaultTransport(t, testutil.FailWith(io.EOF))
	_, err := o.RoundTrip(newRequest(t.Context(), "/"))
	assert.ErrorIs(t, err, io.EOF, "a default transport of another type is not bypassed")
}

func TestResolveDetectsWrapperThatChangesThePath(t *testing.T) {
	var o owner
	wrapper := &mock{onRequest: func(req *http.Request) { _, _ = o.RoundTrip(newRequest(req.Context(), "/v1"+req.URL.Path)) }}
	setDefaultTransport(t, wrapper)
	o.get(t)
	assert.Equal(t, 1, o.cycleCount)
	assert.Equal(t, 4, wrapper.requestCount)
}

func TestNestedRequestOfMockIsNotCycle(t *testing.T) {
	var o, other owner
	for name, sendNested := range map[string]func(context.Context){
		"another path":  func(ctx context.Context) { _, _ = o.RoundTrip(newRequest(ctx, "/token")) },
		"another owner": func(ctx context.Context) { _, _ = other.RoundTrip(newRequest(ctx, "/")) },
	} {
		m := &mock{}
		m.onRequest = func(req *http.Request) {
			if m.requestCount == 1 {
				sendNested(req.Context())
			}
		}
		setDefaultTransport(t, m)
		o.get(t)
		assert.Equal(t, 2, m.requestCount, name)
		assert.Zero(t, o.originalCount+other.originalCount, name)
	}
}

func TestResponseKeepsRequestThatMockSet(t *testing.T) {
	expected := newRequest(t.Context(), "/redirected")
	setDefaultTransport(t, testutil.RoundTripFunc(func(*http.Request) (*http.Response, error) { return &http.Response{Request: expected}, nil }))
	resp, err := new(owner).RoundTrip(newRequest(t.Context(), "/"))
	require.NoError(t, err)
	assert.Same(t, expected, resp.Request)
}

func TestCloseIdleConnectionsDoesNotRecurse(t *testing.T) {
	var r basetransport.Resolver
	wrapper := &mock{onClose: r.CloseIdleConnections}
	setDefaultTransport(t, wrapper)
	r.CloseIdleConnections()
	assert.Equal(t, 1, wrapper.closeCount)
	r.CloseIdleConnections()
	assert.Equal(t, 2, wrapper.closeCount)
}

func TestNestedRequestToAnotherHostIsNotACycle(t *testing.T) {
	var o owner
	m := &mock{}
	m.onRequest = func(req *http.Request) {
		if req.URL.Host == "api.test" {
			_, err := o.RoundTrip(testutil.NewRequest(req.Context(), http.MethodGet, "http://other.test"+req.URL.Path, nil))
			assert.NoError(t, err)
		}
	}
	setDefaultTransport(t, m)
	o.get(t)
	assert.Equal(t, 2, m.requestCount)
	assert.Zero(t, o.originalCount)
}
