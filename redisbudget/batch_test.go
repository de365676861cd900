package redisbudget_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/redisbudget"
)

// fullBucketHook stubs a Redis that always has tokens, so that the test needs no I/O.
type fullBucketHook struct{ *redisServer }

func (g fullBucketHook) ProcessHook(redis.ProcessHook) redis.ProcessHook {
	return g.redisServer.ProcessHook(func(_ context.Context, cmd redis.Cmder) error {
		cmd.(*redis.Cmd).SetVal(int64(100_000))
		return nil
	})
}

// docs/fleets.md cites these counts.
func TestBatchingLimitsCommandsPerCall(t *testing.T) {
	for name, c := range map[string]struct {
		callInterval time.Duration
		retried      bool
		expected     int
	}{
		"low traffic, healthy":  {time.Second, false, 100},
		"high traffic, healthy": {10 * time.Millisecond, false, 10},
		"every call retried":    {3 * time.Second, true, 2000},
	} {
		synctest.Test(t, func(t *testing.T) {
			counter, client := &redisServer{}, redis.NewClient(&redis.Options{Addr: "127.0.0.1:0"})
			defer client.Close()
			client.AddHook(fullBucketHook{counter})
			tr := newTransport(redisbudget.New(client), newBaseTransport(c.retried))
			for range 1000 {
				getStatus(t, tr, "http://api.test")
				synctest.Sleep(c.callInterval) // a flush that is due now runs before the next call
			}
			assert.EqualValues(t, c.expected, counter.commandCount.Load(), name)
		})
	}
}
