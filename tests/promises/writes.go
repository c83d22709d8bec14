package promises

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/certify/model"
)

// CheckWrites tests that writes look like pwrite's to other readers and writers.
func CheckWrites(t *testing.T, s Setting) {
	m := s.manager(t)
	run := func(name string, test func(*testing.T, *peerlane.Manager)) {
		t.Run(name, func(t *testing.T) { test(t, m) })
	}
	run("NeighboursSurviveBesideAReader", s.neighboursSurviveBesideAReader)
	run("OtherProgramsBytesAndLocksAreLeftAlone", s.otherProgramsBytesAndLocksAreLeftAlone)
	run("OverlappingWritesOfTheSameBytesAgree", s.overlappingWritesOfTheSameBytesAgree)
	run("AFileGrowsOnlyOverWrittenBytes", s.aFileGrowsOnlyOverWrittenBytes)
	run("ACreatedFileAppearsWhole", s.aCreatedFileAppearsWhole)
}

// Nonzero returns bytes that differ in every sector, and are quick to make under emulation.
func Nonzero(seed byte, size int64) []byte {
	data := bytes.Repeat(bytes.ReplaceAll(Random(seed, 4099), []byte{0}, []byte{1}), int(size/4099)+1)
	return data[:size:size]
}

// Stored returns what the medium holds of a file.
func Stored(t testing.TB, path string) []byte {
	t.Helper()
	f := Must(os.Open(path))
	defer f.Close()
	if err := errors.Join(f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)); err != nil {
		t.Fatal(err)
	}
	return Must(os.ReadFile(path))
}

// repeat takes a step again and again in the background, until it is stopped.
func repeat(step func()) (stop func()) {
	var stopped atomic.Bool
	var group sync.WaitGroup
	group.Go(func() {
		for !stopped.Load() {
			step()
		}
	})
	return func() {
		stopped.Store(true)
		group.Wait()
	}
}

