package sys

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

// Open is [os.OpenFile] without the os.File, which costs more than the call.
func Open(path string, flags int, perm fs.FileMode) (fd int, err error) {
	mode := uint32(perm.Perm())
	for i, bit := range [...]fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if perm&bit != 0 {
			mode |= unix.S_ISVTX << i
		}
	}
	for err = unix.EINTR; err == unix.EINTR; {
		fd, err = unix.Open(path, flags|unix.O_CLOEXEC, mode)
	}
	return fd, err
}
