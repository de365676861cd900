package otelretry_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/otelretry"
)

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

type telemetry struct {
	hook           func(context.Context, httpretry.Event)
	metrics        *sdkmetric.ManualReader
	spans          *tracetest.SpanRecorder
	tracerProvider *sdktrace.TracerProvider
}

func newTelemetry(t testing.TB) *telemetry {
	tel := &telemetry{metrics: sdkmetric.NewManualReader(), spans: tracetest.NewSpanRecorder()}
	tel.tracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(tel.spans))
	var err error
	tel.hook, err = otelretry.New(sdkmetric.NewMeterProvider(sdkmetric.WithReader(tel.metrics)))
	require.NoError(t, err)
	return tel
}

func encodeAttrs(set attribute.Set) string { return set.Encoded(attribute.DefaultEncoder()) }

// collectSeries returns each counter's value, and each histogram's sum, by name and attributes.
func (tel *telemetry) collectSeries(t *testing.T) map[string]float64 {
	var collected metricdata.ResourceMetrics
	require.NoError(t, tel.metrics.Collect(t.Context(), &collected))
	series := map[string]float64{}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, point := range data.DataPoints {
					series[m.Name+" "+encodeAttrs(point.Attributes)] = float64(point.Value)
				}
			case metricdata.Histogram[int64]:
				for _, point := range data.DataPoints {
					series[m.Name+" "+encodeAttrs(point.Attributes)] = float64(point.Sum)
				}
			case metricdata.Histogram[float64]:
				for _, point := range data.DataPoints {
					series[m.Name+" "+encodeAttrs(point.Attributes)] = point.Sum
				}
			}
		}
	}
	return series
}

// sendRequest sends one request inside a span named "caller".
func (tel *telemetry) sendRequest(t *testing.T, rt http.RoundTripper, method, url string, body io.Reader) {
	ctx, span := tel.tracerProvider.Tracer("test").Start(t.Context(), "caller")
	defer span.End()
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	require.NoError(t, err)
	req.Header.Set("Authorization", "SECRET")
	if resp, err := rt.RoundTrip(req); err == nil {
		require.NoError(t, resp.Body.Close())
	}
}

func TestHookRecordsRetryStopAndBreakerMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tel, statuses := newTelemetry(t), []int{200, 503, 503, 200, 404}
		tr := &httpretry.Transport{OnEvent: tel.hook, Breaker: &httpretry.Breaker{Failures: 2, QuietFailures: 2}}
		tr.Base = roundTripFunc(func(*http.Request) (*http.Response, error) {
			resp := &http.Response{StatusCode: statuses[0], Header: http.Header{"Retry-After": {"10"}}, Body: http.NoBody}
			statuses = statuses[1:]
			return resp, nil
		})
		tel.sendRequest(t, tr, "GET", "https://api.test:8443/", nil)
		const attemptsSeries = "httpretry.call.attempts http.request.method=GET,server.address=api.test,server.port=8443"
		require.Equal(t, map[string]float64{attemptsSeries: 1}, tel.collectSeries(t))
		tel.sendRequest(t, tr, "GET", "https://api.test:8443/", nil)
		tel.sendRequest(t, tr, "BREW", "https://api.test:8443/", nil)

		series := tel.collectSeries(t)
		const waitSeries = "httpretry.wait.duration error.type=503,http.request.method=GET,httpretry.kind=retry,server.address=api.test,server.port=8443"
		assert.InDelta(t, 21, series[waitSeries], 1)
		const callSeries = "httpretry.call.duration http.request.method=GET,httpretry.reason=succeeded,server.address=api.test,server.port=8443"
		assert.InDelta(t, series[waitSeries], series[callSeries], 1e-6)
		delete(series, waitSeries)
		delete(series, callSeries)
		assert.Equal(t, map[string]float64{
			attemptsSeries: 4,
			"httpretry.call.attempts http.request.method=_OTHER,server.address=api.test,server.port=8443":                                               1,
			"httpretry.retries error.type=503,http.request.method=GET,httpretry.kind=retry,server.address=api.test,server.port=8443":                    2,
			"httpretry.stops http.request.method=GET,httpretry.reason=succeeded,server.address=api.test,server.port=8443":                               1,
			"httpretry.stops error.type=404,http.request.method=_OTHER,httpretry.reason=not_retryable,server.address=api.test,server.port=8443":         1,
			"httpretry.call.duration error.type=404,http.request.method=_OTHER,httpretry.reason=not_retryable,server.address=api.test,server.port=8443": 0,
			"httpretry.breaker.changes httpretry.breaker.state=open,server.address=api.test,server.port=8443":                                           1,
			"httpretry.breaker.changes httpretry.breaker.state=closed,server.address=api.test,server.port=8443":                                         1,
		}, series)
	})
}

