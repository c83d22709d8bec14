//go:build e2e

package module

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// wantCacheTypes checks the user mappings of every page of consecutive blocks.
func wantCacheTypes(t testing.TB, when string, start uint64, want ...uint64) {
	t.Helper()
	types := userCacheTypes(t)
	for offset := uint64(0); offset < uint64(len(want))*block; offset += page {
		if got, mapped := types[start+offset]; !mapped || got != want[offset/block] {
			t.Fatalf("%s: offset %#x: mapped %t with cache bits %#x, want %#x", when, offset, mapped, got, want[offset/block])
		}
	}
}

// Above 4 GiB, pages that nobody has reserved come out write-back.
func TestHighBarWindowIsWriteCombining(t *testing.T) {
	rigtest.Need(t, "high-bar")
	d := openDevice(t)
	if first, _ := gpuBAR(t); first < 4<<30 {
		t.Fatalf("the BAR is at %#x", first)
	}
	before := reservations(t)
	m, p := d.pinNew(3 * block)
	start := uint64(m.extents()[0].Offset)
	window := p.mmap(0, 3*block)
	wantCacheTypes(t, "after mmap", start, writeCombining, writeCombining, writeCombining)
	// The kernel adds one entry for each range of the pagemap.
	oneRange := fmt.Sprintf("%d-%d write-combining", start>>20, (start+3*block)>>20)
	if got := reservations(t); !slices.Contains(got, oneRange) {
		t.Errorf("no %q among %q", oneRange, got)
	}
	m.wantBytes(0, readFromDrive(t, window))

	check(t, p.Close())
	d.awaitPins(0)
	if after := reservations(t); !slices.Equal(after, before) {
		t.Errorf("reservations were %q, and are now %q", before, after)
	}
}

func TestHighBarBlocksKeepTheirOwnTypes(t *testing.T) {
	rigtest.Need(t, "high-bar")
	d := openDevice(t)
	m := allocate(t, 3*block)
	start := uint64(m.extents()[0].Offset)
	standin.Set(t, standin.Hold, fmt.Sprintf("uc 0 %d %d", start+block+chunk, chunk))
	p := d.pin(m.address, 3*block)
	standin.Set(t, standin.Hold, "none")
	p.wantWindows(0, sys.Window{Length: 3 * block})
	window := p.mmap(0, 3*block)
	want := []uint64{writeCombining, uncachedMinus, writeCombining}
	wantCacheTypes(t, "after mmap", start, want...)

	check(t, unix.Mprotect(window, unix.PROT_READ))
	check(t, unix.Mprotect(window, readWrite))
	wantCacheTypes(t, "after mprotect", start, want...)

	check(t, unix.Madvise(window, unix.MADV_DONTNEED))
	m.wantBytes(0, readFromDrive(t, window))
	wantCacheTypes(t, "after faults", start, want...)
}

// wantCacheGap has another driver map parts of a pin's middle block, one with each type.
func wantCacheGap(t *testing.T, types ...string) {
	d := openDevice(t)
	m := allocate(t, 3*block)
	var holds []string
	for i, name := range types {
		holds = append(holds, fmt.Sprintf("%s 0 %d %d", name, m.extents()[0].Offset+int64(block+i*chunk), chunk))
	}
	standin.Set(t, standin.Hold, strings.Join(holds, ", "))
	balanced := d.audit()
	p := d.pin(m.address, 3*block)
	p.wantWindows(sys.GapCacheType, sys.Window{Length: block}, sys.Window{Offset: 2 * block, Length: block})
	_, err := unix.Mmap(p.fd, 0, 3*block, readWrite, unix.MAP_SHARED)
	wantErrno(t, "mmap across the gap", err, unix.ENXIO)
	window := p.mmap(2*block, block)
	m.wantBytes(2*block, readFromDrive(t, window))
	check(t, unix.Munmap(window))
	check(t, p.Close())
	balanced("a pin with a gap")
}

func TestConflictingCacheTypesLeaveGap(t *testing.T) { wantCacheGap(t, "uc", "wc") }

// Below 4 GiB the MTRRs would turn write-back into uncached.
func TestHighBarWriteBackLeavesGap(t *testing.T) {
	rigtest.Need(t, "high-bar")
	wantCacheGap(t, "wb")
}
