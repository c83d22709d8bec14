package memory

import (
	"testing"

	"github.com/peerlane/peerlane/internal/completion"
)

func fullPool(slabs int) *Pool {
	return &Pool{limit: slabs, perShare: slabs / 2, free: slabsOf(0, 0, int64(slabs)*SlabSize, nil)}
}

// hoard carves whole slabs until it gets no more.
func hoard(h *Share) (slabs []*Slab, err error) {
	for {
		s, _, err := h.Carve(SlabSize, make(completion.Signal, 1))
		if s == nil {
			return slabs, err
		}
		slabs = append(slabs, s)
	}
}

func TestBusyQueuesLeaveRoomForOthers(t *testing.T) {
	p := fullPool(16)
	for i, want := range []int{8, 4, 1, 1, 1, 1, 0} {
		if got, err := hoard(&Share{Pool: p}); len(got) != want || err != nil {
			t.Errorf("queue %d got %d slabs, want %d: %v", i, len(got), want, err)
		}
	}
}

func TestPostedReceivesNeverEmptyAPool(t *testing.T) {
	p := fullPool(16)
	first := &Share{Pool: p, Parks: true}
	held, _ := hoard(first)
	for range 4 {
		if got, err := hoard(&Share{Pool: p, Parks: true}); len(got) != 1 || err != nil {
			t.Fatalf("a further connection got %d slabs: %v", len(got), err)
		}
	}
	late := &Share{Pool: p, Parks: true}
	if _, err := hoard(late); err != errPoolParked || len(p.free) != 4 {
		t.Fatalf("%v, with %d slabs left", err, len(p.free))
	}
	first.Release(held[0])
	if got, err := hoard(late); len(got) != 1 || err != nil {
		t.Errorf("after a receive had ended: %d slabs, %v", len(got), err)
	}
}
