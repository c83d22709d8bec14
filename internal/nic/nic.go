package nic

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/internal/verbs"
)

// Means is how a NIC reaches memory. Those for GPU memory are in the order of preference.
type Means uint8

const (
	MeansDMABuf Means = iota
	MeansPeermem
	MeansWindow
	MeansRelay
	MeansStaged
	MeansHost
)

func (m Means) String() string {
	return [...]string{"dma-buf", "peermem", "window", "relay", "staged", "host"}[m]
}

// Route returns the route that bytes take by these means.
func (m Means) Route() dmaplan.Route {
	return [...]dmaplan.Route{dmaplan.Direct, dmaplan.Direct, dmaplan.Direct, dmaplan.Relay, dmaplan.Staged, dmaplan.Host}[m]
}

// nic is an open device, with the domain that regions are registered in.
type nic struct {
	*endpoint
	engine   *Engine
	device   *verbs.Device
	domain   *verbs.Domain
	borrowed bool          // the domain is the caller's
	remark   *route.Reason // for every result
}

func openNIC(r *Engine, end *endpoint, borrowed *verbs.Domain) (*nic, error) {
	device, err := verbs.Open(end.NIC)
	if err != nil {
		return nil, err
	}
	n := &nic{endpoint: end, engine: r, device: device, domain: borrowed, borrowed: borrowed != nil}
	if !n.borrowed {
		if n.domain, err = device.NewDomain(); err != nil {
			_ = device.Close()
			return nil, err
		}
	}
	if end.Software {
		n.remark = route.SoftwareRDMA(end.NIC)
	}
	return n, nil
}

// portDown, if the port is, explains a failure better than a request's status does.
func (n *nic) portDown() error {
	// Requests fail while the link is still being taken down. On Ethernet the
	// first query waits for that to finish, but answers with the state before.
	for range 2 {
		if ports, err := n.device.Ports(); err == nil && !ports[n.Port-1].Active {
			return fmt.Errorf("%w: port %d of %s has gone down", ErrDisconnected, n.Port, n.NIC)
		}
	}
	return nil
}

func (n *nic) close() (err error) {
	if !n.borrowed {
		err = n.domain.Close()
	}
	return errors.Join(err, n.device.Close())
}

// linkTo returns a link on which every NIC gives up in the end.
func (n *nic) linkTo(peer *endpoint) verbs.Link {
	return verbs.Link{
		Port: n.Port, GIDIndex: n.GIDIndex, MTU: n.MTU, Global: n.Global || peer.Global, GID: peer.GID, LID: peer.LID,
		ReadsOut: n.device.ReadsOut, ReadsIn: n.device.ReadsIn, Retries: verbs.MaxRetries - 1,
	}
}

// obstacle returns what rules out every peer-to-peer means for some GPU memory.
func (n *nic) obstacle(b *memory.Backing) *route.Reason {
	policy, device := n.engine.Policy, b.Site.Device
	facts := route.Facts{Memory: b.Obstacle}
	if !device.PeerToPeer && !device.DMABuf {
		facts.GPU = b.Site.NoGPUDirect()
	}
	if reason := policy.Obstacle(&facts); reason != nil {
		return reason
	}
	if n.Software {
		return policy.JudgeSoftware(n.NIC + " is")
	}
	machine, err := n.engine.Topology.Machine(device.Address, *n.function)
	if err != nil {
		return route.UnknownTopology(err)
	}
	return policy.JudgePath(machine, n.NIC, *n.function, device.Ordinal, device.Address)
}

