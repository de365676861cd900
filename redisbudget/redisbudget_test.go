package redisbudget_test

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/redisbudget"
)

var dest httpretry.Destination

// With TEST_REDIS_ADDR set, the process is one replica: it drains the shared
// budget and prints the number of tokens granted.
func TestMain(m *testing.M) {
	logging.Disable()
	if addr := os.Getenv("TEST_REDIS_ADDR"); addr != "" {
		client := redis.NewClient(&redis.Options{Addr: addr})
		client.Ping(context.Background()) // so that no Spend has to wait for a dial
		fmt.Print(drainBudget(redisbudget.New(client)))
		return
	}
	os.Exit(m.Run())
}

func drainBudget(b httpretry.Budget) (granted int) {
	for b.Spend(context.Background(), dest) {
		granted++
	}
	return granted
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// newBaseTransport responds with 503 to a first attempt if failFirstAttempt is set, and otherwise with 200.
func newBaseTransport(failFirstAttempt bool) roundTripFunc {
	ok := &http.Response{StatusCode: 200, Body: http.NoBody}
	return func(req *http.Request) (*http.Response, error) {
		if failFirstAttempt && req.Header.Get("Retry-Attempt") == "" {
			return &http.Response{StatusCode: 503, Body: http.NoBody}, nil
		}
		return ok, nil
	}
}

func newTransport(b httpretry.Budget, base roundTripFunc) *httpretry.Transport {
	return &httpretry.Transport{Base: base, Policy: httpretry.Policy{Budget: b, MaxDelay: 1}}
}

func getStatus(t testing.TB, rt http.RoundTripper, url string) int {
	resp, err := (&http.Client{Transport: rt}).Get(url)
	if !assert.NoError(t, err) {
		return 0
	}
	defer resp.Body.Close()
	return resp.StatusCode
}

func TestBalanceMatchesLocalBudget(t *testing.T) {
	for _, c := range []struct {
		ratio   float64
		reserve int
		strict  bool
	}{{}, {0.25, 20, false}, {0.5, 3, true}} {
		shared, local := redisbudget.New(startRedis(t).newClient()), &httpretry.LocalBudget{Ratio: c.ratio, Reserve: c.reserve, Strict: c.strict}
		shared.Ratio, shared.Reserve, shared.Strict = c.ratio, c.reserve, c.strict
		shared.OnFallback = func(err error) { t.Error(err) }
		start := time.Now()
		applyAndCompare := func(name string, count int, operation func(httpretry.Budget)) {
			for range count {
				operation(shared)
				operation(local)
			}
			assert.InDelta(t, local.Credit(t.Context(), dest), shared.Credit(t.Context(), dest), time.Since(start).Seconds()/10+0.01, "%s, %+v", name, c)
		}
		deposit := func(b httpretry.Budget) { b.Earn(dest) }
		applyAndCompare("deposits before the first withdrawal", 400, deposit)
		applyAndCompare("withdrawals", 60, func(b httpretry.Budget) { b.Spend(t.Context(), dest) })
		applyAndCompare("deposits", 40, deposit)
		applyAndCompare("refunds", 5, func(b httpretry.Budget) { b.Refund(dest) })
		applyAndCompare("deposits up to capacity", 8000, deposit)
	}
}

// backdateKey subtracts offset from the only key's update time.
func backdateKey(t *testing.T, client *redis.Client, offset time.Duration) {
	keys := client.Keys(t.Context(), "*").Val()
	require.Len(t, keys, 1)
	require.NoError(t, client.HIncrBy(t.Context(), keys[0], "at", -offset.Milliseconds()).Err())
}

func TestBucketRefillsUpToReserve(t *testing.T) {
	client := startRedis(t).newClient()
	b := redisbudget.New(client)
	require.Equal(t, 50, drainBudget(b))
	backdateKey(t, client, 100*time.Second)
	assert.InDelta(t, 10, b.Credit(t.Context(), dest), 0.5)
	backdateKey(t, client, time.Hour)
	assert.InDelta(t, 50, b.Credit(t.Context(), dest), 0.01)
}

func TestLowTrafficReplicaFlushesRefund(t *testing.T) {
	s := startRedis(t)
	require.Equal(t, 200, getStatus(t, newTransport(redisbudget.New(s.newClient()), newBaseTransport(true)), "http://api.test"))
	req, _ := http.NewRequest(http.MethodGet, "http://api.test", nil)
	observer, start := newTransport(redisbudget.New(s.newClient()), nil), time.Now()
	waitUntil(t, func() bool { return observer.Health(req).Credit >= 50 })
	assert.Less(t, time.Since(start), 8*time.Second, "the refund arrives before the 10s refill")
}

func TestOnlySuccessfulCallIsRefundedInStoredHash(t *testing.T) {
	client := startRedis(t).newClient()
	for name, c := range map[string]struct {
		failureCount, expectedStatus int
		strict                       bool
		expectedTokens               float64
	}{
		"succeeded": {failureCount: 3, expectedStatus: 200, expectedTokens: 50},
		"failed":    {failureCount: 4, expectedStatus: 500, expectedTokens: 47},
		"strict":    {failureCount: 3, expectedStatus: 200, strict: true, expectedTokens: 47},
	} {
		t.Run(name, func(t *testing.T) {
			budget, attemptCount := redisbudget.New(client), 0
			budget.Prefix, budget.Strict = name+":", c.strict
			transport := newTransport(budget, func(*http.Request) (*http.Response, error) {
				if attemptCount++; attemptCount <= c.failureCount {
					return &http.Response{StatusCode: 500, Body: http.NoBody}, nil
				}
				return &http.Response{StatusCode: 200, Body: http.NoBody}, nil
			})
			require.Equal(t, c.expectedStatus, getStatus(t, transport, "http://api.test"))
			req, err := http.NewRequest(http.MethodGet, "http://api.test", nil)
			require.NoError(t, err)
			transport.Health(req) // flushes the batch
			assert.InDelta(t, c.expectedTokens, readStoredTokens(t, client, budget.Prefix), 0.5)
		})
	}
}

// The first release's script stores a second account in the same hash, and has a larger reserve.
func TestHashIsCompatibleWithFirstRelease(t *testing.T) {
	source, err := os.ReadFile("testdata/two_accounts.lua")
	require.NoError(t, err)
	client, digest := startRedis(t).newClient(), sha256.Sum256([]byte(dest.String()))
	key := "httpretry:" + hex.EncodeToString(digest[:16])
	spendWithOldScript := func(account int) float64 {
		thousandths, err := client.Eval(t.Context(), string(source), []string{key}, true, account, 0, 0, 0, 100, 1000, 1000, 0.5, 60_000).Int()
		require.NoError(t, err)
		return float64(thousandths) / 1000
	}
	b := redisbudget.New(client)

	spendWithOldScript(1)
	require.NoError(t, client.HSet(t.Context(), key, "0", 900).Err())
	before := client.HGetAll(t.Context(), key).Val()
	b.Earn(dest)
	assert.InDelta(t, 900, b.Credit(t.Context(), dest), 0, "a balance above capacity is preserved")
	require.True(t, b.Spend(t.Context(), dest))
	after := client.HGetAll(t.Context(), key).Val()
	assert.Equal(t, map[string]string{"0": "899", "1": before["1"], "born": before["born"], "at": after["at"]}, after)
	assert.InDelta(t, 899, spendWithOldScript(0), 0)

	require.NoError(t, client.Del(t.Context(), key).Err())
	require.True(t, b.Spend(t.Context(), dest))
	assert.InDelta(t, 49, spendWithOldScript(0), 0.9)
	assert.InDelta(t, 1000, spendWithOldScript(1), 0)
}

func TestUnwritableRedisTriggersFallback(t *testing.T) {
	if !hasRedisServer(t) {
		t.Skip("redis-server is not installed")
	}
	unusedPort := extractPort(findFreeAddr(t))
	for name, c := range map[string]struct{ injectFault, clearFault []any }{
		"deadline exceeded": {[]any{"client", "pause", 60_000, "write"}, []any{"client", "unpause"}},
		"READONLY":          {[]any{"replicaof", "127.0.0.1", unusedPort}, []any{"replicaof", "no", "one"}},
		"OOM":               {[]any{"config", "set", "maxmemory", 1}, []any{"config", "set", "maxmemory", 0}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startRedis(t)
			admin, b, fallbackEvents := s.newClient(), redisbudget.New(s.newClient()), make(chan error, 100)
			b.OnFallback = func(err error) { fallbackEvents <- err }
			flaky, healthy := newTransport(b, newBaseTransport(true)), newTransport(b, newBaseTransport(false))
			requireSuccess := func(tr http.RoundTripper, url string) {
				resp, err := (&http.Client{Transport: tr, Timeout: 240 * time.Millisecond}).Get(url)
				require.NoError(t, err)
				require.NoError(t, resp.Body.Close())
				require.Equal(t, 200, resp.StatusCode)
			}

			require.NoError(t, admin.Do(t.Context(), c.injectFault...).Err())
			for i, tick := 0, time.Tick(10*time.Millisecond); i < 300; i++ {
				if <-tick; i < 20 {
					requireSuccess(flaky, "http://api.test")
				}
				requireSuccess(healthy, "http://healthy.test") // its deposits need no write
			}
			require.Len(t, fallbackEvents, 1)
			assert.Regexp(t, name+"|timeout", <-fallbackEvents)

			require.NoError(t, admin.Do(t.Context(), c.clearFault...).Err())
			waitUntil(t, func() bool { return getStatus(t, healthy, "http://healthy.test") == 200 && len(fallbackEvents) > 0 })
			assert.NoError(t, <-fallbackEvents)
		})
	}
}

