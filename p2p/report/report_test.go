package report

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/peerlane/peerlane/p2p"
)

func tryOpen(tb testing.TB, reports ...string) (*p2p.Machine, error) {
	var names []string
	for _, content := range reports {
		names = append(names, filepath.Join(tb.TempDir(), "report"))
		must(tb, os.WriteFile(names[len(names)-1], []byte(content), 0o644))
	}
	return Open(names, Options{})
}

func parse(data []byte) (*draft, error) { return read(bytes.NewReader(data), maxUnpacked) }

// parsed is Open for one report, without the time that model names take.
func parsed(tb testing.TB, content string) *p2p.Machine {
	tb.Helper()
	d, err := parse([]byte(content))
	must(tb, err)
	return d.machine()
}

func same(tb testing.TB, what string, got, want *p2p.Machine) {
	tb.Helper()
	if !reflect.DeepEqual(got.Host, want.Host) || !reflect.DeepEqual(got.Devices(), want.Devices()) {
		tb.Errorf("%s:\n got %+v %+v\nwant %+v %+v", what, got.Host, got.Devices(), want.Host, want.Devices())
	}
}

var textSamples = map[string]string{
	"verbose": verboseSample, "tree": treeSample, "hex": hexSample(4096), "hwloc": hwlocSample, "nccl": ncclSample,
	"matrix": matrixSample, "lspci -mm": scriptSample, "bug report": strings.ReplaceAll(bugReport(sampleLog), "Dec  5", "Dec 5"),
}

func TestEveryFormatDescribesTheSameMachine(t *testing.T) {
	for _, c := range []struct {
		name, content string
		verdict       p2p.Verdict
		rate          float64
	}{
		{"verbose", verboseSample, p2p.Switch, 7.2},
		{"hex", hexSample(4096), p2p.Switch, 7.2},
		{"sysfs", string(gzipped(sysfsSample().tar())), p2p.Switch, 7.2},
		{"packed text", string(gzipped([]byte(verboseSample))), p2p.Switch, 7.2},
		// These do not show ACS.
		{"hex without extended space", hexSample(256), p2p.HostBridge, 7.2},
		{"hex header", hexSample(64), p2p.HostBridge, 0},
		{"tree", treeSample, p2p.HostBridge, 0},
		{"hwloc", hwlocSample, p2p.HostBridge, 7.2},
		{"nccl", ncclSample, p2p.HostBridge, 7.2},
	} {
		m := parsed(t, c.content)
		p := m.Pair(gpu, drive)
		if p.Distance != p2p.PIX || p.Verdict != c.verdict || p.AtWorst != (c.verdict == p2p.HostBridge) || math.Abs(p.GBps-c.rate) > 0.05 {
			t.Errorf("%s: got %+v", c.name, p)
		}
		if gpus, drives := m.Devices(p2p.GPU), m.Devices(p2p.NVMe); len(gpus) != 1 || len(drives) != 1 || len(m.Warnings) > 0 {
			t.Errorf("%s: GPUs %+v, drives %+v, warnings %q", c.name, gpus, drives, m.Warnings)
		}
	}
}

func TestDetails(t *testing.T) {
	device := func(content string, a p2p.Address) p2p.Device {
		d, _ := parsed(t, content).Device(a)
		return d
	}
	check := func(what string, got, want any) {
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, want %+v", what, got, want)
		}
	}
	d := device(verboseSample, gpu)
	check("BARs", d.BARs, []p2p.BAR{{Index: 1, Size: 256 << 20, Address: 0x38000000000, MaxSize: 64 << 30}})
	check("driver, payload, node", []any{d.Driver, d.MaxPayload, d.NUMA}, []any{"nvidia", 256, 0})
	check("subsystem", device(verboseSample, upstream).SubID, uint16(0xa064))
	check("ACS from text", device(verboseSample, gpuPort).ACS, p2p.ACS{Known: true, Control: 1})
	check("ACS from a dump", device(hexSample(4096), gpuPort).ACS, p2p.ACS{Known: true, Control: 1})
	check("hwloc NVLink", device(hwlocSample, gpu).Fabric, []p2p.FabricLink{{Type: p2p.NVLink, ToCPU: true, GBps: 75}})
	check("hwloc CPUs", parsed(t, hwlocSample).CPUs(1), []int{4, 5, 6, 7})
	check("NCCL links", device(ncclSample, gpu).Fabric, []p2p.FabricLink{{Type: p2p.NVLink, Count: 12}, {Type: p2p.C2C, ToCPU: true, Count: 10, GBps: 450}})
	check("NCCL's family", parsed(t, strings.Replace(ncclSample, `familyid="6"`, `familyid="175"`, 1)).CPU.Family, 0x19)
	check("a NIC by name", device(treeSample, address("81:00.0")).Kind, p2p.NIC)
}

