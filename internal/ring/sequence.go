package ring

import "math/bits"

// place is where a message ended: its slot, and its last packet's sequence number.
type place struct {
	slot     int
	sequence uint32
}

type fit uint8

const (
	fitsNext    fit = iota // after any that were lost
	fitsLate               // behind the newest
	fitsNowhere            // its slot and its sequence number disagree
	fitsAnew               // the sender has started again
)

// leastLateRun keeps a short burst of duplicates from passing for a new start in a small ring.
const leastLateRun = 16

// sequence follows a sender that takes the slots in turn.
type sequence struct {
	slots   int
	mtuBits uint8
	// Every message has from least to most packets.
	least, most uint32
	// usual is the packets of every message so far: 0 before the first, and -1 once they differ.
	usual int

	known bool
	last  place
	// stray is the last of run messages that fit only each other.
	stray    place
	run      int
	strayFit fit
}

func newSequence(s Shape, mtu int, first uint32, known bool) sequence {
	q := sequence{
		slots: s.Slots, mtuBits: uint8(bits.TrailingZeros(uint(mtu))), least: uint32(s.pieces()) + 1,
		known: known, last: place{s.Slots - 1, (first - 1) & sequenceMask},
	}
	q.most = q.packets(uint32(s.longestLast(mtu)))
	return q
}

// packets returns those of a message whose last write has so many bytes.
func (q *sequence) packets(lastBytes uint32) uint32 {
	return q.least + (max(lastBytes, 1)-1)>>(q.mtuBits&31)
}

func (q *sequence) after(slot int) int {
	if slot+1 == q.slots {
		return 0
	}
	return slot + 1
}

func (q *sequence) follows(before, p place, packets uint32) bool {
	return p.slot == q.after(before.slot) && (p.sequence-before.sequence)&sequenceMask == packets
}

// take places a message. If it is the next, lost came between it and the last
// one, and at the very most reach did.
func (q *sequence) take(p place, packets uint32) (f fit, lost, reach uint32) {
	if q.known && !q.follows(q.last, p, packets) {
		f, lost, reach = q.explain(p, packets)
	}
	if f != fitsNext {
		if !q.follows(q.stray, p, packets) {
			q.run = 0
		}
		q.stray, q.strayFit, q.run = p, f, q.run+1
		if q.run < 2 || f == fitsLate && q.run <= max(q.slots, leastLateRun) {
			return f, 0, 0
		}
		f = fitsAnew
	}
	if q.usual == 0 {
		q.usual = int(packets)
	} else if q.usual != int(packets) {
		q.usual = -1
	}
	q.known, q.last, q.run = true, p, 0
	return f, lost, reach
}

// explain works out how many messages a gap held. The slots give that number
// but for whole laps, and the missing packets bound it on both sides.
func (q *sequence) explain(p place, packets uint32) (f fit, lost, reach uint32) {
	ahead := (p.sequence - q.last.sequence) & sequenceMask
	if ahead == 0 || ahead > sequenceMask/2 {
		return fitsLate, 0, 0
	} else if ahead < packets {
		return fitsNowhere, 0, 0
	}
	// Spare packets between neighbours, time after time, are plain writes that
	// the shape does not know of. They must not add up to a loss.
	if beyond := (p.sequence - q.stray.sequence) & sequenceMask; q.run > 0 && q.strayFit == fitsNowhere &&
		p.slot == q.after(q.stray.slot) && beyond > packets && beyond <= ahead {
		return fitsNowhere, 0, 0
	}
	missing, slots := ahead-packets, uint32(q.slots)
	skipped := uint32(p.slot+q.slots-q.after(q.last.slot)) % slots
	fewest, reach := (missing+q.most-1)/q.most, missing/q.least
	if lost = fewest + (skipped+slots-fewest%slots)%slots; lost > reach {
		return fitsNowhere, 0, 0
	}
	reach -= (reach - lost) % slots
	if alike := q.usual == 0 || q.usual == int(packets); alike && missing%packets == 0 && missing/packets%slots == skipped {
		lost = missing / packets
	}
	return fitsNext, lost, reach
}
