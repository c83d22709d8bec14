package disk

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/internal/sys"
)

const (
	// stageSlabs is the most of one pool that a stage uses.
	stageSlabs = 16
	// slabRetry is how often a submission asks again for slabs, which nobody queues for.
	slabRetry     = time.Millisecond
	maxGrowthWait = 50 * time.Millisecond
)

var errNoSlab = errors.New("no slab")

var tinyRelay = route.Reasonf(route.CodeBARFull, "the relay pool is too small to lend to a stream")

// step is a part of a request in a stream that takes one way.
type step struct {
	request *request
	dmaplan.Range
	route dmaplan.Route
	cause dmaplan.Cause
	pool  *memory.Pool // nil if it goes in place

	// What the drive moves may reach past the range, to whole sectors.
	moved   span
	address uintptr // of moved.from
	inSlab  uintptr // where copies find the range
	end     completion.Completion
}

// anyBounces reports whether a step needs a slab. It copies none, since they may be running.
func anyBounces(steps []step) bool {
	for i := range steps {
		if steps[i].pool != nil {
			return true
		}
	}
	return false
}

// stage is the steps that run at one gate.
type stage struct{ steps []step }

type copyRun struct {
	direction gpu.Direction
	copies    []gpu.Copy
}

// cut divides the call's requests into steps, in order.
func (s *streamCall) cut() (steps []step) {
	var planned dmaplan.Request
	var run span
	var last int // the first request after the run
	for i, r := range s.requests {
		g := r.group
		if i >= last {
			run, last = s.runFrom(i)
		}
		if g.planner.Best == dmaplan.Host {
			steps = append(steps, step{
				request: r, Range: r.Range, route: dmaplan.Host,
				moved: span{r.FileOffset, r.FileOffset + r.Length}, address: g.buffer.Pointer + uintptr(r.BufferOffset),
			})
			continue
		}
		peer, peerToPeer := g.planner, g.peerToPeerPart(run)
		peer.Limits.MaxRequest, peer.Limits.MaxBounce = math.MaxInt32, memory.SlabSize
		if g.write && g.file.mixes() {
			peer.Limits.OffsetAlign = g.file.block
		}
		for rest := r.Range; rest.Length > 0; rest = rest.After(steps[len(steps)-1].Length) {
			at := rest.FileOffset
			// Cut like this, a write's whole grains stay whole.
			next := step{request: r, Range: rest, route: dmaplan.Staged, cause: dmaplan.NoWindow}
			next.Length = min(rest.Length, dmaplan.Up(at+1, memory.SlabSize)-at)
			if at < peerToPeer.from {
				next.Length = min(next.Length, peerToPeer.from-at)
			}
			if next.moved = (span{at, at + next.Length}); at >= peerToPeer.from && at < peerToPeer.to {
				next.Length = min(rest.Length, peerToPeer.to-at)
				planned.Reset()
				next.Length = peer.Add(&planned, next.Range, 0)
				next.route, next.cause, next.address = planned.Route, planned.Segments[0].Cause, planned.Segments[0].Address
				next.moved = span{planned.FileOffset, planned.FileOffset + planned.Length}
			}
			if next.route != dmaplan.Direct {
				next.pool = g.backing.Site.PoolFor(next.route)
			}
			steps = append(steps, next)
		}
	}
	return steps
}

// runFrom returns the range of a request and of the neighbours that follow it at
// whole blocks, and the first request after those.
func (s *streamCall) runFrom(i int) (run span, next int) {
	first := s.requests[i]
	run = span{first.FileOffset, first.FileOffset + first.Length}
	for next = i + 1; next < len(s.requests) && s.requests[next].group == first.group && s.requests[next].FileOffset == run.to &&
		run.to%max(first.File.block, 1) == 0; next++ {
		run.to += s.requests[next].Length
	}
	return run, next
}

// peerToPeerPart returns the part of a run that is not staged, which may be empty.
func (g *group) peerToPeerPart(run span) span {
	grain := int64(1)
	if g.write {
		grain = g.file.grain(g.file.draft.isPrivate())
	}
	if part := (span{dmaplan.Up(run.from, grain), dmaplan.Down(run.to, grain)}); g.planner.Best == dmaplan.Direct && part.from < part.to {
		return part
	}
	return span{}
}

// slabSet is what a stream holds of one pool. It may hold it for as long as a
// kernel runs, like a message whose other half never comes.
type slabSet struct {
	share memory.Share
	slabs []*memory.Slab
}

