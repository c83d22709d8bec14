package ring

import (
	"errors"
	"io/fs"
	"slices"
	"testing"

	"github.com/peerlane/peerlane/internal/verbs"
)

// The world's own sender is the reference: both must put the same writes on the wire.
func TestTheSenderWritesWhatAnInstrumentWould(t *testing.T) {
	eachWorld(t, func(w *world, length func() int64, _ bool) {
		const depth, target = 3, 1 << 40
		var posted, wire []verbs.Work
		s := NewSender(SenderConfig{Shape: w.Shape, Completions: w, Depth: depth, Pair: queueFunc(func(work []verbs.Work, receives bool) {
			if !receives {
				posted = append(posted, work...)
			}
		})})
		if err := s.Start(Memory{Address: target}, testMTU, w.sequence); err != nil {
			w.Fatal(err)
		}
		for range 60 {
			size := length()
			err := errors.Join(s.Check(size), s.Send(size))
			for _, free := s.Next(); err == nil && (!free || len(posted) > 0); _, free = s.Next() {
				if len(posted) > depth || posted[len(posted)-1].Flags&verbs.Signaled == 0 {
					w.Fatalf("posted %+v", posted)
				}
				w.completions, wire, posted = []verbs.Completion{{ID: posted[len(posted)-1].ID}}, append(wire, posted...), nil
				_, err = s.Step()
			}
			want := w.compose(size)
			immediate := want[len(want)-1].immediate
			want = slices.DeleteFunc(want, func(p packet) bool { return !p.first })
			last := wire[len(wire)-1]
			if err != nil || last.Opcode != verbs.WriteImmediate || last.Immediate != immediate || !slices.EqualFunc(wire, want, func(got verbs.Work, p packet) bool {
				return got.Address == uint64(p.address) && got.RemoteAddress == target+got.Address && int64(got.Length) == p.total &&
					(got.Opcode == verbs.Write || got == last)
			}) {
				w.Fatalf("%v: a message of %d went as %+v: %v", w.Shape, size, wire, err)
			}
			wire = nil
		}
	})
}

func TestShapesAndLengthsAreChecked(t *testing.T) {
	for _, s := range []Shape{
		{}, {Slots: 1, SlotSize: 16}, {Slots: 4097, SlotSize: 16}, {Slots: 2}, {Slots: 2, SlotSize: 24}, {Slots: 2, SlotSize: 1 << 24},
		{Slots: 2, SlotSize: 16, ReplySize: -16}, {Slots: 2, SlotSize: 16, ReplySize: 1 << 24}, {Slots: 2, SlotSize: 16, PacketSize: 64},
		{Slots: 2, SlotSize: 128, Lead: 64}, {Slots: 2, SlotSize: 128, Lead: 128, PacketSize: 64}, {Slots: 2, SlotSize: 128, Lead: 60, PacketSize: 64},
	} {
		if err := s.Check(); !errors.Is(err, fs.ErrInvalid) {
			t.Errorf("%+v: %v", s, err)
		}
	}
	s := &Sender{SenderConfig: SenderConfig{Shape: Shape{Slots: 2, SlotSize: 1024, Lead: 128, PacketSize: 64}}, mtu: testMTU}
	for length, good := range map[int64]bool{-1: false, 127: false, 128: true, 384: true, 385: false} {
		if err := s.Check(length); (err == nil) != good {
			t.Errorf("%d bytes: %v", length, err)
		}
	}
}

// So a caller that gives up waiting has sent nothing.
func TestASlotIsFreeOnlyWithRoomForAllItsWrites(t *testing.T) {
	nic := &instant{}
	s := NewSender(SenderConfig{Shape: threeWrites, Completions: nic, Pair: nic, Depth: 16})
	err := s.Start(Memory{}, testMTU, 0)
	for _, free := s.Next(); free && err == nil; _, free = s.Next() {
		err = s.Send(200)
	}
	if err != nil || s.Sent != 5 || !s.Posted() {
		t.Errorf("%d were begun: %v", s.Sent, err)
	}
}

func TestAReplyIsHandedOverOnlyOnceFlushed(t *testing.T) {
	for _, failure := range []error{nil, errors.New("no flush")} {
		nic, flushes := &instant{}, 0
		s := NewSender(SenderConfig{
			Shape: Shape{Slots: 2, SlotSize: 16, ReplySize: 16}, Completions: nic, Pair: nic, Depth: 4, Flush: func() error { flushes++; return failure },
		})
		s.Start(Memory{}, testMTU, 0)
		s.Step()
		nic.ready = append(nic.ready, verbs.Completion{ID: kindReceive, Length: 5})
		_, err := s.Step()
		if _, _, ok := s.Take(); err != failure || ok != (failure == nil) || flushes != 1 {
			t.Errorf("after %d flushes and %v, a reply: %v", flushes, err, ok)
		}
	}
}

func TestRepliesThatCameBeforeAFailureAreHandedOver(t *testing.T) {
	nic, flushes := &instant{}, 0
	s := NewSender(SenderConfig{
		Shape: Shape{Slots: 2, SlotSize: 16, ReplySize: 16}, Completions: nic, Pair: nic, Depth: 4, Flush: func() error { flushes++; return nil },
	})
	s.Start(Memory{}, testMTU, 0)
	nic.ready = []verbs.Completion{{ID: kindReceive, Length: 5}, {ID: kindReceive | 1, Status: verbs.Unanswered}}
	_, err := s.Step()
	if _, length, ok := s.Take(); err != verbs.Unanswered || !ok || length != 5 || flushes != 1 {
		t.Errorf("after %d flushes, a reply of %d bytes: %v; failed: %v", flushes, length, ok, err != nil)
	}
	if _, _, ok := s.Take(); ok {
		t.Error("the receive that failed was handed over")
	}
}

// The other lap of landings stays with the NIC.
func TestACallerHoldsOneLapOfReplies(t *testing.T) {
	const slots = verbs.PostLimit + 6
	nic := &instant{}
	s := NewSender(SenderConfig{Shape: Shape{Slots: slots, SlotSize: 16, ReplySize: 16}, Completions: nic, Pair: nic, Depth: 2 * slots})
	s.Start(Memory{}, testMTU, 0)
	for landing := range uint64(2 * slots) {
		nic.ready = append(nic.ready, verbs.Completion{ID: kindReceive | landing, Length: 1})
	}
	for len(nic.ready) > 0 {
		s.Step()
	}
	var taken int64
	for lap := range 2 {
		for offset, _, ok := s.Take(); ok; offset, _, ok = s.Take() {
			if taken++; offset != (taken-1)*16 {
				t.Fatalf("reply %d is at %d", taken-1, offset)
			}
		}
		if err := s.Return(); err != nil || taken != int64(lap+1)*slots || nic.receives != (lap+3)*slots {
			t.Fatalf("lap %d: %d taken, %d receives posted, %v", lap, taken, nic.receives, err)
		}
	}
}
