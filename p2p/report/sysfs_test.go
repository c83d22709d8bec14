package report

import (
	"errors"
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/p2p"
)

// asLive reads a tree as Live would the running system.
func asLive(t *testing.T, tree fakeTree, options Options) *p2p.Machine {
	d, err := readSysfs(directory{root: tree.directory(t), live: true}, options, nil)
	must(t, err)
	return d.machine()
}

func TestDirectoryAndArchiveAgree(t *testing.T) {
	tree, wrapped, linkless := sysfsSample(), fakeTree{}, fakeTree{}
	for name, content := range tree {
		wrapped["./sosreport-1/"+name] = content
		if !strings.HasPrefix(content, "->") {
			linkless[name] = content
		}
	}
	d, err := readReport(tree.directory(t))
	must(t, err)
	m := d.machine()
	if m.Kernel != "6.12.0" || m.CPU.Model != 85 || m.Guest || !slices.Equal(m.CPUs(0), []int{0, 1, 2, 3}) {
		t.Errorf("got %+v", m.Host)
	}
	same(t, "in a folder", parsed(t, string(wrapped.tar())), m)
	same(t, "without links", parsed(t, string(linkless.tar())), m)
}

func TestWideDomainsAndVMD(t *testing.T) {
	const vmd = "pci0000:00/0000:00:05.5"
	tree := sysfsSample()
	tree.add(part{path: vmd, class: 0x0104, vendor: 0x8086, id: 0x28c0})
	tree.add(part{path: vmd + "/pci10000:00/10000:00:00.0", class: 0x0604, vendor: 0x8086, id: 0x352a, port: 4})
	tree.add(part{path: vmd + "/pci10000:00/10000:00:00.0/10000:01:00.0", class: 0x0108})
	tree.set(address("00:05.5"), "iommu_group", "->../7")
	tree["sys/kernel/iommu_groups/7/type"] = "DMA\n"
	m := asLive(t, tree, Options{})
	narrow, _ := m.Device(address("0000:00:00.0"))
	wide, _ := m.Device(address("10000:00:00.0"))
	p := m.Pair(gpu, address("10000:01:00.0"))
	if narrow.ID != 0x2020 || wide.ID != 0x352a || p.Verdict != p2p.Unsupported || len(p.Translated) != 1 || !strings.Contains(p.Reasons[1], "VMD") {
		t.Errorf("got %+v, %+v, %+v", narrow, wide, p)
	}
}

// Whichever file is odd, the machine loads, with or without procfs's help.
func TestOneOddFileNeverLosesTheMachine(t *testing.T) {
	tree := sysfsSample()
	for _, p := range sampleParts {
		for _, name := range []string{"subsystem_vendor", "subsystem_device", "revision"} {
			tree.set(address(path.Base(p.path)), name, "0x01\n")
		}
	}
	tree.set(drive, "sriov_vf_device", "101e\n")
	read := func(tree fakeTree) (*p2p.Machine, int) {
		root := tree.directory(t)
		surveyed := survey(root + "/sys")
		d, err := readSysfs(directory{root: root, live: true}, Options{}, surveyed)
		must(t, err)
		return d.machine(), len(surveyed)
	}
	m, surveyed := read(tree)
	if surveyed != len(sampleParts) {
		t.Fatalf("procfs found %d functions", surveyed)
	}
	if got, want := m.Devices(p2p.GPU, p2p.NVMe), asLive(t, tree, Options{}).Devices(p2p.GPU, p2p.NVMe); !reflect.DeepEqual(got, want) {
		t.Errorf("with procfs %+v, without %+v", got, want)
	}

	for _, name := range []string{"class", "vendor", "numa_node", "current_link_speed", "max_link_width", "sriov_vf_device", "resource", "driver", "iommu_group"} {
		odd := maps.Clone(tree)
		odd.set(drive, name, "\xffodd\n")
		if m, _ := read(odd); m.Pair(gpu, drive).Verdict != p2p.Switch || len(m.Devices(p2p.NVMe)) != 1 {
			t.Errorf("%s: got %+v", name, m.Pair(gpu, drive))
		}
	}
}

