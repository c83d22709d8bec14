//go:build e2e

package load

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// readAll reads the whole of a file that holds data, and compares the buffer.
func readAll(t *testing.T, m *peerlane.Manager, file *peerlane.File, buffer *peerlane.Buffer, data []byte) peerlane.Result {
	t.Helper()
	standin.Fill(t, buffer.Pointer(), 0xEE, buffer.Size())
	result, err := m.Read(t.Context(), peerlane.Request{File: file, Buffer: buffer, Length: int64(len(data))})
	if err != nil {
		t.Fatal(err)
	}
	promises.Same(t, "buffer", promises.Contents(t, buffer), data)
	return result
}

func hasReason(result peerlane.Result, code string) bool {
	return slices.ContainsFunc(result.Reasons(), func(r peerlane.Reason) bool { return r.Code == code })
}

func TestPromises(t *testing.T) {
	for i, dir := range rigtest.Dirs(t) {
		t.Run(fmt.Sprint("direct", i), func(t *testing.T) { promises.Check(t, promises.Setting{Dir: dir, Route: peerlane.Direct}) })
		if i == 0 {
			t.Run("relay", func(t *testing.T) { promises.Check(t, promises.Setting{Dir: dir, Route: peerlane.Relay}) })
		} else {
			t.Run("staged", func(t *testing.T) { promises.Check(t, promises.Setting{Dir: dir, Route: peerlane.Staged}) })
		}
	}
}

func checkSparseFiles(t *testing.T) {
	const size = 3<<20 + 100
	for _, dir := range rigtest.Dirs(t) {
		m := promises.NewManager(t, peerlane.PolicyP2P)
		buffer := must(m.Alloc(t.Context(), 0, size))
		f := must(os.Create(filepath.Join(dir, "sparse")))
		defer f.Close()
		f.Truncate(size)
		data := make([]byte, size)
		// First all holes, then with an unwritten extent and unflushed data.
		for range 2 {
			if result := readAll(t, m, must(m.Adopt(f)), buffer, data); result.Routes.Direct != 3<<20 || !hasReason(result, "holes") {
				t.Errorf("%s: %+v, %v", dir, result.Routes, result.Reasons())
			}
			unix.Fallocate(int(f.Fd()), 0, 2<<20, 1<<19)
			copy(data[1<<20+7:], promises.Random(1, 70_000))
			must(f.WriteAt(data[1<<20+7:][:70_000], 1<<20+7))
		}
		m.Close()
	}
}

func TestSparseFiles(t *testing.T) { checkSparseFiles(t) }

func TestUnflushedChangesAreRead(t *testing.T) {
	m := promises.NewManager(t, peerlane.PolicyP2P)
	for _, dir := range rigtest.Dirs(t) {
		data := promises.Random(2, 1<<20+1)
		file, buffer := promises.NewFile(t, m, dir, data), must(m.Alloc(t.Context(), 0, int64(len(data))))
		readAll(t, m, file, buffer, data)
		f := must(os.OpenFile(file.Name(), os.O_WRONLY, 0))
		copy(data[1<<20-9999:], promises.Random(3, 10_000))
		must(f.WriteAt(data[1<<20-9999:], 1<<20-9999))
		f.Close()
		readAll(t, m, file, buffer, data)
	}
}

func checkLayouts(t *testing.T) {
	const size = 8 << 20
	m, data := promises.NewManager(t, peerlane.PolicyP2P), promises.Random(4, size)
	file := promises.NewFile(t, m, rigtest.Dirs(t)[1], data)
	for _, c := range []struct {
		layout string
		direct int64
	}{{"contiguous", size}, {"scattered", size}, {"misaligned", size - 2<<20}, {"fragments", 0}} {
		standin.Set(t, standin.Layout, c.layout)
		buffer := must(m.Alloc(t.Context(), 0, size))
		result := readAll(t, m, file, buffer, data)
		if result.Routes.Direct != c.direct || buffer.WindowBytes() != c.direct || hasReason(result, "no-window") != (c.direct < size) {
			t.Errorf("%s: %+v, %v", c.layout, result.Routes, result.Reasons())
		}
		buffer.Close()
	}
}

