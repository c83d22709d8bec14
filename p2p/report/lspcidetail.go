package report

import (
	"encoding/hex"
	"regexp"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

var (
	busNumbers = regexp.MustCompile(`secondary=([0-9a-f]{2}), +subordinate=([0-9a-f]{2})`)
	linkState  = regexp.MustCompile(`Speed +([0-9.]+GT/s|\w+)[^,]*, +Width +x(\d+)`)
	region     = regexp.MustCompile(`^(?:\[\w+\] +)*Memory at +(\S+) +\((\S+?),(?:.*\[size=(\d+[KMGT]?)\])?`)
)

var portNames = map[string]p2p.Port{
	"Root Port":                       p2p.RootPort,
	"Upstream Port":                   p2p.UpstreamPort,
	"Downstream Port":                 p2p.DownstreamPort,
	"PCI-Express to PCI/PCI-X Bridge": p2p.LegacyBridge,
}

// detail reads a line within a record. Whole is false for a last line with no end.
func (p *lspciParser) detail(line string, whole bool) {
	key, value, _ := strings.Cut(line, ":")
	if strings.HasPrefix(line, "```") || strings.HasSuffix(line, "$") || strings.HasSuffix(line, "#") {
		p.closed = true
		return
	}
	p.last, p.closed = line, false
	if value = strings.TrimSpace(value); key == p.awaited {
		p.awaited = ""
	}
	if len(key) <= 3 && p.hexRow(key, value) {
		return
	}
	switch key {
	case "Status":
		if strings.HasPrefix(value, "Cap-") {
			p.listed = true
		} else if strings.HasPrefix(value, "Cap+") {
			p.awaited = "Capabilities"
		}
	case "Subsystem":
		_, p.found.SubVendor, p.found.SubID = parseName(value)
	case "NUMA node":
		p.node(value)
	case "IOMMU group":
		p.found.IOMMU = p2p.IOMMUOn
	case "Bus":
		if m := busNumbers.FindStringSubmatch(value); m != nil {
			p.f.secondary, p.f.subordinate = uint8(hex16(m[1])), uint8(hex16(m[2]))
		}
	case "Capabilities":
		p.startCapability(value)
	case "LnkCap", "LnkSta":
		// "x1" at the very end may be the stump of "x16".
		if m := linkState.FindStringSubmatch(value); m != nil && (whole || !strings.HasSuffix(value, "x1")) {
			if key == "LnkCap" {
				p.found.MaxLink, p.awaited = parseLink(m[1], m[2]), "LnkSta"
			} else {
				p.found.Link, p.showsLinks = parseLink(m[1], m[2]), true
			}
		}
	case "ACSCap":
		p.awaited = "ACSCtl"
	case "ACSCtl":
		p.acs(value)
	case "Kernel driver in use":
		p.found.Driver, p.closed, p.awaited = clip(value), true, ""
	case "Kernel modules":
		p.closed = true
	default:
		p.unkeyed(key, value)
	}
	if key == "Flags" { // -v puts these on one line
		if _, node, ok := strings.Cut(value, "NUMA node "); ok {
			node, _, _ = strings.Cut(node, ",")
			p.node(node)
		}
		if strings.Contains(value, "IOMMU group") {
			p.found.IOMMU = p2p.IOMMUOn
		}
	}
}

func (p *lspciParser) node(number string) {
	if node, err := strconv.Atoi(number); err == nil {
		p.found.NUMA = max(node, p2p.NoNode)
	}
}

// unkeyed reads the lines whose first word is not a fixed label.
func (p *lspciParser) unkeyed(key, value string) {
	word, rest, _ := strings.Cut(key, " ")
	switch word {
	case "MaxPayload":
		size, _, _ := strings.Cut(rest, " bytes")
		if n, _ := strconv.Atoi(size); n >= 128 && n <= 4096 {
			p.found.MaxPayload = n
		}
	case "TrErr-", "TrErr+":
		p.f.linkUp = strings.Contains(rest, "DLActive+")
	case "Region":
		if index, err := strconv.Atoi(rest); err == nil {
			p.region(index, value)
		}
	case "Memory", "[virtual]":
		if region.MatchString(key) {
			p.region(p.nextBAR, key)
			p.nextBAR = max(p.nextBAR, p.upperHalf) + 1
		}
	case "I/O":
		if strings.HasPrefix(rest, "ports") {
			p.nextBAR++
		}
	case "BAR":
		now, supported, _ := strings.Cut(strings.TrimPrefix(value, "current size: "), ", supported:")
		index, err := strconv.Atoi(rest)
		if sizes := strings.Fields(supported); err == nil && len(sizes) > 1 && !strings.Contains(p.capability, "Virtual") {
			p.f.addBAR(p2p.BAR{Index: index, Size: parseSize(now), MaxSize: parseSize(sizes[len(sizes)-1])})
		}
	}
}

// region reads "Memory at 38000000000 (64-bit, prefetchable) [size=32G]".
func (p *lspciParser) region(index int, text string) {
	m := region.FindStringSubmatch(text)
	// SR-IOV lists regions too, but those are its virtual functions'.
	if m == nil || p.capability != "" {
		return
	}
	// With no sysfs to ask, lspci takes the upper half of a 64-bit BAR for another.
	if index == p.upperHalf && index > 0 {
		return
	}
	if m[2] == "64-bit" {
		p.upperHalf = index + 1
	}
	address, _ := strconv.ParseUint(m[1], 16, 64)
	// "Ignored" is an address in the register that the kernel did not accept.
	p.f.addBAR(p2p.BAR{Index: index, Size: parseSize(m[3]), Address: address, Unassigned: m[1] == "<unassigned>" || m[1] == "<ignored>"})
}

// parseSize reads "128G" or "128GB".
func parseSize(s string) uint64 {
	s = strings.TrimSuffix(s, "B")
	digits := strings.TrimRight(s, "KMGT")
	n, err := strconv.ParseUint(digits, 10, 24)
	if err != nil {
		return 0
	}
	if digits != s {
		n <<= 10 * (1 + strings.IndexByte("KMGT", s[len(digits)]))
	}
	return n
}

func (p *lspciParser) startCapability(value string) {
	p.listed, p.capability, p.showsCapabilities = true, value, true
	place, name, _ := strings.Cut(value, "] ")
	offset, _, _ := strings.Cut(strings.TrimPrefix(place, "["), " ")
	p.showsExtended = p.showsExtended || hex16(offset) >= 0x100
	switch {
	case strings.HasPrefix(value, "<"):
		p.denied = true
		p.withheld()
	case strings.HasPrefix(name, "Access Control Services"):
		p.hasACS = true
	case strings.HasPrefix(name, "Subsystem: "):
		_, p.found.SubVendor, p.found.SubID = parseName(strings.TrimPrefix(name, "Subsystem: "))
	case strings.HasPrefix(name, "Express"):
		p.express, p.f.integrated = true, strings.Contains(name, "Root Complex")
		for text, port := range portNames {
			if strings.Contains(name, text) {
				p.found.Port = port
			}
		}
	}
}

func (p *lspciParser) acs(flags string) {
	p.hasACS, p.showsExtended, p.showsACS = true, true, true
	var acs p2p.ACS
	for bit, name := range []string{"SrcValid", "TransBlk", "ReqRedir", "CmpltRedir", "UpstreamFwd", "EgressCtrl", "DirectTrans"} {
		if strings.Contains(flags, name+"+") {
			acs.Control |= 1 << bit
		}
	}
	if acs.Known = acs.Redirects() || strings.Contains(flags, "EgressCtrl-"); acs.Known {
		p.found.ACS = acs
	} else {
		p.awaited = "ACSCtl"
	}
}

// hexRow takes the next 16 bytes of a dump.
func (p *lspciParser) hexRow(offset, row string) bool {
	at, err := strconv.ParseUint(offset, 16, 12)
	if err != nil {
		return false
	}
	if data, err := hex.DecodeString(strings.Join(strings.Fields(row), "")); err == nil && len(data) == 16 && int(at) == len(p.config) {
		p.config, p.identified = append(p.config, data...), true
	} else {
		p.awaited = "row"
	}
	return true
}
