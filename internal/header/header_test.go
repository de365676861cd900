package header_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/header"
)

func TestAccessorsAreCaseInsensitive(t *testing.T) {
	h := http.Header{"accept-ranges": {" ", " none , Bytes "}, "ACCEPT-RANGES": {""}, "Accept": {"x"}}
	assert.Len(t, header.Values(h, "Accept-Ranges"), 3)
	assert.Equal(t, "none , Bytes", header.Get(h, "Accept-Ranges"))
	assert.True(t, header.HasToken(h, "Accept-Ranges", "bytes"))
	assert.False(t, header.HasToken(h, "Accept-Ranges", "byte"))

	header.Set(h, "accept-Ranges", "new")
	assert.Equal(t, http.Header{"Accept-Ranges": {"new"}, "Accept": {"x"}}, h)
}

func TestPrefixAndSuffixAreCaseInsensitive(t *testing.T) {
	formatResult := func(s string, ok bool) string { return fmt.Sprint(s, " ", ok) }
	assert.Equal(t, "Key true", formatResult(header.CutPrefix("API-Key", "api-")))
	assert.Equal(t, "API true", formatResult(header.CutSuffix("API-Key", "-KEY")))
	assert.Equal(t, "API-Keys false", formatResult(header.CutSuffix("API-Keys", "-key")))
	assert.True(t, header.HasSuffix("API-Key", "-Token", "-KEY"))
	assert.Equal(t, "A false", formatResult(header.CutPrefix("A", "api-")))
	assert.False(t, header.HasSuffix("API-Keys", "-key", "X-API-Keys"))
}

func TestHashCredential(t *testing.T) {
	hashHeader := func(name, value string) uint64 {
		return header.HashCredential(http.Header{name: {value}, "Accept": {value}})
	}
	for _, name := range []string{"Authorization", "x-api-key", "X-Goog-Api-Key", "apikey", "Ocp-Apim-Subscription-Key", "X-Shopify-Access-Token", "X-Auth-Token", "PRIVATE-TOKEN"} {
		assert.NotEqual(t, hashHeader(name, "a"), hashHeader(name, "b"), name)
	}
	assert.NotEqual(t, hashHeader("X-Api-Key", ":a"), hashHeader("X-Api-Key", ":b"))
	assert.NotEqual(t, hashHeader("X-Api-Key", ",a"), hashHeader("X-Api-Key", ",b"))
	assert.Zero(t, header.HashCredential(http.Header{"Authorization": nil}))
	assert.Equal(t, hashHeader("Idempotency-Key", "a"), hashHeader("Idempotency-Key", "b"))
	assert.Equal(t, hashHeader("Authorization", "AWS4-HMAC-SHA256 Credential=id, Signature=1"), hashHeader("Authorization", "AWS4-HMAC-SHA256 Credential=id, Signature=2"))
	assert.Equal(t, hashHeader("Authorization", "SharedKey account:1"), hashHeader("Authorization", "SharedKey account:2"))
}
