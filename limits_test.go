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

func TestAStalledGPUHoldsUpNoCompletionOfABufferThatWasClosed(t *testing.T) {
	m, stream := promises.NewManager(t, peerlane.PolicyStaged), standin.NewStream(t, 0)
	q := peerlane.Request{File: promises.NewFile(t, m, t.TempDir(), []byte("data")), Buffer: must(m.Alloc(t.Context(), 0, 4)), Length: 4}
	// The queue stands still during its first notice, with the second read unstarted.
	noticed, resume := make(chan bool, 2), make(chan bool)
	batch := must(m.NewBatch(&peerlane.BatchOptions{Depth: 1, NoMerge: true, Notify: func() { noticed <- true; <-resume }}))
	batch.Read(t.Context(), []peerlane.Request{q, q})
	<-noticed
	q.Buffer.Close()
	defer stream.Occupy()()
	close(resume)
	// Freeing the buffer has to wait for the GPU.
	rigtest.Await(t, "the last completion", func() bool { return len(noticed) > 0 })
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
