// Package httpbody replays a request body for each attempt, and buffers a
// response body while a call waits.
//
// A [ReplayableBody] gives each attempt a revocable reader. It rewinds a plain
// file with Seek, and any other body with GetBody, Seek or a replay buffer, in
// that order of preference. A rewind that runs the caller's code is verified
// against a running checksum of the bytes that earlier attempts read.
//
// Invariants:
//   - A rewound body that fails verification is not sent. If a body changes
//     after verification, Read fails before it returns the last of the bytes
//     that an earlier attempt read, so the request is never completed.
//   - The caller's body is never read concurrently, or rewound during a Read.
//   - A first attempt reads nothing ahead, so a duplex stream is not delayed.
//   - Memory is bounded by the replay buffer's limit or by headSize (64 KiB).
//   - A truncated response body ends with an error, never with io.EOF.
package httpbody

import (
	"io"
	"net/http"
	"time"
)

// StallTimeout limits how long a body that makes no progress can delay a call.
const StallTimeout = time.Second

// maxPreallocation limits the memory that a declared ContentLength reserves before any byte is read.
const maxPreallocation = 256 << 10

// HasContent reports whether body is neither nil nor http.NoBody.
func HasContent(body io.ReadCloser) bool { return body != nil && body != http.NoBody }

// Close closes body, which may be nil, and ignores the error.
func Close(body io.Closer) {
	if body != nil {
		_ = body.Close()
	}
}
