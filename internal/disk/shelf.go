package disk

import (
	"path/filepath"
	"sync"

	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/nvme"
)

// maxShelved bounds the idle batches kept for one volume.
const maxShelved = 64

// shelf keeps the batches that single transfers on one volume run in.
type shelf struct {
	mutex  sync.Mutex
	idle   []*Batch
	totals completion.Totals // of the reads that needed none

	locating   sync.Once
	drivesNode int
}

// node returns the NUMA node where the volume's interrupts arrive, or -1. It is
// read once, or each of many callers would hold a descriptor for that.
func (s *shelf) node(v *nvme.Volume) int {
	s.locating.Do(func() {
		if s.drivesNode = -1; len(v.Drives) > 0 && len(v.Drives[0].Controllers) > 0 {
			s.drivesNode = sys.NUMANode(filepath.Join("/sys/class/nvme", v.Drives[0].Controllers[0].Name))
		}
	})
	return s.drivesNode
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
