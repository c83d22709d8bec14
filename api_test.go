package peerlane_test

import (
	"context"
	"errors"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/standin"
)

func TestMain(m *testing.M) { standin.Main(m) }

func must[T any](value T, err error) T { return promises.Must(value, err) }

func TestPromises(t *testing.T) {
	// tmpfs has no direct I/O, so it takes other paths.
	cached := must(os.MkdirTemp("/dev/shm", "peerlane"))
	defer os.RemoveAll(cached)
	for name, dir := range map[string]string{"disk": t.TempDir(), "tmpfs": cached} {
		for _, route := range []peerlane.Route{peerlane.Host, peerlane.Staged} {
			t.Run(name+"/"+string(route), func(t *testing.T) {
				s := promises.Setting{Dir: dir, Route: route}
				promises.Check(t, s)
				promises.CheckWrites(t, s)
				promises.CheckThresholds(t, s)
				t.Run("Extents", func(t *testing.T) { promises.CheckExtents(t, s) })
				t.Run("Streams", func(t *testing.T) { promises.CheckStreams(t, s) })
				if dir != cached {
					t.Run("Cache", func(t *testing.T) { promises.CheckCache(t, s) })
				}
			})
		}
	}
}

// stagedRead returns a request to read a whole new file into a new GPU buffer.
func stagedRead(t *testing.T, m *peerlane.Manager, data []byte) peerlane.Request {
	size := int64(len(data))
	return peerlane.Request{File: promises.NewFile(t, m, t.TempDir(), data), Buffer: must(m.Alloc(t.Context(), 0, size)), Length: size}
}

func TestAFailedCallCountsOnlyBytesThatArrived(t *testing.T) {
	data := promises.Random(1, 48<<20)
	for _, knob := range []standin.Knob{standin.FailCopy, standin.FaultCopy} {
		m := promises.NewManager(t, peerlane.PolicyStaged)
		q := stagedRead(t, m, data)
		standin.Fill(t, q.Buffer.Pointer(), 0, q.Length)
		var result peerlane.Result
		t.Run(string(knob), func(t *testing.T) {
			standin.Set(t, knob, 20)
			var err error
			if result, err = m.Read(t.Context(), q); err == nil {
				t.Fatal("no error")
			}
		})
		var arrived int64
		got := promises.Contents(t, q.Buffer)
		for at := 0; at < len(data); at += 4096 {
			if string(got[at:at+4096]) == string(data[at:at+4096]) {
				arrived += 4096
			}
		}
		if result.Bytes > arrived || arrived == q.Length || m.Counters().Read.Errors != 1 {
			t.Errorf("%s: %d bytes counted, %d arrived; %+v", knob, result.Bytes, arrived, m.Counters().Read)
		}
	}
}

func TestObstaclesStageOrRefuse(t *testing.T) {
	data := promises.Random(2, 10_000)
	for name, c := range map[string]struct {
		buffer func(*testing.T, *peerlane.Manager) *peerlane.Buffer
		code   string
		text   string
	}{
		"managed memory": {func(t *testing.T, m *peerlane.Manager) *peerlane.Buffer {
			return must(m.Register(t.Context(), standin.AllocManaged(t, 10_000), 10_000))
		}, "memory", "managed"},
		"no GPUDirect RDMA": {func(t *testing.T, m *peerlane.Manager) *peerlane.Buffer {
			standin.Set(t, standin.NoRDMA, true)
			return must(m.Alloc(t.Context(), 0, 10_000))
		}, "gpu", "GPUDirect RDMA"},
	} {
		t.Run(name, func(t *testing.T) {
			m := promises.NewManager(t, peerlane.PolicyAuto)
			q := peerlane.Request{File: promises.NewFile(t, m, t.TempDir(), data), Buffer: c.buffer(t, m), Length: 10_000}
			reasons := must(m.Read(t.Context(), q)).Reasons()
			if len(reasons) != 1 || reasons[0].Code != c.code || reasons[0].Route != peerlane.Staged || reasons[0].Bytes != 10_000 {
				t.Errorf("reasons: %+v", reasons)
			}
			promises.Same(t, "buffer", promises.Contents(t, q.Buffer), data)
			if counted := m.Counters().Read; counted.Routes.Staged != 10_000 || counted.StepDowns[c.code] != 1 || counted.Requests != 1 {
				t.Errorf("counters: %+v", counted)
			}

			m = promises.NewManager(t, peerlane.PolicyP2P)
			q.File, q.Buffer = must(m.Open(q.File.Name())), c.buffer(t, m)
			_, err := m.Read(t.Context(), q)
			if obstacle, _ := peerlane.Obstacle(err); obstacle.Code != c.code || !errors.Is(err, peerlane.ErrNoPeerToPeer) || !strings.Contains(err.Error(), c.text) {
				t.Errorf("under p2p: %v", err)
			}
		})
	}
}

func TestUnifiedMemoryTakesTheHostRoute(t *testing.T) {
	standin.Set(t, standin.Integrated, true)
	m, data := promises.NewManager(t, peerlane.PolicyAuto), promises.Random(3, 10_000)
	q := stagedRead(t, m, data)
	if result := must(m.Read(t.Context(), q)); result.Routes.Host != q.Length || q.Buffer.GPU() != 0 {
		t.Errorf("routes %+v on GPU %d", result.Routes, q.Buffer.GPU())
	}
	promises.Same(t, "buffer", q.Buffer.Bytes(), data)
}

