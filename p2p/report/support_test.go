package report

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"path"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/ulikunitz/xz"

	"github.com/peerlane/peerlane/p2p"
)

// supportFiles are what nvidia-bug-report.sh and sos both copy from the sample machine.
var supportFiles = [][2]string{
	{"proc/cmdline", "BOOT_IMAGE=/vmlinuz root=UUID=secret ro \"swiotlb=force\" nokaslr -- single\n"},
	{"proc/cpuinfo", "processor\t: 0\nvendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\nflags\t\t: fpu pat\n\nprocessor\t: 1\n"},
	{"proc/meminfo", "MemTotal:       1048576 kB\nMemFree:  1 kB\n"},
	{"proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.86.15  Release Build  (b@h)\nGCC version:  gcc version 12.3.0\n"},
	{"proc/driver/nvidia/params", "EnableMSI: 1\nRegistryDwords: \"RMForceStaticBar1=1; RmForceDisableIomapWC=1;\"\nRegistryDwordsPerDevice: \"\"\n"},
	{"proc/driver/nvidia/gpus/0000:03:00.0/information", "Model: \t\t NVIDIA A100-SXM4-40GB\nGPU UUID: \t GPU-secret\n"},
}

const (
	sampleUname = "Linux secret-host 6.8.0-51-generic #52-Ubuntu SMP Thu Dec  5 13:09:44 UTC 2024 x86_64 x86_64 x86_64 GNU/Linux\n"
	logStart    = "[    0.000000] Linux version 6.8.0-51-generic (b@h) (gcc) #52-Ubuntu SMP\n"
	logDefault  = "[    1.100000] iommu: Default domain type: Translated \n"
	logGroup    = "[    1.200000] pci 0000:04:00.0: Adding to iommu group 7\n"
	logEnd      = "[    2.000000] Freeing unused kernel image (initmem) memory: 4000K\n"
	sampleLog   = logStart + logDefault + logGroup + logEnd
	rule        = "\n" + sectionRule + "\n\n"
)

func bugReport(log string) string {
	sections := []string{
		"Start of NVIDIA bug report log file.  Please include this file.\n\nuname: " + sampleUname + "command line flags: \n",
		"*** /etc/issue\n*** ls: -rw-r--r-- 1 root root 26 /etc/issue\nUbuntu 24.04.1 LTS \\n \\l\n",
		"*** /etc/redhat-release does not exist\n",
		"*** /var/log/Xorg.0.log\n05:00.0 VGA compatible controller: NVIDIA Corporation Device 1234\n<system>\n",
		"/usr/bin/lspci -nntv\n\n" + treeSample,
		"/usr/bin/lspci -nnDvvvxxxx\n\n" + verboseSample,
		// An earlier boot had another driver and another mode.
		"Scanning kernel log files for NVIDIA kernel messages:\n\n  /var/log/dmesg:\nkernel: NVRM: loading NVIDIA UNIX x86_64 Kernel Module  470.1.01  Tue\n" +
			"kernel: iommu: Default domain type: Passthrough\n",
		"dmesg:\n\n" + log,
	}
	for _, f := range supportFiles {
		name := "/" + strings.Replace(f[0], "nvidia/", "nvidia/./", 1)
		sections = append(sections, "*** "+name+"\n*** ls: -r--r--r-- 1 root root 0 "+name+"\n"+f[1])
	}
	return rule + strings.Join(sections, rule) + rule + "End of NVIDIA bug report log file.\n"
}

func sosTree(top string) fakeTree {
	tree := fakeTree{
		top + "sos_commands/pci/lspci_-nnvv":          verboseSample,
		top + "sos_commands/pci/lspci_-tv":            treeSample,
		top + "lspci":                                 "->sos_commands/pci/lspci_-nnvv",
		top + unameFile:                               sampleUname,
		top + kernelLogFile:                           sampleLog,
		top + "etc/os-release":                        "->../usr/lib/os-release",
		top + "usr/lib/os-release":                    "NAME=\"Ubuntu\"\nVERSION_ID=\"24.04\"\nID=ubuntu\nID_LIKE=debian\n",
		top + "var/lib/machines/a/usr/lib/os-release": "ID=alpine\n",
		top + "sys/devices/" + toSwitch + "/0000:02:01.0/0000:04:00.0/nvme/nvme3/nvme3n1/queue/scheduler": "none\n",
	}
	for _, f := range supportFiles {
		tree[top+f[0]] = f[1]
	}
	return tree
}

