package doctor

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/rdma"
	"github.com/peerlane/peerlane/rdma/roce/health"
)

// roce adds a port with one flow of traffic class 0, on a link with PFC on some priorities.
func (s *scene) roce(control string, pfc ...int) *health.Port {
	n := s.nic()
	link := n.interfaces[1]
	s.fabric = append(s.fabric, health.Port{
		Device: n.Name, Number: 1, State: "active", Lossless: new(control != "none"),
		GIDs:  []rdma.GID{{Address: netip.MustParseAddr("192.0.2.1"), RoCEv2: true}},
		Links: []health.Link{{Name: link, PFC: append([]int{}, pfc...), Trust: "pcp"}},
		Flows: []health.Flow{{Sender: "peerlane", Link: link, TrafficClass: new(0), FlowControl: control, Reason: "It is so on " + link + "."}},
	})
	return &s.fabric[len(s.fabric)-1]
}

func init() {
	for name, c := range map[string]ruleCase{
		"lossless":     {"", func(s *scene) { s.roce("pfc", 0) }, ""},
		"not lossless": {"warning software nic-not-lossless", func(s *scene) { s.roce("none"); s.roce("none") }, "mlx5_0 port 1, mlx5_1 port 1"},
		"global pause": {"note software nic-global-pause", func(s *scene) { s.roce("pause") }, "prio-pfc 3:on"},
		"rdma_cm":      {"warning software nic-not-lossless", func(s *scene) { s.roce("none").Flows[0].Sender = "rdma_cm" }, "remote drives"},
		"unused":       {"", func(s *scene) { s.roce("none").GIDs = nil; s.roce("none").State = "down" }, ""},
		"firmware":     {"warning software nic-not-lossless", func(s *scene) { s.roce("none").Links[0].DCBX = "firmware" }, "DCBX"},
		"PCP in use":   {"warning software nic-not-lossless", func(s *scene) { s.roce("none", 3) }, "ignores VLAN priorities"},
	} {
		ruleCases["RoCE "+name] = c
	}
}

func TestUnknownFlowControlIsUncheckedAndNoFinding(t *testing.T) {
	s := newScene()
	s.roce("unknown").Lossless = nil
	if r := s.judge(); len(r.Findings) > 0 || !strings.Contains(strings.Join(r.Unchecked, " "), "lossless on mlx5_0 port 1") {
		t.Errorf("%+v", r)
	}
}

func TestTheFixForLossChangesNoMoreThanItMust(t *testing.T) {
	const add, on, export = "sudo dcb app add dev eth0 dscp-prio ", "sudo dcb pfc set dev eth0 prio-pfc ", "export PEERLANE_TRAFFIC_CLASS="
	table := func(p *health.Port) {
		for dscp := range 64 {
			p.Links[0].DSCP = append(p.Links[0].DSCP, health.Mapping{DSCP: dscp, Priority: dscp >> 3})
		}
	}
	for name, c := range map[string]struct {
		pfc    []int
		change func(*health.Port)
		want   []string
	}{
		"nothing set":         {nil, func(*health.Port) {}, []string{add + "26:3", on + "3:on", export + "106"}},
		"only the table":      {nil, table, []string{on + "3:on", export + "106"}},
		"only PFC":            {[]int{5}, func(*health.Port) {}, []string{add + "26:5", export + "106"}},
		"only the class left": {[]int{3}, table, []string{export + "106"}},
		"another priority":    {[]int{4}, table, []string{export + "130"}},
		"a chosen class":      {nil, func(p *health.Port) { p.Flows[0].TrafficClass = new(160) }, []string{add + "40:5", on + "5:on"}},
		"a forced class":      {[]int{3}, func(p *health.Port) { table(p); p.Flows[0].TrafficClass, p.Flows[0].Forced = new(160), true }, []string{on + "5:on"}},
		"rdma_cm": {[]int{3}, func(p *health.Port) { table(p); p.Flows[0].Sender = "rdma_cm" },
			[]string{"sudo mkdir -p /sys/kernel/config/rdma_cm/mlx5_0", "echo 106 | sudo tee /sys/kernel/config/rdma_cm/mlx5_0/ports/1/default_roce_tos"}},
		"a bond's other link": {[]int{3}, func(p *health.Port) {
			table(p)
			p.Links, p.Flows[0].TrafficClass = append(p.Links, health.Link{Name: "a;b", PFC: []int{}}), new(106)
		}, []string{"sudo dcb app add dev 'a;b' dscp-prio 26:3", "sudo dcb pfc set dev 'a;b' prio-pfc 3:on"}},
	} {
		s := newScene()
		c.change(s.roce("none", c.pfc...))
		got := slices.DeleteFunc(strings.Split(s.judge().Findings[0].Fix, "\n"), func(line string) bool { return line[0] == '#' })
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: %q", name, got)
		}
	}
}
