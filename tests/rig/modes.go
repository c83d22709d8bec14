package main

import (
	"slices"
	"strings"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// debugArgs turn on the slab allocator's checks, red zones and poison, and page poisoning. Asked for
// init_on_alloc too, the kernel logs that poisoning overrides it, which the guest looks for.
const debugArgs = "slub_debug=FZP page_poison=1 init_on_alloc=1"

func (m machine) hasIOMMU() bool { return strings.Contains(m.kernel, "intel_iommu=on") }

// withIOMMU adds an Intel IOMMU that translates.
//
// Translation sends all traffic through the host bridge. A machine that is just one switch gets a
// trusted bridge, so that its transfers stay direct. In the others the bridge is what is tested.
func (m machine) withIOMMU() machine {
	if m.hasIOMMU() {
		return m
	}
	m.qemu = slices.Concat([]string{"-device", "intel-iommu,intremap=off,aw-bits=48"}, m.qemu)
	m.kernel += " intel_iommu=on iommu.passthrough=0"
	if len(slices.Concat(m.nodes...)) == 1 {
		m.cpu = amdCPU
	}
	return m
}

// modes returns the variables that tell the guest what to verify, and the tests what to expect.
func (o options) modes() (env []string) {
	if o.machine.hasIOMMU() {
		env = append(env, wire.IOMMUVariable+"=1")
	}
	if o.debug {
		env = append(env, wire.DebugVariable+"=1")
	}
	return env
}