func TestPastingChangesNothing(t *testing.T) {
	for format, sample := range textSamples {
		utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
		must(t, err)
		want := parsed(t, sample)
		for change, pasted := range map[string]string{
			"CRLF":            strings.ReplaceAll(sample, "\n", "\r\n"),
			"CR":              strings.ReplaceAll(sample, "\n", "\r"),
			"colours":         "\x1b[1;32m" + strings.ReplaceAll(sample, "\n", "\x1b[0m\n\x1b[1m"),
			"byte-order mark": "\ufeff" + sample,
			"UTF-16":          utf16,
			"spaces for tabs": strings.ReplaceAll(sample, "\t", "        "),
			"no-break spaces": strings.ReplaceAll(sample, "  ", "\u00a0 "),
			"squeezed":        regexp.MustCompile(`[ \t]+`).ReplaceAllString(sample, " "),
			"trimmed":         strings.TrimSpace(sample),
			"double-spaced":   strings.ReplaceAll(sample, "\n", "\n\n"),
			"prompts":         "admin@box:~$ sudo lspci\n" + sample + "admin@box:~$ ",
			"fence":           "Here it is:\n```console\n" + sample + "```\nThanks!\n",
		} {
			same(t, format+", "+change, parsed(t, pasted), want)
		}
	}
}

// A report cut anywhere must never claim more than the whole one does.
func TestCutReportsInventNothing(t *testing.T) {
	redirected := strings.Replace(verboseSample, "ACSCtl:\tSrcValid+ TransBlk- ReqRedir-", "ACSCtl:\tSrcValid+ TransBlk- ReqRedir+", 1)
	for _, sample := range []string{redirected, treeSample, hwlocSample, ncclSample} {
		whole := parsed(t, sample)
		for n := range len(sample) {
			d, err := parse([]byte(sample[:n]))
			if err != nil {
				continue
			}
			m := d.machine()
			if p := m.Pair(gpu, drive); p.Verdict == p2p.Switch {
				t.Fatalf("cut at %q: %+v", sample[max(0, n-30):n], p)
			}
			for _, got := range m.Devices() {
				want, ok := whole.Device(got.Address)
				if !ok || got.Link.Width != 0 && got.Link.Width != want.Link.Width {
					t.Fatalf("cut at %q: %+v", sample[max(0, n-30):n], got)
				}
			}
		}
	}
}

func TestCutReportsWarnAndKeepWhatTheyHold(t *testing.T) {
	before := func(sample, marker string) string { return sample[:strings.LastIndex(sample, marker)] }
	packed := string(gzipped(sysfsSample().tar()))
	for name, content := range map[string]string{
		"within a record": before(verboseSample, "LnkSta:\tSpeed 16GT/s, Width x16"),
		"within a line":   before(verboseSample, "point, MSI"),
		"between records": before(verboseSample, "01:00.0"),
		"dump":            before(hexSample(4096), "f00:"),
		"tree":            before(treeSample, ` \-[0000:80]`),
		"hwloc":           before(hwlocSample, `="0000:04:00.0"`),
		"nccl":            before(ncclSample, "</pci>"),
		"archive":         packed[:len(packed)-60],
	} {
		m := parsed(t, content)
		if len(m.Warnings) != 1 || !strings.Contains(m.Warnings[0], "cut off") || len(m.Devices()) < 2 {
			t.Errorf("%s: %d devices, warnings %q", name, len(m.Devices()), m.Warnings)
		}
	}
}

