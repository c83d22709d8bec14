package topo

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// A census sums up the pairs.
type census struct {
	total    int
	verdicts map[p2p.Verdict]int
	// affected counts the pairs of each of the reasons.
	reasons     []string
	affected    map[string]int
	redirecting map[p2p.Address]bool
}

func (v *View) census() *census {
	c := &census{verdicts: map[p2p.Verdict]int{}, affected: map[string]int{}, redirecting: map[p2p.Address]bool{}}
	for p := range v.pairs {
		c.total++
		c.verdicts[p.Verdict]++
		for _, bridge := range p.Redirecting {
			c.redirecting[bridge] = true
		}
		for _, reason := range v.obstaclesOf(p) {
			if c.affected[reason]++; c.affected[reason] == 1 {
				c.reasons = append(c.reasons, reason)
			}
		}
	}
	return c
}

// tally counts the pairs by verdict and gives the commonest obstacles.
func (c *census) tally() string {
	totals, lines := c.obstacles()
	for i := range lines {
		lines[i] = "  " + lines[i]
	}
	return strings.Join(append([]string{totals}, lines...), "\n")
}

func (c *census) obstacles() (totals string, lines []string) {
	const shown = 6
	total, verdicts, reasons, affected := c.total, c.verdicts, c.reasons, c.affected
	if total == 0 {
		return "", nil
	}
	var parts []string
	for _, verdict := range []p2p.Verdict{p2p.Switch, p2p.HostBridge, p2p.Unsupported, p2p.Unknown} {
		if verdicts[verdict] > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", verdicts[verdict], verdict))
		}
	}
	slices.SortStableFunc(reasons, func(a, b string) int { return cmp.Compare(affected[b], affected[a]) })
	for _, reason := range reasons[:min(len(reasons), shown)] {
		lines = append(lines, fmt.Sprintf("%s (%s)", reason, count(affected[reason], "pair")))
	}
	if len(reasons) > shown {
		lines = append(lines, fmt.Sprintf("%d more: see topo --pairs.", len(reasons)-shown))
	}
	return fmt.Sprintf("%s with a GPU: %s.", count(total, "pair"), strings.Join(parts, ", ")), lines
}

// obstaclesOf returns what keeps a pair from its best, in words that other
// pairs can share.
func (v *View) obstaclesOf(p p2p.Pair) (reasons []string) {
	for _, bridge := range p.Redirecting {
		reasons = append(reasons, "ACS on "+bridge.String()+" redirects traffic to the host bridge.")
	}
	detour := len(p.Redirecting) > 0
	belowHost := p.Distance == p2p.PIX || p.Distance == p2p.PXB
	if belowHost && len(p.Translated) > 0 {
		reasons, detour = append(reasons, "The IOMMU translates, which sends traffic through the host bridge."), true
	}
	if !detour && p.Verdict != p2p.Switch && belowHost {
		reasons = append(reasons, "ACS or the IOMMU's mode is not shown, so traffic may detour through the host bridge.")
	}
	if p.Verdict == p2p.Switch && !v.m.Guest {
		reasons = append(reasons, p.Reasons...)
	}
	bridge := "The host bridge"
	if len(p.Blockers) > 0 {
		if d, _ := v.m.Device(p.Blockers[0]); d.Vendor != 0 && d.ID != 0 {
			bridge += fmt.Sprintf(" (%04x:%04x)", d.Vendor, d.ID)
		}
	}
	switch p.Obstacle {
	case p2p.FlatGuest:
		reasons = append(reasons, "The guest is shown no bridges, so the real paths are hidden.")
	case p2p.UnlistedBridge:
		reasons = append(reasons, bridge+" is not known to forward peer-to-peer traffic.")
	case p2p.UnidentifiedBridge:
		reasons = append(reasons, "The report does not identify the host bridge.")
	case p2p.SeparateBridges:
		reasons = append(reasons, bridge+" forwards peer-to-peer traffic only between its own ports.")
	}
	return reasons
}
