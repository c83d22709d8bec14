package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/peerlane/peerlane/diag/certify"
	"github.com/peerlane/peerlane/internal/display"
)

// A quoter makes text from outside safe to show: printable or markdownCode.
type quoter func(string) string

var codeBreakers = strings.NewReplacer("`", `\x60`, "|", `\x7c`)

// markdownCode uses a code span, since nothing else also stops a ticket system
// from making links and mentions. Renderers disagree on how to escape the two
// characters that would end the span or its table cell, so those are spelt out.
func markdownCode(text string) string {
	if text == "" {
		return "unknown"
	}
	return "`" + codeBreakers.Replace(display.Printable(text)) + "`"
}

func trialGPU(ordinal *int) string {
	if ordinal == nil {
		return "-"
	}
	return strconv.Itoa(*ordinal)
}

func trialCell(outcome certify.Outcome, bytesPerSecond *float64) string {
	switch {
	case outcome == certify.NotRun:
		return "not run"
	case outcome != certify.Passed:
		return "FAILED"
	case bytesPerSecond == nil:
		return "passed"
	}
	return fmt.Sprintf("passed, %.3g GB/s", *bytesPerSecond/1e9)
}

// footnotes holds the distinct reasons, which cells refer to by number.
type footnotes struct {
	quote   quoter
	reasons []string
}

func (f *footnotes) mark(reason string) string {
	if !slices.Contains(f.reasons, reason) {
		f.reasons = append(f.reasons, reason)
	}
	return fmt.Sprintf(" (%d)", slices.Index(f.reasons, reason)+1)
}

func (f *footnotes) remarks(texts []string) (marks string) {
	for _, text := range texts {
		marks += f.mark(f.quote(text))
	}
	return marks
}

func (f *footnotes) why(outcome certify.Outcome, checks []certify.Check, reason string) string {
	switch n := len(checks); {
	case outcome == certify.Failed && n > 0:
		return f.mark(checks[n-1].Name + " check: " + f.quote(reason))
	case outcome != certify.Passed:
		return f.mark(f.quote(reason))
	}
	return ""
}

// trialTable returns a row for each route's read and write.
func trialTable(r *certify.Report, notes *footnotes) [][]string {
	rows := [][]string{{"Directory", "GPU", "Route", "Read", "Write"}}
	for _, d := range r.Directories {
		for _, t := range r.Trials {
			if t.Directory != d.Path {
				continue
			}
			if t.Direction == certify.Read {
				rows = append(rows, []string{notes.quote(t.Directory), trialGPU(t.GPU), string(t.Route)})
			}
			cell := trialCell(t.Outcome, t.BytesPerSecond) + notes.why(t.Outcome, t.Checks, t.Reason) + notes.remarks(t.Warnings)
			rows[len(rows)-1] = append(rows[len(rows)-1], cell)
		}
	}
	return rows
}

// nicTrialTable returns a row for each route's operations.
func nicTrialTable(r *certify.Report, notes *footnotes) [][]string {
	rows := [][]string{{"NIC", "GPU", "Route", "Write", "Read", "Immediate", "Send", "Range"}}
	for _, t := range r.NICTrials {
		if t.Operation == certify.OpWrite {
			route := string(t.Route)
			if t.Means != "" && string(t.Means) != route {
				route += ", by " + string(t.Means)
			}
			rows = append(rows, []string{notes.quote(t.NIC), trialGPU(t.GPU), route + notes.remarks(t.Remarks)})
		}
		rows[len(rows)-1] = append(rows[len(rows)-1], trialCell(t.Outcome, t.BytesPerSecond)+notes.why(t.Outcome, t.Checks, t.Reason))
	}
	return rows
}

func nicTable(r *certify.Report) [][]string {
	rows := [][]string{{"NIC", "Model", "Firmware", "Address", "Tried"}}
	for _, nic := range r.NICs {
		address, tried := "-", "-"
		if nic.Address != nil {
			address = nic.Address.String()
		}
		if nic.Port > 0 {
			tried = fmt.Sprintf("port %d, MTU %d", nic.Port, nic.MTU)
		}
		rows = append(rows, []string{markdownCode(nic.Name), markdownCode(nic.Model), markdownCode(nic.Firmware), address, tried})
	}
	return rows
}

func certifyVerdict(r *certify.Report) string {
	counts := map[certify.Outcome]int{}
	for _, t := range r.Trials {
		counts[t.Outcome]++
	}
	for _, t := range r.NICTrials {
		counts[t.Outcome]++
	}
	word := map[certify.Outcome]string{certify.Passed: "PASSED", certify.NotRun: "INCOMPLETE", certify.Failed: "FAILED"}[r.Outcome]
	return fmt.Sprintf("%s: %d passed, %d failed, %d not run", word, counts[certify.Passed], counts[certify.Failed], counts[certify.NotRun])
}

