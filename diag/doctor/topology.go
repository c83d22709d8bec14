package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// A pair is a GPU, which is A, and a drive or NIC.
type pair struct {
	p2p.Pair
	// open means that the router would try the pair. If not, weight is how much
	// that matters.
	open   bool
	weight Severity
}

func underSwitch(p p2p.Pair) bool { return p.Distance == p2p.PIX || p.Distance == p2p.PXB }

func (e *exam) checkTopology() {
	gpus := e.gpusWhere(gpuFacts.fit)
	if len(gpus) == 0 {
		gpus = e.gpusWhere(func(g gpuFacts) bool { return !g.sharesMemory() })
	}
	var peers []p2p.Address
	for _, p := range e.paths {
		peers = append(peers, p.controllers()...)
	}
	asked := len(peers) > 0
	if peers = sorted(peers); !asked {
		peers = e.likelyPeers(gpus)
	}
	if len(gpus) > 0 && len(e.paths) == 0 && len(e.machine.Devices(p2p.NVMe)) == 0 {
		e.add(Note, Hardware, "no-drive", "NVMe drives", "None was found. Only NVMe drives can send files to a GPU peer-to-peer.",
			"# This lists them, if there are any:", "lspci -d ::0108")
	}

	var pairs []pair
	for _, gpu := range gpus {
		for _, peer := range peers {
			p := e.machine.Pair(gpu, peer)
			e.Verdicts[p.Verdict]++
			pairs = append(pairs, pair{p, p.Verdict.Eligible() || p.Unlisted && e.live != nil && e.live.tryUnlisted, Note})
			e.reached[gpu] = e.reached[gpu] || p.Verdict.Eligible()
		}
	}
	if asked {
		e.weighForPaths(pairs)
	} else {
		e.weighForMachine(pairs)
	}
	e.checkObstacles(pairs)
	e.checkACS(pairs)
	e.checkIOMMU(pairs)
	e.checkCrossings(pairs, asked)
	e.checkLinks(append(gpus, peers...), pairs)
}

// likelyPeers returns the drives, and the NICs that may be meant for GPUs. That
// leaves out a server's management ports.
func (e *exam) likelyPeers(gpus []p2p.Address) (peers []p2p.Address) {
	for _, d := range e.machine.Devices(p2p.NVMe, p2p.NIC) {
		beside := func(gpu p2p.Address) bool { return underSwitch(e.machine.Pair(gpu, d.Address)) }
		if d.Kind == p2p.NVMe || d.RDMA || slices.ContainsFunc(gpus, beside) {
			peers = append(peers, d.Address)
		}
	}
	return peers
}

// weighForPaths makes a closed pair an error if it is under a path that no GPU can reach.
func (e *exam) weighForPaths(pairs []pair) {
	for _, path := range e.paths {
		controllers, closed, gpus := path.controllers(), []*pair{}, map[p2p.Address]bool{}
		for i, p := range pairs {
			if gpus[p.A] = true; !p.open && slices.Contains(controllers, p.B) {
				closed = append(closed, &pairs[i])
			}
		}
		for _, p := range closed {
			delete(gpus, p.A)
		}
		for _, p := range closed {
			if p.weight = worse(p.weight, Warning); len(gpus) == 0 {
				p.weight = Error
			}
		}
	}
}

// weighForMachine makes closed pairs errors if there is no open one, and
// warnings if they leave a GPU without any peer of their kind.
func (e *exam) weighForMachine(pairs []pair) {
	type need struct {
		gpu  p2p.Address
		kind p2p.Kind
	}
	met, doubt := map[need]bool{}, false
	for _, p := range pairs {
		if p.open {
			met[need{p.A, e.kind(p.B)}] = true
		}
		// The machine itself may know what its report does not.
		doubt = doubt || e.live == nil && p.Verdict == p2p.Unknown
	}
	for i, p := range pairs {
		if len(met) == 0 && !doubt {
			pairs[i].weight = Error
		} else if !p.open && !met[need{p.A, e.kind(p.B)}] {
			pairs[i].weight = Warning
		}
	}
}

func (e *exam) kind(a p2p.Address) p2p.Kind {
	d, _ := e.machine.Device(a)
	return d.Kind
}

