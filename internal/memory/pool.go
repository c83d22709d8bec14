package memory

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/internal/uring"
)

const (
	// SlabSize is the unit that pools lend, and so the most that bounces in one piece.
	SlabSize  = 2 << 20
	slabAlign = 4096
	// LeastForNIC is the smallest pool that has a slab for each [Hold] of a connection.
	LeastForNIC = 3
)

// Slab is a piece of a pool. Its holder fills it from the front.
type Slab struct {
	// Address is where devices reach it, and Pointer where copies do.
	Address, Pointer uintptr
	Region           *uring.Region
	// Unpinned is set if CUDA would not pin it. A copy from it may then read it early.
	Unpinned *route.Reason

	used  int64
	users int
	hold  Hold
}

func slabsOf(address, pointer uintptr, length int64, region *uring.Region) (slabs []*Slab) {
	for at := uintptr(0); int64(at)+SlabSize <= length; at += SlabSize {
		slabs = append(slabs, &Slab{Address: address + at, Pointer: pointer + at, Region: region})
	}
	return slabs
}

// Hold says what must happen before a slab comes back. Each kind may wait for a
// slab of the kinds before it, at this end or at a peer, and for no other. The
// pool keeps each from taking the last slabs of those, so no wait is circular.
type Hold uint8

const (
	// Local slabs wait for drives and copies.
	Local Hold = iota
	// Wire slabs also wait for a peer's NIC, until that answers or is given up.
	Wire
	// Matched slabs await bytes that a peer has been asked to send, perhaps from a Wire slab.
	Matched
	// Unmatched slabs wait for a peer's program to post the other half of a message, which it may never do.
	Unmatched
)

// loans counts, for each kind of hold, the slabs lent for that kind or a later one.
type loans [Unmatched + 1]int

// Waker is told when its turn for a slab has come.
type Waker interface{ Wake() }

type waiter struct {
	Waker
	hold Hold
}

// Pool is a bounded set of slabs that queues borrow while they are busy.
type Pool struct {
	// grow makes more slabs. It is nil in a pool that starts full.
	grow func() ([]*Slab, error)

	mutex           sync.Mutex
	limit, perShare int
	// widen, if set, is started when the pool runs short. It may add to the limit.
	widen   func()
	growing bool
	failure error // of growing
	free    []*Slab
	lent    loans
	waiting []waiter
}

// PoolFor returns the pool through which a route's bytes bounce.
func (s *Site) PoolFor(taken dmaplan.Route) *Pool {
	if taken == dmaplan.Relay {
		return s.Relay
	}
	return s.Staging
}

// Slabs returns the most slabs that the pool can lend now.
func (p *Pool) Slabs() int {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.limit
}

// add makes a pool that does not grow by itself larger.
func (p *Pool) add(slabs []*Slab, widen func()) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.free, p.limit, p.widen = append(p.free, slabs...), p.limit+len(slabs), widen
	p.perShare = (p.limit + 1) / 2
	p.wake()
}

func (p *Pool) runShort() {
	if p.widen != nil {
		go p.widen()
		p.widen = nil
	}
}

// count adds a slab to some loans, unless that would be too many.
func (p *Pool) count(lent *loans, hold Hold) bool {
	wire := max(p.limit-1, LeastForNIC)
	most := loans{Local: p.limit, Wire: wire, Matched: wire - 1, Unmatched: min(wire-2, p.limit*3/4)}
	for h := range hold + 1 {
		if lent[h] >= most[h] {
			return false
		}
	}
	for h := range hold + 1 {
		lent[h]++
	}
	return true
}

// take lends a slab to a borrower that has so many already, of the most that it can
// use. One that has none is served in turn, and if it gets nil it is woken later; but nobody
// queues for an Unmatched slab. Others leave a quarter of the pool alone, so that slow
// drives cannot hold all of it, and half if they are Unmatched.
func (p *Pool) take(has, most int, hold Hold, borrower Waker) (*Slab, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	promised, turn := p.lent, 0
	for ; turn < len(p.waiting) && p.waiting[turn].Waker != borrower; turn++ {
		p.count(&promised, p.waiting[turn].hold)
	}
	if has > 0 && has >= cmp.Or(most, p.perShare) {
		return nil, nil
	}
	if has > 0 && (has >= (p.limit+1)/2 || promised != p.lent || p.limit-p.lent[Local] <= p.limit/4 ||
		hold == Unmatched && p.lent[Unmatched] >= p.limit/2) {
		p.runShort()
		return nil, nil
	}
	allowed := p.count(&promised, hold)
	var err error
	if !allowed {
		p.runShort()
	} else if len(p.free) == 0 {
		err = p.startGrowing()
	}
	if (!allowed || len(p.free) == 0) && err == nil {
		if has == 0 && hold != Unmatched && turn == len(p.waiting) {
			p.waiting = append(p.waiting, waiter{borrower, hold})
		}
		return nil, nil
	}
	if turn < len(p.waiting) {
		p.waiting = slices.Delete(p.waiting, turn, turn+1)
	}
	if err != nil {
		p.wake()
		return nil, err
	}
	s := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	p.count(&p.lent, hold)
	s.used, s.hold = 0, hold
	return s, nil
}

// startGrowing makes slabs in the background, because pinning them can wait for the
// GPU. It returns the error of the attempt before, once.
func (p *Pool) startGrowing() (err error) {
	if err, p.failure = p.failure, nil; err == nil && !p.growing {
		p.growing = true
		go func() {
			slabs, err := p.grow()
			p.mutex.Lock()
			defer p.mutex.Unlock()
			p.free, p.failure, p.growing = append(p.free, slabs...), err, false
			p.wake()
		}()
	}
	return err
}

// Borrow waits for one Local slab, for work outside the queues.
func (p *Pool) Borrow(ctx context.Context) (*Slab, error) {
	turn := make(completion.Signal, 1)
	for {
		if s, err := p.take(0, 0, Local, turn); s != nil || err != nil {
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
	for h := range s.hold + 1 {
		p.lent[h]--
	}
	p.wake()
}

// Withdraw ends a borrower's wait.
func (p *Pool) Withdraw(borrower Waker) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.waiting = slices.DeleteFunc(p.waiting, func(w waiter) bool { return w.Waker == borrower })
	p.wake()
}

// wake tells those whose turn has come. One whose kind has all that it may have holds up nobody.
func (p *Pool) wake() {
	promised := p.lent
	for _, w := range p.waiting {
		if p.count(&promised, w.hold) {
			w.Wake()
		}
	}
}

// Share is what one queue holds of one pool, for one kind of hold. Only the queue's owner uses it.
type Share struct {
	Pool *Pool
	Hold Hold
	// Most is the number of slabs that the queue can keep busy, or 0 if it cannot say.
	Most int

	current *Slab
	count   int
}

// Slabs returns the number of slabs held.
func (h *Share) Slabs() int { return h.count }

// Fits reports whether Carve would need no further slab.
func (h *Share) Fits(length int64) bool {
	return h.current != nil && h.current.used+length <= SlabSize
}

// Carve returns room in a slab, or nil if the queue must wait: for one of its
// own slabs to come free or, if it holds none, to be woken. A queue that then
// gives up must withdraw from the pool. An Unmatched share is never woken: its
// queue has to find the other half of its message, and then use another share.
func (h *Share) Carve(length int64, borrower Waker) (s *Slab, offset int64, err error) {
	if !h.Fits(length) {
		if s, err = h.Pool.take(h.count, h.Most, h.Hold, borrower); s == nil {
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
	h.count--
	h.Pool.Return(s)
}
