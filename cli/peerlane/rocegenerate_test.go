package main

import (
	"os"
	"strings"
	"testing"
)

func TestRoceGenerateCommand(t *testing.T) {
	t.Chdir(t.TempDir())
	if stdout, _ := runRoce(t, 0, "generate plain.pcap"); !strings.Contains(stdout, "500 RoCE") {
		t.Error(stdout)
	}
	runRoce(t, 0, "generate --loss 5 -o a.pcap")
	same, report := runRoce(t, 0, "generate --loss 5 -")
	other, _ := runRoce(t, 0, "generate --loss 5 --seed 2 -")
	if file, _ := os.ReadFile("a.pcap"); string(file) != same || same == other || !strings.Contains(report, "missing in all") {
		t.Errorf("a seed does not decide the file; report: %s", report)
	}
	if _, stderr := runRoce(t, exitFailed, "generate /dev/full"); !strings.Contains(stderr, "no space") {
		t.Error(stderr)
	}

	for flags, want := range map[string]string{
		"b.pcap":                    "name one file",
		"--op erase":                "the operation",
		"--op read-imm":             "takes an immediate",
		"--transport uc --op read":  "UC has no read",
		"--transport ud --size 5k":  "does not fit the MTU",
		"--transport ud --loss 1":   "no sequence",
		"--size 1,,2":               "--size",
		"--size 3G":                 "a size",
		"--mtu 1500":                "the MTU is 1500",
		"--loss 100":                "the loss is 100%",
		"--loss NaN":                "the loss",
		"--priority 8":              "the priority is 8",
		"--vlan 4095":               "a VLAN",
		"--source 2001:db8::1":      "different families",
		"--destination-mac x":       "--destination-mac x",
		"--qp 0x1000000":            "queue pair's number",
		"--rkey 0x100000000":        "too large",
		"--slots 4":                 "needs --nvqlink",
		"--nvqlink --size 8":        "RPC header",
		"--nvqlink --slots 4097":    "slots",
		"--nvqlink --slot-size 100": "a slot's size",
		"--rate 1e-9":               "a week",
	} {
		if _, stderr := runRoce(t, exitUsage, "generate "+flags+" bad.pcap"); !strings.Contains(stderr, want) {
			t.Errorf("%s: %s", flags, stderr)
		}
	}
	if left, _ := os.ReadDir("."); len(left) != 2 {
		t.Errorf("left behind: %v", left)
	}
}
