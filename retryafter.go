package httpretry

import (
	"cmp"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/httpretry/httpretry/internal/backoff"
	"github.com/httpretry/httpretry/internal/header"
)

// A delayHeader is a response header that specifies a retry delay.
type delayHeader struct {
	name  string // a * stands for the name of a limit, such as "Tokens"
	parse func(value string, now time.Time) time.Duration

	// remainingName is set if the value is a quota's reset time. It names the
	// header that has the remaining quota.
	remainingName string
	resetKind     resetKind
}

// A resetKind is the meaning of a quota's reset time.
type resetKind uint8

const (
	// windowEnd is binding: no quota is available sooner.
	windowEnd resetKind = iota
	// bucketFull is an upper bound: a token bucket has tokens before it is full.
	bucketFull
	// windowEndOrBucketFull depends on the server, so it is an upper bound too.
	windowEndOrBucketFull
)

// maxUpperBoundDelay is the longest upper bound that is used as a delay. It covers
// a per-minute window and its rounding, and leaves queued calls about half of the
// default RateLimitWait. Above it, the ordinary backoff probes for available quota.
const maxUpperBoundDelay = 65 * time.Second

// maxUpperBound returns the longest upper bound that a call with policy p waits for.
// There is no limit with MaxAttempts, which probes would exhaust before a window ends.
func (p *Policy) maxUpperBound() time.Duration {
	if p.MaxAttempts > 0 {
		return backoff.NoTimeout
	}
	return maxUpperBoundDelay
}

// rateLimitHeader is the IETF draft's header, which has both the remaining quota and its reset time.
const rateLimitHeader = "RateLimit"

// delayHeaders are in order of precedence.
var delayHeaders = [...]delayHeader{
	{name: "Retry-After-Ms", parse: parseMillis},      // Azure, OpenAI
	{name: "X-Ms-Retry-After-Ms", parse: parseMillis}, // Azure
	{name: "X-Amz-Retry-After", parse: parseMillis},   // AWS
	{name: "Retry-After", parse: parseDelay},          // RFC 9110

	{name: rateLimitHeader, remainingName: rateLimitHeader},                                      // Cloudflare
	{name: "X-RateLimit-Reset-After", parse: parseDelay, remainingName: "X-RateLimit-Remaining"}, // Discord
	{name: "X-RateLimit-Reset", parse: parseDelay, remainingName: "X-RateLimit-Remaining"},       // GitHub, Jira
	{name: "X-Rate-Limit-Reset", parse: parseDelay, remainingName: "X-Rate-Limit-Remaining"},
	{name: "RateLimit-Reset", parse: parseDelay, remainingName: "RateLimit-Remaining", resetKind: windowEndOrBucketFull}, // GitLab; Hetzner Cloud

	{name: "X-RateLimit-Reset-*", parse: parseDelay, remainingName: "X-RateLimit-Remaining-*", resetKind: bucketFull}, // OpenAI
	{name: "Anthropic-RateLimit-*-Reset", parse: parseDelay, remainingName: "Anthropic-RateLimit-*-Remaining", resetKind: bucketFull},
}

// RetryAfter returns the retry delay that resp requests, as a [Transport]
// parses it: from Retry-After, its millisecond variants, or the rate-limit
// headers of a 429. It returns 0 if those headers are absent or invalid.
//
// RateLimit-Reset, and the reset headers of OpenAI and Anthropic, can be the time
// until a token bucket is full. They are ignored if they exceed 65s, although a call
// with [Policy.MaxAttempts] waits for any that fits its limits.
func RetryAfter(resp *http.Response) time.Duration {
	return retryAfter(resp.Header, resp.StatusCode == http.StatusTooManyRequests, maxUpperBoundDelay)
}

