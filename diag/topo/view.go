// Package topo surveys a machine's PCIe tree with all that its GPU driver can
// add, and shows a [p2p.Machine] to people, as a tree, a matrix or a picture, and
// to programs as JSON.
package topo

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/peerlane/peerlane/internal/display"
	"github.com/peerlane/peerlane/p2p"
)

// A View holds what every presentation of a machine needs. It keeps no pair: their
// number grows with the square of the devices', so each is judged when it is shown.
type View struct {
	m *p2p.Machine
	// peers holds the GPUs, then the drives, then the NICs.
	peers, gpus []p2p.Device
	labels      map[p2p.Address]string
	index       map[p2p.Address]int
}

var kinds = []struct {
	kind        p2p.Kind
	label, noun string
}{{p2p.GPU, "GPU", "GPU"}, {p2p.NVMe, "SSD", "drive"}, {p2p.NIC, "NIC", "NIC"}}

// New returns a view of the machine's pairs that have a GPU in them.
func New(m *p2p.Machine) *View {
	v := &View{m: m, gpus: m.Devices(p2p.GPU), labels: map[p2p.Address]string{}, index: map[p2p.Address]int{}}
	for _, k := range kinds {
		for i, d := range m.Devices(k.kind) {
			v.labels[d.Address], v.index[d.Address] = k.label+strconv.Itoa(i), len(v.peers)
			v.peers = append(v.peers, d)
		}
	}
	return v
}

// pairs yields each pair with a GPU in it once.
func (v *View) pairs(yield func(p2p.Pair) bool) {
	for i, gpu := range v.gpus {
		for _, peer := range v.peers[i+1:] {
			if !yield(v.m.Pair(gpu.Address, peer.Address)) {
				return
			}
		}
	}
}

// pair returns the pair of a GPU and a different peer, as pairs has it.
func (v *View) pair(gpu, peer p2p.Address) p2p.Pair {
	if v.index[peer] < v.index[gpu] {
		gpu, peer = peer, gpu
	}
	return v.m.Pair(gpu, peer)
}

// address is empty for a device whose report gives none.
func address(a p2p.Address) string {
	if a.Named() {
		return ""
	}
	return a.String()
}

// name returns a peer's label, or any other function's address.
func (v *View) name(a p2p.Address) string { return cmp.Or(v.labels[a], a.String()) }

// names shortens runs: "SSD0-3 SSD6".
func (v *View) names(addresses []p2p.Address) string {
	addresses = slices.Clone(addresses)
	slices.SortFunc(addresses, func(a, b p2p.Address) int { return v.index[a] - v.index[b] })
	follows := func(a, b p2p.Address) bool {
		return v.index[b] == v.index[a]+1 && v.peers[v.index[a]].Kind == v.peers[v.index[b]].Kind
	}
	var runs []string
	for i := 0; i < len(addresses); i++ {
		run, first := v.name(addresses[i]), i
		for i+1 < len(addresses) && follows(addresses[i], addresses[i+1]) {
			i++
		}
		if i > first {
			run += "-" + strings.TrimLeftFunc(v.name(addresses[i]), unicode.IsLetter)
		}
		runs = append(runs, run)
	}
	return strings.Join(runs, " ")
}

func (v *View) headline() string {
	var parts []string
	for _, k := range kinds {
		parts = append(parts, count(len(v.m.Devices(k.kind)), k.noun))
	}
	line := strings.Join(parts, ", ")
	if v.m.Kernel != "" {
		line += "; Linux " + display.Printable(v.m.Kernel)
	}
	if v.m.GPUDriver != "" {
		line += "; NVIDIA driver " + display.Printable(v.m.GPUDriver)
		if v.m.GPUDriverKind != "" {
			line += " (" + display.Printable(string(v.m.GPUDriverKind)) + ")"
		}
	}
	if v.m.Guest {
		line += "; a guest's view"
	}
	return line
}

