package peerlane_test

import (
	"bytes"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
)

// The kernel shows a direct write's new length before it drops the cached last
// block, whose bytes past the old end are zeros.
func TestAReaderAtTheEndSeesOnlyWrittenBytes(t *testing.T) {
	const size = 66_048
	m := promises.NewManager(t, peerlane.PolicyAuto)
	data := bytes.Repeat([]byte{0xa5}, promises.Folio)
	q := peerlane.Request{File: promises.NewFile(t, m, t.TempDir(), data), Buffer: must(m.AllocHost(promises.Folio)), Length: promises.Folio}
	copy(q.Buffer.Bytes(), data)
	plain := must(os.OpenFile(q.File.Name(), os.O_RDWR, 0))
	defer plain.Close()

	for round := 0; round < 300 && !t.Failed(); round++ {
		if err := plain.Truncate(size); err != nil {
			t.Fatal(err)
		}
		var written atomic.Bool
		var reader sync.WaitGroup
		reader.Go(func() {
			for last := make([]byte, 2); !written.Load(); {
				if n, _ := plain.ReadAt(last, size-1); n == 2 && last[1] == 0 {
					t.Errorf("round %d: the byte after the old end is zero", round)
					return
				}
			}
		})
		_, err := m.Write(t.Context(), q)
		written.Store(true)
		if reader.Wait(); err != nil {
			t.Fatal(err)
		}
	}
}

// The limit on a file's size fails a write part of the way, as a full disk does.
func TestAFailedAppendTakesItsFollowersAlong(t *testing.T) {
	const size, allowed = 6 * promises.Folio, 3 * promises.Folio
	m, data := promises.NewManager(t, peerlane.PolicyStaged), promises.Nonzero(2, size)
	host, device, unmapped := holding(m, data).Buffer, onGPU(t, m, data), must(m.Wrap(1<<12, size))
	closed := holding(m, data).Buffer
	closed.Close()
	for name, c := range map[string]struct {
		middle, last *peerlane.Buffer
		want         error
	}{
		"bad memory":            {unmapped, host, unix.EFAULT},
		"no room":               {host, host, unix.EFBIG},
		"in another queue":      {unmapped, device, unix.EFAULT},
		"refused by itself":     {nil, host, peerlane.ErrInvalid},
		"refused for its group": {closed, host, peerlane.ErrClosed},
	} {
		t.Run(name, func(t *testing.T) {
			file := promises.NewFile(t, m, t.TempDir(), nil)
			if c.want == unix.EFBIG {
				limit(t, unix.RLIMIT_FSIZE, allowed)
			}
			batch := must(m.NewBatch(nil))
			batch.Write(t.Context(), []peerlane.Request{
				{File: file, Buffer: host, Length: promises.Folio + 1},
				{File: file, FileOffset: promises.Folio + 1, Buffer: c.middle, BufferOffset: promises.Folio + 1, Length: size - promises.Folio - 101, Tag: 1},
				{File: file, FileOffset: size - 100, Buffer: c.last, BufferOffset: size - 100, Length: 100, Tag: 2},
			})
			done := promises.Drain(t, batch)
			if done[0].Err != nil || !errors.Is(done[1].Err, c.want) || !errors.Is(done[2].Err, c.want) {
				t.Errorf("%v, %v and %v", done[0].Err, done[1].Err, done[2].Err)
			}
			promises.Same(t, "file", must(os.ReadFile(file.Name())), data[:done[0].Bytes+done[1].Bytes+done[2].Bytes])
		})
	}
}

func onGPU(t *testing.T, m *peerlane.Manager, data []byte) *peerlane.Buffer {
	buffer := must(m.Alloc(t.Context(), 0, int64(len(data))))
	must(buffer.WriteAt(data, 0))
	return buffer
}

// A checkpoint's header is in host memory and its tensors are on the GPU. Each has its own queue.
func TestAFileGrowsFromTheFrontWhateverItsBuffers(t *testing.T) {
	const step, count = 2*promises.Folio + 1000, 8
	m, data := promises.NewManager(t, peerlane.PolicyStaged), promises.Nonzero(3, step*count)
	buffers := []*peerlane.Buffer{onGPU(t, m, data), holding(m, data).Buffer}
	var savers sync.WaitGroup
	// More than the pools can serve at once, and half of them the other way round.
	for saver := range 12 {
		file, batch := promises.NewFile(t, m, t.TempDir(), nil), must(m.NewBatch(nil))
		var requests []peerlane.Request
		for i := range int64(count) {
			requests = append(requests, peerlane.Request{File: file, FileOffset: i * step, Buffer: buffers[(saver+int(i))%2], BufferOffset: i * step, Length: step})
		}
		savers.Go(func() {
			tail, one, done := must(os.Open(file.Name())), []byte{0}, make([]peerlane.Completion, 1)
			defer tail.Close()
			for batch.Write(t.Context(), requests); batch.Outstanding() > 0; {
				must(batch.Wait(t.Context(), done))
				for at := must(file.Size()) - 1; at >= 0; at -= step / 2 {
					if tail.ReadAt(one, at); one[0] != data[at] || done[0].Err != nil {
						t.Errorf("byte %d is %#x: %v", at, one[0], done[0].Err)
						return
					}
				}
			}
		})
	}
	savers.Wait()
}
