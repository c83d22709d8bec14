package roce

import (
	"math"
	"slices"
	"time"
)

// Past these numbers of messages that await an answer, the oldest are given up on.
const (
	// maxQueued bounds one queue.
	maxQueued = 4096
	// maxWaiting, with two more for each flow, bounds them all.
	maxWaiting = 32768
)

// message is a transfer that has not ended. A send or a write that lacks packets is several of these, each an
// unbroken run, until the holes are filled or known to stay.
type message struct {
	Transfer
	// first and last are the sequence numbers seen, without wrapping.
	first, last  int64
	begun, ended bool
	// length is what the RETH says, or unknownLength.
	length  int64
	endTime time.Duration

	// A read's responses have been seen up to answered, except for the holes. limit is a later message's number.
	answered, limit int64
	holes           []hole

	immediate uint32
	rpc       RPC
}

const unknownLength = -1

func (t *tracker) newMessage(f *flow, p *Packet, info *opcodeInfo, psn int64) *message {
	var m *message
	if n := len(t.spare) - 1; n >= 0 {
		m, t.spare = t.spare[n], t.spare[:n]
		*m = message{}
	} else {
		m = new(message)
	}
	t.waiting++
	m.QueuePair, m.Operation, m.Frame, m.Start = &f.QueuePair, info.operation, p.Frame, p.Time
	m.first, m.answered, m.begun, m.length = psn, psn, info.traits&begins != 0, unknownLength
	m.limit = math.MaxInt64
	if i := f.pulls.at(psn - 1); i >= 0 {
		f.pulls[i].limit = min(f.pulls[i].limit, psn)
	}
	if p.RETH != nil {
		m.length = int64(p.RETH.Length)
	}
	if p.RPC != nil {
		m.rpc, m.RPC = *p.RPC, &m.rpc
	}
	m.extend(p, info, psn)
	return m
}

func (m *message) touch(p *Packet) { m.EndFrame, m.endTime = p.Frame, p.Time }

// extend adds the packet that follows the message's last.
func (m *message) extend(p *Packet, info *opcodeInfo, psn int64) {
	m.last, m.ended = psn, info.traits&ends != 0
	m.Packets++
	m.Bytes += int64(p.PayloadBytes)
	m.touch(p)
	if p.Immediate != nil {
		m.immediate, m.Immediate = *p.Immediate, &m.immediate
	}
}

// absorb adds a later run of the same message.
func (t *tracker) absorb(m, later *message) {
	m.Missing += later.first - m.last - 1
	m.last, m.ended = later.last, later.ended
	m.Packets, m.Bytes = m.Packets+later.Packets, m.Bytes+later.Bytes
	m.Retransmitted, m.NAKs = m.Retransmitted+later.Retransmitted, m.NAKs+later.NAKs
	if later.Frame < m.Frame {
		m.Frame, m.Start = later.Frame, later.Start
	}
	if later.EndFrame > m.EndFrame {
		m.EndFrame, m.endTime = later.EndFrame, later.endTime
	}
	if later.Immediate != nil {
		m.immediate, m.Immediate = later.immediate, &m.immediate
	}
	t.waiting--
	t.spare = append(t.spare, later)
}

// queue holds messages in the order of their sequence numbers.
type queue []*message

// at returns the index of the last message that begins at or before psn, or -1.
func (q queue) at(psn int64) int {
	if n := len(q) - 1; n < 0 || q[n].first <= psn {
		return n
	}
	i, _ := slices.BinarySearchFunc(q, psn, func(m *message, psn int64) int {
		if m.first <= psn {
			return -1
		}
		return 1
	})
	return i - 1
}

func (q *queue) remove(i int) {
	switch {
	case i > 0 || len(*q) == 1:
		*q = slices.Delete(*q, i, i+1)
	default:
		(*q)[0], *q = nil, (*q)[1:]
	}
}

// since counts the messages that have had a packet after a frame.
func (q queue) since(frame int64) (n int) {
	for _, m := range q {
		if m.EndFrame > frame {
			n++
		}
	}
	return n
}

// abandon ends a flow's oldest messages without an answer, until so many are left.
func (t *tracker) abandon(f *flow, pushes, pulls int) {
	for len(f.pushes) > pushes {
		t.abandonPush(f)
	}
	for len(f.pulls) > pulls {
		t.abandonPull(f)
	}
}

// makeRoom keeps the limits after a flow's request. Of all messages, it gives up on the older half at once.
func (t *tracker) makeRoom(f *flow) {
	if t.abandon(f, maxQueued, maxQueued); t.waiting <= maxWaiting+2*len(t.order) {
		return
	}
	t.ages = t.ages[:0]
	for _, f := range t.order {
		for _, q := range []queue{f.pushes, f.pulls} {
			for _, m := range q {
				t.ages = append(t.ages, m.EndFrame)
			}
		}
	}
	slices.Sort(t.ages)
	middle := t.ages[len(t.ages)/2]
	for _, f := range t.order {
		t.abandon(f, f.pushes.since(middle), f.pulls.since(middle))
	}
}
