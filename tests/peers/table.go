package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/gpu"
)

// figures are what one run measured, by unit.
type figures map[string]float64

// A side is one run of peerlane or of a peer.
type side func() (figures, error)

// A pair is one run of both, which take turns within it.
type pair func() (ours, peer figures, err error)

// row is one piece of work, and the targets that it is held to.
type row struct {
	name, work string
	needsGPU   bool
	slow       bool // it gets a quarter of the rounds
	ours       side
	peer       side // nil if no target is a ratio
	both       pair // in place of ours and peer
	peerName   string
	targets    []target
}

// target bounds the ratio of our figure to the peer's or, if absolute, the figure itself.
type target struct {
	unit     string
	relation string // ≥, >, ≤ or <; empty for a figure that is only shown
	bound    float64
	absolute bool
}

func (t target) metBy(value float64) bool {
	return map[string]bool{"≥": value >= t.bound, ">": value > t.bound, "≤": value <= t.bound, "<": value < t.bound}[t.relation]
}

// notRun is the error of a row that this machine lacks something for.
type notRun struct{ error }

type outcome struct {
	row
	oursGot, peerGot []figures // by round
	err              error
}

func (o outcome) failed() bool {
	return o.err != nil && !errors.As(o.err, new(notRun)) && !errors.Is(o.err, gpu.ErrNoGPU)
}

// measure runs the sides in turn. They also take turns to go first, so that a
// drive that warms up or tires favours neither.
func (r row) measure(rounds int) outcome {
	o := outcome{row: r}
	if r.slow {
		rounds = max(rounds/4, 1)
	}
	if r.both != nil {
		for len(o.oursGot) < rounds && o.err == nil {
			ours, peer, err := r.both()
			o.oursGot, o.peerGot, o.err = append(o.oursGot, ours), append(o.peerGot, peer), err
		}
		return o
	}
	for turn := range 2 * rounds {
		run, results := r.ours, &o.oursGot
		if turn%4 == 0 || turn%4 == 3 {
			run, results = r.peer, &o.peerGot
		}
		if run == nil {
			continue
		}
		var got figures
		if got, o.err = run(); o.err != nil {
			break
		}
		for _, t := range r.targets {
			if _, ok := got[t.unit]; !ok {
				o.err = fmt.Errorf("a run gave no %s", t.unit)
				return o
			}
		}
		*results = append(*results, got)
	}
	return o
}

func column(rounds []figures, unit string) (values []float64) {
	for _, got := range rounds {
		values = append(values, got[unit])
	}
	return values
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func spread(values []float64) string {
	digits := func(value float64) string {
		rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.3g", value), 64)
		return strconv.FormatFloat(rounded, 'f', -1, 64)
	}
	if slices.Min(values) == slices.Max(values) {
		return digits(values[0])
	}
	return fmt.Sprintf("%s (%s–%s)", digits(median(values)), digits(slices.Min(values)), digits(slices.Max(values)))
}

// cells returns one line of the table. A ratio is taken within each round,
// where both sides met the same machine.
func (o outcome) cells(t target) []string {
	ours, peer, ratio, bound, result := "", o.peerName, "", fmt.Sprintf("%s %g", t.relation, t.bound), ""
	if t.absolute {
		peer = ""
	} else {
		bound += " ×"
	}
	switch {
	case errors.Is(o.err, gpu.ErrNoGPU):
		result = "not run: no GPU"
	case o.failed():
		result = "failed: " + o.err.Error()
	case o.err != nil:
		result = "not run: " + o.err.Error()
	default:
		judged := column(o.oursGot, t.unit)
		ours = spread(judged)
		if !t.absolute {
			theirs := column(o.peerGot, t.unit)
			for i := range judged {
				judged[i] /= theirs[i]
			}
			peer, ratio = peer+": "+spread(theirs), spread(judged)
		}
		if result = "missed"; t.metBy(median(judged)) {
			result = "met"
		}
	}
	if t.relation == "" {
		if bound = ""; o.err == nil {
			result = "no target"
		}
	}
	result = strings.ReplaceAll(strings.Join(strings.Fields(result), " "), "|", `\|`)
	return []string{o.name, o.work, t.unit, ours, peer, ratio, bound, result}
}

// printTable prints Markdown that also lines up in a terminal.
func printTable(out io.Writer, outcomes []outcome) {
	lines := [][]string{{"Row", "Work", "Unit", "peerlane", "Peer", "Ratio", "Target", "Result"}}
	for _, o := range outcomes {
		for _, t := range o.targets {
			lines = append(lines, o.cells(t))
		}
	}
	rule := slices.Repeat([]string{"---"}, len(lines[0]))
	for i := range len(rule) - 1 {
		for _, line := range lines {
			rule[i] += strings.Repeat("-", max(len([]rune(line[i]))-len(rule[i]), 0))
		}
	}
	for _, line := range slices.Insert(lines, 1, rule) {
		for i, cell := range line {
			fmt.Fprintf(out, "| %-*s ", len(rule[i]), cell)
		}
		fmt.Fprintln(out, "|")
	}
}