func TestDeniedCapabilitiesLeaveACSUnknown(t *testing.T) {
	denied := regexp.MustCompile(`(?m)^\tCapabilities.*\n(\t\t.*\n)*`).ReplaceAllString(verboseSample, "\tCapabilities: <access denied>\n")
	short, padded := sysfsSample(), sysfsSample()
	for name, content := range sysfsSample() {
		if strings.HasSuffix(name, "/config") {
			short[name], padded[name] = content[:64], content[:64]+string(make([]byte, 4032))
		}
	}
	for name, content := range map[string]string{"lspci": denied, "sysfs": string(short.tar()), "padded by tar": string(padded.tar())} {
		m := parsed(t, content)
		if p := m.Pair(gpu, drive); p.Distance != p2p.PIX || p.Verdict == p2p.Switch || len(p.UnknownACS) != 5 || name != "padded by tar" && m.RootWouldAdd == nil {
			t.Errorf("%s: got %+v, root would add %q", name, p, m.RootWouldAdd)
		}
	}
}

func TestFragmentsMerge(t *testing.T) {
	endpoints := verboseSample[strings.Index(verboseSample, "03:00.0"):]
	if p := parsed(t, endpoints).Pair(gpu, drive); p.Distance != p2p.UnknownDistance || p.Verdict != p2p.Unknown {
		t.Errorf("alone: %+v", p)
	}
	for _, reports := range [][]string{{endpoints, treeSample}, {ncclSample, treeSample}, {treeSample, ncclSample}, {endpoints + treeSample}} {
		m, err := tryOpen(t, reports...)
		must(t, err)
		d, _ := m.Device(gpu)
		if p := m.Pair(gpu, drive); p.Distance != p2p.PIX || p.GBps == 0 || *d.Parent != gpuPort {
			t.Errorf("got %+v under %s", p, d.Parent)
		}
	}
	if _, err := tryOpen(t, treeSample, strings.Replace(hwlocSample, "10de:20b0", "10de:2330", 1)); err == nil || !strings.Contains(err.Error(), "another machine") {
		t.Errorf("two machines: %v", err)
	}
}

// People shorten a report with grep, and so drop the lines that show ACS.
func TestFilteredCapabilitiesLeaveACSUnknown(t *testing.T) {
	capabilities := regexp.MustCompile(`(?m)(^\tCapabilities.*\n(\t\t.*\n)*)+`)
	for _, left := range []string{"\tStatus: Cap+ 66MHz-\n", "\tFlags: bus master, fast devsel\n", "\t\tStatus: D0 NoSoftRst+\n", "\tCapabilities: [68] Express (v2)\n"} {
		if p := parsed(t, capabilities.ReplaceAllString(verboseSample, left)).Pair(gpu, drive); p.Verdict == p2p.Switch || len(p.UnknownACS) != 5 {
			t.Errorf("%q: got %+v", left, p)
		}
	}
}

func TestMergedSwitchWithoutItsPortsLeavesACSUnknown(t *testing.T) {
	fragment := verboseSample[:strings.Index(verboseSample, "02:00.0")] + verboseSample[strings.Index(verboseSample, "03:00.0"):]
	for _, reports := range [][]string{{fragment, ncclSample}, {ncclSample, fragment}} {
		m, err := tryOpen(t, reports...)
		must(t, err)
		for _, m := range []*p2p.Machine{m, parsed(t, saved(t, m))} {
			if p := m.Pair(gpu, drive); p.Distance != p2p.PIX || p.Verdict != p2p.HostBridge || !p.AtWorst {
				t.Errorf("got %+v", p)
			}
		}
	}
}

func TestHostBridgesAreKnownByName(t *testing.T) {
	const intel, amd = "Intel Corporation ", "Advanced Micro Devices, Inc. [AMD] "
	for name, want := range map[string]bool{
		intel + "Ice Lake Memory Map/VT-d":                                true,
		intel + "Xeon 6900 6700 6500 Series with P-Cores Processors VT-d": true,
		intel + "Xeon E7 v4/Xeon E5 v4/Xeon E3 v4/Xeon D DMI2":            false,
		amd + "Strix/Strix Halo Root Complex":                             true,
		amd + "Renoir Root Complex":                                       true,
		amd + "Krackan Root Complex":                                      true,
		amd + "Device 14f8":                                               true,
		amd + "Family 16h Processor Root Complex":                         false,
	} {
		m := parsed(t, strings.Replace(treeSample, intel+"Sky Lake-E DMI3 Registers", name, 1))
		if p := m.Pair(gpu, drive); p.Verdict.Eligible() != want {
			t.Errorf("%s: got %+v", name, p)
		}
	}
}

