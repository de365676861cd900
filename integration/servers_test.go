//go:build linux

package integration

import (
	"context"
	"flag"
	"fmt"
	"hash/fnv"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

var resultsPath = flag.String("servers", "", "run the SDKs against their real servers, and rewrite the table in this file")

const operationCount, workerCount, downtime = 200, 8, 5 * time.Second

// Client configurations.
const (
	setupSDKOnly = iota
	setupRetryablehttp
	setupRecipe
)

// A realServer is a server binary and a workload for its official Go client.
type realServer struct {
	name string
	// buildCommand returns the command line that serves at addr from dir.
	buildCommand func(t *testing.T, dir, addr string) []string
	// newWorkload returns the workload, whose client connects to proxy: a fault proxy, or addr itself.
	newWorkload func(t *testing.T, addr, proxy string, setup int) workload
}

type workload struct {
	checkReady      func() error // polled after each start until it returns nil
	runOperation    func(ctx context.Context, i int) error
	countDuplicates func(i int) int // number of duplicate side effects of operation i
}

type operationKey struct{}

// newBaseTransport returns the SDK's transport before any recipe is applied. It sets
// the Operation header, which the fault proxy uses as its seed.
func newBaseTransport(base http.RoundTripper, setup int) http.RoundTripper {
	tagged := roundTripFunc(func(req *http.Request) (*http.Response, error) {
		req = req.Clone(req.Context())
		req.Header.Set("Operation", fmt.Sprint(req.Context().Value(operationKey{})))
		return base.RoundTrip(req)
	})
	if setup != setupRetryablehttp {
		return tagged
	}
	c := retryablehttp.NewClient()
	c.Logger, c.HTTPClient, c.ErrorHandler = nil, &http.Client{Transport: tagged}, retryablehttp.PassthroughErrorHandler
	return &retryablehttp.RoundTripper{Client: c}
}

// startFaultProxy starts a proxy that injects a fault into faultRate of requests. A third
// get a 503 without being forwarded; the rest are processed, and then get a 502 or a
// closed connection. Faults are seeded by operation, method and request count, so
// every client gets the same ones.
func startFaultProxy(t *testing.T, addr string, faultRate float64) string {
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: addr})
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	var mu sync.Mutex
	requestCounts := map[string]uint64{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		key, hash := r.Header.Get("Operation")+r.Method, fnv.New64a()
		_, _ = io.WriteString(hash, key)
		mu.Lock()
		requestCounts[key]++
		sample := rand.New(rand.NewPCG(hash.Sum64(), requestCounts[key])).Float64()
		mu.Unlock()
		switch {
		case sample >= faultRate:
			proxy.ServeHTTP(w, r)
		case sample < faultRate/3:
			_, _ = io.Copy(io.Discard, r.Body)
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			proxy.ServeHTTP(httptest.NewRecorder(), r)
			if sample < 2*faultRate/3 {
				panic(http.ErrAbortHandler)
			}
			w.WriteHeader(http.StatusBadGateway)
		}
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// A workloadResult counts failed operations, the subset that was not retried
// because it is non-idempotent, and duplicate side effects.
type workloadResult struct{ failed, nonIdempotent, duplicates int64 }

func (r workloadResult) String() string {
	if r.nonIdempotent > 0 {
		return fmt.Sprintf("%d (%d non-idempotent), %d", r.failed, r.nonIdempotent, r.duplicates)
	}
	return fmt.Sprintf("%d, %d", r.failed, r.duplicates)
}

// runWorkload runs the workload once: across a server restart if restart is set,
// otherwise through a fault proxy.
func (s realServer) runWorkload(t *testing.T, setup int, restart bool) (result workloadResult) {
	addr := testutil.FindClosedPort(t)
	clientAddr := addr
	if !restart {
		clientAddr = startFaultProxy(t, addr, 0.15)
	}
	args, w := s.buildCommand(t, t.TempDir(), addr), s.newWorkload(t, addr, clientAddr, setup)
	startServer := func() *exec.Cmd {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		require.NoError(t, cmd.Start())
		t.Cleanup(func() { killProcess(cmd) })
		waitForListener(t, addr)
		require.EventuallyWithT(t, func(c *assert.CollectT) { assert.NoError(c, w.checkReady()) }, time.Minute, 100*time.Millisecond)
		return cmd
	}
	runOperations := func(from, to int) {
		testutil.RunConcurrently(workerCount, func(worker int) testutil.Result {
			for i := from + worker; i < to; i += workerCount {
				ctx, cancel := context.WithTimeout(context.WithValue(t.Context(), operationKey{}, i), time.Minute)
				var nonIdempotent atomic.Bool
				err := w.runOperation(httpretry.WithEvents(ctx, func(e httpretry.Event) { nonIdempotent.Store(e.Reason == httpretry.ReasonUnsafe) }), i)
				cancel()
				if err != nil {
					atomic.AddInt64(&result.failed, 1)
				}
				if err != nil && nonIdempotent.Load() {
					atomic.AddInt64(&result.nonIdempotent, 1)
				}
			}
			return testutil.Result{}
		})
	}

	server := startServer()
	runOperations(0, operationCount/2)
	var secondHalf sync.WaitGroup
	if restart { // between operations, so that no request is interrupted nondeterministically
		killProcess(server)
	}
	secondHalf.Go(func() { runOperations(operationCount/2, operationCount) })
	if restart {
		<-time.After(downtime)
		startServer()
	}
	secondHalf.Wait()
	for i := range operationCount {
		result.duplicates += int64(max(0, w.countDuplicates(i)))
	}
	return result
}

func TestRealServers(t *testing.T) {
	if *resultsPath == "" {
		t.Skip(`run by "make servers"`)
	}
	table := "| Server | Fault | SDK only | with go-retryablehttp | with httpretry |\n|---|---|---|---|---|\n"
	for _, s := range realServers {
		var results [2][3]workloadResult
		t.Run(s.name, func(t *testing.T) {
			for faultIndex := range results {
				for setup := range results[faultIndex] {
					t.Run(fmt.Sprint(faultIndex, setup), func(t *testing.T) {
						t.Parallel()
						results[faultIndex][setup] = s.runWorkload(t, setup, faultIndex == 1)
					})
				}
			}
		})
		for faultIndex, name := range []string{"15% injected faults", "restart"} {
			baseline, recipe := results[faultIndex][setupSDKOnly], results[faultIndex][setupRecipe]
			row := fmt.Sprintf("| %s | %s | %v | %v | %v |", s.name, name, baseline, results[faultIndex][setupRetryablehttp], recipe)
			t.Log(row)
			table += row + "\n"
			assert.LessOrEqual(t, recipe.duplicates, baseline.duplicates, row)
			assert.LessOrEqual(t, recipe.failed-recipe.nonIdempotent, baseline.failed, "additional failures must all be non-idempotent requests: %s", row)
		}
	}
	page, err := os.ReadFile(*resultsPath)
	require.NoError(t, err)
	page = regexp.MustCompile(`(?s)(<!-- servers -->\n).*(<!-- /servers -->)`).ReplaceAll(page, []byte("${1}"+table+"${2}"))
	require.NoError(t, os.WriteFile(*resultsPath, page, 0o600))
}
