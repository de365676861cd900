package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/PuerkitoBio/rehttp"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
)

// An overheadCase is one type of call, benchmarked with each client.
type overheadCase struct {
	name string
	run  func(*testing.B, client)
}

// An overheadSuite is the benchmarks of one table.
type overheadSuite struct {
	name             string
	cases            []overheadCase
	clients          []client
	subtractBaseline bool // report what each client adds to noRetryClient
}

var overheadSuites = []overheadSuite{
	{"overhead", inMemoryCases, allClients, true},
	{"presets", presetCases, presetClients, true},
	{"options", optionCases, optionClients, true},
	{"loopback", listLoopbackCases(), allClients, false},
}

var presetClients = []client{
	defaultClient, serviceClient,
	newPolicyClient("`ToolPolicy`", httpretry.ToolPolicy()), newPolicyClient("`BatchPolicy`", httpretry.BatchPolicy()),
	noRetryClient, rehttpClient,
}

var presetCases = []overheadCase{
	{"GET", benchRoundTrip(0)},
	{"PUT, 1 KiB", benchRoundTrip(1 << 10)},
	{"GET through http.Client", benchHTTPClient(0)},
	{"PUT, 1 KiB, through http.Client", benchHTTPClient(1 << 10)},
}

var optionClients = []client{
	defaultClient, newPolicyClient("`IdempotencyKeyHeader`", httpretry.Policy{IdempotencyKeyHeader: "Idempotency-Key"}),
	{name: "`Cooldown`", newTransport: newCooldownClient(longCooldown).newTransport}, noRetryClient, newFailsafePerHostClient(longCooldown),
}

var optionCases = []overheadCase{
	{"GET", benchMethod(http.MethodGet, useRoundTrip)},
	{"GET through http.Client", benchMethod(http.MethodGet, useHTTPClient)},
	{"GET through `Do`", benchMethod(http.MethodGet, useDo)},
	{"POST, 1 KiB, with 8 headers", benchMethod(http.MethodPost, useRoundTrip)},
	{"the POST through http.Client", benchMethod(http.MethodPost, useHTTPClient)},
	{"the POST through `Do`", benchMethod(http.MethodPost, useDo)},
	{"rejected during a cooldown", benchCooldownRejection(useRoundTrip)},
	{"rejected, through http.Client", benchCooldownRejection(useHTTPClient)},
	{"rejected, through `Do`", benchCooldownRejection(useDo)},
}

// An entryPoint returns the function with which a caller sends requests to a transport.
type entryPoint func(http.RoundTripper) roundTripFunc

func useRoundTrip(rt http.RoundTripper) roundTripFunc { return rt.RoundTrip }

func useHTTPClient(rt http.RoundTripper) roundTripFunc { return (&http.Client{Transport: rt}).Do }

// useDo uses httpretry.Do. The baseline and the peers use http.Client.Do.
func useDo(rt http.RoundTripper) roundTripFunc {
	if _, ok := rt.(*httpretry.Transport); !ok {
		return useHTTPClient(rt)
	}
	httpClient := &http.Client{Transport: rt}
	return func(req *http.Request) (*http.Response, error) { return httpretry.Do(httpClient, req) }
}

// benchMethod times a GET without headers, or an SDK's request with another method.
func benchMethod(method string, enter entryPoint) func(*testing.B, client) {
	return benchRequestThrough(enter, func(req *http.Request) *http.Request {
		if method == http.MethodGet {
			return req
		}
		return newSDKRequest(req, method)
	})
}

// benchCooldownRejection times calls that a breaker rejects during its cooldown.
func benchCooldownRejection(enter entryPoint) func(*testing.B, client) {
	return func(b *testing.B, c client) {
		rt := c.wrap(noopBase)
		if tr, ok := rt.(*httpretry.Transport); c.name == noRetryClient.name || ok && tr.Breaker == nil {
			b.Skip("has no cooldown")
		}
		req, err := http.NewRequest(http.MethodGet, "http://down.test/", nil)
		require.NoError(b, err)
		send := enter(rt)
		for range failureThreshold {
			_, _ = send(req)
		}
		runLoop(b, func() { _, err = send(req) })
		require.True(b, errors.Is(err, httpretry.ErrCircuitOpen) || errors.Is(err, circuitbreaker.ErrOpen), "expected a rejection; actual error: %v", err)
	}
}

