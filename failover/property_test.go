package failover_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/failover"
	"github.com/httpretry/httpretry/internal/testutil"
)

var seedCount = flag.Uint64("seeds", 60, "scales the number of scenarios in the property tests")

var faults = map[string]testutil.RoundTripFunc{
	"refused":      testutil.FailWith(testutil.ErrRefused),
	"reset":        testutil.FailWith(testutil.ErrReset),
	"hung":         testutil.Hang,
	"no such host": noSuchHost,
	"certificate":  testutil.FailWith(&tls.CertificateVerificationError{Err: x509.UnknownAuthorityError{}}),
	"500":          testutil.Respond(500),
	"503":          testutil.Respond(503),
	"503 for 5s":   testutil.Respond(503, "Retry-After", "5"),
	"503 for 600s": testutil.Respond(503, "Retry-After", "600"),
	"429":          testutil.Respond(429),
	"429 for 1s":   testutil.Respond(429, "Retry-After", "1"),
	"429 for 30s":  testutil.Respond(429, "Retry-After", "30"),
	"429 for 600s": testutil.Respond(429, "Retry-After", "600"),
}

var policies = map[string]httpretry.Policy{
	"default": {}, "service": httpretry.ServicePolicy(), "tool": httpretry.ToolPolicy(), "batch": httpretry.BatchPolicy(),
	"1 attempt": {MaxAttempts: 1}, "2 attempts": {MaxAttempts: 2}, "10 attempts": {MaxAttempts: 10}, "MaxWait": {MaxWait: 10 * time.Second},
	"constant backoff": {MaxAttempts: 6, Backoff: func(int) time.Duration { return time.Second }},
	"hedged":           {HedgeAfter: 100 * time.Millisecond},
	"paced":            {Pace: true},
}

// An outage is a fault of one host, which repeats if period is set.
type outage struct {
	fault                   string
	start, duration, period time.Duration
	attemptCount            int // it also fails this many first attempts at the host, of each call from firstCallIndex on
	firstCallIndex          int
}

func (o outage) String() string {
	return fmt.Sprintf("%q at %v for %v every %v, and for %d attempts", o.fault, o.start, o.duration, o.period, o.attemptCount)
}

func (o outage) isActive(elapsed time.Duration) bool {
	return elapsed >= o.start && (elapsed-o.start)%cmp.Or(o.period, 1<<62) < o.duration
}

type scenario struct {
	outages                  []outage // by host
	best                     int
	policy                   string
	attemptTimeout, deadline time.Duration
	callCount, workerCount   int
	interval                 time.Duration // between the starts of calls, or between a worker's calls
}

func generateScenario(seed uint64) scenario {
	rng := rand.New(rand.NewPCG(seed, 35))
	pickSeconds := func(from ...float64) time.Duration {
		return time.Duration(testutil.PickRandom(rng, from...) * float64(time.Second))
	}
	s := scenario{
		outages: make([]outage, 2+rng.IntN(3)), policy: testutil.PickRandom(rng, slices.Sorted(maps.Keys(policies))...),
		attemptTimeout: pickSeconds(0, 0.2, 1, 3), deadline: pickSeconds(0, 0, 2, 10, 60),
	}
	switch rng.IntN(3) {
	case 0: // a script
		s.callCount, s.workerCount, s.interval = 30, 1, pickSeconds(0.2, 2, 20)
	case 1: // a pool
		s.callCount, s.workerCount, s.interval = 160, 8, pickSeconds(0.1, 0.5)
	default: // a service
		s.callCount, s.interval = 200, pickSeconds(0.02, 0.1, 1)
	}
	length := s.interval * time.Duration(s.callCount/max(1, s.workerCount))
	s.best = rng.IntN(len(s.outages))
	for i := range s.outages {
		o := &s.outages[i]
		o.fault, o.start = testutil.PickRandom(rng, slices.Sorted(maps.Keys(faults))...), time.Duration(rng.IntN(2))*time.Duration(rng.Int64N(int64(length)))
		switch {
		case i == s.best:
			o.duration = pickSeconds(0, 0.05, 0.5, 3, 12, 40)
		case rng.IntN(3) == 0:
			o.period = pickSeconds(0.1, 1, 7, 30)
			o.duration = o.period * time.Duration(1+rng.IntN(3)) / 4
		default:
			o.duration = pickSeconds(5, 1e6, 1e6)
		}
		if o.fault == "hung" { // otherwise the limits allow no attempt after one at this host
			s.attemptTimeout = cmp.Or(s.attemptTimeout, time.Second)
		}
	}
	return s
}

