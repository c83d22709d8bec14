package gpu

// #include "driver.h"
// #include "list.h"
import "C"

import (
	_ "embed"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/peerlane/peerlane/internal/sys"
)

//go:embed list.ptx
var listPTX string

// listKernel belongs to no context, and is never unloaded.
var listKernel struct {
	sync.Mutex
	handle C.uintptr_t
}

// PrepareCopyLists checks that a kernel in the stream can reach the device's pools and
// memory of the context owner, and loads it. The first time, that may wait for the GPU.
func (d *Device) PrepareCopyLists(s CallersStream, owner uintptr) error {
	if s.context != d.context || d.contextOr(owner) != d.context {
		return fmt.Errorf("%w: the stream, the memory and peerlane's pools are not all in one CUDA context", errors.ErrUnsupported)
	}
	listKernel.Lock()
	defer listKernel.Unlock()
	if listKernel.handle == 0 {
		// CUDA may read the text at any later time.
		answer := C.pl_kernel_find(d.context, listText(), listName)
		if err := check("load the copying kernel", answer.result); err != nil {
			return err
		}
		listKernel.handle = C.uintptr_t(answer.value)
	}
	return check("load the copying kernel", C.pl_kernel_load(d.context, listKernel.handle))
}

var (
	listText = sync.OnceValue(func() *C.char { return C.CString(listPTX) })
	listName = C.CString("peerlane_copy_listed")
)

// CopyList is pinned host memory from which a kernel takes copies when its turn
// comes. So they need not be known when it is launched.
type CopyList struct{ memory []byte }

// NewCopyLists divides pinned memory into empty lists.
func (d *Device) NewCopyLists(address uintptr, size int64, count int) ([]CopyList, error) {
	if pointer, err := d.HostPointer(address); err != nil {
		return nil, err
	} else if pointer != address {
		return nil, fmt.Errorf("%w: kernels on GPU %d do not reach host memory at the CPU's addresses", errors.ErrUnsupported, d.Ordinal)
	}
	lists, each := make([]CopyList, count), size/int64(count)
	for i := range lists {
		lists[i].memory = sys.Bytes(address+uintptr(int64(i)*each), each)
		lists[i].Fill(0, nil)
	}
	return lists, nil
}

// Fill sets the copies of the launch with a serial number. No launch may be using the list.
func (l CopyList) Fill(serial uint64, copies []Copy) {
	entries := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(copies))), len(copies)*C.sizeof_struct_pl_listed)
	copy(l.memory[C.sizeof_struct_pl_list:][:len(entries)], entries)
	*(*C.struct_pl_list)(unsafe.Pointer(&l.memory[0])) = C.struct_pl_list{serial: C.ulonglong(serial), count: C.ulonglong(len(copies))}
}

// CopyListed launches the kernel, after PrepareCopyLists. It makes the copies that
// the list holds for a serial number above 0 when it runs, or none.
func (s CallersStream) CopyListed(l CopyList, serial uint64) error {
	// Enough 16-byte loads in flight to fill a PCIe 5 link, by its latency.
	const blocks, threads = 64, 256
	return check("launch the copying kernel", C.pl_kernel_launch(s.entry, s.handle, listKernel.handle, blocks, threads,
		C.uint64_t(uintptr(unsafe.Pointer(&l.memory[0]))), C.uint64_t(serial)))
}
