package roce

import (
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
)

// play takes packets such as "RC_WRITE_FIRST 7 256 600": a name, a PSN and, if any, the payload's size and the
// RETH's length. NAK stands for an ACK, with its syndrome in place of a size.
func (s *script) play(queuePair uint32, packets string) {
	for text := range strings.SplitSeq(packets, ",") {
		d := draft{queuePair: queuePair}
		var name string
		var size, length int
		fmt.Sscan(text, &name, &d.psn, &size, &length)
		if name == "NAK" {
			name, d.aeth.Syndrome, size = "ACK", Syndrome(size), 0
		}
		i := slices.IndexFunc(opcodes[:], func(o opcodeInfo) bool { return o.name == name || o.name == "RC_"+name })
		if d.opcode = Opcode(i); i < 0 {
			panic(text)
		}
		s.packet(d, size, length)
	}
}

func TestStories(t *testing.T) {
	for _, c := range []struct {
		name, packets, transfers string
		counts                   Counts // without those of packets, bytes, transfers and acks
	}{
		{"one ACK for several, across the wrap",
			"SEND_ONLY 16777214 5, WRITE_FIRST 16777215 256 300, WRITE_LAST 0 44, SEND_ONLY 1 0, ACK 0",
			"send 16777214-16777214 5B -0 +0 acknowledged@5, write 16777215-0 300B -0 +0 acknowledged@5, send 1-1 0B -0 +0 unacknowledged@4",
			Counts{Unacknowledged: 1}},
		{"an ACK in the middle ends nothing",
			"SEND_FIRST 0 256, SEND_MIDDLE 1 256, ACK 1, SEND_LAST 2 1, ACK 2", "send 0-2 513B -0 +0 acknowledged@5", Counts{}},
		{"go back",
			"SEND_FIRST 0 256, SEND_LAST 2 1, NAK 1 0x60, SEND_MIDDLE 1 256, SEND_LAST 2 1, ACK 2",
			"send 0-2 513B -0 +2 acknowledged@6", Counts{Gaps: 1, Missing: 1, Retransmitted: 2, NAKs: 1}},
		{"a gap hides where one send ends and the next begins",
			"SEND_FIRST 0 256, SEND_LAST 3 2, SEND_FIRST 2 256, SEND_LAST 1 1, ACK 3",
			"send 0-1 257B -0 +1 acknowledged@5, send 2-3 258B -0 +1 acknowledged@5", Counts{Gaps: 1, Missing: 2, Retransmitted: 2}},
		{"the capture missed what the responder got",
			"WRITE_FIRST 0 256 1024, WRITE_MIDDLE 2 256, WRITE_ONLY 4 1 1, ACK 4",
			"write 0-2 512B -2 +0 acknowledged@4, write 4-4 1B -0 +0 acknowledged@4", Counts{Gaps: 2, Missing: 2}},
		{"a lost ACK",
			"SEND_ONLY 9 1, ACK 9, SEND_ONLY 9 1, ACK 9", "send 9-9 1B -0 +0 acknowledged@2", Counts{Retransmitted: 1}},
		{"the capture begins in the middle",
			"ACK 40, WRITE_LAST 43 7, ACK 43", "write 43-43 7B -1 +0 acknowledged@3", Counts{Unmatched: 1}},
		{"receiver not ready",
			"SEND_ONLY 0 1, NAK 0 0x2c, SEND_ONLY 0 1, ACK 0", "send 0-0 1B -0 +1 acknowledged@4", Counts{Retransmitted: 1, NAKs: 1, NotReady: 1}},
		{"a refused write",
			"SEND_ONLY 0 1, WRITE_FIRST 1 256 257, WRITE_LAST 2 1, NAK 1 0x62",
			"send 0-0 1B -0 +0 acknowledged@4, write 1-2 257B -0 +0 refused@4", Counts{NAKs: 1, Refused: 1}},
		{"a refused read", "READ_REQUEST 0 0 9000, NAK 0 0x62", "read 0-0 0B -0 +0 refused@2", Counts{NAKs: 1, Refused: 1}},
		{"reads go out before the MTU shows, and a response acknowledges a write",
			"WRITE_ONLY 0 1 1, READ_REQUEST 1 0 1025, READ_REQUEST 3 0 1, FETCH_ADD 4, READ_RESPONSE_FIRST 1 1024, READ_RESPONSE_LAST 2 1, READ_RESPONSE_ONLY 3 1, ATOMIC_ACK 4",
			"write 0-0 1B -0 +0 acknowledged@5, read 1-2 1025B -0 +0 acknowledged@6, read 3-3 1B -0 +0 acknowledged@7, fetch-add 4-4 8B -0 +0 acknowledged@8", Counts{}},
		{"an ACK does not complete a read",
			"READ_REQUEST 0 0 600, SEND_ONLY 3 1, READ_RESPONSE_FIRST 0 256, READ_RESPONSE_LAST 2 88, ACK 3",
			"send 3-3 1B -0 +0 acknowledged@5, read 0-2 344B -1 +0 incomplete@4", Counts{Gaps: 1, Missing: 1, Incomplete: 1}},
		{"a repeated answer is not the rest of an earlier read",
			"READ_REQUEST 0 0 400, FETCH_ADD 1, ATOMIC_ACK 1, ATOMIC_ACK 1, READ_REQUEST 0 0 400, READ_RESPONSE_ONLY 0 400",
			"fetch-add 1-1 8B -0 +0 acknowledged@3, read 0-0 400B -0 +2 acknowledged@6", Counts{Gaps: 1, Missing: 1, Retransmitted: 3}},
		{"a lost read request",
			"SEND_FIRST 0 256, SEND_LAST 1 1, SEND_ONLY 4 1, NAK 2 0x60, READ_REQUEST 2 0 300, SEND_ONLY 4 1, READ_RESPONSE_FIRST 2 256, READ_RESPONSE_LAST 3 44, ACK 4",
			"send 0-1 257B -0 +0 acknowledged@4, read 2-3 300B -0 +1 acknowledged@8, send 4-4 1B -0 +1 acknowledged@9",
			Counts{Gaps: 1, Missing: 2, Retransmitted: 2, NAKs: 1}},
		{"a lost request after a read",
			"READ_REQUEST 0 0 300, READ_RESPONSE_FIRST 0 256, READ_RESPONSE_LAST 1 44, SEND_ONLY 3 1",
			"read 0-1 300B -0 +0 acknowledged@3, send 3-3 1B -0 +0 unacknowledged@4", Counts{Gaps: 1, Missing: 1, Unacknowledged: 1}},
		{"UC loses a middle, a last and a first",
			"UC_SEND_FIRST 0 256, UC_SEND_LAST 2 1, UC_WRITE_FIRST 3 256 257, UC_WRITE_LAST 6 1, UC_SEND_ONLY 7 1",
			"send 0-2 257B -1 +0 incomplete@2, write 3-3 256B -1 +0 incomplete@3, write 6-6 1B -1 +0 incomplete@4, send 7-7 1B -0 +0 sent@5",
			Counts{Gaps: 2, Missing: 3, Incomplete: 3}},
		{"UC is late, and starts again",
			"UC_SEND_ONLY 0 1, UC_SEND_ONLY 2 1, UC_SEND_ONLY 1 1, UC_SEND_ONLY 0 1, UC_SEND_ONLY 1 1",
			"send 0-0 1B -0 +0 sent@1, send 2-2 1B -0 +0 sent@2, send 1-1 1B -0 +0 sent@3, send 0-0 1B -0 +0 sent@4, send 1-1 1B -0 +0 sent@5",
			Counts{Gaps: 1, Missing: 1, Late: 1, Restarted: 1}},
		{"datagrams have no gaps", "UD_SEND_ONLY 0 1, UD_SEND_ONLY_IMM 5 2", "send 0-0 1B -0 +0 sent@1, send 5-5 2B -0 +0 sent@2", Counts{}},
		{"a number is used for a new connection",
			"SEND_ONLY 5 1, SEND_ONLY 5000000 1, ACK 5000000",
			"send 5-5 1B -0 +0 unacknowledged@1, send 5000000-5000000 1B -0 +0 acknowledged@3", Counts{Restarted: 1, Unacknowledged: 1}},
		{"an unknown opcode takes its number",
			"SEND_ONLY 0 1, UNKNOWN_1D 1 8, SEND_ONLY 2 1, ACK 2", "send 0-0 1B -0 +0 acknowledged@4, send 2-2 1B -0 +0 acknowledged@4", Counts{}},
	} {
		s := newScript()
		s.play(0, c.packets)
		got := decode(t, s.file(), nil)
		got.Packets, got.Bytes, got.Transfers, got.Acks = 0, 0, 0, 0
		if transfers := strings.Join(got.transfers, ", "); transfers != c.transfers || got.Counts != c.counts || got.err != nil {
			t.Errorf("%s: %v\n got %s\nwant %s\n got %+v\nwant %+v", c.name, got.err, transfers, c.transfers, got.Counts, c.counts)
		}
	}
}

