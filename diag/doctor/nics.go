package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/rdma"
)

// bestMTU is the largest packet payload. RoCE's headers need 96 bytes more of the interface.
const bestMTU = 4096

const (
	openRisk       = "Risk: every user can then send RDMA traffic, which bypasses the firewall."
	makeVerbsNodes = "# Start a container with --device /dev/infiniband. Elsewhere, make the files. " + openRisk + `
sudo mkdir -p /dev/infiniband
for device in /sys/class/infiniband_verbs/uverbs*; do
  node=/dev/infiniband/${device##*/}
  test -e "$node" || sudo mknod -m 0666 "$node" c $(tr : ' ' <"$device/dev")
done`
)

// checkNICs finds no errors: a machine may have been set up for its drives alone.
func (e *exam) checkNICs() {
	if e.live == nil {
		if e.hasRDMA() {
			e.Unchecked = append(e.Unchecked, "the NICs' ports, addresses and registrations, for which doctor must run on the machine")
		}
		return
	}
	e.checkVerbs()
	e.checkPorts()
	e.checkLossless()
	e.checkRegistrations()
	for _, n := range e.nics {
		if n.usable() {
			e.NICs = append(e.NICs, n.NIC)
		}
	}
}

func (f *facts) hasRDMA() bool {
	return len(f.nics) > 0 || slices.ContainsFunc(f.machine.Devices(p2p.NIC), func(d p2p.Device) bool { return d.RDMA })
}

// checkVerbs follows a program's way to each NIC: the library, the kernel's interface, its file, the provider.
func (e *exam) checkVerbs() {
	type fault struct{ code, problem, fix string }
	install := e.byFamily("sudo apt install libibverbs1 ibverbs-providers", "sudo dnf install libibverbs")
	noLibrary := errors.Is(e.verbsErr, rdma.ErrNoLibrary)
	if noLibrary {
		e.add(Warning, Software, "verbs-library", "libibverbs", sentence("No NIC can be used without it: "+e.verbsErr.Error()), install)
	}
	var faults groups[fault, string]
	for _, n := range e.nics {
		switch {
		case n.usable():
		case n.node == "":
			faults.add(fault{"verbs-module", "The kernel offers it to no program: ib_uverbs is not loaded.",
				"sudo modprobe ib_uverbs\necho ib_uverbs | sudo tee /etc/modules-load.d/peerlane-rdma.conf"}, n.Name)
		case errors.Is(n.nodeErr, unix.ENOENT):
			faults.add(fault{"verbs-device-missing", "Its device file is not in /dev/infiniband.",
				makeVerbsNodes}, n.Name)
		case errors.Is(n.nodeErr, unix.EACCES) && e.live.uid != 0:
			faults.add(fault{"verbs-forbidden", "This user may not open its file in /dev/infiniband.", script(
				"# Open the files to all, as rdma-core's own rule does. "+openRisk,
				`echo 'SUBSYSTEM=="infiniband_verbs", MODE="0666"' | sudo tee /etc/udev/rules.d/91-peerlane-rdma.rules`,
				"sudo chmod 0666 /dev/infiniband/uverbs*")}, n.Name)
		case errors.Is(n.nodeErr, unix.EPERM) || errors.Is(n.nodeErr, unix.EACCES):
			faults.add(fault{"verbs-forbidden", "A device cgroup or a security module forbids its file in /dev/infiniband.",
				"# Start a container with --device /dev/infiniband. Give a systemd service DeviceAllow=char-infiniband_verbs."}, n.Name)
		case n.listed || n.nodeErr != nil:
			problem := n.Problem
			if problem == "" {
				problem = n.nodeErr.Error()
			}
			faults.add(fault{"nic-unusable", sentence("It cannot be used: " + problem), "ibv_devinfo; sudo dmesg | tail"}, n.Name)
		case !noLibrary:
			faults.add(fault{"verbs-provider", "The kernel has it, but libibverbs does not show it: the provider for its driver is missing or too old.", install}, n.Name)
		}
	}
	for f, names := range faults.all {
		e.add(Warning, Software, f.code, abridge(names, 8, ", "), f.problem, f.fix)
	}
}

// portFault is what is wrong with a port. Ports with the same one share a finding.
type portFault struct {
	severity              Severity
	category              Category
	code, problem, advice string
}

