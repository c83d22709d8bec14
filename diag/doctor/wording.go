package doctor

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/peerlane/peerlane/p2p"
)

const (
	saveReport = "sudo peerlane topo --save report.tar.gz"
	tryIt      = "# With the module loaded, this settles it on the machine, by a trial pin:\npeerlane doctor ."
)

// script joins the lines of a fix. Text from outside may enter a command
// through quote, and must never enter a comment, which a newline would end.
func script(lines ...string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return line == "" }), "\n")
}

// when returns the text if the condition holds.
func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

var plainWord = regexp.MustCompile(`^[A-Za-z0-9_@%+:,./-]+$`)

// quote makes text one word for the shell. What a terminal would not show is
// spelled out, so that the word survives being displayed and pasted.
func quote(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	var word strings.Builder
	for _, b := range []byte(text) {
		if b < ' ' || b > '~' || strings.IndexByte(`'\!`, b) >= 0 {
			fmt.Fprintf(&word, `\%03o`, b)
		} else {
			word.WriteByte(b)
		}
	}
	return "$'" + word.String() + "'"
}

// quotePath also keeps a name from being taken for an option.
func quotePath(path string) string { return quote(when(strings.HasPrefix(path, "-"), "./") + path) }

// again returns the command that repeats this examination on the machine.
func (f *facts) again() string {
	words := []string{"peerlane doctor"}
	for _, p := range f.paths {
		words = append(words, quotePath(p.Name))
	}
	return strings.Join(words, " ")
}

// byFamily picks the command for the distribution, or gives both.
func (f *facts) byFamily(deb, rpm string) string {
	switch f.family() {
	case "deb":
		return deb
	case "rpm":
		return rpm
	}
	return script(deb, "# That is for Debian and Ubuntu. On RHEL and Fedora: "+rpm)
}

// bootWith returns the commands that add a kernel parameter.
func (f *facts) bootWith(parameter string) string {
	return f.byFamily(
		fmt.Sprintf(`echo 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX %s"' |`+"\n"+
			`  sudo tee -a /etc/default/grub.d/peerlane.cfg && sudo update-grub`, parameter),
		"sudo grubby --update-kernel=ALL --args="+parameter)
}

// bootWithout returns the commands that remove a kernel parameter.
func (f *facts) bootWithout(name string) string {
	return script("# Remove "+name+" from the kernel command line, and reboot.", f.byFamily(
		"sudoedit $(grep -rls "+name+" /etc/default/grub /etc/default/grub.d) && sudo update-grub",
		"sudo grubby --update-kernel=ALL --remove-args="+name))
}

// abridge joins the first few items and counts the rest.
func abridge(items []string, most int, separator string) string {
	if len(items) <= most {
		return strings.Join(items, separator)
	}
	return fmt.Sprintf("%s and %d more", strings.Join(items[:most-1], separator), len(items)-most+1)
}

func sorted(addresses []p2p.Address) []p2p.Address {
	return slices.Compact(slices.SortedFunc(slices.Values(addresses), p2p.Address.Compare))
}

// name lists functions by their sort: "GPU 0000:19:00.0; drives 0000:18:00.0, 0000:3a:00.0".
func (f *facts) name(addresses []p2p.Address) string {
	gpus := f.gpusWhere(func(gpuFacts) bool { return true })
	names := map[string][]string{}
	for _, a := range addresses {
		d, _ := f.machine.Device(a)
		noun, name := "device", a.String()
		switch {
		case d.Kind == p2p.GPU || slices.Contains(gpus, a):
			noun = "GPU"
		case d.Kind == p2p.NVMe:
			noun, name = "drive", name+when(d.Name != "", " ("+d.Name+")")
		case d.Kind == p2p.NIC:
			noun = "NIC"
		case d.IsSwitch():
			noun = "switch uplink"
		case d.IsBridge():
			noun = "port"
		}
		names[noun] = append(names[noun], name)
	}
	var parts []string
	for _, noun := range []string{"GPU", "drive", "NIC", "switch uplink", "port", "device"} {
		switch list := names[noun]; {
		case len(list) == 0:
		case len(list) == 1:
			parts = append(parts, noun+" "+list[0])
		case noun == "GPU" && len(list) > 2 && len(list) == len(gpus):
			parts = append(parts, fmt.Sprintf("all %d GPUs", len(list)))
		default:
			parts = append(parts, noun+"s "+abridge(list, max(8/len(names), 3), ", "))
		}
	}
	return strings.Join(parts, "; ")
}

func size(bytes uint64) string {
	value, unit := float64(bytes), 0
	for ; value >= 1024 && unit < 5; unit++ {
		value /= 1024
	}
	return strconv.FormatFloat(value, 'g', 4, 64) + " " + []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB"}[unit]
}

// groups collects what shares a key, so that like findings become one.
type groups[K comparable, V any] struct {
	keys    []K
	members map[K][]V
}

func (g *groups[K, V]) add(key K, member V) {
	if g.members == nil {
		g.members = map[K][]V{}
	}
	if g.members[key] == nil {
		g.keys = append(g.keys, key)
	}
	g.members[key] = append(g.members[key], member)
}

// all yields the groups in the order in which they began.
func (g *groups[K, V]) all(yield func(K, []V) bool) {
	for _, key := range g.keys {
		if !yield(key, g.members[key]) {
			return
		}
	}
}
