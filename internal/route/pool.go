package route

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/peerlane/peerlane/nvme"
)

const (
	slabSize  = 2 << 20
	maxBounce = 1 << 20
	slabAlign = 4096
)

// slab is a piece of a pool. Its holder fills it from the front.
type slab struct {
	// address is where drives reach it, and pointer where copies do.
	address, pointer uintptr
	region           *nvme.Region

	used  int64
	users int
}

type waker interface{ Wake() }

// pool is a bounded set of slabs that lanes borrow while they are busy.
type pool struct {
	limit   int
	perLane int
	// grow makes more slabs. It is nil in a pool that starts full.
	grow func() ([]*slab, error)

	mutex   sync.Mutex
	free    []*slab
	lent    int
	waiting []waker
	// parked counts the slabs held for receives, which may wait for ever.
	parked atomic.Int64
}

// take lends a slab. A borrower that holds none may have the last one, and if
// it gets nil it is woken later. Others leave a quarter of the pool alone, so
// that slow drives cannot hold all of it.
func (p *pool) take(holds int, borrower waker) (*slab, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	left := p.limit - p.lent
	if holds > 0 && (holds >= p.perLane || left <= p.limit/4 || len(p.waiting) > 0) {
		return nil, nil
	}
	turn := slices.Index(p.waiting, borrower)
	ahead := turn
	if turn < 0 {
		ahead = len(p.waiting)
	}
	if left <= ahead {
		if turn < 0 {
			p.waiting = append(p.waiting, borrower)
		}
		return nil, nil
	}
	if turn >= 0 {
		p.waiting = slices.Delete(p.waiting, turn, turn+1)
	}
	if len(p.free) == 0 {
		var err error
		if p.free, err = p.grow(); err != nil {
			p.wake()
			return nil, err
		}
	}
	s := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	p.lent++
	s.used = 0
	return s, nil
}

func (p *pool) give(s *slab) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.free = append(p.free, s)
	p.lent--
	p.wake()
}

// withdraw ends a borrower's wait.
func (p *pool) withdraw(borrower waker) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.waiting = slices.DeleteFunc(p.waiting, func(w waker) bool { return w == borrower })
	p.wake()
}

// wake tells those whose turn has come.
func (p *pool) wake() {
	for _, w := range p.waiting[:min(len(p.waiting), p.limit-p.lent)] {
		w.Wake()
	}
}

// borrow waits for one slab, for work outside the lanes.
func (p *pool) borrow(ctx context.Context) (*slab, error) {
	turn := make(signal, 1)
	for {
		if s, err := p.take(0, turn); s != nil || err != nil {
			return s, err
		}
		select {
		case <-turn:
		case <-ctx.Done():
			p.withdraw(turn)
			return nil, ctx.Err()
		}
	}
}

// holding is one lane's share of one pool.
type holding struct {
	pool    *pool
	current *slab
	count   int
	// parks is set if only a peer decides when the slabs come back.
	parks bool
}

var errPoolParked = errors.New("posted receives of other connections hold their whole share of the pool; use fewer, or ranges")

// another takes a further slab. Those that park get half of the pool, or three
// quarters for their first, so that everything else always has some.
func (h *holding) another(borrower waker) (s *slab, err error) {
	if !h.parks {
		return h.pool.take(h.count, borrower)
	}
	switch parked, limit := h.pool.parked.Add(1), int64(h.pool.limit); {
	case h.count == 0 && parked > limit*3/4:
		err = errPoolParked
	case h.count == 0 || parked <= limit/2:
		s, err = h.pool.take(h.count, borrower)
	}
	if s == nil {
		h.pool.parked.Add(-1)
	}
	return s, err
}

// carve returns room in a slab, or nil if the lane must wait for some.
func (h *holding) carve(length int64, borrower waker) (s *slab, offset int64, err error) {
	if h.current == nil || h.current.used+length > slabSize {
		if s, err = h.another(borrower); s == nil {
			return nil, 0, err
		}
		h.current = s
		h.count++
	}
	s, offset = h.current, h.current.used
	s.used += alignUp(length, slabAlign)
	s.users++
	return s, offset, nil
}

// release undoes one carve.
func (h *holding) release(s *slab) {
	if s.users--; s.users > 0 {
		return
	}
	if s == h.current {
		h.current = nil
	}
	if h.count--; h.parks {
		h.pool.parked.Add(-1)
	}
	h.pool.give(s)
}

func alignDown(n, unit int64) int64 { return n &^ (unit - 1) }
func alignUp(n, unit int64) int64   { return alignDown(n+unit-1, unit) }
