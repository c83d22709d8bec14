package main

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/peerlane/peerlane/rdma/roce"
	"github.com/peerlane/peerlane/tests/roce/tshark"
)

const (
	packetRate = "packets per ms"
	peakMemory = "peak MiB"
)

// captureRows decode generated captures from the page cache. Both sides print every field, into a pipe that counts the lines.
func (c *contest) captureRows() []row {
	// On average, a message and its acknowledgement are three packets, and a loss adds some.
	million, tenth := c.capture("million", 333_334), c.capture("tenth", 33_334)
	decode := func(path string) (string, []string) {
		return filepath.Join(c.programs, "..", "peerlane"), []string{"roce", "decode", "--json", path}
	}
	return []row{{
		slow: true, name: "decode", work: "a million RoCE packets", peerName: "tshark",
		ours: c.dissect(million, decode), peer: c.dissect(million, func(path string) (string, []string) { return "tshark", tshark.Args(path) }),
		targets: []target{{packetRate, "≥", 10, false}, {peakMemory, "<", 1, false}},
	}, {
		name: "decode-memory", work: "the same capture", peerName: "a tenth of it",
		ours: c.dissect(million, decode), peer: c.dissect(tenth, decode),
		targets: []target{{peakMemory, "≤", 1.5, false}},
	}}
}

type generated struct {
	path string
	roce.Generated
}

// capture makes its file on first use.
func (c *contest) capture(name string, messages int) func() (generated, error) {
	return sync.OnceValues(func() (g generated, err error) {
		dir, err := c.makeTemporary(c.dir)
		if err != nil {
			return g, err
		}
		g.path = filepath.Join(dir, name+".pcap")
		_, err = c.peerlane(&g.Generated, "roce", "generate", "--json", fmt.Sprint("--messages=", messages), "--size=64,1k,4k", "--mtu=1024",
			"--queue-pairs=16", "--loss=0.1", "--ecn=0.1", "--pauses=100", g.path)
		return g, err
	})
}

func (c *contest) dissect(capture func() (generated, error), command func(path string) (string, []string)) side {
	return func() (figures, error) {
		g, err := capture()
		if err != nil {
			return nil, err
		}
		program, args := command(g.path)
		if _, err := exec.LookPath(program); errors.Is(err, exec.ErrNotFound) {
			return nil, notRun{fmt.Errorf("%s is not installed", program)}
		}
		start := time.Now()
		p, err := c.execute(nil, "bash", append([]string{"-o", "pipefail", "-c", `"$@" | wc -l`, "bash", program}, args...)...)
		took := time.Since(start)
		if err != nil {
			return nil, err
		}
		if lines, err := number(`([0-9]+)`, p.output); err != nil || lines < float64(g.Frames) {
			return nil, fmt.Errorf("%s printed %s lines for %d frames", program, strings.TrimSpace(p.output), g.Frames)
		}
		return figures{packetRate: float64(g.Frames) / took.Seconds() / 1e3, peakMemory: float64(p.peak) / (1 << 20)}, nil
	}
}
