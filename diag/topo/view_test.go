package topo

import (
	"bytes"
	"cmp"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/p2p/report"
)

// sample has two GPUs and two drives under a switch. ACS redirects one drive,
// and nothing is known of the other's link.
func sample(gpuModel string) *View {
	root, up := p2p.Address{Device: 1}, p2p.Address{Bus: 1}
	clear, x16 := p2p.ACS{Known: true}, p2p.Link{GTps: 16, Width: 16}
	nvLink := []p2p.FabricLink{{Type: p2p.NVLink, Count: 12}}
	devices := []p2p.Device{
		{Class: 0x0600, Vendor: 0x8086, ID: 0x6f00, Root: &p2p.Address{}},
		{Address: root, Root: &p2p.Address{}, Port: p2p.RootPort, ACS: p2p.ACS{Known: true, Control: 4}},
		{Address: up, Parent: &root, Port: p2p.UpstreamPort, ACS: clear, Link: x16},
	}
	for i, d := range []p2p.Device{
		{Kind: p2p.GPU, Model: gpuModel, Link: p2p.Link{GTps: 2.5, Width: 16}, MaxLink: x16, Fabric: nvLink},
		{Kind: p2p.GPU, Link: x16, Fabric: nvLink},
		{Kind: p2p.NVMe, Link: p2p.Link{GTps: 16, Width: 2}, MaxLink: p2p.Link{GTps: 16, Width: 4}},
		{Kind: p2p.NVMe},
	} {
		port := p2p.Device{Address: p2p.Address{Bus: 2, Device: uint8(i)}, Parent: &up, Port: p2p.DownstreamPort, ACS: clear}
		if i == 2 {
			port.ACS.Control = p2p.ACSRequestRedirect
		}
		d.Address, d.Parent, d.ACS = p2p.Address{Bus: uint8(3 + i)}, &port.Address, clear
		devices = append(devices, port, d)
	}
	return New(p2p.NewMachine(p2p.Host{}, devices))
}

func wantLines(t *testing.T, text string, lines ...string) {
	t.Helper()
	squeezed := strings.Join(strings.Fields(text), " ")
	for _, line := range lines {
		if !strings.Contains(squeezed, line) {
			t.Errorf("no %q in\n%s", line, text)
		}
	}
}

func TestText(t *testing.T) {
	v := sample("Example")
	wantLines(t, v.Tree(),
		"└─ switch 0000:01:00.0 Gen4 x16 ├─ GPU0 0000:03:00.0 Gen1 x16 Example [possibly idle; NVLink x12 to switches]",
		"SSD0 0000:05:00.0 Gen4 x2 [ACS redirects at 0000:02:02.0; link can do Gen4 x4]",
		"GPU0 SSD1 PIX switch unknown",
		"5 pairs with a GPU: 3 switch, 2 unsupported.",
		"The report shows no IOMMU; one that translates would send the traffic through the host bridge. (3 pairs)",
		"The host bridge (8086:6f00) is not known to forward peer-to-peer traffic. (2 pairs)")
	wantLines(t, v.Matrix(), "GPU0 X NV12 0 0000:03:00.0", "SSD0 PIX! PIX! 0", "SSD1 PIX PIX 0")
	wantLines(t, v.Pairs(), "SSD0 0000:05:00.0 PIX unsupported 3.6 Gen4 x2 at SSD0 ACS on 0000:02:02.0")
}

func TestJSONNeverSaysZeroForUnknown(t *testing.T) {
	compact := func(v *View) string {
		var written, text bytes.Buffer
		if err := cmp.Or(v.WriteJSON(&written), json.Compact(&text, written.Bytes())); err != nil {
			t.Fatal(err)
		}
		return text.String()
	}
	wantLines(t, compact(New(p2p.NewMachine(p2p.Host{}, nil))), `"devices":[]`, `"pairs":[]`)
	text := compact(sample(""))
	wantLines(t, text, `"kernel":null`, `"link":{"gt_per_s":null,"width":null}`, `"iommu":"unknown"`, `"best_drives":["0000:06:00.0"],"best_nics":[]`,
		`{"a":"0000:03:00.0","b":"0000:06:00.0","distance":"PIX","verdict":"switch","at_worst":false,"unlisted":false,"gb_per_s":null,"slowest_link":null,"acs_redirecting":[],"acs_unknown":[],"reasons":["The report shows no IOMMU;`)
	if n := strings.Count(text, `"verdict"`); n != 5 {
		t.Errorf("%d pairs", n)
	}
}