func TestHookAddsSpanEventsWithOtelHTTP(t *testing.T) {
	for _, otelhttpIsBase := range []bool{true, false} {
		t.Run(fmt.Sprint("otelhttpIsBase=", otelhttpIsBase), func(t *testing.T) {
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				assert.Equal(t, "payload", string(body))
				if r.Header.Get("Retry-Attempt") != "2" {
					http.Error(w, "unavailable", http.StatusServiceUnavailable)
				}
			}))
			defer server.Close()

			tel := newTelemetry(t)
			tr := &httpretry.Transport{Base: server.Client().Transport, OnEvent: tel.hook, Policy: httpretry.Policy{MaxDelay: 1}}
			rt, eventSpanName, expectedSpanCount := http.RoundTripper(tr), "caller", 4 // a span for each attempt
			if otelhttpIsBase {
				tr.Base = otelhttp.NewTransport(tr.Base, otelhttp.WithTracerProvider(tel.tracerProvider))
			} else {
				rt, eventSpanName, expectedSpanCount = otelhttp.NewTransport(tr, otelhttp.WithTracerProvider(tel.tracerProvider)), "PUT", 2
			}
			tel.sendRequest(t, rt, "PUT", server.URL, strings.NewReader("payload"))

			assert.Len(t, tel.spans.Started(), expectedSpanCount)
			require.Len(t, tel.spans.Ended(), expectedSpanCount, "a span ends only when its body is closed")
			var events []string
			for _, span := range tel.spans.Ended() {
				for _, e := range span.Events() {
					events = append(events, span.Name()+": "+e.Name+" "+encodeAttrs(attribute.NewSet(e.Attributes...)))
				}
			}
			expectedPattern := eventSpanName + ": httpretry.retry error.type=503,http.request.method=PUT,http.request.resend_count=%d," +
				"http.response.status_code=503,httpretry.elapsed=[0-9.e-]+,httpretry.kind=retry,httpretry.wait=0,server.address=127.0.0.1,server.port=[0-9]+$"
			require.Len(t, events, 3)
			assert.Regexp(t, fmt.Sprintf(expectedPattern, 1), events[0])
			assert.Regexp(t, fmt.Sprintf(expectedPattern, 2), events[1])
			assert.Regexp(t, eventSpanName+`: httpretry.stop .*httpretry.attempts=3,httpretry.elapsed=0\.\d+,httpretry.reason=succeeded,httpretry.waited=`, events[2])
		})
	}
}

func TestAttributesHaveBoundedCardinalityAndNoSecrets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tel := newTelemetry(t)
		tr := &httpretry.Transport{OnEvent: tel.hook, Policy: httpretry.Policy{HedgeAfter: time.Millisecond}}
		tr.Base = roundTripFunc(func(req *http.Request) (*http.Response, error) {
			time.Sleep(time.Second)
			return nil, &url.Error{URL: req.URL.String(), Err: &net.OpError{Op: "read", Err: io.EOF}}
		})
		for i := range 300 {
			tel.sendRequest(t, tr, "GET", fmt.Sprintf("http://SECRET:SECRET@host%d.test/SECRET?SECRET=SECRET#SECRET", i), nil)
		}
		series := tel.collectSeries(t)
		hosts := map[string]bool{}
		for name := range series {
			_, host, _ := strings.Cut(name, "server.address=")
			hosts[host] = true
		}
		assert.Len(t, hosts, 101)
		assert.LessOrEqual(t, len(series), 9*101)
		assert.InDelta(t, 200, series["httpretry.retries http.request.method=GET,httpretry.kind=hedge,server.address=_OTHER"], 0)
		allTelemetry := fmt.Sprint(series)
		for _, span := range tel.spans.Ended() {
			allTelemetry += fmt.Sprint(span.Attributes(), span.Events())
		}
		assert.Contains(t, allTelemetry, "http.request.resend_count")
		assert.Contains(t, allTelemetry, "connection_lost")
		assert.NotContains(t, allTelemetry, "SECRET")
	})
}

