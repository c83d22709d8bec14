package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/pending"
	"github.com/peerlane/peerlane/nvme"
)

const defaultWriteSize = 256 << 20

// target is an open file, of which a benchmark uses the first size bytes.
type target struct {
	path   string
	file   *os.File
	size   int64
	volume *nvme.Volume
	// dir is where files to write are made. file is then an empty one there, which shows the volume.
	dir string
}

// openTargets makes files to write large enough for largestBlock.
func openTargets(o Options, largestBlock int64) (targets []*target, err error) {
	for _, path := range o.Paths {
		t := &target{path: path, size: o.Size}
		targets = append(targets, t)
		if o.Write {
			if t.size == 0 {
				t.size = max(defaultWriteSize, largestBlock)
			}
			err = t.create()
		} else {
			err = t.open()
		}
		if err == nil {
			t.volume, err = nvme.Inspect(t.file)
		}
		if err != nil {
			closeTargets(targets)
			return nil, err
		}
	}
	return targets, nil
}

func closeTargets(targets []*target) {
	for _, t := range targets {
		t.file.Close()
	}
}

func (t *target) open() error {
	// Opening a pipe would wait for its other end.
	info, err := os.Stat(t.path)
	if err != nil {
		return err
	} else if kind := info.Mode().Type(); kind != 0 && kind != fs.ModeDevice {
		return fmt.Errorf("%s is not a regular file or block device", t.path)
	}
	if t.file, err = os.Open(t.path); err != nil {
		return err
	}
	length, err := t.file.Seek(0, io.SeekEnd)
	switch {
	case err != nil:
		return err
	case length == 0:
		return fmt.Errorf("%s is empty", t.path)
	case length < t.size:
		return fmt.Errorf("%s has only %d bytes, not %d", t.path, length, t.size)
	case t.size == 0:
		t.size = length
	}
	// Direct reads would write a fresh file's dirty pages out inside the time.
	_ = t.file.Sync()
	return nil
}

// create finds the directory to write in, and checks that it will do.
func (t *target) create() (err error) {
	dir := t.path
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		if _, err := os.Lstat(dir); err == nil {
			return &fs.PathError{Op: "create", Path: t.path,
				Err: fmt.Errorf("%w, and a benchmark never overwrites one; name a directory or a new file", fs.ErrExist)}
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		// Not filepath.Dir, which takes "link/.." for ".".
		dir, _ = filepath.Split(dir)
		dir += "."
	}
	if t.file, err = pending.Temp(dir); err != nil {
		return err
	}
	t.dir = dir

	// Filling the disk first, to find out, would harm its other users.
	var space unix.Statfs_t
	if unix.Fstatfs(int(t.file.Fd()), &space) == nil && space.Blocks > 0 {
		if free := space.Bavail * uint64(space.Bsize); uint64(t.size) > free {
			return fmt.Errorf("%s has room for %d bytes, not %d; ask for a smaller size", t.path, free, t.size)
		}
	}
	return nil
}

// writeNoise writes bytes that no drive or file system can compress.
func writeNoise(ctx context.Context, to io.WriterAt, size int64) error {
	chunk := make([]byte, min(size, 1<<20))
	rand.NewChaCha8([32]byte{}).Read(chunk)
	for at := int64(0); at < size; at += int64(len(chunk)) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if _, err := to.WriteAt(chunk[:min(int64(len(chunk)), size-at)], at); err != nil {
			return err
		}
	}
	return nil
}

// warnings say why the target's figures may not be a drive's.
func (t *target) warnings() (warnings []string) {
	if hole, err := t.file.Seek(0, unix.SEEK_HOLE); err == nil && hole < t.size {
		warnings = append(warnings, t.path+" has holes or unwritten blocks, which no drive has to read; write all of it first")
	}
	if v := t.volume; v.OffsetAlign == 0 && (v.AlignKnown || v.FileSystem == "tmpfs") {
		warnings = append(warnings, t.path+" has no direct I/O, so this measures the page cache")
	}
	return warnings
}
