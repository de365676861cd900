package httpretry_test

import (
	"encoding/json"
	"errors"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/assert/yaml"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
)

// fileDecoders has one decoder for each format. JSON is valid input for both.
var fileDecoders = map[string]func([]byte, any) error{".json": json.Unmarshal, ".yaml": yaml.Unmarshal}

func newFullPolicy() httpretry.Policy {
	return httpretry.Policy{
		MaxAttempts: 3, MaxWait: 2 * time.Hour, RateLimitWait: time.Minute, BufferResponse: 1 << 20, BaseDelay: 1500, MaxDelay: 1500 * time.Millisecond, Pace: true,
		AlsoRetry: []int{408, 409}, NeverRetry: []int{500}, SafePOST: true, UnsafePUT: true, MaxBodyCopy: httpretry.Off,
		AttemptTimeout: time.Second, StallTimeout: time.Minute, HedgeAfter: 60 * time.Millisecond, DisableResume: true,
	}
}

func TestPolicyFileRoundTripsWithoutHooks(t *testing.T) {
	policy := newFullPolicy()
	policy.BeforeRetry = func(*http.Request) error { return nil }
	data, err := json.Marshal(policy)
	require.NoError(t, err)
	assert.Contains(t, string(data), `"MaxDelay":"1.5s"`)
	for format, decode := range fileDecoders {
		var actual httpretry.Policy
		require.NoError(t, decode(data, &actual))
		assert.Equal(t, newFullPolicy(), actual, format)
	}

	yamlObject, err := policy.MarshalYAML()
	require.NoError(t, err)
	yamlData, err := json.Marshal(yamlObject)
	require.NoError(t, err)
	assert.JSONEq(t, string(data), string(yamlData))
}

// Released versions wrote the fixtures with encoding/json, go.yaml.in/yaml/v3 and
// sigs.k8s.io/yaml: v1 is 07e8cad, and v2 is both e59bf3c and 83fe864.
func TestPolicyFileFromEachReleaseLoads(t *testing.T) {
	v1 := newFullPolicy()
	v1.RateLimitWait, v1.BufferResponse = 0, 0
	extreme := httpretry.Policy{MaxAttempts: math.MaxInt32, MaxWait: math.MaxInt64, BaseDelay: 1, MaxBodyCopy: math.MaxInt64, AlsoRetry: []int{}}
	for version, full := range map[string]httpretry.Policy{"v1": v1, "v2": newFullPolicy()} {
		for _, suffix := range []string{".json", ".yaml", ".k8s.yaml"} {
			data, err := os.ReadFile("testdata/policy/" + version + suffix)
			require.NoError(t, err)
			var actual map[string]httpretry.Policy
			require.NoError(t, fileDecoders[filepath.Ext(suffix)](data, &actual))
			assert.Equal(t, map[string]httpretry.Policy{"empty": {}, "full": full, "extreme": extreme}, actual, version+suffix)
		}
	}
}

func TestPolicyFileKeepsAbsentAndNullFields(t *testing.T) {
	for format, text := range map[string]string{
		".json": `{"max_attempts":7,"max-wait":"30s","alsoRetry":[425],"unsafe_put":null,"never_retry":null}`,
		".yaml": "max_attempts: 7\nmax-wait: 30s\nalsoRetry: [425]\nunsafe_put:\nnever_retry: null\npace: ~",
	} {
		original := newFullPolicy()
		actual, expected := original, original
		actual.BeforeRetry = func(*http.Request) error { return nil }
		require.NoError(t, fileDecoders[format]([]byte(text), &actual))
		assert.NotNil(t, actual.BeforeRetry, format)

		actual.BeforeRetry = nil
		expected.MaxAttempts, expected.MaxWait, expected.AlsoRetry = 7, 30*time.Second, []int{425}
		assert.Equal(t, expected, actual, format)
		assert.Equal(t, []int{408, 409}, original.AlsoRetry, "a slice shared with a copy is not modified")
	}
}

