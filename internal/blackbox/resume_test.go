package blackbox

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

var downloadContent = testutil.GenerateRandomString(2 << 20)

// newFileHandler serves data with range support, and aborts the response after
// truncateAt bytes. It removes ignoredHeaders from the request.
func newFileHandler(data, etag string, truncateAt int, ignoredHeaders ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		for _, name := range ignoredHeaders {
			r.Header.Del(name)
		}
		w.Header().Set("ETag", etag)
		http.ServeContent(testutil.TruncateAfter(w, truncateAt), r, "", time.Time{}, strings.NewReader(data))
	}
}

const noTruncation = 1 << 30

func TestDownloadIsResumed(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for rangeHeader, expected := range map[string]string{"": downloadContent, "bytes=1000-1500999": downloadContent[1000:1501000], "bytes=-1500000": downloadContent[len(downloadContent)-1500000:]} {
			s := p.Serve(t, newFileHandler(downloadContent, `"v1"`, 100_000), testutil.NewStatusHandler(503, "busy"), newFileHandler(downloadContent, `"v1"`, 100_000))
			req := testutil.NewRequest(t.Context(), "GET", s.URL, nil)
			if rangeHeader != "" {
				req.Header.Set("Range", rangeHeader)
			}
			r := testutil.DoWithEvents(testutil.NewFastTransport(s.Pool), req)
			require.NoError(t, r.ReadErr)
			assert.True(t, expected == r.Body, rangeHeader)
			assert.Greater(t, r.StopEvent().Attempt, 15, "progress resets the attempt limit")
			assert.Equal(t, rangeHeader, req.Header.Get("Range"))
		}
	})
}

func TestResumeRejectsDifferentRepresentation(t *testing.T) {
	otherContent := strings.ToUpper(downloadContent[:100]) + downloadContent[:len(downloadContent)-100]
	newModifiedHandler := func(edit func(http.Header, *http.Request)) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			edit(w.Header(), r)
			newFileHandler(otherContent, `"v1"`, noTruncation)(w, r)
		}
	}
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for name, second := range map[string]http.HandlerFunc{
			"the file changed":       newFileHandler(otherContent, `"v2"`, noTruncation),
			"If-Range is ignored":    newFileHandler(otherContent, `"v2"`, noTruncation, "If-Range"),
			"Range is ignored":       newFileHandler(downloadContent, `"v1"`, noTruncation, "Range"),
			"changed with same ETag": newFileHandler(otherContent, `"v1"`, noTruncation),
			"the ETag is weak":       newFileHandler(otherContent, `W/"v1"`, noTruncation, "If-Range"),
			"the ETag is missing":    newFileHandler(otherContent, "", noTruncation, "If-Range"),
			"the size changed":       newFileHandler(otherContent+"x", `"v1"`, noTruncation),
			"the range starts early": newModifiedHandler(func(_ http.Header, r *http.Request) { r.Header.Set("Range", "bytes=1-") }),
			"the range ends early": newModifiedHandler(func(_ http.Header, r *http.Request) {
				r.Header.Set("Range", strings.TrimSuffix(r.Header.Get("Range"), "1")+"0")
			}),
			"the encoding changed": newModifiedHandler(func(h http.Header, _ *http.Request) { h.Set("Content-Encoding", "br") }),
			"the file was deleted": testutil.NewStatusHandler(404, "gone"),
		} {
			s := p.Serve(t, newFileHandler(downloadContent, `"v1"`, 500_000), second)
			r := testutil.Get(t.Context(), testutil.NewFastTransport(s.Pool), s.URL)
			assert.Regexp(t, "^unexpected EOF|^stream error", r.ReadErr, name)
			assert.True(t, strings.HasPrefix(downloadContent[:500_000], r.Body), name)
			assert.EqualValues(t, 2, s.Requests.Load(), name)
		}
	})
}

