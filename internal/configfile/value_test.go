package configfile_test

import (
	"fmt"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDecodeAcceptsUnambiguousValues(t *testing.T) {
	for _, c := range []struct {
		field    string
		expected any
		values   []string
	}{
		{"Enabled", true, []string{`true`, `"true"`, `"Yes"`, `"y"`, `"ON"`}},
		{"Enabled", false, []string{`false`, `"False"`, `"no"`, `"N"`, `"Off"`}},
		{"Header", "Idempotency-Key", []string{`"Idempotency-Key"`}},
		{"Header", "", []string{`""`}},
		{"Count", 1000, []string{`1000`, `"1000"`, `1000.0`, `1e3`, `"1_000"`, `"+1000"`, `"0x3e8"`}},
		{"Count", 0, []string{`0`, `0.0`}},
		{"Size", int64(1 << 20), []string{`1048576`, `1.048576e+06`}},
		{"Size", int64(-1), []string{`-1`, `"-1"`, `"Off"`, `"off"`, `false`}},
		{"Ratio", 0.125, []string{`0.125`, `"0.125"`, `".125"`, `125e-3`}},
		{"MaxWait", 90 * time.Second, []string{`"1m30s"`, `"1.5m"`, `"90000ms"`}},
		{"MaxWait", time.Duration(0), []string{`0`, `"0"`, `"0s"`}},
		{"Idle", time.Duration(-1), []string{`"Off"`, `false`, `-1`, `"-1ns"`}},
		{"Statuses", []int{408}, []string{`[408]`, `[408.0]`, `["408"]`, `408`, `"408"`}},
		{"Statuses", []int{408, 409}, []string{`[ 408 , 409 ]`}},
		{"Statuses", []int{}, []string{`[]`}},
	} {
		for _, value := range c.values {
			shared := []int{500, 501}
			actual := &settings{Enabled: c.expected == false, Header: "Old", Count: 7, MaxWait: 7, Statuses: shared}
			require.NoError(t, schema.Decode(fmt.Appendf(nil, `{%q: %s }`, c.field, value), actual))
			assert.Equal(t, c.expected, reflect.ValueOf(actual).Elem().FieldByName(c.field).Interface(), "%s: %s", c.field, value)
			assert.Equal(t, []int{500, 501}, shared)
		}
	}
}

func TestDecodeErrorNamesFieldValueAndForm(t *testing.T) {
	for _, c := range []struct {
		field, form string
		values      []string
	}{
		{"Enabled", `must be true or false`, []string{`1`, `0`, `""`, `"null"`, `"enabled"`, `[true]`}},
		{"Header", `must be a string that is not a boolean, or "" for none`, []string{`false`, `"off"`, `"yes"`, `1`, `["Key"]`, `{}`}},
		{"Count", `must be an integer such as 3`, []string{
			`2.5`, `""`, `"many"`, `"Off"`, `false`, `"010"`, `"-010"`, `1.000`, `"1,000"`, `"3s"`, `[3]`, `"NaN"`, `"Inf"`,
			`1e30`, `9223372036854775808`, `9007199254740993.0`,
		}},
		{"Size", `must be an integer number of bytes such as 65536, or Off`, []string{`"64KB"`, `"64 KiB"`, `"1M"`, `true`, `""`}},
		{"Ratio", `must be a number such as 0.1`, []string{`"10%"`, `"0,1"`, `""`, `false`, `1e999`}},
		{"MaxWait", `needs a unit, as in "30s" or "500ms"`, []string{`30`, `0.5`, `"30"`, `7200000`, `30000000000`, `1e9`, `-1`}},
		{"MaxWait", `must be a duration such as "1h30m" or "500ms"`, []string{`""`, `"1d"`, `"30 s"`, `"1:30"`, `"PT30S"`, `"Off"`, `false`, `"9999999h"`, `{}`}},
		{"Idle", `needs a unit, as in "30s" or "500ms", or Off`, []string{`30`}},
		{"Statuses", `must be a list of integers such as [408, 409]`, []string{`[408.5]`, `[408,null]`, `["5xx"]`, `"408, 409"`, `[[408]]`, `""`, `false`, `{}`}},
	} {
		for _, value := range c.values {
			err := schema.Decode(fmt.Appendf(nil, `{%q:%s}`, c.field, value), new(settings))
			assert.EqualError(t, err, fmt.Sprintf("httpretry: Settings.%s is %s; %s", c.field, value, c.form))
		}
	}
}
