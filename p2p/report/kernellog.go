package report

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// joinsGroup matches both of the kernel's wordings, before and from Linux 5.1.
var joinsGroup = regexp.MustCompile(`(\S+): Adding to iommu group|iommu: Adding device (\S+) to group`)

// readKernelLog takes from the log of the current boot what no file has told.
func (d *draft) readKernelLog(tree files) {
	var mode p2p.IOMMU
	var banner string
	// A log that has wrapped round may have lost its word of an IOMMU.
	fromBoot, pastDrivers, grouped := false, false, false
	for line := range fileLines(tree, kernelLogFile, maxLog) {
		_, commandLine, _ := strings.Cut(line, " Command line: ")
		switch {
		case strings.Contains(line, "Linux version "):
			fromBoot = true
		case commandLine != "" && d.CommandLine == nil:
			d.setCommandLine(commandLine)
		case strings.Contains(line, "Freeing unused kernel"):
			pastDrivers = true
		case strings.Contains(line, "NVRM: loading"):
			banner = line
		case strings.Contains(line, "iommu: Default domain type: Passthrough"):
			mode = p2p.IOMMUPassthrough
		case strings.Contains(line, "iommu: Default domain type: Translated"):
			mode = p2p.IOMMUTranslating
		case strings.Contains(line, "iommu"):
			if m := joinsGroup.FindStringSubmatch(line); m != nil {
				grouped = true
				if address, err := p2p.ParseAddress(m[1] + m[2]); err == nil && d.functions[address] != nil {
					d.functions[address].fill(p2p.Device{NUMA: p2p.NoNode, IOMMU: p2p.IOMMUOn})
				}
			}
		}
	}
	d.driverBanner(banner)
	d.settleIOMMU(cmp.Or(mode, d.askedMode()), grouped, fromBoot && pastDrivers)
}

// askedMode returns the default mode that the command line asks for.
func (d *draft) askedMode() (mode p2p.IOMMU) {
	for _, word := range d.CommandLine {
		key, values, _ := strings.Cut(word, "=")
		for value := range strings.SplitSeq(values, ",") {
			switch key + "=" + value {
			case "iommu=pt", "iommu.passthrough=1":
				mode = p2p.IOMMUPassthrough
			case "iommu=nopt", "iommu.passthrough=0":
				mode = p2p.IOMMUTranslating
			}
		}
	}
	return mode
}

// settleIOMMU applies the kernel's default mode. The kernel announces one even
// with no IOMMU, so "translated" counts only for a function that is in a group.
func (d *draft) settleIOMMU(mode p2p.IOMMU, grouped, wholeLog bool) {
	for _, f := range d.functions {
		grouped = grouped || f.IOMMU != "" && f.IOMMU != p2p.IOMMUOff
	}
	off := map[string]string{"GenuineIntel": "intel_iommu=off", "AuthenticAMD": "amd_iommu=off"}[d.CPU.Vendor]
	absent := !grouped && (wholeLog || slices.Contains(d.CommandLine, off) || slices.Contains(d.CommandLine, "iommu=off"))
	for _, f := range d.functions {
		switch {
		case f.kind() == "", f.IOMMU != "" && f.IOMMU != p2p.IOMMUOn:
		case absent:
			f.IOMMU = p2p.IOMMUOff
		case f.Driver == "vfio-pci": // its user sets the mode
		case mode == p2p.IOMMUPassthrough, mode != "" && f.IOMMU == p2p.IOMMUOn:
			f.IOMMU = mode
		}
	}
}
