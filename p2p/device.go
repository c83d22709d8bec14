package p2p

// A Device is one PCI function. A field that could not be read holds its zero
// value, except NUMA.
type Device struct {
	Address Address `json:"address"`
	// Parent is the bridge above the device: nil on a root bus, and where a
	// report leaves the bridges out.
	Parent *Address `json:"parent,omitempty"`
	// Root is the root bus that the device lies on or under, which stands for
	// its host bridge. Only Domain and Bus are set.
	Root *Address `json:"root,omitempty"`
	// NUMA is the device's node, or NoNode.
	NUMA int `json:"numa"`

	Kind Kind `json:"kind,omitempty"`
	Port Port `json:"port,omitempty"`
	// Class is the base class and subclass, such as 0x0108.
	Class     uint16 `json:"class,omitempty"`
	Vendor    uint16 `json:"vendor,omitempty"`
	ID        uint16 `json:"id,omitempty"`
	SubVendor uint16 `json:"sub_vendor,omitempty"`
	SubID     uint16 `json:"sub_id,omitempty"`
	// Model is the product's name. It comes from outside: escape it for display.
	Model string `json:"model,omitempty"`
	// Name is the kernel's, such as "nvme3" or "mlx5_0". Escape it too.
	Name   string `json:"name,omitempty"`
	Driver string `json:"driver,omitempty"`
	// RDMA marks a NIC that is known to do RDMA.
	RDMA bool `json:"rdma,omitempty"`

	ACS   ACS   `json:"acs,omitzero"`
	IOMMU IOMMU `json:"iommu,omitempty"`
	// Link is the state of the device's link, and MaxLink what it can do. A
	// root or downstream port describes the link below it.
	Link    Link `json:"link,omitzero"`
	MaxLink Link `json:"max_link,omitzero"`
	// MaxPayload is the configured packet size in bytes.
	MaxPayload int   `json:"max_payload,omitempty"`
	BARs       []BAR `json:"bars,omitempty"`
	// Fabric lists a GPU's links other than PCIe.
	Fabric []FabricLink `json:"fabric,omitempty"`
	// Distances holds what a report with no tree says of the way to other devices.
	// Of two devices, one holds their distance.
	Distances map[Address]Distance `json:"distances,omitempty"`
}

// NoNode stands for an unknown NUMA node.
const NoNode = -1

// A Kind is a sort of device that peerlane moves data between. Every other
// device has the empty Kind.
type Kind string

// The kinds of device.
const (
	GPU  Kind = "gpu"
	NVMe Kind = "nvme"
	NIC  Kind = "nic"
)

// A Port is a bridge's place in the tree. Other devices have the empty Port.
type Port string

// The sorts of bridge.
const (
	RootPort       Port = "root"
	UpstreamPort   Port = "upstream"
	DownstreamPort Port = "downstream"
	// WholeSwitch is a switch from a report that does not list its ports.
	WholeSwitch Port = "switch"
	// LegacyBridge leads to or from conventional PCI.
	LegacyBridge Port = "legacy"
)

// ACS is a function's Access Control Services state.
type ACS struct {
	// Known is false where the register could not be read. A function known to
	// have no ACS has a Control of zero.
	Known   bool   `json:"known"`
	Control uint16 `json:"control,omitempty"`
}

// The bits of ACS.Control that send peer traffic up to the host bridge.
const (
	ACSRequestRedirect    = 0x04
	ACSCompletionRedirect = 0x08
	ACSEgressControl      = 0x20
)

// Redirects reports whether the function is known to divert peer traffic.
func (a ACS) Redirects() bool {
	return a.Control&(ACSRequestRedirect|ACSCompletionRedirect|ACSEgressControl) != 0
}

// IOMMU says what becomes of the addresses in a device's DMA. It is empty
// where nothing is known.
type IOMMU string

// The IOMMU modes.
const (
	IOMMUOff         IOMMU = "off"
	IOMMUPassthrough IOMMU = "passthrough"
	IOMMUTranslating IOMMU = "translating"
	// IOMMUOn is an IOMMU group whose mode could not be read.
	IOMMUOn IOMMU = "on"
)

// A BAR is one of a function's memory regions.
type BAR struct {
	// Index counts as lspci does.
	Index int    `json:"index"`
	Size  uint64 `json:"size,omitempty"`
	// Address is where the BAR starts in the CPU's address space, or zero if unknown.
	Address uint64 `json:"address,omitempty"`
	// Unassigned marks a BAR that is known to have been given no address.
	Unassigned bool `json:"unassigned,omitempty"`
	// MaxSize is the largest size of a BAR known to be resizable.
	MaxSize uint64 `json:"max_size,omitempty"`
}

// A FabricLink is a bundle of links from a GPU to one peer.
type FabricLink struct {
	Type Fabric `json:"type"`
	// Peer is another GPU. It is nil for a link to the CPU or to a switch.
	Peer *Address `json:"peer,omitempty"`
	// ToCPU tells a link to the CPU from one to a switch.
	ToCPU bool `json:"to_cpu,omitempty"`
	Count int  `json:"count,omitempty"`
	// GBps is the bundle's rate in each direction.
	GBps float64 `json:"gb_per_s,omitempty"`
}

// A Fabric is a sort of GPU interconnect.
type Fabric string

// The GPU interconnects.
const (
	NVLink Fabric = "NVLink"
	C2C    Fabric = "C2C"
	XGMI   Fabric = "XGMI"
)

const (
	vendorATI      = 0x1002
	vendorAMD      = 0x1022
	vendorBroadcom = 0x1000
	vendorIntel    = 0x8086
	vendorNVIDIA   = 0x10de
)

// KindOf tells a device's kind from its class and IDs. A server's console is a
// display controller too, so the class alone does not make a GPU.
func KindOf(class, vendor, id uint16) Kind {
	const radeonES1000 = 0x515e
	switch {
	case class == 0x0108:
		return NVMe
	case class == 0x0200, class == 0x0207, class == 0x0208, class == 0x0c06:
		return NIC
	case class == 0x0302:
		return GPU
	case class>>8 == 0x03 && (vendor == vendorNVIDIA || vendor == vendorATI && id != radeonES1000),
		class == 0x0380 && vendor == vendorIntel,
		class == 0x1200 && vendor == vendorATI:
		return GPU
	}
	return ""
}

// builtForRDMA recognises InfiniBand adapters, Mellanox's and Amazon's EFA.
func (d Device) builtForRDMA() bool {
	return d.Class == 0x0207 || d.Class == 0x0c06 || d.Vendor == 0x15b3 || d.Vendor == 0x1d0f && d.ID>>4 == 0xefa
}

// IsBridge reports whether other devices can lie under this one.
func (d Device) IsBridge() bool {
	return d.Port != "" || d.Class == 0x0604 || d.Class == 0x0609
}

// IsSwitch reports whether the function stands for a switch: its upstream port.
func (d Device) IsSwitch() bool { return d.Port == UpstreamPort || d.Port == WholeSwitch }
