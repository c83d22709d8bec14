package disk

import (
	"sync"

	"github.com/peerlane/peerlane/internal/completion"
)

// maxShelved bounds the idle batches kept for one volume.
const maxShelved = 64

// shelf keeps the batches that single transfers on one volume run in.
type shelf struct {
	mutex  sync.Mutex
	idle   []*Batch
	totals completion.Totals // of the reads that needed none
}

func (e *Engine) shelfFor(device uint64) *shelf {
	s, known := e.shelves.Load(device)
	if !known {
		fresh := &shelf{}
		e.Ledger.Open(fresh)
		s, _ = e.shelves.LoadOrStore(device, fresh)
	}
	return s.(*shelf)
}

func (s *shelf) record(read *completion.Completion) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.totals.Record(false, read)
}

// AddTotals makes the shelf a [completion.Source].
func (s *shelf) AddTotals(to *completion.Totals) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	to.Add(&s.totals)
}

func (s *shelf) take(e *Engine) (*Batch, error) {
	s.mutex.Lock()
	if n := len(s.idle); n > 0 {
		defer s.mutex.Unlock()
		b := s.idle[n-1]
		s.idle = s.idle[:n-1]
		return b, nil
	}
	s.mutex.Unlock()
	return e.NewBatch(BatchOptions{attended: true})
}

func (s *shelf) put(b *Batch) {
	s.mutex.Lock()
	kept := len(s.idle) < maxShelved
	if kept {
		s.idle = append(s.idle, b)
	}
	s.mutex.Unlock()
	if !kept {
		_ = b.Close()
	}
}
