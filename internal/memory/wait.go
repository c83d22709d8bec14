package memory

import (
	"slices"

	"github.com/peerlane/peerlane/gpu"
)

// Waits waits for the GPU work that must come before transfers, since DMA knows
// nothing of streams. One serves one call, and remembers what that has waited
// for lately. The zero value has waited for nothing.
type Waits struct {
	recent [8]earlierWork
	count  int
}

type earlierWork struct {
	device          *gpu.Device
	context, stream uintptr
}

// Await waits for a stream or, if that is 0, for all work that may touch the memory.
func (w *Waits) Await(b *Backing, stream uintptr) (err error) {
	work := earlierWork{b.GPU, b.pieces[0].Context, stream}
	if b.GPU == nil && stream == 0 || slices.Contains(w.recent[:], work) {
		return nil
	}
	if b.GPU != nil {
		err = b.GPU.Await(work.context, stream)
	} else {
		err = b.manager.awaitStream(stream)
	}
	if err == nil {
		w.recent[w.count%len(w.recent)] = work
		w.count++
	}
	return err
}

// awaitStream waits for a stream on behalf of memory that has no GPU. A default
// stream's handle does not say whose it is, so every GPU in use counts.
func (m *Manager) awaitStream(stream uintptr) error {
	err := gpu.AwaitStream(stream)
	for _, s := range m.sites.Range {
		if err == nil && gpu.IsDefaultStream(stream) {
			err = s.(*Site).Device.Await(0, stream)
		}
	}
	return err
}

// FindStream looks up a caller's stream for a transfer that is to be part of it.
func (b *Backing) FindStream(handle uintptr) (gpu.CallersStream, error) {
	return gpu.FindStream(b.GPU, b.pieces[0].Context, handle)
}

// PrepareCopyLists readies a stream for copies of this GPU memory that are listed later.
func (b *Backing) PrepareCopyLists(stream gpu.CallersStream) error {
	return b.Site.Device.PrepareCopyLists(stream, b.pieces[0].Context)
}
