package route

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/nvme"
)

const (
	// minRequest is the least that a large transfer is cut into.
	minRequest = 1 << 20
	maxVectors = 256
	// guessedAlign serves file systems that take O_DIRECT but report no alignment.
	guessedAlign = 4096
)

// File is a regular file or block device, with descriptors of its own.
type File struct {
	Name   string
	Volume *nvme.Volume

	refs
	router             *Router
	serial             uint64
	shelf              *shelf
	readable, writable bool
	inode              uint64
	deviceSize         int64 // -1 for a regular file
	firstHole          int64 // when the file was opened

	// Transfers use main, which is opened with O_DIRECT where that works.
	// cached, opened without, is there for writable files if it could be had.
	main, cached *os.File
	claim        *os.File // keeps a block device's O_EXCL in force
	fd           int      // main's
	shared       bool     // main is a duplicate of the caller's descriptor
	closed       atomic.Bool
	queued       *nvme.File

	readLimits, writeLimits dmaplan.Limits
	obstacle, remark        *Reason
	pairs                   sync.Map // *site → *pair
}

// Adopt makes a File for what f refers to. f stays the caller's.
func (r *Router) Adopt(f *os.File) (*File, error) {
	file := &File{Name: f.Name(), router: r, serial: r.serial.Add(1)}
	file.count.Store(1)
	err := file.open(f)
	if err == nil {
		file.shelf = r.shelfFor(file.Volume.Device)
		err = track(r, r.files, file)
	}
	if err != nil {
		_ = file.release()
		return nil, &fs.PathError{Op: "open", Path: file.Name, Err: err}
	}
	return file, nil
}

func (f *File) open(original *os.File) error {
	var stat unix.Stat_t
	var flags, fd int
	conn, err := original.SyscallConn()
	if err != nil {
		return err
	}
	if failure := conn.Control(func(raw uintptr) { fd, err = unix.FcntlInt(raw, unix.F_DUPFD_CLOEXEC, 0) }); failure != nil || err != nil {
		return cmp.Or(failure, err)
	}
	f.main = os.NewFile(uintptr(fd), f.Name)
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFREG, unix.S_IFBLK:
	case unix.S_IFDIR:
		return unix.EISDIR
	default:
		return fmt.Errorf("%w: not a regular file or block device", ErrInvalid)
	}
	if flags, err = unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0); err != nil {
		return err
	}
	if flags&unix.O_PATH != 0 {
		return unix.EBADF
	}
	f.inode, f.readable, f.writable = stat.Ino, flags&unix.O_ACCMODE != unix.O_WRONLY, flags&unix.O_ACCMODE != unix.O_RDONLY
	if f.Volume, err = nvme.Inspect(f.main); err != nil {
		return err
	}
	if f.Volume.Obstacle != nil {
		f.obstacle = &Reason{Code: CodeStorage, Text: f.Volume.Obstacle.Text}
	}
	f.remark = remarkOn(f.Volume)
	direct, err := f.reopen(flags)
	if err != nil {
		return err
	}
	if f.claim != nil && stat.Mode&unix.S_IFMT != unix.S_IFBLK {
		f.claim.Close()
		f.claim = nil
	}
	f.fd = int(f.main.Fd())
	f.setLimits(direct)
	f.queued = nvme.NewFile(f.fd, f.readLimits.OffsetAlign)
	return f.measure(&stat)
}

// reopen replaces the duplicate in main, which shares its flags and position
// with the caller's descriptor. Where the file cannot be opened again, as when
// the descriptor came from another user, the duplicate serves as it is.
func (f *File) reopen(flags int) (direct bool, err error) {
	path := fmt.Sprintf("/proc/self/fd/%d", f.main.Fd())
	open := func(extra int) (*os.File, error) {
		extra |= flags & (unix.O_SYNC | unix.O_DSYNC)
		// Writing part of a sector peer-to-peer means reading the rest.
		if !f.readable {
			if file, err := os.OpenFile(path, os.O_RDWR|extra, 0); err == nil {
				return file, nil
			}
		}
		return os.OpenFile(path, flags&unix.O_ACCMODE|extra, 0)
	}

	var own *os.File
	v := f.Volume
	if v.OffsetAlign > 0 || !v.AlignKnown && v.FileSystem != "tmpfs" {
		own, err = open(unix.O_DIRECT)
	}
	if direct = own != nil; !direct {
		own, _ = open(0)
	} else if f.writable {
		f.cached, _ = open(0)
	}
	if own != nil {
		f.claim, f.main = f.main, own
	} else if direct = flags&unix.O_DIRECT != 0; flags&unix.O_APPEND != 0 {
		return false, fmt.Errorf("%w: it is open for appending, and cannot be opened again", ErrInvalid)
	}
	if !direct && f.obstacle == nil {
		f.obstacle = reasonf(CodeStorage, "%s cannot be opened for direct I/O: %v", f.Name, errors.Unwrap(err))
	}
	f.shared = own == nil
	return direct, nil
}

