package report

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/p2p"
)

const matrixSample = "\t\x1b[4mGPU0\tGPU1\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n" +
	"GPU0\t X \tNV12\tPXB\tPIX\t0-3,8-11\t0\t\tN/A\n" +
	"GPU1\tNV12\t X \tSYS\tSYS\t4-7\t1\t\tN/A\n" +
	"NIC0\tPXB\tSYS\t X \tPXB\t\t\t\n" +
	"NIC1\tPIX\tSYS\tPXB\t X \t\t\t\n\n" +
	"Legend:\n\n  X    = Self\n  NV#  = Connection traversing a bonded set of # NVLinks\n\nNIC Legend:\n\n  NIC0: mlx5_0\n  NIC1: mlx5_bond_0\n"

const scriptSample = `00:00.0 "Host bridge" "Intel Corporation" "Sky Lake-E DMI3 Registers" -r04 -p00 "" ""
03:00.0 "3D controller" "NVIDIA Corporation" "Device 20b0" -ra1 "NVIDIA Corporation" "Device 134f"
04:00.0 "Non-Volatile memory controller" "Example" "2.5\" SSD: fast" -p02 "" ""
`

func TestMatrixOfNvidiaSMI(t *testing.T) {
	gpu0, gpu1, nic0, nic1 := p2p.NamedAddress(p2p.GPU, 0), p2p.NamedAddress(p2p.GPU, 1), p2p.NamedAddress(p2p.NIC, 0), p2p.NamedAddress(p2p.NIC, 1)
	m := parsed(t, matrixSample)
	for pair, want := range map[[2]p2p.Address]p2p.Distance{
		{gpu0, nic0}: p2p.PXB, {nic1, gpu0}: p2p.PIX, {gpu1, nic0}: p2p.SYS, {gpu0, gpu1}: p2p.SYS,
	} {
		if p := m.Pair(pair[0], pair[1]); p.Distance != want || p.Verdict != p2p.Unknown {
			t.Errorf("want %s, got %+v", want, p)
		}
	}
	first, _ := m.Device(gpu0)
	nic, _ := m.Device(nic1)
	if !reflect.DeepEqual(first.Fabric, []p2p.FabricLink{{Type: p2p.NVLink, Peer: &gpu1, Count: 12}}) || nic.Name != "mlx5_bond_0" || nic.NUMA != 0 ||
		!slices.Equal(m.CPUs(1), []int{4, 5, 6, 7}) || m.Guest || len(m.Warnings) > 0 || nic1.String() != "NIC1" {
		t.Errorf("got %+v and %+v on %+v", first, nic, m.Host)
	}
	if best := m.Best(gpu0, p2p.NIC); len(best) != 1 || best[0].B != nic1 {
		t.Errorf("the best NIC: %+v", best)
	}
	table, _, _ := strings.Cut(matrixSample, "Legend")
	for change, pasted := range map[string]string{
		"escapes lost":     strings.ReplaceAll(matrixSample, "\x1b", ""),
		"escapes replaced": strings.ReplaceAll(matrixSample, "\x1b", "\ufffd"),
		"one line":         strings.ReplaceAll(matrixSample, "\n", " "),
		"folded":           strings.ReplaceAll(matrixSample, "\tSYS", "\nSYS"),
		"Markdown":         strings.Replace(strings.ReplaceAll(matrixSample, "\t", " | "), "\n", "\n|---|---|---|\n", 1),
		"an old driver":    strings.NewReplacer("NIC0", "mlx5_0", "NIC1", "mlx5_bond_0", "SYS", "SOC").Replace(table),
		"after topo -p2p":  " GPU0 GPU1\nGPU0 X OK\nGPU1 OK X\n" + matrixSample,
		"beside a grep":    "81:00.0 Ethernet controller: Mellanox Technologies Device 101b\n" + matrixSample,
		"saved":            saved(t, m),
	} {
		same(t, change, parsed(t, pasted), m)
	}
	for want, text := range map[string]string{
		"cut off or damaged in the row of GPU1": matrixSample[:strings.Index(matrixSample, "SYS")],
		"several":                               matrixSample + strings.ReplaceAll(matrixSample, "PIX", "PHB"),
		"it has 2 GPUs":                         matrixSample + verboseSample,
	} {
		if said := parsed(t, text).Warnings; len(said) != 1 || !strings.Contains(said[0], want) {
			t.Errorf("want %q, got %q", want, said)
		}
	}
}

