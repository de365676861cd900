package integration

// This file contains the code that the manual quotes.

import (
	"context"
	"crypto/tls"
	"math"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"github.com/go-resty/resty/v2"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-github/v94/github"
	consul "github.com/hashicorp/consul/api/v2"
	"github.com/hashicorp/go-retryablehttp"
	vault "github.com/hashicorp/vault/api"
	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/openai/openai-go/v4"
	"github.com/openai/openai-go/v4/option"
	"github.com/stripe/stripe-go/v87"
	"go.yaml.in/yaml/v3"
	"golang.org/x/oauth2"
	"golang.org/x/time/rate"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"

	"github.com/httpretry/httpretry/examples/recipes"

	"github.com/httpretry/httpretry"
)

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func newS3Client(cfg aws.Config) *s3.Client {
	client := s3.NewFromConfig(cfg, func(o *s3.Options) {
		transport := &httpretry.Transport{Base: roundTripFunc(o.HTTPClient.Do)}
		o.HTTPClient = smithyhttp.ClientDoFunc(transport.RoundTrip)
	})
	return client
}

func newStripeClient(key string, configure func(*stripe.BackendConfig)) *stripe.Client {
	httpClient := &http.Client{Timeout: 80 * time.Second, Transport: &httpretry.Transport{}} // the SDK's own timeout
	config := &stripe.BackendConfig{HTTPClient: httpClient}
	configure(config)
	client := stripe.NewClient(key, stripe.WithBackends(stripe.NewBackendsWithConfig(config)))
	return client
}

func newOpenAIClient() (openai.Client, *http.Transport) {
	base := http.DefaultTransport.(*http.Transport).Clone()
	base.ResponseHeaderTimeout = 10 * time.Minute // as in the SDK's own client
	client := openai.NewClient(option.WithHTTPClient(&http.Client{Transport: &httpretry.Transport{Base: base, Key: recipes.KeyByModel}}))
	return client, base
}

func newRegistryOption(base http.RoundTripper) remote.Option {
	retries := remote.WithTransport(&httpretry.Transport{Base: base})
	return retries
}

// Call wrapConsul and wrapVault after the SDK's NewClient(config).

func wrapConsul(config *consul.Config) {
	config.HttpClient.Transport = &httpretry.Transport{Base: config.HttpClient.Transport, Policy: httpretry.Policy{Classify: recipes.ClassifyConsulHealth}}
}

func wrapVault(client *vault.Client, config *vault.Config) {
	config.HttpClient.Transport = &httpretry.Transport{Base: config.HttpClient.Transport}
	config.Address, config.AgentAddress = client.Address(), "" // or Clone rejects a unix:// address; the socket's dialer stays
	client.SetCheckRetry(func(_ context.Context, resp *http.Response, _ error) (bool, error) {
		return resp != nil && resp.StatusCode == http.StatusPreconditionFailed, nil // replication lag
	})
}

func withIdempotentPOST(ctx context.Context) context.Context {
	ctx = httpretry.WithPolicy(ctx, func(p *httpretry.Policy) { p.SafePOST = true })
	return ctx
}

func newGitHubClient() (*github.Client, error) {
	transport := &httpretry.Transport{Policy: httpretry.Policy{Classify: recipes.ClassifyGitHubRateLimit}, Key: recipes.KeyByGitHubResource}
	client, err := github.NewClient(github.WithTransport(transport), github.WithDisableRateLimitCheck())
	return client, err
}

func newOAuth2Client(ctx context.Context, config *oauth2.Config, token *oauth2.Token) *http.Client {
	client := config.Client(ctx, token)
	auth := client.Transport.(*oauth2.Transport)
	auth.Base = &httpretry.Transport{Base: auth.Base, Policy: httpretry.Policy{BeforeRetry: func(req *http.Request) error {
		token, err := auth.Source.Token()
		if err == nil {
			token.SetAuthHeader(req)
		}
		return err
	}}}
	return client
}

func wrapResty(client *resty.Client) *resty.Client {
	client.SetTransport(&httpretry.Transport{Base: client.GetClient().Transport})
	return client
}

func wrapProxy(proxy *httputil.ReverseProxy) *httputil.ReverseProxy {
	proxy.Transport = &httpretry.Transport{Base: proxy.Transport}
	return proxy
}

func deferToClientGo(req *http.Request, resp *http.Response, err error) httpretry.Verdict {
	connectionLost := utilnet.IsConnectionReset(err) || utilnet.IsProbableEOF(err) || utilnet.IsHTTP2ConnectionLost(err)
	throttled := resp != nil && (resp.StatusCode == http.StatusTooManyRequests || resp.Header.Get("Retry-After") != "")
	if throttled || connectionLost && req.Method == http.MethodGet {
		return httpretry.VerdictStop
	}
	return httpretry.VerdictDefault
}

