package memory

import (
	"context"
	"errors"
	"os"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/sys"
)

const (
	// From shareBelow on, rounding up to whole blocks wastes no more than an arena's end would.
	shareBelow   = 8 << 20
	largestArena = 32 << 20
)

// pageSize is the unit of an arena. A dma-buf and a NIC's registration take in
// whole pages of the host's size, so no two buffers may share one.
var pageSize = int64(os.Getpagesize())

// shares reports whether a buffer goes in an arena. Whole blocks would save nothing there.
func shares(size int64) bool { return size < shareBelow && size%sys.BlockSize != 0 }

// arenas is per process, because one manager may register what another has allocated.
var arenas = struct {
	sync.Mutex
	byKey map[arenaKey]*arena
}{byKey: map[arenaKey]*arena{}}

// arenaKey has the address too, because CUDA may give no ID.
type arenaKey struct {
	id    uint64
	start uintptr
}

// arena is one allocation, with one pin, that small buffers share.
type arena struct {
	arenaKey
	size    int64
	store   *store
	backing *Backing

	// Guarded by arenas:
	owners []*lease // of each page
	leases int
}

// store holds a manager's arenas on one GPU.
type store struct {
	manager *Manager
	site    *Site
	growing *semaphore.Weighted // held while an arena is made

	// Guarded by arenas:
	heap heap
	held int64
}

func (m *Manager) storeAt(s *Site) *store {
	st, ok := m.stores.Load(s)
	if !ok {
		st, _ = m.stores.LoadOrStore(s, &store{manager: m, site: s, growing: semaphore.NewWeighted(1)})
	}
	return st.(*store)
}

// take leases some whole pages, from a new arena if it must.
func (st *store) take(ctx context.Context, length int64) (*lease, error) {
	if l, _ := st.takeSpare(length); l != nil {
		return l, nil
	}
	if err := st.growing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer st.growing.Release(1)
	l, held := st.takeSpare(length)
	if l != nil {
		return l, nil
	}
	// Each arena doubles what is held, so a few buffers take little and many take
	// few pins. The extra block keeps the buffer in a window where the BAR's
	// addresses are misaligned. When memory is short, most is left to others.
	least := dmaplan.Up(length, sys.BlockSize)
	room := st.site.Device.FreeMemory() / 2 &^ (sys.BlockSize - 1)
	// It ends with the last buffer of this length that fits, since more are likely to follow.
	size := dmaplan.Up(min(held, largestArena, room)/length*length, sys.BlockSize)
	size = max(size, min(least+sys.BlockSize, room), least)
	l, err := st.grow(ctx, size, length)
	if errors.Is(err, gpu.ErrOutOfMemory) {
		// That waited for the buffers that were being freed.
		if l, _ := st.takeSpare(length); l != nil {
			return l, nil
		}
		if size > least {
			return st.grow(ctx, least, length)
		}
	}
	return l, err
}

// takeSpare returns a lease, or nil, and the size of all the arenas.
func (st *store) takeSpare(length int64) (l *lease, held int64) {
	arenas.Lock()
	defer arenas.Unlock()
	return newLease(st.heap.take(length)), st.held
}

// grow makes an arena, and its first lease.
func (st *store) grow(ctx context.Context, size, length int64) (*lease, error) {
	pointer, backing, err := st.manager.allocWhole(ctx, st.site, size)
	if err != nil {
		return nil, err
	}
	a := &arena{arenaKey: arenaKey{backing.pieces[0].ID, pointer}, size: size, store: st, backing: backing, owners: make([]*lease, size/pageSize)}
	usable := &span{start: pointer, length: size, arena: a}
	for _, w := range backing.Windows {
		// One block is a fair price for every buffer going direct.
		if w.Length >= max(size-sys.BlockSize, length) {
			usable.start, usable.length = pointer+uintptr(w.Offset), w.Length
		}
	}
	arenas.Lock()
	defer arenas.Unlock()
	arenas.byKey[a.arenaKey] = a
	st.held += a.size
	st.heap.put(usable)
	return newLease(st.heap.cut(usable, length)), nil
}

// forget takes an arena that has no lease, given by one of its spans, out of use. It needs the lock.
func (st *store) forget(s *span) {
	st.heap.withdraw(s)
	st.held -= s.arena.size
	delete(arenas.byKey, s.arena.arenaKey)
}