func TestUnrelatedReportsDoNotMergeSilently(t *testing.T) {
	if _, err := tryOpen(t, hwlocSample, strings.Replace(ncclSample, "GenuineIntel", "AuthenticAMD", 1)); err == nil || !strings.Contains(err.Error(), "another machine") {
		t.Errorf("two CPUs: %v", err)
	}
	m, err := tryOpen(t, hwlocSample, strings.ReplaceAll(ncclSample, `"0000:`, `"0007:`))
	must(t, err)
	if len(m.Warnings) != 1 || !strings.Contains(m.Warnings[0], "in common") {
		t.Errorf("disjoint: warnings %q", m.Warnings)
	}
}

func TestRefusals(t *testing.T) {
	var claimsMuch bytes.Buffer
	must(t, tar.NewWriter(&claimsMuch).WriteHeader(&tar.Header{Name: manifestName, Size: MaxSize + 1}))
	for content, want := range map[string]string{
		"":                                       "empty",
		"GPU0 X PIX\n":                           "not a report",
		"<topology></topology>":                  "no PCI device",
		claimsMuch.String():                      "64 MiB",
		string(fakeTree{"a": "b"}.tar()):         "no PCI function",
		string(gzipped(make([]byte, MaxSize+1))): "64 MiB",
		"<system>" + strings.Repeat("<pci>", 1000):            "nests",
		string(fakeTree{manifestName: `{"version":2}`}.tar()): "upgrade",
	} {
		if _, err := tryOpen(t, content); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	big := filepath.Join(t.TempDir(), "big")
	must(t, os.WriteFile(big, nil, 0o644))
	must(t, os.Truncate(big, MaxSize+1))
	if _, err := Open([]string{big}, Options{}); !errors.Is(err, ErrTooLarge) {
		t.Errorf("large file: %v", err)
	}
}

func saved(tb testing.TB, m *p2p.Machine) string {
	var archive strings.Builder
	must(tb, Save(&archive, m))
	return archive.String()
}

func TestSaveRoundTripsWithoutSecrets(t *testing.T) {
	tree := sysfsSample()
	tree.set(drive, "nvme/nvme3/serial", "secret-serial")
	tree.set(drive, "vpd", "secret-vpd")
	for _, content := range []string{verboseSample, treeSample, hexSample(4096), hwlocSample, ncclSample, string(tree.tar())} {
		m := parsed(t, content)
		archive := saved(t, m)
		same(t, "saved", parsed(t, archive), m)
		r, err := gzip.NewReader(strings.NewReader(archive))
		must(t, err)
		unpacked, err := io.ReadAll(r)
		must(t, err)
		if bytes.Contains(unpacked, []byte("secret")) || bytes.Contains(unpacked, []byte("5e-c2")) || !bytes.Contains(unpacked, []byte("sys/devices/")) {
			t.Errorf("saved %q", unpacked)
		}
	}

	tree.add(part{path: "pci0000:00/0000:00:05.0", class: 0x0200})
	tree.set(address("00:05.0"), "net/enx02005e102030/type", "1")
	if nic, _ := parsed(t, saved(t, parsed(t, string(tree.tar())))).Device(address("00:05.0")); nic.Kind != p2p.NIC || nic.Name != "" {
		t.Errorf("a name made of a MAC: %+v", nic)
	}
}

// Reports that users have saved must go on meaning what they meant.
func TestVersion1StaysReadable(t *testing.T) {
	m := parsed(t, string(fakeTree{manifestName: `{"version":1,
	"host":{"cpu":{"vendor":"AuthenticAMD","family":25},"kernel":"6.1","nodes":[{"id":2,"cpus":[8,9]}]},
	"devices":[
	{"address":"0000:01:00.0","root":"0000:01:00.0","numa":2,"port":"root","acs":{"known":true,"control":4}},
	{"address":"0000:03:00.0","parent":"0000:01:00.0","numa":2,"kind":"gpu","link":{"gt_per_s":16,"width":16}},
	{"address":"0000:04:00.0","parent":"0000:01:00.0","numa":2,"class":264,"iommu":"translating","max_payload":128,"link":{"gt_per_s":16,"width":16}}]}`}.tar()))
	p := m.Pair(gpu, drive)
	if p.Verdict != p2p.HostBridge || len(p.Redirecting) != 1 || len(p.Translated) != 1 || math.Abs(p.GBps-26.5) > 0.05 || !slices.Equal(m.CPUs(2), []int{8, 9}) {
		t.Errorf("got %+v", p)
	}
}
