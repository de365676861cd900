package configfile_test

import (
	"encoding/json"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/configfile"
)

type settings struct {
	Enabled       bool
	Header        string
	Count         int
	Size          int64
	Ratio         float64
	MaxWait, Idle time.Duration
	Statuses      []int
	Unsupported   uint8
	Hook          func() `json:"-"`

	mu sync.Mutex
}

var schema = configfile.Schema[settings]{Name: "Settings", OffFields: []string{"Size", "Idle"}}

func TestDecodeMatchesNames(t *testing.T) {
	for _, name := range []string{"MaxWait", "maxWait", "max_wait", "max-wait", "MAX_WAIT", "maxwait"} {
		var actual settings
		require.NoError(t, schema.Decode([]byte(`{"`+name+`":"1s"}`), &actual))
		assert.Equal(t, time.Second, actual.MaxWait, name)
	}
}

func TestDecodeKeepsAbsentAndNullFields(t *testing.T) {
	newSettings := func() *settings {
		return &settings{Enabled: true, Header: "Key", Count: 1, Size: 2, Ratio: 3, MaxWait: 4, Statuses: []int{5}}
	}
	for _, text := range []string{`null`, `{}`, `{"enabled":null,"header":null,"count":null,"size":null,"ratio":null,"max_wait":null,"statuses":null}`} {
		actual := newSettings()
		require.NoError(t, schema.Decode([]byte(text), actual))
		assert.Equal(t, newSettings(), actual, text)
	}
}

func TestDecodeRejectsInvalidObjects(t *testing.T) {
	for text, expected := range map[string]string{
		`{"retries":1}`:                      `Settings has no setting "retries"; must be one of Enabled, Header, Count,`,
		`{"retries":null}`:                   `no setting "retries"`,
		`{"hook":1}`:                         `no setting "hook"`,
		`{"mu":1}`:                           `no setting "mu"`,
		`{"count":1,"count":1}`:              `Settings sets "count" more than once`,
		`{"MaxWait":"1s","max_wait":"2s"}`:   `Settings sets "max_wait" more than once`,
		`{"MaxWait":null,"max-wait":"2s"}`:   `Settings sets "max-wait" more than once`,
		"[1,\n 2]":                           `Settings is [1,2]; must be an object with any of Enabled, Header,`,
		`"` + strings.Repeat("x", 200) + `"`: `Settings is "` + strings.Repeat("x", 79) + `; must be`,
		`{"count":`:                          `httpretry: Settings: jsontext:`,
		`{"unsupported":1}`:                  `Settings.Unsupported is 1; type uint8 cannot be set in a file`,
	} {
		assert.ErrorContains(t, schema.Decode([]byte(text), new(settings)), expected)
	}
}

func TestEncodeRoundTrips(t *testing.T) {
	assert.Empty(t, schema.Encode(&settings{Hook: func() {}}))
	assert.Equal(t, map[string]any{"Idle": "Off", "Size": int64(-1)}, schema.Encode(&settings{Idle: -1, Size: -1}))
	for _, expected := range []*settings{
		{Enabled: true, Header: "Key", Count: 3, Size: -1, Ratio: 0.125, MaxWait: 1500 * time.Microsecond, Idle: -1, Statuses: []int{408}},
		{Count: math.MaxInt, Size: math.MaxInt64, Ratio: math.MaxFloat64, MaxWait: math.MaxInt64, Idle: 1, Statuses: []int{}},
		{Ratio: math.Inf(1), MaxWait: -1},
	} {
		expected.mu.Lock()
		data, err := json.Marshal(schema.Encode(expected))
		expected.mu.Unlock()
		require.NoError(t, err)
		actual := new(settings)
		require.NoError(t, schema.Decode(data, actual))
		assert.Equal(t, expected, actual)
	}
}

func TestDecodersParseAdditionalFields(t *testing.T) {
	withHook := schema
	withHook.Decoders = map[string]func([]byte, *settings) error{"Hook": func(data []byte, target *settings) error {
		return json.Unmarshal(data, &target.Header)
	}}
	var actual settings
	require.NoError(t, withHook.Decode([]byte(`{"hook":"name"}`), &actual))
	assert.Equal(t, "name", actual.Header)
	assert.ErrorContains(t, withHook.Decode([]byte(`{"hook":1}`), &actual), "cannot unmarshal number")
}

func TestCopyAndEqualSettingsIgnoreOtherFields(t *testing.T) {
	source, target := &settings{Count: 3, Statuses: []int{408}, Hook: func() {}}, &settings{Enabled: true}
	source.mu.Lock()
	assert.False(t, configfile.EqualSettings(target, source))
	configfile.CopySettings(target, source)
	assert.True(t, configfile.EqualSettings(target, source))
	assert.Equal(t, &settings{Count: 3, Statuses: []int{408}}, target)
}
