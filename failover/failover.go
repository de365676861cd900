// Package failover routes the attempts of an [httpretry.Transport] to
// replicas that have no load balancer:
//
//	replicas := &failover.Transport{Hosts: []string{"a", "b", "c"}}
//	client := &http.Client{Transport: &httpretry.Transport{Base: replicas}}
//
// The algorithm is priority-ordered selection with passive health checks and
// outlier ejection. It sends each attempt exactly once, so the Transport above
// it alone decides whether a request is retried.
package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/neterr"
	"github.com/httpretry/httpretry/internal/route"
)

// Transport selects one of Hosts for each request that names any of them. Other
// requests are not changed. It is safe for concurrent use, and must not be copied
// or changed after first use.
//
// A new call goes to the first host that is not ejected. After a host fails, a retry or
// a hedge goes at once to a healthy host that its call has not tried. If there is none, a retry goes
// to the host that is most likely to succeed, usually the last one that did. It is
// then subject to the backoff, that host's Retry-After, the budget and the breaker.
// A resumed download returns to the host that served its start.
//
// A host fails with an error, a timeout, a 429 or a 5xx other than 501. One failure
// ejects it, or two if it is reachable and has succeeded in the last 10s. Unless the
// connection failed, it is ejected only for requests like those that failed, and
// only until any request succeeds there. The ejection lasts as long as the host has
// been failing, from 1s to 5 minutes, or for its Retry-After. Then one request
// probes it, and a success ends the ejection. A request that could not be retried is a
// probe only if the host was unreachable, or 10 minutes later. While every host has failed
// repeatedly, each is probed up to once a second.
//
// A redirect goes to its target. One to a failing host is retried like a failure of
// that host. If a host redirects to itself, the Location names the request's host
// instead, so that [http.Client] keeps the credentials and cookies.
type Transport struct {
	// Base sends each request. Nil means [http.DefaultTransport].
	Base http.RoundTripper

	// Hosts are in order of preference, each as in a URL: "db1" or "db1:9200".
	// They share the request's scheme. The Host header follows the URL, unless
	// the caller has set another, or the request is signed.
	Hosts []string

	once sync.Once
	err  error // from the validation of Hosts
	pool *route.Pool
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	t.once.Do(t.initialize)
	if t.err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, t.err
	}
	selection := route.FromContext(req.Context())
	if selection != nil {
		selection.Supported, selection.Router, selection.RouterBase = true, t, t.getBase()
	}
	if t.findHostIndex(req.URL) < 0 {
		return t.getBase().RoundTrip(req)
	}

	index, sentAt := t.pool.Select(req, selection, t.findHostIndex(getRedirectTarget(req))), time.Now()
	sent := withHost(req, t.Hosts[index])
	resp, err := t.getBase().RoundTrip(sent)
	t.recordResult(index, req, sentAt, resp, err)
	if location := parseRedirect(sent, resp); err == nil && location != nil {
		switch target := t.findHostIndex(location); {
		case target == index:
			t.rewriteSelfRedirect(resp, location, req, sent)
		case target >= 0 && selection != nil && isSameRequest(req, resp.StatusCode, location):
			selection.RedirectsToFailingHost = t.pool.IsFailing(target, req, selection)
		}
	}
	return resp, err
}

func (t *Transport) recordResult(index int, req *http.Request, sentAt time.Time, resp *http.Response, err error) {
	switch {
	case err != nil && isCanceled(req.Context()): // a cancellation does not indicate the host's health
	case err != nil:
		fault := neterr.Classify(err)
		t.pool.RecordFailure(index, req, route.Failure{
			Unreachable: fault.Unprocessed, TimedOut: fault.Cause == neterr.Timeout || req.Context().Err() != nil, Latency: time.Since(sentAt),
		})
	case resp != nil && isFailureStatus(resp.StatusCode):
		t.pool.RecordFailure(index, req, route.Failure{
			Throttled: resp.StatusCode == http.StatusTooManyRequests, RetryAfter: httpretry.RetryAfter(resp), Latency: time.Since(sentAt),
		})
	default:
		t.pool.RecordSuccess(index, sentAt)
	}
}

// CloseIdleConnections closes the idle connections of Base, if Base supports that.
func (t *Transport) CloseIdleConnections() {
	(&http.Client{Transport: t.Base}).CloseIdleConnections()
}

func (t *Transport) getBase() http.RoundTripper {
	if t.Base == nil {
		return http.DefaultTransport
	}
	return t.Base
}

func (t *Transport) initialize() {
	t.pool = route.NewPool(t.Hosts)
	for i, host := range t.Hosts {
		if host == "" || strings.ContainsAny(host, "/@?# ") {
			t.err = fmt.Errorf(`failover: Transport.Hosts[%d] must be "host" or "host:port"`, i)
		}
	}
}

// findHostIndex returns the index of u's host in Hosts, or -1.
func (t *Transport) findHostIndex(u *url.URL) int {
	if u == nil {
		return -1
	}
	port := ":80"
	if u.Scheme == "https" {
		port = ":443"
	}
	name := strings.TrimSuffix(u.Host, port)
	return slices.IndexFunc(t.Hosts, func(host string) bool { return strings.EqualFold(strings.TrimSuffix(host, port), name) })
}

// withHost returns req with host in its URL.
func withHost(req *http.Request, host string) *http.Request {
	if req.URL.Host == host {
		return req
	}
	out, to := *req, *req.URL
	out.URL, to.Host = &to, host
	out.Host = cmp.Or(req.Host, req.URL.Host)
	if out.Host == req.URL.Host && !isHostSigned(req) {
		out.Host = host
	}
	return &out
}

// isCanceled reports whether ctx was canceled for a reason other than a timeout.
func isCanceled(ctx context.Context) bool {
	return errors.Is(ctx.Err(), context.Canceled) && !errors.Is(context.Cause(ctx), context.DeadlineExceeded)
}

func isFailureStatus(status int) bool {
	return status == http.StatusTooManyRequests || status >= 500 && status != http.StatusNotImplemented
}
