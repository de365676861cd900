package idempotency

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/httpretry/httpretry/internal/header"
)

// IsIdempotent reports whether req matches no rule. The caller checks that its
// method is idempotent.
func IsIdempotent(req *http.Request) bool {
	switch req.Method {
	case "", http.MethodGet:
		return !getIndex.matches(req)
	case http.MethodPut:
		return !putIndex.matches(req)
	case http.MethodDelete:
		return !deleteIndex.matches(req)
	}
	return true
}

var getIndex, putIndex, deleteIndex = newRuleIndex(get), newRuleIndex(put), newRuleIndex(del)

// A ruleIndex holds the rules of one method. A table is nil if no rule is keyed
// by that part of the request, which is then not scanned.
type ruleIndex struct{ segments, headers, parameters *ruleTable }

// A ruleTable is a hash table of rules by name; see hashName.
type ruleTable [128]struct {
	lengthMask uint64 // the union of lengthBit over all names that entries can match
	entries    []tableEntry
}

type tableEntry struct {
	name  namePattern
	value matcher // nil for any value
	rule  *rule
}

func newRuleIndex(method methodSet) (index ruleIndex) {
	for i := range rules {
		switch r := &rules[i]; {
		case r.methods&method == 0:
		case r.segment != "":
			index.segments = index.segments.add(tableEntry{parseNamePattern(r.segment), nil, r})
		case r.header != "":
			index.headers = index.headers.add(tableEntry{parseNamePattern(r.header), r.value, r})
		default:
			index.parameters = index.parameters.add(tableEntry{parseNamePattern(r.query), r.value, r})
		}
	}
	return index
}

func (index *ruleIndex) matches(req *http.Request) bool {
	// This loop is all that a typical GET runs. It is faster than strings.SplitSeq.
	path, start := getPath(req.URL), 0
	for start < len(path) {
		end := start
		for end < len(path) && path[end] != '/' {
			end++
		}
		if segment := path[start:end]; index.segments.mayContain(segment) && index.segments.matches(req, segment, "") {
			return true
		}
		start = end + 1
	}
	return index.headers != nil && containsHeader(req.Header, index.headers.mayContain, func(name, value string) bool { return index.headers.matches(req, name, value) }) ||
		index.parameters != nil && containsParameter(req.URL.RawQuery, index.parameters.mayContain, func(name, value string) bool { return index.parameters.matches(req, name, value) })
}

// add returns the table with entry added. It allocates a nil table.
func (table *ruleTable) add(entry tableEntry) *ruleTable {
	table = cmp.Or(table, new(ruleTable))
	bucket := &table[hashName(entry.name.prefix)]
	bucket.entries = append(bucket.entries, entry)
	bit := lengthBit(entry.name.prefix + entry.name.suffix)
	if entry.name.hasWildcard {
		bit = ^(bit - 1) // and all greater lengths
	}
	bucket.lengthMask |= bit
	return table
}

// mayContain is a prefilter for matches, with no false negatives.
func (table *ruleTable) mayContain(name string) bool {
	return len(name) >= 2 && table[hashName(name)].lengthMask&lengthBit(name) != 0
}

// matches reports whether req matches a rule that is keyed by name and value.
func (table *ruleTable) matches(req *http.Request, name, value string) bool {
	entries := table[hashName(name)].entries
	for i := range entries {
		if e := &entries[i]; e.name.matches(name) && e.value.matches(value) && e.rule.matches(req) {
			return true
		}
	}
	return false
}

// hashName hashes the first two letters of name, case-insensitively, after any
// "X-" prefix. A rule's name must not have a wildcard among them.
func hashName(name string) byte {
	if len(name) > 3 && name[1] == '-' {
		return name[2]%32*3 + name[3]%32
	}
	return name[0]%32*3 + name[1]%32
}

func lengthBit(name string) uint64 { return 1 << min(uint(len(name)), 63) }

func (r *rule) matches(req *http.Request) bool {
	isTrue := func(c condition) bool { return c.matches(req) }
	// anyOf is first because it runs no regular expression.
	return (len(r.anyOf) == 0 || slices.ContainsFunc(r.anyOf, isTrue)) && isTrue(r.condition) && !slices.ContainsFunc(r.unless, isTrue)
}

func (c *condition) matches(req *http.Request) bool {
	path := strings.TrimRight(getPath(req.URL), "/")
	matchesValue := func(_, value string) bool { return c.value.matches(value) }
	return (c.segment == "" || containsSegment(path, parseNamePattern(c.segment))) &&
		(c.header == "" || containsHeader(req.Header, parseNamePattern(c.header).matches, matchesValue)) &&
		(c.query == "" || containsParameter(req.URL.RawQuery, parseNamePattern(c.query).matches, matchesValue)) &&
		c.host.matches(req.URL.Host) && c.path.matches(path)
}

func (m matcher) matches(text string) bool { return m == nil || m(text) }

// A namePattern is a name that is split at its wildcard, if it has one.
type namePattern struct {
	prefix, suffix string
	hasWildcard    bool
}

func parseNamePattern(name string) (p namePattern) {
	p.prefix, p.suffix, p.hasWildcard = strings.Cut(name, "*")
	return p
}

func (p namePattern) matches(name string) bool {
	start, end := len(p.prefix), len(name)-len(p.suffix)
	return (start == end || start < end && p.hasWildcard) && header.Equal(name[:start], p.prefix) && header.Equal(name[end:], p.suffix)
}

// getPath returns Opaque if it is set, because net/http then sends it instead of Path.
func getPath(u *url.URL) string {
	if u.Opaque != "" {
		return u.Opaque
	}
	return u.Path
}

func containsSegment(path string, name namePattern) bool {
	for segment := range strings.SplitSeq(path, "/") {
		if name.matches(segment) {
			return true
		}
	}
	return false
}

// containsHeader reports whether a header passes filter and then match.
func containsHeader(h http.Header, filter func(name string) bool, match func(name, value string) bool) bool {
	for name, values := range h {
		if filter(name) && match(name, strings.Join(values, ",")) {
			return true
		}
	}
	return false
}

// containsParameter reports whether a query parameter passes filter and then
// match. Unescaping allocates, so a value is unescaped only after filter.
func containsParameter(rawQuery string, filter func(name string) bool, match func(name, value string) bool) bool {
	for pair := range strings.SplitSeq(rawQuery, "&") {
		name, value, _ := strings.Cut(pair, "=")
		if name = unescapeQuery(name); filter(name) && match(name, unescapeQuery(value)) {
			return true
		}
	}
	return false
}

// unescapeQuery returns text unchanged if it has an invalid escape.
func unescapeQuery(text string) string {
	if !strings.Contains(text, "%") {
		return text
	}
	unescaped, _ := url.QueryUnescape(text)
	return cmp.Or(unescaped, text)
}
