package health

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
)

func (m *machine) pfc(on ...int)        { m.dcbs["eth0"].PFC.PfcEn = uint8(setOf(on...)) }
func (m *machine) apps(apps ...sys.App) { m.dcbs["eth0"].Apps = apps }
func (m *machine) managerClass(n int) {
	m.write("kernel/config/rdma_cm/dev/ports/1/default_roce_tos", n)
}

func (m *machine) globalPause(receive, send, negotiated uint32) {
	m.pauses["eth0"] = sys.Pause{RxPause: receive, TxPause: send, Autoneg: negotiated}
}

// vlan trusts the tag. The kernel's priority for class 106 is 2.
func (m *machine) vlan(egress map[int]int) {
	m.apps()
	m.stack("vlan", "eth0")
	m.vlans["vlan"] = egress
}

func TestWhichPriorityAndFlowControlTrafficGets(t *testing.T) {
	udp := sys.App{Selector: sys.AppUDPPort, Protocol: 4791, Priority: 3}
	for name, c := range map[string]struct {
		nic, change func(*machine)
		// ours and theirs hold the class, priorities and flow control of each flow of peerlane and rdma_cm.
		ours, theirs, lossless string
	}{
		"DSCP under PFC":    {nil, func(m *machine) {}, "106 [3] pfc", "nil [] unknown", "true"},
		"the default class": {nil, func(m *machine) { m.options.TrafficClass = 0 }, "0 [0] none", "", "false"},
		"ECN bits":          {nil, func(m *machine) { m.options.TrafficClass = 104 }, "104 [3] pfc", "", "true"},
		"PFC elsewhere":     {nil, func(m *machine) { m.pfc(4) }, "106 [3] none", "", "false"},
		"PFC everywhere":    {nil, func(m *machine) { m.pfc(0, 1, 2, 3, 4, 5, 6, 7) }, "106 [3] pfc", "nil [] pfc", "true"},
		"an unlisted DSCP":  {nil, func(m *machine) { m.options.TrafficClass = 24 << 2 }, "96 [0 3] unknown", "", "nil"},
		"two entries":       {nil, func(m *machine) { m.apps(dscp(26, 3), dscp(26, 5)) }, "106 [3 5] unknown", "", "nil"},
		"an entry past 7":   {nil, func(m *machine) { m.apps(dscp(26, 200)) }, "106 [0] none", "", "false"},
		"rdma_cm's class":   {nil, func(m *machine) { m.managerClass(0) }, "106 [3] pfc", "0 [0] none", "true"},
		"a forced class": {nil, func(m *machine) {
			m.options.TrafficClass = 0
			m.write(device+"tc/1/traffic_class", "Global tclass=106")
		}, "106 [3] pfc", "106 [3] pfc", "true"},
		"forced away":    {nil, func(m *machine) { m.write(device+"tc/1/traffic_class", "Global tclass=0") }, "0 [0] none", "", "false"},
		"nothing forced": {nil, func(m *machine) { m.write(device+"tc/1/traffic_class", "") }, "106 [3] pfc", "", "true"},
		"forced by address": {nil, func(m *machine) {
			m.write(device+"tc/1/traffic_class", "Global tclass=106\ndst_ip=192.0.2.2/32,tclass=8")
		}, "nil [] unknown", "", "nil"},
		"forced, unreadable":  {nil, func(m *machine) { m.spoil(device + "tc/1/traffic_class") }, "nil [] unknown", "", "nil"},
		"PCP with no tag":     {nil, func(m *machine) { m.apps(); m.managerClass(106) }, "106 [0] none", "106 [0] none", "false"},
		"PCP, PFC on 0":       {nil, func(m *machine) { m.apps(); m.pfc(0) }, "106 [0] pfc", "", "true"},
		"an entry for 4791":   {(*machine).bnxt, func(m *machine) { m.apps(udp) }, "106 [0 3] unknown", "", "nil"},
		"a VLAN":              {nil, func(m *machine) { m.vlan(map[int]int{0: 3, 2: 3}); m.managerClass(106) }, "106 [0] none", "106 [3] pfc", "false"},
		"a VLAN, DSCP trust":  {nil, func(m *machine) { m.vlan(map[int]int{2: 5}); m.apps(dscp(26, 3)) }, "106 [3] pfc", "", "true"},
		"a VLAN on irdma":     {(*machine).irdma, func(m *machine) { m.vlan(map[int]int{2: 3}) }, "106 [3] pfc", "", "true"},
		"no VLAN on irdma":    {(*machine).irdma, func(m *machine) { m.apps() }, "106 [2] none", "", "false"},
		"a VLAN on Soft-RoCE": {nil, func(m *machine) { m.write(device+"parent", "eth0"); m.vlan(map[int]int{0: 3, 2: 5}) }, "106 [3] pfc", "", "true"},
		"an unreadable VLAN": {(*machine).irdma, func(m *machine) {
			m.vlan(nil)
			m.egress = func(string) (map[int]int, error) { return nil, unix.ENODEV }
		}, "106 [] unknown", "", "nil"},

		"global pause":           {nil, func(m *machine) { m.pfc(); m.globalPause(1, 1, 0) }, "106 [3] pause", "nil [] pause", "true"},
		"global pause under PFC": {nil, func(m *machine) { m.pfc(4); m.globalPause(1, 1, 0) }, "106 [3] none", "", "false"},
		"one-way pause":          {nil, func(m *machine) { m.pfc(); m.globalPause(1, 0, 0) }, "106 [3] none", "", "false"},
		"negotiated pause":       {nil, func(m *machine) { m.pfc(); m.globalPause(1, 1, 1) }, "106 [3] unknown", "", "nil"},
		"unreadable pause":       {nil, func(m *machine) { m.pfc(); delete(m.pauses, "eth0") }, "106 [3] unknown", "", "nil"},
		"no flow control":        {nil, func(m *machine) { m.pfc() }, "106 [3] none", "nil [] none", "false"},
		"no DCB":                 {nil, func(m *machine) { m.dcbs = nil; m.globalPause(1, 1, 0) }, "106 [] unknown", "", "nil"},
		"DCB without PFC":        {nil, func(m *machine) { m.dcbs["eth0"].PFC = nil }, "106 [3] unknown", "", "nil"},

		"a bond, half set up": {nil, func(m *machine) {
			m.ethernet("eth1", "")
			m.dcbs["eth1"].PFC.PfcEn = 0
			m.stack("bond", "eth1")
			m.stack("vlan", "bond", "eth0")
		}, "106 [3] pfc, 106 [3] none", "", "false"},
		"a bridge":          {nil, func(m *machine) { m.stack("bridge", "veth"); m.stack("bridge", "eth0") }, "106 [3] pfc", "", "true"},
		"a loop of lowers":  {nil, func(m *machine) { m.stack("a", "b", "a") }, "106 [] unknown", "", "nil"},
		"no GIDs":           {nil, func(m *machine) { m.remove(port + "gids") }, "106 [3] pfc", "", "true"},
		"no interface":      {nil, func(m *machine) { m.remove(port + "gids"); m.remove(device + "device/net") }, "", "", "nil"},
		"InfiniBand":        {(*machine).infiniBand, func(m *machine) {}, "", "", "true"},
		"iWARP is not RoCE": {nil, func(m *machine) { m.write(device+"node_type", "4: RNIC") }, "", "", "nil"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			if m.options.Interval = 0; c.nic == nil {
				c.nic = (*machine).mlx5
			}
			c.nic(m)
			c.change(m)
			p, flows := m.port(), map[string][]string{}
			for _, f := range p.Flows {
				flows[f.Sender] = append(flows[f.Sender], fmt.Sprint(show(f.TrafficClass), " ", f.Priorities, " ", f.FlowControl))
			}
			if strings.Join(flows[ours], ", ") != c.ours || c.theirs != "" && flows[manager][0] != c.theirs || show(p.Lossless) != c.lossless {
				t.Errorf("lossless %s, %q", show(p.Lossless), flows)
			}
			if p.Verdict == Healthy || p.Verdict == Idle || (p.Verdict == NotLossless) != (c.lossless == "false") {
				t.Error(p.Verdict, p.Reasons)
			}
		})
	}
}