func TestIneligibleDownloadIsNotResumed(t *testing.T) {
	var compressed bytes.Buffer
	compressor := gzip.NewWriter(&compressed)
	_, _ = io.WriteString(compressor, downloadContent)
	require.NoError(t, compressor.Close())
	newStaticHandler := func(body string, headers ...string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", fmt.Sprint(len(body)))
			for i := 0; i < len(headers); i += 2 {
				w.Header().Set(headers[i], headers[i+1])
			}
			_, _ = io.WriteString(testutil.TruncateAfter(w, 500_000), body)
		}
	}
	resumable := newFileHandler(downloadContent, `"v1"`, 500_000)
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for name, c := range map[string]struct {
			handler http.HandlerFunc
			method  string
			policy  httpretry.Policy
		}{
			"a weak ETag":      {handler: newFileHandler(downloadContent, `W/"v1"`, 500_000)},
			"no ETag":          {handler: newFileHandler(downloadContent, "", 500_000)},
			"under 1 MiB":      {handler: newFileHandler(downloadContent[:1<<20-1], `"v1"`, 500_000)},
			"no Accept-Ranges": {handler: newStaticHandler(downloadContent, "ETag", `"v1"`)},
			"decompressed":     {handler: newStaticHandler(compressed.String(), "ETag", `"v1"`, "Accept-Ranges", "bytes", "Content-Encoding", "gzip")},
			"a POST":           {handler: resumable, method: "POST"},
			"DisableResume":    {handler: resumable, policy: httpretry.Policy{DisableResume: true}},
			"one attempt":      {handler: resumable, policy: httpretry.Policy{MaxAttempts: 1}},
		} {
			s := p.Serve(t, c.handler)
			r := testutil.Do(&httpretry.Transport{Base: s.Pool, Policy: c.policy}, testutil.NewRequest(t.Context(), c.method, s.URL, nil))
			assert.Error(t, r.ReadErr, name)
			assert.True(t, strings.HasPrefix(downloadContent, r.Body), name)
			assert.EqualValues(t, 1, s.Requests.Load(), name)
		}
	})
}

// respondWithRange responds like a server with range support, but its body
// returns err at downloadContent[end].
func respondWithRange(end int, err error, headers ...string) testutil.RoundTripFunc {
	return func(req *http.Request) (*http.Response, error) {
		start := 0
		_, _ = fmt.Sscanf(req.Header.Get("Range"), "bytes=%d", &start)
		resp, _ := testutil.Respond(200, append(headers, "ETag", `"v1"`, "Accept-Ranges", "Bytes",
			"Content-Range", fmt.Sprintf("bytes %d-%d/%d", start, len(downloadContent)-1, len(downloadContent)))...)(req)
		resp.Body = testutil.TrackBody(io.MultiReader(strings.NewReader((downloadContent + "extra")[start:end]), iotest.ErrReader(err)))
		if resp.ContentLength = int64(len(downloadContent)); req.Header.Get("Range") != "" {
			resp.StatusCode, resp.ContentLength = 206, -1
		}
		return resp, nil
	}
}

