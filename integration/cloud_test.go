package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	azruntime "github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/streaming"
	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/wrapperspb"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/examples/recipes"
	"github.com/httpretry/httpretry/internal/testutil"
)

const configMap = `{"kind":"ConfigMap","apiVersion":"v1","metadata":{"name":"c","resourceVersion":"7"}}`

func newConfigMapClient(t *testing.T, config *rest.Config, useRecipe bool) dynamic.ResourceInterface {
	if useRecipe {
		wrapKubernetes(config)
	} else {
		config.Wrap(func(base http.RoundTripper) http.RoundTripper { return &httpretry.Transport{Base: base} })
	}
	client, err := dynamic.NewForConfig(config)
	require.NoError(t, err)
	return client.Resource(schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}).Namespace("n")
}

// newKubernetesCalls uses Update as its write: a PUT with its precondition in the body.
func newKubernetesCalls(t *testing.T, config *rest.Config, useRecipe bool) sdkCalls {
	client, object := newConfigMapClient(t, config, useRecipe), &unstructured.Unstructured{}
	require.NoError(t, object.UnmarshalJSON([]byte(configMap)))
	return sdkCalls{
		func(ctx context.Context) error { return getError(client.Get(ctx, "c", metav1.GetOptions{})) },
		func(ctx context.Context) error { return getError(client.Update(ctx, object, metav1.UpdateOptions{})) },
	}
}

func newAzureCalls(url string, client *http.Client, sdkRetries bool, sdkRetryDelay time.Duration) sdkCalls {
	options := newAzureOptions()
	if client != nil {
		options.Transport = client
	}
	options.Retry.RetryDelay = sdkRetryDelay
	if !sdkRetries {
		options.Retry.MaxRetries = -1
	}
	pipeline := azruntime.NewPipeline("test", "v1.0.0", azruntime.PipelineOptions{}, &options)
	do := func(ctx context.Context, method, url string) error {
		req, _ := azruntime.NewRequest(ctx, method, url)
		if method == http.MethodPut {
			_ = req.SetBody(streaming.NopCloser(strings.NewReader("block")), "text/plain")
		}
		resp, err := pipeline.Do(req)
		if err == nil && resp.StatusCode != http.StatusOK {
			return azruntime.NewResponseError(resp)
		}
		return err
	}
	return sdkCalls{
		func(ctx context.Context) error { return do(ctx, http.MethodGet, url+"/c/blob") },
		func(ctx context.Context) error { return do(ctx, http.MethodPut, url+"/c/blob?comp=appendblock") },
	}
}

func newMinIOCalls(t *testing.T, url string, base http.RoundTripper, sdkRetries bool) sdkCalls {
	options, err := newMinIOOptions(credentials.NewStaticV4("id", "secret", ""))
	require.NoError(t, err)
	options.Region = "test"
	if !sdkRetries {
		options.MaxRetries = 1
	}
	if base != nil {
		options.Transport.(*httpretry.Transport).Base = base
	}
	client, err := minio.New(strings.TrimPrefix(url, "http://"), options)
	require.NoError(t, err)
	n := 0
	return sdkCalls{
		func(ctx context.Context) error { return getError(client.ListBuckets(ctx)) },
		func(ctx context.Context) error {
			var createOnly minio.PutObjectOptions
			createOnly.SetMatchETagExcept("*")
			n++
			return getError(client.PutObject(ctx, *bucket, fmt.Sprint(n), strings.NewReader("x"), 1, createOnly))
		},
	}
}

const procedure = "/test.Service/Call"

type message = wrapperspb.StringValue

// newConnectHandler returns a handler that routes procedure to serve.
func newConnectHandler(kind connect.StreamType, serve func(connect.ServerStream) error) http.Handler {
	mux, server := http.NewServeMux(), connect.NewServer()
	server.Register(connect.Method{
		Spec:    connect.Spec{Procedure: procedure, StreamType: kind},
		Handler: func(_ context.Context, _ connect.Spec, stream connect.ServerStream) error { return serve(stream) },
	})
	connecthttp.Mount(mux, server)
	return mux
}

func echoMessages(stream connect.ServerStream) error {
	for {
		var m message
		err := stream.Receive(&m)
		if err != nil {
			return nil
		}
		_ = stream.Send(&m)
	}
}

func newConnectCalls(url string, client *http.Client) sdkCalls {
	rpc := connect.NewClient(connecthttp.NewTransport(client, url), markIdempotentRPCs)
	unary := func(level connect.IdempotencyLevel) func(context.Context) error {
		spec := connect.Spec{Procedure: procedure, StreamType: connect.StreamTypeUnary, IdempotencyLevel: level}
		return func(ctx context.Context) error { return rpc.CallUnary(ctx, spec, &message{Value: "x"}, &message{}) }
	}
	return sdkCalls{unary(connect.IdempotencyIdempotent), unary(connect.IdempotencyUnknown)}
}