func TestMatrixTellsSwitchesFromDirectLinks(t *testing.T) {
	for cell, want := range map[string][2]int{"NV6": {3, 6}, "NV18": {1, 18}} {
		text := "GPU0 GPU1 GPU2 GPU3 CPU Affinity\n"
		for i := range 4 {
			text += fmt.Sprintf("GPU%d %sX %s0-7\n", i, strings.Repeat(cell+" ", i), strings.Repeat(cell+" ", 3-i))
		}
		links := parsed(t, text).Devices(p2p.GPU)[2].Fabric
		if len(links) != want[0] || links[0].Count != want[1] || (links[0].Peer == nil) != (want[0] == 1) {
			t.Errorf("%s: got %+v", cell, links)
		}
	}
}

func TestMatrixAddsLinksAndNodesToATree(t *testing.T) {
	tree := strings.Replace(treeSample, "Mellanox Technologies MT28908 Family [ConnectX-6] [15b3:101b]", "NVIDIA Corporation Device 20b0", 1)
	for _, reports := range [][]string{{matrixSample, tree}, {tree, matrixSample}, {tree + matrixSample}} {
		m, err := tryOpen(t, reports...)
		must(t, err)
		d, _ := m.Device(gpu)
		far := address("81:00.0")
		if len(m.Devices(p2p.GPU)) != 2 || !reflect.DeepEqual(d.Fabric, []p2p.FabricLink{{Type: p2p.NVLink, Peer: &far, Count: 12}}) || m.Pair(far, drive).Distance != p2p.SYS {
			t.Errorf("got %+v, and %+v", d, m.Pair(far, drive))
		}
	}
}

func TestLspciForScripts(t *testing.T) {
	for form, text := range map[string]string{
		"-mm":    scriptSample,
		"-mmn":   "03:00.0 \"0302\" \"10de\" \"20b0\" -ra1 \"\" \"\"\n04:00.0 \"0108\" \"1234\" \"0001\" \"\" \"\"\n",
		"-mmnnD": "0000:03:00.0 \"3D controller [0302]\" \"NVIDIA Corporation [10de]\" \"GA100 [A100] [20b0]\"\n0000:04:00.0 \"Non-Volatile memory controller [0108]\" \"Vendor [1234]\" \"Device [0001]\"\n",
		"-vmm":   "Slot:\t03:00.0\nClass:\t3D controller\nVendor:\tNVIDIA Corporation\nDevice:\tDevice 20b0\nSDevice:\tDevice 134f\n\nSlot:\t04:00.0\nClass:\tNon-Volatile memory controller\nVendor:\tExample\nDevice:\tSSD\n",
		"-vmn":   "Device:\t03:00.0\nClass:\t0302\nVendor:\t10de\nDevice:\t20b0\n\nDevice:\t04:00.0\nClass:\t0108\nVendor:\t1234\nDevice:\t0001\n",
	} {
		m := parsed(t, text)
		if gpus := m.Devices(p2p.GPU); len(gpus) != 1 || gpus[0].Vendor != 0x10de || gpus[0].ID != 0x20b0 || len(m.Devices(p2p.NVMe)) != 1 || len(m.Warnings) > 0 {
			t.Errorf("%s: got %+v, warnings %q", form, m.Devices(), m.Warnings)
		}
	}
	if d, _ := parsed(t, scriptSample).Device(drive); d.Model != `Example 2.5" SSD: fast` {
		t.Errorf("got %q", d.Model)
	}
}

func TestBARs(t *testing.T) {
	small, wide := "Memory at f6000000 (32-bit, non-prefetchable) [size=16M]\n", "Memory at 2b8000000000 (64-bit, prefetchable) [size=128G]\n"
	first, second := p2p.BAR{Size: 16 << 20, Address: 0xf6000000}, p2p.BAR{Index: 1, Size: 128 << 30, Address: 0x2b8000000000}
	for regions, want := range map[string][]p2p.BAR{
		small + wide + "Memory at <ignored> (64-bit, prefetchable)\n":                                      {first, second, {Index: 3, Unassigned: true}},
		"Region 0: " + small + "Region 1: Memory at <unassigned> (64-bit, prefetchable) [disabled]\n":      {first, {Index: 1, Unassigned: true}},
		"Region 1: " + wide + "Region 2: Memory at <unassigned> (32-bit, non-prefetchable)\n":              {second},
		"Region 1: " + wide + "Capabilities: [100] SR-IOV\nRegion 0: Memory at <unassigned> (64-bit, p)\n": {second},
	} {
		if d, _ := parsed(t, "03:00.0 3D controller: NVIDIA Corporation Device 20b0\n"+regions).Device(gpu); !slices.Equal(d.BARs, want) {
			t.Errorf("%s: got %+v", regions, d.BARs)
		}
	}
}

