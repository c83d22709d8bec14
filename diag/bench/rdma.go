package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/peer"
	"github.com/peerlane/peerlane/rdma"
)

// What the commands meet for, as [peer.Meeting.Service].
const (
	RDMAService = "bench rdma"
	RingService = "bench ring"
)

// RDMAOptions describe one end of an RDMA benchmark. The defaults are perftest's.
type RDMAOptions struct {
	// Conn also says where the buffer is: on its GPU or, for -1, in host memory.
	// The client's QueuePairs default to 1, and its Depth, the messages in flight
	// on each, to 128.
	Conn peerlane.ConnOptions

	// Op is "write", which is the default, "read" or "send". It and the next
	// three are the client's to choose.
	Op string
	// Latency measures one message at a time, rather than bandwidth.
	Latency bool
	// Size is the length of a message: by default 64 KiB, or 2 bytes for latency.
	Size int64
	// Duration is how long to go on starting messages, by default 5 seconds.
	Duration time.Duration

	// MaxSize is the largest Size that a server takes, by default 1 GiB.
	MaxSize int64

	_ struct{}
}

// RDMAResult is what an RDMA benchmark measured. The figures from Bytes to
// Latency are the client's at both ends; the rest is each end's own.
type RDMAResult struct {
	Op    string `json:"op"`
	Size  int64  `json:"size"`
	Depth int    `json:"depth"`

	Bytes             int64   `json:"bytes"`
	Messages          int64   `json:"messages"`
	Seconds           float64 `json:"seconds"`
	BytesPerSecond    float64 `json:"bytes_per_second"`
	MessagesPerSecond float64 `json:"messages_per_second"`
	// Halved is set if Latency is half of a round trip, as it is for writes and
	// sends. Latency is nil if bandwidth was measured.
	Halved  bool     `json:"halved"`
	Latency *Latency `json:"latency_seconds"`

	// CPUSeconds and Allocations are those of the whole process. A server's
	// include the warm-up.
	CPUSeconds  float64 `json:"cpu_seconds"`
	Allocations uint64  `json:"allocations"`

	// Routes, Reasons and StepDowns are as in [Result].
	Routes    peerlane.Routes   `json:"routes"`
	Reasons   []string          `json:"reasons"`
	StepDowns []peerlane.Reason `json:"step_downs"`
	// GPU is nil for host memory.
	GPU                 *int              `json:"gpu"`
	Path                rdma.Path         `json:"path"`
	QueuePairs          int               `json:"queue_pairs"`
	Registration        peerlane.Means    `json:"registration"`
	RegistrationReasons []peerlane.Reason `json:"registration_reasons"`

	_ struct{}
}

// The ends say these in turn: the client its workload, each its region, and the
// client its score.
type (
	workload struct {
		Op      string `json:"op"`
		Latency bool   `json:"latency"`
		Size    int64  `json:"size"`
		Depth   int    `json:"depth"`
	}
	score struct {
		Messages int64    `json:"messages"`
		Seconds  float64  `json:"seconds"`
		Latency  *Latency `json:"latency"`
	}
)

var ops = map[string]peerlane.Op{"write": peerlane.OpWrite, "read": peerlane.OpRead, "send": peerlane.OpSend}

func (w workload) check() error {
	switch {
	case ops[w.Op] == 0:
		return fmt.Errorf("no operation %q; there are write, read and send", w.Op)
	case w.Size < 1 || w.Size > maxBlock:
		return fmt.Errorf("a message of %d bytes is not between 1 byte and 1 GiB", w.Size)
	case w.Depth < 1 || w.Depth > peerlane.MaxDepth:
		return fmt.Errorf("depth %d is not between 1 and %d", w.Depth, peerlane.MaxDepth)
	case w.Latency && w.Depth != 1:
		return errors.New("latency is measured at depth 1")
	}
	return nil
}

// echoed reports whether the server answers each message with one of its own.
func (w workload) echoed() bool { return w.Latency && w.Op != "read" }

// RunRDMA measures against a peer that runs [ServeRDMA]. Once the options are
// found good, it calls meet for an authenticated stream to that peer.
// Connecting, registering and a first round of messages are outside the time.
func RunRDMA(ctx context.Context, m *peerlane.Manager, meet peer.Meet, o RDMAOptions) (*RDMAResult, error) {
	w := workload{Op: cmp.Or(o.Op, "write"), Latency: o.Latency, Size: cmp.Or(o.Size, 64<<10), Depth: cmp.Or(o.Conn.Depth, 128)}
	if o.Latency {
		w.Size, w.Depth = cmp.Or(o.Size, 2), cmp.Or(o.Conn.Depth, 1)
	}
	if err := w.check(); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrOptions, err)
	} else if o.Duration < 0 {
		return nil, fmt.Errorf("%w: its duration cannot be negative", ErrOptions)
	}
	o.Conn.QueuePairs = cmp.Or(o.Conn.QueuePairs, 1)
	if o.Latency {
		o.Conn.Depth = 0
	}
	return atEnd(ctx, m, meet, o.Conn, func(e *end) (s score, err error) {
		if err := e.session.Tell(ctx, w); err != nil {
			return s, err
		}
		if err := e.prepare(ctx, w, false); err != nil {
			return s, err
		}
		if s, err = e.drive(ctx, cmp.Or(o.Duration, 5*time.Second)); err != nil {
			return s, err
		}
		if err := e.session.Tell(ctx, s); err != nil {
			return s, err
		}
		// The server may still be working through messages that its NIC has acknowledged.
		return s, e.session.Hear(ctx, new(score))
	})
}

// ServeRDMA is the other end of one [RunRDMA].
func ServeRDMA(ctx context.Context, m *peerlane.Manager, meet peer.Meet, o RDMAOptions) (*RDMAResult, error) {
	o.Conn.Depth = cmp.Or(o.Conn.Depth, receiveDepth)
	return atEnd(ctx, m, meet, o.Conn, func(e *end) (s score, err error) {
		var w workload
		if err := e.session.HearRequest(ctx, &w); err != nil {
			return s, err
		}
		if err := w.check(); err != nil {
			return s, err
		}
		if limit := cmp.Or(o.MaxSize, maxBlock); w.Size > limit {
			return s, fmt.Errorf("refused messages of %d bytes: the server's limit is %d", w.Size, limit)
		}
		if err := e.prepare(ctx, w, true); err != nil {
			return s, err
		}
		err = e.metered(func() error {
			if err := e.answer(ctx); err != nil {
				return err
			}
			return e.session.Hear(ctx, &s)
		})
		if err != nil {
			return s, err
		}
		e.attribute(s.Messages * w.Size)
		return s, e.session.Tell(ctx, s)
	})
}
