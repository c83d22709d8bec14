//go:build e2e

// Package load tests transfers end to end, through the command and the Go API.
package load

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

func must[T any](value T, err error) T { return promises.Must(value, err) }

type report struct {
	Bytes   int64
	Routes  map[string]int64
	Reasons []string
	SHA256  string
	Save    *report
}

// sample is a file with known contents.
type sample struct {
	path, sha256 string
	size         int64
}

func newSample(t *testing.T, dir string, size int64) sample {
	// Emulation makes random bytes slow, so each block gets one pattern and its own number.
	data := bytes.Repeat(promises.Random(byte(size), 4096), int(size/4096)+1)
	for at := 0; at < len(data); at += 512 {
		copy(data[at:], fmt.Sprint(at))
	}
	s := sample{filepath.Join(dir, fmt.Sprint("sample", size)), fmt.Sprintf("%x", sha256.Sum256(data[:size])), size}
	if err := os.WriteFile(s.path, data[:size], 0o644); err != nil {
		t.Fatal(err)
	}
	return s
}

// command runs peerlane through a prefix, such as setpriv and its arguments.
func command(t *testing.T, prefix []string, args ...string) (status int, stdout, stderr string) {
	t.Helper()
	line := append(append(append([]string{}, prefix...), "peerlane"), args...)
	var out, errs bytes.Buffer
	cmd := exec.Command(line[0], line[1:]...)
	cmd.Stdout, cmd.Stderr = &out, &errs
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return cmd.ProcessState.ExitCode(), out.String(), errs.String()
}

// load loads the sample and checks its hash.
func (s sample) load(t *testing.T, prefix []string, args ...string) (r report) {
	t.Helper()
	status, stdout, stderr := command(t, prefix, append(append([]string{"load", "--json", "--sha256"}, args...), s.path)...)
	if err := json.Unmarshal([]byte(stdout), &r); status != 0 || err != nil {
		t.Fatalf("status %d, %v: %s", status, err, stderr)
	}
	if r.SHA256 != s.sha256 || r.Bytes != s.size {
		t.Fatalf("want %d bytes with hash %s: %s", s.size, s.sha256, stdout)
	}
	return r
}

func (s sample) wantDirect(t *testing.T, prefix ...string) {
	t.Helper()
	if r := s.load(t, prefix); r.Routes["direct"] != s.size || len(r.Reasons) > 0 {
		t.Errorf("not direct: %+v", r)
	}
}

// wantObstacle checks that auto stages and says why, and that p2p exits 3.
func (s sample) wantObstacle(t *testing.T, why string, prefix ...string) {
	t.Helper()
	if r := s.load(t, prefix); r.Routes["staged"] != s.size || len(r.Reasons) != 1 || !strings.Contains(r.Reasons[0], why) {
		t.Errorf("want staged because of %q: %+v", why, r)
	}
	if status, stdout, stderr := command(t, prefix, "load", "--route", "p2p", s.path); status != 3 || stdout != "" || !strings.Contains(stderr, why) {
		t.Errorf("under p2p: status %d, %q", status, stderr)
	}
}

func as(user string) []string {
	return []string{"setpriv", "--reuid", user, "--regid", user, "--init-groups"}
}

func wantNoPins(t *testing.T) {
	t.Helper()
	if _, stdout, stderr := command(t, nil, "pins"); stdout != "no pins\n" {
		t.Errorf("pins: %s%s", stdout, stderr)
	}
}

func TestLoadAndSaveNeverTouchHostMemory(t *testing.T) {
	const size = 64 << 20
	for _, dir := range rigtest.Dirs(t) {
		s, out := newSample(t, dir, size), filepath.Join(dir, "out")
		unix.Sync()
		var r report
		run := func() { r = s.load(t, nil, "--route", "p2p", "--save", out) }
		if !rigtest.InRig() {
			run()
		} else if dma := rigtest.TraceDMA(t, run); dma.ToGPU < size || dma.FromGPU < size || dma.ToHost+dma.FromHost > 1<<20 {
			t.Errorf("%s: the drives moved %+v", dir, dma)
		}
		if r.Routes["direct"] != size || r.Save.Routes["direct"] != size {
			t.Errorf("%s: loaded by %v, saved by %v", dir, r.Routes, r.Save.Routes)
		}
		promises.Same(t, out, must(os.ReadFile(out)), must(os.ReadFile(s.path)))
	}
	wantNoPins(t)
}