func TestSDKAttemptsDuringPermanentOutage(t *testing.T) {
	const url = "http://api.test"
	newClient := func(base http.RoundTripper) *http.Client {
		return &http.Client{Transport: &httpretry.Transport{Base: base}}
	}
	kubernetes := func(t *testing.T, base http.RoundTripper, sdkRetries bool) sdkCalls {
		return newKubernetesCalls(t, &rest.Config{Host: url, Transport: base}, !sdkRetries)
	}
	azure := func(_ *testing.T, base http.RoundTripper, sdkRetries bool) sdkCalls {
		return newAzureCalls(url, newClient(base), sdkRetries, 0)
	}
	s3 := func(t *testing.T, base http.RoundTripper, sdkRetries bool) sdkCalls {
		return newMinIOCalls(t, url, base, sdkRetries)
	}
	rpc := func(_ *testing.T, base http.RoundTripper, _ bool) sdkCalls {
		return newConnectCalls(url, newClient(base))
	}
	refused, unavailable := testutil.FailWith(testutil.ErrRefused), testutil.Respond(503, "Retry-After", "1")

	for name, c := range map[string]struct {
		newCalls          func(*testing.T, http.RoundTripper, bool) sdkCalls
		sdkRetries        bool
		step              testutil.RoundTripFunc
		attempts, seconds float64
	}{
		"client-go, refused":  {kubernetes, false, refused, 13, 20},
		"client-go, 503":      {kubernetes, false, unavailable, 11, 10},
		"azcore, SDK retries": {azure, true, refused, 16, 29},
		"minio, SDK retries":  {s3, true, refused, 22, 31},
		"connect":             {rpc, false, refused, 13, 20},
	} {
		testutil.RunSynctest(t, name, func(t *testing.T) {
			var attempts, seconds []float64
			for range 21 {
				base, start := testutil.NewScriptedTransport(t, c.step), time.Now()
				require.Error(t, c.newCalls(t, base, c.sdkRetries).read(t.Context()))
				attempts, seconds = append(attempts, float64(base.RequestCount())), append(seconds, time.Since(start).Seconds())
			}
			slices.Sort(attempts)
			slices.Sort(seconds)
			t.Logf("median %v attempts in %.0fs; at most %v in %.0fs", attempts[10], seconds[10], attempts[20], seconds[20])
			assert.InEpsilon(t, c.attempts, attempts[10], 0.25)
			assert.InEpsilon(t, c.seconds, seconds[10], 0.25)
		})
	}
}

func TestStreamsAreNotDelayed(t *testing.T) {
	testutil.RunSynctest(t, "Kubernetes watch", func(t *testing.T) {
		events, send := io.Pipe()
		go fmt.Fprint(send, `{"type":"ADDED","object":`+configMap+`}`)
		base := testutil.NewScriptedTransport(t, testutil.Respond(502), func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: 200, Header: http.Header{"Content-Type": {"application/json"}}, ContentLength: -1, Body: events}, nil
		})
		watch, err := newConfigMapClient(t, &rest.Config{Host: "http://api.test", Transport: base}, true).Watch(t.Context(), metav1.ListOptions{})
		require.NoError(t, err)
		defer watch.Stop()
		assert.EqualValues(t, "ADDED", (<-watch.ResultChan()).Type)
		assert.Equal(t, base.Requests[1].At, time.Now())
	})
	t.Run("Connect bidirectional stream", func(t *testing.T) {
		server, _ := startTLSServer(t, newConnectHandler(connect.StreamTypeBidi, echoMessages))
		pool, closedPorts := server.Client().Transport.(*http.Transport), []string{testutil.FindClosedPort(t)}
		pool.DialContext = func(_ context.Context, network, addr string) (net.Conn, error) {
			addr, closedPorts = append(closedPorts, addr)[0], nil
			return net.Dial(network, addr)
		}
		client := &http.Client{Transport: &httpretry.Transport{Base: pool, Policy: httpretry.Policy{Classify: recipes.StopOnInsufficientQuota}}}
		rpc := connect.NewClient(connecthttp.NewTransport(client, server.URL), markIdempotentRPCs)
		stream, err := rpc.CallClientStream(t.Context(), connect.Spec{Procedure: procedure, StreamType: connect.StreamTypeBidi})
		require.NoError(t, err)
		for _, word := range []string{"sent after a refused dial", "sent after the first response"} {
			var echoed message
			require.NoError(t, stream.Send(&message{Value: word}))
			require.NoError(t, stream.Receive(&echoed))
			assert.Equal(t, word, echoed.Value)
		}
		assert.NoError(t, errors.Join(stream.CloseSend(), stream.Close()))
	})
}
