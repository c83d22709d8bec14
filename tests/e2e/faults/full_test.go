//go:build e2e

package faults

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// free counts what root may still allocate.
func (v volume) free(t *testing.T) int64 {
	var stat unix.Statfs_t
	check(t, unix.Statfs(v.dir, &stat))
	return int64(stat.Bfree) * stat.Bsize
}

// fill takes all of the volume's space, and returns a function that gives some back.
func (v volume) fill(t *testing.T) (release func(bytes int64)) {
	f := must(os.Create(v.path(t, "filler")))
	t.Cleanup(func() { f.Close() })
	var end int64
	for step := int64(1 << 30); step >= 4096; step /= 8 {
		for v.free(t) >= step && unix.Fallocate(int(f.Fd()), 0, end, step) == nil {
			end += step
		}
	}
	return func(bytes int64) {
		end -= bytes
		check(t, f.Truncate(end))
		check(t, f.Sync())
	}
}

func TestFaultsFullDisk(t *testing.T) {
	ways := newWays(t)
	t.Setenv("PEERLANE_P2P_WRITES", "1")
	auto := promises.NewManager(t, peerlane.PolicyAuto)
	autoBuffer := must(auto.Alloc(t.Context(), 0, promises.Folio))
	for _, w := range ways {
		w.hold(t, sample())
	}
	each(t, []volume{ext4, raid}, func(t *testing.T, v volume) {
		source, old := v.sample(t), v.path(t, "old")
		check(t, os.WriteFile(old, []byte("old"), 0o644))
		var requests []peerlane.Request
		for _, w := range ways {
			requests = append(requests, w.open(t, v.path(t, string(w.route))))
		}
		overwrite := peerlane.Request{File: must(auto.OpenFile(store(t, v.path(t, "kept"), sample()[:promises.Folio]), os.O_RDWR, 0)), Buffer: autoBuffer, Length: promises.Folio}
		defer overwrite.File.Close()
		wantFull := func(when string) {
			t.Helper()
			for i, w := range ways {
				before := v.free(t)
				result, err := w.Write(t.Context(), requests[i])
				wantError(t, string(w.route)+", "+when, err, unix.ENOSPC, requests[i].File.Name())
				// The file holds what was counted, and no more.
				name := requests[i].File.Name()
				promises.Same(t, string(w.route)+", "+when, promises.Stored(t, name), sample()[:result.Bytes])
				check(t, os.Truncate(name, 0))
				if unix.Sync(); v.free(t) < before-64<<10 {
					t.Errorf("%s, %s: %d bytes stay taken", w.route, when, before-v.free(t))
				}
			}
		}

		release := v.fill(t)
		wantFull("with no room for the proof")
		// An overwrite needs no room, so only its route suffers.
		result, err := auto.Write(t.Context(), overwrite)
		if err != nil || result.Routes.Staged != promises.Folio || result.Reasons()[0].Code != "unproven" {
			t.Errorf("an overwrite: %+v, %v, %v", result.Routes, result.Reasons(), err)
		}
		release(3 << 20)
		wantFull("with room for part")
		rigtest.Await(t, "direct overwrites", func() bool { return must(auto.Write(t.Context(), overwrite)).Routes.Direct > 0 })

		names := must(filepath.Glob(v.dir + "/*"))
		policy, out := "staged", filepath.Join(v.dir, "new")
		if v.name == "ext4" {
			policy, out = "p2p", old
		}
		startLoad(t, "--route", policy, "--save", out, source)(out, "no space left on device")
		if now := must(filepath.Glob(v.dir + "/*")); !slices.Equal(now, names) || attribute(old) != "old" {
			t.Errorf("the files were %q, and are %q; old holds %.20q", names, now, attribute(old))
		}

		release(64 << 20)
		for i, w := range ways {
			w.wantCounted(t, must(w.Write(t.Context(), requests[i])))
			promises.Same(t, string(w.route), stored(t, requests[i].File.Name(), size+1), sample())
		}
	})
}
