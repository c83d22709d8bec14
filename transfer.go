package peerlane

import (
	"context"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/disk"
)

// Request names a range of a file and a range of a buffer. Any offset and
// length will do; the aligned part goes fastest.
type Request struct {
	File         *File
	FileOffset   int64
	Buffer       *Buffer
	BufferOffset int64
	Length       int64
	// Stream is a CUstream whose earlier work the transfer waits for. If it is
	// zero, the transfer waits for all work in the buffer's context. Neither
	// wait can be cancelled.
	Stream uintptr
	// Tag comes back in the request's [Completion].
	Tag uint64

	_ struct{}
}

func (q *Request) convert(into *disk.Request) {
	into.FileOffset, into.BufferOffset, into.Length = q.FileOffset, q.BufferOffset, q.Length
	into.Stream, into.Tag = q.Stream, q.Tag
	if q.File != nil {
		into.File = q.File.file
	}
	if q.Buffer != nil {
		into.Buffer = q.Buffer.buffer
	}
}

// Read moves a range from the file to the buffer. If the file ends before the
// range does, it moves what there is and returns [io.EOF]; if the file shrinks
// meanwhile, the error matches [io.ErrUnexpectedEOF].
//
// When ctx ends, no more is started, and Read returns once the drive has
// finished what it was given.
func (m *Manager) Read(ctx context.Context, q Request) (Result, error) {
	return m.transfer(ctx, false, &q)
}

// Write moves a range from the buffer to the file. To other readers and writers
// it looks like pwrite(2): the file grows only over bytes that have been written.
//
// Only whole, aligned runs of 2 MiB bypass the page cache, or whole blocks in a
// file from [Manager.Create]. Under every policy the rest passes through host
// memory, and beside peer-to-peer bytes has the reason "ragged".
func (m *Manager) Write(ctx context.Context, q Request) (Result, error) {
	return m.transfer(ctx, true, &q)
}

func (m *Manager) transfer(ctx context.Context, write bool, q *Request) (Result, error) {
	var request disk.Request
	q.convert(&request)
	c := m.disk.Transfer(ctx, write, request)
	return resultOf(&c.Tally), c.Err
}

// Segment is one entry of a scatter list.
type Segment struct {
	FileOffset   int64 `json:"file_offset"`
	BufferOffset int64 `json:"buffer_offset"`
	Length       int64 `json:"length"`
	Route        Route `json:"route"`

	_ struct{}
}

// Plan returns the scatter list and the result that Read would have, and leaves
// the buffer alone. It runs any proof that Read would.
func (m *Manager) Plan(ctx context.Context, q Request) ([]Segment, Result, error) {
	var request disk.Request
	q.convert(&request)
	var segments []Segment
	tally, err := m.disk.Plan(ctx, request, func(planned *dmaplan.Request) {
		for run := range planned.Runs() {
			segments = append(segments, Segment{
				FileOffset: run.FileOffset, BufferOffset: run.BufferOffset, Length: run.Length, Route: Route(planned.Route.String()),
			})
		}
	})
	return segments, resultOf(&tally), err
}
