package integration

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

// The manual quotes the code from here to newManyHostsTransport.

// ErrHostBusy means that the request was not sent. Requeue its job with a delay.
var ErrHostBusy = errors.New("per-host concurrency limit reached")

// HostLimiter is a bulkhead: it allows Limit concurrent calls per host. It rejects
// the rest, because a call that waited for a slot would still occupy its worker.
type HostLimiter struct {
	Next  http.RoundTripper // an httpretry.Transport, so that a slot also covers backoff
	Limit int64

	mu    sync.Mutex
	slots map[string]*semaphore.Weighted // at most one entry per call in progress
}

// RoundTrip holds a slot until Next fails or the response body is closed.
func (l *HostLimiter) RoundTrip(req *http.Request) (*http.Response, error) {
	release, ok := l.acquireSlot(strings.ToLower(req.URL.Host))
	if !ok {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, ErrHostBusy
	}
	resp, err := l.Next.RoundTrip(req)
	if err != nil || resp.StatusCode == http.StatusSwitchingProtocols { // a 101's body must stay writable
		release()
		return resp, err
	}
	resp.Body = &releasingBody{resp.Body, release}
	return resp, nil
}

func (l *HostLimiter) acquireSlot(host string) (release func(), ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.slots == nil {
		l.slots = map[string]*semaphore.Weighted{}
	}
	slots := cmp.Or(l.slots[host], semaphore.NewWeighted(l.Limit))
	if !slots.TryAcquire(1) {
		return nil, false
	}
	l.slots[host] = slots
	return sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		slots.Release(1)
		if slots.TryAcquire(l.Limit) { // every slot is free
			delete(l.slots, host)
		}
	}), true
}

type releasingBody struct {
	io.ReadCloser
	release func()
}

func (b *releasingBody) Close() error {
	defer b.release()
	return b.ReadCloser.Close()
}

func newHostLimitedClient(transport *httpretry.Transport) *http.Client {
	client := &http.Client{Timeout: 30 * time.Second, Transport: &HostLimiter{Next: transport, Limit: 4}}
	return client
}

func newManyHostsTransport() *httpretry.Transport {
	transport := &httpretry.Transport{
		Policy:  httpretry.ServicePolicy(),
		Breaker: &httpretry.Breaker{Failures: 5, QuietFailures: 5, Cooldown: 5 * time.Minute},
	}
	return transport
}

func TestManyHostsTransportRejectsCallsToDeadHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport, base := newManyHostsTransport(), testutil.NewScriptedTransport(t, testutil.FailWith(testutil.ErrRefused))
		transport.Base = base
		client := newHostLimitedClient(transport)
		for range 2 {
			require.ErrorIs(t, sendRequest(t.Context(), client, "POST", apiURL, nil), testutil.ErrRefused)
		}
		time.Sleep(4 * time.Minute)
		require.ErrorIs(t, sendRequest(t.Context(), client, "POST", apiURL, nil), httpretry.ErrCircuitOpen)
		assert.Equal(t, 5, base.RequestCount())

		time.Sleep(time.Minute)
		base.SetSteps(testutil.Respond(200))
		assert.NoError(t, sendRequest(t.Context(), client, "POST", apiURL, nil))
	})
}

