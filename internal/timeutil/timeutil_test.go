package timeutil_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/timeutil"
)

func TestMinMaxAndScale(t *testing.T) {
	first, second := time.Unix(1, 0), time.Unix(2, 0)
	for _, pair := range [][2]time.Time{{first, second}, {second, first}} {
		assert.Equal(t, first, timeutil.Min(pair[0], pair[1]))
		assert.Equal(t, second, timeutil.Max(pair[0], pair[1]))
	}
	assert.Equal(t, 250*time.Millisecond, timeutil.Scale(time.Second, 0.25))
	assert.Equal(t, time.Duration(math.MaxInt64), timeutil.Scale(math.MaxInt64, 2))
}
