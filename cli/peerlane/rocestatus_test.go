package main

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/rdma"
	"github.com/peerlane/peerlane/rdma/roce/health"
)

func TestRoceStatusRefusesBadArguments(t *testing.T) {
	for args, want := range map[string]int{
		"--interval 0": exitUsage, "--interval -1s": exitUsage, "--interval 5": exitUsage, "--tclass 256": exitUsage, "no-such-device": exitFailed,
	} {
		var out strings.Builder
		if got := run(t.Context(), strings.Fields("peerlane roce status "+args), &out, &out); got != want || !strings.HasPrefix(out.String(), "peerlane: ") {
			t.Errorf("%s: status %d: %s", args, got, &out)
		}
	}
}

func TestRoceStatusTellsAbsentAndUnknownFromZeroAndOff(t *testing.T) {
	var p statusPage
	p.port(health.Port{
		Device: "a\x1b[2J", Number: 1, Verdict: health.Unknown, Transport: "roce", State: "active",
		GIDs: []rdma.GID{{Index: 3, Address: netip.MustParseAddr("192.0.2.1"), RoCEv2: true, Interface: "bond0"}},
		Links: []health.Link{
			{Name: "eth0", Trust: "unknown", Problem: "no DCB"},
			{Name: "eth1", Trust: "dscp", PFC: []int{}, Pause: &health.Pause{Send: true}, DSCP: []health.Mapping{{DSCP: 1}, {DSCP: 2}, {DSCP: 3}, {DSCP: 9}}},
		},
		Flows: []health.Flow{{Sender: "peerlane", Interface: "bond0", Link: "eth0", TrafficClass: new(106), Forced: true, Priorities: []int{0, 3}, FlowControl: "unknown"}},
		Counters: []health.Counter{
			{Name: "lacking", Kind: "loss", State: "absent"},
			{Name: "still", Kind: "loss", State: "measured", PerSecond: new(0.0), Total: new(uint64(0))},
			{Name: "rare", Kind: "loss", State: "measured", PerSecond: new(1.0 / 3600), Total: new(uint64(7))},
		},
	})
	got := strings.Join(strings.Fields(p.String()), " ")
	for _, want := range []string{
		`a\x1b[2J port 1: unknown`, "RoCE, active, MTU unknown", "3: 192.0.2.1, v2, bond0",
		"PFC unknown: no DCB Pause unknown Trust unknown ETS unknown", "PFC off Pause receive off, send on Trust DSCP priority 0: DSCP 1-3,9",
		"bond0 over eth0: traffic class 106 (forced), priority 0 or 3, flow control unknown", "loss lacking absent - still 0 0 rare 0.000278 7",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in\n%s", want, p.String())
		}
	}
}
