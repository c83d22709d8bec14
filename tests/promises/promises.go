package promises

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/standin"
)

// Check runs every test that applies to the setting.
func Check(t *testing.T, s Setting) {
	m := s.manager(t)
	run := func(name string, test func(*testing.T, *peerlane.Manager)) {
		t.Run(name, func(t *testing.T) { test(t, m) })
	}
	run("ChangesNoByteOutsideItsRange", s.changesNoByteOutsideItsRange)
	run("BatchesMoveEveryRange", s.batchesMoveEveryRange)
	run("ConcurrentWritesToOneSectorSurvive", s.concurrentWritesToOneSectorSurvive)
	run("ReadsStopAtTheEndOfTheFile", s.readsStopAtTheEndOfTheFile)
	run("ManyGoroutinesShareEverything", s.manyGoroutinesShareEverything)
	run("CancelledCallsMoveNothing", s.cancelledCallsMoveNothing)
	if s.Route != peerlane.Host {
		run("StartsAfterEarlierGPUWork", s.startsAfterEarlierGPUWork)
		run("NoticesReallocatedMemory", s.noticesReallocatedMemory)
	}
}

// awkward returns a number up to limit that is often on or beside an edge.
func awkward(random *rand.Rand, limit int64) int64 {
	unit := []int64{1, 4, 512, 4096, 1 << 20}[random.IntN(5)]
	n := random.Int64N(limit/unit+1)>>random.IntN(6)*unit + []int64{0, 0, 0, -1, 1}[random.IntN(5)]
	return min(max(n, 0), limit)
}

func (s Setting) changesNoByteOutsideItsRange(t *testing.T, m *peerlane.Manager) {
	const size = 3<<20 + 321
	inFile, inBuffer := Random(1, size-1<<20), Random(2, size)
	file, buffer := NewFile(t, m, s.Dir, inFile), s.buffer(t, m, inBuffer)
	random := rand.New(rand.NewPCG(1, 2))
	var total peerlane.Summary
	for i := range 60 {
		q := peerlane.Request{File: file, Buffer: buffer, BufferOffset: awkward(random, size)}
		q.Length = awkward(random, size-q.BufferOffset)
		var result peerlane.Result
		if i%2 == 0 {
			q.Length = min(q.Length, int64(len(inFile)))
			q.FileOffset = awkward(random, int64(len(inFile))-q.Length)
			result = Must(m.Read(t.Context(), q))
			copy(inBuffer[q.BufferOffset:][:q.Length], inFile[q.FileOffset:])
		} else {
			if q.FileOffset = awkward(random, int64(len(inFile))); i%10 == 1 {
				q.FileOffset, q.Length = int64(len(inFile))+awkward(random, 9000)-100, min(q.Length, 20_000)
			}
			result = Must(m.Write(t.Context(), q))
			if end := q.FileOffset + q.Length; q.Length > 0 {
				inFile = append(inFile, make([]byte, max(end-int64(len(inFile)), 0))...)
				copy(inFile[q.FileOffset:end], inBuffer[q.BufferOffset:])
			}
			if got := Must(file.Size()); got != int64(len(inFile)) {
				t.Fatalf("after writing %d at %d the file has %d bytes, want %d", q.Length, q.FileOffset, got, len(inFile))
			}
		}
		s.account(t, result, q.Length)
		total.Add(result)
		if i%20 == 19 {
			Same(t, "buffer", Contents(t, buffer), inBuffer)
			Same(t, "file", Must(os.ReadFile(file.Name())), inFile)
		}
	}
	if s.Route == peerlane.Direct && (total.Routes.Direct == 0 || total.Routes.Relay == 0) {
		t.Errorf("the ranges did not try both routes: %+v", total.Routes)
	}
}

