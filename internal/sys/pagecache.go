package sys

import (
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// CachedPages asks which of a file's pages are in the page cache, and starts no
// I/O. Linux tells only those who own the file or may write to it. For others,
// no page is.
type CachedPages struct {
	fd   int
	size int64
	// byMapping is set where cachestat(2) is of no use, and mincore(2) must serve.
	byMapping atomic.Bool
	mapping   sync.Once
	mapped    []byte
}

// Describe names the file. An overlay's own file has no pages: only a mapping
// leads to the one underneath.
func (c *CachedPages) Describe(fd int, size int64, overlay bool) {
	c.fd, c.size = fd, size
	c.byMapping.Store(overlay)
}

// Bytes counts the cached bytes between two multiples of the page size.
func (c *CachedPages) Bytes(from, to int64) (cached int64) {
	page := int64(os.Getpagesize())
	if !c.byMapping.Load() {
		var stat unix.Cachestat_t
		if unix.Cachestat(uint(c.fd), &unix.CachestatRange{Off: uint64(from), Len: uint64(to - from)}, &stat, 0) == nil {
			return int64(stat.Cache) * page
		}
		c.byMapping.Store(true) // before Linux 6.5, or in a container that forbids it
	}
	c.mapping.Do(c.mapFile)
	var states [256]byte
	for to = min(to, int64(len(c.mapped))); from < to; from += int64(len(states)) * page {
		pages := states[:min((to-from)/page, int64(len(states)))]
		if !mincore(c.mapped[from:], pages) {
			return 0
		}
		for _, state := range pages {
			cached += int64(state&1) * page
		}
	}
	return cached
}

// mapFile leaves room for the file to grow. The mapping is never touched.
func (c *CachedPages) mapFile() {
	const step = 64 << 20
	mapped, err := unix.Mmap(c.fd, 0, int((2*c.size/step+1)*step), unix.PROT_NONE, unix.MAP_SHARED)
	if err != nil {
		return
	}
	// Where Linux will not tell, it says that every page is there, even past the end.
	var last [1]byte
	if !mincore(mapped[len(mapped)-os.Getpagesize():], last[:]) || last[0]&1 != 0 {
		_ = unix.Munmap(mapped)
		return
	}
	c.mapped = mapped
}

func mincore(mapped, pages []byte) bool {
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[0])), uintptr(len(pages)*os.Getpagesize()), uintptr(unsafe.Pointer(&pages[0])))
	return errno == 0
}

// Close comes after the last call of Bytes.
func (c *CachedPages) Close() {
	if c.mapped != nil {
		_ = unix.Munmap(c.mapped)
	}
}

// Pread is preadv2(2) for one piece of memory that is not Go's.
func Pread(fd int, address uintptr, length, offset int64, flags int) (int64, unix.Errno) {
	vector := Iovec{Base: address, Length: uintptr(length)}
	n, _, errno := unix.Syscall6(unix.SYS_PREADV2, uintptr(fd), uintptr(unsafe.Pointer(&vector)), 1, uintptr(offset), 0, uintptr(flags))
	return max(int64(n), 0), errno
}