func TestProcessesShareOneReserve(t *testing.T) {
	s, start := startRedis(t), time.Now()
	var granted atomic.Int64
	var replicas sync.WaitGroup
	for range 4 {
		replicas.Go(func() {
			cmd := exec.Command(os.Args[0])
			cmd.Env = append(os.Environ(), "TEST_REDIS_ADDR="+s.addr)
			out, err := cmd.Output()
			assert.NoError(t, err)
			n, err := strconv.Atoi(string(out))
			assert.NoError(t, err)
			granted.Add(int64(n))
		})
	}
	replicas.Wait()
	// A replica whose wait for Redis times out grants the retry from its local budget.
	assert.InDelta(t, 50, granted.Load(), 4+time.Since(start).Seconds()/10)
}

func TestHealthyReplicaDepositsInBatches(t *testing.T) {
	s := startRedis(t)
	strict := redisbudget.New(s.newClient())
	strict.Strict = true
	failing := newTransport(strict, newBaseTransport(true))
	for getStatus(t, failing, "http://api.test") == 200 {
		continue
	}
	req, _ := http.NewRequest(http.MethodGet, "http://api.test", nil)
	require.Less(t, failing.Health(req).Credit, 2.0)

	// The same address, with a separate counter for the healthy replica's commands.
	counted := &redisServer{t: t, addr: s.addr}
	healthy, calls, start := newTransport(redisbudget.New(counted.newClient()), newBaseTransport(false)), 0, time.Now()
	waitUntil(t, func() bool {
		for range 100 {
			calls++
			getStatus(t, healthy, "http://api.test")
		}
		return failing.Health(req).Credit > 100
	})
	assert.LessOrEqual(t, float64(counted.commandCount.Load()), time.Since(start).Seconds()+1, "for %d calls", calls)
	assert.Zero(t, testing.AllocsPerRun(1000, func() { _, _ = healthy.RoundTrip(req) }))
}

