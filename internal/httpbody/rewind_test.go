package httpbody_test

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/testutil"
)

const headSize = 64 << 10

// newGetBodyRequest returns a request with first as its body. Its GetBody returns
// each of next in turn, and then repeats the last.
func newGetBodyRequest(first io.Reader, next ...string) *http.Request {
	calls := 0
	return &http.Request{Body: testutil.TrackBody(first), GetBody: func() (io.ReadCloser, error) {
		calls++
		return io.NopCloser(strings.NewReader(next[min(calls, len(next))-1])), nil
	}}
}

func flipByte(content string, index int) string {
	return content[:index] + string([]byte{^content[index]}) + content[index+1:]
}

func TestRewindRejectsChangedBody(t *testing.T) {
	for _, size := range []int{2, headSize - 1, headSize, headSize + 1, 3 * headSize} {
		content := testutil.GenerateRandomString(size)
		for name, next := range map[string]string{
			"identical": content, "first byte": flipByte(content, 0), "last byte": flipByte(content, size-1),
			"shorter": content[:size-1], "longer": content + "x", "empty": "",
		} {
			for _, bytesRead := range []int{1, size, size + 1} {
				synctest.Test(t, func(t *testing.T) {
					label := fmt.Sprintf("%s, size %d, %d read", name, size, bytesRead)
					body, first := httpbody.NewReplayableBody(t.Context(), newGetBodyRequest(strings.NewReader(content), next), 0)
					defer body.Finish(false)
					readString(t, first, bytesRead)
					second, err := body.Rewind(t.Context())
					if next != content {
						assert.ErrorIs(t, err, httpbody.ErrBodyChanged, label)
						assert.True(t, body.HasFailed(), label)
						return
					}
					require.NoError(t, err, label)
					assert.True(t, content == readString(t, second, size+1), label)
				})
			}
		}
	}
}

func TestBodyThatChangesAfterVerificationIsNeverCompleted(t *testing.T) {
	content := testutil.GenerateRandomString(3 * headSize)
	rewind := func(next string) (io.Reader, error) {
		body, first := httpbody.NewReplayableBody(t.Context(), newGetBodyRequest(strings.NewReader(content), content, next), 0)
		t.Cleanup(func() { body.Finish(false) })
		readString(t, first, math.MaxInt)
		return body.Rewind(t.Context())
	}
	for _, next := range []string{"", flipByte(content, headSize-1)} {
		_, err := rewind(next)
		assert.ErrorIs(t, err, httpbody.ErrBodyChanged, "the head is verified again before it is sent")
	}
	for _, next := range []string{flipByte(content, headSize), content[:len(content)-1]} {
		second, err := rewind(next)
		require.NoError(t, err)
		actual, err := io.ReadAll(second)
		assert.ErrorIs(t, err, httpbody.ErrBodyChanged)
		assert.Less(t, len(actual), len(content))
		_, err = second.Read(make([]byte, 1))
		assert.Error(t, err, "the error is permanent")
	}
}

func TestBodyLongerThanContentLengthIsNotRewound(t *testing.T) {
	req := newGetBodyRequest(strings.NewReader("payload"), "payload")
	req.ContentLength = 3
	body, first := httpbody.NewReplayableBody(t.Context(), req, 0)
	defer body.Finish(false)
	assert.Equal(t, "payload", readString(t, first, 100), "net/http reports the first attempt's error")
	assert.Error(t, body.CheckRewind(t.Context()))
}

func TestUnreadBodyIsReusedWithoutRewind(t *testing.T) {
	body, _ := httpbody.NewReplayableBody(t.Context(), newGetBodyRequest(strings.NewReader("original"), "other"), 0)
	defer body.Finish(false)
	second, err := body.Rewind(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "original", readString(t, second, 100))
}

func TestStaleGetBodyCopyDoesNotFailFirstAttempt(t *testing.T) {
	body, first := httpbody.NewReplayableBody(t.Context(), newGetBodyRequest(strings.NewReader("compressed"), "stale"), 0)
	defer body.Finish(false)
	duplicate, err := body.GetBody()
	require.NoError(t, err)
	assert.Equal(t, "stalecompressed", readString(t, duplicate, 100)+readString(t, first, 100))
	assert.True(t, body.IsConsumed())
}

func TestModifiedFileIsNotRewound(t *testing.T) {
	for name, modify := range map[string]func(path string, modTime time.Time) error{
		"modification time": func(path string, modTime time.Time) error { return os.Chtimes(path, modTime, modTime.Add(time.Hour)) },
		"size": func(path string, modTime time.Time) error {
			require.NoError(t, os.Truncate(path, 3))
			return os.Chtimes(path, modTime, modTime)
		},
	} {
		file := testutil.OpenTempFile(t, "payload", 0).File
		info, err := file.Stat()
		require.NoError(t, err)
		body, first := httpbody.NewReplayableBody(t.Context(), &http.Request{Body: file}, 0)
		readString(t, first, 100)
		require.NoError(t, modify(file.Name(), info.ModTime()))
		_, err = body.Rewind(t.Context())
		assert.ErrorIs(t, err, httpbody.ErrBodyChanged, name)
		body.Finish(false)
	}
}

func TestCopyOfFileDoesNotMoveItsOffset(t *testing.T) {
	body, first := httpbody.NewReplayableBody(t.Context(), &http.Request{Body: testutil.OpenTempFile(t, "payload", 3).File}, 0)
	defer body.Finish(false)
	duplicate, err := body.GetBody()
	require.NoError(t, err)
	assert.Equal(t, "loadload", readString(t, duplicate, 100)+readString(t, first, 100))
}

