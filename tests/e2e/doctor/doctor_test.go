//go:build e2e

// Package doctor checks that doctor's forecast is what load then does.
package doctor

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/diag/doctor"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// fileSize reaches both members of the RAID.
const fileSize = 2 << 20

// A caller is the start of a command line: who runs peerlane, and with what environment.
type caller []string

var root caller

func as(user string) caller {
	return caller{"setpriv", "--reuid", user, "--regid", user, "--init-groups"}
}

func with(variable string) caller { return caller{"env", variable} }

func (c caller) run(t *testing.T, answer any, args ...string) (status int) {
	t.Helper()
	line := slices.Concat(c, []string{"peerlane", args[0], "--json"}, args[1:])
	var stderr bytes.Buffer
	cmd := exec.Command(line[0], line[1:]...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if status = cmd.ProcessState.ExitCode(); status != 3 && json.Unmarshal(stdout, answer) != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, stdout, &stderr)
	}
	return status
}

// examine runs doctor, and checks its errors: their codes, in order.
func (c caller) examine(t *testing.T, errors string, paths ...string) *doctor.Report {
	t.Helper()
	var r doctor.Report
	status := c.run(t, &r, append([]string{"doctor"}, paths...)...)
	var codes []string
	for _, f := range r.Findings {
		if f.Severity == doctor.Error {
			codes = append(codes, f.Code)
		}
	}
	if strings.Join(codes, " ") != errors || status != min(len(codes), 1) || len(r.Paths) != len(paths) {
		t.Fatalf("%q: want errors %q, got status %d and %+v", c, errors, status, r)
	}
	return &r
}

// forecast runs doctor and then load, and checks that both give the routes:
// for each file, one for each GPU.
func (c caller) forecast(t *testing.T, errors string, files []string, routes ...string) *doctor.Report {
	t.Helper()
	r := c.examine(t, errors, files...)
	for i, path := range r.Paths {
		var forecast, loaded []string
		for _, f := range path.Forecasts {
			var load struct {
				Routes  map[string]int64
				Reasons []string
			}
			route := "refused"
			if c.run(t, &load, "load", "--gpu", fmt.Sprint(f.GPU), files[i]) != 3 {
				for route = range load.Routes {
				}
				if len(load.Routes) != 1 || !slices.Equal(load.Reasons, f.Reasons) {
					t.Errorf("%q %s: forecast %+v, but load gave %+v", c, files[i], f, load)
				}
			}
			forecast, loaded = append(forecast, f.Route), append(loaded, route)
		}
		if want := strings.Fields(routes[i]); !slices.Equal(forecast, want) || !slices.Equal(loaded, want) {
			t.Errorf("%q %s: want %q, forecast %q, loaded %q", c, files[i], want, forecast, loaded)
		}
	}
	return r
}

func find(t *testing.T, r *doctor.Report, severity doctor.Severity, category doctor.Category, code string) doctor.Finding {
	t.Helper()
	i := slices.IndexFunc(r.Findings, func(f doctor.Finding) bool { return f.Code == code && f.Severity == severity && f.Category == category })
	if i < 0 {
		t.Fatalf("no %s %s %s in %+v", category, severity, code, r.Findings)
	}
	return r.Findings[i]
}

func write(t *testing.T, dir, name string, size int) string {
	t.Helper()
	data := make([]byte, size)
	rand.Read(data)
	name = filepath.Join(dir, name)
	if err := os.WriteFile(name, data, 0o644); err != nil {
		t.Fatal(err)
	}
	return name
}

// files returns a file on the single drive and one on the RAID.
func files(t *testing.T, machine string) (names []string) {
	rigtest.Need(t, machine)
	for _, dir := range rigtest.Dirs(t) {
		names = append(names, write(t, dir, "data", fileSize))
	}
	return names
}

func proofs(r *doctor.Report) (all string) {
	for _, p := range r.Paths {
		all += fmt.Sprintf("%s:%s:%s ", filepath.Base(p.Sample), p.Forecasts[0].Route, p.Forecasts[0].Proof)
	}
	return strings.TrimSpace(all)
}

func TestDefaultForecasts(t *testing.T) {
	both := files(t, "default")
	ext4, raid := filepath.Dir(both[0]), filepath.Dir(both[1])
	sparse := write(t, ext4, "sparse", 0)
	if err := os.Truncate(sparse, fileSize); err != nil {
		t.Fatal(err)
	}
	r := root.forecast(t, "", append(both, write(t, raid, "tiny", 100), sparse), "direct", "direct", "relay", "direct")
	if got := proofs(r); got != "itself:direct:passed itself:direct:passed itself:relay:partial itself:direct:not-run" {
		t.Error(got)
	}
	if p := r.Paths[1]; p.FileSystem != "xfs" || p.Device != "md0" || len(p.Drives) != 2 || len(p.Drives[1].Controllers) != 1 {
		t.Errorf("%+v", p)
	}
	find(t, r, doctor.Note, doctor.Software, "path-holes")

	empty := write(t, ext4, "empty", 0)
	list := func() string { return rigtest.Run(t, "ls", "-la", "--full-time", ext4, raid) }
	before := list()
	if got := proofs(root.examine(t, "", raid, empty, "/dev/md0")); got != "temporary:direct:passed temporary:direct:passed itself:direct:passed" {
		t.Error(got)
	}
	if after := list(); after != before {
		t.Errorf("before:\n%s\nafter:\n%s", before, after)
	}

	r = root.forecast(t, "file-system", []string{write(t, t.TempDir(), "data", 4096)}, "staged")
	find(t, r, doctor.Error, doctor.Software, "file-system")
	with("PEERLANE_ROUTE=staged").forecast(t, "", both[:1], "staged")
	with("STANDIN_NO_RDMA=1").forecast(t, "gpu-no-rdma", both[:1], "staged")
	with("STANDIN_INTEGRATED=1").forecast(t, "", both[:1], "host")
}