// faultOf also returns the fix's command for this port.
func (e *exam) faultOf(n *nicFacts, p rdma.Port) (fault portFault, command string) {
	link := n.interfaces[p.Number]
	v2 := slices.DeleteFunc(slices.Clone(p.GIDs), func(g rdma.GID) bool { return !g.RoCEv2 })
	onLink := func(format string) string {
		if link == "" {
			return "rdma link show " + quote(fmt.Sprint(n.Name, "/", p.Number))
		}
		return fmt.Sprintf(format, quote(link))
	}
	status := fmt.Sprintf("ibv_devinfo -d %s -i %d", quote(n.Name), p.Number)
	// A card's spare port is often left without a cable.
	down := Warning
	if slices.ContainsFunc(e.nics, func(n nicFacts) bool { return n.active() }) {
		down = Note
	}
	switch {
	case !p.Active && p.Ethernet:
		return portFault{down, Hardware, "nic-port-down", "The port is down.", "# Bring its interface up. If it then has no carrier, check the cable and the switch."},
			onLink("sudo ip link set dev %s up")
	case !p.Active:
		return portFault{down, Hardware, "nic-port-down", "The InfiniBand port is not active.",
			"# PORT_DOWN means the cable or the switch. PORT_INIT means that the fabric has no subnet manager, such as opensm."}, status
	case p.Ethernet && len(v2) == 0 && len(p.GIDs) > 0:
		return portFault{Warning, Hardware, "nic-no-roce-v2", "The port has only RoCE v1 GIDs, and connections need RoCE v2.",
			"# Turn RoCE v2 on in the NIC's driver or firmware, if it has it. This lists the GIDs:"}, status + " -v | grep GID"
	case p.Ethernet && !slices.ContainsFunc(v2, func(g rdma.GID) bool { return !g.Address.IsLinkLocalUnicast() }):
		return portFault{Warning, Software, "nic-no-roce-v2", "The port's interface has no IP address beyond a link-local one, and so no RoCE v2 GID that can be routed.",
				"# Set ADDRESS to a free address of the RDMA network, with its prefix length. To keep it, add it to the network's configuration."},
			onLink(`sudo ip address add "${ADDRESS:?}" dev %s`)
	case p.MTU < bestMTU && p.Ethernet:
		return portFault{Note, Software, "nic-small-mtu", fmt.Sprintf("Packets carry %d bytes, not %d, which costs some bandwidth.", p.MTU, bestMTU),
				"# Risk: large packets are lost unless the switches and the peers take them too. To keep it, add it to the network's configuration."},
			onLink("sudo ip link set dev %s mtu 4200")
	case p.MTU < bestMTU:
		return portFault{Note, Software, "nic-small-mtu", fmt.Sprintf("Packets carry %d bytes, not %d, which costs some bandwidth.", p.MTU, bestMTU),
			"# On InfiniBand the subnet manager sets it, to what both ends of the link take. Compare max_mtu with active_mtu:"}, status
	}
	return portFault{}, ""
}

func (e *exam) checkPorts() {
	var names, commands groups[portFault, string]
	for _, n := range e.nics {
		if !n.usable() {
			continue
		}
		for _, p := range n.Ports {
			if fault, command := e.faultOf(&n, p); fault.code != "" {
				names.add(fault, fmt.Sprint(n.Name, " port ", p.Number))
				commands.add(fault, command)
			}
		}
	}
	for f, ports := range names.all {
		e.add(f.severity, f.category, f.code, abridge(ports, 8, ", "), f.problem, f.advice, script(commands.members[f]...))
	}
}

// checkRegistrations reports failures, and the GPUs that no NIC reaches
// peer-to-peer. That some NICs are far from each GPU is the rule.
func (e *exam) checkRegistrations() {
	if e.nicsUntried {
		e.Unchecked = append(e.Unchecked, "how each NIC would register GPU memory, which takes a pin: on this kernel doctor makes one only if given a PATH")
	}
	var unproven, failed []string
	var first, cause Registration
	var cutOff []p2p.Address
	software := true
	for _, g := range e.gpus {
		var tried []Registration
		for _, n := range e.nics {
			for _, r := range n.Registrations {
				if r.Address != g.Address {
					continue
				}
				switch pair := fmt.Sprintf("GPU %d and %s", r.GPU, n.Name); {
				case r.Means == routeFailed:
					if failed = append(failed, pair); len(failed) == 1 {
						first = r
					}
				case !r.peerToPeer() && slices.Contains(r.codes, "unproven"):
					unproven = append(unproven, pair)
				default:
					tried, software = append(tried, r), software && n.Address == nil
				}
			}
		}
		if len(tried) > 0 && !slices.ContainsFunc(tried, Registration.peerToPeer) {
			if cutOff = append(cutOff, g.Address); len(cutOff) == 1 {
				cause = tried[0]
			}
		}
	}
	if len(failed) > 0 {
		e.add(Warning, Software, "nic-registration-failed", abridge(failed, 4, "; "), sentence("GPU memory could not be registered by any means: "+strings.Join(first.Reasons, "; ")),
			"ulimit -l; sudo dmesg | tail")
	}
	if len(unproven) > 0 {
		e.add(Warning, Hardware, "nic-proof-failed", abridge(unproven, 4, "; "), "A test transfer did not deliver the right bytes, or could not be run. RDMA between them is staged.",
			"# Look for IOMMU faults and PCIe errors:", "sudo dmesg | grep -iE 'DMAR|AMD-Vi|AER'")
	}
	if len(cutOff) > 0 && e.live.policy != peerlane.PolicyStaged {
		fix := "# Mend what the other findings say of the module, the GPU and the path to its nearest NIC. This shows the paths:\npeerlane topo"
		if software && !e.live.tryUnlisted {
			fix = "# A software device has no PCIe path to judge. To try it all the same:\nPEERLANE_TRY_UNLISTED=1 " + e.again()
		}
		e.addFor(Warning, Software, "nic-staged", cutOff, sentence("No NIC reaches its memory peer-to-peer, so RDMA is staged, and a peer cannot read or write it: "+cause.stepDown()), fix)
	}
}

// stepDown returns the reason against the last means that was passed over.
func (r Registration) stepDown() string {
	for i, code := range slices.Backward(r.codes) {
		if code != "software-rdma" {
			return r.Reasons[i]
		}
	}
	return ""
}

// peerToPeer is also true of memory that is the host's, which needs nothing better.
func (r Registration) peerToPeer() bool {
	return !slices.Contains([]string{string(peerlane.MeansStaged), routeRefused, routeFailed}, r.Means)
}
