package report

import (
	"regexp"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// lspci -m and -mm print for scripts: a function's names in quotes on one line or,
// with -v, as "Tag: value" on a line each.

var (
	quotedNames = regexp.MustCompile(`^"([^"]*)"\s+"((?:[^"\\]|\\.)*)"\s+"((?:[^"\\]|\\.)*)"`)
	// numbered matches "Name [10de]", "10de", and "Vendor 10de" for one that has no name.
	numbered = regexp.MustCompile(`^(?:(.*) \[([0-9a-f]{4})\]|(?:Vendor |Device )?([0-9a-f]{4}))$`)
	unescape = strings.NewReplacer(`\"`, `"`, `\\`, `\`)
)

// joinNames writes a vendor and a device as lspci does for people.
func joinNames(vendor, device string) string {
	v, d := numbered.FindStringSubmatch(vendor), numbered.FindStringSubmatch(device)
	switch {
	case v == nil || d == nil:
		return vendor + " " + device
	case v[1] == "" || v[1] == "Vendor":
		return v[2] + v[3] + ":" + d[2] + d[3]
	}
	return v[1] + " " + d[1] + " [" + v[2] + ":" + d[2] + d[3] + "]"
}

// quoted reads what follows the address on a line of lspci -mm.
func (p *lspciParser) quoted(names string) bool {
	m := quotedNames.FindStringSubmatch(names)
	if m != nil {
		p.identify(m[1], joinNames(unescape.Replace(m[2]), unescape.Replace(m[3])))
	}
	return m != nil
}

// tagged reports whether a line belongs to a record of lspci -vmm.
func (p *lspciParser) tagged(line string) bool {
	tag, value, _ := strings.Cut(line, ":")
	value = strings.TrimSpace(value)
	if tag == "Slot" || tag == "Device" { // -vm calls the slot a device too
		if address, err := p2p.ParseAddress(value); err == nil {
			p.begin(address)
			p.tags, p.awaited = map[string]string{}, "name"
			return true
		}
	}
	if p.tags == nil {
		return false
	}
	switch tag {
	case "Class", "Vendor":
		p.tags[tag] = value
	case "Device":
		p.identify(p.tags["Class"], joinNames(p.tags["Vendor"], value))
		p.awaited, p.closed = "", true
	case "Driver":
		p.found.Driver = clip(value)
	case "NUMANode":
		p.node(value)
	case "IOMMUGroup":
		p.found.IOMMU = p2p.IOMMUOn
	}
	return true
}
