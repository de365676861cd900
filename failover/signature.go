package failover

import (
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/httpretry/httpretry/internal/header"
)

// isHostSigned reports whether req has a signature that may cover its Host header.
// Nearly every scheme has a parameter for it in Authorization or in the query.
// The others use a header of their own (RFC 9421 and draft-cavage; RFC 9449), or
// S3's version 2 format, which signs the bucket name that Host may contain.
func isHostSigned(req *http.Request) bool {
	authorization := header.Get(req.Header, "Authorization")
	scheme, _, _ := strings.Cut(authorization, " ")
	return hasSignatureParameter(authorization) || hasSignatureParameter(req.URL.RawQuery) ||
		header.Get(req.Header, "Signature") != "" || header.Get(req.Header, "DPoP") != "" ||
		slices.Contains([]string{"AWS", "GOOG1", "OBS", "OSS"}, strings.ToUpper(scheme))
}

// hasSignatureParameter reports whether a list of name=value pairs has a name that
// ends in "Signature" or "SignedHeaders" in any case, or is Hawk's "mac" or "bewit".
func hasSignatureParameter(parameters string) bool {
	for parameter := range strings.FieldsFuncSeq(parameters, func(r rune) bool { return strings.ContainsRune(" \t,;&", r) }) {
		escapedName, value, _ := strings.Cut(parameter, "=")
		name, _ := url.QueryUnescape(escapedName)
		isPadding := strings.Trim(value, "=") == "" // of a base64 token
		if !isPadding && (header.HasSuffix(name, "Signature", "SignedHeaders") || header.Equal(name, "bewit") || header.Equal(name, "mac") && value[0] == '"') {
			return true
		}
	}
	return false
}
