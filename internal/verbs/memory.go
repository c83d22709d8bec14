package verbs

// #include "library.h"
import "C"

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
)

// Access is what a peer may do to registered memory.
type Access uint

const (
	RemoteRead  Access = C.PL_IBV_ACCESS_REMOTE_READ
	RemoteWrite Access = C.PL_IBV_ACCESS_REMOTE_WRITE
)

// Domain is a protection domain.
type Domain struct {
	pd     *C.struct_pl_ibv_pd
	always Access
}

// NewDomain makes a domain, to be closed.
func (d *Device) NewDomain() (*Domain, error) {
	pd, errno := C.pl_verbs_new_domain(d.context)
	if pd == nil {
		return nil, failed("make a protection domain", errno)
	}
	// Relaxed ordering is worth much bandwidth on some processors, and a
	// completion still follows its data. NICs without it ignore the flag.
	return &Domain{pd, C.PL_IBV_ACCESS_LOCAL_WRITE | C.PL_IBV_ACCESS_RELAXED_ORDERING}, nil
}

// BorrowDomain wraps somebody else's struct ibv_pd *, and names its device.
func BorrowDomain(pd uintptr) (d *Domain, device string, err error) {
	if err := load(); err != nil {
		return nil, "", err
	}
	// Its owner may rely on one write landing before the next.
	d = &Domain{(*C.struct_pl_ibv_pd)(sys.Pointer(pd)), C.PL_IBV_ACCESS_LOCAL_WRITE}
	return d, nameOf(d.pd.context.device), nil
}

// Close frees a domain in which nothing is left.
func (d *Domain) Close() error {
	return check("free the protection domain", C.pl_verbs_close_domain(d.pd))
}

// Memory is a registered range.
type Memory struct {
	// Address is what work requests call its first byte.
	Address             uint64
	LocalKey, RemoteKey uint32

	mr *C.struct_pl_ibv_mr
}

func newMemory(mr *C.struct_pl_ibv_mr, errno error, address uintptr, length int64) (*Memory, error) {
	if mr != nil {
		return &Memory{Address: uint64(address), LocalKey: uint32(mr.lkey), RemoteKey: uint32(mr.rkey), mr: mr}, nil
	}
	err := failed(fmt.Sprintf("register %d bytes with the NIC", length), errno)
	var limit unix.Rlimit
	if errno == unix.ENOMEM && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != unix.RLIM_INFINITY {
		err = fmt.Errorf("%w; the limit on locked memory (ulimit -l) is %d KiB", err, limit.Cur>>10)
	}
	return nil, err
}

// Register registers a range of the process's addresses.
func (d *Domain) Register(address uintptr, length int64, access Access) (*Memory, error) {
	return d.RegisterAs(address, length, address, access)
}

// RegisterAs is Register for memory that work requests know by another address,
// which must agree with the pointer within a page.
func (d *Domain) RegisterAs(pointer uintptr, length int64, address uintptr, access Access) (*Memory, error) {
	mr, errno := C.pl_verbs_register(d.pd, C.uintptr_t(pointer), C.size_t(length), C.uint64_t(address), C.unsigned(access|d.always))
	return newMemory(mr, errno, address, length)
}

// RegisterDMABuf registers part of a dma-buf, whose descriptor may then be
// closed. The offset and the address must agree within a page.
func (d *Domain) RegisterDMABuf(fd int, offset, length int64, address uintptr, access Access) (*Memory, error) {
	mr, errno := C.pl_verbs_register_dmabuf(d.pd, C.int(fd), C.uint64_t(offset), C.size_t(length), C.uint64_t(address), C.unsigned(access|d.always))
	return newMemory(mr, errno, address, length)
}

// TakesDMABuf asks with a bad descriptor, which only a driver that knows
// dma-bufs gets as far as looking at.
func (d *Domain) TakesDMABuf() bool {
	_, err := d.RegisterDMABuf(-1, 0, 0, 0, 0)
	return !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EPROTONOSUPPORT)
}

// Handle returns the struct ibv_mr *.
func (m *Memory) Handle() uintptr { return uintptr(unsafe.Pointer(m.mr)) }

// Close revokes the keys. Unless it fails, the NIC is done with the memory.
func (m *Memory) Close() error { return check("deregister memory", C.pl_verbs_deregister(m.mr)) }
