package nic

import (
	"cmp"
	"fmt"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/verbs"
)

const (
	// chunkSize is the piece of a range, of a request that bounces, and the least
	// that a request is cut into for the sake of spreading it.
	chunkSize = 1 << 20
	// signalEvery is how many small requests of one post share a completion.
	signalEvery = 16
	signalBytes = 64 << 10
	// A work request's ID is its queue's index and, below it, its place there.
	placeBits = 48
)

// The lines, each of which starts its requests in order.
const (
	lineSpread = iota // reads and writes
	lineSends         // and immediates
	lineReceives
	lineRangeOut
	lineRangeIn
	lineCount
)

type line struct {
	errandList
	turn    int // the next queue pair to try
	bounces []*bounce
}

// parcel is the piece of a request that one work request moves.
type parcel struct {
	errand         *errand
	offset, length int64 // in the request
	last           bool
	err            error

	bounce  *bounce
	slab    *memory.Slab
	place   int64 // in the slab
	memory  *slabMemory
	copying bool
	next    *parcel // among those being copied
}

// queue is one direction of a queue pair. Its parcels pass each mark in order:
// cut, posted to the NIC, completed by it, landed (flushed, and any copy begun)
// and retired.
type queue struct {
	pair                                    *verbs.QueuePair
	index                                   uint64
	ring                                    []parcel
	cut, posted, completed, landed, retired uint64
}

func (q *queue) at(place uint64) *parcel { return &q.ring[place%uint64(len(q.ring))] }
func (q *queue) full() bool              { return q.cut-q.retired == uint64(len(q.ring)) }
func (q *queue) receives() bool          { return q.index%2 == 1 }

func (c *Conn) makeQueues(depth int) (err error) {
	count := 2 * (c.QueuePairs + 1)
	depth = max(min(depth, c.nic.device.MaxDepth, c.nic.device.MaxCompletions/count), 1)
	if c.completions, err = c.nic.device.NewCompletionQueue(count * depth); err != nil {
		return err
	}
	for len(c.queues) < count {
		pair, err := c.nic.domain.NewQueuePair(c.completions, depth)
		if err != nil {
			return err
		}
		c.pairs = append(c.pairs, pair)
		for range 2 {
			c.queues = append(c.queues, queue{pair: pair, index: uint64(len(c.queues)), ring: make([]parcel, depth)})
		}
	}
	return c.completions.Watch(c.kick.Wake)
}

func (c *Conn) closePairs() {
	for _, p := range c.pairs {
		c.releaseError = cmp.Or(c.releaseError, p.Close())
	}
	c.pairs = nil
}

func (c *Conn) enqueue(e *errand) {
	if e.result.Err = cmp.Or(e.result.Err, c.err); e.result.Err != nil {
		c.finish(e, completion.Now())
		return
	}
	which := lineSpread
	switch {
	case e.ranged:
		which = lineRangeOut + oneIf(e.Op == OpReceive)
	case e.Op == OpReceive:
		which = lineReceives
	case e.Op == OpSend || e.Op == OpWriteImmediate:
		which = lineSends
	}
	e.waiting = true
	c.lines[which].push(e)
}

// issue gives the NIC all that it has room for.
func (c *Conn) issue() {
	for which := range c.lines {
		for l := &c.lines[which]; l.first != nil && c.err == nil && c.cutParcel(which, l.first); {
			if !l.first.waiting {
				l.pop()
			}
		}
	}
	for i := range c.queues {
		for q := &c.queues[i]; q.posted < q.cut && c.err == nil && !q.at(q.posted).copying; {
			c.post(q)
		}
	}
}

// queueFor returns the queue for a request's next parcel, or nil if it must wait.
//
// A write with an immediate keeps all its parcels on one queue pair, since
// nothing else makes the last of them land last.
func (c *Conn) queueFor(which int, e *errand) *queue {
	l, pair := &c.lines[which], c.QueuePairs
	switch which {
	case lineSpread:
		for range c.QueuePairs {
			pair, l.turn = l.turn, (l.turn+1)%c.QueuePairs
			if !c.queues[2*pair].full() {
				break
			}
		}
	case lineRangeOut, lineRangeIn:
		if pair = int(e.pieces % int64(c.QueuePairs)); which == lineRangeOut && e.pieces >= e.credit {
			return nil
		}
	}
	if q := &c.queues[2*pair+oneIf(e.Op == OpReceive)]; !q.full() {
		return q
	}
	return nil
}

// rangeChunk is the same at both ends.
func (c *Conn) rangeChunk() int64 { return min(chunkSize, c.maxMessage) }

// cutParcel cuts a request's next parcel, unless it must wait for room.
func (c *Conn) cutParcel(which int, e *errand) bool {
	q := c.queueFor(which, e)
	if q == nil {
		return false
	}
	bounces, most := e.Length > 0 && e.Region.mr == nil, c.maxMessage
	if e.ranged || bounces && e.Op < OpSend {
		most = c.rangeChunk()
	} else if which == lineSpread && e.Length > chunkSize {
		most = min(most, dmaplan.Up((e.Length-1)/int64(c.QueuePairs)+1, chunkSize))
	}
	p := q.at(q.cut)
	*p = parcel{errand: e, offset: e.cut, length: min(e.Length-e.cut, most)}
	if bounces && !c.carve(&c.lines[which], p) {
		return false
	}
	q.cut++
	c.flying++
	e.flying++
	e.pieces++
	e.cut += p.length
	p.last = e.cut == e.Length
	e.waiting = !p.last
	if bounces && !e.Op.inward() {
		c.startCopy(p)
	}
	return true
}

