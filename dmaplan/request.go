package dmaplan

import "iter"

// Route is the way that bytes travel between a device and a buffer.
type Route uint8

const (
	// Direct is DMA between the device and the buffer's own window.
	Direct Route = iota
	// Relay is DMA to or from a small GPU pool, plus a copy inside the GPU.
	Relay
	// Staged is DMA to or from pinned host memory, plus a copy over the bus.
	Staged
	// Host serves a buffer that is itself host memory.
	Host
)

func (r Route) String() string {
	switch r {
	case Direct:
		return "direct"
	case Relay:
		return "relay"
	case Staged:
		return "staged"
	case Host:
		return "host"
	}
	return "unknown"
}

// MarshalText writes the route's name.
func (r Route) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// Cause says why a segment is copied instead of moved in place.
type Cause uint8

const (
	// InPlace means that nothing is copied.
	InPlace Cause = iota
	// Unaligned means that the bytes have a window, but the device cannot
	// address them by themselves.
	Unaligned
	// NoWindow means that some of the bytes have no window.
	NoWindow
)

// Range pairs bytes of a file with bytes of a buffer.
type Range struct {
	FileOffset   int64
	BufferOffset int64
	Length       int64
}

// After returns the range without its first n bytes.
func (r Range) After(n int64) Range {
	return Range{r.FileOffset + n, r.BufferOffset + n, r.Length - n}
}

// Extent is a range of a buffer.
type Extent struct{ Offset, Length int64 }

// Segment is the part of one range that one request serves.
type Segment struct {
	Range
	// Address is where the device reaches the bytes, if Cause is InPlace.
	Address uintptr
	// Index is the number that the range was given to the planner with.
	Index int
	Cause Cause
}

// Request is one read or write as the kernel sees it. The zero value is empty.
type Request struct {
	// FileOffset and Length are aligned, so a bounced request may cover a
	// little more of the file than its segments do.
	FileOffset int64
	Length     int64
	Route      Route
	// Bounced is set if the device reaches a pool and the segments are copied.
	Bounced bool
	// Segments follow each other in the file without a gap.
	Segments []Segment

	vectors int
}

// Reset empties the request and keeps its storage.
func (q *Request) Reset() { *q = Request{Segments: q.Segments[:0]} }

// Runs yields the segments with neighbours in memory merged: the vectors of a
// request in place, or the copies of a bounced one.
func (q *Request) Runs() iter.Seq[Segment] {
	return func(yield func(Segment) bool) {
		for i := 0; i < len(q.Segments); {
			run := q.Segments[i]
			for i++; i < len(q.Segments) && run.touches(q.Segments[i].BufferOffset, q.Segments[i].Address); i++ {
				run.Length += q.Segments[i].Length
			}
			if !yield(run) {
				return
			}
		}
	}
}

// touches reports whether bytes at this offset and address continue s in memory.
func (s *Segment) touches(offset int64, address uintptr) bool {
	return offset == s.BufferOffset+s.Length && (s.Cause != InPlace || address == s.Address+uintptr(s.Length))
}