func TestPolicyFileAcceptsYAMLSpellings(t *testing.T) {
	var actual httpretry.Policy
	require.NoError(t, yaml.Unmarshal([]byte("{max_body_copy: Off, pace: yes, also_retry: [408.0], never_retry: 500, max_attempts: '3'}"), &actual))
	assert.Equal(t, httpretry.Policy{MaxBodyCopy: httpretry.Off, Pace: true, AlsoRetry: []int{408}, NeverRetry: []int{500}, MaxAttempts: 3}, actual)
}

func TestInvalidPolicyFileChangesNothing(t *testing.T) {
	for text, expected := range map[string]string{
		`{"MaxAtempts":1}`:                 `no setting "MaxAtempts"`,
		`{"Classify":"x"}`:                 `no setting "Classify"`,
		`{"MaxWait":"1s","max_wait":"2s"}`: `sets "max_wait" more than once`,
		`{"MaxWait":30}`:                   `Policy.MaxWait is "?30"?; needs a unit`,
		`{"MaxWait":0.5}`:                  `Policy.MaxWait is "?0.5"?; needs a unit`,
		`{"MaxWait":"30"}`:                 `Policy.MaxWait is "30"; needs a unit`,
		`{"rate_limit_wait":7200000}`:      `Policy.RateLimitWait is "?7200000"?; needs a unit`,
		`{"max_wait":"Off"}`:               `Policy.MaxWait is "Off"; must be a duration`,
		`{"MaxAttempts":"many"}`:           `Policy.MaxAttempts is "many"; must be an integer`,
		`{"MaxAttempts":1,"Pace":""}`:      `Policy.Pace is ""; must be true or false`,
		`{"max_body_copy":"64KB"}`:         `Policy.MaxBodyCopy is "64KB"; must be an integer number of bytes such as 65536, or Off`,
		`{"Pace":false,"MaxWait":"-1s"}`:   `Policy.MaxWait is -1s; must be >= 0`,
		`{"also_retry":[200]}`:             `Policy.AlsoRetry contains 200`,
		`{"budget":{"ratio":"10%"}}`:       `Policy.Budget.Ratio is "10%"; must be a number such as 0.1`,
		`{"budget":{"ratio":"NaN"}}`:       `Budget.Ratio is NaN; must be >= 0`,
		`{"budget":{"reserve":-1}}`:        `Budget.Reserve is -1; must be >= 0`,
		`{"budget":{"tokens":1}}`:          `Policy.Budget has no setting "tokens"; must be one of Ratio, Reserve, Strict`,
		`{"budget":0.1}`:                   `Policy.Budget is "?0.1"?; must be an object with any of Ratio, Reserve, Strict`,
		`{"budget":{},"MaxWait":"-1s"}`:    `Policy.MaxWait is -1s`,
		`[]`:                               `httpretry: Policy is \[\]; must be an object`,
	} {
		for format, decode := range fileDecoders {
			actual := newFullPolicy()
			assert.Regexp(t, expected, decode([]byte(text), &actual), format)
			assert.Equal(t, newFullPolicy(), actual, text)
		}
	}
}

// fillExportedFields gives every exported field of *target that holds data a valid nonzero value.
func fillExportedFields[T any](target *T) *T {
	for field, value := range reflect.ValueOf(target).Elem().Fields() {
		if kind := value.Kind(); field.IsExported() && kind != reflect.Func && kind != reflect.Interface {
			sample := map[reflect.Kind]any{
				reflect.Bool: true, reflect.String: "X-Key", reflect.Int: 7, reflect.Int64: 7, reflect.Float64: 0.25, reflect.Slice: []int{408},
			}[kind]
			value.Set(reflect.ValueOf(sample).Convert(field.Type))
		}
	}
	return target
}

