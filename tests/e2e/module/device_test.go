//go:build e2e

// Package module tests the kernel module through its raw ioctls.
package module

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

const (
	page  = 4096
	chunk = sys.PinAlign
	block = sys.BlockSize

	patience = time.Minute
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantErrno(t testing.TB, what string, err error, want unix.Errno) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %s", what, err, unix.ErrnoName(want))
	}
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out waiting until ", what)
		}
	}
}

// Keeps onOwnThread off the main thread, which cannot end.
func init() { runtime.LockOSThread() }

// onOwnThread runs f on a thread that ends with it, and whose credentials it may therefore change.
func onOwnThread(f func()) {
	var done sync.WaitGroup
	done.Go(func() {
		runtime.LockOSThread()
		f()
	})
	done.Wait()
}

func becomeUser(t testing.TB, uid uintptr) {
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, uid, uid, uid); errno != 0 {
		t.Fatal(errno)
	}
}

// asUser runs f with the given user ID, and so with no capabilities.
func asUser(t testing.TB, uid uintptr, f func()) {
	onOwnThread(func() {
		becomeUser(t, uid)
		f()
	})
}

// A device is an open /dev/peerlane.
type device struct {
	t  testing.TB
	fd int
}

// openDevice also ends the test with a check that every pin drains and nothing is left of it.
func openDevice(t testing.TB) device {
	t.Helper()
	rigtest.Need(t)
	fd, err := unix.Open(sys.DevicePath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	check(t, err)
	d := device{t, fd}
	d.awaitPins(0)
	t.Cleanup(func() {
		defer unix.Close(fd)
		d.awaitPins(0)
		d.wantNothingPinned()
	})
	return d
}

func (d device) info() sys.Info {
	d.t.Helper()
	info, err := sys.ModuleInfo(d.fd)
	check(d.t, err)
	return info
}

func (d device) list() []sys.PinInfo {
	d.t.Helper()
	pins, err := sys.List(d.fd)
	check(d.t, err)
	return pins
}

func (d device) awaitPins(count int) {
	d.t.Helper()
	eventually(d.t, "pins have drained", func() bool { return len(d.list()) == count })
}

func (d device) wantNothingPinned() {
	d.t.Helper()
	if pins, used, held := d.list(), d.info().Used, standin.Pins(d.t); len(pins) != 0 || used != 0 || held != 0 {
		d.t.Errorf("left behind: pins %+v, %d bytes of quota, %d pins in the provider", pins, used, held)
	}
}

// tryPin returns PIN's error, and closes the pin if there is none.
func (d device) tryPin(address, length uint64) error {
	fd, err := sys.Pin(d.fd, gpuAddress(d.t), address, length)
	if err == nil {
		unix.Close(fd)
	}
	return err
}

// A pin is closed when the test ends, if not before.
type pin struct {
	*os.File
	t  testing.TB
	fd int
}

func (d device) pin(address, length uint64) pin {
	d.t.Helper()
	fd, err := sys.Pin(d.fd, gpuAddress(d.t), address, length)
	check(d.t, err)
	return d.adopt(fd)
}

func (d device) adopt(fd int) pin {
	p := pin{os.NewFile(uintptr(fd), "pin"), d.t, fd}
	d.t.Cleanup(func() { p.Close() })
	return p
}

// pinNew allocates and pins memory.
func (d device) pinNew(length uint64) (memory, pin) {
	d.t.Helper()
	m := allocate(d.t, length)
	return m, d.pin(m.address, length)
}

func (p pin) windows() ([]sys.Window, uint32) {
	p.t.Helper()
	windows, gaps, err := sys.Windows(p.fd)
	check(p.t, err)
	return windows, gaps
}

func (p pin) mmap(offset, length uint64) []byte {
	p.t.Helper()
	window, err := unix.Mmap(p.fd, int64(offset), int(length), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	check(p.t, err)
	// A test may have unmapped it already, which unix.Munmap notices.
	p.t.Cleanup(func() { _ = unix.Munmap(window) })
	return window
}

func setQuota(t testing.TB, mib string) {
	t.Helper()
	const path = "/sys/module/peerlane/parameters/quota_mib"
	old, err := os.ReadFile(path)
	check(t, err)
	check(t, os.WriteFile(path, []byte(mib), 0))
	t.Cleanup(func() { check(t, os.WriteFile(path, old, 0)) })
}
