package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
)

const (
	smallFile = 64 << 10
	fileRate  = "files per ms"
	// A batch has up to openFiles open, and submits them in groups of submitFiles.
	openFiles, submitFiles = 128, 16
)

func (c *contest) fileCount() int64 { return min(c.size/smallFile, 10_000) }

// smallFiles returns cold files. Laid end to end, they would be the start of the large one.
func (c *contest) smallFiles() (paths []string, err error) {
	dir := filepath.Join(c.dir, "many")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	data := make([]byte, smallFile)
	for i := range c.fileCount() {
		paths = append(paths, filepath.Join(dir, fmt.Sprint(i)))
		if info, err := os.Stat(paths[i]); err != nil || info.Size() != smallFile {
			fill(data, i*smallFile)
			if err := errors.Join(c.ctx.Err(), os.WriteFile(paths[i], data, 0o644)); err != nil {
				return nil, err
			}
		}
	}
	// One flush for all spares each file its own.
	if err := withFile(dir, unix.Syncfs); err != nil {
		return nil, err
	}
	for _, path := range paths {
		if err := withFile(path, evict); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

func readByHand(path string, into []byte) error {
	fd, err := unix.Open(path, unix.O_DIRECT|unix.O_CLOEXEC, 0)
	if err != nil {
		return notRun{err}
	}
	defer unix.Close(fd)
	return pread(fd, into, 0)
}

// dataset is the small files, and a touched buffer with slots for them.
type dataset struct {
	*peerlane.Manager
	paths  []string
	buffer *peerlane.Buffer
}

func (c *contest) newDataset(slots int64) (d dataset, err error) {
	if d.paths, err = c.smallFiles(); err != nil {
		return d, err
	}
	if d.Manager, err = peerlane.New(nil); err != nil {
		return d, err
	}
	if d.buffer, err = d.AllocHost(slots * smallFile); err != nil {
		return d, errors.Join(err, d.Close())
	}
	clear(d.buffer.Bytes())
	return d, nil
}

func (d dataset) byHand(index, slot int64) error {
	return readByHand(d.paths[index], d.buffer.Bytes()[slot*smallFile:][:smallFile])
}

// request leaves BypassCache unset, so that asking the cache is part of the cost.
func (d dataset) request(index, slot int64) (peerlane.Request, error) {
	file, err := d.Open(d.paths[index])
	return peerlane.Request{File: file, Buffer: d.buffer, BufferOffset: slot * smallFile, Length: smallFile, Tag: uint64(index)}, err
}

func (c *contest) openEach() (ours, peer figures, err error) {
	d, err := c.newDataset(burst)
	if err != nil {
		return nil, nil, err
	}
	defer d.Close()
	return c.inTurns(d.buffer, c.fileCount(), func(index, slot int64) error {
		q, err := d.request(index, slot)
		if err != nil {
			return err
		}
		defer q.File.Close()
		return cold(d.Read(c.ctx, q))
	}, d.byHand)
}

// openAll times one pass over all the files, each into a slot of its own.
func (c *contest) openAll(pass func(dataset) error) side {
	return func() (figures, error) {
		d, err := c.newDataset(c.fileCount())
		if err != nil {
			return nil, err
		}
		defer d.Close()
		start := time.Now()
		if err := pass(d); err != nil {
			return nil, err
		}
		took := time.Since(start)
		return figures{fileRate: float64(len(d.paths)) / took.Seconds() / 1e3}, checkBuffer(d.buffer, 0)
	}
}

func passByHand(d dataset) (err error) {
	for i := int64(0); i < int64(len(d.paths)) && err == nil; i++ {
		err = d.byHand(i, i)
	}
	return err
}

func (c *contest) passInBatch(d dataset) error {
	batch, err := d.NewBatch(nil)
	if err != nil {
		return err
	}
	requests, done := make([]peerlane.Request, len(d.paths)), make([]peerlane.Completion, openFiles)
	for opened, closed := 0, 0; closed < len(requests); {
		for opened < len(requests) && opened-closed <= openFiles-submitFiles {
			first := opened
			for ; opened < min(first+submitFiles, len(requests)); opened++ {
				if requests[opened], err = d.request(int64(opened), int64(opened)); err != nil {
					return err
				}
			}
			if err := batch.Read(c.ctx, requests[first:opened]); err != nil {
				return err
			}
		}
		n, err := batch.Wait(c.ctx, done)
		if err != nil {
			return err
		}
		for i := range n {
			if err := errors.Join(cold(done[i].Result, done[i].Err), requests[done[i].Tag].File.Close()); err != nil {
				return err
			}
		}
		closed += n
	}
	return nil
}
