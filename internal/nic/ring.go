package nic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/netip"
	"unsafe"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/ring"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/internal/verbs"
)

// ErrOverrun matches the answer to a message whose slot did not stay intact.
var ErrOverrun = errors.New("the sender came round to the slot while it was held")

// Ring is the end that is written to.
type Ring struct {
	RingEnd
	// ControlAt is the control block's address for a kernel, or 0.
	ControlAt uintptr

	*ring.Receiver
}

// NewRing makes a ring that is to be connected by hand.
func (r *Engine) NewRing(ctx context.Context, peer netip.Addr, o RingOptions) (*Ring, error) {
	g := &Ring{}
	return g, g.open(ctx, r, o, g, func(ctx context.Context) error { return g.byHand(ctx, peer) })
}

// OpenRing makes a ring for the peer's OpenRingSender.
func (c *Conn) OpenRing(ctx context.Context, o RingOptions) (*Ring, error) {
	g := &Ring{}
	return g, g.open(ctx, c.engine, o, g, func(ctx context.Context) error { return g.over(ctx, c) })
}

func (g *Ring) build(ctx context.Context) (err error) {
	e := &g.RingEnd
	config := ring.ReceiverConfig{
		Shape: e.Shape, Completions: e.completions, Pair: e.pair, Receives: e.depth,
		Reliable: e.WhyReliable != "", Replies: e.local(e.replies), Polled: e.Kernel,
	}
	if config.Control, err = g.makeControl(); err != nil {
		return err
	}
	device := e.Slots.backing.Site.Device
	if device != nil {
		config.Flush = device.FlushPeerWrites
	}
	if e.Lead > 0 || device != nil && (device.Coherent() || e.Kernel && !device.ShowsPeerWrites()) {
		if config.Probe, err = e.makeProbe(); err != nil {
			return err
		}
	}
	if g.Receiver = ring.NewReceiver(config); e.Kernel {
		e.engine.kernels.Store(e, nil)
		e.undo = append(e.undo, func() error { e.engine.kernels.Delete(e); return nil })
	}
	for start := completion.Now(); !g.Prepared(); {
		if progress, err := g.Step(); cmp.Or(err, ctx.Err()) != nil {
			return fmt.Errorf("mark the ring's slots: %w", cmp.Or(err, ctx.Err()))
		} else if progress {
			start = completion.Now()
		} else if nap(); completion.Now()-start > proofPatience {
			return errors.New("mark the ring's slots: the NIC did not finish a write to itself")
		}
	}
	return nil
}

// makeControl puts a kernel's control block in host memory that the GPU maps:
// the CPU then publishes with a plain store, and makes no CUDA call.
//
// Unmapping it would wait for every kernel, and the ring's own may read it for
// any time after Close. So it stays until the engine closes.
func (g *Ring) makeControl() (control ring.Control, err error) {
	e := &g.RingEnd
	size, slotsAt := ring.ControlSize(e.Shape.Slots), e.Buffer.Pointer
	if !e.Kernel {
		return ring.NewControl(make([]byte, size), e.Shape, 0, 0), nil
	}
	s, device := e.engine.Memory.Host, e.Slots.backing.GPU
	if device != nil {
		if s, err = e.engine.Memory.Site(device.Ordinal); err != nil {
			return control, err
		}
	}
	address, free, err := s.MapHost(size)
	if err != nil {
		return control, err
	}
	s.OnClose(free)
	if g.ControlAt = address; device != nil {
		var memory gpu.Allocation
		if memory, err = gpu.Query(slotsAt); err != nil {
			return control, err
		}
		s.OnClose(func() error { return awaitKernels(device, memory) })
		if g.ControlAt, err = device.HostPointer(address); err == nil && e.Slots.Means == MeansHost {
			slotsAt, err = device.HostPointer(slotsAt)
		}
	}
	return ring.NewControl(sys.Bytes(address, size), e.Shape, g.ControlAt, slotsAt), err
}

