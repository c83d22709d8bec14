//go:build e2e

package module

import (
	"crypto/sha256"
	"testing"

	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// memory is one allocation on the stand-in GPU.
type memory struct {
	t               testing.TB
	address, length uint64
}

func allocate(t testing.TB, length uint64) memory {
	t.Helper()
	return memory{t, uint64(standin.Alloc(t, int64(length))), length}
}

func (m memory) free() { standin.Free(m.t, uintptr(m.address)) }

// locate returns the runs of the BAR that hold a part of the memory.
func (m memory) locate(offset, length uint64) (extents []rigtest.Extent) {
	for _, extent := range standin.Locate(m.t, uintptr(m.address+offset), int64(length)) {
		extents = append(extents, rigtest.Extent(extent))
	}
	return extents
}

func (m memory) extents() []rigtest.Extent { return m.locate(0, m.length) }

// wantBytes looks at the GPU from outside the machine.
func (m memory) wantBytes(offset uint64, want []byte) {
	m.t.Helper()
	wantGPUBytes(m.t, m.locate(offset, uint64(len(want))), want)
}

func wantGPUBytes(t testing.TB, extents []rigtest.Extent, want []byte) {
	t.Helper()
	if rigtest.HashGPU(t, extents) != sha256.Sum256(want) {
		t.Errorf("the GPU holds the wrong bytes in %+v", extents)
	}
}
