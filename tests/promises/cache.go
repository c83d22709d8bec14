package promises

import (
	"io"
	"os"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
)

// fetched returns how much this process has had read from drives.
func fetched() int64 { return int64(Must(Must(procfs.Self()).IO()).ReadBytes) }

// Cool leaves only some ranges of a file in the page cache.
func Cool(t testing.TB, path string, warm ...peerlane.Extent) {
	f := Must(os.Open(path))
	defer f.Close()
	fd := int(f.Fd())
	if f.Sync() != nil || unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED) != nil || unix.Fadvise(fd, 0, 0, unix.FADV_RANDOM) != nil {
		t.Fatal("the file cannot be dropped from the cache")
	}
	for _, e := range warm {
		Must(f.ReadAt(make([]byte, e.Length), e.Offset))
	}
}

// CheckCache tests which bytes come from the page cache. The kernel's count of what
// it fetched is the witness. The directory must be on a drive.
func CheckCache(t *testing.T, s Setting) {
	const size, slack = 4*Folio + 1234, 128 << 10 // for sectors' ends and the file system's own reads
	m, data := s.manager(t), Nonzero(40, size)
	path, blank := NewFile(t, m, s.Dir, data).Name(), make([]byte, size)
	buffer, whole := s.buffer(t, m, blank), peerlane.Extent{Length: size}
	middle := peerlane.Extent{Offset: Folio - 128<<10, Length: Folio + 192<<10}
	Must(m.Read(t.Context(), peerlane.Request{File: Must(m.Open(path)), Buffer: buffer, Length: size})) // the proofs
	for _, c := range []struct {
		name          string
		warm          peerlane.Extent
		flag          int
		bypass, adopt bool
		want          int64
	}{
		{name: "Cold"},
		{name: "Warm", warm: whole, want: size - 3},
		{name: "WarmAndWritable", warm: whole, flag: os.O_RDWR, want: size - 3},
		{name: "Partly", warm: middle, want: middle.Length},
		{name: "Bypassed", warm: whole, bypass: true},
		{name: "OpenedDirect", warm: whole, flag: unix.O_DIRECT},
		{name: "AdoptedDirect", warm: whole, flag: unix.O_DIRECT, adopt: true},
		{name: "Adopted", warm: whole, adopt: true, want: size - 3},
	} {
		t.Run(c.name, func(t *testing.T) {
			if s.Route == peerlane.Direct || s.Route == peerlane.Relay {
				c.want = 0
			}
			Cool(t, path, c.warm)
			q := peerlane.Request{File: Must(m.OpenFile(path, c.flag, 0)), FileOffset: 3, Buffer: buffer, BufferOffset: 3, Length: size - 3, BypassCache: c.bypass}
			if c.adopt {
				f := Must(os.OpenFile(path, c.flag, 0))
				defer f.Close()
				q.File.Close()
				q.File = Must(m.Adopt(f))
			}
			defer q.File.Close()
			// The second pass shows that the first has not changed what is cached.
			for range 2 {
				Must(buffer.WriteAt(blank, 0))
				before, counted := fetched(), m.Counters().Read.Cached
				result := Must(m.Read(t.Context(), q))
				if n := fetched() - before; n < size-3-c.want || n > size-c.want+slack {
					t.Errorf("%d bytes were fetched, with %d to come from the cache", n, c.want)
				}
				if s.account(t, result, size-3); result.Cached != c.want || m.Counters().Read.Cached-counted != c.want {
					t.Errorf("%d bytes came from the cache, want %d", result.Cached, c.want)
				}
				Same(t, "buffer", Contents(t, buffer)[3:], data[3:])
			}
		})
	}
	if s.Route != peerlane.Host {
		return
	}

	// After a hit, a small read tries the cache without asking.
	t.Run("SmallReads", func(t *testing.T) {
		Cool(t, path, middle, peerlane.Extent{Offset: size - 100, Length: 100})
		file, requests := Must(m.Open(path)), m.Counters().Read.Requests
		reads := []struct{ at, length, cached int64 }{
			{Folio, 5000, 5000}, {Folio + 1, 4096, 4096}, {size - 10, 10, 10}, {size, 0, 0},
			{middle.Offset + middle.Length - 100, 5000, 0}, {0, 5000, 0}, {0, 5000, 0}, {Folio, 5000, 5000},
		}
		for _, r := range reads {
			copy(buffer.Bytes(), blank[:6000])
			result, err := m.Read(t.Context(), peerlane.Request{File: file, FileOffset: r.at, Buffer: buffer, BufferOffset: 1, Length: max(r.length, 4096)})
			// A drive can be so quick that bytes which Linux has just fetched are there at once.
			if s.account(t, result, r.length); result.Cached < r.cached || r.at == 0 && result.Cached > 0 || (err == io.EOF) != (r.length < 4096) {
				t.Errorf("%+v: %d cached, %v", r, result.Cached, err)
			}
			Same(t, "buffer", buffer.Bytes()[1:6000], append(data[r.at:][:r.length:r.length], blank[:5999-r.length]...))
		}
		if n := m.Counters().Read.Requests - requests; n != int64(len(reads)) {
			t.Errorf("%d requests were counted", n)
		}
	})
}
