package promises

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// CheckStreams tests transfers that are part of a stream. The stand-in runs all
// streams through one queue and has its flush wait for them, so that any wait for
// the GPU while a stream is held is a deadlock.
func CheckStreams(t *testing.T, s Setting) {
	if standin.Present() {
		standin.Set(t, standin.OneQueue, true)
		standin.Set(t, standin.FlushWaits, true)
		standin.Set(t, standin.CopyDelayUS, 0)
	}
	m := s.manager(t)
	run := func(name string, test func(*testing.T, *peerlane.Manager)) {
		t.Run(name, func(t *testing.T) { test(t, m) })
	}
	run("SubmittingDoesNotWaitAndTheStreamDoes", s.submittingDoesNotWaitAndTheStreamDoes)
	run("RandomWorkRunsInOrder", s.randomWorkRunsInOrder)
	run("AShortReadShowsNoOtherFile", s.aShortReadShowsNoOtherFile)
	run("ManyStages", s.manyStages)
	run("DeferredRangesAreSettledLate", s.deferredRangesAreSettledLate)
	run("ADeferredReadStopsWithItsFile", s.aDeferredReadStopsWithItsFile)
	run("ABadDeferredRangeMovesNothing", s.aBadDeferredRangeMovesNothing)
	run("EveryEndReleasesTheStream", s.everyEndReleasesTheStream)
}

// onStream is a buffer that a stream can fill and copy, whatever the route.
func (s Setting) onStream(t *testing.T, m *peerlane.Manager, data []byte) *peerlane.Buffer {
	b := s.buffer(t, m, data)
	if s.Route == peerlane.Host {
		standin.InContext(t, 0, func() { standin.Must(t, "cuMemHostRegister_v2", b.Pointer(), uintptr(b.Size()), 3) })
		t.Cleanup(func() { standin.InContext(t, 0, func() { standin.Must(t, "cuMemHostUnregister", b.Pointer()) }) })
	}
	return b
}

func inStream(q peerlane.Request, stream standin.Stream) peerlane.Request {
	q.Stream, q.Order = stream.Handle, peerlane.InStream
	return q
}

// warmUp runs the proofs and grows the pools, which may wait for the GPU.
func warmUp(t *testing.T, m *peerlane.Manager, q peerlane.Request) {
	Must(m.Write(t.Context(), q))
	Must(m.Read(t.Context(), q))
}

func (s Setting) submittingDoesNotWaitAndTheStreamDoes(t *testing.T, m *peerlane.Manager) {
	const size = 2*Folio + 5000
	stream, buffer := standin.NewStream(t, 0), s.onStream(t, m, make([]byte, 2*size))
	used := standin.Alloc(t, size)
	q := inStream(peerlane.Request{File: NewFile(t, m, s.Dir, nil), Buffer: buffer, Length: size}, stream)
	warmUp(t, m, q)
	q.File = NewFile(t, m, s.Dir, nil)
	batch := Must(m.NewBatch(nil))
	defer batch.Close()

	// A kernel makes bytes, they go through a file that is still empty, and a kernel uses them.
	release := stream.Occupy()
	stream.Fill(buffer.Pointer(), 0x5a, size)
	batch.Write(t.Context(), []peerlane.Request{q})
	q.BufferOffset, q.Tag = size, 1
	batch.Read(t.Context(), []peerlane.Request{q})
	stream.Copy(used, buffer.Pointer()+size, size)
	stream.Fill(buffer.Pointer(), 0x11, 2*size)
	if n := batch.Poll(make([]peerlane.Completion, 2)); n != 0 || Must(q.File.Size()) != 0 {
		t.Errorf("%d transfers completed, and the file has %d bytes, before the stream reached them", n, Must(q.File.Size()))
	}
	// Nobody waits for the batch, and its file is closed.
	q.File.Close()
	release()
	stream.Synchronize()
	Same(t, "buffer", Contents(t, buffer), bytes.Repeat([]byte{0x11}, 2*size))
	Same(t, "what the later kernel saw", standin.CopyOut(t, used, size), bytes.Repeat([]byte{0x5a}, size))
	for _, c := range Drain(t, batch) {
		if s.account(t, c.Result, size); c.Err != nil {
			t.Error(c.Err)
		}
	}
}

