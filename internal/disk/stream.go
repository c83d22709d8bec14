package disk

import (
	"cmp"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/route"
)

// A transfer in a stream is put there when it is submitted: gates that hold the
// stream, and between them the copies to or from slabs. When the stream reaches a
// gate, the stream's queue runs a stage of reads or writes, and opens the gate.
//
// Meanwhile any other GPU work may be stuck behind that gate. So the queue has a
// batch of its own, in which all is placed: it copies nothing and pins nothing.

const (
	// streamLinger is how long a stream's queue waits for further work.
	streamLinger = 200 * time.Millisecond
	// watchEvery is how often one that waits for its stream asks whether that has failed.
	watchEvery = 100 * time.Millisecond
)

// streamCall is the requests of one call that are part of one stream.
type streamCall struct {
	origin
	stream   gpu.CallersStream
	write    bool
	requests []*request
	deferral *deferral // of its one request, if that is deferred
	stages   []stage
	slabs    map[*memory.Pool][]*memory.Slab
	gaps     map[*File]gap
	// overlapped says that stages alternate between two sets of slabs.
	overlapped bool
	// Stage i has the gate first+i. One more may follow a read's last copies.
	first, last uint64

	ending   []*draft
	watch    *gpu.Watch
	launched chan struct{}
	failure  atomic.Pointer[error] // it could not all be put in the stream
}

// streamQueue serves one stream's calls in their order. They share its slabs, since
// the stream runs one at a time.
type streamQueue struct {
	engine *Engine
	id     gpu.StreamID

	// launching is held while a call is put in the stream.
	launching sync.Mutex
	gates     *gpu.Gates
	slabs     map[*memory.Pool]*slabSet
	listSlab  slabSet
	lists     []gpu.CopyList // in listSlab
	// broken is set once the gates' numbers can no longer be trusted.
	broken atomic.Pointer[error]

	// Engine.mutex guards these two.
	users int // calls that have not ended
	calls completion.FIFO[*streamCall]
	work  completion.Signal

	batch     *Batch
	addresses map[addressSpace]*memory.Buffer
}

// launchAll puts a call's requests in their streams. Those that fail go to c.ended.
func (c *call) launchAll() {
	// The per-thread stream is the thread's.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var calls []*streamCall
	var g *group
	var into *streamCall
	var err error
	byID := map[gpu.StreamID]*streamCall{}
	for _, r := range c.inStream {
		if r.group != g {
			var stream gpu.CallersStream
			g = r.group
			if stream, err = g.backing.FindStream(r.Stream); err == nil && byID[stream.ID] == nil {
				byID[stream.ID] = &streamCall{origin: c.origin, stream: stream, write: g.write, deferral: r.deferral, launched: make(chan struct{})}
				calls = append(calls, byID[stream.ID])
			}
			into = byID[stream.ID]
		}
		if err != nil {
			c.fail(err, r)
		} else {
			into.requests = append(into.requests, r)
		}
	}
	c.inStream = c.inStream[:0]
	for _, s := range calls {
		for i := 0; s.write && i < len(c.ended); i++ {
			s.noteGap(c.ended[i])
		}
		if err := c.batch.engine.launch(s); err != nil {
			c.fail(err, s.requests...)
		}
	}
}

func (c *call) fail(err error, requests ...*request) {
	for _, r := range requests {
		r.result.Err = err
		r.conclude()
	}
	c.ended = append(c.ended, requests...)
}

// launch hands a call to its stream's queue. If it fails, the stream has none of it.
func (e *Engine) launch(s *streamCall) error {
	var steps []step
	if s.deferral == nil {
		steps = s.cut()
	}
	for began := completion.Now(); ; time.Sleep(slabRetry) {
		// It waits outside the queue, so that it holds no slab that another stream waits for.
		if err := e.tryLaunch(s, steps); err != errNoSlab {
			return err
		} else if err := s.stopped(); err != nil {
			return err
		} else if s.deferral != nil && completion.Now()-began > slabPatience {
			return errPoolBusy
		}
	}
}

func (e *Engine) tryLaunch(s *streamCall, steps []step) error {
	q, err := e.joinStream(s.stream.ID)
	if err != nil {
		return err
	}
	q.launching.Lock()
	defer q.launching.Unlock()
	if failure := q.broken.Load(); failure != nil {
		err = *failure
	} else if err = q.prepare(s, steps); err == nil {
		s.watch, err = gpu.NewWatch(s.stream)
	}
	if err != nil {
		q.leave()
		return err
	}
	s.first = q.gates.Added() + 1
	if s.last = s.first + uint64(len(s.stages)) - 1; !s.write && s.hasCopies(len(s.stages)-1) {
		s.last++
	}
	if s.deferral != nil {
		s.deferral.launched = s
	}

	s.caller.mutex.Lock()
	s.caller.calls++
	s.caller.mutex.Unlock()
	// First, because CUDA has a launch wait when too much is queued.
	e.mutex.Lock()
	q.calls.Push(s)
	e.mutex.Unlock()
	q.work.Wake()

	defer close(s.launched)
	if err := s.enqueue(q.gates); err != nil {
		q.breakDown(err)
		s.failure.Store(&err)
		s.stream.Drain()
	}
	return nil
}

// enqueue puts the gates and copies in the stream.
func (s *streamCall) enqueue(gates *gpu.Gates) (err error) {
	for i := 0; i < len(s.stages) && err == nil; i++ {
		if !s.write {
			err = gates.Add(s.stream)
		}
		if err == nil {
			err = s.enqueueCopies(i)
		}
		if s.write && err == nil {
			err = gates.Add(s.stream)
		}
	}
	if err == nil && gates.Added() < s.last {
		err = gates.Add(s.stream)
	}
	if err == nil {
		err = s.watch.Mark(s.stream)
	}
	return err
}

