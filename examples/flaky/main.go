// Command flaky sends four requests to a local server that fails intermittently,
// and prints each attempt's result, backoff delay and stop reason.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/httpretry/httpretry"
)

func main() {
	server := httptest.NewServer(http.HandlerFunc(serveFlaky))
	defer server.Close()
	client := &http.Client{Transport: &httpretry.Transport{OnEvent: printEvent}}

	sendRequest(client, "A GET is retried until it succeeds", "GET", server.URL+"/orders", "", "")
	sendRequest(client, "A 429 is retried after its Retry-After delay", "GET", server.URL+"/limited", "", "")
	sendRequest(client, "A POST with an idempotency key is retried", "POST", server.URL+"/charges", "amount=500", "order-42")
	sendRequest(client, "A POST without an idempotency key is not retried", "POST", server.URL+"/charges", "amount=500", "")
}

func serveFlaky(w http.ResponseWriter, r *http.Request) {
	switch retry := r.Header.Get("Retry-Attempt"); {
	case r.URL.Path == "/orders" && retry != "2":
		http.Error(w, "starting up", http.StatusServiceUnavailable)
	case r.URL.Path == "/limited" && retry == "":
		w.Header().Set("Retry-After", "1")
		http.Error(w, "rate limit exceeded", http.StatusTooManyRequests)
	case r.URL.Path == "/charges" && retry == "":
		http.Error(w, "the card may have been charged", http.StatusBadGateway)
	default:
		body, _ := io.ReadAll(r.Body)
		_, _ = fmt.Fprintf(w, "done %s", body)
	}
}

func printEvent(_ context.Context, e httpretry.Event) {
	switch e.Kind {
	case httpretry.EventRetry:
		fmt.Printf("  attempt %d: %s, retry in %v\n", e.Attempt, e.Cause, e.Wait.Round(time.Millisecond))
	case httpretry.EventStop:
		fmt.Printf("  attempt %d: %d, %s: %s\n", e.Attempt, e.Status, e.Kind, e.Reason)
	}
}

func sendRequest(client *http.Client, title, method, url, body, idempotencyKey string) {
	fmt.Println(title)
	req, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		log.Fatal(err)
	}
	if idempotencyKey != "" {
		req.Header.Set("Idempotency-Key", idempotencyKey)
	}
	resp, err := client.Do(req)
	if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	responseBody, _ := io.ReadAll(resp.Body)
	fmt.Printf("  final response: %d %q\n", resp.StatusCode, strings.TrimSpace(string(responseBody)))
}
