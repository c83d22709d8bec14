//go:build e2e

package module

import (
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// readBytes fits one command even behind an IOMMU. io_uring leaves a read that must be split to a
// worker, and closing the ring would cancel it.
const readBytes = 128 << 10

// readInBackground starts reads that fill a window from a drive, several times over. It closes
// their ring and never waits. A process cannot die inside a blocking read, but it can with these
// in flight. The number of reads must be a power of two, as a ring's size is.
func readInBackground(t testing.TB, path string, window []byte, rounds int, opcode uint8) {
	t.Helper()
	drive, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECT|unix.O_CLOEXEC, 0)
	check(t, err)
	defer unix.Close(drive)
	count := rounds * len(window) / readBytes
	var params sys.UringParams
	ring, err := sys.UringSetup(count, &params)
	check(t, err)
	defer unix.Close(ring)
	if opcode == sys.UringOpReadFixed {
		check(t, registerBuffer(ring, window))
	}
	queue, err := unix.Mmap(ring, sys.UringOffSQRing, int(params.SQOff.Array)+4*count, readWrite, unix.MAP_SHARED)
	check(t, err)
	defer unix.Munmap(queue)
	entries, err := unix.Mmap(ring, sys.UringOffSQEs, count*int(unsafe.Sizeof(sys.UringSQE{})), readWrite, unix.MAP_SHARED)
	check(t, err)
	defer unix.Munmap(entries)

	word := func(offset uint32) *uint32 { return (*uint32)(unsafe.Pointer(&queue[offset])) }
	for i := range count {
		offset := i * readBytes % len(window)
		unsafe.Slice((*sys.UringSQE)(unsafe.Pointer(&entries[0])), count)[i] = sys.UringSQE{
			Opcode: opcode, FD: int32(drive), Off: uint64(offset), Addr: uint64(addressOf(window[offset:])), Len: readBytes,
		}
		*word(params.SQOff.Array + 4*uint32(i)) = uint32(i)
	}
	atomic.StoreUint32(word(params.SQOff.Tail), uint32(count))
	if errno := sys.UringEnter(ring, uint32(count), 0); errno != 0 {
		t.Fatal(errno)
	}
}

// registerBuffer makes a window a ring's only fixed buffer.
func registerBuffer(ring int, window []byte) error {
	if err := sys.UringMakeBufferTable(ring, 1); err != nil {
		return err
	}
	return sys.UringSetBuffer(ring, 0, sys.Iovec{Base: addressOf(window), Length: uintptr(len(window))})
}

// hasFixedBuffers is false on Linux 6.1, which takes no window for one.
func hasFixedBuffers() bool { return !rigtest.Linux("6.1") }
