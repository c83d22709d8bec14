package p2p

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// A Verdict says whether and where traffic between two devices turns round.
type Verdict string

// The verdicts.
const (
	// Switch means that traffic turns below the host bridge.
	Switch Verdict = "switch"
	// HostBridge means that it crosses a root complex known to forward it, or
	// may: see Pair.AtWorst.
	HostBridge  Verdict = "host-bridge"
	Unsupported Verdict = "unsupported"
	Unknown     Verdict = "unknown"
)

// Eligible reports whether the verdict allows peer-to-peer transfers.
func (v Verdict) Eligible() bool { return v == Switch || v == HostBridge }

// A Distance is a class of path, as nvidia-smi topo names them.
type Distance string

// The distances, nearest first.
const (
	PIX             Distance = "PIX"  // one switch, or functions of one card
	PXB             Distance = "PXB"  // several switches
	PHB             Distance = "PHB"  // one host bridge
	NODE            Distance = "NODE" // host bridges of one NUMA node
	SYS             Distance = "SYS"  // different NUMA nodes
	UnknownDistance Distance = "unknown"
)

// An Obstacle is what makes a pair ineligible, for programs that advise on it.
type Obstacle string

// The obstacles.
const (
	NoSuchDevice       Obstacle = "no-such-device"
	FlatGuest          Obstacle = "flat-guest"
	UnlistedBridge     Obstacle = "unlisted-host-bridge"
	UnidentifiedBridge Obstacle = "unidentified-host-bridge"
	// SeparateBridges forward traffic among their own ports, but not to each other.
	SeparateBridges Obstacle = "separate-host-bridges"
)

// A Pair describes the PCIe path between two devices.
type Pair struct {
	A, B     Address
	Distance Distance
	Verdict  Verdict
	// Reasons explain any verdict short of a plain Switch, a sentence each.
	Reasons []string
	// Obstacle is empty for an eligible pair. Where it is a host bridge, Blockers
	// holds the function that identifies each, if there is one.
	Obstacle Obstacle
	Blockers []Address
	// Unlisted means that the only obstacle is that the rules cannot vouch for
	// the path: a flat virtual machine, or a host bridge that is not on the list.
	Unlisted bool
	// AtWorst qualifies HostBridge: traffic may well turn at a switch, but ACS or
	// the IOMMU's mode could not be read. It arrives either way.
	AtWorst bool
	// Redirecting lists the functions whose ACS diverts the pair's traffic, and
	// UnknownACS those that might.
	Redirecting, UnknownACS []Address
	// Translated lists the DMA-ing devices whose addresses an IOMMU translates.
	Translated []Address
	// Chips counts the switch chips on the shortest path.
	Chips int
	// Slowest is the link that limits the pair, and GBps the data it can carry
	// each way: a ceiling, not a measurement. Both are zero if unknown.
	Slowest Uplink
	GBps    float64
}

func (p *Pair) because(format string, args ...any) {
	p.Reasons = append(p.Reasons, fmt.Sprintf(format, args...))
}

// Pair judges the path between two devices. Where one is a GPU, the other is
// taken to do the DMA; otherwise either may.
func (m *Machine) Pair(a, b Address) Pair {
	p := Pair{A: a, B: b, Distance: UnknownDistance, Verdict: Unknown}
	va, vb := m.byAddress[a], m.byAddress[b]
	if va == nil || vb == nil {
		p.Obstacle = NoSuchDevice
		for _, address := range slices.Compact([]Address{a, b}) {
			if m.byAddress[address] == nil {
				p.because("There is no PCI function %s.", address)
			}
		}
		return p
	}

	if a.Named() || b.Named() {
		p.Distance = cmp.Or(va.Distances[b], vb.Distances[a], UnknownDistance)
		if p.Distance == UnknownDistance && va.NUMA != vb.NUMA && min(va.NUMA, vb.NUMA) != NoNode {
			p.Distance = SYS
		}
		p.Obstacle, p.Unlisted = UnidentifiedBridge, true
		p.because("The report gives only distances: it shows neither ACS, the IOMMU nor the host bridge.")
		return p
	}

	path, turn := meet(make([]*vertex, 0, 16), va, vb)
	if turn == nil {
		p.Distance, p.Chips = m.distanceAcrossHost(va, vb), countChips(path)
		m.judgeAcrossHost(&p, va, vb)
		p.measure(path)
		return p
	}

	path = append(path, turn)
	p.Distance, p.Chips = distanceBelowHost(path), countChips(path)
	m.judgeBelowHost(&p, va, vb, path)
	if len(p.Redirecting) == 0 && len(p.Translated) == 0 {
		path = path[:len(path)-1] // the link above the turn carries nothing
	} else {
		for v := turn.up; v != nil; v = v.up {
			path = append(path, v)
		}
	}
	p.measure(path)
	return p
}

// meet appends the functions on the way from a to b, both included, and returns
// apart from them the nearest one above both. Different root ports have none.
func meet(path []*vertex, a, b *vertex) (_ []*vertex, turn *vertex) {
	for a != b {
		if b == nil || a != nil && a.depth >= b.depth {
			path, a = append(path, a), a.up
		} else {
			path, b = append(path, b), b.up
		}
	}
	return path, a
}

