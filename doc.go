// Package httpretry provides an [http.RoundTripper] that retries, with exponential
// backoff and full jitter, Retry-After, a retry budget and a circuit breaker:
//
//	client := &http.Client{Transport: &httpretry.Transport{}}
//
// Create one [Transport] and reuse it, because it holds the state of the budget
// and the breaker.
//
// A call is one request with all of its attempts. By default it gets 4 attempts,
// but it can wait for 20s in an outage, and for 2 minutes under a rate limit.
// A [Policy] changes those limits, and each [Event] reports a step. A [Budget] limits
// wasted retries to about 10% of a destination's traffic, and a [Breaker] blocks
// calls to a destination where every attempt fails.
//
// # Retryable outcomes
//
// A 429, most 5xx statuses (see [Policy.AlsoRetry]), and network errors that are
// known to be transient: a refused or lost connection, a timeout, a DNS failure
// other than "no such host", a reset stream, a proxy that cannot reach the host.
// An unknown error is not retried. On a status of 400 or more, X-Should-Retry and
// Stripe-Should-Retry override the status. See [RetryAfter] for server-requested delays.
//
// # Idempotency
//
// These requests are idempotent: GET, HEAD, OPTIONS, TRACE, QUERY, PROPFIND, REPORT,
// SEARCH, PUT and DELETE, apart from known exceptions such as a conditional PUT; and
// any request with an Idempotency-Key header. Any other request is retried only with
// proof that the server did not process it: it was not sent, its stream was refused,
// or the response is a 429 or has X-Should-Retry: true. A 503 is not proof.
//
// A request that is already a retry of an outer layer gets one attempt. It is
// recognized by the attempt header, or by the retry header of Envoy, gRPC, or an
// AWS, Google, OpenAI or Anthropic SDK.
//
// Concurrent calls are unordered, as in net/http, and retries make them overlap for
// longer. If a later write must win, send it after the earlier one has returned.
//
// # Body replay
//
// A retry sends the same bytes as the first attempt, or is not sent. It uses the first
// of these that applies:
//
//  1. A buffer or string given to [http.NewRequest] is sent again from memory.
//  2. A regular [os.File] is rewound, unless its size or modification time has changed.
//  3. Request.GetBody returns a new body.
//  4. An [io.Seeker] is rewound to its initial offset.
//  5. A copy of up to [Policy.MaxBodyCopy] bytes is replayed.
//
// The result of 3 or 4 is first compared with a checksum of the original, which reads
// the body an additional time. Any other body is retried only if nothing was read from it.
//
// # Testing
//
// The package leaves no goroutine running and uses only package time's clock, so
// inside [testing/synctest.Test] no wait takes real time. Outside it, set
// [Policy.MaxAttempts], a [Policy.Backoff] that returns 0, and [NoBudget].
package httpretry
