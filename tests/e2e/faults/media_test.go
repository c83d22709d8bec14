//go:build e2e

package faults

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// bad is the place of the bad sector in a sample. Other reads or writes lie on either side of it.
const bad = 1<<20 + 1<<19 + 40<<10

// damage spoils the sector that holds a byte of a file, on whichever drive that is.
func (v volume) damage(t *testing.T, command, path string, offset int64) rigtest.Bay {
	f := must(os.Open(path))
	defer f.Close()
	extent := must(new(sys.Fiemap).Read(int(f.Fd()), offset, 1))[0]
	offset += int64(extent.Physical - extent.Logical)
	bay := v.bays[0]
	if members := int64(len(v.bays)); members > 1 {
		var chunk, start int64
		must(fmt.Sscan(attribute("/sys/block/md0/md/chunk_size"), &chunk))
		bay = v.bays[offset/chunk%members]
		must(fmt.Sscan(attribute("/sys/block/md0/md/dev-"+bay.Name(), "offset"), &start))
		offset = start*512 + offset/chunk/members*chunk + offset%chunk
	}
	bay.Damage(t, rigtest.Defect{Command: command, Offsets: []int64{offset}})
	return bay
}

// wantStopBefore checks the count of a transfer that met the bad sector, in a chunk of some size.
func wantStopBefore(t *testing.T, w way, r peerlane.Result, chunk int64) {
	t.Helper()
	if w.wantCounted(t, r); r.Bytes > bad || r.Bytes < bad-chunk {
		t.Errorf("%s: %d bytes counted, with a bad sector at %d", w.route, r.Bytes, bad)
	}
}

const neighbours, neighbourSize = 9, 8192

// aroundOffset runs neighbouring requests in one call. Only the one that begins at offset may fail.
func aroundOffset(t *testing.T, w way, q peerlane.Request, offset int64, write bool) (good []peerlane.Request) {
	t.Helper()
	var requests []peerlane.Request
	from, to := max(offset-neighbours/2*neighbourSize, 0), offset+(neighbours/2+1)*neighbourSize
	for at := from; at < to; at += neighbourSize {
		requests = append(requests, part(q, at, neighbourSize))
	}
	if write { // so that together they bypass the page cache
		requests = append(requests, part(q, 0, from), part(q, to, promises.Folio-to))
	}
	for i := range requests {
		requests[i].Tag = uint64(i)
	}
	batch := must(w.NewBatch(nil))
	defer batch.Close()
	if write {
		check(t, batch.Write(t.Context(), requests))
	} else {
		check(t, batch.Read(t.Context(), requests))
	}
	ends := promises.Drain(t, batch)
	for _, q := range requests {
		end, want := ends[q.Tag], q.Length
		if q.FileOffset == offset {
			wantError(t, w.route, end.Err, unix.EIO, q.File.Name())
			want = 0
		} else if end.Err == nil {
			good = append(good, q)
		}
		if w.wantCounted(t, end.Result); end.Bytes != want || want > 0 && end.Err != nil {
			t.Errorf("%s: at %d, with a bad sector at %d: %d bytes, %v", w.route, q.FileOffset, offset, end.Bytes, end.Err)
		}
	}
	return good
}

func TestFaultsUnreadableSector(t *testing.T) {
	ways := newWays(t)
	each(t, []volume{ext4, raid}, func(t *testing.T, v volume) {
		path := v.sample(t)
		bay := v.damage(t, "read", path, bad)
		for _, w := range ways {
			q := w.open(t, path)
			w.wipe(t)
			// The error comes while later reads are still waiting.
			v.throttle(t, 64<<20)
			result, err := w.Read(t.Context(), q)
			if n := v.reading(); n > 0 {
				t.Errorf("%s: returned with %d commands in flight", w.route, n)
			}
			v.throttle(t, 0)
			wantError(t, w.route, err, unix.EIO, path)
			wantStopBefore(t, w, result, 1<<20)
			w.wantRead(t, result)

			w.wipe(t)
			for _, q := range aroundOffset(t, w, q, bad, false) {
				w.wantSample(t, q.FileOffset, q.Length)
			}
			// To change part of a page, the page cache needs the rest.
			_, err = w.Write(t.Context(), part(q, bad+1, 100))
			wantError(t, fmt.Sprint(w.route, ": a ragged write"), err, unix.EIO, path)
		}
		startLoad(t, path)(path, "input/output error")

		bay.Repair(t)
		for _, w := range ways {
			w.wipe(t)
			result, err := w.Read(t.Context(), w.open(t, path))
			if w.wantRead(t, result); err != nil {
				t.Errorf("%s: after the repair: %v", w.route, err)
			}
		}
	})
}

