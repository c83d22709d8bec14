// Package health tells what the machine's RoCE and InfiniBand ports are doing:
// their settings, whether those make RoCE lossless, and their counters' rates.
// It needs no privilege, changes nothing and sends nothing, so it sees only this
// end of each link.
//
// What could not be read is nil or "unknown", never zero or off. Structs in this
// package may gain fields, and their sets of values may grow. Their texts may
// hold names from outside: escape them for display.
package health

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/peerlane/peerlane/rdma"
)

// Options say what to read.
type Options struct {
	// Devices names RDMA devices, or network interfaces that they work through. The default is all.
	Devices []string
	// Interval is the time between two readings of the counters. It is stretched to
	// outlast the kernel's cache of them. If it is zero, only the settings are read.
	Interval time.Duration
	// TrafficClass is that of the connections to judge, from 0 to 255.
	TrafficClass int

	_ struct{}
}

// A Port is one port of an RDMA device.
type Port struct {
	Device string `json:"device"`
	// Number counts from 1. It is 0 if the device's ports could not be listed.
	Number  int     `json:"port"`
	Verdict Verdict `json:"verdict"`
	// Reasons are sentences, the verdict's cause first.
	Reasons []string `json:"reasons"`
	// Lossless tells whether this end's flow control covers peerlane's connections.
	Lossless *bool `json:"lossless"`

	// Transport is "roce", "infiniband", "other" or "unknown".
	Transport string `json:"transport"`
	// State and PhysicalState are the kernel's words in lower case, such as "active" and "linkup".
	State         string   `json:"state"`
	PhysicalState string   `json:"physical_state"`
	GigabitsPerS  *float64 `json:"gigabits_per_second"`
	// MTU is the payload of a packet, which only libibverbs tells.
	MTU  *int       `json:"mtu"`
	LID  uint16     `json:"lid,omitempty"`
	GIDs []rdma.GID `json:"gids"`
	// Links and Flows are empty except on RoCE.
	Links []Link `json:"links"`
	Flows []Flow `json:"flows"`

	// Seconds is the time that passed between the readings of Counters.
	Seconds  float64   `json:"seconds"`
	Counters []Counter `json:"counters"`

	// dir is its place in sysfs.
	dir string
}

// Read returns the ports in order. It fails if a name is no device's or, with
// [rdma.ErrNoNIC], if there is none. A port that cannot be read is [Unknown].
func Read(ctx context.Context, options Options) ([]Port, error) { return live().read(ctx, options) }

func (h *host) read(ctx context.Context, o Options) ([]Port, error) {
	if o.TrafficClass < 0 || o.TrafficClass > 255 {
		return nil, fmt.Errorf("the traffic class is %d, not between 0 and 255", o.TrafficClass)
	}
	if o.Interval < 0 {
		return nil, fmt.Errorf("the interval %v is negative", o.Interval)
	}
	ports, err := h.ports(o.TrafficClass)
	if err == nil && len(o.Devices) > 0 {
		ports, err = choose(ports, o.Devices)
	}
	if err == nil && o.Interval > 0 {
		err = h.watch(ctx, ports, o.Interval)
	}
	if err != nil {
		return nil, err
	}
	for i := range ports {
		ports[i].judge()
	}
	return ports, nil
}

func choose(ports []Port, names []string) ([]Port, error) {
	for _, name := range names {
		if !slices.ContainsFunc(ports, func(p Port) bool { return p.goesBy(name) }) {
			var devices []string
			for _, p := range ports {
				devices = append(devices, p.Device)
			}
			return nil, fmt.Errorf("no RDMA device or interface of one is named %q; the devices are %s", name, strings.Join(slices.Compact(devices), ", "))
		}
	}
	return slices.DeleteFunc(ports, func(p Port) bool { return !slices.ContainsFunc(names, p.goesBy) }), nil
}

func (p *Port) goesBy(name string) bool {
	return name == p.Device || slices.ContainsFunc(p.Flows, func(f Flow) bool { return f.Interface == name || f.Link == name })
}
