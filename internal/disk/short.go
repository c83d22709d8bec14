package disk

import (
	"context"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/internal/uring"
)

// slowHit, and a copy at 2 GB/s, is more than a read from the page cache takes.
const slowHit = 15 * time.Microsecond

// readShort is the short way for a small, single read into plain host memory. It has
// no route to choose, nothing to wait for and nothing to overlap, so a queue would only
// add its cost to one system call. If it reports false, the read takes the long way.
func (e *Engine) readShort(ctx context.Context, q *Request, end *completion.Completion) bool {
	f := q.File
	if q.Length == 0 || q.Length >= uring.ParallelCopy || q.Order == InStream || q.Stream != 0 || len(q.Extents) > 0 ||
		e.Policy.OnlyPeer && !e.Policy.AllowHost || e.check(q, false) != nil || ctx.Err() != nil {
		return false
	}
	address, backing := q.Buffer.PlainHost(q.BufferOffset)
	if backing == nil {
		return false
	}
	defer backing.Release()
	if e.Scope.Enter() != nil {
		return false
	}
	defer e.Scope.Leave()
	if f.acquire() != nil {
		return false
	}
	defer f.release()

	start, mayBeCached := completion.Now(), f.mayUseCache(q)
	warm := mayBeCached && f.cache.warm.Load()
	if warm && !f.readWarm(q.Range, address, end) || !warm && !f.readCold(q.Range, address, f.readAlign(q.Buffer), mayBeCached, end) {
		return false
	}
	// A virtual drive can answer before Linux looks again, so that a miss passes for a hit.
	if end.Latency = completion.Now() - start; warm && !f.cache.inMemory && end.Latency > slowHit+time.Duration(q.Length/2) {
		f.cache.warm.Store(false)
	}
	f.shelf.record(end)
	return true
}

// readWarm tries the cache without asking first.
func (f *File) readWarm(r dmaplan.Range, address uintptr, end *completion.Completion) bool {
	flags := unix.RWF_NOWAIT
	if f.cache.inMemory {
		flags = 0
	}
	cached, errno := sys.Pread(f.cache.reader.FD, address, r.Length, r.FileOffset, flags)
	if errno != 0 && errno != unix.EAGAIN {
		return false
	}
	if end.Tally.Bytes[dmaplan.Host], end.Tally.Cached = cached, cached; cached == r.Length {
		return true
	}
	// Linux has begun to fetch the rest, if the file has it. A direct read would fetch it again.
	op := uring.Op{File: f.cache.reader.File, Offset: r.FileOffset + cached}
	if end.Err = f.wrap("read", op.ReadInto(address+uintptr(cached), r.Length-cached)); op.Err == io.ErrUnexpectedEOF {
		end.Err = io.EOF
	}
	if end.Tally.Bytes[dmaplan.Host] += op.Done; op.Done > 0 {
		f.cache.warm.Store(false)
	}
	return true
}

// readCold serves whole sectors that lie within the file.
func (f *File) readCold(r dmaplan.Range, address uintptr, align int64, mayBeCached bool, end *completion.Completion) bool {
	page := int64(os.Getpagesize())
	if f.main.Align == 1 || (r.FileOffset|r.Length)&(f.unit()-1) != 0 || (int64(address)|r.Length)&(align-1) != 0 ||
		mayBeCached && f.cache.pages.Bytes(dmaplan.Down(r.FileOffset, page), dmaplan.Up(r.FileOffset+r.Length, page)) > 0 {
		return false
	}
	if state, err := f.state(); err != nil || r.FileOffset+r.Length > state.size {
		return false
	}
	op := uring.Op{File: f.main.File, Offset: r.FileOffset}
	end.Err = f.wrap("read", op.ReadInto(address, r.Length))
	end.Tally.Bytes[dmaplan.Host] = op.Done
	return true
}
