package roce

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"io"
	"math"
	"os"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	// Repeatable, unless the command line says otherwise.
	flag.Set("rapid.seed", "1")
	flag.Set("rapid.checks", "500")
	flag.Set("rapid.nofailfile", "true")
	os.Exit(m.Run())
}

func drawTraffic(t *rapid.T) Traffic {
	traffic := DefaultTraffic()
	switch kind := rapid.SampledFrom([]string{"RC", "pull", "UC", "UD", "ring"}).Draw(t, "kind"); kind {
	case "pull":
		traffic.Operation = rapid.SampledFrom([]Operation{Read, CompareSwap, FetchAdd}).Draw(t, "operation")
	case "ring":
		traffic.Transport, traffic.Ring = UC, &Ring{Slots: 5, SlotSize: 4096}
	default:
		traffic.Transport, traffic.Immediate = Transport(kind), rapid.Bool().Draw(t, "immediate")
		if kind == "UD" || rapid.Bool().Draw(t, "send") {
			traffic.Operation, traffic.Invalidate = Send, kind == "RC" && !traffic.Immediate && rapid.Bool().Draw(t, "invalidate")
		}
	}
	traffic.MTU = rapid.SampledFrom([]int{256, 1024, 4096}).Draw(t, "mtu")
	smallest, largest := int64(0), int64(4096)
	if traffic.Ring != nil {
		smallest = rpcBytes
	} else {
		traffic.QueuePairs = rapid.IntRange(1, 4).Draw(t, "queue pairs")
	}
	if traffic.Transport == UD {
		largest = int64(traffic.MTU)
	} else {
		traffic.Loss = rapid.SampledFrom([]float64{0.2, 0, 0.02, 0.9}).Draw(t, "loss")
	}
	traffic.Sizes = rapid.SliceOfN(rapid.Int64Range(smallest, largest), 1, 3).Draw(t, "sizes")
	traffic.Messages, traffic.Seed = rapid.Int64Range(0, 40).Draw(t, "messages"), rapid.Uint64().Draw(t, "seed")
	traffic.PSN = rapid.SampledFrom([]uint32{0, mask24 - 5, 1 << 23}).Draw(t, "psn")
	traffic.Rate = rapid.SampledFrom([]float64{0, 1000, 3e6}).Draw(t, "rate")
	traffic.LinkSpeed = rapid.SampledFrom([]float64{100, 1, 25, 400}).Draw(t, "link speed")
	traffic.Marking = rapid.SampledFrom([]float64{0, 0.3}).Draw(t, "marking")
	traffic.Pauses, traffic.Priority = rapid.Int64Range(0, 3).Draw(t, "pauses"), rapid.IntRange(0, 7).Draw(t, "priority")
	traffic.PauseTime = time.Duration(rapid.Int64Range(1, 2e6).Draw(t, "pause time"))
	traffic.VLANs, traffic.PcapNG = rapid.SliceOfN(rapid.IntRange(0, 4094), 0, 2).Draw(t, "vlans"), rapid.Bool().Draw(t, "pcapng")
	if rapid.Bool().Draw(t, "ipv6") {
		useIPv6(&traffic)
	}
	return traffic
}

