package memory

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/uring"
)

const (
	// SlabSize is the unit that pools lend, and so the most that bounces in one piece.
	SlabSize  = 2 << 20
	slabAlign = 4096
)

// Slab is a piece of a pool. Its holder fills it from the front.
type Slab struct {
	// Address is where devices reach it, and Pointer where copies do.
	Address, Pointer uintptr
	Region           *uring.Region

	used  int64
	users int
}

func slabsOf(address, pointer uintptr, length int64, region *uring.Region) (slabs []*Slab) {
	for at := uintptr(0); int64(at)+SlabSize <= length; at += SlabSize {
		slabs = append(slabs, &Slab{Address: address + at, Pointer: pointer + at, Region: region})
	}
	return slabs
}

// Waker is told when its turn for a slab has come.
type Waker interface{ Wake() }

// Pool is a bounded set of slabs that queues borrow while they are busy.
type Pool struct {
	limit, perShare int
	// grow makes more slabs. It is nil in a pool that starts full.
	grow func() ([]*Slab, error)

	mutex   sync.Mutex
	free    []*Slab
	lent    int
	waiting []Waker
	// parked counts the slabs held for receives, which may wait for ever.
	parked atomic.Int64
}

// PoolFor returns the pool through which a route's bytes bounce.
func (s *Site) PoolFor(taken dmaplan.Route) *Pool {
	if taken == dmaplan.Relay {
		return s.Relay
	}
	return s.Staging
}

// Slabs returns the most slabs that the pool can have.
func (p *Pool) Slabs() int { return p.limit }

// take lends a slab. A borrower that holds none may have the last one, and if
// it gets nil it is woken later. Others leave a quarter of the pool alone, so
// that slow drives cannot hold all of it.
func (p *Pool) take(holds int, borrower Waker) (*Slab, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	left := p.limit - p.lent
	if holds > 0 && (holds >= p.perShare || left <= p.limit/4 || len(p.waiting) > 0) {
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

// Borrow waits for one slab, for work outside the queues.
func (p *Pool) Borrow(ctx context.Context) (*Slab, error) {
	turn := make(completion.Signal, 1)
	for {
		if s, err := p.take(0, turn); s != nil || err != nil {
			return s, err
		}
		select {
		case <-turn:
		case <-ctx.Done():
			p.Withdraw(turn)
			return nil, ctx.Err()
		}
	}
}

// Return takes a slab back.
func (p *Pool) Return(s *Slab) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.free = append(p.free, s)
	p.lent--
	p.wake()
}

// Withdraw ends a borrower's wait.
func (p *Pool) Withdraw(borrower Waker) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.waiting = slices.DeleteFunc(p.waiting, func(w Waker) bool { return w == borrower })
	p.wake()
}

// wake tells those whose turn has come.
func (p *Pool) wake() {
	for _, w := range p.waiting[:min(len(p.waiting), p.limit-p.lent)] {
		w.Wake()
	}
}

// Share is what one queue holds of one pool. Only the queue's owner uses it.
type Share struct {
	Pool *Pool
	// Parks is set if only a peer decides when the slabs come back.
	Parks bool

	current *Slab
	count   int
}

var errPoolParked = errors.New("posted receives of other connections hold their whole share of the pool; use fewer, or ranges")

// Slabs returns the number of slabs held.
func (h *Share) Slabs() int { return h.count }

// Fits reports whether Carve would need no further slab.
func (h *Share) Fits(length int64) bool {
	return h.current != nil && h.current.used+length <= SlabSize
}

// another takes a further slab. Those that park get half of the pool, or three
// quarters for their first, so that everything else always has some.
func (h *Share) another(borrower Waker) (s *Slab, err error) {
	if !h.Parks {
		return h.Pool.take(h.count, borrower)
	}
	switch parked, limit := h.Pool.parked.Add(1), int64(h.Pool.limit); {
	case h.count == 0 && parked > limit*3/4:
		err = errPoolParked
	case h.count == 0 || parked <= limit/2:
		s, err = h.Pool.take(h.count, borrower)
	}
	if s == nil {
		h.Pool.parked.Add(-1)
	}
	return s, err
}

// Carve returns room in a slab, or nil if the queue must wait: for one of its
// own slabs to come free or, if it holds none, to be woken. A queue that then
// gives up must withdraw from the pool.
func (h *Share) Carve(length int64, borrower Waker) (s *Slab, offset int64, err error) {
	if !h.Fits(length) {
		if s, err = h.another(borrower); s == nil {
			return nil, 0, err
		}
		h.current = s
		h.count++
	}
	s, offset = h.current, h.current.used
	s.used += dmaplan.Up(length, slabAlign)
	s.users++
	return s, offset, nil
}

// Release undoes one Carve.
func (h *Share) Release(s *Slab) {
	if s.users--; s.users > 0 {
		return
	}
	if s == h.current {
		h.current = nil
	}
	if h.count--; h.Parks {
		h.Pool.parked.Add(-1)
	}
	h.Pool.Return(s)
}
