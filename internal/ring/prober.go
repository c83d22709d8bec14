package ring

import (
	"slices"

	"github.com/peerlane/peerlane/internal/verbs"
)

const (
	markSize = 8
	// ProbeDepth is the room that the prober's queue pair needs.
	ProbeDepth = 256
)

// ProbeConfig is a reliable queue pair that is connected to itself, and so
// lets the NIC reach the slots for us.
type ProbeConfig struct {
	Pair Queue
	// Slots has their remote key.
	Slots Memory
	// Words is ProbeWords of host memory, which work requests know as Scratch.
	Words   []uint64
	Scratch Memory
	// Mark is random, so that no payload holds it.
	Mark uint64
}

// ProbeWords returns how many words of host memory a prober needs.
func (s Shape) ProbeWords() int { return s.Slots*max(s.pieces(), 1) + 1 }

// prober finds holes in messages that come as several writes.
//
// A NIC takes up the sequence anew at the start of every write, and says
// nothing of those it missed. The immediate's sequence number shows only what
// was sent. So before a slot's turn, a mark is written where each plain write
// will begin, and those words are read back when the immediate has come. One
// queue pair does both, in order: a mark that lands too late can make a whole
// message look holed, and never the reverse.
type prober struct {
	ProbeConfig
	*Receiver
	pieces, reads int

	// Numbers: the next whose slot is to be marked for the lap after, and the next to be read back.
	toMark, toRead uint64
	// The probe under way has left work requests to go.
	probe
	marking bool
	left    int

	issued, completed uint64
	ends              [ProbeDepth]probe // the reading that each request ends, or number 0
}

// probe names a message and its slot.
type probe struct {
	number uint64
	index  int
}

func newProber(r *Receiver) *prober {
	p := &prober{ProbeConfig: *r.Probe, Receiver: r, pieces: r.pieces(), reads: max(r.pieces(), 1), toRead: r.expected}
	p.Words[len(p.Words)-1] = p.Mark
	return p
}

func (p *prober) count() uint64 { return uint64(len(p.slots)) }

// markable is the first number whose slot may not be marked yet. It stays a
// quarter of a lap behind, so that a packet which is delayed by less lands
// before the mark, and cannot hide a hole in the next lap.
func (p *prober) markable() uint64 {
	if p.pieces == 0 {
		return 0
	}
	return max(p.expected-p.count()/4, p.count())
}

func (p *prober) idle() bool { return p.completed == p.issued && p.toMark >= p.markable() }

// marked reports whether marking a slot for its next message has begun.
func (p *prober) marked(index int) bool {
	newest := p.expected - 1 - (p.expected-1-uint64(index))%p.count()
	return p.pieces > 0 && (newest < p.toMark || p.left > 0 && p.marking && p.number == newest)
}

// forget has every slot marked again, since any mark may have been replaced.
func (p *prober) forget() {
	if p.toMark = 0; p.marking {
		p.left = 0
	}
}

// admits reports whether a message that has just arrived can be checked.
func (p *prober) admits(s *slot) bool {
	smudged := s.smudged
	s.smudged = false
	return p.pieces == 0 || s.number-p.count() < p.toMark && !smudged
}

// choose finds the next probe. Reading is the more urgent.
func (p *prober) choose() bool {
	lapAgo := p.expected - p.count()
	for p.toRead = max(p.toRead, lapAgo); p.toRead < p.expected; {
		next := probe{p.toRead, p.slotAt(p.toRead)}
		if p.toRead++; p.slots[next.index].waiting {
			p.probe, p.marking, p.left = next, false, p.reads
			return true
		}
	}
	if p.toMark = max(p.toMark, lapAgo); p.toMark >= p.markable() || p.slots[p.slotAt(p.toMark)].live() {
		return false
	}
	p.probe, p.marking, p.left = probe{p.toMark, p.slotAt(p.toMark)}, true, p.pieces
	return true
}

// issue posts all the work that there is room for.
func (p *prober) issue() error {
	for {
		n := 0
		for ; n < len(p.work) && p.issued-p.completed < ProbeDepth && (p.left > 0 || p.choose()); n++ {
			p.prepare(&p.work[n])
		}
		if err := post(p.ProbeConfig.Pair, p.work[:n]); err != nil || n < len(p.work) {
			return err
		}
	}
}

func (p *prober) prepare(w *verbs.Work) {
	p.left--
	end := &p.ends[p.issued%ProbeDepth]
	p.issued++
	w.ID, w.Flags, w.Immediate, end.number = kindProbe|p.issued, 0, 0, 0
	w.RemoteAddress = p.ProbeConfig.Slots.Address + uint64(int64(p.index)*p.SlotSize+int64(p.left)*p.PacketSize)
	w.RemoteKey = p.ProbeConfig.Slots.Key
	if p.marking {
		w.Opcode = verbs.Write
		if p.Scratch.from(w, uint64(len(p.Words)-1)*markSize, markSize); p.left == 0 {
			p.toMark++
		}
		return
	}
	w.Opcode, w.Length = verbs.Read, markSize
	w.Address, w.Key = p.Scratch.Address+uint64(p.index*p.reads+p.left)*markSize, p.Scratch.Key
	if p.left == 0 {
		*end, w.Flags = p.probe, verbs.Signaled
	}
}

// complete judges the messages whose words have come back.
func (p *prober) complete(upTo uint64) {
	for ; p.completed < upTo; p.completed++ {
		read := &p.ends[p.completed%ProbeDepth]
		if read.number == 0 {
			continue
		}
		s := &p.slots[read.index]
		if !s.waiting || s.number != read.number {
			continue
		}
		if s.unchecked = false; slices.Contains(p.Words[read.index*p.reads:][:p.pieces], p.Mark) {
			s.waiting = false
			p.Counts.Lost++
			p.Counts.Incomplete++
		}
	}
}
