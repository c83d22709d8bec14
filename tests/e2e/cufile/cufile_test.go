//go:build e2e

// Package cufile runs the cuFile cases where peer-to-peer works.
package cufile

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/peerlane/peerlane/tests/cufile"
	"github.com/peerlane/peerlane/tests/rigtest"
)

var peerWrites = []string{"PEERLANE_P2P_WRITES=1"}

func TestConsumersGoDirect(t *testing.T) {
	var out cufile.Output
	dir := rigtest.Dirs(t)[0]
	run := func() { out = cufile.Run(t, dir, peerWrites, "consumers") }
	if rigtest.InRig() {
		// The drives' own account, in case the library's is wrong. Proofs add a little.
		dma := rigtest.TraceDMA(t, run)
		if want := out.Expected(t); dma.ToGPU < want.Reads.Direct+want.Reads.Relay || dma.FromGPU < want.Writes.Direct {
			t.Errorf("the drives moved %+v, too little for %+v", dma, want)
		}
	} else {
		run()
	}
	out.CheckRoutes(t, out.Expected(t))
	out.CheckLogged(t, `took the relay route \(unregistered\)`, 1)
	out.CheckLogged(t, `took the relay route \(unaligned\)`, 1)
	out.CheckLogged(t, `took the staged route \(ragged\)`, 1)
	out.CheckLogged(t, `failed: `, 0)
}

func TestEdgeCasesKeepTheirRoutes(t *testing.T) {
	rigtest.Need(t) // only the stand-in is sure to give a freed address out again
	dirs := rigtest.Dirs(t)
	out := cufile.Run(t, dirs[len(dirs)-1], peerWrites, "host", "gpu", "many_streams")
	out.CheckRoutes(t, out.Expected(t))
}

// The host cases hold NVIDIA's answers. Its library runs here because it never
// finishes opening without /proc/modules, which containers may lack. Without udev
// it takes only tmpfs, and its batches need O_DIRECT, which tmpfs lacks on 6.1.
func TestHostAnswersAreTheReferenceOnes(t *testing.T) {
	rigtest.Need(t)
	dir := t.TempDir()
	libraries := map[string]string{"peerlane": cufile.Built(t, "cufile/libcufile.so.0")}
	if nvidia := cufile.Built(t, "cufile-tests/nvidia/libcufile.so.0"); opens(nvidia, os.O_RDONLY) &&
		opens(filepath.Join(dir, "direct"), os.O_CREATE|syscall.O_DIRECT) {
		libraries["nvidia"] = nvidia
	} else {
		t.Log("NVIDIA's library was not fetched, or cannot run on this kernel")
	}
	config := filepath.Join(dir, "cufile.json")
	text := fmt.Sprintf(`{"logging": {"dir": %q}, "properties": {"allow_compat_mode": true, "rdma_dev_addr_list": []}}`, dir)
	if err := os.WriteFile(config, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, library := range libraries {
		t.Run(name, func(t *testing.T) {
			cufile.Run(t, dir, []string{"LD_PRELOAD=" + library, "CUFILE_ENV_PATH_JSON=" + config}, "host")
		})
	}
}

func opens(path string, flag int) bool {
	f, err := os.OpenFile(path, flag, 0o600)
	return err == nil && f.Close() == nil
}
