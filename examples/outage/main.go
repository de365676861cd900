// Command outage sends 100 requests per second to a local server that has a
// two-second outage, and prints the circuit breaker's state each second.
package main

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"time"

	"github.com/httpretry/httpretry"
)

func main() {
	var down atomic.Bool
	var received, failed atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if received.Add(1); down.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	req, err := http.NewRequest(http.MethodGet, server.URL, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	transport := &httpretry.Transport{}
	client := &http.Client{Transport: transport}
	sendRequest := func() {
		resp, err := client.Do(req)
		if err == nil {
			defer resp.Body.Close()
		}
		if err != nil || resp.StatusCode != http.StatusOK {
			failed.Add(1)
		}
	}

	var calls sync.WaitGroup
	tick := time.Tick(10 * time.Millisecond)
	for second := range 6 {
		down.Store(second == 1 || second == 2)
		for range 100 {
			<-tick
			calls.Go(sendRequest)
		}
		health := transport.Health(req)
		fmt.Printf("second %d: down %-5v  received %3d  breaker open %-5v  waiting %3d\n",
			second+1, down.Load(), received.Swap(0), health.Open, health.Waiting)
	}
	calls.Wait()
	fmt.Printf("%d of 600 calls failed\n", failed.Load())
}
