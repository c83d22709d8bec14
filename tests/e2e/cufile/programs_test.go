//go:build e2e

package cufile

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane/tests/cufile"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

const mib = 1 << 20

// runTool runs one of NVIDIA's programs in dir, and checks its routes against the
// library's summary and against what the drives did.
func runTool(t *testing.T, dir string, env []string, want cufile.Totals, name string, args ...string) (out cufile.Output) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, cufile.Built(t, "gds-tools/"+name), args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = dir, &stdout, &stderr, time.Second
	// These programs make a context of their own, and peerlane must add none.
	cmd.Env = append(os.Environ(), "LD_PRELOAD="+cufile.Built(t, "cufile/libcufile.so.0"),
		"PEERLANE_CUFILE_SUMMARY=1", string(standin.OneContext)+"=1")
	cmd.Env = append(cmd.Env, env...)
	var err error
	dma := rigtest.TraceDMA(t, func() { err = cmd.Run() })
	if out = (cufile.Output{Stdout: stdout.String(), Stderr: stderr.String()}); err != nil {
		t.Fatalf("%s %v: %v\n%s%s", name, args, err, out.Stdout, out.Stderr)
	}
	out.CheckRoutes(t, want)
	out.CheckLogged(t, `failed: `, 0)
	// Proofs and the blocks around a ragged end add a little.
	near := func(got int64, r cufile.Routes) bool { return got >= r.Direct+r.Relay && got < r.Direct+r.Relay+mib }
	if !near(dma.ToGPU, want.Reads) || !near(dma.FromGPU, want.Writes) {
		t.Errorf("the drives moved %+v, which does not fit %+v", dma, want)
	}
	return out
}

// writeSource leaves the bytes on the drive and out of the page cache, which would otherwise serve reads.
func writeSource(t *testing.T, dir string, size int64) []byte {
	data, path := promises.Random(1, size), filepath.Join(dir, "source")
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	rigtest.Run(t, "dd", "of="+path, "oflag=nocache", "conv=notrunc,fdatasync", "count=0", "status=none")
	return data
}

func TestGdscpCopiesAFile(t *testing.T) {
	rigtest.Need(t)
	// It copies 1 MiB at a time, through one registered allocation of that size.
	const whole, tail = 6 * mib, 100
	dirs := rigtest.Dirs(t)
	for i, dir := range dirs {
		data, target := writeSource(t, dir, whole+tail), filepath.Join(dirs[len(dirs)-1-i], "copy")
		runTool(t, dir, nil, cufile.Totals{
			Reads: cufile.Routes{Direct: whole, Relay: tail}, Writes: cufile.Routes{Staged: whole + tail},
		}, "gdscp", "source", target, "0")
		promises.Same(t, "the copy", promises.Must(os.ReadFile(target)), data)
	}
}

// It reads a file into GPU memory, writes that to another, and compares the two.
func TestGdsioVerifyPassesInEachMode(t *testing.T) {
	rigtest.Need(t)
	const size = 4 * mib
	direct, relay := cufile.Routes{Direct: size}, cufile.Routes{Relay: size}
	for name, c := range map[string]struct {
		args string
		want cufile.Routes
	}{
		"batch":        {"-m 1 -s 2M -c 2M -B 2", direct},
		"synchronous":  {"-m 1 -s 4M", direct},
		"unregistered": {"-m 1 -s 4M -S", relay},
		"stream":       {"-m 0 -s 4M", direct},
	} {
		t.Run(name, func(t *testing.T) {
			dir := rigtest.Dirs(t)[0]
			writeSource(t, dir, size)
			out := runTool(t, dir, peerWrites, cufile.Totals{Reads: c.want, Writes: c.want},
				"gdsio_verify", strings.Fields("-d 0 -f source -o 0 -n 1 "+c.args)...)
			if !strings.Contains(out.Stdout, "Data Verification Success") {
				t.Errorf("it printed:\n%s", out.Stdout)
			}
		})
	}
}
