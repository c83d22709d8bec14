// Package promises tests what a transfer promises, on whichever route a
// [Setting] leads to. The host runs it for the staged and host routes, and the
// end-to-end tests for the others.
package promises

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// Setting is a directory and the route that transfers in it must take.
type Setting struct {
	Dir   string
	Route peerlane.Route
}

// Folio is the largest unit of the page cache, and so the least that a write to an ordinary file sends direct.
const Folio = 2 << 20

// Must returns the value, and panics on an error.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Random returns the same bytes for the same seed.
func Random(seed byte, size int64) []byte {
	data := make([]byte, size)
	rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// NewManager returns a manager that is closed when the test ends.
func NewManager(t testing.TB, policy peerlane.Policy) *peerlane.Manager {
	m := Must(peerlane.New(&peerlane.Options{Policy: policy}))
	t.Cleanup(func() {
		if err := m.Close(); err != nil && err != peerlane.ErrClosed {
			t.Error("closing the manager:", err)
		}
	})
	return m
}

// NewFile writes a file, which stays unflushed, and opens it for both directions. On
// a drive, its reads bypass the page cache, which would otherwise serve them all.
func NewFile(t testing.TB, m *peerlane.Manager, dir string, data []byte) *peerlane.File {
	f := Must(os.CreateTemp(dir, "data"))
	defer f.Close()
	t.Cleanup(func() { os.Remove(filepath.Join(dir, filepath.Base(f.Name()))) })
	Must(f.Write(data))
	var fs unix.Statfs_t
	if unix.Statfs(dir, &fs); fs.Type == unix.TMPFS_MAGIC {
		return Must(m.OpenFile(f.Name(), os.O_RDWR, 0))
	}
	return Must(m.OpenFile(f.Name(), os.O_RDWR|unix.O_DIRECT, 0))
}

// Contents returns what a buffer holds, without asking peerlane: in the rig,
// as seen from outside the machine.
func Contents(t testing.TB, b *peerlane.Buffer) []byte {
	t.Helper()
	if b.Bytes() != nil {
		return bytes.Clone(b.Bytes())
	}
	if !rigtest.InRig() {
		return standin.CopyOut(t, b.Pointer(), b.Size())
	}
	return rigtest.ReadGPU(t, Extents(t, b.Pointer(), b.Size()))
}

// Extents says where GPU memory lies in the rig.
func Extents(t testing.TB, pointer uintptr, size int64) (extents []rigtest.Extent) {
	for _, e := range standin.Locate(t, pointer, size) {
		extents = append(extents, rigtest.Extent(e))
	}
	return extents
}

// Same fails the test at the first byte that differs.
func Same(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			t.Fatalf("%s: byte %d is %#x, want %#x", what, i, got[i], want[i])
		}
	}
	t.Fatalf("%s: %d bytes, want %d", what, len(got), len(want))
}

// Drain collects every outstanding completion, by tag.
func Drain(t testing.TB, b *peerlane.Batch) map[uint64]peerlane.Completion {
	all, done := map[uint64]peerlane.Completion{}, make([]peerlane.Completion, 7)
	for b.Outstanding() > 0 {
		for _, c := range done[:Must(b.Wait(t.Context(), done))] {
			if _, twice := all[c.Tag]; twice {
				t.Errorf("request %d completed twice", c.Tag)
			}
			all[c.Tag] = c
		}
	}
	return all
}

func (s Setting) manager(t testing.TB) *peerlane.Manager {
	switch s.Route {
	case peerlane.Direct, peerlane.Relay:
		return NewManager(t, peerlane.PolicyP2P)
	case peerlane.Staged:
		return NewManager(t, peerlane.PolicyStaged)
	}
	return NewManager(t, peerlane.PolicyAuto)
}

func (s Setting) adopt(t testing.TB, m *peerlane.Manager, pointer uintptr, size int64) *peerlane.Buffer {
	if s.Route == peerlane.Relay {
		return Must(m.Wrap(pointer, size))
	}
	return Must(m.Register(t.Context(), pointer, size))
}

// buffer returns a buffer that holds data.
func (s Setting) buffer(t testing.TB, m *peerlane.Manager, data []byte) *peerlane.Buffer {
	size := int64(len(data))
	if s.Route == peerlane.Host {
		b := Must(m.AllocHost(size))
		copy(b.Bytes(), data)
		return b
	}
	pointer := standin.Alloc(t, max(size, 4<<20))
	standin.CopyIn(t, pointer, data)
	b := s.adopt(t, m, pointer, size)
	t.Cleanup(func() { b.Close() })
	return b
}

// account checks that a result names only the setting's routes, but for a write's
// ragged ends, and that its reasons explain every byte that stepped down.
func (s Setting) account(t testing.TB, result peerlane.Result, want int64) {
	t.Helper()
	if result.Bytes != want || result.Routes.Total() != want {
		t.Fatalf("%d bytes by routes %+v, want %d", result.Bytes, result.Routes, want)
	}
	explained := map[peerlane.Route]int64{}
	var ragged int64
	for _, reason := range result.Reasons() {
		if explained[reason.Route] += reason.Bytes; reason.Code == "ragged" {
			ragged += reason.Bytes
		}
	}
	if ragged >= 2*Folio || ragged > 0 && s.Route != peerlane.Direct && s.Route != peerlane.Relay {
		t.Fatalf("%d ragged bytes of %d on route %s", ragged, want, s.Route)
	}
	for route, bytes := range result.Routes.All {
		if route != s.Route && (s.Route != peerlane.Direct || route != peerlane.Relay) && (route != peerlane.Staged || bytes != ragged) {
			t.Fatalf("routes %+v on route %s: %v", result.Routes, s.Route, result.Reasons())
		}
		if (route == peerlane.Relay || route == peerlane.Staged) && explained[route] != bytes {
			t.Fatalf("%d bytes by %s, with reasons %v", bytes, route, result.Reasons())
		}
	}
}
