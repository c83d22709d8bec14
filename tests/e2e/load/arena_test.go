//go:build e2e

package load

import (
	"bytes"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

func TestSmallBuffersGoDirectAndLeaveTheirNeighboursAlone(t *testing.T) {
	rigtest.Need(t)
	sizes := []int64{512, 16 << 10, 4608, 4096, 2<<20 + 512, 100 << 10, 1 << 20}
	data := promises.Random(9, 3<<20)
	for _, layout := range []string{"contiguous", "misaligned"} {
		standin.Set(t, standin.Layout, layout)
		m := promises.NewManager(t, peerlane.PolicyP2P)
		file := promises.NewFile(t, m, rigtest.Dirs(t)[0], data)
		buffers := make([]*peerlane.Buffer, 2*len(sizes))
		for i := range buffers {
			buffers[i] = must(m.Alloc(t.Context(), 0, sizes[i%len(sizes)]))
			standin.Fill(t, buffers[i].Pointer(), 0xEE, buffers[i].Size())
		}
		// Every other one is read into, and so each size once.
		for i := 0; i < len(buffers); i += 2 {
			q := peerlane.Request{File: file, FileOffset: int64(i) * 4096, Buffer: buffers[i], Length: buffers[i].Size()}
			if result := must(m.Read(t.Context(), q)); result.Routes.Direct != q.Length {
				t.Errorf("%s, %d bytes: %+v, %v", layout, q.Length, result.Routes, result.Reasons())
			}
		}
		for i, b := range buffers {
			want := data[i*4096:][:b.Size()]
			if i%2 == 1 {
				want = bytes.Repeat([]byte{0xEE}, len(want))
			}
			promises.Same(t, layout, promises.Contents(t, b), want)
		}

		for range 91 {
			b := must(m.Alloc(t.Context(), 0, 99<<20/91))
			if buffers = append(buffers, b); b.WindowBytes() != b.Size() {
				t.Fatalf("%s: %d of a tensor's bytes have a window", layout, b.WindowBytes())
			}
		}
		for _, b := range buffers {
			b.Close()
		}
		gpu.AwaitDrain(t.Context())
		if live, draining := ownPins(t); live != 1 || draining != 0 {
			t.Errorf("%s: %d pins live and %d draining, and only the relay pool needs one", layout, live, draining)
		}
		m.Close()
	}
}

func TestAllocWaitsForTheDrainingPin(t *testing.T) {
	rigtest.Need(t)
	m := promises.NewManager(t, peerlane.PolicyP2P)
	file, batch := promises.NewFile(t, m, rigtest.Dirs(t)[0], make([]byte, 4096)), must(m.NewBatch(nil))
	for range 4 {
		// Two do not fit. The read outlasts Close, and so does the freeing.
		b := must(m.Alloc(t.Context(), 0, 130<<20))
		batch.Read(t.Context(), []peerlane.Request{{File: file, Buffer: b, Length: 4096}})
		b.Close()
		promises.Drain(t, batch)
	}
}