func TestResume(t *testing.T) {
	testutil.RunSynctest(t, "sets the attempt header, takes a token and emits an event", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, respondWithRange(5000, testutil.ErrReset), respondWithRange(len(downloadContent), io.EOF))
		tr := testutil.NewFastTransport(base)
		r := testutil.GetWithEvents(t.Context(), tr, testutil.URL)
		assert.True(t, downloadContent == r.Body)
		assert.Equal(t, http.Header{"Range": {"bytes=3976-2097151"}, "If-Range": {`"v1"`}, "Retry-Attempt": {"1"}}, base.Requests[1].Header)
		assert.Equal(t, httpretry.Event{Kind: httpretry.EventResume, Method: "GET", Host: "api.test", Attempt: 1, Cause: "connection lost", Err: testutil.ErrReset}, r.Events[1])
		assert.InDelta(t, 50, testutil.GetHealth(t, tr, testutil.URL).Credit, 0.01, "the token is refunded")
	})
	testutil.RunSynctest(t, "ends without progress", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, respondWithRange(10, testutil.ErrReset), respondWithRange(10, testutil.ErrReset))
		r := testutil.Get(t.Context(), testutil.NewFastTransport(base), testutil.URL)
		assert.Same(t, testutil.ErrReset, r.ReadErr)
		assert.Equal(t, 4, base.RequestCount())
	})
	testutil.RunSynctest(t, "exhausts the budget below the minimum progress", func(t *testing.T) {
		offset := -1
		base := testutil.NewScriptedTransport(t, func(req *http.Request) (*http.Response, error) {
			offset++
			return respondWithRange(offset+1, testutil.ErrReset)(req)
		})
		r := testutil.GetWithEvents(t.Context(), testutil.NewFastTransport(base), testutil.URL)
		assert.Equal(t, downloadContent[:52], r.Body)
		assert.Equal(t, httpretry.ReasonNoCredit, r.StopEvent().Reason)
	})
	testutil.RunSynctest(t, "checks the length of a chunked 206", func(t *testing.T) {
		r := testutil.Get(t.Context(), testutil.NewFastTransport(testutil.NewScriptedTransport(t, respondWithRange(10, testutil.ErrReset), respondWithRange(20, io.EOF), respondWithRange(len(downloadContent)+5, io.EOF))), testutil.URL)
		assert.True(t, downloadContent == r.Body)
		assert.ErrorContains(t, r.ReadErr, "resume response mismatch")
	})
	testutil.RunSynctest(t, "continues while it makes progress", func(t *testing.T) {
		end := 0
		base := testutil.NewScriptedTransport(t, func(req *http.Request) (*http.Response, error) {
			end = min(end+64<<10, len(downloadContent))
			return respondWithRange(end, io.ErrUnexpectedEOF)(req)
		})
		tr := testutil.NewFastTransport(base)
		tr.Policy.Budget = &httpretry.LocalBudget{Reserve: 1}
		assert.True(t, downloadContent == testutil.Get(t.Context(), tr, testutil.URL).Body)
	})
	testutil.RunSynctest(t, "survives truncation within the overlap", func(t *testing.T) {
		assert.True(t, downloadContent == testutil.Get(t.Context(), testutil.NewFastTransport(testutil.NewScriptedTransport(t, respondWithRange(5000, testutil.ErrReset), respondWithRange(4500, io.EOF), respondWithRange(len(downloadContent), io.EOF))), testutil.URL).Body)
	})
	for encoding, expectResume := range map[string]bool{"": true, "GZIP": true, "br": false, "identity": false} {
		testutil.RunSynctest(t, "of gzip, with encoding "+encoding, func(t *testing.T) {
			base := testutil.NewScriptedTransport(t, respondWithRange(5000, testutil.ErrReset, "Content-Encoding", "gzip"), respondWithRange(len(downloadContent), io.EOF, "Content-Encoding", encoding))
			assert.Equal(t, expectResume, downloadContent == testutil.Get(t.Context(), testutil.NewFastTransport(base), testutil.URL).Body)
		})
	}
	testutil.RunSynctest(t, "follows a stall, and times out on the stalled connection", func(t *testing.T) {
		respondAndStall := func(req *http.Request) (*http.Response, error) {
			resp, _ := respondWithRange(5000, io.EOF)(req)
			resp.Body = testutil.TrackBody(io.MultiReader(resp.Body, testutil.ReaderFunc(func([]byte) (int, error) {
				_, err := testutil.Hang(req)
				return 0, err
			})))
			return resp, nil
		}
		tr, start := testutil.NewFastTransport(testutil.NewScriptedTransport(t, respondAndStall, testutil.Hang, respondWithRange(len(downloadContent), io.EOF))), time.Now()
		tr.Policy.StallTimeout = time.Second
		assert.True(t, downloadContent == testutil.Get(t.Context(), tr, testutil.URL).Body)
		assert.InDelta(t, 2, time.Since(start).Seconds(), 0.01)
	})
	testutil.RunSynctest(t, "returns an unknown error unchanged", func(t *testing.T) {
		assert.Same(t, testutil.ErrInjected, testutil.Get(t.Context(), testutil.NewFastTransport(testutil.NewScriptedTransport(t, respondWithRange(10, testutil.ErrInjected))), testutil.URL).ReadErr)
	})
	testutil.RunSynctest(t, "respects the breaker", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, respondWithRange(10, testutil.ErrReset), testutil.Respond(503))
		tr := testutil.NewFastTransport(base)
		tr.Breaker = &httpretry.Breaker{Failures: 1, MaxWait: httpretry.Off}
		r := testutil.GetWithEvents(t.Context(), tr, testutil.URL)
		assert.Same(t, testutil.ErrReset, r.ReadErr)
		assert.Equal(t, httpretry.ReasonCircuitOpen, r.StopEvent().Reason)
	})
	for name, second := range map[string]testutil.RoundTripFunc{"in flight": testutil.Hang, "waiting": testutil.Respond(503, "Retry-After", "60")} {
		for _, trigger := range []string{"Close", "cancellation"} {
			testutil.RunSynctest(t, name+" is interrupted by "+trigger, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				resp, err := testutil.NewFastTransport(testutil.NewScriptedTransport(t, respondWithRange(10, testutil.ErrReset), second)).RoundTrip(testutil.NewRequest(ctx, "GET", testutil.URL, nil))
				require.NoError(t, err)
				defer resp.Body.Close()
				start := time.Now()
				time.AfterFunc(time.Second, map[string]func(){"Close": func() { _ = resp.Body.Close() }, "cancellation": cancel}[trigger])
				_, err = io.ReadAll(resp.Body)
				assert.Equal(t, context.Canceled, err)
				assert.Equal(t, time.Second, time.Since(start))
			})
		}
	}
}