func TestDefaultUsers(t *testing.T) {
	both := files(t, "default")
	closed, bare := filepath.Join(filepath.Dir(both[1]), "closed"), filepath.Join(filepath.Dir(both[1]), "bare")
	rigtest.Run(t, "mkdir", "-m", "755", closed, bare)
	write(t, closed, "big", fileSize)
	write(t, closed, "small", 10)

	as("tester").forecast(t, "", both[1:], "direct")
	r := append(caller{"prlimit", "--memlock=65536"}, as("tester")...).examine(t, "", closed, bare)
	if got := proofs(r); got != "big:direct:passed .:unknown:not-run" {
		t.Error(got)
	}
	find(t, r, doctor.Warning, doctor.Software, "path-no-sample")
	find(t, r, doctor.Warning, doctor.Software, "memlock")

	r = as("outsider").forecast(t, "device-forbidden", both[:1], "staged")
	if fix := find(t, r, doctor.Error, doctor.Software, "device-forbidden").Fix; !strings.Contains(fix, "usermod -aG peerlane -- outsider") || len(r.RootWouldAdd) == 0 {
		t.Errorf("%+v", r)
	}
}

func TestDefaultFaults(t *testing.T) {
	file := files(t, "default")[:1]
	t.Run("dropped writes", func(t *testing.T) {
		standin.Set(t, standin.WrongAddresses, true)
		if got := proofs(root.forecast(t, "proof-failed", file, "staged")); got != "itself:staged:failed" {
			t.Error(got)
		}
	})
	t.Run("full BAR", func(t *testing.T) {
		standin.Set(t, standin.BARBudget, 1<<20)
		root.forecast(t, "bar-full", file, "staged")
	})
	t.Run("no module", func(t *testing.T) {
		unload(t)
		root.forecast(t, "module-missing", file, "staged")
	})
}

// unload removes the module until the test ends.
func unload(t *testing.T) {
	rigtest.Run(t, "modprobe", "-r", "--wait", "30000", "peerlane")
	t.Cleanup(func() {
		rigtest.Run(t, "sh", "-ec", "modprobe peerlane; chgrp peerlane /dev/peerlane; chmod 0660 /dev/peerlane")
	})
}

func TestRootPortsForecast(t *testing.T) {
	both := files(t, "root-ports")
	root.forecast(t, "unlisted-host-bridge", both, "staged", "staged")
	with("PEERLANE_ROUTE=p2p").forecast(t, "unlisted-host-bridge", both[:1], "refused")
	with("PEERLANE_TRY_UNLISTED=1").forecast(t, "", both[1:], "direct")

	unload(t)
	r := root.forecast(t, "unlisted-host-bridge module-missing", both[:1], "staged")
	find(t, r, doctor.Error, doctor.Hardware, "unlisted-host-bridge")
	find(t, r, doctor.Error, doctor.Software, "module-missing")
}

func TestNumaForecast(t *testing.T) {
	both := files(t, "numa")
	if rigtest.IOMMU() {
		root.forecast(t, "unlisted-host-bridge iommu-translating", both, "staged staged", "staged staged")
		return
	}
	r := root.forecast(t, "", both, "direct staged", "staged direct")
	find(t, r, doctor.Warning, doctor.Hardware, "unlisted-host-bridge")
	find(t, root.examine(t, ""), doctor.Note, doctor.Hardware, "unlisted-host-bridge")
}

func TestIommuForecast(t *testing.T) {
	both := files(t, "iommu")
	r := root.forecast(t, "unlisted-host-bridge iommu-translating", both, "staged", "staged")
	if fix := find(t, r, doctor.Error, doctor.Hardware, "iommu-translating").Fix; !strings.Contains(fix, "remove iommu.passthrough=0") {
		t.Error(fix)
	}
	with("PEERLANE_TRY_UNLISTED=1").forecast(t, "", both[1:], "direct")
}

func TestTrustedBridgeForecast(t *testing.T) {
	r := root.forecast(t, "", files(t, "trusted-bridge"), "direct", "direct")
	find(t, r, doctor.Note, doctor.Hardware, "crosses-host-bridge")
}

func TestSplitRaidForecast(t *testing.T) {
	both := files(t, "split-raid")
	if rigtest.IOMMU() {
		root.forecast(t, "unlisted-host-bridge iommu-translating", both, "staged", "staged")
		return
	}
	r := root.forecast(t, "unlisted-host-bridge", both, "direct", "staged")
	// The GPU and the far member, not the near one.
	if f := find(t, r, doctor.Error, doctor.Hardware, "unlisted-host-bridge"); len(f.Devices) != 2 {
		t.Errorf("%+v", f)
	}
}
