package route

import (
	"cmp"
	"math"
	"path/filepath"
	"time"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/nvme"
)

const (
	defaultDepth = 128
	// bytesPerDrive is over a millisecond's work for the fastest drives. More
	// in flight would only delay cancellation.
	bytesPerDrive = 16 << 20
)

// flight is one read or write, and the copies that go with it.
type flight struct {
	dmaplan.Request
	op    nvme.Op
	group *group
	jobs  []*job // by the segments' Index

	holding *holding // nil unless it bounces
	slab    *slab
	offset  int64 // in the slab
	next    *flight
	// lastOfCopy marks the flight whose copies end a group on the stream.
	lastOfCopy bool
}

// lane moves the jobs between one volume and one site.
type lane struct {
	batch *Batch
	site  *site
	node  int
	queue *nvme.Queue

	// Guarded by the batch's mutex.
	inbox        jobList
	busy, driven bool
	kick         signal

	// The rest belongs to whoever drives the lane.
	backlog, finished jobList
	depth             int
	maxBytes, bytes   int64
	flights, spare    []*flight
	starved           *flight // planned, and waiting for room in a pool
	queued            int     // flights that the drive has
	settled           bool    // a flight has ended in this step
	over              []*nvme.Op
	retries           []retry
	retrying          bool // the one flight is a retry
	losses            map[*job]loss
	yielded           time.Duration
	staging, relay    holding
	pipeline
}

func newLane(b *Batch, volume *nvme.Volume, s *site) *lane {
	l := &lane{batch: b, site: s, node: s.node, depth: cmp.Or(b.options.Depth, defaultDepth), maxBytes: math.MaxInt64}
	if b.options.Depth == 0 {
		l.maxBytes = bytesPerDrive * int64(max(len(volume.Drives), 1))
	}
	// The drive's node is where its interrupts arrive.
	if len(volume.Drives) > 0 && len(volume.Drives[0].Controllers) > 0 {
		if node := numaNode(filepath.Join("/sys/class/nvme", volume.Drives[0].Controllers[0].Name)); node >= 0 {
			l.node = node
		}
	}
	l.queue, l.losses = nvme.NewQueue(l.depth), map[*job]loss{}
	return l
}

// Wake ends the driver's wait.
func (l *lane) Wake() { l.queue.Wake() }

func (l *lane) close() {
	if l.kick != nil {
		close(l.kick)
	}
	if l.copier != nil {
		_ = l.copier.Close()
	}
	l.queue.Close()
}

func (l *lane) idle() bool {
	return l.backlog.first == nil && len(l.spare) == len(l.flights) && len(l.retries) == 0
}

func (l *lane) full() bool {
	return l.starved != nil || l.retrying || len(l.retries) > 0 || l.bytes >= l.maxBytes || len(l.flights)-len(l.spare) == l.depth
}

// hungry reports whether the lane has more to do than to wait for the drive.
// One that holds slabs always has: other lanes may be waiting for them.
func (l *lane) hungry() bool {
	return l.backlog.first != nil || l.starved != nil || len(l.retries) > 0 || l.staging.count+l.relay.count > 0
}

// step starts what it can, and deals with what has ended. With wait, it sleeps
// until there is some of that.
func (l *lane) step(wait bool) {
	l.settled = false
	l.fill()
	wait = wait && !l.settled && l.finished.first == nil && !l.idle()
	// A copy is short, so it is worth waiting for if anything depends on it.
	onCopy := l.copying.first != nil && (l.queued == 0 || l.full() || l.copying.first.urgent())
	l.over = l.queue.Collect(l.over[:0], wait && !onCopy)
	l.land()
	l.finishCopies(wait && onCopy && len(l.over) == 0)
}

// fill starts flights until the lane is full or has no more work.
func (l *lane) fill() {
	if f := l.starved; f != nil {
		if l.starved = nil; !l.launch(f) {
			l.starved = f
		}
	}
	l.launchRetries()
	// Some flights end at once. Bounding the round lets their completions out.
	for planned := 0; l.backlog.first != nil && planned <= l.depth; {
		if j := l.backlog.first; j.Length == 0 {
			l.dequeue()
		} else if j.Err = j.stopped(l.batch.epoch.Load()); j.Err != nil {
			l.dequeue()
		} else if l.full() {
			break
		} else if f := l.plan(); l.launch(f) {
			planned++
		} else {
			l.starved = f
		}
	}
	l.startCopies()
}

