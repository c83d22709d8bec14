package model

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/nvme"
)

// file is the file under test.
type file struct {
	*peerlane.File
	mirror
	volume *nvme.Volume
	// A draft has neither a plain descriptor nor a neighbour. It is spoiled by a cancelled write.
	draft, spoiled bool
	plain          *os.File
	neighbour      *neighbour
}

func (f *file) close() (err error) {
	if f == nil {
		return nil
	}
	err = f.neighbour.close()
	if f.File != nil {
		err = errors.Join(err, f.Close())
	}
	if f.plain != nil {
		err = errors.Join(err, f.plain.Close())
	}
	f.File, f.plain, f.neighbour = nil, nil, nil
	return err
}

// realSize asks peerlane and, where it can, the kernel.
func (f *file) realSize() (int64, error) {
	size, err := f.Size()
	if err != nil || f.plain == nil {
		return size, err
	}
	info, err := f.plain.Stat()
	if err == nil && info.Size() != size {
		err = fmt.Errorf("the file has %d bytes, and File.Size says %d", info.Size(), size)
	}
	return size, err
}

// compareWhole compares the file through the page cache, and again from the medium.
func (f *file) compareWhole() error {
	if size, err := f.realSize(); err != nil {
		return err
	} else if size != f.size() {
		return fmt.Errorf("the file has %d bytes, not %d", size, f.size())
	}
	if err := f.compare(span{0, f.size()}); err != nil {
		return err
	}
	if err := f.Sync(); err != nil || f.plain == nil {
		return err
	}
	return compareMedium(f.plain, f.want)
}

// compareMedium leaves the page cache as it is. It passes a file that has no direct I/O.
func compareMedium(plain *os.File, want []byte) error {
	direct, err := os.OpenFile(fmt.Sprintf("/proc/self/fd/%d", plain.Fd()), os.O_RDONLY|unix.O_DIRECT, 0)
	if errors.Is(err, unix.EINVAL) {
		return nil
	} else if err != nil {
		return err
	}
	defer direct.Close()
	aligned, err := unix.Mmap(-1, 0, piece, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer unix.Munmap(aligned)
	medium := mirror{name: "the file on the medium", real: directReader{direct}, want: want, got: aligned}
	return medium.compare(span{0, medium.size()})
}

// directReader reads whole pieces, which the end of the file may cut short.
type directReader struct{ *os.File }

func (r directReader) ReadAt(p []byte, at int64) (int, error) {
	n, err := unix.Pread(int(r.Fd()), p[:piece], at)
	for err == unix.EINTR {
		n, err = unix.Pread(int(r.Fd()), p[:piece], at)
	}
	if err == nil && n < len(p) {
		err = io.ErrUnexpectedEOF
	}
	return min(max(n, 0), len(p)), err
}

// witness reads a draft, which only peerlane can.
type witness struct{ *model }

func (w witness) ReadAt(p []byte, at int64) (n int, err error) {
	for n < len(p) && err == nil {
		part := p[n:min(int64(len(p)), int64(n)+w.Witness.Size())]
		q := peerlane.Request{File: w.file.File, FileOffset: at + int64(n), Buffer: w.Witness, Length: int64(len(part)), BypassCache: true}
		if _, err = w.Manager.Read(context.Background(), q); err == nil {
			_, err = w.Witness.ReadAt(part, 0)
			n += len(part)
		}
	}
	return n, err
}
