package report

import (
	"cmp"
	"errors"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// nccl reads NCCL's and RCCL's topology XML, in which a switch is one element
// and root ports do not appear.
type nccl struct {
	*draft
	node int
	host string
	// above holds the open pci elements; one with a bad address is nil.
	above []*function
	// ranks counts the gpu elements. A GPU has one for each rank that uses it, each
	// with all its links, so linkedBy holds the first to name a link.
	ranks    int
	linkedBy map[ncclLinkKey]int
}

type ncclLinkKey struct {
	from            *function
	element, target string
}

func (n *nccl) start(e element) error {
	var f *function
	if len(n.above) > 0 {
		f = n.above[len(n.above)-1]
	}
	switch name := e.Name.Local; {
	case name == "system":
		n.node = p2p.NoNode
	case name == "cpu":
		if n.host = cmp.Or(n.host, e.get("host_hash")); n.host != e.get("host_hash") {
			return errors.New("the NCCL XML describes several machines; give one machine's")
		}
		n.cpu(e)
	case name == "pci":
		n.above = append(n.above, n.pci(e, f))
	case f == nil:
	case name == "gpu":
		f.Kind = p2p.GPU
		n.ranks++
	case name == "nic", name == "net":
		f.Kind, f.Name = p2p.NIC, cmp.Or(f.Name, clip(e.get("name")))
	case name == "nvlink":
		n.addLink(f, e, ncclLink(p2p.NVLink, e))
	case name == "xgmi":
		n.addLink(f, e, ncclLink(p2p.XGMI, e))
	case name == "c2c":
		count := max(e.number("count"), 0)
		n.addLink(f, e, p2p.FabricLink{Type: p2p.C2C, ToCPU: true, Count: count, GBps: float64(count) * float64(max(e.number("bw"), 0)) / 1000})
	}
	return nil
}

func (n *nccl) addLink(f *function, e element, link p2p.FabricLink) {
	key := ncclLinkKey{f, e.Name.Local, strings.ToLower(e.get("target"))}
	if first, seen := n.linkedBy[key]; seen && first != n.ranks || link.Peer != nil && *link.Peer == f.Address {
		return
	}
	n.linkedBy[key], f.Fabric = n.ranks, append(f.Fabric, link)
}

func (n *nccl) end(name, _ string) {
	if name == "pci" {
		n.above = n.above[:len(n.above)-1]
	}
}

func (n *nccl) cpu(e element) {
	n.node = e.number("numaid")
	n.addNode(n.node, parseMask(e.get("affinity")))
	// NCCL shifts the extended family left where the CPU's manual adds it: Zen 2,
	// family 0x17, comes out as 0x8f. Hand-written files use the true number.
	family := max(e.number("familyid"), 0)
	if family > 0x1f && family&0xf == 0xf {
		family = 0xf + family>>4
	}
	n.CPU = p2p.CPU{Vendor: clip(e.get("vendor")), Family: family, Model: max(e.number("modelid"), 0)}
}

func (n *nccl) pci(e element, parent *function) *function {
	address, err := p2p.ParseAddress(e.get("busid"))
	if err != nil {
		n.warn("A pci element of the NCCL XML has no valid busid and was skipped.")
		return nil
	}
	f := n.at(address)
	f.NUMA, f.placed = n.node, roughly
	if parent != nil {
		f.Parent, parent.Port = &parent.Address, p2p.WholeSwitch
	}
	f.Class = cmp.Or(ncclClass(e.get("class")), f.Class)
	f.classless = f.Class == 0
	if vendor := hex16(e.get("vendor")); vendor != 0xffff {
		f.Vendor, f.ID = vendor, hex16(e.get("device"))
		f.SubVendor, f.SubID = hex16(e.get("subsystem_vendor")), hex16(e.get("subsystem_device"))
	}
	f.Link = parseLink(e.get("link_speed"), e.get("link_width"))
	// Cloud vendors write these switches to tell guests what their hosts hide.
	if address.Domain == 0xffff && address.Bus == 0xff {
		n.Guest = true
	}
	return f
}

func ncclClass(class string) uint16 {
	code, _ := strconv.ParseUint(strings.TrimPrefix(class, "0x"), 16, 32)
	return uint16(code >> 8)
}

func ncclLink(fabric p2p.Fabric, e element) p2p.FabricLink {
	const toSwitch, toCPU = "0x068000", "0x068001"
	link := p2p.FabricLink{Type: fabric, Count: max(e.number("count"), 0), ToCPU: e.get("tclass") == toCPU}
	if peer, err := p2p.ParseAddress(e.get("target")); err == nil && !link.ToCPU && e.get("tclass") != toSwitch {
		link.Peer = &peer
	}
	return link
}
