package httpretry_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/jarcoal/httpmock"

	"github.com/httpretry/httpretry"
)

// startFlakyServer responds to first attempts with status and body, and to retries with
// "ok".
func startFlakyServer(status int, body string) *httptest.Server {
	return httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Retry-Attempt") == "" {
			http.Error(w, body, status)
			return
		}
		_, _ = io.WriteString(w, "ok "+r.Header.Get("Signature"))
	}))
}

func printResult(resp *http.Response, err error) {
	if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	fmt.Println(resp.StatusCode, strings.TrimSpace(string(body)))
}

func Example() {
	server := startFlakyServer(503, "busy")
	defer server.Close()

	client := &http.Client{Transport: &httpretry.Transport{}}

	printResult(client.Get(server.URL))
	printResult(client.Post(server.URL, "text/plain", strings.NewReader("not idempotent")))
	// Output:
	// 200 ok
	// 503 busy
}

func ExampleNewClient() {
	server := startFlakyServer(409, "locked")
	defer server.Close()

	client := httpretry.NewClient()
	client.Transport.(*httpretry.Transport).Policy = httpretry.Policy{
		AlsoRetry:      []int{http.StatusConflict},
		AttemptTimeout: 2 * time.Second,
	}

	printResult(client.Get(server.URL))
	// Output: 200 ok
}

func ExampleWithPolicy() {
	server := startFlakyServer(502, "bad gateway")
	defer server.Close()

	ctx := httpretry.WithPolicy(context.Background(), func(p *httpretry.Policy) { p.SafePOST = true })
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, strings.NewReader("query { me }"))

	printResult(httpretry.NewClient().Do(req))
	// Output: 200 ok
}

func ExampleWithEvents() {
	server := startFlakyServer(503, "busy")
	defer server.Close()
	ctx := context.Background()

	var last httpretry.Event
	ctx = httpretry.WithEvents(ctx, func(e httpretry.Event) { last = e })

	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
	printResult(httpretry.NewClient().Do(req))
	fmt.Println(last.Attempt, "attempts:", last.Reason)
	// Output:
	// 200 ok
	// 2 attempts: succeeded
}

func ExamplePolicy_classify() {
	server := startFlakyServer(200, `{"error":"try_again"}`)
	defer server.Close()

	policy := httpretry.Policy{Classify: func(_ *http.Request, resp *http.Response, err error) httpretry.Verdict {
		if err == nil {
			prefix := make([]byte, 1024)
			if n, _ := resp.Body.Read(prefix); bytes.Contains(prefix[:n], []byte(`"try_again"`)) {
				return httpretry.VerdictRetry
			}
		}
		return httpretry.VerdictDefault
	}}

	printResult((&http.Client{Transport: &httpretry.Transport{Policy: policy}}).Get(server.URL))
	// Output: 200 ok
}

func ExamplePolicy_beforeRetry() {
	server := startFlakyServer(503, "busy")
	defer server.Close()

	policy := httpretry.Policy{BeforeRetry: func(req *http.Request) error {
		req.Header.Set("Signature", "signed for retry "+req.Header.Get("Retry-Attempt"))
		return nil
	}}

	printResult((&http.Client{Transport: &httpretry.Transport{Policy: policy}}).Get(server.URL))
	// Output: 200 ok signed for retry 1
}

func ExampleLog() {
	server := startFlakyServer(503, "busy")
	defer server.Close()
	logger := slog.Default()

	transport := &httpretry.Transport{OnEvent: httpretry.Log(logger)}

	printResult((&http.Client{Transport: transport}).Get(server.URL))
	// Output: 200 ok
}

func ExampleBreaker() {
	mock := httpmock.NewMockTransport()
	mock.RegisterNoResponder(httpmock.NewStringResponder(503, "down"))
	transport := &httpretry.Transport{Base: mock, Breaker: &httpretry.Breaker{Failures: 1, MaxWait: httpretry.Off}}
	req, _ := http.NewRequest(http.MethodPost, "https://api.test/charges", nil)

	printResult(transport.RoundTrip(req))
	_, err := transport.RoundTrip(req)

	if open, ok := errors.AsType[*httpretry.CircuitOpenError](err); ok {
		fmt.Println("not sent; last failure:", open.Cause)
	}
	health := transport.Health(req)
	fmt.Println("open:", health.Open, "credit:", health.Credit)
	// Output:
	// 503 down
	// not sent; last failure: 503
	// open: true credit: 50
}
