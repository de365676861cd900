package connhealth

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/httpretry/httpretry/internal/ttlmap"
)

// fallbackDelay is the shortest delay between connection attempts that RFC 8305 recommends.
const fallbackDelay = 100 * time.Millisecond

var (
	errSkipped = fmt.Errorf("httpretry: address skipped: %w", syscall.EHOSTUNREACH)
	seed       = maphash.MakeSeed()
)

// A Dialer skips, for a minute, the addresses passed to AvoidAddress. If no other address
// connects within fallbackDelay, a concurrent fallback dial tries the addresses that the
// first dial has not. It only filters addresses, so [net.Dialer] still resolves the name
// and runs Happy Eyeballs.
type Dialer struct {
	Net     net.Dialer
	avoided ttlmap.Map[atomic.Bool]
}

// AvoidAddress ejects addr, an IP address with a port. It is a no-op on a nil Dialer.
func (d *Dialer) AvoidAddress(addr string) {
	if d != nil && addr != "" {
		d.avoided.Touch(maphash.String(seed, addr), 0).Store(true)
	}
}

// DialContext dials name. If every other address fails, it clears the ejections, so that
// attempts rotate through all the addresses of name.
func (d *Dialer) DialContext(ctx context.Context, network, name string) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var attempted, skipped sync.Map // keyed by address; the values of skipped are the flags in d.avoided
	var winner atomic.Pointer[net.Conn]
	dial := func(skipAvoided bool) error {
		dialer := d.Net
		dialer.Control = func(_, addr string, _ syscall.RawConn) error {
			if isAvoided := d.avoided.Get(maphash.String(seed, addr)); skipAvoided && isAvoided != nil && isAvoided.Load() {
				skipped.Store(addr, isAvoided)
				return errSkipped
			}
			_, isAttempted := attempted.LoadOrStore(addr, true)
			if isAttempted {
				return errSkipped
			}
			return nil
		}
		conn, err := dialer.DialContext(ctx, network, name)
		if err != nil {
			return err
		}
		defer cancel() // cancel the other dial
		won := winner.CompareAndSwap(nil, &conn)
		if !won {
			return conn.Close()
		}
		return nil
	}

	dialFallback := sync.OnceValue(func() error { return dial(false) })
	timer := time.AfterFunc(fallbackDelay, func() { _ = dialFallback() })
	err := dial(true)
	needsFallback := !timer.Stop()
	if err != nil {
		for _, isAvoided := range skipped.Range {
			isAvoided.(*atomic.Bool).Store(false)
			needsFallback = true
		}
	}
	if err != nil && needsFallback {
		fallbackErr := dialFallback()
		if errors.Is(err, errSkipped) {
			err = fallbackErr
		}
	}
	if conn := winner.Load(); conn != nil {
		return *conn, nil
	}
	return nil, err
}
