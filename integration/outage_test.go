package integration

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/examples/recipes"
	"github.com/httpretry/httpretry/internal/testutil"
)

// These tests use real servers and wall-clock time, so they run in parallel.

// startServerAfter starts a server on addr after d, and returns its request counter.
func startServerAfter(t *testing.T, d time.Duration, addr string) *atomic.Int32 {
	var requests atomic.Int32
	server := &http.Server{Addr: addr, Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requests.Add(1) })}
	time.AfterFunc(d, func() { assert.ErrorIs(t, server.ListenAndServe(), http.ErrServerClosed) })
	t.Cleanup(func() { _ = server.Close() })
	return &requests
}

func TestSingleCallSurvivesRestart(t *testing.T) {
	t.Parallel()
	direct, upstream := testutil.FindClosedPort(t), testutil.FindClosedPort(t)
	posts, gets := startServerAfter(t, 8*time.Second, direct), startServerAfter(t, 8*time.Second, upstream)
	var calls sync.WaitGroup
	calls.Go(func() {
		assert.NoError(t, sendRequest(t.Context(), httpretry.NewClient(), "POST", "http://"+direct, strings.NewReader("order")))
	})
	for _, e := range startNginx(t, "", "location / { proxy_pass http://"+upstream+"; }") {
		calls.Go(func() {
			assert.NoError(t, sendRequest(t.Context(), e.newClient(t), "GET", "http://"+e.addr, nil), e.protocol)
		})
	}
	calls.Wait()
	assert.Equal(t, []int32{1, 2}, []int32{posts.Load(), gets.Load()})
}

// runWorkerPool calls runJob for each job from 1 to jobs on workers goroutines,
// and returns the number that failed and the last error.
func runWorkerPool(workers, jobs int, runJob func(job int) error) (failed int, lastErr error) {
	var started atomic.Int32
	var mu sync.Mutex
	var pool sync.WaitGroup
	for range workers {
		pool.Go(func() {
			for job := int(started.Add(1)); job <= jobs; job = int(started.Add(1)) {
				if err := runJob(job); err != nil {
					mu.Lock()
					failed, lastErr = failed+1, err
					mu.Unlock()
				}
			}
		})
	}
	pool.Wait()
	return failed, lastErr
}

func TestNginxLimitReq(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		directive string
		policy    httpretry.Policy
	}{
		"429":       {directive: "limit_req_status 429;"},
		"429, Pace": {"limit_req_status 429;", httpretry.Policy{Pace: true}},
		"503":       {policy: httpretry.Policy{Classify: recipes.ClassifyNginxRateLimit}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const jobs = 400
			backend := startFaultServer(t, newJSONHandler("{}"))
			var pools sync.WaitGroup
			for _, e := range startNginx(t, "limit_req_zone $server_port zone=api:1m rate=50r/s;",
				"location / { limit_req zone=api burst=20 nodelay; "+c.directive+" proxy_pass "+backend.url+"; }") {
				pools.Go(func() {
					var throttleCount atomic.Int32
					client, start := e.newClient(t), time.Now()
					tr := client.Transport.(*httpretry.Transport)
					tr.Policy, tr.OnEvent = c.policy, func(_ context.Context, e httpretry.Event) {
						if e.Kind == httpretry.EventRetry {
							throttleCount.Add(1)
						}
					}
					failed, err := runWorkerPool(20, jobs, func(int) error {
						return sendRequest(t.Context(), client, "POST", "http://"+e.addr, strings.NewReader("job"))
					})
					assert.Zero(t, failed, err)
					assert.Positive(t, throttleCount.Load())
					t.Logf("%s: %.1fs, %.2f throttled responses per job", e.protocol, time.Since(start).Seconds(), float64(throttleCount.Load())/jobs)
				})
			}
			pools.Wait()
			_, writes := backend.getHistory()
			assert.Equal(t, 2*jobs, writes)
		})
	}
}

func TestUploadsSurviveGracefulGOAWAY(t *testing.T) {
	data := []byte(testutil.GenerateRandomString(20 << 10))
	path := filepath.Join(t.TempDir(), "upload")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	e := startNginx(t, "keepalive_requests 200;", "location / { return 200; }")[1]
	client := e.newClient(t)
	failed, err := runWorkerPool(50, 8000, func(job int) error {
		body := io.Reader(struct{ io.Reader }{bytes.NewReader(data)})
		if job%2 == 0 {
			body, _ = os.Open(path)
		}
		req, _ := http.NewRequest([]string{"PUT", "PUT", "PUT", "POST", "POST"}[job%5], "http://"+e.addr, body)
		req.ContentLength = int64(len(data))
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	})
	assert.Zero(t, failed, err)
}
