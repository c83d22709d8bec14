package main

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/nvme"
)

// describe names the hardware and the settings that the figures belong to.
func (c *contest) describe(card string) string {
	processor := "unknown processor"
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if cpus, _ := proc.CPUInfo(); len(cpus) > 0 {
			processor = cmp.Or(cpus[0].ModelName, processor)
		}
	}
	var system unix.Utsname
	_ = unix.Uname(&system)
	fio := "no fio"
	if version, err := c.execute(nil, "fio", "--version"); err == nil {
		fio = strings.TrimSpace(version.output)
	}
	return fmt.Sprintf("%s, %d CPUs; Linux %s; %s; %s; %s.\nFile: %d MiB. Rounds: %d, of %v. Each figure is a median (least–most).",
		processor, runtime.NumCPU(), unix.ByteSliceToString(system.Release[:]), c.storage(), cmp.Or(card, "no GPU"), fio,
		c.size>>20, c.rounds, c.duration)
}

func (c *contest) storage() string {
	for _, name := range []string{"large", "small", "warm"} {
		if f, err := os.Open(c.files[name]); err == nil {
			defer f.Close()
			if v, err := nvme.Inspect(f); err == nil {
				return v.FileSystem + " on " + cmp.Or(v.Name, "no block device")
			}
		}
	}
	return "no drive used"
}