func TestFaultsUnwritableSector(t *testing.T) {
	ways := newWays(t)
	each(t, []volume{ext4, raid}, func(t *testing.T, v volume) {
		for _, w := range ways {
			path := store(t, v.path(t, string(w.route)), blank)
			bay, q := v.damage(t, "write", path, bad), w.open(t, path)
			w.hold(t, sample())
			good := aroundOffset(t, w, q, bad, true)
			got := stored(t, path, 2<<20)
			for _, q := range good {
				promises.Same(t, "a neighbour", got[q.FileOffset:][:q.Length], sample()[q.FileOffset:][:q.Length])
			}

			result, err := w.Write(t.Context(), q)
			wantError(t, w.route, err, unix.EIO, path)
			wantStopBefore(t, w, result, promises.Folio)
			promises.Same(t, "the bytes counted", stored(t, path, result.Bytes), sample()[:result.Bytes])

			// A ragged end waits in the page cache, so its error comes with Sync.
			if _, err = w.Write(t.Context(), part(q, bad+1, 100)); err == nil {
				err = q.File.Sync()
			}
			wantError(t, fmt.Sprint(w.route, ": a ragged write"), err, unix.EIO, path)

			bay.Repair(t)
			must(w.Write(t.Context(), q))
			check(t, q.File.Sync())
			promises.Same(t, "after the repair", stored(t, path, size), sample())
		}
	})
}

func TestFaultsFailedFlush(t *testing.T) {
	w := newWays(t)[2]
	const bay = rigtest.Bay("spare1") // no other test can use it
	path := "/dev/" + bay.Name()
	q := part(w.open(t, path), 0, 4096)
	bay.Damage(t, rigtest.Defect{Command: "flush"})
	must(w.Write(t.Context(), q))
	wantError(t, "Sync", q.File.Sync(), unix.EIO, path)
}

// A drive that fails during a proof says nothing about the path to the GPU.
func TestFaultsDuringTheProof(t *testing.T) {
	ways := newWays(t)
	w := ways[0]
	t.Run("BadSample", func(t *testing.T) {
		path := raid.sample(t)
		raid.damage(t, "read", path, 0)
		q := w.open(t, path)
		// More often than the relay pool has slabs.
		for range 17 {
			_, err := w.Read(t.Context(), part(q, 0, 4096))
			wantError(t, w.route, err, unix.EIO, path)
		}
		for _, policy := range []string{"p2p", "auto"} {
			startLoad(t, "--route", policy, path)(path, "input/output error")
		}
		w.wipe(t)
		for _, q := range aroundOffset(t, w, q, 0, false) {
			w.wantSample(t, q.FileOffset, q.Length)
		}
	})
	t.Run("DriveFailsAtThePeerRead", func(t *testing.T) {
		path := raw.sample(t)
		q := w.open(t, path)
		raw.bays[0].Damage(t, rigtest.Defect{Command: "read", After: 1})
		_, err := w.Read(t.Context(), q)
		wantError(t, w.route, err, unix.EIO, path)
		raw.bays[0].Repair(t)
		w.wantWorking(t, q)
	})
	t.Run("Writes", func(t *testing.T) {
		// Freshly mounted, ext4 has nothing of its own to write.
		ext4.unmount(t)
		ext4.mount(t)
		path := ext4.sample(t)
		unix.Sync()
		q := part(w.open(t, path), 0, promises.Folio)
		w.wipe(t)
		// The first write of a proof is from host memory, and the second from the GPU.
		for after := range 2 {
			ext4.bays[0].Damage(t, rigtest.Defect{Command: "write", After: after})
			_, err := w.Write(t.Context(), q)
			ext4.bays[0].Repair(t)
			wantError(t, w.route, err, unix.EIO, path)
		}
		promises.Same(t, "the file", stored(t, path, q.Length), sample()[:q.Length])
		if result, err := w.Write(t.Context(), q); err != nil || result.Routes.Direct != q.Length {
			t.Errorf("after the repair: %+v, %v", result.Routes, err)
		}
	})
}
