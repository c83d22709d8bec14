package ring

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/verbs"
)

// instant is a NIC that takes no time: it completes what it is given at the next poll.
type instant struct {
	ready    []verbs.Completion
	receives int
}

func (n *instant) Poll(into []verbs.Completion) (int, error) {
	count := copy(into, n.ready)
	n.ready = n.ready[:copy(n.ready, n.ready[count:])]
	return count, nil
}

func (n *instant) Post(work []verbs.Work, receives bool) (int, error) {
	if receives {
		n.receives += len(work)
	} else {
		n.ready = append(n.ready, verbs.Completion{ID: work[len(work)-1].ID})
	}
	return len(work), nil
}

// oneByOne returns a function that takes one message all the way, alone, which
// is the dearest case: its completion comes in, it is published, a kernel's
// answer is collected, the reply is posted and completed, and the receive is replaced.
func oneByOne(t testing.TB, s Shape) (message func()) {
	nic := &instant{}
	c := ReceiverConfig{Shape: s, Control: newControl(s), Completions: nic, Pair: nic, Receives: 2 * s.Slots, Polled: true, Flush: func() error { return nil }}
	if s.Lead > 0 {
		c.Probe = &ProbeConfig{Pair: nic, Words: make([]uint64, s.ProbeWords()), Mark: testMark}
	}
	r := NewReceiver(c)
	for !r.Prepared() {
		r.Step()
	}
	r.Start(4096, 0, true)
	var ticket uint64
	var sequence, slot uint32
	t.Cleanup(func() {
		if want := int64(ticket); r.Counts != (Counts{Published: want, Bytes: want * s.SlotSize, Replies: want, ReplyBytes: want * s.ReplySize}) ||
			nic.receives < s.Slots {
			t.Errorf("after %d messages: %+v, and %d receives", ticket, r.Counts, nic.receives)
		}
	})
	packets := uint32(s.pieces()) + 1
	return func() {
		sequence += packets
		nic.receives--
		nic.ready = append(nic.ready, verbs.Completion{Opcode: verbs.WrittenImmediate, Length: uint32(s.SlotSize - s.Lead), Immediate: (sequence-1)<<slotBits | slot})
		for published := false; !published; _, published = r.Control.Look(ticket) {
			r.Step()
		}
		r.Control.entries[r.Control.index(ticket)].answer.Store(r.Control.tag(ticket) | uint64(s.ReplySize)<<lengthShift)
		r.Step()
		if ticket, slot = ticket+1, slot+1; int(slot) == s.Slots {
			slot = 0
		}
	}
}

var costed = map[string]Shape{
	"one write":   {Slots: 256, SlotSize: 256, ReplySize: 256},
	"four writes": {Slots: 256, SlotSize: 4096, ReplySize: 256, Lead: 3072, PacketSize: 1024},
}

func processorTime() int64 {
	var now unix.Timespec
	unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now)
	return now.Nano()
}

// BenchmarkMessage includes the pretended NIC's and kernel's few instructions.
func BenchmarkMessage(b *testing.B) {
	for name, s := range costed {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			message, before := oneByOne(b, s), processorTime()
			for b.Loop() {
				message()
			}
			// On a busy machine this means more than the time on the clock.
			b.ReportMetric(float64(processorTime()-before)/float64(b.N), "cpu-ns/op")
		})
	}
}

func TestAMessageAllocatesNothing(t *testing.T) {
	for name, s := range costed {
		message := oneByOne(t, s)
		// One run is many laps, since the average is rounded down.
		if n := testing.AllocsPerRun(1, func() {
			for range 2000 {
				message()
			}
		}); n != 0 {
			t.Errorf("%s: %v allocations", name, n)
		}
	}
}
