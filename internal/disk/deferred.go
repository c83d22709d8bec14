package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/memory"
)

// A deferred transfer is one in a stream whose range is not known until the stream
// reaches it. So it is cut into stages only then. The stream gets as many stages as
// the worst range could need, and in place of each one's copies, a kernel that
// takes them from a list.

// Hooks are a deferred transfer's calls to its owner, made while the stream is held.
type Hooks struct {
	Begin func() dmaplan.Range // nil if the range will not change
	End   func(*completion.Completion)
}

type deferral struct {
	Hooks
	launched *streamCall
	// told is set by whoever gives the owner the outcome: End, or Defer with an error.
	told atomic.Bool
	// lists alternate between stages. They are nil if there will be no copies.
	lists []gpu.CopyList
	room  int64 // how much of the buffer the range may come to use
	// lead is 1 if the first stage is empty: a write's copies are listed a gate early.
	lead int
}

// slabPatience bounds a deferred call's wait for slabs. Its caller may have a way that needs none.
const slabPatience = 10 * time.Second

var (
	errNoRoom   = errors.New("internal error: a deferred transfer needs more stages than its stream has")
	errPoolBusy = fmt.Errorf("other streams have held the pool's slabs for %v: %w", slabPatience, unix.EBUSY)
)

// Defer puts a transfer of at most q.Length bytes in q.Stream. Unless it fails, End is called once.
func (e *Engine) Defer(ctx context.Context, write bool, q Request, hooks Hooks) error {
	if q.Length == 0 || len(q.Extents) > 0 {
		return fmt.Errorf("%w: a deferred transfer needs a length, and takes no extents", fs.ErrInvalid)
	}
	b, err := e.NewBatch(BatchOptions{})
	if err != nil {
		return err
	}
	d := &deferral{Hooks: hooks}
	q.Order, q.deferral = InStream, d
	finish := func() (end completion.Completion) {
		defer b.Close()
		_, _ = b.Collect(context.Background(), true, 1, func(_ int, c *completion.Completion) { end = *c })
		return end
	}
	if err := b.Submit(ctx, write, 1, func(_ int, into *Request) { *into = q }); err != nil {
		finish()
		return err
	}
	if (d.launched == nil || d.launched.failure.Load() != nil) && !d.told.Swap(true) {
		return finish().Err
	}
	go func() {
		// If the stream has failed, End has not been called yet.
		end := finish()
		d.end(&end)
	}()
	return nil
}

// finish gives the owner the outcome of a call that has run.
func (s *streamCall) finish() {
	r := s.requests[0]
	if r.result.Err == nil && r.clipped {
		r.result.Err = io.EOF
	}
	s.deferral.end(&r.result)
}

func (d *deferral) end(result *completion.Completion) {
	if !d.told.Swap(true) {
		d.End(result)
	}
}

// reserveWorst borrows the slabs of a deferred call, and counts its stages.
func (q *streamQueue) reserveWorst(s *streamCall) error {
	r, d := s.requests[0], s.deferral
	g, site := r.group, r.group.backing.Site
	if g.planner.Best == dmaplan.Host || s.staysInPlace() {
		s.stages = make([]stage, 1)
		return nil
	}
	if err := g.backing.PrepareCopyLists(s.stream); err != nil {
		return err
	}
	if len(q.listSlab.slabs) == 0 {
		if err := q.borrowLists(site); err != nil {
			return err
		}
	}
	needed := map[*memory.Pool]int64{site.Staging: r.Length}
	if g.planner.Best == dmaplan.Direct {
		if needed = (map[*memory.Pool]int64{site.Relay: s.mostRelayed()}); s.write {
			needed[site.Staging] = min(r.Length, 2*g.file.grain(false))
		}
	}
	if err := q.reserve(s, needed); err != nil {
		return err
	}
	if d.lists = q.lists; s.write {
		d.lead = 1
	}
	further := 0
	for pool, bytes := range needed {
		// Steps fill their slabs, but for the first and the last. Between windows they can
		// be of any size, and then only two slabs in a row are sure to hold a slab's worth.
		slabs := int(dmaplan.Up(bytes, memory.SlabSize) / memory.SlabSize)
		if pool == site.Relay && len(g.planner.Windows) > 0 {
			slabs *= 2
		}
		if bytes > memory.SlabSize/2 {
			further += slabs / len(s.slabsOfStage(pool, 0))
		}
	}
	s.stages = make([]stage, d.lead+1+further)
	return nil
}

