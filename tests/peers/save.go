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

func (c *contest) saved() string { return filepath.Join(c.dir, "saved") }

// discardSaved also commits the removal, or the other side's fsync would have to.
func (c *contest) discardSaved() {
	os.Remove(c.saved())
	_ = withFile(c.dir, unix.Fsync)
}

// save times Create, Write and Publish, and then reads the file back from the drive.
func (c *contest) save() (figures, error) {
	m, err := peerlane.New(nil)
	if err != nil {
		return nil, err
	}
	c.discardSaved()
	defer c.discardSaved()
	defer m.Close()
	q := peerlane.Request{Length: c.wholeSize(), BypassCache: true}
	if q.Buffer, err = m.AllocHost(q.Length); err != nil {
		return nil, err
	}
	fill(q.Buffer.Bytes(), 0)

	start := time.Now()
	if q.File, err = m.Create(c.saved(), 0o644); err != nil {
		return nil, err
	} else if _, err := m.Write(c.ctx, q); err != nil {
		return nil, err
	} else if err := q.File.Publish(); err != nil {
		return nil, err
	}
	took := time.Since(start)

	clear(q.Buffer.Bytes())
	if q.File, err = m.Open(c.saved()); err == nil {
		_, err = m.Read(c.ctx, q)
	}
	return figures{speed: float64(q.Length) / took.Seconds() / 1e9}, errors.Join(err, checkBuffer(q.Buffer, 0))
}

// fioSave writes a new file. fio's time includes the final fsync, but not creating the file or reserving its space.
func (c *contest) fioSave() side {
	run := func(settings string) (figures, error) {
		c.discardSaved()
		defer c.discardSaved()
		return c.runFio(c.saved(), fmt.Sprintf("%s --rw=write --size=%d --end_fsync=1 --scramble_buffers=0 --gtod_reduce=1", settings, c.wholeSize()))
	}
	best := c.fastest("fio", "saving", []string{
		uring + " --direct=1 --bs=1M --iodepth=16", uring + " --direct=1 --bs=4M --iodepth=32", "--ioengine=psync --bs=4M",
	}, run)
	return func() (figures, error) {
		settings, err := best()
		if err != nil {
			return nil, err
		}
		return run(settings)
	}
}
