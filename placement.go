package peerlane

import (
	"cmp"
	"os"
	"slices"
	"syscall"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/nvme"
	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/p2p/report"
)

// RankedGPU is one GPU's standing for the drives under a path.
type RankedGPU struct {
	// Ordinal is CUDA's number for it, after CUDA_VISIBLE_DEVICES.
	Ordinal int
	// Rank is 0 for the best. GPUs that are equally good share a rank.
	Rank int
	// Verdict is the worst over the drives, and [p2p.Unsupported] if the storage
	// itself rules peer-to-peer out. It speaks of the path alone: the module, the
	// GPU and the proof can still make a transfer step down.
	Verdict p2p.Verdict

	_ struct{}
}

// BestGPUs ranks every GPU for a file, directory or block device, best first. The
// worst path to any of its drives decides, as it does a striped read's speed. For a
// remote drive, that is the path to its NIC.
// Where peer-to-peer is impossible, the first is still the nearest for staging.
// It starts CUDA but makes no context.
func (m *Manager) BestGPUs(path string) ([]RankedGPU, error) {
	volume, err := inspect(path)
	if err != nil {
		return nil, err
	}
	count, err := gpu.Count()
	if err != nil {
		return nil, err
	}
	addresses := make([]p2p.Address, count)
	for ordinal := range addresses {
		properties, err := gpu.Describe(ordinal)
		if err != nil {
			return nil, err
		}
		addresses[ordinal] = properties.Address
	}
	wanted := slices.Clone(addresses)
	for _, drive := range volume.Drives {
		for _, controller := range drive.Controllers {
			wanted = append(wanted, controller.Address)
		}
	}
	machine, err := m.topology.Machine(wanted...)
	if err != nil {
		return nil, err
	}
	return rankGPUs(machine, volume, addresses), nil
}

// liveMachine reads the PCIe tree that routes are decided on.
func liveMachine() (*p2p.Machine, error) {
	var options report.Options
	if module, err := gpu.OpenModule(); err == nil {
		defer module.Close()
		options.ACS = module.ACS
	}
	count, _ := gpu.Count()
	for ordinal := range count {
		if properties, err := gpu.Describe(ordinal); err == nil {
			options.GPUs = append(options.GPUs, properties.Address)
		}
	}
	return report.Live(options)
}

func inspect(path string) (*nvme.Volume, error) {
	// Without O_NONBLOCK, opening a FIFO would wait for a writer.
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return nvme.Inspect(f)
}

// rankGPUs is given the GPUs' addresses by ordinal.
func rankGPUs(machine *p2p.Machine, volume *nvme.Volume, addresses []p2p.Address) []RankedGPU {
	ranked := make([]RankedGPU, len(addresses))
	paths := make([][]p2p.Pair, len(addresses)) // each GPU's, worst first
	for ordinal, address := range addresses {
		for _, drive := range volume.Drives {
			for _, controller := range drive.Controllers {
				if controller.Software {
					paths[ordinal] = append(paths[ordinal], p2p.Pair{B: address, Verdict: p2p.Unknown, Distance: p2p.UnknownDistance})
				} else if controller.Address != (p2p.Address{}) {
					paths[ordinal] = append(paths[ordinal], machine.Pair(controller.Address, address))
				}
			}
		}
		slices.SortFunc(paths[ordinal], func(p, q p2p.Pair) int { return machine.Compare(q, p) })
		ranked[ordinal] = RankedGPU{Ordinal: ordinal, Verdict: p2p.Unsupported}
		if volume.Obstacle == nil && len(paths[ordinal]) > 0 {
			ranked[ordinal].Verdict = paths[ordinal][0].Verdict
		}
	}
	order := func(g, h RankedGPU) int {
		return slices.CompareFunc(paths[g.Ordinal], paths[h.Ordinal], machine.Compare)
	}
	slices.SortStableFunc(ranked, order)
	for i := 1; i < len(ranked); i++ {
		ranked[i].Rank = ranked[i-1].Rank + cmp.Compare(order(ranked[i], ranked[i-1]), 0)
	}
	return ranked
}
