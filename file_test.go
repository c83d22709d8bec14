package peerlane_test

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
)

func holding(m *peerlane.Manager, data []byte) peerlane.Request {
	q := peerlane.Request{Buffer: must(m.AllocHost(int64(len(data)))), Length: int64(len(data))}
	copy(q.Buffer.Bytes(), data)
	return q
}

func wantRefusal(t *testing.T, err error, words string) {
	t.Helper()
	if !errors.Is(err, peerlane.ErrInvalid) || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want a refusal with %q", err, words)
	}
}

// unprivileged runs a step with none of root's rights over files.
func unprivileged(step func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if os.Geteuid() == 0 {
		unix.Setfsuid(65534)
		defer unix.Setfsuid(0)
	}
	step()
}

func TestAppendingIsRefusedByName(t *testing.T) {
	m := promises.NewManager(t, peerlane.PolicyAuto)
	path, q := promises.NewFile(t, m, t.TempDir(), []byte("old")).Name(), holding(m, []byte("new"))
	appending, later := must(os.OpenFile(path, os.O_RDWR|os.O_APPEND, 0)), must(os.OpenFile(path, os.O_RDWR, 0))
	files := []*peerlane.File{must(m.OpenFile(path, os.O_RDWR|os.O_APPEND, 0)), must(m.Adopt(appending))}
	// This one can only be duplicated, so it gains the flag with the caller's.
	later.Chmod(0)
	unprivileged(func() { files = append(files, must(m.Adopt(later))) })
	must(unix.FcntlInt(later.Fd(), unix.F_SETFL, unix.O_APPEND))
	for _, q.File = range files {
		_, err := m.Write(t.Context(), q)
		wantRefusal(t, err, "O_APPEND")
		if must(m.Read(t.Context(), q)); string(q.Buffer.Bytes()) != "old" || must(q.File.Size()) != 3 {
			t.Errorf("the file reads %q, of %d bytes", q.Buffer.Bytes(), must(q.File.Size()))
		}
		copy(q.Buffer.Bytes(), "new")
	}
}

func TestADirectDescriptorThatCannotBeOpenedAgainTakesOnlySectors(t *testing.T) {
	m, data := promises.NewManager(t, peerlane.PolicyAuto), promises.Random(1, 8192)
	for _, access := range []int{os.O_RDWR, os.O_WRONLY} {
		f := must(os.OpenFile(filepath.Join(t.TempDir(), "shared"), access|os.O_CREATE|unix.O_DIRECT, 0o444))
		defer f.Close()
		q := holding(m, append([]byte{0}, data...))
		unprivileged(func() { q.File = must(m.Adopt(f)) })
		for _, r := range [][2]int64{{0, 1}, {1, 4096}, {0, 8191}} {
			q.FileOffset, q.BufferOffset, q.Length = r[0], 1, r[1]
			_, err := m.Write(t.Context(), q)
			if wantRefusal(t, err, "O_DIRECT"); must(q.File.Size()) != 0 {
				t.Errorf("the refused write of %d bytes has changed the file", q.Length)
			}
		}
		q.Length = 8192
		must(m.Write(t.Context(), q))
		promises.Same(t, "file", must(os.ReadFile(f.Name())), data)
	}
}

func descriptorsOf(path string) (n int) {
	for _, link := range must(filepath.Glob("/proc/self/fd/*")) {
		if target, _ := os.Readlink(link); target == path {
			n++
		}
	}
	return n
}

func TestClosingAnAdoptedFileLeavesTheCallersLocks(t *testing.T) {
	m := promises.NewManager(t, peerlane.PolicyAuto)
	path := filepath.Join(t.TempDir(), "database")
	f, other := must(os.Create(path)), must(os.Open(path))
	for _, c := range []struct {
		callers *os.File
		mode    os.FileMode
	}{{f, 0o666}, {other, 0o666}, {f, 0}} {
		f.Chmod(c.mode)
		if err := unix.FcntlFlock(f.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Len: 100}); err != nil {
			t.Fatal(err)
		}
		for range 50 {
			q := holding(m, []byte("new"))
			unprivileged(func() { q.File = must(m.Adopt(c.callers)) })
			if c.callers == f {
				must(m.Write(t.Context(), q))
			}
			must(m.Read(t.Context(), q))
			q.File.Close()
		}
		probe := unix.Flock_t{Type: unix.F_RDLCK, Len: 100}
		if err := unix.FcntlFlock(other.Fd(), unix.F_OFD_GETLK, &probe); err != nil || probe.Type != unix.F_WRLCK {
			t.Errorf("mode %v: the lock is gone: %v", c.mode, err)
		}
	}
	if n := descriptorsOf(path); n > 6 {
		t.Errorf("%d descriptors of the file have piled up", n)
	}
	f.Close()
	other.Close()
	rigtest.Await(t, "the kept descriptors to be closed", func() bool { return descriptorsOf(path) == 0 })
}

