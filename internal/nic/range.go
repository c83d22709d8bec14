package nic

import (
	"cmp"
	"context"
	"fmt"

	"golang.org/x/sync/semaphore"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/route"
)

// rangeState is the part of a request that only a range has.
type rangeState struct {
	ranged   bool
	credit   int64 // the chunks for which the sender has been told of a receive
	finished bool
	arrived  bool // the receiver has everything
}

// ranges lets one range at a time go each way. Its arrays are indexed by sends and receives.
type ranges struct {
	turns   [receives + 1]*semaphore.Weighted
	offers  chan int64
	current [receives + 1]*request // guarded by the queue's mutex
}

func newRanges() ranges {
	return ranges{turns: [...]*semaphore.Weighted{semaphore.NewWeighted(1), semaphore.NewWeighted(1)}, offers: make(chan int64, 1)}
}

// MoveRange runs an OpSend or OpReceive of any length, which meets the peer's next call of the other kind.
//
// The sender offers its length. The receiver posts a receive for each chunk,
// into its region or into slabs, and grants the sender that many. So neither
// needs to know the other's means, and no key leaves either.
func (c *Conn) MoveRange(ctx context.Context, m Message, progress func(bytes int64)) (route.Tally, error) {
	way := oneIf(m.Op == OpReceive)
	turn, current := c.ranges.turns[way], &c.ranges.current[way]
	if err := turn.Acquire(ctx, 1); err != nil {
		return route.Tally{}, err
	}
	defer turn.Release(1)
	r := &request{Message: m, submitted: completion.Now(), rangeState: rangeState{ranged: true}}
	if err := c.startRange(ctx, r, current); err != nil {
		return route.Tally{}, err
	}
	// The offer or the first credit need not wait for another goroutine.
	_ = c.written(c.control.flush())

	c.mutex.Lock()
	err := c.followRange(ctx, r, progress)
	if err != nil {
		c.fail(fmt.Errorf("%w: a range was cancelled", ErrDisconnected))
		c.step()
	}
	if tally := &r.result.Tally; r.arrived && r.Length > 0 {
		// That counts for more than a late cancellation, or an acknowledgement that never came.
		tally.Counts, err = route.Counts{}, nil
		tally.Count(r.Region.Means.Route(), dmaplan.NoWindow, r.Length)
	}
	*current, r.result.Err, r.result.Latency = nil, err, completion.Now()-r.submitted
	c.completions.Totals.Record(m.Op == OpSend, &r.result.Completion)
	c.mutex.Unlock()
	if m.Op == OpReceive && err == nil {
		// The sender must have its answer even if this process now exits.
		_ = c.written(c.control.flush())
	}
	return r.result.Tally, err
}

func (c *Conn) startRange(ctx context.Context, r *request, current **request) error {
	if c.scope.Enter() != nil {
		return c.Err()
	}
	defer c.scope.Leave()
	err := c.admit(r, &call{})
	if err == nil && r.Op == OpReceive {
		room := r.Length
		if r.Length, err = receive(ctx, c, c.ranges.offers); r.Length > room {
			err = c.end(fmt.Errorf("%w: a range of %d bytes was sent to a receiver with room for %d", ErrDisconnected, r.Length, room))
		}
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if r.result.Err = cmp.Or(err, c.err); r.result.Err == nil {
		if *current = r; r.Op == OpSend {
			c.control.post(frameOffer, r.Length)
		}
	}
	err = r.result.Err
	c.enqueue(r)
	c.step()
	c.handOver()
	return err
}

// followRange waits for a range's end. It lets go of the mutex to report progress.
func (c *Conn) followRange(ctx context.Context, r *request, progress func(int64)) error {
	var reported int64
	moved := func() int64 {
		if r.Length == 0 {
			return 0
		}
		return r.result.Tally.Bytes[r.Region.Means.Route()]
	}
	over := func() bool { return r.finished && (r.arrived || c.stopped) }
	for last := false; !last; {
		err := c.await(ctx, func() bool { return over() || moved() > reported })
		if last = over(); !last && cmp.Or(err, ctx.Err()) != nil {
			return ctx.Err()
		}
		if bytes := moved(); bytes > reported {
			if reported = bytes; progress != nil {
				c.mutex.Unlock()
				progress(bytes)
				c.mutex.Lock()
			}
		}
	}
	if !r.arrived {
		return c.err
	}
	return nil
}

// grant tells the sender of the receives that have been posted. The queue's owner
// does so, and not the caller, whose Progress could keep their slabs waiting.
func (s *ranges) grant(c *control) {
	if r := s.current[receives]; r != nil && r.credit < r.chunks {
		r.credit = r.chunks
		c.post(frameCredit, r.credit)
	}
}

func (s *ranges) takeAnswer(kind frameKind, n int64) error {
	switch r := s.current[sends]; {
	case r != nil && kind == frameCredit:
		r.credit = n
	case r != nil && n == r.Length && r.planned == r.Length:
		r.arrived = true
	default:
		return breach("it answers a range that was not sent")
	}
	return nil
}
