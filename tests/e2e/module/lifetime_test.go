//go:build e2e

package module

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// victimBytes is half a second of the slow drive.
const victimBytes = 2 * block

// A handover gives a victim's memory to a new owner the moment that the driver has it back.
type handover struct {
	device
	drive string
}

func newHandover(t *testing.T) handover { return handover{openDevice(t), rigtest.SlowSpare(t)} }

func reading(t testing.TB, drive string) bool {
	return readText(t, "/sys/block/"+filepath.Base(drive)+"/inflight")[0] != '0'
}

// run has a victim start rounds of reads into its memory, give up pin and memory, and say where
// that lay. No read may then reach the next owner. A slow machine gets more rounds, until some
// outlast the pin.
func (h handover) run(rounds int, victim func(rounds int) []rigtest.Extent) {
	t := h.t
	t.Helper()
	data := bytes.Repeat([]byte("the next owner's"), victimBytes/16)
	for outlasted := false; !outlasted; rounds *= 2 {
		if rounds > 64 {
			t.Fatal("no read outlives the pin, so this test shows nothing")
		}
		allocations := standin.Allocations(t)
		place := victim(rounds)
		eventually(t, "the victim's pin is closed", func() bool {
			pins := h.list()
			return len(pins) == 0 || pins[0].State == sys.StateDraining
		})
		outlasted = reading(t, h.drive)

		eventually(t, "the driver has the memory back", func() bool { return standin.Allocations(t) == allocations })
		next := allocate(t, victimBytes)
		if reading(t, h.drive) {
			t.Error("the memory has a new owner while reads are in flight")
		}
		if got := next.extents(); !slices.Equal(got, place) {
			t.Fatalf("the next owner has %+v, not the victim's %+v", got, place)
		}
		standin.CopyIn(t, uintptr(next.address), data)
		eventually(t, "the drive is idle", func() bool { return !reading(t, h.drive) })
		next.wantBytes(0, data)
		next.free()
	}
}

func TestNoDMAReachesNextOwner(t *testing.T) {
	if parent, ok := inChild(t); ok {
		var rounds int
		parent.receive(&rounds)
		m, p := openDevice(t).pinNew(victimBytes)
		readInBackground(t, rigtest.SlowSpare(t), p.mmap(0, victimBytes), rounds, sys.UringOpRead)
		parent.send(m.extents())
		parent.receive(new(string))
	}
	h := newHandover(t)
	h.run(4, func(rounds int) (place []rigtest.Extent) {
		victim := startChild(t, nil)
		victim.send(rounds)
		victim.receive(&place)
		victim.kill()
		eventually(t, "the pin has no owner", func() bool { pins := h.list(); return len(pins) == 0 || pins[0].PID == 0 })
		return place
	})
}

// exec waits for a process's own reads, so these come from one to which it has passed the pin.
func TestExecWithReadsInFlight(t *testing.T) {
	if parent, ok := inChild(t); ok {
		m, p := openDevice(t).pinNew(victimBytes)
		parent.send(m.extents(), p.fd)
		parent.receive(new(string))
		t.Fatal(unix.Exec("/bin/sleep", []string{"sleep", "600"}, nil))
	}
	h := newHandover(t)
	h.run(2, func(rounds int) (place []rigtest.Extent) {
		owner := startChild(t, nil)
		p := h.adopt(owner.receive(&place))
		window := p.mmap(0, victimBytes)
		readInBackground(t, h.drive, window, rounds, sys.UringOpRead)
		check(t, p.Close())
		h.wantLive(owner.Process.Pid)
		owner.send("exec")
		eventually(t, "exec has emptied the mapping", func() bool { return touch(window) == unix.EFAULT })
		// The last close takes effect as exec returns, under the new name.
		if name := readText(t, fmt.Sprintf("/proc/%d/comm", owner.Process.Pid)); name != "sleep" {
			t.Fatalf("the pin's owner is %q", name)
		}
		return place
	})
}

func (d device) wantLive(pid int) {
	d.t.Helper()
	if pins := d.list(); len(pins) != 1 || pins[0].State != sys.StateLive || int(pins[0].PID) != pid {
		d.t.Fatalf("want one live pin of process %d, got %+v", pid, pins)
	}
}

// A victim is a mapped pin with reads in flight.
type victim struct {
	device
	memory memory
	pin    pin
	window []byte
}

func (v *victim) closeAndFree() {
	check(v.t, v.pin.Close())
	v.memory.free()
}

func (v *victim) unmap() {
	if v.window != nil {
		check(v.t, unix.MunmapPtr(unsafe.Pointer(&v.window[0]), victimBytes))
	}
	v.window = nil
}