func TestBARLayouts(t *testing.T) {
	rigtest.Need(t)
	checkLayouts(t)
}

func TestHighBarTakesData(t *testing.T) {
	rigtest.Need(t, "high-bar")
	t.Run("Layouts", checkLayouts)
	t.Run("Sparse", checkSparseFiles)
}

func TestAnExhaustedBARRelaysAndThenStages(t *testing.T) {
	rigtest.Need(t)
	const size = 10 << 20
	data, dir := promises.Random(5, size), rigtest.Dirs(t)[0]
	// The relay pool itself must shrink to fit, and is then misaligned too.
	standin.Set(t, standin.Layout, "misaligned")
	for budget, route := range map[int]peerlane.Route{5 << 20: peerlane.Relay, 0: peerlane.Staged} {
		standin.Set(t, standin.BARBudget, budget)
		m := promises.NewManager(t, peerlane.PolicyAuto)
		reasons := readAll(t, m, promises.NewFile(t, m, dir, data), must(m.Alloc(t.Context(), 0, size)), data).Reasons()
		if len(reasons) != 1 || reasons[0].Code != "bar-full" || reasons[0].Route != route || reasons[0].Bytes != size {
			t.Errorf("budget %d: %+v", budget, reasons)
		}
		m.Close()
	}
}

// Neither holes nor a write may get round the proof.
func TestWrongAddressesNeverCarryData(t *testing.T) {
	rigtest.Need(t)
	standin.Set(t, standin.WrongAddresses, true)
	m, dir := promises.NewManager(t, peerlane.PolicyP2P), rigtest.Dirs(t)[0]
	q := peerlane.Request{File: promises.NewFile(t, m, dir, nil), Buffer: must(m.Alloc(t.Context(), 0, 1<<20)), Length: 1 << 20}
	os.Truncate(q.File.Name(), q.Length)
	if _, err := m.Read(t.Context(), q); !errors.Is(err, peerlane.ErrNoPeerToPeer) {
		t.Errorf("reading holes: %v", err)
	}
	if _, err := m.Write(t.Context(), q); !errors.Is(err, peerlane.ErrNoPeerToPeer) {
		t.Errorf("writing: %v", err)
	}
	promises.Same(t, "file", must(os.ReadFile(q.File.Name())), make([]byte, q.Length))
}

func TestEachDriveIsProvenOnceWhenFirstUsed(t *testing.T) {
	rigtest.Need(t)
	m := promises.NewManager(t, peerlane.PolicyP2P)
	q := peerlane.Request{File: promises.NewFile(t, m, rigtest.Dirs(t)[1], promises.Random(6, 2<<20)), Buffer: must(m.Alloc(t.Context(), 0, 2<<20))}
	q.File.Sync()
	// A proof reads one sample into the GPU. The first range lies on one member.
	for _, c := range []struct{ length, proofs int64 }{{4096, 1}, {2 << 20, 1}, {4096, 0}, {2 << 20, 0}} {
		q.Length = c.length
		dma := rigtest.TraceDMA(t, func() { must(m.Read(t.Context(), q)) })
		if proofs := (dma.ToGPU - c.length + 4095) / 4096; proofs != c.proofs {
			t.Errorf("reading %d bytes ran %d proofs, want %d: %+v", c.length, proofs, c.proofs, dma)
		}
	}
}

func ownPins(t *testing.T) (live, draining int) {
	module := must(gpu.OpenModule())
	defer module.Close()
	for _, pin := range must(module.Pins()) {
		if pin.PID == os.Getpid() && pin.Draining {
			draining++
		} else if pin.PID == os.Getpid() {
			live++
		}
	}
	return live, draining
}

