package memory

import (
	"cmp"
	"context"
	"errors"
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
	// grow makes more slabs, or none if there are to be no more. It runs in the
	// background, because it can wait for the GPU.
	grow func(pinned bool) ([]*Slab, error)

	mutex sync.Mutex
	// The pool has size slabs, and may get up to most. It lends as if it had limit,
	// which is more than size only if growing is sure to work.
	size, limit, most int
	perShare          int
	growing           chan struct{}  // closed, and nil again, when that ends
	failures          map[bool]error // of growing, by whether the slabs had to be pinned
	free              []*Slab
	lent              loans
	waiting           []waiter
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

// Growing reports whether slabs are being made.
func (p *Pool) Growing() bool {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.growing != nil
}

func (p *Pool) awaitGrowth() {
	p.mutex.Lock()
	growing := p.growing
	p.mutex.Unlock()
	if growing != nil {
		<-growing
	}
}

// add needs the mutex, once the pool is in use.
func (p *Pool) add(slabs []*Slab) {
	if p.free, p.size = append(p.free, slabs...), p.size+len(slabs); p.size > p.limit {
		p.limit, p.perShare = p.size, (p.size+1)/2
	}
}

func (p *Pool) startGrowing(pinned bool) {
	if p.growing != nil || p.size >= p.most {
		return
	}
	p.growing = make(chan struct{})
	go func() {
		slabs, err := p.grow(pinned)
		p.mutex.Lock()
		defer p.mutex.Unlock()
		if p.add(slabs); err == nil && len(slabs) == 0 {
			p.most = p.size
		}
		close(p.growing)
		p.growing, p.failures = nil, map[bool]error{pinned: err}
		p.wake()
	}()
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

// take lends a slab to a share. One that has none is served in turn, and if it
// gets nil it is woken later; but nobody queues for an Unmatched slab.
func (p *Pool) take(h *Share, borrower Waker) (*Slab, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	promised, turn := p.lent, 0
	for ; turn < len(p.waiting) && p.waiting[turn].Waker != borrower; turn++ {
		p.count(&promised, p.waiting[turn].hold)
	}
	if h.count > 0 && h.count >= cmp.Or(h.Most, p.perShare) {
		return nil, nil
	}
	allowed := (h.count == 0 || p.spares(h, promised)) && p.count(&promised, h.Hold)
	i := len(p.free) - 1
	for h.ForStream && i >= 0 && p.free[i].Unpinned != nil {
		i--
	}
	// A stream leaves as many as it has, so that the next need not wait for the pool to grow.
	found := allowed && i >= 0 && (!h.ForStream || i >= h.count)
	var err error
	if !found && allowed && h.count == 0 {
		if err = p.failures[h.ForStream]; err == nil && h.ForStream && p.size >= p.most && p.lent[Unmatched] == 0 {
			err = errUnpinned
		}
		delete(p.failures, h.ForStream)
	}
	if !found && err == nil {
		if allowed || p.size == p.limit {
			p.startGrowing(h.ForStream)
		}
		if h.count == 0 && h.Hold != Unmatched && turn == len(p.waiting) {
			p.waiting = append(p.waiting, waiter{borrower, h.Hold})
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
	s := p.free[i]
	p.free = slices.Delete(p.free, i, i+1)
	p.count(&p.lent, h.Hold)
	s.used, s.hold = 0, h.Hold
	return s, nil
}

var errUnpinned = errors.New("a transfer in a stream needs pinned memory")

// spares reports whether a share that has slabs may have more. It leaves a quarter
// of the pool alone, so that slow drives cannot hold all of it, and half if it is Unmatched.
func (p *Pool) spares(h *Share, promised loans) bool {
	return h.count < (p.limit+1)/2 && promised == p.lent && p.limit-p.lent[Local] > p.limit/4 &&
		(h.Hold != Unmatched || p.lent[Unmatched] < p.limit/2)
}

// Borrow waits for one Local slab, for work outside the queues.
func (p *Pool) Borrow(ctx context.Context) (*Slab, error) {
	turn := make(completion.Signal, 1)
	for {
		if s, err := p.take(&Share{}, turn); s != nil || err != nil {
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
	// ForStream asks for pinned slabs only.
	ForStream bool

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
		if s, err = h.Pool.take(h, borrower); s == nil {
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