func windowShare(r *certify.Report, g certify.GPU) string {
	if g.WindowBytes == nil {
		return "unknown"
	}
	return display.Size(*g.WindowBytes) + " of " + display.Size(r.Size)
}

func certifySummary(r *certify.Report) string {
	var out strings.Builder
	notes := &footnotes{quote: display.Printable}
	for _, rows := range [][][]string{trialTable(r, notes), nicTrialTable(r, notes)} {
		if len(rows) == 1 {
			continue
		}
		table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
		for _, row := range rows {
			fmt.Fprintln(table, strings.Join(row, "\t"))
		}
		table.Flush()
		out.WriteString("\n")
	}
	for i, reason := range notes.reasons {
		fmt.Fprintf(&out, "(%d) %s\n", i+1, reason)
	}
	for _, g := range r.GPUs {
		fmt.Fprintf(&out, "Windows on GPU %d (%s): %s\n", g.Ordinal, display.Printable(g.Name), windowShare(r, g))
	}
	return out.String() + certifyVerdict(r) + "\n"
}

func certifyMarkdown(r *certify.Report) string {
	var out strings.Builder
	table := func(title string, rows [][]string) {
		if len(rows) == 1 {
			return
		}
		fmt.Fprintf(&out, "\n## %s\n\n", title)
		for i, row := range rows {
			fmt.Fprintf(&out, "| %s |\n", strings.Join(row, " | "))
			if i == 0 {
				fmt.Fprintf(&out, "|%s\n", strings.Repeat("---|", len(row)))
			}
		}
	}
	fmt.Fprintf(&out, "# peerlane certify\n\n**%s.** Started %s, took %.0f s, with buffers and files of %s.\n",
		certifyVerdict(r), r.Started.Format("2006-01-02 15:04:05 MST"), r.Seconds, display.Size(r.Size))
	notes := &footnotes{quote: markdownCode}
	table("Routes", trialTable(r, notes))
	table("RDMA, by loopback", nicTrialTable(r, notes))
	for i, reason := range notes.reasons {
		fmt.Fprintf(&out, "\n(%d) %s\n", i+1, reason)
	}

	gpus := [][]string{{"GPU", "Name", "Address", "Memory", "BAR1", "Windows"}}
	for _, g := range r.GPUs {
		bar := "unknown"
		if g.BAR1 > 0 {
			bar = display.Size(g.BAR1)
		}
		gpus = append(gpus, []string{strconv.Itoa(g.Ordinal), markdownCode(g.Name), g.Address.String(), display.Size(g.Memory), bar, windowShare(r, g)})
	}
	table("GPUs", gpus)
	dirs, drives := storageTables(r)
	table("Directories", dirs)
	table("Drives", drives)
	table("NICs", nicTable(r))
	table("System", systemTable(&r.System))
	return out.String()
}

func storageTables(r *certify.Report) (dirs, drives [][]string) {
	dirs = [][]string{{"Directory", "File system", "Device"}}
	drives = [][]string{{"Directory", "Drive", "Model", "Firmware", "Address", "IOMMU", "Paths"}}
	for _, d := range r.Directories {
		dirs = append(dirs, []string{markdownCode(d.Path), markdownCode(d.FileSystem), markdownCode(d.Device)})
		for _, drive := range d.Drives {
			address := markdownCode(drive.Transport)
			if drive.Address != nil {
				address = drive.Address.String()
			}
			var paths []string
			for _, p := range drive.Paths {
				text := fmt.Sprintf("GPU %d: %s, %s", p.GPU, p.Distance, p.Verdict)
				if p.GBps > 0 {
					text += fmt.Sprintf(", at most %.3g GB/s", p.GBps)
				}
				paths = append(paths, text)
			}
			drives = append(drives, []string{markdownCode(d.Path), markdownCode(drive.Name), markdownCode(drive.Model),
				markdownCode(drive.Firmware), address, cmp.Or(string(drive.IOMMU), "unknown"), strings.Join(paths, "; ")})
		}
	}
	return dirs, drives
}

func systemTable(s *certify.System) [][]string {
	cpu, guest := "", "unknown"
	if s.CPU.Vendor != "" {
		cpu = fmt.Sprintf("%s family %d model %d", s.CPU.Vendor, s.CPU.Family, s.CPU.Model)
	}
	if s.Guest != nil {
		guest = strconv.FormatBool(*s.Guest)
	}
	rows := [][]string{
		{"Item", "Value"},
		{"CPU", markdownCode(cpu)},
		{"Virtual machine", guest},
		{"Kernel", markdownCode(s.Kernel)},
		{"peerlane", markdownCode(s.Peerlane)},
		{"peerlane module", markdownCode(s.Module)},
		{"GPU driver", markdownCode(s.GPUDriver)},
		{"Unlisted paths tried", strconv.FormatBool(s.TryUnlisted)},
	}
	for _, note := range s.Notes {
		rows = append(rows, []string{"Note", markdownCode(note)})
	}
	return rows
}
