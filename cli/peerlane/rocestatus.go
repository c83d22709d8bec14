package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane/internal/display"
	"github.com/peerlane/peerlane/rdma/roce/health"
)

func roceStatusCommand() *cli.Command {
	return &cli.Command{
		Name:      "status",
		Usage:     "show each RDMA port's settings and its rates of loss, pauses and congestion, with a verdict",
		ArgsUsage: "[DEVICE...]",
		Flags: []cli.Flag{
			// Some drivers fetch their statistics only once a second.
			&cli.DurationFlag{Name: "interval", Usage: "watch the counters for `D`, such as 500ms or 1m", Value: 2 * time.Second},
			&cli.IntFlag{Name: "tclass", Usage: "judge connections of traffic class `N`: four times the DSCP, plus ECN", EnvVars: []string{"PEERLANE_TRAFFIC_CLASS"}},
		},
		Action: roceStatus,
	}
}

func roceStatus(c *cli.Context) error {
	options := health.Options{Devices: c.Args().Slice(), Interval: c.Duration("interval"), TrafficClass: c.Int("tclass")}
	if options.Interval <= 0 {
		return usagef("--interval %v is not positive", options.Interval)
	}
	if options.TrafficClass < 0 || options.TrafficClass > 255 {
		return usagef("the traffic class is %d, not between 0 and 255", options.TrafficClass)
	}
	ports, err := health.Read(c.Context, options)
	if err != nil {
		return err
	}
	if c.Bool("json") {
		return printJSON(c, map[string]any{"ports": ports})
	}
	var p statusPage
	for i, port := range ports {
		if i > 0 {
			p.WriteString("\n")
		}
		p.port(port)
	}
	_, err = io.WriteString(c.App.Writer, p.String())
	return err
}

type statusPage struct{ page }

// row writes a label and its lines, of which there may be none.
func (p *statusPage) row(label string, lines ...string) {
	for _, line := range lines {
		p.fold(fmt.Sprintf("  %-10s ", display.Printable(label)), strings.Repeat(" ", 15), line)
		label = ""
	}
}

func orUnknown[T any](value *T) string {
	if value == nil {
		return "unknown"
	}
	return fmt.Sprint(*value)
}

// spans writes numbers that are in order as "0-2,5".
func spans(numbers []int) string {
	var text strings.Builder
	for i, n := range numbers {
		if i == 0 || numbers[i-1] != n-1 {
			fmt.Fprint(&text, ",", n)
		} else if i == len(numbers)-1 || numbers[i+1] != n+1 {
			fmt.Fprint(&text, "-", n)
		}
	}
	return strings.TrimPrefix(text.String(), ",")
}

func (p *statusPage) port(port health.Port) {
	p.fold("", "  ", fmt.Sprintf("%s port %d: %s", port.Device, port.Number, port.Verdict))
	for _, reason := range port.Reasons {
		p.fold("  ", "    ", reason)
	}
	p.WriteString("\n")
	about := []string{cmp.Or(map[string]string{"roce": "RoCE", "infiniband": "InfiniBand"}[port.Transport], port.Transport+" transport"), port.State}
	if port.GigabitsPerS != nil {
		about = append(about, fmt.Sprint(*port.GigabitsPerS, " Gb/s"))
	}
	if about = append(about, "MTU "+orUnknown(port.MTU)); port.LID != 0 {
		about = append(about, fmt.Sprint("LID ", port.LID))
	}
	p.row("Link", strings.Join(about, ", "))

	var gids []string
	for _, g := range port.GIDs {
		line := fmt.Sprint(g.Index, ": ", g.Address)
		if g.RoCEv2 {
			line += ", v2"
		} else if port.Transport == "roce" {
			line += ", v1"
		}
		if g.Interface != "" {
			line += ", " + g.Interface
		}
		gids = append(gids, line)
	}
	if gids == nil {
		gids = []string{"none"}
	}
	p.row("GIDs", gids...)
	for _, link := range port.Links {
		p.link(link)
	}
	for i, f := range port.Flows {
		if i > 0 && port.Flows[i-1].Sender == f.Sender {
			f.Sender = ""
		}
		p.row(f.Sender, flowText(f))
	}
	p.counters(port)
}

func (p *statusPage) link(l health.Link) {
	p.row("Interface", fmt.Sprintf("%s, MTU %s, DCBX %s", l.Name, orUnknown(l.MTU), l.DCBX))
	pfc := "unknown: " + l.Problem
	if len(l.PFC) > 0 {
		pfc = "on priority " + spans(l.PFC)
	} else if l.PFC != nil {
		pfc = "off"
	}
	p.row("  PFC", pfc)

	pause := "unknown"
	if l.Pause != nil {
		words := map[bool]string{false: "off", true: "on"}
		if pause = "receive " + words[l.Pause.Receive] + ", send " + words[l.Pause.Send]; l.Pause.Negotiated {
			pause += ", if the switch agrees"
		}
	}
	p.row("  Pause", pause)

	trust := []string{strings.Replace(strings.ToUpper(l.Trust), "UNKNOWN", "unknown", 1)}
	var byPriority [8][]int
	for _, m := range l.DSCP {
		byPriority[m.Priority] = append(byPriority[m.Priority], m.DSCP)
	}
	for priority, all := range byPriority {
		if all != nil {
			trust = append(trust, fmt.Sprintf("priority %d: DSCP %s", priority, spans(all)))
		}
	}
	p.row("  Trust", trust...)

	var ets []string
	for _, class := range l.ETS {
		share := class.Algorithm
		if class.Percent != nil {
			share = fmt.Sprint(*class.Percent, "%")
		}
		ets = append(ets, fmt.Sprintf("class %d: priority %s, %s", class.Number, spans(class.Priorities), share))
	}
	if ets == nil {
		ets = []string{"unknown"}
	}
	p.row("  ETS", ets...)
}

func flowText(f health.Flow) string {
	way := strings.Join(slices.Compact([]string{f.Interface, f.Link}), " over ")
	class := orUnknown(f.TrafficClass)
	if f.Forced {
		class += " (forced)"
	}
	priority := "unknown"
	if f.Priorities != nil {
		priority = strings.ReplaceAll(strings.Trim(fmt.Sprint(f.Priorities), "[]"), " ", " or ")
	}
	control := map[string]string{"pfc": "lossless by PFC", "pause": "lossless by global pause", "none": "not lossless"}[f.FlowControl]
	return fmt.Sprintf("%s: traffic class %s, priority %s, %s", way, class, priority, cmp.Or(control, "flow control unknown"))
}

func (p *statusPage) counters(port health.Port) {
	fmt.Fprintf(p, "\n  Counters over %.2f s\n", port.Seconds)
	table := display.Table{Heading: []any{"", "per second", "total"}, Right: []int{1, 2}}
	for i, c := range port.Counters {
		kind, rate, total := c.Kind, c.State, "-"
		if i > 0 && port.Counters[i-1].Kind == kind {
			kind = ""
		}
		if c.PerSecond != nil {
			rate = rateText(*c.PerSecond)
		}
		if c.Total != nil {
			total = fmt.Sprint(*c.Total)
		}
		if c.Unit == "microseconds" {
			c.Name += " (µs)"
		}
		table.Add(fmt.Sprintf("  %-10s %-19s", kind, c.Name), rate, total)
	}
	p.WriteString(table.String())
}

// rateText never rounds a rate to zero.
func rateText(rate float64) string {
	if rate >= 100 {
		return strconv.FormatFloat(rate, 'f', 0, 64)
	}
	return strconv.FormatFloat(rate, 'g', 3, 64)
}
