package recipes_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/examples/recipes"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestOrderedWriteTransportPreservesOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, testutil.Delay(10*time.Millisecond, testutil.Respond(503)))
		time.AfterFunc(5*time.Second, func() { base.SetSteps(testutil.Respond(200)) })
		tr := &recipes.OrderedWriteTransport{Next: &httpretry.Transport{Base: base}}
		const timedOutIndex = 7
		results := testutil.RunAtInterval(50, 200*time.Millisecond, func(i int) testutil.Result {
			ctx := t.Context()
			if i == timedOutIndex {
				ctx = testutil.WithTimeout(t, time.Second)
			}
			return testutil.Do(tr, testutil.NewRequest(ctx, http.MethodPut, testutil.URL, strings.NewReader(fmt.Sprint(i))))
		})
		assert.Equal(t, 49, testutil.CountIf(results, testutil.IsSuccess))
		assert.Equal(t, context.DeadlineExceeded, results[timedOutIndex].Err)

		var order []int
		for _, sent := range base.Requests {
			n, _ := strconv.Atoi(sent.Body)
			order = append(order, n)
		}
		assert.True(t, slices.IsSorted(order), order)
	})
}
