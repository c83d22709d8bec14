//go:build e2e

package module

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

func TestOnlyTheGroupOpensTheDevice(t *testing.T) {
	rigtest.Need(t)
	// Before udev gives it a group, the node is root's alone.
	if uevent := readText(t, "/sys/class/misc/peerlane/uevent"); !strings.Contains(uevent, "DEVMODE=0660") {
		t.Errorf("the module asks for:\n%s", uevent)
	}
	for user, admitted := range map[string]bool{"tester": true, "outsider": false} {
		output, err := exec.Command("setpriv", "--reuid", user, "--regid", user, "--init-groups", "sh", "-c", ": <"+sys.DevicePath).CombinedOutput()
		if admitted != (err == nil) || admitted == strings.Contains(string(output), "Permission denied") {
			t.Errorf("%s: %v: %s", user, err, output)
		}
	}
}

// without runs f as root, less one capability.
func without(t *testing.T, capability int, f func()) {
	onOwnThread(func() {
		header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
		check(t, unix.Capget(&header, &sets[0]))
		sets[0].Effective &^= 1 << capability
		check(t, unix.Capset(&header, &sets[0]))
		f()
	})
}

func TestEachPrivilegeHasItsCapability(t *testing.T) {
	d := openDevice(t)
	m, drive := allocate(t, block), driveAddress(t)
	var p pin
	asUser(t, 1001, func() { p = d.pin(m.address, block) })
	for capability, want := range map[int]struct {
		scatter error
		pins    int
	}{unix.CAP_SYS_RAWIO: {unix.EPERM, 1}, unix.CAP_SYS_ADMIN: {nil, 0}} {
		without(t, capability, func() {
			if _, err := sys.Scatter(p.fd, drive); err != want.scatter || len(d.list()) != want.pins {
				t.Errorf("without capability %d: SCATTER gives %v and LIST %+v; want %+v", capability, err, d.list(), want)
			}
		})
	}
}

func TestUserLearnsNoAddress(t *testing.T) {
	d := openDevice(t)
	standin.Set(t, standin.Layout, "scattered")
	m := allocate(t, 2*block)
	first, last := gpuBAR(t)
	asUser(t, 1001, func() {
		p := d.pin(m.address, 2*block)
		info, pins := d.info(), d.list()
		windows, _ := p.windows()
		for name, words := range map[string][]uint64{"INFO": wordsOf(&info), "LIST": wordsOf(&pins[0]), "WINDOWS": wordsOf(&windows[0])} {
			for _, word := range words {
				if word >= first && word <= last || word >= first/page && word <= last/page || word>>48 == 0xffff {
					t.Errorf("%s gives %#x, which looks like a bus or kernel address", name, word)
				}
			}
		}
	})
}

func wordsOf[T any](value *T) []uint64 {
	return unsafe.Slice((*uint64)(unsafe.Pointer(value)), unsafe.Sizeof(*value)/8)
}

// A rootless container's root has every capability there, and an ID that its user was lent.
func TestRootlessContainerIsItsUser(t *testing.T) {
	const user, lent = 1001, 200000
	if parent, ok := inChild(t); ok {
		d := device{t, parent.receive(new(string))}
		m := allocate(t, 2*block)
		wantErrno(t, "beyond what the user has left", d.tryPin(m.address, 2*block), unix.EDQUOT)
		p := d.pin(m.address, block)
		_, err := sys.Scatter(p.fd, gpuAddress(t))
		wantErrno(t, "SCATTER", err, unix.EPERM)
		if pins, used := d.list(), d.info().Used; len(pins) != 1 || pins[0].UID != 0 || pins[0].PID != 1 || used != 2*block {
			t.Errorf("the container sees %+v, and %d bytes used", pins, used)
		}
		parent.send("pinned", p.fd)
		return
	}
	d := openDevice(t)
	setQuota(t, "4")
	m := allocate(t, 2*block)
	d.pin(m.address, chunk)
	asUser(t, user, func() { d.pin(m.address+block, block) })

	var container child
	onOwnThread(func() {
		// Capabilities do here what newuidmap would.
		const noSetuidFixup = 1 << 2
		check(t, unix.Prctl(unix.PR_SET_SECUREBITS, noSetuidFixup, 0, 0, 0))
		becomeUser(t, user)
		ids := []syscall.SysProcIDMap{{HostID: lent, Size: 1}}
		container = startChild(t, &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWPID, UidMappings: ids, GidMappings: ids, Credential: &syscall.Credential{NoSetGroups: true},
		})
	})
	if t.Failed() {
		return
	}
	container.send("the device", d.fd)
	d.adopt(container.receive(new(string)))
	check(t, container.Wait())
	asUser(t, user, func() {
		if pins := d.list(); len(pins) != 2 || pins[1].UID != lent {
			t.Errorf("the user sees %+v", pins)
		}
	})
}