// notes returns what a reader must know about the source.
func (v *View) notes() (notes []string) {
	for _, warning := range v.m.Warnings {
		notes = append(notes, "Warning: "+warning)
	}
	if v.m.Guest {
		notes = append(notes, "This is a virtual machine: the tree is what its host shows it, which may not be the real one.")
	}
	if len(v.m.SoftwareRDMA) > 0 {
		notes = append(notes, "RDMA devices with no PCI function: "+strings.Join(v.m.SoftwareRDMA, ", ")+".")
	}
	if len(v.m.RootWouldAdd) > 0 {
		notes = append(notes, "Reading the machine as root would add: "+strings.Join(v.m.RootWouldAdd, ", ")+".")
	}
	if len(v.gpus) > 0 && v.gpus[0].Address.Named() {
		notes = append(notes, "The matrix of nvidia-smi shows no drives, addresses or bridges. For verdicts, give with it what this writes: sudo lspci -nnvvv")
	}
	if len(v.gpus) == 0 {
		notes = append(notes, "No GPU was found, so there are no pairs to judge.")
	}
	for i := range notes {
		notes[i] = display.Printable(notes[i])
	}
	return notes
}

// fabric sums up a GPU's other links: "NVLink x12 to switches".
func (v *View) fabric(gpu p2p.Device) []string {
	type bundle struct {
		p2p.FabricLink
		peers []p2p.Address
	}
	var bundles []*bundle
	byKey := map[p2p.FabricLink]*bundle{}
	for _, link := range gpu.Fabric {
		key := p2p.FabricLink{Type: link.Type, ToCPU: link.ToCPU}
		if link.Peer != nil {
			key.Peer = &gpu.Address
		}
		b := byKey[key]
		if b == nil {
			b = &bundle{FabricLink: key}
			byKey[key], bundles = b, append(bundles, b)
		}
		b.Count, b.GBps = b.Count+link.Count, b.GBps+link.GBps
		if link.Peer != nil && v.labels[*link.Peer] != "" {
			b.peers = append(b.peers, *link.Peer)
		}
	}
	var lines []string
	for _, b := range bundles {
		line := display.Printable(string(b.Type))
		if b.Count > 0 {
			line += fmt.Sprintf(" x%d", b.Count)
		} else if b.GBps > 0 && b.Peer == nil {
			line += fmt.Sprintf(" %.0f GB/s", b.GBps)
		}
		switch {
		case b.ToCPU:
			line += " to the CPU"
		case b.Peer == nil:
			line += " to switches"
		default:
			line += " to " + cmp.Or(v.names(b.peers), "other GPUs")
		}
		lines = append(lines, line)
	}
	return lines
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

var shortNames = strings.NewReplacer(
	"Advanced Micro Devices, Inc. [AMD/ATI]", "AMD", "Advanced Micro Devices, Inc. [AMD]", "AMD",
	"Broadcom Inc. and subsidiaries", "Broadcom", "Broadcom / LSI", "Broadcom", " Corporation", "",
	" Technologies", "", " Technology", "", " Electronics Co Ltd", "", " Company", "", ", Inc.", "", " Inc.", "", " Inc ", " ")

// model names a device briefly.
func model(d p2p.Device) string {
	const room = 44
	name := shortNames.Replace(d.Model)
	if name == "" && d.Vendor != 0 && !d.Address.Named() {
		name = fmt.Sprintf("%04x:%04x", d.Vendor, d.ID)
	}
	if d.Name != "" {
		name = strings.TrimSuffix(d.Name+": "+name, ": ")
	}
	if runes := []rune(display.Printable(name)); len(runes) > room {
		return strings.TrimSpace(string(runes[:room-1])) + "…"
	}
	return display.Printable(name)
}

// cpuList writes processors as Linux does: "0-15,32-47".
func cpuList(cpus []int) string {
	var spans []string
	for i := 0; i < len(cpus); i++ {
		span, first := strconv.Itoa(cpus[i]), i
		for i+1 < len(cpus) && cpus[i+1] == cpus[i]+1 {
			i++
		}
		if i > first {
			span += "-" + strconv.Itoa(cpus[i])
		}
		spans = append(spans, span)
	}
	return strings.Join(spans, ",")
}