func TestNamesStayText(t *testing.T) {
	v := sample("<b>&\"x\"\x1b[2J\t\n\xff\u202e")
	const shown = `<b>&"x"\x1b[2J\t\n\xff\u202e`
	wantLines(t, v.Tree(), shown)
	wantLines(t, v.Matrix(), shown)
	var picture struct {
		Text []string `xml:"text"`
	}
	if err := xml.Unmarshal([]byte(v.SVG()), &picture); err != nil {
		t.Fatal(err)
	}
	wantLines(t, strings.Join(picture.Text, "\n"), shown, "ACS redirects at 0000:02:02.0")
}

// heapWatcher notes the largest live heap at every so many writes.
type heapWatcher struct {
	writes, size int
	most         uint64
}

func (h *heapWatcher) Write(p []byte) (int, error) {
	if h.writes%64 == 0 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		h.most = max(h.most, stats.HeapAlloc)
	}
	h.writes, h.size = h.writes+1, h.size+len(p)
	return len(p), nil
}

func TestNoPairIsKept(t *testing.T) {
	var devices []p2p.Device
	for i := range uint32(300) {
		devices = append(devices, p2p.Device{Address: p2p.Address{Domain: i, Bus: 1}, Kind: p2p.GPU})
	}
	var before heapWatcher
	before.Write(nil)
	v := New(p2p.NewMachine(p2p.Host{}, devices))
	for form, write := range map[string]func(io.Writer) error{"pairs": v.WritePairs, "svg": v.WriteSVG, "json": v.WriteJSON} {
		var out heapWatcher
		if err := write(&out); err != nil || out.size < 8<<20 || out.most > before.most+4<<20 {
			t.Errorf("%s: %v; wrote %d bytes, and the heap went from %d to %d", form, err, out.size, before.most, out.most)
		}
	}
}

// benchmark times all that topo --from does, for the tree and for JSON.
func benchmark(b *testing.B, name string) {
	for form, render := range map[string]func(*View) error{
		"tree": func(v *View) error { _, err := io.WriteString(io.Discard, v.Tree()); return err },
		"json": func(v *View) error { return v.WriteJSON(io.Discard) },
	} {
		b.Run(form, func(b *testing.B) {
			for b.Loop() {
				m, err := report.Open([]string{name}, report.Options{})
				if err == nil {
					err = render(New(m))
				}
				if err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// The target is 100 ms.
func BenchmarkEightGPUServer(b *testing.B) {
	const name = "../../../shared/machines/lspci-vvv-dell-8xh100.txt"
	if _, err := os.Stat(name); err != nil {
		b.Skip(err)
	}
	benchmark(b, name)
}

// The target is 1 s. Each of 16 switches has a GPU and 245 NIC functions, which
// makes 62,840 pairs.
func BenchmarkFourThousandFunctions(b *testing.B) {
	var text strings.Builder
	add := func(a p2p.Address, name, port string, secondary, subordinate int) {
		fmt.Fprintf(&text, "%s %s\n\tNUMA node: %d\n", a, name, a.Domain%2)
		if secondary > 0 {
			fmt.Fprintf(&text, "\tBus: primary=%02x, secondary=%02x, subordinate=%02x\n", a.Bus, secondary, subordinate)
		}
		text.WriteString(strings.Repeat("\tControl: I/O- Mem+ BusMaster+ SpecCycle- MemWINV- VGASnoop-\n", 40))
		fmt.Fprintf(&text, "\tCapabilities: [40] Express (v2) %s\n\t\tLnkSta:\tSpeed 32GT/s, Width x16\n\n", port)
	}
	const bridge = "PCI bridge: Intel Corporation Device 2030"
	for domain := range uint32(16) {
		add(p2p.Address{Domain: domain}, bridge, "Root Port", 1, 4)
		add(p2p.Address{Domain: domain, Bus: 1}, bridge, "Upstream Port", 2, 4)
		add(p2p.Address{Domain: domain, Bus: 2}, bridge, "Downstream Port", 3, 3)
		add(p2p.Address{Domain: domain, Bus: 2, Device: 1}, bridge, "Downstream Port", 4, 4)
		add(p2p.Address{Domain: domain, Bus: 3}, "3D controller: NVIDIA Corporation Device 2330", "Endpoint", 0, 0)
		for i := range uint8(245) {
			add(p2p.Address{Domain: domain, Bus: 4, Device: i / 8, Function: i % 8}, "Ethernet controller: Mellanox Technologies Device 101e", "Endpoint", 0, 0)
		}
	}
	name := filepath.Join(b.TempDir(), "report")
	if err := os.WriteFile(name, []byte(text.String()), 0o644); err != nil {
		b.Fatal(err)
	}
	benchmark(b, name)
}
