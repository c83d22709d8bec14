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
	// Extents scatter a read, or gather a write: the file's bytes from FileOffset on
	// belong to these ranges of the buffer, in order. BufferOffset and Length must
	// then be zero. The list is not kept after the call.
	Extents []Extent
	// Stream is a CUstream. Order says what it means.
	Stream uintptr
	Order  Order
	// BypassCache has a read go to the drive even for bytes that are in the page
	// cache. So does opening the file with O_DIRECT.
	BypassCache bool
	// Tag comes back in the request's [Completion].
	Tag uint64

	_ struct{}
}

// Extent is a range of a buffer: an Offset and a Length.
type Extent = dmaplan.Extent

// Order says how a transfer is ordered against GPU work.
type Order uint8

const (
	// AfterEarlierWork has the call wait for the earlier work of [Request.Stream] or,
	// if that is zero, of the buffer's whole context. The wait cannot be cancelled.
	AfterEarlierWork = Order(disk.AfterEarlierWork)
	// InStream makes the transfer a part of [Request.Stream], like a kernel; zero is
	// the legacy default stream. Submitting it to a batch does not wait. It starts
	// after the stream's earlier work, and later work waits for it.
	//
	// The stream goes on even if the transfer fails, is cancelled or meets the end
	// of the file. Bytes of the range that the result does not count are then
	// undefined. It completes only once the stream has reached it.
	InStream = Order(disk.InStream)
	// Unordered waits for nothing: the caller knows that no GPU work touches the range.
	Unordered = Order(disk.Unordered)
)

func (q *Request) convert(into *disk.Request) {
	into.FileOffset, into.BufferOffset, into.Length = q.FileOffset, q.BufferOffset, q.Length
	into.Extents, into.Stream, into.Order, into.BypassCache, into.Tag = q.Extents, q.Stream, disk.Order(q.Order), q.BypassCache, q.Tag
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
// file from [Manager.Create]. Even under [PolicyP2P] the rest passes through host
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

// Plan returns the scatter list and the result that Read would have if nothing were
// cached, and leaves the buffer alone. It runs any proof that Read would.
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
