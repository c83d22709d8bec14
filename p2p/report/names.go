package report

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// Without -n, lspci prints names in place of numbers. These tables turn back
// the few that the rules need, so that a report means the same on every machine
// that reads it, whatever that machine's pci.ids.

var classNames = map[string]uint16{
	"Non-Volatile memory controller": 0x0108,
	"RAID bus controller":            0x0104,
	"Ethernet controller":            0x0200,
	"Infiniband controller":          0x0207,
	"Fabric controller":              0x0208,
	"VGA compatible controller":      0x0300,
	"3D controller":                  0x0302,
	"Display controller":             0x0380,
	"Host bridge":                    0x0600,
	"PCI bridge":                     0x0604,
	"Bridge":                         0x0680,
	"InfiniBand":                     0x0c06,
	"Processing accelerators":        0x1200,
}

const vendorIntel, vendorNVIDIA = 0x8086, 0x10de

type named struct {
	text string
	id   uint16
}

// vendorNames are matched in order against the start of a name.
var vendorNames = []named{
	{"Intel Corporation", 0x8086},
	{"NVIDIA Corporation", 0x10de},
	{"Advanced Micro Devices, Inc. [AMD/ATI]", 0x1002},
	{"Advanced Micro Devices, Inc. [AMD]", 0x1022},
	{"Broadcom / LSI", 0x1000},
	{"LSI Logic / Symbios Logic", 0x1000},
	{"Mellanox Technologies", 0x15b3},
	{"Texas Instruments", 0x104c},
	{"Amazon.com, Inc.", 0x1d0f},
	{"Google, Inc.", 0x1ae0},
	{"Microsoft Corporation", 0x1414},
	{"Red Hat, Inc. QEMU", 0x1b36},
	{"VMware", 0x15ad},
	{"XenSource, Inc.", 0x5853},
	{"Zhaoxin", 0x1d17},
}

// productNames are matched against the start of what follows the vendor.
var productNames = map[uint16][]named{
	0x8086: {
		{"Ice Lake Memory Map/VT-d", 0x09a2},
		{"Xeon 6900 6700 6500 Series with P-Cores Processors VT-d", 0x09a2}, // since 2026
		{"Sky Lake-E DMI3 Registers", 0x2020},
		{"Sky Lake-E PCI Express Root Port A", 0x2030},
		{"Sky Lake-E PCI Express Root Port B", 0x2031},
		{"Sky Lake-E PCI Express Root Port C", 0x2032},
		{"Sky Lake-E PCI Express Root Port D", 0x2033},
		{"Xeon E7 v3/Xeon E5 v3/Core i7 DMI2", 0x2f00},
		{"Xeon E7 v3/Xeon E5 v3/Core i7 PCI Express Root Port 0", 0x2f01},
		{"Xeon E5/Core i7 DMI2 in PCI Express Mode", 0x3c01},
		{"Xeon E5/Core i7 DMI2", 0x3c00},
		{"440FX - 82441FX PMC", 0x1237},
		{"440BX/ZX/DX - 82443BX/ZX/DX Host bridge (AGP disabled)", 0x7192},
		{"82371AB/EB/MB PIIX4 ACPI", 0x7113},
		{"82G33/G31/P35/P31 Express DRAM Controller", 0x29c0},
	},
	0x1022: {
		{"Family 17h (Models 00h-0fh) Root Complex", 0x1450},
		{"Starship/Matisse Root Complex", 0x1480},
		{"Genoa/Bergamo Root Complex", 0x14a4},
		{"Family 17h-19h PCIe Root Complex", 0x14b5},
		{"Raphael/Granite Ridge Root Complex", 0x14d8},
		{"Phoenix Root Complex", 0x14e8},
		{"Strix Root Complex", 0x1507},
		{"Strix/Strix Halo Root Complex", 0x1507},
		{"Krackan Root Complex", 0x1122},
		{"Turin Root Complex", 0x153a},
		{"Raven/Raven2 Root Complex", 0x15d0},
		{"Renoir Root Complex", 0x1630},
		{"Renoir/Cezanne Root Complex", 0x1630},
		{"VanGogh Root Complex", 0x1645},
	},
	0x1002: {{"ES1000", 0x515e}},
	0x1000: {{"PEX880xx PCIe Gen 4 Switch", 0xc010}, {"PEX88048 ", 0xc010}, {"PEX890xx PCIe Gen 5 Switch", 0xc030}},
	0x104c: {{"XIO3130 PCI Express Switch (Upstream)", 0x8232}, {"XIO3130 PCI Express Switch (Downstream)", 0x8233}},
}

