package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/route"
)

// call is the state of one Submit, kept for reuse.
type call struct {
	origin
	batch           *Batch
	requests        []*request
	admitted, ended []*request
	spareGroups     []*group
	waits           memory.Waits
}

// origin is what a group remembers of its call.
type origin struct {
	ctx   context.Context
	epoch uint64
}

// stopped returns why no more of the call may be started, if anything.
func (o *origin) stopped(b *Batch) error {
	if o.epoch != b.epoch.Load() {
		return context.Canceled
	}
	return o.ctx.Err()
}

// group is requests of one call that share a file and a buffer, and what they
// hold until the last of them ends.
type group struct {
	origin
	file    *File
	size    int64 // the file's
	buffer  *memory.Buffer
	backing *memory.Backing
	planner dmaplan.Planner
	write   bool
	writes  writeRules
	growth  *growth // nil unless it lengthens the file
	turn    int
	open    int // requests
}

// admitAll puts each request in c.admitted, or with its result in c.ended.
func (c *call) admitAll() {
	valid := c.requests[:0]
	for _, r := range c.requests {
		if r.result.Err = c.batch.engine.check(&r.Request, r.write); r.result.Err != nil {
			c.ended = append(c.ended, r)
		} else {
			valid = append(valid, r)
		}
	}
	c.sort(valid)
	for len(valid) > 0 {
		n := 1
		for n < len(valid) && valid[n].File == valid[0].File && valid[n].Buffer == valid[0].Buffer {
			n++
		}
		c.admitOrRefuse(valid[:n])
		valid = valid[n:]
	}
	c.planGrowth()
}

// check refuses a request that is wrong by itself.
func (e *Engine) check(q *Request, write bool) error {
	switch {
	case q.File == nil || q.Buffer == nil:
		return fmt.Errorf("%w: a request needs a file and a buffer", fs.ErrInvalid)
	case q.File.engine != e || q.Buffer.Manager != e.Memory:
		return fmt.Errorf("%w: the file or buffer belongs to another manager", fs.ErrInvalid)
	case q.FileOffset < 0 || q.FileOffset > memory.MaxSize || q.Length < 0:
		return fmt.Errorf("%w: %d bytes at file offset %d", fs.ErrInvalid, q.Length, q.FileOffset)
	case q.BufferOffset < 0 || q.BufferOffset > q.Buffer.Size || q.Length > q.Buffer.Size-q.BufferOffset:
		return fmt.Errorf("%w: %d bytes at offset %d of a buffer of %d", fs.ErrInvalid, q.Length, q.BufferOffset, q.Buffer.Size)
	case write:
		return q.File.wrap("write", q.File.checkWrite(q.Range))
	case !q.File.readable:
		return q.File.wrap("read", unix.EBADF)
	}
	return nil
}

// sort brings the requests of each group together, and neighbours side by side.
// Writes stay in the file's order whatever their buffers, so that it grows from the front.
func (c *call) sort(requests []*request) {
	keepOrder := c.batch.options.NoMerge
	order := func(x, y *request) int {
		switch {
		case x.File != y.File:
			return cmp.Compare(x.File.serial, y.File.serial)
		case x.Buffer != y.Buffer && !x.write:
			return cmp.Compare(x.Buffer.Serial, y.Buffer.Serial)
		case keepOrder:
			return 0
		}
		return cmp.Compare(x.FileOffset, y.FileOffset)
	}
	switch {
	case slices.IsSortedFunc(requests, order):
	case keepOrder:
		slices.SortStableFunc(requests, order)
	default:
		slices.SortFunc(requests, order)
	}
}

// admitOrRefuse admits requests that share a file and a buffer. One of them may
// spoil it for all, with a bad stream or an impossible offset, so after a
// failure each half is tried by itself.
func (c *call) admitOrRefuse(requests []*request) {
	err := c.admit(requests)
	switch {
	case err == nil:
	case len(requests) > 1 && c.stopped(c.batch) == nil && !errors.Is(err, route.ErrNoPeerToPeer) && !errors.Is(err, memory.ErrFreed):
		c.admitOrRefuse(requests[:len(requests)/2])
		c.admitOrRefuse(requests[len(requests)/2:])
	default:
		for _, r := range requests {
			r.result.Err = err
		}
		c.ended = append(c.ended, requests...)
	}
}

// admit makes a group of requests, ready to start.
func (c *call) admit(requests []*request) error {
	if len(c.spareGroups) == 0 {
		c.spareGroups = append(c.spareGroups, &group{})
	}
	g := c.spareGroups[len(c.spareGroups)-1]
	if err := g.begin(c.origin, requests); err != nil {
		return err
	}
	if err := c.await(g, requests); err != nil {
		g.end()
		return err
	}
	c.spareGroups = c.spareGroups[:len(c.spareGroups)-1]
	for _, r := range requests {
		if r.group, r.waiting = g, r.Length > 0; r.waiting {
			c.admitted = append(c.admitted, r)
		} else {
			r.conclude()
			c.ended = append(c.ended, r)
		}
	}
	return nil
}

