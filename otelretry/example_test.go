package otelretry_test

import (
	"net/http"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/otelretry"
)

func ExampleNewTransport() {
	transport := &httpretry.Transport{}
	client := &http.Client{Transport: otelretry.NewTransport(transport)}
	defer client.CloseIdleConnections()
}
