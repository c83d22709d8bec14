package certify

import (
	"strings"
	"testing"
	"unicode"
)

func TestReportsKeepTextText(t *testing.T) {
	const text = "a`<img src=x>\\|[b](c) @d\n# e\t\x1b[2J\u202e"
	trial := Trial{Directory: text, Route: "direct", Direction: Read, Outcome: Failed, Reason: text}
	report := &Report{
		Outcome:     Failed,
		System:      System{Kernel: text, Peerlane: text, Module: text, GPUDriver: text, Notes: []string{text}},
		GPUs:        []GPU{{Name: text}},
		Directories: []Directory{{Path: text, FileSystem: text, Device: text, Drives: []Controller{{Name: text, Model: text, Firmware: text, Transport: text}}}},
		Trials:      []Trial{trial},
		NICs:        []NIC{{Name: text, Model: text, Firmware: text}},
		NICTrials:   []NICTrial{{NIC: text, Operation: OpWrite, Outcome: Failed, Reason: text, Remarks: []string{text}}},
	}
	const span = "`a\\x60<img src=x>\\\\x7c[b](c) @d\\n# e\\t\\x1b[2J\\u202e`"
	markdown := report.Markdown()
	if strings.Count(markdown, span) != 20 || strings.Contains(strings.ReplaceAll(markdown, span, ""), "img") {
		t.Errorf("Markdown:\n%s", markdown)
	}
	summary := report.Summary() + trial.Summary() + report.NICTrials[0].Summary()
	if strings.Contains(summary, "\n# e") || strings.ContainsFunc(summary, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }) {
		t.Errorf("summary: %q", summary)
	}
}
