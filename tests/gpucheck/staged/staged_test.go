//go:build e2e

// Package staged tests the routes that need no module, which are all that many
// machines with a real GPU can offer.
package staged

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/modeltest"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/safetensors"
)

func TestMain(m *testing.M) { modeltest.Main(m) }

func onEachRoute(t *testing.T, check func(*testing.T, promises.Setting)) {
	for i, dir := range rigtest.Dirs(t) {
		for _, route := range []peerlane.Route{peerlane.Staged, peerlane.Host} {
			t.Run(fmt.Sprint(route, i), func(t *testing.T) { check(t, promises.Setting{Dir: dir, Route: route}) })
		}
	}
}

func TestPromises(t *testing.T) { onEachRoute(t, promises.Check) }
func TestExtents(t *testing.T)  { onEachRoute(t, promises.CheckExtents) }
func TestStreams(t *testing.T)  { onEachRoute(t, promises.CheckStreams) }

func TestCache(t *testing.T) {
	onEachRoute(t, func(t *testing.T, s promises.Setting) {
		if !onADrive(t, s.Dir) {
			t.Skip("the kernel counts no reads from a drive in this directory")
		}
		promises.CheckCache(t, s)
	})
}

// onADrive is false in tmpfs and in some sandboxes, where CheckCache has no witness.
func onADrive(t *testing.T, dir string) bool {
	path := filepath.Join(dir, "witness")
	if err := os.WriteFile(path, promises.Random(1, 1<<20), 0o644); err != nil {
		t.Fatal(err)
	}
	var before, after unix.Rusage
	unix.Getrusage(unix.RUSAGE_SELF, &before)
	promises.Cool(t, path, peerlane.Extent{Length: 1 << 20})
	unix.Getrusage(unix.RUSAGE_SELF, &after)
	return (after.Inblock-before.Inblock)*512 >= 1<<20
}

func TestModel(t *testing.T) {
	for i, dir := range rigtest.Dirs(t) {
		t.Run(fmt.Sprint(i), func(t *testing.T) { modeltest.Run(t, modeltest.Cases(dir, i, 2000, peerlane.Staged, peerlane.Host)...) })
	}
}

func TestSafetensors(t *testing.T) {
	for i, dir := range rigtest.Dirs(t) {
		t.Run(fmt.Sprint(i), func(t *testing.T) { safetensors.CheckWithoutModule(t, dir) })
	}
}
