package doctor

import (
	"strconv"
	"strings"
)

// From driver 565 on, nvidia-uvm gives a static BAR1 struct pages of its own, if the
// kernel has CONFIG_PCI_P2PDMA. From 580 on, BAR1 is static by default wherever the
// GPU's memory fits in it, but is claimed only if write-combining is off. NVIDIA's
// guide to GPUDirect Storage has users set both keys.
const (
	keyStaticBAR = "RMForceStaticBar1"
	keyNoWC      = "RmForceDisableIomapWC"

	staticOff, staticOn, staticIfItFits = 0, 1, 2
)

// registryKey reads a key as the driver does: in any case, in any base, and the last one.
func (f *facts) registryKey(name string) (value uint64, set bool) {
	for _, setting := range f.machine.RegistryKeys {
		if key, text, _ := strings.Cut(strings.ReplaceAll(setting, " ", ""), "="); strings.EqualFold(key, name) && text != "" {
			value, _ = strconv.ParseUint(text, 0, 32)
			set = true
		}
	}
	return value, set
}

// claimingKey returns the key without which the driver would leave the BAR alone, if
// there is one, and whether the keys force a claim on a GPU of any size.
func (f *facts) claimingKey() (key string, forced bool) {
	static, chosen := f.registryKey(keyStaticBAR)
	noWC, _ := f.registryKey(keyNoWC)
	switch driver := parseVersion(f.machine.GPUDriver); {
	case driver.known() && driver.before(565), chosen && static == staticOff:
	case !driver.before(580):
		if noWC == 1 {
			return keyNoWC, static == staticOn
		}
	case static == staticOn, static == staticIfItFits:
		return keyStaticBAR, static == staticOn && driver.known()
	}
	return "", false
}

// claimFault says whether nvidia-uvm has taken a GPU's BAR or, before a trial, will.
func (f *facts) claimFault(g gpuFacts) pinFault {
	const code = "bar-claimed"
	key, forced := f.claimingKey()
	drop := script("# Drop "+key+" from NVreg_RegistryDwords, keep the other keys, and reboot. NVIDIA's own GPUDirect Storage then loses its P2PDMA mode.",
		"sudoedit $(grep -rlis "+key+" /etc/modprobe.d)", f.rebuildInitramfs())
	switch {
	case strings.Contains(strings.Join(f.machine.CommandLine, " "), "nvidia.NVreg_RegistryDwords="):
		drop = script(drop, "# The kernel command line sets nvidia.NVreg_RegistryDwords too: drop the key there.")
	case key == keyStaticBAR && f.machine.GPUDriver == "":
		drop = script(drop, "# That is for drivers 565 to 575. From 580 on, drop "+keyNoWC+" in its place.")
	}
	p2pdma, sure := f.p2pdma()
	switch {
	case g.pinned:
	case g.claimed && key != "":
		return pinFault{gpuFault{code, "The registry key " + key + " has made nvidia-uvm claim the whole BAR, which can then have no windows.", drop}, true}
	case g.claimed:
		return pinFault{gpuFault{code, "Another driver, normally nvidia-uvm, has given the whole BAR struct pages of its own, so it can have no windows.",
			script("# nvidia-uvm does so only with a static BAR1. Turn that off, and reboot. Join any other NVreg_RegistryDwords to this one with semicolons.",
				f.nvidiaOption("NVreg_RegistryDwords="+keyStaticBAR+"=0"))}, true}
	case key == "", g.pinErr != nil, sure && !p2pdma, g.bar > 0 && (g.bar <= smallBAR || g.bar < g.memory):
	default:
		return pinFault{gpuFault{code, "The registry key " + key + " makes nvidia-uvm claim the whole BAR" +
			when(!forced, " of a GPU whose memory fits in it") + when(!sure, ", if the kernel has CONFIG_PCI_P2PDMA") +
			". The BAR can then have no windows.", drop}, forced && sure}
	}
	return pinFault{}
}
