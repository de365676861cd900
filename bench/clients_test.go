package bench

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/PuerkitoBio/rehttp"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	"github.com/failsafe-go/failsafe-go/timeout"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/retrychain"
)

// A client is one library with one configuration.
type client struct {
	name string // unique among the clients of the random scenarios
	// newTransport wraps base. An attemptTimeout of 0 means none.
	newTransport func(base http.RoundTripper, attemptTimeout time.Duration) http.RoundTripper
	// checksIdempotency is false if the client treats a POST like a GET.
	checksIdempotency bool
}

func (c client) wrap(base http.RoundTripper) http.RoundTripper { return c.newTransport(base, 0) }

var (
	noRetryClient = client{name: "no retries", newTransport: func(base http.RoundTripper, _ time.Duration) http.RoundTripper { return base }}

	defaultClient      = newPolicyClient("httpretry", httpretry.Policy{})
	serviceClient      = newPolicyClient("`ServicePolicy`", httpretry.ServicePolicy())
	pacedClient        = newPolicyClient("`Pace`", httpretry.Policy{Pace: true})
	strictBudgetClient = newBudgetClient("strict budget", func(b *httpretry.LocalBudget) { b.Strict = true })
	halfRatioClient    = newBudgetClient("budget ratio 0.5", func(b *httpretry.LocalBudget) { b.Ratio = 0.5 })

	retryablehttpClient = newRetryablehttpClient("go-retryablehttp", func(*retryablehttp.Client) {})
	// These settings are equivalent to ServicePolicy.
	retryablehttpServiceClient = newRetryablehttpClient("go-retryablehttp, 3 attempts", func(c *retryablehttp.Client) {
		c.RetryMax, c.RetryWaitMin, c.RetryWaitMax = 2, 50*time.Millisecond, 200*time.Millisecond
	})
	rehttpClient = client{name: "rehttp", newTransport: func(base http.RoundTripper, attemptTimeout time.Duration) http.RoundTripper {
		retry := rehttp.RetryAny(rehttp.RetryStatuses(429), rehttp.RetryStatusInterval(500, 600), rehttp.RetryTemporaryErr())
		transport := rehttp.NewTransport(base, rehttp.RetryAll(rehttp.RetryMaxRetries(3), retry), rehttp.ExpJitterDelay(200*time.Millisecond, 5*time.Second))
		transport.PerAttemptTimeout = attemptTimeout
		return transport
	}}
	failsafeClient = client{name: "failsafe-go", newTransport: func(base http.RoundTripper, attemptTimeout time.Duration) http.RoundTripper {
		policies := []failsafe.Policy[*http.Response]{newFailsafeRetry(), newFailsafeBreaker(time.Second)}
		if attemptTimeout > 0 {
			policies = append(policies, timeout.New[*http.Response](attemptTimeout))
		}
		return failsafehttp.NewRoundTripper(base, policies...)
	}}

	nestedClient = client{name: "nested", checksIdempotency: true, newTransport: func(base http.RoundTripper, attemptTimeout time.Duration) http.RoundTripper {
		return defaultClient.wrap(defaultClient.newTransport(base, attemptTimeout))
	}}

	allClients     = []client{defaultClient, noRetryClient, retryablehttpClient, rehttpClient, failsafeClient}
	serviceClients = []client{serviceClient, noRetryClient, retryablehttpServiceClient}
)

func newPolicyClient(name string, policy httpretry.Policy) client {
	return client{name: name, checksIdempotency: true, newTransport: func(base http.RoundTripper, attemptTimeout time.Duration) http.RoundTripper {
		transport := &httpretry.Transport{Base: base, Policy: policy}
		transport.Policy.AttemptTimeout = attemptTimeout
		return transport
	}}
}

// newBudgetClient returns the default client with a separate LocalBudget for each instance.
func newBudgetClient(name string, configure func(*httpretry.LocalBudget)) client {
	return client{name: name, checksIdempotency: true, newTransport: func(base http.RoundTripper, attemptTimeout time.Duration) http.RoundTripper {
		localBudget := &httpretry.LocalBudget{}
		configure(localBudget)
		return &httpretry.Transport{Base: base, Policy: httpretry.Policy{Budget: localBudget, AttemptTimeout: attemptTimeout}}
	}}
}

func newRetryablehttpClient(name string, configure func(*retryablehttp.Client)) client {
	return client{name: name, newTransport: func(base http.RoundTripper, attemptTimeout time.Duration) http.RoundTripper {
		c := retryablehttp.NewClient()
		c.HTTPClient, c.Logger = &http.Client{Transport: base, Timeout: attemptTimeout}, nil
		configure(c)
		return &retryablehttp.RoundTripper{Client: c}
	}}
}