// ids returns the distinct vendor and device IDs of some functions, or nil
// unless all are known.
func (e *exam) ids(addresses []p2p.Address) (ids []string) {
	for _, a := range addresses {
		d, _ := e.machine.Device(a)
		if d.Vendor == 0 || d.ID == 0 {
			return nil
		}
		ids = append(ids, fmt.Sprintf("%04x:%04x", d.Vendor, d.ID))
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// share says how many pairs are meant: "3 of the 8 pairs".
func share(some, all int) string {
	switch {
	case all == 1:
		return "the pair"
	case some == 2 && all == 2:
		return "both pairs"
	case some == all:
		return fmt.Sprintf("all %d pairs", all)
	}
	return fmt.Sprintf("%d of the %d pairs", some, all)
}

func (e *exam) checkObstacles(pairs []pair) {
	var byObstacle groups[p2p.Obstacle, pair]
	for _, p := range pairs {
		if p.Obstacle != "" {
			byObstacle.add(p.Obstacle, p)
		}
	}
	for obstacle, group := range byObstacle.all {
		var devices, blockers []p2p.Address
		severity, detoured, unlisted := Note, true, false
		for _, p := range group {
			devices, blockers = append(devices, p.A, p.B), append(blockers, p.Blockers...)
			severity, detoured, unlisted = worse(severity, p.weight), detoured && underSwitch(p.Pair), unlisted || p.Unlisted
		}
		ids := e.ids(sorted(blockers))
		bridge := "a host bridge" + when(len(ids) > 0, " ("+abridge(ids, 3, ", ")+")")
		verb := " crosses "
		if detoured && !slices.ContainsFunc(group, func(p pair) bool { return len(p.Redirecting)+len(p.Translated) > 0 }) {
			verb = " may cross "
		}
		traffic := "The traffic of " + share(len(group), len(pairs)) + verb + bridge
		fix := "# Put each GPU and its drives or NIC under one PCIe switch, or use only pairs that are: see peerlane topo."
		if detoured {
			fix = "# These devices share a switch. Once neither ACS nor the IOMMU diverts their traffic, the host bridge does not matter."
		}
		var problem string
		switch obstacle {
		case p2p.UnlistedBridge:
			problem = traffic + " that is not known to forward peer-to-peer traffic."
		case p2p.SeparateBridges:
			problem = traffic + " that forwards peer-to-peer traffic only between its own ports."
			fix = "# Move the devices to slots of the same CPU, or use only pairs that are:\npeerlane topo --matrix"
		case p2p.UnidentifiedBridge:
			problem = traffic + " that could not be identified."
			if e.live == nil {
				fix, unlisted = "# Make a fuller report on the machine:\n"+saveReport, false
			}
		case p2p.FlatGuest:
			problem = "This virtual machine is shown no PCIe bridges, so the real path of " + share(len(group), len(pairs)) + " is hidden."
			fix = "# Have the hypervisor show the real switches, or use a bare-metal machine."
		default:
			problem = strings.Join(group[0].Reasons, " ")
			fix = "# Mount /sys. A container needs all of /sys/devices and /sys/bus/pci."
		}
		if slices.ContainsFunc(group, func(p pair) bool { return p.open }) {
			problem += " PEERLANE_TRY_UNLISTED admits it, if it passes the proof."
		} else if problem += " Such transfers are staged."; unlisted {
			fix = script(fix, "# Or let the proof decide. Risk: a chipset that cannot forward the traffic may raise a fatal PCIe error, so try it on an idle machine.",
				"PEERLANE_TRY_UNLISTED=1 "+e.again()+when(len(e.paths) == 0, " ."))
		}
		e.addFor(severity, Hardware, string(obstacle), devices, problem, fix)
	}
}

// checkCrossings tells of paths that work, but are not the best that hardware
// can offer. Unless asked, only a GPU without a nearer drive is worth a word.
func (e *exam) checkCrossings(pairs []pair, asked bool) {
	served := map[p2p.Address]bool{}
	for _, p := range pairs {
		if !asked && underSwitch(p.Pair) && e.kind(p.B) == p2p.NVMe {
			served[p.A] = true
		}
	}
	var devices []p2p.Address
	for _, p := range pairs {
		if p.Verdict == p2p.HostBridge && !p.AtWorst && !underSwitch(p.Pair) && !served[p.A] && e.kind(p.B) == p2p.NVMe {
			devices = append(devices, p.A, p.B)
		}
	}
	if len(devices) > 0 {
		e.addFor(Note, Hardware, "crosses-host-bridge", devices,
			"No switch joins these GPUs and drives, so their traffic crosses the host bridge. That works, but may be slower, above all between NUMA nodes.",
			"# Give each GPU the drives nearest to it, which this names:", "peerlane topo")
	}
}