func TestACorruptPacketIsDroppedAsItsReceiverWould(t *testing.T) {
	s := newScript()
	s.play(0, "SEND_ONLY 0 1, SEND_ONLY 1 1, SEND_ONLY 2 1")
	s.records[1].data[14+20+8+10] ^= 1 // the PSN
	if got := decode(t, s.file(), nil); got.BadICRC != 1 || got.Missing != 1 || got.Retransmitted != 0 || got.Transfers != 2 {
		t.Errorf("%+v", got.Counts)
	}
	// A test bench may not compute ICRCs at all.
	s.records[1].data[14+20+8+10] ^= 1
	for _, r := range s.records {
		r.data[len(r.data)-1]++
	}
	if got := decode(t, s.file(), nil); got.BadICRC != 3 || got.Transfers != 3 {
		t.Errorf("%+v", got.Counts)
	}
}

func TestPairing(t *testing.T) {
	for _, c := range []struct {
		name      string
		samePorts bool
		// Each step is a queue pair's number and its packets.
		steps   []string
		guessed bool
	}{
		{"by number", false, []string{"0 SEND_ONLY 100", "1 SEND_ONLY 200", "1 ACK 200", "0 ACK 100"}, false},
		{"by port", true, []string{"0 SEND_ONLY 0", "1 SEND_ONLY 0", "1 ACK 0", "0 ACK 0"}, false},
		{"by kind", false, []string{"0 FETCH_ADD 0", "1 READ_REQUEST 0 0 1", "1 READ_RESPONSE_ONLY 0 1", "0 ATOMIC_ACK 0"}, false},
		{"by order", false, []string{"0 SEND_ONLY 0", "1 SEND_ONLY 0", "0 ACK 0", "1 ACK 0"}, true},
		{"a wrong guess is put right", false,
			[]string{"0 SEND_ONLY 0", "1 SEND_ONLY 0", "1 ACK 0", "0 ACK 0", "1 SEND_ONLY 1", "1 ACK 1", "0 SEND_ONLY 1", "0 ACK 1"}, false},
	} {
		s := newScript()
		for _, step := range c.steps {
			s.play(uint32(step[0]-'0'), step[2:])
			if frame := s.records[len(s.records)-1].data; !c.samePorts {
				copy(frame[14+20:], frame[14+20+8+6:][:2]) // as Soft-RoCE does, a port for each queue pair
			}
		}
		got := decode(t, s.file(), nil)
		if len(got.QueuePairs) != 4 || got.Unacknowledged+got.Unmatched != 0 || got.QueuePairs[0].Guessed != c.guessed {
			t.Fatalf("%s: %+v", c.name, got.Summary)
		}
		for _, qp := range got.QueuePairs {
			if qp.SourceQP == nil || *qp.SourceQP != qp.QP^0x300 {
				t.Errorf("%s: %+v", c.name, qp)
			}
		}
	}
}

