package logsampler_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/logsampler"
)

var key = logsampler.Key{Host: "api.test", Kind: "stop", Reason: "unsafe"}

type counts struct{ sampled, omitted int }

// sampleLines calls Sample lineCount times, and sums its results.
func sampleLines(s *logsampler.Sampler, key logsampler.Key, lineCount int) (total counts) {
	for range lineCount {
		sampled, omittedCount := s.Sample(key)
		if sampled {
			total.sampled++
		}
		total.omitted += omittedCount
	}
	return total
}

func TestSampleLimitsEachWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s logsampler.Sampler
		assert.Equal(t, counts{sampled: 10}, sampleLines(&s, key, 13))
		time.Sleep(time.Second - 1)
		assert.Zero(t, sampleLines(&s, key, 1), "the window lasts 1s")
		time.Sleep(time.Nanosecond)
		assert.Equal(t, counts{sampled: 1, omitted: 4}, sampleLines(&s, key, 1), "the first line reports the previous window")
		assert.Equal(t, counts{sampled: 2}, sampleLines(&s, key, 2))
		time.Sleep(time.Second)
		assert.Equal(t, counts{sampled: 10}, sampleLines(&s, key, 11), "the previous window omitted nothing")
	})
}

func TestEachKeyHasItsOwnLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s logsampler.Sampler
		for _, key := range []logsampler.Key{{}, {Host: "a"}, {Kind: "a"}, {Reason: "a"}} {
			assert.Equal(t, counts{sampled: 10}, sampleLines(&s, key, 11), "%+v", key)
		}
	})
}

func TestConcurrentCallsShareTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s logsampler.Sampler
		var sampledCount atomic.Int64
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() { sampledCount.Add(int64(sampleLines(&s, key, 100).sampled)) })
		}
		wg.Wait()
		assert.EqualValues(t, 10, sampledCount.Load())
		time.Sleep(time.Second)
		assert.Equal(t, counts{sampled: 1, omitted: 790}, sampleLines(&s, key, 1))
	})
}
