package topo

import (
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/internal/display"
	"github.com/peerlane/peerlane/p2p"
)

const matrixLegend = `PIX   one switch, or one card    NODE  host bridges of one NUMA node    ^  detours through the host bridge
PXB   several switches           SYS   different NUMA nodes             ~  may detour; works either way
PHB   one host bridge            -     distance unknown                 !  peer-to-peer is unsupported
NV#   # NVLinks (XG#: XGMI)      X     itself                           ?  cannot tell whether it works`

// Matrix returns the table of nvidia-smi topo -m, with a column for each GPU
// and a row for each GPU, drive and NIC.
func (v *View) Matrix() string {
	if len(v.gpus) == 0 {
		return paragraphs(v.headline(), strings.Join(v.notes(), "\n"))
	}
	var table strings.Builder
	display.Align(&table, nil, v.matrixRows)
	return paragraphs(v.headline(), table.String(), matrixLegend, v.census().tally(), strings.Join(v.notes(), "\n"))
}

func (v *View) matrixRows(yield func([]string) bool) {
	heading := []string{""}
	for _, gpu := range v.gpus {
		heading = append(heading, v.name(gpu.Address))
	}
	if !yield(append(heading, "NUMA", "Address", "Device")) {
		return
	}
	for _, peer := range v.peers {
		cells := []string{v.name(peer.Address)}
		for _, gpu := range v.gpus {
			text, _ := v.cell(gpu, peer)
			cells = append(cells, text)
		}
		node := "-"
		if peer.NUMA != p2p.NoNode {
			node = strconv.Itoa(peer.NUMA)
		}
		if !yield(append(cells, node, address(peer.Address), model(peer))) {
			return
		}
	}
}

// A shade is the sort of path that a cell stands for.
type shade int

const (
	atSwitch shade = iota
	mayDetour
	detours
	acrossHost
	unsupported
	unknown
	overFabric
	itself
)

// cell returns a pair's entry in the matrix.
func (v *View) cell(gpu, peer p2p.Device) (string, shade) {
	if gpu.Address == peer.Address {
		return "X", itself
	}
	if text := fabricBetween(gpu, peer); text != "" {
		return text, overFabric
	}
	p := v.pair(gpu.Address, peer.Address)
	text := string(p.Distance)
	if p.Distance == p2p.UnknownDistance {
		text = "-"
	}
	switch {
	case p.Verdict == p2p.Switch:
		return text, atSwitch
	case p.Verdict == p2p.Unsupported:
		return text + "!", unsupported
	case p.Verdict == p2p.Unknown:
		return text + "?", unknown
	case p.AtWorst:
		return text + "~", mayDetour
	case p.Distance == p2p.PIX || p.Distance == p2p.PXB:
		return text + "^", detours
	}
	return text, acrossHost
}

// fabricBetween names the links that join two GPUs, directly or by switches.
func fabricBetween(a, b p2p.Device) string {
	toSwitches := func(d p2p.Device) (count int, found bool) {
		for _, link := range d.Fabric {
			if link.Type == p2p.NVLink && link.Peer == nil && !link.ToCPU {
				count, found = count+link.Count, true
			}
		}
		return count, found
	}
	name := func(fabric p2p.Fabric, count int) string {
		text := "NV"
		if fabric == p2p.XGMI {
			text = "XG"
		}
		if count > 0 {
			text += strconv.Itoa(count)
		}
		return text
	}
	for _, link := range a.Fabric {
		if link.Peer != nil && *link.Peer == b.Address {
			return name(link.Type, link.Count)
		}
	}
	ofA, foundA := toSwitches(a)
	if ofB, foundB := toSwitches(b); foundA && foundB {
		return name(p2p.NVLink, min(ofA, ofB))
	}
	return ""
}
