package nic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/ring"
	"github.com/peerlane/peerlane/internal/verbs"
	"github.com/peerlane/peerlane/rdma"
)

const (
	defaultRingSpin = 10 * time.Millisecond
	// leastRingDepth leaves a small ring receives to spare while nobody polls.
	leastRingDepth = 256
)

var (
	errRingClosed = fmt.Errorf("ring: %w", fs.ErrClosed)
	errRingApart  = fmt.Errorf("%w: the ring is not connected yet", fs.ErrInvalid)
)

// RingOptions describe either end of a ring.
type RingOptions struct {
	ring.Shape
	Buffer           *memory.Buffer
	FirstSequence    uint32
	Kernel, Reliable bool
	Spin             time.Duration
	Link             ConnOptions
}

// ringRole is what a ring and its sender do differently. Calls come with the mutex held.
type ringRole interface {
	// build runs once the memory is registered and the queue pair made.
	build(ctx context.Context) error
	// start runs just before the peer is let in.
	start(peer RingEndpoint) error
	Step() (progress bool, err error)
	// restless reports whether something may happen of which no completion would tell.
	restless() bool
	Sending() bool
	// stop tells any kernel to return. It alone may come without the mutex.
	stop()
	moved() (in, out int64)
}

// RingEnd is what a ring and its sender have in common: a NIC with a domain of
// their own, slots and replies in one buffer, and one queue pair. It has no
// thread. Whoever calls it does its work.
type RingEnd struct {
	// Slots says by which means the NIC reaches the buffer.
	Slots *Region
	// WhyReliable is empty on an unreliable connection.
	WhyReliable string

	RingOptions
	role        ringRole
	sender      bool
	engine      *Engine
	nic         *nic
	replies     *Region
	completions *verbs.CompletionQueue
	pair        *verbs.QueuePair
	depth       int
	undo        []func() error // for all that has been made, in order
	ended       chan struct{}  // closed when err is set
	closing     lifetime.Once

	mutex               sync.Mutex
	connected, released bool
	err                 error
	sleepers            completion.Sleepers
}

func (e *RingEnd) check() error {
	if err := e.Shape.Check(); err != nil {
		return err
	}
	switch need := e.SlotBytes() + e.replyBytes(); {
	case e.Buffer == nil || e.Buffer.Manager != e.engine.Memory:
		return fmt.Errorf("%w: a ring needs a buffer of the same manager", fs.ErrInvalid)
	case e.Buffer.Size < need:
		return fmt.Errorf("%w: %v need %d bytes, and the buffer has %d", fs.ErrInvalid, e.Shape, need, e.Buffer.Size)
	case e.Buffer.Pointer%16 != 0:
		return fmt.Errorf("%w: a ring's buffer must start at a multiple of 16", fs.ErrInvalid)
	case e.FirstSequence >= numberLimit:
		return fmt.Errorf("%w: the first sequence number is %d, which takes more than 24 bits", fs.ErrInvalid, e.FirstSequence)
	case e.Kernel && e.sender:
		return fmt.Errorf("%w: a sender has no kernel", fs.ErrInvalid)
	}
	return nil
}

func (e *RingEnd) replyBytes() int64 {
	if e.sender {
		return int64(e.Landings()) * e.ReplySize
	}
	return int64(e.Shape.Slots) * e.ReplySize
}

// open runs the making of an end, and undoes it if it fails.
func (e *RingEnd) open(ctx context.Context, r *Engine, o RingOptions, role ringRole, steps func(context.Context) error) error {
	e.engine, e.RingOptions, e.role, e.ended = r, o, role, make(chan struct{})
	e.Spin = cmp.Or(e.Spin, defaultRingSpin)
	e.Link.TrafficClass = cmp.Or(e.Link.TrafficClass, r.TrafficClass)
	return r.Scope.Run(ctx, func(ctx context.Context) error {
		err := steps(ctx)
		if err == nil {
			err = r.rings.Add(e)
		}
		if err != nil {
			_ = e.release()
			return err
		}
		r.Ledger.Open(e)
		return nil
	})
}

// byHand makes an end for a peer of which only an address is known, if that.
func (e *RingEnd) byHand(ctx context.Context, peer netip.Addr) error {
	if err := e.check(); err != nil {
		return err
	}
	if e.Link.GPU, _, _ = e.Buffer.Describe(); e.Reliable {
		e.WhyReliable = "the options ask for it"
	}
	ends, err := e.engine.endpoints(e.Link, netip.Addr{})
	if err != nil {
		return err
	}
	path, err := towards(ends, peer.Unmap().WithZone(""))
	if err != nil {
		return err
	}
	if err := e.equip(ctx, ends[slices.IndexFunc(ends, func(end endpoint) bool { return end.Path == path })]); err != nil {
		return err
	}
	return e.role.build(ctx)
}

