package configfile_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/assert/yaml"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/configfile"
)

// jsonRecorder stores the JSON that DecodeYAML produces.
type jsonRecorder struct{ text string }

func (r *jsonRecorder) UnmarshalYAML(unmarshal func(any) error) error {
	return configfile.DecodeYAML(unmarshal, func(data []byte) error {
		r.text = string(data)
		return nil
	})
}

func TestDecodeYAMLKeepsSourceText(t *testing.T) {
	for text, expected := range map[string]string{
		"{a: 010, b: 1.000, c: .inf, d: 2027-01-08, e: Off}": `{"a":"010","b":"1.000","c":".inf","d":"2027-01-08","e":"Off"}`,
		"a:\nb: ~\nc: [1, null]\nd: ''\ne: []\nf: {}":        `{"a":null,"b":null,"c":["1",null],"d":"","e":[],"f":{}}`,
		"a: &base {b: 1, c: 2}\nd: {<<: *base, c: 3}":        `{"a":{"b":"1","c":"2"},"d":{"b":"1","c":"3"}}`,
		"off": `"off"`,
	} {
		var actual jsonRecorder
		require.NoError(t, yaml.Unmarshal([]byte(text), &actual))
		assert.Equal(t, expected, actual.text)
	}
}

func TestDecodeYAMLReturnsErrors(t *testing.T) {
	for text, expected := range map[string]string{
		"{a: 1, a: 2}":     `"a" already defined`,
		"a: {b: 1, b: 2}":  `"b" already defined`,
		"a: !!binary /w==": "converting YAML to JSON",
	} {
		assert.ErrorContains(t, yaml.Unmarshal([]byte(text), new(jsonRecorder)), expected)
	}
}

func TestDecodeYAMLTreatsNilValueAsNull(t *testing.T) {
	var actual jsonRecorder
	require.NoError(t, actual.UnmarshalYAML(func(target any) error {
		if text, ok := target.(**string); ok {
			*text = new("") // as yaml/v2 decodes NULL
		}
		return nil
	}))
	assert.Equal(t, "null", actual.text)
}
