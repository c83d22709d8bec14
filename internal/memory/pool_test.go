package memory

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/peerlane/peerlane/internal/completion"
)

func fullPool(slabs int) *Pool {
	return &Pool{limit: slabs, perShare: (slabs + 1) / 2, free: slabsOf(0, 0, int64(slabs)*SlabSize, nil)}
}

// borrower is a queue with one share.
type borrower struct {
	Share
	completion.Signal
	slabs []*Slab
}

func newBorrower(p *Pool, hold Hold) *borrower {
	return &borrower{Share: Share{Pool: p, Hold: hold}, Signal: make(completion.Signal, 1)}
}

func (b *borrower) carve() bool {
	s, _, _ := b.Carve(SlabSize, b)
	if s != nil {
		b.slabs = append(b.slabs, s)
	}
	return s != nil
}

// hoard carves whole slabs until it gets no more.
func (b *borrower) hoard() int {
	for b.carve() {
	}
	return len(b.slabs)
}

func (b *borrower) woken() bool { return len(b.Signal) > 0 }

func TestBusyQueuesLeaveRoomForOthers(t *testing.T) {
	for hold, wants := range map[Hold][]int{
		Local:     {8, 4, 1, 1, 1, 1, 0},
		Wire:      {8, 4, 1, 1, 1, 0},
		Matched:   {8, 4, 1, 1, 0},
		Unmatched: {8, 1, 1, 1, 1, 0},
	} {
		p := fullPool(16)
		for i, want := range wants {
			if got := newBorrower(p, hold).hoard(); got != want {
				t.Errorf("hold %d: queue %d got %d slabs, want %d", hold, i, got, want)
			}
		}
	}
}

func TestEveryHoldLeavesASlabForThoseItWaitsFor(t *testing.T) {
	for slabs := LeastForNIC; slabs <= stagingLimit/SlabSize; slabs++ {
		p := fullPool(slabs)
		// The refused stay in the pool's queue.
		for _, hold := range []Hold{Unmatched, Matched, Wire, Local} {
			served := 0
			for newBorrower(p, hold).hoard() > 0 {
				served++
			}
			if served == 0 && (hold != Local || slabs > LeastForNIC) {
				t.Errorf("%d slabs: none was left for hold %d", slabs, hold)
			}
		}
	}
}

func TestWaitersAreServedInTurn(t *testing.T) {
	p := fullPool(LeastForNIC)
	idle, receiving, sending := newBorrower(p, Unmatched), newBorrower(p, Matched), newBorrower(p, Wire)
	if !idle.carve() || !receiving.carve() || !sending.carve() {
		t.Fatal("the pool does not serve one of each")
	}
	unmatched, matched, file, wire := newBorrower(p, Unmatched), newBorrower(p, Matched), newBorrower(p, Local), newBorrower(p, Wire)
	if unmatched.carve() || matched.carve() || file.carve() || wire.carve() {
		t.Fatal("an empty pool lent a slab")
	}
	sending.Release(sending.slabs[0])
	if matched.woken() || !file.woken() || wire.woken() || sending.carve() || wire.carve() || !file.carve() {
		t.Fatal("the slab was not kept for the first that may have it")
	}
	idle.Release(idle.slabs[0])
	if unmatched.woken() || unmatched.carve() || !matched.woken() || wire.woken() {
		t.Fatal("the longest waiter lost its place")
	}
	if p.Withdraw(matched); !wire.woken() || !wire.carve() {
		t.Error("a waiter that left did not pass its turn on")
	}
}

func TestBorrowEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := fullPool(1)
		only, _ := p.Borrow(t.Context())
		ctx, cancel := context.WithCancel(t.Context())
		ended := make(chan error)
		for _, ctx := range []context.Context{ctx, t.Context()} {
			go func() {
				_, err := p.Borrow(ctx)
				ended <- err
			}()
			synctest.Wait()
		}
		if cancel(); <-ended != context.Canceled {
			t.Error("the first wait did not end with its context")
		}
		if p.Return(only); <-ended != nil {
			t.Error("the second did not get the slab")
		}
	})
}
