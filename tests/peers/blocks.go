package main

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/peerlane/peerlane"
)

const (
	blockCount = 100_000
	blockSize  = 8192
)

// blockList is what a database asks for: runs of 1 to 32 blocks with gaps of 1
// to 32 between them, to be packed side by side in the buffer.
func blockList(file *peerlane.File, buffer *peerlane.Buffer) []peerlane.Request {
	random := rand.New(rand.NewPCG(1, 2))
	requests := make([]peerlane.Request, 0, blockCount)
	for at := int64(0); len(requests) < blockCount; at += (1 + random.Int64N(32)) * blockSize {
		for range min(1+random.IntN(32), blockCount-len(requests)) {
			requests = append(requests, peerlane.Request{
				File: file, FileOffset: at, Buffer: buffer, BufferOffset: int64(len(requests)) * blockSize, Length: blockSize, BypassCache: true,
			})
			at += blockSize
		}
	}
	return requests
}

// oneRange is as many bytes with no gap: the most that a batch can hope for.
func oneRange(file *peerlane.File, buffer *peerlane.Buffer) []peerlane.Request {
	return []peerlane.Request{{File: file, Buffer: buffer, Length: blockCount * blockSize, BypassCache: true}}
}

// readBlocks times a list, with at most window requests outstanding.
func (c *contest) readBlocks(list func(*peerlane.File, *peerlane.Buffer) []peerlane.Request, options peerlane.BatchOptions, window int) side {
	return func() (figures, error) {
		if end := blockList(nil, nil)[blockCount-1].FileOffset + blockSize; end > c.size {
			return nil, notRun{fmt.Errorf("it needs a file of over %d MiB", end>>20)}
		}
		m, file, err := c.open(c.large, peerlane.PolicyAuto)
		if err != nil {
			return nil, err
		}
		defer m.Close()
		buffer, err := m.AllocHost(blockCount * blockSize)
		if err != nil {
			return nil, err
		}
		batch, err := m.NewBatch(&options)
		if err != nil {
			return nil, err
		}
		// A first pass touches the buffer and grows the batch.
		requests := list(file, buffer)
		if err := c.feed(batch, requests, window); err != nil {
			return nil, err
		}
		clear(buffer.Bytes())

		start := time.Now()
		if err := c.feed(batch, requests, window); err != nil {
			return nil, err
		}
		took := time.Since(start)
		for _, q := range requests {
			if err := check(buffer.Bytes()[q.BufferOffset:][:q.Length], q.FileOffset); err != nil {
				return nil, err
			}
		}
		return figures{speed: blockCount * blockSize / took.Seconds() / 1e9}, nil
	}
}

// open returns a manager with a file open.
func (c *contest) open(from source, policy peerlane.Policy) (*peerlane.Manager, *peerlane.File, error) {
	path, err := from()
	if err != nil {
		return nil, nil, err
	}
	m, err := peerlane.New(&peerlane.Options{Policy: policy})
	if err != nil {
		return nil, nil, err
	}
	file, err := m.Open(path)
	if err != nil {
		m.Close()
		return nil, nil, err
	}
	return m, file, nil
}

func (c *contest) allocate(m *peerlane.Manager, route peerlane.Route, size int64) (*peerlane.Buffer, error) {
	if route == peerlane.Host {
		return m.AllocHost(size)
	}
	return m.Alloc(c.ctx, c.gpu, size)
}

// feed runs cold reads, with at most window outstanding.
func (c *contest) feed(batch *peerlane.Batch, requests []peerlane.Request, window int) error {
	done := make([]peerlane.Completion, min(window, 1024))
	for flying := 0; flying+len(requests) > 0; {
		if n := min(window-flying, len(requests)); n > 0 {
			if err := batch.Read(c.ctx, requests[:n]); err != nil {
				return err
			}
			requests, flying = requests[n:], flying+n
		}
		n, err := batch.Wait(c.ctx, done)
		if err != nil {
			return err
		}
		for i := range n {
			if err := cold(done[i].Result, done[i].Err); err != nil {
				return err
			}
		}
		flying -= n
	}
	return nil
}
