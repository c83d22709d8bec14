package disk

import (
	"context"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/memory"
)

// inlineBytes is the largest call that its caller's thread sees through. Above
// it, a worker on the right NUMA node is worth the hand-over.
const inlineBytes = 64 << 20

// yieldEvery is how often an owner passes through Go's scheduler. The runtime
// takes a goroutine that has not done so for 10 ms to be hogging its processor,
// and from then on takes that away during its system calls, at the price of
// several thread wake-ups each time.
const yieldEvery = 7 * time.Millisecond

// owners records who drives each of a batch's queues. The batch's mutex guards
// it, and the methods here need that mutex unless they take it.
//
// Waking another thread costs as much as a small read, so while only one queue
// is busy, the goroutines that submit and wait drive it themselves, and park it
// in between. A queue goes to its own worker whenever it could otherwise stall:
// it has more to do than to wait for the drive, other queues are busy, or
// somebody is asleep until it completes.
type owners struct {
	queues     map[queueKey]*queue
	busy       int
	parked     *queue           // the one busy queue, if it has no owner
	collecting *queue           // the one that Collect owns
	collector  completion.Watch // of that call's context
}

type queueKey struct {
	device uint64
	site   *memory.Site
}

// ownership is the part of a queue that the batch's mutex guards.
type ownership struct {
	inbox       []*request
	busy, owned bool
	used        bool              // since the last sweep
	worker      completion.Signal // nil until it has one
}

// enqueue passes requests to their queues, and finds each of those an owner.
func (b *Batch) enqueue(requests []*request) {
	var g *group
	var q *queue
	var bytes int64
	for _, r := range requests {
		if r.group != g {
			g = r.group
			if next := b.queueFor(g); next != q {
				b.dispatch(q)
				q = next
			}
		}
		q.inbox, bytes = append(q.inbox, r), bytes+r.Length
	}
	b.dispatch(q)
	// A collector asleep in one queue would miss everything else.
	if b.collecting != nil && (b.busy > 1 || b.completions.Ready()) {
		b.collecting.Wake()
	}
	switch {
	case b.parked == nil:
	case bytes > inlineBytes || b.options.attended && !b.parked.ring.AdmitsThread():
		b.handOver(b.parked)
	case q != nil && !b.options.attended: // an attendant's Collect saves a system call
		b.driveOnce(q)
	}
}

// queueFor returns a group's queue, marked busy.
func (b *Batch) queueFor(g *group) *queue {
	key := queueKey{g.file.Volume.Device, g.backing.Site}
	q := b.queues[key]
	if q == nil {
		q = newQueue(b, g.file.Volume, key.site)
		b.queues[key] = q
		b.engine.countQueues(+1)
	}
	if q.used = true; !q.busy {
		q.busy = true
		b.busy++
	}
	return q
}

// dispatch makes sure that a queue's inbox will be seen.
func (b *Batch) dispatch(q *queue) {
	if b.parked != nil && b.wantsWorkers() {
		b.handOver(b.parked)
	}
	switch {
	case q == nil:
	case q.owned:
		q.Wake()
	case b.wantsWorkers():
		b.handOver(q)
	default:
		b.parked = q
	}
}

func (b *Batch) wantsWorkers() bool {
	return b.busy > 1 || b.completions.Sleepers.Any() || b.options.Notify != nil || b.closed
}

func (b *Batch) own(q *queue) {
	if q.owned = true; b.parked == q {
		b.parked = nil
	}
}

// drive takes one step of a queue, with the mutex released meanwhile.
func (b *Batch) drive(q *queue, wait bool) {
	b.own(q)
	q.backlog.Push(q.inbox...)
	q.inbox = q.inbox[:0]
	b.mutex.Unlock()
	if now := completion.Now(); wait && now-q.yielded > yieldEvery {
		q.yielded = now
		runtime.Gosched()
	}
	q.step(wait)
	b.mutex.Lock()
	posted := b.post(q.ended)
	if q.ended = q.ended[:0]; posted {
		b.notify()
	}
}