func TestKeysAreHashedAndExpire(t *testing.T) {
	s := startRedis(t)
	client := s.newClient()
	b := redisbudget.New(client)
	b.Prefix = "fleet:"
	req, _ := http.NewRequest(http.MethodGet, "http://healthy.test", nil)
	newTransport(b, nil).Health(req)

	tr := newTransport(b, newBaseTransport(true))
	getStatus(t, tr, "http://SECRET:SECRET@api.test/SECRET?SECRET")
	tr.Key = func(*http.Request) string { return "SECRET" }
	getStatus(t, tr, "http://api.test")

	keys := client.Keys(t.Context(), "*").Val()
	require.Len(t, keys, 2)
	for _, key := range keys {
		assert.Regexp(t, "^fleet:[0-9a-f]{32}$", key)
		assert.NotContains(t, fmt.Sprint(client.HGetAll(t.Context(), key).Val()), "SECRET")
		assert.InDelta(t, 55, client.TTL(t.Context(), key).Val().Seconds(), 5)
	}
}

func TestKeysAreDistributedAcrossCluster(t *testing.T) {
	var nodes []*redisServer
	if !hasRedisServer(t) {
		nodes = append(nodes, startRedis(t)) // miniredis emulates a single-node cluster
	} else {
		busPort := extractPort(findFreeAddr(t))
		for i, port := range []string{busPort, extractPort(findFreeAddr(t))} {
			nodes = append(nodes, startRedis(t, "--cluster-enabled", "yes", "--cluster-port", port))
			admin := nodes[i].newClient()
			require.NoError(t, admin.ClusterAddSlotsRange(t.Context(), i*8192, i*8192+8191).Err())
			require.NoError(t, admin.Do(t.Context(), "cluster", "meet", "127.0.0.1", extractPort(nodes[0].addr), busPort).Err())
		}
		for _, node := range nodes {
			admin := node.newClient()
			waitUntil(t, func() bool { return strings.Contains(admin.ClusterInfo(t.Context()).Val(), "cluster_state:ok") })
		}
	}
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{nodes[0].addr}})
	defer client.Close()
	b := redisbudget.New(client)
	b.OnFallback = func(err error) { t.Error(err) }
	for i := range 20 {
		assert.Equal(t, 200, getStatus(t, newTransport(b, newBaseTransport(true)), fmt.Sprintf("http://host%d.test", i)))
	}
	for _, node := range nodes {
		assert.NotEmpty(t, node.newClient().Keys(t.Context(), "*").Val())
	}
}

