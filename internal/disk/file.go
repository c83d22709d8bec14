package disk

import (
	"cmp"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/internal/sys"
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
	adopted                        bool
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

// unit is what direct I/O needs offsets and lengths to be multiples of.
func (f *File) unit() int64 { return max(f.limits.OffsetAlign, f.limits.MemoryAlign) }

// readAlign is what the addresses of direct reads into a buffer must be multiples of. Where a
// fork could take a page from under the drive, no other store may share a page with a read.
func (f *File) readAlign(b *memory.Buffer) int64 {
	if b.Inherited && f.main.Align > 1 && (!sys.DirectIOPins || f.Volume.FileSystem == "nfs") {
		return max(f.limits.MemoryAlign, int64(os.Getpagesize()))
	}
	return f.limits.MemoryAlign
}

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
// Close may have returned long ago, and it may be locking the descriptor that was adopted.
func (f *File) drop(late bool) (err error) {
	if f.refs.Drop() {
		f.cache.pages.Close()
		for _, d := range f.descriptors {
			err = cmp.Or(err, d.release(late && f.adopted))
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
