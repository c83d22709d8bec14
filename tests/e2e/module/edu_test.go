//go:build e2e

package module

import (
	"os"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// An edu is QEMU's teaching device, driven from user space as an FPGA might be.
type edu struct {
	t         testing.TB
	name      string
	registers []byte
}

const (
	// eduBytes is half of its buffer. Filling all of it aborts QEMU 7.2.
	eduBytes  = 2048
	eduBuffer = 0x40000

	eduSource, eduDestination, eduCount, eduCommand = 0x80, 0x88, 0x90, 0x98
	eduStart, eduToBus                              = 1, 2
)

func openEdu(t testing.TB) edu {
	const commandRegister, memoryAndBusMaster = 4, 0x06
	e := edu{t: t, name: devicesOfClass(t, "00ff")[0]}
	config, err := os.OpenFile(pciDevices+e.name+"/config", os.O_WRONLY, 0)
	check(t, err)
	defer config.Close()
	_, err = config.WriteAt([]byte{memoryAndBusMaster}, commandRegister)
	check(t, err)
	bar, err := os.OpenFile(pciDevices+e.name+"/resource0", os.O_RDWR, 0)
	check(t, err)
	defer bar.Close()
	e.registers, err = unix.Mmap(int(bar.Fd()), 0, page, readWrite, unix.MAP_SHARED)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Munmap(e.registers)) })
	return e
}

func (e edu) register(offset int) *uint64 { return (*uint64)(unsafe.Pointer(&e.registers[offset])) }

// transfer takes a tenth of a second, whatever its size.
func (e edu) transfer(from, to, direction uint64) {
	atomic.StoreUint64(e.register(eduSource), from)
	atomic.StoreUint64(e.register(eduDestination), to)
	atomic.StoreUint64(e.register(eduCount), eduBytes)
	atomic.StoreUint64(e.register(eduCommand), eduStart|direction)
	eventually(e.t, "edu's DMA has ended", func() bool { return atomic.LoadUint64(e.register(eduCommand))&eduStart == 0 })
}

// wantEduReachesScatter has edu read a piece of a pin, and write it to both ends of every run.
func wantEduReachesScatter(t *testing.T) {
	d, device := openDevice(t), openEdu(t)
	standin.Set(t, standin.Layout, "scattered")
	m, want := allocate(t, 2*block), randomBytes(2*block)
	standin.CopyIn(t, uintptr(m.address), want)
	// The first block is cut short, and so has no window.
	runs := d.pin(m.address+chunk, m.length-chunk).scatter(parsePCI(t, device.name))
	first, last := gpuBAR(t)
	if inBAR := runs[0].BusAddress >= first && runs[0].BusAddress <= last; inBAR == translated(t, device.name) {
		t.Fatalf("runs %+v, a BAR at %#x, and translation is %t", runs, first, inBAR)
	}

	const source = 3 * page
	device.transfer(runs[0].BusAddress+source, eduBuffer, 0)
	offset := uint64(chunk)
	for _, run := range runs {
		for _, at := range []uint64{0, run.Length - eduBytes} {
			device.transfer(eduBuffer, run.BusAddress+at, eduToBus)
			copy(want[offset+at:], want[chunk+source:][:eduBytes])
		}
		offset += run.Length
	}
	if offset != m.length {
		t.Errorf("runs %+v end at %#x, want %#x", runs, offset, m.length)
	}
	m.wantBytes(0, want)
}

func TestScatterServesAnotherDevice(t *testing.T) { wantEduReachesScatter(t) }

func TestIommuScatterServesAnotherDevice(t *testing.T) {
	rigtest.Need(t, "iommu")
	if name := devicesOfClass(t, "00ff")[0]; !translated(t, name) {
		t.Fatal("no IOMMU translates for ", name)
	}
	wantEduReachesScatter(t)
}
