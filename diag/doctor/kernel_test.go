package doctor

import (
	"fmt"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/sys"
)

func (s *scene) refuse(reason sys.Refusal) {
	s.module.err = fmt.Errorf("%w: %w", gpu.ErrMachineRefused, reason)
}

// Each refusal of the module is shown with its own reason, and no other.
func init() {
	for name, c := range map[string]ruleCase{
		"arm64":                  {"error hardware architecture", func(s *scene) { s.arch = "arm64"; s.refuse(sys.RefusalArch) }, "is arm64. The module makes windows only on x86-64"},
		"arm64, under emulation": {"error software module-unusable", func(s *scene) { s.refuse(sys.RefusalArch) }, "only on x86-64"},
		"SME":                    {"error software memory-encryption", func(s *scene) { s.refuse(sys.RefusalMemEncrypt) }, "Memory encryption is on"},
		"SEV":                    {"error software memory-encryption", func(s *scene) { s.Guest = true; s.refuse(sys.RefusalMemEncrypt) }, "can only stage"},
		"a newer reason":         {"error software module-unusable", func(s *scene) { s.refuse(77) }, "its reason, 77,"},
	} {
		ruleCases["refusal: "+name] = c
	}
}