// widen borrows slabs for a call that bounces so many bytes. It gives a pool that is
// growing about as long as the bytes will take, which few slabs would make longer.
func (set *slabSet) widen(bytes int64) error {
	until := completion.Now() + min(time.Duration(bytes/4), maxGrowthWait)
	for wanted := 2 * int(min(dmaplan.Up(bytes, memory.SlabSize)/memory.SlabSize, stageSlabs)); len(set.slabs) < wanted; {
		slab, _, err := set.share.Carve(memory.SlabSize, nil)
		switch {
		case slab != nil:
			set.slabs = append(set.slabs, slab)
		case len(set.slabs) == 0:
			return cmp.Or(err, errNoSlab)
		case completion.Now()+slabRetry > until || !set.share.Pool.Growing():
			return nil
		default:
			time.Sleep(slabRetry)
		}
	}
	return nil
}

func (set *slabSet) release() {
	for _, slab := range set.slabs {
		set.share.Release(slab)
	}
	set.slabs = set.slabs[:0]
}

// prepare borrows a call's slabs and makes its stages.
func (q *streamQueue) prepare(s *streamCall, steps []step) error {
	if s.deferral != nil {
		return q.reserveWorst(s)
	}
	needed := map[*memory.Pool]int64{}
	for i := range steps {
		if t := &steps[i]; t.pool != nil {
			needed[t.pool] += dmaplan.Up(t.moved.to, t.alignment()) - dmaplan.Down(t.moved.from, t.alignment())
		}
	}
	if err := q.reserve(s, needed); err != nil {
		return err
	}
	s.stages = s.arrange(steps)
	return nil
}

// reserve gives a call slabs for so many bytes of each pool, or as many as can be had.
func (q *streamQueue) reserve(s *streamCall, needed map[*memory.Pool]int64) error {
	s.overlapped, s.slabs = true, map[*memory.Pool][]*memory.Slab{}
	for pool, bytes := range needed {
		if q.slabs[pool] == nil {
			q.slabs[pool] = &slabSet{share: memory.Share{Pool: pool, Hold: memory.Unmatched, Most: 2 * stageSlabs, ForStream: true}}
		}
		if err := q.slabs[pool].widen(bytes); err != nil {
			return err
		}
		s.slabs[pool] = q.slabs[pool].slabs
		s.overlapped = s.overlapped && len(s.slabs[pool]) > 1
	}
	return nil
}

// arrange gives the steps their room in slabs, and so divides them into stages.
func (s *streamCall) arrange(steps []step) []stage {
	stages := []stage{{}}
	used, first := map[*memory.Pool]int64{}, 0
	for i := range steps {
		t := &steps[i]
		if t.pool == nil {
			continue
		}
		at := t.roomFrom(used[t.pool])
		if at/memory.SlabSize >= int64(len(s.slabsOfStage(t.pool, 0))) {
			stages[len(stages)-1].steps, first = steps[first:i], i
			stages, at = append(stages, stage{}), t.roomFrom(0)
			clear(used)
		}
		used[t.pool] = at + t.moved.to - t.moved.from
		slab, offset := s.slabsOfStage(t.pool, len(stages)-1)[at/memory.SlabSize], uintptr(at%memory.SlabSize)
		t.address, t.inSlab = slab.Address+offset, slab.Pointer+offset+uintptr(t.FileOffset-t.moved.from)
	}
	stages[len(stages)-1].steps = steps[first:]
	return stages
}

// slabsOfStage returns those of a pool that a stage may use.
func (s *streamCall) slabsOfStage(pool *memory.Pool, stage int) []*memory.Slab {
	if half := len(s.slabs[pool]) / 2; s.overlapped {
		return s.slabs[pool][stage%2*half:][:half]
	}
	return s.slabs[pool]
}

// alignment is that in which a step's places in the file and in memory must agree.
func (t *step) alignment() int64 { return max(t.request.File.block, 1) }

// roomFrom returns the first place for the step, within one slab, at or after an offset in a row of them.
func (t *step) roomFrom(offset int64) int64 {
	skew := t.moved.from % t.alignment()
	if t.route == dmaplan.Relay {
		return nextRoom(dmaplan.Up(offset, t.alignment()), 0, t.moved.to-t.moved.from)
	}
	return nextRoom(dmaplan.Up(offset-skew, t.alignment())+skew, skew, t.moved.to-t.moved.from)
}

func nextRoom(at, skew, length int64) int64 {
	if at%memory.SlabSize+length > memory.SlabSize {
		return dmaplan.Up(at, memory.SlabSize) + skew
	}
	return at
}

// copy returns the one that moves the step's first bytes between its slab and the buffer.
func (t *step) copy(length int64) gpu.Copy {
	c := gpu.Copy{To: t.request.Buffer.Pointer + uintptr(t.BufferOffset), From: t.inSlab, Length: length}
	if t.request.write {
		c.To, c.From = c.From, c.To
	}
	return c
}

