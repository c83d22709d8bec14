package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// A bay holds a drive that tests can make fail. In QEMU, the controller has the block node that is
// named after the drive. Under that lies the image, with at times a filter in between.
type bay struct {
	serial     string
	controller string // as -device takes it
	image      *os.File
	filtered   bool

	// The medium is before, plus what is durable in the first cutAt bytes of log.
	before, log *os.File
	logPath     string // for QEMU
	cutAt       int64
}

type object = map[string]any

func (h *hardware) addBay(bus, serial string) (err error) {
	// Commands of 1 MiB let a small file take several.
	// A controller that is deleted with commands in flight never lets go of its node, so it must share.
	controller := fmt.Sprintf("nvme,bus=%s,serial=%s,id=%[2]s-nvme,drive=%[2]s,mdts=8,max_ioqpairs=%d,share-rw=on", bus, serial, guestCPUs)
	b := &bay{serial: serial, controller: controller, image: h.disks[serial]}
	if b.before, err = h.files.onDisk(0); err != nil {
		return err
	}
	if b.log, err = h.files.onDisk(0); err != nil {
		return err
	}
	h.bays[serial], b.logPath = b, h.files.path(b.log)
	h.add("-blockdev", "file,node-name=%s-image,filename=%s,locking=off,cache.no-flush=on,discard=unmap", serial, h.files.path(b.image))
	h.add("-blockdev", "raw,node-name=%s,file=%[1]s-image,discard=unmap", serial)
	h.add("-device", "%s", b.controller)
	return nil
}

func (c *control) handleBay(r wire.Request) error {
	b, m := c.vm.bays[r.Drive], &c.monitor
	if b == nil {
		return fmt.Errorf("this machine has no bay with a drive %q", r.Drive)
	}
	switch r.Op {
	case wire.Throttle:
		return m.call("block_set_io_throttle", object{
			"id": b.serial + "-nvme", "bps": r.BytesPerSecond, "bps_rd": 0, "bps_wr": 0, "iops": 0, "iops_rd": 0, "iops_wr": 0,
		}, nil)
	case wire.Damage:
		return b.setFilter(m, blkdebug(r.Defect))
	case wire.Repair:
		return b.setFilter(m, nil)
	case wire.Unplug:
		return m.call("device_del", object{"id": b.serial + "-nvme"}, nil)
	case wire.Plug:
		device := object{}
		for property := range strings.SplitSeq("driver="+b.controller, ",") {
			name, value, _ := strings.Cut(property, "=")
			device[name] = value
		}
		return m.call("device_add", device, nil)
	case wire.WatchPower:
		return b.watchPower(m)
	case wire.CutPower:
		// A command is logged before it is acknowledged.
		info, err := b.log.Stat()
		if err == nil {
			b.cutAt = info.Size()
		}
		return err
	default:
		return b.restorePower(m, r.Forced)
	}
}

// setFilter replaces the node between the drive and its image. nil leaves none.
func (b *bay) setFilter(m *monitor, filter object) error {
	image, name := b.serial+"-image", b.serial+"-filter"
	attach := func(node string) error {
		return m.call("blockdev-reopen", object{"options": []object{{"driver": "raw", "node-name": b.serial, "file": node, "discard": "unmap"}}}, nil)
	}
	if b.filtered {
		if err := errors.Join(attach(image), m.call("blockdev-del", object{"node-name": name}, nil)); err != nil {
			return err
		}
		b.filtered = false
	}
	if filter == nil {
		return nil
	}
	child := "file"
	if filter["driver"] == "blkdebug" {
		child = "image"
	}
	filter["node-name"], filter[child] = name, image
	if err := m.call("blockdev-add", filter, nil); err != nil {
		return err
	}
	b.filtered = true
	return attach(name)
}

// blkdebug returns the filter for a defect. Its state counts commands, from 1.
func blkdebug(d wire.Defect) object {
	event := map[string]string{"read": "read_aio", "write": "write_aio", "flush": "flush_to_disk"}[d.Command]
	var counting []object
	for state := 1; state <= d.After; state++ {
		counting = append(counting, object{"event": event, "state": state, "new_state": state + 1})
	}
	rule := func(sector int64) object {
		return object{"event": event, "state": d.After + 1, "iotype": d.Command, "sector": sector}
	}
	var rules []object
	for _, offset := range d.Offsets {
		rules = append(rules, rule(offset/sectorBytes))
	}
	if rules == nil {
		rules = append(rules, rule(-1))
	}
	filter := object{"driver": "blkdebug", "inject-error": rules}
	if counting != nil {
		filter["set-state"] = counting
	}
	return filter
}
