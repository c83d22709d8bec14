package main

import (
	"bufio"
	"fmt"
	"io"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/bulk"
	"github.com/peerlane/peerlane/internal/display"
)

func printTransfer(out io.Writer, r bulk.Report, verb, where string) {
	fmt.Fprintf(out, "%s %s %s in %.3f s", verb, display.Size(r.Bytes), where, r.Seconds)
	if r.Bytes > 0 {
		fmt.Fprintf(out, " (%.3g GB/s)", float64(r.Bytes)/r.Seconds/1e9)
	}
	fmt.Fprintln(out)
	for route, bytes := range r.Routes.All {
		fmt.Fprintf(out, "  %-6s %10s\n", route, display.Size(bytes))
		for _, reason := range r.StepDowns {
			if reason.Route == route {
				fmt.Fprintf(out, "    %s\n", display.Printable(reason.Text))
			}
		}
	}
	if r.Cached > 0 {
		fmt.Fprintf(out, "  %s came from the page cache\n", display.Size(r.Cached))
	}
}

type loadReport struct {
	bulk.Report
	SHA256 *string          `json:"sha256"`
	GPU    *int             `json:"gpu"`
	Files  []loadedFile     `json:"files"`
	Save   *bulk.FileReport `json:"save,omitempty"`
}

type loadedFile struct {
	Path         string             `json:"path"`
	Bytes        int64              `json:"bytes"`
	BufferOffset int64              `json:"buffer_offset"`
	SHA256       string             `json:"sha256,omitempty"`
	Plan         []peerlane.Segment `json:"plan,omitzero"`
}

func (r *loadReport) print(c *cli.Context) error {
	if c.Bool("json") {
		return printJSON(c, r)
	}
	out := bufio.NewWriter(c.App.Writer)
	for _, file := range r.Files {
		if file.Plan != nil {
			fmt.Fprintf(out, "%s\n%14s %14s %10s  route\n", display.Printable(file.Path), "file offset", "buffer offset", "length")
		}
		for _, s := range file.Plan {
			fmt.Fprintf(out, "%14d %14d %10d  %s\n", s.FileOffset, s.BufferOffset, s.Length, s.Route)
		}
	}
	printTransfer(out, r.Report, "loaded", "into "+memoryName(r.GPU))
	if r.Save != nil {
		printTransfer(out, r.Save.Report, "saved", "to "+display.Printable(r.Save.Path))
	}
	for _, file := range r.Files {
		if file.SHA256 != "" {
			fmt.Fprintf(out, "%s  %s\n", file.SHA256, display.Printable(file.Path))
		}
	}
	return out.Flush()
}
