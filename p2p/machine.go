// Package p2p models a machine's PCIe tree and decides whether two devices can
// reach each other without passing through host memory. It reads nothing
// itself: package report builds a Machine from the live system or from a saved
// report.
package p2p

import (
	"fmt"
	"slices"
)

// Host is what is known of a machine beyond its PCI functions.
type Host struct {
	CPU CPU `json:"cpu,omitzero"`
	// Kernel is the release, as uname -r prints it.
	Kernel string `json:"kernel,omitempty"`
	// KernelBuild is as uname -v prints it. Debian gives its real version there.
	KernelBuild string `json:"kernel_build,omitempty"`
	// Arch is as uname -m prints it, such as "x86_64".
	Arch string `json:"arch,omitempty"`
	// CommandLine holds the kernel's parameters, without quotes. It is nil if unknown.
	CommandLine  []string     `json:"command_line,omitzero"`
	Distribution Distribution `json:"distribution,omitzero"`
	// Memory is the RAM that the kernel manages, in bytes.
	Memory uint64 `json:"memory,omitempty"`
	// Guest marks a virtual machine, whose tree is whatever its host shows it.
	Guest bool `json:"guest,omitempty"`
	// Partial marks a source that leaves out uninteresting functions, so that
	// the device that identifies a host bridge may be missing.
	Partial bool   `json:"partial,omitempty"`
	Nodes   []Node `json:"nodes,omitempty"`
	// GPUDriver is the version of NVIDIA's driver.
	GPUDriver     string     `json:"gpu_driver,omitempty"`
	GPUDriverKind DriverKind `json:"gpu_driver_kind,omitempty"`
	// RegistryKeys holds the settings of that driver's NVreg_RegistryDwords, each
	// such as "RMForceStaticBar1=1". It is nil if unknown.
	RegistryKeys []string `json:"registry_keys,omitzero"`
	// SoftwareRDMA names the RDMA devices that have no PCI function.
	SoftwareRDMA []string `json:"software_rdma,omitempty"`
	// Warnings say what was wrong with the source, a sentence each.
	Warnings []string `json:"warnings,omitempty"`
	// RootWouldAdd names what was withheld for lack of privilege.
	RootWouldAdd []string `json:"root_would_add,omitempty"`
}

// A Distribution is named as in os-release(5).
type Distribution struct {
	// ID is such as "ubuntu" or "rocky", and Like such as "rhel centos fedora".
	ID      string `json:"id,omitempty"`
	Like    string `json:"like,omitempty"`
	Version string `json:"version,omitempty"`
}

// A DriverKind tells NVIDIA's two kernel drivers apart. It is empty if unknown.
type DriverKind string

// The kinds of driver.
const (
	OpenDriver   DriverKind = "open"
	ClosedDriver DriverKind = "closed"
)

// CPU identifies a processor as /proc/cpuinfo does on x86.
type CPU struct {
	Vendor string `json:"vendor,omitempty"`
	Family int    `json:"family,omitempty"`
	Model  int    `json:"model,omitempty"`
}

// A Node is a NUMA node.
type Node struct {
	ID   int   `json:"id"`
	CPUs []int `json:"cpus,omitempty"`
}

// A Machine is a PCIe tree. Any number of goroutines may query it; they share
// the slices and pointers in what it returns and must not change them.
type Machine struct {
	Host
	sorted    []*vertex
	byAddress map[Address]*vertex
	// firstOnBus holds the lowest function of each root bus.
	firstOnBus map[Address]*vertex
	// showsIOMMU says that some function is in an IOMMU group.
	showsIOMMU bool
}

type vertex struct {
	Device
	up    *vertex
	depth int
}

// maxDepth bounds the work per pair. Real trees stay under 16 levels.
const maxDepth = 32

// NewMachine builds the tree. It fills in what follows from a device's place:
// its kind, its root bus, its NUMA node and the sort of port that it is. Of two
// devices with one address the first counts.
func NewMachine(host Host, devices []Device) *Machine {
	m := &Machine{Host: host, byAddress: make(map[Address]*vertex, len(devices)), firstOnBus: map[Address]*vertex{}}
	for _, d := range devices {
		if m.byAddress[d.Address] == nil {
			v := &vertex{Device: d}
			m.byAddress[d.Address] = v
			m.sorted = append(m.sorted, v)
		}
	}
	slices.SortFunc(m.sorted, func(a, b *vertex) int { return a.Address.Compare(b.Address) })

	topDown := m.link()
	m.spreadNodes(topDown)
	for _, v := range topDown {
		if v.Kind == "" {
			v.Kind = KindOf(v.Class, v.Vendor, v.ID)
		}
		v.RDMA = v.RDMA || v.Kind == NIC && v.builtForRDMA()
		if v.Port == "" && v.IsBridge() {
			v.Port = v.impliedPort()
		}
		if v.up == nil && v.Root != nil && m.firstOnBus[*v.Root] == nil {
			m.firstOnBus[*v.Root] = v
		}
		// The functions of a card share its link.
		if first := m.byAddress[Address{v.Address.Domain, v.Address.Bus, v.Address.Device, 0}]; first != nil && v.up != nil && !v.IsBridge() && v.Link == (Link{}) {
			v.Link, v.MaxLink = first.Link, first.MaxLink
		}
		m.showsIOMMU = m.showsIOMMU || v.IOMMU != "" && v.IOMMU != IOMMUOff
		m.Guest = m.Guest || v.betraysGuest() || m.isPassedThrough(v)
	}
	return m
}

