package main

import (
	"errors"
	"os"
	"time"

	"github.com/peerlane/peerlane"
)

// readWarm times reads of a whole cached file, each in one request, on the host or the staged route.
func (c *contest) readWarm(from source, route peerlane.Route) side {
	return func() (figures, error) {
		m, file, err := c.open(from, peerlane.PolicyStaged)
		if err != nil {
			return nil, err
		}
		defer m.Close()
		buffer, err := c.allocate(m, route, c.wholeSize())
		if err != nil {
			return nil, err
		}
		return c.repeat(buffer, func() error {
			return warm(m.Read(c.ctx, peerlane.Request{File: file, Buffer: buffer, Length: buffer.Size()}))
		})
	}
}

// readPlainly is one thread's system call, into the memory that readWarm gets.
func (c *contest) readPlainly() (figures, error) {
	m, file, err := c.open(c.warm, peerlane.PolicyStaged)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	buffer, err := m.AllocHost(c.wholeSize())
	if err != nil {
		return nil, err
	}
	bare, err := os.Open(file.Name())
	if err != nil {
		return nil, err
	}
	defer bare.Close()
	return c.repeat(buffer, func() error { return pread(int(bare.Fd()), buffer.Bytes(), 0) })
}

// repeat times passes that fill a buffer, after one that faults it in and grows the pools.
func (c *contest) repeat(buffer *peerlane.Buffer, pass func() error) (figures, error) {
	if err := pass(); err != nil {
		return nil, err
	} else if err := checkBuffer(buffer, 0); err != nil {
		return nil, err
	}
	var bytes int64
	var took time.Duration
	for start := time.Now(); took < c.duration/2; took = time.Since(start) {
		if err := errors.Join(pass(), c.ctx.Err()); err != nil {
			return nil, err
		}
		bytes += buffer.Size()
	}
	return figures{speed: float64(bytes) / took.Seconds() / 1e9}, checkBuffer(buffer, 0)
}