func TestRedisRestartFailsNoCall(t *testing.T) {
	s := startRedis(t)
	b, fallbackEvents := redisbudget.New(s.newClient()), make(chan error, 100)
	b.Reserve, b.OnFallback = 100_000, func(err error) { fallbackEvents <- err }
	tr := newTransport(b, newBaseTransport(true))
	tr.Breaker = httpretry.NoBreaker

	ctx, stop := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	for range 8 {
		callers.Go(func() {
			for tick := time.Tick(10 * time.Millisecond); ctx.Err() == nil; <-tick {
				assert.Equal(t, 200, getStatus(t, tr, "http://api.test"))
			}
		})
	}
	hasKey := func() bool { return len(s.newClient().Keys(ctx, "*").Val()) == 1 }
	waitUntil(t, hasKey)
	s.kill()
	require.Error(t, <-fallbackEvents)
	s.start()
	require.NoError(t, <-fallbackEvents)
	waitUntil(t, hasKey)
}

func TestUnresponsiveRedisBoundsCallerWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := redis.NewClient(&redis.Options{Addr: "127.0.0.1:0", Dialer: func(context.Context, string, string) (net.Conn, error) {
			clientConn, serverConn := net.Pipe()
			go func() { _, _ = io.Copy(io.Discard, serverConn) }()
			return clientConn, nil
		}})
		defer time.Sleep(time.Minute) // for go-redis's own timeouts
		defer client.Close()
		b, fallbackEvents := redisbudget.New(client), make(chan error, 10)
		b.OnFallback = func(err error) { fallbackEvents <- err }
		measureDuration := func(f func()) time.Duration {
			start := time.Now()
			f()
			return time.Since(start)
		}

		shortDeadlineCtx, cancel := context.WithTimeout(t.Context(), 240*time.Millisecond)
		defer cancel()
		assert.Equal(t, 24*time.Millisecond, measureDuration(func() { assert.True(t, b.Spend(shortDeadlineCtx, dest)) }))
		assert.Equal(t, 50*time.Millisecond, measureDuration(func() { assert.True(t, b.Spend(t.Context(), dest)) }))
		assert.Equal(t, 176*time.Millisecond, measureDuration(func() { assert.ErrorIs(t, <-fallbackEvents, context.DeadlineExceeded) }))
		assert.Zero(t, measureDuration(func() { assert.Equal(t, 48, drainBudget(b)) }), "the local reserve")

		healthy := newTransport(b, newBaseTransport(false))
		for range 500 {
			assert.Zero(t, measureDuration(func() { getStatus(t, healthy, "http://api.test") }))
			assert.Zero(t, measureDuration(func() { b.Spend(t.Context(), dest) }))
			time.Sleep(10 * time.Millisecond)
		}
		assert.Empty(t, fallbackEvents, "a failed probe does not call OnFallback again")
	})
}

