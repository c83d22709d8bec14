package model

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"io"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// Serve is the neighbour: a plain program that reads and writes the file with
// pread(2) and pwrite(2), as [Run] tells it over conn, until that is closed. With
// mapped, it stores through a shared mapping wherever the file already has bytes.
func Serve(conn io.ReadWriter, file *os.File, mapped bool) error {
	in, out := gob.NewDecoder(conn), gob.NewEncoder(conn)
	p := &program{file: file, mapped: mapped, room: make([]byte, 128<<10)}
	defer p.unmap()
	for {
		var j job
		if err := in.Decode(&j); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if err := out.Encode(outcome{}); err != nil {
			return err
		}
		var err error
		stop := make(chan struct{})
		go func() {
			defer close(stop)
			err = in.Decode(new(job))
		}()
		o := p.repeat(&j, stop)
		if <-stop; err != nil {
			return err
		}
		if err := out.Encode(o); err != nil {
			return err
		}
	}
}

// program is the state of [Serve].
type program struct {
	file    *os.File
	mapped  bool
	mapping []byte
	room    []byte
	// warmed is how much of the warm range has been read.
	warmed int64
}

// eager is how long the neighbour works without a pause, which would let a short
// step go by unseen. After that, it leaves the processors to the step.
const eager = time.Millisecond

// repeat does a job at least once, and until it is stopped.
func (p *program) repeat(j *job, stop <-chan struct{}) outcome {
	o := outcome{Mark: j.Mark}
	for start := time.Now(); ; {
		if err := p.pass(j, &o); err != nil {
			o.Fault = err.Error()
			return o
		}
		var pause time.Duration
		if len(j.Watch) == 0 && time.Since(start) > eager {
			pause = eager
		}
		select {
		case <-stop:
			return o
		case <-time.After(pause):
			runtime.Gosched()
		}
	}
}

// pass does each part of a job once.
func (p *program) pass(j *job, o *outcome) error {
	if err := p.watch(j); err != nil {
		return err
	}
	if warm := (span{j.Warm[0], j.Warm[1]}); warm.length() > 0 {
		if p.warmed >= warm.length() {
			p.warmed = 0
		}
		n, err := p.file.ReadAt(p.room[:min(int64(len(p.room)), warm.length()-p.warmed)], warm.from+p.warmed)
		if p.warmed += int64(n); err != nil {
			return fmt.Errorf("reading within the file's %d bytes: %w", j.Size, err)
		}
	}
	first, before := o.Writes == 0, o.Mark
	o.Mark = o.Mark%255 + 1
	for spot := range j.spots {
		data := p.room[:spot.length()]
		if !first {
			if _, err := p.file.ReadAt(data, spot.from); err != nil {
				return fmt.Errorf("its %d bytes at %d are gone: %w", len(data), spot.from, err)
			} else if bytes.Count(data, []byte{before}) != len(data) {
				return fmt.Errorf("it wrote %#02x at %d, and finds % x", before, spot.from, data)
			}
		}
		for i := range data {
			data[i] = o.Mark
		}
		if err := p.store(data, spot.from, j.Size); err != nil {
			return err
		}
		o.Writes++
	}
	return nil
}

// watch follows the end of the file. No write has a zero, so one there was written by nobody.
func (p *program) watch(j *job) error {
	for len(j.Watch) > 0 {
		next := &j.Watch[0]
		n, err := p.file.ReadAt(p.room[:min(int64(len(p.room)), next[1]-next[0])], next[0])
		if bytes.IndexByte(p.room[:n], 0) >= 0 && AwaitXFSWrite(p.file) {
			n, err = p.file.ReadAt(p.room[:n], next[0])
		}
		if i := bytes.IndexByte(p.room[:n], 0); i >= 0 {
			return fmt.Errorf("the file has grown from %d bytes over byte %d, which nobody has written", j.Size, next[0]+int64(i))
		}
		if next[0] += int64(n); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		} else if next[0] == next[1] {
			j.Watch = j.Watch[1:]
		}
	}
	return nil
}

// AwaitXFSWrite waits for the end of any write(2) to a file, which must be open for
// writing, and reports whether it is on XFS. While a direct write that got several extents
// ends, XFS shows the new length before the later ones' bytes. Any program's write does that.
func AwaitXFSWrite(file *os.File) bool {
	var fs unix.Statfs_t
	return unix.Fstatfs(int(file.Fd()), &fs) == nil && fs.Type == unix.XFS_SUPER_MAGIC &&
		unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, 1) == nil
}

func (p *program) store(data []byte, at, size int64) (err error) {
	if !p.mapped || at+int64(len(data)) > size {
		_, err = p.file.WriteAt(data, at)
		return err
	}
	if size > int64(len(p.mapping)) {
		p.unmap()
		if p.mapping, err = unix.Mmap(int(p.file.Fd()), 0, int(up(size, DefaultSize)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
			return os.NewSyscallError("mmap", err)
		}
		_ = unix.Madvise(p.mapping, unix.MADV_HUGEPAGE) // for the largest folios, where there are any
	}
	copy(p.mapping[at:], data)
	return nil
}

func (p *program) unmap() {
	if p.mapping != nil {
		_ = unix.Munmap(p.mapping)
		p.mapping = nil
	}
}