func TestPolicyFileAndBreakerFileRoundTripEveryField(t *testing.T) {
	type config struct {
		Policy  httpretry.Policy   `json:"policy"`
		Breaker *httpretry.Breaker `json:"breaker"`
	}
	full := config{*fillExportedFields(&httpretry.Policy{}), fillExportedFields(&httpretry.Breaker{})}
	full.Policy.Budget = fillExportedFields(&httpretry.LocalBudget{})
	for _, expected := range []config{
		{},
		full,
		{httpretry.Policy{Budget: &httpretry.LocalBudget{}}, &httpretry.Breaker{}},
		{httpretry.Policy{Budget: &httpretry.LocalBudget{Ratio: math.Inf(1), Reserve: math.MaxInt}}, nil},
		{httpretry.Policy{Budget: httpretry.NoBudget}, &httpretry.Breaker{MaxWait: httpretry.Off}},
	} {
		data, err := json.Marshal(expected)
		require.NoError(t, err)
		for format, decode := range fileDecoders {
			var actual config
			require.NoError(t, decode(data, &actual))
			assert.Equal(t, expected, actual, "%s: %s", format, data)
		}
	}
}

func TestPolicyFileNeverModifiesLocalBudget(t *testing.T) {
	var destination httpretry.Destination
	shared := &httpretry.LocalBudget{Ratio: 0.5, Reserve: 1}
	require.True(t, shared.Spend(t.Context(), destination))
	policy := httpretry.Policy{Budget: shared}
	written, err := json.Marshal(policy)
	require.NoError(t, err)
	assert.JSONEq(t, `{"Budget":{"Ratio":0.5,"Reserve":1}}`, string(written))

	for _, text := range []string{string(written), `{"pace":true}`, `{"budget":null}`, `{"budget":{}}`, `{"budget":{"reserve":1,"ratio":null}}`} {
		require.NoError(t, json.Unmarshal([]byte(text), &policy))
		assert.Same(t, shared, policy.Budget, text)
	}

	require.NoError(t, yaml.Unmarshal([]byte("budget:\n  reserve: 20\n  strict: yes"), &policy))
	assert.Equal(t, &httpretry.LocalBudget{Ratio: 0.5, Reserve: 20, Strict: true}, policy.Budget)
	assert.Equal(t, 1, shared.Reserve)
	assert.False(t, shared.Strict)
	assert.False(t, shared.Spend(t.Context(), destination), "the shared budget keeps its balance")
}

func TestPolicyFileSwitchesBetweenNoBudgetAndLocalBudget(t *testing.T) {
	policy := httpretry.Policy{Budget: (*httpretry.LocalBudget)(nil)}
	require.NoError(t, yaml.Unmarshal([]byte("budget: off"), &policy))
	assert.Equal(t, httpretry.NoBudget, policy.Budget)
	require.NoError(t, yaml.Unmarshal([]byte("budget: {ratio: 0.2}"), &policy))
	assert.Equal(t, &httpretry.LocalBudget{Ratio: 0.2}, policy.Budget)
}

func TestPolicyFileNeverReplacesCustomBudget(t *testing.T) {
	type embeddingBudget struct{ httpretry.LocalBudget } // as in redisbudget
	custom := &embeddingBudget{httpretry.LocalBudget{Reserve: 5}}
	policy := httpretry.Policy{Budget: custom, Pace: true}
	written, err := json.Marshal(policy)
	require.NoError(t, err)
	assert.JSONEq(t, `{"Pace":true}`, string(written))
	require.NoError(t, json.Unmarshal(written, &policy))

	for _, text := range []string{`{"budget":{"reserve":9}}`, `{"budget":{}}`, `{"budget":"off"}`} {
		assert.ErrorContains(t, json.Unmarshal([]byte(text), &policy), "Policy.Budget is a *httpretry_test.embeddingBudget, which a file cannot change")
	}
	assert.Same(t, custom, policy.Budget)
	assert.Equal(t, 5, custom.Reserve)
}

