package integration

import (
	"bytes"
	"crypto/sha256"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

const gibibyte = 1 << 30

func serveRandomFile(t testing.TB, size int64) (endpoints []endpoint, digest []byte) {
	root, hash := t.TempDir(), sha256.New()
	endpoints = startNginx(t, "", "root "+root+";")
	file, err := os.Create(filepath.Join(root, "file"))
	require.NoError(t, err)
	_, err = io.CopyN(io.MultiWriter(file, hash), rand.NewChaCha8([32]byte{}), size)
	require.NoError(t, err)
	require.NoError(t, file.Close())
	return endpoints, hash.Sum(nil)
}

func downloadTo(rt http.RoundTripper, url string, destination io.Writer) error {
	resp, err := (&http.Client{Transport: rt}).Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	_, err = io.Copy(destination, resp.Body)
	return err
}

func TestGibibyteDownload(t *testing.T) {
	endpoints, expected := serveRandomFile(t, gibibyte)
	for _, e := range endpoints {
		t.Run(e.protocol+" truncated 20 times", func(t *testing.T) {
			before, hash := testutil.MeasureLiveHeap(), sha256.New()
			proxy := startTruncatingProxy(t, e.addr, 20, gibibyte/22, func() { assert.Less(t, testutil.MeasureLiveHeap()-before, int64(16<<20)) })
			require.NoError(t, downloadTo(e.newClient(t).Transport, "http://"+proxy.addr+"/file", hash))
			assert.Equal(t, expected, hash.Sum(nil))
			assert.EqualValues(t, 20, proxy.maxTruncations.Load())
		})
	}
}

func TestStalledDownload(t *testing.T) {
	const size = 128 << 20
	endpoints, expected := serveRandomFile(t, size)
	for _, e := range endpoints {
		t.Run(e.protocol+" stalled 5 times", func(t *testing.T) {
			proxy, hash, tr := startTruncatingProxy(t, e.addr, 5, size/7, nil), sha256.New(), e.newClient(t).Transport.(*httpretry.Transport)
			proxy.stall.Store(true)
			tr.Policy.StallTimeout = 500 * time.Millisecond
			require.NoError(t, downloadTo(tr, "http://"+proxy.addr+"/file", hash))
			assert.Equal(t, expected, hash.Sum(nil))
			assert.EqualValues(t, 5, proxy.maxTruncations.Load())
		})
	}
}

func TestDownloadFailsWhenResumeIsInvalid(t *testing.T) {
	root, data := t.TempDir(), []byte(testutil.GenerateRandomString(32<<20))
	endpoints := startNginx(t, "", `root `+root+`;
		location /no-ranges { max_ranges 0; add_header Accept-Ranges bytes; }
		location /weak { etag off; add_header ETag 'W/"1"'; }`)
	for _, e := range endpoints {
		for _, name := range []string{"changes", "changes-same-etag", "no-ranges", "weak"} {
			t.Run(e.protocol+"/"+name, func(t *testing.T) {
				path := filepath.Join(root, name)
				require.NoError(t, os.WriteFile(path, data, 0o600))
				proxy := startTruncatingProxy(t, e.addr, 1, 4<<20, func() {
					if mtimeOffset, changes := map[string]time.Duration{"changes": time.Hour, "changes-same-etag": 0}[name]; changes {
						info, _ := os.Stat(path) // nginx derives the ETag from the size and mtime
						assert.NoError(t, os.WriteFile(path+".new", []byte(testutil.GenerateRandomString(len(data) + 1)[1:]), 0o600))
						assert.NoError(t, os.Chtimes(path+".new", time.Time{}, info.ModTime().Add(mtimeOffset)))
						assert.NoError(t, os.Rename(path+".new", path))
					}
				})
				var actual bytes.Buffer
				require.Error(t, downloadTo(e.newClient(t).Transport, "http://"+proxy.addr+"/"+name, &actual))
				assert.NotZero(t, actual.Len())
				assert.True(t, bytes.HasPrefix(data[:4<<20], actual.Bytes()))
			})
		}
	}
}

// BenchmarkDownload reports Transport's throughput as a percentage of its Base's,
// from pairs of downloads in alternating order.
func BenchmarkDownload(b *testing.B) {
	endpoints, _ := serveRandomFile(b, gibibyte)
	for _, e := range endpoints {
		b.Run(e.protocol, func(b *testing.B) {
			transport := e.newClient(b).Transport.(*httpretry.Transport)
			var elapsed [2]time.Duration
			for pair := 0; b.Loop(); pair++ {
				for offset := range 2 {
					i, start := (pair+offset)%2, time.Now()
					require.NoError(b, downloadTo([]http.RoundTripper{transport.Base, transport}[i], "http://"+e.addr+"/file", io.Discard))
					elapsed[i] += time.Since(start)
				}
			}
			b.ReportMetric(100*elapsed[0].Seconds()/elapsed[1].Seconds(), "%-of-base")
		})
	}
}
