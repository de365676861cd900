package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

var bucket = aws.String("bucket")

func newS3Backend(t *testing.T) http.Handler {
	store := s3mem.New()
	require.NoError(t, store.CreateBucket(*bucket))
	return gofakes3.New(store).Server()
}

func newS3TestClient(url string, sdkRetries bool) *s3.Client {
	return newS3Client(aws.Config{
		Region: "test", BaseEndpoint: &url,
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: "id", SecretAccessKey: "secret"}, nil
		}),
		Retryer: func() aws.Retryer {
			if !sdkRetries {
				return aws.NopRetryer{}
			}
			return retry.NewStandard(func(o *retry.StandardOptions) {
				o.Backoff = retry.BackoffDelayerFunc(func(int, error) (time.Duration, error) { return 0, nil })
			})
		},
	})
}

func TestS3PutAndGet(t *testing.T) {
	// Transport buffers and replays the small body. Only the SDK can rewind the large one.
	for size, retriedByTransport := range map[int]bool{20 << 10: true, 8 << 20: false} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			server := startFaultServer(t, newS3Backend(t))
			client, data := newS3TestClient(server.url, true), []byte(testutil.GenerateRandomString(size))

			server.setFaults(respondWith(503, ""), dropConnection)
			require.NoError(t, getError(client.PutObject(withoutBackoff(t), &s3.PutObjectInput{Bucket: bucket, Key: new("k"), Body: bytes.NewReader(data)})))
			requests, writes := server.getHistory()
			require.Equal(t, []int{3, 1}, []int{len(requests), writes})
			assert.Equal(t, retriedByTransport, requests[2].Header.Get("Retry-Attempt") == "2")
			if retriedByTransport {
				requests[2].Header.Del("Retry-Attempt")
				requests[2].Header.Del("Connection")
				assert.Contains(t, requests[0].Header.Get("Authorization"), "amz-sdk-request")
				assert.Equal(t, requests[0].Header, requests[2].Header, "signed headers are unchanged")
			}

			server.setFaults(respondWith(503, ""))
			object, err := client.GetObject(withoutBackoff(t), &s3.GetObjectInput{Bucket: bucket, Key: new("k")})
			require.NoError(t, err)
			defer object.Body.Close()
			actual, err := io.ReadAll(object.Body)
			require.NoError(t, err)
			assert.True(t, bytes.Equal(data, actual))
			assert.Equal(t, 2, server.requestCount())
		})
	}
}

func TestS3DownloadIsResumed(t *testing.T) {
	server, data := startFaultServer(t, newS3Backend(t)), []byte(testutil.GenerateRandomString(8<<20))
	require.NoError(t, getError(newS3TestClient(server.url, true).PutObject(t.Context(), &s3.PutObjectInput{Bucket: bucket, Key: new("k"), Body: bytes.NewReader(data)})))

	for _, rangeHeader := range []*string{nil, new("bytes=1000-")} {
		server.setFaults()
		proxy := startTruncatingProxy(t, strings.TrimPrefix(server.url, "http://"), 2, 1<<20, nil)
		object, err := newS3TestClient("http://"+proxy.addr, true).GetObject(withoutBackoff(t), &s3.GetObjectInput{Bucket: bucket, Key: new("k"), Range: rangeHeader})
		require.NoError(t, err)
		actual, err := io.ReadAll(object.Body)
		require.NoError(t, errors.Join(err, object.Body.Close()))
		assert.True(t, bytes.Equal(data[map[bool]int{true: 1000}[rangeHeader != nil]:], actual))

		requests, _ := server.getHistory()
		require.Len(t, requests, 3)
		_, names, _ := strings.Cut(requests[0].Header.Get("Authorization"), "SignedHeaders=")
		names, _, _ = strings.Cut(names, ",")
		assert.Equal(t, rangeHeader != nil, strings.Contains(names, "range"))
		for name := range strings.SplitSeq(names+";authorization", ";") {
			assert.Equal(t, requests[0].Header.Get(name), requests[2].Header.Get(name), name)
		}
	}
}

func TestOpenCircuitStopsAWSRetries(t *testing.T) {
	server := startFaultServer(t, newS3Backend(t))
	server.setFaults(slices.Repeat([]fault{respondWith(500, "")}, 100)...)
	client := newS3TestClient(server.url, true)
	transport := &httpretry.Transport{Breaker: &httpretry.Breaker{Failures: 2, MaxWait: httpretry.Off}}
	client = s3.New(client.Options(), func(o *s3.Options) { o.HTTPClient = smithyhttp.ClientDoFunc(transport.RoundTrip) })

	rejectionCount := 0
	ctx := httpretry.WithEvents(httpretry.WithPolicy(t.Context(), func(p *httpretry.Policy) { p.BaseDelay = 1 }), func(e httpretry.Event) {
		if e.Reason == httpretry.ReasonCircuitOpen && e.Attempt == 0 {
			rejectionCount++
		}
	})
	_, err := client.ListObjectsV2(ctx, &s3.ListObjectsV2Input{Bucket: bucket})
	require.ErrorIs(t, err, httpretry.ErrCircuitOpen)
	assert.Equal(t, 1, rejectionCount, "the breaker rejects the SDK's second attempt, and the SDK makes no third")
}