// staysInPlace reports whether the range is known to need no copies, unless the file shrinks.
func (s *streamCall) staysInPlace() bool {
	r := s.requests[0]
	return s.deferral.Begin == nil && (s.write || r.FileOffset+r.Length <= r.group.size) && !anyBounces(s.cut())
}

// mostRelayed bounds the bytes that may have to be relayed, and is above 0.
func (s *streamCall) mostRelayed() int64 {
	r := s.requests[0]
	if s.deferral.Begin != nil {
		return r.Length
	}
	bytes := max(r.File.block, r.File.unit()) // where the file ends
	for _, t := range s.cut() {
		if t.route == dmaplan.Relay {
			bytes += t.Length
		}
	}
	return min(bytes, r.Length)
}

func (q *streamQueue) borrowLists(site *memory.Site) error {
	q.listSlab.share = memory.Share{Pool: site.Staging, Hold: memory.Unmatched, Most: 1, ForStream: true}
	slab, _, err := q.listSlab.share.Carve(memory.SlabSize, nil)
	if slab == nil {
		return cmp.Or(err, errNoSlab)
	}
	q.listSlab.slabs = []*memory.Slab{slab}
	if q.lists, err = site.Device.NewCopyLists(slab.Address, memory.SlabSize, 2); err != nil {
		q.listSlab.release()
	}
	return err
}

// beforeStage runs when the stream has come far enough for a stage, and afterStage when its drives have done their part.
func (s *streamCall) beforeStage(i int) {
	if i == 0 {
		s.requests[0].result.Err = s.settle()
	}
	if s.write {
		s.list(i+1, math.MaxInt64)
	}
}

func (s *streamCall) afterStage(i int) {
	if !s.write {
		s.list(i, s.requests[0].FileOffset) // what has arrived
	}
}

// settle asks for the range, now that the stream has reached the call, and fills its stages.
func (s *streamCall) settle() error {
	r, d := s.requests[0], s.deferral
	if most := r.Length; d.Begin != nil {
		if r.Range = d.Begin(); r.Length > most {
			return fmt.Errorf("%w: a transfer that was deferred with %d bytes has grown to %d", fs.ErrInvalid, most, r.Length)
		} else if err := r.File.engine.check(&r.Request, s.write); err != nil {
			return err
		} else if r.BufferOffset+r.Length > d.room {
			return fmt.Errorf("%w: only %d bytes of the buffer were mapped when the transfer was deferred", fs.ErrInvalid, d.room)
		}
	}
	if !s.write {
		// A direct read across the end of the file would overwrite the rest of its sector.
		state, err := r.File.state()
		if err != nil {
			return err
		}
		left := max(state.size-r.FileOffset, 0)
		r.clipped, r.Length = left < r.Length, min(left, r.Length)
	}
	steps := s.cut()
	if d.lists == nil && anyBounces(steps) {
		return r.File.wrap("read", io.ErrUnexpectedEOF)
	}
	stages := s.arrange(steps)
	if len(stages) > len(s.stages)-d.lead {
		return errNoRoom
	}
	copy(s.stages[d.lead:], stages)
	return nil
}

// list gives a stage's kernel the copies for the steps' bytes, up to a place in the file.
func (s *streamCall) list(i int, until int64) {
	d := s.deferral
	if d.lists == nil || i >= len(s.stages) {
		return
	}
	var copies []gpu.Copy
	for j := range s.stages[i].steps {
		if t := &s.stages[i].steps[j]; t.pool != nil && t.FileOffset < until {
			copies = append(copies, t.copy(min(t.Length, until-t.FileOffset)))
		}
	}
	d.lists[i%2].Fill(s.first+uint64(i), copies)
}
