package uring

import (
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Linux gives each thread that submits to a ring kernel workers of its own, and keeps
// one of them until that thread ends. So only some of a program's threads may submit.
var submitters struct {
	threads [64]atomic.Int32 // their IDs, from the front
	checked atomic.Uint32
}

// maySubmit reports whether the calling thread has a place among them, or could take one.
func maySubmit() bool {
	self, threads := int32(unix.Gettid()), &submitters.threads
	for i := range threads {
		if id := threads[i].Load(); id == self || id == 0 && threads[i].CompareAndSwap(0, self) {
			return true
		}
	}
	// Each refusal looks at one more place, for a thread that has ended.
	place := &threads[submitters.checked.Add(1)%uint32(len(threads))]
	id := place.Load()
	return unix.Tgkill(process, int(id), 0) == unix.ESRCH && place.CompareAndSwap(id, self)
}

var process = os.Getpid()
