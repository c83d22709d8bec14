# Copy to /etc/cdi/peerlane.yaml. The device's minor number changes from boot
# to boot, so none is given: the runtime looks it up when it makes a container.
cdiVersion: "0.5.0"
kind: peerlane.local/device
devices:
  - name: all
    containerEdits:
      deviceNodes:
        - path: /dev/peerlane
          permissions: rw
      mounts:
        # The records of device-mapper tables, for files on LVM.
        - hostPath: /run/peerlane
          containerPath: /run/peerlane
          options: [bind, ro, nosuid, nodev, noexec]
