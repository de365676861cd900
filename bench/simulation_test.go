package bench

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"
)

const (
	latency    = 20 * time.Millisecond
	faultStart = 10 * time.Second // since the start of a simulation
)

// A simulation is one run of a scenario with one client. It records every call and attempt.
type simulation struct {
	client         client
	rate           float64 // calls per second
	faultDuration  time.Duration
	attemptTimeout time.Duration
	start          time.Time

	mu            sync.Mutex
	rng           *rand.Rand
	calls         []*call
	attempts      []time.Duration
	throttleCount float64 // 429 responses
}

type call struct {
	method, host, path string
	timeout            time.Duration
	measured           bool // counted by the metrics that cover only some calls
	credential         string
	retryAfter         float64 // seconds; set by the server for its next response

	start, end time.Duration
	attempts   int
	succeeded  bool
}

// A server returns an attempt's status and latency. It runs with simulation.mu held.
type server func(*call) (status int, delay time.Duration)

// Pseudo-statuses with which a server simulates a network error.
const (
	connRefused = -1 - iota
	dialTimeout
	connLost
)

var errRefused = &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}

type callKey struct{}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func (sim *simulation) now() time.Duration { return time.Since(sim.start) }

func (sim *simulation) isFaultActive(at time.Duration) bool {
	return at >= faultStart && at < faultStart+sim.faultDuration
}

func (sim *simulation) withProbability(p float64) bool { return sim.rng.Float64() < p }

// newTransport returns a new instance of the client under test, connected to s.
func (sim *simulation) newTransport(s server) http.RoundTripper {
	return sim.client.newTransport(roundTripFunc(func(req *http.Request) (*http.Response, error) {
		c := req.Context().Value(callKey{}).(*call)
		sim.mu.Lock()
		c.attempts++
		sim.attempts = append(sim.attempts, sim.now())
		c.retryAfter = 0
		status, delay := s(c)
		resp := &http.Response{StatusCode: status, Body: http.NoBody, Request: req}
		if c.retryAfter > 0 {
			resp.Header = http.Header{"Retry-After": {strconv.FormatFloat(c.retryAfter, 'f', -1, 64)}}
		}
		if status == http.StatusTooManyRequests {
			sim.throttleCount++
		}
		sim.mu.Unlock()

		if trace := httptrace.ContextClientTrace(req.Context()); trace != nil {
			trace.GetConn(c.host)
			if status > 0 || status == connLost {
				trace.GotConn(httptrace.GotConnInfo{})
			}
		}
		select {
		case <-time.After(delay):
		case <-req.Context().Done():
			return nil, req.Context().Err()
		}
		switch status {
		case connRefused:
			return nil, errRefused
		case dialTimeout:
			return nil, &net.OpError{Op: "dial", Net: "tcp", Err: os.ErrDeadlineExceeded}
		case connLost:
			return nil, io.EOF
		}
		return resp, nil
	}), sim.attemptTimeout)
}

// makeCall makes and records one call, a GET unless configure changes it.
func (sim *simulation) makeCall(rt http.RoundTripper, configure func(*call)) {
	c := &call{method: "GET", host: "api.test", path: "/", start: sim.now()}
	sim.mu.Lock()
	if configure != nil {
		configure(c)
	}
	sim.calls = append(sim.calls, c)
	sim.mu.Unlock()

	ctx := context.WithValue(context.Background(), callKey{}, c)
	if c.timeout > 0 {
		var cancel func()
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
		defer cancel()
	}
	req := &http.Request{Method: c.method, URL: &url.URL{Scheme: "http", Host: c.host, Path: c.path}, Header: http.Header{}}
	if c.credential != "" {
		req.Header.Set("Authorization", c.credential)
	}
	resp, err := rt.RoundTrip(req.WithContext(ctx))
	c.end = sim.now()
	if err == nil {
		c.succeeded = resp.StatusCode == http.StatusOK
		_ = resp.Body.Close()
	}
}