func wrapKubernetes(config *rest.Config) {
	config.Wrap(func(base http.RoundTripper) http.RoundTripper {
		return &httpretry.Transport{Base: base, Policy: httpretry.Policy{UnsafePUT: true, Classify: deferToClientGo}}
	})
}

func newAzureOptions() policy.ClientOptions {
	client := httpretry.NewClient()
	pool := client.Transport.(*httpretry.Transport).Base.(*http.Transport)
	pool.TLSClientConfig = &tls.Config{Renegotiation: tls.RenegotiateFreelyAsClient} // as in the SDK's own client
	options := azcore.ClientOptions{Transport: client}
	return options
}

func newMinIOOptions(creds *credentials.Credentials) (*minio.Options, error) {
	const secure = false
	base, err := minio.DefaultTransport(secure)
	options := &minio.Options{Creds: creds, Secure: secure, Transport: &httpretry.Transport{Base: base}}
	return options, err
}

// newMinIOCertificateCredentials bypasses the retry transport, because the provider requires an *http.Transport.
func newMinIOCertificateCredentials(endpoint string, certificate tls.Certificate, base *http.Transport) *credentials.Credentials {
	creds := credentials.New(&credentials.STSCertificateIdentity{STSEndpoint: endpoint, Certificate: certificate, Client: &http.Client{Transport: base}})
	return creds
}

func markIdempotentRPCs(next connect.ClientFunc) connect.ClientFunc {
	return func(ctx context.Context, spec connect.Spec) (connect.ClientStream, error) {
		idempotent := spec.StreamType == connect.StreamTypeUnary && spec.IdempotencyLevel != connect.IdempotencyUnknown
		return next(httpretry.WithPolicy(ctx, func(p *httpretry.Policy) { p.SafePOST = idempotent }), spec)
	}
}

// convertRetryableClient returns a Transport that retries as c does.
func convertRetryableClient(c *retryablehttp.Client) *httpretry.Transport {
	checkRetry, backoff, minWait, maxWait := c.CheckRetry, c.Backoff, c.RetryWaitMin, c.RetryWaitMax
	return &httpretry.Transport{Base: c.HTTPClient.Transport, Breaker: httpretry.NoBreaker, Policy: httpretry.Policy{
		Budget:         httpretry.NoBudget,
		MaxAttempts:    c.RetryMax + 1,
		Backoff:        func(retry int) time.Duration { return backoff(minWait, maxWait, retry, nil) },
		AttemptTimeout: c.HTTPClient.Timeout,
		StallTimeout:   c.HTTPClient.Timeout,
		RateLimitWait:  365 * 24 * time.Hour, // c does not limit Retry-After
		MaxBodyCopy:    math.MaxInt64,        // c does not limit body buffering
		Classify: func(req *http.Request, resp *http.Response, err error) httpretry.Verdict {
			if err != nil {
				err = &url.Error{Op: req.Method, URL: req.URL.Redacted(), Err: err} // as CheckRetry expects
			}
			shouldRetry, _ := checkRetry(req.Context(), resp, err)
			if !shouldRetry {
				return httpretry.VerdictStop
			}
			if resp == nil {
				return httpretry.VerdictRetry
			}
			// Let c.Backoff interpret the response headers.
			retry, _ := strconv.Atoi(req.Header.Get("Retry-Attempt"))
			resp.Header = http.Header{"Retry-After": {max(1, backoff(minWait, maxWait, retry, resp)).String()}}
			if resp.StatusCode == http.StatusTooManyRequests {
				return httpretry.VerdictRateLimit
			}
			return httpretry.VerdictRetry
		},
	}}
}

func wrapRetryableClient(c *retryablehttp.Client) {
	c.HTTPClient.Transport = convertRetryableClient(c)
	c.HTTPClient.Timeout, c.RetryMax = 0, 0
}

func newRateLimitedTransport(base http.RoundTripper) *httpretry.Transport {
	limiter := rate.NewLimiter(10, 1) // 10 requests per second
	transport := &httpretry.Transport{Base: roundTripFunc(func(req *http.Request) (*http.Response, error) {
		err := limiter.Wait(req.Context())
		if err == nil {
			return base.RoundTrip(req)
		}
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, err
	})}
	return transport
}

func loadTransport(data []byte) (*httpretry.Transport, error) {
	config := struct {
		Retry   httpretry.Policy
		Breaker *httpretry.Breaker
	}{Retry: httpretry.ServicePolicy()} // the file overrides the preset
	if err := yaml.Unmarshal(data, &config); err != nil {
		return nil, err
	}
	return &httpretry.Transport{Policy: config.Retry, Breaker: config.Breaker}, nil
}