func TestNewRejectsNilProvider(t *testing.T) {
	_, err := otelretry.New(nil)
	assert.ErrorContains(t, err, "MeterProvider")
}

func TestHookRecordsRateLimitWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tel, status := newTelemetry(t), 429
		tel.sendRequest(t, &httpretry.Transport{OnEvent: tel.hook, Base: roundTripFunc(func(*http.Request) (*http.Response, error) {
			defer func() { status = 200 }()
			return &http.Response{StatusCode: status, Header: http.Header{"Retry-After": {"10"}}, Body: http.NoBody}, nil
		})}, "POST", "https://api.test/", nil)
		assert.InDelta(t, 10.5, tel.collectSeries(t)["httpretry.rate_limit.wait.duration http.request.method=POST,server.address=api.test"], 0.5)
		assert.Equal(t, "httpretry.rate_limit_wait", tel.spans.Ended()[0].Events()[1].Name)
	})
}

func TestHookRecordsBreakerWaitOfSuccessfulCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tel, status := newTelemetry(t), 503
		tr := &httpretry.Transport{OnEvent: tel.hook, Breaker: &httpretry.Breaker{Failures: 1}, Base: roundTripFunc(func(*http.Request) (*http.Response, error) {
			defer func() { status = 200 }()
			return &http.Response{StatusCode: status, Body: http.NoBody}, nil
		})}
		tel.sendRequest(t, tr, "POST", "https://api.test/", nil)
		tel.sendRequest(t, tr, "POST", "https://api.test/", nil)
		series := tel.collectSeries(t)
		assert.InDelta(t, 1, series["httpretry.waits error.type=503,http.request.method=POST,httpretry.kind=breaker_wait,server.address=api.test"], 0)
		assert.InDelta(t, 0.09, series["httpretry.held.duration http.request.method=POST,httpretry.reason=succeeded,server.address=api.test"], 0.011)
		assert.Equal(t, "httpretry.breaker_wait", tel.spans.Ended()[1].Events()[0].Name)
	})
}

func newStatusTransport(status int, retryAfter string) roundTripFunc {
	return func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: status, Header: http.Header{"Retry-After": {retryAfter}}, Body: http.NoBody}, nil
	}
}

func TestStopHasLimitAndErrorType(t *testing.T) {
	hang := roundTripFunc(func(req *http.Request) (*http.Response, error) {
		<-req.Context().Done()
		return nil, req.Context().Err()
	})
	waitForDeadline := func(req *http.Request) error { _, err := hang(req); return err }
	for name, tc := range map[string]struct {
		base                     roundTripFunc
		policy                   httpretry.Policy
		cancels                  bool // after 1s; the deadline is 10s
		errorType, limit, reason string
	}{
		"deadline during an attempt": {base: hang, errorType: "timeout", limit: "Deadline", reason: "canceled"},
		"deadline between attempts": {base: newStatusTransport(503, ""), policy: httpretry.Policy{BeforeRetry: waitForDeadline},
			errorType: "timeout", limit: "Deadline", reason: "canceled"},
		"canceled during an attempt":   {base: hang, cancels: true, errorType: "canceled", reason: "canceled"},
		"canceled during a wait":       {base: newStatusTransport(503, "5"), cancels: true, errorType: "canceled", reason: "canceled"},
		"Retry-After exceeds deadline": {base: newStatusTransport(429, "37"), errorType: "429", limit: "Deadline", reason: "out_of_time"},
		"Retry-After exceeds RateLimitWait": {base: newStatusTransport(429, "5"), policy: httpretry.ServicePolicy(),
			errorType: "429", limit: "RateLimitWait", reason: "out_of_time"},
		"attempts exhausted": {base: newStatusTransport(503, ""), policy: httpretry.ServicePolicy(), errorType: "503", limit: "MaxAttempts", reason: "attempts_used"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				tel := newTelemetry(t)
				ctx, span := tel.tracerProvider.Tracer("test").Start(t.Context(), "caller")
				ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
				defer cancel()
				if tc.cancels {
					time.AfterFunc(time.Second, cancel)
				}
				_, _ = (&httpretry.Transport{Base: tc.base, Policy: tc.policy, OnEvent: tel.hook}).RoundTrip(newRequest(ctx, t, "http://api.test/"))
				span.End()

				expected := []attribute.KeyValue{
					attribute.String("error.type", tc.errorType), attribute.String("httpretry.reason", tc.reason),
					attribute.String("http.request.method", "GET"), attribute.String("server.address", "api.test"),
				}
				if tc.limit != "" {
					expected = append(expected, attribute.String("httpretry.limit", tc.limit))
				}
				assert.Contains(t, tel.collectSeries(t), "httpretry.stops "+encodeAttrs(attribute.NewSet(expected...)))
				events := tel.spans.Ended()[0].Events()
				assert.Subset(t, events[len(events)-1].Attributes, expected)
			})
		})
	}
}

