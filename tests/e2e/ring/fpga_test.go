//go:build e2e

package ring

import (
	"net/netip"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/internal/verbs"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rig/wire"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// fpga is a bare queue pair that knows only what a person would type, and sends any packet that it is told to.
type fpga struct {
	t           *testing.T
	pair        *verbs.QueuePair
	completions *verbs.CompletionQueue
	memory      *verbs.Memory
	ring        peerlane.RingEndpoint
}

func newFPGA(t *testing.T, ring *peerlane.Ring, source *peerlane.Buffer) *fpga {
	path := ring.Info().Path
	device := must(verbs.Open(path.NIC))
	domain := must(device.NewDomain())
	f := &fpga{t: t, ring: ring.Endpoint(), completions: must(device.NewCompletionQueue(2))}
	f.memory, f.pair = must(domain.Register(source.Pointer(), source.Size(), 0)), must(domain.NewUnreliablePair(f.completions, 1))
	t.Cleanup(func() {
		for _, made := range []interface{ Close() error }{f.pair, f.memory, f.completions, domain, device} {
			made.Close()
		}
	})
	check(t, f.pair.Connect(verbs.Link{Port: path.Port, GIDIndex: path.GIDIndex, MTU: 4096, Global: true, GID: f.ring.GID, OwnPSN: 54321}, f.ring.QueuePair))
	return f
}

func (f *fpga) write(opcode uint32, from, to, length int, immediate uint32) {
	must(f.pair.Post([]verbs.Work{{
		Opcode: opcode, Flags: verbs.Signaled, Immediate: immediate, Length: uint32(length),
		Address: f.memory.Address + uint64(from), Key: f.memory.LocalKey, RemoteAddress: uint64(to), RemoteKey: f.ring.Key,
	}}, false))
	ctx, done := patient(f.t), make([]verbs.Completion, 1)
	for ; must(f.completions.Poll(done)) == 0; time.Sleep(spin) {
		check(f.t, ctx.Err())
	}
	check(f.t, done[0].Err())
}

// Its frames have 600 bytes in packets of 256, and then a packet of metadata.
func TestRoceAnFPGA(t *testing.T) {
	const slots, stride, frame, lead, metadata = 16, 1024, 600, 640, 128
	m, ctx := manager(t, "roce"), patient(t)
	options := peerlane.RingOptions{Slots: slots, SlotSize: stride, Lead: lead, PacketSize: 256, Spin: spin}
	target, source := must(m.Alloc(ctx, 0, options.RingSize())), must(m.AllocHost(int64(len(noise))))
	copy(source.Bytes(), noise)
	ring := must(m.NewRing(ctx, target, netip.Addr{}, options))
	f, memory := newFPGA(t, ring, source), view(t, target, options.RingSize())
	check(t, ring.Connect(peerlane.RingEndpoint{GID: f.ring.GID, QueuePair: f.pair.Number, AnySequence: true}))

	// send sends a frame but for one packet, and with something added to its immediate.
	send := func(number, omit int, skew uint32) {
		from, to := number*777, number%slots*stride
		for i := range 3 {
			if i != omit {
				f.write(verbs.Write, from+i*256, to+i*256, min(256, frame-i*256), 0)
			}
		}
		if omit != 3 {
			f.write(verbs.WriteImmediate, from+lead, to+lead, metadata, uint32(54321+4*number+3)<<12+uint32(number%slots)+skew)
		}
	}
	// The same slots have holes in both laps, in other places.
	omitted, messages := map[int]int{5: 0, 7: 3, 9: 2, 5 + slots: 1, 7 + slots: 0}, make([]peerlane.RingMessage, 1)
	send(2, -1, 0) // which only gives the sequence
	for number := 3; number < 30; number++ {
		if omit, ok := omitted[number]; ok {
			send(number, omit, 0)
			continue
		}
		switch number {
		case 12:
			send(11, -1, 0)
		}
		send(number, -1, 0)
		must(ring.Wait(ctx, messages))
		got := messages[0]
		if got.Number != uint64(number) || got.Length != lead+metadata || got.Sequence != uint32(54321+4*number+3) {
			t.Fatalf("%+v came in place of frame %d; %+v", got, number, ring.Counts())
		}
		slot, want := memory()[got.Offset:], noise[number*777:]
		promises.Same(t, "the frame", slot[:frame], want[:frame])
		promises.Same(t, "its metadata", slot[lead:][:metadata], want[lead:][:metadata])
		check(t, ring.Answer(got, 0))
	}
	// The ring marks its slots again after this one, which a frame on its heels would race.
	for send(30, -1, 100); ring.Counts().Invalid == 0; check(t, ctx.Err()) {
		must(ring.Poll(nil))
	}
	expectCounts(t, ring, peerlane.RingCounts{Published: 22, Bytes: 22 * (lead + metadata), Lost: 5, Incomplete: 4, Late: 1, Invalid: 1, Restarts: 1})
}

func TestRoceAnFPGANeedsJumboFrames(t *testing.T) {
	m, ctx := manager(t, "roce"), patient(t)
	setMTU := func(link string, want int) {
		rigtest.Run(t, "ip", "link", "set", wire.Link, "mtu", link)
		for must(m.ChooseNIC(netip.Addr{}, nil)).MTU != want {
			check(t, ctx.Err())
		}
	}
	defer setMTU("9000", 4096)
	setMTU("1500", 1024)
	options := peerlane.RingOptions{Slots: 4, SlotSize: 4096}
	ring := must(m.NewRing(ctx, must(m.AllocHost(options.RingSize())), netip.Addr{}, options))
	peer := peerlane.RingEndpoint{GID: ring.Endpoint().GID, QueuePair: 2}
	for _, peer.MTU = range []int{0, 4096} {
		expectError(t, ring.Connect(peer), peerlane.ErrInvalid, "only 1024: turn on jumbo frames, with an MTU of at least 4192")
	}
	peer.MTU = 1024
	check(t, ring.Connect(peer))
}
