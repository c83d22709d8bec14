package nvme

import (
	"cmp"
	"path/filepath"
	"sync"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/p2p"
)

const sectorBytes = 512

// A walker descends from one block device to its drives. It goes on past an
// obstacle, so that the drives can still be named.
type walker struct {
	*machine
	volume Volume
	seen   map[string]*layout   // by sysfs directory
	linked map[p2p.Address]bool // those that LinkGBps has counted
	// connections asks the kernel once, and only if a drive is remote.
	connections func() ([]sys.RDMAConnection, error)
}

func (m *machine) walk(top source) Volume {
	w := &walker{machine: m, seen: map[string]*layout{}, linked: map[p2p.Address]bool{}, connections: sync.OnceValues(m.listConnections)}
	links := []string{m.path("sys/dev/block", deviceNumber(top.device))}
	if top.btrfsID != "" {
		links = listDir(m.path("sys/fs/btrfs", top.btrfsID, "devices"), "")
	}
	for _, link := range links {
		if dir, err := filepath.EvalSymlinks(link); err == nil {
			w.volume.Name = cmp.Or(w.volume.Name, filepath.Base(dir))
		}
		w.volume.layout = w.device(link)
	}
	if w.volume.layout != nil {
		w.volume.Stripe = w.volume.layout.stripe
	}
	return w.volume
}

// refuse keeps the first obstacle, which is the one nearest to the file.
func (w *walker) refuse(code, format string, args ...any) {
	w.volume.Obstacle = cmp.Or(w.volume.Obstacle, obstaclef(code, format, args...))
}

// device returns the layout of the block device that a sysfs link leads to.
// A device that cannot be mapped gets an empty layout and raises an obstacle.
func (w *walker) device(link string) *layout {
	dir, err := filepath.EvalSymlinks(link)
	if err != nil {
		w.refuse(ObstacleUnknown, "block device %s is not in sysfs; is /sys mounted?", filepath.Base(link))
		return &layout{}
	}
	if l, ok := w.seen[dir]; ok {
		return l
	}
	l := &layout{}
	w.seen[dir] = l
	switch {
	case exists(dir, "partition"):
		*l = w.partition(dir)
	case exists(dir, "md"):
		*l = w.array(dir)
	case exists(dir, "dm"):
		*l = w.mapped(dir)
	default:
		*l = w.disk(dir)
	}
	// Stacked devices inherit these from below, so the drive is asked first.
	w.checkQueue(dir)
	return l
}

func (w *walker) partition(dir string) layout {
	disk := w.device(filepath.Dir(dir))
	start, size := number(dir, "start"), number(dir, "size")
	if start < 0 || size < 0 {
		w.refuse(ObstacleUnknown, "%s: sysfs does not say where the partition lies", filepath.Base(dir))
		return layout{}
	}
	return layoutOf(linear(0, size*sectorBytes, disk, start*sectorBytes))
}

// opaque visits the devices under one that has been refused.
func (w *walker) opaque(dir string) layout {
	for _, link := range slaves(dir) {
		w.device(link)
	}
	return layout{}
}

func slaves(dir string) []string { return listDir(filepath.Join(dir, "slaves"), "") }

func (w *walker) checkQueue(dir string) {
	name := filepath.Base(dir)
	if format := attribute(dir, "integrity/format"); format != "" && format != "none" {
		w.refuse(ObstacleIntegrity, "%s: its sectors carry integrity metadata (%s), for which the CPU may read the data; use a format without metadata", name, format)
	}
	if number(dir, "queue/stable_writes") > 0 {
		w.refuse(ObstacleStableWrites, "%s: it asks for stable writes (queue/stable_writes), so the kernel may copy the data", name)
	}
}
