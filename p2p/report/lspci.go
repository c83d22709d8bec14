package report

import (
	"bytes"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// lspciParser reads lspci's output at any verbosity. It goes by each line's
// words and never by indentation, which pasting destroys, and it skips lines
// that it does not know, such as prompts and code fences.
type lspciParser struct {
	*draft
	tree treeParser
	record
	// endings holds the shapes of the lines that earlier records ended with.
	endings    map[lineShape]bool
	records    int
	showsLinks bool
	// lackACS holds the Express functions that list no ACS. That means they have
	// none only if the report shows extended capabilities at all.
	lackACS       []*function
	showsExtended bool
	// identified says that some record has a name or a dump.
	identified bool
	// A report that shows ACS and no capability has been through grep.
	showsACS, showsCapabilities bool
}

// A record is what has been read of the current function.
type record struct {
	f      *function
	found  p2p.Device
	config []byte
	last   string
	// closed says that something that follows a whole record has been seen.
	closed bool
	// listed says that the record shows the function's capabilities or says that
	// it has none, and awaited names a line that must still come.
	listed, denied, hasACS, express bool
	awaited                         string
	capability                      string
	// tags is set for a record of lspci -vmm.
	tags map[string]string
	// nextBAR counts the regions of lspci -v, which does not number them.
	nextBAR int
	// upperHalf is the register that the last 64-bit BAR extends into.
	upperHalf int
}

type lineShape struct {
	first string
	words int
}

func shapeOf(line string) lineShape {
	words := strings.Fields(line)
	if len(words) == 0 {
		return lineShape{}
	}
	return lineShape{words[0], len(words)}
}

func parseLspci(text string) (*draft, error) {
	d := newDraft()
	p := lspciParser{draft: d, tree: treeParser{draft: d}, endings: map[lineShape]bool{}}
	for line := range strings.Lines(text) {
		whole := strings.HasSuffix(line, "\n")
		line = unquoted(line)
		switch {
		case line == "":
			p.closed = true
		case p.header(line), p.tree.line(line), p.tagged(line):
		case p.f != nil:
			p.detail(line, whole)
		}
		if len(d.functions) > maxFunctions {
			return nil, errTooMany
		}
	}
	// Other programs' lines begin with an address too.
	if len(d.functions) == 0 || !p.identified && !p.tree.seen {
		return nil, errNotAReport
	}
	if p.f != nil && p.cutOff() {
		p.listed = false
		d.warn("The lspci report is cut off in %s; whatever followed is missing.", p.f.Address)
	}
	last := p.f
	p.finish()
	for _, f := range p.lackACS {
		f.ACS.Known = f.ACS.Known || p.showsExtended
	}
	p.tree.finish(p.identified)
	if p.showsACS && !p.showsCapabilities {
		d.warn("The lspci report has been filtered down to ACSCtl lines, so it lacks devices and the tree; give all that this writes: %s.", wholeLspci)
	}
	if last != nil && len(d.Warnings) == 0 {
		p.checkLinksLeadSomewhere(last.Address)
	}
	return d, nil
}

// header starts a record at a line such as "17:00.0 PCI bridge: Broadcom ...".
func (p *lspciParser) header(line string) bool {
	end := strings.IndexAny(line, " \t")
	if end < len("00:00.0") || line[end-2] != '.' {
		return false
	}
	// With -PP the address is the last step of a path.
	address, err := p2p.ParseAddress(line[strings.LastIndexByte(line[:end], '/')+1 : end])
	if err != nil {
		return false
	}
	p.begin(address)
	names := strings.TrimSpace(line[end:])
	if p.quoted(names) {
		return true
	}
	if class, name, ok := strings.Cut(names, ": "); ok {
		p.identify(class, name)
	} else {
		p.awaited = "name"
	}
	return true
}

func (p *lspciParser) begin(address p2p.Address) {
	if p.f != nil {
		p.endings[shapeOf(p.last)] = true
	}
	p.finish()
	p.records++
	p.record = record{f: p.at(address), found: p2p.Device{NUMA: p2p.NoNode}}
}

func (p *lspciParser) identify(class, name string) {
	p.identified, p.found.Class = true, parseClass(class)
	p.found.Model, p.found.Vendor, p.found.ID = parseName(name)
}

// cutOff judges the last record. A report has no end mark, and pasting often
// drops the final blank line, so this goes by what the record lacks.
func (p *lspciParser) cutOff() bool {
	const enoughToCompare = 8
	switch n := len(p.config); {
	case p.awaited != "":
		return true
	case n > 0:
		return n != 64 && n != 128 && n != 256 && n != 4096
	}
	lacksLink := p.showsLinks && p.express && !p.f.integrated && p.found.Link == p2p.Link{}
	return !p.closed && (lacksLink || p.records > enoughToCompare && !p.endings[shapeOf(p.last)])
}

func (p *lspciParser) finish() {
	if p.f == nil {
		return
	}
	switch {
	case !p.listed || p.denied || p.hasACS:
	case p.express:
		p.lackACS = append(p.lackACS, p.f)
	default:
		p.found.ACS.Known = true
	}
	// The dump is the better witness, so it goes first.
	config{bytes.NewReader(p.config)}.decode(p.f)
	p.f.fill(p.found)
	if len(p.config) == 64 && !p.f.ACS.Known {
		p.withheld()
	}
	p.f = nil
}

// checkLinksLeadSomewhere notices a report that stops between two records.
func (p *lspciParser) checkLinksLeadSomewhere(last p2p.Address) {
	populated := map[p2p.Address]bool{}
	for address := range p.functions {
		populated[busOf(address)] = true
	}
	for _, f := range p.sorted() {
		below := p2p.Address{Domain: f.Address.Domain, Bus: f.secondary}
		if (f.linkUp || f.IsSwitch()) && below.Compare(last) > 0 && !populated[below] {
			p.warn("The lspci report seems cut off after %s: it lacks the devices under %s.", last, f.Address)
			return
		}
	}
}
