package report

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

const (
	manifestName    = "peerlane-topology.json"
	manifestVersion = 1
)

// The manifest is the whole Machine. It says what sys/ cannot: fabric links,
// ACS from the module, and what was unknown. Fields may be added to version 1;
// any other change needs a new version.
type manifest struct {
	Version int          `json:"version"`
	Host    p2p.Host     `json:"host"`
	Devices []p2p.Device `json:"devices"`
}

// hardwareAddress matches the MAC or GUID in a name such as enx0c42a1b2c3d4.
var hardwareAddress = regexp.MustCompile(`[0-9a-fA-F]{12}`)

// bearsOnDMA matches the kernel parameters worth saving. Others can hold names,
// addresses and passwords.
var bearsOnDMA = regexp.MustCompile(`^((no)?kaslr|no5lvl|nopat|swiotlb|mem_encrypt|(intel_|amd_)?iommu(\.\w+)?|pci|pcie_\w+|nvidia(_uvm)?\.\w+|memmap|mem)(=|$)`)

// Save writes a machine as a .tar.gz that Open reads back to the same answers.
// The archive is made from the Machine and copies no file, so it cannot hold
// configuration space, VPD, serial numbers or the host's name.
func Save(w io.Writer, m *p2p.Machine) error {
	saved := manifest{Version: manifestVersion, Host: m.Host, Devices: m.Devices()}
	for i, d := range saved.Devices {
		if hardwareAddress.MatchString(d.Name) {
			saved.Devices[i].Name = ""
		}
	}
	saved.Host.SoftwareRDMA = slices.DeleteFunc(slices.Clone(m.SoftwareRDMA), hardwareAddress.MatchString)
	saved.Host.CommandLine = slices.DeleteFunc(slices.Clone(m.CommandLine), func(word string) bool { return !bearsOnDMA.MatchString(word) })
	content, err := json.MarshalIndent(saved, "", " ")
	if err != nil {
		return err
	}

	packed := gzip.NewWriter(w)
	out := treeWriter{Writer: tar.NewWriter(packed)}
	out.file(manifestName, "%s", content)
	out.host(m.Host)
	for _, d := range saved.Devices {
		if !d.Address.Named() {
			out.device(m, d)
		}
	}
	return cmp.Or(out.err, out.Close(), packed.Close())
}

// treeWriter writes sys/ and proc/ for people and other tools. It keeps its
// first error.
type treeWriter struct {
	*tar.Writer
	err error
}

func (t *treeWriter) file(name, format string, args ...any) {
	content := fmt.Appendf(nil, format+"\n", args...)
	if t.err == nil {
		t.err = t.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))})
	}
	if t.err == nil {
		_, t.err = t.Write(content)
	}
}

func (t *treeWriter) host(h p2p.Host) {
	flags := ""
	if h.Guest {
		flags = "hypervisor"
	}
	t.file("proc/cpuinfo", "vendor_id\t: %s\ncpu family\t: %d\nmodel\t\t: %d\nflags\t\t: %s", h.CPU.Vendor, h.CPU.Family, h.CPU.Model, flags)
	t.file("proc/sys/kernel/osrelease", "%s", h.Kernel)
	for _, node := range h.Nodes {
		cpus := make([]string, len(node.CPUs))
		for i, cpu := range node.CPUs {
			cpus[i] = strconv.Itoa(cpu)
		}
		t.file(fmt.Sprintf("sys/devices/system/node/node%d/cpulist", node.ID), "%s", strings.Join(cpus, ","))
	}
}

func (t *treeWriter) device(m *p2p.Machine, d p2p.Device) {
	dir := d.Address.String()
	for up := d; up.Parent != nil; {
		up, _ = m.Device(*up.Parent)
		dir = up.Address.String() + "/" + dir
	}
	if d.Root != nil {
		dir = fmt.Sprintf("pci%04x:%02x/%s", d.Root.Domain, d.Root.Bus, dir)
	}
	dir = "devices/" + dir
	if t.err == nil {
		t.err = t.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: pciDevices + "/" + d.Address.String(), Linkname: "../../../" + dir, Mode: 0o777})
	}
	dir = "sys/" + dir + "/"
	t.file(dir+"class", "0x%04x00", d.Class)
	t.file(dir+"vendor", "0x%04x", d.Vendor)
	t.file(dir+"device", "0x%04x", d.ID)
	t.file(dir+"numa_node", "%d", d.NUMA)
	if d.Link.GTps > 0 && d.Link.Width > 0 {
		t.file(dir+"current_link_speed", "%.1f GT/s PCIe", d.Link.GTps)
		t.file(dir+"current_link_width", "%d", d.Link.Width)
	}
}

func parseManifest(content []byte) (*draft, error) {
	var saved struct {
		manifest
		// Decoded one by one, so that a missing node can mean unknown.
		Devices []json.RawMessage `json:"devices"`
	}
	err := json.Unmarshal(content, &saved)
	switch {
	case saved.Version > manifestVersion:
		return nil, fmt.Errorf("the report has format version %d and this peerlane reads up to %d; upgrade it", saved.Version, manifestVersion)
	case err != nil:
		return nil, fmt.Errorf("%s: %w", manifestName, err)
	case saved.Version < 1 || len(saved.Devices) == 0:
		return nil, errors.New(manifestName + " has no version or no devices")
	case len(saved.Devices) > maxFunctions:
		return nil, errTooMany
	}
	d := newDraft()
	d.Host = saved.Host
	for _, raw := range saved.Devices {
		device := p2p.Device{NUMA: p2p.NoNode}
		if err := json.Unmarshal(raw, &device); err != nil {
			return nil, fmt.Errorf("%s: %w", manifestName, err)
		}
		for _, link := range []*p2p.Link{&device.Link, &device.MaxLink} {
			raw := min(max(link.RawGBps, 0), maxRawGBps)
			*link = newLink(link.GTps, link.Width)
			link.RawGBps = raw
		}
		maps.DeleteFunc(device.Distances, func(_ p2p.Address, distance p2p.Distance) bool { return !slices.Contains(statedDistances, distance) })
		f := d.at(device.Address)
		if f.Device, f.placed = device, roughly; device.Root != nil {
			f.placed = exactly
		}
	}
	for _, f := range d.functions {
		if f.Parent == nil {
			continue
		}
		if up := d.functions[*f.Parent]; up != nil && up.Port == p2p.WholeSwitch && f.Port != p2p.DownstreamPort {
			f.placed = roughly
		}
	}
	return d, nil
}
