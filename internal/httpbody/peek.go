package httpbody

import (
	"context"
	"io"
	"net/http"
)

// MaxPeekSize is the number of bytes of a response body that Peek exposes.
const MaxPeekSize = 64 << 10

// Peek returns a copy of resp whose body yields up to MaxPeekSize bytes of
// resp.Body without consuming them. Buffering starts at the copy's first Read.
func Peek(ctx context.Context, resp *http.Response) *http.Response {
	if resp == nil {
		return nil
	}
	view := *resp
	view.Body = &peekReader{ctx: ctx, resp: resp}
	return &view
}

type peekReader struct {
	ctx    context.Context
	resp   *http.Response
	offset int
}

func (p *peekReader) Read(b []byte) (int, error) {
	body := startBuffering(p.ctx, p.resp, MaxPeekSize)
	for more := body != nil; body != nil; more = body.waitForBuffer(body.startedAt.Add(StallTimeout), body.progress) {
		body.mu.Lock()
		prefix, err := body.buf[:min(len(body.buf), MaxPeekSize)], body.err
		body.mu.Unlock()
		if p.offset < len(prefix) {
			n := copy(b, prefix[p.offset:])
			p.offset += n
			return n, nil
		}
		if err != nil {
			return 0, err
		}
		if !more {
			break
		}
	}
	return 0, io.EOF
}

func (*peekReader) Close() error { return nil }
