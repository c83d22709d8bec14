package disk

import (
	"fmt"
	"io"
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
	// owner closes it, if it came as an os.File.
	owner io.Closer

	// A shared one is a duplicate of a caller's, whose flags and position are the caller's too.
	shared        bool
	inode         inode
	flags, source int // what it was made with, and from which descriptor, or -1
}

type inode struct{ device, number uint64 }

func newDescriptor(fd int, owner io.Closer) *descriptor {
	return &descriptor{File: uring.File{FD: fd, Align: 1}, owner: owner, flags: -1, source: -1}
}

func (d *descriptor) close() error {
	if d.owner != nil {
		return d.owner.Close()
	}
	return unix.Close(d.FD)
}

func inodeIn(s *unix.Statx_t) inode { return inode{unix.Mkdev(s.Dev_major, s.Dev_minor), s.Ino} }

// Closing any descriptor of a file drops all of the process's classic fcntl locks
// on it. So ours is kept open if the file may have a lock, until the process
// has no other descriptor through which it could hold or take one. Meanwhile it
// serves the file's next opening or adoption, so that they do not pile up.
var kept struct {
	sync.Mutex
	files    map[inode]*keptFile
	sweeping bool
}

// keptSweep is how often the other descriptors are looked for.
const keptSweep = 250 * time.Millisecond

type keptFile struct {
	descriptors []*descriptor
	other       int // a descriptor that was not kept when last seen
}

// lastingFlags are those that make a difference to a descriptor once it is open.
const lastingFlags = unix.O_ACCMODE | unix.O_DIRECT | unix.O_SYNC | unix.O_DSYNC | unix.O_APPEND

// borrow opens a descriptor's file again with some flags, or with shared, duplicates it.
func borrow(fd int, stat *unix.Statx_t, flags int, shared bool) (*descriptor, error) {
	if !shared {
		flags &= lastingFlags
	}
	id := inodeIn(stat)
	own := takeKept(id, func(k *descriptor) bool {
		if !k.shared {
			return !shared && k.flags == flags
		}
		// A duplicate serves only for the descriptor that it is one of.
		now, err := unix.FcntlInt(uintptr(k.FD), unix.F_GETFL, 0)
		return shared && k.source == fd && err == nil && now == flags
	})
	if own < 0 {
		var err error
		if shared {
			own, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		} else {
			own, err = unix.Open(fmt.Sprintf("/proc/self/fd/%d", fd), flags|unix.O_CLOEXEC, 0)
		}
		if err != nil {
			return nil, err
		}
	}
	d := newDescriptor(own, nil)
	d.shared, d.inode, d.flags, d.source = shared, id, flags, fd
	return d, nil
}

// reopenKept does what opening a path would, with a kept descriptor. It returns -1 if none serves.
func reopenKept(path string, flags int) (fd int) {
	kept.Lock()
	none := len(kept.files) == 0
	kept.Unlock()
	if none || flags&^(lastingFlags|unix.O_CREAT|unix.O_TRUNC|unix.O_NOFOLLOW|unix.O_CLOEXEC|unix.O_NONBLOCK) != 0 {
		return -1
	}
	var stat unix.Statx_t
	lookUp, rights := 0, [...]uint32{unix.R_OK, unix.W_OK, unix.R_OK | unix.W_OK, unix.R_OK | unix.W_OK}[flags&unix.O_ACCMODE]
	if flags&unix.O_NOFOLLOW != 0 {
		lookUp = unix.AT_SYMLINK_NOFOLLOW
	}
	if unix.Statx(unix.AT_FDCWD, path, lookUp, unix.STATX_INO, &stat) != nil || unix.Faccessat(unix.AT_FDCWD, path, rights, unix.AT_EACCESS) != nil {
		return -1
	}
	return takeKept(inodeIn(&stat), func(k *descriptor) bool {
		return !k.shared && k.flags == flags&lastingFlags && (flags&unix.O_TRUNC == 0 || unix.Ftruncate(k.FD, 0) == nil)
	})
}

func takeKept(id inode, suits func(*descriptor) bool) (fd int) {
	kept.Lock()
	defer kept.Unlock()
	f := kept.files[id]
	for i := 0; f != nil && i < len(f.descriptors); i++ {
		if k := f.descriptors[i]; suits(k) {
			f.descriptors = slices.Delete(f.descriptors, i, i+1)
			if !k.shared {
				_, _ = unix.FcntlInt(uintptr(k.FD), unix.F_SETFL, k.flags) // its last user may have added O_DIRECT
			}
			return k.FD
		}
	}
	return -1
}

// firstLock returns a lock on the file. Asked in this way, Linux names the process's own classic locks too.
func (d *descriptor) firstLock() (lock unix.Flock_t, found bool) {
	lock.Type = unix.F_WRLCK
	found = unix.FcntlFlock(uintptr(d.FD), unix.F_OFD_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
	return lock, found
}

// release closes the descriptor, or keeps it if the file has a lock, or the caller may be taking one.
func (d *descriptor) release(mayBeLocking bool) error {
	if _, locked := d.firstLock(); !locked && !mayBeLocking {
		return d.close()
	}
	kept.Lock()
	defer kept.Unlock()
	if kept.files == nil {
		kept.files = map[inode]*keptFile{}
	}
	if kept.files[d.inode] == nil {
		kept.files[d.inode] = &keptFile{other: d.source}
	}
	if kept.files[d.inode].descriptors = append(kept.files[d.inode].descriptors, d); !kept.sweeping {
		kept.sweeping = true
		time.AfterFunc(keptSweep, sweepKept)
	}
	return nil
}

// sweepKept closes the kept descriptors of files that the process has no others of.
func sweepKept() {
	kept.Lock()
	defer kept.Unlock()
	ours, lone := map[int]bool{}, map[inode]*keptFile{}
	for _, f := range kept.files {
		for _, d := range f.descriptors {
			ours[d.FD] = true
		}
	}
	for id, f := range kept.files {
		if len(f.descriptors) == 0 {
			delete(kept.files, id)
		} else if ours[f.other] || inodeOf(f.other) != id {
			lone[id] = f
		}
	}
	if len(lone) > 0 && findOthers(lone, ours) == nil {
		for id, f := range lone {
			// The search takes time, in which the file may have been opened and locked.
			if lock, found := f.descriptors[0].firstLock(); found && int(lock.Pid) == os.Getpid() {
				continue
			}
			for _, d := range f.descriptors {
				_ = d.close()
			}
			delete(kept.files, id)
		}
	}
	if kept.sweeping = len(kept.files) > 0; kept.sweeping {
		time.AfterFunc(keptSweep, sweepKept)
	}
}

// findOthers takes out of lone the files that have a descriptor besides ours.
func findOthers(lone map[inode]*keptFile, ours map[int]bool) error {
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if id := inodeOf(fd); !ours[fd] && lone[id] != nil {
			lone[id].other = fd
			delete(lone, id)
		}
	}
	return err
}

// inodeOf asks no server, and returns the zero value for a closed descriptor.
func inodeOf(fd int) inode {
	var s unix.Statx_t
	_ = unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &s)
	return inodeIn(&s)
}
