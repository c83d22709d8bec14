package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// chooseDirectory keeps the files for the next run if they lie under build/,
// and leaves nothing in a directory of the user's.
func (c *contest) chooseDirectory(parent string) (err error) {
	if parent == "" {
		c.dir = filepath.Join(c.programs, "files")
		return os.MkdirAll(c.dir, 0o755)
	}
	if parent, err = filepath.Abs(parent); err == nil {
		c.dir, err = c.makeTemporary(parent)
	}
	return err
}

func (c *contest) makeTemporary(parent string) (string, error) {
	dir, err := os.MkdirTemp(parent, "peerlane-bench-")
	if err == nil {
		c.temporary = append(c.temporary, dir)
	}
	return dir, err
}

func (c *contest) removeTemporary() {
	for _, dir := range c.temporary {
		os.RemoveAll(dir)
	}
}

// A source makes a file on first use, and returns its path.
type source func() (string, error)

func (c *contest) large() (string, error) { return c.coldFile("large", c.size) }
func (c *contest) small() (string, error) { return c.coldFile("small", c.size/10) }

func (c *contest) coldFile(name string, size int64) (string, error) {
	path, err := c.file(c.dir, name, size)
	if err != nil {
		return "", err
	}
	return path, withFile(path, evict)
}

// wholeSize is that of the files that are loaded warm or saved: 1 GiB by default.
func (c *contest) wholeSize() int64 { return min(c.size*2/5, 1<<30) }

// warm is read through the page cache each time that it is asked for.
func (c *contest) warm() (string, error) {
	path, err := c.file(c.dir, "warm", c.wholeSize())
	if err != nil {
		return "", err
	}
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	_, err = io.Copy(io.Discard, f)
	return path, err
}

func (c *contest) tmpfs() (string, error) {
	const parent = "/dev/shm"
	if path, ok := c.files["tmpfs"]; ok {
		return path, nil
	}
	var fs unix.Statfs_t
	if unix.Statfs(parent, &fs) != nil || fs.Type != unix.TMPFS_MAGIC || int64(fs.Bavail)*fs.Bsize < c.wholeSize() {
		return "", notRun{fmt.Errorf("%s is not a tmpfs with %d MiB free", parent, c.wholeSize()>>20)}
	}
	dir, err := c.makeTemporary(parent)
	if err != nil {
		return "", err
	}
	return c.file(dir, "tmpfs", c.wholeSize())
}

func (c *contest) file(dir, name string, size int64) (string, error) {
	path := filepath.Join(dir, name)
	if info, err := os.Stat(path); err != nil || info.Size() != size {
		if err := c.write(path, size); err != nil {
			return "", errors.Join(err, os.Remove(path))
		}
	}
	c.files[name] = path
	return path, nil
}

// write fills every block, since a hole is read without the drive. A file that
// was cut short has the wrong size, and is written again.
func (c *contest) write(path string, size int64) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	defer f.Close()
	chunk := make([]byte, 1<<20)
	for at := int64(0); at < size; at += int64(len(chunk)) {
		fill(chunk, at)
		if _, err := f.Write(chunk); err != nil || c.ctx.Err() != nil {
			return errors.Join(err, c.ctx.Err())
		}
	}
	if err := f.Sync(); err != nil {
		return err
	}
	return evict(int(f.Fd()))
}

func evict(fd int) error { return unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED) }

func withFile(path string, do func(fd int) error) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return do(int(f.Fd()))
}
