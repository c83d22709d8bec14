package topo

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/peerlane/peerlane/p2p"
)

// A row is one line of the reduced tree: a NUMA node, a host bridge, a switch
// or a peer.
type row struct {
	label, address, link, detail string
	// faults hold what hurts the paths through the row, and remarks the rest.
	faults, remarks []string
	peer            *p2p.Device
	children        []*row
	order           int
}

// outline reduces the tree to the peers and the switches above them.
func (v *View) outline(c *census) []*row {
	o := outliner{View: v, redirecting: c.redirecting, rows: map[any]*row{}}
	for _, d := range v.m.Devices(p2p.GPU, p2p.NVMe, p2p.NIC) {
		o.device(d)
	}
	slices.SortFunc(o.top, func(a, b *row) int { return a.order - b.order })
	return o.top
}

type outliner struct {
	*View
	redirecting map[p2p.Address]bool
	rows        map[any]*row
	top         []*row
}

func (o *outliner) node(id int) *row {
	if o.rows[id] == nil {
		r := &row{label: "NUMA node unknown", order: 1 << 30}
		if id != p2p.NoNode {
			r.label, r.order = "NUMA node "+strconv.Itoa(id), id
		}
		if cpus := cpuList(o.m.CPUs(id)); cpus != "" && len(cpus) < 40 {
			r.detail = "CPUs " + cpus
		}
		o.rows[id], o.top = r, append(o.top, r)
	}
	return o.rows[id]
}

func (o *outliner) hostBridge(d p2p.Device) *row {
	node := o.node(d.NUMA)
	if d.Root == nil {
		return node
	}
	key := struct {
		bus  p2p.Address
		node int
	}{*d.Root, d.NUMA}
	if o.rows[key] == nil {
		o.rows[key] = &row{label: "host bridge", address: fmt.Sprintf("%04x:%02x", d.Root.Domain, d.Root.Bus)}
		node.children = append(node.children, o.rows[key])
	}
	return o.rows[key]
}

// device returns the row of a peer or a switch, adding it under its own.
func (o *outliner) device(d p2p.Device) *row {
	if r := o.rows[d.Address]; r != nil {
		return r
	}
	r := &row{label: cmp.Or(o.labels[d.Address], "switch"), address: address(d.Address), detail: model(d)}
	o.rows[d.Address] = r
	if o.labels[d.Address] != "" {
		r.peer = &d
	}
	r.describeLink(o.m.Uplink(d.Address))
	if d.IOMMU == p2p.IOMMUTranslating {
		r.faults = append(r.faults, "IOMMU translates")
	}
	r.remarks = append(r.remarks, o.fabric(d)...)

	var parent *row
	for port := d; parent == nil; {
		if o.redirecting[port.Address] {
			r.faults = append(r.faults, "ACS redirects at "+port.Address.String())
		}
		if port.Parent == nil {
			parent = o.hostBridge(port)
		} else if port, _ = o.m.Device(*port.Parent); port.IsSwitch() {
			parent = o.device(port)
		}
	}
	parent.children = append(parent.children, r)
	return r
}

func (r *row) describeLink(u p2p.Uplink) {
	switch {
	case u.Emulated:
		r.link = "emulated"
	case u.Now != p2p.Link{}:
		r.link = u.Now.String()
	}
	narrow := u.Now.Width > 0 && u.Now.Width < u.Max.Width
	slow := u.Now.GTps > 0 && u.Now.GTps < u.Max.GTps
	if u.PossiblyIdle {
		r.remarks = append(r.remarks, "possibly idle")
	}
	if narrow || slow && !u.PossiblyIdle {
		r.remarks = append(r.remarks, "link can do "+u.Max.String())
	}
}
