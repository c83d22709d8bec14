package promises

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/standin"
)

// CheckExtents tests scatter and gather on the pages of a paged cache, in shuffled order.
func CheckExtents(t *testing.T, s Setting) {
	const room = 3 * Folio
	m, random, stream := s.manager(t), rand.New(rand.NewPCG(31, 32)), standin.NewStream(t, 0)
	data, blank := Nonzero(30, room), Nonzero(31, room)
	source, target := s.buffer(t, m, data), s.buffer(t, m, blank)
	for round, page := range []int64{16 << 10, 4096, 1000, 300_001, 16 << 10, 1000} {
		var extents []peerlane.Extent
		var gathered []byte
		for _, i := range random.Perm(int(room / page))[:min(room/page, 600)] {
			extents = append(extents, peerlane.Extent{Offset: int64(i) * page, Length: page * min(random.Int64N(40), 1)})
			gathered = append(gathered, data[int64(i)*page:][:extents[len(extents)-1].Length]...)
		}
		q := peerlane.Request{File: NewFile(t, m, s.Dir, nil), Buffer: source, Extents: extents, Tag: 7}
		if round >= 4 {
			q = inStream(q, stream)
		}
		batch := Must(m.NewBatch(&peerlane.BatchOptions{NoMerge: round%2 == 0}))
		batch.Write(t.Context(), []peerlane.Request{q})
		written := Drain(t, batch)[7]
		if written.Err != nil || written.Bytes != int64(len(gathered)) {
			t.Fatalf("pages of %d: %d bytes of %d: %v", page, written.Bytes, len(gathered), written.Err)
		}
		// Neighbours count as one write, however small.
		if s.Route == peerlane.Direct && page == 16<<10 && written.Routes.Direct != 2*Folio {
			t.Errorf("pages of %d, order %d: %+v", page, q.Order, written.Routes)
		}
		Same(t, "file", Stored(t, q.File.Name()), gathered)

		// The file ends in the middle, except in a stream, where the rest would be undefined.
		left, wantErr := int64(len(gathered)), error(nil)
		if q.Order != peerlane.InStream {
			left, wantErr = left/2+1, io.EOF
		}
		if err := os.Truncate(q.File.Name(), left); err != nil {
			t.Fatal(err)
		}
		q.Buffer = target
		result, err := m.Read(t.Context(), q)
		if s.account(t, result, left); err != wantErr {
			t.Errorf("pages of %d: %v", page, err)
		}
		if _, planned, _ := m.Plan(t.Context(), q); planned.Bytes != left {
			t.Errorf("pages of %d: the plan has %d bytes of %d", page, planned.Bytes, left)
		}
		for _, e := range extents {
			left -= int64(copy(blank[e.Offset:], data[e.Offset:][:min(e.Length, left)]))
		}
		Same(t, "buffer", Contents(t, target), blank)
		batch.Close()
	}

	// One bad extent refuses all.
	file := NewFile(t, m, s.Dir, nil)
	for _, q := range []peerlane.Request{
		{Extents: []peerlane.Extent{{Offset: 0, Length: 10}, {Offset: room - 5, Length: 10}}},
		{Extents: []peerlane.Extent{{Offset: 0, Length: 10}, {Offset: 10, Length: -1}}},
		{Extents: []peerlane.Extent{{Offset: 0, Length: 10}}, Length: 10},
	} {
		q.File, q.Buffer = file, source
		if _, err := m.Write(t.Context(), q); !errors.Is(err, peerlane.ErrInvalid) || Must(file.Size()) != 0 {
			t.Errorf("%v: %v, and the file has %d bytes", q.Extents, err, Must(file.Size()))
		}
	}
}