func TestInvalidSettingsAreRejected(t *testing.T) {
	b := redisbudget.New(startRedis(t).newClient())
	b.Reserve = -1
	_, err := (&http.Client{Transport: newTransport(b, newBaseTransport(false))}).Get("http://api.test")
	assert.ErrorContains(t, err, "Reserve")
	assert.Panics(t, func() { redisbudget.New(nil) })
}

func TestBudgetIsSharedInFIPSOnlyMode(t *testing.T) {
	s := startRedis(t)
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), "TEST_REDIS_ADDR="+s.addr, "GODEBUG=fips140=only")
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Less(t, readStoredTokens(t, s.newClient(), "httpretry:"), 49.0, "the subprocess withdrew from the bucket in Redis")
}

// readStoredTokens returns the balance in the only key that starts with prefix.
func readStoredTokens(t *testing.T, client *redis.Client, prefix string) float64 {
	keys := client.Keys(t.Context(), prefix+"*").Val()
	require.Len(t, keys, 1)
	tokens, err := client.HGet(t.Context(), keys[0], "0").Float64()
	require.NoError(t, err)
	return tokens
}

func TestExtremeSettingsDoNotOverflow(t *testing.T) {
	s := startRedis(t)
	for _, c := range []struct {
		ratio     float64
		reserve   int
		minTokens float64
	}{
		{0.1, math.MaxInt, 1e9},
		{0.1, math.MaxInt/10 + 1, 1e8},
		{math.Inf(1), math.MaxInt, 1e9},
		{math.Inf(1), 5, 48},
		{math.MaxFloat64, 5, 48},
		{math.SmallestNonzeroFloat64, 5, 2},
	} {
		t.Run(fmt.Sprint(c.ratio, "/", c.reserve), func(t *testing.T) {
			// Virtual time stops during I/O, so the local budget never takes over.
			synctest.Test(t, func(t *testing.T) {
				defer time.Sleep(time.Minute) // for the last flush
				client := s.newClientFor(t)
				b := redisbudget.New(client)
				b.Prefix, b.Ratio, b.Reserve, b.OnFallback = t.Name()+":", c.ratio, c.reserve, func(err error) { t.Error(err) }
				assert.GreaterOrEqual(t, b.Credit(t.Context(), dest), min(float64(c.reserve), 1e9))
				b.Earn(dest)
				time.Sleep(time.Millisecond) // so that the deposit predates the key
				require.True(t, b.Spend(t.Context(), dest))
				b.Earn(dest)
				b.Earn(dest)
				require.True(t, b.Spend(t.Context(), dest))
				assert.GreaterOrEqual(t, b.Credit(t.Context(), dest), c.minTokens)
				assert.LessOrEqual(t, readStoredTokens(t, client, b.Prefix), 10*float64(c.reserve))
			})
		})
	}
}