// post gives the NIC one list of the parcels that are ready.
func (c *Conn) post(q *queue) {
	n := 0
	for place := q.posted; n < len(c.work) && place < q.cut && !q.at(place).copying; place, n = place+1, n+1 {
		p, w := q.at(place), &c.work[n]
		e := p.errand
		*w = verbs.Work{
			ID: q.index<<placeBits | place&(1<<placeBits-1), Length: uint32(p.length), Opcode: verbs.Write, Immediate: e.Immediate,
			RemoteAddress: e.Remote.Address + uint64(e.RemoteOffset+p.offset), RemoteKey: e.Remote.Key,
		}
		switch {
		case e.Op == OpRead:
			w.Opcode = verbs.Read
		case e.Op == OpSend:
			w.Opcode = verbs.Send
		case e.Op == OpWriteImmediate && p.last:
			w.Opcode = verbs.WriteImmediate
		}
		if p.slab != nil {
			w.Address, w.Key = p.memory.Address+uint64(p.place), p.memory.LocalKey
		} else if g := e.Region; p.length > 0 {
			w.Address, w.Key = g.mr.Address+uint64(e.Offset+p.offset), g.mr.LocalKey
			if g.Means == MeansHost && !e.Op.inward() && p.length <= q.pair.InlineLimit {
				w.Flags = verbs.Inline
			}
		}
		// Whatever may wait for the peer's receive must not hold back news of what came before it.
		if n%signalEvery == signalEvery-1 || p.length >= signalBytes || e.Op == OpSend || e.Op == OpWriteImmediate {
			w.Flags |= verbs.Signaled
		}
		if e.ranged && q.receives() {
			e.credit++
			c.news = true
		}
	}
	c.work[n-1].Flags |= verbs.Signaled
	posted, err := q.pair.Post(c.work[:n], q.receives())
	if q.posted += uint64(posted); err != nil {
		c.fail(fmt.Errorf("%w: %w", ErrDisconnected, err))
	}
}

// complete takes one completion, which also stands for the unsignalled parcels before it.
func (c *Conn) complete(done *verbs.Completion) {
	q := &c.queues[done.ID>>placeBits]
	count := (done.ID-q.completed)&(1<<placeBits-1) + 1
	if count > q.posted-q.completed {
		return // a failing queue pair may report a request twice
	}
	err := done.Err()
	if err != nil {
		if c.err == nil {
			c.fail(cmp.Or(c.nic.portDown(), fmt.Errorf("%w: a request failed on %s: %w", ErrDisconnected, c.Path.NIC, err)))
		}
		err = c.err
	}
	for ; count > 0; count, q.completed = count-1, q.completed+1 {
		p := q.at(q.completed)
		e := p.errand
		if p.err = err; err != nil || !e.Op.inward() {
			continue
		}
		if q.receives() {
			c.received(p, done)
		}
		if p.length > 0 && e.Region.Means <= MeansRelay {
			e.Region.station.soiled = true
		}
	}
}

func (c *Conn) received(p *parcel, done *verbs.Completion) {
	e := p.errand
	immediate, isImmediate := done.Immediate, done.HasImmediate()
	switch {
	case e.ranged && (isImmediate || int64(done.Length) != p.length):
		c.fail(breach("a chunk of a range has %d bytes, not %d", done.Length, p.length))
		p.err = c.err
	case e.ranged:
		return
	case isImmediate:
		e.result.HasImmediate, e.result.Immediate, p.length = true, immediate, 0
	default:
		p.length = min(p.length, int64(done.Length))
	}
	// The message may tell of the peer's writes to any region.
	c.soilExposed()
}

// retire moves on the parcels that the NIC is done with.
func (c *Conn) retire() {
	flushError := c.flush()
	if flushError != nil {
		c.fail(fmt.Errorf("%w: %w", ErrDisconnected, flushError))
	}
	now := completion.Now()
	for i := range c.queues {
		q := &c.queues[i]
		for ; q.landed < q.completed; q.landed++ {
			if p := q.at(q.landed); p.err == nil && p.errand.Op.inward() {
				if flushError != nil {
					p.err = c.err
				} else if p.slab != nil && p.length > 0 {
					c.startCopy(p)
				}
			}
		}
		for ; q.retired < q.landed && !q.at(q.retired).copying; q.retired++ {
			p := q.at(q.retired)
			e := p.errand
			if p.err != nil {
				e.result.Err = p.err
			} else if p.length > 0 {
				e.result.Tally.Count(e.Region.Means.Route(), dmaplan.NoWindow, p.length)
			}
			c.returnSlab(p)
			*p = parcel{}
			c.flying--
			c.news = c.news || e.ranged
			if e.flying--; e.flying == 0 && !e.waiting {
				c.finish(e, now)
			}
		}
	}
}
