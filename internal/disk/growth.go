package disk

import (
	"fmt"
	"sync"
)

// growth is how one call lengthens one file: from the front, and never past a
// write that has failed, or the file would reach its full length around a gap.
//
// A queue keeps its own chunks in order (append.go). But buffers on different
// GPUs, or on the host, have different queues. So the groups take turns, and
// neighbours that share a queue share a turn.
type growth struct {
	batch *Batch
	size  int64 // the file's, at the start

	mutex sync.Mutex
	open  []int // groups that have not ended, by turn
	turn  int
	gapAt int64
	gap   error
}

// planGrowth gives the call's groups that lengthen their file a growth and a turn.
func (c *call) planGrowth() {
	var last *group
	var growths map[*File]*growth
	for _, r := range c.admitted {
		g := r.group
		if !g.appends(r.Range) || g == last {
			continue
		}
		if last == nil || last.file != g.file {
			if g.growth = (&growth{batch: c.batch, size: g.size}); growths == nil {
				growths = map[*File]*growth{}
			}
			growths[g.file] = g.growth
		} else {
			g.growth, g.turn = last.growth, last.turn
		}
		if len(g.growth.open) == 0 || last.backing.Site != g.backing.Site {
			g.turn, g.growth.open = len(g.growth.open), append(g.growth.open, 0)
		}
		g.growth.open[g.turn]++
		last = g
	}
	// A request that was refused leaves a gap too.
	for _, r := range c.ended {
		if w := growths[r.File]; w != nil && r.FileOffset >= 0 && r.Length > max(w.size-r.FileOffset, 0) {
			w.fail(r.FileOffset, r.result.Err)
		}
	}
}

// fail notes that a write past the end has lost its bytes from an offset on.
func (w *growth) fail(offset int64, err error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.gap == nil || offset < w.gapAt {
		w.gapAt, w.gap = offset, leftOut(offset, err)
	}
}

func leftOut(gapAt int64, cause error) error {
	return fmt.Errorf("left out, because the write at offset %d failed: %w", gapAt, cause)
}

// mayAppend reports whether it is a group's turn, or why it may never append at an offset.
func (g *group) mayAppend(offset int64) (bool, error) {
	w := g.growth
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.gap != nil && offset >= w.gapAt {
		return false, g.file.wrap("write", w.gap)
	}
	return g.turn == w.turn, nil
}

// leave ends a group's part. It may take the batch's mutex.
func (w *growth) leave(turn int) {
	w.mutex.Lock()
	before := w.turn
	for w.open[turn]--; w.turn < len(w.open) && w.open[w.turn] == 0; {
		w.turn++
	}
	passed := before < w.turn && w.turn < len(w.open)
	if w.mutex.Unlock(); passed {
		w.batch.wake()
	}
}
