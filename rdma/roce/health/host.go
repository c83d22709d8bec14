package health

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/rdma"
)

// A host is every source of facts.
type host struct {
	sysfs      string
	verbs      func() ([]rdma.Device, error)
	dcb        func(name string) (sys.DCB, error)
	egress     func(name string) (map[int]int, error)
	pause      func(name string) (sys.Pause, error)
	statistics func(name string) (map[string]uint64, error)
	now        func() time.Time
	sleep      func(context.Context, time.Duration) error
}

func live() *host {
	return &host{
		sysfs: "/sys", verbs: rdma.Devices, dcb: sys.ReadDCB, egress: sys.VLANEgress,
		pause: sys.ReadPause, statistics: sys.ReadStatistics, now: time.Now, sleep: sleep,
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func readText(path ...string) (string, error) {
	data, err := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(data)), err
}

// text returns "" for a file that cannot be read.
func text(path ...string) string {
	content, _ := readText(path...)
	return content
}

// number returns nil for a file that holds none.
func number(path ...string) *int {
	if n, err := strconv.Atoi(text(path...)); err == nil {
		return &n
	}
	return nil
}

func list(path ...string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(path...))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func exists(path ...string) bool {
	_, err := os.Stat(filepath.Join(path...))
	return err == nil
}
