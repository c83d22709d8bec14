package main

import (
	"encoding/json"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/peerlane/peerlane/diag/doctor"
)

func TestDoctorCommand(t *testing.T) {
	t.Chdir(t.TempDir())
	const tree = `-[0000:00]-+-00.0  Advanced Micro Devices, Inc. [AMD] Device 14a4
           +-01.1-[01]----00.0  NVIDIA Corporation Device 2330
           \-01.2-[02]----00.0  Example NVMe SSD
`
	for name, text := range map[string]string{"good": tree, "bad": strings.Replace(tree, "Device 2330", "AD102 [GeForce RTX 4090]", 1), "new": strings.Replace(tree, "2330", "4321", 1)} {
		if err := os.WriteFile(name, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if err := syscall.Mkfifo("pipe", 0o644); err != nil {
		t.Fatal(err)
	}
	examine := func(status int, want string, args ...string) string {
		t.Helper()
		var out strings.Builder
		if got := run(t.Context(), append([]string{"peerlane", "doctor"}, args...), &out, &out); got != status || !strings.Contains(out.String(), want) {
			t.Errorf("%q: status %d, output:\n%s", args, got, &out)
		}
		return out.String()
	}

	// Nothing of this machine shows in the verdict on another.
	t.Setenv("PEERLANE_ROUTE", "nonsense")
	examine(0, "SOFTWARE\n  Nothing found.", "--from", "good")
	var report doctor.Report
	err := json.Unmarshal([]byte(examine(exitFailed, `"paths": []`, "--from", "bad", "--json")), &report)
	if err != nil || len(report.Findings) != 2 || report.Findings[0].Code != "gpu-no-rdma" {
		t.Errorf("%+v, %v", report, err)
	}
	examine(4, "Undecided: this is not a pass.", "--from", "new")
	examine(4, `"outcome": "undecided"`, "--from", "new", "--json")
	examine(exitUsage, "on the machine itself", "--from", "good", ".")
	examine(exitFailed, "missing: no such file", "--from", "missing")
	examine(exitFailed, "bad-environment")

	t.Setenv("PEERLANE_ROUTE", "")
	examine(exitFailed, "not a regular file, block device or directory", "pipe")
	if out := examine(exitFailed, `namei -l $'\033[2J'`, ".", "\x1b[2J"); strings.Contains(out, "\x1b") {
		t.Errorf("an escape reached the terminal: %q", out)
	}
	if left, _ := os.ReadDir("."); len(left) != 4 {
		t.Errorf("left behind: %v", left)
	}
}
