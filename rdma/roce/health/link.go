package health

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
)

// A Link is a physical network interface under a port, with its settings.
type Link struct {
	Name string `json:"name"`
	MTU  *int   `json:"mtu"`
	// PFC lists the priorities that have flow control. It is empty if none has, and nil if that is unknown.
	PFC   []int  `json:"pfc"`
	Pause *Pause `json:"pause"`
	// Trust is the field that decides a packet's priority: "dscp", "pcp" (the VLAN tag's) or "unknown".
	Trust string `json:"trust"`
	// DSCP is the table that DSCP trust uses, in order.
	DSCP []Mapping `json:"dscp"`
	// ETS lists the traffic classes that have priorities.
	ETS []Class `json:"ets"`
	// DCBX says who decides these settings: "host", "firmware" or "unknown".
	DCBX string `json:"dcbx"`
	// Problem says why PFC is unknown.
	Problem string `json:"problem,omitempty"`

	apps []sys.App
}

// Pause is the flow control that stops a whole link.
type Pause struct {
	Receive bool `json:"receive"`
	Send    bool `json:"send"`
	// Negotiated means that the two above are only what the NIC asks of the switch.
	Negotiated bool `json:"negotiated"`

	_ struct{}
}

// A Mapping gives the packets with one DSCP a priority.
type Mapping struct {
	DSCP     int `json:"dscp"`
	Priority int `json:"priority"`

	_ struct{}
}

// A Class is one of a link's queues for sending.
type Class struct {
	Number     int   `json:"class"`
	Priorities []int `json:"priorities"`
	// Algorithm is "strict", "cbs", "ets", "vendor" or "unknown".
	Algorithm string `json:"algorithm"`
	// Percent is its share of the bandwidth, if the algorithm is "ets".
	Percent *int `json:"percent"`

	_ struct{}
}

// priorities is a set of the eight, with a bit for each.
type priorities uint8

func setOf(members ...int) (set priorities) {
	for _, priority := range members {
		set |= 1 << priority
	}
	return set
}

func (set priorities) members() []int {
	members := []int{}
	for priority := range 8 {
		if set&setOf(priority) != 0 {
			members = append(members, priority)
		}
	}
	return members
}

var algorithms = map[uint8]string{sys.TSAStrict: "strict", sys.TSAShaper: "cbs", sys.TSAETS: "ets", sys.TSAVendor: "vendor"}

func (h *host) link(name string) Link {
	l := Link{Name: name, MTU: number(h.sysfs, "class/net", name, "mtu"), Trust: unknown, DCBX: unknown}
	if pause, err := h.pause(name); err == nil {
		l.Pause = &Pause{Receive: pause.RxPause != 0, Send: pause.TxPause != 0, Negotiated: pause.Autoneg != 0}
	}
	dcb, err := h.dcb(name)
	switch {
	case errors.Is(err, unix.EOPNOTSUPP) && exists(h.sysfs, "class/net", name, "device/physfn"):
		l.Problem = "it is a virtual function, and only the physical one shows them"
	case errors.Is(err, unix.EOPNOTSUPP):
		l.Problem = "its driver shows no DCB"
	case errors.Is(err, unix.ENODEV):
		l.Problem = "it is not in this network namespace"
	case err != nil:
		l.Problem = err.Error()
	case dcb.PFC == nil:
		l.Problem = "its driver shows no IEEE PFC"
	default:
		l.PFC = priorities(dcb.PFC.PfcEn).members()
	}
	if err != nil {
		return l
	}

	l.apps, l.DSCP = dcb.Apps, []Mapping{}
	for _, app := range dcb.Apps {
		if app.Selector == sys.AppDSCP && app.Protocol < 64 && app.Priority < 8 {
			l.DSCP = append(l.DSCP, Mapping{DSCP: int(app.Protocol), Priority: int(app.Priority)})
		}
	}
	slices.SortFunc(l.DSCP, func(a, b Mapping) int { return cmp.Or(a.DSCP-b.DSCP, a.Priority-b.Priority) })
	// No RDMA driver tells its trust, but they take up DSCP with the table's first entry.
	if len(l.DSCP) > 0 {
		l.Trust = "dscp"
	} else if l.PFC != nil {
		l.Trust = "pcp"
	}
	if dcb.Mode != nil && *dcb.Mode&sys.DCBXHost != 0 {
		l.DCBX = "host"
	} else if dcb.Mode != nil && *dcb.Mode != 0 {
		l.DCBX = "firmware"
	}
	if dcb.ETS != nil {
		l.ETS = classes(dcb.ETS)
	}
	return l
}

func classes(ets *sys.ETS) []Class {
	all := []Class{}
	for n, algorithm := range ets.TcTsa {
		class := Class{Number: n, Algorithm: cmp.Or(algorithms[algorithm], unknown)}
		for priority, in := range ets.PrioTc {
			if int(in) == n {
				class.Priorities = append(class.Priorities, priority)
			}
		}
		if algorithm == sys.TSAETS {
			class.Percent = new(int(ets.TcTxBw[n]))
		}
		if class.Priorities != nil {
			all = append(all, class)
		}
	}
	return all
}

// assigned returns the priorities that the link's table gives to some traffic.
func (l *Link) assigned(selector uint8, protocol int) (set priorities) {
	for _, app := range l.apps {
		if app.Selector == selector && int(app.Protocol) == protocol {
			set |= setOf(int(app.Priority))
		}
	}
	return set
}

// A descent leads from an interface, through VLANs, bonds and bridges, to one with nothing under it.
type descent []string

func (d descent) end() string { return d[len(d)-1] }

// mostLayers is the kernel's MAX_NEST_DEV.
const mostLayers = 8

func (h *host) descend(from descent) (all []descent) {
	for _, entry := range list(h.sysfs, "class/net", from.end()) {
		if lower, ok := strings.CutPrefix(entry, "lower_"); ok && len(from) <= mostLayers {
			all = append(all, h.descend(append(slices.Clip(from), lower))...)
		}
	}
	if all == nil {
		return []descent{from}
	}
	// A bridge's other ports lead to containers and guests.
	virtual := func(d descent) bool { return !exists(h.sysfs, "class/net", d.end(), "device") }
	if physical := slices.DeleteFunc(slices.Clone(all), virtual); len(physical) > 0 {
		return physical
	}
	return all
}