// A callRecord is the start and the result of one call.
type callRecord struct {
	start     time.Duration
	succeeded bool
	attempts  []string
}

func (c callRecord) String() string { return fmt.Sprintf("at %v: %v", c.start, c.attempts) }

// run makes the scenario's calls with a client of hosts, whose limits allow one extra
// attempt at each host but one. If replay is set, the calls start at the same times as those.
func (s scenario) run(t *testing.T, hosts []string, replay []callRecord) []callRecord {
	calls := make([]callRecord, s.callCount)
	synctest.Test(t, func(*testing.T) {
		var mu sync.Mutex
		attemptCounts := map[[2]int]int{} // by host and call
		start, extraCount := time.Now(), len(hosts)-1
		tr := &httpretry.Transport{Policy: policies[s.policy], Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			hostIndex, _ := strconv.Atoi(req.URL.Host)
			callIndex, _ := strconv.Atoi(strings.TrimPrefix(req.URL.Path, "/items/"))
			mu.Lock()
			calls[callIndex].attempts = append(calls[callIndex].attempts, req.URL.Host+"@"+time.Since(start).Round(time.Millisecond).String())
			attemptCounts[[2]int{hostIndex, callIndex}]++
			attemptCount := attemptCounts[[2]int{hostIndex, callIndex}]
			mu.Unlock()
			if o := s.outages[hostIndex]; o.isActive(time.Since(start)) || attemptCount <= o.attemptCount && callIndex >= o.firstCallIndex {
				return testutil.Delay(time.Millisecond, faults[o.fault])(req)
			}
			return healthy(req)
		})}
		if extraCount > 0 {
			tr.Base = &failover.Transport{Base: tr.Base, Hosts: hosts}
		}
		extraTime := time.Duration(extraCount) * cmp.Or(s.attemptTimeout, 20*time.Millisecond)
		tr.Policy.AttemptTimeout = s.attemptTimeout
		tr.Policy.MaxAttempts, tr.Policy.MaxWait = extendLimit(tr.Policy.MaxAttempts, extraCount), extendLimit(tr.Policy.MaxWait, extraTime)

		call := func(i int) {
			ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(extendLimit(s.deadline, extraTime), 10*time.Minute))
			defer cancel()
			calls[i].start = time.Since(start)
			calls[i].succeeded = testutil.IsSuccess(testutil.Get(ctx, tr, fmt.Sprintf("http://%s/items/%d", hosts[0], i)))
		}
		var next atomic.Int32
		testutil.RunConcurrently(cmp.Or(len(replay), s.workerCount, s.callCount), func(i int) (_ testutil.Result) {
			switch {
			case replay != nil:
				time.Sleep(replay[i].start)
				call(i)
			case s.workerCount == 0:
				time.Sleep(time.Duration(i) * s.interval)
				call(i)
			default:
				for i := int(next.Add(1)) - 1; i < s.callCount; i = int(next.Add(1)) - 1 {
					call(i)
					time.Sleep(s.interval)
				}
			}
			return
		})
	})
	return calls
}

// extendLimit adds extra to a limit that is set.
func extendLimit[T int | time.Duration](limit, extra T) T {
	if limit == 0 {
		return 0
	}
	return limit + extra
}

