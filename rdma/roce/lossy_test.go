package roce

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
)

// lossyLink plays a reliable connection that is rougher than Generate's. It mixes the operations, loses any packet,
// retransmissions and answers too, and loses them on either side of the tap.
type lossyLink struct {
	*script
	random *rand.Rand
	// numbers holds the message that each sequence number belongs to.
	numbers []*lossyMessage
	// The requester has had all before done answered, and the responder has had all before expected.
	done, expected int
	complained     bool
}

type lossyMessage struct {
	operation           Operation
	first, last, length int
}

const lossyMTU, lossyStart = 512, mask24 - 20

// cross reports whether a packet arrives.
func (l *lossyLink) cross(opcode Opcode, psn int, syndrome Syndrome, size, length int) bool {
	if l.random.IntN(10) == 0 {
		return false
	}
	l.packet(draft{opcode: opcode, psn: uint32(lossyStart + psn), aeth: AETH{Syndrome: syndrome}}, size, length)
	return l.random.IntN(10) != 0
}

// piece describes a packet of a message that begins, or is taken up again, at from.
func (m *lossyMessage) piece(from, psn int) (place traits, size int) {
	if psn == from {
		place |= begins
	}
	if psn == m.last {
		return place | ends, m.length - (psn-m.first)*lossyMTU
	}
	return place, lossyMTU
}

// burst sends a window of requests from the oldest that is unanswered, and then lets the responder answer.
func (l *lossyLink) burst() {
	var arrived []int
	for psn, end := l.done, min(l.done+1+l.random.IntN(12), len(l.numbers)); psn < end; psn++ {
		m, at := l.numbers[psn], psn
		place, size := m.piece(m.first, psn)
		opcode, length := pushOpcodes[place], m.length
		switch m.operation {
		case Write:
			opcode += opWriteFirst
		case Read:
			opcode, size, length, psn = opReadRequest, 0, m.length-(psn-m.first)*lossyMTU, m.last
		case FetchAdd:
			opcode, size = opFetchAdd, 0
		}
		if l.cross(opcode, at, 0, size, length) {
			arrived = append(arrived, at)
		}
	}
	for _, psn := range arrived {
		l.respond(psn)
	}
}

func (l *lossyLink) respond(psn int) {
	m := l.numbers[psn]
	switch {
	case psn > l.expected:
		if !l.complained && l.cross(opAck, l.expected, syndromeSequence, 0, 0) {
			l.acknowledge(l.expected)
		}
		l.complained = true
	case m.operation == Read || m.operation == FetchAdd:
		l.expected, l.complained = max(l.expected, m.last+1), false
		for at := psn; at <= m.last; at++ {
			place, size := m.piece(psn, at)
			opcode := opReadResponse + readOpcodes[place]
			if m.operation == FetchAdd {
				opcode, size = opAtomicAck, 0
			}
			if l.cross(opcode, at, 0, size, 0) {
				if l.acknowledge(at); l.done == at {
					l.done++
				}
			}
		}
	default:
		l.expected, l.complained = max(l.expected, psn+1), false
		if l.random.IntN(2) == 0 && l.cross(opAck, l.expected-1, 0, 0, 0) {
			l.acknowledge(l.expected)
		}
	}
}

// acknowledge stops at a read or an atomic, which needs its own response.
func (l *lossyLink) acknowledge(end int) {
	for l.done < end && (l.numbers[l.done].operation == Send || l.numbers[l.done].operation == Write) {
		l.done++
	}
}

func TestEveryMessageIsToldOnceWhateverIsLost(t *testing.T) {
	for seed := range uint64(400) {
		l := &lossyLink{script: newScript(), random: rand.New(rand.NewPCG(seed, 0))}
		var want, got []lossyMessage
		for range 20 {
			m := &lossyMessage{operation: []Operation{Send, Write, Read, FetchAdd}[l.random.IntN(4)], first: len(l.numbers), length: atomicBytes}
			if m.operation != FetchAdd {
				m.length = l.random.IntN(1 << (7 + l.random.IntN(6)))
			}
			m.last = m.first + int(packetsFor(int64(m.length), lossyMTU)) - 1
			l.numbers, want = append(l.numbers, slices.Repeat([]*lossyMessage{m}, m.last+1-m.first)...), append(want, *m)
		}
		for l.done < len(l.numbers) {
			l.burst()
		}
		must(Decode(t.Context(), bytes.NewReader(l.file()), DecodeOptions{OnTransfer: func(x *Transfer) {
			got = append(got, lossyMessage{x.Operation, int((x.PSN - lossyStart) & mask24), int((x.LastPSN - lossyStart) & mask24), int(x.Bytes)})
			if x.Outcome != Acknowledged || x.Missing != 0 {
				t.Errorf("seed %d: %+v", seed, x)
			}
		}}))
		if slices.SortFunc(got, func(a, b lossyMessage) int { return a.first - b.first }); !slices.Equal(got, want) {
			t.Fatalf("seed %d:\n got %v\nwant %v", seed, got, want)
		}
	}
}
