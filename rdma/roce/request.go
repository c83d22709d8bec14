package roce

import (
	"math"
	"slices"
)

const (
	minMTU = 256
	maxMTU = 4096
)

func isMTU(n int) bool { return n >= minMTU && n <= maxMTU && n&(n-1) == 0 }

// packetsFor returns how many packets a message takes.
func packetsFor(length int64, mtu int) int64 { return max((length+int64(mtu)-1)/int64(mtu), 1) }

// requests is the state of a flow's own sequence. Its numbers do not wrap.
type requests struct {
	started bool
	// initial is the first number seen, and next the one after the highest.
	initial, next int64
	// settled is the highest that the responder is known to have had, and responded the one after its highest response with data.
	settled, responded int64
	// mtu is zero until a full packet shows it. It is at least largest.
	mtu, largest int
	// A read takes a number for each packet of its response. If the highest request is one, next waits for the MTU.
	reading               bool
	readFirst, readLength int64

	// pushes are sends and writes. pulls are reads and atomics, which only their own response completes.
	pushes, pulls queue
}

// unwrap returns the number nearest to the expected one.
func (r *requests) unwrap(psn uint32) int64 { return r.next + int64(int32((psn-uint32(r.next))<<8)>>8) }

func (r *requests) learnMTU(p *Packet, info *opcodeInfo) {
	if r.largest = max(r.largest, p.PayloadBytes); info.traits&ends == 0 && isMTU(p.PayloadBytes) {
		r.mtu = p.PayloadBytes
	}
}

// mostPackets returns how many packets a message can take, as far as is known.
func (r *requests) mostPackets(length int64) int64 {
	if length == unknownLength {
		return farAhead
	} else if r.mtu != 0 {
		return packetsFor(length, r.mtu)
	}
	mtu := minMTU
	for mtu < min(r.largest, maxMTU) {
		mtu *= 2
	}
	return packetsFor(length, mtu)
}

// afterRead returns the number that should follow the latest read. Of those that some MTU allows, it is the nearest below psn.
func (r *requests) afterRead(psn int64) int64 {
	most := r.readFirst + r.mostPackets(r.readLength)
	if r.readLength == unknownLength {
		return min(max(psn, r.next), most)
	} else if r.mtu != 0 {
		return most
	}
	for mtu := minMTU; mtu < maxMTU; mtu *= 2 {
		if next := r.readFirst + packetsFor(r.readLength, mtu); next <= min(psn, most) {
			return next
		}
	}
	return r.readFirst + packetsFor(r.readLength, maxMTU)
}

// beginsAnew reports whether a number belongs to another connection.
func (f *flow) beginsAnew(psn int64) bool {
	if psn >= f.next {
		return psn-f.next > farAhead
	} else if f.Transport == UC {
		// An instrument that is reset starts where it started before.
		return f.next-psn > farBehind || f.next-psn > 1 && psn == f.initial || f.next-psn > 64 && psn&mask24 == 0
	}
	awaited := len(f.pushes) > 0 && psn >= f.pushes[0].first || len(f.pulls) > 0 && psn >= f.pulls[0].first
	return f.next-psn > farBehind && !awaited
}

// sequence places a request in its flow's sequence, and returns its number.
func (t *tracker) sequence(f *flow, p *Packet) int64 {
	psn := f.unwrap(p.PSN)
	if f.reading {
		f.next = max(f.next, f.afterRead(psn))
	}
	if f.started && f.beginsAnew(psn) {
		t.restart(f)
		p.Order = Restarted
	}
	if !f.started {
		psn = int64(p.PSN)
		f.requests = requests{started: true, initial: psn, next: psn, settled: math.MinInt64, responded: math.MinInt64}
		if f.Transport == RC {
			t.enrol(f)
		}
	}
	switch {
	case psn >= f.next:
		p.Missing, f.next = psn-f.next, psn+1
		if f.reading, f.readFirst, f.readLength = p.Opcode == opReadRequest, psn, unknownLength; p.RETH != nil {
			f.readLength = int64(p.RETH.Length)
		}
	case f.Transport == RC:
		p.Order = Retransmitted
	default:
		p.Order = Late
	}
	return psn
}