func (s *streamCall) hasCopies(stage int) bool {
	if d := s.deferral; d != nil {
		return d.lists != nil && stage >= d.lead
	}
	return anyBounces(s.stages[stage].steps)
}

func (s *streamCall) enqueueCopies(stage int) error {
	if !s.hasCopies(stage) {
		return nil
	} else if s.deferral != nil {
		return s.stream.CopyListed(s.deferral.lists[stage%2], s.first+uint64(stage))
	}
	for _, run := range s.stages[stage].copies() {
		if err := s.stream.Copy(run.direction, run.copies); err != nil {
			return err
		}
	}
	return nil
}

func (e *Engine) joinStream(id gpu.StreamID) (*streamQueue, error) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	q := e.streams[id]
	if q == nil {
		if err := e.Scope.Enter(); err != nil {
			return nil, err
		}
		q = &streamQueue{engine: e, id: id, gates: gpu.NewGates(), slabs: map[*memory.Pool]*slabSet{}, work: make(completion.Signal, 1)}
		e.streams[id] = q
		go q.serve()
	}
	q.users++
	return q, nil
}

// leave undoes joinStream. The last to leave gives back the slabs.
func (q *streamQueue) leave() {
	q.engine.mutex.Lock()
	defer q.engine.mutex.Unlock()
	if q.users--; q.users == 0 {
		for _, set := range q.slabs {
			set.release()
		}
		q.listSlab.release()
		if q.broken.Load() != nil {
			delete(q.engine.streams, q.id)
		}
		q.work.Wake()
	}
}

// breakDown has the queue refuse calls until those that it has have ended.
func (q *streamQueue) breakDown(err error) { q.broken.CompareAndSwap(nil, &err) }

func (q *streamQueue) serve() {
	defer q.engine.Scope.Leave()
	q.batch, q.addresses = q.engine.unlistedBatch(BatchOptions{}), map[addressSpace]*memory.Buffer{}
	var err error
	for s := q.next(); s != nil; s = q.next() {
		if err == nil {
			err = q.run(s)
		}
		if err != nil {
			q.breakDown(err)
			q.gates.OpenAll()
		}
		<-s.launched
		q.leave()
		go s.end(err) // it may free a buffer, which waits for the next call's gates
	}
	q.batch.closeQueues()
	q.gates.Close()
}

// next waits for a call, or returns nil once the queue has been taken out of use.
func (q *streamQueue) next() *streamCall {
	e := q.engine
	for expired := false; ; {
		e.mutex.Lock()
		if q.calls.Len() > 0 {
			defer e.mutex.Unlock()
			return q.calls.Pop()
		}
		idle := q.users == 0
		if idle && (expired || e.streams[q.id] != q) {
			defer e.mutex.Unlock()
			if e.streams[q.id] == q {
				delete(e.streams, q.id)
			}
			return nil
		}
		if e.mutex.Unlock(); !idle {
			<-q.work
			continue
		}
		select {
		case <-q.work:
		case <-e.Scope.Done():
			expired = true
		case <-time.After(streamLinger):
			expired = true
		}
	}
}

// run sees a call through the stream. An error is the stream's, not a request's.
func (q *streamQueue) run(s *streamCall) error {
	for i := range s.stages {
		// A read's slabs are free once the copies of the stage that last had them are over.
		gate, wanted := s.first+uint64(i), s.first+uint64(i)
		if !s.write && s.overlapped && i > 0 {
			wanted--
		}
		if err := q.await(s, wanted); err != nil {
			return err
		}
		if s.deferral != nil {
			s.beforeStage(i)
		}
		if s.write && s.overlapped && gate < s.last {
			q.gates.Open(gate)
		}
		if q.runStage(s, &s.stages[i]); s.write && gate == s.last {
			// A caller who has synchronised the stream may publish.
			for _, r := range s.requests {
				r.File.draft.countEnding(+1)
				s.ending = append(s.ending, r.File.draft)
			}
		}
		if s.deferral != nil {
			s.afterStage(i)
		}
		if gate < s.last {
			q.gates.Open(gate)
		}
	}
	if s.deferral != nil {
		if err := q.await(s, s.last); err != nil {
			return err
		}
		s.finish()
	}
	q.gates.Open(s.last)
	return q.await(s, s.last)
}

func (q *streamQueue) await(s *streamCall, gate uint64) error {
	for {
		if failure := s.failure.Load(); failure != nil {
			return *failure
		}
		if q.gates.Await(gate, watchEvery) {
			return nil
		}
		if err := s.watch.Failure(); err != nil {
			return err
		}
	}
}

// end completes the call's requests. After the stream's error, no copy is known to have run.
func (s *streamCall) end(err error) {
	s.watch.Close()
	if failure := s.failure.Load(); failure != nil {
		err = *failure
	}
	for _, r := range s.requests {
		if err != nil && !s.write {
			r.result.Tally.Counts, r.result.Err = route.Counts{}, err
		} else if err != nil && s.deferral != nil {
			r.result.Err = err // it tells End that the stream is not being held
		} else if r.Length > 0 {
			r.result.Err = cmp.Or(r.result.Err, err)
		}
		r.conclude()
	}
	b := s.caller
	b.mutex.Lock()
	defer b.mutex.Unlock()
	posted := b.post(s.requests)
	for _, d := range s.ending {
		d.countEnding(-1)
	}
	if posted {
		if b.collecting != nil {
			b.collecting.Wake()
		}
		b.notify()
	}
	b.leaveCall()
}
