package ring

import (
	"math/bits"
	"structs"
	"sync/atomic"
	"unsafe"
)

const (
	controlMagic   = 0x47524c50 // "PLRG"
	controlVersion = 1

	tagShift    = 56
	lengthShift = 32
	lengthMask  = 1<<24 - 1

	verdictIntact  = 1
	verdictOverrun = 2
)

// header begins the control block, which is all that a consumer sees of
// whoever publishes. Kernels are compiled against it, so it may only grow.
type header struct {
	_                                   structs.HostLayout
	magic, version                      uint32
	slots, slotSize, entries, replySize uint32
	slotsAt, repliesAt, entriesAt       uint64
	_                                   [16]byte
	stop                                atomic.Uint32
	_                                   [60]byte
}

// entry carries one message to the consumer, and its answer back. Each word
// that is polled is whole in itself, so that one read across PCIe is enough.
type entry struct {
	_       structs.HostLayout
	ready   atomic.Uint64 // tag, length, immediate
	number  uint64
	verdict atomic.Uint64 // tag, verdict
	_       uint64
	answer  atomic.Uint64 // tag, the reply's length
	_       [24]byte
}

// Control is a ring's control block. Messages are published under tickets,
// which count from 0 without a gap whatever is lost.
type Control struct {
	header  *header
	entries []entry
	lapBits uint8
}

func entryCount(slots int) int { return 1 << bits.Len(uint(slots-1)) }

// ControlSize returns the bytes in the control block of so many slots.
func ControlSize(slots int) int64 {
	return int64(unsafe.Sizeof(header{})) + int64(entryCount(slots))*int64(unsafe.Sizeof(entry{}))
}

// NewControl lays a control block out in zeroed, aligned memory. The consumer
// knows that memory as blockAt, and the first slot as slotsAt.
func NewControl(block []byte, s Shape, blockAt, slotsAt uintptr) Control {
	count := entryCount(s.Slots)
	h := (*header)(unsafe.Pointer(&block[0]))
	h.magic, h.version = controlMagic, controlVersion
	h.slots, h.slotSize, h.entries, h.replySize = uint32(s.Slots), uint32(s.SlotSize), uint32(count), uint32(s.ReplySize)
	h.slotsAt, h.entriesAt = uint64(slotsAt), uint64(blockAt+unsafe.Sizeof(*h))
	if s.ReplySize > 0 {
		h.repliesAt = h.slotsAt + uint64(s.SlotBytes())
	}
	first := (*entry)(unsafe.Pointer(&block[unsafe.Sizeof(*h):ControlSize(s.Slots)][0]))
	return Control{h, unsafe.Slice(first, count), uint8(bits.TrailingZeros(uint(count)))}
}

func (c *Control) index(ticket uint64) uint64 { return ticket & uint64(len(c.entries)-1) }

// tag tells a ticket from the one that had its entry before, and from zeroed memory.
func (c *Control) tag(ticket uint64) uint64 { return (ticket>>(c.lapBits&63) + 1) << tagShift }

// Stop tells the consumer that nothing more will be published or collected.
func (c *Control) Stop() { c.header.stop.Store(1) }

// Message is what a consumer is told.
type Message struct {
	Ticket, Number uint64
	Slot           int
	Length         int64
	Sequence       uint32
}

// Look returns a ticket's message, if that has been published.
func (c *Control) Look(ticket uint64) (m Message, ok bool) {
	e := &c.entries[c.index(ticket)]
	word := e.ready.Load()
	if (word^c.tag(ticket))>>tagShift != 0 {
		return m, false
	}
	return Message{
		Ticket: ticket, Number: e.number, Slot: int(word % MaxSlots),
		Length: int64(word >> lengthShift & lengthMask), Sequence: uint32(word) >> slotBits,
	}, true
}

// Verdict reports whether a ticket's answer has been collected, and if its
// slot was intact until the answer.
func (c *Control) Verdict(ticket uint64) (given, intact bool) {
	word := c.entries[c.index(ticket)].verdict.Load() ^ c.tag(ticket)
	return word == verdictIntact || word == verdictOverrun, word == verdictIntact
}