// Only a response whose Content-Range equals the requested range is concatenated.
func FuzzContentRange(f *testing.F) {
	for _, seed := range []string{"bytes 0-2097151/2097152", "Bytes 0-2097151/*", "bytes 10-2097151/2097152", "bytes */5", "bytes -1--1/-1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		synctest.Test(t, func(t *testing.T) {
			r := testutil.Get(t.Context(), testutil.NewFastTransport(testutil.NewScriptedTransport(t, respondWithRange(10, testutil.ErrReset), respondWithRange(20, testutil.ErrInjected, "Content-Range", value))), testutil.URL)
			var first, last, size int
			_, _ = fmt.Sscanf(strings.ToLower(strings.Join(strings.Fields(value), "")), "bytes%d-%d/%d", &first, &last, &size)
			if len(r.Body) > 10 && strings.TrimSpace(value) != "" {
				assert.Equal(t, []int{0, len(downloadContent) - 1, len(downloadContent)}, []int{first, last, size})
			}
			assert.Error(t, r.ReadErr)
		})
	})
}

func TestResumePreservesSignedRange(t *testing.T) {
	testutil.ForEachProtocol(t, func(t *testing.T, p testutil.Protocol) {
		for name, c := range map[string]struct{ query, auth, rangeHeader string }{
			"AWS":                 {auth: "AWS4-HMAC-SHA256 Credential=id, SignedHeaders=host;range;x-amz-date, Signature=0", rangeHeader: "bytes=1000-"},
			"presigned":           {query: "?X-Amz-SignedHeaders=host%3Brange", rangeHeader: "bytes=1000-"},
			"Azure without Range": {auth: "SharedKey account:signature"},
		} {
			assertRange := func(next http.HandlerFunc) http.HandlerFunc {
				return func(w http.ResponseWriter, r *http.Request) {
					assert.Equal(t, c.rangeHeader, r.Header.Get("Range"), name)
					next(w, r)
				}
			}
			s := p.Serve(t, assertRange(newFileHandler(downloadContent, `"v1"`, 500_000)), assertRange(newFileHandler(downloadContent, `"v1"`, 900_000)), assertRange(newFileHandler(downloadContent, `"v1"`, noTruncation)))
			req, expected := testutil.NewRequest(t.Context(), "GET", s.URL+c.query, nil, "Authorization", c.auth), downloadContent
			if c.rangeHeader != "" {
				req.Header.Set("Range", c.rangeHeader)
				expected = downloadContent[1000:]
			}
			assert.True(t, expected == testutil.Do(testutil.NewFastTransport(s.Pool), req).Body, name)
		}
	})
}

func TestDownloadSurvivesRepeatedRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		content, availableAt := testutil.GenerateRandomString(4<<20), time.Now()
		tr := &httpretry.Transport{Base: testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			if time.Now().Before(availableAt) {
				return nil, testutil.ErrRefused
			}
			recorder := httptest.NewRecorder()
			recorder.Header().Set("ETag", `"v1"`)
			http.ServeContent(recorder, req, "", time.Time{}, strings.NewReader(content))
			resp := recorder.Result()
			if resp.ContentLength > 1<<20 {
				resp.Body = io.NopCloser(io.MultiReader(io.LimitReader(resp.Body, 1<<20), iotest.ErrReader(testutil.ErrReset)))
				availableAt = time.Now().Add(8 * time.Second)
			}
			return resp, nil
		})}
		r := testutil.Get(t.Context(), tr, testutil.URL)
		require.NoError(t, r.ReadErr)
		assert.True(t, content == r.Body)
	})
}
