package bench

import (
	"cmp"
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/peer"
)

// ServeRing is the other end of one [RunRing]. It runs no kernel: the CPU
// answers each message as it is published, with a reply that already lies in the
// ring's memory.
func ServeRing(ctx context.Context, m *peerlane.Manager, meet peer.Meet, o RingOptions) (*RingResult, error) {
	var r RingResult
	err := peer.Converse(ctx, m, meet, o.Conn, func(session *peer.Session) error {
		var w ringWork
		if err := session.HearRequest(ctx, &w); err != nil {
			return err
		}
		shape, err := w.options()
		if err != nil {
			return err
		}
		buffer, err := allocate(ctx, m, o.Conn.GPU, shape.RingSize())
		if err != nil {
			return err
		}
		defer buffer.Close()
		if err := writeReplies(buffer, shape, w.Size); err != nil {
			return err
		}
		if err := session.Tell(ctx, w); err != nil {
			return err
		}
		ring, err := session.Conn.OpenRing(ctx, buffer, shape)
		if err != nil {
			return err
		}
		defer ring.Close()

		over := errors.New("the instrument has finished")
		group, running := errgroup.WithContext(ctx)
		group.Go(func() error { return cmp.Or(session.Hear(running, &r), over) })
		group.Go(func() error { return answerAll(running, ring, w.Size) })
		if err := group.Wait(); err != over {
			return err
		}
		report := &RingReport{RingInfo: ring.Info(), Consumer: "cpu", Counts: ring.Counts()}
		if o.Conn.GPU >= 0 {
			report.GPU = new(o.Conn.GPU)
		}
		r.join(report)
		return session.Tell(ctx, report)
	})
	if err != nil {
		return nil, err
	}
	return &r, nil
}

// writeReplies gives each slot a reply whose ID is the slot's number, as its requests' is.
func writeReplies(buffer *peerlane.Buffer, shape peerlane.RingOptions, size int64) error {
	replies := make([]byte, int64(shape.Slots)*shape.ReplySize)
	for slot := range shape.Slots {
		header := peerlane.RPCHeader{Response: true, ID: uint32(slot), Length: uint32(size - peerlane.RPCHeaderSize)}
		header.Append(replies[int64(slot)*shape.ReplySize:][:0])
	}
	_, err := buffer.WriteAt(replies, int64(shape.Slots)*shape.SlotSize)
	return err
}

func answerAll(ctx context.Context, ring *peerlane.Ring, size int64) error {
	messages := make([]peerlane.RingMessage, 64)
	for {
		n, err := ring.Wait(ctx, messages)
		if err != nil {
			return err
		}
		for _, message := range messages[:n] {
			// The ring counts overruns.
			if err := ring.Answer(message, size); err != nil && !errors.Is(err, peerlane.ErrOverrun) {
				return err
			}
		}
	}
}
