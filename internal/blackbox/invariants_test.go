package blackbox

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
	"github.com/httpretry/httpretry/internal/timeutil"
)

// A serverBehavior is one scripted result of an attempt.
type serverBehavior struct {
	step        testutil.RoundTripFunc
	unprocessed bool // the response or error proves that the request was not processed
	retryAfter  time.Duration
}

func pickServerBehavior(rng *rand.Rand) serverBehavior {
	retryAfter := time.Duration(1+rng.IntN(20)) * time.Second
	size := testutil.PickRandom(rng, 0, 100, 100<<10)
	return testutil.PickRandom(rng,
		serverBehavior{step: testutil.Respond(testutil.PickRandom(rng, 200, 404, 501))},
		serverBehavior{step: testutil.Respond(testutil.PickRandom(rng, 500, 502, 503, 504))},
		serverBehavior{step: func(req *http.Request) (*http.Response, error) {
			return testutil.RespondWithBody(503, testutil.TrackBody(io.LimitReader(testutil.InfiniteReader, int64(size))))(req)
		}},
		serverBehavior{step: testutil.Delay(time.Second, testutil.Respond(500))},
		serverBehavior{step: testutil.FailWith(testutil.PickRandom[error](rng, testutil.ErrReset, io.EOF, testutil.ErrInjected))},
		serverBehavior{step: testutil.FailWith(testutil.ErrRefused), unprocessed: true},
		serverBehavior{step: testutil.Respond(429), unprocessed: true},
		serverBehavior{step: testutil.Respond(429, "Retry-After", fmt.Sprint(retryAfter.Seconds())), unprocessed: true, retryAfter: retryAfter},
		serverBehavior{step: testutil.Respond(503, "Retry-After", fmt.Sprint(retryAfter.Seconds())), retryAfter: retryAfter},
	)
}

func TestRetryInvariants(t *testing.T) {
	retriedCalls := 0
	for seed := range uint64(2000) {
		synctest.Test(t, func(t *testing.T) {
			if checkRetryInvariants(t, rand.New(rand.NewPCG(seed, 1))) > 1 {
				retriedCalls++
			}
		})
		require.False(t, t.Failed(), "seed %d", seed)
	}
	assert.Greater(t, retriedCalls, 500, "the scripts must reach the retry path")
}

