package health

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/rdma"
)

const (
	unknown    = "unknown"
	active     = "active"
	roce       = "roce"
	infiniBand = "infiniband"
)

// ports reads the settings. It reads each file by itself, since procfs gives up a
// whole device for one that fails, as a port's rate may while it is down.
func (h *host) ports(class int) (ports []Port, err error) {
	devices := filepath.Join(h.sysfs, "class/infiniband")
	entries, err := os.ReadDir(devices)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if len(entries) == 0 {
		return nil, fmt.Errorf("%w: the kernel lists none in %s", rdma.ErrNoNIC, devices)
	}
	described, _ := h.verbs()
	for _, entry := range entries {
		numbers := numbered(devices, entry.Name(), "ports")
		if len(numbers) == 0 {
			numbers = []int{0}
		}
		for _, n := range numbers {
			p := Port{
				Device: entry.Name(), Number: n, dir: filepath.Join(devices, entry.Name(), "ports", strconv.Itoa(n)),
				GIDs: []rdma.GID{}, Links: []Link{}, Flows: []Flow{}, Counters: []Counter{},
			}
			p.readState()
			p.readTransport()
			p.readAddresses(described)
			if p.Transport == roce {
				h.trace(&p, class)
			}
			ports = append(ports, p)
		}
	}
	return ports, nil
}

// numbered lists in order the entries of a directory that are numbers.
func numbered(path ...string) (numbers []int) {
	for _, name := range list(path...) {
		if n, err := strconv.Atoi(name); err == nil {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers
}

// deviceDir is the place of the port's device in sysfs.
func (p *Port) deviceDir() string { return filepath.Dir(filepath.Dir(p.dir)) }

// word reads a file such as "4: ACTIVE".
func word(path ...string) string {
	_, name, _ := strings.Cut(text(path...), ": ")
	return cmp.Or(strings.ToLower(name), unknown)
}

func (p *Port) readState() {
	p.State, p.PhysicalState, p.GigabitsPerS = word(p.dir, "state"), word(p.dir, "phys_state"), nil
	// The kernel makes up a rate for a port that has no link.
	var rate float64
	if _, err := fmt.Sscanf(text(p.dir, "rate"), "%f Gb/sec", &rate); err == nil && p.State != "down" && rate > 0 && rate < 1e6 {
		p.GigabitsPerS = &rate
	}
}

func (p *Port) readTransport() {
	// An iWARP device is Ethernet too, but no channel adapter.
	switch layer, kind := text(p.dir, "link_layer"), word(p.deviceDir(), "node_type"); {
	case layer == "" || kind == unknown:
		p.Transport = unknown
	case layer == "Ethernet" && kind == "ca":
		p.Transport = roce
	case layer == "InfiniBand":
		p.Transport = infiniBand
		lid, _ := strconv.ParseUint(text(p.dir, "lid"), 0, 16)
		p.LID = uint16(lid)
	default:
		p.Transport = "other"
	}
}

// readAddresses takes what libibverbs has told. Without it there is no MTU, and
// the GIDs take a file each, used or not, of which there may be a thousand.
func (p *Port) readAddresses(devices []rdma.Device) {
	for _, d := range devices {
		for _, port := range d.Ports {
			if d.Name == p.Device && port.Number == p.Number {
				p.MTU = &port.MTU
				for _, g := range port.GIDs {
					if p.inUse(g.Address) {
						p.GIDs = append(p.GIDs, rdma.GID{Index: g.Index, Address: g.Address, RoCEv2: g.RoCEv2, Interface: g.Interface})
					}
				}
				return
			}
		}
	}
	for _, index := range numbered(p.dir, "gids") {
		name := strconv.Itoa(index)
		if address, err := netip.ParseAddr(text(p.dir, "gids", name)); err == nil && p.inUse(address) {
			p.GIDs = append(p.GIDs, rdma.GID{
				Index: index, Address: address.Unmap(),
				RoCEv2: text(p.dir, "gid_attrs/types", name) == "RoCE v2", Interface: text(p.dir, "gid_attrs/ndevs", name),
			})
		}
	}
}

// inUse tells a GID from an empty entry, which is zero, apart from the subnet's prefix on InfiniBand.
func (p *Port) inUse(gid netip.Addr) bool {
	bytes := gid.As16()
	return !gid.IsUnspecified() && (p.Transport != infiniBand || [8]byte(bytes[8:]) != [8]byte{})
}

// interfaces names those that connections would use: the ones with a RoCE v2
// address that can be routed or, failing that, with any, or else the port's own.
func (p *Port) interfaces() (names []string) {
	for _, routed := range []bool{true, false} {
		for _, g := range p.GIDs {
			if g.Interface != "" && !slices.Contains(names, g.Interface) && (!routed || g.RoCEv2 && !g.Address.IsLinkLocalUnicast()) {
				names = append(names, g.Interface)
			}
		}
		if len(names) > 0 {
			return names
		}
	}
	if parent := text(p.deviceDir(), "parent"); parent != "" { // Soft-RoCE
		return []string{parent}
	}
	for _, name := range list(p.deviceDir(), "device/net") {
		if index := number(p.deviceDir(), "device/net", name, "dev_port"); index != nil && *index+1 == p.Number {
			return []string{name}
		}
	}
	return nil
}

// driver names the kernel's driver of the port's PCI function, such as "ice", or Soft-RoCE's.
func (p *Port) driver() string {
	if exists(p.deviceDir(), "parent") {
		return "rxe"
	}
	target, _ := os.Readlink(filepath.Join(p.deviceDir(), "device/driver"))
	return filepath.Base(target)
}
