package wire

// The guest's environment has these variables, set to 1, under the options of the same names.
const (
	IOMMUVariable = "PEERLANE_RIG_IOMMU"
	DebugVariable = "PEERLANE_RIG_DEBUG"
)
