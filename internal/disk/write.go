package disk

import (
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/memory"
)

// To every other reader and writer, a write must look like pwrite(2). So it
// takes no lock of its own, reads nothing back and truncates nothing.
//
// The kernel orders cached writes against each other, but not against a direct
// write in the same folio of the page cache: writing that folio back would undo
// the direct one. So only whole grains go direct, and the ragged rest goes
// through the page cache. A grain is the largest folio that anybody could make,
// or in a private file, which only we can reach, one block: a cached write makes
// no folio larger than the blocks that it touches.
//
// The grain in which a file ends inside a block is ragged too. A direct write
// would show the new length while readers still had that block cached, with
// zeros after the old end.
//
// That leaves writes that overlap. On other files ours block, so that ext4 and
// XFS hold the file's lock against other programs' until they end. Among one
// File's own, claims keep the two kinds apart.

// largestFolio is what one page of page-table entries maps: 2 MiB on x86-64.
var largestFolio = int64(os.Getpagesize()) * int64(os.Getpagesize()/8)

const (
	// blockingWrite is the size of a write that blocks. It is large because ext4
	// runs those that allocate blocks one at a time.
	blockingWrite = 4 << 20
	// claimRetry is how often a write that overlaps another looks whether that has ended.
	claimRetry = time.Millisecond
)

// writeRules say how a group's writes are cut.
type writeRules struct {
	private  bool
	grain    int64
	directTo int64 // where the last direct chunk ended
	ending   span  // the grain in which the file ends, if that is ragged
}

// writeState is what only a write's chunk has.
type writeState struct {
	claimed bool
	appends bool // it ends past the end of the file
	filled  bool // its memory holds the bytes
}

// checkWrite refuses a write that could not be like pwrite's.
func (f *File) checkWrite(r dmaplan.Range) error {
	unit := f.unit()
	switch {
	case !f.writable:
		return unix.EBADF
	case f.appendOnly:
		return errAppendOnly
	case f.deviceSize >= 0 && r.Length > 0 && r.FileOffset+r.Length > f.deviceSize:
		return unix.ENOSPC
	case f.cached == nil && r.Length > 0 && (r.FileOffset|r.Length)%unit != 0:
		return fmt.Errorf("%w: %d bytes at offset %d are not whole sectors of %d, so they need the page cache; "+
			"but the descriptor has O_DIRECT, and this process may not open the file a second time", fs.ErrInvalid, r.Length, r.FileOffset, unit)
	}
	return nil
}

var errAppendOnly = fmt.Errorf("%w: the file is open with O_APPEND, and a transfer writes at an offset", fs.ErrInvalid)

// grain returns the least that a write sends direct.
func (f *File) grain(private bool) int64 {
	switch {
	case !f.mixes():
		return f.unit()
	case private:
		return f.block
	}
	return largestFolio
}

// prepareWrites sets the group's rules, and reserves room for its runs.
func (g *group) prepareWrites(requests []*request) error {
	f, w, limits := g.file, &g.writes, &g.planner.Limits
	if f.main.shared {
		// Its flags are still the caller's to change.
		if flags, err := unix.FcntlInt(uintptr(f.main.FD), unix.F_GETFL, 0); err == nil && flags&unix.O_APPEND != 0 {
			return errAppendOnly
		}
	}
	if w.private = f.draft.isPrivate(); !w.private {
		limits.MaxRequest, limits.MaxBounce = (blockingWrite+limits.MaxRequest-1)/limits.MaxRequest*limits.MaxRequest, memory.SlabSize
	}
	if w.grain, w.directTo = f.grain(w.private), -1; f.mixes() {
		if limits.OffsetAlign = f.block; !w.private && f.deviceSize < 0 && g.size%f.block != 0 {
			w.ending = span{dmaplan.Down(g.size, w.grain), dmaplan.Up(g.size, w.grain)}
		}
		g.unaligned.Limits.MaxRequest, g.unaligned.Limits.MaxBounce = limits.MaxRequest, limits.MaxBounce
	}

	size, reserved := g.size, int64(0)
	for _, r := range requests {
		if r.Length > 0 && r.runEnd != reserved {
			if err := g.reserve(span{r.FileOffset, r.runEnd}, size); err != nil {
				return err
			}
			reserved = r.runEnd
		}
	}
	return nil
}

