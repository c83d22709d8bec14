package route

import (
	"cmp"

	"github.com/peerlane/peerlane/dmaplan"
)

// Counts are bytes by route.
type Counts struct {
	Bytes [dmaplan.Host + 1]int64
	// Cached is the part of them that was read from the page cache.
	Cached int64
	// windowless is the part of the relayed bytes that had no window.
	windowless int64
}

// Count adds bytes that took a route for a cause.
func (c *Counts) Count(route dmaplan.Route, cause dmaplan.Cause, bytes int64) {
	c.Bytes[route] += bytes
	if route == dmaplan.Relay && cause == dmaplan.NoWindow {
		c.windowless += bytes
	}
}

// Tally records which way a transfer's bytes went, and why.
type Tally struct {
	Counts
	// StepDown says why the transfer was staged or, if it was not, why some of
	// its memory has no window.
	StepDown *Reason
	// Remark is on the best route taken.
	Remark *Reason
	// Unpinned is a remark on the staged bytes.
	Unpinned *Reason
	// Ragged marks a peer-to-peer write, which stages nothing but its ragged ends.
	Ragged bool
	// Holes marks a read that may have met holes in the file.
	Holes bool
}

// Add adds a further part of the same transfer.
func (t *Tally) Add(part *Tally) {
	for route, bytes := range part.Bytes {
		t.Bytes[route] += bytes
	}
	t.Cached, t.windowless = t.Cached+part.Cached, t.windowless+part.windowless
	t.StepDown, t.Remark = cmp.Or(t.StepDown, part.StepDown), cmp.Or(t.Remark, part.Remark)
	t.Unpinned = cmp.Or(t.Unpinned, part.Unpinned)
	t.Ragged, t.Holes = t.Ragged || part.Ragged, t.Holes || part.Holes
}

// Reasons yields each step down with the route that it led to and the bytes
// that it moved there. Remarks come last, with no count.
func (t *Tally) Reasons(yield func(reason *Reason, route dmaplan.Route, bytes int64)) {
	if n := t.Bytes[dmaplan.Staged]; n > 0 && t.Ragged {
		yield(ragged, dmaplan.Staged, n)
	} else if n > 0 {
		yield(t.StepDown, dmaplan.Staged, n)
	}
	if t.windowless > 0 {
		yield(t.StepDown, dmaplan.Relay, t.windowless)
	}
	if n := t.Bytes[dmaplan.Relay] - t.windowless; n > 0 {
		yield(unaligned, dmaplan.Relay, n)
	}
	best := dmaplan.Direct
	for best < dmaplan.Host && t.Bytes[best] == 0 {
		best++
	}
	if t.Holes && best <= dmaplan.Relay {
		yield(holes, best, 0)
	}
	if t.Unpinned != nil && t.Bytes[dmaplan.Staged] > 0 {
		yield(t.Unpinned, dmaplan.Staged, 0)
	}
	if t.Remark != nil && t.Bytes[best] > 0 {
		yield(t.Remark, best, 0)
	}
}
