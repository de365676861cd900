//go:build linux

package integration

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

var soakCalls = flag.Int64("calls", 10_000, "minimum number of calls in the soak test")

func TestMain(m *testing.M) {
	if addr := os.Getenv("SOAK_BACKEND"); addr != "" {
		log.Fatal(runBackend(addr, os.Getenv("SOAK_JOURNAL")))
	}
	os.Exit(m.Run())
}

func computeChecksum(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

// runBackend verifies each request's checksum and echoes its ID. It appends the ID
// to a journal before responding, so the record survives SIGKILL. SIGUSR1 toggles
// a mode in which it resets the connection instead of responding.
func runBackend(addr, journalPath string) error {
	journal, err := os.OpenFile(journalPath, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	var resetting atomic.Bool
	toggles := make(chan os.Signal, 1)
	signal.Notify(toggles, syscall.SIGUSR1)
	go func() {
		for range toggles {
			resetting.Store(!resetting.Load())
		}
	}()
	return http.ListenAndServe(addr, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			panic(http.ErrAbortHandler)
		}
		id := r.Header.Get("Call")
		if computeChecksum(body) != r.Header.Get("Checksum") {
			id = "corrupt"
		}
		fmt.Fprintln(journal, id)
		if resetting.Load() {
			conn, _, _ := w.(http.Hijacker).Hijack()
			_ = conn.(*net.TCPConn).SetLinger(0)
			_ = conn.Close()
			return
		}
		fmt.Fprint(w, strings.Repeat(id, 200))
	}))
}

type backendProcess struct {
	addr, journal string
	cmd           *exec.Cmd
}

func (b *backendProcess) start(t *testing.T) {
	b.cmd = exec.Command(os.Args[0])
	b.cmd.Env = append(os.Environ(), "SOAK_BACKEND="+b.addr, "SOAK_JOURNAL="+b.journal)
	b.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(t, b.cmd.Start())
	waitForListener(t, b.addr)
}

// soakClient generates the soak test's traffic and records its results.
type soakClient struct {
	data      []byte
	file      string
	callCount atomic.Int64

	mu        sync.Mutex
	succeeded []string
	events    map[httpretry.EventKind]int
}

func (s *soakClient) sendCall(t *testing.T, client *http.Client, url string, rng *rand.Rand) {
	kind := []string{"get", "put", "file", "opaque", "stream", "keyed", "post"}[rng.IntN(7)]
	id := fmt.Sprint(kind, "-", s.callCount.Add(1))
	payload := s.data[len(s.data)-1-rng.IntN(1<<rng.IntN(18)):]
	method, body := "PUT", io.Reader(bytes.NewReader(payload))
	switch kind {
	case "get":
		method, body, payload = "GET", nil, nil
	case "file":
		file, err := os.Open(s.file)
		assert.NoError(t, errors.Join(err, getError(file.Seek(-int64(len(payload)), io.SeekEnd))))
		body = file
	case "opaque", "stream":
		body = struct{ io.Reader }{body}
	case "keyed", "post":
		method = "POST"
	}

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	req, _ := http.NewRequestWithContext(ctx, method, url, body)
	req.Header = http.Header{"Call": {id}, "Checksum": {computeChecksum(payload)}}
	if kind != "stream" {
		req.ContentLength = int64(len(payload))
	}
	if kind == "keyed" {
		req.Header.Set("Idempotency-Key", id)
	}
	resp, err := client.Do(req)
	if err != nil {
		assert.NoError(t, ctx.Err(), "%s hung", id)
		return
	}
	defer resp.Body.Close()
	if responseBody, err := io.ReadAll(resp.Body); err == nil && resp.StatusCode == http.StatusOK {
		assert.Equal(t, strings.Repeat(id, 200), string(responseBody))
		s.mu.Lock()
		defer s.mu.Unlock()
		s.succeeded = append(s.succeeded, id)
	}
}

// injectFaults applies each kind of fault to one backend and then to both,
// with healthy traffic in between.
func (s *soakClient) injectFaults(t *testing.T, backends []*backendProcess) {
	sendSignal := func(sig syscall.Signal) func(*backendProcess) {
		return func(b *backendProcess) { require.NoError(t, b.cmd.Process.Signal(sig)) }
	}
	for _, fault := range []struct {
		begin, end func(*backendProcess)
		duration   time.Duration
	}{
		{func(b *backendProcess) { killProcess(b.cmd) }, func(b *backendProcess) { b.start(t) }, 300 * time.Millisecond},
		{sendSignal(syscall.SIGSTOP), sendSignal(syscall.SIGCONT), 1200 * time.Millisecond},
		{sendSignal(syscall.SIGUSR1), sendSignal(syscall.SIGUSR1), 300 * time.Millisecond},
	} {
		for _, targets := range [][]*backendProcess{backends[:1], backends} {
			minCallCount := s.callCount.Load() + max(1500, *soakCalls/24)
			require.Eventually(t, func() bool { return s.callCount.Load() > minCallCount }, time.Minute, 10*time.Millisecond)
			for _, b := range targets {
				fault.begin(b)
			}
			<-time.After(fault.duration) // separate processes cannot use virtual time
			for _, b := range targets {
				fault.end(b)
			}
		}
	}
}

