package peerlane_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/standin"
)

// memoryTaken returns a function that says how much GPU memory has gone since this call.
func memoryTaken(t *testing.T) func() int64 {
	device := must(gpu.Open(0))
	t.Cleanup(func() { device.Close() })
	before := device.FreeMemory()
	return func() int64 { return before - device.FreeMemory() }
}

func TestSmallBuffersTakeLittleMoreThanTheirSize(t *testing.T) {
	const arena = 32 << 20
	for _, c := range []struct{ count, size, most int64 }{
		{1, 1, 4 << 20},
		{10_000, 16 << 10, 10_000*(16<<10)*11/10 + arena},
		{91, 99 << 20 / 91, 99<<20 + arena},
		{60, 2<<20 + 1, 60*(2<<20)*11/10 + arena},
		{16, 7<<20 + 1, 16 * 8 << 20},
		{3, 2 << 20, 6 << 20},
		{1, 8<<20 + 1, 10 << 20},
	} {
		m, taken := promises.NewManager(t, peerlane.PolicyAuto), memoryTaken(t)
		var buffers []*peerlane.Buffer
		for range c.count {
			buffers = append(buffers, must(m.Alloc(t.Context(), 0, c.size)))
		}
		if t.Logf("%d of %d bytes take %d MiB", c.count, c.size, taken()>>20); taken() > c.most {
			t.Errorf("that is over %d MiB", c.most>>20)
		}
		for _, b := range buffers {
			b.Close()
		}
		if taken() != 0 {
			t.Errorf("%d bytes did not go back", taken())
		}
	}
}

func TestSmallBuffersFillTheGPU(t *testing.T) {
	standin.Set(t, standin.MemoryMiB, 22)
	m := promises.NewManager(t, peerlane.PolicyAuto)
	for range 22 {
		must(m.Alloc(t.Context(), 0, 1<<20))
	}
	if _, err := m.Alloc(t.Context(), 0, 1); !errors.Is(err, peerlane.ErrOutOfMemory) {
		t.Error(err)
	}
}

// A dma-buf takes in whole pages, so each buffer is filled to the end of its last.
func TestSmallBuffersShareNoPage(t *testing.T) {
	standin.Set(t, standin.CopyDelayUS, 0)
	m, taken, page := promises.NewManager(t, peerlane.PolicyAuto), memoryTaken(t), int64(os.Getpagesize())
	var workers sync.WaitGroup
	for seed := range uint64(4) {
		workers.Go(func() {
			type filled struct {
				*peerlane.Buffer
				pages []byte
			}
			var live []filled
			random := rand.New(rand.NewPCG(seed, 0))
			for step := 0; step < 200 || len(live) > 0; step++ {
				if step < 200 && (len(live) == 0 || random.IntN(5) < 3) {
					b := must(m.Alloc(t.Context(), 0, 1+random.Int64N(1<<random.IntN(22))))
					pages := promises.Random(byte(random.Int()), (b.Size()+page-1)/page*page)
					standin.CopyIn(t, b.Pointer(), pages)
					live = append(live, filled{b, pages})
					continue
				}
				i := random.IntN(len(live))
				b := live[i]
				if int64(b.Pointer())%page != 0 || !bytes.Equal(standin.CopyOut(t, b.Pointer(), int64(len(b.pages))), b.pages) {
					t.Errorf("seed %d: the %d bytes at %#x share a page", seed, b.Size(), b.Pointer())
				}
				b.Close()
				live = slices.Delete(live, i, i+1)
			}
		})
	}
	if workers.Wait(); taken() != 0 {
		t.Errorf("%d bytes did not go back", taken())
	}
}

// between returns a small buffer whose arena outlives it, and whose place is the next to be taken.
func between(t *testing.T, m *peerlane.Manager) *peerlane.Buffer {
	must(m.Alloc(t.Context(), 0, 4096))
	b := must(m.Alloc(t.Context(), 0, 4096))
	must(m.Alloc(t.Context(), 0, 4096))
	return b
}

