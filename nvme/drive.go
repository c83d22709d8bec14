package nvme

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// A path is one controller's view of a namespace, as sysfs directories.
type path struct{ controller, disk string }

// disk handles a device that is neither a partition, md nor device-mapper.
func (w *walker) disk(dir string) layout {
	drive := Drive{Name: filepath.Base(dir)}
	paths, isNVMe := namespacePaths(dir)
	switch {
	case !isNVMe:
		w.refuse(ObstacleNotNVMe, "%s: it is %s, not an NVMe drive", drive.Name, describeDisk(dir))
		if len(slaves(dir)) > 0 {
			return w.opaque(dir)
		}
	case len(paths) == 0:
		w.refuse(ObstacleUnknown, "%s: no controller has a path to it", drive.Name)
	}

	w.noteLimits(dir)
	var addresses []string
	for _, p := range paths {
		c := w.controller(drive.Name, p.controller)
		drive.Controllers = append(drive.Controllers, c)
		w.noteLink(c.Address)
		address := attribute(p.controller, "address")
		switch c.Transport {
		case "pcie":
			address = c.Address.String()
		case "rdma":
			address += "," + c.NIC + "," + c.Address.String()
		}
		addresses = append(addresses, c.Transport+":"+address)
		if p.disk != dir {
			w.noteLimits(p.disk)
			w.checkQueue(p.disk)
		}
	}
	w.checkPaths(drive)
	// Cheap drives share one WWID; the addresses and the NSID tell them apart.
	slices.Sort(addresses)
	drive.ID = strings.Join(append([]string{cmp.Or(attribute(dir, "wwid"), drive.Name), attribute(dir, "nsid")}, addresses...), "|")

	w.volume.Drives = append(w.volume.Drives, drive)
	return driveLayout(len(w.volume.Drives) - 1)
}

// namespacePaths finds the controllers that serve a disk. The numbers in
// "nvme0n1" mean nothing: under native multipath the disk's parent is a
// subsystem, and each of its controllers holds a hidden disk for every
// namespace attached to it.
func namespacePaths(dir string) (paths []path, isNVMe bool) {
	parent := filepath.Dir(dir)
	if !exists(parent, "subsysnqn") {
		return nil, false
	}
	if exists(parent, "transport") {
		return []path{{parent, dir}}, true
	}
	nsid := number(dir, "nsid")
	for _, link := range listDir(parent, "nvme") {
		controller, err := filepath.EvalSymlinks(link)
		if err != nil || controller == link {
			continue // a controller that has gone, or one of the subsystem's own disks
		}
		for _, disk := range listDir(controller, "nvme") {
			// Where an NSID cannot be read, a path too many is the safe mistake.
			if id := number(disk, "nsid"); exists(disk, "queue") && (id == nsid || id < 0 || nsid < 0) {
				paths = append(paths, path{controller, disk})
				break
			}
		}
	}
	return paths, true
}

func (w *walker) controller(drive, dir string) Controller {
	c := Controller{Name: filepath.Base(dir), Transport: attribute(dir, "transport")}
	switch c.Transport {
	case "pcie":
		// The link leads to the function itself, also inside a VMD domain.
		function, err := filepath.EvalSymlinks(filepath.Join(dir, "device"))
		if err == nil {
			c.Address, err = p2p.ParseAddress(filepath.Base(function))
		}
		if err != nil {
			w.refuse(ObstacleUnknown, "%s: sysfs gives no PCI address for its controller %s", drive, c.Name)
		} else {
			w.checkBounce(drive, function, c.Address)
		}
	case "rdma":
		w.remote(drive, dir, &c)
	case "":
		w.refuse(ObstacleUnknown, "%s: sysfs gives no transport for its controller %s", drive, c.Name)
	default:
		w.refuse(ObstacleTransport, "%s: its controller %s uses the %s transport, not PCIe or RDMA", drive, c.Name, c.Transport)
	}
	return c
}

func (w *walker) checkBounce(drive, function string, address p2p.Address) {
	if cause := w.bounceCause(function); cause != "" {
		w.refuse(ObstacleBounce, "%s: DMA by %s may go through a bounce buffer: %s", drive, address, cause)
	}
}

func (w *walker) noteLink(function p2p.Address) {
	if dir := w.path("sys/bus/pci/devices", function.String()); function != (p2p.Address{}) && !w.linked[function] {
		link := p2p.Link{Width: int(max(number(dir, "current_link_width"), 0))}
		_, _ = fmt.Sscan(attribute(dir, "current_link_speed"), &link.GTps)
		w.linked[function] = true
		w.volume.LinkGBps += link.GBps(0)
	}
}

func (w *walker) noteLimits(dir string) {
	v := &w.volume
	if n := number(dir, "queue/max_sectors_kb") << 10; n > 0 {
		v.MaxTransfer = min(cmp.Or(v.MaxTransfer, n), n)
	}
	if n := int(number(dir, "queue/max_segments")); n > 0 {
		v.MaxSegments = min(cmp.Or(v.MaxSegments, n), n)
	}
}

func describeDisk(dir string) string {
	if exists(dir, "loop") {
		return "a loop device"
	}
	if driver, err := filepath.EvalSymlinks(filepath.Join(dir, "device/driver")); err == nil {
		return "driven by " + filepath.Base(driver)
	}
	return "a virtual device"
}
