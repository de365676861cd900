package breaker

import (
	"hash/maphash"
	"slices"
	"strings"
)

const (
	maxSegments = 12 // the last segment includes the remainder of a deeper path
	wildcard    = 0
)

var seed = maphash.MakeSeed()

// A Pattern matches a set of requests by method and path segments, with a wildcard
// wherever they differ. It stores only hashes, because paths may contain secrets.
type Pattern struct {
	parts    [1 + maxSegments]uint32
	length   int
	anyDepth bool // the paths differ in depth, and parts holds only their common prefix
}

// NewPattern returns the pattern of one request.
func NewPattern(method, path string) Pattern {
	hash := func(s string) uint32 { return uint32(maphash.String(seed, s)) | 1 }
	p := Pattern{length: 1}
	p.parts[0] = hash(method)
	for rest := strings.TrimPrefix(path, "/"); rest != ""; p.length++ {
		segment := rest
		rest = ""
		if p.length < maxSegments {
			segment, rest, _ = strings.Cut(segment, "/")
		}
		p.parts[p.length] = hash(segment)
	}
	return p
}

// Merge returns the narrowest pattern that covers p and other.
func (p Pattern) Merge(other Pattern) Pattern {
	p.anyDepth = p.anyDepth || p.length != other.length
	p.length = min(p.length, other.length)
	for i := range p.parts {
		if p.parts[i] != other.parts[i] {
			p.parts[i] = wildcard
		}
	}
	return p
}

// Covers reports whether every request that matches other also matches p.
func (p Pattern) Covers(other Pattern) bool {
	merged := p.Merge(other)
	return merged.anyDepth == p.anyDepth && slices.Equal(merged.parts[:merged.length], p.parts[:p.length])
}