// runOpenLoop starts calls with Poisson arrivals until time d, each on a random transport,
// and waits for them to end.
func (sim *simulation) runOpenLoop(d time.Duration, configure func(*call), transports ...http.RoundTripper) {
	var wg sync.WaitGroup
	arrivals := rand.New(rand.NewPCG(sim.rng.Uint64(), 0))
	for sim.now() < d {
		rt := transports[arrivals.IntN(len(transports))]
		wg.Go(func() { sim.makeCall(rt, configure) })
		time.Sleep(time.Duration(arrivals.ExpFloat64() / sim.rate * float64(time.Second)))
	}
	wg.Wait()
}

// runWorkerPool runs a closed loop: each worker starts a job as soon as its previous job
// ends.
func (sim *simulation) runWorkerPool(workers, jobs int, rt http.RoundTripper, configure func(*call)) {
	queue := make(chan struct{}, jobs)
	for range jobs {
		queue <- struct{}{}
	}
	close(queue)
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for range queue {
				sim.makeCall(rt, configure)
			}
		})
	}
	wg.Wait()
}

func countIf[T any](items []T, match func(T) bool) (n float64) {
	for _, item := range items {
		if match(item) {
			n++
		}
	}
	return n
}

func isFailed(c *call) bool { return !c.succeeded }

func (sim *simulation) startedDuringFault(c *call) bool { return sim.isFaultActive(c.start) }

func (sim *simulation) failureRate() float64 {
	return countIf(sim.calls, isFailed) / float64(len(sim.calls))
}

func (sim *simulation) measuredFailureRate() float64 {
	return countIf(sim.calls, func(c *call) bool { return c.measured && !c.succeeded }) / countIf(sim.calls, func(c *call) bool { return c.measured })
}

// amplification returns attempts per call.
func (sim *simulation) amplification() float64 {
	return float64(len(sim.attempts)) / float64(len(sim.calls))
}

func (sim *simulation) amplificationDuringFault() float64 {
	return countIf(sim.attempts, sim.isFaultActive) / countIf(sim.calls, sim.startedDuringFault)
}

func countPerSecond(times []time.Duration) (counts []float64) {
	for _, at := range times {
		for len(counts) <= int(at.Seconds()) {
			counts = append(counts, 0)
		}
		counts[int(at.Seconds())]++
	}
	return counts
}

// peakRate returns the attempts in the busiest second, as a multiple of the call rate.
func (sim *simulation) peakRate() float64 { return slices.Max(countPerSecond(sim.attempts)) / sim.rate }

// latencyQuantile returns the q-quantile of the matching calls' durations, in seconds.
func (sim *simulation) latencyQuantile(q float64, match func(*call) bool) float64 {
	var times []float64
	for _, c := range sim.calls {
		if match(c) {
			times = append(times, (c.end - c.start).Seconds())
		}
	}
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return times[int(q*float64(len(times)))]
}

func (sim *simulation) p99Latency() float64 { return sim.latencyQuantile(0.99, isAnyCall) }

// recoveryTime returns the time from the end of the fault to the start of the last failed
// call.
func (sim *simulation) recoveryTime() (seconds float64) {
	for _, c := range sim.calls {
		if !c.succeeded {
			seconds = max(seconds, (c.start - faultStart - sim.faultDuration).Seconds())
		}
	}
	return seconds
}

func (sim *simulation) elapsed() (seconds float64) {
	for _, c := range sim.calls {
		seconds = max(seconds, c.end.Seconds())
	}
	return seconds
}

func (sim *simulation) failedCallCount() float64 { return countIf(sim.calls, isFailed) }

func (sim *simulation) throttlesPerJob() float64 { return sim.throttleCount / float64(len(sim.calls)) }

func isAnyCall(*call) bool { return true }

func isMeasured(c *call) bool { return c.measured }
