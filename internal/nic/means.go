package nic

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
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

// chooseMeans registers a region by the best means, or refuses it.
func (d *Device) chooseMeans(ctx context.Context, r *Region) error {
	best, reason, err := d.engine.Policy.Choose(d.facts(r.Backing))
	switch {
	case err != nil:
		return err
	case best == dmaplan.Host:
		r.Means = MeansHost
		r.Memory, err = d.Domain.RegisterAs(r.Pointer, r.Length, r.addressOf(r.Pointer), r.access)
		return err
	case best == dmaplan.Staged:
		r.Means, r.reasons = MeansStaged, []*route.Reason{reason}
	default:
		if err := d.tryEachMeans(ctx, r); err != nil || r.Memory != nil {
			return err
		}
	}
	switch reason = r.stepDown(); {
	case r.Means == MeansStaged && d.engine.Policy.OnlyPeer:
	case r.ring:
		reason = reason.After("a ring needs memory that the NIC reaches directly, but ")
	case d.borrowed:
		reason = reason.After("a program's own verbs need memory that the NIC reaches directly, but ")
	case r.access != 0:
		reason = reason.After("a peer can read or write only memory that the NIC reaches directly, but ")
	default:
		return nil
	}
	return route.Refusal{Reason: reason, Instead: r.Means.Route()}
}

// facts finds what rules out every peer-to-peer means for some memory.
func (d *Device) facts(b *memory.Backing) *route.Facts {
	policy, device := d.engine.Policy, b.Site.Device
	f := &route.Facts{HostMemory: device == nil, Memory: b.Obstacle}
	if device != nil && !device.PeerToPeer && !device.DMABuf {
		f.GPU = b.Site.NoGPUDirect()
	}
	if policy.Obstacle(f) != nil {
		return f
	}
	if d.Software {
		f.Topology = policy.JudgeSoftware(d.NIC + " is")
	} else if machine, err := d.engine.Topology.Machine(device.Address, *d.function); err != nil {
		f.Topology = route.UnknownTopology(err)
	} else {
		f.Topology = policy.JudgePath(machine, d.NIC, *d.function, device.Ordinal, device.Address)
	}
	return f
}

// tryEachMeans gives a region of GPU memory the first means that work, and the
// reason against each earlier one. Only cancellation is an error.
func (d *Device) tryEachMeans(ctx context.Context, r *Region) error {
	r.Means = MeansStaged
	s := r.Backing.Site
	for means := MeansDMABuf; means < MeansStaged; means++ {
		if means == MeansWindow {
			// Both of the last two need the module.
			if reason, err := s.Prepare(ctx); reason != nil || err != nil {
				r.reasons = append(r.reasons, reason)
				return err
			}
		}
		mr, reason := d.try(means, r)
		var err error
		if reason == nil {
			reason, err = d.prove(ctx, s, min(means, MeansWindow))
		}
		if reason == nil && err == nil {
			r.Means, r.Memory = means, mr
			return nil
		}
		if mr != nil {
			err = errors.Join(err, mr.Close())
		}
		if err != nil {
			return err
		}
		r.reasons = append(r.reasons, reason)
		if means == MeansWindow && reason.Code == route.CodeUnproven {
			break // the relay pool is a window too
		}
	}
	return nil
}

// try registers a region by one means, unproven. A relayed region has no registration of its own.
func (d *Device) try(means Means, r *Region) (*verbs.Memory, *route.Reason) {
	s, pointer := r.Backing.Site, r.Pointer
	switch {
	case means == MeansRelay && s.Relay.Slabs() < memory.LeastForNIC:
		return nil, route.Reasonf(route.CodeBARFull, "the BAR had room only for a relay pool that is too small for a NIC")
	case means == MeansRelay:
		return nil, nil
	case r.foreign && !r.Backing.Identified():
		return nil, memory.Nameless
	case means == MeansDMABuf && !d.Domain.TakesDMABuf():
		return nil, route.Reasonf(route.CodeDMABuf, "%s's driver does not register dma-bufs", d.NIC)
	case means == MeansWindow:
		var whole bool
		if pointer, whole = windowOver(r.Backing.Windows, r.offset, r.Length); pointer == 0 {
			return nil, r.Backing.Gap
		} else if !whole {
			return nil, route.Reasonf(route.CodeNoWindow, "the region does not lie within one window, as one key needs")
		}
	}
	mr, err := d.registerBy(means, s, pointer, r.Length, r.addressOf(pointer), r.access)
	switch {
	case err == nil:
		return mr, nil
	case means == MeansDMABuf:
		return nil, route.Reasonf(route.CodeDMABuf, "dma-buf cannot be used: %v", err)
	case means == MeansWindow:
		return nil, route.Reasonf(route.CodeNoWindow, "the buffer's window cannot be used: %v", err)
	}
	// Without a peer memory client, the kernel finds no pages at a GPU's addresses.
	if _, absent := os.Stat("/sys/module/nvidia_peermem"); absent != nil && errors.Is(err, unix.EFAULT) {
		return nil, route.Reasonf(route.CodePeermem, "nvidia-peermem is not loaded")
	}
	return nil, route.Reasonf(route.CodePeermem, "nvidia-peermem cannot be used: %v", err)
}

// registerBy registers GPU memory, whose pointer for MeansWindow is in the window.
func (d *Device) registerBy(means Means, s *memory.Site, pointer uintptr, length int64, address uintptr, access verbs.Access) (*verbs.Memory, error) {
	if means != MeansDMABuf {
		return d.Domain.RegisterAs(pointer, length, address, access)
	}
	fd, offset, err := s.Device.ExportDMABuf(pointer, length)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	return d.Domain.RegisterDMABuf(fd, offset, length, address, access)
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
