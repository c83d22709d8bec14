package doctor

import (
	"strings"
	"testing"
)

func TestTheOneKeyToDrop(t *testing.T) {
	const guide = "RMForceStaticBar1=1;ForceP2P=0;RmForceDisableIomapWC=1"
	const certain, likely = "error bar-claimed", "warning bar-claimed"
	taken := func(s *scene) {
		s.saved = false
		s.card(func(g *gpuFacts) { g.pinned, g.pinErr, g.claimed = false, gaps("x"), true })
	}
	for name, c := range map[string]struct {
		driver, keys string
		change       func(*scene)
		want, drop   string
	}{
		"580":                   {"580.65.06", guide, nil, certain, keyNoWC},
		"575":                   {"575.64.05", guide, nil, certain, keyStaticBAR},
		"565":                   {"565.57.01", guide, nil, certain, keyStaticBAR},
		"560":                   {"560.35.03", guide, nil, "", ""},
		"580, mended":           {"580.65.06", "RMForceStaticBar1=1;ForceP2P=0", nil, "", ""},
		"575, mended":           {"575.64.05", "ForceP2P=0;RmForceDisableIomapWC=1", nil, "", ""},
		"static by default":     {"580.65.06", "RmForceDisableIomapWC=1", nil, likely, keyNoWC},
		"static if it fits":     {"570.86.15", "RMForceStaticBar1=2", nil, likely, keyStaticBAR},
		"never static":          {"580.65.06", "RMForceStaticBar1=0;RmForceDisableIomapWC=1", nil, "", ""},
		"another spelling":      {"580.65.06", "rmforcestaticbar1=0x1; RMFORCEDISABLEIOMAPWC = 0x1", nil, certain, keyNoWC},
		"set, then unset":       {"580.65.06", guide + ";RmForceDisableIomapWC=0", nil, "", ""},
		"a small BAR":           {"580.65.06", guide, func(s *scene) { s.gpu.BARs[1].Size = 256 << 20 }, "", ""},
		"Debian has no P2PDMA":  {"580.65.06", guide, func(s *scene) { s.Kernel = "6.12.73+deb13-amd64" }, "", ""},
		"an unknown kernel":     {"580.65.06", guide, func(s *scene) { s.Kernel = "" }, likely, keyNoWC},
		"live, before a trial":  {"580.65.06", guide, func(s *scene) { s.saved, s.config["PCI_P2PDMA"] = false, true; s.untried() }, certain, keyNoWC},
		"live, without P2PDMA":  {"580.65.06", guide, func(s *scene) { s.saved = false; s.untried() }, "", ""},
		"live, pinned":          {"580.65.06", guide, func(s *scene) { s.saved, s.config["PCI_P2PDMA"] = false, true }, "", ""},
		"live, taken":           {"595.45.04", guide, taken, certain, keyNoWC},
		"live, taken by no key": {"570.86.15", "", taken, certain, ""},
		"with a high BAR":       {"580.65.06", guide, func(s *scene) { s.gpu.BARs[1].Address = 32 * tib }, "error bar-beyond-direct-map, " + certain, keyNoWC},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene()
			s.saved, s.Kernel, s.GPUDriver, s.RegistryKeys = true, ubuntu68, c.driver, strings.Split(c.keys, ";")
			if c.change != nil {
				c.change(s)
			}
			got, text := about(t, s.judge(), "bar-")
			named := strings.Contains(text, "# Drop "+c.drop+" ") && strings.Contains(text, keyNoWC) != strings.Contains(text, keyStaticBAR)
			if got != c.want || named != (c.drop != "") {
				t.Errorf("want %q and the key %q, got %q: %s", c.want, c.drop, got, text)
			}
		})
	}
}

func init() {
	ruleCases["nvidia-uvm"] = ruleCase{"error software bar-claimed",
		func(s *scene) { s.card(func(g *gpuFacts) { g.pinned, g.pinErr, g.claimed = false, gaps("x"), true }) }, "RMForceStaticBar1=0"}
}
