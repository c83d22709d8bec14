package doctor

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/p2p"
)

// A pinFault is why a GPU gets no window or, unless certain, may get none.
type pinFault struct {
	gpuFault
	certain bool
}

// checkPins explains why GPUs get no windows.
func (e *exam) checkPins() {
	if e.live != nil && len(e.gpusWhere(func(g gpuFacts) bool { return g.cuda && g.fit() && !g.pinned && g.pinErr == nil })) > 0 {
		e.Unchecked = append(e.Unchecked, "whether GPU memory can be pinned")
	}
	if e.live == nil {
		if len(e.gpusWhere(func(g gpuFacts) bool { return g.fit() && g.barAddress == 0 })) > 0 {
			e.Unchecked = append(e.Unchecked, "whether the kernel can reach the GPUs' BARs, whose addresses are not shown")
		}
		if e.machine.RegistryKeys == nil && len(e.gpusWhere(gpuFacts.fit)) > 0 {
			e.Unchecked = append(e.Unchecked, "the registry keys of NVIDIA's driver, which are not shown")
		}
	}
	var causes groups[pinFault, p2p.Address]
	var lost []p2p.Address
	for _, g := range e.gpus {
		for _, cause := range e.pinFaults(g) {
			if causes.add(cause, g.Address); cause.certain {
				lost = append(lost, g.Address)
			}
		}
	}
	for cause, gpus := range causes.all {
		severity := Warning
		if cause.certain {
			severity = e.forGPUs(lost)
		}
		category := Software
		if cause.code == "bar-offset" {
			category = Hardware
		}
		e.addFor(severity, category, cause.code, gpus, cause.problem, cause.fix)
	}
}

// pinFaults gives every cause that is known, so that one reboot mends them all.
func (e *exam) pinFaults(g gpuFacts) (faults []pinFault) {
	if !g.fit() || e.otherArch() != "" {
		return nil
	}
	for _, fault := range []pinFault{e.directMapFault(g, errors.Is(g.pinErr, unix.ERANGE)), e.claimFault(g)} {
		if fault.code != "" {
			faults = append(faults, fault)
		}
	}
	if g.pinErr != nil && !g.claimed && !errors.Is(g.pinErr, unix.ERANGE) {
		faults = append(faults, pinFault{trialFault(g), true})
	}
	return faults
}

func trialFault(g gpuFacts) gpuFault {
	const pins = "# See who holds pins, and end what is not needed:\nsudo peerlane pins"
	problem := fmt.Sprintf("A trial pin got no window: %v.", g.pinErr)
	switch {
	case errors.Is(g.pinErr, unix.EADDRNOTAVAIL):
		return gpuFault{"bar-offset", problem, "# The module needs equal bus and CPU addresses. Try a slot under another host bridge, or newer firmware."}
	case errors.Is(g.pinErr, gpu.ErrBARFull):
		return gpuFault{"bar-full", problem, pins}
	case errors.Is(g.pinErr, unix.EDQUOT):
		return gpuFault{"pin-quota", problem, script(pins, "# Or restore the default quota, in MiB:", "echo 4194304 | sudo tee /sys/module/peerlane/parameters/quota_mib")}
	case errors.As(g.pinErr, new(gaps)):
		return gpuFault{"no-window", problem, script("# For a cache type: stop the display server, and unload nvidia-drm, which maps parts of the BAR.",
			"# For misaligned blocks: "+alignBAR, "sudo grep . /sys/kernel/debug/x86/pat_memtype_list")}
	}
	return gpuFault{"pin-failed", problem, "# The kernel log may say more:\nsudo dmesg | grep -E 'peerlane|NVRM'"}
}

// gaps is why a pin that succeeded has no window.
type gaps string

func (g gaps) Error() string { return string(g) }
