//go:build e2e

package module

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/rigtest"
)

func unload() error { return unix.DeleteModule("peerlane", unix.O_NONBLOCK) }

func TestPinHoldsBothModules(t *testing.T) {
	rigtest.Need(t)
	var node unix.Stat_t
	check(t, unix.Stat(sys.DevicePath, &node))
	fd, err := unix.Open(sys.DevicePath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	check(t, err)
	d, m := device{t, fd}, allocate(t, block)
	d.awaitPins(0)
	// This process holds the driver too, through libcuda, so its count must tell.
	driverUsers := func() string { return readText(t, "/sys/module/nvidia/refcnt") }
	unpinned := driverUsers()
	wantHeld := func(state string) {
		t.Helper()
		wantErrno(t, state, unload(), unix.EWOULDBLOCK)
		if driverUsers() == unpinned {
			t.Errorf("a %s pin does not hold NVIDIA's driver", state)
		}
	}
	p := d.pin(m.address, block)
	window := p.mmap(0, block)
	release, drive := holdInPipe(t, window), rigtest.SlowSpare(t)
	check(t, unix.Close(fd))

	wantHeld("live")
	readInBackground(t, drive, window, 8, sys.UringOpRead)
	check(t, p.Close())
	check(t, unix.Munmap(window))
	wantHeld("draining")

	release()
	heldByReads := false
	eventually(t, "peerlane unloads", func() bool {
		err, users := unload(), driverUsers()
		if reading(t, drive) {
			if heldByReads = true; err != unix.EWOULDBLOCK || users == unpinned {
				t.Fatalf("with reads in flight, unloading gave %v, and NVIDIA's driver has %s users", err, users)
			}
		}
		return err == nil
	})
	if !heldByReads {
		t.Error("no read outlives the pipe, so this test shows nothing of them")
	}
	if users := driverUsers(); users != unpinned {
		t.Errorf("NVIDIA's driver had %s users, and now has %s", unpinned, users)
	}
	rigtest.Run(t, "modprobe", "peerlane")
	check(t, unix.Chown(sys.DevicePath, int(node.Uid), int(node.Gid)))
	openDevice(t).pinNew(block)
}
