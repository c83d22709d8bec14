package nic

import (
	"context"
	"runtime"
	"sync"
	"time"

	"github.com/peerlane/peerlane/internal/completion"
)

const (
	// spinFor is how long a waiter polls before it sleeps. Sleeping costs an
	// interrupt and some thread wake-ups, which is many round trips of a real NIC.
	spinFor = 200 * time.Microsecond
	// DrainFor bounds each wait for the last work of something that is ending.
	DrainFor = 200 * time.Millisecond
)

// owners records who drives a queue. Its owner is whoever holds the mutex, and
// the queue's methods need that unless they take it.
//
// Callers that wait drive the queue themselves, which is quickest. The worker
// does it while they sleep or are elsewhere, if anything depends on that.
type owners struct {
	mutex   sync.Mutex
	polling int // callers
	worker  completion.Signal
	notify  func()
	news    bool // something has happened that a waiter may want
}

// step does all that can be done without waiting, and reports whether anything had ended.
func (q *queue) step() (progress bool) {
	if q.stopped {
		return false
	}
	progress = q.reap()
	q.fill()
	q.publish()
	return progress
}

// publish tells those who wait of what has happened.
func (q *queue) publish() {
	ending := q.err != nil && !q.stopped
	if ending {
		q.stop()
	}
	if q.news || ending {
		q.news = false
		q.completions.Sleepers.Wake()
		if q.notify != nil && (q.completions.Ready() || ending) {
			q.notify()
		}
	}
}

// update makes a change that the peer has told of, unless the queue has ended. It takes the mutex.
func (q *queue) update(change func() error) (err error) {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	if q.err == nil {
		err = change()
		q.completions.Sleepers.Wake()
		q.step()
		q.handOver()
	}
	return err
}

// Err returns why the connection has ended, or nil. It takes the mutex.
func (q *queue) Err() error {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	return q.err
}

// end stops the queue, and returns the first cause that there was. It takes the mutex.
func (q *queue) end(cause error) error {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	q.fail(cause)
	q.step()
	return q.err
}

// needsWorker reports whether there is work that no caller is seeing to, and that
// cannot wait until one does. Slabs never can: other queues may be waiting for them.
func (q *queue) needsWorker() bool {
	if q.polling > 0 || q.stopped {
		return false
	}
	for i := range q.backlogs {
		if q.backlogs[i].Len() > 0 {
			return true
		}
	}
	return q.bounces.active > 0 || q.pairs.active > 0 && (q.notify != nil || q.completions.Sleepers.Any())
}

func (q *queue) handOver() {
	if q.needsWorker() {
		q.worker.Wake()
	}
}

// await returns once ready does, or ctx has ended. It lets go of the mutex meanwhile.
func (q *queue) await(ctx context.Context, ready func() bool) error {
	if ready() {
		return nil
	}
	q.polling++
	q.step()
	for start, round := completion.Now(), 1; !ready() && completion.Now()-start < spinFor; round++ {
		q.mutex.Unlock()
		if round%16 == 0 {
			runtime.Gosched() // to whoever the unlocking woke
		}
		q.mutex.Lock()
		q.step()
	}
	q.polling--
	if ready() {
		q.handOver()
		return nil
	}

	q.worker.Wake() // it finds this caller asleep
	for !ready() {
		if err := ctx.Err(); err != nil {
			return err
		}
		q.completions.Sleepers.Sleep(ctx, &q.mutex)
	}
	return nil
}

// work is the worker, until the queue ends. It takes the mutex.
func (q *queue) work() {
	for {
		select {
		case <-q.worker:
		case <-q.scope.Done():
			return
		}
		for q.workOnce() {
		}
	}
}

// workOnce takes a step, and reports whether to take another without being woken.
func (q *queue) workOnce() (again bool) {
	q.mutex.Lock()
	if q.needsWorker() {
		if again = q.step(); !again && !q.sites.copying() && !q.stopped {
			q.failOn(q.pairs.completions.Arm())
			// What came just before arming wakes nobody. After any progress, arm anew.
			again = q.step()
		}
	}
	copying := q.sites.copying() && q.polling == 0
	q.mutex.Unlock()
	if copying && !again {
		completion.Nap()
	}
	return again || copying
}
