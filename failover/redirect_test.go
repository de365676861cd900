package failover_test

import (
	"fmt"
	"net/http"
	"net/http/cookiejar"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/failover"
	"github.com/httpretry/httpretry/internal/testutil"
)

func redirectTo(location string) testutil.RoundTripFunc {
	return testutil.Delay(time.Millisecond, testutil.Respond(http.StatusTemporaryRedirect, "Location", location))
}

func TestLeaderFailureCausesNoRedirectLoop(t *testing.T) {
	for _, leader := range []string{"a", "c"} {
		for _, c := range []struct {
			method, fault string
			callCount     int
		}{{"GET", "503", 1}, {"POST", "refused", 1}, {"GET", "503", 100}, {"POST", "refused", 100}} {
			testutil.RunSynctest(t, fmt.Sprint(leader, c), func(t *testing.T) {
				follower := redirectTo("http://" + leader + "/key")
				tr, hosts := newReplicas(t, follower, follower, follower)
				hosts[leader].SetSteps(faults[c.fault])
				time.AfterFunc(time.Second, func() { hosts[leader].SetSteps(healthy) })
				client := testutil.RoundTripFunc((&http.Client{Transport: tr}).Do)
				results := testutil.RunAtInterval(c.callCount, 20*time.Millisecond, func(int) testutil.Result {
					return testutil.Do(client, testutil.NewRequest(t.Context(), c.method, "http://a/key", strings.NewReader("value")))
				})
				assert.Equal(t, c.callCount, testutil.CountIf(results, testutil.IsSuccess))
				assert.Less(t, hosts[leader].RequestCount(), 10+2*c.callCount)
			})
		}
	}
	testutil.RunSynctest(t, "a new leader is elected", func(t *testing.T) {
		tr, hosts := newReplicas(t, faults["refused"], redirectTo("http://a/"), redirectTo("http://a/"))
		time.AfterFunc(3*time.Second, func() {
			hosts["b"].SetSteps(redirectTo("http://c/"))
			hosts["c"].SetSteps(healthy)
		})
		r := testutil.Get(t.Context(), testutil.RoundTripFunc((&http.Client{Transport: tr}).Do), "http://a/")
		assert.Equal(t, 200, r.Status)
		assert.Less(t, r.Elapsed, 8*time.Second)
	})
	testutil.RunSynctest(t, "the caller gets the leader's response", func(t *testing.T) {
		tr, hosts := newReplicas(t, faults["503"], redirectTo("http://a/"), redirectTo("http://a/"))
		tr.Policy.MaxAttempts = 3
		r := testutil.Get(t.Context(), testutil.RoundTripFunc((&http.Client{Transport: tr}).Do), "http://a/")
		assert.Equal(t, []any{503, "Service Unavailable", 1}, []any{r.Status, r.Body, hosts["a"].RequestCount()})
	})
	testutil.RunSynctest(t, "a 303 after a POST is not a retry", func(t *testing.T) {
		tr, hosts := newReplicas(t, faults["refused"], testutil.Respond(303, "Location", "http://a/"), healthy)
		assert.Equal(t, 303, sendPost(t, tr, "http://a/").Status)
		assert.Zero(t, hosts["c"].RequestCount())
	})
}

func TestSelfRedirectKeepsCredentials(t *testing.T) {
	for _, c := range []struct {
		location, expectedURL string
		expectCredentials     bool
	}{
		{"http://b/next?page=2", "http://b/next?page=2", true},
		{"HTTP://B:80/next", "http://b/next", true},
		{"//b/next", "http://b/next", true},
		{"https://b/next", "https://b/next", true},
		{"/next", "http://b/next", true},
		{"http://b//other/next", "http://b//other/next", true},
		{"http://other/next", "http://other/next", false},
		{"//other/next", "http://other/next", false},
		{"http://b@other/next", "http://other/next", false},
		{"http://b:8080/next", "http://b:8080/next", false},
		{"http://b.other/next", "http://b.other/next", false},
	} {
		testutil.RunSynctest(t, c.location, func(t *testing.T) {
			var received *http.Request
			base := testutil.RoundTripFunc(func(req *http.Request) (resp *http.Response, err error) {
				switch {
				case req.URL.Host == "a":
					return nil, testutil.ErrRefused
				case req.URL.Path == "/":
					time.Sleep(time.Minute) // a becomes due for a probe
					resp, err = testutil.Respond(302, "Location", c.location, "Set-Cookie", "session=jar-secret")(req)
				default:
					received = req
					resp, err = healthy(req)
				}
				resp.Request = req
				return resp, err
			})
			jar, err := cookiejar.New(nil)
			require.NoError(t, err)
			client := &http.Client{Jar: jar, Transport: &httpretry.Transport{Base: &failover.Transport{Base: base, Hosts: []string{"a", "b"}}}}
			req := testutil.NewRequest(t.Context(), "GET", "http://a/", nil, "Authorization", "Bearer header-secret", "Cookie", "user=cookie-secret")
			r := testutil.DoWithEvents(testutil.RoundTripFunc(client.Do), req)
			require.Equal(t, []int{200, 1}, []int{r.Status, r.StopEvent().Attempt})
			assert.Equal(t, c.expectedURL, received.URL.Scheme+"://"+received.URL.Host+received.URL.RequestURI())
			for _, secret := range []string{"header-secret", "cookie-secret", "jar-secret"} {
				assert.Equal(t, c.expectCredentials, strings.Contains(fmt.Sprint(received.Header), secret), secret)
			}
		})
	}
	testutil.RunSynctest(t, "a Location is not rewritten to an unlisted port", func(t *testing.T) {
		base := testutil.NewScriptedTransport(t, faults["refused"], testutil.Respond(302, "Location", "http://b:443/"))
		tr := &httpretry.Transport{Base: &failover.Transport{Base: base, Hosts: []string{"a:443", "b:443"}}}
		assert.Equal(t, "http://b:443/", testutil.Get(t.Context(), tr, "https://a/").Header.Get("Location"))
	})
}