func TestSavesAreStagedUnlessAskedFor(t *testing.T) {
	dir := rigtest.Dirs(t)[0]
	s, out := newSample(t, dir, 1<<20+77), filepath.Join(dir, "out")
	if r := s.load(t, nil, "--save", out); r.Save.Routes["staged"] != s.size || !strings.Contains(r.Save.Reasons[0], "PEERLANE_P2P_WRITES") {
		t.Errorf("by default: %+v", r.Save)
	}
	if r := s.load(t, []string{"env", "PEERLANE_P2P_WRITES=1"}, "--save", out); r.Save.Routes["direct"] != 1<<20 || r.Save.Routes["staged"] != 77 {
		t.Errorf("when asked: %+v", r.Save)
	}
	promises.Same(t, out, must(os.ReadFile(out)), must(os.ReadFile(s.path)))
}

func TestFailuresLeaveNoPinAndNoFile(t *testing.T) {
	dir := rigtest.Dirs(t)[0]
	huge := filepath.Join(dir, "huge")
	rigtest.Run(t, "truncate", "-s", "1T", huge)
	fails := func(why, file string) {
		t.Helper()
		status, _, stderr := command(t, nil, "load", "--save", filepath.Join(dir, "out"), file)
		if status != 1 || !strings.Contains(stderr, why) || strings.Count(stderr, "\n") != 1 {
			t.Errorf("status %d, %q", status, stderr)
		}
		if left := must(filepath.Glob(dir + "/[.o]*")); len(left) > 0 {
			t.Errorf("left %v", left)
		}
		wantNoPins(t)
	}
	fails("out of GPU memory", huge)
	if rigtest.InRig() {
		// The proof makes two copies, so this one is in the middle of the save.
		standin.Set(t, standin.FailCopy, 5)
		fails("CUDA error", newSample(t, dir, 6<<20).path)
		standin.Set(t, standin.NoGPU, true)
		fails("no GPU", huge)
	}
}

func TestAnOrdinaryUserGoesDirect(t *testing.T) {
	rigtest.Need(t)
	for _, node := range must(filepath.Glob("/dev/nvme*")) {
		if mode := must(os.Stat(node)).Mode(); mode.Perm()&0o007 != 0 {
			t.Fatalf("%s is open to all: %v", node, mode)
		}
	}
	prefix := append([]string{"prlimit", "--memlock=8388608"}, as("tester")...)
	for _, dir := range rigtest.Dirs(t) {
		s := newSample(t, dir, 12<<20)
		s.wantDirect(t, prefix...)
		withoutUring(t, func(t *testing.T) { s.wantDirect(t, prefix...) })
	}
}