// LIST's memory is charged to its caller, so it must not grow with other users' pins.
func TestListAllocatesOnlyForOwnPins(t *testing.T) {
	d := openDevice(t)
	d.pin(allocate(t, block).address, chunk)
	reached := false
	for _, site := range callSites(t, `_*kvmalloc.*`) {
		if site.caller != "pl_registry_list" {
			continue
		}
		site.failing(t, 0, 0, func() {
			asUser(t, 1001, func() { d.list() })
			_, err := sys.List(d.fd)
			reached = reached || err == unix.ENOMEM
		})
	}
	if !reached {
		t.Error("the owner's LIST never failed, so this test shows nothing")
	}
}

func TestArgumentsAtTheEdgeOfMemory(t *testing.T) {
	d := openDevice(t)
	m, pages := allocate(t, block), anonymous(t, 2*page)
	balanced := d.audit()
	args := sys.PinArgs{Address: m.address, Length: block, GPU: gpuAddress(t)}
	*(*sys.PinArgs)(unsafe.Pointer(&pages[0])) = args
	cutShort := (*sys.PinArgs)(unsafe.Pointer(&pages[page-32]))
	*cutShort = args
	check(t, unix.Mprotect(pages[:page], unix.PROT_READ))
	check(t, unix.Mprotect(pages[page:], unix.PROT_NONE))

	_, err := sys.Ioctl(d.fd, sys.IoctlPin, cutShort)
	wantErrno(t, "PIN, cut short", err, unix.EFAULT)
	// PIN writes nothing back, so it cannot fail with a descriptor already made.
	fd, err := sys.Ioctl(d.fd, sys.IoctlPin, &pages[0])
	check(t, err)
	zeroes := &pages[page/2]
	for request, fd := range map[uintptr]int{sys.IoctlInfo: d.fd, sys.IoctlList: d.fd, sys.IoctlACS: d.fd, sys.IoctlWindows: fd, sys.IoctlScatter: fd} {
		_, err := sys.Ioctl(fd, request, zeroes)
		wantErrno(t, "a read-only argument", err, unix.EFAULT)
	}
	check(t, unix.Close(fd))
	balanced("bad pointers")
}

func TestThirtyTwoBitCaller(t *testing.T) {
	d := openDevice(t)
	m := allocate(t, block)
	low, err := unix.Mmap(-1, 0, page, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_32BIT)
	check(t, err)
	defer unix.Munmap(low)
	*(*sys.PinArgs)(unsafe.Pointer(&low[0])) = sys.PinArgs{Address: m.address, Length: block, GPU: gpuAddress(t)}
	fd := ioctl32(uintptr(d.fd), sys.IoctlPin, addressOf(low))
	if fd < 0 {
		t.Fatal(os.NewSyscallError("PIN", unix.Errno(-fd)))
	}
	d.adopt(int(fd))
	args, window := (*sys.WindowsArgs)(unsafe.Pointer(&low[0])), (*sys.Window)(unsafe.Pointer(&low[page/2]))
	*args = sys.WindowsArgs{Array: sys.Array{Entries: uint64(addressOf(low[page/2:])), Capacity: 1}}
	if result := ioctl32(uintptr(fd), sys.IoctlWindows, addressOf(low)); result != 0 || args.Array.Count != 1 || *window != (sys.Window{Length: block}) {
		t.Errorf("WINDOWS gives %d, %+v and %+v", result, *args, *window)
	}
}

func TestNumaPinNamesItsOwnGPU(t *testing.T) {
	rigtest.Need(t, "numa")
	d := openDevice(t)
	address := uint64(standin.AllocOn(t, 1, block))
	wantErrno(t, "the second GPU's memory as the first's", d.tryPin(address, block), unix.EPROTO)
	fd, err := sys.Pin(d.fd, parsePCI(t, devicesOfClass(t, "0500")[1]), address, block)
	check(t, err)
	d.adopt(fd).wantWindows(0, sys.Window{Length: block})
}