func newRequest(ctx context.Context, t testing.TB, url string) *http.Request {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	require.NoError(t, err)
	return req
}

func TestAttemptsHistogramCountsEveryCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tel, status := newTelemetry(t), 200
		tr := &httpretry.Transport{
			Base: roundTripFunc(func(req *http.Request) (*http.Response, error) { return newStatusTransport(status, "")(req) }), OnEvent: tel.hook,
			Policy: httpretry.ServicePolicy(), Breaker: &httpretry.Breaker{Failures: 3, Cooldown: time.Minute},
		}
		for range 5 {
			tel.sendRequest(t, tr, "GET", "http://api.test/", nil)
		}
		status = 503
		for range 3 { // the first opens the breaker, which rejects the others
			tel.sendRequest(t, tr, "GET", "http://api.test/", nil)
		}

		var collected metricdata.ResourceMetrics
		require.NoError(t, tel.metrics.Collect(t.Context(), &collected))
		metrics := collected.ScopeMetrics[0].Metrics
		histogram := metrics[slices.IndexFunc(metrics, func(m metricdata.Metrics) bool { return m.Name == "httpretry.call.attempts" })]
		assert.Equal(t, "{attempt}", histogram.Unit)
		points := histogram.Data.(metricdata.Histogram[int64]).DataPoints
		require.Len(t, points, 1)
		assert.Equal(t, []float64{0, 1, 2, 3}, points[0].Bounds[:4])
		assert.Equal(t, []uint64{2, 5, 0, 1}, points[0].BucketCounts[:4])
		assert.EqualValues(t, 8, points[0].Count)
	})
}

func TestHealthyHostsDoNotDisplaceFailingHosts(t *testing.T) {
	tel := newTelemetry(t)
	healthy := &httpretry.Transport{Base: newStatusTransport(200, ""), OnEvent: tel.hook}
	var calls sync.WaitGroup
	for i := range 300 {
		calls.Go(func() { tel.sendRequest(t, healthy, "GET", fmt.Sprintf("http://host%d.test/", i), nil) })
	}
	calls.Wait()
	require.Len(t, tel.collectSeries(t), 101)

	tel.sendRequest(t, &httpretry.Transport{Base: newStatusTransport(404, ""), OnEvent: tel.hook}, "GET", "http://failing.test/", nil)
	series := tel.collectSeries(t)
	assert.Contains(t, series, "httpretry.stops error.type=404,http.request.method=GET,httpretry.reason=not_retryable,server.address=failing.test")
	assert.InDelta(t, 201, series["httpretry.call.attempts http.request.method=GET,server.address=_OTHER"], 0)
}

// newSuccessfulCall returns a function that makes a successful call, and allocates nothing itself.
func newSuccessfulCall(t testing.TB, hook func(context.Context, httpretry.Event)) func() {
	req, resp := newRequest(t.Context(), t, "https://api.test:8443/"), &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}
	tr := &httpretry.Transport{OnEvent: hook, Base: roundTripFunc(func(*http.Request) (*http.Response, error) { return resp, nil })}
	return func() { _, _ = tr.RoundTrip(req) }
}

func TestSuccessfulCallDoesNotAllocate(t *testing.T) {
	assert.Zero(t, testing.AllocsPerRun(100, newSuccessfulCall(t, newTelemetry(t).hook)))
}

func BenchmarkSuccessfulCall(b *testing.B) {
	for name, hook := range map[string]func(context.Context, httpretry.Event){
		"empty hook": func(context.Context, httpretry.Event) {}, "otelretry": newTelemetry(b).hook,
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			call := newSuccessfulCall(b, hook)
			for b.Loop() {
				call()
			}
		})
	}
}