func TestMissingWidthIsUnknown(t *testing.T) {
	for _, width := range []string{"", "0\n", "255\n"} {
		tree := sysfsSample()
		tree.set(drive, "config", "")
		tree.set(drive, "current_link_speed", "16.0 GT/s PCIe\n")
		if width != "" {
			tree.set(drive, "current_link_width", width)
		}
		m := parsed(t, string(tree.tar()))
		if link := m.Uplink(drive).Now; link.String() != "Gen4 x?" || m.Pair(gpu, drive).GBps != 0 {
			t.Errorf("width %q: got %v", width, link)
		}
	}
}

func TestSoftwareRDMAIsNoted(t *testing.T) {
	tree := sysfsSample()
	tree["sys/class/infiniband/rxe0"] = "->../../devices/virtual/infiniband/rxe0"
	tree["sys/class/infiniband/mlx5_0"] = "->../../devices/pci0000:00/0000:00:05.0/infiniband/mlx5_0"
	if m := asLive(t, tree, Options{}); !slices.Equal(m.SoftwareRDMA, []string{"rxe0"}) || m.Pair(gpu, drive).Verdict != p2p.Switch {
		t.Errorf("got %+v", m.Host)
	}
}

func TestIOMMUModes(t *testing.T) {
	for kind, want := range map[string]p2p.IOMMU{
		"none": p2p.IOMMUOff, "identity": p2p.IOMMUPassthrough, "DMA": p2p.IOMMUTranslating, "DMA-FQ": p2p.IOMMUTranslating, "": p2p.IOMMUOn,
	} {
		tree := sysfsSample()
		if kind != "none" {
			tree.set(drive, "iommu_group", "->../../kernel/iommu_groups/12")
			tree["sys/kernel/iommu_groups/12/type"] = kind
		}
		if d, _ := asLive(t, tree, Options{}).Device(drive); d.IOMMU != want {
			t.Errorf("%q: got %q", kind, d.IOMMU)
		}
	}
	if d, _ := parsed(t, string(sysfsSample().tar())).Device(drive); d.IOMMU != "" {
		t.Errorf("a copy without sys/kernel: got %q", d.IOMMU)
	}
}

func TestOptions(t *testing.T) {
	tree := sysfsSample()
	tree.set(gpu, "class", "0x050000\n")
	tree.set(gpu, "resource", "0x0 0x0 0x0\n0x38000000000 0x3800fffffff 0x14220c\n")
	tree.set(gpu, "resource1_resize", "0000000000007fc0\n")
	tree.set(drivePort, "config", string(sampleParts[4].config()[:64]))
	tree.set(drive, "power_state", "D3cold\n")
	var asked []p2p.Address
	m := asLive(t, tree, Options{
		GPUs:  []p2p.Address{gpu},
		Known: []p2p.Device{{Address: gpu, Model: "Example"}},
		ACS: func(a p2p.Address) (uint16, bool) {
			asked = append(asked, a)
			return p2p.ACSRequestRedirect, a == drivePort
		},
	})
	d, _ := m.Device(gpu)
	if d.Kind != p2p.GPU || d.Model != "Example" || !reflect.DeepEqual(d.BARs, []p2p.BAR{{Index: 1, Size: 256 << 20, Address: 0x38000000000, MaxSize: 16 << 30}}) {
		t.Errorf("got %+v", d)
	}
	// The sleeping drive's own configuration space must stay unread.
	p := m.Pair(gpu, drive)
	if !slices.Equal(asked, []p2p.Address{drive, drivePort}) || !slices.Equal(p.Redirecting, []p2p.Address{drivePort}) || !slices.Equal(p.UnknownACS, []p2p.Address{drive}) {
		t.Errorf("asked about %v; got %+v", asked, p)
	}
}

func TestLiveAndOpenFindTheSameFunctions(t *testing.T) {
	quick, err := Live(Options{})
	if errors.Is(err, errNoFunctions) {
		t.Skip("this machine has no PCI bus")
	}
	must(t, err)
	full, err := Open(nil, Options{})
	must(t, err)
	if !slices.EqualFunc(quick.Devices(), full.Devices(), func(a, b p2p.Device) bool {
		return a.Address == b.Address && a.Kind == b.Kind && a.Vendor == b.Vendor && a.ID == b.ID && *a.Root == *b.Root
	}) || quick.Kernel == "" {
		t.Errorf("Live: %+v\nOpen: %+v", quick.Devices(), full.Devices())
	}
}
