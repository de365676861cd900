// Package logsampler limits the rate of similar log lines with a fixed window:
// for each key, at most [LinesPerSecond] lines in a second are sampled.
package logsampler

import (
	"hash/maphash"
	"sync"
	"time"

	"github.com/httpretry/httpretry/internal/ttlmap"
)

// LinesPerSecond is the limit for one [Key].
const LinesPerSecond = 10

var hashSeed = maphash.MakeSeed()

// A Key identifies similar lines.
type Key struct{ Host, Kind, Reason string }

// A Sampler is safe for concurrent use. The zero value is ready to use.
type Sampler struct {
	windows ttlmap.Map[window]
}

type window struct {
	mu        sync.Mutex
	startedAt time.Time
	lineCount int
}

// Sample reports whether a line is within the limit. The first line of a
// window also gets the number of lines that the previous window omitted.
func (s *Sampler) Sample(key Key) (sampled bool, omittedCount int) {
	w := s.windows.Touch(maphash.Comparable(hashSeed, key), 0)
	w.mu.Lock()
	defer w.mu.Unlock()
	if time.Since(w.startedAt) >= time.Second {
		omittedCount = max(0, w.lineCount-LinesPerSecond)
		w.startedAt, w.lineCount = time.Now(), 0
	}
	w.lineCount++
	return w.lineCount <= LinesPerSecond, omittedCount
}
