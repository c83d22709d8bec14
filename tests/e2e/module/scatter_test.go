//go:build e2e

package module

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

func (p pin) scatter(peer sys.PCI) []sys.Run {
	p.t.Helper()
	runs, err := sys.Scatter(p.fd, peer)
	check(p.t, err)
	return runs
}

func TestScatterNeedsRawIO(t *testing.T) {
	d := openDevice(t)
	m, drive := allocate(t, block), driveAddress(t)
	asUser(t, 1001, func() {
		_, err := sys.Scatter(d.pin(m.address, block).fd, drive)
		wantErrno(t, "SCATTER on one's own pin", err, unix.EPERM)
	})
}

func TestScatterGivesMergedBARAddresses(t *testing.T) {
	d := openDevice(t)
	standin.Set(t, standin.Layout, "scattered")
	m := allocate(t, 6*block)
	base, _ := gpuBAR(t)
	var want []sys.Run
	for _, extent := range m.extents() {
		want = append(want, sys.Run{BusAddress: base + uint64(extent.Offset), Length: uint64(extent.Length)})
	}
	// Parts without a window are listed too.
	want[0].BusAddress += chunk
	want[0].Length -= chunk
	got := d.pin(m.address+chunk, 6*block-chunk).scatter(driveAddress(t))
	if translated(t, devicesOfClass(t, "0108")[0]) {
		// The addresses, and so the merging, are then the IOMMU's choice.
		var total uint64
		for _, run := range got {
			total += run.Length
		}
		if total != 6*block-chunk {
			t.Errorf("got %+v, which is %d bytes", got, total)
		}
	} else if !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestHighBarIsBeyondNarrowPeer(t *testing.T) {
	rigtest.Need(t, "high-bar")
	_, p := openDevice(t).pinNew(block)
	// Without a driver, the ISA bridge keeps its 32-bit DMA mask.
	runs, err := sys.Scatter(p.fd, parsePCI(t, devicesOfClass(t, "0601")[0]))
	if !rigtest.IOMMU() {
		wantErrno(t, "SCATTER", err, unix.ERANGE)
	} else if err != nil || len(runs) != 1 || runs[0].Length != block || runs[0].BusAddress+block > 1<<32 {
		t.Errorf("got %+v, %v; want a block that is translated to below 4 GiB", runs, err)
	}
}

// traceIOMMU returns a function that counts the IOMMU's map or unmap events of one block's size.
func traceIOMMU(t *testing.T) (count func(event string) int) {
	tracefs := t.TempDir()
	check(t, unix.Mount("none", tracefs, "tracefs", 0, ""))
	set := func(name, value string) { check(t, os.WriteFile(filepath.Join(tracefs, name), []byte(value), 0)) }
	t.Cleanup(func() {
		set("events/iommu/enable", "0")
		check(t, unix.Unmount(tracefs, 0))
	})
	set("trace", "\n")
	set("events/iommu/filter", "size == 2097152")
	set("events/iommu/map/enable", "1")
	set("events/iommu/unmap/enable", "1")
	return func(event string) int { return strings.Count(readText(t, tracefs+"/trace"), " "+event+": ") }
}

func TestIommuScatterMapsOncePerPeer(t *testing.T) {
	rigtest.Need(t, "iommu")
	d := openDevice(t)
	count := traceIOMMU(t)
	m, p := d.pinNew(block)
	base, _ := gpuBAR(t)
	drive := driveAddress(t)
	runs := p.scatter(drive)
	if len(runs) != 1 || runs[0].Length != block || runs[0].BusAddress == base+uint64(m.extents()[0].Offset) {
		t.Errorf("got %+v, want one translated block", runs)
	}
	if again := p.scatter(drive); !slices.Equal(again, runs) || count("map") != 1 {
		t.Errorf("got %+v, then %+v, from %d mappings", runs, again, count("map"))
	}

	// A peer that is unplugged takes its IOMMU domain with it.
	bridge := devicesOfClass(t, "0601")[0]
	p.scatter(parsePCI(t, bridge))
	check(t, os.WriteFile(pciDevices+bridge+"/remove", []byte("1"), 0))
	defer func() { check(t, os.WriteFile("/sys/bus/pci/rescan", []byte("1"), 0)) }()
	if maps, unmaps := count("map"), count("unmap"); maps != 2 || unmaps != 1 {
		t.Errorf("%d maps and %d unmaps after unplugging one of two peers", maps, unmaps)
	}
	check(t, p.Close())
	d.awaitPins(0)
	if unmaps := count("unmap"); unmaps != 2 {
		t.Errorf("%d unmaps after the teardown, want 2", unmaps)
	}
}
