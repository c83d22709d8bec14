package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/diag/certify"
)

const (
	// rigOnly is the outcome of a test that no real machine can run.
	rigOnly certify.Outcome = "rig-only"
	// missed is that of a benchmark that worked and fell short. As in make bench, it is no failure.
	missed certify.Outcome = "missed"
)

type entry struct {
	outcome      certify.Outcome
	name, reason string
}

// ledger collects the outcome of everything that was or should have been run.
type ledger struct{ entries []entry }

func (l *ledger) add(outcome certify.Outcome, name, reason string) {
	l.entries = append(l.entries, entry{outcome, name, reason})
}

// summary lists what did not pass by reason, and returns the exit status, which is certify's.
func (l *ledger) summary() (string, int) {
	var out strings.Builder
	counts := map[certify.Outcome]int{}
	for _, e := range l.entries {
		counts[e.outcome]++
	}
	for _, outcome := range []certify.Outcome{certify.NotRun, missed, certify.Failed} {
		var listed []string
		for _, first := range l.entries {
			if first.outcome != outcome || slices.Contains(listed, first.reason) {
				continue
			}
			listed = append(listed, first.reason)
			fmt.Fprintf(&out, "%s: %q\n", strings.ToUpper(string(outcome)), first.reason)
			for _, e := range l.entries {
				if e.outcome == outcome && e.reason == first.reason {
					fmt.Fprintf(&out, "    %s\n", e.name)
				}
			}
		}
	}
	if counts[rigOnly] > 0 {
		fmt.Fprintf(&out, "%d tests run only in the virtual rig; the logs name them.\n", counts[rigOnly])
	}
	verdict, status := "PASSED", 0
	if counts[certify.Failed] > 0 || counts[certify.Passed] == 0 {
		verdict, status = "FAILED", 1
	} else if counts[certify.NotRun] > 0 {
		verdict, status = "INCOMPLETE", 3
	}
	fmt.Fprintf(&out, "%s: %d passed, %d failed, %d not run, %d targets missed\n",
		verdict, counts[certify.Passed], counts[certify.Failed], counts[certify.NotRun], counts[missed])
	return out.String(), status
}
