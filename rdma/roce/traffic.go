package roce

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"
)

const (
	maxMessage = 1 << 31
	maxSlots   = 1 << slotBits
	slotBits   = 12
	// Up to here, a float64 of nanoseconds keeps each frame's time apart from the next.
	longestTraffic = 7 * 24 * time.Hour
)

// Traffic describes a capture to generate. Start from [DefaultTraffic].
type Traffic struct {
	Transport Transport
	Operation Operation
	// Immediate adds the message's number to a send or a write. Invalidate makes a send invalidate RKey.
	Immediate, Invalidate bool
	Messages              int64
	// Sizes are the messages' lengths, taken in turn. An atomic's is always 8.
	Sizes []int64
	MTU   int
	// Rate is in messages a second. Zero sends them back to back.
	Rate float64
	// LinkSpeed is in Gb/s.
	LinkSpeed float64

	Source, Destination End
	// QueuePairs take the messages in turn. Their numbers count up from those of the ends.
	QueuePairs int
	PSN        uint32
	// Address and RKey name the destination's memory. A datagram takes RKey as its Q_Key.
	Address uint64
	RKey    uint32

	// Priority is the one that is paused, and goes in the VLAN tag.
	Priority int
	DSCP     int
	// VLANs are up to two tags' IDs, outermost first.
	VLANs []int

	// Loss is the chance that a packet with data is dropped before the capture, and Marking that it is marked
	// as congested. Both are from 0 to 1.
	Loss, Marking float64
	// Pauses are spread evenly between the messages. Each lasts PauseTime.
	Pauses    int64
	PauseTime time.Duration
	Seed      uint64

	// Ring makes the writes NVQLink's.
	Ring *Ring
	// PcapNG writes that format in place of pcap.
	PcapNG bool

	_ struct{}
}

// End is one of the two NICs.
type End struct {
	MAC net.HardwareAddr
	IP  netip.Addr
	QP  uint32

	_ struct{}
}

// Ring is a ring of slots at the traffic's Address. Each message fills the next slot with an RPC request, as
// writes of one packet each. The last has the slot and its sequence number as its immediate.
type Ring struct {
	Slots    int
	SlotSize int64
	// Function is the name whose hash goes in each request.
	Function string

	_ struct{}
}

// DefaultTraffic returns a hundred reliable writes of 16 KiB, with no loss and no pause, between addresses that
// are reserved for documentation.
func DefaultTraffic() Traffic {
	return Traffic{
		Transport: RC, Operation: Write, Messages: 100, Sizes: []int64{16 << 10}, MTU: maxMTU, LinkSpeed: defaultLinkSpeed,
		Source:      End{MAC: net.HardwareAddr{2, 0, 0, 0, 0, 1}, IP: netip.AddrFrom4([4]byte{192, 0, 2, 1}), QP: 0x100},
		Destination: End{MAC: net.HardwareAddr{2, 0, 0, 0, 0, 2}, IP: netip.AddrFrom4([4]byte{192, 0, 2, 2}), QP: 0x200},
		QueuePairs:  1, RKey: 0x1000, Priority: 3, DSCP: 26, PauseTime: 100 * time.Microsecond, Seed: 1,
	}
}

func (t *Traffic) atomic() bool { return t.Operation == CompareSwap || t.Operation == FetchAdd }

// Check reports what is wrong with the traffic.
func (t Traffic) Check() error {
	if len(t.Sizes) == 0 {
		return errors.New("no size is given")
	} else if err := checkLinkSpeed(t.LinkSpeed); err != nil {
		return err
	}
	var err error
	need := func(ok bool, format string, args ...any) {
		if !ok && err == nil {
			err = fmt.Errorf(format, args...)
		}
	}
	within := func(what string, value, least, most int64) {
		need(value >= least && value <= most, "%s is %d, not from %d to %d", what, value, least, most)
	}
	smallest, largest := slices.Min(t.Sizes), slices.Max(t.Sizes)
	pushes := t.Operation == Send || t.Operation == Write

	need(t.Transport == RC || t.Transport == UC || t.Transport == UD, "the transport %q is not RC, UC or UD", t.Transport)
	need(pushes || t.atomic() || t.Operation == Read, "the operation %q is not send, write, read, compare-swap or fetch-add", t.Operation)
	need(t.Transport == RC || t.Operation == Send || t.Transport == UC && pushes, "%s has no %s", t.Transport, t.Operation)
	need(!t.Immediate || pushes, "only a send or a write takes an immediate")
	need(!t.Invalidate || t.Transport == RC && t.Operation == Send && !t.Immediate, "only an RC send without an immediate can invalidate")
	within("the number of messages", t.Messages, 0, 1<<40)
	within("a size", smallest, 0, maxMessage)
	within("a size", largest, 0, maxMessage)
	need(isMTU(t.MTU), "the MTU is %d, not 256, 512, 1024, 2048 or 4096", t.MTU)
	need(t.Transport != UD || largest <= int64(t.MTU), "a datagram of %d bytes does not fit the MTU of %d", largest, t.MTU)
	need(t.Rate >= 0, "the rate is %v, not a positive number", t.Rate)

	within("the number of queue pairs", int64(t.QueuePairs), 1, 1<<16)
	for _, end := range []End{t.Source, t.Destination} {
		need(len(end.MAC) == 6, "the MAC address %q is not of six bytes", end.MAC)
		need(end.IP.IsValid() && !end.IP.Is4In6() && end.IP.Zone() == "", "%s is not a plain IPv4 or IPv6 address", end.IP)
		within("a queue pair's number", int64(end.QP), 0, mask24+1-int64(t.QueuePairs))
	}
	need(t.Source.IP.Is4() == t.Destination.IP.Is4(), "%s and %s are of different families", t.Source.IP, t.Destination.IP)
	need(t.Source.IP != t.Destination.IP, "both ends are %s", t.Source.IP)
	within("the PSN", int64(t.PSN), 0, mask24)
	within("the priority", int64(t.Priority), 0, 7)
	within("the DSCP", int64(t.DSCP), 0, 63)
	within("the number of VLAN tags", int64(len(t.VLANs)), 0, 2)
	for _, id := range t.VLANs {
		within("a VLAN", int64(id), 0, 4094)
	}

	need(t.Loss >= 0 && t.Loss <= 0.99, "the loss is %g%%, not from 0 to 99", 100*t.Loss)
	need(t.Loss == 0 || t.Transport != UD, "UD has no sequence that would show a loss")
	need(t.Marking >= 0 && t.Marking <= 1, "the share of marked packets is %g%%, not from 0 to 100", 100*t.Marking)
	within("the number of pauses", t.Pauses, 0, 1<<20)
	need(t.PauseTime > 0 || t.Pauses == 0, "a pause of %v is too short", t.PauseTime)
	if t.Ring != nil {
		need(t.Operation == Write && t.QueuePairs == 1, "a ring takes writes from one queue pair")
		within("the number of slots", int64(t.Ring.Slots), 1, maxSlots)
		need(smallest >= rpcBytes, "a message of %d bytes has no room for the RPC header's %d", smallest, rpcBytes)
		within("a slot's size", t.Ring.SlotSize, largest, maxMessage)
	}

	busy := float64(t.Messages) * float64(largest) * 8 / t.LinkSpeed
	if t.Rate > 0 {
		busy = max(busy, float64(t.Messages)/t.Rate*1e9)
	}
	need(busy+float64(t.Pauses)*float64(t.PauseTime) <= float64(longestTraffic), "the traffic would last for more than a week")
	return err
}
