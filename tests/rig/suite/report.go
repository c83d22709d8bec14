package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"os/exec"
	"path"
	"slices"
	"strings"
	"sync"
	"time"
)

// A report holds the results of one boot or one run of go test. Subtests count as tests.
type report struct {
	name        string
	start       time.Time
	maySkip     func(test, output string) bool
	passed      int
	failures    []string
	passingText strings.Builder
}

func newReport(name string, maySkip func(test, output string) bool) *report {
	return &report{name: name, start: time.Now(), maySkip: maySkip}
}

func (r *report) fail(what, output string) {
	r.failures = append(r.failures, fmt.Sprintf("FAIL %s (%s)\n%s", what, r.name, output))
}

// readBinary takes what one test binary printed, and its exit status.
func (r *report) readBinary(pkg, output, status string) error {
	cmd := exec.Command("go", "tool", "test2json", "-p", pkg)
	cmd.Stdin = strings.NewReader(output)
	events, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("%s: %w", cmd, err)
	}
	before := len(r.failures)
	r.read(events)
	if status != "0" && len(r.failures) == before {
		r.fail(pkg, fmt.Sprintf("%sexit status %q\n", output[max(0, len(output)-8192):], status))
	}
	return nil
}

// read takes the events of go test -json.
func (r *report) read(events []byte) {
	running := map[string]string{} // each test's output so far
	var outsideTests string
	before := len(r.failures)
	for line := range bytes.Lines(events) {
		var e struct{ Action, Package, Test, Output string }
		if err := json.Unmarshal(line, &e); err != nil {
			outsideTests += string(line)
			continue
		}
		name := strings.TrimSpace(path.Base(e.Package) + " " + e.Test)
		switch {
		case e.Test == "" && e.Action == "fail" && len(r.failures) == before:
			r.fail(name, outsideTests)
		case e.Test == "":
			outsideTests += e.Output
		case e.Action == "run" || e.Action == "output":
			running[name] += e.Output
		case e.Action == "pass":
			r.passed++
			r.passingText.WriteString(running[name])
		case e.Action == "fail":
			r.fail(name, running[name])
		case e.Action == "skip" && !r.maySkip(e.Test, running[name]):
			r.fail(name+", skipped unexpectedly", running[name])
		}
		if e.Action == "pass" || e.Action == "fail" || e.Action == "skip" {
			delete(running, name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(running)) {
		r.fail(name+", unfinished", running[name])
	}
}

// tally prints each report as it arrives, and sums them.
type tally struct {
	verbose        bool
	mu             sync.Mutex
	passed, failed int
}

func (t *tally) add(r *report) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.passed += r.passed
	t.failed += len(r.failures)
	if t.verbose {
		fmt.Print(r.passingText.String())
	}
	fmt.Print(strings.Join(r.failures, ""))
	fmt.Printf("%-32s %4d ok, %d not, %v\n", r.name, r.passed, len(r.failures), time.Since(r.start).Round(time.Second))
}

func (t *tally) fail(what, output string) {
	r := newReport("build", nil)
	r.fail(what, output+"\n")
	t.add(r)
}
