package main

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
)

// socket is a duplicate of the caller's.
type socket struct {
	net.Conn
	raw syscall.RawConn
}

func adoptSocket(fd int) (*socket, error) {
	kind, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	if err == nil {
		_, err = unix.Getpeername(fd)
	}
	if err == nil && kind != unix.SOCK_STREAM {
		err = unix.EPROTOTYPE
	}
	if err != nil {
		return nil, fmt.Errorf("%w: descriptor %d is not a connected stream socket: %v", peerlane.ErrInvalid, fd, err)
	}
	f, err := duplicate(fd, "socket")
	if err != nil {
		return nil, err
	}
	defer f.Close()
	stream, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	raw, err := stream.(syscall.Conn).SyscallConn()
	if err != nil {
		stream.Close()
		return nil, err
	}
	return &socket{stream, raw}, nil
}

// Write raises no SIGPIPE, which on a thread of the host's would end the process.
func (s *socket) Write(data []byte) (written int, err error) {
	waiting := s.raw.Write(func(fd uintptr) bool {
		for written < len(data) {
			switch n, failure := unix.SendmsgN(int(fd), data[written:], nil, nil, unix.MSG_NOSIGNAL); failure {
			case nil:
				written += n
			case unix.EINTR:
			case unix.EAGAIN:
				return false
			default:
				err = os.NewSyscallError("sendmsg", failure)
				return true
			}
		}
		return true
	})
	return written, cmp.Or(err, waiting)
}

// Close shows the peer the end even if the caller has kept its own descriptor.
func (s *socket) Close() error {
	_ = s.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
	return s.Conn.Close()
}

// duplicate is needed because an os.File always ends by closing its descriptor,
// and so cannot have the caller's.
func duplicate(fd int, name string) (*os.File, error) {
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return os.NewFile(uintptr(own), name), nil
}