func (s *soakClient) runTraffic(t *testing.T, clients []*http.Client, endpoints []endpoint, backends []*backendProcess) {
	var callers sync.WaitGroup
	var done atomic.Bool
	defer callers.Wait()
	defer done.Store(true)
	for i := range 200 {
		callers.Go(func() {
			for rng := rand.New(rand.NewPCG(uint64(i), 0)); !done.Load(); {
				s.sendCall(t, clients[i%2], "http://"+endpoints[i%2].addr, rng)
			}
		})
	}
	for s.callCount.Load() < *soakCalls {
		s.injectFaults(t, backends)
	}
}

func countFileDescriptors(t *testing.T) int {
	open, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(open)
}

func TestSoak(t *testing.T) {
	dir := t.TempDir()
	journal := filepath.Join(dir, "journal")
	backends := []*backendProcess{{addr: testutil.FindClosedPort(t), journal: journal}, {addr: testutil.FindClosedPort(t), journal: journal}}
	// nginx's retries are disabled, so every retry is Transport's. For a failed backend
	// it returns 503 with Retry-After, whether or not the request was processed.
	endpoints := startNginx(t,
		fmt.Sprintf("upstream app { server %s max_fails=0; server %s max_fails=0; keepalive 256; }", backends[0].addr, backends[1].addr),
		`client_body_buffer_size 256k; location / {
			proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection "";
			proxy_next_upstream off; proxy_read_timeout 1s; error_page 502 504 =503 @maintenance;
		}
		location @maintenance { add_header Retry-After 1 always; return 503; }`)
	for _, b := range backends {
		b.start(t)
		t.Cleanup(func() { killProcess(b.cmd) })
	}
	s := &soakClient{data: []byte(testutil.GenerateRandomString(128 << 10)), file: filepath.Join(dir, "data"), events: map[httpretry.EventKind]int{}}
	require.NoError(t, os.WriteFile(s.file, s.data, 0o600))
	clients := []*http.Client{endpoints[0].newClient(t), endpoints[1].newClient(t)}
	var pools []*http.Transport
	for _, client := range clients {
		tr := client.Transport.(*httpretry.Transport)
		// net/http keeps a closed HTTP/2 connection's buffers until these timers fire.
		pool := tr.Base.(*http.Transport)
		pool.IdleConnTimeout, pool.HTTP2.SendPingTimeout = 5*time.Second, 5*time.Second
		pools = append(pools, pool)
		tr.OnEvent = func(_ context.Context, e httpretry.Event) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.events[e.Kind]++
			if e.Reason == httpretry.ReasonUnsafe && e.Status == http.StatusServiceUnavailable {
				s.events["503 to a POST"]++
			}
		}
	}

	goroutines, files, heap := runtime.NumGoroutine(), countFileDescriptors(t), testutil.MeasureLiveHeap()
	s.runTraffic(t, clients, endpoints, backends)
	s.verifyJournal(t, journal)

	s.succeeded = nil
	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		for _, pool := range pools {
			pool.CloseIdleConnections()
		}
		// Check before any garbage collection, whose finalizers would close leaked files.
		assert.LessOrEqual(c, countFileDescriptors(t), files)
		assert.LessOrEqual(c, runtime.NumGoroutine(), goroutines+1) // EventuallyWithT runs one goroutine
	}, 10*time.Second, 10*time.Millisecond)
	assert.EventuallyWithT(t, func(c *assert.CollectT) { assert.Less(c, testutil.MeasureLiveHeap()-heap, int64(1<<20)) }, time.Minute, 6*time.Second)
	t.Logf("heap grew by %d KiB", (testutil.MeasureLiveHeap()-heap)>>10)
}

func (s *soakClient) verifyJournal(t *testing.T, journal string) {
	lines, err := os.ReadFile(journal)
	require.NoError(t, err)
	executions, duplicates := map[string]int{}, map[string]int{}
	for id := range strings.FieldsSeq(string(lines)) {
		if executions[id]++; executions[id] == 2 {
			kind, _, _ := strings.Cut(id, "-")
			duplicates[kind]++
		}
	}
	t.Logf("%d calls, %d succeeded; executed more than once: %v; events: %v", s.callCount.Load(), len(s.succeeded), duplicates, maps.Clone(s.events))

	assert.Zero(t, executions["corrupt"])
	assert.Zero(t, duplicates["post"])
	assert.Positive(t, s.events["503 to a POST"])
	assert.Positive(t, duplicates["keyed"], "some faults must occur after the request is processed")
	assert.Positive(t, s.events[httpretry.EventBreakerOpened])
	assert.Greater(t, int64(len(s.succeeded)), s.callCount.Load()/2)
	for _, id := range s.succeeded {
		require.Positive(t, executions[id], id)
	}
}
