package peerlane_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/standin"
)

// streamRead returns a staged read in a stream, of several stages.
func streamRead(t *testing.T) (*peerlane.Manager, standin.Stream, peerlane.Request, []byte) {
	m := must(peerlane.New(&peerlane.Options{Policy: peerlane.PolicyStaged, PoolLimit: 16 << 20}))
	t.Cleanup(func() { m.Close() })
	stream, data := standin.NewStream(t, 0), promises.Nonzero(1, 5*promises.Folio)
	return m, stream, peerlane.Request{
		File: promises.NewFile(t, m, t.TempDir(), data), Buffer: must(m.Alloc(t.Context(), 0, 5*promises.Folio)), Length: 5 * promises.Folio,
		Stream: stream.Handle, Order: peerlane.InStream,
	}, data
}

func TestAFailureOfCUDAEndsATransferInAStream(t *testing.T) {
	// A copy is refused while the call is put in the stream; or it fails the context, whose host functions then never run.
	for _, knob := range []standin.Knob{standin.FailCopy, standin.FaultCopy} {
		m, _, q, data := streamRead(t)
		t.Run(string(knob), func(t *testing.T) {
			standin.Set(t, knob, 3)
			result, err := m.Read(t.Context(), q)
			if _, ok := errors.AsType[*gpu.Error](err); !ok || result.Bytes != 0 {
				t.Errorf("%d bytes, %v", result.Bytes, err)
			}
		})
		must(m.Read(t.Context(), q))
		promises.Same(t, "buffer", promises.Contents(t, q.Buffer), data)
	}
}

func TestAStreamThatCannotHoldATransferRefusesIt(t *testing.T) {
	refused := func(t *testing.T, m *peerlane.Manager, q peerlane.Request, words string) {
		if _, err := m.Read(t.Context(), q); err == nil || !strings.Contains(err.Error(), words) {
			t.Error(err)
		}
	}
	t.Run("captured", func(t *testing.T) {
		m, stream, q, _ := streamRead(t)
		end := stream.Capture(standin.CaptureGlobal)
		refused(t, m, q, "captured")
		if result, nodes := end(); result != 0 || nodes != 0 {
			t.Errorf("the capture ended with %v and %d nodes", result, nodes)
		}
		must(m.Read(t.Context(), q))
	})
	t.Run("no pinned memory", func(t *testing.T) {
		m, _, q, _ := streamRead(t)
		t.Run("refused", func(t *testing.T) {
			standin.Set(t, standin.NoHostPins, true)
			must(q.Buffer.WriteAt([]byte{0}, 0)) // which fills the pool with what it can get
			refused(t, m, q, "needs pinned memory")
		})
		must(m.Read(t.Context(), q))
	})
}

func TestAFileCanBePublishedOnceItsStreamHasBeenSynchronised(t *testing.T) {
	standin.Set(t, standin.CopyDelayUS, 0)
	m, stream, q, _ := streamRead(t)
	batch, path := must(m.NewBatch(nil)), filepath.Join(t.TempDir(), "saved")
	for range 50 {
		q.File, q.Length = must(m.Create(path, 0o600)), 100
		batch.Write(t.Context(), []peerlane.Request{q})
		stream.Synchronize()
		if err := errors.Join(q.File.Publish(), q.File.Close()); err != nil {
			t.Fatal(err)
		}
	}
}

func TestABusyStreamLeavesSlabsForOthers(t *testing.T) {
	standin.Set(t, standin.OneQueue, true) // so the pool cannot grow meanwhile
	m, busy, q, _ := streamRead(t)
	other := standin.NewStream(t, 0)
	must(m.Read(t.Context(), q))
	batch, release := must(m.NewBatch(nil)), busy.Occupy()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	batch.Read(ctx, []peerlane.Request{q})
	q.Stream, q.Length, q.Tag = other.Handle, 4096, 1
	batch.Read(ctx, []peerlane.Request{q})
	release()
	for _, c := range promises.Drain(t, batch) {
		if c.Err != nil {
			t.Error(c.Err)
		}
	}
}

func TestAFailedWriteInAStreamLeavesNoGap(t *testing.T) {
	m, _, q, _ := streamRead(t)
	q.File = promises.NewFile(t, m, t.TempDir(), nil)
	last := q
	last.FileOffset, last.Length, last.Tag = q.Length, 100, 1
	batch := must(m.NewBatch(nil))
	// The first is refused, and then it fails part of the way.
	for _, q.BufferOffset = range []int64{1, 0} {
		if q.BufferOffset == 0 {
			limit(t, unix.RLIMIT_FSIZE, promises.Folio)
		}
		batch.Write(t.Context(), []peerlane.Request{q, last})
		done := promises.Drain(t, batch)
		if size := must(os.Stat(q.File.Name())).Size(); done[0].Err == nil || size != done[0].Bytes || !strings.Contains(done[1].Err.Error(), "left out") {
			t.Errorf("%d bytes, %v; %v; the file has %d", done[0].Bytes, done[0].Err, done[1].Err, size)
		}
	}
}

func TestAnUnorderedTransferWaitsForNothing(t *testing.T) {
	m, stream, q, data := streamRead(t)
	release := stream.Occupy()
	late := time.AfterFunc(time.Minute, release)
	q.Order = peerlane.Unordered
	if must(m.Read(t.Context(), q)); !late.Stop() {
		t.Error("it waited for the stream")
	}
	release()
	promises.Same(t, "buffer", promises.Contents(t, q.Buffer), data)
}

func TestStagingGoesOnUnpinnedAndSaysSo(t *testing.T) {
	standin.Set(t, standin.NoHostPins, true)
	m, _, q, data := streamRead(t)
	q.Order = peerlane.AfterEarlierWork
	for _, move := range []func(context.Context, peerlane.Request) (peerlane.Result, error){m.Read, m.Write} {
		if reasons := must(move(t.Context(), q)).Reasons(); len(reasons) != 2 || reasons[1].Code != "unpinned" {
			t.Error(reasons)
		}
		q.File = promises.NewFile(t, m, t.TempDir(), nil)
	}
	promises.Same(t, "buffer", promises.Contents(t, q.Buffer), data)
}
