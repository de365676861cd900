package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"github.com/go-resty/resty/v2"
	"github.com/google/go-github/v94/github"
	"github.com/minio/minio-go/v7"
	"github.com/openai/openai-go/v4"
	"github.com/openai/openai-go/v4/option"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v87"
	"golang.org/x/oauth2"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/httpretry/httpretry"
)

// sdkCalls are an idempotent read and a non-idempotent write through one SDK.
type sdkCalls struct{ read, write func(context.Context) error }

type sdkCase struct {
	name           string
	newBackend     func(*testing.T) http.Handler
	newCalls       func(t *testing.T, url string, sdkRetries bool) sdkCalls
	errorBody      string
	extractMessage func(error) (message string, ok bool)
	attempts       map[bool]int // expected against a failing server, keyed by whether SDK retries are enabled
}

func newJSONBackend(*testing.T) http.Handler {
	return newJSONHandler(`{"id":"x","access_token":"t"}`)
}

func newMessageExtractor[E error](message func(E) string) func(error) (string, bool) {
	return func(err error) (string, bool) {
		if e, ok := errors.AsType[E](err); ok {
			return message(e), true
		}
		return "", false
	}
}

func getError[T any](_ T, err error) error { return err }

// statusError is the error type for clients that define none.
type statusError string

func (e statusError) Error() string { return string(e) }

func sendRequest(ctx context.Context, client *http.Client, method, url string, body io.Reader) error {
	req, _ := http.NewRequestWithContext(ctx, method, url, body)
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	responseBody, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		return statusError(responseBody)
	}
	return err
}

func newHTTPCalls(client *http.Client, url string) sdkCalls {
	return sdkCalls{
		func(ctx context.Context) error { return sendRequest(ctx, client, "GET", url, nil) },
		func(ctx context.Context) error {
			return sendRequest(ctx, client, "POST", url, strings.NewReader("order"))
		},
	}
}

// newOpenAITestClient connects to a loopback server without TLS. option.WithUnsafeAllowHTTP would bypass Transport.
func newOpenAITestClient(url string, sdkRetries bool) (openai.Client, []option.RequestOption) {
	client, base := newOpenAIClient()
	base.DialTLSContext = base.DialContext
	options := []option.RequestOption{option.WithBaseURL(strings.Replace(url, "http:", "https:", 1)), option.WithAPIKey("key")}
	if !sdkRetries {
		options = append(options, option.WithMaxRetries(0))
	}
	return client, options
}

func newGitHubTestClient(t *testing.T, url string) *github.Client {
	client, err := newGitHubClient()
	require.NoError(t, err)
	client, err = client.Clone(github.WithURLs(new(url+"/"), nil))
	require.NoError(t, err)
	return client
}

func startReverseProxy(t *testing.T, target string) string {
	u, _ := url.Parse(target)
	proxy := wrapProxy(httputil.NewSingleHostReverseProxy(u))
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	server := httptest.NewUnstartedServer(proxy)
	server.Config.BaseContext = func(net.Listener) context.Context { return withoutBackoff(t) }
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}

