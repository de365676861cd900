// Command prometheus retries a request to an in-process flaky server, and exports
// the metrics for Prometheus. It prints one scrape and exits, or serves the
// metrics on the -listen address:
//
//	go run ./examples/prometheus -listen 127.0.0.1:9464
package main

import (
	"bufio"
	"flag"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/otelretry"
)

func main() {
	listen := flag.String("listen", "", "address on which to serve the metrics")
	flag.Parse()
	if err := run(*listen); err != nil {
		log.Fatal(err)
	}
}

func run(listen string) error {
	exporter, err := prometheus.New(prometheus.WithoutScopeInfo())
	if err != nil {
		return err
	}
	provider := metric.NewMeterProvider(metric.WithReader(exporter))

	hook, err := otelretry.New(provider)
	if err != nil {
		return err
	}
	client := &http.Client{Transport: &httpretry.Transport{OnEvent: hook}}

	flaky := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Retry-Attempt") != "2" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer flaky.Close()
	resp, err := client.Get(flaky.URL)
	if err != nil {
		return err
	}
	defer resp.Body.Close()

	if listen != "" {
		return http.ListenAndServe(listen, promhttp.Handler())
	}
	return scrapeOnce()
}

func scrapeOnce() error {
	metrics := httptest.NewServer(promhttp.Handler())
	defer metrics.Close()
	resp, err := http.Get(metrics.URL)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	lines := bufio.NewScanner(resp.Body)
	for lines.Scan() {
		if strings.HasPrefix(lines.Text(), "httpretry_") {
			fmt.Println(lines.Text())
		}
	}
	return lines.Err()
}
