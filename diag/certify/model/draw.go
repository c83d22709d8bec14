package model

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
)

// stride is a multiple of every block size. A range whose two offsets agree in it is in step.
const stride = 64 << 10

var (
	// units are the sizes at which a drive, a file system or the engine may change its ways.
	units  = []int64{1, 4, 8, 512, 4096, stride, 1 << 20, 2 << 20}
	nudges = []int64{0, 0, 0, 0, 0, 0, 1, -1, 1, -1, 4, -4, 8, -8, 512, -512, 4096, -4096}
)

func newNoise(random *rand.Rand, size int64) []byte {
	noise := make([]byte, up(size, 8))
	for at := 0; at < len(noise); at += 8 {
		binary.LittleEndian.PutUint64(noise[at:], random.Uint64()|0x0101010101010101)
	}
	return noise
}

func (m *model) fresh(length int64) []byte {
	return m.noise[m.random.Int64N(int64(len(m.noise))-length+1):][:length]
}

func (m *model) oneIn(n int) bool { return m.random.IntN(n) == 0 }

func pick[T any](m *model, from ...T) T { return from[m.random.IntN(len(from))] }

func (m *model) unit(limit int64) int64 {
	n, _ := slices.BinarySearch(units, limit+1)
	return pick(m, units[:max(n, 1)]...)
}

// position returns a number up to limit, on or beside any multiple of a unit.
func (m *model) position(limit int64) int64 {
	limit = max(limit, 0)
	unit := m.unit(limit)
	return min(max(m.random.Int64N(limit/unit+1)*unit+pick(m, nudges...), 0), limit)
}

// amount returns a number from 1 up to limit, most often on or beside a few units.
func (m *model) amount(limit int64) int64 {
	if m.oneIn(8) {
		return 1 + m.random.Int64N(limit)
	}
	return min(max(m.unit(limit)*pick[int64](m, 1, 1, 1, 2, 3, 5)+pick(m, nudges...), 1), limit)
}

// draw makes the next step. Few are large, which keeps a run short under emulation.
func (m *model) draw(cancels bool) *step {
	s := &step{collect: pick(m, 1, 7, 64), poll: m.oneIn(4), unseen: m.file.draft && !m.oneIn(6)}
	large := m.step%25 == 1
	// One step in each round is sure to write a whole folio, and in every other round to do so in place.
	sure := m.step%Round == 1
	write := !m.ReadOnly && (sure || !m.oneIn(3))
	var whole span
	if large {
		whole = m.drawLarge(write)
	} else {
		whole = m.drawSmall(write)
	}
	pieces := []span{whole}
	switch form := m.random.IntN(10); {
	case form < 4:
		s.batch = &batchKind{depth: pick(m, 0, 0, 0, 1, 2, 3, 8), noMerge: !sure && m.oneIn(4), notify: m.oneIn(6)}
		pieces = m.cut(whole, pick(m, 1, 2, 3, 8, 20, 40), large)
	case form == 4 && !sure:
		pieces = m.cut(whole, 2+m.random.IntN(4), large)
	}
	transfers := m.place(s, pieces, write, large, sure && m.step/Round%2 == 0)
	if sure {
		s.calls = [][]*transfer{transfers}
	} else {
		m.divide(s, transfers, large)
	}

	switch {
	case sure:
	case cancels && (m.oneIn(12) || large && m.oneIn(2)):
		m.drawStop(s)
	case write && (m.oneIn(30) || large && m.oneIn(3)):
		m.drawRival(s)
	}
	for t := range s.transfers {
		if t.write && t.length() > 0 {
			s.end = max(s.end, t.to)
		}
	}
	if m.file.neighbour != nil && (large || m.oneIn(4)) {
		s.job = m.drawJob(s, whole)
	}
	return s
}

// drawSmall returns a range in the file, across or at its end, or after a gap.
func (m *model) drawSmall(write bool) span {
	limit := int64(16 << 10)
	if m.oneIn(60) {
		limit = 2<<20 + 4096
	} else if m.oneIn(8) {
		limit = 3 * stride
	}
	size, length := m.file.size(), m.amount(limit)
	var from int64
	switch place := m.random.IntN(16); {
	case place < 2:
		from = size - m.amount(length)
	case place == 2 || place == 3 && write:
		from = size
	case place == 4:
		from = size + m.amount(3*stride)
	default:
		from = m.position(size - length)
	}
	if from = max(from, 0); write {
		from = min(from, m.Size-length)
	}
	return span{from, from + length}
}

// drawLarge returns a range that holds at least one whole folio.
func (m *model) drawLarge(write bool) span {
	// The last MiB is left for small steps to grow into.
	most, size, top := m.room-2*stride, m.file.size(), m.Size-1<<20
	ragged := func() int64 { return pick(m, 0, m.amount(stride), m.amount(stride), m.amount(folio)) }
	first := m.random.Int64N(min(size, top-folio)/folio+1) * folio
	head := min(ragged(), first, most-folio)
	if next := up(size, folio); write && m.oneIn(2) && next+folio <= top && next-size <= most-folio {
		first, head = next, next-size // it appends
	}
	folios := 1 + m.random.Int64N(1+m.random.Int64N(most/folio))
	return span{first - head, min(first+folios*folio+ragged(), first-head+most, top)}
}

