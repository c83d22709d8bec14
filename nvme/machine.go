package nvme

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/peerlane/peerlane/internal/sys"
)

// A machine reads /sys, /proc, /run and /dev under a root, and remembers the
// stacks that it has walked.
type machine struct {
	root            string
	listConnections func() ([]sys.RDMAConnection, error)
	moment          atomic.Pointer[moment]

	mu     sync.Mutex
	events string    // the kernel's count of uevents when stacks was emptied
	since  time.Time // and the time
	stacks map[source]Volume
}

var thisMachine = &machine{root: "/", listConnections: sys.RDMAConnections}

// A moment remembers answers for too short a time to unmount a file system and
// mount another. That spares a program that opens many files most of the asking.
type moment struct {
	began       time.Time
	fileSystems sync.Map // device → fileSystem
	volumes     sync.Map // fileFacts → *Volume
}

const momentLength = 2 * time.Millisecond

func (m *machine) now() *moment {
	latest := m.moment.Load()
	if latest == nil || time.Since(latest.began) > momentLength {
		latest = &moment{began: time.Now()}
		m.moment.Store(latest)
	}
	return latest
}

// A source names the top of a stack.
type source struct {
	device  uint64
	btrfsID string
}

// stackLifetime bounds how long a change that raises no uevent goes unseen: a
// new queue limit, a new md level, a further path through a known controller.
const stackLifetime = time.Second

// stack returns the fields of a Volume that all files on a device share.
//
// The kernel raises a uevent whenever a block device, partition or controller
// comes or goes, and whenever a device-mapper table is swapped. So one counter
// vouches for every layer at once, where diskseq would miss both a new table
// and a partition made again elsewhere on its disk.
func (m *machine) stack(top source) Volume {
	m.mu.Lock()
	defer m.mu.Unlock()
	events := attribute(m.path("sys/kernel"), "uevent_seqnum")
	if events == "" || events != m.events || time.Since(m.since) > stackLifetime {
		m.events, m.since, m.stacks = events, time.Now(), map[source]Volume{}
	}
	v, ok := m.stacks[top]
	if !ok {
		v = m.walk(top)
		// udev records a table some time after its uevent.
		if v.Obstacle == nil || v.Obstacle.Code != ObstacleMapperTable {
			m.stacks[top] = v
		}
	}
	return v
}

func (m *machine) path(elem ...string) string {
	return filepath.Join(m.root, filepath.Join(elem...))
}

// attribute returns the text of a sysfs file, or "" if it cannot be read.
func attribute(dir, name string) string {
	data, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(data))
}

// number returns a sysfs file's value, or -1 if it holds no number that could
// be a size: one that stays in range when sectors or KiB become bytes.
func number(dir, name string) int64 { return parseNumber(attribute(dir, name)) }

func parseNumber(s string) int64 {
	n, err := strconv.ParseUint(s, 10, 52)
	if err != nil {
		return -1
	}
	return int64(n)
}

func exists(dir, name string) bool {
	_, err := os.Stat(filepath.Join(dir, name))
	return err == nil
}

// listDir returns the paths in a directory whose names start with prefix.
func listDir(dir, prefix string) []string {
	list, _ := os.ReadDir(dir)
	var paths []string
	for _, e := range list {
		if strings.HasPrefix(e.Name(), prefix) {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	return paths
}
