//go:build e2e

package load

import (
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/uring"
)

// withoutUring runs f on a thread that, like its children, is refused
// io_uring as in Docker's default profile.
func withoutUring(t *testing.T, f func(*testing.T)) {
	t.Run("WithoutUring", func(t *testing.T) {
		runtime.LockOSThread() // for good, so that the thread ends with the subtest
		filter := []unix.SockFilter{
			{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
			{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_IO_URING_SETUP, Jf: 1},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		}
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
			t.Fatal(errno)
		}
		if uring.Probe() == nil {
			t.Fatal("io_uring still works")
		}
		f(t)
	})
}
