package certify

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/internal/display"
)

// Markdown returns the report as a page for a ticket. No text from outside
// becomes markup in it.
func (r *Report) Markdown() string {
	var out strings.Builder
	section := func(title string, table *display.Table) {
		if len(table.Rows) > 0 {
			fmt.Fprintf(&out, "\n## %s\n\n%s", title, table.Markdown())
		}
	}
	fmt.Fprintf(&out, "# peerlane certify\n\n**%s.** Started %s, took %.0f s, with buffers and files of %s.\n",
		r.verdict(), r.Started.Format("2006-01-02 15:04:05 MST"), r.Seconds, display.Size(r.Size))
	notes := &footnotes{quote: markdownCode}
	section("Routes", trialTable(r, notes))
	section("RDMA, by loopback", nicTrialTable(r, notes))
	for i, reason := range notes.reasons {
		fmt.Fprintf(&out, "\n(%d) %s\n", i+1, reason)
	}
	section("GPUs", gpuTable(r))
	dirs, drives := storageTables(r)
	section("Directories", dirs)
	section("Drives", drives)
	section("NICs", nicTable(r))
	section("System", systemTable(&r.System))
	return out.String()
}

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

func gpuTable(r *Report) *display.Table {
	table := display.NewTable("GPU", "Name", "Address", "Memory", "BAR1", "Windows")
	for _, g := range r.GPUs {
		bar := "unknown"
		if g.BAR1 > 0 {
			bar = display.Size(g.BAR1)
		}
		table.Add(g.Ordinal, markdownCode(g.Name), g.Address, display.Size(g.Memory), bar, windowShare(r, g))
	}
	return table
}

func storageTables(r *Report) (dirs, drives *display.Table) {
	dirs = display.NewTable("Directory", "File system", "Device")
	drives = display.NewTable("Directory", "Drive", "Model", "Firmware", "Address", "IOMMU", "Paths")
	for _, d := range r.Directories {
		dirs.Add(markdownCode(d.Path), markdownCode(d.FileSystem), markdownCode(d.Device))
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
			drives.Add(markdownCode(d.Path), markdownCode(drive.Name), markdownCode(drive.Model),
				markdownCode(drive.Firmware), address, cmp.Or(drive.IOMMU, "unknown"), strings.Join(paths, "; "))
		}
	}
	return dirs, drives
}

func nicTable(r *Report) *display.Table {
	table := display.NewTable("NIC", "Model", "Firmware", "Address", "Tried")
	for _, nic := range r.NICs {
		address, tried := "-", "-"
		if nic.Address != nil {
			address = nic.Address.String()
		}
		if nic.Port > 0 {
			tried = fmt.Sprintf("port %d, MTU %d", nic.Port, nic.MTU)
		}
		table.Add(markdownCode(nic.Name), markdownCode(nic.Model), markdownCode(nic.Firmware), address, tried)
	}
	return table
}

func systemTable(s *System) *display.Table {
	cpu, guest := "", "unknown"
	if s.CPU.Vendor != "" {
		cpu = fmt.Sprintf("%s family %d model %d", s.CPU.Vendor, s.CPU.Family, s.CPU.Model)
	}
	if s.Guest != nil {
		guest = strconv.FormatBool(*s.Guest)
	}
	table := display.NewTable("Item", "Value")
	table.Add("CPU", markdownCode(cpu))
	table.Add("Virtual machine", guest)
	table.Add("Kernel", markdownCode(s.Kernel))
	table.Add("peerlane", markdownCode(s.Peerlane))
	table.Add("peerlane module", markdownCode(s.Module))
	table.Add("GPU driver", markdownCode(s.GPUDriver))
	table.Add("Unlisted paths tried", s.TryUnlisted)
	for _, note := range s.Notes {
		table.Add("Note", markdownCode(note))
	}
	return table
}
