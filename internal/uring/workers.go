package uring

import "sync"

const (
	// maxWorkers bounds the threads that one queue keeps blocked, and maxPerDevice those of all
	// a device's queues. A goroutine that waits its turn holds none, and waits only for that device.
	maxWorkers   = 64
	maxPerDevice = 128
)

// turns has an element for each blocking system call that a device is serving.
type turns chan struct{}

var deviceTurns sync.Map // device → turns

func turnsOf(device uint64) turns {
	t, known := deviceTurns.Load(device)
	if !known {
		t, _ = deviceTurns.LoadOrStore(device, make(turns, maxPerDevice))
	}
	return t.(turns)
}

func (t turns) run(op *Op) {
	t <- struct{}{}
	_ = op.Run()
	<-t
}

// workers run ops by blocking system calls.
type workers struct {
	// ring, if there is one, is where the queue's owner sleeps.
	ring       *ring
	turns      turns
	todo, over chan *Op
	woken      chan struct{}
	running    sync.WaitGroup
	started    int
	held       int
}

func (w *workers) push(op *Op) {
	w.held++
	if w.started < min(w.held, maxWorkers) {
		w.started++
		w.running.Go(w.work)
	}
	w.todo <- op
}

func (w *workers) work() {
	for op := range w.todo {
		w.turns.run(op)
		if w.over <- op; w.ring != nil {
			w.ring.wake()
		}
	}
}

func (w *workers) collect(over []*Op, wait bool) []*Op {
	before := len(over)
	if wait {
		select {
		case op := <-w.over:
			over = append(over, op)
		case <-w.woken:
		}
	}
	for len(w.over) > 0 {
		over = append(over, <-w.over)
	}
	w.held -= len(over) - before
	return over
}

// close waits, because a worker wakes the ring after it has handed its op over.
func (w *workers) close() {
	close(w.todo)
	w.running.Wait()
}
