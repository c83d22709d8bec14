package health

import (
	"fmt"
	"slices"
	"strings"
)

// A Verdict sums up a port. It is the first of these that applies.
type Verdict string

const (
	// Down means that the port is not active.
	Down Verdict = "down"
	// Dropping means that a loss counter rose.
	Dropping Verdict = "dropping"
	// NotLossless means that no flow control covers peerlane's connections.
	NotLossless Verdict = "not-lossless"
	// SlowReceiver means that messages found no receive posted.
	SlowReceiver Verdict = "slow-receiver"
	// Congested means that a pause or congestion counter rose.
	Congested Verdict = "congested"
	// Unknown means that a setting or a counter that the verdicts below need could not be read.
	Unknown Verdict = "unknown"
	// Idle means that nothing is wrong, but that there was no traffic to show it.
	Idle Verdict = "idle"
	// Healthy means that the port is lossless, and carried traffic without loss or delay.
	Healthy Verdict = "healthy"
)

// find adds a reason. The first one decides the verdict.
func (p *Port) find(verdict Verdict, reason string) {
	if p.Verdict == "" {
		p.Verdict = verdict
	}
	if !slices.Contains(p.Reasons, reason) {
		p.Reasons = append(p.Reasons, reason)
	}
}

func (p *Port) judge() {
	p.judgeSettings()
	switch {
	case p.State == unknown || p.Transport == unknown:
		p.find(Unknown, "The kernel does not describe the port, or no longer does.")
		return
	case p.State != active && p.State != "active_defer":
		p.find(Down, p.whyDown())
		return
	case p.Transport != roce && p.Transport != infiniBand:
		p.find(Unknown, "It speaks neither RoCE nor InfiniBand.")
		return
	}
	if risen := p.risen(loss); risen != "" {
		p.find(Dropping, "Packets were lost: "+risen+".")
	}
	p.findFlows(NotLossless, "none")
	if risen := p.risen(receiver); risen != "" {
		p.find(SlowReceiver, "A program here was not ready for its messages, which only a reliable connection sends again: "+risen+".")
	}
	if risen := p.risen(pause, congestion); risen != "" {
		p.find(Congested, "Traffic was held back: "+risen+".")
	}
	p.findFlows(Unknown, unknown)
	if p.Transport == roce && len(p.Flows) == 0 {
		p.find(Unknown, "Its network interface is not to be seen from here.")
	}
	p.findGaps()
	if p.Verdict != "" {
		return
	}

	if p.risen(traffic) == "" {
		p.find(Idle, "No RDMA traffic passed, so the counters show nothing.")
	} else {
		p.find(Healthy, "Traffic passed, and none of the NIC's counters of loss, pauses or congestion rose.")
	}
	p.findFlows(p.Verdict, "pfc", "pause")
	if p.Transport == infiniBand {
		p.find(p.Verdict, "InfiniBand is lossless by its credits.")
	}
}

// judgeSettings calls a port lossless only if each of peerlane's flows is.
func (p *Port) judgeSettings() {
	has := func(control string) bool {
		return slices.ContainsFunc(p.Flows, func(f Flow) bool { return f.Sender == ours && f.FlowControl == control })
	}
	if has("none") {
		p.Lossless = new(false)
	} else if p.Transport == infiniBand || len(p.Flows) > 0 && !has(unknown) {
		p.Lossless = new(true)
	}
}

func (p *Port) whyDown() string {
	switch {
	case p.Transport == infiniBand && p.State == "init":
		return "The link is up, but no subnet manager has set the port up."
	case p.Transport == roce:
		return "The port is " + p.State + ": its interface is down or has no carrier."
	}
	return fmt.Sprintf("The port's state is %s, and its physical state %s.", p.State, p.PhysicalState)
}

func (p *Port) findFlows(verdict Verdict, controls ...string) {
	for _, f := range p.Flows {
		if f.Sender == ours && slices.Contains(controls, f.FlowControl) {
			p.find(verdict, f.Reason)
		}
	}
}

// risen names the counters of some kinds that rose.
func (p *Port) risen(kinds ...string) string {
	var parts []string
	for _, c := range p.Counters {
		if len(c.rising) == 0 || !slices.Contains(kinds, c.Kind) {
			continue
		}
		part := c.Name + " rose"
		if c.Increase != nil {
			part += fmt.Sprint(" by ", *c.Increase)
		}
		if len(c.Sources) > 1 {
			part += " (" + strings.Join(c.rising, ", ") + ")"
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, ", ")
}

// findGaps names the evidence that is missing.
func (p *Port) findGaps() {
	if len(p.Counters) == 0 {
		p.find(Unknown, "The counters were not read.")
		return
	}
	counted := slices.ContainsFunc(p.Counters, func(c Counter) bool { return c.Kind == traffic && c.State == measured })
	for _, gap := range [][2]string{
		{absent, "The NIC lacks counters that would show trouble: "},
		{unreadable, "Some counters could not be read: "},
		{reset, "Some counters were reset meanwhile: "},
		{saturated, "Some counters have stopped at their ceiling, until they are cleared (perfquery -R): "},
	} {
		var names []string
		for _, c := range p.Counters {
			if c.State == gap[0] && (c.Kind == traffic && !counted || c.Kind != traffic && (c.vital || c.State != absent)) {
				names = append(names, c.Name)
			}
		}
		if names != nil {
			p.find(Unknown, gap[1]+strings.Join(names, ", ")+".")
		}
	}
}