// reserve lengthens a private file, of some size, before a run is written. Its
// chunks then need not wait for each other. Where that is not offered, they append.
func (g *group) reserve(run span, size int64) error {
	from := max(run.from, size)
	for g.writes.private && from < run.to {
		switch err := unix.Fallocate(g.file.main.FD, 0, from, run.to-from); err {
		case nil:
			g.size = max(g.size, run.to)
			return nil
		case unix.EOPNOTSUPP:
			return nil
		case unix.EINTR:
		default:
			return err
		}
	}
	return nil
}

// chooseWrite decides whether the chunk that starts with r is direct or cached,
// and returns its planner and where it must end at the latest.
func (c *chunk) chooseWrite(r *request) (planner *dmaplan.Planner, end int64) {
	w := &c.group.writes
	from, to := dmaplan.Up(r.FileOffset, w.grain), dmaplan.Down(r.runEnd, w.grain)
	if end = to; r.FileOffset < w.ending.to {
		end = min(to, w.ending.from)
	}
	if r.FileOffset < end && (r.FileOffset == from || r.FileOffset == w.directTo) {
		return &c.group.planner, end
	}
	if from == w.ending.from {
		from = w.ending.to
	}
	if c.cached = true; from < to {
		return &c.group.unaligned, from
	}
	return &c.group.unaligned, r.runEnd
}

// appends reports whether a range of the group lengthens its file.
func (g *group) appends(r dmaplan.Range) bool { return g.write && r.FileOffset+r.Length > g.size }

func (q *queue) plannedWrite(c *chunk) {
	if !c.cached {
		c.group.writes.directTo = c.FileOffset + c.Length
	}
	if c.appends = c.group.appends(c.extent()); c.appends {
		q.appends.join(c)
	}
}

// settleWrite comes before a write's chunk is settled.
func (q *queue) settleWrite(c *chunk) {
	if c.claimed {
		c.group.file.claims.release(c)
	}
	if !c.appends {
		return
	}
	q.appends.leave(c)
	if last := len(c.parts) - 1; c.parts[last].arrived < c.Segments[last].Length {
		c.group.growth.fail(c.FileOffset, c.parts[last].err)
	}
}

// claims are the grains that a file's writes are working on, in all queues.
type claims struct {
	mutex          sync.Mutex
	direct, cached []claim
}

type claim struct {
	span
	chunk *chunk
	batch *Batch
}

func (s *claims) lists(c *chunk) (own *[]claim, other []claim) {
	if c.cached {
		return &s.cached, s.direct
	}
	return &s.direct, s.cached
}

// claim reports whether a chunk may start, which it may not while a write of the
// other kind has one of its grains. The queue is then woken to ask again.
func (q *queue) claim(c *chunk) bool {
	s, grain := &c.group.file.claims, c.group.writes.grain
	if c.claimed || !c.group.file.mixes() {
		return true
	}
	wanted := span{dmaplan.Down(c.FileOffset, grain), dmaplan.Up(c.FileOffset+c.Length, grain)}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	own, other := s.lists(c)
	for _, held := range other {
		if held.from < wanted.to && wanted.from < held.to {
			time.AfterFunc(claimRetry, func() {
				held.batch.unpark()
				q.batch.wake()
			})
			return false
		}
	}
	*own, c.claimed = append(*own, claim{wanted, c, q.batch}), true
	return true
}

func (s *claims) release(c *chunk) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	own, _ := s.lists(c)
	i := slices.IndexFunc(*own, func(held claim) bool { return held.chunk == c })
	*own = slices.Delete(*own, i, i+1)
}
