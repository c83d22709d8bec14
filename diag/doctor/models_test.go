package doctor

import (
	"testing"

	"github.com/peerlane/peerlane/p2p"
)

func TestEitherClueTellsTheModel(t *testing.T) {
	for _, c := range []struct {
		want model
		id   uint16
		// As lspci names it, then as the driver does.
		names []string
	}{
		{modelTooOld, 0x102d, []string{"GK210GL [Tesla K80]", "Tesla K80"}},
		{modelTooOld, 0x15f8, []string{"GP100GL [Tesla P100 PCIe 16GB]", "Tesla P100-PCIE-16GB"}},
		{modelTooOld, 0x1bb1, []string{"GP104GL [Quadro P4000]", "Quadro P4000"}},
		{modelTooOld, 0x1d81, []string{"GV100 [TITAN V]", "NVIDIA TITAN V"}},
		{modelTooOld, 0x1df6, []string{"GV100GL [Tesla V100S PCIe 32GB]", "Tesla V100S-PCIE-32GB"}},
		{modelConsumer, 0x1e02, []string{"TU102 [TITAN RTX]", "NVIDIA TITAN RTX"}},
		{modelConsumer, 0x20c2, []string{"GA100 [CMP 170HX]"}},
		{modelConsumer, 0x2507, []string{"GA106 [Geforce RTX 3050]"}},
		{modelConsumer, 0x2684, []string{"AD102 [GeForce RTX 4090]", "NVIDIA GeForce RTX 4090"}},
		{modelConsumer, 0x2b85, []string{"GB202 [GeForce RTX 5090]"}},
		{modelAble, 0x1eb8, []string{"TU104GL [Tesla T4]", "Tesla T4"}},
		{modelAble, 0x1e30, []string{"TU102GL [Quadro RTX 6000/8000]", "Quadro RTX 8000"}},
		{modelAble, 0x20b2, []string{"GA100 [A100 SXM4 80GB]", "NVIDIA A100-SXM4-80GB"}},
		{modelAble, 0x2230, []string{"GA102GL [RTX A6000]", "NVIDIA RTX A6000"}},
		{modelAble, 0x2329, []string{"GH100 [H20]", "NVIDIA H20"}},
		{modelAble, 0x233b, []string{"GH100 [H200 NVL]", "NVIDIA H200 NVL"}},
		{modelAble, 0x26b1, []string{"AD102GL [RTX 6000 Ada Generation]", "NVIDIA RTX 6000 Ada Generation"}},
		{modelAble, 0x26b9, []string{"AD102GL [L40S]", "NVIDIA L40S"}},
		{modelAble, 0x2901, []string{"GB100 [B200]", "NVIDIA B200"}},
		{modelAble, 0x2bb5, []string{"GB202GL [RTX PRO 6000 Blackwell Server Edition]"}},
		{modelAble, 0x3182, []string{"GB110 [B300 SXM6 AC]", "NVIDIA B300 SXM6 AC"}},
		{modelCoherent, 0x2348, []string{"GH100 [GH200 144G HBM3e]", "NVIDIA GH200 144G HBM3e"}},
		{modelCoherent, 0x2941, []string{"GB100 [HGX GB200]", "NVIDIA GB200"}},
		{modelCoherent, 0x31a1, []string{"GB110 [GB300 MaxQ]", "NVIDIA GB300"}},
		{modelUnified, 0x2e12, []string{"GB20B [GB10]", "NVIDIA GB10"}},
		{modelUnified, 0x2b00, []string{"GB10B [Jetson AGX Thor]", "NVIDIA Thor"}},
		// A chip's name does not tell its boards apart.
		{modelUnknown, 0x4321, []string{"", "NVIDIA Corporation Device 4321", "GH100", "GA102", "NVIDIA Graphics Device"}},
	} {
		devices := []p2p.Device{{Vendor: vendorNVIDIA, ID: c.id}}
		for _, name := range c.names {
			devices = append(devices, p2p.Device{Model: name}, p2p.Device{Vendor: vendorNVIDIA, ID: c.id, Model: name})
		}
		for _, d := range devices {
			if got := modelOf(d); got != c.want {
				t.Errorf("%04x %q is model %d, want %d", d.ID, d.Model, got, c.want)
			}
		}
	}
}

func init() {
	for name, c := range map[string]ruleCase{
		"a new GPU in a report": {"warning hardware gpu-unknown", func(s *scene) { s.saved, s.gpu.ID = true, 0x4321 }, "peerlane doctor"},
		"a new GPU under CUDA":  {"", func(s *scene) { s.gpu.ID = 0x4321 }, ""},
		"a GeForce that pins":   {"", func(s *scene) { s.gpu.ID = 0x2684 }, ""},
		"a GH200 under CUDA":    {"error hardware gpu-coherent", func(s *scene) { s.gpu.ID = 0x2342; s.pinFails(gaps("x")) }, ""},
		"a small BAR with no address": {"error hardware bar-unassigned",
			func(s *scene) { s.saved, s.gpu.BARs[1] = true, p2p.BAR{Index: 1, Size: 256 << 20, Unassigned: true} }, "Above 4G Decoding"},
		"no address for one of two": {"warning hardware bar-unassigned",
			func(s *scene) { s.saved, s.addGPU("0000:03:01.0", s.gpuPort).BARs[1].Unassigned = true, true }, "GPU 0000:03:01.0\n"},
	} {
		ruleCases["model: "+name] = c
	}
}
