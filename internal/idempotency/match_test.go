package idempotency

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
)

func newTypicalRequest(method, path, rawQuery string) *http.Request {
	return &http.Request{Method: method, URL: &url.URL{Host: "api.test", Path: path, RawQuery: rawQuery}, Header: http.Header{
		"Accept": {"application/json"}, "Accept-Encoding": {"gzip"}, "Authorization": {"Bearer token"}, "Content-Type": {"application/json"},
		"User-Agent": {"client/1.0"}, "Traceparent": {"00-4bf9-00f0-01"}, "X-Request-Id": {"7f"}, "X-Api-Version": {"2"},
	}}
}

func TestGetRulesAreKeyedByPathSegment(t *testing.T) {
	assert.Nil(t, getIndex.headers)
	assert.Nil(t, getIndex.parameters)
}

func TestIsIdempotentReadsOpaqueURL(t *testing.T) {
	assert.False(t, IsIdempotent(&http.Request{URL: &url.URL{Opaque: "//api.test/_search/scroll"}}))
	assert.True(t, IsIdempotent(&http.Request{URL: &url.URL{Opaque: "/things", Path: "/_search/scroll"}}))
}

func TestIsIdempotentDoesNotAllocate(t *testing.T) {
	for _, method := range []string{http.MethodGet, http.MethodPut, http.MethodDelete} {
		req := newTypicalRequest(method, "/channels/1/messages", "blockid=QQ%3D%3D&limit=10")
		assert.Zero(t, testing.AllocsPerRun(10, func() { IsIdempotent(req) }), method)
	}
}

func BenchmarkIsIdempotent(b *testing.B) {
	for _, method := range []string{http.MethodGet, http.MethodPut} {
		b.Run(method, func(b *testing.B) {
			req := newTypicalRequest(method, "/v1/customers/cus_12345", "expand=address&limit=10")
			b.ReportAllocs()
			for b.Loop() {
				IsIdempotent(req)
			}
		})
	}
}

// FuzzQuery checks that a rule's query parameter is found among any others.
func FuzzQuery(f *testing.F) {
	f.Add("a=%zz&b", "&&=")
	f.Fuzz(func(t *testing.T, before, after string) {
		assert.False(t, IsIdempotent(&http.Request{Method: "PUT", URL: &url.URL{Path: after, RawQuery: before + "&cas=7&" + after}}))
	})
}
