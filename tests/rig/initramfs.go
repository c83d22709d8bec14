package main

import (
	"bytes"
	"context"
	"encoding/gob"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/tests/rig/guest"
	"github.com/peerlane/peerlane/tests/rig/wire"
)

// bootModules are loaded before the root is mounted. nvme comes early, to probe meanwhile.
var bootModules = []string{"nvme", "virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "ext4"}

// raidModules are loaded too, unless the kernel is the soak's, which lacks them.
var raidModules = []string{"raid0", "xfs"}

// networkModules are loaded too, by role.
var (
	rdmaModules    = []string{"crc32_generic", "rdma_rxe", "rdma_ucm"}
	networkModules = map[wire.Role][]string{
		wire.Alone:  append([]string{"dummy"}, rdmaModules...),
		wire.First:  append([]string{"virtio_net"}, rdmaModules...),
		wire.Second: append([]string{"virtio_net"}, rdmaModules...),
	}
)

const users = `root:x:0:0::/tmp:/bin/sh
tester:x:61001:61001::/tmp:/bin/sh
outsider:x:61002:61002::/tmp:/bin/sh
nobody:x:65534:65534::/nonexistent:/usr/sbin/nologin
`

var groups = fmt.Sprintf(`root:x:0:
disk:x:6:
peerlane:x:%d:tester
tester:x:61001:
outsider:x:61002:
nogroup:x:65534:
`, guest.GroupID)

// With no udev in the guest, modprobe sets the device's group and LVM makes its own nodes.
const (
	modprobeConf = "install peerlane /sbin/modprobe --ignore-install peerlane $CMDLINE_OPTS" +
		" && /bin/chgrp peerlane /dev/peerlane && /bin/chmod 660 /dev/peerlane\n"
	lvmConf = "activation { udev_sync = 0 udev_rules = 0 monitoring = 0 }\nbackup { backup = 0 archive = 0 }\n"
)

// buildInitramfs packs this program as init, its job, and the files laid over the host's.
func buildInitramfs(o options, p parts, blank bool) ([]byte, error) {
	dir, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return nil, err
	}
	job := wire.Job{
		Args: o.command,
		Env: append([]string{
			"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
			"HOME=/tmp", wire.MachineVariable + "=" + o.machine.name,
		}, o.modes()...),
		Dir:     dir,
		Release: p.release,
		Serials: slices.Sorted(maps.Keys(o.machine.controllers())),
		Keep:    []string{dir, p.checkout},
		Role:    o.machine.role,
		Blank:   blank,
	}

	var a archive
	a.copy("/init", "/proc/self/exe")
	names := slices.Concat(bootModules, networkModules[job.Role])
	if o.kernel != soakKernel {
		names = append(names, raidModules...)
	}
	if o.kernel == newestKernel {
		// Its Soft-RoCE has no use for this module, which is gone.
		names = slices.DeleteFunc(names, func(name string) bool { return name == "crc32_generic" })
	}
	modules, err := resolveModules(p, names)
	if err != nil {
		return nil, err
	}
	for _, module := range modules {
		name := "/boot/" + filepath.Base(module)
		a.copy(name, module)
		job.Modules = append(job.Modules, name)
	}
	addLayer(&a, p, job)

	var encoded bytes.Buffer
	if err := gob.NewEncoder(&encoded).Encode(job); err != nil {
		return nil, err
	}
	a.file(wire.JobFile, encoded.String())
	return a.finish()
}

func addLayer(a *archive, p parts, job wire.Job) {
	// The top layer decides a directory's mode, so this opens the way through a private home.
	for _, dir := range job.Keep {
		a.dir(filepath.Join(wire.Layer, dir))
	}
	a.dir(wire.Layer + "/mnt")
	a.dir(wire.Layer + "/usr/lib/modules")
	a.file(wire.Layer+"/etc/passwd", users)
	a.file(wire.Layer+"/etc/group", groups)
	a.file(wire.Layer+"/etc/modprobe.d/rig.conf", modprobeConf)
	a.file(wire.Layer+"/etc/lvm/lvm.conf", lvmConf)
	a.link(wire.Layer+"/usr/local/bin/peerlane", filepath.Join(p.checkout, "build/peerlane"))
	// Installing nvme-cli would write these, and Linux 6.12 refuses a host that has a name but no ID.
	hostID := fmt.Sprintf("00000000-0000-4000-8000-%012d\n", job.Role)
	a.file(wire.Layer+"/etc/nvme/hostid", hostID)
	a.file(wire.Layer+"/etc/nvme/hostnqn", "nqn.2014-08.org.nvmexpress:uuid:"+hostID)
	if job.Role == wire.First {
		a.link(wire.Layer+"/usr/local/bin/"+guest.OtherCommand, filepath.Join(p.checkout, "build/rig"))
	}
	built, _ := fs.Glob(os.DirFS(p.built), "*.ko") // the pattern is sound
	for _, name := range built {
		a.copy(filepath.Join(wire.Layer, "usr/lib/modules", p.release, "updates", name), filepath.Join(p.built, name))
	}
	for _, name := range []string{"libcuda.so.1", "libnvidia-ml.so.1"} {
		a.copy(filepath.Join(wire.Layer, "usr/lib/x86_64-linux-gnu", name), filepath.Join(p.built, name))
	}
}

// resolveModules returns the files of the named modules and all that they need, in loading order.
func resolveModules(p parts, names []string) ([]string, error) {
	args := append([]string{"-C", os.DevNull, "-d", p.kernel, "-S", p.release, "--show-depends", "-a"}, names...)
	cmd := p.tool(context.Background(), "kmod", args...)
	cmd.Args[0] = "modprobe"
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("modprobe: %w", err)
	}
	var files []string
	for line := range strings.Lines(string(out)) {
		if file, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod "); ok && !slices.Contains(files, file) {
			files = append(files, file)
		}
	}
	return files, nil
}
