package configfile

import (
	"encoding/json/v2"
	"fmt"
)

// DecodeYAML implements UnmarshalYAML, whose parameter is unmarshal, with a
// type's UnmarshalJSON method.
func DecodeYAML(unmarshal func(any) error, unmarshalJSON func([]byte) error) error {
	var root yamlNode
	if err := root.UnmarshalYAML(unmarshal); err != nil {
		return err
	}
	data, err := root.MarshalJSON()
	if err != nil {
		return fmt.Errorf("httpretry: converting YAML to JSON: %w", err)
	}
	return unmarshalJSON(data)
}

// A yamlNode is a string, a sequence or a mapping. A nil pointer or value is null.
// A scalar keeps its source text, where decoding into an interface would turn
// 010 into 8 and 1.000 into 1.
type yamlNode struct{ value any }

func (n *yamlNode) UnmarshalYAML(unmarshal func(any) error) (err error) {
	var resolved any
	if unmarshal(&resolved) == nil && resolved == nil {
		return nil // yaml/v2 calls UnmarshalYAML for the spellings Null and NULL
	}
	for _, n.value = range []any{new(string), new([]*yamlNode), new(map[string]*yamlNode)} {
		if err = unmarshal(n.value); err == nil {
			break
		}
	}
	return err
}

func (n *yamlNode) MarshalJSON() ([]byte, error) {
	return json.Marshal(n.value, json.Deterministic(true))
}