// checkRetryInvariants makes one random call and returns its attempt count.
func checkRetryInvariants(t *testing.T, rng *rand.Rand) (attempts int) {
	policy := httpretry.Policy{
		MaxAttempts: testutil.PickRandom(rng, 0, 0, 1, 2, 8, 20),
		BaseDelay:   testutil.PickRandom(rng, 0, 1, time.Second, time.Hour),
		MaxDelay:    testutil.PickRandom(rng, 0, time.Millisecond, time.Minute),
		MaxWait:     testutil.PickRandom(rng, 0, 0, time.Second, 30*time.Second),
		SafePOST:    rng.IntN(4) == 0,
	}
	var behaviors []serverBehavior
	var steps []testutil.RoundTripFunc
	for range 100 {
		behaviors = append(behaviors, pickServerBehavior(rng))
		steps = append(steps, behaviors[len(behaviors)-1].step)
	}
	base := testutil.NewScriptedTransport(t, steps...)

	ctx := testutil.PickRandom(rng, t.Context(), t.Context(), testutil.WithTimeout(t, 3*time.Second), testutil.CancelAfter(t, 1500*time.Millisecond))
	method, key := testutil.PickRandom(rng, "GET", "PUT", "POST", "PATCH"), testutil.PickRandom(rng, "", "", "k")
	idempotent := method == "GET" || method == "PUT" || key != "" || method == "POST" && policy.SafePOST
	content := testutil.GenerateRandomString(testutil.PickRandom(rng, 1, 1000, 70<<10))
	var opened []*testutil.TrackedBody
	openBody := func() (io.ReadCloser, error) {
		opened = append(opened, testutil.TrackBody(strings.NewReader(content)))
		return opened[len(opened)-1], nil
	}
	body, _ := openBody()
	req := testutil.WithContentLength(testutil.NewRequest(ctx, method, testutil.URL, body, "Idempotency-Key", key), testutil.PickRandom(rng, -1, len(content)))
	switch rng.IntN(3) {
	case 0:
		req.GetBody = openBody
	case 1:
		req.Body = testutil.Seekable{Reader: body, Seeker: opened[0].Reader.(io.Seeker), Closer: body}
	}

	result := testutil.DoWithEvents(&httpretry.Transport{Base: base, Policy: policy}, req)
	synctest.Wait()

	assert.Equal(t, base.RequestCount(), result.StopEvent().Attempt)
	if policy.MaxAttempts > 0 || policy.MaxWait == 0 {
		assert.LessOrEqual(t, base.RequestCount(), cmp.Or(policy.MaxAttempts, 16+40))
	}
	if policy.MaxAttempts == 0 || policy.MaxWait > 0 { // TestCallsObeyWaitLimits covers the other policies
		assert.LessOrEqual(t, result.StopEvent().Wait, cmp.Or(policy.MaxWait, 2*time.Minute))
	}
	assert.NoError(t, result.ReadErr)
	if result.Err == context.DeadlineExceeded { //nolint:errorlint // unwrapped
		assert.Less(t, time.Since(base.Requests[base.RequestCount()-1].At), time.Second+1, "the deadline must expire during an attempt, not during a wait")
	}
	for i, attempt := range base.Requests {
		assert.True(t, attempt.Body == content, "bytes of attempt %d", i)
		if i > 0 {
			assert.True(t, idempotent || behaviors[i-1].unprocessed, "a non-idempotent request was retried after it may have been processed")
			assert.GreaterOrEqual(t, attempt.At.Sub(base.Requests[i-1].At), behaviors[i-1].retryAfter)
		}
	}
	for _, e := range result.Events {
		if e.Kind == httpretry.EventRetry {
			retryAfter := behaviors[e.Attempt-1].retryAfter
			maxBackoff := cmp.Or(policy.MaxDelay, max(policy.BaseDelay, 5*time.Second))
			if retryAfter > 0 && e.Attempt < 4 {
				maxBackoff = 0
			}
			assert.LessOrEqual(t, e.Wait, max(retryAfter+retryAfter/10, maxBackoff))
		}
	}
	for _, body := range opened {
		assert.EqualValues(t, 1, body.Closes.Load())
	}
	return base.RequestCount()
}

// Like net/http, Base may respond before the upload ends and continue to read
// the request body. Each attempt must read a prefix of the content.
func TestBodyReplayInvariants(t *testing.T) {
	content, outcomes := testutil.GenerateRandomString(3000), map[string]int{}
	for seed := range uint64(1500) {
		synctest.Test(t, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 3))
			failAt, readDelay := testutil.PickRandom(rng, -1, -1, rng.IntN(len(content))), testutil.PickRandom(rng, 0, time.Millisecond, 300*time.Millisecond)
			source, reading := strings.NewReader(content), atomic.Bool{}
			sharedBody := testutil.TrackBody(testutil.ReaderFunc(func(p []byte) (int, error) {
				assert.False(t, reading.Swap(true), "two attempts read the body concurrently")
				defer reading.Store(false)
				if time.Sleep(readDelay); failAt >= 0 && len(content)-source.Len() >= failAt {
					return 0, testutil.ErrRefused
				}
				return source.Read(p[:min(len(p), 500)])
			}))
			req := testutil.WithContentLength(testutil.NewRequest(t.Context(), "PUT", testutil.URL, sharedBody), testutil.PickRandom(rng, -1, len(content)))
			switch rng.IntN(3) {
			case 0:
				req.GetBody = func() (io.ReadCloser, error) {
					assert.False(t, reading.Load(), "the body was rewound during a read")
					_, err := source.Seek(0, io.SeekStart)
					return sharedBody, err
				}
			case 1:
				req.Body = testutil.Seekable{Reader: sharedBody, Seeker: source, Closer: sharedBody}
			}

			var uploads sync.WaitGroup
			failed := false
			transport := &httpretry.Transport{Breaker: &httpretry.Breaker{Failures: 1}, Policy: httpretry.Policy{MaxBodyCopy: testutil.PickRandom[int64](rng, 0, 1000, 1<<20)}}
			transport.Base = testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
				assert.False(t, failed, "the body was resent after a read error")
				upload := func() (string, error) {
					defer req.Body.Close()
					actual, err := io.ReadAll(req.Body)
					assert.True(t, strings.HasPrefix(content, string(actual)), "the %d bytes read are not a prefix of the content", len(actual))
					assert.True(t, err != nil || len(actual) == len(content), "EOF after %d of %d bytes", len(actual), len(content))
					return string(actual), err
				}
				if rng.IntN(2) == 0 {
					uploads.Go(func() { _, _ = upload() })
					return testutil.Delay(time.Duration(rng.Int64N(int64(4*readDelay+1))), testutil.Respond(429))(req)
				}
				actual, err := upload()
				if failed = err != nil; failed {
					return nil, err
				}
				return testutil.RespondWithBody(200, testutil.TrackBody(strings.NewReader(actual)))(req)
			})
			result := testutil.DoWithEvents(transport, req)
			uploads.Wait()
			assert.True(t, result.Status != 200 || result.Body == content)
			assert.False(t, transport.Health(req).Open, "a request body error opened the breaker")
			assert.Positive(t, sharedBody.Closes.Load())
			outcomes[fmt.Sprint(result.StopEvent().Reason, " ", min(result.StopEvent().Attempt, 2))]++
			time.Sleep(time.Minute)
		})
		require.False(t, t.Failed(), "seed %d", seed)
	}
	for _, outcome := range []string{"succeeded 2", "body_gone 1", "body_gone 2"} {
		assert.Greater(t, outcomes[outcome], 50, outcome)
	}
}