// Two threads each queue reads, writes and fills without waiting, and do the same to byte arrays.
func (s Setting) randomWorkRunsInOrder(t *testing.T, m *peerlane.Manager) {
	const size = 3 * Folio
	var threads sync.WaitGroup
	var checks []func()
	for seed, stream := range []standin.Stream{standin.NewStream(t, 0), standin.NewStream(t, 0)} {
		random := rand.New(rand.NewPCG(uint64(seed), 21))
		inBuffer, inFile := Nonzero(byte(20+seed), size), Nonzero(22, Folio/2+77)
		buffer, file, batch := s.onStream(t, m, inBuffer), NewFile(t, m, s.Dir, inFile), Must(m.NewBatch(nil))
		if seed == 1 {
			file, inFile = Must(m.CreateTemp(s.Dir)), nil
		}
		number := func(limit int64) int64 {
			unit := []int64{1, 512, 4096, Folio}[random.IntN(4)]
			return random.Int64N(limit/unit+1) * unit
		}
		var want []int64
		work := func() {
			for tag := range uint64(80) {
				q := inStream(peerlane.Request{File: file, Buffer: buffer, Length: number([]int64{20_000, 20_000, 20_000, 2 * Folio}[tag%4]), Tag: tag}, stream)
				q.FileOffset, q.BufferOffset = number(min(int64(len(inFile)), size-q.Length)), number(size-q.Length)
				if random.IntN(2) == 0 {
					q.BufferOffset = q.FileOffset
				}
				part := inBuffer[q.BufferOffset:][:q.Length]
				if random.IntN(2) == 0 {
					stream.Fill(buffer.Pointer()+uintptr(q.BufferOffset), byte(tag), q.Length/3)
					copy(part, bytes.Repeat([]byte{byte(tag)}, int(q.Length/3)))
					inFile = append(inFile, make([]byte, max(q.FileOffset+q.Length-int64(len(inFile)), 0))...)
					want = append(want, int64(copy(inFile[q.FileOffset:], part)))
					batch.Write(t.Context(), []peerlane.Request{q})
					continue
				}
				n := int64(copy(part, inFile[q.FileOffset:]))
				want = append(want, n)
				batch.Read(t.Context(), []peerlane.Request{q})
				// What lies past the end of the file is undefined.
				stream.Fill(buffer.Pointer()+uintptr(q.BufferOffset+n), 0, q.Length-n)
				clear(part[n:])
			}
		}
		checks = append(checks, work, func() {
			for tag, c := range Drain(t, batch) {
				if s.account(t, c.Result, want[tag]); c.Err != nil && c.Err != io.EOF {
					t.Errorf("request %d: %v", tag, c.Err)
				}
			}
			stream.Synchronize()
			Same(t, "buffer", Contents(t, buffer), inBuffer)
			n := Must(m.Read(t.Context(), inStream(peerlane.Request{File: file, Buffer: buffer, Length: Must(file.Size())}, stream))).Bytes
			Same(t, "file", Contents(t, buffer)[:n], inFile)
			if seed == 0 {
				Same(t, "stored file", Stored(t, file.Name()), inFile)
			}
		})
	}
	threads.Go(checks[0])
	threads.Go(checks[2])
	threads.Wait()
	checks[1]()
	checks[3]()
}

