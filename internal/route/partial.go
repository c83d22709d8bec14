package route

import (
	"context"
	"io"
	"math"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/nvme"
)

// A drive writes whole sectors, so the ragged end of a write must carry its
// neighbours along. Where host memory is allowed, the page cache does that.
// Peer-to-peer, the sector is read into the relay pool, patched and written
// back, and at the end of the file the padding is then cut off again.
//
// Both happen under the file's edge lock. So does every extension of the file,
// before the write that needs it starts. Hence no write is under way beyond
// the size that is seen under the lock, and cutting back to it loses nothing.

// edgeLocks keep out this process's other writers, by inode.
var edgeLocks [251]sync.Mutex

// edgeByte is locked to keep out other processes. No file reaches it.
const edgeByte = math.MaxInt64 - 2

func (f *File) lockEdges(ctx context.Context) error {
	mutex := &edgeLocks[(f.inode+f.Volume.Device)%uint64(len(edgeLocks))]
	mutex.Lock()
	for {
		lock := unix.Flock_t{Type: unix.F_WRLCK, Start: edgeByte, Len: 1}
		if err := unix.FcntlFlock(uintptr(f.fd), unix.F_OFD_SETLK, &lock); err != unix.EAGAIN && err != unix.EACCES {
			return nil
		}
		// A program that has locked the whole file orders its writers itself,
		// and may well be our caller.
		if unix.FcntlFlock(uintptr(f.fd), unix.F_OFD_GETLK, &lock) != nil || lock.Type != unix.F_UNLCK && lock.Start != edgeByte {
			return nil
		}
		if err := ctx.Err(); err != nil {
			mutex.Unlock()
			return err
		}
		time.Sleep(100 * time.Microsecond)
	}
}

func (f *File) unlockEdges() {
	_ = unix.FcntlFlock(uintptr(f.fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK, Start: edgeByte, Len: 1})
	edgeLocks[(f.inode+f.Volume.Device)%uint64(len(edgeLocks))].Unlock()
}

// extend makes the file reach to, for a write of bytes from to to. Allocating
// them now also spares ext4 from running extending writes one at a time.
func (f *File) extend(ctx context.Context, from, to int64) error {
	size, err := f.size()
	if err != nil || to <= size {
		return err
	}
	if f.deviceSize >= 0 {
		return f.wrap("write", unix.ENOSPC)
	}
	if f.readLimits.OffsetAlign == 1 && f.Volume.OffsetAlign == 0 {
		return nil // no process can write this file by sectors
	}
	if err := f.lockEdges(ctx); err != nil {
		return err
	}
	defer f.unlockEdges()
	if size, err = f.size(); err != nil || to <= size {
		return err
	}
	from = max(from, size)
	for err = unix.EINTR; err == unix.EINTR; {
		err = unix.Fallocate(f.fd, 0, from, to-from)
	}
	if err == unix.EOPNOTSUPP {
		err = unix.Ftruncate(f.fd, to)
	} else if err != nil {
		// It keeps the blocks that it got before it failed, which may be all there are.
		// Truncating would also cut off what others have written beyond this range.
		_ = unix.Fallocate(f.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, from, to-from)
	}
	return f.wrap("write", err)
}

// writePartial writes a flight that lies inside one alignment unit, and waits.
func (l *lane) writePartial(f *flight) error {
	file := f.group.file
	if err := file.lockEdges(f.group.ctx); err != nil {
		return err
	}
	defer file.unlockEdges()
	last := &f.Segments[len(f.Segments)-1]
	from, to := f.Segments[0].FileOffset, last.FileOffset+last.Length
	if f.Route == dmaplan.Relay || file.cached == nil {
		return l.patchSectors(f, alignDown(from, file.readLimits.OffsetAlign), alignUp(to, file.readLimits.OffsetAlign))
	}
	if err := l.fetch(f); err != nil {
		return err
	}
	op := nvme.Op{File: nvme.NewFile(int(file.cached.Fd()), 1), Offset: from, Write: true}
	op.AddMemory(f.slab.address+uintptr(f.offset+from-f.FileOffset), to-from)
	return file.wrap("write", op.Run())
}

// fetch copies the flight's bytes from the buffer into its slab.
func (l *lane) fetch(f *flight) error {
	for _, c := range f.appendCopies(nil, f.Length) {
		if err := l.site.copy(f.copyDirection(), c.To, c.From, c.Length); err != nil {
			return err
		}
	}
	return nil
}

// zeros is as long as the largest sector.
var zeros [64 << 10]byte

func (l *lane) patchSectors(f *flight, from, to int64) error {
	file, at := f.group.file, uintptr(f.offset+from-f.FileOffset)
	size, err := file.size()
	if err != nil {
		return err
	}
	op := nvme.Op{File: file.queued, Offset: from}
	op.AddMemory(f.slab.address+at, to-from)
	if err := op.Run(); err != nil && err != io.ErrUnexpectedEOF {
		return file.wrap("read", err)
	}
	padding := to - from - op.Done
	if f.Route != dmaplan.Relay {
		clear(sys.Bytes(f.slab.address+at+uintptr(op.Done), padding))
	} else if err = l.site.device.FlushPeerWrites(); err == nil && padding > 0 {
		err = l.site.copy(gpu.HostToDevice, f.slab.pointer+at+uintptr(op.Done), uintptr(unsafe.Pointer(&zeros)), min(padding, int64(len(zeros))))
	}
	if err == nil {
		err = l.fetch(f)
	}
	if err != nil {
		return err
	}

	op = nvme.Op{File: file.queued, Offset: from, Write: true}
	op.AddMemory(f.slab.address+at, to-from)
	err = op.Run()
	last := &f.Segments[len(f.Segments)-1]
	if size = max(size, last.FileOffset+last.Length); size < to {
		if failure := unix.Ftruncate(file.fd, size); err == nil {
			err = failure
		}
	}
	return file.wrap("write", err)
}
