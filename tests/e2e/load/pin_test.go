//go:build e2e

package load

import (
	"bytes"
	"errors"
	"io/fs"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

func TestSmallAllocationsShareTheirBlocksPin(t *testing.T) {
	rigtest.Need(t)
	const size = 64 << 10
	m, data := promises.NewManager(t, peerlane.PolicyP2P), promises.Random(1, size)
	file := promises.NewFile(t, m, rigtest.Dirs(t)[0], data)
	register := func(pointer uintptr, size int64) *peerlane.Buffer {
		return must(m.Register(t.Context(), pointer, size))
	}
	goesDirect := func(b *peerlane.Buffer) {
		t.Helper()
		if result := readAll(t, m, file, b, data); result.Routes.Direct != size || b.WindowBytes() != size {
			t.Errorf("%+v with %d bytes of window: %v", result.Routes, b.WindowBytes(), result.Reasons())
		}
	}

	before, first, ragged, after := standin.Alloc(t, 512), standin.Alloc(t, size), standin.Alloc(t, 5000), standin.Alloc(t, size)
	if after-before > 2<<20 {
		t.Fatal("the allocations are not neighbours")
	}
	a := register(first, size)
	pins := standin.PinsEver(t)
	b, c := register(after, size), register(ragged, 5000)
	goesDirect(a)
	goesDirect(b)

	// Neither the file's further bytes nor the rest of a sector may pass a buffer's ends.
	standin.Fill(t, before, 0xAA, 512)
	readAll(t, m, file, c, data[:5000])
	goesDirect(a)
	promises.Same(t, "the neighbour before", standin.CopyOut(t, before, 512), bytes.Repeat([]byte{0xAA}, 512))
	promises.Same(t, "the neighbour between", standin.CopyOut(t, ragged, 5000), data[:5000])
	promises.Same(t, "the neighbour after", standin.CopyOut(t, after, size), data)

	// The one that made the pin goes, and so do others without a word.
	a.Close()
	for _, pointer := range []uintptr{before, first, ragged} {
		standin.Free(t, pointer)
	}
	goesDirect(b)
	if made := standin.PinsEver(t) - pins; made != 0 {
		t.Errorf("%d further pins for one block", made)
	}

	// The whole block goes while b and c still hold its pin, and another takes its address.
	standin.Free(t, after)
	if standin.Alloc(t, 512) != before || standin.Alloc(t, size) != first {
		t.Fatal("the addresses did not come back")
	}
	goesDirect(register(first, size))
}

func TestMemoryWithoutAnIDIsNeverPinnedForItsOwner(t *testing.T) {
	rigtest.Need(t)
	const size = 4 << 20
	standin.Set(t, standin.NoBufferID, true)
	m, data := promises.NewManager(t, peerlane.PolicyP2P), promises.Random(1, size)
	file, pointer := promises.NewFile(t, m, rigtest.Dirs(t)[0], data), standin.Alloc(t, size)
	buffer := must(m.Register(t.Context(), pointer, size))
	if standin.Free(t, pointer); standin.Alloc(t, size) != pointer {
		t.Fatal("the address did not come back")
	}
	if result := readAll(t, m, file, buffer, data); result.Routes.Relay != size || !hasReason(result, "no-window") {
		t.Errorf("%+v, %v", result.Routes, result.Reasons())
	}
	// peerlane knows when its own memory goes.
	for _, size := range []int64{size, 4096} {
		if result := readAll(t, m, file, must(m.Alloc(t.Context(), 0, size)), data[:size]); result.Routes.Direct != size {
			t.Errorf("%d bytes from Alloc: %+v, %v", size, result.Routes, result.Reasons())
		}
	}
}

// NVIDIA's cuFile samples 25 and 26 do this.
func TestARegisteredReservationIsPinnedAsItGrows(t *testing.T) {
	rigtest.Need(t)
	const piece, size = 2 << 20, 6 << 20
	m, data := promises.NewManager(t, peerlane.PolicyP2P), promises.Random(1, size)
	pointer, grow := standin.ReserveSegment(t, size)
	grow(piece)
	if _, err := m.Register(t.Context(), pointer, size+1); !errors.Is(err, fs.ErrInvalid) {
		t.Errorf("registering past the reservation: %v", err)
	}
	q := peerlane.Request{File: promises.NewFile(t, m, rigtest.Dirs(t)[0], data), Buffer: must(m.Register(t.Context(), pointer, size))}
	pins := standin.PinsEver(t)
	for q.Length = piece; ; q.Length += piece {
		if result := must(m.Read(t.Context(), q)); result.Routes.Direct != q.Length {
			t.Errorf("%d bytes: %+v, %v", q.Length, result.Routes, result.Reasons())
		}
		if q.Length == size {
			break
		}
		past := q
		past.Length++
		if _, err := m.Read(t.Context(), past); !errors.Is(err, fs.ErrInvalid) {
			t.Errorf("a read past %d mapped bytes: %v", q.Length, err)
		}
		grow(piece)
	}
	promises.Same(t, "buffer", promises.Contents(t, q.Buffer), data)
	if made := standin.PinsEver(t) - pins; made != 2 {
		t.Errorf("%d pins for two further pieces", made)
	}
}
