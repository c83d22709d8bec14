package doctor

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/p2p"
)

const (
	ubuntu68 = "6.8.0-45-generic"
	rhel94   = "5.14.0-427.13.1.el9_4.x86_64"
	rhel96   = "5.14.0-570.12.1.el9_6.x86_64"
)

// about returns the findings whose codes have a prefix, as "severity code", and their texts.
func about(t *testing.T, r *Report, prefix string) (codes, text string) {
	t.Helper()
	checkFindings(t, r)
	var all []string
	for _, f := range r.Findings {
		if strings.HasPrefix(f.Code, prefix) {
			all, text = append(all, fmt.Sprint(f.Severity, " ", f.Code)), text+f.Problem+"\n"+f.Fix+"\n"
		}
	}
	return strings.Join(all, ", "), text
}

func (s *scene) untried() { s.card(func(g *gpuFacts) { g.pinned = false }) }

func TestHighBARs(t *testing.T) {
	const certain, likely, open = "error bar-beyond-direct-map", "warning bar-beyond-direct-map", "warning bar-high"
	type kernel struct{ release, build string }
	debianKernel := func(release, real string) kernel {
		return kernel{release, "#1 SMP PREEMPT_DYNAMIC Debian " + real + "-1"}
	}
	live := func(s *scene) { s.saved = false; s.untried() }
	for name, c := range map[string]struct {
		kernel     kernel
		tibs       float64
		change     func(*scene)
		want, says string
	}{
		"Ubuntu 6.8":            {kernel{release: ubuntu68}, 32, nil, certain, `GRUB_CMDLINE_LINUX nokaslr"`},
		"its cost":              {kernel{release: ubuntu68}, 32, nil, certain, "Risk: kernel addresses"},
		"its address":           {kernel{release: ubuntu68}, 56.5, nil, certain, "at 56.5 TiB"},
		"RHEL 9.6":              {kernel{release: rhel96}, 32, nil, certain, "\nsudo grubby --update-kernel=ALL --args=nokaslr"},
		"RHEL 9.4":              {kernel{release: rhel94}, 32, nil, likely, "chance"},
		"a later RHEL":          {kernel{release: "5.14.0-611.5.1.el9_7.x86_64"}, 32, nil, likely, "Unless its maker"},
		"a later Ubuntu 6.8":    {kernel{release: "6.8.0-110-generic"}, 32, nil, likely, "Unless its maker"},
		"Ubuntu 6.17":           {kernel{release: "6.17.0-8-generic"}, 32, nil, "", ""},
		"Fedora":                {kernel{release: "6.14.9-300.fc42.x86_64"}, 32, nil, "", ""},
		"Linux 6.12.30":         {kernel{release: "6.12.30"}, 32, nil, certain, ""},
		"Linux 6.12.31":         {kernel{release: "6.12.31"}, 32, nil, open, ""},
		"Debian's 6.12.66":      {debianKernel("6.12.66+deb13-amd64", "6.12.66"), 32, nil, certain, ""},
		"Debian's 6.12.67":      {debianKernel("6.12.67+deb13-amd64", "6.12.67"), 32, nil, "", ""},
		"Debian's 6.1":          {debianKernel("6.1.0-59-amd64", "6.1.195"), 32, nil, "", ""},
		"some 6.1 of Debian's":  {kernel{release: "6.1.0-59-amd64"}, 32, nil, open, ""},
		"no kernel":             {kernel{}, 32, nil, open, "machine's kernel"},
		"no kernel, a low BAR":  {kernel{}, 10.5, nil, "", ""},
		"no address":            {kernel{release: ubuntu68}, 0, nil, "", ""},
		"within the padding":    {kernel{release: ubuntu68}, 10.875, nil, "", ""},
		"near the end":          {kernel{release: ubuntu68}, 11, nil, open, "machine's RAM"},
		"just past the end":     {kernel{release: ubuntu68}, 12, nil, certain, ""},
		"much RAM":              {kernel{release: ubuntu68}, 14, func(s *scene) { s.Memory = 6 * tib }, "", ""},
		"unknown RAM":           {kernel{release: ubuntu68}, 14, func(s *scene) { s.Memory = 0 }, open, ""},
		"unknown RAM, far past": {kernel{release: ubuntu68}, 30, func(s *scene) { s.Memory = 0 }, certain, ""},
		"no size":               {kernel{release: ubuntu68}, 32, func(s *scene) { s.gpu.BARs[0].Size, s.gpu.BARs[1].Size = 0, 0 }, certain, ""},
		"nokaslr":               {kernel{release: ubuntu68}, 32, func(s *scene) { s.CommandLine = []string{"nokaslr"} }, "", ""},
		"no command line":       {kernel{release: ubuntu68}, 32, func(s *scene) { s.CommandLine = nil }, likely, "Unless the machine was booted"},
		"arm64":                 {kernel{release: ubuntu68}, 32, func(s *scene) { s.Arch = "aarch64" }, "", ""},
		"a GeForce":             {kernel{release: ubuntu68}, 32, func(s *scene) { s.gpu.ID = 0x2684 }, "", ""},
		"one of two":            {kernel{release: ubuntu68}, 32, func(s *scene) { s.addGPU("0000:03:01.0", s.gpuPort) }, likely, ""},
		"above 64 TiB":          {kernel{release: "7.2.1"}, 112, nil, open, "la57"},

		"live":                  {kernel{release: ubuntu68}, 32, live, certain, "nokaslr"},
		"live, with P2PDMA":     {kernel{release: "6.12.31"}, 32, func(s *scene) { live(s); s.config["PCI_P2PDMA"] = true }, "", ""},
		"live, without it":      {kernel{release: "6.12.31"}, 32, live, certain, ""},
		"live, without KASLR":   {kernel{release: ubuntu68}, 32, func(s *scene) { live(s); s.config["RANDOMIZE_MEMORY"] = false }, "", ""},
		"live, four levels":     {kernel{release: "7.2.1"}, 112, live, certain, "LA57"},
		"live, five levels":     {kernel{release: "7.2.1"}, 112, func(s *scene) { live(s); s.fiveLevels = true }, "", ""},
		"pinned after all":      {kernel{release: ubuntu68}, 32, func(s *scene) { s.saved = false }, "", ""},
		"pinned by chance":      {kernel{release: rhel94}, 32, func(s *scene) { s.saved = false }, likely, "next boot"},
		"refused":               {kernel{release: rhel94}, 32, func(s *scene) { s.saved = false; s.pinFails(fmt.Errorf("x (%w)", unix.ERANGE)) }, certain, "nokaslr"},
		"refused without KASLR": {kernel{release: "7.2.1"}, 32, func(s *scene) { s.saved = false; s.pinFails(unix.ERANGE) }, certain, "map.\n# Try to lower"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene()
			s.saved, s.Kernel, s.KernelBuild, s.Distribution = true, c.kernel.release, c.kernel.build, p2p.Distribution{}
			s.gpu.BARs[1].Address = uint64(c.tibs * tib)
			if c.change != nil {
				c.change(s)
			}
			if got, text := about(t, s.judge(), "bar-"); got != c.want || !strings.Contains(text, c.says) {
				t.Errorf("want %q with %q, got %q: %s", c.want, c.says, got, text)
			}
		})
	}
}

func init() {
	ruleCases["a high BAR"] = ruleCase{"error software bar-beyond-direct-map", func(s *scene) { s.saved, s.Kernel, s.gpu.BARs[1].Address = true, "6.12.40-amd64", 32*tib }, ""}
	ruleCases["a high BAR on some kernel"] = ruleCase{"warning software bar-high", func(s *scene) { s.saved, s.Kernel, s.gpu.BARs[1].Address = true, "", 32*tib }, ""}
}