// maxName is more than any name in pci.ids needs.
const maxName = 256

var (
	bothIDs  = regexp.MustCompile(`(?:^|\[|^Device )([0-9a-f]{4}):([0-9a-f]{4})\]?$`)
	deviceID = regexp.MustCompile(`\bDevice ([0-9a-f]{4})$`)
)

// parseName reads a device as lspci names it: "NVIDIA Corporation Device 2330",
// with -nn "NVIDIA Corporation GH100 [10de:2330]", or with -n "10de:2330".
func parseName(name string) (model string, vendor, id uint16) {
	name, _, _ = strings.Cut(name, " (prog-if ")
	name, _, _ = strings.Cut(name, " (rev ")
	name = strings.TrimSpace(name)
	if m := bothIDs.FindStringSubmatch(name[max(0, len(name)-24):]); m != nil {
		model = strings.TrimSpace(strings.TrimSuffix(name, m[0]))
		if model == "Device" {
			model = ""
		} else if strings.HasSuffix(model, " Device") {
			model += " " + m[2]
		}
		return clip(model), hex16(m[1]), hex16(m[2])
	}
	for _, v := range vendorNames {
		product, ok := strings.CutPrefix(name, v.text)
		if !ok {
			continue
		}
		if m := deviceID.FindStringSubmatch(clip(product)); m != nil {
			id = hex16(m[1])
		}
		for _, p := range productNames[v.id] {
			if id == 0 && strings.HasPrefix(strings.TrimSpace(product), p.text) {
				id = p.id
			}
		}
		return clip(name), v.id, id
	}
	return clip(name), 0, 0
}

func clip(name string) string {
	return strings.ToValidUTF8(name[:min(len(name), maxName)], "")
}

// parseClass reads "PCI bridge", "PCI bridge [0604]", "Class 0604" or "0604".
func parseClass(name string) uint16 {
	const unlistedClass = 0xff00
	code := strings.TrimSuffix(name, "]")
	if len(code) >= 4 {
		if class := hex16(code[len(code)-4:]); class != 0 {
			return class
		}
	}
	return cmp.Or(classNames[name], unlistedClass)
}

func hex16(s string) uint16 {
	n, err := strconv.ParseUint(strings.TrimPrefix(s, "0x"), 16, 16)
	if err != nil {
		return 0
	}
	return uint16(n)
}

func hex4(n uint16) string { return fmt.Sprintf("%04x", n) }

var (
	notAPeer  = regexp.MustCompile(`Audio|USB|UCSI|NVSwitch|RAID|Volume Management|Wi-?Fi|Wireless|Management Interface|Dummy|ES1000|nForce|\bMCP\d|\bS[BR]\w*[0-9]x?0|\bRD\d`)
	driveName = regexp.MustCompile(`NVMe|NVM Express|\bSSD\b|^(Micron|KIOXIA|Samsung|SK hynix|Sandisk|Phison|Solidigm|Kingston)`)
	nicName   = regexp.MustCompile(`(?i)Ethernet|InfiniBand|ConnectX|BlueField|Network (Connection|Adapter|Device)|Elastic Fabric|Slingshot|Omni-Path|^Mellanox`)
)

// guessKind tells a kind from the name, which is all that lspci -tv gives.
func (f *function) guessKind() {
	nvSwitch := f.Vendor == 0x10de && (f.ID == 0x1ac2 || f.ID == 0x1af1 || f.ID == 0x22a3)
	switch {
	case f.Class != 0, nvSwitch, notAPeer.MatchString(f.Model):
	case nicName.MatchString(f.Model):
		f.guessed = p2p.NIC
	case driveName.MatchString(f.Model):
		f.guessed = p2p.NVMe
	case (f.Vendor == 0x10de || f.Vendor == 0x1002) && f.Address.Function == 0:
		f.guessed = p2p.GPU
	}
}
