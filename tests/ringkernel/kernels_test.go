package ringkernel

import (
	"os"
	"os/exec"
	"testing"

	"github.com/peerlane/peerlane/tests/capi"
)

func TestKernelsOnTheCPU(t *testing.T) {
	const cpu Build = "cpu"
	capi.Output(t, exec.Command("make", "-C", capi.Root(t), "build/ring/cpu/kernels.so"))
	// A cached result stands until a file that the test looked at changes.
	for _, path := range []string{cpu.path(t, "kernels.so"), "../../cgo/peerlane_ring.cuh", "../../examples/ring/echo.cuh"} {
		if _, err := os.Stat(path); err != nil {
			t.Fatal(err)
		}
	}
	cpu.CheckKernels(t, 10)
}