// noopBase responds with 200, or with 503 for the host down.test. It reuses req.Response
// so that a success allocates nothing.
var noopBase = roundTripFunc(func(req *http.Request) (*http.Response, error) {
	if req.URL.Host == "down.test" {
		return &http.Response{StatusCode: http.StatusServiceUnavailable, Body: http.NoBody}, nil
	}
	req.Response.Body = http.NoBody
	return req.Response, nil
})

// newCallFunc returns a function that makes one call and allocates nothing itself.
func newCallFunc(b *testing.B, send roundTripFunc, size int) func() {
	const url = "http://api.test/things"
	req, err := http.NewRequest(http.MethodGet, url, nil)
	require.NoError(b, err)
	reader, data := bytes.NewReader(nil), make([]byte, size)
	if size > 0 {
		reader.Reset(data)
		req, err = http.NewRequest(http.MethodPut, url, reader)
		require.NoError(b, err)
	}
	body := req.Body
	req.Response = &http.Response{StatusCode: http.StatusOK}
	return func() {
		reader.Reset(data)
		req.Body = body // peers replace it
		sendAndDrain(b, send, req)
	}
}

func sendAndDrain(b *testing.B, send roundTripFunc, req *http.Request) {
	resp, err := send(req)
	if err != nil || resp.StatusCode != http.StatusOK {
		b.Error(resp, err)
		return
	}
	if resp.ContentLength != 0 {
		_, _ = io.Copy(io.Discard, resp.Body)
	}
	_ = resp.Body.Close()
}

func runLoop(b *testing.B, call func()) {
	b.ReportAllocs()
	for b.Loop() {
		call()
	}
}

func benchRoundTrip(size int) func(*testing.B, client) {
	return func(b *testing.B, c client) {
		runLoop(b, newCallFunc(b, c.wrap(noopBase).RoundTrip, size))
	}
}

// newSDKRequest returns a request with a typical SDK's query and headers.
func newSDKRequest(req *http.Request, method string) *http.Request {
	out, _ := http.NewRequest(method, req.URL.String()+"/42/items?api-version=2024-01-01&timeout=30", bytes.NewReader(make([]byte, 1<<10)))
	for _, name := range []string{"Accept", "Accept-Encoding", "Authorization", "Content-Type", "User-Agent", "Traceparent", "X-Request-Id", "X-Client-Version"} {
		out.Header.Set(name, "a value of ordinary length")
	}
	return out
}

func benchRequest(configure func(*http.Request) *http.Request) func(*testing.B, client) {
	return benchRequestThrough(useRoundTrip, configure)
}

func benchRequestThrough(enter entryPoint, configure func(*http.Request) *http.Request) func(*testing.B, client) {
	return func(b *testing.B, c client) {
		req, err := http.NewRequest(http.MethodGet, "http://api.test/things", nil)
		require.NoError(b, err)
		req = configure(req)
		req.Response = &http.Response{StatusCode: http.StatusOK}
		send, body := enter(c.wrap(noopBase)), req.Body
		runLoop(b, func() {
			if body != nil { // peers read it, and replace it
				req.Body, _ = req.GetBody()
			}
			sendAndDrain(b, send, req)
		})
	}
}

func benchHTTPClient(size int) func(*testing.B, client) {
	return func(b *testing.B, c client) {
		runLoop(b, newCallFunc(b, useHTTPClient(c.wrap(noopBase)), size))
	}
}