func (s Setting) aShortReadShowsNoOtherFile(t *testing.T, m *peerlane.Manager) {
	const size, there = Folio + 5000, 1000
	secret, stream := Nonzero(25, size), standin.NewStream(t, 0)
	q := inStream(peerlane.Request{File: NewFile(t, m, s.Dir, secret), Buffer: s.buffer(t, m, make([]byte, size+1)), BufferOffset: 1, Length: size}, stream)
	Must(m.Read(t.Context(), q))
	q.File, q.Buffer = NewFile(t, m, s.Dir, secret[:there]), s.buffer(t, m, make([]byte, size+1))
	_, planned, _ := m.Plan(t.Context(), q)
	if result, err := m.Read(t.Context(), q); err != io.EOF || result.Bytes != there || planned.Bytes != there {
		t.Errorf("%d bytes, and %d in the plan: %v", result.Bytes, planned.Bytes, err)
	}
	Same(t, "buffer", Contents(t, q.Buffer)[1:], append(secret[:there], make([]byte, size-there)...))
}

// The smallest pools make a short transfer take turns in its slabs.
func (s Setting) manyStages(t *testing.T, m *peerlane.Manager) {
	const size = 7*Folio + 999
	m = Must(peerlane.New(&peerlane.Options{Policy: m.Policy(), PoolLimit: 16 << 20}))
	t.Cleanup(func() { m.Close() })
	data := Nonzero(23, size+1)
	file := Must(m.Create(filepath.Join(s.Dir, "stages"), 0o600))
	defer file.Close()
	// The legacy default stream, and a buffer offset that no drive could use.
	q := peerlane.Request{File: file, Buffer: s.onStream(t, m, data), BufferOffset: 1, Length: size, Order: peerlane.InStream}
	standin.InContext(t, 0, func() {
		s.account(t, Must(m.Write(t.Context(), q)), size)
		q.Buffer = s.onStream(t, m, make([]byte, size+1))
		s.account(t, Must(m.Read(t.Context(), q)), size)
	})
	Same(t, "buffer", Contents(t, q.Buffer)[1:], data[1:])
}

func (s Setting) everyEndReleasesTheStream(t *testing.T, _ *peerlane.Manager) {
	const size, guard = Folio + 3000, 100
	for _, end := range []string{"context", "cancel", "batch", "manager"} {
		t.Run(end, func(t *testing.T) {
			m, stream, data := s.manager(t), standin.NewStream(t, 0), Nonzero(24, size+2*guard)
			q := inStream(peerlane.Request{File: NewFile(t, m, s.Dir, nil), Buffer: s.buffer(t, m, data), BufferOffset: guard, Length: size}, stream)
			warmUp(t, m, q)
			if err := os.Truncate(q.File.Name(), 0); err != nil {
				t.Fatal(err)
			}
			doomed := q
			if doomed.Tag = 1; s.Route == peerlane.Host {
				doomed.Buffer = Must(m.AllocHost(size + guard))
			} else {
				doomed.Buffer = Must(m.Alloc(t.Context(), 0, 2*Folio))
			}
			batch, release := Must(m.NewBatch(nil)), stream.Occupy()
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			batch.Read(ctx, []peerlane.Request{doomed})
			batch.Write(ctx, []peerlane.Request{q})
			// Freeing it waits for the whole stream, the second transfer included.
			doomed.Buffer.Close()

			var closing sync.WaitGroup
			switch end {
			case "context":
				cancel()
			case "cancel":
				batch.Cancel()
			default:
				closing.Go(func() { map[string]io.Closer{"batch": batch, "manager": m}[end].Close() })
				rigtest.Await(t, "the batch to be closed", func() bool { return batch.Read(ctx, nil) != nil })
				batch.Cancel()
			}
			release()
			stream.Synchronize()
			closing.Wait()
			done := Drain(t, batch)
			if errs := []error{done[0].Err, done[1].Err}; slices.ContainsFunc(errs, func(err error) bool { return !errors.Is(err, context.Canceled) }) {
				t.Error(errs)
			}
			if n := Must(os.Stat(q.File.Name())).Size(); n != 0 {
				t.Errorf("the cancelled write left %d bytes", n)
			}
		})
	}
}
