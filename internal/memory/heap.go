package memory

import "slices"

// span is a run of addresses in an arena, free or taken.
type span struct {
	start         uintptr
	length        int64
	arena         *arena
	before, after *span // its neighbours in the arena
	free          bool
	index         int // among the free spans of its length
}

// heap deals out the spans of many arenas by best fit, and joins free
// neighbours. Lengths are whole pages of an arena, so there are few of them, and
// no step's cost grows with the number of spans. Its owner guards it.
type heap struct {
	lengths  []int64 // of the free spans, ascending
	byLength map[int64][]*span
}

// take returns the front of the shortest free span that is long enough, or nil.
func (h *heap) take(length int64) *span {
	i, _ := slices.BinarySearch(h.lengths, length)
	if i == len(h.lengths) {
		return nil
	}
	fitting := h.byLength[h.lengths[i]]
	return h.cut(fitting[len(fitting)-1], length)
}

// cut takes the front of a free span.
func (h *heap) cut(s *span, length int64) *span {
	h.remove(s)
	if s.length > length {
		rest := &span{start: s.start + uintptr(length), length: s.length - length, arena: s.arena}
		link(rest, s.after)
		link(s, rest)
		s.length = length
		h.put(rest)
	}
	return s
}

// put frees a span that was taken, or adds the whole of a new arena.
func (h *heap) put(s *span) {
	if before := s.before; before != nil && before.free {
		h.remove(before)
		s.start, s.length = before.start, before.length+s.length
		link(before.before, s)
	}
	if after := s.after; after != nil && after.free {
		h.remove(after)
		s.length += after.length
		link(s, after.after)
	}
	if h.byLength == nil {
		h.byLength = map[int64][]*span{}
	}
	if i, found := slices.BinarySearch(h.lengths, s.length); !found {
		h.lengths = slices.Insert(h.lengths, i, s.length)
	}
	s.free, s.index = true, len(h.byLength[s.length])
	h.byLength[s.length] = append(h.byLength[s.length], s)
}

// withdraw forgets the arena of a span.
func (h *heap) withdraw(s *span) {
	for s.before != nil {
		s = s.before
	}
	for ; s != nil; s = s.after {
		if s.free {
			h.remove(s)
		}
	}
}

func (h *heap) remove(s *span) {
	s.free = false
	alike := h.byLength[s.length]
	last := len(alike) - 1
	if last == 0 {
		i, _ := slices.BinarySearch(h.lengths, s.length)
		h.lengths = slices.Delete(h.lengths, i, i+1)
		delete(h.byLength, s.length)
		return
	}
	alike[s.index], alike[last].index = alike[last], s.index
	h.byLength[s.length] = slices.Delete(alike, last, last+1)
}

func link(before, after *span) {
	if before != nil {
		before.after = after
	}
	if after != nil {
		after.before = before
	}
}