func (s Setting) batchesMoveEveryRange(t *testing.T, m *peerlane.Manager) {
	const size, count = 3 << 20, 300
	random := rand.New(rand.NewPCG(3, 4))
	data, want := Random(3, size), Random(4, size)
	file, buffer := NewFile(t, m, s.Dir, data), s.buffer(t, m, want)
	out, wantOut := NewFile(t, m, s.Dir, nil), []byte{}

	// Runs of neighbours in the file, some of them neighbours in the buffer too.
	var requests []peerlane.Request
	var inFile, inBuffer int64
	for tag := range uint64(count) {
		length := []int64{8192, 8192, 8192, 512, 4096}[random.IntN(5)]
		if tag > count*9/10 {
			length = random.Int64N(3000)
		}
		inFile += []int64{0, 0, 0, 8192}[random.IntN(4)]
		inBuffer += []int64{0, 0, 4096}[random.IntN(3)]
		requests = append(requests, peerlane.Request{File: file, FileOffset: inFile, Buffer: buffer, BufferOffset: inBuffer, Length: length, Tag: tag})
		copy(want[inBuffer:][:length], data[inFile:])
		wantOut = append(append(wantOut, make([]byte, inFile-int64(len(wantOut)))...), data[inFile:][:length]...)
		inFile, inBuffer = inFile+length, inBuffer+length
	}
	random.Shuffle(count, func(i, j int) { requests[i], requests[j] = requests[j], requests[i] })

	batch := Must(m.NewBatch(&peerlane.BatchOptions{Depth: 8}))
	defer batch.Close()
	for _, submit := range []func(context.Context, []peerlane.Request) error{batch.Read, batch.Write} {
		bad := peerlane.Request{File: file, Buffer: buffer, BufferOffset: size, Length: 1, Tag: count}
		if err := submit(t.Context(), append(requests, bad)); err != nil {
			t.Fatal(err)
		}
		done := Drain(t, batch)
		if len(done) != count+1 || !errors.Is(done[count].Err, peerlane.ErrInvalid) {
			t.Fatalf("%d completions; the bad request got %v", len(done), done[count].Err)
		}
		for i, q := range requests {
			if done[q.Tag].Err != nil {
				t.Fatal(done[q.Tag].Err)
			}
			s.account(t, done[q.Tag].Result, q.Length)
			requests[i].File = out
		}
	}
	Same(t, "buffer", Contents(t, buffer), want)
	Same(t, "file", Must(os.ReadFile(out.Name())), wantOut)
}

// The writers also extend the file, each through descriptors of its own.
func (s Setting) concurrentWritesToOneSectorSurvive(t *testing.T, m *peerlane.Manager) {
	const writers, piece, rounds = 6, 37, 5
	data := Random(5, writers*piece*rounds+20_000)
	buffer, path := s.buffer(t, m, data), NewFile(t, m, s.Dir, nil).Name()
	var group sync.WaitGroup
	write := func(file *peerlane.File, at, length int64) {
		if _, err := m.Write(t.Context(), peerlane.Request{File: file, FileOffset: at, Buffer: buffer, BufferOffset: at, Length: length}); err != nil {
			t.Error(err)
		}
	}
	for writer := range int64(writers) {
		file := Must(m.OpenFile(path, os.O_WRONLY, 0))
		defer file.Close()
		group.Go(func() {
			for round := range int64(rounds) {
				write(file, (round*writers+writer)*piece, piece)
				if writer == 0 && round == rounds/2 {
					write(file, writers*piece*rounds, 20_000)
				}
			}
		})
	}
	group.Wait()
	Same(t, "file", Must(os.ReadFile(path)), data)
}

func (s Setting) readsStopAtTheEndOfTheFile(t *testing.T, m *peerlane.Manager) {
	for _, size := range []int64{0, 1, 511, 4096, 70_001} {
		data, want := Random(6, size), Random(7, 1<<17)
		// The file was longer when it was last read.
		file, buffer := NewFile(t, m, s.Dir, append(data[:size:size], want[size:]...)), s.buffer(t, m, want)
		Must(m.Read(t.Context(), peerlane.Request{File: file, FileOffset: 1<<17 - 4096, Buffer: buffer, BufferOffset: 1<<17 - 4096, Length: 4096}))
		if err := os.Truncate(file.Name(), size); err != nil {
			t.Fatal(err)
		}
		for offset, arrives := range map[int64]int64{0: size, size + 5000: 0} {
			result, err := m.Read(t.Context(), peerlane.Request{File: file, FileOffset: offset, Buffer: buffer, Length: buffer.Size()})
			if err != io.EOF {
				t.Fatalf("size %d, offset %d: %v, want io.EOF", size, offset, err)
			}
			s.account(t, result, arrives)
		}
		copy(want, data)
		Same(t, "buffer", Contents(t, buffer), want)
	}
}

