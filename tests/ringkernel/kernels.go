package ringkernel

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/internal/ring"
	"github.com/peerlane/peerlane/tests/promises"
)

const (
	byBlock = iota
	byWarp
	byThread
)

// grid is a kind of group, and the x and y of the grid and of its blocks.
type grid [5]uint64

func (p *publisher) launch(g grid, notesAt, first, end uint64) {
	p.call("launch", append([]uint64{p.controlAt, notesAt, first, end}, g[:]...)...)
}

// CheckKernels has the CPU play the NIC. Each echoing kernel gets so many laps of messages.
func (b Build) CheckKernels(t *testing.T, laps int) {
	t.Run("layout", b.checkLayout)
	t.Run("spare groups", b.checkSpareGroups)
	for _, c := range []struct {
		name        string
		grid        grid
		slots, laps int
	}{
		{"a block", grid{byBlock, 1, 1, 128, 1}, 3, laps},
		{"six blocks", grid{byBlock, 3, 2, 5, 7}, 12, laps},
		{"six warps", grid{byWarp, 2, 1, 48, 2}, 8, laps},
		{"more threads than entries, and the tags wrap", grid{byThread, 1, 1, 3, 1}, 2, max(laps, 260)},
	} {
		t.Run("echo by "+c.name, func(t *testing.T) { b.checkEcho(t, c.grid, c.slots, c.slots*c.laps) })
	}
	for name, g := range map[string]grid{"block": {byBlock, 2, 1, 40, 1}, "warp": {byWarp, 1, 1, 64, 1}, "thread": {byThread, 1, 1, 2, 1}} {
		t.Run("notes by "+name, func(t *testing.T) { b.checkNotes(t, g) })
	}
}

func (b Build) checkLayout(t *testing.T) {
	p := b.newPublisher(t, ring.Shape{Slots: 5, SlotSize: 48, ReplySize: 32})
	size := uint64(ring.ControlSize(5))
	for stop := range uint64(2) {
		got, want := p.call("describe", p.controlAt), [16]uint64{1, 1, 5, 48, 8, 32, p.slotsAt, p.slotsAt + 5*48, p.controlAt + size - 8*64, stop, size}
		if got != want {
			t.Errorf("the header reads\n%#x, not\n%#x", got, want)
		}
		p.stop()
	}
}

var noise = promises.Random(1, 1<<16)

// request returns a message for the echo kernel, of up to slotSize bytes, and its response.
func request(number, slotSize int) (message, response []byte) {
	arguments := noise[number*13%(1<<15):][:(slotSize-peerlane.RPCHeaderSize)-number*61%(slotSize-peerlane.RPCHeaderSize+1)]
	h := peerlane.RPCHeader{Function: peerlane.RPCFunction("echo"), Length: uint32(len(arguments)), ID: uint32(number), Timestamp: ^uint64(number)}
	message = append(h.Append(nil), arguments...)
	h.Response = true
	return message, append(h.Append(nil), arguments...)
}

func (b Build) checkEcho(t *testing.T, g grid, slots, count int) {
	const slotSize, replySize = 1200, 1104
	p := b.newPublisher(t, ring.Shape{Slots: slots, SlotSize: slotSize, ReplySize: replySize})
	p.launch(g, 0, 0, 0)
	var want [][]byte
	counts := ring.Counts{Published: int64(count)}
	for number := range count {
		message, response := request(number, slotSize)
		switch number % 17 {
		case 3: // another function
			message[4]++
			response = peerlane.RPCHeader{Response: true, Status: -1, ID: uint32(number), Timestamp: ^uint64(number)}.Append(nil)
		case 7: // no request
			message, response = response, nil
		case 11: // part of its arguments or header is missing
			message, response = message[:len(message)-1], nil
		case 13: // the slot still has an earlier header
			message, response = message[:4], nil
		}
		if counts.Bytes += int64(len(message)); len(response) > replySize {
			counts.LongReplies++
		} else if response != nil {
			want = append(want, response)
			counts.Replies++
			counts.ReplyBytes += int64(len(response))
		}
		p.collect(number + 2 - slots)
		p.send(message)
	}
	p.collect(count)
	p.expectCounts(counts)

	// Groups answer in any order.
	slices.SortFunc(p.replies, bytes.Compare)
	slices.SortFunc(want, bytes.Compare)
	if !slices.EqualFunc(p.replies, want, bytes.Equal) {
		t.Errorf("the %d replies are not the %d responses", len(p.replies), len(want))
	}
}

// note is that of kernels.cu.
type note struct{ Ticket, Number, Data, Reply, Slot, Sequence, Length, ReplySize, Verdict uint64 }

const (
	intact = iota
	overrun
	unknown
)

// The tickets of the 255th lap have the tag 0, as zeroed memory does.
func (b Build) checkSpareGroups(t *testing.T) {
	const groups = 600
	p := b.newPublisher(t, ring.Shape{Slots: 2, SlotSize: 16})
	notesAt, notes := p.host(groups * int64(binary.Size(note{})))
	p.launch(grid{byThread, 2, 1, groups / 2, 1}, notesAt, 0, groups)
	if p.stop(); slices.Max(notes) != 0 {
		t.Error("the kernel found a message in an empty ring")
	}
}

// checkNotes takes a grid of two groups through a loss, an overrun, a second launch and a stop.
func (b Build) checkNotes(t *testing.T, g grid) {
	const slots, slotSize, replySize, tickets = 5, 48, 32, 12
	p := b.newPublisher(t, ring.Shape{Slots: slots, SlotSize: slotSize, ReplySize: replySize})
	notesAt, notes := p.host(tickets * int64(binary.Size(note{})))
	var want []note
	send := func(verdict uint64) {
		n := uint64(p.sent)
		want = append(want, note{
			uint64(len(want)), n, p.slotsAt + n%slots*slotSize, p.slotsAt + slots*slotSize + n%slots*replySize,
			n % slots, (firstSequence + n) % (1 << 20), 20 + n, replySize, verdict,
		})
		p.send(noise[:20+n])
	}
	send(overrun)
	for range slots - 1 {
		send(intact)
	}
	p.launch(g, notesAt, 0, slots)
	p.collect(slots)
	p.join()

	p.sent += 2
	p.launch(g, notesAt, slots, 1<<40)
	for len(want) < tickets-1 {
		send(intact)
		p.collect(len(want))
	}
	send(unknown)
	p.stop()

	got := make([]note, tickets)
	promises.Must(binary.Decode(notes, binary.LittleEndian, got))
	for i := range want {
		if got[i] != want[i] {
			t.Errorf("the kernel saw\n%+v, not\n%+v", got[i], want[i])
		}
	}
	if c := p.receiver.Counts; c.Published != tickets || c.Lost != 2 || c.Withdrawn != 1 || c.Replies+c.LongReplies != 0 {
		t.Errorf("%+v", c)
	}
}
