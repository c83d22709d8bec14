package topo

import (
	"fmt"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/p2p/report"
)

// Survey reads this machine as [report.Open] does. It adds the GPUs' names and
// fabric links from NVML, and ACS from the kernel module. Neither is required.
func Survey() (*p2p.Machine, error) {
	inventory, nvmlErr := gpu.TakeInventory()
	options := report.Options{GPUDriver: inventory.Driver}
	for _, card := range inventory.Cards {
		options.GPUs = append(options.GPUs, card.Address)
		options.Known = append(options.Known, p2p.Device{Address: card.Address, Model: card.Name, Fabric: card.Fabric})
	}
	if module, err := gpu.OpenModule(); err == nil {
		defer module.Close()
		options.ACS = module.ACS
	}
	m, err := report.Open(nil, options)
	if err == nil && nvmlErr != nil {
		m.Warnings = append(m.Warnings, fmt.Sprintf("NVLink and C2C links are unknown: %v.", nvmlErr))
	}
	return m, err
}