// await waits for earlier GPU work. Only then may a write touch its file.
func (c *call) await(g *group, requests []*request) error {
	for i, r := range requests {
		if r.Length > 0 && (i == 0 || r.Stream != requests[i-1].Stream || requests[i-1].Length == 0) {
			if err := c.waits.Await(g.backing, r.Stream); err != nil {
				return err
			}
		}
	}
	if err := c.stopped(c.batch); err != nil || !g.write {
		return err
	}
	return g.file.wrap("write", g.prepareWrites(requests, !c.batch.options.NoMerge))
}

// begin takes hold of the requests' file and buffer and chooses their route. It
// clips reads at the end of the file. If it fails, the group holds nothing.
func (g *group) begin(o origin, requests []*request) (err error) {
	f := requests[0].File
	if err := o.ctx.Err(); err != nil {
		return err
	}
	if err := f.acquire(); err != nil {
		return err
	}
	g.origin, g.file, g.buffer, g.write, g.open = o, f, requests[0].Buffer, requests[0].write, len(requests)
	defer func() {
		if err != nil {
			g.end()
		}
	}()
	// Never a remembered size: a direct read across the end zeroes the buffer beyond it.
	var state fileState
	if state, err = f.state(); err != nil {
		return err
	}
	g.size = state.size

	inFile, inBuffer := span{memory.MaxSize, 0}, span{memory.MaxSize, 0}
	for _, r := range requests {
		if there := max(g.size-r.FileOffset, 0); !g.write && r.Length > there {
			r.Length, r.clipped = there, true
		}
		inFile.cover(r.FileOffset, r.Length)
		inBuffer.cover(r.BufferOffset, r.Length)
	}
	if g.backing, err = g.buffer.Acquire(o.ctx, min(inBuffer.from, inBuffer.to), inBuffer.to); err != nil {
		return err
	}
	g.planner = dmaplan.Planner{Windows: g.backing.Windows, Limits: f.limits, Best: dmaplan.Host}
	if inFile.to == 0 {
		return nil
	}

	var why route.Tally
	if g.planner.Best, why.StepDown, err = g.chooseRoute(inFile, state); err != nil {
		return err
	}
	if g.planner.Best == dmaplan.Direct {
		why.StepDown, why.Remark, why.Ragged = g.backing.Gap, f.remark, g.write
	}
	for _, r := range requests {
		r.result.Tally = why
		r.result.Tally.Holes = !g.write && r.FileOffset+r.Length > f.firstHole
	}
	return nil
}

// chooseRoute finds the facts, the cheapest first, until one rules out peer-to-peer.
func (g *group) chooseRoute(inFile span, state fileState) (best dmaplan.Route, reason *route.Reason, err error) {
	f, site, policy := g.file, g.backing.Site, g.file.engine.Policy
	facts := route.Facts{HostMemory: site.Device == nil, Memory: g.backing.Obstacle}
	possible := func() bool { return err == nil && policy.Obstacle(&facts) == nil }
	if possible() {
		facts.Storage = f.obstacle
		facts.GPU, err = site.Prepare(g.ctx)
	}
	var p *paths
	if possible() {
		p, facts.Topology = f.pathsTo(site)
		facts.FileWrite = g.write
	}
	if possible() && g.write {
		facts.Proof, err = p.proveWrites(g.ctx)
	} else if possible() {
		facts.Proof, err = p.proveReads(g.ctx, inFile, state)
	}
	if err != nil {
		return 0, nil, err
	}
	return policy.Choose(&facts)
}

func (g *group) end() {
	if g.backing != nil {
		_ = g.backing.ReleaseAside()
	}
	if g.growth != nil {
		g.growth.leave(g.turn)
	}
	g.file.release()
	*g = group{}
}

// conclude ends a request that nothing is working on.
func (r *request) conclude() {
	if r.lost {
		// Later chunks may have landed, but callers take a count to mean the start of the range.
		r.result.Tally.Counts = r.before
	}
	if r.result.Err == nil && r.clipped {
		r.result.Err = io.EOF
	}
	if r.group.open--; r.group.open == 0 {
		r.group.end()
		r.last = true
	}
}

// Plan chooses a read's route as Transfer would, proofs included, and yields
// the chunks that it would be cut into, without moving it.
func (e *Engine) Plan(ctx context.Context, q Request, yield func(*dmaplan.Request)) (route.Tally, error) {
	r := &request{Request: q, group: &group{}}
	if err := e.check(&q, false); err != nil {
		return route.Tally{}, err
	}
	err := e.Scope.Run(ctx, func(ctx context.Context) error {
		if err := r.group.begin(origin{ctx: ctx}, []*request{r}); err != nil {
			return err
		}
		for planned := range r.group.planner.Plan([]dmaplan.Range{r.Range}) {
			for _, s := range planned.Segments {
				r.result.Tally.Count(planned.Route, s.Cause, s.Length)
			}
			yield(planned)
		}
		r.conclude()
		return r.result.Err
	})
	return r.result.Tally, err
}

// span is the bytes from from up to to.
type span struct{ from, to int64 }

func (s *span) cover(offset, length int64) {
	if length > 0 {
		s.from, s.to = min(s.from, offset), max(s.to, offset+length)
	}
}
