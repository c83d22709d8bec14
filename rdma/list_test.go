package rdma

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// A process reads its library path as it starts, so the test runs itself again.
func TestBrokenLibraryIsErrNoLibrary(t *testing.T) {
	const inChild = "PEERLANE_TEST_BROKEN_LIBRARY"
	if os.Getenv(inChild) != "" {
		if _, err := Devices(); !errors.Is(err, ErrNoLibrary) || !errors.Is(err, ErrNoNIC) {
			t.Fatalf("got %v, want both ErrNoLibrary and ErrNoNIC", err)
		}
		return
	}
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "libibverbs.so.1"), nil, 0o644); err != nil {
		t.Fatal(err)
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), inChild+"=1", "LD_LIBRARY_PATH="+dir)
	if output, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}
