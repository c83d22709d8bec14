package uring

import (
	"errors"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/nofork"
	"github.com/peerlane/peerlane/internal/sys"
)

const (
	wakeTag = ^uint64(0)
	// submitEvery sets the drive to work while further ops are planned. Given all
	// at once, a drive ends them all at once, and then idles.
	submitEvery = 4
	// ParallelCopy is the size from which reads of cached data, which are copies
	// by the CPU, go to the kernel's workers, so that several cores copy.
	ParallelCopy = 256 << 10
)

// rings counts those of the process.
var rings atomic.Int64

// maxRings bounds them, as does a quarter of the process's limit on descriptors. Each
// has two, and can keep a thread asleep.
const maxRings = 128

var errEnoughRings = errors.New("rings already have their share of the process's descriptors")

// ring is one io_uring. It does not ask for a single issuer, because goroutines
// change threads and any of them may withdraw a fixed buffer.
type ring struct {
	fd, event    int
	rings, array []byte

	sqHead, sqTail, sqFlags, cqHead, cqTail *atomic.Uint32

	sqes []sys.UringSQE
	cqes []sys.UringCQE
	tail uint32

	ops        []*Op // by user data
	free       []uint32
	unsendable []*Op // failed, and not yet collected
	armed      bool  // a poll of event is in the ring
	quick      int   // rises while lone ops are quick, and falls while they are slow

	hasTable bool
	fixed    [tableSize]atomic.Int32
}

func newRing(depth int) (_ *ring, err error) {
	r := &ring{fd: -1, event: -1}
	defer func() {
		if err != nil {
			r.close()
		}
	}()
	var limit unix.Rlimit
	if count := rings.Add(1); count > maxRings || unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && uint64(count) > limit.Cur/8 {
		return nil, errEnoughRings
	}
	params := sys.UringParams{Flags: sys.UringSetupSubmitAll | sys.UringSetupCoopTaskrun | sys.UringSetupTaskrunFlag}
	if r.fd, err = sys.UringSetup(depth+1, &params); err == unix.EINVAL {
		params = sys.UringParams{} // before Linux 5.19
		r.fd, err = sys.UringSetup(depth+1, &params)
	}
	if err != nil {
		return nil, os.NewSyscallError("io_uring_setup", err)
	}
	nofork.Keep(r.fd)
	if need := uint32(sys.UringFeatSingleMmap | sys.UringFeatRWCurPos); params.Features&need != need {
		return nil, errors.New("io_uring is older than Linux 5.6")
	}
	if errno := sys.UringEnter(r.fd, 0, 0); errno != 0 && errno != unix.EINTR {
		return nil, os.NewSyscallError("io_uring_enter", errno)
	}
	if r.event, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	if err := r.mapRings(&params); err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	r.ops = make([]*Op, depth)
	for i := range depth {
		r.free = append(r.free, uint32(i))
	}
	r.joinTable()
	return r, nil
}

func (r *ring) mapRings(p *sys.UringParams) (err error) {
	const protection, flags = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	size := max(p.SQOff.Array+4*p.SQEntries, p.CQOff.CQEs+p.CQEntries*uint32(unsafe.Sizeof(sys.UringCQE{})))
	if r.rings, err = unix.Mmap(r.fd, sys.UringOffSQRing, int(size), protection, flags); err != nil {
		return err
	}
	if r.array, err = unix.Mmap(r.fd, sys.UringOffSQEs, int(p.SQEntries)*int(unsafe.Sizeof(sys.UringSQE{})), protection, flags); err != nil {
		return err
	}
	// A child's copy of the mappings would keep the ring, and its fixed buffers, alive.
	_ = unix.Madvise(r.rings, unix.MADV_DONTFORK)
	_ = unix.Madvise(r.array, unix.MADV_DONTFORK)

	word := func(offset uint32) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r.rings[offset])) }
	r.sqHead, r.sqTail, r.sqFlags = word(p.SQOff.Head), word(p.SQOff.Tail), word(p.SQOff.Flags)
	r.cqHead, r.cqTail = word(p.CQOff.Head), word(p.CQOff.Tail)
	r.sqes = unsafe.Slice((*sys.UringSQE)(unsafe.Pointer(&r.array[0])), p.SQEntries)
	r.cqes = unsafe.Slice((*sys.UringCQE)(unsafe.Pointer(&r.rings[p.CQOff.CQEs])), p.CQEntries)
	for i := range p.SQEntries {
		word(p.SQOff.Array + 4*i).Store(i)
	}
	return nil
}

func (r *ring) next() *sys.UringSQE {
	sqe := &r.sqes[r.tail&uint32(len(r.sqes)-1)]
	r.tail++
	return sqe
}

