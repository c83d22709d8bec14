package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// clearRedirects is a setpci write, value:mask, to the ACS Control register.
var clearRedirects = fmt.Sprintf("ECAP_ACS+6.w=0000:%04x", p2p.ACSRequestRedirect|p2p.ACSCompletionRedirect|p2p.ACSEgressControl)

// setpci returns the command that makes the same writes on each function.
func setpci(functions []p2p.Address, writes string) string {
	if len(functions) == 1 {
		return fmt.Sprintf("sudo setpci -s %s %s", functions[0], writes)
	}
	var rows []string
	for row := range slices.Chunk(functions, 6) {
		rows = append(rows, strings.Trim(fmt.Sprint(row), "[]"))
	}
	return fmt.Sprintf("for port in %s\ndo sudo setpci -s $port %s; done", strings.Join(rows, " \\\n  "), writes)
}

func (e *exam) checkACS(pairs pairing) {
	redirects, unread := addressSet{}, addressSet{}
	severity, doubt, count := Warning, Note, 0
	for p := range pairs.all {
		if len(p.Redirecting) > 0 {
			redirects.add(p.Redirecting...)
			severity, count = worse(severity, p.weight), count+1
		} else if len(p.UnknownACS) > 0 && len(p.Translated) == 0 && !e.machine.Guest {
			unread.add(p.UnknownACS...)
			doubt = worse(doubt, p.weight)
		}
	}
	if redirecting := redirects.sorted(); len(redirecting) > 0 {
		e.addFor(severity, Hardware, "acs-redirect", redirecting,
			"ACS redirects the traffic of "+share(count, pairs.count())+" up to the host bridge, though a switch joins them."+
				when(severity == Error, " It is not known to come back."),
			"# Risk: these devices can then reach each other unchecked by the IOMMU. Do not do this where any is given to a virtual machine.",
			when(e.machine.Guest, "# In a guest this changes only what the guest sees; the real ports belong to the host."),
			setpci(redirecting, clearRedirects),
			"# That lasts until a reset, and Secure Boot may forbid it. For good, boot with "+e.keepACSOff(redirecting))
	}
	if unknown := unread.sorted(); len(unknown) > 0 {
		fix := "sudo " + e.again()
		if e.live == nil {
			fix = "# Make a report that shows it, on the machine:\n" + saveReport
		} else if e.live.uid == 0 {
			fix = "# Run doctor outside any container, or load the peerlane module, which reads ACS for every user."
		}
		e.add(doubt, Hardware, "acs-unknown", fmt.Sprintf("ACS on %d PCI functions", len(unknown)),
			"It could not be read, so traffic that should turn at a switch may be redirected to the host bridge.", fix)
		e.Findings[len(e.Findings)-1].Devices = unknown
	}
}

// keepACSOff returns the kernel parameter, which names many ports by their model.
func (e *exam) keepACSOff(ports []p2p.Address) string {
	names, remark := strings.Fields(strings.Trim(fmt.Sprint(ports), "[]")), ""
	if ids := e.ids(ports); len(ports) > 4 && ids == nil {
		names, remark = append(names[:2], "..."), " with all those addresses"
	} else if len(ports) > 4 {
		names, remark = nil, " (every port of that model)"
		for _, id := range ids {
			names = append(names, "pci:"+id)
		}
	}
	return "pci=disable_acs_redir=" + strings.Join(names, ";") + remark + when(len(names) > 1, ` (GRUB needs \; for each ;)`)
}

func (e *exam) checkIOMMU(pairs pairing) {
	translated := addressSet{}
	severity, unknown := Warning, false
	for p := range pairs.all {
		translated.add(p.Translated...)
		if len(p.Translated) > 0 && underSwitch(p.Pair) {
			severity = worse(severity, p.weight)
		}
		peer, _ := e.machine.Device(p.B)
		unknown = unknown || peer.IOMMU == "" || peer.IOMMU == p2p.IOMMUOn
	}
	if unknown {
		e.Unchecked = append(e.Unchecked, "the IOMMU's mode, which is not shown")
	}
	if len(translated) == 0 {
		return
	}
	contrary := ""
	for _, parameter := range []string{"iommu=nopt", "iommu.passthrough=0"} {
		if slices.Contains(e.machine.CommandLine, parameter) {
			contrary = "# Also remove " + parameter + " from the kernel command line."
		}
	}
	e.addFor(severity, Hardware, "iommu-translating", translated.sorted(),
		"The IOMMU translates this DMA. That sends all of it through the host bridge, and costs a mapping for each request.",
		"# Switch to passthrough, and reboot. Risk: the IOMMU then no longer shields host memory from faulty or hostile devices.",
		e.bootWith("iommu=pt"), contrary)
}