// endless makes a capture as it is read, so that the test holds none of it.
func endless(packets int, packet func(s *script, i int)) io.Reader {
	r, w := io.Pipe()
	go func() {
		s, header := newScript(), 0
		for i := range packets {
			if packet(s, i); len(s.records) >= 500 || i == packets-1 {
				w.Write(s.file()[header:])
				s.records, header = s.records[:0], 24
			}
		}
		w.Close()
	}()
	return r
}

func TestMemoryDoesNotFollowPackets(t *testing.T) {
	const packets = 160_000
	for name, c := range map[string][2]int{"writes": {0x0a, 1000}, "pieces of a write": {0x07, 1}, "reads": {0x0c, 20}} {
		opcode, queuePairs := Opcode(c[0]), c[1]
		var heap []uint64
		summary := must(Decode(t.Context(), endless(packets, func(s *script, i int) {
			s.packet(draft{opcode: opcode, queuePair: uint32(i % queuePairs), psn: uint32(2 * (i / queuePairs))}, 0, 0)
		}), DecodeOptions{OnPacket: func(p *Packet) {
			if p.Frame == packets/3 || p.Frame == packets {
				var stats runtime.MemStats
				runtime.GC()
				runtime.ReadMemStats(&stats)
				heap = append(heap, stats.HeapAlloc)
			}
		}}))
		if heap[1] > heap[0]+2<<20 || heap[1] > 32<<20 || summary.Missing != int64(packets-queuePairs) {
			t.Errorf("unanswered %s: the heap holds %d bytes at a third and at the end; %+v", name, heap, summary.Counts)
		}
	}
}

