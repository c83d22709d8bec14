package p2p

import (
	"cmp"
	"iter"
	"slices"
)

// Rank returns a device's pairs with every other device of a kind, best first:
// by verdict, then nearness, then bandwidth. A NIC that does RDMA goes ahead of
// others unless they alone share a switch with the device. A is the given device.
func (m *Machine) Rank(device Address, kind Kind) []Pair {
	return slices.SortedStableFunc(m.pairs(device, kind), m.Compare)
}

// Best returns the pairs that tie for first place in Rank. Check their verdict:
// the best of a bad lot is still returned, since it is also the nearest for
// staged transfers.
func (m *Machine) Best(device Address, kind Kind) []Pair {
	var best []Pair
	for p := range m.pairs(device, kind) {
		if len(best) > 0 {
			if order := m.Compare(p, best[0]); order > 0 {
				continue
			} else if order < 0 {
				best = best[:0]
			}
		}
		best = append(best, p)
	}
	return best
}

func (m *Machine) pairs(device Address, kind Kind) iter.Seq[Pair] {
	return func(yield func(Pair) bool) {
		for _, v := range m.sorted {
			if v.Kind == kind && v.Address != device && !yield(m.Pair(device, v.Address)) {
				return
			}
		}
	}
}

var (
	verdictOrder  = []Verdict{Switch, HostBridge, Unknown, Unsupported}
	distanceOrder = []Distance{PIX, PHB, NODE, UnknownDistance, SYS}
)

// Compare is the order of Rank: it is negative if p is the better pair, and zero if they tie.
func (m *Machine) Compare(p, q Pair) int {
	// Below the host bridge the chips tell more than PIX and PXB do. Above it
	// they matter less than the slowest link.
	nearness := func(p Pair) (class, chips int) {
		if p.Distance == PXB && p.A.Named() {
			return 0, 1 // nobody has counted the chips, but PIX has fewer
		}
		if p.Distance == PIX || p.Distance == PXB {
			return 0, p.Chips
		}
		return slices.Index(distanceOrder, p.Distance), 0
	}
	lacksRDMA := func(p Pair) int {
		if m.byAddress[p.B].RDMA {
			return 0
		}
		return 1
	}
	pClass, pChips := nearness(p)
	qClass, qChips := nearness(q)
	return cmp.Or(
		cmp.Compare(slices.Index(verdictOrder, p.Verdict), slices.Index(verdictOrder, q.Verdict)),
		cmp.Compare(min(pClass, 1), min(qClass, 1)),
		cmp.Compare(lacksRDMA(p), lacksRDMA(q)),
		cmp.Compare(pClass, qClass),
		cmp.Compare(pChips, qChips),
		cmp.Compare(q.GBps, p.GBps),
	)
}

// countChips counts a path's switches, taking the two levels of a Broadcom
// chip as one.
func countChips(path []*vertex) int {
	chips := make([]*vertex, 0, 8)
	for _, v := range path {
		if v.IsSwitch() && !slices.Contains(chips, v.chip()) {
			chips = append(chips, v.chip())
		}
	}
	return len(chips)
}

// chip returns the top level of the chip that a switch is part of. A level is
// merged only into a top level, so that two chips in a row stay two.
func (v *vertex) chip() *vertex {
	above := v.up
	if above != nil && above.Port == DownstreamPort {
		above = above.up
	}
	if above != nil && above.IsSwitch() && oneBroadcomChip(above.Device, v.Device) && above.chip() == above {
		return above
	}
	return v
}

func oneBroadcomChip(top, below Device) bool {
	for _, d := range []Device{top, below} {
		if d.Vendor != vendorBroadcom || d.SubVendor != vendorBroadcom || d.ID != top.ID {
			return false
		}
	}
	switch top.ID {
	case 0xc010:
		return top.SubID>>12 == 0xa && below.SubID>>12 == 0xa
	case 0xc030:
		return top.SubID>>12 == 0 && below.SubID>>12 == 1
	}
	return false
}
