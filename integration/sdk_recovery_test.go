package integration

import (
	"context"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	azruntime "github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	consul "github.com/hashicorp/consul/api/v2"
	vault "github.com/hashicorp/vault/api"
	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/openai/openai-go/v4"
	"github.com/openai/openai-go/v4/auth"
	"github.com/openai/openai-go/v4/option"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

// The tests in this file verify that each recipe preserves its SDK's own error recovery.

func getBaseTransport(client *http.Client) *http.Transport {
	return client.Transport.(*httpretry.Transport).Base.(*http.Transport)
}

func Test408IsStillRetried(t *testing.T) {
	for _, sdk := range sdkCases {
		if slices.Contains([]string{"azcore", "openai", "minio"}, sdk.name) {
			server := startFaultServer(t, sdk.newBackend(t))
			server.setFaults(respondWith(408, ""))
			assert.NoError(t, sdk.newCalls(t, server.url, true).read(t.Context()), sdk.name)
		}
	}
}

func TestMinIOStillRetriesRegionAndEmbeddedErrors(t *testing.T) {
	server := startFaultServer(t, newS3Backend(t))
	options, err := newMinIOOptions(credentials.NewStaticV4("id", "secret", ""))
	require.NoError(t, err)
	client, err := minio.New(strings.TrimPrefix(server.url, "http://"), options)
	require.NoError(t, err)
	require.NoError(t, getError(client.PutObject(t.Context(), *bucket, "a", strings.NewReader("x"), 1, minio.PutObjectOptions{})))

	server.setFaults(respondWith(400, "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"))
	require.NoError(t, client.RemoveObject(t.Context(), *bucket, "b", minio.RemoveObjectOptions{}), "the SDK corrects the region")
	requests, _ := server.getHistory()
	assert.Contains(t, requests[len(requests)-1].Header.Get("Authorization"), "eu-west-1")

	core := minio.Core{Client: client}
	id, err := core.NewMultipartUpload(t.Context(), *bucket, "c", minio.PutObjectOptions{})
	require.NoError(t, err)
	part, err := core.PutObjectPart(t.Context(), *bucket, "c", id, 1, strings.NewReader("x"), 1, minio.PutObjectPartOptions{})
	require.NoError(t, err)
	server.setFaults(respondWith(200, "<Error><Code>InternalError</Code><Message>oops</Message></Error>"))
	_, err = core.CompleteMultipartUpload(t.Context(), *bucket, "c", id, []minio.CompletePart{{PartNumber: 1, ETag: part.ETag}}, minio.PutObjectOptions{})
	assert.NoError(t, err, "the SDK retries an error embedded in a 200")
}

func putWithAzure(ctx context.Context, options policy.ClientOptions, url string, body io.ReadSeekCloser) (int, error) {
	req, _ := azruntime.NewRequest(ctx, http.MethodPut, url)
	_ = req.SetBody(body, "text/plain")
	resp, err := azruntime.NewPipeline("test", "v1.0.0", azruntime.PipelineOptions{}, &options).Do(req)
	if err != nil {
		return 0, err
	}
	return resp.StatusCode, resp.Body.Close()
}

func TestAzureRetriesFileUpload(t *testing.T) {
	for failures, expected := range map[int]int{2: 200, 6: 200, 100: 500} { // Transport makes 4 attempts for each of the SDK's 4
		server, options := startFaultServer(t, newJSONHandler("{}")), newAzureOptions()
		server.setFaults(slices.Repeat([]fault{respondWith(500, "")}, failures)...)
		options.Retry.RetryDelay = time.Millisecond
		status, err := putWithAzure(withoutBackoff(t), options, server.url, testutil.OpenTempFile(t, "payload", 0).File)
		require.NoError(t, err)
		assert.Equal(t, []int{expected, min(failures+1, 16)}, []int{status, server.requestCount()})
	}
}

func TestAzureRecipePreservesTryTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		options := newAzureOptions()
		options.Retry.TryTimeout = time.Second
		options.Transport.(*http.Client).Transport.(*httpretry.Transport).Base = testutil.NewScriptedTransport(t, testutil.Hang, testutil.Respond(200))
		status, err := putWithAzure(t.Context(), options, apiURL, testutil.OpenTempFile(t, "payload", 0))
		assert.Equal(t, []any{200, nil}, []any{status, err})
	})
}

type subjectToken struct{}

func (subjectToken) TokenType() auth.SubjectTokenType                        { return auth.SubjectTokenTypeJWT }
func (subjectToken) GetToken(context.Context, auth.HTTPDoer) (string, error) { return "subject", nil }

func TestOpenAIRefreshesTokenAfter401(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		token := ""
		serveInMemory(t, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			switch {
			case r.URL.Path == "/oauth/token":
				token += "t"
				newJSONHandler(`{"access_token":"`+token+`","expires_in":3600}`)(w, r)
			case r.Header.Get("Authorization") == "Bearer t":
				w.WriteHeader(http.StatusUnauthorized)
			default:
				newJSONHandler(`{"id":"x"}`)(w, r)
			}
		})
		client, _ := newOpenAIClient()
		identity := auth.WorkloadIdentity{IdentityProviderID: "p", ServiceAccountID: "s", Provider: subjectToken{}}
		_, err := client.Chat.Completions.New(t.Context(), openai.ChatCompletionNewParams{Model: "m"}, option.WithBaseURL("https://api.test"), option.WithWorkloadIdentity(identity))
		assert.Equal(t, []any{nil, "tt"}, []any{err, token})
	})
}

func TestConsulHealthStatusIsNotRetried(t *testing.T) {
	for status, expected := range map[int]string{429: consul.HealthWarning, 503: consul.HealthCritical} {
		server := startFaultServer(t, newJSONHandler("{}"))
		server.setFaults(respondWith(502, ""), respondWith(status, "[]"))
		config := &consul.Config{Address: server.url}
		client, err := consul.NewClient(config)
		require.NoError(t, err)
		wrapConsul(config)
		state, _, err := client.Agent().AgentHealthServiceByName("web")
		assert.Equal(t, []any{expected, nil, 2}, []any{state, err, server.requestCount()})
	}
}

func TestVaultRetriesWriteOnlyOnReplicationLag(t *testing.T) {
	server := startFaultServer(t, newJSONHandler("{}"))
	config := vault.DefaultConfig()
	config.Address, config.MinRetryWait, config.MaxRetryWait = server.url, 1, 1
	client, err := vault.NewClient(config)
	require.NoError(t, err)
	wrapVault(client, config)
	server.setFaults(respondWith(412, "{}"), afterProcessing(dropConnection))
	require.Error(t, getError(client.Logical().WriteWithContext(t.Context(), "transit/keys/k/rotate", nil)))
	requests, writes := server.getHistory()
	assert.Equal(t, []int{2, 1}, []int{len(requests), writes})
}
