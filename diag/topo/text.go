package topo

import (
	"bufio"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/internal/display"
	"github.com/peerlane/peerlane/p2p"
)

// Tree returns the reduced tree, each GPU's best peers, and what is in the way.
func (v *View) Tree() string {
	var tree display.Table
	var draw func(r *row, branch, below string)
	draw = func(r *row, branch, below string) {
		detail := r.detail
		if notes := slices.Concat(r.faults, r.remarks); len(notes) > 0 {
			detail = strings.TrimSpace(detail + "  [" + strings.Join(notes, "; ") + "]")
		}
		tree.Add(branch+r.label, r.address, r.link, detail)
		for i, child := range r.children {
			if i < len(r.children)-1 {
				draw(child, below+"├─ ", below+"│  ")
			} else {
				draw(child, below+"└─ ", below+"   ")
			}
		}
	}
	c := v.census()
	for _, r := range v.outline(c) {
		draw(r, "", "")
	}
	return paragraphs(v.headline(), tree.String(), v.bestPeers(), c.tally(), strings.Join(v.notes(), "\n"))
}

func (v *View) bestPeers() string {
	t := display.NewTable("GPU", "Best peers", "Distance", "Verdict", "GB/s", "Slowest link")
	for _, gpu := range v.gpus {
		for _, kind := range []p2p.Kind{p2p.NVMe, p2p.NIC} {
			best := v.m.Best(gpu.Address, kind)
			if len(best) == 0 {
				continue
			}
			t.Add(v.name(gpu.Address), v.names(partners(best)), string(best[0].Distance), verdict(best[0]), rate(best[0]), v.slowest(best[0]))
		}
	}
	return t.String()
}

func partners(pairs []p2p.Pair) []p2p.Address {
	addresses := make([]p2p.Address, len(pairs))
	for i, p := range pairs {
		addresses[i] = p.B
	}
	return addresses
}

func verdict(p p2p.Pair) string {
	if p.AtWorst {
		return string(p.Verdict) + " at worst"
	}
	return string(p.Verdict)
}

func rate(p p2p.Pair) string {
	if p.GBps == 0 {
		return "unknown"
	}
	return fmt.Sprintf("%.1f", p.GBps)
}

func (v *View) slowest(p p2p.Pair) string {
	if p.GBps == 0 {
		return ""
	}
	text := p.Slowest.Busy().String() + " at " + v.name(p.Slowest.Device)
	if p.Slowest.PossiblyIdle {
		text += ", once busy"
	}
	return text
}

// Pairs returns what WritePairs writes.
func (v *View) Pairs() string { return written(v.WritePairs) }

// WritePairs writes a line for every pair with a GPU in it.
func (v *View) WritePairs(w io.Writer) error {
	out := bufio.NewWriterSize(w, 1<<16)
	out.WriteString(v.headline() + "\n")
	if len(v.gpus) > 0 && len(v.peers) > 1 {
		out.WriteString("\n")
		display.Align(out, nil, func(yield func([]string) bool) {
			if !yield([]string{"GPU", "", "Peer", "", "Distance", "Verdict", "GB/s", "Slowest link", "Why"}) {
				return
			}
			for p := range v.pairs {
				if !yield([]string{v.name(p.A), address(p.A), v.name(p.B), address(p.B), string(p.Distance), verdict(p), rate(p), v.slowest(p), strings.Join(p.Reasons, " ")}) {
					return
				}
			}
		})
	}
	if notes := v.notes(); len(notes) > 0 {
		out.WriteString("\n" + strings.Join(notes, "\n") + "\n")
	}
	return out.Flush()
}

func written(write func(io.Writer) error) string {
	var text strings.Builder
	write(&text) // which cannot fail
	return text.String()
}

// paragraphs puts a blank line between the texts that are not empty.
func paragraphs(texts ...string) string {
	var kept []string
	for _, text := range texts {
		if text != "" {
			kept = append(kept, strings.TrimSuffix(text, "\n"))
		}
	}
	return strings.Join(kept, "\n\n") + "\n"
}