var sdkCases = []sdkCase{
	{
		name: "aws", newBackend: newS3Backend, attempts: map[bool]int{false: 4, true: 6},
		newCalls: func(_ *testing.T, url string, sdkRetries bool) sdkCalls {
			client, n := newS3TestClient(url, sdkRetries), 0
			return sdkCalls{
				func(ctx context.Context) error {
					return getError(client.ListObjectsV2(ctx, &s3.ListObjectsV2Input{Bucket: bucket}))
				},
				func(ctx context.Context) error {
					n++
					return getError(client.PutObject(ctx, &s3.PutObjectInput{Bucket: bucket, Key: new(fmt.Sprint(n)), IfNoneMatch: aws.String("*"), Body: strings.NewReader("x")}))
				},
			}
		},
		errorBody:      "<Error><Code>InternalError</Code><Message>oops</Message></Error>",
		extractMessage: newMessageExtractor(smithy.APIError.ErrorMessage),
	},
	{
		name: "stripe", newBackend: newJSONBackend, attempts: map[bool]int{false: 4, true: 12},
		newCalls: func(_ *testing.T, url string, sdkRetries bool) sdkCalls {
			client := newStripeClient("sk_test_key", func(config *stripe.BackendConfig) {
				config.URL, config.LeveledLogger = &url, &stripe.LeveledLogger{Level: stripe.LevelNull}
				if !sdkRetries {
					config.MaxNetworkRetries = stripe.Int64(0)
				}
			})
			return sdkCalls{
				func(ctx context.Context) error { return getError(client.V1Charges.Retrieve(ctx, "ch_1", nil)) },
				func(ctx context.Context) error {
					return getError(client.V1Charges.Create(ctx, &stripe.ChargeCreateParams{Amount: stripe.Int64(500)}))
				},
			}
		},
		errorBody:      `{"error":{"type":"api_error","message":"oops"}}`,
		extractMessage: newMessageExtractor(func(e *stripe.Error) string { return e.Msg }),
	},
	{
		name: "openai", newBackend: newJSONBackend, attempts: map[bool]int{false: 4, true: 6},
		newCalls: func(_ *testing.T, url string, sdkRetries bool) sdkCalls {
			client, options := newOpenAITestClient(url, sdkRetries)
			return sdkCalls{
				func(ctx context.Context) error {
					return getError(client.Chat.Completions.New(withIdempotentPOST(ctx), openai.ChatCompletionNewParams{Model: "m"}, options...))
				},
				func(ctx context.Context) error {
					return getError(client.Batches.New(ctx, openai.BatchNewParams{InputFileID: "f"}, options...))
				},
			}
		},
		errorBody:      `{"error":{"message":"oops"}}`,
		extractMessage: newMessageExtractor(func(e *openai.Error) string { return e.Message }),
	},
	{
		name: "github", attempts: map[bool]int{false: 4},
		newBackend: func(*testing.T) http.Handler { return newJSONHandler(`{"id":1}`) },
		newCalls: func(t *testing.T, url string, _ bool) sdkCalls {
			client := newGitHubTestClient(t, url)
			return sdkCalls{
				func(ctx context.Context) error { _, _, err := client.Repositories.Get(ctx, "o", "r"); return err },
				func(ctx context.Context) error {
					_, _, err := client.Repositories.Create(ctx, "o", github.CreateRepositoryRequest{Name: "r"})
					return err
				},
			}
		},
		errorBody:      `{"message":"oops"}`,
		extractMessage: newMessageExtractor(func(e *github.ErrorResponse) string { return e.Message }),
	},
	{
		name: "oauth2 client", newBackend: newJSONBackend, attempts: map[bool]int{false: 4},
		newCalls: func(t *testing.T, url string, _ bool) sdkCalls {
			client := newOAuth2Client(t.Context(), &oauth2.Config{}, &oauth2.Token{AccessToken: "t"})
			return newHTTPCalls(client, url)
		},
		errorBody: "oops", extractMessage: newMessageExtractor(statusError.Error),
	},
	{
		// resty sets no retry header, so its attempts multiply with Transport's.
		name: "resty", newBackend: newJSONBackend, attempts: map[bool]int{false: 4, true: 12},
		newCalls: func(_ *testing.T, url string, sdkRetries bool) sdkCalls {
			client := wrapResty(resty.New()).SetBaseURL(url)
			if sdkRetries {
				client.SetRetryCount(2).SetRetryMaxWaitTime(time.Millisecond).AddRetryAfterErrorCondition()
			}
			execute := func(r *resty.Request, method string) error {
				var failure struct{ Message statusError }
				resp, err := r.SetError(&failure).Execute(method, "/")
				if err == nil && resp.IsError() {
					return failure.Message
				}
				return err
			}
			return sdkCalls{
				func(ctx context.Context) error { return execute(client.R().SetContext(ctx), "GET") },
				func(ctx context.Context) error {
					return execute(client.R().SetContext(ctx).SetBody(map[string]int{"n": 1}), "POST")
				},
			}
		},
		errorBody: `{"message":"oops"}`, extractMessage: newMessageExtractor(statusError.Error),
	},
	{
		// client-go's retries cannot be disabled, but it does not retry a 500 without Retry-After.
		name: "client-go", newBackend: func(*testing.T) http.Handler { return newJSONHandler(configMap) }, attempts: map[bool]int{false: 4},
		newCalls: func(t *testing.T, url string, _ bool) sdkCalls {
			return newKubernetesCalls(t, &rest.Config{Host: url}, true)
		},
		errorBody:      `{"kind":"Status","apiVersion":"v1","status":"Failure","message":"oops","code":500}`,
		extractMessage: newMessageExtractor(func(e *apierrors.StatusError) string { return e.ErrStatus.Message }),
	},
	{
		name: "azcore", newBackend: newJSONBackend, attempts: map[bool]int{false: 4, true: 16},
		newCalls: func(_ *testing.T, url string, sdkRetries bool) sdkCalls {
			return newAzureCalls(url, nil, sdkRetries, time.Millisecond)
		},
		errorBody: `{"error":{"code":"oops"}}`, extractMessage: newMessageExtractor(func(e *azcore.ResponseError) string { return e.ErrorCode }),
	},
	{
		name: "minio", newBackend: newS3Backend, attempts: map[bool]int{false: 4, true: 40},
		newCalls: func(t *testing.T, url string, sdkRetries bool) sdkCalls {
			return newMinIOCalls(t, url, nil, sdkRetries)
		},
		errorBody:      "<Error><Code>InternalError</Code><Message>oops</Message></Error>",
		extractMessage: newMessageExtractor(func(e minio.ErrorResponse) string { return e.Message }),
	},
	{
		name: "connect", attempts: map[bool]int{false: 4},
		newBackend: func(*testing.T) http.Handler { return newConnectHandler(connect.StreamTypeUnary, echoMessages) },
		newCalls:   func(_ *testing.T, url string, _ bool) sdkCalls { return newConnectCalls(url, httpretry.NewClient()) },
		errorBody:  `{"code":"internal","message":"oops"}`, extractMessage: newMessageExtractor((*connect.Error).Message),
	},
	{
		// The caller also uses httpretry: 4 attempts for its first request, and 1 for each of its 3 retries.
		name: "ReverseProxy", newBackend: newJSONBackend, attempts: map[bool]int{false: 4, true: 7},
		newCalls: func(t *testing.T, url string, callerRetries bool) sdkCalls {
			client := &http.Client{}
			if callerRetries {
				client = httpretry.NewClient()
			}
			return newHTTPCalls(client, startReverseProxy(t, url))
		},
		errorBody: "oops", extractMessage: newMessageExtractor(statusError.Error),
	},
}