// link joins devices to their parents and returns them, parents first.
func (m *Machine) link() []*vertex {
	children := map[Address][]*vertex{}
	var order []*vertex
	for _, v := range m.sorted {
		if v.Parent != nil && m.byAddress[*v.Parent] != nil {
			children[*v.Parent] = append(children[*v.Parent], v)
		} else {
			v.Parent = nil
			order = append(order, v)
		}
	}
	for i := 0; i < len(order); i++ {
		up := order[i]
		if up.depth == maxDepth {
			continue
		}
		for _, v := range children[up.Address] {
			v.up, v.depth, v.Root = up, up.depth+1, up.Root
			if !up.IsBridge() {
				up.Class = 0x0604
			}
			order = append(order, v)
		}
	}
	if lost := len(m.sorted) - len(order); lost > 0 {
		m.Warnings = append(slices.Clip(m.Warnings), fmt.Sprintf("The place of %d functions is unknown: their bridges form a loop or are over %d deep.", lost, maxDepth))
		for _, v := range m.sorted {
			if v.Parent != nil && v.up == nil {
				v.Parent, v.Root = nil, nil
				order = append(order, v)
			}
		}
	}
	return order
}

// spreadNodes gives a device without a node that of its bridge or its root bus.
func (m *Machine) spreadNodes(topDown []*vertex) {
	ofRoot := map[Address]int{}
	for _, v := range topDown {
		if v.NUMA < 0 || v.Root == nil {
			continue
		}
		if node, seen := ofRoot[*v.Root]; !seen {
			ofRoot[*v.Root] = v.NUMA
		} else if node != v.NUMA {
			ofRoot[*v.Root] = NoNode
		}
	}
	for _, v := range topDown {
		if v.NUMA >= 0 {
			continue
		}
		v.NUMA = NoNode
		if v.up != nil {
			v.NUMA = v.up.NUMA
		} else if v.Root != nil {
			if node, seen := ofRoot[*v.Root]; seen {
				v.NUMA = node
			}
		}
		if v.NUMA == NoNode && len(m.Nodes) == 1 {
			v.NUMA = m.Nodes[0].ID
		}
	}
}

// impliedPort relies on ports alternating: root, upstream, downstream, upstream.
func (v *vertex) impliedPort() Port {
	switch {
	case v.up == nil && v.Root == nil:
		return ""
	case v.up == nil:
		return RootPort
	case v.up.Port == UpstreamPort:
		return DownstreamPort
	case v.up.Port == LegacyBridge:
		return LegacyBridge
	}
	return UpstreamPort
}

// betraysGuest recognises hardware that only hypervisors have. Virtio is not
// among it, because DPUs offer virtio to bare metal.
func (v *vertex) betraysGuest() bool {
	switch v.Vendor {
	case 0x1b36, 0x15ad, 0x1414, 0x5853: // QEMU, VMware, Hyper-V, Xen
		return true
	case 0x1d0f: // EC2's console and switch
		return v.ID == 0x1111 || v.ID == 0x0200
	case vendorIntel: // the 440FX, 440BX, PIIX4 and Q35 chipsets
		return v.ID == 0x1237 || v.ID == 0x7190 || v.ID == 0x7192 || v.ID == 0x7113 || v.ID == 0x29c0
	}
	// The real switch that QEMU imitates has x1 ports.
	return v.up != nil && v.up.emulated() && v.Link.Width > 1
}

// isPassedThrough recognises a graphics card with no port above it. That may be
// the only sign of a guest: hwloc and NCCL leave out the emulated chipset, and
// Hyper-V need not have one. Other root buses than 0 are guessed from an lspci
// fragment, so they prove nothing.
func (m *Machine) isPassedThrough(v *vertex) bool {
	if v.Kind != GPU || v.up != nil || v.Address.Named() || v.Vendor != vendorNVIDIA && v.Vendor != 0 {
		return false
	}
	return v.Address.Bus == 0 || m.Partial && v.Root != nil && v.Root.Bus == v.Address.Bus
}

// Device returns the function at an address.
func (m *Machine) Device(address Address) (Device, bool) {
	if v := m.byAddress[address]; v != nil {
		return v.Device, true
	}
	return Device{Address: address, NUMA: NoNode}, false
}

// Devices returns the functions of the given kinds, or every function if no
// kind is given, in address order.
func (m *Machine) Devices(kinds ...Kind) []Device {
	var devices []Device
	for _, v := range m.sorted {
		if len(kinds) == 0 || slices.Contains(kinds, v.Kind) {
			devices = append(devices, v.Device)
		}
	}
	return devices
}

// CPUs returns the processors of a NUMA node, or nil if they are unknown.
func (m *Machine) CPUs(node int) []int {
	for _, n := range m.Nodes {
		if n.ID == node {
			return n.CPUs
		}
	}
	return nil
}
