package report

import (
	"regexp"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// treeParser reads lspci -t. Each "|" before a line's branch stands for one
// list that is still open, so the count finds the branch's bus whatever has
// become of the spaces.
type treeParser struct {
	*draft
	open  []branch
	seen  bool
	named bool
	// dangling says that the last line stopped before its end.
	dangling bool
}

// A branch is a bus and the bridge that leads to it.
type branch struct {
	bus          p2p.Address
	parent, root *p2p.Address
}

var (
	treeStart = regexp.MustCompile(`^(-\+)?-\[[0-9a-f]+:[0-9a-f]{2}\]`)
	treeStep  = regexp.MustCompile(`^-*(?:(\+)|([01][0-9a-f]\.[0-7])|\[(?:([0-9a-f]{4,8}):)?([0-9a-f]{2})(?:-([0-9a-f]{2}))?\])`)
)

// line reports whether the line belongs to a tree.
func (t *treeParser) line(line string) bool {
	rest := strings.TrimLeft(line, "| \t")
	depth := strings.Count(line[:len(line)-len(rest)], "|")
	var at branch
	switch {
	case strings.HasPrefix(line, "-") && treeStart.MatchString(line):
		t.open = nil
	case !strings.HasPrefix(rest, "+-") && !strings.HasPrefix(rest, `\-`):
		t.dangling = t.dangling || t.seen && rest == ""
		return false
	case depth >= len(t.open):
		if t.seen {
			t.warn("Lines are missing from the lspci tree; branches that lead nowhere were skipped.")
		}
		return true
	default:
		at, t.open = t.open[depth], t.open[:depth+1]
		if rest[0] == '\\' {
			t.open = t.open[:depth]
		}
		rest = rest[1:]
	}
	t.seen = true
	t.follow(at, rest)
	return true
}

// follow walks along a line such as "-03.1-[01-02]--+-00.0  Name".
func (t *treeParser) follow(at branch, rest string) {
	var f *function
	for steps := 0; steps < 256; steps++ {
		m := treeStep.FindStringSubmatch(rest)
		if m == nil {
			break
		}
		rest = rest[len(m[0]):]
		fork, slot, domain, first, last := m[1], m[2], m[3], m[4], m[5]
		switch {
		case fork != "":
			t.open, f = append(t.open, at), nil
		case slot != "" && at.root != nil:
			address := at.bus
			address.Device, address.Function = uint8(hex16(slot[:2])), slot[3]-'0'
			f = t.at(address)
			f.Parent, f.Root, f.placed = at.parent, at.root, exactly
		case slot != "":
		case f != nil:
			f.Class = 0x0604
			f.secondary = uint8(hex16(first))
			f.subordinate = max(f.secondary, uint8(hex16(last)))
			at.bus.Bus, at.parent, f = f.secondary, &f.Address, nil
		default:
			if bus, ok := parseRootBus("pci" + domain + ":" + first); ok {
				if at.bus = bus; at.parent == nil {
					at.root = &bus
				}
			}
		}
	}
	name := strings.TrimLeft(rest, "-")
	t.dangling = f == nil && rest != "--" || f != nil && (name == "" && t.named && rest != "--" || strings.HasPrefix(name, "["))
	if f != nil && name != strings.TrimLeft(name, " \t") {
		found := p2p.Device{NUMA: p2p.NoNode}
		found.Model, found.Vendor, found.ID = parseName(name)
		f.fill(found)
		f.guessKind()
		t.named = true
	}
}

// finish is told whether the rest of the report names devices.
func (t *treeParser) finish(named bool) {
	if len(t.open) > 0 || t.dangling {
		t.warn("The lspci tree is cut off; whatever followed is missing.")
	}
	if t.seen && !t.named && !named {
		t.warn("The lspci tree names no device; make it with lspci -tv.")
	}
}