func xzipped(tb testing.TB, data []byte) string {
	var out strings.Builder
	w, err := xz.NewWriter(&out)
	must(tb, err)
	_, err = w.Write(data)
	must(tb, errors.Join(err, w.Close()))
	return out.String()
}

func TestSupportFilesAreReadWithAllThatTheySay(t *testing.T) {
	want := p2p.Host{
		CPU:    p2p.CPU{Vendor: "GenuineIntel", Family: 6, Model: 85},
		Kernel: "6.8.0-51-generic", KernelBuild: "#52-Ubuntu SMP Thu Dec  5 13:09:44 UTC 2024", Arch: "x86_64",
		CommandLine:  []string{"BOOT_IMAGE=/vmlinuz", "root=UUID=secret", "ro", "swiotlb=force", "nokaslr"},
		Distribution: p2p.Distribution{ID: "ubuntu", Like: "debian", Version: "24.04"}, Memory: 1 << 30,
		GPUDriver: "570.86.15", GPUDriverKind: p2p.OpenDriver, RegistryKeys: []string{"RMForceStaticBar1=1", "RmForceDisableIomapWC=1"},
	}
	log := []byte(bugReport(sampleLog))
	unpacked, err := Open([]string{sosTree("").directory(t)}, Options{})
	must(t, err)
	for name, m := range map[string]*p2p.Machine{
		"bug report": parsed(t, string(log)), "packed": parsed(t, string(gzipped(log))), "packed twice": parsed(t, string(gzipped(gzipped(log)))),
		"no last line ends": parsed(t, strings.ReplaceAll(string(log), "\n"+rule, rule[1:])),
		"sos":               parsed(t, xzipped(t, sosTree("sosreport-box-2026-01-02-abcdefg/").tar())), "sos unpacked": unpacked,
	} {
		if !reflect.DeepEqual(m.Host, want) {
			t.Errorf("%s: got %+v", name, m.Host)
		}
		gpus := m.Devices(p2p.GPU)
		if len(gpus) != 1 || gpus[0].Model != "NVIDIA A100-SXM4-40GB" || !slices.Equal(gpus[0].BARs, []p2p.BAR{{Index: 1, Size: 256 << 20, Address: 0x38000000000, MaxSize: 64 << 30}}) {
			t.Errorf("%s: GPUs %+v", name, gpus)
		}
		if p := m.Pair(gpu, drive); p.Verdict != p2p.HostBridge || p.Distance != p2p.PIX || !slices.Equal(p.Translated, []p2p.Address{drive}) || len(p.UnknownACS) > 0 {
			t.Errorf("%s: got %+v", name, p)
		}
		if d, _ := m.Device(drive); strings.HasPrefix(name, "sos") && d.Name != "nvme3" {
			t.Errorf("%s: the drive is %+v", name, d)
		}
		again := parsed(t, saved(t, m))
		if !slices.Equal(again.CommandLine, []string{"swiotlb=force", "nokaslr"}) {
			t.Errorf("%s: saved the command line %q", name, again.CommandLine)
		}
		again.CommandLine = m.CommandLine
		same(t, name+" saved", again, m)
	}
}

func TestSosreportWithoutLspci(t *testing.T) {
	tree := fakeTree{"sosreport-box/" + unameFile: sampleUname}
	for _, p := range sampleParts {
		a := address(path.Base(p.path))
		tree[fmt.Sprintf("sosreport-box/proc/bus/pci/%02x/%02x.%d", a.Bus, a.Device, a.Function)] = string(p.config())
	}
	if m := parsed(t, string(tree.tar())); m.Pair(gpu, drive).Verdict != p2p.Switch || len(m.Warnings) > 0 {
		t.Errorf("got %+v, warnings %q", m.Pair(gpu, drive), m.Warnings)
	}
}

func TestIOMMUModeFromTheLogAndCommandLine(t *testing.T) {
	for name, c := range map[string]struct {
		log, parameter string
		want           p2p.IOMMU
	}{
		"announced, but absent":   {logStart + logDefault + logEnd, "", p2p.IOMMUOff},
		"the log has wrapped":     {logEnd, "", ""},
		"the log stops early":     {logStart + logDefault, "", ""},
		"passthrough":             {strings.Replace(sampleLog, "Translated", "Passthrough", 1), "", p2p.IOMMUPassthrough},
		"the log outranks a wish": {sampleLog, "iommu=pt", p2p.IOMMUTranslating},
		"an old kernel":           {"iommu: Adding device 0000:04:00.0 to group 7\n", "", p2p.IOMMUOn},
		"asked for":               {logGroup, "iommu=force,pt", p2p.IOMMUPassthrough},
		"asked, and taken back":   {logGroup, "iommu=pt iommu.passthrough=0", p2p.IOMMUTranslating},
		"turned off":              {"", "intel_iommu=off", p2p.IOMMUOff},
		"another vendor's":        {"", "amd_iommu=off", ""},
	} {
		m := parsed(t, strings.Replace(bugReport(c.log), "nokaslr", c.parameter, 1))
		if d, _ := m.Device(drive); d.IOMMU != c.want {
			t.Errorf("%s: got %q, want %q", name, d.IOMMU, c.want)
		}
	}
}

