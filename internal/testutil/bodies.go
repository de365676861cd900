package testutil

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
)

// GenerateRandomString returns size pseudo-random bytes, the same on every call.
func GenerateRandomString(size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return string(data)
}

// TrackedFile is a file that counts its Close calls and the bytes read.
type TrackedFile struct {
	*os.File
	Closes, BytesRead atomic.Int64
}

func (f *TrackedFile) Read(p []byte) (int, error) {
	n, err := f.File.Read(p)
	f.BytesRead.Add(int64(n))
	return n, err
}

func (f *TrackedFile) Close() error {
	f.Closes.Add(1)
	return f.File.Close()
}

// OpenTempFile opens a temporary file that holds content, positioned at offset.
func OpenTempFile(t *testing.T, content string, offset int64) *TrackedFile {
	path := filepath.Join(t.TempDir(), "body")
	requireNoError(t, os.WriteFile(path, []byte(content), 0o600))
	f, err := os.Open(path)
	requireNoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	_, err = f.Seek(offset, io.SeekStart)
	requireNoError(t, err)
	return &TrackedFile{File: f}
}

// Seekable composes an io.ReadSeekCloser from its parts.
type Seekable struct {
	io.Reader
	io.Seeker
	io.Closer
}

// WithContentLength sets req.ContentLength to size and returns req.
func WithContentLength(req *http.Request, size int) *http.Request {
	req.ContentLength = int64(size)
	return req
}

// RewindableBodies has a request constructor for each type of body that can be replayed.
var RewindableBodies = map[string]func(t *testing.T, method, url, content string) *http.Request{
	"buffer": func(t *testing.T, method, url, content string) *http.Request {
		return NewRequest(t.Context(), method, url, bytes.NewBufferString(content))
	},
	"file": func(t *testing.T, method, url, content string) *http.Request {
		return WithContentLength(NewRequest(t.Context(), method, url, OpenTempFile(t, content, 0)), len(content))
	},
	"seeker of unknown length": func(t *testing.T, method, url, content string) *http.Request {
		r := strings.NewReader(content)
		return NewRequest(t.Context(), method, url, Seekable{r, r, TrackBody(r)})
	},
	"small stream": func(t *testing.T, method, url, content string) *http.Request {
		return WithContentLength(NewRequest(t.Context(), method, url, TrackBody(iotest.HalfReader(strings.NewReader(content)))), len(content))
	},
}
