package main

// #include "call.h"
import "C"

import (
	"context"
	"fmt"
	"sync"

	"github.com/peerlane/peerlane"
)

type batch struct {
	*peerlane.Batch
	collector

	// Submitting can wait for the GPU, and must not hold up collecting meanwhile.
	submitting sync.Mutex
	requests   [2][]peerlane.Request // by op
	extents    []peerlane.Extent

	done [collectAtOnce]peerlane.Completion
}

var createBatch = on(managers, func(c *call, m *manager) (err error) {
	options := at[C.struct_peerlane_batch_options](c.in)
	c.handle = batches.newHandle()
	b := &batch{collector: collector{bell: bell{futex: m.futex(c.handle), fd: -1}}}
	b.Batch, err = m.NewBatch(&peerlane.BatchOptions{
		Depth: int(options.depth), NoMerge: options.flags&C.PEERLANE_BATCH_NO_MERGE != 0, Notify: b.bell.ring,
	})
	if err != nil {
		return err
	}
	return batches.add(c.handle, b, m)
})

func submit(c *call, b *batch) error {
	from := array[C.struct_peerlane_request](c.in, int(c.count))
	err := b.submit(from)
	for i := 0; err != nil && i < len(from); i++ {
		if from[i].op != C.PEERLANE_OP_READ {
			spoil(&from[i], err)
		}
	}
	return err
}

func (b *batch) submit(from []C.struct_peerlane_request) error {
	b.submitting.Lock()
	defer b.submitting.Unlock()
	for op := range b.requests {
		b.requests[op] = b.requests[op][:0]
	}
	r := resolver{extents: b.extents[:0]}
	defer func() { b.extents = r.extents }()
	for i := range from {
		op := from[i].op
		if op > C.PEERLANE_OP_WRITE {
			return fmt.Errorf("request %d: %w: op %d is neither read nor write", i, peerlane.ErrInvalid, op)
		}
		b.requests[op] = append(b.requests[op], peerlane.Request{})
		if err := r.resolve(&from[i], &b.requests[op][len(b.requests[op])-1]); err != nil {
			return fmt.Errorf("request %d: %w", i, err)
		}
	}
	if reads := b.requests[C.PEERLANE_OP_READ]; len(reads) > 0 {
		if err := b.Read(context.Background(), reads); err != nil {
			return err
		}
	}
	if writes := b.requests[C.PEERLANE_OP_WRITE]; len(writes) > 0 {
		return b.Write(context.Background(), writes)
	}
	return nil
}

func (b *batch) take(results []C.struct_peerlane_result) int {
	n := b.Poll(b.done[:len(results)])
	for i := range n {
		putCompletion(&results[i], &b.done[i], &b.summary)
	}
	return n
}

func (b *batch) Close() error {
	defer b.bell.close()
	return b.Batch.Close()
}
