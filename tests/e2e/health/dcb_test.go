//go:build e2e

package health

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/doctor"
	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/rdma/roce/health"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
)

const standIn = "rxe1"

func shell(t *testing.T, script string) string {
	t.Helper()
	return rigtest.Run(t, "sh", "-ec", `sudo() { "$@"; }`+"\n"+script)
}

func set(t *testing.T, parameter, value string) {
	t.Helper()
	if err := os.WriteFile("/sys/module/standin_nic/parameters/"+parameter, []byte(value), 0); err != nil {
		t.Fatal(err)
	}
}

// onStandIn loads the stand-in NIC, runs ip's commands, and puts Soft-RoCE on one interface and an address on another.
func onStandIn(t *testing.T, link, addressed string, commands ...string) {
	rigtest.Need(t, "roce")
	t.Setenv("PEERLANE_TRAFFIC_CLASS", "")
	shell(t, "insmod /lib/modules/*/updates/standin_nic.ko")
	// Soft-RoCE's device goes with its interface.
	t.Cleanup(func() { shell(t, "rmmod standin_nic") })
	shell(t, fmt.Sprintf("ip -batch - <<END\n%s\naddress add 198.51.100.1/24 dev %s\nlink set %[2]s up\nEND\nrdma link add %s type rxe netdev %s",
		strings.Join(commands, "\n"), addressed, standIn, link))
}

// flows sums up one sender's.
func flows(p health.Port, sender string) string {
	var all []string
	for _, f := range p.Flows {
		if f.Sender == sender {
			all = append(all, fmt.Sprint(f.Link, " ", encode(f.TrafficClass), " ", f.Priorities, " ", f.FlowControl))
		}
	}
	return strings.Join(all, ", ")
}

// findings returns doctor's on flow control. With no tree and this policy, it leaves the GPU's pins alone.
func findings(t *testing.T) []doctor.Finding {
	t.Setenv("PEERLANE_ROUTE", "staged")
	r := promises.Must(doctor.Live(t.Context(), p2p.NewMachine(p2p.Host{}, nil), nil))
	return slices.DeleteFunc(r.Findings, func(f doctor.Finding) bool { return f.Code != "nic-not-lossless" && f.Code != "nic-global-pause" })
}

// mend runs the fix of doctor's one finding, and takes over the class that it exports.
func mend(t *testing.T, says string) {
	t.Helper()
	all := findings(t)
	if len(all) != 1 || all[0].Severity != doctor.Warning || all[0].Subject != standIn+" port 1" || !strings.Contains(all[0].Problem, says) {
		t.Fatalf("%+v", all)
	}
	_, class, _ := strings.Cut(shell(t, all[0].Fix+"\n"+`printf class=%s "$PEERLANE_TRAFFIC_CLASS"`), "class=")
	t.Setenv("PEERLANE_TRAFFIC_CLASS", class)
}

func TestRoceStatusReadsWhatDCBWrote(t *testing.T) {
	onStandIn(t, "nic0", "nic0")
	if p := read(t, standIn, 0, 0); p.Verdict != health.NotLossless || !strings.Contains(encode(p.Links), `"pfc":[],"pause":{"receive":false,"send":false,"negotiated":false},"trust":"pcp"`) {
		t.Error(encode(p))
	}
	set(t, "rx_pause", "1")
	if p := read(t, standIn, 0, 0); flows(p, "peerlane") != "nic0 0 [0] none" || !p.Links[0].Pause.Receive || p.Links[0].Pause.Send {
		t.Error(encode(p))
	}
	set(t, "tx_pause", "1")
	if p := read(t, standIn, 0, 0); flows(p, "peerlane") != "nic0 0 [0] pause" {
		t.Error(encode(p))
	}

	shell(t, `dcb pfc set dev nic0 prio-pfc 3:on 5:on
		dcb app add dev nic0 dscp-prio 46:5 26:3 48:6
		dcb ets set dev nic0 tc-tsa 0:ets 1:ets 2:strict tc-bw 0:30 1:70 prio-tc 3:1 5:1 6:2`)
	set(t, "pause_rate", "0,0,0,1000")
	p := decode[struct{ Ports []health.Port }](t, asOutsider(t, "peerlane", "roce", "status", "--json", "--tclass", "106", "--interval", "300ms", "nic0")).Ports[0]
	const want = `[{"name":"nic0","mtu":9000,"pfc":[3,5],"pause":{"receive":true,"send":true,"negotiated":false},"trust":"dscp",` +
		`"dscp":[{"dscp":26,"priority":3},{"dscp":46,"priority":5},{"dscp":48,"priority":6}],` +
		`"ets":[{"class":0,"priorities":[0,1,2,4,7],"algorithm":"ets","percent":30},{"class":1,"priorities":[3,5],"algorithm":"ets","percent":70},` +
		`{"class":2,"priorities":[6],"algorithm":"strict","percent":null}],"dcbx":"host"}]`
	if encode(p.Links) != want || flows(p, "peerlane") != "nic0 106 [3] pfc" || p.Verdict != health.Congested ||
		!strings.Contains(p.Reasons[0], "(nic0:rx_prio3_pause)") || encode(counter(p, "pauses_sent").PerSecond) != "0" ||
		counter(p, "ecn_marks").State != "absent" {
		t.Error(encode(p))
	}
	await(t, standIn, 106, func(p health.Port) bool {
		rate, paused := *counter(p, "pauses_received").PerSecond, *counter(p, "time_paused").PerSecond
		return rate > 900 && rate < 1100 && paused > 9000 && paused < 11000
	})

	set(t, "pause_rate", "0,0,0,0")
	set(t, "discard_rate", "1000")
	for class, want := range map[int]health.Verdict{106: health.Idle, 0: health.Dropping} {
		if p := read(t, standIn, class, time.Millisecond); p.Verdict != want {
			t.Error(encode(p))
		}
	}
	m := promises.NewManager(t, peerlane.PolicyAuto)
	near, far := net.Pipe()
	go absorb(m, far, standIn)
	transfer(t, m, near, standIn)
	await(t, standIn, 106, func(p health.Port) bool { return p.Verdict == health.Healthy })
}

func TestRoceDoctorsFixMakesABondLossless(t *testing.T) {
	onStandIn(t, "bond0", "vlan0", "link add bond0 mtu 9000 type bond mode active-backup", "link set nic0 master bond0", "link set nic1 master bond0", "link set bond0 up",
		"link add link bond0 name vlan0 type vlan id 7 egress-qos-map 0:4 2:5")
	t.Cleanup(func() { shell(t, "ip link delete bond0") })
	if p := read(t, "vlan0", 0, 0); flows(p, "peerlane") != "nic0 0 [4] none, nic1 0 [4] none" {
		t.Error(encode(p))
	}
	mend(t, "PFC and global pause are off")
	if p := read(t, "nic1", 106, 0); flows(p, "peerlane") != "nic0 106 [3] pfc, nic1 106 [3] pfc" || flows(p, "rdma_cm") != "nic0 null [] unknown, nic1 null [] unknown" {
		t.Error(encode(p))
	}

	// With this directory, the kernel shows rdma_cm's class.
	const config = "/sys/kernel/config"
	shell(t, "mount -t configfs none "+config+"; mkdir "+config+"/rdma_cm/"+standIn)
	t.Cleanup(func() { shell(t, "rmdir "+config+"/rdma_cm/"+standIn+"; umount "+config) })
	mend(t, "remote drives")
	if all := findings(t); len(all) > 0 {
		t.Errorf("%+v", all)
	}
}
