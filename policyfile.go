package httpretry

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/httpretry/httpretry/internal/configfile"
)

var (
	policySchema = configfile.Schema[Policy]{
		Name: "Policy", OffFields: []string{"MaxBodyCopy"},
		Decoders: map[string]func([]byte, *Policy) error{"Budget": decodeBudget},
	}
	budgetSchema  = configfile.Schema[LocalBudget]{Name: "Policy.Budget"}
	breakerSchema = configfile.Schema[Breaker]{Name: "Breaker", OffFields: []string{"MaxWait"}}
)

// MarshalJSON writes the nonzero fields, with durations such as "1.5s". It
// writes a *[LocalBudget] as its settings, without its tokens, and [NoBudget] as
// "Off". It omits what only code can set: the functions, and any other [Budget].
func (p Policy) MarshalJSON() ([]byte, error) { return json.Marshal(encodePolicy(&p)) }

// MarshalYAML is MarshalJSON for the common YAML packages.
func (p Policy) MarshalYAML() (any, error) { return encodePolicy(&p), nil }

// UnmarshalJSON sets the fields that data names. A field that is absent or null
// keeps its value, and 0 selects its default. Names ignore case, underscores and
// hyphens: MaxWait, maxWait and max_wait are the same. A duration needs a unit,
// as in "1.5s", a size is a number of bytes, and [Off] is "Off".
//
// Budget is an object with the fields of [LocalBudget], or "Off" for [NoBudget].
// An existing *LocalBudget is never modified, because it may be in use: if data
// changes its settings, p gets a new one that other policies do not share. If p
// has any other implementation of [Budget], data must not set Budget.
//
// An unknown or duplicate name, or an invalid value, is an error and leaves p unchanged.
func (p *Policy) UnmarshalJSON(data []byte) error {
	decoded := *p
	if err := policySchema.Decode(data, &decoded); err != nil {
		return err
	}
	if err := decoded.validate(); err != nil {
		return err
	}
	*p = decoded
	return nil
}

// UnmarshalYAML is UnmarshalJSON for the common YAML packages.
func (p *Policy) UnmarshalYAML(unmarshal func(any) error) error {
	return configfile.DecodeYAML(unmarshal, p.UnmarshalJSON)
}

func encodePolicy(p *Policy) map[string]any {
	object := policySchema.Encode(p)
	if local, _ := p.Budget.(*LocalBudget); local != nil {
		object["Budget"] = budgetSchema.Encode(local)
	} else if p.Budget == NoBudget {
		object["Budget"] = configfile.OffText
	}
	return object
}

func decodeBudget(data []byte, p *Policy) error {
	current, isLocal := p.Budget.(*LocalBudget)
	if !isLocal && p.Budget != nil && p.Budget != NoBudget {
		return fmt.Errorf("httpretry: Policy.Budget is a %T, which a file cannot change; remove budget from the file", p.Budget)
	}
	if configfile.IsOff(data) {
		p.Budget = NoBudget
		return nil
	}
	decoded := &LocalBudget{}
	if current != nil {
		configfile.CopySettings(decoded, current)
	}
	if err := budgetSchema.Decode(data, decoded); err != nil {
		return err
	}
	if current == nil || !configfile.EqualSettings(decoded, current) {
		p.Budget = decoded
	}
	return nil
}

// MarshalJSON writes the nonzero settings, as [Policy.MarshalJSON] does. It
// writes [NoBreaker] as "Off".
func (b *Breaker) MarshalJSON() ([]byte, error) { return json.Marshal(encodeBreaker(b)) }

// MarshalYAML is MarshalJSON for the common YAML packages.
func (b *Breaker) MarshalYAML() (any, error) { return encodeBreaker(b), nil }

// UnmarshalJSON sets the fields that data names, by the rules of
// [Policy.UnmarshalJSON]. Call it before b's first use.
//
// Only code can select [NoBreaker], which is never modified: it accepts only
// "Off" and null, and every other Breaker rejects "Off".
func (b *Breaker) UnmarshalJSON(data []byte) error {
	switch isOff := configfile.IsOff(data); {
	case b == NoBreaker && (isOff || configfile.IsNull(data)):
		return nil
	case b == NoBreaker:
		return errors.New("httpretry: Breaker is NoBreaker, which a file cannot change; remove it from the file, or decode into a new Breaker")
	case isOff:
		return errors.New("httpretry: Breaker is Off in the file; must be an object, unless the program has set it to NoBreaker")
	}
	var decoded Breaker
	configfile.CopySettings(&decoded, b)
	if err := breakerSchema.Decode(data, &decoded); err != nil {
		return err
	}
	if err := decoded.validate(); err != nil {
		return err
	}
	if !configfile.EqualSettings(&decoded, b) { // reloading the same settings must not race with calls
		configfile.CopySettings(b, &decoded)
	}
	return nil
}

// UnmarshalYAML is UnmarshalJSON for the common YAML packages.
func (b *Breaker) UnmarshalYAML(unmarshal func(any) error) error {
	return configfile.DecodeYAML(unmarshal, b.UnmarshalJSON)
}

func encodeBreaker(b *Breaker) any {
	switch b {
	case nil:
		return nil
	case NoBreaker:
		return configfile.OffText
	}
	return breakerSchema.Encode(b)
}
