//go:build e2e

package module

import (
	"fmt"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/standin"
)

func TestProviderNonsenseIsRefused(t *testing.T) {
	d := openDevice(t)
	m := allocate(t, 2*block)
	balanced := d.audit()
	for _, nonsense := range []string{
		"outside", "ram", "registers", "top", "unaligned", "duplicates",
		"too_few", "too_many", "hole", "no_pages", "no_table", "page_size", "version", "coherent",
	} {
		standin.Set(t, standin.Nonsense, nonsense)
		wantErrno(t, nonsense, d.tryPin(m.address, 2*block), unix.EPROTO)
		d.wantNothingPinned()
		balanced(nonsense)
	}
	// No failure has left a claim on the BAR.
	standin.Set(t, standin.Nonsense, "none")
	d.pin(m.address, 2*block)
}

func TestProviderErrorsAreTranslated(t *testing.T) {
	const notSupported = 524 // the kernel's ENOTSUPP, which must not reach a program
	d := openDevice(t)
	m := allocate(t, block)
	balanced := d.audit()
	for theirs, want := range map[unix.Errno]unix.Errno{
		unix.EINVAL: unix.EFAULT, unix.ENOMEM: unix.ENOSPC, notSupported: unix.ENXIO,
		unix.EIO: unix.EIO, unix.EBUSY: unix.EIO, unix.ENODEV: unix.EIO,
	} {
		standin.Set(t, standin.PinErrno, int(theirs))
		wantErrno(t, fmt.Sprint("provider's ", theirs), d.tryPin(m.address, block), want)
		d.wantNothingPinned()
	}
	balanced("the provider's errors")
}

func TestBothPageTableVersions(t *testing.T) {
	d := openDevice(t)
	for _, version := range []string{"1.2", "2.0"} {
		standin.Set(t, standin.TableVersion, version)
		_, p := d.pinNew(block)
		p.wantWindows(0, sys.Window{Length: block})
	}
}

func TestRacingPinsHaveOneWinner(t *testing.T) {
	d := openDevice(t)
	m, gpu := allocate(t, 2*block), gpuAddress(t)
	var fds [4]int
	var errs [4]error
	var racers sync.WaitGroup
	for i := range fds {
		racers.Go(func() { fds[i], errs[i] = sys.Pin(d.fd, gpu, m.address, 2*block) })
	}
	racers.Wait()
	winners := 0
	for i, err := range errs {
		if err == nil {
			winners++
			check(t, unix.Close(fds[i]))
		} else {
			wantErrno(t, "a loser", err, unix.EBUSY)
		}
	}
	if winners != 1 {
		t.Errorf("%d winners", winners)
	}
}
