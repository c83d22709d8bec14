package roce

import (
	"hash/fnv"
	"time"
)

// position is one packet of a generated connection.
type position struct {
	message, packet int64
	// psn does not wrap.
	psn int64
}

// connection plays one queue pair. Its data is a send's or a write's packets, or the responses to a read or an atomic.
// Only data is lost, and only the first time, so a reliable connection recovers by going back once.
type connection struct {
	*generator
	number uint32
	at     position
	// fresh is the first number never sent, and seen the one after the highest that was not lost.
	fresh, seen int64
	// While losing, the receiver waits for lost. Once it has noticed, the sender will go back at backAt.
	losing, noticed bool
	lost            position
	backAt          float64
	// resumed makes a read ask again in the middle.
	resumed bool
}

// pattern holds every payload: byte i of message m is m + i.
var pattern = func() (b [256 + maxMTU]byte) {
	for i := range b {
		b[i] = byte(i)
	}
	return b
}()

func (c *connection) size() int64 {
	if c.atomic() {
		return atomicBytes
	}
	return c.Sizes[c.at.message%int64(len(c.Sizes))]
}

// place returns where the packet stands in its message.
func (c *connection) place() (t traits) {
	if c.at.packet == 0 || c.resumed && c.Operation == Read {
		t |= begins
	}
	if c.at.packet == packetsFor(c.size(), c.MTU)-1 {
		t |= ends
	}
	return t
}

// sendThrough sends up to the end of a message, with whatever must be sent again on the way.
func (c *connection) sendThrough(message int64) {
	for c.at.message <= message && c.err == nil {
		at, place := c.at, c.place()
		// Nothing in a capture would show the loss of a connection's first packet or its last.
		final := place&ends != 0 && at.message+int64(c.QueuePairs) >= c.Messages
		lost := at.psn == c.fresh && at.psn != int64(c.PSN) && !final && at.psn-c.seen < farAhead && c.chance(c.Loss)
		c.fresh = max(c.fresh, at.psn+1)
		if c.Operation == Send || c.Operation == Write {
			c.push(place, lost)
		} else {
			c.pull(place, lost)
		}
		c.count(lost)

		if c.resumed, c.at = false, (position{at.message, at.packet + 1, at.psn + 1}); place&ends != 0 {
			c.at.message, c.at.packet = at.message+int64(c.QueuePairs), 0
		}
		if lost && !c.losing && c.Transport == RC {
			c.losing, c.lost = true, at
		} else if !lost && c.losing && (c.now >= c.backAt || c.at.message > message) {
			c.now, c.at = max(c.now, c.backAt), c.lost
			c.losing, c.noticed, c.resumed = false, false, true
		}
	}
}

// count takes note of a packet with data.
func (c *connection) count(lost bool) {
	switch {
	case lost:
		c.made.Missing++
		return
	case c.at.psn < c.seen:
		c.made.Retransmitted++
	case c.at.psn > c.seen:
		c.made.Gaps++
	}
	if c.seen = max(c.seen, c.at.psn+1); c.losing && !c.noticed {
		c.noticed, c.backAt = true, c.now+2*turnaround
		if c.Operation == Send || c.Operation == Write {
			c.made.NAKs++
			c.later(c.response(opAck, c.lost, syndromeSequence, 0))
		}
	}
}

func (c *connection) request(opcode Opcode) draft {
	return draft{from: &c.Source, to: &c.Destination, queuePair: c.number, opcode: opcode, psn: uint32(c.at.psn), ecn: ecnCapable}
}

// response counts the messages before a position as completed, and more besides.
func (c *connection) response(opcode Opcode, at position, syndrome Syndrome, more int64) draft {
	return draft{from: &c.Destination, to: &c.Source, queuePair: c.number, opcode: opcode, psn: uint32(at.psn), ecn: ecnCapable,
		aeth: AETH{Syndrome: syndrome, MSN: uint32(at.message/int64(c.QueuePairs) + more)}}
}

func (c *connection) later(d draft) { c.replies = append(c.replies, reply{c.now + turnaround, d}) }

