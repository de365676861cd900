package httpretry_test

import (
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestUnsentHedgeCostsNoToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &httpretry.Transport{Policy: httpretry.Policy{HedgeAfter: 10 * time.Millisecond, BufferResponse: 1 << 20, Budget: &httpretry.LocalBudget{Strict: true}}}
		transport.Base = testutil.RoundTripFunc(func(req *http.Request) (*http.Response, error) {
			return testutil.RespondWithBody(200, testutil.TrackBody(testutil.ReaderFunc(func([]byte) (int, error) { time.Sleep(50 * time.Millisecond); return 0, io.EOF })))(req)
		})
		for range 100 {
			require.Equal(t, 200, testutil.Get(t.Context(), transport, testutil.URL).Status)
		}
		assert.InDelta(t, 50, testutil.GetHealth(t, transport, testutil.URL).Credit, 0)

		transport = &httpretry.Transport{Base: testutil.Delay(time.Second, testutil.Respond(200))}
		transport.Policy = httpretry.Policy{HedgeAfter: time.Millisecond, BeforeRetry: func(*http.Request) error { return testutil.ErrInjected }}
		testutil.Get(t.Context(), transport, testutil.URL)
		assert.InDelta(t, 50, testutil.GetHealth(t, transport, testutil.URL).Credit, 0.01, "a hedge that BeforeRetry aborts must cost no token")
	})
}
