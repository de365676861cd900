package attempt_test

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/attempt"
	"github.com/httpretry/httpretry/internal/testutil"
)

func newGETAttempt(t *testing.T) attempt.Attempt {
	return attempt.Attempt{Req: testutil.NewRequest(t.Context(), "GET", testutil.URL, nil)}
}

func TestRaceCancelsAndClosesLoser(t *testing.T) {
	for loser, expected := range []error{context.DeadlineExceeded, context.Canceled} {
		synctest.Test(t, func(t *testing.T) {
			var cause error
			loserBody := testutil.TrackBody(strings.NewReader("body"))
			bases := [2]testutil.RoundTripFunc{testutil.Delay(time.Minute, testutil.Respond(200)), testutil.Delay(time.Minute, testutil.Respond(200))}
			bases[loser] = func(req *http.Request) (*http.Response, error) {
				<-req.Context().Done()
				cause = context.Cause(req.Context())
				return testutil.RespondWithBody(200, loserBody)(req)
			}
			race := attempt.NewRace(t.Context(), time.Second, func(context.Context) bool { return true }, func() { t.Error("refunded the token of a hedge that was sent") })
			race.Start(0, newGETAttempt(t), bases[0])
			due, _ := race.Next()
			require.Nil(t, due)
			race.Start(1, newGETAttempt(t), bases[1])

			winner, index := race.Next()
			assert.Equal(t, 1-loser, index)
			assert.True(t, race.IsRunning())
			race.Close()
			synctest.Wait()
			assert.ErrorIs(t, cause, expected)
			assert.EqualValues(t, 1, loserBody.Closes.Load())
			assert.NoError(t, winner.Req.Context().Err(), "the response body is still open")
			assert.NoError(t, winner.Resp.Body.Close())
			assert.Error(t, winner.Req.Context().Err())
		})
	}
}

func TestRaceRefundsTokenAcquiredAfterClose(t *testing.T) {
	for acquired, expected := range map[bool]int{true: 1, false: 0} {
		synctest.Test(t, func(t *testing.T) {
			var refundCount atomic.Int32
			acquireToken := func(ctx context.Context) bool { <-ctx.Done(); return acquired }
			race := attempt.NewRace(t.Context(), time.Second, acquireToken, func() { refundCount.Add(1) })
			race.Start(0, newGETAttempt(t), testutil.Delay(time.Minute, testutil.Respond(200)))
			first, _ := race.Next()
			require.NoError(t, first.Resp.Body.Close())
			assert.False(t, race.IsRunning())
			race.Close()
			synctest.Wait()
			assert.EqualValues(t, expected, refundCount.Load())
		})
	}
}
