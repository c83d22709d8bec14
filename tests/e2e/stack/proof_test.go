//go:build e2e

package stack

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// Looking for a range's blocks allocates, and a read otherwise does not.
func TestADriveThatHoldsNoneOfAFileSlowsNoRead(t *testing.T) {
	a, b := spares(t)
	const half = 32 * mib / 512
	device := mapper(t, "grown", "0 %d linear %s 0\n%[1]d %[1]d linear %[3]s 0", half, a, b)
	run(t, "mkfs.ext4 -q -b 4096 -E nodiscard,lazy_itable_init=0,lazy_journal_init=0 %s", device)
	f := create(t, mount(t, device, "ext4", ""), "data")
	promises.Must(f.Write(promises.Nonzero(1, mib)))
	must(t, f.Sync())
	volume := inspect(t, f)
	locate(t, volume, f, 0, mib, 1)

	m := promises.NewManager(t, peerlane.PolicyP2P)
	q := peerlane.Request{File: promises.Must(m.Adopt(f)), Buffer: promises.Must(m.Alloc(t.Context(), 0, 4096)), Length: 4096}
	read := func() { promises.Must(m.Read(t.Context(), q)) }
	time.Sleep(100 * time.Millisecond) // a file that has only just changed may change again unnoticed
	read()
	if n := testing.AllocsPerRun(50, read); n > 0 {
		t.Errorf("%v allocations in each read", n)
	}

	// Once the file has grown on to the other drive, that must be proven too.
	const grown = 40 * mib
	must(t, unix.Fallocate(int(f.Fd()), 0, 0, grown))
	samples := promises.Must(volume.Locate(f, 0, grown, true))
	if len(samples) != 2 {
		t.Fatalf("the file lies on %+v", samples)
	}
	q.FileOffset = max(samples[0].Offset, samples[1].Offset)
	promises.Must(f.WriteAt(promises.Nonzero(2, 4096), q.FileOffset))
	must(t, f.Sync())
	if dma := rigtest.TraceDMA(t, read); dma.ToGPU != 2*4096 {
		t.Errorf("a proof and a read moved %+v", dma)
	}
}