// Each seed runs three times with the same jitter: without hooks, with OnEvent,
// and with WithEvents.
func TestEventHooksDoNotChangeBehavior(t *testing.T) {
	defer func() { timeutil.Jitter = rand.Float64 }()
	retriedCalls := 0
	for seed := range uint64(150) {
		recordTrace := func(onEvent, withEvents bool) (trace []string) {
			synctest.Test(t, func(t *testing.T) {
				rng, start := rand.New(rand.NewPCG(seed, 7)), time.Now()
				jitter := rng.Float64()
				timeutil.Jitter = func() float64 { return jitter }
				statuses := testutil.PickRandom(rng, []int{504}, []int{503}, []int{429}, []int{200, 504}, []int{200, 200, 429, 500, 503})
				latency, faultDuration := testutil.PickRandom(rng, time.Millisecond, time.Second), testutil.PickRandom(rng, 3*time.Second, 30*time.Second)
				trace = make([]string, testutil.PickRandom(rng, 5, 40))
				transport := &httpretry.Transport{Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
					// The response depends only on the call index and the time. Random latency prevents simultaneous responses.
					i, now := len(req.URL.RawQuery), time.Since(start)
					trace[i] += fmt.Sprint(now, " ")
					attemptRNG := rand.New(rand.NewPCG(uint64(i), uint64(now)))
					status := testutil.PickRandom(attemptRNG, statuses...)
					if now > faultDuration {
						status = 200
					}
					return testutil.Delay(latency+time.Duration(attemptRNG.Int64N(int64(latency))), testutil.Respond(status))(req)
				})}
				ctx := t.Context()
				if onEvent {
					transport.OnEvent = func(context.Context, httpretry.Event) {}
				}
				if withEvents {
					ctx = httpretry.WithEvents(ctx, func(httpretry.Event) {})
				}
				testutil.RunAtInterval(len(trace), testutil.PickRandom(rng, 7919*time.Microsecond, 313*time.Millisecond), func(i int) testutil.Result {
					result := testutil.Get(ctx, transport, testutil.URL+"?"+strings.Repeat("x", i))
					trace[i] += fmt.Sprint(result.Status, result.Err != nil, result.Elapsed)
					return result
				})
				retriedCalls += countTrue(len(strings.Fields(trace[0])) > 4)
			})
			return trace
		}
		withoutHooks := recordTrace(false, false)
		require.Equal(t, withoutHooks, recordTrace(true, false), "seed %d", seed)
		require.Equal(t, withoutHooks, recordTrace(false, true), "seed %d", seed)
	}
	assert.Greater(t, retriedCalls, 200)
}
