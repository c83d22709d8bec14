package disk

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/route"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestWaitingForASlabEndsWithTheContext(t *testing.T) {
	scope := lifetime.NewScope()
	e := NewEngine(Config{Scope: scope, Memory: memory.NewManager(scope, route.Policy{}, 0), Ledger: &completion.Ledger{}})
	defer func() {
		scope.Shut()
		if err := errors.Join(e.Stop(), e.Close(), e.Memory.Close()); err != nil {
			t.Error(err)
		}
	}()
	path := filepath.Join(t.TempDir(), "data")
	if err := os.WriteFile(path, []byte("0123456789"), 0o600); err != nil {
		t.Fatal(err)
	}
	// The range is not aligned, so it bounces.
	q := Request{Range: dmaplan.Range{FileOffset: 1, Length: 5}, File: must(e.Open(path, os.O_RDONLY, 0)), Buffer: must(e.Memory.AllocHost(5)), BypassCache: true}
	pool := e.Memory.Host.Staging
	var slabs []*memory.Slab
	for range pool.Slabs() {
		slabs = append(slabs, must(pool.Borrow(t.Context())))
	}

	brief, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if end := e.Transfer(brief, false, q); !errors.Is(end.Err, context.DeadlineExceeded) || end.Tally.Bytes[dmaplan.Host] != 0 {
		t.Fatalf("with no slab to be had: %+v", end)
	}
	// The cancelled read has given up its turn, or this would wait behind it.
	pool.Return(slabs[0])
	pool.Return(must(pool.Borrow(t.Context())))
	if end := e.Transfer(t.Context(), false, q); end.Err != nil || end.Tally.Bytes[dmaplan.Host] != 5 {
		t.Errorf("with one slab: %+v", end)
	}
}
