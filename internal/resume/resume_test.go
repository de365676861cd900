package resume_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/resume"
	"github.com/httpretry/httpretry/internal/testutil"
)

// newResponse returns the range of content that req requests. Its body fails at
// offset end, unless that is the end of content.
func newResponse(req *http.Request, content string, end int) *http.Response {
	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Etag": {`"v1"`}, "Accept-Ranges": {"bytes"}}}
	start := 0
	if _, err := fmt.Sscanf(req.Header.Get("Range"), "bytes=%d", &start); err == nil {
		resp.StatusCode = http.StatusPartialContent
		resp.Header.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", start, len(content)-1, len(content)))
	}
	body := io.Reader(strings.NewReader(content[start:end]))
	if end < len(content) {
		body = io.MultiReader(body, iotest.ErrReader(testutil.ErrReset))
	}
	resp.Body, resp.ContentLength = io.NopCloser(body), int64(len(content)-start)
	return resp
}

func TestEachByteIsDeliveredOnceForAnyTruncationAndReadSize(t *testing.T) {
	content := testutil.GenerateRandomString(128 << 10)
	for seed := range uint64(50) {
		rng, end := rand.New(rand.NewPCG(seed, 0)), 0
		respond := func(req *http.Request) *http.Response {
			end = min(end+rng.IntN(1<<rng.IntN(17)), len(content))
			return newResponse(req, content, end)
		}
		req := testutil.NewRequest(t.Context(), "GET", testutil.URL, nil)
		resp := respond(req)
		resume.Wrap(req, resp, func(interruption resume.Interruption) (*http.Response, error) {
			next := respond(interruption.Request)
			assert.True(t, interruption.Matches(next))
			return next, nil
		})
		actual, err := io.ReadAll(testutil.ReaderFunc(func(p []byte) (int, error) { return resp.Body.Read(p[:min(len(p), 1+rng.IntN(3000))]) }))
		assert.NoError(t, err)
		assert.True(t, content == string(actual), "seed %d", seed)
	}
}

func TestMismatchedResponseEndsDownload(t *testing.T) {
	content := testutil.GenerateRandomString(8 << 10)
	for name, modify := range map[string]func(*http.Response){
		"ETag":     func(resp *http.Response) { resp.Header.Set("ETag", `"v2"`) },
		"encoding": func(resp *http.Response) { resp.Header.Set("Content-Encoding", "br") },
		"range":    func(resp *http.Response) { resp.Header.Set("Content-Range", "bytes 3976-8191/9000") },
		"overlap":  func(resp *http.Response) { resp.Body = io.NopCloser(strings.NewReader(content)) },
	} {
		req := testutil.NewRequest(t.Context(), "GET", testutil.URL, nil)
		resp := newResponse(req, content, 5000)
		resume.Wrap(req, resp, func(interruption resume.Interruption) (*http.Response, error) {
			next := newResponse(interruption.Request, content, len(content))
			if modify(next); !interruption.Matches(next) {
				return nil, interruption.Err
			}
			return next, nil
		})
		actual, err := io.ReadAll(resp.Body)
		require.ErrorIs(t, err, testutil.ErrReset, name)
		assert.True(t, content[:5000] == string(actual), name)
	}
}
