package peerlane

import (
	"context"
	"net/netip"

	"github.com/peerlane/peerlane/internal/ring"
)

// RingSender plays the instrument: it writes to a [Ring] and receives its replies.
// Its buffer, in host or GPU memory, has slots as the ring's does, and message
// number n goes from its slot n % Slots to the ring's.
//
// One goroutine may send while another waits for replies.
type RingSender struct {
	ringEnd
	sender *ring.SenderEnd
}

func newRingSender(s *ring.SenderEnd, err error) (*RingSender, error) {
	if err != nil {
		return nil, err
	}
	return &RingSender{ringEnd{&s.End}, s}, nil
}

// OpenRingSender is the other end of [Conn.OpenRing]. It uses the first
// [RingOptions.SenderSize] bytes of the buffer.
func (c *Conn) OpenRingSender(ctx context.Context, b *Buffer, options RingOptions) (*RingSender, error) {
	return newRingSender(c.rings.OpenSender(ctx, c.conn, netip.Addr{}, options.convert(b)))
}

// NewRingSender is [Conn.OpenRingSender] for a ring that is connected by hand, as in [Manager.NewRing].
func (m *Manager) NewRingSender(ctx context.Context, b *Buffer, peer netip.Addr, options RingOptions) (*RingSender, error) {
	return newRingSender(m.rings.OpenSender(ctx, nil, peer, options.convert(b)))
}

// Next returns the offset in the buffer of the next message's slot, once the NIC
// has finished reading the last message from it, and has room for another.
func (s *RingSender) Next(ctx context.Context) (offset int64, err error) { return s.sender.Next(ctx) }

// Send gives the NIC the first length bytes of the next slot, which must be in
// place: it waits for no GPU work. It returns the message's number. It allocates
// nothing.
//
// It waits as Next does. On a reliable connection that lasts for as long as nobody
// polls the ring, so give ctx a deadline. If ctx ends, nothing has been sent;
// but a message of over 256 writes may have been cut short, which stops the sender.
func (s *RingSender) Send(ctx context.Context, length int64) (number uint64, err error) {
	return s.sender.Send(ctx, length)
}

// RingReply is where a reply lies in the sender's buffer. Only its bytes, such
// as an [RPCHeader], say which message it answers.
type RingReply struct {
	Offset, Length int64

	_ struct{}
}

// Wait fills replies with those that have come, waiting for the first, and
// returns their number. Their bytes stay until the next Wait or Poll. Replies
// can be lost, so give ctx a deadline.
func (s *RingSender) Wait(ctx context.Context, replies []RingReply) (int, error) {
	return s.collect(ctx, true, replies)
}

// Poll is Wait without the waiting.
func (s *RingSender) Poll(replies []RingReply) (int, error) {
	return s.collect(context.Background(), false, replies)
}

func (s *RingSender) collect(ctx context.Context, wait bool, replies []RingReply) (int, error) {
	return s.sender.Collect(ctx, wait, len(replies), func(i int, offset, length int64) {
		replies[i] = RingReply{Offset: offset, Length: length}
	})
}
