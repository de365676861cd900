// Package header reads HTTP headers by a case-insensitive linear scan.
//
// [http.Header.Get] misses a non-canonical map key, which some SDKs and most
// mocks produce. A missed precondition would cause a duplicate write.
package header

import (
	"cmp"
	"hash/maphash"
	"maps"
	"net/http"
	"slices"
	"strings"
)

// Equal is [strings.EqualFold] for ASCII names, with a fast path for different lengths.
func Equal(a, b string) bool { return len(a) == len(b) && strings.EqualFold(a, b) }

// Values returns all values of the named header.
func Values(h http.Header, name string) (allValues []string) {
	for key, values := range h {
		if Equal(key, name) {
			allValues = append(allValues, values...)
		}
	}
	return allValues
}

// Get returns the first non-blank value of the named header, trimmed.
func Get(h http.Header, name string) string {
	for _, value := range Values(h, name) {
		value = strings.TrimSpace(value)
		if value != "" {
			return value
		}
	}
	return ""
}

// HasToken reports whether token is in the comma-separated list of the named header.
func HasToken(h http.Header, name, token string) bool {
	for item := range strings.SplitSeq(strings.Join(Values(h, name), ","), ",") {
		if strings.EqualFold(strings.TrimSpace(item), token) {
			return true
		}
	}
	return false
}

// Set replaces all values of the named header with value.
func Set(h http.Header, name, value string) {
	maps.DeleteFunc(h, func(key string, _ []string) bool { return Equal(key, name) })
	h.Set(name, value)
}

// CutPrefix is a case-insensitive [strings.CutPrefix].
func CutPrefix(name, prefix string) (string, bool) {
	if len(name) < len(prefix) || !Equal(name[:len(prefix)], prefix) {
		return name, false
	}
	return name[len(prefix):], true
}

// CutSuffix is a case-insensitive [strings.CutSuffix].
func CutSuffix(name, suffix string) (string, bool) {
	start := len(name) - len(suffix)
	if start < 0 || !Equal(name[start:], suffix) {
		return name, false
	}
	return name[:start], true
}

// HasSuffix reports whether name has any of suffixes, case-insensitively.
func HasSuffix(name string, suffixes ...string) bool {
	return slices.ContainsFunc(suffixes, func(suffix string) bool { return Equal(name[max(0, len(name)-len(suffix)):], suffix) })
}

var seed = maphash.MakeSeed()

// HashCredential returns a hash of the credential headers in h, or 0 if there are none.
func HashCredential(h http.Header) (hash uint64) {
	for name, values := range h {
		if len(values) > 0 && HasSuffix(name, "Authorization", "Api-Key", "ApiKey", "Subscription-Key", "Access-Token", "Auth-Token", "Private-Token") {
			// Remove any per-request signature, as sent by
			// AWS ("Credential=id/…, Signature=…") and Azure ("SharedKey account:…").
			id, _, _ := strings.Cut(values[0], ",")
			id, _, _ = strings.Cut(id, ":")
			hash += maphash.String(seed, cmp.Or(id, values[0]))
		}
	}
	return hash
}
