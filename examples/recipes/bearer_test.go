package recipes_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/examples/recipes"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestBearerTransportRefreshesTokenOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		validHeader, refreshCount := "Bearer t2", 0
		base := testutil.NewScriptedTransport(t, testutil.Delay(time.Millisecond, func(req *http.Request) (*http.Response, error) {
			return testutil.Respond(map[bool]int{true: 200, false: 401}[req.Header.Get("Authorization") == validHeader])(req)
		}))
		bearer := &recipes.BearerTransport{Next: &httpretry.Transport{Base: base}, Host: "api.test", RefreshToken: func(context.Context) (string, error) {
			refreshCount++
			return fmt.Sprint("t", refreshCount), nil
		}}
		post := func(int) testutil.Result {
			return testutil.Do(bearer, testutil.NewRequest(t.Context(), "POST", testutil.URL, strings.NewReader("charge")))
		}

		assert.Equal(t, 20, testutil.CountIf(testutil.RunConcurrently(20, post), testutil.IsSuccess))
		assert.Equal(t, []any{2, 40, "charge"}, []any{refreshCount, base.RequestCount(), base.Requests[39].Body})

		validHeader = "revoked"
		assert.Equal(t, "Unauthorized", post(0).Body)
		assert.Equal(t, []int{3, 42}, []int{refreshCount, base.RequestCount()})

		testutil.Get(t.Context(), bearer, "http://elsewhere.test")
		assert.Empty(t, base.Requests[42].Header)
	})
}

func TestBearerTransportHonorsEachDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bearer := &recipes.BearerTransport{Next: testutil.Respond(200), Host: "api.test", RefreshToken: func(context.Context) (string, error) {
			time.Sleep(4 * time.Second)
			return "t", nil
		}}
		results := testutil.RunAtInterval(2, time.Millisecond, func(i int) testutil.Result {
			return testutil.Get(testutil.WithTimeout(t, []time.Duration{time.Minute, 300 * time.Millisecond}[i]), bearer, testutil.URL)
		})
		assert.Equal(t, []any{200, 300 * time.Millisecond}, []any{results[0].Status, results[1].Elapsed})
	})
}