func TestTreeKnowsAXeonByItsOtherFunctions(t *testing.T) {
	for _, c := range []struct {
		slot, sibling string
		want          p2p.Verdict
	}{
		{"00", "Sky Lake-E VT-d", p2p.HostBridge},
		{"01", "Device 2034", p2p.HostBridge},
		{"00", "Xeon E7 v3/Xeon E5 v3/Core i7 Address Map, VTd_Misc, System Management", p2p.HostBridge},
		{"01", "Xeon E7 v3/Xeon E5 v3/Core i7 Address Map, VTd_Misc, System Management", p2p.Unsupported},
		{"00", "Xeon E7 v4/Xeon E5 v4/Xeon E3 v4/Xeon D Map/VTd_Misc/System Management", p2p.Unsupported},
		{"00", "Device 1234", p2p.Unknown},
	} {
		m := parsed(t, "-[0000:02]-+-"+c.slot+".0-[03]----00.0  NVIDIA Corporation Device 20b0\n"+
			"+-02.0-[04]----00.0  Example NVMe SSD\n\\-05.0  Intel Corporation "+c.sibling+"\n")
		if p := m.Pair(gpu, drive); p.Verdict != c.want {
			t.Errorf("%s beside slot %s: got %+v", c.sibling, c.slot, p)
		}
	}
}

func TestNCCLCountsEachLinkOnce(t *testing.T) {
	const links = `<nvlink target="0000:c0:00.0" count="12" tclass="0x068000"/><c2c bw="45000" count="10"/>`
	for name, text := range map[string]string{
		"two ranks":        strings.Replace(ncclSample, "</gpu>", `</gpu><gpu dev="0" rank="1">`+links+"</gpu>", 1),
		"a link to itself": strings.Replace(ncclSample, "</gpu>", `<nvlink target="0000:03:00.0" count="2" tclass="0x030200"/></gpu>`, 1),
	} {
		same(t, name, parsed(t, text), parsed(t, ncclSample))
	}
}

func TestNCCLDeviceWithoutAClassIsNamed(t *testing.T) {
	text := strings.NewReplacer(`class="0x010802"`, "", `class="0x030200"`, `class=""`, `class="0x060400"`, "").Replace(ncclSample)
	if m := parsed(t, text); len(m.Warnings) != 1 || !strings.Contains(m.Warnings[0], "no class for 0000:04:00.0") || len(m.Devices(p2p.GPU)) != 1 {
		t.Errorf("warnings %q", m.Warnings)
	}
	m, err := tryOpen(t, text, verboseSample)
	if must(t, err); len(m.Warnings) > 0 {
		t.Errorf("with lspci: warnings %q", m.Warnings)
	}
}

func TestOtherTextsAreNamedWithTheRightCommand(t *testing.T) {
	const acs = "\t\tACSCtl:\tSrcValid+ TransBlk- ReqRedir+ CmpltRedir+ UpstreamFwd+ EgressCtrl- DirectTrans-\n"
	for text, want := range map[string][2]string{
		" GDS release version: 1.9.0.20\n NVMe : Unsupported\n":                        {"gdscheck", "sudo lspci -nnvvv"},
		" GPU index 0 NVIDIA A100 bar:1 bar size (MiB):65536 supports GDS\n":           {"gdscheck", "sudo lspci -nnvvv"},
		"Machine (252GB total)\n  HostBridge\n    PCIBridge\n      PCI 03:00.0 (3D)\n": {"lstopo's text", "--of xml"},
		acs + acs: {"ACSCtl", "sudo lspci -nnvvv"},
		"02:00.0 PCI bridge: PLX Technology, Inc. PEX 8747\n" + acs: {"ACSCtl", "sudo lspci -nnvvv"},
		"0000:02:00.0\n" + acs: {"ACSCtl", "sudo lspci -nnvvv"},
		" GPU0 GPU1\nGPU0 X CNS\nGPU1 CNS X\n  CNS = Chipset not supported\n":               {"topo -p2p", "nvidia-smi topo -m"},
		"0000:81:00.0 mlx5_0 (MT4123 - MCX653105A) fw 20.31.1014 port 1 (ACTIVE) ==> ib0\n": {"not a report", "lspci"},
	} {
		said := ""
		if d, err := parse([]byte(text)); err != nil {
			said = err.Error()
		} else {
			said = strings.Join(d.Warnings, " ")
		}
		if !strings.Contains(said, want[0]) || !strings.Contains(said, want[1]) {
			t.Errorf("%q: got %q", text, said)
		}
	}
}

func TestTooManyPairsAreRefused(t *testing.T) {
	gpus := func(n int) string {
		var text strings.Builder
		for i := range n {
			fmt.Fprintf(&text, "%04x:01:00.0 3D controller: Example\n", i)
		}
		return text.String()
	}
	_, err := tryOpen(t, gpus(1414))
	must(t, err)
	if _, err := tryOpen(t, gpus(1415)); err == nil || !strings.Contains(err.Error(), "1000405 pairs, and the limit is 1000000") {
		t.Errorf("got %v", err)
	}
}
