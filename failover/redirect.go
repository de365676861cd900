package failover

import (
	"context"
	"net/http"
	"net/url"

	"github.com/httpretry/httpretry/internal/header"
)

// selfRedirectKey marks the Request of a response whose Location was rewritten.
type selfRedirectKey struct{}

// parseRedirect returns the absolute target of a redirect that [http.Client] follows, or nil.
func parseRedirect(sent *http.Request, resp *http.Response) *url.URL {
	if resp == nil {
		return nil
	}
	switch resp.StatusCode {
	case http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
		if location, err := url.Parse(resp.Header.Get("Location")); err == nil && location.Host != "" {
			return sent.URL.ResolveReference(location)
		}
	}
	return nil
}

// isSameRequest reports whether following a redirect would repeat req at another host.
func isSameRequest(req *http.Request, status int, location *url.URL) bool {
	keepsMethod := status == http.StatusTemporaryRedirect || status == http.StatusPermanentRedirect ||
		req.Method == "" || req.Method == http.MethodGet || req.Method == http.MethodHead
	return keepsMethod && location.Scheme == req.URL.Scheme && location.RequestURI() == req.URL.RequestURI()
}

// rewriteSelfRedirect makes a host's redirect to itself name the host of req.
// Otherwise [http.Client] would see a change of domain, drop the Authorization
// and Cookie headers, and look up the jar's cookies under another name.
func (t *Transport) rewriteSelfRedirect(resp *http.Response, location *url.URL, req, sent *http.Request) {
	rewritten := *location
	rewritten.Host = req.URL.Host
	// With another scheme, the default port differs, and the result may name an unlisted host.
	if sent == req || t.findHostIndex(&rewritten) < 0 {
		return
	}
	resp.Header = resp.Header.Clone()
	header.Set(resp.Header, "Location", rewritten.String())
	resp.Request = sent.WithContext(context.WithValue(sent.Context(), selfRedirectKey{}, true))
}

// getRedirectTarget returns the URL whose host a redirect targets, or nil if req does
// not follow one. http.Client resolves a relative Location against the URL that
// it requested, and not that of the host that responded.
func getRedirectTarget(req *http.Request) *url.URL {
	if req.Response == nil {
		return nil
	}
	previous := req.Response.Request
	location, err := url.Parse(header.Get(req.Response.Header, "Location"))
	isAbsolute := err == nil && location.Host != ""
	switch {
	case previous != nil && (!isAbsolute || previous.Context().Value(selfRedirectKey{}) != nil):
		return previous.URL
	case isAbsolute:
		return req.URL
	}
	return nil
}