// deliver transmits data, which may be marked on the way. Its receiver answers a mark with a CNP.
func (c *connection) deliver(d *draft, lost bool) {
	marked := !lost && c.chance(c.Marking)
	if marked {
		d.ecn = ecnMarked
	}
	if c.transmit(d, lost); marked {
		c.made.ECNMarked++
		c.made.CNPs++
		c.later(draft{from: d.to, to: d.from, queuePair: c.number, opcode: opCNP, ecn: ecnCapable})
	}
}

// data returns the packet's part of its message, and where that begins.
func (c *connection) data() (offset int64, payload []byte) {
	offset = c.at.packet * int64(c.MTU)
	return offset, pattern[byte(c.at.message):][:min(c.size()-offset, int64(c.MTU))]
}

// pushOpcodes are the offsets from a send's or a write's first opcode. An immediate adds one to those that end.
var pushOpcodes = map[traits]Opcode{begins: 0, 0: 1, ends: 2, only: 4}

func (c *connection) push(place traits, lost bool) {
	d := c.request(pushOpcodes[place])
	offset, payload := c.data()
	d.payload, d.immediate = payload, uint32(c.at.message)
	d.reth = RETH{Address: c.Address, RKey: c.RKey, Length: uint32(c.size())}
	d.ackRequest = c.Transport == RC && place&ends != 0
	if c.Ring != nil {
		c.fillSlot(&d, offset)
	}
	switch {
	case place&ends == 0:
	case c.Immediate || c.Ring != nil:
		d.opcode++
	case c.Invalidate && place == ends:
		d.opcode = opSendLastInv
	case c.Invalidate:
		d.opcode = opSendOnlyInv
	}
	if c.Operation == Write {
		d.opcode += opWriteFirst - opSendFirst
	}
	switch c.Transport {
	case UC:
		d.opcode += baseUC
	case UD:
		d.opcode += baseUD
	}
	if c.deliver(&d, lost); d.ackRequest && !lost && !c.losing {
		c.later(c.response(opAck, c.at, syndromeAck, 1))
	}
}

// fillSlot turns a packet into a write of its own.
func (c *connection) fillSlot(d *draft, offset int64) {
	slot := c.at.message % int64(c.Ring.Slots)
	d.opcode, d.immediate = pushOpcodes[only], uint32(c.at.psn<<slotBits|slot)
	d.reth.Address, d.reth.Length = c.Address+uint64(slot*c.Ring.SlotSize+offset), uint32(len(d.payload))
	if offset == 0 {
		name := fnv.New32a()
		name.Write([]byte(c.Ring.Function))
		b := le.AppendUint32(le.AppendUint32(c.payload[:0], rpcRequestMagic), name.Sum32())
		b = le.AppendUint32(le.AppendUint32(b, uint32(c.size()-rpcBytes)), uint32(c.at.message))
		b = le.AppendUint64(b, uint64(epoch.Add(time.Duration(c.now)).UnixNano()))
		c.payload = append(b, d.payload[rpcBytes:]...)
		d.payload = c.payload
	}
}

// readOpcodes are the offsets from a read's first response.
var readOpcodes = map[traits]Opcode{begins: 0, 0: 1, ends: 2, only: 3}

// pull sends a packet of a response, after the request if it is the first.
func (c *connection) pull(place traits, lost bool) {
	offset, payload := c.data()
	request := c.request(opReadRequest)
	request.ackRequest, request.reth = true, RETH{Address: c.Address + uint64(offset), RKey: c.RKey, Length: uint32(c.size() - offset)}
	response := c.response(opReadResponse+readOpcodes[place], c.at, syndromeAck, 1)
	response.payload = payload
	if c.atomic() {
		// Either way, the word in memory counts the messages.
		count := uint64(c.at.message)
		request.opcode, request.atomic = opFetchAdd, AtomicETH{Address: c.Address, RKey: c.RKey, SwapAdd: 1}
		if c.Operation == CompareSwap {
			request.opcode, request.atomic.Compare, request.atomic.SwapAdd = opCompareSwap, count, count+1
		}
		response.opcode, response.original, response.payload = opAtomicAck, count, nil
	}
	if place&begins != 0 {
		if c.at.psn < c.seen {
			c.made.Retransmitted++
		}
		c.transmit(&request, false)
		c.now += turnaround
	}
	c.deliver(&response, lost)
}
