//go:build e2e

package module

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

const childVariable = "PEERLANE_TEST_CHILD"

// A line is one end of the socket between a test and its child. It carries JSON and descriptors.
type line struct {
	t  testing.TB
	fd int
}

// inChild reports whether startChild has started this process.
func inChild(t testing.TB) (parent line, ok bool) { return line{t, 3}, os.Getenv(childVariable) != "" }

func (l line) send(message any, fds ...int) {
	l.t.Helper()
	text, err := json.Marshal(message)
	check(l.t, err)
	check(l.t, unix.Sendmsg(l.fd, text, unix.UnixRights(fds...), nil, unix.MSG_NOSIGNAL))
}

// receive returns the descriptor that came with the message, if one did.
func (l line) receive(message any) (fd int) {
	l.t.Helper()
	text, control := make([]byte, page), make([]byte, unix.CmsgSpace(4))
	n, controlBytes, _, _, err := unix.Recvmsg(l.fd, text, control, unix.MSG_CMSG_CLOEXEC)
	check(l.t, err)
	if n == 0 {
		l.t.Fatal("the other process has ended")
	}
	check(l.t, json.Unmarshal(text[:n], message))
	if controlBytes == 0 {
		return -1
	}
	headers, err := unix.ParseSocketControlMessage(control[:controlBytes])
	check(l.t, err)
	fds, err := unix.ParseUnixRights(&headers[0])
	check(l.t, err)
	return fds[0]
}

// A child is this program again, running only the test that started it.
type child struct {
	line
	*exec.Cmd
	// kill may find the child dead already.
	kill func()
}

func startChild(t testing.TB, attributes *syscall.SysProcAttr) child {
	t.Helper()
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	theirs := os.NewFile(uintptr(ends[1]), "line")
	defer theirs.Close()
	var output bytes.Buffer
	c := child{line: line{t, ends[0]}, Cmd: exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")}
	c.Env, c.SysProcAttr = append(os.Environ(), childVariable+"=1"), attributes
	c.ExtraFiles, c.Stdout, c.Stderr = []*os.File{theirs}, &output, &output
	check(t, c.Start())
	c.kill = sync.OnceFunc(func() {
		_ = c.Process.Kill()
		_ = c.Wait()
		unix.Close(c.fd)
	})
	t.Cleanup(func() {
		c.kill()
		if t.Failed() {
			t.Logf("the child: %v\n%s", c.ProcessState, &output)
		}
	})
	return c
}

// forkAndWait forks. The child closes a descriptor, and then waits to be killed.
//
//go:nosplit
//go:norace
func forkAndWait(unwanted uintptr) (uintptr, syscall.Errno) {
	pid, _, errno := syscall.RawSyscall6(unix.SYS_FORK, 0, 0, 0, 0, 0, 0)
	if errno != 0 || pid != 0 {
		return pid, errno
	}
	syscall.RawSyscall6(unix.SYS_CLOSE, unwanted, 0, 0, 0, 0, 0)
	for {
		syscall.RawSyscall6(unix.SYS_PAUSE, 0, 0, 0, 0, 0, 0)
	}
}

// fork leaves a copy of this process, less one descriptor or -1, until kill is called.
func fork(t testing.TB, unwanted int) (pid int, kill func()) {
	t.Helper()
	id, errno := forkAndWait(uintptr(unwanted))
	if errno != 0 {
		t.Fatal(errno)
	}
	process, err := os.FindProcess(int(id))
	check(t, err)
	kill = func() {
		if process.Kill() == nil {
			_, _ = process.Wait()
		}
	}
	t.Cleanup(kill)
	return int(id), kill
}