// retryAfter returns the delay that a failed response requests, or 0. Quota headers
// appear on every response, so they apply only if isThrottled. An upper bound is
// ignored if it exceeds maxUpperBound.
func retryAfter(h http.Header, isThrottled bool, maxUpperBound time.Duration) time.Duration {
	for _, format := range delayHeaders {
		if format.remainingName != "" && !isThrottled {
			break
		}
		if delay := format.parseMaxDelay(h, true); format.accepts(delay, maxUpperBound) {
			return delay
		}
	}
	return 0
}

// parseQuotaResetDelay returns the time until a quota resets, if a successful
// response reports it as exhausted, and otherwise 0.
func parseQuotaResetDelay(h http.Header, maxUpperBound time.Duration) time.Duration {
	for _, format := range delayHeaders {
		if format.remainingName == "" || format.resetKind == bucketFull {
			continue
		}
		if delay := format.parseMaxDelay(h, false); format.accepts(delay, maxUpperBound) {
			age, _ := parseNumber(header.Get(h, "Age")) // a cached response has stale headers
			return max(0, delay-convertSeconds(age))
		}
	}
	return 0
}

// accepts reports whether delay, parsed in this format, is to be waited for.
func (f *delayHeader) accepts(delay, maxUpperBound time.Duration) bool {
	return delay > 0 && (f.resetKind == windowEnd || delay <= maxUpperBound)
}

// parseMaxDelay returns the longest delay that h specifies in this format. isThrottled
// implies that some quota is exhausted, even if h does not identify it.
func (f *delayHeader) parseMaxDelay(h http.Header, isThrottled bool) (delay time.Duration) {
	prefix, suffix, hasWildcard := strings.Cut(f.name, "*")
	for name, lines := range h {
		rest, hasPrefix := header.CutPrefix(name, prefix)
		limitName, hasSuffix := header.CutSuffix(rest, suffix)
		if !hasPrefix || !hasSuffix || hasWildcard != (limitName != "") {
			continue
		}
		if f.name == rateLimitHeader {
			for _, line := range lines {
				delay = max(delay, parseRateLimit(line))
			}
			continue
		}
		var delays []time.Duration
		for _, item := range splitItems(lines) {
			delays = append(delays, f.parse(item, getServerTime(h)))
		}
		if f.remainingName != "" {
			delays = filterExhausted(delays, h, strings.Replace(f.remainingName, "*", limitName, 1), isThrottled && !hasWildcard)
		}
		delay = slices.Max(append(delays, delay))
	}
	return delay
}

// filterExhausted returns the reset delays of the exhausted quotas. A server with
// several quotas lists their resets, remaining counts and limits in the same order.
func filterExhausted(resets []time.Duration, h http.Header, remainingName string, isThrottled bool) (exhausted []time.Duration) {
	remaining := splitItems(header.Values(h, remainingName))
	limits := splitItems(header.Values(h, strings.Replace(remainingName, "Remaining", "Limit", 1)))
	if len(resets) > 0 && len(remaining) != len(resets) { // the lists cannot be paired, so use the lower bound
		if slices.ContainsFunc(remaining, isZero) || isThrottled && len(remaining) == 0 {
			return []time.Duration{slices.Min(resets)}
		}
		return nil
	}
	for i, reset := range resets {
		unlimited := len(limits) == len(resets) && isZero(limits[i])
		if isZero(remaining[i]) && !unlimited {
			exhausted = append(exhausted, reset)
		}
	}
	return exhausted
}

// isZero reports whether count is a valid number less than 1.
func isZero(count string) bool {
	count, _, _ = strings.Cut(count, ";") // Docker Hub: "76;w=21600"
	n, ok := parseNumber(count)
	return ok && n < 1
}

// splitItems splits header lines at commas. It drops items without a digit,
// such as a date's weekday, which servers often get wrong.
func splitItems(lines []string) (result []string) {
	for item := range strings.SplitSeq(strings.Join(lines, ","), ",") {
		if strings.ContainsAny(item, "0123456789") {
			result = append(result, strings.TrimSpace(item))
		}
	}
	return result
}

