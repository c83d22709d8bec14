package doctor

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/p2p/report"
)

func TestRealMachines(t *testing.T) {
	const machines = "../../../shared/machines"
	sources, err := os.ReadFile(machines + "/SOURCES.tsv")
	if err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	want := map[string]string{
		"lspci-vvv-dell-8xh100.txt": "warning bar-high",
		"hwloc-aws-p5.xml":          "note unlisted-host-bridge",
		"hwloc-aws-p4d.xml":         "warning flat-guest",
		"lspci-xxxx-part-rebar.txt": "error gpu-vendor, warning small-bar, note no-drive",
	}
	for _, line := range strings.Split(strings.TrimSpace(string(sources)), "\n")[1:] {
		name, _, _ := strings.Cut(line, "\t")
		m, err := report.Open([]string{filepath.Join(machines, name)}, report.Options{})
		if err != nil {
			t.Fatal(err)
		}
		r := Saved(m)
		checkFindings(t, r)
		var got []string
		for _, f := range r.Findings {
			got = append(got, fmt.Sprint(f.Severity, " ", f.Code))
		}
		if codes, ok := want[name]; ok && strings.Join(got, ", ") != codes || len(got) > 8 {
			t.Errorf("%s: %q", name, got)
		}
		delete(want, name)
	}
	if len(want) > 0 {
		t.Errorf("not found: %v", want)
	}
}

func TestManyPortsMakeOneFindingWhoseFixReachesThemAll(t *testing.T) {
	s := newScene()
	s.trust()
	want := ""
	for i := range 14 {
		port := s.add(fmt.Sprintf("0000:02:%02x.0", 2+i), s.uplink, 0x0604, 0x1000, 0xc010, gen4x16)
		port.ACS.Control = 0x1d
		s.addGPU(fmt.Sprintf("0000:%02x:00.0", 16+i), port)
		want += fmt.Sprintf("setpci -s %s ECAP_ACS+6.w=0000:002c\n", port.Address)
	}
	r := s.judge()
	if len(r.Findings) != 1 || len(r.Findings[0].Devices) != 14 || !strings.Contains(r.Findings[0].Fix, "disable_acs_redir=pci:1000:c010 ") {
		t.Fatalf("%+v", r.Findings)
	}
	if got, err := exec.Command("sh", "-c", `sudo() { echo "$@"; }`+"\n"+r.Findings[0].Fix).Output(); string(got) != want {
		t.Errorf("it ran %q, %v", got, err)
	}
}

func TestQuotedWordsSurviveTheShell(t *testing.T) {
	words := []string{"", "plain", "a b", "it's", `"$HOME"`, "`pwd`", "~", "*", "a\nb", "\x1b[31m1", "\xff'\\", "né", "\u202eabc", "a!b\t", "#", "a=b", "{a,b}"}
	command := `printf '%s\0'`
	for _, word := range words {
		command += " " + quote(word)
	}
	got, err := exec.Command("bash", "-c", command).Output()
	if string(got) != strings.Join(words, "\x00")+"\x00" || strings.ContainsFunc(command, func(r rune) bool { return !unicode.IsPrint(r) }) {
		t.Errorf("%s gave %q, %v", command, got, err)
	}
}

func TestFixRestoresTheShippedUdevRule(t *testing.T) {
	rules, err := os.ReadFile("../../kmod/60-peerlane.rules")
	if rule := strings.Split(restoreNode, "'")[1]; !slices.Contains(strings.Split(string(rules), "\n"), rule) {
		t.Errorf("%s is not in %s (%v)", rule, rules, err)
	}
}

func tree(t *testing.T, files map[string]string) root {
	dir := t.TempDir()
	for name, text := range files {
		name = filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(name, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return root(dir)
}

func TestFactsFromFiles(t *testing.T) {
	const secureBoot, lockdown = "sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c", "sys/kernel/security/lockdown"
	signedOnly := func(s *system) bool { return s.module.signedOnly }
	for _, c := range []struct {
		file, yes, no string
		fact          func(*system) bool
	}{
		{secureBoot, "\x06\x00\x00\x00\x01", "\x06\x00\x00\x00\x00", signedOnly},
		{lockdown, "none [integrity] confidentiality\n", "[none] integrity confidentiality\n", signedOnly},
		{"sys/module/module/parameters/sig_enforce", "Y\n", "N\n", signedOnly},
		{"lib/modules/6.1/modules.dep", "updates/dkms/peerlane.ko.xz:\n", "kernel/not-peerlane.ko:\n", func(s *system) bool { return s.module.installed }},
		{"boot/config-6.1", "CONFIG_ZONE_DEVICE=y\n", "CONFIG_X=y\n# CONFIG_ZONE_DEVICE is not set\n", func(s *system) bool { return s.config["ZONE_DEVICE"] }},
		{"proc/cpuinfo", "flags\t: fpu la57 sme\n", "flags\t: fpu sme\n", func(s *system) bool { return s.fiveLevels }},
	} {
		for text, want := range map[string]bool{c.yes: true, c.no: false} {
			if c.fact(tree(t, map[string]string{c.file: text}).system("6.1")) != want {
				t.Errorf("%s holds %q: want %v", c.file, text, want)
			}
		}
	}

	r := tree(t, map[string]string{"sys/bus/pci/devices/0000:03:00.0/p2pmem/size": "1", "sys/bus/pci/devices/0000:04:00.0/resource": ""})
	if !r.claimed(p2p.Address{Bus: 3}) || r.claimed(p2p.Address{Bus: 4}) {
		t.Error("only the function with p2pmem is claimed")
	}
}
