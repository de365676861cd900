package configfile

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// OffText is how a file spells a disabled setting.
const OffText = "Off"

const (
	off = -1 // httpretry.Off

	maxExactFloat = 1 << 53 // a float64 represents every integer below this
)

// ambiguousInteger matches a leading zero, which is octal in YAML 1.1, and
// three decimals, which are thousands in many locales.
var ambiguousInteger = regexp.MustCompile(`^[+-]?0[0-9_]|\.[0-9]{3}$`)

// IsOff reports whether value is Off or -1. It accepts every spelling of false,
// because a YAML 1.1 parser converts Off to false before the value arrives.
func IsOff(value jsontext.Value) bool {
	text := extractText(value)
	enabled, ok := parseBool(text)
	return ok && !enabled || text == strconv.Itoa(off)
}

// IsNull reports whether value is null.
func IsNull(value jsontext.Value) bool { return value.Kind() == jsontext.KindNull }

// encodeValue returns value in a form that JSON can represent and Decode accepts.
func encodeValue(value any, allowsOff bool) any {
	switch value := value.(type) {
	case time.Duration:
		if allowsOff && value == off {
			return OffText
		}
		return value.String()
	case float64:
		if math.IsInf(value, 0) || math.IsNaN(value) {
			return fmt.Sprint(value)
		}
	}
	return value
}

// parseValue converts value to the type of prototype. Its error states the valid form.
func parseValue(value jsontext.Value, prototype any) (any, error) {
	text := extractText(value)
	switch prototype.(type) {
	case bool:
		enabled, ok := parseBool(text)
		return enabled, requireForm(ok, "true or false")
	case string:
		_, isBool := parseBool(text) // "off" is meant to disable the setting
		return text, requireForm(value.Kind() == jsontext.KindString && !isBool, `a string that is not a boolean, or "" for none`)
	case int:
		number, ok := parseInteger[int](text)
		return number, requireForm(ok, "an integer such as 3")
	case int64:
		number, ok := parseInteger[int64](text)
		return number, requireForm(ok, "an integer number of bytes such as 65536")
	case float64:
		number, err := strconv.ParseFloat(text, 64)
		return number, requireForm(err == nil, "a number such as 0.1")
	case time.Duration:
		return parseDuration(text)
	case []int:
		numbers, ok := parseIntegerList(value)
		return numbers, requireForm(ok, "a list of integers such as [408, 409]")
	}
	return nil, fmt.Errorf("type %T cannot be set in a file", prototype)
}

func requireForm(ok bool, form string) error {
	if ok {
		return nil
	}
	return errors.New("must be " + form)
}

// extractText returns the content of a string, or the source of any other value.
// Quotes are not significant, because templates often add them.
func extractText(value jsontext.Value) string {
	if text, err := jsontext.AppendUnquote(nil, value); err == nil {
		return string(text)
	}
	return string(value)
}

// parseBool accepts the booleans of YAML 1.1, in any case.
func parseBool(text string) (enabled, ok bool) {
	switch strings.ToLower(text) {
	case "true", "yes", "y", "on":
		return true, true
	case "false", "no", "n", "off":
		return false, true
	}
	return false, false
}

// parseInteger also accepts an integer in floating-point notation, such as 408.0 or 1e6.
func parseInteger[T int | int64](text string) (T, bool) {
	if ambiguousInteger.MatchString(text) {
		return 0, false
	}
	number, err := strconv.ParseInt(text, 0, 64)
	if err != nil {
		float, err := strconv.ParseFloat(text, 64)
		if err != nil || float != math.Trunc(float) || math.Abs(float) >= maxExactFloat {
			return 0, false
		}
		number = int64(float)
	}
	return T(number), int64(T(number)) == number
}

// parseIntegerList treats a scalar as a list of one element.
func parseIntegerList(value jsontext.Value) ([]int, bool) {
	var elements []jsontext.Value
	if json.Unmarshal(value, &elements) != nil {
		elements = []jsontext.Value{value}
	}
	numbers := make([]int, len(elements))
	for i, element := range elements {
		var ok bool
		if numbers[i], ok = parseInteger[int](extractText(element)); !ok {
			return nil, false
		}
	}
	return numbers, true
}

// parseDuration rejects every number without a unit except 0.
func parseDuration(text string) (time.Duration, error) {
	duration, err := time.ParseDuration(text)
	if _, numberErr := strconv.ParseFloat(text, 64); err != nil && numberErr == nil {
		return 0, errors.New(`needs a unit, as in "30s" or "500ms"`)
	}
	return duration, requireForm(err == nil, `a duration such as "1h30m" or "500ms"`)
}