func TestHostLimiterServesOtherHostsWhileOneIsSlow(t *testing.T) {
	const workerCount, jobCount, latency = 16, 400, 10 * time.Millisecond
	for name, slowHost := range map[string]testutil.RoundTripFunc{
		"slow headers": testutil.Delay(20*time.Second, testutil.Respond(200)),
		"slow body": func(req *http.Request) (*http.Response, error) {
			return testutil.RespondWithBody(200, io.NopCloser(testutil.ReaderFunc(func([]byte) (int, error) {
				time.Sleep(20 * time.Second)
				return 0, io.EOF
			})))(req)
		},
		"retry delay": func(req *http.Request) (*http.Response, error) {
			if req.Header.Get("Retry-Attempt") == "" {
				return testutil.Respond(429, "Retry-After", "20")(req)
			}
			return testutil.Respond(200)(req)
		},
	} {
		// Every other job goes to the slow host. healthyElapsed is when the last of the rest completed.
		runJobs := func(limited bool) (healthyElapsed time.Duration, rejected int32) {
			synctest.Test(t, func(t *testing.T) {
				transport := &httpretry.Transport{Base: roundTripFunc(func(req *http.Request) (*http.Response, error) {
					if req.URL.Host == "slow.test" {
						return slowHost(req)
					}
					return testutil.Delay(latency, testutil.Respond(200))(req)
				})}
				client := &http.Client{Transport: transport}
				if limited {
					client = newHostLimitedClient(transport)
				}
				var healthyCount, rejectedCount atomic.Int32
				start := time.Now()
				failed, err := runWorkerPool(workerCount, jobCount, func(job int) error {
					if job%2 == 0 {
						if errors.Is(sendRequest(t.Context(), client, "GET", "http://slow.test", nil), ErrHostBusy) {
							rejectedCount.Add(1)
						}
						return nil
					}
					err := sendRequest(t.Context(), client, "GET", fmt.Sprintf("http://host%d.test", job), nil)
					if healthyCount.Add(1) == jobCount/2 {
						healthyElapsed = time.Since(start)
					}
					return err
				})
				assert.Zero(t, failed, "%s: %v", name, err)
				rejected = rejectedCount.Load()
			})
			return healthyElapsed, rejected
		}

		elapsed, rejected := runJobs(true)
		assert.Equal(t, 17*latency, elapsed, "%s: 200 jobs on the 12 remaining workers", name)
		assert.EqualValues(t, jobCount/2-4, rejected, name)
		unlimitedElapsed, _ := runJobs(false)
		assert.GreaterOrEqual(t, unlimitedElapsed, 20*time.Second, "%s: without the limiter the slow host occupies every worker", name)
		t.Logf("%s: healthy hosts served in %v, and in %v without the limiter", name, elapsed, unlimitedElapsed)
	}
}

func TestHostLimiterHoldsSlotUntilBodyIsClosed(t *testing.T) {
	var sentCount int
	limiter := &HostLimiter{Limit: 2, Next: roundTripFunc(func(req *http.Request) (*http.Response, error) {
		sentCount++
		return testutil.Respond(200)(req)
	})}
	get := func(url string) (*http.Response, error) {
		return limiter.RoundTrip(testutil.NewRequest(t.Context(), "GET", url, nil))
	}
	first, err := get(apiURL)
	require.NoError(t, err)
	second, err := get(apiURL)
	require.NoError(t, err)

	body := testutil.TrackBody(strings.NewReader("job"))
	require.ErrorIs(t, getError(limiter.RoundTrip(testutil.NewRequest(t.Context(), "POST", "http://API.test", body))), ErrHostBusy)
	assert.Equal(t, 2, sentCount, "a rejected request is not sent")
	assert.EqualValues(t, 1, body.Closes.Load(), "a rejected request's body is closed")

	require.NoError(t, errors.Join(first.Body.Close(), first.Body.Close()))
	third, err := get(apiURL)
	require.NoError(t, err)
	require.ErrorIs(t, getError(get(apiURL)), ErrHostBusy, "closing a body twice releases one slot")

	require.NoError(t, errors.Join(second.Body.Close(), third.Body.Close()))
	assert.Empty(t, limiter.slots, "an idle host has no entry")
}

func TestHostLimiterReleasesSlotAfterErrorOrUpgrade(t *testing.T) {
	limiter := &HostLimiter{Limit: 1, Next: testutil.FailWith(testutil.ErrRefused)}
	require.ErrorIs(t, testutil.Get(t.Context(), limiter, apiURL).Err, testutil.ErrRefused)
	assert.Empty(t, limiter.slots)

	conn, peer := net.Pipe()
	defer peer.Close()
	limiter.Next = testutil.RespondWithBody(http.StatusSwitchingProtocols, conn)
	resp, err := limiter.RoundTrip(testutil.NewRequest(t.Context(), "GET", apiURL, nil))
	require.NoError(t, err)
	defer resp.Body.Close()
	assert.Implements(t, (*io.Writer)(nil), resp.Body)
	assert.Empty(t, limiter.slots)
}
