package sys

import (
	"runtime"
	"structs"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The constants of linux/io_uring.h that peerlane uses.
const (
	UringSetupSubmitAll   = 1 << 7
	UringSetupCoopTaskrun = 1 << 8
	UringSetupTaskrunFlag = 1 << 9

	UringFeatSingleMmap = 1 << 0
	UringFeatRWCurPos   = 1 << 3

	UringOffSQRing = 0
	UringOffSQEs   = 0x10000000

	UringEnterGetEvents = 1 << 0
	UringSQTaskrun      = 1 << 2

	UringOpReadv      = 1
	UringOpWritev     = 2
	UringOpReadFixed  = 4
	UringOpWriteFixed = 5
	UringOpPollAdd    = 6
	UringOpRead       = 22
	UringOpWrite      = 23

	UringSQEAsync = 1 << 4

	UringRegisterBuffers2      = 15
	UringRegisterBuffersUpdate = 16
	UringRegisterSparse        = 1 << 0
)

// UringSQOffsets is struct io_sqring_offsets.
type UringSQOffsets struct {
	_                                                        structs.HostLayout
	Head, Tail, RingMask, RingEntries, Flags, Dropped, Array uint32
	_                                                        [3]uint32
}

// UringCQOffsets is struct io_cqring_offsets.
type UringCQOffsets struct {
	_                                                        structs.HostLayout
	Head, Tail, RingMask, RingEntries, Overflow, CQEs, Flags uint32
	_                                                        [3]uint32
}

// UringParams is struct io_uring_params.
type UringParams struct {
	_                           structs.HostLayout
	SQEntries, CQEntries, Flags uint32
	_                           [2]uint32
	Features                    uint32
	_                           [4]uint32
	SQOff                       UringSQOffsets
	CQOff                       UringCQOffsets
}

// UringSQE is struct io_uring_sqe.
type UringSQE struct {
	_        structs.HostLayout
	Opcode   uint8
	Flags    uint8
	_        uint16
	FD       int32
	Off      uint64
	Addr     uint64
	Len      uint32
	OpFlags  uint32
	UserData uint64
	BufIndex uint16
	_        [22]byte
}

// UringCQE is struct io_uring_cqe.
type UringCQE struct {
	_        structs.HostLayout
	UserData uint64
	Res      int32
	Flags    uint32
}

// UringRsrcRegister is struct io_uring_rsrc_register.
type UringRsrcRegister struct {
	_         structs.HostLayout
	Nr, Flags uint32
	_         [3]uint64
}

// UringRsrcUpdate is struct io_uring_rsrc_update2.
type UringRsrcUpdate struct {
	_      structs.HostLayout
	Offset uint32
	_      uint32
	Data   uint64
	_      uint64
	Nr     uint32
	_      uint32
}

// Iovec is struct iovec, for memory that Go does not manage.
type Iovec struct {
	_      structs.HostLayout
	Base   uintptr
	Length uintptr
}

// UringSetup makes a ring.
func UringSetup(entries int, params *UringParams) (int, error) {
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(entries), uintptr(unsafe.Pointer(params)), 0)
	return int(fd), errorOf(errno)
}

// UringEnter submits entries and waits for completions.
func UringEnter(ring int, submit, wait uint32) unix.Errno {
	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(ring), uintptr(submit), uintptr(wait), UringEnterGetEvents, 0, 0)
	return errno
}

// UringMakeBufferTable gives a ring an empty table of fixed buffers.
func UringMakeBufferTable(ring int, size int) error {
	return uringRegister(ring, UringRegisterBuffers2, &UringRsrcRegister{Nr: uint32(size), Flags: UringRegisterSparse})
}

// UringSetBuffer replaces one entry of that table.
func UringSetBuffer(ring int, index int, entry Iovec) error {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&entry)
	return uringRegister(ring, UringRegisterBuffersUpdate, &UringRsrcUpdate{Offset: uint32(index), Data: uint64(uintptr(unsafe.Pointer(&entry))), Nr: 1})
}

func uringRegister[T any](ring int, opcode uintptr, arg *T) error {
	for {
		_, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(ring), opcode, uintptr(unsafe.Pointer(arg)), unsafe.Sizeof(*arg), 0, 0)
		if errno != unix.EINTR {
			return errorOf(errno)
		}
	}
}

func errorOf(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}