func newFailsafeRetry() retrypolicy.RetryPolicy[*http.Response] {
	return failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(4).
		WithBackoff(200*time.Millisecond, 5*time.Second).WithJitterFactor(0.5).
		WithBudget(budget.New()).Build()
}

func newFailsafeBreaker(delay time.Duration) circuitbreaker.CircuitBreaker[*http.Response] {
	return newFailsafeBreakerBuilder(delay).WithFailureThreshold(20).Build()
}

func newFailsafeBreakerBuilder(delay time.Duration) circuitbreaker.Builder[*http.Response] {
	return circuitbreaker.NewBuilder[*http.Response]().WithDelay(delay).
		HandleIf(func(resp *http.Response, err error) bool { return err != nil || resp.StatusCode >= 500 })
}

// chainedClient calls the server through an intermediate service that uses retrychain.
var chainedClient = client{name: "chained", checksIdempotency: true, newTransport: func(base http.RoundTripper, attemptTimeout time.Duration) http.RoundTripper {
	downstream := defaultClient.newTransport(base, attemptTimeout)
	service := retrychain.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		req := r.Clone(r.Context())
		req.Header = http.Header{}
		status := http.StatusBadGateway
		if resp, err := downstream.RoundTrip(req); err == nil {
			status = resp.StatusCode
		}
		w.WriteHeader(status)
	}))
	return defaultClient.wrap(roundTripFunc(func(req *http.Request) (*http.Response, error) {
		recorder := httptest.NewRecorder()
		service.ServeHTTP(recorder, req)
		return recorder.Result(), nil
	}))
}}

type throttlingError struct{}

func (throttlingError) Error() string     { return "429" }
func (throttlingError) ErrorCode() string { return "Throttling" }

// clockAdvancingContext makes each of the SDK's sleeps advance the virtual clock. The SDK
// can round a sleep down to zero, and would then spin forever.
type clockAdvancingContext struct{ context.Context }

func (c clockAdvancingContext) Done() <-chan struct{} {
	time.Sleep(time.Microsecond)
	return c.Context.Done()
}

// awsAdaptiveClient is aws-sdk-go-v2's adaptive mode, with 20 attempts and no retry quota.
// It is driven as in the SDK's middleware, except that it honors Retry-After.
var awsAdaptiveClient = client{name: "AWS SDK, adaptive", newTransport: func(base http.RoundTripper, _ time.Duration) http.RoundTripper {
	mode := retry.NewAdaptiveMode(func(o *retry.AdaptiveModeOptions) {
		o.StandardOptions = append(o.StandardOptions, func(o *retry.StandardOptions) { o.MaxAttempts, o.RateLimiter = 20, ratelimit.None })
	})
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		for attempt := 1; ; attempt++ {
			release, err := mode.GetAttemptToken(clockAdvancingContext{req.Context()})
			if err != nil {
				return nil, err
			}
			resp, err := base.RoundTrip(req)
			if err != nil || resp.StatusCode != http.StatusTooManyRequests {
				return resp, errors.Join(err, release(err))
			}
			if err := release(throttlingError{}); err != nil || attempt == mode.MaxAttempts() {
				return resp, err
			}
			wait, _ := mode.RetryDelay(attempt, throttlingError{})
			if retryAfter, err := strconv.Atoi(resp.Header.Get("Retry-After")); err == nil {
				wait = time.Duration(retryAfter) * time.Second
			}
			time.Sleep(wait)
		}
	})
}}

func TestEveryRetryingClientRetriesAfterAttemptTimeout(t *testing.T) {
	s := scenario{attemptTimeout: time.Second, run: func(sim *simulation) {
		sim.makeCall(sim.newTransport(func(c *call) (int, time.Duration) {
			if c.attempts == 1 {
				return http.StatusOK, time.Hour
			}
			return http.StatusOK, latency
		}), setTimeout(10*time.Second))
	}}
	for _, c := range slices.Concat(allClients, serviceClients, []client{halfRatioClient}) {
		assert.Equal(t, c.name != noRetryClient.name, s.simulate(t, c, 0, 0).calls[0].succeeded, c.name)
	}
}

// The random scenarios reuse a client's result if checksIdempotency is false.
func TestChecksIdempotencyMatchesBehavior(t *testing.T) {
	for _, c := range slices.Concat(allClients, serviceClients) {
		for _, failure := range []int{connLost, http.StatusBadGateway, http.StatusServiceUnavailable} {
			countAttempts := func(configure func(*call)) int {
				s := scenario{run: func(sim *simulation) { sim.makeCall(sim.newTransport(respondWith(failure)), configure) }}
				return len(s.simulate(t, c, 0, 0).attempts)
			}
			assert.Equal(t, c.checksIdempotency, countAttempts(setPOST) != countAttempts(nil), "%s, status %d", c.name, failure)
		}
	}
}
