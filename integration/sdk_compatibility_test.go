package integration

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	azruntime "github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/go-resty/resty/v2"
	"github.com/google/go-github/v94/github"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/openai/openai-go/v4"
	"github.com/openai/openai-go/v4/option"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v87"
	"golang.org/x/oauth2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

type dialFunc = func(context.Context, string, string) (net.Conn, error)

// serveInMemory returns a dial function that connects to handler, and installs it in http.DefaultTransport.
// With no sockets, an SDK's timeouts elapse in virtual time.
func serveInMemory(t *testing.T, handler http.HandlerFunc) dialFunc {
	dial := httptest.NewTestServer(t, handler).Client().Transport.(*http.Transport).DialContext
	original := http.DefaultTransport
	http.DefaultTransport = &http.Transport{DialContext: dial, DialTLSContext: dial}
	t.Cleanup(func() { http.DefaultTransport = original })
	return dial
}

const apiURL = "http://api.test"

// sdkReaders each return a read call through one SDK, with the manual's recipe or with the SDK's defaults.
var sdkReaders = map[string]func(t *testing.T, dial dialFunc, useRecipe bool) func(context.Context) error{
	"aws": func(_ *testing.T, dial dialFunc, useRecipe bool) func(context.Context) error {
		cfg := aws.Config{Region: "test", BaseEndpoint: new(apiURL), Credentials: aws.AnonymousCredentials{}}
		cfg.HTTPClient = awshttp.NewBuildableClient().WithTimeout(time.Minute).WithTransportOptions(func(tr *http.Transport) { tr.DialContext = dial }).Freeze()
		client := s3.NewFromConfig(cfg)
		if useRecipe {
			client = newS3Client(cfg)
		}
		return func(ctx context.Context) error {
			return getError(client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: bucket, Key: new("k")}))
		}
	},
	"azure": func(_ *testing.T, dial dialFunc, useRecipe bool) func(context.Context) error {
		var options policy.ClientOptions
		if useRecipe {
			options = newAzureOptions()
			getBaseTransport(options.Transport.(*http.Client)).DialContext = dial
		} else {
			options.Transport = http.DefaultClient
		}
		pipeline := azruntime.NewPipeline("test", "v1.0.0", azruntime.PipelineOptions{}, &options)
		return func(ctx context.Context) error {
			req, _ := azruntime.NewRequest(ctx, http.MethodGet, apiURL)
			return getError(pipeline.Do(req))
		}
	},
	"client-go": func(t *testing.T, dial dialFunc, useRecipe bool) func(context.Context) error {
		config := &rest.Config{Host: apiURL, Dial: dial, Timeout: time.Minute}
		if useRecipe {
			wrapKubernetes(config)
		}
		client, err := dynamic.NewForConfig(config)
		require.NoError(t, err)
		return func(ctx context.Context) error {
			return getError(client.Resource(schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}).Get(ctx, "c", metav1.GetOptions{}))
		}
	},
	"connect": func(_ *testing.T, _ dialFunc, useRecipe bool) func(context.Context) error {
		client, interceptors := &http.Client{}, []connect.ClientInterceptor{}
		if useRecipe {
			client.Transport, interceptors = &httpretry.Transport{}, append(interceptors, markIdempotentRPCs)
		}
		rpc := connect.NewClient(connecthttp.NewTransport(client, apiURL, connecthttp.WithProtoJSON()), interceptors...)
		spec := connect.Spec{Procedure: procedure, StreamType: connect.StreamTypeUnary}
		return func(ctx context.Context) error { return rpc.CallUnary(ctx, spec, &message{}, &message{}) }
	},
	"github": func(t *testing.T, _ dialFunc, useRecipe bool) func(context.Context) error {
		client, err := github.NewClient(github.WithURLs(new(apiURL+"/"), nil))
		require.NoError(t, err)
		if useRecipe {
			client = newGitHubTestClient(t, apiURL)
		}
		return func(ctx context.Context) error { _, _, err := client.Repositories.Get(ctx, "o", "r"); return err }
	},
	"minio": func(t *testing.T, dial dialFunc, useRecipe bool) func(context.Context) error {
		client := newMinIOTestClient(t, dial, useRecipe)
		return func(ctx context.Context) error { return getError(client.BucketExists(ctx, *bucket)) }
	},
	"oauth2": func(t *testing.T, _ dialFunc, useRecipe bool) func(context.Context) error {
		config, token := &oauth2.Config{}, &oauth2.Token{AccessToken: "t"}
		if useRecipe {
			return newHTTPCalls(newOAuth2Client(t.Context(), config, token), apiURL).read
		}
		return newHTTPCalls(config.Client(t.Context(), token), apiURL).read
	},
	"openai": func(_ *testing.T, _ dialFunc, useRecipe bool) func(context.Context) error {
		client := openai.NewClient()
		if useRecipe {
			client, _ = newOpenAIClient()
		}
		return func(ctx context.Context) error {
			return getError(client.Models.Get(ctx, "m", option.WithBaseURL("https://api.test"), option.WithAPIKey("key")))
		}
	},
	"resty": func(_ *testing.T, dial dialFunc, useRecipe bool) func(context.Context) error {
		client := resty.New().SetTimeout(time.Minute).SetProxy("http://proxy.test")
		client.GetClient().Transport.(*http.Transport).DialContext = dial
		if useRecipe {
			wrapResty(client)
		}
		return func(ctx context.Context) error { return getError(client.R().SetContext(ctx).Get(apiURL)) }
	},
	"ReverseProxy": func(_ *testing.T, _ dialFunc, useRecipe bool) func(context.Context) error {
		proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "api.test"})
		if useRecipe {
			wrapProxy(proxy)
		}
		return func(ctx context.Context) (failure error) {
			proxy.ErrorHandler = func(_ http.ResponseWriter, _ *http.Request, err error) { failure = err }
			proxy.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, "GET", "/", nil))
			return failure
		}
	},
	"retryablehttp": func(_ *testing.T, dial dialFunc, useRecipe bool) func(context.Context) error {
		c := retryablehttp.NewClient()
		c.Logger, c.HTTPClient.Timeout, c.HTTPClient.Transport.(*http.Transport).DialContext = nil, time.Minute, dial
		if useRecipe {
			wrapRetryableClient(c)
		}
		return newHTTPCalls(c.StandardClient(), apiURL).read
	},
	"stripe": func(_ *testing.T, _ dialFunc, useRecipe bool) func(context.Context) error {
		configure := func(config *stripe.BackendConfig) {
			config.URL, config.LeveledLogger = new(apiURL), &stripe.LeveledLogger{Level: stripe.LevelNull}
		}
		var config stripe.BackendConfig
		configure(&config)
		client := stripe.NewClient("sk_test_key", stripe.WithBackends(stripe.NewBackendsWithConfig(&config)))
		if useRecipe {
			client = newStripeClient("sk_test_key", configure)
		}
		return func(ctx context.Context) error { return getError(client.V1Charges.Retrieve(ctx, "ch_1", nil)) }
	},
}