// driveOnce does what can be done without waiting.
func (b *Batch) driveOnce(q *queue) {
	b.drive(q, false)
	b.leave(q)
}

// driveUntilReady is how Collect waits while one queue is busy.
func (b *Batch) driveUntilReady(ctx context.Context, q *queue) {
	b.collector.Follow(ctx)
	b.collecting = q
	b.drive(q, true)
	for b.completions.Pending() && ctx.Err() == nil && !q.idle() && b.busy == 1 && !b.closed {
		b.drive(q, true)
	}
	b.collecting = nil
	b.leave(q)
}

// leave ends a caller's turn as a queue's owner.
func (b *Batch) leave(q *queue) {
	if !b.rest(q) {
		b.handOver(q)
	}
}

// rest leaves a queue without an owner, unless it needs one.
func (b *Batch) rest(q *queue) bool {
	switch {
	case len(q.inbox) > 0 || q.needsOwner():
		return false
	case q.idle():
		q.busy = false
		if b.busy--; b.busy == 0 {
			b.quiet.Broadcast()
		}
	case b.wantsWorkers():
		return false
	default:
		b.parked = q
	}
	q.owned = false
	return true
}

// handOver makes a queue's worker its owner.
func (b *Batch) handOver(q *queue) {
	b.own(q)
	if q.worker == nil {
		q.worker = make(completion.Signal, 1)
		go b.work(q)
	}
	q.worker.Wake()
}

// A worker that is bound to a node has a thread to itself. So it is bound only if
// there are no more than maxBound when it starts.
const maxBound = 128

var liveWorkers atomic.Int32

func (b *Batch) work(q *queue) {
	defer liveWorkers.Add(-1)
	if liveWorkers.Add(1) <= maxBound {
		b.engine.moveToNode(q.node)
	}
	for range q.worker {
		b.mutex.Lock()
		for b.drive(q, true); !b.rest(q); {
			b.drive(q, true)
		}
		b.mutex.Unlock()
	}
}

// moveToNode binds the calling goroutine, for good, to the processors of a NUMA
// node that the process may use.
func (e *Engine) moveToNode(node int) {
	if _, err := os.Stat("/sys/devices/system/node/node1"); err != nil || node < 0 {
		return
	}
	machine, err := e.Topology.Machine()
	var allowed, wanted unix.CPUSet
	if err != nil || unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	for _, cpu := range machine.CPUs(node) {
		if allowed.IsSet(cpu) {
			wanted.Set(cpu)
		}
	}
	if wanted.Count() > 0 {
		// Never unlocked, so the thread ends with the goroutine.
		runtime.LockOSThread()
		_ = unix.SchedSetaffinity(0, &wanted)
	}
}

// wake has every owner look again at what it is waiting for. It takes the mutex.
func (b *Batch) wake() {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	for _, q := range b.queues {
		if q.owned {
			q.Wake()
		}
	}
}

// unpark has the batch's transfers end without help from its caller. It takes the mutex.
func (b *Batch) unpark() {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.parked != nil {
		b.handOver(b.parked)
	}
}

// closeIdleQueues closes those that have had no work since its last call. It takes the mutex.
func (b *Batch) closeIdleQueues() {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	for key, q := range b.queues {
		if q.used || q.busy {
			q.used = false
		} else {
			b.closeQueue(key)
		}
	}
}

// closeQueues waits for a closed batch to fall quiet. It takes the mutex.
func (b *Batch) closeQueues() {
	b.unpark()
	b.mutex.Lock()
	defer b.mutex.Unlock()
	for b.busy > 0 || b.calls > 0 {
		b.quiet.Wait()
	}
	b.collector.Stop()
	for key := range b.queues {
		b.closeQueue(key)
	}
}

func (b *Batch) closeQueue(key queueKey) {
	b.queues[key].close()
	delete(b.queues, key)
	b.engine.countQueues(-1)
}
