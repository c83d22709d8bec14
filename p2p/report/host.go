package report

import (
	"slices"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// maxCPUs is the most that Linux can be built for, and maxNodes likewise.
const (
	maxCPUs  = 8192
	maxNodes = 1024
)

// readHost reads what a tree tells of the machine beyond its PCI functions.
func (d *draft) readHost(tree files) {
	d.readKernel(tree)
	d.readDistribution(tree)
	d.readDriver(tree)
	d.readCPU(tree)

	const nodes = "sys/devices/system/node"
	for _, name := range tree.list(nodes) {
		if id, err := strconv.Atoi(strings.TrimPrefix(name, "node")); err == nil {
			d.addNode(id, parseCPUList(text(tree, nodes+"/"+name+"/cpulist")))
		}
	}

	const rdma = "sys/class/infiniband"
	for _, name := range tree.list(rdma) {
		if strings.Contains(tree.link(rdma+"/"+name), "/virtual/") {
			d.SoftwareRDMA = append(d.SoftwareRDMA, name)
		}
	}
	slices.Sort(d.SoftwareRDMA)
}

// readCPU reads only the first processor: the kernel takes milliseconds to
// print all of a large machine's.
func (d *draft) readCPU(tree files) {
	for line := range strings.Lines(text(tree, "proc/cpuinfo")) {
		key, value, _ := strings.Cut(line, ":")
		value = strings.TrimSpace(value)
		switch strings.TrimSpace(key) {
		case "vendor_id":
			d.CPU.Vendor = value
		case "cpu family":
			d.CPU.Family, _ = strconv.Atoi(value)
		case "model":
			d.CPU.Model, _ = strconv.Atoi(value)
		case "flags":
			d.Guest = slices.Contains(strings.Fields(value), "hypervisor")
			return
		}
	}
}

func (d *draft) addNode(id int, cpus []int) {
	if id >= 0 && id < maxNodes && !slices.ContainsFunc(d.Nodes, func(n p2p.Node) bool { return n.ID == id }) {
		d.Nodes = append(d.Nodes, p2p.Node{ID: id, CPUs: cpus})
	}
}

// parseCPUList reads "0-15,32-47".
func parseCPUList(list string) (cpus []int) {
	for span := range strings.SplitSeq(list, ",") {
		low, high, isRange := strings.Cut(span, "-")
		if !isRange {
			high = low
		}
		first, err1 := strconv.Atoi(low)
		last, err2 := strconv.Atoi(high)
		if err1 != nil || err2 != nil || last >= maxCPUs || len(cpus) > 0 && first <= cpus[len(cpus)-1] {
			return nil
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}
