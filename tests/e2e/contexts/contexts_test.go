//go:build e2e

// Package contexts tests programs that work in contexts of their own. Nothing
// in it may retain a primary context, as most of package standin does.
package contexts

import (
	"testing"
	"unsafe"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

const size = 4 << 20

func allocate(t *testing.T, c *standin.Context, function string) (pointer uintptr) {
	c.Run(func() { standin.Must(t, function, uintptr(unsafe.Pointer(&pointer)), size, 0) })
	return pointer
}

// read checks the bytes and the route of a read into a buffer, and closes that.
func read(t *testing.T, m *peerlane.Manager, dir string, buffer *peerlane.Buffer, route peerlane.Route) {
	t.Helper()
	if rigtest.Machine() == "numa" && rigtest.IOMMU() && route != peerlane.Host {
		route = peerlane.Staged
	}
	data := promises.Random(byte(len(route)), size)
	result, err := m.Read(t.Context(), peerlane.Request{File: promises.NewFile(t, m, dir, data), Buffer: buffer, Length: size})
	r := result.Routes
	got := map[peerlane.Route]int64{peerlane.Direct: r.Direct, peerlane.Relay: r.Relay, peerlane.Staged: r.Staged, peerlane.Host: r.Host}
	if err != nil || got[route] != size {
		t.Fatalf("%+v, not %v: %v, %v", r, route, result.Reasons(), err)
	}
	promises.Same(t, "buffer", promises.Contents(t, buffer), data)
	if err := buffer.Close(); err != nil {
		t.Error(err)
	}
}

// useEachKind transfers to every kind of memory that a context can own. No other context can be made meanwhile.
func useEachKind(t *testing.T, m *peerlane.Manager, gpu int, dir string) *standin.Context {
	standin.Set(t, standin.OneContext, true)
	c := standin.NewContext(t, gpu)
	read(t, m, dir, promises.Must(m.Wrap(allocate(t, c, "cuMemHostAlloc"), size)), peerlane.Host)
	read(t, m, dir, promises.Must(m.Register(t.Context(), allocate(t, c, "cuMemAlloc_v2"), size)), peerlane.Direct)
	read(t, m, dir, promises.Must(m.Wrap(allocate(t, c, "cuMemAlloc_v2"), size)), peerlane.Relay)
	return c
}

func TestAProgramsContextIsBorrowedUntilItIsDestroyed(t *testing.T) {
	rigtest.Need(t)
	m, dir := promises.NewManager(t, peerlane.PolicyAuto), rigtest.Dirs(t)[0]
	rigtest.Await(t, "earlier tests' pins to drain", func() bool { return standin.Pins(t) == 0 })
	for range 3 {
		useEachKind(t, m, 0, dir).Destroy()
	}
	rigtest.Await(t, "only the last relay pool to be pinned", func() bool { return standin.Pins(t) == 1 })
	if err := m.Close(); err != nil {
		t.Error(err)
	}
	rigtest.Await(t, "the pins to drain", func() bool { return standin.Pins(t) == 0 })
}

func TestMappedMemoryBorrowsTheThreadsContext(t *testing.T) {
	rigtest.Need(t)
	standin.Set(t, standin.OneContext, true)
	c := standin.NewContext(t, 0)
	pointer := c.AllocSegment(true, size)
	m, dir := promises.NewManager(t, peerlane.PolicyAuto), rigtest.Dirs(t)[0]
	c.Run(func() { read(t, m, dir, promises.Must(m.Wrap(pointer, size)), peerlane.Relay) })
	// A thread without one follows suit.
	read(t, m, dir, promises.Must(m.Register(t.Context(), pointer, size)), peerlane.Direct)
}

func TestHostMemoryMakesNoContext(t *testing.T) {
	rigtest.Need(t)
	standin.Must(t, "cuInit", 0)
	m := promises.NewManager(t, peerlane.PolicyAuto)
	read(t, m, rigtest.Dirs(t)[0], promises.Must(m.AllocHost(size)), peerlane.Host)
	standin.Set(t, standin.OneContext, true)
	standin.NewContext(t, 0)
}

func TestNumaTheSecondGPUNeedsNoContextOnTheFirst(t *testing.T) {
	rigtest.Need(t, "numa")
	dir, m := rigtest.Dirs(t)[1], promises.NewManager(t, peerlane.PolicyAuto)
	useEachKind(t, m, 1, dir)
}