// newZeroBackoffTransport configures c with no backoff delay and no effective budget or
// breaker, so that only the work of retrying is timed.
func newZeroBackoffTransport(c client, base http.RoundTripper) http.RoundTripper {
	switch rt := c.wrap(base).(type) {
	case *httpretry.Transport:
		rt.Policy.MaxDelay, rt.Policy.Budget = 1, &httpretry.LocalBudget{Ratio: 1}
		return rt
	case *retryablehttp.RoundTripper:
		rt.Client.RetryWaitMin, rt.Client.RetryWaitMax = 0, 0
		return rt
	case *rehttp.Transport:
		return rehttp.NewTransport(base, rehttp.RetryAll(rehttp.RetryMaxRetries(3), rehttp.RetryStatuses(503)), rehttp.ConstDelay(0))
	}
	return failsafehttp.NewRoundTripper(base, failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(4).Build())
}

// benchAfterFailures times calls to a healthy URL after calls to hosts have failed.
func benchAfterFailures(parallel bool, hosts ...string) func(*testing.B, client) {
	return func(b *testing.B, c client) {
		rt := c.wrap(noopBase)
		if tr, ok := rt.(*httpretry.Transport); ok { // no peer keeps per-host state
			tr.Policy.MaxDelay, tr.Policy.MaxAttempts = 1, 4
			tr.Base = roundTripFunc(func(*http.Request) (*http.Response, error) { return nil, io.EOF })
			for _, host := range hosts {
				_, err := (&http.Client{Transport: tr}).Get("http://" + host)
				require.Error(b, err)
			}
			tr.Base = noopBase
		}
		if !parallel {
			runLoop(b, newCallFunc(b, rt.RoundTrip, 0))
			return
		}
		b.ReportAllocs()
		b.SetParallelism(32)
		b.RunParallel(func(pb *testing.PB) {
			for call := newCallFunc(b, rt.RoundTrip, 0); pb.Next(); {
				call()
			}
		})
	}
}

func listHosts(n int) []string {
	hosts := make([]string, n)
	for i := range hosts {
		hosts[i] = fmt.Sprint("host", i, ".test")
	}
	return hosts
}

func benchWithLog(b *testing.B, c client) {
	rt := c.wrap(noopBase)
	if tr, ok := rt.(*httpretry.Transport); ok {
		tr.OnEvent = httpretry.Log(nil)
	}
	runLoop(b, newCallFunc(b, rt.RoundTrip, 0))
}

func benchRetry(body string) func(*testing.B, client) {
	return func(b *testing.B, c client) {
		if c.name == noRetryClient.name {
			b.Skip("does not retry")
		}
		fail := false
		runLoop(b, newCallFunc(b, newZeroBackoffTransport(c, roundTripFunc(func(req *http.Request) (*http.Response, error) {
			if fail = !fail; !fail {
				return noopBase(req)
			}
			resp := &http.Response{StatusCode: http.StatusServiceUnavailable, Body: http.NoBody}
			if body != "" {
				resp.Body, resp.ContentLength = io.NopCloser(bytes.NewBufferString(body)), int64(len(body))
			}
			return resp, nil
		})).RoundTrip, 0))
	}
}

// benchOpenBreaker times calls that an open breaker rejects.
func benchOpenBreaker(b *testing.B, c client) {
	rt := c.wrap(noopBase)
	switch tr, isHTTPRetry := rt.(*httpretry.Transport); {
	case isHTTPRetry:
		tr.Policy.MaxAttempts, tr.Breaker = 1, &httpretry.Breaker{MaxWait: httpretry.Off}
	case c.name == failsafeClient.name:
		rt = failsafehttp.NewRoundTripper(noopBase, newFailsafeBreaker(time.Hour))
	default:
		b.Skip("has no breaker")
	}
	req, err := http.NewRequest(http.MethodGet, "http://down.test/", nil)
	require.NoError(b, err)
	runLoop(b, func() { _, _ = rt.RoundTrip(req) })
}

