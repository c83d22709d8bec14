package standin

/*
#include <errno.h>
#include <stdint.h>
#include <time.h>

static void stall(void *nanoseconds) {
	struct timespec left = { (uintptr_t)nanoseconds / 1000000000, (uintptr_t)nanoseconds % 1000000000 };
	while (nanosleep(&left, &left) && errno == EINTR);
}

static uintptr_t stall_address(void) { return (uintptr_t)stall; }
*/
import "C"

import (
	"testing"
	"time"
	"unsafe"
)

const nonBlocking = 1

// A Stream queues work that lands later.
type Stream struct {
	Handle uintptr // the CUstream
	t      testing.TB
	gpu    int
}

// DefaultStream returns a GPU's legacy default stream.
func DefaultStream(t testing.TB, gpu int) Stream {
	return Stream{t: t, gpu: gpu}
}

// NewStream creates a non-blocking stream, which the default stream does not wait for.
func NewStream(t testing.TB, gpu int) Stream {
	t.Helper()
	return newStream(t, gpu, nonBlocking, 0)
}

// NewUrgentStream is NewStream with a priority. Lower numbers are more urgent, and 0 is the default.
func NewUrgentStream(t testing.TB, gpu, priority int) Stream {
	t.Helper()
	return newStream(t, gpu, nonBlocking, priority)
}

// NewBlockingStream creates a stream that takes turns with the legacy default stream.
func NewBlockingStream(t testing.TB, gpu int) Stream {
	t.Helper()
	return newStream(t, gpu, 0, 0)
}

func newStream(t testing.TB, gpu int, flags uintptr, priority int) Stream {
	t.Helper()
	s := Stream{t: t, gpu: gpu}
	on(t, gpu, "cuStreamCreateWithPriority", uintptr(unsafe.Pointer(&s.Handle)), flags, uintptr(priority))
	t.Cleanup(s.destroy)
	return s
}

func (s Stream) destroy() {
	s.Synchronize()
	on(s.t, s.gpu, "cuStreamDestroy_v2", s.Handle)
}

// Stall holds up the stream's later work, like a long kernel. Synchronising does not shorten it.
func (s Stream) Stall(d time.Duration) {
	s.t.Helper()
	on(s.t, s.gpu, "cuLaunchHostFunc", s.Handle, uintptr(C.stall_address()), uintptr(d))
}

// Fill queues a memset.
func (s Stream) Fill(ptr uintptr, value byte, length int64) {
	s.t.Helper()
	on(s.t, s.gpu, "cuMemsetD8Async", ptr, uintptr(value), uintptr(length), s.Handle)
}

// Copy queues a copy within GPU memory.
func (s Stream) Copy(to, from uintptr, length int64) {
	s.t.Helper()
	on(s.t, s.gpu, "cuMemcpyDtoDAsync_v2", to, from, uintptr(length), s.Handle)
}

// CopyIn queues a copy of data as it is now.
func (s Stream) CopyIn(ptr uintptr, data []byte) {
	s.t.Helper()
	on(s.t, s.gpu, "cuMemcpyHtoDAsync_v2", ptr, uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)), s.Handle)
}

// Synchronize waits for the stream's work.
func (s Stream) Synchronize() {
	s.t.Helper()
	on(s.t, s.gpu, "cuStreamSynchronize", s.Handle)
}
