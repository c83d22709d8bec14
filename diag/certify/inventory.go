package certify

import (
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/uring"
	"github.com/peerlane/peerlane/nvme"
	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/p2p/report"
)

// describe fills in the hardware and software. It picks each fact by name, so
// that nothing which identifies the machine can slip in.
func (r *Report) describe(gpus []gpu.Properties, scratches []*scratch) {
	s := &r.System
	note := func(what string, err error) {
		if err != nil {
			s.Notes = append(s.Notes, what+": "+err.Error())
		}
	}
	var uname unix.Utsname
	if unix.Uname(&uname) == nil {
		s.Kernel = unix.ByteSliceToString(uname.Release[:])
	}
	s.Peerlane, s.Module = ownVersion(), attribute("/sys/module/peerlane", "version")
	s.TryUnlisted, _ = strconv.ParseBool(os.Getenv("PEERLANE_TRY_UNLISTED"))
	note("io_uring cannot be used", uring.Probe())
	inventory, err := gpu.TakeInventory()
	note("NVML gave no answer", err)
	s.GPUDriver = inventory.Driver

	var options report.Options
	r.GPUs = make([]GPU, len(gpus))
	for i, g := range gpus {
		r.GPUs[i] = GPU{Ordinal: g.Ordinal, Name: g.Name, Address: g.Address, Memory: g.Memory}
		options.GPUs = append(options.GPUs, g.Address)
		for _, card := range inventory.Cards {
			if card.Address == g.Address {
				r.GPUs[i].BAR1 = int64(card.BAR1)
			}
		}
	}
	if module, err := gpu.OpenModule(); err == nil {
		defer module.Close()
		options.ACS = module.ACS
	}
	machine, err := report.Live(options)
	if note("the PCIe tree cannot be read", err); err == nil {
		s.CPU, s.Guest = machine.CPU, new(machine.Guest)
	}
	for _, scratch := range scratches {
		d := Directory{Path: scratch.dir, FileSystem: scratch.volume.FileSystem, Device: scratch.volume.Name}
		for _, drive := range scratch.volume.Drives {
			for _, controller := range drive.Controllers {
				d.Drives = append(d.Drives, describeController(controller, machine, r.GPUs))
			}
		}
		r.Directories = append(r.Directories, d)
	}
}

func describeController(c nvme.Controller, machine *p2p.Machine, gpus []GPU) Controller {
	dir := filepath.Join("/sys/class/nvme", c.Name)
	out := Controller{Name: c.Name, Transport: c.Transport, Model: attribute(dir, "model"), Firmware: attribute(dir, "firmware_rev")}
	if c.Transport != "pcie" {
		return out
	}
	if out.Address = &c.Address; machine == nil {
		return out
	}
	device, _ := machine.Device(c.Address)
	out.IOMMU = device.IOMMU
	for _, g := range gpus {
		pair := machine.Pair(g.Address, c.Address)
		out.Paths = append(out.Paths, Path{GPU: g.Ordinal, Distance: pair.Distance, Verdict: pair.Verdict, GBps: pair.GBps})
	}
	return out
}

func attribute(dir, name string) string {
	text, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(text))
}

// ownVersion finds this module's version, in whichever program it is linked into.
func ownVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, module := range append(info.Deps, &info.Main) {
			if module.Path == "github.com/peerlane/peerlane" {
				return module.Version
			}
		}
	}
	return ""
}
