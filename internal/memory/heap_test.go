package memory

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// The model is one flag for each page. Arenas lie side by side, as CUDA's may.
func TestTheHeapAgreesWithAMapOfPages(t *testing.T) {
	const count, pages = 4, 64
	for seed := range uint64(50) {
		var (
			h      heap
			in     [count]*arena
			used   [count * pages]bool
			taken  []*span
			random = rand.New(rand.NewPCG(seed, 0))
		)
		mark := func(s *span, now bool) {
			for page := s.start; page < s.start+uintptr(s.length); page++ {
				if used[page] == now || in[page/pages] != s.arena {
					t.Fatalf("seed %d: page %d has two owners, or is of another arena", seed, page)
				}
				used[page] = now
			}
		}
		// runs maps the start of each longest free run to its length.
		runs := func() map[uintptr]int64 {
			all, start := map[uintptr]int64{}, 0
			for page := range used {
				if page%pages == 0 || used[page-1] {
					start = page
				}
				if !used[page] && in[page/pages] != nil {
					all[uintptr(start)]++
				}
			}
			return all
		}
		for step := 0; step < 500 || len(taken) > 0; step++ {
			if len(taken) > 0 && (step >= 500 || random.IntN(100) < 45) {
				i := random.IntN(len(taken))
				s := taken[i]
				taken = slices.Delete(taken, i, i+1)
				mark(s, false)
				if at := s.start / pages; slices.Contains(used[at*pages:][:pages], true) {
					h.put(s)
				} else {
					h.withdraw(s)
					in[at] = nil
				}
				continue
			}
			length, free, best := 1+random.Int64N(1<<random.IntN(7)), runs(), int64(0)
			for _, run := range free {
				if run >= length && (best == 0 || run < best) {
					best = run
				}
			}
			s := h.take(length)
			if s == nil && best != 0 || s != nil && (s.length != length || best == 0 || free[s.start] != best) {
				t.Fatalf("seed %d, step %d: %d pages of %v: got %+v", seed, step, length, free, s)
			}
			if at := slices.Index(in[:], nil); s == nil && at >= 0 {
				in[at] = &arena{}
				s = &span{start: uintptr(at * pages), length: pages, arena: in[at]}
				h.put(s)
				s = h.cut(s, length)
			}
			if s != nil {
				mark(s, true)
				taken = append(taken, s)
			}
		}
		if len(h.lengths)+len(h.byLength) != 0 {
			t.Fatalf("seed %d: %+v is left", seed, h)
		}
	}
}