// The Azure SDK wraps Request.Body so that its own retries can reuse the file, and its GetBody returns the file itself.
func TestGetBodyResultThatSharesTheFileIsNotClosed(t *testing.T) {
	content := testutil.GenerateRandomString(2 * headSize)
	file, closer := testutil.OpenTempFile(t, content, 0), testutil.TrackBody(nil)
	body, reader := httpbody.NewReplayableBody(t.Context(), &http.Request{
		Body: testutil.Seekable{Reader: file, Seeker: file, Closer: closer},
		GetBody: func() (io.ReadCloser, error) {
			_, err := file.Seek(0, io.SeekStart)
			return file, err
		},
	}, 0)
	for range 3 {
		assert.True(t, content == readString(t, reader, math.MaxInt))
		var err error
		reader, err = body.Rewind(t.Context())
		require.NoError(t, err)
	}
	body.Finish(false)
	assert.Zero(t, file.Closes.Load())
	assert.EqualValues(t, 1, closer.Closes.Load())
}

func TestVerificationIsBounded(t *testing.T) {
	newStalledPipe := func() io.Reader {
		pr, _ := io.Pipe()
		return pr
	}
	newSlowReader := func(delay time.Duration) func() io.Reader {
		return func() io.Reader {
			return testutil.ReaderFunc(func(p []byte) (int, error) { time.Sleep(delay); return copy(p, "x"), nil })
		}
	}
	for name, c := range map[string]struct {
		newRemainder    func() io.Reader
		useSeek         bool
		timeout         time.Duration
		expectedElapsed time.Duration
		expectedErr     string
	}{
		"GetBody replaces a stalled stream":  {newStalledPipe, false, time.Hour, time.Second, ""},
		"GetBody replaces an endless stream": {newSlowReader(100 * time.Millisecond), false, time.Hour, time.Second, ""},
		"Close does not interrupt Read":      {newSlowReader(time.Minute), false, time.Hour, 2 * time.Second, "blocked"},
		"a seeker stalls":                    {newStalledPipe, true, time.Hour, 10 * time.Second, "timed out after 10s"},
		"the context ends":                   {newSlowReader(time.Minute), true, time.Second, time.Second, "deadline"},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			remainder := testutil.TrackBody(c.newRemainder())
			reader := io.MultiReader(strings.NewReader("x"), remainder)
			req := newGetBodyRequest(struct {
				io.Reader
				io.Closer
			}{reader, remainder}, strings.Repeat("x", 100))
			if c.useSeek {
				req = &http.Request{Body: testutil.Seekable{Reader: reader, Seeker: strings.NewReader(""), Closer: remainder}}
			}
			ctx, cancel := context.WithTimeout(t.Context(), c.timeout)
			defer cancel()
			body, first := httpbody.NewReplayableBody(ctx, req, 0)
			readString(t, first, 1)
			start := time.Now()
			_, err := body.Rewind(ctx)
			assert.Equal(t, c.expectedElapsed, time.Since(start))
			if c.expectedErr == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, c.expectedErr)
			}
			body.Finish(false)
			time.Sleep(time.Minute)
			assert.EqualValues(t, 1, remainder.Closes.Load())
		})
	}
}

// BenchmarkUpload reads a 256 MiB body that can seek, as net/http would.
func BenchmarkUpload(b *testing.B) {
	content := testutil.GenerateRandomString(256 << 20)
	for attempts, name := range []string{"unwrapped", "one attempt", "two attempts"} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(content)))
			b.ReportAllocs()
			send := func(r io.Reader) {
				n, err := io.Copy(struct{ io.Writer }{io.Discard}, r)
				require.NoError(b, err)
				require.EqualValues(b, len(content), n)
			}
			for b.Loop() {
				source := strings.NewReader(content)
				req := &http.Request{Body: testutil.Seekable{Reader: source, Seeker: source, Closer: http.NoBody}}
				if attempts == 0 {
					send(req.Body)
					continue
				}
				body, reader := httpbody.NewReplayableBody(b.Context(), req, 0)
				send(reader)
				if attempts == 2 {
					reader, err := body.Rewind(b.Context())
					require.NoError(b, err)
					send(reader)
				}
				body.Finish(true)
			}
		})
	}
}

// A body that streams a download can lose its connection during the backoff.
func TestReadErrorAfterAttemptDoesNotPreventGetBody(t *testing.T) {
	for next, expectedErr := range map[string]error{"payload": nil, "paYload": httpbody.ErrBodyChanged} {
		interrupted := io.MultiReader(strings.NewReader("pay"), iotest.ErrReader(io.ErrUnexpectedEOF))
		body, first := httpbody.NewReplayableBody(t.Context(), newGetBodyRequest(interrupted, next), 0)
		readString(t, first, 1)
		second, err := body.Rewind(t.Context())
		require.ErrorIs(t, err, expectedErr)
		if err == nil {
			assert.Equal(t, "payload", readString(t, second, 100))
		}
		body.Finish(false)
	}
}

func TestMismatchInUnreadRemainderPreventsRewind(t *testing.T) {
	content := testutil.GenerateRandomString(2 * headSize)
	req := newGetBodyRequest(strings.NewReader(content), content)
	req.ContentLength = headSize
	body, first := httpbody.NewReplayableBody(t.Context(), req, 0)
	defer body.Finish(false)
	readString(t, first, 1)
	_, err := body.Rewind(t.Context())
	assert.ErrorContains(t, err, "longer than its ContentLength")
}
