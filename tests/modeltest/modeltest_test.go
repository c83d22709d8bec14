package modeltest

import (
	"os"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/certify/model"
)

func TestMain(m *testing.M) { Main(m) }

// openDir makes a directory that every user can reach, as t.TempDir's is not.
func openDir(t *testing.T, parent string) string {
	dir, err := os.MkdirTemp(parent, "peerlane-test")
	if err == nil {
		t.Cleanup(func() { os.RemoveAll(dir) })
		err = os.Chmod(dir, os.ModeSticky|0o777)
	}
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestOnDisk(t *testing.T) {
	for turn := range 3 {
		Run(t, Cases(openDir(t, "/var/tmp"), turn, 2000, peerlane.Host, peerlane.Staged)...)
	}
}

func TestOnTmpfs(t *testing.T) {
	Run(t, Cases(openDir(t, "/dev/shm"), 3, 2000, peerlane.Host, peerlane.Staged)...)
}

// Its transfers are more than a queue keeps in flight, and some more than a caller's thread sees through.
func TestLargeTransfers(t *testing.T) {
	dir := openDir(t, "/var/tmp")
	Run(t,
		Case{Dir: dir, Route: peerlane.Host, Limits: Unlimited, Origin: model.Opened, Size: 160 << 20, Steps: 300, Seed: 901},
		Case{Dir: dir, Route: peerlane.Staged, Limits: LowMemlock, Origin: model.Created, Size: 48 << 20, Steps: 400, Seed: 902})
}