func TestSDKs(t *testing.T) {
	for _, sdk := range sdkCases {
		for sdkRetries, attempts := range sdk.attempts {
			t.Run(fmt.Sprintf("%s/SDK retries %v", sdk.name, sdkRetries), func(t *testing.T) {
				t.Parallel()
				server := startFaultServer(t, sdk.newBackend(t))
				calls := sdk.newCalls(t, server.url, sdkRetries)
				failure := respondWith(500, sdk.errorBody)

				server.setFaults(dropConnection, failure)
				require.NoError(t, calls.read(withoutBackoff(t)), "a read succeeds after transient failures")
				assert.Equal(t, 3, server.requestCount())

				server.setFaults(respondWith(429, sdk.errorBody))
				err := calls.write(withoutBackoff(t))
				requests, writes := server.getHistory()
				if sdk.name == "connect" || sdk.name == "client-go" { // their handlers can return 429 after processing
					assert.Equal(t, []any{true, 1}, []any{err != nil, len(requests)})
				} else {
					require.NoError(t, err, "a throttled write is retried")
					assert.Equal(t, []int{2, 1}, []int{len(requests), writes})
				}

				// With SDK retries enabled, the SDK resends a write regardless of Transport.
				for _, lostResponse := range []fault{failure, dropConnection} {
					if !sdkRetries {
						server.setFaults(afterProcessing(lostResponse))
						err := calls.write(withoutBackoff(t))
						_, writes := server.getHistory()
						assert.Equal(t, 1, writes, "a write is processed once")
						assert.Equal(t, sdk.name == "stripe", err == nil, "only a write with an idempotency key is retried: %v", err)
					}
				}

				server.setFaults(slices.Repeat([]fault{failure}, 100)...)
				err = calls.read(withoutBackoff(t))
				message, ok := sdk.extractMessage(err)
				assert.True(t, ok, "%T: %v", err, err)
				assert.Equal(t, "oops", message)
				assert.Equal(t, attempts, server.requestCount())
			})
		}
	}
}

// stripe-go sets no retry header.
func TestStripeRetriesMultiplyOnNetworkErrors(t *testing.T) {
	stripe := sdkCases[slices.IndexFunc(sdkCases, func(s sdkCase) bool { return s.name == "stripe" })]
	for sdkRetries, attempts := range map[bool]int{false: 4, true: 12} {
		server := startFaultServer(t, newJSONBackend(t))
		server.setFaults(slices.Repeat([]fault{dropConnection}, 100)...)
		ctx := httpretry.WithPolicy(t.Context(), func(p *httpretry.Policy) { p.MaxAttempts, p.MaxDelay = 4, time.Millisecond })
		require.Error(t, stripe.newCalls(t, server.url, sdkRetries).write(ctx))
		assert.Equal(t, attempts, server.requestCount())
	}
}
