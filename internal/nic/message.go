package nic

import (
	"context"
	"fmt"
	"io/fs"
	"time"

	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/memory"
)

// Op is a kind of request on a connection.
type Op uint8

const (
	OpRead Op = iota + 1
	OpWrite
	OpWriteImmediate
	OpSend
	OpReceive
)

// inward reports whether the bytes come to the local region.
func (op Op) inward() bool { return op == OpRead || op == OpReceive }

// Message is one request on a connection.
type Message struct {
	Op             Op
	Region         *Region
	Offset, Length int64
	Remote         Remote
	RemoteOffset   int64
	Immediate      uint32
	Stream         uintptr
	Tag            uint64
}

// Delivery is the end of a message.
type Delivery struct {
	completion.Completion
	Op           Op
	HasImmediate bool
	Immediate    uint32
}

// errand is a message or a range on its way.
type errand struct {
	Message
	result    Delivery
	submitted time.Duration
	next      *errand

	cut     int64 // bytes that have become pieces
	pieces  int64 // made so far
	flying  int   // pieces not yet retired
	waiting bool  // it is in a line
	held    bool  // it has a reference to its region

	// A range is sent as chunks, each on the credit of a receive that the peer has posted.
	ranged   bool
	credit   int64
	finished bool
	arrived  bool // the peer says that it has everything
}

type errandList struct{ first, last *errand }

func (l *errandList) push(e *errand) {
	if e.next = nil; l.first == nil {
		l.first = e
	} else {
		l.last.next = e
	}
	l.last = e
}

func (l *errandList) pop() *errand {
	e := l.first
	l.first = e.next
	return e
}

// check refuses a request that is wrong by itself.
func (c *Conn) check(e *errand) error {
	var size int64
	limit := c.maxMessage
	if g := e.Region; g != nil {
		if g.conn != c {
			return fmt.Errorf("%w: the region belongs to another connection", fs.ErrInvalid)
		}
		if size = g.Length; g.mr == nil {
			limit = min(limit, memory.SlabSize)
		}
	}
	switch {
	case e.Op < OpRead || e.Op > OpReceive:
		return fmt.Errorf("%w: operation %d", fs.ErrInvalid, e.Op)
	case e.Offset < 0 || e.Length < 0 || e.Offset > size || e.Length > size-e.Offset:
		return fmt.Errorf("%w: %d bytes at offset %d of a region of %d", fs.ErrInvalid, e.Length, e.Offset, size)
	case e.Op < OpSend && (e.RemoteOffset < 0 || e.RemoteOffset > e.Remote.Length || e.Length > e.Remote.Length-e.RemoteOffset):
		return fmt.Errorf("%w: %d bytes at offset %d of a remote region of %d", fs.ErrInvalid, e.Length, e.RemoteOffset, e.Remote.Length)
	case e.Op < OpSend || e.ranged || e.Length <= limit:
	case e.Op == OpReceive && limit == c.maxMessage:
		e.Length = limit // no send is longer
	default:
		return fmt.Errorf("%w: one send or receive holds at most %d bytes here, not %d; move it as a range", fs.ErrInvalid, limit, e.Length)
	}
	return nil
}

// checked is what one call has already made sure of.
type checked struct {
	region *Region
	waits  memory.Waits
}

// admit readies a request: its region is held, current, and free of earlier GPU work.
func (c *Conn) admit(e *errand, done *checked) error {
	e.result.Tag, e.result.Op = e.Tag, e.Op
	g := e.Region
	if err := c.check(e); err != nil || g == nil {
		return err
	}
	if e.held = !g.closing.Begun() && g.refs.Take(); !e.held {
		return errRegionClosed
	}
	if g != done.region && !g.current() {
		return errRegionStale
	}
	done.region = g
	e.result.Tally.StepDown, e.result.Tally.Remark = g.stepDown(), g.remark
	return done.waits.Await(g.backing, e.Stream)
}

// Post starts count requests, each of which gets exactly one completion.
func (c *Conn) Post(count int, message func(int, *Message)) error {
	now := completion.Now()
	c.using.RLock()
	defer c.using.RUnlock()
	var errands errandList
	c.mutex.Lock()
	if err := c.err; err != nil {
		c.mutex.Unlock()
		return err
	}
	c.outstanding += count
	for range count {
		if c.spare.first == nil {
			c.spare.push(new(errand))
		}
		errands.push(c.spare.pop())
	}
	c.mutex.Unlock()

	// Waiting for the GPU takes time, so it is done without the mutex.
	var done checked
	for i, e := 0, errands.first; e != nil; i, e = i+1, e.next {
		message(i, &e.Message)
		e.submitted = now
		e.result.Err = c.admit(e, &done)
	}

	c.mutex.Lock()
	defer c.mutex.Unlock()
	for errands.first != nil {
		c.enqueue(errands.pop())
	}
	c.issue()
	c.publish()
	c.handOver()
	return nil
}

// finish ends a request that has no piece left.
func (c *Conn) finish(e *errand, now time.Duration) {
	if e.held {
		if err := e.Region.release(); err != nil {
			c.releaseError = err
		}
	}
	e.result.Latency, e.finished, c.news = now-e.submitted, true, true
	if !e.ranged {
		c.totals.Record(!e.Op.inward(), &e.result.Completion)
		c.done.push(e)
	}
}

// Collect hands over up to room completions, and with wait, waits for the first.
func (c *Conn) Collect(ctx context.Context, wait bool, room int, deliver func(int, *Delivery)) (n int, err error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if wait && room > 0 {
		err = c.await(ctx, func() bool { return c.done.first != nil || c.outstanding == 0 })
	} else if c.done.first == nil {
		c.step()
	}
	for ; n < room && c.done.first != nil; n++ {
		e := c.done.pop()
		deliver(n, &e.result)
		*e = errand{}
		c.spare.push(e)
	}
	if c.outstanding -= n; n > 0 && c.outstanding == 0 {
		c.sleepers.Wake()
	}
	return n, err
}

// Outstanding returns the number of requests whose completion has not been collected.
func (c *Conn) Outstanding() int {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.outstanding
}
