package nic

import (
	"context"
	"fmt"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/route"
)

// Range is one end's part in moving a range.
//
// The sender offers its length. The receiver posts a receive for each chunk,
// into its region or into a ring of slabs, and grants the sender that many. So
// neither needs to know the other's means, and no key leaves either.
type Range struct {
	Region         *Region
	Offset, Length int64
	Stream         uintptr
	Progress       func(bytes int64)
}

// SendRange moves a range to the peer's ReceiveRange.
func (c *Conn) SendRange(ctx context.Context, q Range) (route.Tally, error) {
	return c.runRange(ctx, OpSend, c.sendTurn, q, func(e *errand) error {
		c.mutex.Lock()
		c.outgoing = e
		c.mutex.Unlock()
		return c.said(c.control.writeNumber(frameOffer, e.Length))
	})
}

// ReceiveRange takes what the peer's SendRange moves.
func (c *Conn) ReceiveRange(ctx context.Context, q Range) (route.Tally, error) {
	return c.runRange(ctx, OpReceive, c.receiveTurn, q, func(e *errand) error {
		select {
		case length := <-c.offers:
			if length > e.Length {
				return c.end(fmt.Errorf("%w: a range of %d bytes was sent to a receiver with room for %d", ErrDisconnected, length, e.Length))
			}
			e.Length = length
			return nil
		case <-c.ended:
			return c.Err()
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

func (c *Conn) runRange(ctx context.Context, op Op, turn completion.Signal, q Range, agree func(*errand) error) (route.Tally, error) {
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return route.Tally{}, ctx.Err()
	}
	e := &errand{Message: Message{Op: op, Region: q.Region, Offset: q.Offset, Length: q.Length, Stream: q.Stream}, ranged: true, submitted: completion.Now()}
	if err := c.startRange(ctx, e, agree); err != nil {
		return route.Tally{}, err
	}

	c.mutex.Lock()
	defer c.mutex.Unlock()
	err := c.follow(ctx, e, q.Progress)
	if err != nil {
		c.fail(fmt.Errorf("%w: a range was cancelled", ErrDisconnected))
		c.step()
	}
	if e.arrived && e.Length > 0 {
		// The peer's word counts for more than an acknowledgement that never came.
		tally := route.Tally{StepDown: e.result.Tally.StepDown, Remark: e.result.Tally.Remark}
		tally.Count(e.Region.Means.Route(), dmaplan.NoWindow, e.Length)
		e.result.Tally, err = tally, nil
	}
	if op == OpSend {
		c.outgoing = nil
	}
	e.result.Err, e.result.Latency = err, completion.Now()-e.submitted
	c.totals.Record(op == OpSend, &e.result.Completion)
	return e.result.Tally, err
}

func (c *Conn) startRange(ctx context.Context, e *errand, agree func(*errand) error) (err error) {
	c.using.RLock()
	defer c.using.RUnlock()
	if err = c.Err(); err == nil {
		err = ctx.Err()
	}
	if err == nil {
		err = c.admit(e, &checked{})
	}
	if err == nil {
		err = agree(e)
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if err != nil || e.Length == 0 {
		c.finish(e, completion.Now())
	} else {
		c.enqueue(e)
		c.step()
		c.handOver()
	}
	return err
}

// follow sees a range through, with the mutex but for telling the peer and the caller.
func (c *Conn) follow(ctx context.Context, e *errand, progress func(int64)) error {
	var granted, reported int64
	moved := func() int64 {
		if e.Length == 0 {
			return 0
		}
		return e.result.Tally.Bytes[e.Region.Means.Route()]
	}
	over := func() bool { return e.finished && (e.Op == OpReceive || e.arrived || c.stopped) }
	owed := func() bool { return e.Op == OpReceive && e.credit > granted }
	for finished := false; !finished; {
		if err := c.await(ctx, func() bool { return over() || owed() || moved() > reported }); err != nil {
			return err
		}
		if finished = over(); !finished && ctx.Err() != nil {
			return ctx.Err()
		}
		credit, grant, bytes, whole := e.credit, owed() && !finished, moved(), finished && e.result.Err == nil
		c.mutex.Unlock()
		if grant {
			_ = c.said(c.control.writeNumber(frameCredit, credit))
		} else if whole && e.Op == OpReceive {
			_ = c.said(c.control.writeNumber(frameArrived, bytes))
		}
		if progress != nil && bytes > reported {
			progress(bytes)
		}
		c.mutex.Lock()
		granted, reported = credit, bytes
	}
	if e.Op == OpReceive {
		return e.result.Err
	} else if !e.arrived {
		return c.err
	}
	return nil
}

// heedRange takes a frame about a range.
func (c *Conn) heedRange(kind frameKind, n int64) error {
	if n < 0 {
		return breach("a range's frame holds %d", n)
	}
	if kind == frameOffer {
		select {
		case c.offers <- n:
			return nil
		default:
			return breach("it offers two ranges at once")
		}
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	switch e := c.outgoing; {
	case c.err != nil:
	case e != nil && kind == frameCredit:
		e.credit = n
	case e != nil && n == e.Length && e.cut == e.Length:
		e.arrived, c.news = true, true
	default:
		return breach("it answers a range that was not sent")
	}
	c.step()
	c.handOver()
	return nil
}