// More goroutines bounce at once than the relay pool has slabs.
func (s Setting) manyGoroutinesShareEverything(t *testing.T, m *peerlane.Manager) {
	const workers, share = 24, 100_003
	data := Random(8, workers*share)
	file, buffer := NewFile(t, m, s.Dir, data), s.buffer(t, m, make([]byte, len(data)))
	batch := Must(m.NewBatch(nil))
	defer batch.Close()
	var group sync.WaitGroup
	var collected [workers]int64
	for i := range int64(workers) {
		group.Go(func() {
			q := peerlane.Request{File: file, FileOffset: i * share, Buffer: buffer, BufferOffset: i * share, Length: share / 2}
			collected[i] = Must(m.Read(t.Context(), q)).Bytes
			q.FileOffset, q.BufferOffset, q.Length = q.FileOffset+q.Length, q.BufferOffset+q.Length, share-q.Length
			if err := batch.Read(t.Context(), []peerlane.Request{q}); err != nil {
				t.Error(err)
			}
			var done [1]peerlane.Completion
			Must(batch.Wait(t.Context(), done[:]))
			collected[i] += done[0].Bytes
		})
	}
	group.Wait()
	for i, bytes := range collected {
		if bytes != share {
			t.Errorf("goroutine %d collected %d bytes, want %d", i, bytes, share)
		}
	}
	Same(t, "buffer", Contents(t, buffer), data)
}

func (s Setting) cancelledCallsMoveNothing(t *testing.T, m *peerlane.Manager) {
	data, before := Random(9, 50_000), Random(10, 60_000)
	q := peerlane.Request{File: NewFile(t, m, s.Dir, data), Buffer: s.buffer(t, m, before), Length: 60_000}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for _, transfer := range []func(context.Context, peerlane.Request) (peerlane.Result, error){m.Read, m.Write} {
		if result, err := transfer(ctx, q); !errors.Is(err, context.Canceled) || result.Bytes != 0 {
			t.Errorf("%d bytes, %v", result.Bytes, err)
		}
	}
	Same(t, "buffer", Contents(t, q.Buffer), before)
	Same(t, "file", Must(os.ReadFile(q.File.Name())), data)
}

func (s Setting) startsAfterEarlierGPUWork(t *testing.T, m *peerlane.Manager) {
	const size = 1 << 16
	data := Random(11, size)
	stream := standin.NewStream(t, 0)
	for _, handle := range []uintptr{stream.Handle, 0} {
		q := peerlane.Request{File: NewFile(t, m, s.Dir, data), Buffer: s.buffer(t, m, make([]byte, size)), Length: size, Stream: handle}
		fillLate := func(value byte) {
			stream.Stall(150 * time.Millisecond)
			stream.Fill(q.Buffer.Pointer(), value, size)
		}
		Must(m.Read(t.Context(), q)) // so that nothing slow comes first in the next

		fillLate(0xAA)
		Must(m.Read(t.Context(), q))
		stream.Synchronize()
		Same(t, "buffer", Contents(t, q.Buffer), data)

		fillLate(0xBB)
		Must(m.Write(t.Context(), q))
		Same(t, "file", Must(os.ReadFile(q.File.Name())), bytes.Repeat([]byte{0xBB}, size))
	}
}

func (s Setting) noticesReallocatedMemory(t *testing.T, m *peerlane.Manager) {
	const size = 4 << 20
	data := Random(12, 1<<18)
	pointer := standin.Alloc(t, size)
	q := peerlane.Request{File: NewFile(t, m, s.Dir, data), Buffer: s.adopt(t, m, pointer, int64(len(data))), Length: int64(len(data))}
	defer q.Buffer.Close()
	Must(m.Read(t.Context(), q))

	standin.Free(t, pointer)
	if again := standin.Alloc(t, size); again != pointer {
		t.Fatalf("the allocator moved from %#x to %#x, so this tests nothing", pointer, again)
	}
	standin.Fill(t, pointer, 0, size)
	s.account(t, Must(m.Read(t.Context(), q)), q.Length)
	Same(t, "new memory", Contents(t, q.Buffer), data)

	standin.Free(t, pointer)
	for range 2 {
		if result, err := m.Read(t.Context(), q); !errors.Is(err, peerlane.ErrFreed) || result.Bytes != 0 {
			t.Fatalf("into freed memory: %d bytes, %v", result.Bytes, err)
		}
	}
}
