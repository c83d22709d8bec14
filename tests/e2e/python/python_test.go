//go:build e2e

// Package python tests the Python package peer-to-peer, on the stand-in GPU.
package python

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/peerlane/peerlane/tests/capi"
	"github.com/peerlane/peerlane/tests/rigtest"
)

func TestLoadsPeerToPeer(t *testing.T) {
	rigtest.Need(t)
	root, dir := capi.Root(t), rigtest.Dirs(t)[0]
	t.Setenv("PYTHONPATH", filepath.Join(root, "python"))
	t.Setenv("PEERLANE_ROUTE", "p2p")
	var output string
	dma := rigtest.TraceDMA(t, func() {
		output = rigtest.Run(t, filepath.Join(root, "build/python3"), filepath.Join(root, "python/tests/standin_cases.py"), dir, "p2p")
	})
	var counted int64
	if _, err := fmt.Sscanf(output, "%d bytes were read peer-to-peer", &counted); err != nil || counted == 0 {
		t.Fatalf("the cases printed %q", output)
	}
	if dma.ToGPU < counted || dma.FromGPU == 0 {
		t.Errorf("the package counted %d bytes peer-to-peer, and the drive moved %+v", counted, dma)
	}
}
