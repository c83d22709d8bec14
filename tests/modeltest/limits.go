package modeltest

import (
	"errors"
	"os"
	"os/user"
	"runtime"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/uring"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// impose puts the whole process under the limits, for good.
func (l Limits) impose() error {
	switch l {
	case LowMemlock:
		err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: 64 << 10})
		// On real hardware, the directories and the GPU may be open to no other user.
		if err != nil || os.Getuid() != 0 || os.Getenv("PEERLANE_TEST_DIRS") != "" {
			return err
		}
		return leaveRoot()
	case NoUring:
		return refuseUring()
	}
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}
	err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)
	if err == unix.EPERM && !rigtest.InRig() && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil {
		limit.Cur = limit.Max
		err = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)
	}
	return err
}

// leaveRoot becomes the rig's tester or, elsewhere, nobody, in the group that may use the module.
func leaveRoot() error {
	id := 65534
	if rigtest.InRig() {
		tester, err := user.Lookup("tester")
		if err != nil {
			return err
		}
		id, _ = strconv.Atoi(tester.Uid)
	}
	var groups []int
	if device := (unix.Stat_t{}); unix.Stat("/dev/peerlane", &device) == nil {
		groups = append(groups, int(device.Gid))
	}
	// The change of user would otherwise hide much of /proc/self, which an ordinary program sees.
	return errors.Join(syscall.Setgroups(groups), syscall.Setgid(id), syscall.Setuid(id), unix.Prctl(unix.PR_SET_DUMPABLE, 1, 0, 0, 0))
}

func refuseUring() error {
	runtime.LockOSThread() // the filter needs the promise of the same thread
	defer runtime.UnlockOSThread()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_IO_URING_SETUP, Jt: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return os.NewSyscallError("prctl", err)
	}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	if uring.Probe() == nil {
		return errors.New("io_uring still works")
	}
	return nil
}
