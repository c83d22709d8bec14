package model

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/peerlane/peerlane"
)

// countdown is a context that ends when it has been asked often enough whether it has.
type countdown struct {
	context.Context
	cancel func()
	left   atomic.Int64
}

func (c *countdown) Err() error {
	if c.left.Add(-1) < 0 {
		c.cancel()
	}
	return c.Context.Err()
}

func (m *model) requestsOf(call []*transfer) (requests []peerlane.Request) {
	for _, t := range call {
		requests = append(requests, peerlane.Request{
			File: m.file.File, FileOffset: t.from, Buffer: m.Buffers[t.buffer], BufferOffset: t.bufferAt, Length: t.length(),
			BypassCache: !m.UseCache || m.step%3 == 0,
		})
	}
	return requests
}

// makeCalls returns once every transfer of a step has completed.
func (m *model) makeCalls(ctx context.Context, s *step) error {
	if s.stop == byCount || s.stop == byTimer {
		var cancel func()
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		if s.stop == byTimer {
			defer time.AfterFunc(time.Duration(s.after)*time.Microsecond, cancel).Stop()
		} else {
			c := &countdown{Context: ctx, cancel: cancel}
			c.left.Store(int64(s.after))
			ctx = c
		}
	}
	if s.batch != nil {
		return m.inBatch(ctx, s)
	}
	single := func(call []*transfer) {
		move := m.Manager.Read
		if call[0].write {
			move = m.Manager.Write
		}
		call[0].done.Result, call[0].done.Err = move(ctx, m.requestsOf(call)[0])
	}
	var others sync.WaitGroup
	for _, call := range s.calls[1:] {
		others.Go(func() { single(call) })
	}
	single(s.calls[0])
	others.Wait()
	return nil
}

// batchOf keeps each kind of batch for the whole run, so that it sees many requests.
func (m *model) batchOf(kind batchKind) (*peerlane.Batch, error) {
	if m.batches[kind] == nil {
		options := peerlane.BatchOptions{Depth: kind.depth, NoMerge: kind.noMerge}
		if kind.notify {
			options.Notify = func() {} // with it, a worker drives the batch
		}
		batch, err := m.Manager.NewBatch(&options)
		if err != nil {
			return nil, err
		}
		m.batches[kind] = batch
	}
	return m.batches[kind], nil
}

func (m *model) inBatch(ctx context.Context, s *step) error {
	batch, err := m.batchOf(*s.batch)
	if err != nil {
		return err
	}
	open := map[uint64]*transfer{}
	for _, call := range s.calls {
		requests := m.requestsOf(call)
		for i, t := range call {
			requests[i].Tag = uint64(m.step)<<32 + uint64(len(open))
			open[requests[i].Tag] = t
		}
		submit := batch.Read
		if call[0].write {
			submit = batch.Write
		}
		if err := submit(ctx, requests); err != nil {
			return err
		}
	}

	done := make([]peerlane.Completion, s.collect)
	for stop, stopAt := s.stop, len(open)-s.after; len(open) > 0; {
		if outstanding := batch.Outstanding(); outstanding != len(open) {
			return fmt.Errorf("the batch counts %d outstanding requests, not %d", outstanding, len(open))
		}
		if len(open) <= stopAt {
			switch stop {
			case byCancel:
				batch.Cancel()
			case byClose:
				delete(m.batches, *s.batch)
				if err := batch.Close(); err != nil {
					return err
				}
			}
			stop = ""
		}
		n := 0
		if s.poll {
			n = batch.Poll(done)
		}
		if n == 0 {
			// The requests heed ctx, so the wait need not.
			if n, err = batch.Wait(context.Background(), done); n == 0 {
				return fmt.Errorf("waiting for %d requests gave none, and the error %v", len(open), err)
			}
		}
		for _, c := range done[:n] {
			if open[c.Tag] == nil {
				return fmt.Errorf("a completion has the tag %#x, which is not outstanding", c.Tag)
			}
			open[c.Tag].done = c
			delete(open, c.Tag)
		}
	}
	return nil
}
