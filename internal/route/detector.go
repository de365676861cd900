package route

import "sync/atomic"

const (
	supportUnknown int32 = iota
	unsupported
	supported
)

// A Detector learns whether a Base selects hosts. Passing a [Selection] allocates,
// so first attempts stop doing it once Base has ignored one.
type Detector struct{ support atomic.Int32 }

// IsUnsupported reports whether Base is known to ignore selections.
func (d *Detector) IsUnsupported() bool { return d.support.Load() == unsupported }

// Observe records whether Base used selection, which may be nil.
func (d *Detector) Observe(selection *Selection) {
	switch {
	case selection == nil:
	case selection.Supported:
		d.support.Store(supported)
	default:
		d.support.CompareAndSwap(supportUnknown, unsupported)
	}
}
