package attempt

import (
	"context"
	"net/http"
	"time"

	"github.com/httpretry/httpretry/internal/httpbody"
)

// A Race runs an attempt and its hedge on separate goroutines, and returns them in order
// of completion. The hedge's token is also acquired on another goroutine, so a slow remote
// budget never delays a response.
type Race struct {
	cancelAcquire context.CancelFunc
	timer         *time.Timer
	closed        chan struct{}
	results       chan raceResult
	inFlight      map[int]context.CancelCauseFunc // by attempt index
}

// A raceResult is a completed attempt. The zero value signals that the hedge is due.
type raceResult struct {
	attempt    *Attempt
	index      int
	panicValue any
}

// NewRace returns a Race whose hedge is due after delay, if acquireToken then succeeds.
// refundToken is called if the Race is closed before that token is used.
func NewRace(ctx context.Context, delay time.Duration, acquireToken func(context.Context) bool, refundToken func()) *Race {
	ctx, cancel := context.WithCancel(ctx)
	r := &Race{cancelAcquire: cancel, closed: make(chan struct{}), results: make(chan raceResult), inFlight: map[int]context.CancelCauseFunc{}}
	r.timer = time.AfterFunc(delay, func() {
		acquired := acquireToken(ctx)
		if acquired {
			r.deliver(raceResult{}, refundToken)
		}
	})
	return r
}

// Start sends a. index is 0 for the first attempt and 1 for the hedge.
func (r *Race) Start(index int, a Attempt, base http.RoundTripper) {
	ctx, cancel := context.WithCancelCause(a.Req.Context())
	r.inFlight[index] = cancel
	a.Req = a.Req.Clone(ctx) // Base may modify the header while the other request is built
	go func() {
		defer func() {
			panicValue := recover()
			(&cancelingBody{cancel: cancel}).wrap(a.Resp)
			r.deliver(raceResult{&a, index, panicValue}, func() { httpbody.Discard(a.Resp) })
		}()
		a.Send(base)
	}()
}

// deliver passes result to Next, or calls discard if the Race is closed first.
func (r *Race) deliver(result raceResult, discard func()) {
	select {
	case r.results <- result:
	case <-r.closed:
		discard()
	}
}

// IsRunning reports whether an attempt is in flight.
func (r *Race) IsRunning() bool { return len(r.inFlight) > 0 }

// Next returns the next attempt to complete and its index, or nil when the hedge is due.
func (r *Race) Next() (*Attempt, int) {
	result := <-r.results
	if result.attempt != nil {
		delete(r.inFlight, result.index)
		r.timer.Stop() // do not hedge while the caller reads this response
	}
	if result.panicValue != nil {
		panic(result.panicValue) // on the caller's goroutine, as without hedging
	}
	return result.attempt, result.index
}

// Close cancels the attempts in flight. Each closes its own response.
func (r *Race) Close() {
	r.timer.Stop()
	r.cancelAcquire()
	close(r.closed)
	causes := [2]error{errHedgeWon, context.Canceled} // errHedgeWon tells Base that the first attempt's host was slow
	for index, cancel := range r.inFlight {
		cancel(causes[index])
	}
}
