package report

import (
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// lspci -tv names no bridge, and before Ice Lake a Xeon's further root buses
// begin with a root port. The CPU's own functions in slot 5 of the same bus tell
// its generation, and a port's ID follows from that and its slot.

// xeonGenerations gives the start of those functions' names, and the high byte of
// every ID of the generation.
var xeonGenerations = []named{
	{"Sky Lake-E ", skylake},
	{"Xeon E7 v4/Xeon E5 v4", 0x6f},
	{"Xeon E7 v3/Xeon E5 v3", 0x2f},
	{"Xeon E7 v2/Xeon E5 v2", 0x0e},
	{"Xeon E5/Core i7 ", 0x3c},
}

const skylake = 0x20

func (d *draft) identifyRootPorts() {
	generations := map[p2p.Address]uint16{}
	for _, f := range d.functions {
		if f.Vendor != vendorIntel || f.Address.Device != 5 || f.Parent != nil {
			continue
		}
		for _, g := range xeonGenerations {
			if f.ID>>8 == g.id || strings.HasPrefix(f.Model, "Intel Corporation "+g.text) {
				generations[busOf(f.Address)] = g.id
			}
		}
	}
	for _, f := range d.functions {
		generation, slot := generations[busOf(f.Address)], f.Address.Device
		if generation == 0 || f.Vendor != 0 || !f.IsBridge() || slot > 3 {
			continue
		}
		low := [...]uint8{1, 2, 4, 8}[slot] + f.Address.Function
		if generation == skylake {
			low = 0x30 + slot
		}
		f.Vendor, f.ID = vendorIntel, generation<<8|uint16(low)
	}
}