// equip registers the buffer and makes the queue pair.
func (e *RingEnd) equip(ctx context.Context, at endpoint) (err error) {
	if e.nic, err = openNIC(e.engine, &at, nil); err != nil {
		return err
	}
	e.undo = append(e.undo, e.nic.close)
	device := e.nic.device
	if e.depth = min(max(2*e.Shape.Slots, leastRingDepth), device.MaxDepth); e.depth < 2*e.Shape.Slots {
		return fmt.Errorf("%w: %s's queues are too short for more than %d slots", fs.ErrInvalid, at.NIC, e.depth/2)
	} else if longest := max(e.SlotSize, e.ReplySize); longest > at.MaxMessage {
		return fmt.Errorf("%w: messages of %d bytes, and the most that %s takes is %d", fs.ErrInvalid, longest, at.NIC, at.MaxMessage)
	}

	// Only a ring's own prober can read: the peer's queue pair does not allow it.
	access := RemoteRead | RemoteWrite
	if e.sender {
		access = 0
	}
	if e.Slots, err = e.register(ctx, 0, e.SlotBytes(), access); err != nil {
		return err
	}
	if e.ReplySize > 0 {
		if e.replies, err = e.register(ctx, e.SlotBytes(), e.replyBytes(), 0); err != nil {
			return err
		}
	}
	if e.completions, err = device.NewCompletionQueue(2*e.depth + ring.ProbeDepth); err != nil {
		return err
	}
	e.undo = append(e.undo, e.completions.Close, e.closePair)
	if err := e.completions.Watch(e.wake); err != nil {
		return err
	}
	return e.makePair()
}

func (e *RingEnd) register(ctx context.Context, offset, length int64, access Access) (*Region, error) {
	g, err := e.nic.register(ctx, RegionOptions{Buffer: e.Buffer, Offset: offset, Length: length, Access: access, ring: true})
	if err != nil {
		return nil, err
	}
	e.undo = append(e.undo, func() error {
		g.backing.Keep()
		return errors.Join(g.release(), g.backing.ReleaseAside())
	})
	return g, nil
}

// makePair makes an unreliable queue pair, unless there is a reason not to or it finds one.
func (e *RingEnd) makePair() (err error) {
	if e.WhyReliable == "" {
		if e.pair, err = e.nic.domain.NewUnreliablePair(e.completions, e.depth); err != nil {
			e.WhyReliable = fmt.Sprintf("%s has no unreliable connections (%v)", e.nic.NIC, err)
		}
	}
	if e.WhyReliable != "" {
		if e.pair, err = e.nic.domain.NewQueuePair(e.completions, e.depth); err != nil {
			return err
		}
	}
	return e.pair.Prepare(e.nic.Port, false)
}

func (e *RingEnd) closePair() (err error) {
	if e.pair != nil {
		err, e.pair = e.pair.Close(), nil
	}
	return err
}

// local names a region in this end's work requests.
func (e *RingEnd) local(g *Region) (m ring.Memory) {
	if g == nil {
		return m
	}
	if g.Means == MeansHost {
		m.Inline, m.Pointer = e.pair.InlineLimit, g.pointer
	}
	m.Address, m.Key = g.mr.Address, g.mr.LocalKey
	return m
}

// Path returns this end of the link, with the MTU in use.
func (e *RingEnd) Path() rdma.Path {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	return e.nic.Path
}

// Err returns why the end has stopped, or nil.
func (e *RingEnd) Err() error {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	return e.err
}

func (e *RingEnd) end(cause error) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	e.fail(cause)
}

func (e *RingEnd) wake() {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	e.sleepers.Wake()
}

// AddTotals makes the end a [completion.Source].
func (e *RingEnd) AddTotals(t *completion.Totals) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	in, out := e.role.moved()
	t.Read.Bytes[e.Slots.Means.Route()] += in
	t.Write.Bytes[e.Slots.Means.Route()] += out
}

// Close stops the end, and returns once the NIC can no longer touch its memory.
func (e *RingEnd) Close() error {
	return e.closing.Close(func() error {
		defer e.engine.rings.Remove(e)
		defer e.engine.Ledger.Retire(e)
		// The mutex's holder may be in a CUDA call that waits for the kernel.
		e.role.stop()
		e.linger()
		return e.release()
	})
}

// linger gives the NIC a bounded time for what it has been told to send, which halting would discard.
func (e *RingEnd) linger() {
	ctx, cancel := context.WithTimeout(context.Background(), drainFor)
	defer cancel()
	e.mutex.Lock()
	defer e.mutex.Unlock()
	_ = e.await(ctx, func() bool { return !e.role.Sending() })
}

// release needs no mutex once the end has failed, since nothing touches the NIC after that.
func (e *RingEnd) release() (err error) {
	e.mutex.Lock()
	e.fail(errRingClosed)
	e.released = true
	e.mutex.Unlock()
	for _, undo := range slices.Backward(e.undo) {
		err = errors.Join(err, undo())
	}
	return err
}
