package roce

import (
	"net/netip"

	"github.com/gopacket/gopacket/layers"

	"github.com/peerlane/peerlane/rdma/roce/internal/capture"
)

const (
	etherIPv4    = 0x0800
	etherIPv6    = 0x86dd
	etherVLAN    = 0x8100
	etherQinQ    = 0x88a8
	etherOldQinQ = 0x9100
	etherControl = 0x8808

	protocolUDP = 17
	maxVLANs    = 4
)

// frameKind is what a frame turns out to hold.
type frameKind int

const (
	otherFrame frameKind = iota
	packetFrame
	pauseFrame
	// unreadableFrame ends before its base header does, and may be RoCE.
	unreadableFrame
	// foreignFrame has a link type that is not understood.
	foreignFrame
)

// parser takes frames apart, into storage that it uses again.
type parser struct {
	packet Packet
	pause  Pause
	headers
	// place tells the interfaces of a capture apart.
	place uint64
}

// parse fills in the packet or the pause. gopacket's layers would reject frames that were cut short.
func (p *parser) parse(f *capture.Frame) frameKind {
	b := f.Data
	p.place = uint64(f.Interface)
	var etherType uint16
	var sender []byte
	switch f.Link {
	case layers.LinkTypeEthernet:
		if len(b) < 14 {
			return unreadableFrame
		}
		etherType, sender, b = be.Uint16(b[12:]), b[6:12], b[14:]
	case layers.LinkTypeLinuxSLL:
		if len(b) < 16 {
			return unreadableFrame
		}
		etherType, sender, b = be.Uint16(b[14:]), b[6:12], b[16:]
	case layers.LinkTypeLinuxSLL2:
		if len(b) < 20 {
			return unreadableFrame
		}
		p.place |= uint64(be.Uint32(b[4:])) << 32
		etherType, sender, b = be.Uint16(b), b[12:18], b[20:]
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6:
		if etherType = etherIPv4; len(b) > 0 && b[0]>>4 == 6 {
			etherType = etherIPv6
		}
	default:
		return foreignFrame
	}

	vlans := p.vlans[:0]
	for len(vlans) < maxVLANs && (etherType == etherVLAN || etherType == etherQinQ || etherType == etherOldQinQ) {
		if len(b) < 4 {
			return unreadableFrame
		}
		vlans = append(vlans, VLAN{ID: be.Uint16(b) & 0xfff, Priority: b[0] >> 5})
		etherType, b = be.Uint16(b[2:]), b[4:]
	}
	switch etherType {
	case etherControl:
		return p.pause.parse(sender, b)
	case etherIPv4, etherIPv6:
		p.packet = Packet{VLANs: vlans}
		return p.parseIP(b, etherType, f.Length-len(f.Data))
	}
	return otherFrame
}

// parseIP goes by the IP header's length, and so leaves out padding and a frame check sequence.
func (p *parser) parseIP(b []byte, etherType uint16, uncaptured int) frameKind {
	packet := &p.packet
	var header, length int
	var class uint8
	switch {
	case len(b) < 20 || etherType == etherIPv6 && len(b) < 40:
		return unreadableFrame
	case etherType == etherIPv4:
		header, length, class = int(b[0]&15)*4, int(be.Uint16(b[2:])), b[1]
		if fragment := be.Uint16(b[6:])&0x3fff != 0; b[0]>>4 != 4 || header < 20 || b[9] != protocolUDP || fragment {
			return otherFrame
		}
		packet.Source, packet.Destination = netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:]))
	default:
		header, length, class = 40, 40+int(be.Uint16(b[4:])), uint8(be.Uint16(b)>>4)
		if b[0]>>4 != 6 || b[6] != protocolUDP {
			return otherFrame
		}
		packet.Source, packet.Destination = netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
	}
	if len(b) >= header+4 && be.Uint16(b[header+2:]) != udpPort {
		return otherFrame
	}
	transport := header + udpBytes
	if len(b) < transport+bthBytes || length < transport+bthBytes+icrcBytes {
		return unreadableFrame
	}

	packet.DSCP, packet.ECN, packet.SourcePort = class>>2, class&3, be.Uint16(b[header:])
	packet.parseTransport(&p.headers, b[transport:], length-transport)
	if int(be.Uint16(b[header+4:])) != length-header {
		packet.Malformed = "the UDP and IP lengths differ"
	}
	if end := length - icrcBytes; len(b) >= length {
		p.icrc, packet.ICRC = be.Uint32(b[end:]), &p.icrc
		packet.ICRCOK = le.Uint32(b[end:]) == p.masked.sum(b[:end], header)
	} else if len(b)+uncaptured < length {
		packet.Malformed = "shorter than its IP header says"
	}
	return packetFrame
}