// together writes the ranges between some ends at the same time, each to its own
// place. Those for which plain is true go through pwrite.
func together(t *testing.T, m *peerlane.Manager, q peerlane.Request, data []byte, ends []int64, other *os.File, plain func(int) bool) {
	var group sync.WaitGroup
	for i := range len(ends) - 1 {
		q := q
		q.FileOffset, q.BufferOffset, q.Length = ends[i], ends[i], ends[i+1]-ends[i]
		group.Go(func() {
			var err error
			if plain(i) {
				_, err = other.WriteAt(data[ends[i]:ends[i+1]], ends[i])
			} else {
				_, err = m.Write(t.Context(), q)
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
}

// A reader has the kernel cache the file in large folios, which the writers then share.
func (s Setting) neighboursSurviveBesideAReader(t *testing.T, m *peerlane.Manager) {
	const size = 3 * Folio
	random, data := rand.New(rand.NewPCG(5, 6)), Nonzero(13, size)
	buffer := s.buffer(t, m, data)
	for round := range 6 {
		file := NewFile(t, m, s.Dir, nil)
		other := Must(os.OpenFile(file.Name(), os.O_RDWR, 0))
		scratch := make([]byte, size)
		stop := repeat(func() { other.ReadAt(scratch, 0) })
		// Records of up to 100 KB, and one that holds a whole folio.
		ends := []int64{0}
		for end := int64(0); end < 2*Folio+Folio/2; ends = append(ends, end) {
			if end += 1 + random.Int64N(100_000); end > Folio/2 && end < 2*Folio {
				end = 2*Folio + random.Int64N(9000)
			}
		}
		for i := 0; i < len(ends)-1; i += 4 {
			together(t, m, peerlane.Request{File: file, Buffer: buffer}, data, ends[i:min(i+5, len(ends))], other, func(i int) bool { return i == round%5 })
		}
		stop()
		if err := errors.Join(file.Sync(), file.Close(), other.Close()); err != nil {
			t.Fatal(err)
		}
		Same(t, "file", Stored(t, file.Name()), data[:ends[len(ends)-1]])
	}
}

// A backup holds a read lock on the whole file, and a logger writes into our sectors.
func (s Setting) otherProgramsBytesAndLocksAreLeftAlone(t *testing.T, m *peerlane.Manager) {
	random, data := rand.New(rand.NewPCG(7, 8)), Nonzero(14, 64<<10)
	q := peerlane.Request{File: NewFile(t, m, s.Dir, nil), Buffer: s.buffer(t, m, data)}
	other := Must(os.OpenFile(q.File.Name(), os.O_RDWR, 0))
	defer other.Close()
	stop := repeat(func() {
		lock := unix.Flock_t{Type: unix.F_WRLCK}
		if err := unix.FcntlFlock(other.Fd(), unix.F_OFD_GETLK, &lock); (err != nil || lock.Type != unix.F_UNLCK) && !t.Failed() {
			t.Errorf("a write took the lock %+v: %v", lock, err)
		}
	})
	ends := []int64{0}
	for round := range 60 {
		if round == 20 {
			stop()
			if err := unix.FcntlFlock(other.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}); err != nil {
				t.Fatal(err)
			}
		}
		for ends = ends[len(ends)-1:]; len(ends) < 5; {
			ends = append(ends, ends[len(ends)-1]+1+random.Int64N(250))
		}
		together(t, m, q, data, ends, other, func(i int) bool { return i%2 == round%2 })
	}
	Same(t, "file", Stored(t, q.File.Name()), data[:ends[4]])
}

// Ranks that hold the same tensor may each save it, cut at other places. Whichever
// write comes last, no old byte may come back.
func (s Setting) overlappingWritesOfTheSameBytesAgree(t *testing.T, m *peerlane.Manager) {
	const size = 2 * Folio
	random, got := rand.New(rand.NewPCG(9, 10)), make([]byte, size)
	named, created := NewFile(t, m, s.Dir, nil), Must(m.Create(filepath.Join(s.Dir, "overlapping"), 0o600))
	defer created.Close()
	other := Must(os.OpenFile(named.Name(), os.O_RDWR, 0))
	defer other.Close()
	readBack := s.buffer(t, m, got)
	versions := [][]byte{Nonzero(15, size), Nonzero(16, size)}
	buffers := []*peerlane.Buffer{s.buffer(t, m, versions[0]), s.buffer(t, m, versions[1])}
	for round := range 12 {
		data, q := versions[round%2], peerlane.Request{File: named, Buffer: buffers[round%2], Length: size}
		if round >= 8 {
			q.File = created
		}
		stop := repeat(func() {
			at := random.Int64N(size - 100)
			together(t, m, q, data, []int64{at, at + 100}, other, func(int) bool { return round < 4 })
		})
		Must(m.Write(t.Context(), q))
		stop()
		if err := q.File.Sync(); err != nil {
			t.Fatal(err)
		}
		q.Buffer = readBack
		Must(m.Read(t.Context(), q))
		Must(readBack.ReadAt(got, 0))
		Same(t, "file", got, data)
	}
}

// A reader follows the end of the file, as tail does. The write is then cancelled.
func (s Setting) aFileGrowsOnlyOverWrittenBytes(t *testing.T, m *peerlane.Manager) {
	const size, old, step = 20*Folio + 77, 6, 5*Folio + 1000
	data := Nonzero(17, size)
	buffers := []*peerlane.Buffer{s.buffer(t, m, data), s.buffer(t, m, data)}
	for _, cancelAt := range []int64{size + 1, Folio} {
		file := NewFile(t, m, s.Dir, data[:old])
		// The later a range lies in the file, the older its buffer and the earlier its place in the call.
		var requests []peerlane.Request
		for at := int64(old + (size-old)/step*step); at > 0; at -= step {
			requests = append(requests, peerlane.Request{
				File: file, FileOffset: at, Buffer: buffers[min(len(requests)/2, 1)], BufferOffset: at, Length: min(step, size-at), Tag: uint64(at),
			})
		}
		ctx, cancel := context.WithCancel(t.Context())
		tail := Must(os.OpenFile(file.Name(), os.O_RDWR, 0))
		var seen int64
		stop := repeat(func() {
			end, one := Must(tail.Stat()).Size(), []byte{0}
			if end >= cancelAt {
				cancel()
			}
			for at := end - 1; at >= seen && !t.Failed(); at -= Folio / 4 {
				if tail.ReadAt(one, at); one[0] == 0 && model.AwaitXFSWrite(tail) {
					tail.ReadAt(one, at)
				}
				if one[0] != data[at] {
					t.Errorf("with the file at %d bytes, byte %d was %#x", end, at, one[0])
				}
			}
			seen = end
		})
		batch := Must(m.NewBatch(nil))
		batch.Write(ctx, requests)
		counted := int64(old)
		for _, c := range Drain(t, batch) {
			if counted += c.Bytes; c.Err != nil && (cancelAt > size || !errors.Is(c.Err, context.Canceled)) {
				t.Error(c.Err)
			}
		}
		stop()
		cancel()
		Same(t, "file", Must(os.ReadFile(file.Name())), data[:counted])
		if err := errors.Join(batch.Close(), tail.Close(), file.Close(), os.Remove(file.Name())); err != nil {
			t.Fatal(err)
		}
	}
}

// Tensors of odd sizes, each in a buffer of its own, are saved in one batch.
func (s Setting) aCreatedFileAppearsWhole(t *testing.T, m *peerlane.Manager) {
	const count, each = 20, 300_008
	data, path := Nonzero(18, count*each), filepath.Join(s.Dir, "created")
	defer os.Remove(path)
	file := Must(m.Create(path, 0o644))
	defer file.Close()
	buffers := []*peerlane.Buffer{s.buffer(t, m, data), s.buffer(t, m, data)}
	var requests []peerlane.Request
	for i := range int64(count) {
		requests = append(requests, peerlane.Request{File: file, FileOffset: i * each, Buffer: buffers[i%2], BufferOffset: i * each, Length: each, Tag: uint64(i)})
	}
	batch := Must(m.NewBatch(nil))
	defer batch.Close()
	batch.Write(t.Context(), requests)
	for _, c := range Drain(t, batch) {
		// Only the ends' own blocks, of 64 KiB at most, need the page cache.
		if s.account(t, c.Result, each); c.Err != nil || s.Route != peerlane.Staged && c.Routes.Staged >= 128<<10 {
			t.Fatalf("%+v, %v", c.Routes, c.Err)
		}
	}
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("before it was published: %v", err)
	}
	if err := file.Publish(); err != nil {
		t.Fatal(err)
	}
	Same(t, "file", Stored(t, path), data)

	// Now others can open it.
	result := Must(m.Write(t.Context(), requests[0]))
	if s.account(t, result, each); s.Route != peerlane.Host && result.Routes.Staged != each {
		t.Errorf("after it was published: %+v", result.Routes)
	}
}
