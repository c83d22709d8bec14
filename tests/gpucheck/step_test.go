package main

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"
)

func TestAHangIsCutOffAndTheRunGoesOn(t *testing.T) {
	c, err := newChecker(t.Context(), t.TempDir(), 10*time.Second)
	if err != nil {
		t.Fatal(err)
	}
	shell := func(name, script string) error {
		_, err := c.run(step{name: name, command: []string{"sh", "-c", script}})
		return err
	}
	c.phase(0.1, 1)
	if err := shell("hangs", "trap '' TERM; echo last words; sleep 60 & wait"); err == nil || !strings.HasPrefix(err.Error(), "cut off") {
		t.Error("the hang ended with", err)
	}
	if err := shell("late", "true"); err != errNoTime {
		t.Error("a step past its phase's end gave", err)
	}
	c.phase(10, 1)
	if err := shell("next", "true"); err != nil {
		t.Error(err)
	}
	report, _ := os.ReadFile(c.reportPath())
	for _, want := range []string{"UNFINISHED: The run ended during the step next", "| cut off after", "    last words"} {
		if !strings.Contains(string(report), want) {
			t.Errorf("no %q in:\n%s", want, report)
		}
	}
}

func TestBenchRowsAreJudgedByTheirResults(t *testing.T) {
	table := func(result string) string {
		return "x: work\n\n| Row | Work | Unit | peerlane | Peer | Ratio | Target | Result |\n| --- | --- | --- | --- | --- | --- | --- | --- |\n" +
			"| x   | work | GB/s | 1        |      |       | ≥ 1    | " + result + " |\n"
	}
	for _, c := range []struct {
		output string
		err    error
		want   string
	}{
		{table("met"), nil, "PASSED: 1 passed"},
		{table("missed"), nil, "0 failed, 0 not run, 1 targets missed"},
		{table(`not run: no \| fio`), nil, `NOT-RUN: "no \\| fio"`},
		{table("failed: wrong"), errors.New("exit status 1"), "0 passed, 1 failed"},
		{table("met"), errors.New("cut off"), "1 passed, 1 failed"},
		{"", nil, "0 passed, 1 failed"},
		{"", errNoTime, "0 failed, 1 not run"},
	} {
		var l ledger
		l.addRows("bench x", c.output, c.err)
		if summary, _ := l.summary(); !strings.Contains(summary, c.want) {
			t.Errorf("%q, %v:\n%s", c.output, c.err, summary)
		}
	}
}