func TestDecodeFindsWhatGenerateMade(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		traffic := drawTraffic(t)
		var file bytes.Buffer
		made := *must(Generate(t.Context(), &file, traffic))
		var moved int64
		var latest time.Duration
		s := must(Decode(t.Context(), &file, DecodeOptions{
			LinkSpeed:  traffic.LinkSpeed,
			OnTransfer: func(x *Transfer) { moved += x.Bytes },
			OnPacket: func(p *Packet) {
				if p.Time < latest {
					t.Fatalf("frame %d goes back in time", p.Frame)
				}
				latest = p.Time
			},
		}))
		found := Generated{Frames: s.Frames, Packets: s.Packets, Seconds: s.Seconds, Missing: s.Missing, Gaps: s.Gaps, Retransmitted: s.Retransmitted,
			NAKs: s.NAKs, ECNMarked: s.ECNMarked, CNPs: s.CNPs, PauseFrames: s.PauseFrames}
		for _, p := range s.Paused {
			if found.PausedSeconds += p.Seconds; p.Priority != traffic.Priority {
				t.Errorf("%+v", p)
			}
		}
		// A pause is a whole number of quanta.
		asked := float64(traffic.Pauses) * traffic.PauseTime.Seconds()
		if found != made || math.Abs(made.PausedSeconds-asked) > float64(traffic.Pauses)*513e-9/traffic.LinkSpeed+1e-9 {
			t.Errorf("\nfound %+v\n made %+v", found, made)
		}
		if s.BadICRC+s.Unchecked+s.Malformed+s.Unmatched+s.Restarted+s.Late+s.Unacknowledged+s.OtherFrames != 0 {
			t.Errorf("%+v", s)
		}

		if traffic.Transport != RC && made.Missing > 0 {
			return
		}
		for m := range traffic.Messages {
			if traffic.atomic() {
				moved -= atomicBytes
			} else {
				moved -= traffic.Sizes[m%int64(len(traffic.Sizes))]
			}
		}
		if moved != 0 || s.Incomplete != 0 || traffic.Ring == nil && s.Transfers != traffic.Messages {
			t.Errorf("the transfers have %d bytes too many: %+v", moved, s.Counts)
		}
	})
}

func TestLossIsAsAskedFor(t *testing.T) {
	traffic := DefaultTraffic()
	traffic.Messages, traffic.Sizes, traffic.Loss = 20_000, []int64{8}, 0.1
	for _, traffic.Operation = range []Operation{Write, Read} {
		if made := must(Generate(t.Context(), io.Discard, traffic)); made.Missing < 1800 || made.Missing > 2200 {
			t.Errorf("%s: %+v", traffic.Operation, made)
		}
	}
}

func TestRingStream(t *testing.T) {
	file := generate(t, func(t *Traffic) {
		t.Transport, t.Sizes, t.PSN, t.Address = UC, []int64{300}, 1<<20-3, 0x10000
		t.Ring = &Ring{Slots: 2, SlotSize: 512, Function: "a"}
	})
	type write struct {
		opcode            Opcode
		address           uint64
		length, immediate uint32
	}
	want := []write{{0x2a, 0x10000, 256, 0}, {0x2b, 0x10100, 44, 0xffffe_000}, {0x2a, 0x10200, 256, 0}, {0x2b, 0x10300, 44, 0x00000_001},
		{0x2a, 0x10000, 256, 0}, {0x2b, 0x10100, 44, 0x00002_000}}
	got := decode(t, file, func(p *Packet) string {
		got := write{p.Opcode, p.RETH.Address, p.RETH.Length, 0}
		if p.Immediate != nil {
			got.immediate = *p.Immediate
		} else if header := []byte{0x52, 0x51, 0x55, 0x43, 0x2c, 0x29, 0x0c, 0xe4, 20, 1, 0, 0, byte(p.Frame / 2), 0, 0, 0}; !bytes.HasPrefix(p.Payload, header) ||
			*p.RPC != (RPC{Function: 0xe40c292c, Length: 276, RequestID: uint32(p.Frame / 2), Timestamp: uint64(epoch.Add(p.Time).UnixNano())}) {
			t.Errorf("frame %d: % x is read as %+v", p.Frame, p.Payload[:rpcBytes], p.RPC)
		}
		if got != want[p.Frame-1] {
			t.Errorf("frame %d: %#v", p.Frame, got)
		}
		return ""
	})
	if got.Packets != 6 {
		t.Errorf("%+v", got.Summary)
	}
}

func TestCancelling(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	s, err := Decode(ctx, bytes.NewReader(generate(t, func(*Traffic) {})), DecodeOptions{OnPacket: func(*Packet) { cancel() }})
	if !errors.Is(err, context.Canceled) || s.Frames != 1 {
		t.Errorf("%v %+v", err, s)
	}
	traffic := DefaultTraffic()
	traffic.Messages = 1e10
	if _, err := Generate(ctx, io.Discard, traffic); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}
