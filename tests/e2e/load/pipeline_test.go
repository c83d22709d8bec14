//go:build e2e

package load

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

func TestStreamsAndExtents(t *testing.T) {
	dirs := rigtest.Dirs(t)
	for i, route := range []peerlane.Route{peerlane.Direct, peerlane.Relay} {
		s := promises.Setting{Dir: dirs[(i+1)%len(dirs)], Route: route}
		t.Run(string(route), func(t *testing.T) {
			t.Run("Streams", func(t *testing.T) { promises.CheckStreams(t, s) })
			t.Run("Extents", func(t *testing.T) { promises.CheckExtents(t, s) })
		})
	}
}

// Linux 6.1 has no cachestat, and on an overlay it sees nothing.
func TestThePageCache(t *testing.T) {
	dir := rigtest.Dirs(t)[0]
	for _, route := range []peerlane.Route{peerlane.Host, peerlane.Direct} {
		t.Run(string(route), func(t *testing.T) { promises.CheckCache(t, promises.Setting{Dir: dir, Route: route}) })
	}
	t.Run("overlay", func(t *testing.T) {
		rigtest.Need(t, "default")
		layers, top := promises.Must(os.MkdirTemp(dir, "layers")), t.TempDir()
		defer os.RemoveAll(layers)
		for _, name := range []string{"lower", "upper", "work"} {
			os.Mkdir(filepath.Join(layers, name), 0o755)
		}
		rigtest.Run(t, "modprobe", "overlay")
		rigtest.Run(t, "mount", "-t", "overlay", "overlay", top, "-o", "lowerdir="+layers+"/lower,upperdir="+layers+"/upper,workdir="+layers+"/work")
		defer rigtest.Run(t, "umount", "-l", top)
		promises.CheckCache(t, promises.Setting{Dir: top, Route: peerlane.Host})
	})
}

func TestABusyRelayPoolGrowsToItsLimit(t *testing.T) {
	rigtest.Need(t, "default")
	const size, readers = 12 << 20, 3
	m := promises.Must(peerlane.New(&peerlane.Options{Policy: peerlane.PolicyP2P, PoolLimit: 64 << 20}))
	defer m.Close()
	data, pointer := promises.Nonzero(1, size), standin.Alloc(t, readers*size)
	q := peerlane.Request{File: promises.NewFile(t, m, rigtest.Dirs(t)[0], data), Buffer: promises.Must(m.Wrap(pointer, readers*size)), Length: size}
	if _, _, err := m.Plan(t.Context(), q); err != nil {
		t.Fatal(err)
	}
	before := standin.PinsEver(t)
	read := func() {
		batch, requests := promises.Must(m.NewBatch(nil)), []peerlane.Request{q, q, q}
		defer batch.Close()
		for i := range requests {
			requests[i].BufferOffset, requests[i].Tag = int64(i)*size, uint64(i)
		}
		batch.Read(t.Context(), requests)
		promises.Drain(t, batch)
	}
	rigtest.Await(t, "the pool to grow", func() bool { read(); return standin.PinsEver(t) > before })
	standin.Fill(t, pointer, 0, readers*size)
	if read(); standin.PinsEver(t) != before+1 {
		t.Errorf("it grew %d times", standin.PinsEver(t)-before)
	}
	promises.Same(t, "buffer", promises.Contents(t, q.Buffer), append(append(data, data...), data...))
}
