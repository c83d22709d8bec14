package route

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/gpu"
)

// Request asks for one range to be moved.
type Request struct {
	dmaplan.Range
	File   *File
	Buffer *Buffer
	Stream uintptr
	Tag    uint64
}

// Completion is the end of a request.
type Completion struct {
	Tag     uint64
	Tally   Tally
	Err     error
	Latency time.Duration
}

// job is a request on its way. Its Range is what has not been planned yet.
type job struct {
	Request
	Completion
	write     bool
	submitted time.Duration
	group     *group
	next      *job
	flying    int  // segments in flights
	queued    bool // it is in a lane's backlog
	clipped   bool // the file ends before the range does
	// spent is set on the last job of a group, which carries the group back for reuse.
	spent *group
}

// group is the jobs of one call that share a file and a buffer, and what they
// hold until the last of them ends.
type group struct {
	ctx     context.Context
	epoch   uint64
	file    *File
	buffer  *Buffer
	layout  *layout
	planner dmaplan.Planner
	open    int
	next    *group
}

type jobList struct {
	first, last *job
	count       int
}

func (l *jobList) push(j *job) {
	j.next = nil
	l.append(&jobList{j, j, 1})
}

// append moves other's jobs to the end of l.
func (l *jobList) append(other *jobList) {
	if other.first == nil {
		return
	}
	if l.first == nil {
		l.first = other.first
	} else {
		l.last.next = other.first
	}
	l.last, l.count = other.last, l.count+other.count
	*other = jobList{}
}

func (l *jobList) pop() *job {
	j := l.first
	l.first, l.count = j.next, l.count-1
	return j
}

// check refuses a request that is wrong by itself.
func (r *Router) check(q *Request, write bool) error {
	switch {
	case q.File == nil || q.Buffer == nil:
		return fmt.Errorf("%w: a request needs a file and a buffer", ErrInvalid)
	case q.File.router != r || q.Buffer.router != r:
		return fmt.Errorf("%w: the file or buffer belongs to another manager", ErrInvalid)
	case q.FileOffset < 0 || q.FileOffset > maxSize || q.Length < 0:
		return fmt.Errorf("%w: %d bytes at file offset %d", ErrInvalid, q.Length, q.FileOffset)
	case q.BufferOffset < 0 || q.BufferOffset > q.Buffer.Size || q.Length > q.Buffer.Size-q.BufferOffset:
		return fmt.Errorf("%w: %d bytes at offset %d of a buffer of %d", ErrInvalid, q.Length, q.BufferOffset, q.Buffer.Size)
	case write && !q.File.writable:
		return q.File.wrap("write", unix.EBADF)
	case !write && !q.File.readable:
		return q.File.wrap("read", unix.EBADF)
	}
	return nil
}

// begin takes hold of the jobs' file and buffer and settles their route. It
// clips reads at the end of the file. If it fails, the group holds nothing.
func (g *group) begin(ctx context.Context, r *Router, jobs []*job) (err error) {
	f, write := jobs[0].File, jobs[0].write
	*g = group{ctx: ctx, file: f, buffer: jobs[0].Buffer, open: len(jobs)}
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := f.acquire(); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			g.end()
		}
	}()
	// Never a remembered size: a direct read across the end zeroes the buffer beyond it.
	size, err := f.size()
	if err != nil {
		return err
	}

	inFile, inBuffer := span{maxSize, 0}, span{maxSize, 0}
	for _, j := range jobs {
		if !write && j.Length > max(size-j.FileOffset, 0) {
			j.Length, j.clipped = max(size-j.FileOffset, 0), true
		}
		inFile.cover(j.FileOffset, j.Length)
		inBuffer.cover(j.BufferOffset, j.Length)
	}
	if g.layout, err = g.buffer.acquire(ctx, min(inBuffer.from, inBuffer.to), inBuffer.to); err != nil {
		return err
	}
	g.planner = dmaplan.Planner{Windows: g.layout.windows, Limits: f.readLimits, Best: dmaplan.Host, Write: write}
	if write {
		g.planner.Limits = f.writeLimits
	}
	if inFile.to == 0 {
		return nil
	}

	stepDown, err := g.chooseRoute(r, inFile)
	if err != nil {
		return err
	}
	for _, j := range jobs {
		if j.Tally.stepDown = stepDown; g.planner.Best == dmaplan.Direct {
			j.Tally.remark = f.remark
		}
		j.Tally.holes = !write && j.FileOffset+j.Length > f.firstHole
	}
	return nil
}

