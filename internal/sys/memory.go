package sys

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// HugePage is the size of a transparent huge page.
const HugePage = 2 << 20

// Bytes views memory that Go does not manage.
func Bytes(address uintptr, length int64) []byte {
	return unsafe.Slice((*byte)(Pointer(address)), length)
}

// Pointer converts the address of memory that Go does not manage.
func Pointer(address uintptr) unsafe.Pointer {
	return *(*unsafe.Pointer)(unsafe.Pointer(&address))
}

// Reserve maps anonymous memory that starts on a huge page's edge and is not
// passed to children. Unmap releases it.
func Reserve(length int64, protection int) (uintptr, error) {
	page := uintptr(os.Getpagesize())
	size := (uintptr(length) + page - 1) &^ (page - 1)
	pointer, err := unix.MmapPtr(-1, 0, nil, size+HugePage, protection, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return 0, err
	}
	mapped := uintptr(pointer)
	start := (mapped + HugePage - 1) &^ (HugePage - 1)
	if start > mapped {
		Unmap(mapped, int64(start-mapped))
	}
	Unmap(start+size, int64(mapped+HugePage-start))
	_ = unix.Madvise(Bytes(start, length), unix.MADV_DONTFORK)
	return start, nil
}

// MapHost maps zeroed host memory for DMA. Huge pages, where the kernel grants
// them, make each request cheaper to pin and fewer segments long.
func MapHost(length int64) (uintptr, error) {
	address, err := Reserve(length, unix.PROT_READ|unix.PROT_WRITE)
	if err == nil {
		_ = unix.Madvise(Bytes(address, length), unix.MADV_HUGEPAGE)
	}
	return address, err
}

// PassToChildren gives forked children a copy of memory from Reserve. Since Linux 5.9
// pinned pages are copied during the fork, so the parent keeps those that devices know.
func PassToChildren(address uintptr, length int64) {
	_ = unix.Madvise(Bytes(address, length), unix.MADV_DOFORK)
}

// DirectIOPins says that direct I/O pins its pages, as it does since Linux 6.5. Before
// that a fork shares them, and a store then moves the parent to a copy that the drive
// does not know. No call shows which it is, short of a fork during a read.
var DirectIOPins = func() bool {
	var system unix.Utsname
	var major, minor int
	_ = unix.Uname(&system)
	_, _ = fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	return major > 6 || major == 6 && minor >= 5
}()

// Unmap releases a mapping.
func Unmap(address uintptr, length int64) {
	_ = unix.MunmapPtr(Pointer(address), uintptr(length))
}

// PreferNode asks that untouched memory come from one NUMA node. It is advice:
// containers may forbid the call, and a negative node is unknown.
func PreferNode(address uintptr, length int64, node int) {
	var mask [16]uint64
	if node < 0 || node >= len(mask)*64 {
		return
	}
	mask[node/64] = 1 << (node % 64)
	unix.Syscall6(unix.SYS_MBIND, address, uintptr(length), unix.MPOL_PREFERRED, uintptr(unsafe.Pointer(&mask)), uintptr(len(mask)*64+1), 0)
}

// NUMANode reads the node of a device's sysfs directory, or -1. It spares staged
// transfers the reading of the whole PCIe tree.
func NUMANode(device string) int {
	text, _ := os.ReadFile(filepath.Join(device, "numa_node"))
	node, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return -1
	}
	return node
}

// ReadBehindWrites reads a word of a window. A PCIe read passes no write that is
// on its way to the same device, so those have arrived when it returns.
func ReadBehindWrites(address uintptr) {
	atomic.LoadUint32((*uint32)(unsafe.Pointer(&Bytes(address&^3, 4)[0])))
}
