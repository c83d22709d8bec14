package uring

import (
	"sync/atomic"
	"time"

	"github.com/peerlane/peerlane/internal/sys"
)

// maxSpin is the longest that a ring polls for a lone op. Going to sleep and
// being woken costs several microseconds: much beside a read as quick as this,
// and too little to burn a core for beside a slower one.
const maxSpin = 60 * time.Microsecond

// spinning lets one ring in the process poll at a time, so that polling never
// crowds out work.
var spinning atomic.Bool

var started = time.Now()

// awaitLone is collect's first step for a ring whose one op is not yet sent.
// It polls while such ops have lately been quick.
func (r *ring) awaitLone(over []*Op) []*Op {
	start := time.Since(started)
	if r.quick > 0 && spinning.CompareAndSwap(false, true) {
		over = r.enter(over, false)
		for !r.ready() && time.Since(started)-start < maxSpin {
		}
		spinning.Store(false)
	}
	over = r.enter(over, len(r.free) < len(r.ops) && !r.ready())
	if time.Since(started)-start < maxSpin {
		r.quick = min(r.quick+1, 8)
	} else {
		r.quick = max(r.quick-2, -8)
	}
	return over
}

// ready reports whether a completion is there, or waits only for the kernel to post it.
func (r *ring) ready() bool {
	return r.cqHead.Load() != r.cqTail.Load() || r.sqFlags.Load()&sys.UringSQTaskrun != 0
}
