package memory

import (
	"cmp"
	"sync/atomic"
)

// lease is one buffer's part of an arena, and does for it what CUDA and a pin do
// for a whole allocation. Every backing over it is a user, also that of a buffer
// registered at the same addresses, and the pages have no new owner before the
// last user has gone.
type lease struct {
	span  *span
	users int         // guarded by arenas
	ended atomic.Bool // its owner has freed it
	busy  bool        // set before ended, if GPU work may still touch it
}

// newLease has one user, which end removes. It needs the lock, and turns nil into nil.
func newLease(s *span) *lease {
	if s == nil {
		return nil
	}
	l := &lease{span: s, users: 1}
	l.enter(l)
	s.arena.leases++
	return l
}

// enter records who owns the lease's pages.
func (l *lease) enter(owner *lease) {
	a := l.span.arena
	pages := a.owners[int64(l.span.start-a.start)/pageSize:][:l.span.length/pageSize]
	for i := range pages {
		pages[i] = owner
	}
}

// leaseAt adds a user to the lease that holds a range. It returns nil if the allocation is not an arena.
func leaseAt(allocation arenaKey, pointer uintptr, size int64) (*lease, error) {
	arenas.Lock()
	defer arenas.Unlock()
	a := arenas.byKey[allocation]
	if a == nil {
		return nil, nil
	}
	l := a.owners[int64(pointer-a.start)/pageSize]
	if l == nil || l.ended.Load() {
		return nil, ErrFreed
	}
	if room := l.span.length - int64(pointer-l.span.start); size > room {
		return nil, endsEarly(pointer, room, size)
	}
	l.users++
	return l, nil
}

// end frees the lease after earlier GPU work, as cuMemFree would. If that cannot
// be waited for, its pages stay out of use until the arena is freed.
func (l *lease) end() error {
	err := l.span.arena.store.site.Device.Await(0, 0)
	l.busy = err != nil
	l.ended.Store(true)
	return cmp.Or(err, l.release())
}

// release removes a user. An arena goes back to the GPU with its last.
func (l *lease) release() error {
	if !l.drop() {
		return nil
	}
	return l.span.arena.backing.Release()
}

func (l *lease) drop() (emptied bool) {
	arenas.Lock()
	defer arenas.Unlock()
	if l.users--; l.users > 0 {
		return false
	}
	l.enter(nil)
	a := l.span.arena
	if a.leases--; a.leases == 0 {
		a.store.forget(l.span)
	} else if !l.busy {
		a.store.heap.put(l.span)
	}
	return a.leases == 0
}
