package admission_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/admission"
)

func (f *fixture) isUntracked(url string) bool {
	return f.IsUntracked(newRequest(f.t.Context(), url), f.Key, f.Budget.Buckets)
}

func TestStateLifetime(t *testing.T) {
	runFixture(t, "from the first failure until a minute after the last", func(t *testing.T, f *fixture) {
		f.runCall(success)
		assert.True(t, f.isUntracked(defaultURL))
		f.runCall(badGateway)
		assert.False(t, f.isUntracked(defaultURL))
		assert.True(t, f.isUntracked("http://other.test/"))
		time.Sleep(time.Minute - 1)
		f.runCall(success)
		assert.False(t, f.isUntracked(defaultURL))
		synctest.Sleep(1)
		assert.True(t, f.isUntracked(defaultURL))
	})
	runFixture(t, "expired failures are ignored before they are deleted", func(t *testing.T, f *fixture) {
		f.runCall(badGateway)
		time.Sleep(time.Second)
		f.runCall(badGateway)
		time.Sleep(time.Minute)
		assert.Zero(t, f.beginCall().Start(false))
	})
	runFixture(t, "a rate limiter outlasts a deferred probe", func(t *testing.T, f *fixture) {
		f.runCall(throttled).acquire(0)
		time.Sleep(2*time.Minute - time.Second)
		assert.False(t, f.isUntracked(defaultURL))
	})
	runFixture(t, "a bucket alone is state", func(t *testing.T, f *fixture) {
		withdraw, _ := f.beginCall().HedgeFuncs()
		withdraw(t.Context())
		assert.False(t, f.isUntracked(defaultURL))
	})
	runFixture(t, "a failure without a retry renews the bucket", func(t *testing.T, f *fixture) {
		withdraw, _ := f.beginCall().HedgeFuncs()
		for withdraw(t.Context()) {
		}
		time.Sleep(50 * time.Second)
		f.runCall(badGateway)
		time.Sleep(50 * time.Second)
		assert.InDelta(t, 10, f.getHealth().Credit, 1e-6, "only refills")
	})
	runFixture(t, "an open breaker is kept for an hour after its cooldown", func(t *testing.T, f *fixture) {
		f.Breaker.Shared, f.Breaker.Cooldown = &admission.Breakers{}, 10*time.Minute
		f.openBreaker()
		time.Sleep(70 * time.Minute)
		assert.True(t, f.getHealth().Open)
		time.Sleep(time.Minute)
		assert.False(t, f.getHealth().Open)
	})
}

func TestSharedBreakerBlocksOtherControllers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		failing, sharing, separate := newFixture(t), newFixture(t), newFixture(t)
		failing.Breaker.Shared = &admission.Breakers{}
		sharing.Breaker.Shared = failing.Breaker.Shared
		failing.openBreaker()
		separate.beginCall().assertAcquire(0, admission.Admitted, 0)
		sharing.beginCall().assertAcquire(0, admission.Admitted, 90*ms)
	})
}

func TestHealth(t *testing.T) {
	runFixture(t, "creates no state", func(t *testing.T, f *fixture) {
		assert.Equal(t, admission.Health{Credit: reserve}, f.getHealth())
		assert.True(t, f.isUntracked(defaultURL))
	})
	runFixture(t, "describes an open breaker", func(t *testing.T, f *fixture) {
		f.openBreaker().acquireInBackground(0)
		assert.Equal(t, admission.Health{Open: true, Cause: "502", NextProbe: time.Now().Add(90 * ms), Waiting: 1, Credit: reserve}, f.getHealth())
	})
}
