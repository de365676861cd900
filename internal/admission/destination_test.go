package admission_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestDestination(t *testing.T) {
	getPath := func(req *http.Request) string { return req.URL.Path }
	for _, test := range []struct {
		key                 func(*http.Request) string
		url, expected       string
		equivalent, another string
	}{
		{nil, "http://api.test:80/a", "http://api.test", "http://api.test/b", "https://api.test/a"},
		{nil, "https://api.test:443/a", "https://api.test", "https://api.test/b", "https://other.test/a"},
		{nil, "http://api.test:443/a", "http://api.test:443", "http://api.test:443/b", "http://api.test/a"},
		{nil, "https://api.test:80/a", "https://api.test:80", "https://api.test:80/b", "https://api.test/a"},
		{getPath, "http://api.test/a", "/a", "https://other.test/a", "http://api.test/b"},
	} {
		runFixture(t, test.expected, func(t *testing.T, f *fixture) {
			budget := &mockBudget{}
			f.Key, f.Budget.Custom = test.key, budget
			f.beginRequest(newRequest(t.Context(), test.url)).sendAttempts(badGateway)
			assert.Equal(t, []string{test.expected}, budget.deposits)
			assert.False(t, f.isUntracked(test.equivalent), test.equivalent)
			assert.True(t, f.isUntracked(test.another), test.another)
		})
	}
}