// awaitKernels waits until those that were told to stop have returned: in the
// primary context, and in the one that owns the ring's memory. If that memory is
// gone, so may its context be, and freeing it has waited already.
func awaitKernels(device *gpu.Device, memory gpu.Allocation) error {
	err := device.Await(0, 0)
	if memory.Context != 0 && memory.Current() {
		err = cmp.Or(err, device.Await(memory.Context, 0))
	}
	return err
}

// makeProbe makes the queue pair through which the NIC marks and reads the ring's own slots.
func (e *RingEnd) makeProbe() (*ring.ProbeConfig, error) {
	words := e.ProbeWords()
	size := int64(words) * 8
	address, err := sys.MapHost(size)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes of host memory: %w", size, err)
	}
	e.undo = append(e.undo, func() error { sys.Unmap(address, size); return nil })
	scratch, err := e.nic.domain.Register(address, size, 0)
	if err != nil {
		return nil, err
	}
	e.undo = append(e.undo, scratch.Close)
	pair, err := e.nic.domain.NewQueuePair(e.completions, ring.ProbeDepth)
	if err != nil {
		return nil, err
	}
	e.undo = append(e.undo, pair.Close)
	// No peer can guess where it starts, and Soft-RoCE must not give up under load.
	link := e.nic.linkTo(e.nic.endpoint)
	link.OwnPSN, link.Retries = rand.Uint32N(numberLimit), verbs.MaxRetries
	link.PeerPSN, link.ReadsOut = link.OwnPSN, min(link.ReadsOut, link.ReadsIn)
	return &ring.ProbeConfig{
		Pair: pair, Mark: rand.Uint64(), Words: unsafe.Slice((*uint64)(sys.Pointer(address)), words),
		Slots:   ring.Memory{Address: e.Slots.mr.Address, Key: e.Slots.mr.RemoteKey},
		Scratch: ring.Memory{Address: scratch.Address, Key: scratch.LocalKey, Inline: pair.InlineLimit, Pointer: address},
	}, pair.Connect(link, pair.Number)
}

func (g *Ring) start(peer RingEndpoint) error {
	return g.Start(g.nic.MTU, peer.FirstSequence, !peer.AnySequence)
}

func (g *Ring) restless() bool { return g.Awaited() }

func (g *Ring) stop() {
	if g.Receiver != nil {
		g.Control.Stop()
	}
}

func (g *Ring) moved() (in, out int64) { return g.Counts.Bytes, g.Counts.ReplyBytes }

// Totals returns the ring's counts.
func (g *Ring) Totals() ring.Counts {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	return g.Counts
}

// Serve works for a kernel until ctx ends or the ring stops.
func (g *Ring) Serve(ctx context.Context) error {
	if !g.Kernel {
		return fmt.Errorf("%w: the ring has no kernel to serve", fs.ErrInvalid)
	}
	g.mutex.Lock()
	defer g.mutex.Unlock()
	return g.await(ctx, func() bool { return false })
}

// Collect hands up to room messages to a consumer on the CPU.
func (g *Ring) Collect(ctx context.Context, wait bool, room int, put func(int, ring.Message)) (int, error) {
	if g.Kernel && (wait || room > 0) {
		return 0, fmt.Errorf("%w: the ring's messages go to its kernel", fs.ErrInvalid)
	}
	g.mutex.Lock()
	defer g.mutex.Unlock()
	return g.gather(ctx, wait, room, func(i int) bool {
		m, ok, err := g.Take()
		if g.failOn(err); ok {
			put(i, m)
		}
		return ok
	})
}

// Answer gives back the slot of a message from Collect, with a reply of so many bytes or none.
func (g *Ring) Answer(ticket uint64, length int64) error {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	switch most := g.RingEnd.ReplySize; {
	case g.err != nil:
		return g.err
	case g.Kernel || !g.Holds(ticket):
		return fmt.Errorf("%w: the message is not one that is held", fs.ErrInvalid)
	case length < 0 || length > most:
		return fmt.Errorf("%w: a reply of %d bytes, and the ring's reply size is %d", fs.ErrInvalid, length, most)
	}
	g.Receiver.Answer(ticket, length)
	if g.step(); g.err != nil {
		return g.err
	} else if _, intact := g.Control.Verdict(ticket); !intact {
		return ErrOverrun
	}
	return nil
}
