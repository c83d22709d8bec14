package doctor

import (
	"fmt"
	"slices"

	"github.com/peerlane/peerlane/p2p"
)

// A linkFault is what the links of one finding have in common.
type linkFault struct {
	code      string
	now, best p2p.Link
}

// checkLinks judges the links of some devices and of the switches above them.
func (e *exam) checkLinks(devices []p2p.Address, pairs pairing) {
	var faults groups[linkFault, p2p.Address]
	seen, faulty, shown := map[p2p.Address]bool{}, map[p2p.Address]bool{}, false
	for _, device := range devices {
		for at := &device; at != nil && !seen[*at]; {
			d, _ := e.machine.Device(*at)
			seen[*at], at = true, d.Parent
			if d.IsBridge() && !d.IsSwitch() {
				continue
			}
			link := e.machine.Uplink(d.Address)
			shown = shown || link.Max != p2p.Link{}
			if fault := judgeLink(d, link); fault.code != "" {
				faults.add(fault, d.Address)
				faulty[d.Address] = true
			}
		}
	}
	if len(devices) > 0 && !shown {
		e.Unchecked = append(e.Unchecked, "whether links run at their best, which is not shown")
	}
	for p := range pairs.all {
		slowest := p.Slowest.Device
		if p.GBps == 0 || slowest == p.A || slowest == p.B || faulty[slowest] {
			continue
		}
		if now := p.Slowest.Busy(); now.GBps(0) < min(e.machine.Uplink(p.A).Busy().GBps(0), e.machine.Uplink(p.B).Busy().GBps(0)) {
			faults.add(linkFault{code: "link-bottleneck", now: now}, slowest)
			faulty[slowest] = true
		}
	}
	for fault, links := range faults.all {
		e.addLinkFault(fault, links)
	}
}

func judgeLink(d p2p.Device, link p2p.Uplink) linkFault {
	now, best := link.Now, link.Max
	switch {
	case now.Width > 0 && now.Width < best.Width:
		return linkFault{"link-narrow", now, best}
	case link.PossiblyIdle:
		return linkFault{"link-idle", now, best}
	case now.GTps > 0 && now.GTps < best.GTps:
		return linkFault{"link-slow", now, best}
	case best.GBps(0) > 0 && best.GBps(0) < d.MaxLink.GBps(0):
		return linkFault{"link-slot", best, d.MaxLink}
	}
	return linkFault{}
}

func (e *exam) addLinkFault(fault linkFault, links []p2p.Address) {
	rated := func(l p2p.Link) string {
		return l.String() + when(l.RawGBps == 0 && l.GBps(0) > 0, fmt.Sprintf(" (%.1f GB/s)", l.GBps(0)))
	}
	short := fmt.Sprintf("The link runs at %s, but can do %s.", rated(fault.now), rated(fault.best))
	look := fmt.Sprintf("sudo lspci -vv -s %s | grep -E 'LnkCap:|LnkSta:'", links[0])
	switch fault.code {
	case "link-narrow":
		e.addFor(Warning, Hardware, fault.code, links, short,
			"# Reseat the card, riser or cable, and check how the firmware bifurcates the slot. Some slots have fewer lanes wired, and an idle GPU may drop lanes. To look again:", look)
	case "link-slow":
		fix := "# Set the speed of the slot to Auto in the firmware, and reseat the card, riser or cable."
		var ports []p2p.Address
		for _, link := range links {
			if d, _ := e.machine.Device(link); d.Parent != nil {
				if port, _ := e.machine.Device(*d.Parent); port.Port == p2p.RootPort || port.Port == p2p.DownstreamPort {
					ports = append(ports, port.Address)
				}
			}
		}
		if generation := 1 + slices.Index([]float64{2.5, 5, 8, 16, 32, 64}, fault.best.GTps); generation > 0 && len(ports) > 0 && !e.machine.Guest {
			// Target Link Speed in Link Control 2, then Retrain Link in Link Control.
			fix = script(fix, "# Or retrain the link from the port above. Risk: a marginal link may drop, so stop all use of the device first.",
				setpci(sorted(ports), fmt.Sprintf("CAP_EXP+30.w=%04x:000f CAP_EXP+10.w=0020:0020", generation)))
		}
		e.addFor(Warning, Hardware, fault.code, links, short, fix)
	case "link-idle":
		e.addFor(Note, Hardware, fault.code, links, "The link shows "+fault.now.String()+". Possibly idle: GPUs slow their links to save power.",
			"# Look again while the GPU is busy:", look)
	case "link-slot":
		e.addFor(Note, Hardware, fault.code, links, fmt.Sprintf("The slot offers %s, but the device can do %s.", rated(fault.now), rated(fault.best)),
			"# Move it to a faster or wider slot, if there is one:", "sudo dmidecode --type slot")
	default:
		e.addFor(Note, Hardware, fault.code, links, "At "+rated(fault.now)+", this link is slower than the devices whose traffic crosses it.",
			"# Prefer pairs that share the switch, or give it a faster slot. This names the slowest link of each pair:", "peerlane topo --pairs")
	}
}
