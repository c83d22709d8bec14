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

	const leak = "warning software kernel-page-leak"
	for release, want := range map[string]string{
		"6.18.6": "", "6.18.7": leak, "6.18.38": leak, "6.18.39": "", "6.19.14": leak,
		"7.0.0-14-generic": leak, "7.1.3": leak, "7.1.4": "", "7.2.0": "",
	} {
		ruleCases["Linux "+release] = ruleCase{want, func(s *scene) { s.Kernel = release }, ""}
	}
}