// getServerTime returns the Date header, which cancels clock skew, or else the local time.
func getServerTime(h http.Header) time.Time {
	date := header.Get(h, "Date")
	if sent, ok := parseDate(strings.TrimSpace(date[strings.IndexByte(date, ',')+1:])); ok {
		return sent
	}
	return time.Now()
}

// parseRateLimit returns the longest reset delay of an exhausted quota in
// `name;a=0;w=30, …`, or in the draft's older `"name";r=0;t=30, …` and
// `limit=10, remaining=0, reset=30`.
func parseRateLimit(line string) (delay time.Duration) {
	var unquoted strings.Builder // a quoted name can contain any separator
	for i, part := range strings.Split(strings.NewReplacer(`\\`, "", `\"`, "").Replace(line), `"`) {
		if i%2 == 0 {
			unquoted.WriteString(part)
		}
	}
	line = strings.ToLower(unquoted.String())
	if strings.Contains(line, "reset=") {
		line = strings.ReplaceAll(line, ",", ";")
	}
	for limit := range strings.SplitSeq(line, ",") {
		var isExhausted bool
		var resetSeconds, windowSeconds string
		for parameter := range strings.SplitSeq(limit, ";") {
			switch name, value, _ := strings.Cut(strings.TrimSpace(parameter), "="); name {
			case "a", "r", "remaining":
				isExhausted = isZero(value)
			case "t", "reset":
				resetSeconds = value
			case "w":
				windowSeconds = value
			}
		}
		if isExhausted {
			seconds, _ := parseNumber(cmp.Or(resetSeconds, windowSeconds))
			delay = max(delay, convertSeconds(seconds))
		}
	}
	return delay
}

func parseMillis(s string, _ time.Time) time.Duration {
	n, _ := parseNumber(strings.TrimSuffix(s, "ms"))
	return convertSeconds(n / 1000)
}

// parseDelay parses a date, a duration such as 6m0s, seconds, Unix seconds or Unix milliseconds.
func parseDelay(s string, now time.Time) time.Duration {
	n, ok := parseNumber(strings.TrimSuffix(s, "s"))
	if !ok {
		if date, ok := parseDate(s); ok {
			return date.Sub(now)
		}
		delay, _ := time.ParseDuration(s)
		return convertSeconds(delay.Seconds())
	}
	unix := float64(now.Unix())
	// 1e9 is in 2001; the clock of testing/synctest starts before that.
	minTimestamp := max(9e8, min(1e9, unix-86400))
	switch {
	case n < minTimestamp:
		return convertSeconds(n)
	case n < minTimestamp*1000:
		n *= 1000
	}
	return convertSeconds((n-unix*1000)/1000) - time.Duration(now.Nanosecond())
}

// parseNumber parses plain decimals only: no sign, exponent, hex, NaN or Inf.
func parseNumber(s string) (float64, bool) {
	if s == "" || strings.Trim(s, "0123456789.") != "" {
		return 0, false
	}
	n, err := strconv.ParseFloat(s, 64)
	return n, err == nil || math.IsInf(n, 1)
}

func convertSeconds(s float64) time.Duration {
	const century = 100 * 365 * 86400 // exceeds any wait limit, and cannot overflow
	return time.Duration(math.Round(max(0, min(s, century)) * float64(time.Second)))
}

// parseDate parses a date without its "Weekday, " prefix.
func parseDate(s string) (time.Time, bool) {
	if len(s) < len("2-Jan-06 15:04:05") {
		return time.Time{}, false
	}
	s = strings.TrimSuffix(strings.TrimSuffix(s, " GMT"), " UTC")
	for _, layout := range [...]string{
		"2 Jan 2006 15:04:05", "2 Jan 2006 15:04:05 -0700", "2-Jan-06 15:04:05", "2-Jan-06 15:04:05 -0700",
		time.ANSIC, time.RFC3339, "2006-01-02T15:04Z07:00",
	} {
		if date, err := time.Parse(layout, s); err == nil {
			return date, true
		}
	}
	return time.Time{}, false
}
