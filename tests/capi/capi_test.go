package capi

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/tests/standin"
)

func TestMain(m *testing.M) { standin.Main(m) }

var built sync.Once

func build(t testing.TB) {
	built.Do(func() {
		Output(t, exec.Command("make", "-C", Root(t), "capi-programs"))
		// A cached result stands until a file that the test looked at changes.
		for _, dir := range []string{"cgo", "examples", "tests/capi", "build/capi"} {
			_ = filepath.Walk(filepath.Join(Root(t), dir), func(string, fs.FileInfo, error) error { return nil })
		}
	})
}

func TestHostMemory(t *testing.T) {
	build(t)
	RunGroup(t, "host", t.TempDir(), "")
}

// The linker flag sets a variable inside Go's runtime. This shows that the case
// which guards it does fail without it.
func TestPreemptionWouldTakeSIGURG(t *testing.T) {
	build(t)
	cmd := Command(t, t.TempDir(), "cases", "host_blocked_signals_stay_pending")
	cmd.Env = append(os.Environ(), "GODEBUG=asyncpreemptoff=0")
	if output, err := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(output), "signals.c") {
		t.Errorf("%v: %s", err, output)
	}
}

func TestStaged(t *testing.T) {
	build(t)
	RunGroup(t, "gpu", t.TempDir(), "staged")
}

func TestExamples(t *testing.T) {
	build(t)
	RunExamples(t, t.TempDir(), "host", "host")
	RunExamples(t, t.TempDir(), "staged")
}

func TestEveryReasonHasACode(t *testing.T) {
	build(t)
	names := strings.Fields(Output(t, Command(t, "", "cases", "show_reason_names")))
	for code := range route.Codes {
		if !slices.Contains(names, code.String()) {
			t.Errorf("peerlane.h and call.h lack the reason %q", code)
		}
	}
}

func TestAMissingCoreIsNamed(t *testing.T) {
	build(t)
	dir := t.TempDir()
	Output(t, exec.Command("cp", filepath.Join(Root(t), "build", "libpeerlane.so.0"), dir))
	cmd := Command(t, dir, "example-c", "file", "host")
	cmd.Env = append(os.Environ(), "LD_LIBRARY_PATH=.")
	if output, err := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(output), dir+"/libpeerlane-core.so") {
		t.Errorf("%v: %s", err, output)
	}
}
