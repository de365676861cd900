package httpbody_test

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/httpbody"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestSnapshotReplaysUnreadContent(t *testing.T) {
	for _, c := range []struct {
		bytesRead     int
		contentLength int64
		expected      string
	}{{0, 7, "payload"}, {3, 4, "load"}, {7, 0, ""}, {7, 7, "payload"}} {
		for _, reader := range []io.Reader{strings.NewReader("payload"), bytes.NewReader([]byte("payload")), bytes.NewBufferString("payload")} {
			req := testutil.NewRequest(t.Context(), "PUT", testutil.URL, reader)
			readString(t, reader, c.bytesRead)
			req.ContentLength = c.contentLength
			var snapshot httpbody.Snapshot
			require.True(t, snapshot.Capture(req))
			readString(t, reader, 100)
			for range 2 {
				body, err := snapshot.GetBody()
				require.NoError(t, err)
				assert.Equal(t, c.expected, readString(t, body, 100), "%T, %+v", reader, c)
			}
		}
	}
}

func TestSnapshotRejectsStream(t *testing.T) {
	assert.False(t, new(httpbody.Snapshot).Capture(&http.Request{Body: io.NopCloser(bufio.NewReader(strings.NewReader("payload")))}))
}
