package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/nvme"
)

// Open opens a file as [os.OpenFile] does.
func (e *Engine) Open(path string, flag int, perm fs.FileMode) (*File, error) {
	return e.newFile(path, func(f *File) error {
		fd, flags, err := openPath(path, flag, perm)
		if err != nil {
			return err
		}
		first := f.hold(newDescriptor(fd, nil))
		first.flags = flag & lastingFlags
		return f.openOn(first, flags)
	})
}

// openPath returns a descriptor, and the flags that it may have.
func openPath(path string, flag int, perm fs.FileMode) (fd, flags int, err error) {
	if fd = reopenKept(path, flag); fd >= 0 {
		return fd, flag, nil
	}
	// Opening a pipe would wait for its other end, only to be refused then.
	fd, err = sys.Open(path, flag|unix.O_NONBLOCK, perm)
	if err == unix.EWOULDBLOCK {
		fd, err = sys.Open(path, flag, perm) // somebody has a lease to give up
	}
	if err == unix.ENXIO && isPipe(path) {
		err = errNotAFile
	}
	return fd, flag | unix.O_NONBLOCK, err
}

var errNotAFile = fmt.Errorf("%w: not a regular file or block device", fs.ErrInvalid)

func isPipe(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode()&fs.ModeNamedPipe != 0
}

// Adopt makes a File for what a descriptor refers to. That stays the caller's.
func (e *Engine) Adopt(fd int, name string) (*File, error) {
	return e.newFile(name, func(f *File) error {
		f.adopted = true
		stat, flags, err := describe(fd)
		if err != nil {
			return err
		}
		first, err := borrow(fd, &stat, flags&^unix.O_DIRECT, false)
		// A duplicate keeps a block device's O_EXCL in force. It also serves, as it
		// is, where the file cannot be opened again, as when another user opened it.
		if f.hold(first); err != nil || stat.Mode&unix.S_IFMT == unix.S_IFBLK {
			duplicate, err := borrow(fd, &stat, flags, true)
			if err != nil {
				return err
			}
			first = cmp.Or(first, f.hold(duplicate))
		}
		err = f.openOn(first, first.flags)
		f.cache.usable = f.cache.usable && flags&unix.O_DIRECT == 0
		return err
	})
}

func (e *Engine) newFile(name string, open func(*File) error) (*File, error) {
	f := &File{Name: name, engine: e, serial: e.serials.Add(1), deviceSize: -1}
	err := open(f)
	if err == nil {
		f.shelf = e.shelfFor(f.Volume.Device)
		err = e.files.Add(f)
	}
	if err != nil {
		_ = f.drop(false)
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return f, nil
}

func (f *File) hold(d *descriptor) *descriptor {
	if d != nil {
		f.descriptors = append(f.descriptors, d)
	}
	return d
}

// examine refuses a descriptor that no transfer could use.
func examine(fd, flags int) (stat unix.Statx_t, err error) {
	err = unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_TYPE|unix.STATX_INO|unix.STATX_SIZE|unix.STATX_DIOALIGN, &stat)
	switch kind := stat.Mode & unix.S_IFMT; {
	case err != nil:
	case kind == unix.S_IFDIR:
		err = unix.EISDIR
	case kind != unix.S_IFREG && kind != unix.S_IFBLK:
		err = errNotAFile
	case flags&unix.O_PATH != 0:
		err = unix.EBADF
	}
	return stat, err
}

// describe is examine for a descriptor whose flags are not known.
func describe(fd int) (stat unix.Statx_t, flags int, err error) {
	if flags, err = unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0); err == nil {
		stat, err = examine(fd, flags)
	}
	return stat, flags, err
}

// openOn learns the file from its first descriptor, which has those flags, and gets the others.
func (f *File) openOn(first *descriptor, flags int) error {
	stat, err := examine(first.FD, flags)
	if first.inode = inodeIn(&stat); err != nil {
		return err
	}
	f.readable, f.writable = flags&unix.O_ACCMODE != unix.O_WRONLY, flags&unix.O_ACCMODE != unix.O_RDONLY
	f.appendOnly = flags&unix.O_APPEND != 0
	if f.Volume, err = nvme.InspectFD(first.FD, &stat); err != nil {
		return err
	}
	if f.Volume.Obstacle != nil {
		f.obstacle = &route.Reason{Code: route.CodeStorage, Text: f.Volume.Obstacle.Text}
	}
	for _, drive := range f.Volume.Drives {
		for _, c := range drive.Controllers {
			if c.Software && f.remark == nil {
				f.remark = route.SoftwareRDMA(c.NIC)
			}
		}
	}
	if stat.Mode&unix.S_IFMT == unix.S_IFBLK {
		size, err := unix.IoctlGetInt(first.FD, unix.BLKGETSIZE64)
		if err != nil {
			return err
		}
		f.deviceSize = int64(size)
	} else if f.readable && f.Volume.Name == "" && !knowsItsLength(first.FD, f.Volume.FileSystem, int64(stat.Size)) {
		return fmt.Errorf("%w: its file system (%s) does not report its length; copy it to an ordinary file first", fs.ErrInvalid, f.Volume.FileSystem)
	}

	direct, err := f.chooseDescriptors(first, &stat, flags)
	if !direct && f.obstacle == nil {
		f.obstacle = route.Reasonf(route.CodeStorage, "%s cannot be opened for direct I/O: %v", f.Name, err)
	}
	f.setLimits(direct)
	f.setCache(flags, int64(stat.Size))
	f.readsBlock = len(f.Volume.Drives) == 0 && !inMemory(f.Volume) && (!direct || f.Volume.FileSystem != "nfs" && f.Volume.FileSystem != "overlay")
	return nil
}

