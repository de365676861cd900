package integration

// These tests cover the SDK features that assert their transport is an *http.Transport.

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-github/v94/github"
	vault "github.com/hashicorp/vault/api"
	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
)

// startUnixProxy returns the unix:// address of a reverse proxy to targetURL.
func startUnixProxy(t *testing.T, targetURL string) string {
	dir, err := os.MkdirTemp("", "") // t.TempDir can exceed the length limit of a socket path
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	listener, err := net.Listen("unix", filepath.Join(dir, "socket"))
	require.NoError(t, err)
	target, err := url.Parse(targetURL)
	require.NoError(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: httputil.NewSingleHostReverseProxy(target)}}
	server.Start()
	t.Cleanup(server.Close)
	return "unix://" + listener.Addr().String()
}

func TestVaultRecipeSupportsPoolSettersAndClone(t *testing.T) {
	for name, setAddress := range map[string]func(*testing.T, *vault.Config, string){
		"TCP": func(_ *testing.T, c *vault.Config, url string) { c.Address, c.AgentAddress = url, "" },
		"unix Address": func(t *testing.T, c *vault.Config, url string) {
			c.Address, c.AgentAddress = startUnixProxy(t, url), ""
		},
		"unix AgentAddress": func(t *testing.T, c *vault.Config, url string) { c.AgentAddress = startUnixProxy(t, url) },
	} {
		t.Run(name, func(t *testing.T) {
			server, config := startFaultServer(t, newJSONHandler("{}")), vault.DefaultConfig()
			config.Address = server.url
			setAddress(t, config, server.url)
			client, err := vault.NewClient(config)
			require.NoError(t, err)
			client.SetMaxIdleConnections(7)
			client.SetDisableKeepAlives(true)
			wrapVault(client, config)

			pool := getBaseTransport(config.HttpClient)
			assert.Equal(t, 7, pool.MaxIdleConns)
			assert.True(t, pool.DisableKeepAlives)
			assert.Panics(t, func() { client.SetMaxIdleConnections(8) }, "the manual requires setters before the recipe because of this panic")

			clone, err := client.Clone()
			require.NoError(t, err)
			for _, c := range []*vault.Client{client, clone} {
				server.setFaults(respondWith(503, "{}"))
				require.NoError(t, getError(c.Logical().ReadWithContext(withoutBackoff(t), "secret/k")))
				requests, _ := server.getHistory()
				require.Len(t, requests, 2)
				assert.Equal(t, "1", requests[1].Header.Get("Retry-Attempt"))

				server.setFaults(afterProcessing(respondWith(502, "{}")))
				require.Error(t, getError(c.Logical().WriteWithContext(withoutBackoff(t), "transit/keys/k/rotate", nil)))
				assert.Equal(t, 1, server.requestCount(), "a non-idempotent write is sent once")
			}
		})
	}
}

func TestMinIOCertificateCredentialsRequireSeparateClient(t *testing.T) {
	sts := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `<AssumeRoleWithCertificateResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleWithCertificateResult>
			<Credentials><AccessKeyId>sts-key</AccessKeyId><SecretAccessKey>secret</SecretAccessKey><Expiration>2100-01-01T00:00:00Z</Expiration></Credentials>
			</AssumeRoleWithCertificateResult></AssumeRoleWithCertificateResponse>`)
	}))
	defer sts.Close()
	server := startFaultServer(t, newS3Backend(t))
	listBuckets := func(creds *credentials.Credentials) error {
		options, err := newMinIOOptions(creds)
		require.NoError(t, err)
		client, err := minio.New(strings.TrimPrefix(server.url, "http://"), options)
		require.NoError(t, err)
		return getError(client.ListBuckets(withoutBackoff(t)))
	}

	require.ErrorContains(t, listBuckets(credentials.New(&credentials.STSCertificateIdentity{STSEndpoint: sts.URL})), "http.Transport")

	server.setFaults(respondWith(503, ""))
	require.NoError(t, listBuckets(newMinIOCertificateCredentials(sts.URL, tls.Certificate{}, sts.Client().Transport.(*http.Transport))))
	requests, _ := server.getHistory()
	require.Len(t, requests, 2)
	assert.Equal(t, "1", requests[1].Header.Get("Retry-Attempt"))
	assert.Contains(t, requests[1].Header.Get("Authorization"), "sts-key")
}

// The recipe needs no WithEnvProxy: its Base is http.DefaultTransport, which reads the proxy variables.
func TestGitHubRejectsWithEnvProxy(t *testing.T) {
	_, err := github.NewClient(github.WithTransport(&httpretry.Transport{}), github.WithEnvProxy())
	assert.ErrorContains(t, err, "environment proxy")
}
