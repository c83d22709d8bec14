package disk

import (
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
)

// This drive is harsher than QEMU's: a read that fails leaves rubbish in all of
// its sectors, and a sector may go bad at any time.
func TestRetriesLeaveNoRubbishInASegmentThatArrived(t *testing.T) {
	const sector = 512
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 2000 {
		c := &chunk{}
		c.Bounced = true
		for at := random.Int64N(sector); len(c.parts) < 12; c.parts = append(c.parts, part{}) {
			c.Segments = append(c.Segments, dmaplan.Segment{Range: dmaplan.Range{FileOffset: at, Length: 1 + random.Int64N(2*sector)}})
			at += c.Segments[len(c.parts)].Length
		}
		sound, bad, tried := map[int64]bool{}, map[int64]bool{}, map[int]bool{}
		sectors := func(i int) (first, last int64) {
			s := c.Segments[i]
			return s.FileOffset / sector, (s.FileOffset + s.Length - 1) / sector
		}
		for i := 0; i < len(c.parts); i = c.nextAttempt(i) {
			first, last := sectors(i)
			c.op.Offset, c.op.Err, tried[i], bad[random.Int64N(80)] = first*sector, nil, true, true
			for s := first; s <= last; s++ {
				if bad[s] {
					c.op.Err = unix.EIO
				}
			}
			for s := first; s <= last; s++ {
				sound[s] = c.op.Err == nil
			}
		}
		for i, p := range c.parts {
			for s, last := sectors(i); s <= last; s++ {
				if !tried[i] || !p.hopeless && !sound[s] {
					t.Fatalf("round %d: segment %d counts as read, with rubbish in sector %d", round, i, s)
				}
			}
		}
	}
}
