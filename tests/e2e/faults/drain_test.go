//go:build e2e

package faults

import (
	"os/exec"
	"slices"
	"testing"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// Nobody is left to collect a dead owner's reads. When the drive gives them up, its memory must still come back.
func TestFaultsDrainEndsWithTheDrive(t *testing.T) {
	rigtest.Need(t, "faults")
	t.Setenv("PEERLANE_TRY_UNLISTED", "1")
	module := must(gpu.OpenModule())
	defer module.Close()
	v := raw
	for _, fault := range []string{"Surprise", "Reset"} {
		t.Run(fault, func(t *testing.T) {
			allocations := standin.Allocations(t)
			owner := exec.CommandContext(t.Context(), "peerlane", append([]string{"load"}, v.longLoad(v.sample(t))...)...)
			v.throttle(t, crawl)
			check(t, owner.Start())
			rigtest.Await(t, "the owner's reads", func() bool { return v.reading() > 4 })
			check(t, owner.Process.Kill())
			// A thread of the owner may stay in the kernel until its read ends.
			defer owner.Wait()
			rigtest.Await(t, "a draining pin", func() bool {
				return slices.ContainsFunc(must(module.Pins()), func(p gpu.PinRecord) bool { return p.Draining })
			})
			if v.reading() == 0 || standin.Allocations(t) == allocations {
				t.Fatalf("the owner has left %d reads, and %d allocations", v.reading(), standin.Allocations(t)-allocations)
			}

			if fault == "Reset" {
				v.reset(t, "device/reset_controller")
			} else {
				defer v.bays[0].Yank(t)()
			}
			v.throttle(t, 0)
			rigtest.Await(t, "the driver to have its memory back", func() bool { return standin.Allocations(t) == allocations })
			if n := v.reading(); n > 0 {
				t.Errorf("the memory is back with %d reads in flight", n)
			}
			rigtest.Await(t, "the pins to end", func() bool { return len(must(module.Pins())) == 0 && standin.Pins(t) == 0 })
		})
	}
}
