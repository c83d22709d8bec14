package peerlane_test

import (
	"errors"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

func descriptors() int { return len(must(os.ReadDir("/proc/self/fd"))) }

func limit(t *testing.T, resource int, value uint64) {
	var old unix.Rlimit
	if err := errors.Join(unix.Getrlimit(resource, &old), unix.Setrlimit(resource, &unix.Rlimit{Cur: value, Max: old.Max})); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { unix.Setrlimit(resource, &old) })
}

func TestQueuesLeaveTheProcessItsDescriptors(t *testing.T) {
	const most = 256
	m, data := promises.NewManager(t, peerlane.PolicyAuto), promises.Random(1, 10_000)
	q := holding(m, data)
	q.File = promises.NewFile(t, m, t.TempDir(), data)
	before := descriptors()
	limit(t, unix.RLIMIT_NOFILE, most)
	var batches []*peerlane.Batch
	read := func(batch *peerlane.Batch) {
		clear(q.Buffer.Bytes())
		batch.Read(t.Context(), []peerlane.Request{q})
		promises.Drain(t, batch)
		promises.Same(t, "buffer", q.Buffer.Bytes(), data)
	}
	for i := range most {
		batches = append(batches, must(m.NewBatch(nil)))
		read(batches[i])
	}
	if n := descriptors() - before; n > most/4 {
		t.Errorf("the queues have %d descriptors of %d", n, most)
	}
	rigtest.Await(t, "idle queues to be closed", func() bool { return descriptors() <= before })
	read(batches[0])
}

// The limit on a file's size fails a write part of the way, as a full disk does.
func TestAFailedAppendTakesItsFollowersAlong(t *testing.T) {
	const size, allowed = 6 * promises.Folio, 3 * promises.Folio
	m, data := promises.NewManager(t, peerlane.PolicyAuto), promises.Nonzero(2, size)
	good, unmapped := holding(m, data).Buffer, must(m.Wrap(1<<12, size))
	for name, want := range map[string]error{"bad memory": unix.EFAULT, "no room": unix.EFBIG} {
		t.Run(name, func(t *testing.T) {
			file, middle := promises.NewFile(t, m, t.TempDir(), nil), unmapped
			if want == unix.EFBIG {
				limit(t, unix.RLIMIT_FSIZE, allowed)
				middle = good
			}
			batch := must(m.NewBatch(nil))
			batch.Write(t.Context(), []peerlane.Request{
				{File: file, Buffer: good, Length: promises.Folio + 1},
				{File: file, FileOffset: promises.Folio + 1, Buffer: middle, BufferOffset: promises.Folio + 1, Length: size - promises.Folio - 101, Tag: 1},
				{File: file, FileOffset: size - 100, Buffer: good, BufferOffset: size - 100, Length: 100, Tag: 2},
			})
			done := promises.Drain(t, batch)
			if done[0].Err != nil || !errors.Is(done[1].Err, want) || !errors.Is(done[2].Err, want) {
				t.Errorf("%v, %v and %v", done[0].Err, done[1].Err, done[2].Err)
			}
			promises.Same(t, "file", must(os.ReadFile(file.Name())), data[:done[0].Bytes+done[1].Bytes+done[2].Bytes])
		})
	}
}
func TestTheManagerWaitsForABufferThatIsBeingClosed(t *testing.T) {
	m, stream := promises.NewManager(t, peerlane.PolicyStaged), standin.NewStream(t, 0)
	buffer := must(m.Alloc(t.Context(), 0, 100))
	// Freeing waits for the GPU.
	stream.Stall(300 * time.Millisecond)
	closed := make(chan error, 1)
	go func() { closed <- buffer.Close() }()
	for buffer.GPU() >= 0 {
		runtime.Gosched()
	}
	if err := m.Close(); err != nil || must(gpu.Query(buffer.Pointer())).Kind != gpu.Unknown {
		t.Errorf("the manager let go of the GPU before the buffer was freed: %v", err)
	}
	if err := <-closed; err != nil {
		t.Error(err)
	}
}