func (r *ring) push(op *Op) {
	tag := r.free[len(r.free)-1]
	r.free = r.free[:len(r.free)-1]
	r.ops[tag] = op
	if r.prepare(op, uint64(tag)); r.tail-r.sqHead.Load() >= submitEvery {
		r.unsendable = r.enter(r.unsendable, false)
	}
}

// prepare queues an attempt at what is left of the op.
func (r *ring) prepare(op *Op, tag uint64) {
	left := op.vectors[op.first:]
	sqe := r.next()
	*sqe = sys.UringSQE{
		FD: int32(op.File.FD), Off: uint64(op.Offset + op.Done), UserData: tag,
		Addr: uint64(left[0].Base), Len: uint32(left[0].Length),
	}
	read, write := uint8(sys.UringOpRead), uint8(sys.UringOpWrite)
	if len(left) > 1 {
		read, write = sys.UringOpReadv, sys.UringOpWritev
		sqe.Addr, sqe.Len = uint64(uintptr(unsafe.Pointer(&left[0]))), uint32(len(left))
	} else if index, ok := r.fixedIndex(op, left[0]); ok {
		read, write, sqe.BufIndex = sys.UringOpReadFixed, sys.UringOpWriteFixed, uint16(index)
	}
	if sqe.Opcode = read; op.Write {
		sqe.Opcode = write
	}
	if op.blocked > 0 || op.File.Align == 1 && op.length >= ParallelCopy {
		sqe.Flags |= sys.UringSQEAsync
	}
}

func (r *ring) collect(over []*Op, wait bool) []*Op {
	wait = wait && r.cqHead.Load() == r.cqTail.Load() && len(r.unsendable) == 0
	over, r.unsendable = append(over, r.unsendable...), r.unsendable[:0]
	if wait && len(r.ops)-len(r.free) == 1 && r.tail-r.sqHead.Load() == 1 {
		over = r.awaitLone(over)
	} else {
		over = r.enter(over, wait)
	}
	// Retries, and entries that the kernel had no room for, must not be left unsent.
	for over = r.reap(over); r.tail != r.sqHead.Load(); over = r.reap(over) {
		over = r.enter(over, false)
	}
	return over
}

func (r *ring) enter(over []*Op, wait bool) []*Op {
	if wait && !r.armed {
		r.armed = true
		*r.next() = sys.UringSQE{Opcode: sys.UringOpPollAdd, FD: int32(r.event), OpFlags: unix.POLLIN, UserData: wakeTag}
	}
	unsent := r.tail - r.sqHead.Load()
	if unsent == 0 && !wait && r.sqFlags.Load()&sys.UringSQTaskrun == 0 {
		return over
	}
	r.sqTail.Store(r.tail)
	var least uint32
	if wait {
		least = 1
	}
	switch errno := sys.UringEnter(r.fd, unsent, least); errno {
	case 0, unix.EINTR:
	case unix.EAGAIN, unix.EBUSY, unix.ENOMEM:
		time.Sleep(time.Millisecond)
	default:
		// The call has become forbidden. What the kernel never saw fails; what
		// it did see still completes, and is found by polling.
		for ; r.tail != r.sqHead.Load(); r.tail-- {
			if tag := r.sqes[(r.tail-1)&uint32(len(r.sqes)-1)].UserData; tag == wakeTag {
				r.armed = false
			} else {
				r.ops[tag].Err = os.NewSyscallError("io_uring_enter", errno)
				over = append(over, r.retire(tag))
			}
		}
		r.sqTail.Store(r.tail)
		time.Sleep(time.Millisecond)
	}
	return over
}

func (r *ring) reap(over []*Op) []*Op {
	head, tail := r.cqHead.Load(), r.cqTail.Load()
	if head == tail {
		return over
	}
	for ; head != tail; head++ {
		cqe := &r.cqes[head&uint32(len(r.cqes)-1)]
		if cqe.UserData == wakeTag {
			var count [8]byte
			_, _ = unix.Read(r.event, count[:])
			r.armed = false
		} else if op := r.ops[cqe.UserData]; op.advance(int64(cqe.Res)) {
			over = append(over, r.retire(cqe.UserData))
		} else {
			r.prepare(op, cqe.UserData)
		}
	}
	r.cqHead.Store(head)
	return over
}

func (r *ring) retire(tag uint64) *Op {
	op := r.ops[tag]
	r.ops[tag] = nil
	r.free = append(r.free, uint32(tag))
	return op
}

func (r *ring) wake() {
	one := [8]byte{1}
	_, _ = unix.Write(r.event, one[:])
}

func (r *ring) close() {
	r.leaveTable()
	for _, mapping := range [][]byte{r.rings, r.array} {
		if mapping != nil {
			_ = unix.Munmap(mapping)
		}
	}
	if r.event >= 0 {
		unix.Close(r.event)
	}
	if r.fd >= 0 {
		nofork.Close(r.fd)
	}
	rings.Add(-1)
}