// copies returns the stage's, in runs that share a direction.
func (st *stage) copies() (runs []copyRun) {
	for i := range st.steps {
		if t := &st.steps[i]; t.pool != nil {
			if direction := memory.CopyDirection(t.route, t.request.write); len(runs) == 0 || runs[len(runs)-1].direction != direction {
				runs = append(runs, copyRun{direction: direction})
			}
			runs[len(runs)-1].copies = append(runs[len(runs)-1].copies, t.copy(t.Length))
		}
	}
	return runs
}

// addressSpace names a buffer from [memory.Site.Addresses].
type addressSpace struct {
	site               *memory.Site
	inPlace, inherited bool
}

func (q *streamQueue) addressesFor(t *step) *memory.Buffer {
	backing := t.request.group.backing
	key := addressSpace{backing.Site, len(backing.Windows) > 0 || t.pool != nil, t.request.Buffer.Inherited}
	if t.route == dmaplan.Staged {
		key.site = q.engine.Memory.Host
	}
	if q.addresses[key] == nil {
		q.addresses[key] = key.site.Addresses(key.inPlace)
		q.addresses[key].Inherited = key.inherited
	}
	return q.addresses[key]
}

// runStage moves the steps of requests that have not failed, and counts their bytes.
func (q *streamQueue) runStage(s *streamCall, st *stage) {
	if len(st.steps) == 0 {
		return
	}
	var steps []*step
	for i := range st.steps {
		if t := &st.steps[i]; t.request.result.Err == nil {
			if t.request.result.Err = s.checkGap(t); t.request.result.Err == nil {
				steps = append(steps, t)
			}
		}
	}
	_ = q.batch.submit(s.origin, s.write, len(steps), func(i int, into *Request) {
		t := steps[i]
		*into = Request{
			Range: dmaplan.Range{FileOffset: t.moved.from, BufferOffset: int64(t.address), Length: t.moved.to - t.moved.from},
			File:  t.request.File, Buffer: q.addressesFor(t), Tag: uint64(i), Order: Unordered, BypassCache: t.request.BypassCache, placed: true,
		}
	})
	for q.batch.Outstanding() > 0 {
		_, _ = q.batch.Collect(context.Background(), true, len(steps), func(_ int, c *completion.Completion) { steps[c.Tag].end = *c })
	}
	for _, t := range steps {
		if t.request.result.Err == nil && !t.count() && s.write {
			s.noteGap(t.request)
		}
	}
	for i := 0; !s.write && s.deferral == nil && i < len(st.steps); i++ {
		st.steps[i].wipe()
	}
}

// wipe clears what a read did not bring of its room in a slab. The copy from there
// is in the stream already, and must not deliver another transfer's bytes.
func (t *step) wipe() {
	if from := max(t.request.FileOffset, t.FileOffset); t.pool != nil && from < t.FileOffset+t.Length {
		address := t.address + uintptr(from-t.moved.from)
		if clear(sys.Bytes(address, t.FileOffset+t.Length-from)); t.route == dmaplan.Relay {
			sys.ReadBehindWrites(address)
		}
	}
}

// count adds what a step has moved to its request, and reports whether that was all.
func (t *step) count() bool {
	r, moved := t.request, &t.end.Tally
	arrived := min(max(moved.Bytes[dmaplan.Direct]+moved.Bytes[dmaplan.Host]-(t.FileOffset-t.moved.from), 0), t.Length)
	var ragged int64
	if t.route <= dmaplan.Relay {
		ragged = moved.Bytes[dmaplan.Host]
	}
	r.result.Tally.Count(t.route, t.cause, arrived-ragged)
	r.result.Tally.Count(dmaplan.Staged, t.cause, ragged)
	r.result.Tally.Cached += moved.Cached
	if r.Range = r.After(arrived); arrived < t.Length {
		r.result.Err = t.end.Err
	}
	return arrived == t.Length
}

// gap is the first place at which a call has failed to write a file.
type gap struct {
	at  int64
	err error
}

// noteGap records the rest of a write that has failed.
func (s *streamCall) noteGap(r *request) {
	if known, ok := s.gaps[r.File]; r.Length > 0 && r.FileOffset >= 0 && (!ok || r.FileOffset < known.at) {
		if s.gaps == nil {
			s.gaps = map[*File]gap{}
		}
		s.gaps[r.File] = gap{r.FileOffset, r.result.Err}
	}
}

// checkGap does across stages what a growth does within one.
func (s *streamCall) checkGap(t *step) error {
	f := t.request.File
	if known, ok := s.gaps[f]; ok && t.FileOffset >= known.at {
		if state, err := f.state(); err != nil || t.FileOffset > state.size {
			return f.wrap("write", leftOut(known.at, known.err))
		}
	}
	return nil
}
