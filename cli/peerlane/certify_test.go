package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/diag/certify"
	"github.com/peerlane/peerlane/gpu"
)

func runCertifyCommand(t *testing.T, status int, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	if got := run(t.Context(), append([]string{"peerlane", "certify"}, args...), &out, &errs); got != status {
		t.Fatalf("%q: status %d, want %d:\n%s%s", args, got, status, &out, &errs)
	}
	return out.String(), errs.String()
}

func TestCertifyWithoutAGPU(t *testing.T) {
	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	if _, err := gpu.Count(); err == nil {
		t.Skip("CUDA has already started with a GPU")
	}
	t.Chdir(t.TempDir())
	dir := t.TempDir()
	stdout, stderr := runCertifyCommand(t, exitNoPeerToPeer, "--no-nics", "--size", "4M", "--seconds", "0.01", "--json", dir)
	files, _ := filepath.Glob("*")
	if len(files) != 2 || !strings.Contains(stderr, files[0]) || !strings.Contains(stderr, files[1]) {
		t.Fatalf("wrote %q, and said %q", files, stderr)
	}
	saved, _ := os.ReadFile(files[0])
	for _, text := range []string{stdout, string(saved)} {
		report, err := certify.Parse([]byte(text))
		if err != nil || len(report.Trials) != 8 {
			t.Fatalf("%v:\n%s", err, text)
		}
		for _, trial := range report.Trials {
			if host := trial.Route == "host"; (trial.Outcome == certify.Passed) != host || strings.Contains(trial.Reason, "no GPU") == host {
				t.Errorf("%+v", trial)
			}
		}
	}

	const verdict = "INCOMPLETE: 2 passed, 0 failed, 6 not run"
	stdout, stderr = runCertifyCommand(t, exitNoPeerToPeer, "--no-nics", "--size", "4M", "--seconds", "0", "--steps", "0", "--report", "named.md", dir)
	markdown, _ := os.ReadFile("named.md")
	if !strings.Contains(stdout, verdict) || !strings.Contains(string(markdown), verdict) || strings.Contains(stdout, "GB/s") || stderr != "" ||
		!strings.Contains(string(markdown), "the model check was left out") {
		t.Errorf("%s%s\n%s", stdout, stderr, markdown)
	}
}

func TestCertifyRefusalsLeaveNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.WriteFile("old.json", []byte("kept"), 0o644); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		status     int
		args, want string
	}{
		{exitUsage, "", "name a directory"},
		{exitUsage, "--size 0 .", "at least 4M"},
		{exitUsage, "--size 1M .", "at least 4 MiB"},
		{exitUsage, "--seconds NaN .", "--seconds"},
		{exitUsage, "--seconds 1e30 .", "--seconds"},
		{exitUsage, "--steps -1 .", "-1 steps"},
		{exitFailed, "--report old missing", "missing: no such file"},
		{exitFailed, "--report old old.json", "old.json: not a directory"},
		{exitFailed, "--report missing/name .", "missing/name.json: no such file"},
		{exitUsage, "--nic a --no-nics .", "both named and left out"},
		{exitFailed, "--nic missing .", `none is named "missing"`},
		{exitFailed, "--gpu 999 .", "no GPU"},
	} {
		if _, stderr := runCertifyCommand(t, c.status, strings.Fields(c.args)...); !strings.Contains(stderr, c.want) {
			t.Errorf("%s: %s", c.args, stderr)
		}
	}
	files, _ := filepath.Glob("*")
	if old, _ := os.ReadFile("old.json"); !slices.Equal(files, []string{"old.json"}) || string(old) != "kept" {
		t.Errorf("left %q, and old.json holds %q", files, old)
	}
}
