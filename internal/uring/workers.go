package uring

import "sync"

// maxWorkers bounds the threads that one queue keeps blocked.
const maxWorkers = 64

// workers run ops by blocking system calls.
type workers struct {
	// ring, if there is one, is where the queue's owner sleeps.
	ring       *ring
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
		_ = op.Run()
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
