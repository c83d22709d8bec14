package report

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// files is a tree that holds sys/ and proc/. Names are relative to its top.
type files interface {
	open(name string) (file, error)
	// link returns a symbolic link's target, or "".
	link(name string) string
	list(dir string) []string
}

type file interface {
	io.ReaderAt
	io.Closer
}

// maxAttribute holds any file of sysfs, and the first processor in /proc/cpuinfo.
const maxAttribute = 4096

// text returns the start of a file, or "".
func text(tree files, name string) string {
	f, err := tree.open(name)
	if err != nil {
		return ""
	}
	defer f.Close()
	var buffer [maxAttribute]byte
	n, _ := f.ReadAt(buffer[:], 0)
	// tar pads a sysfs file to the size that it claims.
	content, _, _ := bytes.Cut(buffer[:n], []byte{0})
	return string(bytes.TrimSpace(content))
}

// A directory is the running system, or a copy of one.
type directory struct {
	root string
	live bool
	// jail keeps a copy's absolute links from leading to this machine's files.
	jail *os.Root
}

func (d directory) openFile(name string, flags int) (*os.File, error) {
	// Without O_NONBLOCK a FIFO in a copied tree would hang the open.
	flags |= os.O_RDONLY | unix.O_NONBLOCK
	if d.jail != nil {
		return d.jail.OpenFile(name, flags, 0)
	}
	path := filepath.Join(d.root, name)
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func (d directory) open(name string) (file, error) { return d.openFile(name, 0) }

func (d directory) link(name string) string {
	if d.jail != nil {
		target, _ := d.jail.Readlink(name)
		return target
	}
	target, _ := os.Readlink(filepath.Join(d.root, name))
	return target
}

func (d directory) list(dir string) []string {
	f, err := d.openFile(dir, unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	defer f.Close()
	names, _ := f.Readdirnames(0)
	return names
}
