// Command importer POSTs jobs from 20 workers to a local rate-limited server:
// once with the default policy, and once with Policy.Pace (adaptive rate limiting).
package main

import (
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/httpretry/httpretry"
)

const (
	workerCount       = 20
	requestsPerSecond = 40
)

func main() {
	jobCount := flag.Int("jobs", 300, "number of jobs per run")
	flag.Parse()
	runImport("Default settings", *jobCount, httpretry.Policy{})
	runImport("With Pace", *jobCount, httpretry.Policy{Pace: true})
}

// A fixedWindowLimiter accepts requestsPerSecond requests per one-second window, and responds 429 to the rest.
type fixedWindowLimiter struct {
	mu             sync.Mutex
	windowEnd      time.Time
	requestCount   int
	throttledCount atomic.Int32
}

func (l *fixedWindowLimiter) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now := time.Now(); now.After(l.windowEnd) {
		l.windowEnd, l.requestCount = now.Add(time.Second), 0
	}
	l.requestCount++
	if l.requestCount > requestsPerSecond {
		l.throttledCount.Add(1)
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
	}
}

func runImport(title string, jobCount int, policy httpretry.Policy) {
	fmt.Printf("%s: %d jobs, rate limit %d requests/s\n", title, jobCount, requestsPerSecond)
	limiter := &fixedWindowLimiter{}
	server := httptest.NewServer(limiter)
	defer server.Close()
	transport := &httpretry.Transport{Policy: policy}
	client := &http.Client{Transport: transport}

	var started, succeeded, failed atomic.Int32
	var pool sync.WaitGroup
	for range workerCount {
		pool.Go(func() {
			for int(started.Add(1)) <= jobCount {
				if postJob(client, server.URL) {
					succeeded.Add(1)
				} else {
					failed.Add(1)
				}
			}
		})
	}
	finished := make(chan struct{})
	go func() {
		pool.Wait()
		close(finished)
	}()

	start, tick := time.Now(), time.Tick(2*time.Second)
	for {
		select {
		case <-tick:
			health := transport.Health(httptest.NewRequest(http.MethodPost, server.URL, nil))
			fmt.Printf("  succeeded %4d  queued %2d  send rate %3.0f/s  429s %3d\n", succeeded.Load(), health.RateLimited, health.Pace, limiter.throttledCount.Load())
		case <-finished:
			fmt.Printf("  %d jobs failed, %d 429s, in %.1fs\n", failed.Load(), limiter.throttledCount.Load(), time.Since(start).Seconds())
			return
		}
	}
}

func postJob(client *http.Client, url string) bool {
	resp, err := client.Post(url, "text/plain", strings.NewReader("job"))
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	return resp.StatusCode == http.StatusOK
}