func TestBugReportFallsBackOnOtherSections(t *testing.T) {
	log := bugReport(sampleLog + "[ 3.0] Command line: ro nopat\n[ 9.0] NVRM: loading NVIDIA UNIX x86_64 Kernel Module  535.183.01  Sun May 12\n")
	log = strings.NewReplacer("/proc/cmdline", "/a", "nvidia/./version", "b", "NVIDIA A100-SXM4-40GB", "Unknown",
		"/etc/redhat-release does not exist", "/etc/redhat-release\nRocky Linux release 9.4 (Blue Onyx)",
		"End of", "/usr/bin/nvidia-smi --query\n\nGPU 00000000:03:00.0\n    Product Name     : NVIDIA A800\n"+rule+"End of").Replace(log)
	m := parsed(t, log)
	if d, _ := m.Device(gpu); d.Model != "NVIDIA A800" || m.GPUDriver != "535.183.01" || m.GPUDriverKind != p2p.ClosedDriver ||
		!slices.Equal(m.CommandLine, []string{"ro", "nopat"}) || m.Distribution != (p2p.Distribution{ID: "rocky", Like: "rhel", Version: "9.4"}) {
		t.Errorf("got %q on %+v", d.Model, m.Host)
	}
}

func TestIncompleteSupportFilesSayWhy(t *testing.T) {
	log, sos := bugReport(sampleLog), xzipped(t, sosTree("sosreport-box/").tar())
	for _, c := range [][2]string{
		{log[:strings.Index(log, "nokaslr")], "bug report is cut off"},
		{log[:strings.Index(log, "/usr/bin/lspci")], "cut off before its first PCI device"},
		{strings.ReplaceAll(log, "/usr/bin/lspci", "Skipping lspci"), "pciutils"},
		{log + log, "several"},
		{sos[:len(sos)-8], "cut off"},
		{sos[:100], "cut off"},
		{"PK\x03\x04", "unpack it"},
	} {
		said := ""
		if d, err := parse([]byte(c[0])); err != nil {
			said = err.Error()
		} else if said = strings.Join(d.Warnings, " "); d.CommandLine != nil && !slices.Contains(d.CommandLine, "nokaslr") {
			t.Errorf("took half a command line: %q", d.CommandLine)
		}
		if !strings.Contains(said, c[1]) {
			t.Errorf("want %q, got %q", c[1], said)
		}
	}
}

// filler yields the same text without end.
type filler string

func (f filler) Read(p []byte) (n int, err error) {
	for n < len(p) {
		n += copy(p[n:], f)
	}
	return n, nil
}

// heapProbe is an empty stream that notes the live heap when it is reached.
type heapProbe struct{ live uint64 }

func (h *heapProbe) Read([]byte) (int, error) {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	h.live = stats.HeapAlloc
	return 0, io.EOF
}

func TestLogsAreStreamedUpToALimit(t *testing.T) {
	const size = MaxSize + 1<<20
	var header bytes.Buffer
	must(t, tar.NewWriter(&header).WriteHeader(&tar.Header{Name: "sosreport-box/proc/kallsyms", Size: size}))
	head, tail, _ := strings.Cut(bugReport(sampleLog), "<system>")
	for name, parts := range map[string][2]string{"sos": {header.String(), string(sosTree("sosreport-box/").tar())}, "bug report": {head, tail}} {
		var before, after heapProbe
		stream := func() io.Reader {
			return io.MultiReader(&before, strings.NewReader(parts[0]), io.LimitReader(filler(strings.Repeat("x", 255)+"\n"), size), &after, strings.NewReader(parts[1]))
		}
		d, err := read(stream(), maxUnpacked)
		must(t, err)
		if d.GPUDriver == "" || len(d.Warnings) > 0 || after.live > before.live+4<<20 {
			t.Errorf("%s: the heap went from %d to %d bytes; got %+v", name, before.live, after.live, d.Host)
		}
		if _, err := read(stream(), 1<<20); err != errTooLong {
			t.Errorf("%s: past the limit: %v", name, err)
		}
	}
}
