package admission

import (
	"hash/maphash"
	"net/http"
	"strings"
)

// A Destination identifies shared state: an origin, or a result of Config.Key.
type Destination struct {
	scheme, name string
	hash         uint64 // of both; never 0
}

var hashSeed = maphash.MakeSeed()

func newDestination(req *http.Request, key func(*http.Request) string) Destination {
	scheme, name := req.URL.Scheme, req.URL.Host
	switch {
	case key != nil:
		scheme, name = "", key(req)
	case scheme == "https":
		name = strings.TrimSuffix(name, ":443")
	default:
		name = strings.TrimSuffix(name, ":80")
	}
	return Destination{scheme, name, (maphash.String(hashSeed, name) + uint64(len(scheme))) | 1<<63}
}

// String returns "scheme://host[:port]", or the result of Config.Key.
func (d Destination) String() string {
	if d.scheme == "" {
		return d.name
	}
	return d.scheme + "://" + d.name
}
