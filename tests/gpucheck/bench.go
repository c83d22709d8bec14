package main

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/diag/certify"
)

// benchRows are those of make bench that use a GPU. Each is a step; those that need the direct route come last.
var benchRows = []string{"buffers", "submit", "pinned", "cufile", "torch", "model-gpu", "model-limit", "staged", "pins", "direct", "gdsio"}

// bench measures in the first directory, or the first that has the direct route.
func (c *checker) bench(mib string) {
	for i, row := range benchRows {
		name := "bench " + row
		if i >= slices.Index(benchRows, "pins") && len(c.direct) == 0 {
			c.add(certify.NotRun, name, c.noDirect)
			continue
		}
		var output string
		dirs, remove, err := scratch(slices.Concat(c.direct, c.dirs)[0])
		if err == nil {
			output, err = c.run(step{name: name, environment: []string{"PEERLANE_BENCH_DIR=" + dirs[0]}, command: []string{
				filepath.Join(c.bundle, "build/peers/peers"), "-rows", row, "-rounds", "3", "-seconds", "0.5", "-mib", mib,
			}})
		}
		remove()
		// The lines before the first blank one show progress.
		if _, table, ok := strings.Cut(output, "\n\n"); c.addRows(name, output, err) && ok {
			c.figures = append(c.figures, strings.TrimSpace(table))
		}
	}
}

// addRows reads the table that make bench prints, and reports whether it has figures.
func (l *ledger) addRows(name, output string, runErr error) (measured bool) {
	rows, failed := 0, false
	for line := range strings.Lines(output) {
		cells := strings.Split(strings.TrimSuffix(strings.TrimSpace(line), " |"), " | ")
		if len(cells) != 8 || strings.HasPrefix(line, "| Row ") || strings.HasPrefix(line, "| ---") {
			continue
		}
		rows++
		row := name + ": " + strings.TrimSpace(cells[1])
		switch result, reason, _ := strings.Cut(cells[7], ": "); result {
		case "met":
			measured = true
			l.add(certify.Passed, row, "")
		case "missed":
			measured = true
			l.add(missed, row, "see the figures")
		case "not run":
			l.add(certify.NotRun, row, reason)
		default:
			failed = true
			l.add(certify.Failed, row, reason)
		}
	}
	if runErr != nil && !failed || rows == 0 {
		l.addFailure(name, output, runErr)
	}
	return measured
}