func TestBreakerFileKeepsAbsentAndNullFields(t *testing.T) {
	actual := &httpretry.Breaker{Failures: 3, QuietFailures: 2, MaxWaiters: 9}
	require.NoError(t, yaml.Unmarshal([]byte("failures: 20\nquiet_failures:\nmax-wait: Off"), actual))
	assert.Equal(t, &httpretry.Breaker{Failures: 20, QuietFailures: 2, MaxWaiters: 9, MaxWait: httpretry.Off}, actual)

	object, err := actual.MarshalYAML()
	require.NoError(t, err)
	assert.Equal(t, map[string]any{"Failures": 20, "QuietFailures": 2, "MaxWaiters": 9, "MaxWait": "Off"}, object)
}

func TestInvalidBreakerFileChangesNothing(t *testing.T) {
	for text, expected := range map[string]string{
		`{"failures":1,"max_wait":5000000000}`: `Breaker.MaxWait is "?5000000000"?; needs a unit`,
		`{"failures":1,"max_waiters":-2}`:      `Breaker.MaxWaiters is -2; must be >= 0`,
		`{"threshold":1}`:                      `Breaker has no setting "threshold"; must be one of Failures, `,
		`"Off"`:                                `Breaker is Off in the file`,
	} {
		for format, decode := range fileDecoders {
			actual := &httpretry.Breaker{Failures: 3}
			assert.Regexp(t, expected, decode([]byte(text), actual), format)
			assert.Equal(t, &httpretry.Breaker{Failures: 3}, actual, text)
		}
	}
}

func TestBreakerFileNeverModifiesNoBreaker(t *testing.T) {
	written, err := json.Marshal(httpretry.NoBreaker)
	require.NoError(t, err)
	assert.JSONEq(t, `"Off"`, string(written))
	require.NoError(t, httpretry.NoBreaker.UnmarshalJSON([]byte("null")))
	for format, decode := range fileDecoders {
		config := struct{ Breaker *httpretry.Breaker }{httpretry.NoBreaker}
		require.NoError(t, decode([]byte(`{"breaker":"Off"}`), &config), format)
		require.ErrorContains(t, decode([]byte(`{"breaker":{"failures":3}}`), &config), "Breaker is NoBreaker", format)
		assert.Same(t, httpretry.NoBreaker, config.Breaker)
		assert.Zero(t, httpretry.NoBreaker.Failures)
	}
}

// The race detector reports any write to the Breaker.
func TestBreakerFileWithSameSettingsWritesNothing(t *testing.T) {
	breaker := &httpretry.Breaker{Failures: 3}
	var reader sync.WaitGroup
	reader.Go(func() { assert.Equal(t, 3, breaker.Failures) })
	assert.NoError(t, breaker.UnmarshalJSON([]byte(`{"failures":3}`)))
	reader.Wait()
}

// Every accepted input survives a round trip, and a rejected input changes nothing.
func FuzzPolicyFile(f *testing.F) {
	f.Add(`{"max_attempts":7,"MaxWait":"1m30s","alsoRetry":[425],"BaseDelay":2000000}`)
	f.Add(`{"max_attempts":"7","MaxWait":"1m30s","alsoRetry":425.0,"max_body_copy":"Off","pace":"yes","unsafe_put":null}`)
	f.Add(`{"budget":{"ratio":"+Inf","reserve":5,"strict":"on"}}`)
	f.Add(`{"budget":"off"}`)
	f.Fuzz(func(t *testing.T, text string) {
		var first, second httpretry.Policy
		if first.UnmarshalJSON([]byte(text)) != nil {
			assert.Zero(t, first)
			return
		}
		data, err := json.Marshal(first)
		require.NoError(t, errors.Join(err, json.Unmarshal(data, &second)))
		assert.Equal(t, first, second)
	})
}
