package recipes

import (
	"net/http"
	"sync"
)

// OrderedWriteTransport serializes the writes to each URL in FIFO order.
type OrderedWriteTransport struct {
	Next      http.RoundTripper // an httpretry.Transport
	lastWrite sync.Map          // URL to a channel that is closed when its latest write completes
}

// RoundTrip implements [http.RoundTripper].
func (o *OrderedWriteTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Method == http.MethodGet || req.Method == http.MethodHead {
		return o.Next.RoundTrip(req)
	}
	url, done := req.URL.String(), make(chan struct{})
	release := func() {
		o.lastWrite.CompareAndDelete(url, done)
		close(done)
	}
	previous, mustWait := o.lastWrite.Swap(url, done)
	if mustWait {
		select {
		case <-previous.(chan struct{}):
		case <-req.Context().Done():
			go func() { <-previous.(chan struct{}); release() }() // later writes still wait for earlier ones
			if req.Body != nil {
				_ = req.Body.Close()
			}
			return nil, req.Context().Err()
		}
	}
	defer release()
	return o.Next.RoundTrip(req)
}
