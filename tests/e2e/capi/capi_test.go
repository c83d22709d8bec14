//go:build e2e

// Package capi tests libpeerlane and the examples on the direct route.
package capi

import (
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/capi"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/ringkernel"
)

func TestDirect(t *testing.T) { capi.RunGroup(t, "gpu", rigtest.Dirs(t)[0], "direct") }

func TestPinsEnd(t *testing.T) {
	rigtest.Need(t)
	capi.RunGroup(t, "rig", rigtest.Dirs(t)[0], "direct")
}

func TestWaiting(t *testing.T) { capi.RunGroup(t, "slow", t.TempDir(), rigtest.SlowSpare(t)) }

func TestExamples(t *testing.T) {
	dirs := rigtest.Dirs(t)
	capi.RunExamples(t, dirs[len(dirs)-1], "direct")
}

func TestRoceConnections(t *testing.T) {
	rigtest.Need(t, "roce")
	t.Setenv("PEERLANE_TRY_UNLISTED", "1")
	capi.RunGroup(t, "roce", t.TempDir(), "")
}

// The stand-in GPU runs no kernels, so the example's runs on the CPU, in host memory.
func TestRoceRingExample(t *testing.T) {
	rigtest.Need(t, "roce")
	if err := ringkernel.Build("cpu").CheckExample(t, peerlane.Host, 80); err != nil {
		t.Fatal(err)
	}
}

func expectRanking(t *testing.T, path, want string) {
	t.Helper()
	if got := capi.Output(t, capi.Command(t, "", "cases", "show_best_gpus", path)); got != want {
		t.Errorf("for %s:\n%swant:\n%s", path, got, want)
	}
}

func TestNumaBestGPUs(t *testing.T) {
	rigtest.Need(t, "numa")
	near := "switch"
	if rigtest.IOMMU() {
		near = "unsupported"
	}
	expectRanking(t, "/mnt/nvme", "rank 0: GPU 0, "+near+"\nrank 1: GPU 1, unsupported\n")
	expectRanking(t, "/dev/md0", "rank 0: GPU 1, "+near+"\nrank 1: GPU 0, unsupported\n")
	expectRanking(t, "/dev/shm", "rank 0: GPU 0, unsupported\nrank 0: GPU 1, unsupported\n")
}

func TestSplitRaidIsJudgedByItsWorstDrive(t *testing.T) {
	rigtest.Need(t, "split-raid")
	expectRanking(t, "/mnt/raid", "rank 0: GPU 0, unsupported\n")
}