func TestTheEnvironmentSetsThePolicy(t *testing.T) {
	t.Setenv("PEERLANE_ROUTE", "staged")
	if got := promises.NewManager(t, "").Policy(); got != peerlane.PolicyStaged {
		t.Errorf("from the environment: %s", got)
	}
	if got := promises.NewManager(t, peerlane.PolicyP2P).Policy(); got != peerlane.PolicyP2P {
		t.Errorf("from the program: %s", got)
	}
	for _, name := range []string{"PEERLANE_ROUTE", "PEERLANE_P2P_WRITES"} {
		t.Setenv(name, "direct")
		if _, err := peerlane.New(nil); !errors.Is(err, peerlane.ErrInvalid) || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: %v", name, err)
		}
		t.Setenv(name, "")
	}
}

func TestBadArgumentsAreRefused(t *testing.T) {
	m, ctx := promises.NewManager(t, peerlane.PolicyAuto), t.Context()
	good := stagedRead(t, m, make([]byte, 100))
	foreign := stagedRead(t, promises.NewManager(t, peerlane.PolicyAuto), make([]byte, 100))
	closed := stagedRead(t, m, make([]byte, 100))
	closed.File.Close()
	closed.Buffer.Close()
	unmapped := must(m.Wrap(1<<12, 1<<20))
	fifo := filepath.Join(t.TempDir(), "fifo")
	unix.Mkfifo(fifo, 0o600)
	fail := func(_ any, err error) error { return err }
	read := func(q peerlane.Request) error { return fail(m.Read(ctx, q)) }

	for i, c := range []struct{ got, want error }{
		{read(peerlane.Request{}), peerlane.ErrInvalid},
		{read(peerlane.Request{File: good.File, Length: 1}), peerlane.ErrInvalid},
		{read(peerlane.Request{File: good.File, Buffer: good.Buffer, Length: 101}), peerlane.ErrInvalid},
		{read(peerlane.Request{File: good.File, Buffer: good.Buffer, Length: -1}), peerlane.ErrInvalid},
		{read(peerlane.Request{File: good.File, Buffer: good.Buffer, BufferOffset: math.MaxInt64, Length: math.MaxInt64}), peerlane.ErrInvalid},
		{read(peerlane.Request{File: good.File, Buffer: good.Buffer, FileOffset: math.MaxInt64, Length: 1}), peerlane.ErrInvalid},
		{read(peerlane.Request{File: good.File, Buffer: foreign.Buffer, Length: 1}), peerlane.ErrInvalid},
		{read(peerlane.Request{File: closed.File, Buffer: good.Buffer, Length: 1}), peerlane.ErrClosed},
		{read(peerlane.Request{File: good.File, Buffer: closed.Buffer, Length: 1}), peerlane.ErrClosed},
		{read(peerlane.Request{File: good.File, Buffer: unmapped, Length: 100}), unix.EFAULT},
		{fail(m.Write(ctx, peerlane.Request{File: must(m.Open(good.File.Name())), Buffer: good.Buffer, Length: 1})), unix.EBADF},
		{closed.File.Close(), peerlane.ErrClosed},
		{closed.Buffer.Close(), peerlane.ErrClosed},
		{fail(m.Open(t.TempDir())), unix.EISDIR},
		{fail(m.Open(fifo)), peerlane.ErrInvalid},
		{fail(m.Alloc(ctx, 0, 0)), peerlane.ErrInvalid},
		{fail(m.Alloc(ctx, 99, 1)), peerlane.ErrNoGPU},
		{fail(m.Alloc(ctx, 0, 1<<50)), peerlane.ErrOutOfMemory},
		{fail(m.AllocHost(1 << 50)), unix.ENOMEM},
		{fail(m.Register(ctx, 0, 1)), peerlane.ErrInvalid},
		{fail(m.Register(ctx, standin.Alloc(t, 4<<20), 4<<20+1)), peerlane.ErrInvalid},
		{fail(m.NewBatch(&peerlane.BatchOptions{Depth: peerlane.MaxDepth + 1})), peerlane.ErrInvalid},
		{fail(good.Buffer.ReadAt(make([]byte, 101), 0)), io.EOF},
		{fail(good.Buffer.WriteAt(make([]byte, 101), 0)), peerlane.ErrInvalid},
	} {
		if !errors.Is(c.got, c.want) {
			t.Errorf("case %d: %v, want %v", i, c.got, c.want)
		}
	}
}

func TestClosingLeavesNothingBehind(t *testing.T) {
	data := promises.Random(4, 40<<20)
	use := func() {
		m := promises.NewManager(t, peerlane.PolicyAuto)
		q := stagedRead(t, m, data)
		must(m.Read(t.Context(), q))
		batch := must(m.NewBatch(nil))
		if err := batch.Read(t.Context(), []peerlane.Request{q}); err != nil {
			t.Fatal(err)
		}
		// Closing what a transfer uses only takes effect when it ends.
		if err := errors.Join(q.Buffer.Close(), q.File.Close(), m.Close()); err != nil {
			t.Fatal(err)
		}
		if c := promises.Drain(t, batch)[0]; c.Err != nil && !errors.Is(c.Err, context.Canceled) || (c.Err == nil) != (c.Bytes == q.Length) {
			t.Errorf("%d bytes, %v", c.Bytes, c.Err)
		}
		if _, err := m.Read(t.Context(), q); !errors.Is(err, peerlane.ErrClosed) {
			t.Errorf("after Close: %v", err)
		}
	}
	use()
	before := descriptors()
	use()
	if after := descriptors(); after != before {
		t.Errorf("%d descriptors, from %d", after, before)
	}
}
