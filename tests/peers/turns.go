package main

import (
	"io"
	"math/rand/v2"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
)

// burst is so short that both sides meet the machine in the same mood, which whole runs do not.
const burst = 50

// A fetch reads the index'th block of some files into a slot of a buffer.
type fetch func(index, slot int64) error

// inTurns times bursts of each side's fetches, of random blocks, and checks each burst outside the time.
func (c *contest) inTurns(buffer *peerlane.Buffer, blocks int64, sides ...fetch) (ours, peer figures, err error) {
	block := buffer.Size() / burst
	var took [2]time.Duration
	var indexes [burst]int64
	turn := 0
	// Each side's first turn touches the buffer and makes the queue, and does not count.
	for ; turn < 4 || turn%2 == 1 || took[0]+took[1] < c.duration; turn++ {
		for slot := range indexes {
			indexes[slot] = rand.Int64N(blocks)
		}
		start := time.Now()
		for slot, index := range indexes {
			if err := sides[turn%2](index, int64(slot)); err != nil {
				return nil, nil, err
			}
		}
		if turn >= 2 {
			took[turn%2] += time.Since(start)
		}
		for slot, index := range indexes {
			if err := check(buffer.Bytes()[int64(slot)*block:][:block], index*block); err != nil {
				return nil, nil, err
			}
		}
	}
	fetches := float64((turn/2 - 1) * burst)
	return figures{latency: took[0].Seconds() * 1e6 / fetches}, figures{latency: took[1].Seconds() * 1e6 / fetches}, nil
}

// pread fills data.
func pread(fd int, data []byte, offset int64) error {
	n, err := unix.Pread(fd, data, offset)
	if err == nil && n < len(data) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// smallReads holds single reads of 4 KiB against bare system calls into the same buffer.
func (c *contest) smallReads(cached bool) pair {
	const block = 4096
	from, flag, judge := c.large, unix.O_DIRECT, cold
	if cached {
		from, flag, judge = c.warm, 0, warm
	}
	return func() (ours, peer figures, err error) {
		m, file, err := c.open(from, peerlane.PolicyAuto)
		if err != nil {
			return nil, nil, err
		}
		defer m.Close()
		bare, err := os.OpenFile(file.Name(), flag, 0)
		if err != nil {
			return nil, nil, notRun{err}
		}
		defer bare.Close()
		size, err := file.Size()
		if err != nil {
			return nil, nil, err
		}
		buffer, err := m.AllocHost(burst * block)
		if err != nil {
			return nil, nil, err
		}
		fd, memory := int(bare.Fd()), buffer.Bytes()
		return c.inTurns(buffer, size/block, func(index, slot int64) error {
			return judge(m.Read(c.ctx, peerlane.Request{
				File: file, FileOffset: index * block, Buffer: buffer, BufferOffset: slot * block, Length: block, BypassCache: !cached,
			}))
		}, func(index, slot int64) error { return pread(fd, memory[slot*block:][:block], index*block) })
	}
}
