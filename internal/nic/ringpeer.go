package nic

import (
	"cmp"
	"fmt"
	"io/fs"
	"net/netip"

	"github.com/peerlane/peerlane/internal/ring"
	"github.com/peerlane/peerlane/internal/verbs"
	"github.com/peerlane/peerlane/rdma"
)

const (
	// instrumentMTU is NVQLink's.
	instrumentMTU = 4096
	// roceHeaders is what Linux takes off an interface's MTU.
	roceHeaders = 96
)

// RingEndpoint is what one end must know of the other.
type RingEndpoint struct {
	GID           netip.Addr `json:"gid"`
	LID           uint16     `json:"lid"`
	QueuePair     uint32     `json:"queue_pair"`
	MTU           int        `json:"mtu"`
	Reliable      bool       `json:"reliable"`
	FirstSequence uint32     `json:"first_sequence"`
	AnySequence   bool       `json:"any_sequence"`
	Address       uint64     `json:"address"`
	Key           uint32     `json:"key"`
	// Shape's fields are 0 where they are not known. A handshake sends it earlier.
	Shape ring.Shape `json:"-"`
}

// Endpoint returns what the peer must be told. That is nothing once the end is closed.
func (e *RingEnd) Endpoint() RingEndpoint {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if e.err != nil {
		return RingEndpoint{}
	}
	own := RingEndpoint{
		GID: e.nic.GID, LID: e.nic.LID, QueuePair: e.pair.Number, MTU: e.nic.MTU,
		Reliable: e.WhyReliable != "", FirstSequence: e.FirstSequence, Shape: e.Shape,
	}
	if !e.sender {
		own.Address, own.Key = e.Slots.mr.Address, e.Slots.mr.RemoteKey
	}
	return own
}

func (e *RingEnd) checkPeer(p RingEndpoint, mtu int) error {
	problem := ""
	switch reliable := e.WhyReliable != ""; {
	case e.connected:
		problem = "the ring is connected already"
	case p.QueuePair < 2 || p.QueuePair >= numberLimit:
		problem = fmt.Sprintf("the peer's queue pair number is %d, not from 2 to %d", p.QueuePair, numberLimit-1)
	case p.FirstSequence >= numberLimit:
		problem = fmt.Sprintf("the peer's first sequence number is %d, which takes more than 24 bits", p.FirstSequence)
	case p.MTU != 0 && !validMTU(p.MTU):
		problem = fmt.Sprintf("the peer's MTU is %d, not 256, 512, 1024, 2048 or 4096", p.MTU)
	case !e.Shape.Matches(p.Shape):
		problem = fmt.Sprintf("this end has %v, and the peer %v", e.Shape, p.Shape)
	case mtu > e.nic.MTU:
		problem = e.explainMTU(p, mtu)
	case e.PacketSize > int64(mtu):
		problem = fmt.Sprintf("the packet size is %d, and the MTU only %d", e.PacketSize, mtu)
	case e.nic.Global && (!p.GID.IsValid() || p.GID.IsUnspecified() || p.GID.IsMulticast() || p.GID.Is4() != e.nic.GID.Is4()):
		problem = fmt.Sprintf("the peer's address is %v, which cannot be reached from %v", p.GID, e.nic.GID)
	case !e.nic.Ethernet && (p.LID == 0 || p.LID >= 0xc000):
		problem = fmt.Sprintf("the peer's LID is %d, which no port can have", p.LID)
	case reliable && !p.Reliable:
		problem = "the peer's connection is unreliable, and this end's is reliable because " + e.WhyReliable
	case p.Reliable && !reliable:
		problem = "the peer's connection is reliable, and this end's options do not ask for that"
	case reliable && p.AnySequence:
		problem = "a reliable connection must know the peer's first sequence number"
	default:
		return nil
	}
	return fmt.Errorf("%w: %s", fs.ErrInvalid, problem)
}

// explainMTU says why the peer's packets would be dropped, and what to do.
func (e *RingEnd) explainMTU(p RingEndpoint, mtu int) string {
	text := fmt.Sprintf("the peer's MTU is %d", mtu)
	if p.MTU == 0 {
		text += " unless its endpoint gives another"
	}
	text += fmt.Sprintf(", and this end's on %s only %d: ", e.nic.NIC, e.nic.MTU)
	if e.nic.Ethernet && e.Link.MTU == 0 {
		text += fmt.Sprintf("turn on jumbo frames, with an MTU of at least %d on the interface and every switch, or ", mtu+roceHeaders)
	}
	return text + fmt.Sprintf("set the peer to %d", e.nic.MTU)
}

// Connect lets a peer in. If the peer is refused as invalid, another can be tried.
func (e *RingEnd) Connect(peer RingEndpoint) error {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	peer.GID = peer.GID.Unmap().WithZone("")
	// Nothing is negotiated: the peer sends packets as long as its MTU, whatever ours is.
	mtu := cmp.Or(peer.MTU, e.Link.MTU, instrumentMTU)
	if err := cmp.Or(e.err, e.checkPeer(peer, mtu)); err != nil {
		return err
	}
	e.nic.MTU = mtu
	link := e.nic.linkTo(&endpoint{Path: rdma.Path{GID: peer.GID, LID: peer.LID}})
	link.TrafficClass, link.OwnPSN, link.PeerPSN, link.Retries = e.Link.TrafficClass, e.FirstSequence, peer.FirstSequence, verbs.MaxRetries
	err := e.role.start(peer)
	if err == nil {
		err = e.pair.Join(link, peer.QueuePair)
	}
	if err != nil {
		e.fail(fmt.Errorf("%s: %w", e.nic.NIC, err))
	}
	e.connected = err == nil
	return e.err
}
