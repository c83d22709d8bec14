package uring

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
)

func eachEngine(t *testing.T, test func(*testing.T, *Queue)) {
	t.Run("workers", func(t *testing.T) {
		q := newQueue(nil, 8, 0)
		defer q.Close()
		test(t, q)
	})
	t.Run("ring", func(t *testing.T) { test(t, newQueue(testRing(t), 8, 0)) })
}

func testRing(t *testing.T) *ring {
	r, err := newRing(8)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.close)
	return r
}

func queueFixture(t *testing.T, size int64) (data []byte, file File, memory uintptr) {
	data = make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(data)
	path := filepath.Join(t.TempDir(), "data")
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	if memory, err = sys.MapHost(2 * size); err != nil {
		t.Fatal(err)
	}
	file = File{int(f.Fd()), 1}
	t.Cleanup(func() { f.Close(); sys.Unmap(memory, 2*size) })
	return data, file, memory
}

func finish(q *Queue, op *Op) {
	q.Push(op)
	for len(q.Collect(nil, true)) == 0 {
	}
}

func TestQueueMovesVectorsBothWays(t *testing.T) {
	eachEngine(t, func(t *testing.T, q *Queue) {
		data, file, memory := queueFixture(t, 10_000)
		read := &Op{File: file, Offset: 7}
		read.AddMemory(memory+5000, 100)
		read.AddMemory(memory, 3000)
		finish(q, read)
		if read.Err != nil || read.Done != 3100 || !bytes.Equal(sys.Bytes(memory+5000, 100), data[7:107]) || !bytes.Equal(sys.Bytes(memory, 3000), data[107:3107]) {
			t.Fatalf("read: %+v", read)
		}
		write := &Op{File: file, Offset: 10_000, Write: true}
		write.AddMemory(memory+5000, 100)
		write.AddMemory(memory, 3000)
		finish(q, write)
		got := make([]byte, 4000)
		if n, _ := unix.Pread(file.FD, got, 10_000); write.Err != nil || !bytes.Equal(got[:n], data[7:3107]) {
			t.Fatalf("write: %+v", write)
		}
	})
}

func TestQueueReportsTheEndOfTheFileUnlessAllowed(t *testing.T) {
	eachEngine(t, func(t *testing.T, q *Queue) {
		_, file, memory := queueFixture(t, 1000)
		for slack, want := range map[int64]error{23: io.ErrUnexpectedEOF, 24: nil} {
			op := &Op{File: file, Slack: slack}
			op.AddMemory(memory, 1024)
			finish(q, op)
			if op.Err != want || op.Done != 1000 {
				t.Errorf("slack %d: %d bytes, %v", slack, op.Done, op.Err)
			}
		}
	})
}

func TestWakeEndsAWait(t *testing.T) {
	eachEngine(t, func(t *testing.T, q *Queue) {
		for range 3 {
			woke := make(chan struct{})
			go func() { q.Wake(); close(woke) }()
			if over := q.Collect(nil, true); len(over) != 0 {
				t.Fatal(over)
			}
			<-woke
		}
	})
}

func TestShortAndBusyAttemptsAreContinued(t *testing.T) {
	op := &Op{File: File{-1, 512}}
	op.AddMemory(0x10000, 1024)
	op.AddMemory(0x20000, 2048)
	for _, result := range []int64{-int64(unix.EAGAIN), 512, -int64(unix.EINTR), 1024, -int64(unix.ECANCELED)} {
		if op.advance(result) {
			t.Fatalf("over after %d: %+v", result, op)
		}
	}
	if left := op.vectors[op.first:]; len(left) != 1 || left[0].Base != 0x20200 || left[0].Length != 1536 {
		t.Fatalf("left: %+v", left)
	}
	if !op.advance(-int64(unix.EIO)) || op.Err != unix.EIO || op.Done != 1536 {
		t.Fatalf("after an error: %+v", op)
	}
}

// A pipe gives the ring real short reads.
func TestRingFinishesShortReads(t *testing.T) {
	q := newQueue(testRing(t), 8, 0)
	_, _, memory := queueFixture(t, 10)
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	defer w.Close()
	op := &Op{File: File{int(r.Fd()), 1}}
	op.AddMemory(memory, 6)
	w.WriteString("ab")
	q.Push(op)
	for op.Done == 0 {
		if len(q.Collect(nil, true)) > 0 {
			t.Fatalf("over early: %+v", op)
		}
	}
	w.WriteString("cdef")
	for len(q.Collect(nil, true)) == 0 {
	}
	if got := string(sys.Bytes(memory, 6)); op.Err != nil || got != "abcdef" {
		t.Fatalf("%q, %v", got, op.Err)
	}
}

func TestPollingGivesWayToSleepForASlowOp(t *testing.T) {
	q := newQueue(testRing(t), 8, 0)
	_, _, memory := queueFixture(t, 10)
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	defer w.Close()
	// As after a run of quick ops.
	for q.ring.quick = 3; q.ring.quick > 0; {
		before, op := q.ring.quick, &Op{File: File{int(r.Fd()), 1}}
		op.AddMemory(memory, 1)
		time.AfterFunc(20*time.Millisecond, func() { w.WriteString("x") })
		if finish(q, op); op.Done != 1 || spinning.Load() || q.ring.quick == before {
			t.Fatalf("%+v, with a standing of %d", op, q.ring.quick)
		}
	}
}

func TestAnOpThatIsPutOffForEverFails(t *testing.T) {
	op := &Op{}
	for attempts := 0; !op.advance(-int64(unix.EAGAIN)); attempts++ {
		if attempts > maxBlocked {
			t.Fatal("it is tried for ever")
		}
	}
	if op.Err != unix.EAGAIN {
		t.Error(op.Err)
	}
}
