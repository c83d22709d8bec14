package gpu

// #include "driver.h"
// #include "gate.h"
import "C"

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

// CallersStream is a stream of the program's own. Its handle is good only during
// the call that brought it and, if it is the per-thread stream, on that thread.
type CallersStream struct {
	// ID is the same for every handle of one stream, and is never used again.
	ID              uint64
	context, handle C.uintptr_t
}

// FindStream looks up a CUstream. A default stream is that of the context owner
// or, if that is 0, of the device. Without either, it is the calling thread's.
func FindStream(d *Device, owner, handle uintptr) (CallersStream, error) {
	if err := load(); err != nil {
		return CallersStream{}, err
	}
	context := C.uintptr_t(owner)
	if owner == 0 && d != nil {
		context = d.context
	}
	if !IsDefaultStream(handle) {
		context = 0
	}
	found := C.pl_stream_find(context, C.uintptr_t(handle))
	if found.result == C.PL_CUDA_ERROR_NOT_SUPPORTED {
		return CallersStream{}, fmt.Errorf("%w: a transfer in a stream needs a driver for CUDA 12 or later", errors.ErrUnsupported)
	} else if found.capturing {
		return CallersStream{}, fmt.Errorf("%w: the stream is being captured, and a graph cannot hold a transfer", fs.ErrInvalid)
	}
	return CallersStream{uint64(found.id), found.context, C.uintptr_t(handle)}, check("find the stream", found.result)
}

// Copy queues copies.
func (s CallersStream) Copy(direction Direction, copies []Copy) error {
	list := (*C.struct_pl_copy)(unsafe.Pointer(unsafe.SliceData(copies)))
	return check("copy", C.pl_copy(s.context, s.handle, uint32(direction), list, C.size_t(len(copies)), 0))
}

// Drain returns when the stream has nothing left to run.
func (s CallersStream) Drain() { C.pl_stream_wait(s.context, s.handle) }

// gateCheck is how long Await waits before it asks whether the context has failed.
const gateCheck = 100 * time.Millisecond

// Gates hold one stream, each at its own place, until they are opened. They count
// from 1. One goroutine at a time may add gates, and one may await them.
//
// Other streams can be stuck behind a gate, since they may share a hardware queue
// or the thread that runs host functions. So whoever is to open one must not wait
// for the GPU, nor for a CUDA call that might.
type Gates struct {
	gates          *C.struct_pl_gates
	context, event C.uintptr_t
	added          uint64

	checking sync.Mutex
	failure  atomic.Pointer[error]
}

// NewGates returns none yet.
func NewGates(s CallersStream) (*Gates, error) {
	answer := C.pl_event_create(s.context)
	if err := check("create event", answer.result); err != nil {
		return nil, err
	}
	return &Gates{gates: C.pl_gates_create(), context: s.context, event: C.uintptr_t(answer.value)}, nil
}

// Added returns the number of the latest gate.
func (g *Gates) Added() uint64 { return g.added }

// Add puts a further gate at the end of the stream.
func (g *Gates) Add(s CallersStream) error {
	err := check("hold the stream", C.pl_launch(s.context, s.handle, (*[0]byte)(C.pl_gate), unsafe.Pointer(g.gates)))
	if err == nil {
		g.added++
	}
	return err
}

// Mark follows a series of gates. It lets Await see if their context fails.
func (g *Gates) Mark(s CallersStream) error {
	return check("hold the stream", C.pl_copy(s.context, s.handle, 0, nil, 0, g.event))
}

// Await waits a while for the stream to reach a gate. A failed context runs no
// host functions, so after an error it never will.
func (g *Gates) Await(number uint64) (reached bool, err error) {
	if failure := g.failure.Load(); failure != nil {
		return false, *failure
	}
	if reached = bool(C.pl_gates_await(g.gates, C.uint64_t(number), C.int64_t(gateCheck))); !reached && g.checking.TryLock() {
		go func() {
			defer g.checking.Unlock()
			if result := C.pl_event_peek(g.context, g.event); result != C.PL_CUDA_SUCCESS && result != C.PL_CUDA_ERROR_NOT_READY {
				g.failure.Store(new(check("wait for the stream", result)))
			}
		}()
	}
	return reached, nil
}

// Open opens every gate up to a number, whether or not the stream has reached it.
func (g *Gates) Open(number uint64) { C.pl_gates_open(g.gates, C.uint64_t(number)) }

// OpenAll opens those that are yet to be added too.
func (g *Gates) OpenAll() { g.Open(math.MaxUint64) }

// Close comes after the last call of any other method.
func (g *Gates) Close() {
	g.OpenAll()
	g.checking.Lock()
	defer g.checking.Unlock()
	C.pl_event_destroy(g.context, g.event)
	C.pl_gates_destroy(g.gates, C.uint64_t(g.added))
}
