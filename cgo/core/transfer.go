package main

// #include "call.h"
import "C"

import (
	"context"
	"fmt"
	"sync"

	"github.com/peerlane/peerlane"
)

var errReserved = fmt.Errorf("%w: a reserved field of the request is not zero", peerlane.ErrInvalid)

var orders = [...]peerlane.Order{0: peerlane.AfterEarlierWork, C.PEERLANE_IN_STREAM: peerlane.InStream, C.PEERLANE_UNORDERED: peerlane.Unordered}

// resolver converts requests. It remembers the latest handles, which the ranges
// of a batch mostly share.
type resolver struct {
	fileHandle, bufferHandle handle
	file                     entry[*peerlane.File]
	buffer                   *peerlane.Buffer
	extents                  []peerlane.Extent
}

// resolve leaves ranges to the manager, to which a number too large is negative.
func (r *resolver) resolve(from *C.struct_peerlane_request, to *peerlane.Request) (err error) {
	if from.reserved != [len(from.reserved)]C.uint32_t{} {
		return errReserved
	}
	order := from.flags &^ C.PEERLANE_BYPASS_CACHE
	if order >= C.uint32_t(len(orders)) {
		return fmt.Errorf("%w: the flags %#x are unknown, or exclude each other", peerlane.ErrInvalid, from.flags)
	}
	extents := C.uintptr_t(*asNumber(&from.extents))
	if from.extent_count > C.PEERLANE_MAX_EXTENTS || extents == 0 && from.extent_count > 0 {
		return fmt.Errorf("%w: %d extents are more than %d, or their array is NULL", peerlane.ErrInvalid, from.extent_count, C.PEERLANE_MAX_EXTENTS)
	}
	if r.file.owner == nil || r.fileHandle != from.file {
		if r.file, err = files.lookUp(from.file); err != nil {
			return err
		}
	}
	if r.buffer == nil || r.bufferHandle != from.buffer {
		if r.buffer, err = buffers.find(from.buffer); err != nil {
			return err
		}
	}
	r.fileHandle, r.bufferHandle = from.file, from.buffer
	*to = peerlane.Request{
		File: r.file.object, FileOffset: int64(from.file_offset),
		Buffer: r.buffer, BufferOffset: int64(from.buffer_offset),
		Length: int64(from.length), Stream: *asNumber(&from.stream), Tag: uint64(from.tag),
		Order: orders[order], BypassCache: from.flags&C.PEERLANE_BYPASS_CACHE != 0,
	}
	// A copy, so that a bad pointer faults here, where that is an error like any other.
	first := len(r.extents)
	r.extents = append(r.extents, array[peerlane.Extent](extents, int(from.extent_count))...)
	to.Extents = r.extents[first:]
	return nil
}

// spoil keeps a file from being published after a write to it was turned away.
func spoil(write *C.struct_peerlane_request, cause error) {
	if file, err := files.find(write.file); err == nil {
		file.Spoil(cause)
	}
}

var summaries = sync.Pool{New: func() any { return new(peerlane.Summary) }}

func transfer(c *call) (err error) {
	var (
		r       resolver
		request peerlane.Request
		result  peerlane.Result
	)
	from := at[C.struct_peerlane_request](c.in)
	if err := r.resolve(from, &request); err != nil {
		if c.number == C.PEERLANE_OP_WRITE {
			spoil(from, err)
		}
		return err
	}
	if c.number == C.PEERLANE_OP_WRITE {
		result, err = r.file.owner.Write(context.Background(), request)
	} else {
		result, err = r.file.owner.Read(context.Background(), request)
	}
	putLoneResult(c, &result)
	return err
}

// putLoneResult fills in the result of a call that moves one range, if it is wanted.
func putLoneResult(c *call, result *peerlane.Result) {
	if c.out != 0 {
		s := summaries.Get().(*peerlane.Summary)
		putResult(at[C.struct_peerlane_result](c.out), result, s)
		summaries.Put(s)
	}
}
