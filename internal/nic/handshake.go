package nic

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/peerlane/peerlane/internal/verbs"
)

const (
	maxEndpoints = 64
	// Packet and queue pair numbers have 24 bits.
	numberLimit = 1 << 24
	// minMessage is the least limit that a peer's NIC is believed to have.
	minMessage = 64 << 10
)

// hello is each end's first frame. Later versions may add fields.
type hello struct {
	// Draw decides whose list comes first.
	Draw       uint64     `json:"draw"`
	Endpoints  []endpoint `json:"endpoints"`
	QueuePairs int        `json:"queue_pairs"`
}

func (h *hello) check() error {
	if len(h.Endpoints) == 0 || len(h.Endpoints) > maxEndpoints || h.QueuePairs < 0 || h.QueuePairs > MaxQueuePairs {
		return breach("it offers %d addresses and %d queue pairs", len(h.Endpoints), h.QueuePairs)
	}
	for _, e := range h.Endpoints {
		if !e.GID.IsValid() || e.GID.IsUnspecified() || e.GID.IsMulticast() || e.GID.Zone() != "" || e.GID.Is4In6() ||
			!e.Ethernet && (e.LID == 0 || e.LID >= 0xc000) {
			return breach("it offers an address that no port can have")
		}
		if !validMTU(e.MTU) || e.MaxMessage < minMessage || e.Rank < 0 || e.Rank > maxEndpoints {
			return breach("it offers an MTU of %d, messages of %d bytes and rank %d", e.MTU, e.MaxMessage, e.Rank)
		}
	}
	return nil
}

func validMTU(mtu int) bool { return mtu >= 256 && mtu <= 4096 && mtu&(mtu-1) == 0 }

// pairs is each end's second frame.
type pairs struct {
	Numbers []uint32 `json:"numbers"`
	PSN     uint32   `json:"psn"`
	// Reads is how many reads each queue pair can serve at once.
	Reads int `json:"reads"`
}

func (p *pairs) check(count int) error {
	// Numbers 0 and 1 belong to the fabric's management.
	if len(p.Numbers) != count || p.PSN >= numberLimit || p.Reads < 0 || p.Reads > verbs.MaxReads ||
		slices.ContainsFunc(p.Numbers, func(n uint32) bool { return n < 2 || n >= numberLimit }) {
		return breach("it describes %d queue pairs, and not the %d agreed, or gives them impossible numbers", len(p.Numbers), count)
	}
	return nil
}

// exchange sends one frame of JSON and takes the peer's of the same kind.
func (c *control) exchange(deadline time.Time, kind frameKind, ours, theirs any) error {
	body, err := json.Marshal(ours)
	if err != nil {
		return err
	}
	// A stream need not buffer, and both ends write first.
	written := make(chan error, 1)
	go func() { written <- c.write(kind, body) }()
	got, answer, err := c.read(deadline)
	if err != nil {
		return err
	}
	if got != kind {
		return breach("frame %d came in place of frame %d", got, kind)
	}
	if err := json.Unmarshal(answer, theirs); err != nil {
		return breach("%s", printable([]byte(err.Error())))
	}
	return <-written
}

// greet agrees on each end's endpoint, and on the number of queue pairs.
func (c *control) greet(deadline time.Time, ends []endpoint, queuePairs int) (own, peer *endpoint, agreed int, err error) {
	ours := hello{Draw: rand.Uint64(), Endpoints: ends[:min(len(ends), maxEndpoints)], QueuePairs: queuePairs}
	var theirs hello
	if err := c.exchange(deadline, frameHello, &ours, &theirs); err != nil {
		return nil, nil, 0, err
	}
	if err := theirs.check(); err != nil {
		return nil, nil, 0, err
	}
	switch cmp.Compare(ours.Draw, theirs.Draw) {
	case -1:
		own, peer, err = match(ours.Endpoints, theirs.Endpoints)
	case 1:
		peer, own, err = match(theirs.Endpoints, ours.Endpoints)
	default:
		err = breach("it echoes what it is sent")
	}
	agreed = min(cmp.Or(queuePairs, theirs.QueuePairs), cmp.Or(theirs.QueuePairs, queuePairs))
	return own, peer, cmp.Or(agreed, defaultQueuePairs), err
}

// handshake makes the connection's queue pairs and joins them to the peer's.
func (c *Conn) handshake(ctx context.Context, o ConnOptions) (err error) {
	stop := context.AfterFunc(ctx, func() { c.control.Close() })
	defer func() {
		if !stop() {
			err = fmt.Errorf("connect: %w", ctx.Err())
		}
	}()
	local, _ := netip.ParseAddrPort(fmt.Sprint(c.control.LocalAddr()))
	ends, err := c.engine.endpoints(o, local.Addr().Unmap().WithZone(""))
	if err != nil {
		return err
	}
	deadline := time.Now().Add(c.control.timeout)
	own, peer, count, err := c.control.greet(deadline, ends, o.QueuePairs)
	if err != nil {
		return err
	}
	own.MTU, c.peer = min(own.MTU, peer.MTU), peer
	c.Path, c.QueuePairs, c.maxMessage = own.Path, count, min(own.MaxMessage, peer.MaxMessage, 1<<30)
	if c.nic, err = openNIC(c.engine, own, nil); err != nil {
		return err
	}
	if err := c.makeQueues(cmp.Or(o.Depth, defaultConnDepth)); err != nil {
		return err
	}

	all := slices.Clone(c.pairs)
	if own.Software || peer.Software {
		if err := c.pulse.open(c.nic); err != nil {
			return err
		}
		all = append(all, c.pulse.pair)
	}

	ours := pairs{PSN: rand.Uint32N(numberLimit), Reads: c.nic.device.ReadsIn}
	for _, p := range all {
		ours.Numbers = append(ours.Numbers, p.Number)
	}
	var theirs pairs
	if err := c.control.exchange(deadline, framePairs, &ours, &theirs); err != nil {
		return err
	}
	if err := theirs.check(len(all)); err != nil {
		return err
	}
	link := c.nic.linkTo(peer)
	link.TrafficClass, link.OwnPSN, link.PeerPSN, link.ReadsOut = o.TrafficClass, ours.PSN, theirs.PSN, min(link.ReadsOut, theirs.Reads)
	for i, p := range all {
		link := link
		if p != c.pulse.pair {
			link.Retries = verbs.MaxRetries
		}
		if err := p.Connect(link, theirs.Numbers[i]); err != nil {
			return fmt.Errorf("%s: %w", own.NIC, err)
		}
	}
	return c.control.exchange(deadline, frameReady, struct{}{}, &struct{}{})
}
