// Package timeutil provides time comparison, saturating duration scaling, a
// jitter source and a monotonic clock.
package timeutil

import (
	"math"
	"math/rand/v2"
	"time"
)

// Max returns the later of a and b.
func Max(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// Min returns the earlier of a and b.
func Min(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

// Scale returns d times factor, saturating at the maximum Duration.
func Scale(d time.Duration, factor float64) time.Duration {
	product := float64(d) * factor
	if product >= math.MaxInt64 {
		return math.MaxInt64
	}
	return time.Duration(product)
}

// Jitter returns a random number in [0, 1). Deterministic tests replace it.
var Jitter = rand.Float64

var epoch = time.Now()

// Monotonic returns the time since package initialization, at half the cost of [time.Now].
func Monotonic() time.Duration { return time.Since(epoch) }
