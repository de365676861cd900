package integration

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-github/v94/github"
	"github.com/openai/openai-go/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"

	"github.com/httpretry/httpretry/internal/testutil"
)

func TestOpenAIStreamsAfterARetry(t *testing.T) {
	received := make(chan struct{})
	server := startFaultServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for _, word := range []string{"Hello", ", world"} {
			fmt.Fprintf(w, "data: {\"choices\":[{\"delta\":{\"content\":%q}}]}\n\n", word)
			w.(http.Flusher).Flush()
			select { // blocks if any layer buffers the chunk
			case <-received:
			case <-r.Context().Done():
			}
		}
		fmt.Fprint(w, "data: [DONE]\n\n")
	}))
	server.setFaults(respondWith(529, `{}`))
	client, options := newOpenAITestClient(server.url, false)
	stream := client.Chat.Completions.NewStreaming(withIdempotentPOST(withoutBackoff(t)), openai.ChatCompletionNewParams{Model: "m"}, options...)
	defer stream.Close()
	text := ""
	for stream.Next() {
		text += stream.Current().Choices[0].Delta.Content
		received <- struct{}{}
	}
	require.NoError(t, stream.Err())
	assert.Equal(t, "Hello, world", text)
	assert.Equal(t, 2, server.requestCount())
}

func TestOpenAIRawBodyIsReplayed(t *testing.T) {
	data := []byte(testutil.GenerateRandomString(4 << 20))
	server := startFaultServer(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		actual, _ := io.ReadAll(r.Body)
		assert.True(t, bytes.Equal(data, actual))
	}))
	server.setFaults(respondWith(429, `{}`))
	client, options := newOpenAITestClient(server.url, false)
	require.NoError(t, client.Post(withoutBackoff(t), "raw", bytes.NewReader(data), nil, options...))
	assert.Equal(t, 2, server.requestCount())
}

func TestGitHubRateLimit(t *testing.T) {
	server := startFaultServer(t, newJSONHandler(`{"id":1}`))
	client := newGitHubTestClient(t, server.url)
	create := func() error {
		_, _, err := client.Repositories.Create(withoutBackoff(t), "o", github.CreateRepositoryRequest{Name: "r"})
		return err
	}

	server.setFaults(respondWith(403, `{}`, "Retry-After", "0.001"), respondWith(403, `{}`, "X-RateLimit-Remaining", "0"))
	require.NoError(t, create())
	assert.Equal(t, 3, server.requestCount())

	server.setFaults(respondWith(403, `{"message":"forbidden"}`))
	require.ErrorContains(t, create(), "forbidden")
	assert.Equal(t, 1, server.requestCount())

	reset := time.Now().Add(time.Hour).Unix()
	server.setFaults(respondWith(403, `{"message":"rate limit exceeded"}`, "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", fmt.Sprint(reset)))
	var limit *github.RateLimitError
	require.ErrorAs(t, create(), &limit)
	assert.Equal(t, reset, limit.Rate.Reset.Unix())
	assert.Equal(t, 1, server.requestCount())
	assert.NoError(t, create(), "go-github's rate limit check must not block the next call")
}

func TestOAuth2RefreshesTokenForEachAttempt(t *testing.T) {
	var issued atomic.Int32
	tokens := startFaultServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		newJSONHandler(fmt.Sprintf(`{"access_token":"t%d","expires_in":1}`, issued.Add(1)))(w, r)
	}))
	api := startFaultServer(t, newJSONBackend(t))
	api.setFaults(respondWith(503, ""))

	config := &oauth2.Config{Endpoint: oauth2.Endpoint{TokenURL: tokens.url, AuthStyle: oauth2.AuthStyleInHeader}}
	ctx := withoutBackoff(t)
	client := newOAuth2Client(ctx, config, &oauth2.Token{RefreshToken: "r"})
	require.NoError(t, sendRequest(ctx, client, "GET", api.url, nil))
	requests, _ := api.getHistory()
	require.Len(t, requests, 2)
	assert.Equal(t, "Bearer t1", requests[0].Header.Get("Authorization"))
	assert.Equal(t, "Bearer t2", requests[1].Header.Get("Authorization"))

	tokens.setFaults(afterProcessing(dropConnection))
	require.Error(t, sendRequest(ctx, client, "GET", api.url, nil))
	assert.Equal(t, 1, tokens.requestCount(), "a token refresh whose response was lost is not retried")
}

func TestProxyUpgradesAfterARetry(t *testing.T) {
	server := startFaultServer(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, _ := w.(http.Hijacker).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		_, _ = io.Copy(conn, buffered)
	}))
	server.setFaults(respondWith(503, "starting"))
	req, _ := http.NewRequestWithContext(t.Context(), "GET", startReverseProxy(t, server.url), nil)
	req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}, "Sec-Websocket-Version": {"13"}}
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	require.Equal(t, 101, resp.StatusCode)

	const frame = "\x81\x83\x00\x00\x00\x00hi\n" // final, text, masked with zeros
	fmt.Fprint(resp.Body.(io.Writer), frame)
	echo, err := bufio.NewReader(resp.Body).ReadString('\n')
	require.NoError(t, err)
	assert.Equal(t, frame, echo)
	assert.Equal(t, 2, server.requestCount())
}