func (l *lane) dequeue() {
	j := l.backlog.pop()
	if j.queued = false; j.flying == 0 {
		l.finish(j)
	}
}

func (l *lane) finish(j *job) {
	if len(l.losses) > 0 {
		l.recount(j)
	}
	j.conclude()
	l.finished.push(j)
}

func (l *lane) newFlight(g *group) *flight {
	if len(l.spare) == 0 {
		f := &flight{op: nvme.Op{Tag: len(l.flights)}}
		l.flights, l.spare = append(l.flights, f), append(l.spare, f)
	}
	f := l.spare[len(l.spare)-1]
	l.spare = l.spare[:len(l.spare)-1]
	f.group = g
	return f
}

// add gives the flight the front of a job's range, and returns how much it took.
func (f *flight) add(j *job, r dmaplan.Range) int64 {
	n := f.group.planner.Add(&f.Request, r, len(f.jobs))
	if n > 0 {
		f.jobs = append(f.jobs, j)
		j.flying++
	}
	return n
}

// plan makes a flight from the front of the backlog.
func (l *lane) plan() *flight {
	f := l.newFlight(l.backlog.first.group)
	for j := l.backlog.first; j != nil && j.group == f.group; j = l.backlog.first {
		n := f.add(j, j.Range)
		if n == 0 {
			break
		}
		if j.Range = j.After(n); j.Length == 0 {
			l.dequeue()
			if l.batch.options.NoMerge {
				break
			}
		}
	}
	l.bytes += f.Length
	return f
}

// launch starts a planned flight, unless it must wait for room in a pool.
func (l *lane) launch(f *flight) bool {
	g := f.group
	f.op.File, f.op.Offset, f.op.Write = g.file.queued, f.FileOffset, g.planner.Write
	if f.Bounced {
		return l.launchBounced(f)
	}
	for run := range f.Runs() {
		f.op.AddMemory(run.Address, run.Length)
	}
	f.op.Region = g.layout.piecesFrom(g.buffer.Pointer + uintptr(f.Segments[0].BufferOffset))[0].region
	l.push(f)
	return true
}

func (l *lane) push(f *flight) {
	l.queued++
	l.queue.Push(&f.op)
}

// land deals with the flights that the drive has finished.
func (l *lane) land() {
	var flushed bool
	var flushErr error
	l.queued -= len(l.over)
	for _, op := range l.over {
		f := l.flights[op.Tag]
		if op.Err != nil && l.separate(f) {
			continue
		}
		if op.Write {
			l.settle(f, op.Done, f.group.file.wrap("write", op.Err))
			continue
		}
		op.Err = f.group.file.wrap("read", op.Err)
		if f.Route == dmaplan.Direct || f.Route == dmaplan.Relay {
			if !flushed {
				flushed, flushErr = true, l.site.device.FlushPeerWrites()
			}
			if flushErr != nil {
				op.Done, op.Err = 0, flushErr
			}
		}
		if f.Bounced && op.Done > 0 {
			l.queueCopies(f, op.Done)
		} else {
			l.settle(f, op.Done, op.Err)
		}
	}
	l.startCopies()
}

// settle ends a flight of which the first done bytes have arrived. err is for
// the jobs that lack some.
func (l *lane) settle(f *flight, done int64, err error) {
	for i := range f.Segments {
		s := &f.Segments[i]
		j := f.jobs[s.Index]
		n := min(max(f.FileOffset+done-s.FileOffset, 0), s.Length)
		j.Tally.count(f.Route, s.Cause, n)
		if n < s.Length {
			l.lose(j, s.FileOffset+n, s.Length-n, err)
		}
		l.touchDown(j)
	}
	l.recycle(f)
}

// touchDown ends one of a job's segments.
func (l *lane) touchDown(j *job) {
	if j.flying--; j.flying == 0 && !j.queued {
		l.finish(j)
	}
}

func (l *lane) recycle(f *flight) {
	if f.slab != nil {
		f.holding.release(f.slab)
	}
	l.bytes -= f.Length
	l.settled, l.retrying = true, false
	f.Reset()
	f.op.Reset()
	f.jobs, f.group, f.holding, f.slab, f.lastOfCopy = f.jobs[:0], nil, nil, nil, false
	l.spare = append(l.spare, f)
}
