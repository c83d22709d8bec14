package main

import (
	"math/rand/v2"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
)

const (
	againstPread = "× pread's time"
	// burst is so short that both sides meet the disk in the same mood, which whole runs do not.
	burst = 50
)

// overhead holds single reads against bare system calls, in one process.
func (c *contest) overhead() (figures, error) {
	const block = 4096
	m, file, err := c.open(peerlane.PolicyAuto)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	bare, err := os.OpenFile(file.Name(), unix.O_DIRECT, 0)
	if err != nil {
		return nil, notRun{err}
	}
	defer bare.Close()
	size, err := file.Size()
	if err != nil {
		return nil, err
	}
	buffer, err := m.AllocHost(block)
	if err != nil {
		return nil, err
	}

	fd := int(bare.Fd())
	sides := [2]func(offset int64) error{
		func(offset int64) error {
			_, err := m.Read(c.ctx, peerlane.Request{File: file, FileOffset: offset, Buffer: buffer, Length: block})
			return err
		},
		func(offset int64) error {
			_, err := unix.Pread(fd, buffer.Bytes(), offset)
			return err
		},
	}
	var took [2]time.Duration
	for turn := 0; turn%2 == 1 || took[0]+took[1] < c.duration; turn++ {
		start := time.Now()
		for range burst {
			if err := sides[turn%2](rand.Int64N(size/block) * block); err != nil {
				return nil, err
			}
		}
		took[turn%2] += time.Since(start)
	}
	return figures{againstPread: took[0].Seconds() / took[1].Seconds()}, nil
}
