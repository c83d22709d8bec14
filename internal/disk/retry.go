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
	r.running, r.segment = false, c.nextAttempt(r.segment)
	err := c.group.stopped()
	if err == nil && r.segment < len(c.parts) {
		return true
	}
	for i := r.segment; i < len(c.parts); i++ {
		if p := &c.parts[i]; !p.hopeless {
			p.arrived, p.err = 0, err
		}
	}
	r.failed.Pop()
	r.segment = 0
	return false
}

// nextAttempt returns the segment to try after one. A read that fails may leave
// anything in its sectors of the slab, so neighbours that share one are read again.
func (c *chunk) nextAttempt(last int) int {
	next := last + 1
	if c.parts[last].hopeless = c.op.Err != nil; c.op.Err != nil && c.Bounced && !c.op.Write {
		for next > 0 && c.Segments[next-1].FileOffset+c.Segments[next-1].Length > c.op.Offset {
			next--
		}
	}
	for next < len(c.parts) && c.parts[next].hopeless {
		next++
	}
	return next
}

func (q *queue) startRetry() {
	r := &q.retries
	if c := r.failed.Front(); c != nil && q.submitted == 0 && q.bounces.copying.Len() == 0 {
		r.running = true
		c.prepareOp(c.Segments[r.segment:][:1])
		q.submit(c)
	}
}
