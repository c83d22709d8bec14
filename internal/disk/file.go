package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/nvme"
)

const (
	// minChunk is the least that a large transfer is cut into, and the most that a read bounces.
	minChunk   = 1 << 20
	maxVectors = 256
	// guessedAlign serves file systems that take O_DIRECT but report no alignment.
	guessedAlign = 4096
)

// File is a regular file or block device, with descriptors of its own.
type File struct {
	Name   string
	Volume *nvme.Volume

	engine  *Engine
	serial  uint64
	shelf   *shelf
	refs    lifetime.Refs
	closing lifetime.Once

	// Transfers use main, which has O_DIRECT where that works. A writable file has
	// cached, which lacks it, if that could be had. The two may be the same.
	main, cached                   *descriptor
	descriptors                    []*descriptor // all that are to be closed
	readable, writable, appendOnly bool
	readsBlock                     bool // the file system cannot be trusted to start a read and return

	limits     dmaplan.Limits
	block      int64        // the least that a write can send direct beside cached ones
	deviceSize int64        // -1 for a regular file
	hole       atomic.Int64 // one more than where the first is; 0 until that is known
	cache      pageCache

	obstacle, remark *route.Reason
	paths            sync.Map // *memory.Site → *paths
	claims           claims
	draft            *draft // nil unless it came from Create
}

// Open opens a file as [os.OpenFile] does.
func (e *Engine) Open(path string, flag int, perm fs.FileMode) (*File, error) {
	// Opening a pipe would wait for its other end, only to be refused then.
	opened, err := os.OpenFile(path, flag|unix.O_NONBLOCK, perm)
	if errors.Is(err, unix.EWOULDBLOCK) {
		opened, err = os.OpenFile(path, flag, perm) // somebody has a lease to give up
	}
	if err != nil {
		return nil, err
	}
	return e.newFile(path, func(f *File) error { return f.openOn(f.hold(newDescriptor(opened, opened.Close))) })
}