func (t *tracker) request(f *flow, p *Packet, info *opcodeInfo) {
	psn := int64(p.PSN)
	// A datagram's sender shares one sequence between all its destinations, and nobody checks it.
	if f.Transport != UD {
		psn = t.sequence(f, p)
	}
	switch {
	case info.operation == "": // an unknown opcode takes its number, and tells no story
	case f.Transport == UD || p.Order == Late:
		if info.traits&only == only {
			t.end(f, t.newMessage(f, p, info, psn), Sent)
		}
	case info.operation == Send || info.operation == Write:
		f.learnMTU(p, info)
		t.push(f, p, info, psn)
		if f.Transport == UC {
			t.settle(f, psn, nil)
		}
	default:
		t.pull(f, p, info, psn)
	}
}

// push adds a packet of a send or a write to the run that it continues, or begins one.
func (t *tracker) push(f *flow, p *Packet, info *opcodeInfo, psn int64) {
	i := f.pushes.at(psn)
	switch {
	case i >= 0 && psn <= f.pushes[i].last:
		f.pushes[i].Retransmitted++
		return
	case psn <= f.settled:
		return
	case i >= 0 && psn == f.pushes[i].last+1 && !f.pushes[i].ended && info.traits&begins == 0 && f.pushes[i].Operation == info.operation:
		f.pushes[i].extend(p, info, psn)
	default:
		i++
		f.pushes = slices.Insert(f.pushes, i, t.newMessage(f, p, info, psn))
	}
	m := f.pushes[i]
	if p.Order == Retransmitted {
		m.Retransmitted++
	}
	if i+1 < len(f.pushes) && f.pushes[i+1].first == psn+1 && f.continues(m, f.pushes[i+1]) {
		t.absorb(m, f.pushes[i+1])
		f.pushes.remove(i + 1)
	}
}

// lastOf returns the number of a write's last packet, if its first has told it.
func (r *requests) lastOf(m *message) (psn int64, known bool) {
	if m.length == unknownLength || r.mtu == 0 {
		return 0, false
	}
	return m.first + packetsFor(m.length, r.mtu) - 1, true
}

// continues reports whether a later run can be part of the same message.
func (r *requests) continues(m, later *message) bool {
	last, known := r.lastOf(m)
	return !m.ended && !later.begun && m.Operation == later.Operation && (!known || later.first <= last)
}

// gather joins to the oldest push its runs that begin by psn, and returns it.
func (t *tracker) gather(f *flow, psn int64) *message {
	m := f.pushes[0]
	for len(f.pushes) > 1 && f.pushes[1].first <= psn && f.continues(m, f.pushes[1]) {
		t.absorb(m, f.pushes[1])
		f.pushes[1] = m
		f.pushes.remove(0)
	}
	return m
}

// settle ends the pushes that lie wholly at or before psn. The answer is nil on an unreliable connection.
func (t *tracker) settle(f *flow, psn int64, answer *Packet) {
	f.settled = max(f.settled, psn)
	for len(f.pushes) > 0 && f.pushes[0].last <= psn {
		m := t.gather(f, psn)
		last, known := f.lastOf(m)
		overtaken := len(f.pushes) > 1 && f.pushes[1].first <= psn
		if m.last > psn || !m.ended && !overtaken && !(known && last <= psn) {
			return
		}
		if answer == nil {
			t.abandonPush(f)
			continue
		}
		m.touch(answer)
		t.end(f, f.popPush(), Acknowledged)
	}
}

// popPush takes the oldest push, and counts the ends that it lacks.
func (f *flow) popPush() *message {
	m := f.pushes[0]
	f.pushes.remove(0)
	if !m.begun {
		m.Missing++
	}
	if last, known := f.lastOf(m); !m.ended && known {
		m.Missing += max(last-m.last, 1)
	} else if !m.ended {
		m.Missing++
	}
	return m
}

// abandonPush ends the oldest push without an answer.
func (t *tracker) abandonPush(f *flow) {
	f.settled = max(f.settled, t.gather(f, math.MaxInt64).last)
	switch m := f.popPush(); {
	case m.Missing > 0:
		t.end(f, m, Incomplete)
	case f.Transport == RC:
		t.end(f, m, Unacknowledged)
	default:
		t.end(f, m, Sent)
	}
}