func newMinIOTestClient(t *testing.T, dial dialFunc, useRecipe bool) *minio.Client {
	options, err := newMinIOOptions(credentials.NewStaticV4("id", "secret", ""))
	require.NoError(t, err)
	base := options.Transport.(*httpretry.Transport).Base.(*http.Transport)
	options.Region, base.DialContext = "test", dial
	if !useRecipe {
		options.Transport = base
	}
	client, err := minio.New("api.test", options)
	require.NoError(t, err)
	return client
}

func TestRecipesPreserveRequestsAndTimeouts(t *testing.T) {
	const longTimeout = 24 * time.Hour
	type behavior struct {
		request                string
		failed, hung, timedOut bool
		firstAttemptDuration   time.Duration // until the client abandons an unresponsive server
	}
	for name, newReader := range sdkReaders {
		observe := func(t *testing.T, useRecipe, unresponsive bool, deadline time.Duration) (b behavior) {
			synctest.Test(t, func(t *testing.T) {
				start, observations := time.Now(), make(chan behavior, 100)
				dial := serveInMemory(t, func(w http.ResponseWriter, r *http.Request) {
					r.Header.Del("Amz-Sdk-Invocation-Id")
					request := fmt.Sprint(r.Method, r.RequestURI, r.Header)
					if unresponsive {
						testutil.NeverRespond(w, r)
					}
					observations <- behavior{request: request, firstAttemptDuration: time.Since(start)}
					newJSONHandler(map[bool]string{true: `""`, false: configMap}[name == "connect"])(w, r)
				})
				err := newReader(t, dial, useRecipe)(testutil.WithTimeout(t, deadline))
				elapsed := time.Since(start)
				b = <-observations
				b.failed, b.hung, b.timedOut = err != nil, elapsed >= longTimeout, elapsed == deadline
			})
			return b
		}
		t.Run(name, func(t *testing.T) {
			healthy := observe(t, true, false, longTimeout)
			assert.False(t, healthy.failed)
			assert.Equal(t, observe(t, false, false, longTimeout), healthy, "healthy server")
			assert.Equal(t, observe(t, false, true, longTimeout), observe(t, true, true, longTimeout), "unresponsive server")
			withDeadline := observe(t, true, true, time.Second)
			assert.True(t, withDeadline.timedOut)
			assert.Equal(t, observe(t, false, true, time.Second), withDeadline, "1s deadline")
		})
	}
}

