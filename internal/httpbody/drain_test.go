package httpbody_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestDrainAndCloseRetainsBufferedBytes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, c := range []struct{ size, declared, buffered int }{{10, 10, 10}, {10, -1, 10}, {1 << 20, 1 << 20, httpbody.MaxBufferSize + 1}, {10, 20, 10}} {
			pr, pw := io.Pipe()
			go func() {
				if _, _ = io.WriteString(pw, testutil.GenerateRandomString(c.size)); c.declared <= c.size {
					_ = pw.Close()
				}
			}()
			body := testutil.TrackBody(pr)
			resp := &http.Response{Body: body, ContentLength: int64(c.declared)}
			httpbody.DrainAndClose(t.Context(), resp, time.Second)
			assert.EqualValues(t, 1, body.Closes.Load())
			assert.EqualValues(t, c.declared, resp.ContentLength)
			actual, err := io.ReadAll(resp.Body)
			assert.True(t, testutil.GenerateRandomString(c.size)[:c.buffered] == string(actual), c)
			assert.Equal(t, c.buffered < c.declared, err != nil, "a truncated body ends with an error")
		}
	})
}

func TestDrainAsyncReleasesConnection(t *testing.T) {
	for name, c := range map[string]struct {
		newBody       func() io.Reader
		expectedDelay time.Duration
	}{
		"complete":  {func() io.Reader { return strings.NewReader("busy") }, 0},
		"oversized": {func() io.Reader { return testutil.InfiniteReader }, 0},
		"stalled":   {func() io.Reader { pr, _ := io.Pipe(); return pr }, httpbody.StallTimeout + time.Millisecond},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			body := testutil.TrackBody(c.newBody())
			httpbody.DrainAsync(t.Context(), &http.Response{Body: body})
			if c.expectedDelay > 0 {
				synctest.Sleep(c.expectedDelay / 2)
				assert.Zero(t, body.Closes.Load())
			}
			synctest.Sleep(c.expectedDelay / 2)
			assert.EqualValues(t, 1, body.Closes.Load())
		})
	}
}

func TestCancelDrainKeepsConnectionOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pr, _ := io.Pipe()
		body := testutil.TrackBody(pr)
		resp := &http.Response{Body: body}
		httpbody.DrainAsync(t.Context(), resp)
		httpbody.CancelDrain(resp)
		synctest.Sleep(time.Minute)
		assert.Zero(t, body.Closes.Load())
		assert.NoError(t, resp.Body.Close())
	})
}

// BenchmarkDrain measures what a retry spends on a short failed response.
func BenchmarkDrain(b *testing.B) {
	const content = `{"error":"try again later"}`
	b.ReportAllocs()
	for b.Loop() {
		resp := &http.Response{Body: io.NopCloser(strings.NewReader(content)), ContentLength: int64(len(content))}
		httpbody.DrainAsync(b.Context(), resp)
		httpbody.DrainAndClose(b.Context(), resp, time.Second)
	}
}
