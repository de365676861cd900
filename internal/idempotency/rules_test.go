package idempotency

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/idempotency/idempotencytest"
)

func TestRulesClassifyExampleRequests(t *testing.T) {
	for list, expected := range map[string]bool{idempotencytest.NonIdempotent: false, idempotencytest.Idempotent: true} {
		for line, req := range idempotencytest.ParseRequests(t, list) {
			assert.Equal(t, expected, IsIdempotent(req), line)
		}
	}
}

func TestEachRuleIsTheOnlyMatchOfAnExampleRequest(t *testing.T) {
	methodSets := map[string]methodSet{http.MethodGet: get, http.MethodPut: put, http.MethodDelete: del}
	isCovered := map[int]bool{}
	for _, req := range idempotencytest.ParseRequests(t, idempotencytest.NonIdempotent) {
		var matchingIndexes []int
		for i, r := range rules {
			if r.methods&methodSets[req.Method] != 0 && r.matches(req) {
				matchingIndexes = append(matchingIndexes, i)
			}
		}
		if len(matchingIndexes) == 1 {
			isCovered[matchingIndexes[0]] = true
		}
	}
	for i, r := range rules {
		assert.True(t, isCovered[i], "rule %d (%s)", i, r.source)
		assert.NotEmpty(t, r.source, "rule %d", i)
	}
}
