package disk

import (
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/sys"
)

// On the routes that pass through host memory anyway, bytes that are in the page
// cache are read from there. Each chunk asks first, in a way that starts no I/O,
// so cold bytes are read once, directly, and stay out of the cache.

// leastProbe is the smallest piece that a partly cached chunk is cut into.
const leastProbe = 64 << 10

// pageCache is a file's way to its cached bytes.
type pageCache struct {
	usable, inMemory bool
	// warm says that the latest read found its bytes there.
	warm atomic.Bool

	pages   sys.CachedPages
	opening sync.Once
	reader  *descriptor // has no O_DIRECT; nil if none could be had
}

// setCache decides whether reads may use the page cache. A caller's O_DIRECT
// says no. A block device's cache misses what its file system, its partitions
// and other hosts write.
func (f *File) setCache(flags int, size int64) {
	f.cache.usable = f.readable && f.deviceSize < 0 && flags&unix.O_DIRECT == 0
	f.cache.inMemory = inMemory(f.Volume)
	f.cache.pages.Describe(f.main.FD, size, f.Volume.FileSystem == "overlay")
}

// mayUseCache is false for a private file, in which reading through the cache could
// make folios larger than its grain.
func (f *File) mayUseCache(q *Request) bool {
	return f.cache.usable && !q.BypassCache && !f.draft.isPrivate()
}

// cacheReader opens the descriptor when it is first wanted, so that cold files cost only one.
func (f *File) cacheReader() *descriptor {
	f.cache.opening.Do(func() {
		if f.cache.reader = f.cached; f.cached == nil {
			f.cache.reader = f.openReader()
		}
		if d := f.cache.reader; d != nil && d != f.main {
			// Reading ahead would fetch cold bytes that direct reads are fetching too.
			_ = unix.Fadvise(d.FD, 0, 0, unix.FADV_RANDOM)
		}
	})
	return f.cache.reader
}

func (f *File) openReader() *descriptor {
	stat, flags, err := describe(f.main.FD)
	if err != nil {
		return nil
	}
	d, err := borrow(f.main.FD, &stat, flags&^unix.O_DIRECT, false)
	if err != nil {
		return nil
	}
	// Linux gives out the lowest number. The upper half is left to the program.
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && uint64(d.FD) >= limit.Cur/2 {
		_ = d.release(false)
		return nil
	}
	return f.hold(d)
}

// probe is what a group last learnt of the page cache.
type probe struct {
	wanted bool
	span
	warm  bool
	whole bool // it covers all that one chunk could
}

// chooseRead decides whether the chunk that starts with r is direct or cached,
// and returns its planner and where it must end at the latest.
func (c *chunk) chooseRead(r *request) (planner *dmaplan.Planner, end int64) {
	g, p := c.group, &c.group.probe
	if r.FileOffset < p.from || r.FileOffset >= p.to {
		*p = g.file.probe(span{r.FileOffset, min(r.runEnd, dmaplan.Down(r.FileOffset, leastProbe)+g.planner.Limits.MaxRequest)})
	}
	if c.cached = p.warm; p.warm {
		return &g.unaligned, p.to
	} else if !p.whole {
		return &g.planner, p.to
	}
	return &g.planner, r.runEnd
}

// probe finds a start of a range that is all cached, or that is best read directly.
func (f *File) probe(s span) probe {
	p := probe{wanted: true, span: s, warm: f.cache.inMemory, whole: true}
	for page := int64(os.Getpagesize()); !p.warm; p.whole = false {
		from, to := dmaplan.Down(p.from, page), dmaplan.Up(p.to, page)
		cached, half := f.cache.pages.Bytes(from, to), dmaplan.Up((p.from+p.to)/2, leastProbe)
		if p.warm = cached == to-from; p.warm || cached == 0 || half >= p.to {
			break
		}
		p.to = half
	}
	if p.warm = p.warm && f.cacheReader() != nil; p.warm != f.cache.warm.Load() {
		f.cache.warm.Store(p.warm)
	}
	return p
}
