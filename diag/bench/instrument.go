package bench

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"github.com/peerlane/peerlane"
)

const (
	// warmUp messages come before the time starts.
	warmUp = 16
	// stragglers is how long replies may still come after the last message's.
	stragglers = 100 * time.Millisecond
)

// instrument sends at a set rate, and times the replies. A reply names only its
// slot, so the instrument never laps the newest message that has been answered.
type instrument struct {
	now  func() time.Duration
	send func(slot int, due time.Duration) error
	// poll appends the slots of the replies that have come.
	poll     func(slots []int) ([]int, error)
	patience time.Duration

	slots []awaited
	// sent counts the messages, and reached those up to the newest that has been answered.
	sent, reached int64
	replies       []int
	trips         histogram
}

type awaited struct {
	number int64
	due    time.Duration
	open   bool
}

// run sends up to count messages within the duration, and waits for their
// replies. It returns how many it sent.
func (in *instrument) run(ctx context.Context, rate float64, count int64, duration time.Duration) (sent int64, err error) {
	in.trips = histogram{}
	clear(in.slots)
	start := in.now()
	waitingSince := start
	for ctx.Err() == nil {
		if in.replies, err = in.poll(in.replies[:0]); err != nil {
			return sent, err
		}
		now := in.now()
		for _, slot := range in.replies {
			if a := &in.slots[slot]; a.open {
				in.trips.add(now - a.due)
				a.open, in.reached, waitingSince = false, max(in.reached, a.number+1), now
			}
		}

		due := start + time.Duration(float64(sent)/rate*1e9)
		finished := sent == count || sent > 0 && max(now, due)-start >= duration
		owed, silence := in.sent > in.reached, now-waitingSince
		shut := in.sent-in.reached >= int64(len(in.slots)-1)
		switch {
		// Silence at the end is loss, unless it has lasted a lap.
		case finished && (in.trips.count == sent || !owed && silence > stragglers || silence > in.patience && in.trips.count > 0 && !shut):
			return sent, nil
		case owed && silence > in.patience:
			return sent, fmt.Errorf("no reply has come for %v, after %d of %d messages had one", in.patience, in.trips.count, sent)
		case !finished && now >= due && !shut:
			slot := int(in.sent % int64(len(in.slots)))
			if err := in.send(slot, due); err != nil {
				return sent, err
			}
			if in.slots[slot] = (awaited{in.sent, due, true}); !owed {
				waitingSince = now
			}
			in.sent++
			sent++
		}
	}
	return sent, ctx.Err()
}

// newInstrument makes one that sends RPC requests from memory, the sender's buffer.
func newInstrument(ctx context.Context, s *peerlane.RingSender, memory []byte, w ringWork) *instrument {
	origin, replies := time.Now(), make([]peerlane.RingReply, 64)
	request := peerlane.RPCHeader{Function: peerlane.RPCFunction("echo"), Length: uint32(w.Size - peerlane.RPCHeaderSize)}
	return &instrument{
		slots: make([]awaited, w.Slots), replies: make([]int, 0, len(replies)),
		now: func() time.Duration { return time.Since(origin) },
		send: func(slot int, due time.Duration) error {
			offset, err := s.Next(ctx)
			if err != nil {
				return err
			}
			request.ID, request.Timestamp = uint32(slot), uint64(origin.Add(due).UnixNano())
			request.Append(memory[offset:offset])
			_, err = s.Send(ctx, w.Size)
			return err
		},
		poll: func(slots []int) ([]int, error) {
			n, err := s.Poll(replies)
			for _, reply := range replies[:n] {
				h, err := peerlane.ParseRPCHeader(memory[reply.Offset:][:reply.Length])
				if err != nil {
					return slots, fmt.Errorf("a reply is garbled: %w", err)
				} else if !h.Response || h.Status != 0 || h.ID >= uint32(w.Slots) {
					return slots, fmt.Errorf("a reply is not the success of a request: it has status %d and ID %d", h.Status, h.ID)
				}
				slots = append(slots, int(h.ID))
			}
			return slots, err
		},
	}
}

// play measures through a connected sender.
func play(ctx context.Context, s *peerlane.RingSender, memory []byte, w ringWork, o RingOptions) (*RingResult, error) {
	in := newInstrument(ctx, s, memory, w)
	in.patience = cmp.Or(o.Conn.Timeout, 10*time.Second)
	_, err := in.run(ctx, max(o.Rate, 1000), warmUp, math.MaxInt64)
	if err != nil {
		return nil, err
	}
	r := &RingResult{Rate: o.Rate, Size: w.Size, Slots: w.Slots, Seconds: o.Duration.Seconds(), Instrument: s.Info()}
	_, r.Allocations = spent(func() { r.Messages, err = in.run(ctx, o.Rate, math.MaxInt64, o.Duration) })
	if err != nil {
		return nil, err
	}
	r.Unanswered, r.MessagesPerSecond = r.Messages-in.trips.count, float64(r.Messages)/r.Seconds
	r.Unsent = max(int64(math.Ceil(o.Rate*r.Seconds-1e-6))-r.Messages, 0)
	r.Latency, r.Histogram, r.Routes.Host = in.trips.latency(), in.trips.bins(), r.Messages*w.Size
	return r, nil
}
