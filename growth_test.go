package peerlane_test

import (
	"bytes"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
)

// The kernel shows a direct write's new length before it drops the cached last
// block, whose bytes past the old end are zeros.
func TestAReaderAtTheEndSeesOnlyWrittenBytes(t *testing.T) {
	const size = 66_048
	m := promises.NewManager(t, peerlane.PolicyAuto)
	data := bytes.Repeat([]byte{0xa5}, promises.Folio)
	q := peerlane.Request{File: promises.NewFile(t, m, t.TempDir(), data), Buffer: must(m.AllocHost(promises.Folio)), Length: promises.Folio}
	copy(q.Buffer.Bytes(), data)
	plain := must(os.OpenFile(q.File.Name(), os.O_RDWR, 0))
	defer plain.Close()

	for round := 0; round < 300 && !t.Failed(); round++ {
		if err := plain.Truncate(size); err != nil {
			t.Fatal(err)
		}
		var written atomic.Bool
		var reader sync.WaitGroup
		reader.Go(func() {
			for last := make([]byte, 2); !written.Load(); {
				if n, _ := plain.ReadAt(last, size-1); n == 2 && last[1] == 0 {
					t.Errorf("round %d: the byte after the old end is zero", round)
					return
				}
			}
		})
		_, err := m.Write(t.Context(), q)
		written.Store(true)
		if reader.Wait(); err != nil {
			t.Fatal(err)
		}
	}
}
