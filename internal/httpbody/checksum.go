package httpbody

import (
	"errors"
	"fmt"
	"hash/maphash"
)

// headSize is the length of the prefix that has a checksum of its own. A
// rewound body's head is verified in memory and sent from there.
const headSize = 64 << 10

// ErrBodyChanged reports that a rewound request body differs from the original.
var ErrBodyChanged = errors.New("httpretry: the request body changed after GetBody or Seek")

var checksumSeed = maphash.MakeSeed()

// A fingerprint identifies the longest prefix of a body that has been read.
type fingerprint struct {
	length   int64
	sum      uint64
	headSum  uint64 // valid if length >= headSize
	complete bool   // the body ends at length
}

// A checksum is the running hash of one pass over a body.
type checksum struct {
	hash   maphash.Hash
	offset int64
}

// update adds the result of a Read to c. It compares c with expected at headSize
// and at expected.length, and extends expected with any bytes beyond that.
func (c *checksum) update(expected *fingerprint, p []byte, eof bool) error {
	if c.offset == 0 {
		c.hash.SetSeed(checksumSeed)
	}
	for len(p) > 0 {
		n := int64(len(p))
		for _, checkpoint := range [...]int64{headSize, expected.length} {
			if c.offset < checkpoint {
				n = min(n, checkpoint-c.offset)
			}
		}
		_, _ = c.hash.Write(p[:n])
		c.offset, p = c.offset+n, p[n:]
		switch sum := c.hash.Sum64(); {
		case c.offset > expected.length && expected.complete:
			return fmt.Errorf("%w: expected %d bytes, got more", ErrBodyChanged, expected.length)
		case c.offset > expected.length:
			expected.length, expected.sum = c.offset, sum
			if c.offset == headSize {
				expected.headSum = sum
			}
		case c.offset == expected.length && sum != expected.sum, c.offset == headSize && sum != expected.headSum:
			return fmt.Errorf("%w: checksum mismatch in the first %d bytes", ErrBodyChanged, c.offset)
		}
	}
	if eof && c.offset < expected.length {
		return fmt.Errorf("%w: expected at least %d bytes, got %d", ErrBodyChanged, expected.length, c.offset)
	}
	expected.complete = expected.complete || eof
	return nil
}