// cut divides a range among neighbours. In a small one some are left out, or empty.
func (m *model) cut(whole span, count int, large bool) (pieces []span) {
	if large && count > 20 && m.oneIn(2) {
		count = 600 // more than fit in one system call
	}
	edges := []int64{whole.from, whole.to}
	grid := pick[int64](m, 1, 1, 512, 4096)
	for range count - 1 {
		edges = append(edges, max(down(whole.from+m.position(whole.length()), grid), whole.from))
	}
	slices.Sort(edges)
	edges = slices.Compact(edges)
	gaps := !large && m.oneIn(2)
	for i, from := range edges[:len(edges)-1] {
		if i > 0 && m.oneIn(20) {
			pieces = append(pieces, span{from, from})
		}
		if i == 0 || !gaps || !m.oneIn(3) {
			pieces = append(pieces, span{from, edges[i+1]})
		}
	}
	return pieces
}

// place gives each piece a range of a buffer: as they lie in the file, or backwards.
func (m *model) place(s *step, pieces []span, write, large, inStep bool) (transfers []*transfer) {
	whole := span{pieces[0].from, pieces[len(pieces)-1].to}
	base := m.position(m.room - whole.length())
	if inStep || m.oneIn(2) {
		base = down(max(base-stride, 0), stride) + whole.from%stride
	}
	backwards, mixed := !inStep && m.oneIn(4), !large && m.oneIn(3) || m.step%Round != 1 && m.oneIn(8)
	buffer := m.random.IntN(len(m.buffers))
	for _, piece := range pieces {
		if mixed && piece.length() > 0 && m.oneIn(1+len(pieces)/4) {
			buffer = m.random.IntN(len(m.buffers))
		}
		t := &transfer{span: piece, write: write, buffer: buffer, bufferAt: base + piece.from - whole.from}
		if backwards {
			t.bufferAt = base + whole.to - piece.to
		}
		transfers = append(transfers, t)
	}
	if write {
		s.fill, s.fillAt = m.fresh(whole.length()), base
	}
	if !m.oneIn(4) {
		m.random.Shuffle(len(transfers), func(i, j int) { transfers[i], transfers[j] = transfers[j], transfers[i] })
	}
	return transfers
}

// divide shares transfers out among calls. Beside writes, some calls may read.
func (m *model) divide(s *step, transfers []*transfer, large bool) {
	each := 1
	if s.batch != nil {
		if each = len(transfers); m.oneIn(4) {
			each = 1 + each/pick(m, 2, 3)
		}
	}
	s.calls = slices.Collect(slices.Chunk(transfers, each))
	for _, call := range s.calls[1:] {
		// What a read finds past the end would depend on the order.
		if !large && m.oneIn(3) && !slices.ContainsFunc(call, func(t *transfer) bool { return t.to > m.file.size() }) {
			for _, t := range call {
				t.write = false
			}
		}
	}
}

func (m *model) drawStop(s *step) {
	if s.stop = pick(m, byCount, byCount, byTimer); s.batch != nil {
		s.stop = pick(m, byCount, byCount, byTimer, byCancel, byCancel, byClose)
	}
	switch count := len(s.calls[0]); s.stop {
	case byCount:
		s.after = m.random.IntN(12 + m.random.IntN(count))
	case byTimer:
		s.after = m.random.IntN(pick(m, 100, 3000, 30000))
	default:
		s.after = pick(m, 0, m.random.IntN(count))
	}
}

// drawRival adds a write over part of the longest one.
func (m *model) drawRival(s *step) {
	target := slices.MaxFunc(s.calls[0], func(x, y *transfer) int { return int(x.length() - y.length()) })
	if !target.write || target.length() == 0 {
		return
	}
	length := m.amount(min(target.length(), stride))
	from := target.from + m.position(target.length()-length)
	// No read of the step lands where its bytes come from.
	s.rival = &transfer{span: span{from, from + length}, write: true, buffer: target.buffer, bufferAt: target.bufferAt + m.position(target.length()-length)}
	s.calls = append(s.calls, []*transfer{s.rival})
}

// drawJob has the neighbour write against the step's ranges, and elsewhere in their folios.
func (m *model) drawJob(s *step, whole span) *job {
	size := m.file.size()
	j := &job{Size: size, Mark: byte(m.random.Uint32())}
	warm := span{down(whole.from, folio), min(up(whole.to, folio), size)}
	if whole.length() < folio && !m.oneIn(16) {
		warm = warm.within(span{whole.from - stride, whole.to + stride})
	}
	j.Warm = [2]int64{warm.from, warm.to}

	// The neighbour either watches the file grow, or joins in.
	allowed := span{0, size}
	if s.end > size && s.stop == "" && m.oneIn(3) && !slices.ContainsFunc(s.calls, func(call []*transfer) bool { return !call[0].write }) {
		allowed.to = m.Size
	} else if s.end > size && s.ordered() {
		for t := range s.transfers {
			if grown := t.within(span{size, s.end}); grown.length() > 0 {
				j.Watch = append(j.Watch, [2]int64{grown.from, grown.to})
			}
		}
		slices.SortFunc(j.Watch, func(x, y [2]int64) int { return int(x[0] - y[0]) })
	}

	var taken []span
	for t := range s.transfers {
		taken = append(taken, t.span)
	}
	near := pick(m, taken...)
	for _, at := range []span{whole, near, {whole.from - m.amount(stride), whole.to + m.amount(stride)}, {down(whole.from, folio) + 1, up(whole.to, folio) - 1}} {
		for _, spot := range []span{{at.from - m.amount(24), at.from}, {at.to, at.to + m.amount(24)}} {
			if spot = spot.within(allowed); spot.length() > 0 && !slices.ContainsFunc(taken, spot.meets) {
				taken, j.Spots = append(taken, spot), append(j.Spots, [2]int64{spot.from, spot.to})
			}
		}
	}
	return j
}
