package gpu

// #include "driver.h"
import "C"

import "github.com/peerlane/peerlane/internal/sys"

// Kind is the sort of memory that a pointer points to.
type Kind uint8

const (
	// Unknown is an address that CUDA does not know, such as ordinary host memory.
	Unknown Kind = iota
	// PinnedHost is host memory that CUDA allocated or registered.
	PinnedHost
	// DeviceMemory lies on a GPU.
	DeviceMemory
	// Managed memory migrates, and cannot be pinned.
	Managed
)

// Allocation is the stretch of memory around a pointer that one pin can cover:
// what cuMemAlloc returned, or one mapped piece of a reserved address range.
type Allocation struct {
	Kind  Kind
	Start uintptr
	Size  int64
	// ID differs if the same address is freed and allocated again. It is 0 if CUDA gives none.
	ID      uint64
	Ordinal int
	// Context is the owning CUcontext. It is 0 for pieces and pool memory.
	Context uintptr
	// Continues is set if memory that follows may be part of the same object.
	Continues bool
	// Limit is where the reserved address range around a piece ends; otherwise, the allocation.
	Limit uintptr

	// block is what to pin for a small allocation: the 2 MiB that it shares with others.
	block pinRange
}

// Query looks a pointer up. It does not start CUDA: in a process that has not,
// every pointer is Unknown.
func Query(pointer uintptr) (Allocation, error) {
	if load() != nil {
		return Allocation{}, nil
	}
	a := C.pl_query(C.pl_pointer(pointer), true)
	switch a.result {
	case C.PL_CUDA_ERROR_NOT_INITIALIZED, C.PL_CUDA_ERROR_DEINITIALIZED, C.PL_CUDA_ERROR_NO_DEVICE, C.PL_CUDA_ERROR_STUB_LIBRARY:
		return Allocation{}, nil
	}
	if err := check("look up pointer", a.result); err != nil || a._type == 0 {
		return Allocation{}, err
	}

	found := Allocation{Kind: DeviceMemory, ID: uint64(a.id), Ordinal: int(a.ordinal), Context: uintptr(a.context)}
	if a.managed != 0 {
		found.Kind = Managed
	} else if a._type == C.PL_CU_MEMORYTYPE_HOST {
		found.Kind = PinnedHost
	}
	start, end := uintptr(a.start), uintptr(a.start)+uintptr(a.size)
	found.Continues, found.Limit = a.context == 0, end
	if found.Kind == DeviceMemory && a.mapping_size != 0 {
		// A small allocation is part of a larger mapping; a reserved range is
		// made of smaller ones.
		mappingEnd := uintptr(a.mapping_start) + uintptr(a.mapping_size)
		found.Continues = found.Continues || mappingEnd < end
		if a.mapping_size == sys.BlockSize && a.mapping_id != 0 {
			found.block = pinRange{id: uint64(a.mapping_id), start: uintptr(a.mapping_start), size: sys.BlockSize, shared: true}
		}
		start, end = max(start, uintptr(a.mapping_start)), min(end, mappingEnd)
	}
	found.Start, found.Size = start, int64(end-start)
	return found, nil
}

// Current reports whether the allocation is still the one at its address.
// Without an ID, one of the same kind, extent and owner passes for it.
func (a *Allocation) Current() bool {
	if a.ID == 0 {
		now, err := Query(a.Start)
		return err == nil && now == *a
	}
	now := C.pl_query(C.pl_pointer(a.Start), false)
	return now.result == C.PL_CUDA_SUCCESS && uint64(now.id) == a.ID
}
