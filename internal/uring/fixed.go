package uring

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
)

const (
	// MaxFixed is the largest op that gains from a fixed buffer, which spares the
	// kernel pinning its pages each time. A fixed buffer's commands hold at most
	// max_segments pages, so larger ops need fewer commands without one.
	MaxFixed = 64 << 10
	// A region is registered a block at a time, when an op first lies in it.
	blockSize = 2 << 20
	tableSize = 256
)

// Region is memory that rings may register as fixed buffers. A fixed buffer
// keeps the pages that it was made with, so the memory must stay mapped as it
// is until Release: never make a region of memory that others own.
type Region struct {
	address, length uintptr
	// places has, for each block, one more than its index in the table; 0 before
	// it has one, and -1 once it is refused.
	places []atomic.Int32
}

// NewRegion describes a range of addresses.
func NewRegion(address uintptr, length int64) *Region {
	return &Region{address, uintptr(length), make([]atomic.Int32, (length+blockSize-1)/blockSize)}
}

// Release withdraws the region from every ring. No op may be using it.
func (g *Region) Release() {
	for i := range g.places {
		if index := int(g.places[i].Swap(-1)) - 1; index >= 0 {
			table.Lock()
			for _, r := range table.rings {
				r.vacate(index)
			}
			table.bytes[index] = 0
			table.Unlock()
		}
	}
}

// table gives a block the same index in every ring, so that an op needs no
// look-up and no lock. Registration only saves time: whatever is refused, as
// windows are by Linux 6.1, is used unregistered.
var table struct {
	sync.Mutex
	rings  []*ring
	bytes  [tableSize]int64 // 0 if the index is free
	locked int64
}

// The states of an index in one ring.
const (
	empty = iota
	filled
	refused
)

// fixedIndex returns the fixed buffer that holds an op's one piece of memory, if it may use one.
func (r *ring) fixedIndex(op *Op, memory sys.Iovec) (index int, ok bool) {
	// The kernel cuts a fixed buffer at its pages, and direct I/O needs each piece to be whole sectors.
	align := uintptr(op.File.Align)
	if op.Region == nil || !r.hasTable || memory.Length > MaxFixed || align > pageSize || memory.Base&(align-1) != 0 {
		return 0, false
	}
	g, offset := op.Region, memory.Base-op.Region.address
	start := offset &^ (blockSize - 1)
	end := min(start+blockSize, g.length)
	if offset >= g.length || offset+memory.Length > end {
		return 0, false
	}
	place := &g.places[start/blockSize]
	if n := place.Load(); n == 0 || n > 0 && r.fixed[n-1].Load() == empty {
		r.register(place, sys.Iovec{Base: g.address + start, Length: end - start})
	}
	index = int(place.Load()) - 1
	return index, index >= 0 && r.fixed[index].Load() == filled
}

var pageSize = uintptr(unix.Getpagesize())

func (r *ring) register(place *atomic.Int32, block sys.Iovec) {
	table.Lock()
	defer table.Unlock()
	index := int(place.Load()) - 1
	if index == -1 {
		index = slices.Index(table.bytes[:], 0)
	}
	switch {
	case index < 0:
		place.Store(-1)
	case table.locked+int64(block.Length) <= lockBudget() && sys.UringSetBuffer(r.fd, index, block) == nil:
		table.bytes[index], table.locked = int64(block.Length), table.locked+int64(block.Length)
		r.fixed[index].Store(filled)
		place.Store(int32(index + 1))
	case place.Load() == 0:
		place.Store(-1)
	default:
		r.fixed[index].Store(refused)
	}
}

// lockBudget is how much memory fixed buffers may lock. Half of the user's
// limit is left for rings and RDMA.
func lockBudget() int64 {
	var limit unix.Rlimit
	if unix.Geteuid() == 0 || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return math.MaxInt64
	}
	return int64(limit.Cur / 2)
}

// vacate needs the table's lock.
func (r *ring) vacate(index int) {
	if r.fixed[index].Swap(empty) == filled {
		_ = sys.UringSetBuffer(r.fd, index, sys.Iovec{})
		table.locked -= table.bytes[index]
	}
}

func (r *ring) joinTable() {
	if r.hasTable = sys.UringMakeBufferTable(r.fd, tableSize) == nil; r.hasTable {
		table.Lock()
		defer table.Unlock()
		table.rings = append(table.rings, r)
	}
}

// leaveTable empties the ring's entries itself: a closed ring lets go of its pages only later.
func (r *ring) leaveTable() {
	if r.hasTable {
		table.Lock()
		defer table.Unlock()
		for index := range r.fixed {
			r.vacate(index)
		}
		table.rings = slices.DeleteFunc(table.rings, func(other *ring) bool { return other == r })
	}
}
