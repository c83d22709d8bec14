package main

// #include "call.h"
import "C"

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/peerlane/peerlane"
)

// supply is something that a ring's end polls or waits for.
type supply[T any] interface {
	Poll([]T) (int, error)
	Wait(context.Context, []T) (int, error)
	// put hands things over at an address in C.
	put(C.uintptr_t, []T)
}

// tray is room for one poll, so that polling allocates nothing.
type tray[T any] struct {
	mutex sync.Mutex
	room  []T
}

// gather does one of the calls that call.h says poll.
func (t *tray[T]) gather(c *call, r *ring, spin time.Duration, from supply[T]) error {
	capacity := int(min(c.position, C.uint64_t(len(t.room))))
	if c.number == C.PL_RING_SLEEP {
		return t.await(c, r, from, capacity)
	}
	budget := time.Duration(c.number)
	if c.number = C.int64_t(spin); spin >= 0 {
		budget = min(budget, spin)
	}
	for start := time.Now(); ; {
		if err := t.poll(c, from, capacity); err != nil || c.count > 0 || time.Since(start) >= budget {
			return err
		}
	}
}

func (t *tray[T]) poll(c *call, from supply[T], capacity int) error {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	n, err := from.Poll(t.room[:capacity])
	from.put(c.out, t.room[:n])
	c.count = C.uint64_t(n)
	return err
}

func (t *tray[T]) await(c *call, r *ring, from supply[T], capacity int) error {
	return startJob(c, r.owner, func(ctx context.Context, j *job) error {
		room := make([]T, capacity)
		n, err := from.Wait(ctx, room)
		j.deliver = func(c *call) error {
			from.put(c.out, room[:n])
			c.count = C.uint64_t(n)
			return nil
		}
		return err
	})
}

type consumer struct {
	*peerlane.Ring
	kernel   bool
	messages tray[peerlane.RingMessage]
	rounds   tray[struct{}]

	// held has each slot's newest message, since C's copy lacks the private part.
	holding sync.Mutex
	held    []peerlane.RingMessage
}

func (o ringOptions) consumer(r *peerlane.Ring, err error) (*consumer, error) {
	if err != nil {
		return nil, err
	}
	end := &consumer{Ring: r, kernel: o.Kernel, held: make([]peerlane.RingMessage, o.Slots)}
	end.messages.room = make([]peerlane.RingMessage, o.Slots)
	return end, nil
}

func (end *consumer) put(out C.uintptr_t, messages []peerlane.RingMessage) {
	end.holding.Lock()
	defer end.holding.Unlock()
	to := array[C.struct_peerlane_ring_message](out, len(messages))
	for i, m := range messages {
		end.held[m.Slot] = m
		to[i] = C.struct_peerlane_ring_message{
			number: C.uint64_t(m.Number), offset: C.uint64_t(m.Offset), length: C.uint64_t(m.Length),
			reply_offset: C.uint64_t(m.ReplyOffset), slot: C.uint32_t(m.Slot), sequence: C.uint32_t(m.Sequence),
		}
	}
}

func collectMessages(c *call, r *ring, end *consumer) error {
	return end.messages.gather(c, r, r.spin, end)
}

func answer(c *call, _ *ring, end *consumer) error {
	from := *at[C.struct_peerlane_ring_message](c.in)
	var message peerlane.RingMessage // which Answer refuses
	end.holding.Lock()
	if int(from.slot) < len(end.held) && end.held[from.slot].Number == uint64(from.number) {
		message = end.held[from.slot]
	}
	end.holding.Unlock()
	return end.Answer(message, int64(c.count))
}

// serving never finds anything.
type serving struct{ end *consumer }

func (s serving) Poll([]struct{}) (int, error)                        { return s.end.Poll(nil) }
func (s serving) Wait(ctx context.Context, _ []struct{}) (int, error) { return 0, s.end.Serve(ctx) }
func (s serving) put(C.uintptr_t, []struct{})                         {}

func serve(c *call, r *ring, end *consumer) error {
	if !end.kernel {
		return fmt.Errorf("%w: the ring has no kernel to serve", peerlane.ErrInvalid)
	}
	// Only Serve knows how long the ring has been idle, so a ring that may sleep goes to it at once.
	return end.rounds.gather(c, r, min(r.spin, 0), serving{end})
}

type sender struct {
	*peerlane.RingSender
	replies tray[peerlane.RingReply]
	offsets tray[int64]
	// long messages may have more writes than the NIC's queue holds, so that a mere poll would cut them short.
	long bool
}

func (o ringOptions) sender(s *peerlane.RingSender, err error) (*sender, error) {
	if err != nil {
		return nil, err
	}
	end := &sender{RingSender: s, long: o.Lead > 255*o.PacketSize}
	end.replies.room, end.offsets.room = make([]peerlane.RingReply, o.Slots), make([]int64, 1)
	return end, nil
}

func (end *sender) put(out C.uintptr_t, replies []peerlane.RingReply) {
	to := array[C.struct_peerlane_ring_reply](out, len(replies))
	for i, reply := range replies {
		to[i] = C.struct_peerlane_ring_reply{offset: C.uint64_t(reply.Offset), length: C.uint64_t(reply.Length)}
	}
}

func collectReplies(c *call, r *ring, end *sender) error {
	return end.replies.gather(c, r, r.spin, end)
}

// freeSlot finds the offset of the next slot to fill.
type freeSlot struct{ end *sender }

// over has a waiting call look just once.
var over = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

func (f freeSlot) Poll(offset []int64) (int, error) {
	if n, err := f.Wait(over, offset); err != context.Canceled {
		return n, err
	}
	return 0, nil
}

func (f freeSlot) Wait(ctx context.Context, offset []int64) (n int, err error) {
	if offset[0], err = f.end.Next(ctx); err != nil {
		return 0, err
	}
	return 1, nil
}

func (f freeSlot) put(out C.uintptr_t, offset []int64) { copy(array[int64](out, 1), offset) }

func nextSlot(c *call, r *ring, end *sender) error {
	return end.offsets.gather(c, r, r.spin, freeSlot{end})
}

func send(c *call, r *ring, end *sender) error {
	length := int64(c.position)
	if c.number == C.PL_RING_SLEEP {
		return startJob(c, r.owner, func(ctx context.Context, j *job) error {
			number, err := end.Send(ctx, length)
			j.deliver = func(c *call) error { *at[uint64](c.out) = number; return nil }
			return err
		})
	}
	if c.number = 0; end.long {
		return nil
	}
	c.number = C.int64_t(r.spin)
	number, err := end.Send(over, length)
	if err == nil {
		*at[uint64](c.out), c.count = number, 1
	} else if err != context.Canceled {
		return err
	}
	return nil
}
