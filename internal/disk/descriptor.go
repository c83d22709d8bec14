package disk

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/uring"
)

// descriptor is one way into a file.
type descriptor struct {
	uring.File
	file  *os.File
	close func() error
	// A borrowed descriptor was made from a caller's. A shared one is a duplicate,
	// whose flags and position are the caller's too.
	borrowed, shared bool
}

func newDescriptor(file *os.File, close func() error) *descriptor {
	return &descriptor{File: uring.File{FD: int(file.Fd()), Align: 1}, file: file, close: close}
}

// Closing any descriptor of a file drops all of the process's classic fcntl locks
// on it. So a borrowed one is kept open if the file has a lock, until the process
// has no other descriptor through which it could hold or take one. Meanwhile it
// serves the file's next adoption, so that they do not pile up.
var kept struct {
	sync.Mutex
	files    map[inode]*keptFile
	sweeping bool
}

// keptSweep is how often the other descriptors are looked for.
const keptSweep = 250 * time.Millisecond

type inode struct{ device, number uint64 }

type keptFile struct {
	descriptors []keptDescriptor
	other       int // a descriptor that was not ours when last seen
}

type keptDescriptor struct {
	file   *os.File
	flags  int
	shared bool
}

// borrow opens a descriptor's file again with some flags, or with shared, duplicates it.
func borrow(fd int, name string, stat *unix.Stat_t, flags int, shared bool) (*descriptor, error) {
	if !shared {
		flags &= unix.O_ACCMODE | unix.O_DIRECT | unix.O_SYNC | unix.O_DSYNC | unix.O_APPEND
	}
	id, k := inode{stat.Dev, stat.Ino}, keptDescriptor{flags: flags, shared: shared}
	if k.file = takeKept(id, k); k.file == nil {
		var own int
		var err error
		if shared {
			own, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		} else {
			own, err = unix.Open(fmt.Sprintf("/proc/self/fd/%d", fd), flags|unix.O_CLOEXEC, 0)
		}
		if err != nil {
			return nil, err
		}
		k.file = os.NewFile(uintptr(own), name)
	}
	d := newDescriptor(k.file, func() error { return closeOrKeep(id, k, fd) })
	d.borrowed, d.shared = true, shared
	return d, nil
}

func takeKept(id inode, like keptDescriptor) *os.File {
	kept.Lock()
	defer kept.Unlock()
	f := kept.files[id]
	for i := 0; f != nil && i < len(f.descriptors); i++ {
		if k := f.descriptors[i]; k.flags == like.flags && k.shared == like.shared {
			f.descriptors = slices.Delete(f.descriptors, i, i+1)
			if !k.shared {
				_, _ = unix.FcntlInt(k.file.Fd(), unix.F_SETFL, k.flags) // its last user may have added O_DIRECT
			}
			return k.file
		}
	}
	return nil
}

func closeOrKeep(id inode, k keptDescriptor, callers int) error {
	// Asked in this way, the process's own classic locks count as conflicts.
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if unix.FcntlFlock(k.file.Fd(), unix.F_OFD_GETLK, &lock) != nil || lock.Type == unix.F_UNLCK {
		return k.file.Close()
	}
	kept.Lock()
	defer kept.Unlock()
	if kept.files == nil {
		kept.files = map[inode]*keptFile{}
	}
	if kept.files[id] == nil {
		kept.files[id] = &keptFile{other: callers}
	}
	if kept.files[id].descriptors = append(kept.files[id].descriptors, k); !kept.sweeping {
		kept.sweeping = true
		time.AfterFunc(keptSweep, sweepKept)
	}
	return nil
}

func sweepKept() {
	kept.Lock()
	defer kept.Unlock()
	for id, f := range kept.files {
		if len(f.descriptors) == 0 || !f.hasOther(id) {
			for _, k := range f.descriptors {
				_ = k.file.Close()
			}
			delete(kept.files, id)
		}
	}
	if kept.sweeping = len(kept.files) > 0; kept.sweeping {
		time.AfterFunc(keptSweep, sweepKept)
	}
}

// hasOther reports whether the process has the file open by a descriptor that is
// not kept, or may have.
func (f *keptFile) hasOther(id inode) bool {
	isOther := func(fd int) bool {
		var s unix.Statx_t
		return unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &s) == nil &&
			id == inode{unix.Mkdev(s.Dev_major, s.Dev_minor), s.Ino} &&
			!slices.ContainsFunc(f.descriptors, func(k keptDescriptor) bool { return int(k.file.Fd()) == fd })
	}
	if isOther(f.other) {
		return true
	}
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if f.other, _ = strconv.Atoi(entry.Name()); isOther(f.other) {
			return true
		}
	}
	return err != nil
}
