package httpbody_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/testutil"
)

func readString(t *testing.T, r io.Reader, n int) string {
	data, err := io.ReadAll(io.LimitReader(r, int64(n)))
	require.NoError(t, err)
	return string(data)
}

func TestReplayBuffer(t *testing.T) {
	body := testutil.TrackBody(strings.NewReader("0123456789"))
	replayable, first := httpbody.NewReplayableBody(t.Context(), &http.Request{Body: body}, 6)
	assert.Equal(t, "0123", readString(t, first, 4))

	second, err := replayable.Rewind(t.Context())
	require.NoError(t, err)
	_, err = first.Read(make([]byte, 1))
	assert.Error(t, err, "the first reader is revoked")
	assert.Equal(t, "012345", readString(t, second, 6), "the buffer, and then the body")
	assert.False(t, replayable.IsConsumed())
	assert.Equal(t, "6", readString(t, second, 1))
	assert.True(t, replayable.IsConsumed())

	replayable.Finish(true)
	assert.Equal(t, "789", readString(t, second, 10), "an upload continues after its response")
	assert.EqualValues(t, 1, body.Closes.Load())
}

func TestReaderClosedBeforeFirstReadIsStillReadable(t *testing.T) {
	replayable, reader := httpbody.NewReplayableBody(t.Context(), &http.Request{Body: testutil.OpenTempFile(t, "payload", 0)}, 0)
	defer replayable.Finish(false)
	require.NoError(t, reader.Close())
	assert.Equal(t, "payload", readString(t, reader, 100))
}

// HTTP/2 closes a body from one goroutine while another reads it, in either order.
func TestCloseInterruptsBlockedRead(t *testing.T) {
	for _, steps := range []string{"read close", "close read", "close read close", "close byte read"} {
		testutil.RunSynctest(t, steps, func(t *testing.T) {
			pr, pw := io.Pipe()
			body := testutil.TrackBody(pr)
			replayable, reader := httpbody.NewReplayableBody(t.Context(), &http.Request{Body: body}, 10)
			defer replayable.Finish(false)
			result := make(chan error, 1)
			for step := range strings.FieldsSeq(steps) {
				switch step {
				case "close":
					require.NoError(t, reader.Close())
				case "byte":
					go func() { _, _ = pw.Write([]byte("x")) }()
					require.Equal(t, "x", readString(t, reader, 1))
				case "read":
					go func() { _, err := reader.Read(make([]byte, 1)); result <- err }()
				}
				synctest.Wait()
			}
			synctest.Sleep(httpbody.StallTimeout)
			require.Len(t, result, 1)
			assert.Error(t, <-result)
			assert.EqualValues(t, 1, body.Closes.Load())
			assert.True(t, replayable.IsConsumed())
			assert.False(t, replayable.HasFailed(), "Close caused the error")
		})
	}
}

func TestReadWithinStallTimeoutDoesNotCloseBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body := testutil.TrackBody(testutil.ReaderFunc(func(p []byte) (int, error) {
			time.Sleep(httpbody.StallTimeout * 2 / 3)
			return copy(p, "x"), nil
		}))
		replayable, reader := httpbody.NewReplayableBody(t.Context(), &http.Request{Body: body}, 10)
		defer replayable.Finish(false)
		require.NoError(t, reader.Close())
		assert.Equal(t, "xxx", readString(t, reader, 3))
		time.Sleep(time.Minute)
		assert.Zero(t, body.Closes.Load())
		assert.False(t, replayable.IsConsumed())
	})
}

// The AWS SDK's bodies return io.EOF once closed.
func TestEOFAfterCloseIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pr, pw := io.Pipe()
		replayable, reader := httpbody.NewReplayableBody(t.Context(), &http.Request{Body: struct {
			io.Reader
			io.Closer
		}{pr, pw}}, 10)
		defer replayable.Finish(false)
		require.NoError(t, reader.Close())
		_, err := io.ReadAll(reader)
		assert.Error(t, err)
	})
}

func TestGetBodyCopyDoesNotRevokeCurrentReader(t *testing.T) {
	req := testutil.NewRequest(t.Context(), "PUT", testutil.URL, strings.NewReader("payload"))
	replayable, reader := httpbody.NewReplayableBody(t.Context(), req, 0)
	defer replayable.Finish(false)
	forSigning, err := replayable.GetBody()
	require.NoError(t, err)
	assert.Equal(t, "payloadpayload", readString(t, forSigning, 100)+readString(t, reader, 100))
}

func TestRewindFailsWhileReadIsBlocked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blocked := testutil.ReaderFunc(func([]byte) (int, error) { time.Sleep(time.Minute); return 1, nil })
		replayable, reader := httpbody.NewReplayableBody(t.Context(), &http.Request{Body: io.NopCloser(blocked), GetBody: func() (io.ReadCloser, error) {
			t.Error("GetBody was called during a Read")
			return nil, testutil.ErrInjected
		}}, 0)
		go readString(t, reader, 1)
		synctest.Wait()
		start := time.Now()
		_, err := replayable.Rewind(t.Context())
		assert.ErrorContains(t, err, "blocked")
		assert.Equal(t, 2*time.Second, time.Since(start))
		time.Sleep(time.Minute)
	})
}
