package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/rdma"
	"github.com/peerlane/peerlane/rdma/roce/health"
)

// usualDSCP is the one that guides to RoCE use, with priority 3. withECN completes a traffic class.
const (
	usualDSCP = 26
	withECN   = 2
)

const switchRisk = "# Risk: the link may drop for a moment. The switches and the peers need the same settings: if your network has others, use those. " +
	"To keep them, add them to the network's configuration."

// checkLossless looks at this end's flow control, on the ports that could carry a connection.
func (e *exam) checkLossless() {
	type fault struct {
		severity      Severity
		code, problem string
	}
	var names, fixes groups[fault, string]
	var unknown []string
	for _, p := range e.fabric {
		if p.State != "active" || !slices.ContainsFunc(p.GIDs, func(g rdma.GID) bool { return g.RoCEv2 && !g.Address.IsLinkLocalUnicast() }) {
			continue
		}
		name := fmt.Sprint(p.Device, " port ", p.Number)
		if p.Lossless == nil {
			unknown = append(unknown, name)
		}
		var found fault
		var flow health.Flow
		// rdma_cm's turn comes once peerlane's own connections are covered.
		if flow = flowWith(p, "none"); flow.Sender == "peerlane" {
			found = fault{Warning, "nic-not-lossless", "RoCE is not lossless, so congestion drops packets, which stalls transfers and loses unreliable messages. "}
		} else if flow.Sender != "" {
			found = fault{Warning, "nic-not-lossless", "RoCE is not lossless for remote drives and other users of rdma_cm. "}
		} else if flow = flowWith(p, "pause"); flow.Sender != "" {
			found = fault{Note, "nic-global-pause", "RoCE is lossless only if the switch obeys global pause, which many do not. "}
		} else {
			continue
		}
		// Ports with the same settings share a finding.
		found.problem += strings.Replace(flow.Reason, " "+flow.Link, " the interface", 1)
		names.add(found, name)
		for _, line := range makeLossless(p, flow) {
			if !slices.Contains(fixes.members[found], line) {
				fixes.add(found, line)
			}
		}
	}
	for f, ports := range names.all {
		e.add(f.severity, Software, f.code, abridge(ports, 8, ", "), f.problem, fixes.members[f]...)
	}
	if unknown != nil {
		e.Unchecked = append(e.Unchecked, "whether RoCE is lossless on "+abridge(unknown, 8, ", ")+": peerlane roce status says why")
	}
}

// flowWith returns the port's first flow that has the flow control, or a zero one.
func flowWith(p health.Port, control string) health.Flow {
	if i := slices.IndexFunc(p.Flows, func(f health.Flow) bool { return f.FlowControl == control }); i >= 0 {
		return p.Flows[i]
	}
	return health.Flow{}
}

// prioritiesOf returns those that a link's table gives a DSCP.
func prioritiesOf(l health.Link, dscp int) (all []int) {
	for _, m := range l.DSCP {
		if m.DSCP == dscp {
			all = append(all, m.Priority)
		}
	}
	return all
}

// dscpFor chooses a DSCP for a flow: one that has PFC already, else its own, else the usual one.
// It takes 0 only if forced to, since all other traffic has that.
func dscpFor(p health.Port, f health.Flow) int {
	own := usualDSCP
	if f.TrafficClass != nil && (f.Forced || *f.TrafficClass>>2 != 0) {
		own = *f.TrafficClass >> 2
	}
	candidates := []int{own}
	if !f.Forced {
		candidates = append(candidates, usualDSCP)
		for dscp := 1; dscp < 64; dscp++ {
			candidates = append(candidates, dscp)
		}
	}
	for _, dscp := range candidates {
		for _, l := range p.Links {
			if all := prioritiesOf(l, dscp); len(all) == 1 && slices.Contains(l.PFC, all[0]) {
				return dscp
			}
		}
	}
	return own
}

// makeLossless returns the lines that put a sender's packets under PFC on all of a port's links.
// They only add to the settings.
func makeLossless(p health.Port, f health.Flow) (lines []string) {
	dscp := dscpFor(p, f)
	var notes []string
	for _, l := range p.Links {
		if l.PFC == nil {
			continue
		}
		had, wanted := len(lines), prioritiesOf(l, dscp)
		if wanted == nil {
			if wanted = []int{dscp >> 3}; len(l.PFC) > 0 && !slices.Contains(l.PFC, wanted[0]) {
				wanted[0] = l.PFC[0]
			}
			lines = append(lines, fmt.Sprintf("sudo dcb app add dev %s dscp-prio %d:%d", quote(l.Name), dscp, wanted[0]))
			if l.Trust == "pcp" && len(l.PFC) > 0 {
				notes = append(notes, "# Risk: the NIC then goes by DSCP and ignores VLAN priorities, for other programs too.")
			}
		}
		for _, priority := range wanted {
			if !slices.Contains(l.PFC, priority) {
				lines = append(lines, fmt.Sprintf("sudo dcb pfc set dev %s prio-pfc %d:on", quote(l.Name), priority))
			}
		}
		if len(lines) > had && l.DCBX == "firmware" {
			notes = append(notes, "# The NIC's firmware negotiates these settings (DCBX), so it may refuse or undo them. Then make them on the switch.")
		}
	}
	if lines != nil {
		lines = slices.Concat([]string{switchRisk}, notes, lines)
	}

	switch class := dscp<<2 | withECN; {
	case f.TrafficClass != nil && *f.TrafficClass>>2 == dscp:
	case f.Sender == "peerlane":
		lines = append(lines, "# At both ends, wherever peerlane runs:", fmt.Sprint("export PEERLANE_TRAFFIC_CLASS=", class))
	default:
		dir := "/sys/kernel/config/rdma_cm/" + p.Device
		lines = append(lines, "# Connections that exist keep their class.", "sudo mkdir -p "+quote(dir),
			fmt.Sprintf("echo %d | sudo tee %s", class, quote(fmt.Sprintf("%s/ports/%d/default_roce_tos", dir, p.Number))))
	}
	return lines
}