var endings = []struct {
	name string
	end  func(v *victim)
}{
	{"close", func(v *victim) {
		v.closeAndFree()
		wantErrno(v.t, "the mapping", touch(v.window), unix.EFAULT)
	}},
	{"munmap", func(v *victim) {
		v.unmap()
		v.wantLive(os.Getpid())
		v.closeAndFree()
	}},
	{"mremap", func(v *victim) {
		to, err := unix.MmapPtr(-1, 0, nil, victimBytes, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		check(v.t, err)
		_, err = unix.MremapPtr(unsafe.Pointer(&v.window[0]), victimBytes, to, victimBytes, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
		check(v.t, err)
		v.window = unsafe.Slice((*byte)(to), victimBytes)
		v.closeAndFree()
		wantErrno(v.t, "the moved mapping", touch(v.window), unix.EFAULT)
	}},
	{"free first", func(v *victim) {
		v.memory.free()
		v.wantLive(os.Getpid())
		check(v.t, v.pin.Close())
	}},
	{"fork", func(v *victim) {
		_, kill := fork(v.t, -1)
		v.closeAndFree()
		v.wantLive(os.Getpid())
		kill()
	}},
	{"fork with the mapping", func(v *victim) {
		// Linux 7 refuses to pass such a mapping on.
		err := unix.Madvise(v.window, unix.MADV_DOFORK)
		if err != unix.EINVAL {
			check(v.t, err)
		}
		pid, _ := fork(v.t, v.pin.fd)
		if maps := readText(v.t, fmt.Sprintf("/proc/%d/maps", pid)); strings.Contains(maps, "[peerlane]") != (err == nil) {
			v.t.Errorf("MADV_DOFORK gave %v, and the child has:\n%s", err, maps)
		}
		v.closeAndFree()
	}},
}

func TestEndingsWithReadsInFlight(t *testing.T) {
	h := newHandover(t)
	try := func(name string, opcode uint8, end func(*victim)) {
		t.Run(name, func(t *testing.T) {
			h.t = t
			h.run(1, func(rounds int) []rigtest.Extent {
				m, p := h.pinNew(victimBytes)
				place := m.extents()
				address, err := unix.MmapPtr(p.fd, 0, nil, victimBytes, readWrite, unix.MAP_SHARED)
				check(t, err)
				v := &victim{h.device, m, p, unsafe.Slice((*byte)(address), victimBytes)}
				t.Cleanup(v.unmap)
				readInBackground(t, h.drive, v.window, rounds, opcode)
				end(v)
				return place
			})
		})
	}
	for _, e := range endings {
		try(e.name, sys.UringOpRead, e.end)
	}
	// These reads hold no page themselves. Their ring does, and is closed.
	if hasFixedBuffers() {
		try("fixed buffer", sys.UringOpReadFixed, (*victim).closeAndFree)
	}
}

func TestReadsInFlightStillLand(t *testing.T) {
	d, drive, data := openDevice(t), rigtest.SlowSpare(t), randomBytes(block)
	check(t, os.WriteFile(drive, data, 0))
	unix.Sync()
	m, p := d.pinNew(block)
	window := p.mmap(0, block)
	readInBackground(t, drive, window, 1, sys.UringOpRead)
	check(t, unix.Munmap(window))
	check(t, p.Close())
	d.awaitPins(0)
	m.wantBytes(0, data)
}

func TestFreedMemoryStaysWithItsPin(t *testing.T) {
	d := openDevice(t)
	m, p := d.pinNew(block)
	pinned := m.extents()
	m.free()
	wantErrno(t, "pinning freed memory", d.tryPin(m.address, block), unix.EFAULT)

	// The next allocation has the same address, but not the same memory.
	next, _ := d.pinNew(block)
	theirs := randomBytes(block)
	standin.CopyIn(t, uintptr(next.address), theirs)
	wantGPUBytes(t, pinned, readFromDrive(t, p.mmap(0, block)))
	next.wantBytes(0, theirs)
}

func TestPassedPinOutlivesOwner(t *testing.T) {
	type offer struct {
		Address uint64
		Extents []rigtest.Extent
	}
	if parent, ok := inChild(t); ok {
		m, p := openDevice(t).pinNew(block)
		parent.send(offer{m.address, m.extents()}, p.fd)
		parent.receive(new(string))
	}
	d := openDevice(t)
	owner := startChild(t, nil)
	var o offer
	p := d.adopt(owner.receive(&o))
	wantErrno(t, "root pinning another process's memory", d.tryPin(o.Address, block), unix.EFAULT)
	owner.kill()

	d.wantLive(0)
	if used := d.info().Used; used != block {
		t.Errorf("the owner's user has %d bytes pinned, want %d", used, block)
	}
	var window []byte
	asUser(t, 1001, func() {
		window = p.mmap(0, block)
		if pins, used := d.list(), d.info().Used; len(pins) != 0 || used != 0 {
			t.Errorf("the receiver sees %+v, and pays for %d bytes", pins, used)
		}
	})
	wantGPUBytes(t, o.Extents, readFromDrive(t, window))
}
