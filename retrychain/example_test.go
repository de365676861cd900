package retrychain_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"

	"github.com/jarcoal/httpmock"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/retrychain"
)

func ExampleHandler() {
	failingService := httpmock.NewMockTransport()
	failingService.RegisterNoResponder(httpmock.NewStringResponder(500, ""))
	client := &http.Client{Transport: &httpretry.Transport{Base: failingService}}

	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		req, _ := http.NewRequestWithContext(r.Context(), http.MethodGet, "http://inventory.test", nil)
		if resp, err := client.Do(req); err == nil {
			defer resp.Body.Close()
			w.WriteHeader(resp.StatusCode)
		}
	})
	server := &http.Server{Handler: retrychain.Handler(mux)}

	recorder := httptest.NewRecorder()
	server.Handler.ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, "/", nil))
	fmt.Println(recorder.Code, recorder.Header())
	// Output: 500 map[X-Should-Retry:[false]]
}