// findRegressions returns the calls that fail with failover, but succeed in
// each of several replays, with different jitter, against the best host alone.
func (s scenario) findRegressions(t *testing.T) (regressions []callRecord) {
	var hosts []string
	for i := range s.outages {
		hosts = append(hosts, strconv.Itoa(i))
	}
	actual := s.run(t, hosts, nil)
	isExcused := make([]bool, len(actual))
	s.outages = slices.Clone(s.outages)
	if o := &s.outages[s.best]; o.duration > 0 {
		// Every call obeys the host's last Retry-After, and then probes it at most once a second.
		_, suffix, _ := strings.Cut(o.fault, " for ")
		retryAfter, _ := time.ParseDuration(suffix)
		o.duration += retryAfter + time.Second
	}
	for replayCount := 0; ; replayCount++ {
		regressions = nil
		for i, call := range actual {
			if !call.succeeded && !isExcused[i] {
				regressions = append(regressions, call)
			}
		}
		if len(regressions) == 0 || replayCount == 8 {
			return regressions
		}
		for i, expected := range s.run(t, hosts[s.best:s.best+1], actual) {
			isExcused[i] = isExcused[i] || !expected.succeeded
		}
	}
}

// The property is exact if the best host never fails. Otherwise no rule can meet it in
// every scenario: if two hosts fail alike and either may recover, the last permitted
// attempt can go to only one. The test bounds the share of such scenarios.
func TestFailoverIsNoWorseThanBestHost(t *testing.T) {
	var regressedScenarios, regressedCalls, callCount int
	for seed := range *seedCount {
		s := generateScenario(seed)
		callCount += s.callCount
		regressions := s.findRegressions(t)
		if len(regressions) == 0 {
			continue
		}
		regressedScenarios++
		regressedCalls += len(regressions)
		t.Logf("seed %d: %d calls regressed, first %v; policy %q, best host %d, outages %v", seed, len(regressions), regressions[0], s.policy, s.best, s.outages)
		assert.NotZero(t, s.outages[s.best].duration, "seed %d: a call failed although host %d never did", seed, s.best)
	}
	t.Logf("regressions in %d of %d scenarios, and %d of %d calls", regressedScenarios, *seedCount, regressedCalls, callCount)
	const minLimit = 3 // jitter varies between runs, so 2% of a small sample is too tight
	assert.LessOrEqual(t, regressedScenarios, max(minLimit, int(*seedCount*2/100)))
}

// The property is also exact if the other hosts fail permanently, and the client can identify the
// best host: it has served a call, or it is the first host and the only one that responds.
func TestFailingStandbysFailNoCall(t *testing.T) {
	unresponsive := []string{"refused", "hung", "no such host", "certificate"}
	responding := []string{"500", "503", "429"} // of two hosts with a Retry-After, the rule selects the earlier
	for seed := range 10 * *seedCount {
		s, rng := generateScenario(seed), rand.New(rand.NewPCG(seed, 36))
		if s.policy == "hedged" { // a hedge away from a hung host takes a token, which the limits do not allow for
			continue
		}
		s.callCount, s.workerCount, s.interval, s.attemptTimeout = 3, 1, testutil.PickRandom(rng, 2*time.Second, time.Minute), time.Second
		s.deadline = testutil.PickRandom(rng, 0, 100*time.Second) // a shorter one makes the result depend on jitter
		standbyFaults, bestFaults := unresponsive, slices.Concat(responding, []string{"503 for 5s", "429 for 1s", "429 for 30s"})
		firstCallIndex := rng.IntN(2)
		if firstCallIndex == 0 {
			s.best = 0
		} else {
			s.interval = time.Minute // the first call's duration then does not affect the low-traffic budget
			standbyFaults, bestFaults = slices.Concat(standbyFaults, responding), append(bestFaults, "refused", "reset", "hung")
		}
		for i := range s.outages {
			s.outages[i] = outage{fault: testutil.PickRandom(rng, standbyFaults...), duration: 1000 * time.Hour}
		}
		s.outages[s.best] = outage{fault: testutil.PickRandom(rng, bestFaults...), attemptCount: 1 + rng.IntN(3), firstCallIndex: firstCallIndex}
		assert.Empty(t, s.findRegressions(t), "seed %d: policy %q, best host %d, outages %v", seed, s.policy, s.best, s.outages)
	}
}
