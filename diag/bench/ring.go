package bench

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/peer"
)

const (
	maxRingMessage = 64 << 10
	maxRingRate    = 100e6
)

// RingOptions describe one end of a ring benchmark.
type RingOptions struct {
	// Conn also says where a server's ring is: on its GPU or, for -1, in host
	// memory. Its Timeout also bounds the instrument's wait for replies.
	Conn peerlane.ConnOptions

	// Rate is in messages a second, by default 10,000. It and the rest are the
	// instrument's to choose.
	Rate float64
	// Size is the length of a message and of its reply, RPC header included: by
	// default 32 bytes, and at most 64 KiB.
	Size int64
	// SlotSize is that of the slots and of the replies: by default Size, rounded up to 16.
	SlotSize int64
	// Slots is 1024 by default.
	Slots int
	// Reliable asks for a reliable connection.
	Reliable bool
	// Duration is how long to go on sending, by default 5 seconds.
	Duration time.Duration

	_ struct{}
}

// RingResult is what a ring benchmark measured. It is the same at both ends,
// but that a server's Histogram is empty.
type RingResult struct {
	Rate  float64 `json:"rate"`
	Size  int64   `json:"size"`
	Slots int     `json:"slots"`

	// Messages were sent. The Unsent were due too, but the time ran out first.
	Messages          int64   `json:"messages"`
	Unsent            int64   `json:"unsent"`
	Unanswered        int64   `json:"unanswered"`
	Seconds           float64 `json:"seconds"`
	MessagesPerSecond float64 `json:"messages_per_second"`
	// Latency and Histogram are of whole round trips. Each starts when its message
	// was due, so that a stall counts against all that it delays.
	Latency   Latency `json:"latency_seconds"`
	Histogram []Bin   `json:"histogram"`
	// Allocations are those of the instrument's whole process.
	Allocations uint64 `json:"allocations"`

	// Routes are those of the bytes that the ring published or, if it was
	// connected by hand, of those that the instrument sent.
	Routes     peerlane.Routes   `json:"routes"`
	Instrument peerlane.RingInfo `json:"instrument"`
	// Ring is nil for a ring that was connected by hand.
	Ring *RingReport `json:"ring"`

	_ struct{}
}

// RingReport is a benchmark as the ring saw it, the warm-up included.
type RingReport struct {
	peerlane.RingInfo
	// Consumer is "cpu": no kernel ran.
	Consumer string `json:"consumer"`
	// GPU is nil for host memory.
	GPU    *int                `json:"gpu"`
	Counts peerlane.RingCounts `json:"counts"`

	_ struct{}
}

// ringWork is what the instrument asks of a server. It ends the run with its
// result, which the server answers with its report.
type ringWork struct {
	Size     int64 `json:"size"`
	SlotSize int64 `json:"slot_size"`
	Slots    int   `json:"slots"`
	Reliable bool  `json:"reliable"`
}

func (w ringWork) options() (peerlane.RingOptions, error) {
	stride := cmp.Or(w.SlotSize, (w.Size+15)&^15)
	o := peerlane.RingOptions{Slots: w.Slots, SlotSize: stride, ReplySize: stride, Reliable: w.Reliable, Spin: -1}
	if w.Size < peerlane.RPCHeaderSize || w.Size > maxRingMessage {
		return o, fmt.Errorf("a message of %d bytes is not between its header's %d and 64 KiB", w.Size, peerlane.RPCHeaderSize)
	}
	if stride < w.Size || stride > maxRingMessage {
		return o, fmt.Errorf("a slot of %d bytes is not between a message's %d and 64 KiB", stride, w.Size)
	}
	return o, o.Check()
}

// settle fills in the defaults, and checks the instrument's choices.
func (o *RingOptions) settle() (ringWork, peerlane.RingOptions, error) {
	o.Rate, o.Duration, o.Conn.GPU = cmp.Or(o.Rate, 10_000), cmp.Or(o.Duration, 5*time.Second), -1
	w := ringWork{Size: cmp.Or(o.Size, 32), SlotSize: o.SlotSize, Slots: cmp.Or(o.Slots, 1024), Reliable: o.Reliable}
	shape, err := w.options()
	switch {
	case err != nil:
		err = fmt.Errorf("%w: %w", ErrOptions, err)
	case !(o.Rate >= 1 && o.Rate <= maxRingRate):
		err = fmt.Errorf("%w: %v messages a second are not between 1 and %.0f", ErrOptions, o.Rate, maxRingRate)
	case o.Duration < 0:
		err = fmt.Errorf("%w: its duration cannot be negative", ErrOptions)
	}
	return w, shape, err
}

// RunRing plays an instrument, in host memory, against a peer that runs
// [ServeRing]. meet is as for [RunRDMA].
func RunRing(ctx context.Context, m *peerlane.Manager, meet peer.Meet, o RingOptions) (r *RingResult, err error) {
	w, shape, err := o.settle()
	if err != nil {
		return nil, err
	}
	err = peer.Converse(ctx, m, meet, o.Conn, func(session *peer.Session) error {
		if err := session.Tell(ctx, w); err != nil {
			return err
		}
		// A server that has no memory for the ring says so here.
		if err := session.Hear(ctx, new(ringWork)); err != nil {
			return err
		}
		return withSender(ctx, m, shape, func(b *peerlane.Buffer) (*peerlane.RingSender, error) {
			return session.Conn.OpenRingSender(ctx, b, shape)
		}, func(s *peerlane.RingSender, memory []byte) error {
			if r, err = play(ctx, s, memory, w, o); err != nil {
				return err
			}
			brief := *r
			brief.Histogram = []Bin{} // it would not fit in a note
			if err := session.Tell(ctx, brief); err != nil {
				return err
			}
			var report RingReport
			err := session.Hear(ctx, &report)
			r.join(&report)
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return r, nil
}

// RunRingByHand is [RunRing] against any ring of that shape whose consumer
// answers with the request's ID, such as a kernel. exchange gives that ring the
// instrument's endpoint, and returns the ring's once it is connected.
func RunRingByHand(ctx context.Context, m *peerlane.Manager, exchange func(peerlane.RingEndpoint) (peerlane.RingEndpoint, error), o RingOptions) (r *RingResult, err error) {
	w, shape, err := o.settle()
	if err != nil {
		return nil, err
	}
	shape.Link = &o.Conn
	err = withSender(ctx, m, shape, func(b *peerlane.Buffer) (*peerlane.RingSender, error) {
		return m.NewRingSender(ctx, b, netip.Addr{}, shape)
	}, func(s *peerlane.RingSender, memory []byte) error {
		theirs, err := exchange(s.Endpoint())
		if err == nil {
			err = s.Connect(theirs)
		}
		if err == nil {
			r, err = play(ctx, s, memory, w, o)
		}
		return err
	})
	return r, err
}

func withSender(ctx context.Context, m *peerlane.Manager, shape peerlane.RingOptions, open func(*peerlane.Buffer) (*peerlane.RingSender, error), use func(*peerlane.RingSender, []byte) error) error {
	buffer, err := allocate(ctx, m, -1, shape.SenderSize())
	if err != nil {
		return err
	}
	defer buffer.Close()
	s, err := open(buffer)
	if err != nil {
		return err
	}
	defer s.Close()
	return use(s, buffer.Bytes())
}

// join adds the ring's side to the instrument's.
func (r *RingResult) join(report *RingReport) {
	r.Ring, r.Routes = report, peerlane.Routes{}
	if report.Route == peerlane.Direct {
		r.Routes.Direct = report.Counts.Bytes
	} else {
		r.Routes.Host = report.Counts.Bytes
	}
}
