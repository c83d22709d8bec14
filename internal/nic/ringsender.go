package nic

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"net/netip"

	"github.com/peerlane/peerlane/internal/ring"
)

// RingSender is the end that writes.
type RingSender struct {
	RingEnd
	books   *ring.Sender
	flushed int64 // replies
}

// NewRingSender makes a sender that is to be connected by hand.
func (r *Engine) NewRingSender(ctx context.Context, peer netip.Addr, o RingOptions) (*RingSender, error) {
	s := &RingSender{RingEnd: RingEnd{sender: true}}
	return s, s.open(ctx, r, o, s, func(ctx context.Context) error { return s.byHand(ctx, peer) })
}

// OpenRingSender makes a sender for the peer's OpenRing.
func (c *Conn) OpenRingSender(ctx context.Context, o RingOptions) (*RingSender, error) {
	s := &RingSender{RingEnd: RingEnd{sender: true}}
	return s, s.open(ctx, c.engine, o, s, func(ctx context.Context) error { return s.over(ctx, c) })
}

func (s *RingSender) build(context.Context) error {
	s.books = ring.NewSender(ring.SenderConfig{
		Shape: s.Shape, Completions: s.completions, Pair: s.pair, Depth: s.depth, Source: s.local(s.Slots), Replies: s.local(s.replies),
	})
	return nil
}

func (s *RingSender) start(peer RingEndpoint) error {
	return s.books.Start(ring.Memory{Address: peer.Address, Key: peer.Key}, s.nic.MTU, s.FirstSequence)
}

// Step flushes the replies as they come, so that none is handed over before that.
func (s *RingSender) Step() (progress bool, err error) {
	if progress, err = s.books.Step(); err == nil && s.flushed < s.books.Answers {
		if err = s.replies.Flush(); err == nil {
			s.flushed = s.books.Answers
		}
	}
	return progress, err
}

func (s *RingSender) Sending() bool          { return s.books.Sending() }
func (s *RingSender) restless() bool         { return false }
func (s *RingSender) stop()                  {}
func (s *RingSender) moved() (in, out int64) { return s.books.AnswerBytes, s.books.Bytes }

// Next waits until the next message's slot may be filled, and returns its offset.
func (s *RingSender) Next(ctx context.Context) (offset int64, err error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if err := s.awaitSlot(ctx); err != nil {
		return 0, err
	}
	slot, _ := s.books.Next()
	return int64(slot) * s.SlotSize, nil
}

func (s *RingSender) awaitSlot(ctx context.Context) error {
	free := func() bool {
		_, free := s.books.Next()
		return free && s.usable() == nil
	}
	if free() {
		return nil
	}
	return s.await(ctx, free)
}

// Send writes the start of the next slot to the ring, and returns the message's number.
func (s *RingSender) Send(ctx context.Context, length int64) (number uint64, err error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if err := cmp.Or(s.usable(), s.books.Check(length)); err != nil {
		return 0, err
	}
	if err := s.awaitSlot(ctx); err != nil {
		return 0, err
	}
	sent := s.books.Sent
	if s.failOn(s.books.Send(length)); !s.books.Posted() {
		if err := s.await(ctx, func() bool { return s.books.Posted() || s.books.Sent > sent+1 }); err != nil {
			s.fail(fmt.Errorf("%w: a message was cut short: %w", ErrDisconnected, err))
		}
	}
	return uint64(sent), s.err
}

// Collect takes back the last call's replies, and hands over up to room new ones.
func (s *RingSender) Collect(ctx context.Context, wait bool, room int, put func(i int, offset, length int64)) (int, error) {
	if s.ReplySize == 0 {
		return 0, fmt.Errorf("%w: the ring has no replies", fs.ErrInvalid)
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.usable() == nil {
		s.failOn(s.books.Return())
	}
	return s.gather(ctx, wait, room, func(i int) bool {
		if s.flushed < s.books.Answers {
			return false
		}
		offset, length, ok := s.books.Take()
		if ok {
			put(i, s.SlotBytes()+offset, length)
		}
		return ok
	})
}
