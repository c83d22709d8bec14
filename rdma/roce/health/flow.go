package health

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/internal/sys"
)

// A Flow is the way of one sender's packets, from an interface that has an address to a link.
type Flow struct {
	// Sender is "peerlane" for its connections, or "rdma_cm" for those that leave
	// their class to the kernel's connection manager, as NVMe over Fabrics does.
	Sender    string `json:"sender"`
	Interface string `json:"interface"`
	Link      string `json:"link"`
	// TrafficClass is four times the DSCP, plus ECN. Forced means that the driver
	// puts it in place of what the sender asks for.
	TrafficClass *int `json:"traffic_class"`
	Forced       bool `json:"forced"`
	// Priorities holds the one that the packets get, or all that the settings leave open.
	Priorities []int `json:"priorities"`
	// FlowControl is what keeps them from being dropped: "pfc", "pause", "none" or "unknown".
	FlowControl string `json:"flow_control"`
	// Reason is a sentence that says why.
	Reason string `json:"reason"`

	_ struct{}
}

const (
	ours     = "peerlane"
	manager  = "rdma_cm"
	rocePort = 4791
)

// trace finds a RoCE port's links and flows.
func (h *host) trace(p *Port, class int) {
	forced, varies := p.forcedClass()
	// The directory is there only if someone has made it, though the setting outlives it.
	managed := number(h.sysfs, "kernel/config/rdma_cm", p.Device, "ports", strconv.Itoa(p.Number), "default_roce_tos")
	driver := p.driver()
	for _, sender := range []string{ours, manager} {
		asked := &class
		if sender == manager {
			asked = managed
		}
		for _, name := range p.interfaces() {
			for _, way := range h.descend(descent{name}) {
				i := slices.IndexFunc(p.Links, func(l Link) bool { return l.Name == way.end() })
				if i < 0 {
					i, p.Links = len(p.Links), append(p.Links, h.link(way.end()))
				}
				l := &p.Links[i]
				f := Flow{Sender: sender, Interface: name, Link: l.Name, TrafficClass: asked}
				if varies {
					f.TrafficClass = nil
				} else if forced != nil {
					f.TrafficClass, f.Forced = forced, true
				}
				var set priorities
				switch l.Trust {
				case "dscp":
					set = l.byDSCP(f.TrafficClass)
				case "pcp":
					set = h.byTag(way, driver, sender, asked) | l.byPort()
				}
				f.conclude(l, set)
				p.Flows = append(p.Flows, f)
			}
		}
	}
}

// forcedClass reads the setting of NVIDIA's own mlx5 driver, which overrides every
// connection's class. Rules in it make the class depend on the addresses.
func (p *Port) forcedClass() (class *int, varies bool) {
	rules, err := readText(p.deviceDir(), "tc", strconv.Itoa(p.Number), "traffic_class")
	if errors.Is(err, fs.ErrNotExist) || err == nil && rules == "" {
		return nil, false
	}
	n, err := strconv.ParseUint(strings.TrimPrefix(rules, "Global tclass="), 10, 8)
	return new(int(n)), err != nil
}

const anyPriority = ^priorities(0)

// byPort returns what the table asks for RoCE's UDP port. Some NICs obey that and others do not.
func (l *Link) byPort() priorities {
	return l.assigned(sys.AppUDPPort, rocePort) | l.assigned(sys.AppAnyPort, rocePort)
}

func (l *Link) byDSCP(class *int) priorities {
	if class == nil {
		return anyPriority
	}
	dscp := *class >> 2
	if set := l.assigned(sys.AppDSCP, dscp); set != 0 {
		return set
	}
	// The NIC has a table of its own. In mlx5's, an entry begins as the DSCP's top
	// three bits, and is 0 once it has been deleted.
	return setOf(0, dscp>>3) | l.assigned(sys.AppEtherType, 0) | l.byPort()
}

// kernelPriority is Linux's rt_tos2priority.
func kernelPriority(class int) int { return [4]int{0, 2, 6, 4}[class>>3&3] }

// byTag returns the priority in the packets' VLAN tag, which is 0 if they have none.
func (h *host) byTag(way descent, driver, sender string, class *int) priorities {
	// Intel's NICs work it out from the class, and tag packets outside a VLAN too.
	// Other NICs take the service level, which rdma_cm works out likewise and peerlane
	// leaves at 0. Soft-RoCE sends through the interface, with the kernel's priority 0.
	intel := driver == "ice" || driver == "idpf"
	if sender == ours && !intel && driver != "rxe" {
		return setOf(0)
	}
	priority := 0
	if driver != "rxe" {
		if class == nil {
			return anyPriority
		}
		priority = kernelPriority(*class)
	}
	for _, name := range way {
		if egress, err := h.egress(name); err != nil {
			return anyPriority
		} else if egress != nil {
			return setOf(egress[priority])
		}
	}
	if intel {
		return setOf(priority)
	}
	return setOf(0)
}

// conclude says what covers the priorities. PFC on any priority turns global pause off.
func (f *Flow) conclude(l *Link, set priorities) {
	if set != 0 && set != anyPriority {
		f.Priorities = set.members()
	}
	say := func(control, format string, args ...any) {
		f.FlowControl, f.Reason = control, fmt.Sprintf(format, args...)
	}
	subject := "Packets of an unknown traffic class"
	if f.TrafficClass != nil {
		subject = fmt.Sprintf("Packets of traffic class %d (DSCP %d)", *f.TrafficClass, *f.TrafficClass>>2)
	}
	if f.Priorities == nil {
		subject += " get an unknown priority"
	} else {
		subject += " get priority " + join(f.Priorities, " or ")
	}
	switch pfc := setOf(l.PFC...); {
	case l.PFC == nil:
		say(unknown, "The PFC settings of %s cannot be read: %s.", l.Name, l.Problem)
	case set&^pfc == 0:
		say("pfc", "%s, which has PFC on %s.", subject, l.Name)
	case pfc != 0 && set&pfc == 0:
		say("none", "%s, but %s has PFC only on %s.", subject, l.Name, join(l.PFC, ", "))
	case pfc != 0:
		say(unknown, "%s, and %s has PFC only on %s.", subject, l.Name, join(l.PFC, ", "))
	case l.Pause == nil:
		say(unknown, "PFC is off on %s, and its global pause cannot be read.", l.Name)
	case l.Pause.Negotiated && (l.Pause.Receive || l.Pause.Send):
		say(unknown, "PFC is off on %s, and its global pause depends on what it has agreed with the switch.", l.Name)
	case l.Pause.Receive && l.Pause.Send:
		say("pause", "PFC is off on %s, but global pause is on, which stops all of the link's traffic at once.", l.Name)
	case l.Pause.Receive || l.Pause.Send:
		say("none", "PFC is off on %s, and global pause works in one direction only.", l.Name)
	default:
		say("none", "PFC and global pause are off on %s.", l.Name)
	}
}

func join(numbers []int, separator string) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(numbers), "[]"), " ", separator)
}
