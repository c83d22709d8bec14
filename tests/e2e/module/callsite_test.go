//go:build e2e

package module

import (
	"debug/elf"
	"encoding/binary"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/peerlane/peerlane/tests/standin"
)

// A callSite is an instruction of the loaded module that calls into the kernel.
type callSite struct {
	caller, callee string
	section        string
	offset         uint64
}

func (s callSite) String() string {
	return fmt.Sprintf("%s in %s (%s+%#x)", s.callee, s.caller, s.section, s.offset)
}

var (
	readCallSites sync.Once
	allCallSites  []callSite
)

// callSites finds the module's calls of the functions that match a pattern. There must be one.
func callSites(t testing.TB, pattern string) (sites []callSite) {
	t.Helper()
	readCallSites.Do(func() { allCallSites = relocatedCalls(t) })
	wanted := regexp.MustCompile("^(" + pattern + ")$")
	for _, site := range allCallSites {
		if wanted.MatchString(site.callee) {
			sites = append(sites, site)
		}
	}
	if len(sites) == 0 {
		t.Fatal("the module never calls ", pattern)
	}
	return sites
}

func relocatedCalls(t testing.TB) (sites []callSite) {
	const callOpcode = 0xe8
	module, err := elf.Open("/usr/lib/modules/" + readText(t, "/proc/sys/kernel/osrelease") + "/updates/peerlane.ko")
	check(t, err)
	defer module.Close()
	symbols, err := module.Symbols()
	check(t, err)
	for _, section := range module.Sections {
		if !strings.HasPrefix(section.Name, ".rela.text") {
			continue
		}
		text := module.Sections[section.Info]
		code, err := text.Data()
		check(t, err)
		relocations := make([]elf.Rela64, section.Size/section.Entsize)
		check(t, binary.Read(section.Open(), binary.LittleEndian, relocations))
		for _, r := range relocations {
			// Symbols leaves out the table's null entry.
			callee := symbols[elf.R_SYM64(r.Info)-1]
			if callee.Section != elf.SHN_UNDEF || elf.R_X86_64(elf.R_TYPE64(r.Info)) != elf.R_X86_64_PLT32 || code[r.Off-1] != callOpcode {
				continue
			}
			site := callSite{callee: callee.Name, section: text.Name, offset: r.Off - 1}
			for _, s := range symbols {
				if uint32(s.Section) == section.Info && site.offset-s.Value < s.Size {
					site.caller = s.Name
				}
			}
			sites = append(sites, site)
		}
	}
	return sites
}

// failing runs f while the call, after some passes, yields a result instead. It reports whether
// that happened.
func (s callSite) failing(t testing.TB, result, passes int, f func()) bool {
	t.Helper()
	base, err := strconv.ParseUint(readText(t, "/sys/module/peerlane/sections/"+s.section), 0, 64)
	check(t, err)
	return standin.FailCall(t, base+s.offset, result, passes, f) > 0
}
