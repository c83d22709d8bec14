package main

import (
	"errors"
	"io"
	"os"

	"github.com/peerlane/peerlane/tests/roce/tshark"
)

// startCapture has QEMU record both directions of a pair's link, where it meets this guest.
func (c *control) startCapture() error {
	if c.capture != nil {
		return errors.New("a capture is already running")
	}
	f, err := os.CreateTemp("", "peerlane-rig")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	if err := c.monitor.call("object-add", map[string]any{"qom-type": "filter-dump", "id": "capture", "netdev": "link", "file": f.Name()}, nil); err != nil {
		return errors.Join(err, f.Close())
	}
	c.capture = f
	return nil
}

// stopCapture also runs tshark, which would take minutes under emulation.
func (c *control) stopCapture() (pcap, fields []byte, err error) {
	f := c.capture
	if c.capture = nil; f == nil {
		return nil, nil, errors.New("no capture is running")
	}
	defer f.Close()
	if err := c.monitor.call("object-del", map[string]any{"id": "capture"}, nil); err != nil {
		return nil, nil, err
	}
	if pcap, err = io.ReadAll(f); err == nil {
		fields, err = tshark.Read(pcap)
	}
	return pcap, fields, err
}
