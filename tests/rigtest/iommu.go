package rigtest

import (
	"os"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// IOMMU reports whether the test runs in the rig with an IOMMU that translates every device's DMA.
// All traffic then crosses the host bridge; docs/rig.md says on which machines that is trusted.
func IOMMU() bool { return os.Getenv(wire.IOMMUVariable) != "" }
