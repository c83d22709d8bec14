package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/peerlane/peerlane/p2p"
)

// A draft is a machine as one or more reports describe it so far.
type draft struct {
	p2p.Host
	functions map[p2p.Address]*function
	// matrix waits until every report has been merged.
	matrix *gpuMatrix
}

type function struct {
	p2p.Device
	placed placement
	// secondary and subordinate bound the buses under a bridge; zero is unknown.
	secondary, subordinate uint8
	// integrated marks a function that says it is part of a root complex.
	integrated bool
	// linkUp marks a port that has trained a link with something below it.
	linkUp bool
	// guessed is a kind told from the model's name, for want of a class.
	guessed p2p.Kind
	// classless marks a function whose report should have given its class.
	classless bool
}

func (f *function) kind() p2p.Kind {
	if f.Class == 0 {
		return cmp.Or(f.Kind, f.guessed)
	}
	return cmp.Or(f.Kind, p2p.KindOf(f.Class, f.Vendor, f.ID))
}

// A placement says how far a function's Parent and Root can be trusted.
type placement int

const (
	unplaced placement = iota
	// roughly is NCCL's tree, which has no root ports or downstream ports.
	roughly
	exactly
)

func newDraft() *draft { return &draft{functions: map[p2p.Address]*function{}} }

// maxFunctions is as many as one PCI domain can hold.
const maxFunctions = 1 << 16

// at returns the function at an address, adding it if need be. The draft stops
// growing once it is past maxFunctions, for which it will be refused.
func (d *draft) at(address p2p.Address) *function {
	f := d.functions[address]
	if f == nil {
		f = &function{Device: p2p.Device{Address: address, NUMA: p2p.NoNode}}
		if len(d.functions) <= maxFunctions {
			d.functions[address] = f
		}
	}
	return f
}

func (d *draft) sorted() []*function {
	functions := make([]*function, 0, len(d.functions))
	for _, f := range d.functions {
		functions = append(functions, f)
	}
	slices.SortFunc(functions, func(a, b *function) int { return a.Address.Compare(b.Address) })
	return functions
}

// maxWarnings keeps a thoroughly broken report from burying the answer.
const maxWarnings = 20

func (d *draft) warn(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); len(d.Warnings) < maxWarnings && !slices.Contains(d.Warnings, text) {
		d.Warnings = append(d.Warnings, text)
	}
}

// damaged notes that a source stops early.
func (d *draft) damaged(source string) {
	d.warn("The %s is cut off or damaged; whatever followed is missing.", source)
	// A lone node would be taken for every device's, but more may have followed.
	if len(d.Nodes) == 1 {
		d.Nodes = nil
	}
}

// withheld notes that a source could not see past the configuration header.
func (d *draft) withheld() {
	d.RootWouldAdd = []string{"ACS settings", "payload sizes", "resizable BARs"}
}

func busOf(a p2p.Address) p2p.Address { return p2p.Address{Domain: a.Domain, Bus: a.Bus} }

// fill takes from another account of the function whatever is unknown.
func (f *function) fill(o p2p.Device) {
	if f.NUMA < 0 {
		f.NUMA = o.NUMA
	}
	if f.Port == "" || f.Port == p2p.WholeSwitch {
		f.Port = cmp.Or(o.Port, f.Port)
	}
	if f.IOMMU == "" || f.IOMMU == p2p.IOMMUOn {
		f.IOMMU = cmp.Or(o.IOMMU, f.IOMMU)
	}
	f.Kind = cmp.Or(f.Kind, o.Kind)
	f.Class = cmp.Or(f.Class, o.Class)
	f.Vendor, f.ID = cmp.Or(f.Vendor, o.Vendor), cmp.Or(f.ID, o.ID)
	f.SubVendor, f.SubID = cmp.Or(f.SubVendor, o.SubVendor), cmp.Or(f.SubID, o.SubID)
	f.Model, f.Name, f.Driver = cmp.Or(f.Model, o.Model), cmp.Or(f.Name, o.Name), cmp.Or(f.Driver, o.Driver)
	f.RDMA = f.RDMA || o.RDMA
	f.ACS = cmp.Or(f.ACS, o.ACS)
	f.Link, f.MaxLink = fillLink(f.Link, o.Link), fillLink(f.MaxLink, o.MaxLink)
	f.MaxPayload = cmp.Or(f.MaxPayload, o.MaxPayload)
	for _, bar := range o.BARs {
		f.addBAR(bar)
	}
	if len(f.Fabric) == 0 {
		f.Fabric = o.Fabric
	}
	if len(f.Distances) == 0 {
		f.Distances = o.Distances
	}
}