func TestSilentQueuePairsDoNotCrowdOutOthers(t *testing.T) {
	const silent, burst = 2 * maxWaiting, 1000
	summary := must(Decode(t.Context(), endless(silent+burst+1, func(s *script, i int) {
		switch {
		case i < silent:
			s.packet(draft{opcode: 0x04, queuePair: uint32(1 + i%50), psn: uint32(i / 50)}, 0, 0)
		case i < silent+burst:
			s.packet(draft{opcode: 0x04, psn: uint32(i)}, 0, 0)
		default:
			s.packet(draft{opcode: opAck, psn: uint32(i - 1)}, 0, 0)
		}
	}), DecodeOptions{}))
	if summary.Transfers != silent+burst || summary.Unacknowledged != silent {
		t.Errorf("%+v", summary.Counts)
	}
}

func TestTimePaused(t *testing.T) {
	// At 100 Gb/s, 10,000 quanta are 51.2 µs.
	type frame struct {
		at, priority int
		quanta       uint16
	}
	for _, c := range []struct {
		name   string
		frames []frame
		want   string
	}{
		{"runs out", []frame{{0, 3, 10000}, {100, 3, 5000}}, "3:76.8/51.2"},
		{"renewed", []frame{{0, 3, 10000}, {20, 3, 10000}}, "3:71.2/71.2"},
		{"shortened", []frame{{0, 3, 10000}, {20, 3, 1000}}, "3:25.12/25.12"},
		{"resumed", []frame{{0, 3, 10000}, {20, 3, 0}, {30, 3, 0}}, "3:20/20"},
		{"priorities apart", []frame{{0, 7, 10000}, {20, 0, 0}}, "0:0/0 7:51.2/51.2"},
		{"the clock steps back", []frame{{50, 3, 10000}, {0, 3, 10000}, {60, 3, 0}}, "3:10/10"},
	} {
		s := newScript()
		for _, f := range c.frames {
			s.Priority = f.priority
			s.records = append(s.records, record{data: s.appendPause(nil, f.quanta), at: f.at})
		}
		var sums []string
		for _, p := range decode(t, s.file(), nil).Paused {
			sums = append(sums, fmt.Sprintf("%d:%.6g/%.6g", p.Priority, p.Seconds*1e6, p.LongestSeconds*1e6))
		}
		if got := strings.Join(sums, " "); got != c.want {
			t.Errorf("%s: %s, want %s", c.name, got, c.want)
		}
	}

	s := newScript()
	s.add(s.appendPause(nil, 10000))
	s.Destination.MAC = s.Source.MAC
	copy(s.add(s.appendPause(nil, 0))[14:], []byte{0, controlPause, 0, 100})
	if got := decode(t, s.file(), nil).Paused; len(got) != 9 || got[3].Seconds != 512e-9 || got[4].Seconds != 51.2e-6 {
		t.Errorf("PFC from one end and 802.3x from the other: %+v", got)
	}
}
