package completion

import (
	"context"
	"errors"
	"io"
	"math/bits"
	"sync"
	"time"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/route"
)

// LatencyBuckets is the number of latency classes. Class i holds what took
// less than 2^i microseconds and no less than half that; the last has no limit.
const LatencyBuckets = 26

// Counters are the totals of one direction.
type Counters struct {
	Requests, Errors, Cancelled int64
	Bytes                       [dmaplan.Host + 1]int64
	Cached                      int64
	StepDowns                   [route.Codes]int64
	Latency                     [LatencyBuckets]int64
	LatencySum                  time.Duration
}

// Totals hold the counters of reads and of writes.
type Totals struct{ Read, Write Counters }

// Record counts one request.
func (t *Totals) Record(write bool, end *Completion) {
	c := &t.Read
	if write {
		c = &t.Write
	}
	c.Requests++
	switch {
	case end.Err == nil || end.Err == io.EOF:
	case errors.Is(end.Err, context.Canceled) || errors.Is(end.Err, context.DeadlineExceeded):
		c.Cancelled++
	default:
		c.Errors++
	}
	addAll(c.Bytes[:], end.Tally.Bytes[:])
	c.Cached += end.Tally.Cached
	end.Tally.Reasons(func(reason *route.Reason, _ dmaplan.Route, bytes int64) {
		if bytes > 0 {
			c.StepDowns[reason.Code]++
		}
	})
	c.Latency[min(bits.Len64(uint64(end.Latency/time.Microsecond)), LatencyBuckets-1)]++
	c.LatencySum += end.Latency
}

// Add adds other's counts.
func (t *Totals) Add(other *Totals) {
	t.Read.add(&other.Read)
	t.Write.add(&other.Write)
}

func (c *Counters) add(other *Counters) {
	c.Requests += other.Requests
	c.Errors += other.Errors
	c.Cached += other.Cached
	c.Cancelled += other.Cancelled
	c.LatencySum += other.LatencySum
	addAll(c.Bytes[:], other.Bytes[:])
	addAll(c.StepDowns[:], other.StepDowns[:])
	addAll(c.Latency[:], other.Latency[:])
}

func addAll(to, from []int64) {
	for i, n := range from {
		to[i] += n
	}
}

// Source is a batch, connection or ring that counts under a lock of its own.
type Source interface{ AddTotals(to *Totals) }

// Ledger sums the counters of every source that there has been. Its lock comes
// before the sources'.
type Ledger struct {
	mutex   sync.Mutex
	open    map[Source]struct{}
	retired Totals
}

// Open adds a source.
func (l *Ledger) Open(s Source) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.open == nil {
		l.open = map[Source]struct{}{}
	}
	l.open[s] = struct{}{}
}

// Retire keeps a source's last counts, and forgets the source.
func (l *Ledger) Retire(s Source) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	s.AddTotals(&l.retired)
	delete(l.open, s)
}

// Sum returns the totals so far.
func (l *Ledger) Sum() Totals {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	sum := l.retired
	for s := range l.open {
		s.AddTotals(&sum)
	}
	return sum
}
