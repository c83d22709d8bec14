package disk

import (
	"fmt"
	"io/fs"
	"slices"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/memory"
)

// A request with extents becomes one piece for each. The pieces are requests
// like any other, and neighbours in the file, but they have one completion.

// checkExtents refuses the whole request for one bad extent.
func (e *Engine) checkExtents(q *Request, write bool) error {
	if q.BufferOffset != 0 || q.Length != 0 {
		return fmt.Errorf("%w: a request with extents has no length or buffer offset of its own", fs.ErrInvalid)
	}
	piece := Request{Range: q.Range, File: q.File, Buffer: q.Buffer, Order: q.Order}
	for i, extent := range q.Extents {
		piece.FileOffset, piece.BufferOffset, piece.Length = piece.FileOffset+piece.Length, extent.Offset, extent.Length
		if err := e.check(&piece, write); err != nil {
			return fmt.Errorf("extent %d: %w", i, err)
		}
	}
	return nil
}

// refuse ends a request that has not been admitted.
func (r *request) refuse(err error) {
	if r.result.Err = err; len(r.Extents) > 0 {
		r.Extents, r.Length = nil, memory.MaxSize // where it would have ended is unknown
	}
}

// scatter appends a request to a list or, if it has extents, its pieces, which it makes in storage.
func (r *request) scatter(list []*request, storage []request) []*request {
	extents, at := r.Extents, r.FileOffset
	r.Extents, storage = nil, slices.Grow(storage[:0], len(extents))
	for _, extent := range extents {
		if extent.Length > 0 {
			storage = append(storage, request{Request: r.Request, write: r.write, whole: r})
			piece := &storage[len(storage)-1]
			piece.Range = dmaplan.Range{FileOffset: at, BufferOffset: extent.Offset, Length: extent.Length}
			list, at = append(list, piece), at+extent.Length
		}
	}
	if r.pieces, r.piecesLeft = storage, len(storage); len(storage) == 0 {
		return append(list, r)
	}
	return list
}

// follows reports whether a request may share a chunk with the one before it.
func (r *request) follows(before *request, merge bool) bool {
	return merge || r.whole != nil && r.whole == before.whole
}

// takePieces lends storage for scatter. It takes the mutex.
func (b *Batch) takePieces() (storage []request) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if n := len(b.sparePieces); n > 0 {
		storage, b.sparePieces = b.sparePieces[n-1], b.sparePieces[:n-1]
	}
	return storage
}

// gather notes that a piece has ended, and returns its request if it was the last.
// That counts the bytes up to the first that is missing.
func (b *Batch) gather(piece *request) *request {
	r := piece.whole
	if r.piecesLeft--; r.piecesLeft > 0 {
		return nil
	}
	for i := 0; i < len(r.pieces) && r.result.Err == nil; i++ {
		r.result.Tally.Add(&r.pieces[i].result.Tally)
		r.result.Err = r.pieces[i].result.Err
	}
	clear(r.pieces)
	b.sparePieces, r.pieces = append(b.sparePieces, r.pieces), nil
	return r
}
