package httpbody

import (
	"bytes"
	"io"
	"net/http"
	"reflect"
	"strings"
)

// A Snapshot is the unread content of an in-memory body. It shares the body's
// memory. A retry sends it in place of the result of Request.GetBody, which is
// stale if the caller has replaced or partly read Request.Body.
type Snapshot struct {
	bytes   bytes.Reader
	strings strings.Reader
	getBody func() (io.ReadCloser, error) // set if Request.Body was exhausted
}

// Capture records the content of req.Body, which must be a result of io.NopCloser,
// without allocating. It reports false if that does not wrap an in-memory reader.
func (s *Snapshot) Capture(req *http.Request) bool {
	switch r := reflect.ValueOf(req.Body).Field(0).Interface().(type) {
	case *bytes.Reader:
		s.bytes = *r
	case *bytes.Buffer:
		s.bytes.Reset(r.Bytes())
	case *strings.Reader:
		s.strings = *r
	default:
		return false
	}
	// The body of a reused request is exhausted, and net/http falls back to GetBody.
	if req.ContentLength > 0 && s.bytes.Len()+s.strings.Len() == 0 {
		s.getBody = req.GetBody
	}
	return true
}

// GetBody returns an independent reader of the content.
func (s Snapshot) GetBody() (io.ReadCloser, error) {
	switch {
	case s.getBody != nil:
		return s.getBody()
	case s.strings.Len() > 0:
		return io.NopCloser(&s.strings), nil
	}
	return io.NopCloser(&s.bytes), nil
}
