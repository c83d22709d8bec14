package disk

import (
	"io"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/completion"
)

// retries takes failed chunks apart, so that a bad sector fails only the
// requests that need it. Even a lone request's chunk may have shared a command
// with its neighbours, because the kernel merges too. So each segment is tried
// again by itself, in the same memory, while the drive has nothing else.
type retries struct {
	failed  completion.FIFO[*chunk]
	segment int  // the next of the first chunk
	running bool // that one is with the drive
}

// retry notes what a chunk's op has done, and reports whether the chunk stays to be tried again.
func (q *queue) retry(c *chunk) bool {
	r := &q.retries
	if !r.running {
		c.arrive(0, len(c.parts), &c.op)
		if c.op.Err == nil || c.op.Err == io.ErrUnexpectedEOF || c.op.Err == unix.ETIMEDOUT {
			return false
		}
		r.failed.Push(c)
		return true
	}
	c.arrive(r.segment, r.segment+1, &c.op)
	r.running = false
	// A cancelled call's remaining segments keep the first attempt's error.
	if r.segment++; r.segment < len(c.parts) && c.group.stopped(q.batch) == nil {
		return true
	}
	r.failed.Pop()
	r.segment = 0
	return false
}

func (q *queue) startRetry() {
	r := &q.retries
	if c := r.failed.Front(); c != nil && q.submitted == 0 && q.bounces.copying.Len() == 0 {
		r.running = true
		c.prepareOp(c.Segments[r.segment:][:1])
		q.submit(c)
	}
}
