package resume

import (
	"net/http"
	"strconv"
	"strings"

	"github.com/httpretry/httpretry/internal/header"
)

// A byteRange identifies the bytes of one representation that a response contains.
type byteRange struct {
	etag, encoding    string
	first, last, size int64 // size is the complete length, or -1 if unknown
}

// parseByteRange returns resp's range, and false if resp cannot be safely
// concatenated with another response.
func parseByteRange(resp *http.Response) (byteRange, bool) {
	r := byteRange{etag: header.Get(resp.Header, "ETag"), last: resp.ContentLength - 1, size: resp.ContentLength}
	if _, weak := header.CutPrefix(r.etag, "W/"); weak || r.etag == "" || resp.Uncompressed {
		return r, false
	}
	r.encoding = strings.ToLower(strings.Join(header.Values(resp.Header, "Content-Encoding"), ","))
	if resp.StatusCode != http.StatusPartialContent {
		return r, resp.StatusCode == http.StatusOK && header.HasToken(resp.Header, "Accept-Ranges", "bytes")
	}

	// A 206 implies range support: nginx sends it without Accept-Ranges.
	rest, ok := header.CutPrefix(header.Get(resp.Header, "Content-Range"), "bytes ")
	first, rest, _ := strings.Cut(rest, "-")
	last, size, _ := strings.Cut(rest, "/")
	r.first, r.last, r.size = parseOffset(first), parseOffset(last), parseOffset(size)
	ok = ok && 0 <= r.first && r.first <= r.last && (r.last < r.size || size == "*")
	return r, ok && (resp.ContentLength <= 0 || resp.ContentLength-1 == r.last-r.first)
}

// parseOffset returns the decimal number in s, or -1 if s is invalid.
func parseOffset(s string) int64 {
	n, err := strconv.ParseUint(strings.TrimSpace(s), 10, 62)
	if err != nil {
		return -1
	}
	return int64(n)
}

// matchesResponse reports whether resp contains exactly this range.
func (r byteRange) matchesResponse(resp *http.Response) bool {
	actual, ok := parseByteRange(resp)
	// RFC 9110 15.3.7 lets a 206 omit representation headers that the client already has.
	if actual.encoding == "" && resp.StatusCode == http.StatusPartialContent || actual.encoding+r.encoding == "identity" {
		actual.encoding = r.encoding
	}
	return ok && actual == r
}

// isRangeImmutable reports whether setting Range on req would invalidate its
// signature, or be overridden by another header.
func isRangeImmutable(req *http.Request) bool {
	auth := header.Get(req.Header, "Authorization")
	// Azure's Shared Key signs Range even when there is none.
	if strings.HasPrefix(auth, "SharedKey ") || header.Get(req.Header, "X-Ms-Range") != "" {
		return true
	}
	if header.Get(req.Header, "Range") == "" {
		return false
	}
	// AWS and Google list the signed headers in Authorization or in the query,
	// and RFC 9421 lists them in Signature-Input.
	signedHeaders := auth + " " + req.URL.RawQuery + " " + header.Get(req.Header, "Signature-Input")
	return strings.Contains(strings.ToLower(signedHeaders), "range")
}