func TestObstaclesAreNamed(t *testing.T) {
	rigtest.Need(t)
	s := newSample(t, rigtest.Dirs(t)[0], 1<<20)
	t.Run("WrongAddresses", func(t *testing.T) {
		standin.Set(t, standin.WrongAddresses, true)
		s.wantObstacle(t, "the proof failed")
	})
	t.Run("ForbiddenModule", func(t *testing.T) { s.wantObstacle(t, "no permission", as("outsider")...) })
	t.Run("MissingModule", func(t *testing.T) {
		rigtest.Run(t, "rmmod", "peerlane")
		defer rigtest.Run(t, "modprobe", "peerlane")
		s.wantObstacle(t, "not loaded")
		if r := s.load(t, append(as("outsider"), "env", "STANDIN_NO_GPU=1"), "--host"); r.Routes["host"] != s.size {
			t.Errorf("--host: %+v", r)
		}
	})
	t.Run("MismatchedModule", func(t *testing.T) {
		// Any other device answers as a module would that lacks our calls.
		rigtest.Run(t, "mount", "--bind", "/dev/null", "/dev/peerlane")
		defer rigtest.Run(t, "umount", "/dev/peerlane")
		s.wantObstacle(t, "does not match")
	})
	t.Run("Btrfs", func(t *testing.T) {
		dir, drive := t.TempDir(), rigtest.Spare(t, 0)
		rigtest.Run(t, "mkfs.btrfs", "-qfK", drive)
		rigtest.Run(t, "mount", "-t", "btrfs", drive, dir)
		defer rigtest.Run(t, "dd", "if=/dev/zero", "of="+drive, "bs=1M", "count=1", "oflag=direct")
		defer rigtest.Run(t, "umount", dir)
		newSample(t, dir, 1<<20+5).wantObstacle(t, "btrfs")
	})
	wantNoPins(t)
}

func TestSplitRaidIsStagedUnlessTried(t *testing.T) {
	rigtest.Need(t, "split-raid")
	dirs := rigtest.Dirs(t)
	if near := newSample(t, dirs[0], 2<<20); rigtest.IOMMU() {
		near.wantObstacle(t, "IOMMU")
	} else {
		near.wantDirect(t)
	}
	s := newSample(t, dirs[1], 2<<20)
	s.wantObstacle(t, "host bridge")
	s.wantDirect(t, "env", "PEERLANE_TRY_UNLISTED=1")
}

func TestIommuSendsTrafficThroughTheHostBridge(t *testing.T) {
	rigtest.Need(t, "iommu")
	s := newSample(t, rigtest.Dirs(t)[0], 2<<20)
	s.wantObstacle(t, "IOMMU")
	s.wantDirect(t, "env", "PEERLANE_TRY_UNLISTED=1")
}

// Only root can read ACS, so here the module must supply it.
func TestTrustedBridgeGoesDirectForAnyUser(t *testing.T) {
	rigtest.Need(t, "trusted-bridge")
	newSample(t, rigtest.Dirs(t)[1], 2<<20).wantDirect(t, as("tester")...)
}

func TestMultipathGoesDirect(t *testing.T) {
	rigtest.Need(t, "multipath")
	newSample(t, rigtest.Dirs(t)[0], 2<<20).wantDirect(t)
}

func TestBenchTakesBlocksOfAnySize(t *testing.T) {
	dir := rigtest.Dirs(t)[0]
	path := newSample(t, dir, 4<<20).path
	for _, args := range [][]string{{"read", "--block", "8200", path}, {"read", "--host", "--block", "8200", path}, {"write", "--route", "p2p", "--size", "4M", "--block", "16392", dir}} {
		line := append([]string{"bench", args[0], "--json", "--depth", "64", "--seconds", "1"}, args[1:]...)
		if status, _, stderr := command(t, []string{"prlimit", "--memlock=unlimited"}, line...); status != 0 {
			t.Errorf("%s: %s", line, stderr)
		}
	}
}

func TestBenchTakesTheRoutesThatItNames(t *testing.T) {
	dir := rigtest.Dirs(t)[0]
	for direction, path := range map[string]string{"read": newSample(t, dir, 1<<20).path, "write": dir} {
		_, stdout, stderr := command(t, nil, "bench", direction, "--json", "--blocks", "8k", "--depth", "4", "--size", "1M", "--seconds", "0.1", path)
		var sweep struct {
			Runs []struct {
				Route string
				report
			}
		}
		if err := json.Unmarshal([]byte(stdout), &sweep); err != nil || len(sweep.Runs) != 4 {
			t.Fatalf("%v: %s%s", err, stdout, stderr)
		}
		for _, run := range sweep.Runs {
			if run.Bytes == 0 || run.Routes[run.Route] != run.Bytes {
				t.Errorf("%s: %+v", direction, run)
			}
		}
	}
}
