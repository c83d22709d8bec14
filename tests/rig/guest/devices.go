package guest

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// GroupID is the number of the group that may open /dev/peerlane.
const GroupID = 61000

// setUpDevices does what udev, mdadm and fstab would.
func setUpDevices(job wire.Job) error {
	if err := errors.Join(createStaticNodes(), raiseLoopback()); err != nil {
		return err
	}
	drives, err := linkDrives(job.Serials)
	if err != nil || job.Blank {
		return err
	}
	raid := mount{"/dev/md0", wire.MountRAID, "xfs", 0, ""}
	if strings.HasSuffix(job.Release, "-soak") {
		// This kernel has neither md nor XFS, but tests want both directories.
		raid = mount{wire.MountExt4, wire.MountRAID, "", unix.MS_BIND, ""}
	} else if err := assembleRAID(drives[wire.SerialRAID0], drives[wire.SerialRAID1]); err != nil {
		return err
	}
	if err := mountAll(mount{"/dev/" + drives[wire.SerialExt4], wire.MountExt4, "ext4", 0, ""}, raid); err != nil {
		return err
	}
	for _, name := range []string{"nvidia.ko", "peerlane.ko"} {
		if err := loadModule(filepath.Join("/usr/lib/modules", job.Release, "updates", name)); err != nil {
			return err
		}
	}
	return errors.Join(os.Chown("/dev/peerlane", 0, GroupID), os.Chmod("/dev/peerlane", 0o660))
}

// createStaticNodes makes the nodes whose first use loads their driver.
func createStaticNodes() error {
	const misc = 10
	errs := []error{os.Mkdir("/dev/mapper", 0o755)}
	for path, minor := range map[string]uint32{"/dev/btrfs-control": 234, "/dev/mapper/control": 236, "/dev/loop-control": 237} {
		errs = append(errs, unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(misc, minor))))
	}
	return errors.Join(errs...)
}

func raiseLoopback() error {
	// Any socket will do, and the soak kernel has no IP.
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}

// linkDrives returns each drive's kernel name, which differs from boot to boot, by serial number.
func linkDrives(serials []string) (map[string]string, error) {
	if err := os.MkdirAll(wire.DriveLinks, 0o755); err != nil {
		return nil, err
	}
	drives := map[string]string{}
	for _, serial := range serials {
		name, err := await("drive "+serial, func() string { return findDrive(serial) })
		if err != nil {
			return nil, err
		}
		drives[serial] = name
		if err := os.Symlink("/dev/"+name, wire.DriveLinks+serial); err != nil {
			return nil, err
		}
	}
	return drives, nil
}

func findDrive(serial string) string {
	nodes, _ := filepath.Glob("/dev/nvme*n1")
	for _, node := range nodes {
		name := filepath.Base(node)
		if read("/sys/block/"+name+"/device/serial") != serial {
			continue
		}
		// The node exists a moment before the disk can be opened.
		if f, err := os.Open(node); err == nil {
			f.Close()
			return name
		}
	}
	return ""
}

func assembleRAID(a, b string) error {
	const md = "/sys/block/md0/md/"
	return errors.Join(
		write("/sys/module/md_mod/parameters/new_array", "md0"),
		write(md+"metadata_version", "1.2"),
		write(md+"new_dev", read("/sys/block/"+a+"/dev")),
		write(md+"new_dev", read("/sys/block/"+b+"/dev")),
		write(md+"array_state", "active"),
	)
}