func TestAThousandBuffersShareOnePin(t *testing.T) {
	const count, each = 1000, 4608
	m, data := promises.NewManager(t, peerlane.PolicyAuto), promises.Random(7, count*each)
	file, pointer := promises.NewFile(t, m, rigtest.Dirs(t)[0], data), standin.Alloc(t, 6<<20)
	var requests []peerlane.Request
	for i := range int64(count) {
		buffer := must(m.Register(t.Context(), pointer+uintptr(i*each), each))
		requests = append(requests, peerlane.Request{File: file, FileOffset: i * each, Buffer: buffer, Length: each, Tag: uint64(i)})
	}
	batch := must(m.NewBatch(nil))
	batch.Read(t.Context(), requests)
	for _, c := range promises.Drain(t, batch) {
		if c.Routes.Direct != each {
			t.Fatalf("%+v, %v", c, c.Reasons())
		}
	}
	promises.Same(t, "allocation", promises.Contents(t, must(m.Wrap(pointer, count*each))), data)

	// The other pin is the relay pool's.
	for _, q := range requests[1:] {
		q.Buffer.Close()
	}
	if live, _ := ownPins(t); live != 2 {
		t.Errorf("%d pins while one buffer is left", live)
	}
	if _, stdout, _ := command(t, nil, "pins"); strings.Count(stdout, fmt.Sprint(" ", os.Getpid(), " ")) != 2 || !strings.Contains(stdout, "6 MiB") {
		t.Errorf("pins:\n%s", stdout)
	}
	// The reads were small, so fixed buffers must let go too.
	requests[0].Buffer.Close()
	gpu.AwaitDrain(t.Context())
	if live, draining := ownPins(t); live != 1 || draining != 0 {
		t.Errorf("%d pins live and %d draining after the last buffer", live, draining)
	}
}

func TestASegmentOfPiecesGoesDirect(t *testing.T) {
	const size = 8 << 20
	m, data := promises.NewManager(t, peerlane.PolicyP2P), promises.Random(8, size-4096)
	file := promises.NewFile(t, m, rigtest.Dirs(t)[0], data)
	for capable, direct := range map[bool]int64{true: size - 4096, false: 0} {
		buffer := must(m.Register(t.Context(), standin.AllocSegment(t, capable, 2<<20, 4<<20, 2<<20)+4096, size-4096))
		if result := readAll(t, m, file, buffer, data); result.Routes.Direct != direct {
			t.Errorf("RDMA-capable %v: %+v, %v", capable, result.Routes, result.Reasons())
		}
		buffer.Close()
	}
}

func TestRegisteringWaitsForADrainingPin(t *testing.T) {
	m, pointer := promises.NewManager(t, peerlane.PolicyP2P), standin.Alloc(t, 4<<20)
	device := must(gpu.Open(0))
	defer device.Close()
	pin := must(device.Pin(t.Context(), must(gpu.Query(pointer))))
	// A pipe keeps one of the window's pages, and so the pin.
	r, w, _ := os.Pipe()
	defer w.Close()
	if _, err := unix.Vmsplice(int(w.Fd()), []unix.Iovec{{Base: (*byte)(sys.Pointer(pin.Windows[0].Address)), Len: 4096}}, 0); err != nil {
		t.Fatal(err)
	}
	pin.Release()

	registered := make(chan *peerlane.Buffer)
	go func() { registered <- must(m.Register(t.Context(), pointer, 4<<20)) }()
	select {
	case <-registered:
		t.Fatal("registered while the old pin was held")
	case <-time.After(time.Second):
	}
	r.Close()
	w.Close()
	if got := (<-registered).WindowBytes(); got != 4<<20 {
		t.Errorf("%d bytes have a window", got)
	}
}

func TestPeerWritesAreFlushedWhereTheGPUNeedsIt(t *testing.T) {
	rigtest.Need(t)
	for ordering, want := range map[int]bool{0: true, 100: false} {
		standin.Set(t, standin.WriteOrdering, ordering)
		m := promises.NewManager(t, peerlane.PolicyP2P)
		q := peerlane.Request{File: promises.NewFile(t, m, rigtest.Dirs(t)[0], make([]byte, 4096)), Buffer: must(m.Alloc(t.Context(), 0, 4096)), Length: 4096}
		must(m.Read(t.Context(), q))
		before := standin.Flushes(t)
		must(m.Read(t.Context(), q))
		if flushed := standin.Flushes(t) > before; flushed != want {
			t.Errorf("ordering %d: flushed is %v", ordering, flushed)
		}
		m.Close()
	}
}