func (f *File) setLimits(direct bool) {
	v := f.Volume
	// Whole commands and whole stripes, so that no request ends in a short one.
	step := max(v.MaxTransfer, v.Stripe, 1)
	f.readLimits = dmaplan.Limits{
		OffsetAlign: 1, MemoryAlign: 1, MaxVectors: maxVectors, MaxBounce: maxBounce,
		MaxRequest: min((minRequest+step-1)/step*step, 16*minRequest),
	}
	f.writeLimits = f.readLimits
	if direct {
		f.readLimits.OffsetAlign = cmp.Or(v.OffsetAlign, guessedAlign)
		f.readLimits.MemoryAlign = cmp.Or(v.MemoryAlign, guessedAlign)
		// The ragged ends of a write may pass through the page cache, which
		// writes whole pages back. No page may be shared with a direct write.
		f.writeLimits.OffsetAlign = max(f.readLimits.OffsetAlign, int64(os.Getpagesize()))
		f.writeLimits.MemoryAlign = f.readLimits.MemoryAlign
	}
}

func (f *File) measure(stat *unix.Stat_t) error {
	f.deviceSize, f.firstHole = -1, math.MaxInt64
	if stat.Mode&unix.S_IFMT == unix.S_IFBLK {
		size, err := unix.IoctlGetInt(f.fd, unix.BLKGETSIZE64)
		f.deviceSize = int64(size)
		return err
	}
	if f.obstacle == nil && !f.shared {
		if hole, err := unix.Seek(f.fd, 0, unix.SEEK_HOLE); err == nil && hole < stat.Size {
			f.firstHole = hole
		}
	}
	return nil
}

func (f *File) acquire() error {
	if f.closed.Load() || !f.take() {
		return f.wrap("use", fs.ErrClosed)
	}
	return nil
}

func (f *File) release() (err error) {
	if !f.drop() {
		return nil
	}
	if f.queued != nil {
		f.queued.Release()
	}
	for _, descriptor := range []*os.File{f.main, f.cached, f.claim} {
		if descriptor != nil {
			err = cmp.Or(descriptor.Close(), err)
		}
	}
	return err
}

// wrap names the file in an error, except in io.EOF, which callers compare.
func (f *File) wrap(op string, err error) error {
	if err == nil || err == io.EOF {
		return err
	}
	return &fs.PathError{Op: op, Path: f.Name, Err: f.explain(err)}
}

func (f *File) size() (int64, error) {
	if f.deviceSize >= 0 {
		return f.deviceSize, nil
	}
	var stat unix.Stat_t
	err := unix.Fstat(f.fd, &stat)
	return stat.Size, f.wrap("stat", err)
}

// Size returns the length of the file or device.
func (f *File) Size() (int64, error) {
	if err := f.acquire(); err != nil {
		return 0, err
	}
	defer f.release()
	return f.size()
}

// Sync makes completed writes durable.
func (f *File) Sync() error {
	if err := f.acquire(); err != nil {
		return err
	}
	defer f.release()
	// Each descriptor is told of a failed write-back once, and main may have
	// been told during a proof.
	return f.wrap("sync", unix.Fdatasync(int(cmp.Or(f.cached, f.main).Fd())))
}

// Close releases the file once the transfers that use it have ended.
func (f *File) Close() error {
	if !untrack(f.router, f.router.files, f) {
		return f.wrap("close", fs.ErrClosed)
	}
	f.closed.Store(true)
	return f.release()
}