var inMemoryCases = []overheadCase{
	{"GET", benchRoundTrip(0)},
	{"PUT, 1 KiB", benchRoundTrip(1 << 10)},
	{"PUT, 1 MiB", benchRoundTrip(1 << 20)},
	{"GET with a deadline", func(b *testing.B, c client) {
		ctx, cancel := context.WithTimeout(b.Context(), time.Hour)
		defer cancel()
		benchRequest(func(req *http.Request) *http.Request { return req.WithContext(ctx) })(b, c)
	}},
	{"PUT, 1 KiB, with 8 headers and a query", benchRequest(func(req *http.Request) *http.Request { return newSDKRequest(req, http.MethodPut) })},
	{"POST, 1 KiB, the same, non-idempotent", benchRequest(func(req *http.Request) *http.Request { return newSDKRequest(req, http.MethodPost) })},
	{"GET through http.Client", benchHTTPClient(0)},
	{"PUT, 37 KiB, through http.Client", benchHTTPClient(37 << 10)},
	{"GET, with the Log hook", benchWithLog},
	{"GET, 64 goroutines", benchAfterFailures(true)},
	{"GET, 20,000 other hosts failing", benchAfterFailures(false, listHosts(20_000)...)},
	{"GET, this host failed in the last minute", benchAfterFailures(false, "api.test")},
	{"the same host, 64 goroutines", benchAfterFailures(true, "api.test")},
	{"503 with a body, then 200", benchRetry(`{"error":"try again later"}`)},
	{"rejected by an open breaker", benchOpenBreaker},
}

func startLoopbackServer(b *testing.B, c client, http2 bool) (roundTripFunc, string) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, "ok")
	}))
	if server.EnableHTTP2 = http2; http2 {
		server.StartTLS()
	} else {
		server.Start()
	}
	b.Cleanup(server.Close)
	return (&http.Client{Transport: c.wrap(server.Client().Transport)}).Do, server.URL
}

func listLoopbackCases() (cases []overheadCase) {
	for _, protocol := range []string{"HTTP/1.1", "HTTP/2"} {
		http2 := protocol == "HTTP/2"
		benchUpload := func(method string, size int, open func(*testing.B, []byte) func() io.Reader) func(*testing.B, client) {
			return func(b *testing.B, c client) {
				send, url := startLoopbackServer(b, c, http2)
				body := open(b, make([]byte, size))
				runLoop(b, func() {
					req, _ := http.NewRequest(method, url, body())
					req.ContentLength = int64(size)
					sendAndDrain(b, send, req)
				})
			}
		}
		openBuffer := func(_ *testing.B, data []byte) func() io.Reader {
			return func() io.Reader { return bytes.NewReader(data) }
		}
		openStream := func(_ *testing.B, data []byte) func() io.Reader {
			return func() io.Reader { return struct{ io.Reader }{bytes.NewReader(data)} }
		}
		openFile := func(b *testing.B, data []byte) func() io.Reader {
			path := filepath.Join(b.TempDir(), "upload")
			require.NoError(b, os.WriteFile(path, data, 0o600))
			return func() io.Reader {
				f, err := os.Open(path)
				require.NoError(b, err)
				return f
			}
		}
		cases = append(cases,
			overheadCase{protocol + " GET", benchUpload("GET", 0, openBuffer)},
			overheadCase{protocol + " PUT, 1 MiB", benchUpload("PUT", 1<<20, openBuffer)},
			overheadCase{protocol + " PUT, 20 KiB, no GetBody", benchUpload("PUT", 20<<10, openStream)},
			overheadCase{protocol + " PUT, 32 MiB file", benchUpload("PUT", 32<<20, openFile)},
		)
	}
	return cases
}

func BenchmarkOverhead(b *testing.B) {
	for _, suite := range overheadSuites {
		for _, benchmark := range suite.cases {
			for _, c := range suite.clients {
				b.Run(suite.name+"/"+benchmark.name+"/"+c.name, func(b *testing.B) { benchmark.run(b, c) })
			}
		}
	}
}