func fillLink(l, o p2p.Link) p2p.Link {
	return p2p.Link{GTps: cmp.Or(l.GTps, o.GTps), Width: cmp.Or(l.Width, o.Width), RawGBps: cmp.Or(l.RawGBps, o.RawGBps)}
}

func (f *function) addBAR(bar p2p.BAR) {
	if bar.Index < 0 || bar.Index > 5 {
		return
	}
	i, found := slices.BinarySearchFunc(f.BARs, bar, func(a, b p2p.BAR) int { return a.Index - b.Index })
	if !found {
		f.BARs = slices.Insert(f.BARs, i, bar)
	}
	known := &f.BARs[i]
	known.Size, known.MaxSize = cmp.Or(known.Size, bar.Size), cmp.Or(known.MaxSize, bar.MaxSize)
	if known.Address == 0 && !known.Unassigned {
		known.Address, known.Unassigned = bar.Address, bar.Unassigned
	}
}

// placeByBus places functions by the bus numbers of the bridges. A bus that no
// bridge leads to is a root bus, unless the report is a fragment.
func (d *draft) placeByBus() {
	functions := d.sorted()
	leadsTo := map[p2p.Address]*function{}
	within := map[p2p.Address]*function{}
	isRoot := map[p2p.Address]bool{}
	isBranch := map[p2p.Address]bool{}
	hasHostBridge, hasBlindBridge := false, false
	for _, f := range functions {
		bus := busOf(f.Address)
		hasHostBridge = hasHostBridge || f.Class == 0x0600 || f.integrated
		isRoot[bus] = isRoot[bus] || bus.Bus == 0 || f.Class == 0x0600 || f.integrated || f.Port == p2p.RootPort
		isBranch[bus] = isBranch[bus] || f.IsSwitch() || f.Port == p2p.DownstreamPort
		if f.secondary <= bus.Bus {
			hasBlindBridge = hasBlindBridge || f.IsBridge() && f.subordinate == 0 && f.Port == ""
			continue
		}
		leadsTo[p2p.Address{Domain: bus.Domain, Bus: f.secondary}] = f
		for n := int(f.secondary); n <= int(f.subordinate); n++ {
			within[p2p.Address{Domain: bus.Domain, Bus: uint8(n)}] = f
		}
	}
	for _, f := range functions {
		bus := busOf(f.Address)
		bridge := leadsTo[bus]
		// Virtual functions overflow onto buses that have no bridge of their own.
		if above := within[bus]; bridge == nil && above != nil && !isBranch[bus] && d.endsInDevice(above) {
			bridge = above
		}
		switch {
		case f.placed == exactly, f.Address.Named():
		case bridge != nil:
			f.Parent, f.placed = &bridge.Address, exactly
		case f.placed == unplaced && within[bus] == nil && !isBranch[bus] && (isRoot[bus] || hasHostBridge && !hasBlindBridge):
			f.Parent, f.Root, f.placed = nil, &bus, exactly
		}
	}
}

func (d *draft) endsInDevice(bridge *function) bool {
	first := d.functions[p2p.Address{Domain: bridge.Address.Domain, Bus: bridge.secondary}]
	return first != nil && !first.IsBridge()
}

// collapsedSwitches finds the switches with a child that no report places under
// one of their ports. The ACS of that port is unknown, whatever the switch's is.
func (d *draft) collapsedSwitches() map[p2p.Address]bool {
	collapsed := map[p2p.Address]bool{}
	for _, f := range d.functions {
		if f.placed != roughly || f.Parent == nil {
			continue
		}
		if up := d.functions[*f.Parent]; up != nil && up.IsSwitch() && (up.Port == p2p.WholeSwitch || up.secondary != 0) {
			collapsed[up.Address] = true
		}
	}
	return collapsed
}

func (d *draft) machine() *p2p.Machine {
	d.placeByBus()
	d.identifyRootPorts()
	d.applyMatrix()
	collapsed := d.collapsedSwitches()
	devices := make([]p2p.Device, 0, len(d.functions))
	for _, f := range d.sorted() {
		if f.Kind = f.kind(); f.classless && f.Class == 0 && f.Kind == "" && !f.IsBridge() {
			d.warn("The NCCL XML gives no class for %s, so it is left out: it may be a GPU, a drive or a NIC.", f.Address)
		}
		if collapsed[f.Address] {
			f.Port = p2p.WholeSwitch
		} else if f.Port == p2p.WholeSwitch && f.placed == exactly {
			f.Port = p2p.UpstreamPort
		}
		devices = append(devices, f.Device)
	}
	slices.SortFunc(d.Nodes, func(a, b p2p.Node) int { return cmp.Compare(a.ID, b.ID) })
	return p2p.NewMachine(d.Host, devices)
}
