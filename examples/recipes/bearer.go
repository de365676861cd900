package recipes

import (
	"context"
	"io"
	"net/http"
	"sync"
)

// BearerTransport adds a bearer token to requests for Host. After a 401 it
// refreshes the token and resends the request once.
type BearerTransport struct {
	Next         http.RoundTripper // an httpretry.Transport
	Host         string
	RefreshToken func(context.Context) (string, error)

	once  sync.Once
	lock  chan struct{} // guards token; unlike a mutex, acquiring it is cancelable
	token string
}

// RoundTrip implements [http.RoundTripper].
func (b *BearerTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Host != b.Host { // do not leak the token to a redirect's target
		return b.Next.RoundTrip(req)
	}
	resp, token, err := b.sendWithToken(req, req.Body, "")
	if err != nil || resp.StatusCode != http.StatusUnauthorized {
		return resp, err
	}
	body := req.Body
	if body != nil && body != http.NoBody {
		if req.GetBody == nil {
			return resp, nil
		}
		body, err = req.GetBody()
		if err != nil {
			return resp, nil
		}
	}
	_ = resp.Body.Close()
	resp, _, err = b.sendWithToken(req, body, token)
	return resp, err
}

func (b *BearerTransport) sendWithToken(req *http.Request, body io.ReadCloser, staleToken string) (*http.Response, string, error) {
	token, err := b.getToken(req.Context(), staleToken)
	if err != nil {
		if body != nil {
			_ = body.Close()
		}
		return nil, "", err
	}
	req = req.Clone(req.Context())
	req.Body = body
	req.Header.Set("Authorization", "Bearer "+token)
	resp, err := b.Next.RoundTrip(req)
	return resp, token, err
}

// getToken returns the cached token, refreshing it first if it is empty or equals
// staleToken. Concurrent callers with the same staleToken share one refresh.
func (b *BearerTransport) getToken(ctx context.Context, staleToken string) (token string, err error) {
	b.once.Do(func() { b.lock = make(chan struct{}, 1) })
	select {
	case b.lock <- struct{}{}:
		defer func() { <-b.lock }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	if b.token == "" || b.token == staleToken {
		b.token, err = b.RefreshToken(ctx)
	}
	return b.token, err
}
