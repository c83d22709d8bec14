//go:build e2e

package module

import (
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/userfaultfd.h. Each ioctl takes a few 64-bit words.
const (
	uffdAPI, uffdUserModeOnly, uffdFeatureAsync = 0xAA, 1, 1 << 15
	uffdRegisterModeWP, uffdProtect             = 2, 1

	uffdioAPI, uffdioRegister, uffdioWriteProtect = 0xC018AA3F, 0xC020AA00, 0xC018AA06
)

// A marker in an entry keeps a page from being inserted. A system call that
// retried that fault for ever could not be killed, and its pins would never end.
func TestWriteProtectMarkerEndsFault(t *testing.T) {
	d := openDevice(t)
	m, p := d.pinNew(block)
	window := p.mmap(0, block)
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|uffdUserModeOnly, 0, 0)
	if errno != 0 {
		t.Fatal(errno)
	}
	defer unix.Close(int(fd))
	ioctl := func(request uintptr, words ...uint64) unix.Errno {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, request, uintptr(unsafe.Pointer(&words[0])))
		return errno
	}
	start := uint64(addressOf(window))
	if errno = ioctl(uffdioAPI, uffdAPI, uffdFeatureAsync, 0); errno == 0 {
		errno = ioctl(uffdioRegister, start, page, uffdRegisterModeWP, 0)
	}
	if errno == 0 {
		errno = ioctl(uffdioWriteProtect, start, page, uffdProtect)
	}
	check(t, unix.Madvise(window, unix.MADV_DONTNEED))
	if errno == 0 {
		wantErrno(t, "a marked page", touch(window), unix.EFAULT)
	} else {
		// Linux 6.1 lacks the feature, and kernels since mid-2026 deny it to windows.
		wantErrno(t, "write protection", errno, unix.EINVAL)
		check(t, touch(window))
	}
	m.wantBytes(page, readFromDrive(t, window[page:]))
}
