package p2p

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
)

// An Address names one PCI function. Domains have up to 32 bits: Intel VMD
// numbers its own from 0x10000.
type Address struct {
	Domain                uint32
	Bus, Device, Function uint8
}

// ParseAddress reads "0000:17:00.0", NVML's "00000000:17:00.0", or "17:00.0",
// which lies in domain 0.
func ParseAddress(s string) (Address, error) {
	fields := strings.Split(s, ":")
	if len(fields) == 2 {
		fields = []string{"0", fields[0], fields[1]}
	}
	if len(fields) == 3 {
		slot, fn, _ := strings.Cut(fields[2], ".")
		domain, err1 := strconv.ParseUint(fields[0], 16, 32)
		bus, err2 := strconv.ParseUint(fields[1], 16, 8)
		device, err3 := strconv.ParseUint(slot, 16, 5)
		function, err4 := strconv.ParseUint(fn, 16, 3)
		if cmp.Or(err1, err2, err3, err4) == nil {
			return Address{uint32(domain), uint8(bus), uint8(device), uint8(function)}, nil
		}
	}
	return Address{}, fmt.Errorf("%q is not a PCI address such as 0000:17:00.0", s)
}

// namedDomains and those above it are no real machine's. The next bit tells NICs
// from GPUs, and the low 16 hold a number.
const namedDomains, namedNICs = 0xfffe0000, 0xffff0000

// NamedAddress stands in for the address of a GPU or NIC that a report knows only
// by its number.
func NamedAddress(kind Kind, number uint16) Address {
	if kind == NIC {
		return Address{Domain: namedNICs | uint32(number)}
	}
	return Address{Domain: namedDomains | uint32(number)}
}

// Named reports whether the address is a stand-in, which prints as "GPU0" or "NIC0".
func (a Address) Named() bool { return a.Domain >= namedDomains && a == Address{Domain: a.Domain} }

// String returns the address as sysfs spells it: "0000:17:00.0".
func (a Address) String() string { return string(a.text()) }

// text avoids fmt because a large machine's pairs print addresses by the million.
func (a Address) text() []byte {
	if a.Named() {
		label := "GPU"
		if a.Domain >= namedNICs {
			label = "NIC"
		}
		return strconv.AppendUint([]byte(label), uint64(uint16(a.Domain)), 10)
	}
	const digits = "0123456789abcdef"
	text := make([]byte, 0, 16)
	for shift := 28; shift >= 0; shift -= 4 {
		if shift < 16 || a.Domain>>shift != 0 {
			text = append(text, digits[a.Domain>>shift&15])
		}
	}
	return append(text, ':', digits[a.Bus>>4], digits[a.Bus&15], ':', digits[a.Device>>4], digits[a.Device&15], '.', digits[a.Function&15])
}

// Compare orders addresses by domain, bus, device and function.
func (a Address) Compare(b Address) int {
	return cmp.Compare(a.number(), b.number())
}

func (a Address) number() uint64 {
	return uint64(a.Domain)<<24 | uint64(a.Bus)<<16 | uint64(a.Device)<<8 | uint64(a.Function)
}

// MarshalText implements encoding.TextMarshaler.
func (a Address) MarshalText() ([]byte, error) { return a.text(), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *Address) UnmarshalText(text []byte) (err error) {
	if label, digits := string(text[:min(len(text), 3)]), text[min(len(text), 3):]; label == "GPU" || label == "NIC" {
		number, err := strconv.ParseUint(string(digits), 10, 16)
		*a = NamedAddress(Kind(strings.ToLower(label)), uint16(number))
		return err
	}
	*a, err = ParseAddress(string(text))
	return err
}