// climb gives a region of GPU memory the best means that work, and the reason
// against each better one. Only cancellation is an error.
func (n *nic) climb(ctx context.Context, g *Region) error {
	g.Means = MeansStaged
	if reason := n.obstacle(g.backing); reason != nil {
		g.reasons = append(g.reasons, reason)
		return nil
	}
	s := g.backing.Site
	for means := MeansDMABuf; means < MeansStaged; means++ {
		if means == MeansWindow {
			// Both of the last two need the module.
			if reason, err := s.Prepare(ctx); reason != nil || err != nil {
				g.reasons = append(g.reasons, reason)
				return err
			}
		}
		memory, reason := n.try(means, g)
		var err error
		if reason == nil {
			reason, err = n.prove(ctx, s, min(means, MeansWindow))
		}
		if reason == nil && err == nil {
			g.Means, g.mr = means, memory
			return nil
		}
		if memory != nil {
			err = errors.Join(err, memory.Close())
		}
		if err != nil {
			return err
		}
		g.reasons = append(g.reasons, reason)
		if means == MeansWindow && reason.Code == route.CodeUnproven {
			break // the relay pool is a window too
		}
	}
	return nil
}

// try registers a region by one means, unproven. A relayed region has no registration of its own.
func (n *nic) try(means Means, g *Region) (memory *verbs.Memory, reason *route.Reason) {
	var err error
	switch means {
	case MeansDMABuf:
		if !n.domain.TakesDMABuf() {
			return nil, route.Reasonf(route.CodeDMABuf, "%s's driver does not register dma-bufs", n.NIC)
		}
		if memory, err = registerDMABuf(n.domain, g.backing.Site.Device, g.pointer, g.Length, g.addressOf(g.pointer), g.access); err != nil {
			return nil, route.Reasonf(route.CodeDMABuf, "dma-buf cannot be used: %v", err)
		}
	case MeansPeermem:
		// Without a peer memory client, the kernel finds no pages at a GPU's addresses.
		memory, err = n.domain.RegisterAs(g.pointer, g.Length, g.addressOf(g.pointer), g.access)
		if _, absent := os.Stat("/sys/module/nvidia_peermem"); absent != nil && errors.Is(err, unix.EFAULT) {
			return nil, &route.Reason{Code: route.CodePeermem, Text: "nvidia-peermem is not loaded"}
		} else if err != nil {
			return nil, route.Reasonf(route.CodePeermem, "nvidia-peermem cannot be used: %v", err)
		}
	case MeansWindow:
		address, whole := windowOver(g.backing.Windows, g.offset, g.Length)
		if !whole && address == 0 {
			return nil, g.backing.Gap
		} else if !whole {
			return nil, &route.Reason{Code: route.CodeNoWindow, Text: "the region does not lie within one window, as one key needs"}
		}
		if memory, err = n.domain.RegisterAs(address, g.Length, g.addressOf(address), g.access); err != nil {
			return nil, route.Reasonf(route.CodeNoWindow, "the buffer's window cannot be used: %v", err)
		}
	case MeansRelay:
		// Receives would leave nothing for the sends that they wait for.
		if g.backing.Site.Relay.Slabs() < 3 {
			return nil, &route.Reason{Code: route.CodeBARFull, Text: "the BAR had room only for a relay pool that is too small for a NIC"}
		}
	}
	return memory, nil
}

func registerDMABuf(domain *verbs.Domain, device *gpu.Device, pointer uintptr, length int64, address uintptr, access verbs.Access) (*verbs.Memory, error) {
	fd, offset, err := device.ExportDMABuf(pointer, length)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	return domain.RegisterDMABuf(fd, offset, length, address, access)
}

// windowOver returns the window address of a range's first byte, or 0, and
// whether the rest follows it without a break.
func windowOver(windows []dmaplan.Window, offset, length int64) (address uintptr, whole bool) {
	var covered int64
	for _, w := range windows {
		into := offset + covered - w.Offset
		if into < 0 || into >= w.Length {
			continue
		}
		if covered == 0 {
			address = w.Address + uintptr(into)
		} else if w.Address != address+uintptr(covered) {
			break
		}
		if covered += w.Length - into; covered >= length {
			return address, true
		}
	}
	return address, false
}
