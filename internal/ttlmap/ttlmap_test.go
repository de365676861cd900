package ttlmap_test

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/ttlmap"
)

func TestEntryExpiry(t *testing.T) {
	var m ttlmap.Map[int]
	synctest.Test(t, func(t *testing.T) {
		assert.True(t, m.IsEmpty())
		assert.Nil(t, m.Peek(1))
		*m.Touch(1, 0), *m.Touch(9, time.Hour) = 1, 9

		time.Sleep(59 * time.Second)
		assert.Equal(t, 1, *m.Touch(1, 0), "Touch renews the entry")
		m.Touch(9, 0)
		time.Sleep(59 * time.Second)
		assert.Equal(t, 1, *m.Get(1))
		time.Sleep(time.Second)
		assert.Nil(t, m.Get(1))
		assert.Zero(t, *m.Touch(1, 0), "Touch replaces an expired entry with a zero value")
		assert.Equal(t, 9, *m.Get(9), "a later Touch does not shorten extraTTL")

		time.Sleep(2 * time.Hour)
		assert.True(t, m.IsEmpty(), "the timer deletes expired entries")
		m.Touch(1, 0)
	})
	synctest.Test(t, func(t *testing.T) { assert.Nil(t, m.Get(1), "an entry touched in the future has expired") })
}

func TestFullMapEvictsOldestEntries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m ttlmap.Map[uint64]
		const keyCount = 3 * ttlmap.MaxEntries
		for i := range uint64(keyCount) {
			*m.Touch(i*7919, 0) = i
			time.Sleep(time.Microsecond)
		}
		retainedCount := 0
		for i := range uint64(keyCount) {
			if v := m.Peek(i * 7919); v != nil {
				require.Equal(t, i, *v)
				retainedCount++
			} else {
				require.Less(t, i, uint64(keyCount-ttlmap.MaxEntries*3/4))
			}
		}
		assert.LessOrEqual(t, retainedCount, ttlmap.MaxEntries)
	})
}

func TestPeekDuringConcurrentInsertions(t *testing.T) {
	var m ttlmap.Map[int]
	first := m.Touch(0, 0)
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		for key := range uint64(5000) {
			m.Touch(key, 0)
		}
	})
	for range 20_000 {
		require.Same(t, first, m.Peek(0))
	}
}
