//go:build e2e

package module

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/internal/sys"
)

const pciDevices = "/sys/bus/pci/devices/"

var absentDevice = sys.PCI{Bus: 0xee, Devfn: 0x55}

func readText(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	check(t, err)
	return strings.TrimSpace(string(text))
}

func parsePCI(t testing.TB, name string) (address sys.PCI) {
	t.Helper()
	var slot, function uint8
	_, err := fmt.Sscanf(name, "%x:%x:%x.%x", &address.Domain, &address.Bus, &slot, &function)
	check(t, err)
	address.Devfn = slot<<3 | function
	return address
}

// devicesOfClass returns the names of the PCI functions of a class, in address order.
func devicesOfClass(t testing.TB, class string) (names []string) {
	t.Helper()
	paths, _ := filepath.Glob(pciDevices + "*")
	for _, path := range paths {
		if strings.HasPrefix(readText(t, path+"/class"), "0x"+class) {
			names = append(names, filepath.Base(path))
		}
	}
	if len(names) == 0 {
		t.Fatal("no PCI device of class ", class)
	}
	return names
}

// translated reports whether an IOMMU translates a function's DMA.
func translated(t testing.TB, name string) bool {
	path := pciDevices + name + "/iommu_group/type"
	_, err := os.Stat(path)
	return err == nil && strings.HasPrefix(readText(t, path), "DMA")
}

var foundGPU string

func gpuName(t testing.TB) string {
	if foundGPU == "" {
		foundGPU = devicesOfClass(t, "0500")[0]
	}
	return foundGPU
}

func gpuAddress(t testing.TB) sys.PCI   { return parsePCI(t, gpuName(t)) }
func driveAddress(t testing.TB) sys.PCI { return parsePCI(t, devicesOfClass(t, "0108")[0]) }

// gpuBAR returns the first and last address of the GPU's memory.
func gpuBAR(t testing.TB) (first, last uint64) {
	t.Helper()
	line := strings.Split(readText(t, pciDevices+gpuName(t)+"/resource"), "\n")[2]
	_, err := fmt.Sscanf(line, "0x%x 0x%x", &first, &last)
	check(t, err)
	return first, last
}
