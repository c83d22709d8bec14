package main

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// excerptLines is how much of each end of a failed step's output the report holds.
const excerptLines = 100

// finished is a step that has been run.
type finished struct {
	name   string
	took   time.Duration
	output string
	err    error
}

// save writes the whole report. It comes before every step too, so that a machine
// that crashes or is taken away has one. unfinished then replaces the verdict.
func (c *checker) save(unfinished string) {
	var out strings.Builder
	summary, _ := c.summary()
	if unfinished != "" {
		summary = strings.TrimSuffix(summary, lastLine(summary)+"\n") + "UNFINISHED: " + unfinished + "\n"
	}
	fmt.Fprintf(&out, "# gpu-check\n\n%s\n## Steps\n\n| Step | Seconds | Error |\n| --- | --- | --- |\n", quoted(c.heading+"\n"+summary))
	for _, s := range c.steps {
		problem := ""
		if s.err != nil {
			problem = s.err.Error()
		}
		fmt.Fprintf(&out, "| %s | %.1f | %s |\n", s.name, s.took.Seconds(), problem)
	}
	if len(c.figures) > 0 {
		fmt.Fprintf(&out, "\n## Figures\n\n%s\n", strings.Join(c.figures, "\n\n"))
	}
	for _, s := range c.steps {
		if s.err != nil && s.name != "certify" || s.name == "certify" && c.certified == "" {
			fmt.Fprintf(&out, "\n## Output of %s\n\n%s", s.name, quoted(excerpt(s.output)))
		}
	}
	out.WriteString("\n" + c.certified)
	if err := os.WriteFile(c.reportPath()+".new", []byte(out.String()), 0o644); err != nil {
		log.Print(err)
	} else if err := os.Rename(c.reportPath()+".new", c.reportPath()); err != nil {
		log.Print(err)
	}
}

func (c *checker) reportPath() string { return filepath.Join(c.results, "report.md") }

// excerpt leaves out the lines of tests that passed, and then the middle.
func excerpt(output string) string {
	lines := slices.DeleteFunc(strings.Split(output, "\n"), func(line string) bool {
		return strings.HasPrefix(line, "=== ") || strings.Contains(line, "--- PASS: ") || strings.Contains(line, "--- SKIP: ")
	})
	if len(lines) > 2*excerptLines {
		lines = slices.Replace(lines, excerptLines, len(lines)-excerptLines, "[…]")
	}
	return strings.Join(lines, "\n")
}

func quoted(text string) string {
	return "    " + strings.ReplaceAll(strings.TrimSpace(text), "\n", "\n    ") + "\n"
}