// Adopt makes a File for what a descriptor refers to. That stays the caller's.
func (e *Engine) Adopt(fd int, name string) (*File, error) {
	return e.newFile(name, func(f *File) error {
		stat, flags, err := examine(fd)
		if err != nil {
			return err
		}
		first, err := borrow(fd, name, &stat, flags&^unix.O_DIRECT, false)
		// A duplicate keeps a block device's O_EXCL in force. It also serves, as it
		// is, where the file cannot be opened again, as when another user opened it.
		if f.hold(first); err != nil || stat.Mode&unix.S_IFMT == unix.S_IFBLK {
			duplicate, err := borrow(fd, name, &stat, flags, true)
			if err != nil {
				return err
			}
			first = cmp.Or(first, f.hold(duplicate))
		}
		err = f.openOn(first)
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
func examine(fd int) (stat unix.Stat_t, flags int, err error) {
	if err = unix.Fstat(fd, &stat); err == nil {
		flags, err = unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	}
	switch kind := stat.Mode & unix.S_IFMT; {
	case err != nil:
	case kind == unix.S_IFDIR:
		err = unix.EISDIR
	case kind != unix.S_IFREG && kind != unix.S_IFBLK:
		err = fmt.Errorf("%w: not a regular file or block device", fs.ErrInvalid)
	case flags&unix.O_PATH != 0:
		err = unix.EBADF
	}
	return stat, flags, err
}

// openOn learns the file from its first descriptor, and gets the others.
func (f *File) openOn(first *descriptor) error {
	stat, flags, err := examine(first.FD)
	if err != nil {
		return err
	}
	if flags&unix.O_NONBLOCK != 0 && !first.shared {
		flags &^= unix.O_NONBLOCK
		if _, err := unix.FcntlInt(uintptr(first.FD), unix.F_SETFL, flags); err != nil {
			return err
		}
	}
	f.readable, f.writable = flags&unix.O_ACCMODE != unix.O_WRONLY, flags&unix.O_ACCMODE != unix.O_RDONLY
	f.appendOnly = flags&unix.O_APPEND != 0
	if f.Volume, err = nvme.Inspect(first.file); err != nil {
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
	} else if f.readable && f.Volume.Name == "" && !knowsItsLength(first.FD, f.Volume.FileSystem, stat.Size) {
		return fmt.Errorf("%w: its file system (%s) does not report its length; copy it to an ordinary file first", fs.ErrInvalid, f.Volume.FileSystem)
	}

	direct, err := f.chooseDescriptors(first, &stat, flags)
	if !direct && f.obstacle == nil {
		f.obstacle = route.Reasonf(route.CodeStorage, "%s cannot be opened for direct I/O: %v", f.Name, err)
	}
	f.setLimits(direct)
	f.setCache(flags, stat.Size)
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
func (f *File) chooseDescriptors(first *descriptor, stat *unix.Stat_t, flags int) (direct bool, err error) {
	v := f.Volume
	wanted := v.OffsetAlign > 0 || !v.AlignKnown && v.FileSystem != "tmpfs"
	direct = flags&unix.O_DIRECT != 0
	if f.main = first; !direct {
		f.cached = first
	}
	switch {
	case first.shared || direct == wanted && (!direct || !f.writable):
		return direct, errors.New("it cannot be opened again")
	case !f.writable:
		// One descriptor is enough.
		if _, err = unix.FcntlInt(uintptr(first.FD), unix.F_SETFL, flags^unix.O_DIRECT); err == nil {
			if direct, f.cached = !direct, nil; !direct {
				f.cached = first
			}
		}
		return direct, err
	}
	second, err := borrow(first.FD, f.Name, stat, flags^unix.O_DIRECT, false)
	if err != nil {
		return direct, err
	}
	// It is closed as the first is: only an adopted file has a caller's locks to spare.
	f.hold(second).borrowed = first.borrowed
	if direct {
		f.cached = second
	}
	if f.main = f.cached; wanted && direct {
		f.main = first
	} else if wanted {
		f.main = second
	}
	return wanted, nil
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

// unit is what direct I/O needs offsets and lengths to be multiples of.
func (f *File) unit() int64 { return max(f.limits.OffsetAlign, f.limits.MemoryAlign) }

// cachesByBlock reports whether the file system's use of the page cache is known.
func (f *File) cachesByBlock() bool {
	return f.Volume.FileSystem == "ext4" || f.Volume.FileSystem == "xfs"
}

// mixes reports whether some writes are direct and some cached.
func (f *File) mixes() bool { return f.cached != nil && f.cached != f.main }

func (f *File) acquire() error {
	if f.closing.Begun() || !f.refs.Take() {
		return f.wrap("use", fs.ErrClosed)
	}
	return nil
}

// release ends what acquire began.
func (f *File) release() { _ = f.drop(true) }

// drop closes the descriptors if nobody else uses them. With late, the caller's
// Close may have returned long ago.
func (f *File) drop(late bool) (err error) {
	if f.refs.Drop() {
		f.cache.pages.Close()
		for _, d := range f.descriptors {
			err = cmp.Or(err, d.release(late))
		}
	}
	return err
}

// fileState changes whenever a file's blocks may have.
type fileState struct{ size, blocks, changed int64 }

func (f *File) state() (fileState, error) {
	if f.deviceSize >= 0 {
		return fileState{size: f.deviceSize}, nil
	}
	var stat unix.Stat_t
	err := unix.Fstat(f.main.FD, &stat)
	return fileState{stat.Size, stat.Blocks, stat.Ctim.Nano()}, f.wrap("stat", err)
}

// Size returns the length of the file or device.
func (f *File) Size() (int64, error) {
	if err := f.acquire(); err != nil {
		return 0, err
	}
	defer f.release()
	state, err := f.state()
	return state.size, err
}

// Sync makes completed writes durable.
func (f *File) Sync() error {
	if err := f.acquire(); err != nil {
		return err
	}
	defer f.release()
	// Each descriptor is told of a failed write-back once, and main may have
	// been told during a proof.
	err := f.wrap("sync", unix.Fdatasync(cmp.Or(f.cached, f.main).FD))
	f.draft.spoil(err)
	return err
}

// Close releases the file once the transfers that use it have ended.
func (f *File) Close() error {
	return f.wrap("close", f.closing.Close(func() error {
		defer f.engine.files.Remove(f)
		return f.drop(false)
	}))
}