func TestEarlierGPUWorkMissesASmallBuffersNextOwner(t *testing.T) {
	m, stream := promises.NewManager(t, peerlane.PolicyStaged), standin.NewStream(t, 0)
	old := between(t, m)
	stream.Stall(100 * time.Millisecond)
	stream.Fill(old.Pointer(), 0xEE, 4096)
	old.Close()
	next, data := must(m.Alloc(t.Context(), 0, 4096)), promises.Random(1, 4096)
	if next.Pointer() != old.Pointer() {
		t.Fatal("the place was not used again")
	}
	standin.CopyIn(t, next.Pointer(), data)
	stream.Synchronize()
	promises.Same(t, "next owner", promises.Contents(t, next), data)
}

func TestASmallBufferIsNotReusedIfTheGPUCannotBeWaitedFor(t *testing.T) {
	m := promises.NewManager(t, peerlane.PolicyStaged)
	old := between(t, m)
	t.Run("failing", func(t *testing.T) {
		standin.Set(t, standin.FaultCopy, 1)
		old.WriteAt([]byte{1}, 0)
		if old.Close() == nil {
			t.Error("Close did not fail")
		}
	})
	if must(m.Alloc(t.Context(), 0, 4096)).Pointer() == old.Pointer() {
		t.Error("the place was used again")
	}
	if m.Close(); must(gpu.Query(old.Pointer())).Kind != gpu.Unknown {
		t.Error("the arena did not go back")
	}
}

// closeUnderARead closes a buffer while a read into it stands still, until finish is called.
func closeUnderARead(t *testing.T, m *peerlane.Manager, b *peerlane.Buffer) (finish func()) {
	q := peerlane.Request{File: promises.NewFile(t, m, t.TempDir(), []byte("data")), Buffer: b, Length: 4}
	noticed, resume := make(chan bool, 2), make(chan bool)
	batch := must(m.NewBatch(&peerlane.BatchOptions{Depth: 1, NoMerge: true, Notify: func() { noticed <- true; <-resume }}))
	batch.Read(t.Context(), []peerlane.Request{q, q})
	<-noticed
	b.Close()
	return func() { close(resume); <-noticed }
}

func TestATransferKeepsASmallBuffersPlace(t *testing.T) {
	m := promises.NewManager(t, peerlane.PolicyStaged)
	old := between(t, m)
	defer closeUnderARead(t, m, old)()
	if must(m.Alloc(t.Context(), 0, 4096)).Pointer() == old.Pointer() {
		t.Error("the place was used again")
	}
}

func TestAllocWaitsForABufferThatItsLastTransferFrees(t *testing.T) {
	// The small one fills an arena that fills the GPU.
	for _, size := range []int64{4 << 20, 4<<20 - 1} {
		standin.Set(t, standin.MemoryMiB, 4)
		m, stream := promises.NewManager(t, peerlane.PolicyStaged), standin.NewStream(t, 0)
		finish := closeUnderARead(t, m, must(m.Alloc(t.Context(), 0, size)))
		stream.Stall(200 * time.Millisecond)
		finish()
		if _, err := m.Alloc(t.Context(), 0, size); err != nil {
			t.Error(err)
		}
		m.Close()
	}
}

func TestASmallBufferIsAnAllocationToThoseWhoRegisterIt(t *testing.T) {
	m, other := promises.NewManager(t, peerlane.PolicyStaged), promises.NewManager(t, peerlane.PolicyAuto)
	old := between(t, m)
	if _, err := other.Register(t.Context(), old.Pointer()+1, 4096); !errors.Is(err, peerlane.ErrInvalid) {
		t.Errorf("registering a neighbour too: %v", err)
	}
	alias := must(other.Wrap(old.Pointer(), 4096))
	old.Close()
	if must(m.Alloc(t.Context(), 0, 4096)).Pointer() == old.Pointer() {
		t.Error("the place was used again while it was registered")
	}
	if _, err := alias.WriteAt([]byte{1}, 0); !errors.Is(err, peerlane.ErrFreed) {
		t.Errorf("writing freed memory: %v", err)
	}
	next := must(m.Alloc(t.Context(), 0, 4096))
	if _, err := alias.WriteAt([]byte{1}, 0); err != nil || next.Pointer() != old.Pointer() {
		t.Errorf("memory allocated again at %#x, not %#x: %v", next.Pointer(), old.Pointer(), err)
	}
}