func (v *vertex) top() *vertex {
	for v.up != nil {
		v = v.up
	}
	return v
}

func distanceBelowHost(path []*vertex) Distance {
	switches := 0
	for _, v := range path {
		if v.IsSwitch() {
			switches++
		}
	}
	if switches > 1 {
		return PXB
	}
	return PIX
}

func (m *Machine) distanceAcrossHost(a, b *vertex) Distance {
	x, y := a.Address, b.Address
	rooted := a.Root != nil && b.Root != nil
	switch {
	case !m.Guest && x.Domain == y.Domain && x.Bus == y.Bus && x.Device == y.Device:
		return PIX
	case rooted && *a.Root == *b.Root:
		return PHB
	case a.NUMA == NoNode || b.NUMA == NoNode:
		return UnknownDistance
	case a.NUMA != b.NUMA:
		return SYS
	case rooted || x.Domain != y.Domain:
		return NODE
	}
	return UnknownDistance
}

// judgeBelowHost rules on two devices under one root port.
func (m *Machine) judgeBelowHost(p *Pair, a, b *vertex, path []*vertex) {
	for _, v := range path {
		if v.ACS.Redirects() {
			p.Redirecting = append(p.Redirecting, v.Address)
		} else if !v.ACS.Known || v.Port == WholeSwitch {
			p.UnknownACS = append(p.UnknownACS, v.Address)
		}
	}
	slices.SortFunc(p.Redirecting, Address.Compare)
	slices.SortFunc(p.UnknownACS, Address.Compare)
	p.Translated = mastersIn(IOMMUTranslating, a, b)
	if len(p.Redirecting) > 0 {
		p.because("ACS on %s redirects the traffic to the host bridge.", list(p.Redirecting))
	}
	if len(p.Translated) > 0 {
		p.because("The IOMMU translates the DMA of %s, which sends it through the host bridge.", list(p.Translated))
	}
	if len(p.Reasons) > 0 {
		m.crossHost(p, a, b)
		return
	}

	if m.Guest {
		p.Verdict = Switch
		p.because("This is a guest's view: its host may route the traffic differently.")
		return
	}
	if len(p.UnknownACS) > 0 {
		p.because("ACS could not be read on %s, so the traffic may be redirected to the host bridge.", list(p.UnknownACS))
	}
	unsure, unshown := mastersIn(IOMMUOn, a, b), mastersIn("", a, b)
	if m.showsIOMMU {
		unsure = append(unsure, unshown...)
	}
	if len(unsure) > 0 {
		p.because("The IOMMU's mode for %s could not be read; translation would send the traffic through the host bridge.", list(unsure))
	}
	if len(p.Reasons) == 0 {
		p.Verdict = Switch
		if len(unshown) > 0 {
			p.because("The report shows no IOMMU; one that translates would send the traffic through the host bridge.")
		}
		return
	}
	if m.crossHost(p, a, b); p.Verdict == HostBridge {
		p.AtWorst = true
		p.because("The %s forwards peer-to-peer traffic, so the pair works either way.", m.nameHostBridge(a))
	} else {
		p.Verdict = Unknown
	}
}

// judgeAcrossHost rules on two devices with no known bridge above both.
func (m *Machine) judgeAcrossHost(p *Pair, a, b *vertex) {
	if m.Guest && a.up == nil && b.up == nil {
		p.Obstacle, p.Unlisted = FlatGuest, true
		p.because("This is a guest's view: it shows no bridge above %s or %s, so their real path is hidden.", a.Address, b.Address)
		return
	}
	p.Translated = mastersIn(IOMMUTranslating, a, b)
	m.crossHost(p, a, b)
	// A fragment may leave out a switch that joins the two.
	for _, v := range []*vertex{a, b} {
		if v.Root == nil && !m.Partial && p.Distance != SYS {
			if p.AtWorst = p.Verdict == HostBridge; !p.AtWorst {
				p.Verdict = Unknown
			}
			p.Reasons = slices.Insert(p.Reasons, 0, fmt.Sprintf("The report leaves out the bridges above %s.", v.top().Address))
			return
		}
	}
	p.Reasons = slices.Insert(p.Reasons, 0, "No switch joins "+a.Address.String()+" and "+b.Address.String()+", so their traffic crosses the host bridge.")
}

// mastersIn returns those of the pair's DMA-ing devices that are in an IOMMU mode.
func mastersIn(mode IOMMU, a, b *vertex) (masters []Address) {
	if a.IOMMU == mode && (a.Kind != GPU || b.Kind == GPU) {
		masters = append(masters, a.Address)
	}
	if b.IOMMU == mode && (b.Kind != GPU || a.Kind == GPU) {
		masters = append(masters, b.Address)
	}
	return masters
}

func list(addresses []Address) string {
	names := make([]string, len(addresses))
	for i, a := range addresses {
		names[i] = a.String()
	}
	last := len(names) - 1
	if last == 0 {
		return names[0]
	}
	return strings.Join(names[:last], ", ") + " and " + names[last]
}
