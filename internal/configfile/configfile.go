// Package configfile maps the exported fields of a struct to and from a JSON or
// YAML object, by reflection.
//
// encoding/json/v2 matches names, ignoring case, underscores and hyphens. YAML
// is first converted to JSON with the source text of each scalar, so that both
// formats share one parser for each field type.
//
// Invariants:
//   - A value is decoded as written, or rejected with its field, its text and the valid form.
//   - A field that is absent or null keeps its value.
//   - Decode restores every field that Encode writes.
//   - Unexported fields are never read or written, so the struct may contain locks.
package configfile

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// A Schema describes the file representation of the struct type T. Its settings
// are the exported fields that are not tagged `json:"-"`. Each is a bool, string,
// int, int64 (a size in bytes), float64, time.Duration or []int.
type Schema[T any] struct {
	Name      string   // the prefix of field names in errors
	OffFields []string // the fields that also accept "Off", which is stored as -1

	// Decoders parse additional fields, by name. Encode omits those fields.
	Decoders map[string]func(data []byte, target *T) error
}

// Decode sets the fields of target that the JSON object in data names. After an
// error, target may be partly updated.
func (s Schema[T]) Decode(data []byte, target *T) error {
	names := append(listSettings[T](), slices.Sorted(maps.Keys(s.Decoders))...)
	values, err := s.splitObject(data, names)
	if err != nil {
		return err
	}
	for _, name := range names {
		if value := values[name]; len(value) > 0 && !IsNull(value) {
			if err := s.decodeField(name, value, target); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s Schema[T]) decodeField(name string, value jsontext.Value, target *T) error {
	if decode := s.Decoders[name]; decode != nil {
		return decode(value, target)
	}
	field, allowsOff := getField(target, name), slices.Contains(s.OffFields, name)
	if allowsOff && IsOff(value) {
		field.SetInt(off)
		return nil
	}
	parsed, err := parseValue(value, field.Interface())
	if err != nil {
		if allowsOff {
			err = fmt.Errorf("%w, or %s", err, OffText)
		}
		return fmt.Errorf("httpretry: %s.%s is %s; %w", s.Name, name, formatValue(value), err)
	}
	field.Set(reflect.ValueOf(parsed))
	return nil
}

// Encode returns the nonzero settings of source by field name, for a JSON or YAML encoder.
func (s Schema[T]) Encode(source *T) map[string]any {
	object := map[string]any{}
	for _, name := range listSettings[T]() {
		field := getField(source, name)
		if field.IsZero() {
			continue
		}
		object[name] = encodeValue(field.Interface(), slices.Contains(s.OffFields, name))
	}
	return object
}

// CopySettings assigns the settings of source to target, and no other field.
func CopySettings[T any](target, source *T) {
	for _, name := range listSettings[T]() {
		getField(target, name).Set(getField(source, name))
	}
}

// EqualSettings reports whether a and b have the same settings.
func EqualSettings[T any](a, b *T) bool {
	return !slices.ContainsFunc(listSettings[T](), func(name string) bool {
		return !reflect.DeepEqual(getField(a, name).Interface(), getField(b, name).Interface())
	})
}

func getField[T any](structure *T, name string) reflect.Value {
	return reflect.ValueOf(structure).Elem().FieldByName(name)
}

func listSettings[T any]() (names []string) {
	for field := range reflect.TypeFor[T]().Fields() {
		if field.IsExported() && field.Tag.Get("json") != "-" {
			names = append(names, field.Name)
		}
	}
	return names
}

// splitObject returns the members of the object in data, each keyed by
// the element of names that it matches. An absent member is empty.
func (s Schema[T]) splitObject(data []byte, names []string) (map[string]jsontext.Value, error) {
	fields := make([]reflect.StructField, len(names))
	for i, name := range names {
		fields[i] = reflect.StructField{Name: name, Type: reflect.TypeFor[jsontext.Value]()}
	}
	object := reflect.New(reflect.StructOf(fields))
	err := json.Unmarshal(data, object.Interface(), json.MatchCaseInsensitiveNames(true), json.RejectUnknownMembers(true))
	if err != nil {
		return nil, s.explainError(err, data, names)
	}
	values := map[string]jsontext.Value{}
	for field, value := range object.Elem().Fields() {
		values[field.Name] = value.Interface().(jsontext.Value)
	}
	return values, nil
}

// explainError rewrites an error from splitObject's json.Unmarshal, which names a generated type.
func (s Schema[T]) explainError(err error, data []byte, names []string) error {
	if syntactic, ok := errors.AsType[*jsontext.SyntacticError](err); ok && errors.Is(err, jsontext.ErrDuplicateName) {
		return fmt.Errorf("httpretry: %s sets %q more than once; names ignore case, underscores and hyphens", s.Name, syntactic.JSONPointer.LastToken())
	}
	semantic, ok := errors.AsType[*json.SemanticError](err)
	switch {
	case !ok:
		return fmt.Errorf("httpretry: %s: %w", s.Name, err)
	case errors.Is(err, json.ErrUnknownName):
		return fmt.Errorf("httpretry: %s has no setting %q; must be one of %s", s.Name, semantic.JSONPointer.LastToken(), strings.Join(names, ", "))
	}
	return fmt.Errorf("httpretry: %s is %s; must be an object with any of %s", s.Name, formatValue(data), strings.Join(names, ", "))
}

// formatValue returns value on one line for an error message, truncated to 80 characters.
func formatValue(value jsontext.Value) string {
	value = value.Clone()
	_ = value.Compact() // invalid JSON is left unchanged
	return fmt.Sprintf("%.80s", value)
}
