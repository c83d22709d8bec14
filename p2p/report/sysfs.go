package report

import (
	"cmp"
	"errors"
	"math/bits"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

const pciDevices = "sys/bus/pci/devices"

var errNoFunctions = errors.New("found no PCI function in sys/, and no sosreport's output of lspci")

// sysfsReader reads attributes one by one, so that an odd file costs only what
// it would have told.
type sysfsReader struct {
	*draft
	tree    files
	live    bool
	options Options
	dirs    map[p2p.Address]string
	// anyGroup says that the machine has an IOMMU group, and groupsKnown that a
	// lack of them is a fact rather than an omission from a copy.
	anyGroup, groupsKnown bool
}

// readSysfs reads a tree. Surveyed holds functions that are already identified.
func readSysfs(tree files, options Options, surveyed map[p2p.Address]p2p.Device) (*draft, error) {
	r := sysfsReader{draft: newDraft(), tree: tree, options: options, dirs: map[p2p.Address]string{}}
	if dir, ok := tree.(directory); ok {
		r.live = dir.live
	}
	r.find()
	if len(r.functions) == 0 {
		return nil, errNoFunctions
	}
	r.anyGroup = len(tree.list("sys/kernel/iommu_groups")) > 0
	r.groupsKnown = r.live || slices.Contains(tree.list("sys/kernel"), "iommu_groups")

	functions := r.sorted()
	for _, f := range functions {
		if device, ok := surveyed[f.Address]; ok {
			f.fill(device)
		} else {
			r.identify(f)
		}
	}
	for _, address := range options.GPUs {
		if f := r.functions[address]; f != nil {
			f.Kind = p2p.GPU
		}
	}

	inspected := map[*function]bool{}
	for _, f := range functions {
		if f.Kind = cmp.Or(f.Kind, p2p.KindOf(f.Class, f.Vendor, f.ID)); f.Kind == "" && f.placed == exactly {
			continue
		}
		for v := f; v != nil && !inspected[v]; v = r.parent(v) {
			inspected[v] = true
			r.inspect(v)
		}
	}
	for _, known := range options.Known {
		if f := r.functions[known.Address]; f != nil {
			known.NUMA = p2p.NoNode
			f.fill(known)
		}
	}
	r.GPUDriver = options.GPUDriver
	r.readHost(tree)
	return r.draft, nil
}

func (r *sysfsReader) parent(f *function) *function {
	if f.Parent == nil {
		return nil
	}
	return r.functions[*f.Parent]
}

// find lists the functions and places them by the paths of their directories.
func (r *sysfsReader) find() {
	for _, name := range r.tree.list(pciDevices) {
		dir := pciDevices + "/" + name
		if target := r.tree.link(dir); path.IsAbs(target) {
			dir = path.Clean(target)[1:]
		} else if target != "" {
			dir = path.Join(pciDevices, target)
		}
		r.addPath(dir)
	}
	if !r.live {
		r.walk("sys/devices", 0)
	}
}

// walk finds the functions of a copy that has lost its symbolic links.
func (r *sysfsReader) walk(dir string, depth int) {
	for _, name := range r.tree.list(dir) {
		_, isBus := parseRootBus(name)
		_, err := p2p.ParseAddress(name)
		if child := dir + "/" + name; (isBus || err == nil) && depth < 40 && r.tree.link(child) == "" {
			r.addPath(child)
			r.walk(child, depth+1)
		}
	}
}

// addPath adds every function on a path such as
// sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0. VMD nests a second root bus.
func (r *sysfsReader) addPath(dir string) {
	var root, parent *p2p.Address
	end := -1
	for name := range strings.SplitSeq(dir, "/") {
		end += 1 + len(name)
		if bus, ok := parseRootBus(name); ok {
			root, parent = &bus, nil
		} else if address, err := p2p.ParseAddress(name); err == nil {
			if f := r.at(address); f.placed == unplaced {
				r.dirs[address] = dir[:end]
				if root != nil {
					f.Root, f.Parent, f.placed = root, parent, exactly
				}
			}
			parent = &address
		}
	}
}

func parseRootBus(name string) (p2p.Address, bool) {
	bus, ok := strings.CutPrefix(name, "pci")
	if !ok {
		return p2p.Address{}, false
	}
	address, err := p2p.ParseAddress(bus + ":00.0")
	return address, err == nil
}

func (r *sysfsReader) attribute(f *function, name string) string {
	return text(r.tree, r.dirs[f.Address]+"/"+name)
}

// hex reads a hexadecimal attribute, with or without 0x.
func (r *sysfsReader) hex(f *function, name string) uint64 {
	value := r.attribute(f, name)
	n, err := strconv.ParseUint(strings.TrimPrefix(value, "0x"), 16, 32)
	if err != nil {
		if value != "" {
			r.warn("The %s file of %s is not a number and was skipped.", name, f.Address)
		}
		return 0
	}
	return n
}

// identify reads attributes that the kernel answers from memory.
func (r *sysfsReader) identify(f *function) {
	f.Class = uint16(r.hex(f, "class") >> 8)
	f.Vendor, f.ID = uint16(r.hex(f, "vendor")), uint16(r.hex(f, "device"))
	if f.Class == 0 && !r.asleep(f) {
		r.readConfig(f)
	}
}

// inspect reads all about a function that lies on some path.
func (r *sysfsReader) inspect(f *function) {
	dir := r.dirs[f.Address]
	if node, err := strconv.Atoi(r.attribute(f, "numa_node")); err == nil {
		f.NUMA = max(node, p2p.NoNode)
	}
	f.SubVendor, f.SubID = uint16(r.hex(f, "subsystem_vendor")), uint16(r.hex(f, "subsystem_device"))
	if driver := r.tree.link(dir + "/driver"); driver != "" {
		f.Driver = path.Base(driver)
	}
	if f.Kind != "" {
		f.IOMMU = r.iommu(dir)
		r.name(f)
	}
	if f.Kind == p2p.GPU {
		r.readBARs(f)
	}

	if !r.asleep(f) {
		f.Link = fillLink(f.Link, parseLink(r.attribute(f, "current_link_speed"), r.attribute(f, "current_link_width")))
		f.MaxLink = fillLink(f.MaxLink, parseLink(r.attribute(f, "max_link_speed"), r.attribute(f, "max_link_width")))
		r.readConfig(f)
	}
	if !f.ACS.Known && r.options.ACS != nil {
		if redirect, ok := r.options.ACS(f.Address); ok {
			f.ACS = p2p.ACS{Known: true, Control: redirect}
		}
	}
}

// asleep reports whether touching a function would power it up.
func (r *sysfsReader) asleep(f *function) bool {
	return r.live && r.attribute(f, "power_state") == "D3cold"
}

func (r *sysfsReader) readConfig(f *function) {
	space, err := r.tree.open(r.dirs[f.Address] + "/config")
	if err != nil {
		return
	}
	defer space.Close()
	config{space}.decode(f)
	if !f.ACS.Known {
		if n, _ := space.ReadAt(make([]byte, 1), 0x80); n == 0 {
			r.withheld()
		}
	}
}

// parseLink reads "8 GT/s" or "8.0 GT/s PCIe", and "16".
func parseLink(speed, width string) p2p.Link {
	number, _, _ := strings.Cut(speed, "GT/s")
	rate, _ := strconv.ParseFloat(strings.TrimSpace(number), 64)
	lanes, _ := strconv.Atoi(strings.TrimSpace(width))
	return newLink(rate, lanes)
}

// iommu returns the mode of the function in dir. A drive behind VMD does its
// DMA as the VMD device, which may be the only one of the two with a group.
func (r *sysfsReader) iommu(dir string) p2p.IOMMU {
	group := r.tree.link(dir + "/iommu_group")
	if i := strings.LastIndex(dir, "/pci"); group == "" && i > 0 {
		group = r.tree.link(dir[:i] + "/iommu_group")
	}
	if group == "" {
		if r.live || r.groupsKnown && !r.anyGroup {
			return p2p.IOMMUOff
		}
		if r.anyGroup {
			return p2p.IOMMUOn
		}
		return ""
	}
	switch text(r.tree, "sys/kernel/iommu_groups/"+path.Base(group)+"/type") {
	case "identity":
		return p2p.IOMMUPassthrough
	case "DMA", "DMA-FQ", "unmanaged", "blocked":
		return p2p.IOMMUTranslating
	}
	return p2p.IOMMUOn
}

// name finds the kernel's name for a drive or NIC under its own directory.
func (r *sysfsReader) name(f *function) {
	for _, class := range map[p2p.Kind][]string{p2p.NVMe: {"nvme"}, p2p.NIC: {"infiniband", "net"}}[f.Kind] {
		if names := r.tree.list(r.dirs[f.Address] + "/" + class); len(names) > 0 {
			f.Name, f.RDMA = slices.Min(names), class == "infiniband"
			if f.Kind == p2p.NVMe {
				f.Model = r.attribute(f, "nvme/"+f.Name+"/model")
			}
			return
		}
	}
}

func (r *sysfsReader) readBARs(f *function) {
	const ioResourceMem, ioResourceUnset = 0x200, 0x20000000
	for index, line := range strings.Split(r.attribute(f, "resource"), "\n") {
		fields := strings.Fields(line)
		if len(fields) != 3 || index > 5 {
			continue
		}
		start, _ := strconv.ParseUint(fields[0], 0, 64)
		end, _ := strconv.ParseUint(fields[1], 0, 64)
		flags, _ := strconv.ParseUint(fields[2], 0, 64)
		if flags&ioResourceMem == 0 || end <= start {
			continue
		}
		bar := p2p.BAR{Index: index, Size: end - start + 1, Unassigned: start == 0 || flags&ioResourceUnset != 0}
		if !bar.Unassigned {
			bar.Address = start
		}
		f.addBAR(bar)
		if r.asleep(f) {
			continue
		}
		sizes, _ := strconv.ParseUint(r.attribute(f, "resource"+strconv.Itoa(index)+"_resize"), 16, 64)
		if bits.OnesCount64(sizes) > 1 {
			f.addBAR(p2p.BAR{Index: index, MaxSize: 1 << (19 + bits.Len64(sizes))})
		}
	}
}
