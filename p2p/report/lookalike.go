package report

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

const wholeLspci = "sudo lspci -nnvvv"

var errNotAReport = errors.New("not a report: expected the output of lspci or nvidia-smi topo -m, hwloc or NCCL XML, " +
	"nvidia-bug-report.log, a sosreport, or a directory or archive that holds sys/")

// lookalikes are what people paste that does not describe a tree. Any one mark
// tells a text, and the first entry that matches counts.
var lookalikes = []struct {
	marks         []string
	what, command string
}{
	{[]string{"GDS release version", "CUFILE CONFIGURATION", "DRIVER CONFIGURATION:", "Platform verification", "supports GDS"},
		"gdscheck's output, which does not show the PCIe tree", wholeLspci},
	{[]string{"Package L#", "NUMANode L#", "HostBridge L#", "PCIBridge", "Machine ("},
		"lstopo's text, which leaves out the devices' IDs and links", "lstopo --whole-io --of xml"},
	{[]string{"ACSCtl"}, "a list of ACSCtl lines, which does not say whose they are", wholeLspci},
	{[]string{"LnkSta:", "LnkCap:"}, "a list of lspci's link lines, which does not say whose they are", wholeLspci},
	{[]string{"Chipset not supported", "Status Ok"}, "the matrix of nvidia-smi topo -p2p, which gives no distances", "nvidia-smi topo -m"},
	{[]string{"CPU Affinity", "Connection traversing"}, "part of nvidia-smi's matrix, without its heading or its first row", "nvidia-smi topo -m"},
	{[]string{"NVIDIA-SMI ", "NVSMI LOG"}, "nvidia-smi's list of GPUs, which does not show the PCIe tree", wholeLspci},
	{[]string{"<graphs", "NCCL INFO"}, "NCCL's log or graph, not its topology", "NCCL_TOPO_DUMP_FILE=topo.xml with your NCCL program"},
}

// explain says what a text is that no parser could read.
func explain(text string) error {
	for _, l := range lookalikes {
		if slices.ContainsFunc(l.marks, func(mark string) bool { return strings.Contains(text, mark) }) {
			return fmt.Errorf("this is %s; give what this writes: %s", l.what, l.command)
		}
	}
	return errNotAReport
}
