package waitqueue

import (
	"container/heap"
	"time"
)

// A Waiter describes one blocked call.
type Waiter struct {
	StartedAt time.Time // its priority: the earliest is released first
	Deadline  time.Time // when the wait times out

	// The call is not eligible before BackoffEnd, so that a permanently failing call
	// cannot be every probe. RetryAfterEnd must not be after BackoffEnd.
	BackoffEnd, RetryAfterEnd time.Time
	UrgentAt                  time.Time     // see Queue.ReleaseUrgent
	MaxProbeInterval          time.Duration // if > 0, the call probes this long after the previous release at the latest
	HasCustomBackoff          bool          // if it is the only waiter, the call is released at BackoffEnd
	Deferrable                bool          // the call permits Queue.DeferProbe, until deferralMargin before Deadline

	Done, Cancel <-chan struct{} // closing either cancels the wait; either may be nil
}

// A Result is how a wait ended.
type Result uint8

// The results. Only the owner of a Queue returns Bypassed and Full.
const (
	Bypassed Result = iota // admitted without a token
	Released               // admitted with a token, or as a probe
	TimedOut
	Canceled
	Full
)

// Await blocks until released is closed, w.Deadline passes or w is canceled. released may be nil.
func (w *Waiter) Await(released <-chan struct{}) Result {
	timer := time.NewTimer(time.Until(w.Deadline))
	defer timer.Stop()
	select {
	case <-released:
		return Released
	case <-timer.C:
		return TimedOut
	case <-w.Done:
	case <-w.Cancel:
	}
	return Canceled
}

type entry struct {
	Waiter
	released chan struct{}

	owner    *entryHeap // nil after removal
	index    int
	key      time.Time
	sequence uint64 // breaks ties between equal keys
}

func (e *entry) enqueue(h *entryHeap, key time.Time) {
	e.owner, e.key = h, key
	heap.Push(h, e)
}

func (e *entry) dequeue() {
	if e.owner != nil {
		heap.Remove(e.owner, e.index)
		e.owner = nil
	}
}

func (e *entry) release() {
	e.dequeue()
	close(e.released)
}

// An entryHeap is a [heap.Interface] with the earliest key first.
type entryHeap []*entry

func (h entryHeap) Len() int { return len(h) }

func (h entryHeap) Less(i, j int) bool {
	order := h[i].key.Compare(h[j].key)
	return order < 0 || order == 0 && h[i].sequence < h[j].sequence
}

func (h entryHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *entryHeap) Push(e any) {
	e.(*entry).index = len(*h)
	*h = append(*h, e.(*entry))
}

func (h *entryHeap) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return e
}