func TestMinIOObjectIsNotDecompressed(t *testing.T) {
	var stored bytes.Buffer
	gzipWriter := gzip.NewWriter(&stored)
	_, _ = io.WriteString(gzipWriter, "text")
	require.NoError(t, gzipWriter.Close())
	synctest.Test(t, func(t *testing.T) {
		client := newMinIOTestClient(t, serveInMemory(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			w.Header().Set("Last-Modified", time.Now().UTC().Format(http.TimeFormat))
			_, _ = w.Write(stored.Bytes())
		}), true)
		object, err := client.GetObject(t.Context(), *bucket, "k", minio.GetObjectOptions{})
		require.NoError(t, err)
		defer object.Close()
		actual, err := io.ReadAll(object)
		require.NoError(t, err)
		assert.Equal(t, stored.Bytes(), actual)
	})
}

func TestRestyRecipePreservesTLSConfig(t *testing.T) {
	server := httptest.NewUnstartedServer(newJSONHandler("{}"))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	roots := server.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
	assert.NoError(t, getError(wrapResty(resty.New().SetTLSClientConfig(&tls.Config{RootCAs: roots})).R().Get(server.URL)))
}

func TestOAuth2TokenRequestIsNotRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tokens := testutil.NewScriptedTransport(t, testutil.FailWith(testutil.ErrRefused))
		ctx, start := context.WithValue(t.Context(), oauth2.HTTPClient, &http.Client{Transport: tokens}), time.Now()
		config := &oauth2.Config{Endpoint: oauth2.Endpoint{TokenURL: apiURL, AuthStyle: oauth2.AuthStyleInHeader}}
		require.Error(t, newHTTPCalls(newOAuth2Client(ctx, config, &oauth2.Token{RefreshToken: "r"}), apiURL).read(testutil.WithTimeout(t, time.Second)))
		assert.Equal(t, []any{1, time.Duration(0)}, []any{tokens.RequestCount(), time.Since(start)})
	})
}

func TestConnectResourceExhaustedIsNotRetried(t *testing.T) {
	server := startFaultServer(t, newConnectHandler(connect.StreamTypeUnary, func(connect.ServerStream) error {
		return connect.NewError(connect.CodeResourceExhausted, "quota exceeded")
	}))
	err := newConnectCalls(server.url, httpretry.NewClient()).write(withoutBackoff(t))
	assert.Equal(t, []any{connect.CodeResourceExhausted, 1}, []any{connect.CodeOf(err), server.requestCount()})
}

func TestKubernetesRejectedEvictionIsNotRetried(t *testing.T) {
	server := startFaultServer(t, newJSONHandler(configMap))
	server.setFaults(respondWith(429, `{"kind":"Status","apiVersion":"v1","status":"Failure","reason":"TooManyRequests","code":429}`))
	config := &rest.Config{Host: server.url}
	wrapKubernetes(config)
	client, err := rest.HTTPClientFor(config)
	require.NoError(t, err)
	require.Error(t, sendRequest(t.Context(), client, "POST", server.url+"/api/v1/namespaces/n/pods/p/eviction", strings.NewReader("{}")))
	assert.Equal(t, 1, server.requestCount())
}

func TestClientRateLimitAppliesToRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Respond(503), testutil.Respond(200), testutil.Respond(503), testutil.Respond(200))
		transport := newRateLimitedTransport(base)
		results := testutil.RunConcurrently(30, func(int) testutil.Result { return testutil.Get(t.Context(), transport, apiURL) })
		assert.Equal(t, 30, testutil.CountIf(results, testutil.IsSuccess))
		assert.InDelta(t, 3.1, base.Requests[31].At.Sub(base.Requests[0].At).Seconds(), 0.001)
	})
}
