//go:build e2e

package faults

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// cutPowerAfter leaves the volume as a machine would find it that lost power the moment that work
// ended: without what was in the page cache, the journal's memory or the drives' caches.
func (v volume) cutPowerAfter(t *testing.T, file *peerlane.File, work func()) {
	unix.Sync()
	rigtest.CutPower(t, v.bays, work, func() {
		if file != nil {
			check(t, file.Close())
		}
		v.unmount(t)
	})
	v.mount(t)
}

// A flush covers a whole drive, so each write gets a cut of its own.
func TestFaultsSyncedWritesSurviveAPowerCut(t *testing.T) {
	ways := newWays(t)
	// Both ends are ragged, and the write begins inside the file and extends it.
	const oldSize, from, to = 64 << 10, 1000, 2*promises.Folio + 77
	data := promises.Nonzero(1, to)
	want := append(make([]byte, from), data[from:]...)
	each(t, []volume{ext4, raid, raw}, func(t *testing.T, v volume) {
		for _, w := range ways {
			if v.dir == "" && w.route != peerlane.Staged {
				continue // a raw drive has no room for a proof
			}
			path := store(t, v.path(t, string(w.route)), blank[:oldSize])
			q := part(w.open(t, path), from, to-from)
			w.hold(t, data)
			v.cutPowerAfter(t, q.File, func() {
				w.wantCounted(t, must(w.Write(t.Context(), q)))
				check(t, q.File.Sync())
			})
			if v.dir != "" && must(os.Stat(path)).Size() != to {
				t.Errorf("%s: the file has %d bytes, want %d", w.route, must(os.Stat(path)).Size(), to)
			} else if !bytes.Equal(stored(t, path, to), want) {
				t.Errorf("%s: the file holds other bytes", w.route)
			}
		}
	})
	t.Run("Save", func(t *testing.T) {
		source, out := store(t, raid.path(t, "source"), sample()[:1<<20]), ext4.path(t, "saved")
		ext4.cutPowerAfter(t, nil, func() {
			rigtest.Run(t, "peerlane", "load", "--route", "p2p", "--length", "1000000", "--save", out, source)
		})
		promises.Same(t, out, must(os.ReadFile(out)), sample()[:1_000_000])
	})
	// Nothing there carries the file's own metadata along with its directory's.
	withoutAJournal := func(t *testing.T) {
		v := volume{"ext4", t.TempDir(), raw.bays}
		rigtest.Run(t, "mkfs.ext4", "-qF", "-O", "^has_journal", "-E", "nodiscard,lazy_itable_init=0", v.device(), "32M")
		check(t, unix.Mount(v.device(), v.dir, v.name, 0, ""))
		source, out := store(t, raid.path(t, "source"), sample()[:1<<20]), filepath.Join(v.dir, "saved")
		unix.Sync()
		rigtest.CutPower(t, v.bays, func() { rigtest.Run(t, "peerlane", "load", "--host", "--save", out, source) }, func() { v.unmount(t) })
		check(t, unix.Mount(v.device(), v.dir, v.name, 0, ""))
		defer v.unmount(t)
		promises.Same(t, out, must(os.ReadFile(out)), sample()[:1<<20])
	}
	// Several times, since a flush overtakes the directory's write only now and then.
	for range 10 {
		t.Run("SaveWithoutAJournal", withoutAJournal)
	}
	// This write has reached the drive, and involves no cache but the drive's own.
	t.Run("UnsyncedWritesDoNot", func(t *testing.T) {
		const oldSize = promises.Folio
		w, blank := ways[2], blank[:oldSize]
		w.hold(t, sample())
		q := part(w.open(t, store(t, raw.device(), blank)), 0, oldSize)
		raw.cutPowerAfter(t, q.File, func() {
			must(w.Write(t.Context(), q))
			promises.Same(t, "before the cut", stored(t, raw.device(), oldSize), sample()[:oldSize])
		})
		promises.Same(t, "after the cut", stored(t, raw.device(), oldSize), blank)
	})
}