// firstHole looks only once, because that walks the file's extents.
func (f *File) firstHole() int64 {
	if f.hole.Load() == 0 {
		first := int64(math.MaxInt64 - 1)
		if state, err := f.state(); err == nil && f.deviceSize < 0 && !f.main.shared {
			if hole, err := unix.Seek(f.main.FD, 0, unix.SEEK_HOLE); err == nil && hole < state.size {
				first = hole
			}
		}
		f.hole.Store(first + 1)
	}
	return f.hole.Load() - 1
}

// knowsItsLength finds out the files that the kernel or a FUSE server makes up as
// they are read. Those say that they are empty, or in sysfs a page long.
func knowsItsLength(fd int, fileSystem string, size int64) bool {
	switch {
	case size > 0 && fileSystem != "sysfs":
		return true
	case fileSystem == "proc":
		return false // reading some of them waits, or takes the bytes away
	}
	var probe [2]byte
	n, err := unix.Pread(fd, probe[:], max(size-1, 0))
	var now unix.Stat_t
	return err != unix.ESPIPE && (err != nil || int64(n) == min(size, 1) || unix.Fstat(fd, &now) == nil && now.Size != size)
}

// chooseDescriptors sets main and cached, and says whether main has O_DIRECT, or else why not.
func (f *File) chooseDescriptors(first *descriptor, stat *unix.Statx_t, flags int) (direct bool, err error) {
	v := f.Volume
	wanted := v.OffsetAlign > 0 || !v.AlignKnown && v.FileSystem != "tmpfs"
	direct = flags&unix.O_DIRECT != 0
	if f.main = first; !direct {
		f.cached = first
	}
	if flags&unix.O_NONBLOCK != 0 && !first.shared {
		flags &^= unix.O_NONBLOCK
		// The usual case sets both flags in one call.
		if !f.writable && !direct && wanted && setFlags(first.FD, flags|unix.O_DIRECT) == nil {
			f.cached = nil
			return true, nil
		}
		_ = setFlags(first.FD, flags)
	}
	switch {
	case first.shared || direct == wanted && (!direct || !f.writable):
		return direct, errors.New("it cannot be opened again")
	case !f.writable:
		// One descriptor is enough.
		if err = setFlags(first.FD, flags^unix.O_DIRECT); err == nil {
			if direct, f.cached = !direct, nil; !direct {
				f.cached = first
			}
		}
		return direct, err
	}
	second, err := borrow(first.FD, stat, flags^unix.O_DIRECT, false)
	if err != nil {
		return direct, err
	}
	if f.hold(second); direct {
		f.cached = second
	}
	if f.main = f.cached; wanted && direct {
		f.main = first
	} else if wanted {
		f.main = second
	}
	return wanted, nil
}

func setFlags(fd, flags int) error {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, flags)
	return err
}

func (f *File) setLimits(direct bool) {
	v := f.Volume
	// Whole commands and whole stripes, so that no chunk ends in a short one.
	step := max(v.MaxTransfer, v.Stripe, 1)
	f.limits = dmaplan.Limits{
		OffsetAlign: 1, MemoryAlign: 1, MaxVectors: maxVectors, MaxBounce: minChunk,
		MaxRequest: min((minChunk+step-1)/step*step, bytesPerDrive),
	}
	if direct {
		f.limits.OffsetAlign, f.limits.MemoryAlign = cmp.Or(v.OffsetAlign, guessedAlign), cmp.Or(v.MemoryAlign, guessedAlign)
		f.main.Align = f.limits.OffsetAlign
		f.block = max(f.limits.OffsetAlign, f.limits.MemoryAlign, int64(os.Getpagesize()))
		if f.cachesByBlock() {
			f.block = max(f.block, v.BlockSize)
		}
	}
}