// Its flags would be those of the descriptor that it was made from.
func TestAKeptDuplicateServesNoOtherDescriptor(t *testing.T) {
	m, path := promises.NewManager(t, peerlane.PolicyAuto), filepath.Join(t.TempDir(), "log")
	first, second := must(os.Create(path)), must(os.Create(path))
	defer first.Close()
	defer second.Close()
	if err := errors.Join(first.Chmod(0), unix.FcntlFlock(first.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})); err != nil {
		t.Fatal(err)
	}
	q := holding(m, []byte("new"))
	unprivileged(func() {
		must(m.Adopt(first)).Close()
		q.File = must(m.Adopt(second))
	})
	must(unix.FcntlInt(first.Fd(), unix.F_SETFL, unix.O_APPEND))
	if _, err := m.Write(t.Context(), q); err != nil {
		t.Error(err)
	}
}

func TestATransferThatOutlivesItsAdoptedFileClosesNothing(t *testing.T) {
	m := promises.NewManager(t, peerlane.PolicyAuto)
	f, q := must(os.Create(filepath.Join(t.TempDir(), "database"))), holding(m, []byte("new"))
	defer f.Close()
	q.File = must(m.Adopt(f))
	noticed, resume := make(chan bool, 2), make(chan bool)
	batch := must(m.NewBatch(&peerlane.BatchOptions{Depth: 1, NoMerge: true, Notify: func() { noticed <- true; <-resume }}))
	batch.Write(t.Context(), []peerlane.Request{q, q})
	<-noticed
	q.File.Close()
	before := descriptorsOf(f.Name())
	close(resume)
	// From here on, the caller could be taking a lock.
	if <-noticed; descriptorsOf(f.Name()) != before {
		t.Errorf("%d descriptors are left of %d", descriptorsOf(f.Name()), before)
	}
}

func TestFilesThatHideTheirLengthAreRefused(t *testing.T) {
	m := promises.NewManager(t, peerlane.PolicyAuto)
	for _, path := range []string{"/proc/cpuinfo", "/proc/self/maps", "/sys/devices/system/cpu/online"} {
		_, err := m.Open(path)
		wantRefusal(t, err, "does not report its length")
	}
	// An empty file is not one of them, even on a file system that has no device.
	q := holding(m, []byte{0})
	q.File = promises.NewFile(t, m, "/dev/shm", nil)
	if _, err := m.Read(t.Context(), q); err != io.EOF {
		t.Error(err)
	}
}

func TestOnlyAWholeFileIsPublished(t *testing.T) {
	m, path := promises.NewManager(t, peerlane.PolicyAuto), filepath.Join(t.TempDir(), "checkpoint")
	save := func(text string) peerlane.Request {
		q := holding(m, []byte(text))
		q.File = must(m.Create(path, 0o644))
		must(m.Write(t.Context(), q))
		return q
	}
	first := save("first")
	if err := first.File.Publish(); err != nil {
		t.Fatal(err)
	}
	wantRefusal(t, first.File.Publish(), "already")
	wantRefusal(t, must(m.Open(path)).Publish(), "not created")
	wantRefusal(t, must(m.CreateTemp(filepath.Dir(path))).Publish(), "not created")

	torn := save("torn")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	m.Write(cancelled, torn)
	if err := torn.File.Publish(); !errors.Is(err, context.Canceled) {
		t.Errorf("after a cancelled write: %v", err)
	}

	refused, closed := save("refused"), must(m.NewBatch(nil))
	closed.Close()
	closed.Write(t.Context(), []peerlane.Request{refused})
	if err := refused.File.Publish(); !errors.Is(err, peerlane.ErrClosed) {
		t.Errorf("after a write to a closed batch: %v", err)
	}

	// The queue stands still during its first notice, with the second write unstarted.
	early, noticed, resume := save("early"), make(chan bool, 2), make(chan bool)
	batch := must(m.NewBatch(&peerlane.BatchOptions{Depth: 1, NoMerge: true, Notify: func() { noticed <- true; <-resume }}))
	batch.Write(t.Context(), []peerlane.Request{early, early})
	<-noticed
	wantRefusal(t, early.File.Publish(), "not completed")
	close(resume)

	m.Close()
	if names := must(os.ReadDir(filepath.Dir(path))); len(names) != 1 || string(must(os.ReadFile(path))) != "first" {
		t.Errorf("%v; it reads %q", names, must(os.ReadFile(path)))
	}
}
