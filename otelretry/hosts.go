package otelretry

import (
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
)

const (
	maxHosts   = 100
	otherValue = "_OTHER"
)

// methods are the values of http.request.method. The last stands for any other method.
var methods = [...]string{"GET", "POST", "PUT", "DELETE", "HEAD", "PATCH", "OPTIONS", "QUERY", "CONNECT", "TRACE", otherValue}

func getMethodIndex(method string) int {
	if index := slices.Index(methods[:], method); index >= 0 {
		return index
	}
	return len(methods) - 1
}

// A host holds precomputed attributes, so that a measurement with no others does not allocate.
type host struct {
	serverAttrs []attribute.KeyValue
	options     [len(methods)][]metric.RecordOption
}

var otherHost = newHost(otherValue)

func newHost(hostPort string) *host {
	u := url.URL{Host: hostPort}
	h := &host{serverAttrs: []attribute.KeyValue{semconv.ServerAddress(u.Hostname())}}
	if port, err := strconv.Atoi(u.Port()); err == nil {
		h.serverAttrs = append(h.serverAttrs, semconv.ServerPort(port))
	}
	for index, method := range methods {
		h.options[index] = []metric.RecordOption{metric.WithAttributes(h.buildCallAttrs(method)...)}
	}
	return h
}

// buildCallAttrs returns server.address, server.port and http.request.method in a new slice.
func (h *host) buildCallAttrs(method string) []attribute.KeyValue {
	return slices.Concat(h.serverAttrs, []attribute.KeyValue{semconv.HTTPRequestMethodKey.String(methods[getMethodIndex(method)])})
}

// getCallOptions returns the attributes of buildCallAttrs as shared options.
func (h *host) getCallOptions(method string) []metric.RecordOption {
	return h.options[getMethodIndex(method)]
}

// A hostTable is a copy-on-write map of at most maxHosts hosts. Its zero value is empty.
type hostTable struct {
	snapshot atomic.Pointer[map[string]*host]
}

// getOrAdd returns the entry for hostPort, or otherHost if it is absent and the table is full.
func (t *hostTable) getOrAdd(hostPort string) *host {
	for {
		var hosts map[string]*host
		snapshot := t.snapshot.Load()
		if snapshot != nil {
			hosts = *snapshot
		}
		if h := hosts[hostPort]; h != nil {
			return h
		}
		if len(hosts) == maxHosts {
			return otherHost
		}
		key := strings.Clone(hostPort) // hostPort may share memory with the whole URL
		updated := map[string]*host{key: newHost(key)}
		maps.Copy(updated, hosts)
		t.snapshot.CompareAndSwap(snapshot, &updated)
	}
}
