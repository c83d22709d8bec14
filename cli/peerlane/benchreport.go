package main

import (
	"bufio"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane/diag/bench"
	"github.com/peerlane/peerlane/internal/display"
)

// linkLimit is in GB/s.
func linkLimit(r *bench.Result) string {
	if r.LimitBytesPerSecond == nil {
		return "unknown"
	}
	return display.ThreeDigits(*r.LimitBytesPerSecond / 1e9)
}

func printBench(c *cli.Context, o bench.Options, r *bench.Result) error {
	if c.Bool("json") {
		return printJSON(c, r)
	}
	out := bufio.NewWriter(c.App.Writer)
	fmt.Fprintf(out, "%s of %s at depth %d, for %s\n", o.Workload(), display.Size(r.Block), r.Depth, display.Seconds(r.Seconds))
	limit := "the path's limit is unknown"
	if r.LimitBytesPerSecond != nil {
		limit = fmt.Sprintf("%.0f%% of the path's %s GB/s", 100*r.BytesPerSecond / *r.LimitBytesPerSecond, linkLimit(r))
	}
	fmt.Fprintf(out, "  speed    %s GB/s, %.0f IOPS; %s\n", display.ThreeDigits(r.BytesPerSecond/1e9), r.IOPS, limit)
	l := r.Latency
	fmt.Fprintf(out, "  latency  mean %s, p50 %s, p90 %s, p99 %s, p99.9 %s, max %s\n",
		display.Seconds(l.Mean), display.Seconds(l.P50), display.Seconds(l.P90), display.Seconds(l.P99), display.Seconds(l.P999), display.Seconds(l.Max))
	fmt.Fprintf(out, "  CPU      %s s, %s s per GiB\n", display.ThreeDigits(r.CPUSeconds), display.ThreeDigits(r.CPUSecondsPerGiB))
	for route, bytes := range r.Routes.All {
		fmt.Fprintf(out, "  %-8s %s\n", route, display.Size(bytes))
		for _, reason := range r.StepDowns {
			if reason.Route == route {
				fmt.Fprintf(out, "           %s\n", display.Printable(reason.Text))
			}
		}
	}
	for _, file := range r.Files {
		fmt.Fprintf(out, "  file     %s, %s: %s GB/s\n", display.Printable(file.Path), memoryName(file.GPU), display.ThreeDigits(file.BytesPerSecond/1e9))
	}
	for _, warning := range r.Warnings {
		fmt.Fprintln(out, "warning:", display.Printable(warning))
	}
	return out.Flush()
}

func printSweep(c *cli.Context, o bench.Options, points []bench.Point) error {
	if c.Bool("json") {
		return printJSON(c, map[string]any{"runs": points})
	}
	out := bufio.NewWriter(c.App.Writer)
	fmt.Fprintf(out, "%s at depth %d\n%s", o.Workload(), o.Depth, sweepTable(points))
	for _, note := range bench.Notes(points) {
		fmt.Fprintln(out, note)
	}
	return out.Flush()
}

func sweepTable(points []bench.Point) *display.Table {
	table := display.NewTable("route", "block", "GB/s", "limit", "IOPS", "p50", "p99", "p99.9", "CPU s/GiB", "bytes")
	table.Right = []int{1, 2, 3, 4, 5, 6, 7, 8}
	for _, p := range points {
		r := p.Result
		if r == nil {
			continue
		}
		var routes []string
		for route, bytes := range r.Routes.All {
			routes = append(routes, display.Size(bytes)+" "+string(route))
		}
		table.Add(p.Route, display.Size(p.Block), display.ThreeDigits(r.BytesPerSecond/1e9), linkLimit(r), fmt.Sprintf("%.0f", r.IOPS),
			display.Seconds(r.Latency.P50), display.Seconds(r.Latency.P99), display.Seconds(r.Latency.P999),
			display.ThreeDigits(r.CPUSecondsPerGiB), strings.Join(routes, ", "))
	}
	return table
}
