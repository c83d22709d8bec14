package lifetime

import (
	"errors"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"
)

// Once closes something once.
type Once struct {
	once  sync.Once
	begun atomic.Bool
}

// Close runs release the first time. Later calls wait for that, and return [fs.ErrClosed].
func (o *Once) Close(release func() error) error {
	err := fs.ErrClosed
	o.once.Do(func() {
		o.begun.Store(true)
		err = release()
	})
	return err
}

// Begun reports whether Close has been called.
func (o *Once) Begun() bool { return o.begun.Load() }

// Refs counts the users of something that the last of them releases. The zero
// value has one: its maker.
type Refs struct{ others atomic.Int64 }

// Take adds a user, unless the last one has gone.
func (r *Refs) Take() bool { return r.addUnless(1, -1) }

// Drop removes a user, and reports whether that was the last.
func (r *Refs) Drop() (last bool) { return r.others.Add(-1) < 0 }

// DropUnlessLast removes a user, unless that one would have to do the releasing.
func (r *Refs) DropUnlessLast() bool { return r.addUnless(-1, 0) }

func (r *Refs) addUnless(delta, refused int64) bool {
	for {
		if n := r.others.Load(); n == refused || r.others.CompareAndSwap(n, n+delta) {
			return n != refused
		}
	}
}

// Cleanups undoes the steps by which something was made, however far that got.
// Its owner guards it.
type Cleanups []func() error

// Add records how to undo a step.
func (c *Cleanups) Add(undo ...func() error) { *c = append(*c, undo...) }

// Run undoes them all, the last first, and joins their errors.
func (c Cleanups) Run() (err error) {
	for _, undo := range slices.Backward(c) {
		err = errors.Join(err, undo())
	}
	return err
}