// chooseRoute sets the planner's best route, and returns the reason for what
// will be staged or will lack a window.
func (g *group) chooseRoute(r *Router, inFile span) (reason *Reason, err error) {
	l := g.layout
	if l.site.device == nil {
		if r.config.OnlyPeer {
			return nil, Refusal{hostMemory, dmaplan.Host}
		}
		return nil, nil
	}
	if reason = l.obstacle; reason == nil {
		if reason, err = r.obstacle(g.ctx, g.file, l.site, g.planner.Write, inFile.from, inFile.to); err != nil {
			return nil, err
		}
	}
	switch {
	case reason == nil:
		g.planner.Best = dmaplan.Direct
		return l.gap, nil
	case r.config.OnlyPeer:
		return nil, Refusal{reason, dmaplan.Staged}
	}
	g.planner.Best = dmaplan.Staged
	return reason, nil
}

func (g *group) end() {
	if g.layout != nil {
		_ = g.layout.release()
	}
	_ = g.file.release()
	*g = group{}
}

// ordering is earlier GPU work that a call has already waited for.
type ordering struct {
	device        *gpu.Device
	owner, stream uintptr
}

// await waits for the GPU work that must come before the jobs: DMA knows
// nothing of streams.
func (g *group) await(r *Router, jobs []*job, done map[ordering]bool) (err error) {
	var last ordering
	for _, j := range jobs {
		next := ordering{g.layout.waitOn, g.layout.owner(), j.Stream}
		if j.Length == 0 || next == last || next.device == nil && next.stream == 0 || done[next] {
			continue
		}
		if next.device != nil {
			err = next.device.Await(next.owner, next.stream)
		} else {
			err = r.awaitStream(next.stream)
		}
		if err != nil {
			return err
		}
		last, done[next] = next, true
	}
	return nil
}

// awaitStream waits for a stream on behalf of a buffer that has no GPU. A
// default stream's handle does not say whose it is, so every GPU in use counts.
func (r *Router) awaitStream(stream uintptr) error {
	err := gpu.AwaitStream(stream)
	for _, s := range r.sites.Range {
		if err == nil && gpu.IsDefaultStream(stream) {
			err = s.(*site).device.Await(0, 0)
		}
	}
	return err
}

// makeRoom extends the file before writes that end past its end.
func (g *group) makeRoom(jobs []*job) error {
	var last dmaplan.Range
	for _, j := range jobs {
		if j.Length > 0 && j.FileOffset+j.Length > last.FileOffset+last.Length {
			last = j.Range
		}
	}
	return g.file.extend(g.ctx, last.FileOffset, last.FileOffset+last.Length)
}

// stopped returns why no more of the job may be started, if anything.
func (j *job) stopped(epoch uint64) error {
	if j.Err != nil {
		return j.Err
	}
	if j.group.epoch != epoch {
		return context.Canceled
	}
	return j.group.ctx.Err()
}

// conclude ends a job that nothing is working on.
func (j *job) conclude() {
	if j.Err == nil && j.clipped {
		j.Err = io.EOF
	}
	g := j.group
	if g.open--; g.open == 0 {
		g.end()
		j.spent = g
	}
}

var errBatchClosed = fmt.Errorf("batch: %w", fs.ErrClosed)

type span struct{ from, to int64 }

func (s *span) cover(offset, length int64) {
	if length > 0 {
		s.from, s.to = min(s.from, offset), max(s.to, offset+length)
	}
}
