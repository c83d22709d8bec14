package bulk

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/peerlane/peerlane"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// sample enters a new directory, and opens a file of random bytes there.
func sample(t *testing.T, size int) (*peerlane.Manager, *peerlane.File, []byte) {
	t.Chdir(t.TempDir())
	data := make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(data)
	if err := os.WriteFile("in", data, 0o600); err != nil {
		t.Fatal(err)
	}
	m := must(peerlane.New(&peerlane.Options{Policy: peerlane.PolicyAuto}))
	t.Cleanup(func() { m.Close() })
	return m, must(m.Open("in")), data
}

func TestRangesAreLoadedHashedAndSaved(t *testing.T) {
	ctx := t.Context()
	m, file, data := sample(t, progressStep+5000)
	parts := [][]byte{data[progressStep-3000:], data[7:7], data[4097:9000]}
	var layout Layout
	if err := errors.Join(layout.Add(file, progressStep-3000, ToEnd), layout.Add(file, 7, 0), layout.Add(file, 4097, 4903)); err != nil {
		t.Fatal(err)
	}
	buffer := must(Alloc(ctx, m, -1, layout.Size()))
	ranges := layout.In(buffer)
	told := map[string][]int64{}
	want := slices.Concat(parts...)
	size := int64(len(want))
	progress := func(stage string, done, total int64) {
		if told[stage] = append(told[stage], done); total != size {
			t.Errorf("%s has a total of %d", stage, total)
		}
	}

	loaded := must(Load(ctx, m, ranges, progress))
	all, each, err := SHA256(ctx, ranges, progress)
	if err != nil || all != fmt.Sprintf("%x", sha256.Sum256(want)) {
		t.Fatalf("the hash of all is %s, %v", all, err)
	}
	for i, q := range ranges {
		if q.BufferOffset%page != q.FileOffset%page || !bytes.Equal(buffer.Bytes()[q.BufferOffset:][:q.Length], parts[i]) || each[i] != fmt.Sprintf("%x", sha256.Sum256(parts[i])) {
			t.Errorf("range %d, at %d, is misplaced or differs", i, q.BufferOffset)
		}
	}
	saved := must(Save(ctx, m, ranges, must(m.Create("out", 0o600)), progress))
	if !bytes.Equal(must(os.ReadFile("out")), want) || saved.Path != "out" || saved.Bytes != size || loaded.Routes.Host != size {
		t.Errorf("loaded %+v, saved %+v", loaded, saved)
	}
	// The first range is loaded in two pieces.
	for stage, calls := range map[string]int{"load": 4, "hash": 3, "save": 3} {
		if got := told[stage]; len(got) != calls || got[0] != 0 || got[calls-1] != size {
			t.Errorf("the progress of %s was %v", stage, got)
		}
	}
}

func TestBadRangesAreRefused(t *testing.T) {
	m, file, _ := sample(t, 100)
	var layout Layout
	for _, r := range [][2]int64{{-1, 1}, {0, -2}, {101, ToEnd}, {1, 100}} {
		if layout.Add(file, r[0], r[1]) == nil || layout.Size() != 0 {
			t.Errorf("the layout took %v", r)
		}
	}
	buffer := must(m.AllocHost(10))
	for _, q := range []peerlane.Request{{Length: 1}, {Buffer: buffer, Length: -1}, {Buffer: buffer, BufferOffset: 1, Length: 10}, {Buffer: buffer, Length: 1 << 62}} {
		q.File = file
		ranges := []peerlane.Request{q}
		_, loadErr := Load(t.Context(), m, ranges, nil)
		_, _, hashErr := SHA256(t.Context(), ranges, nil)
		if !errors.Is(loadErr, peerlane.ErrInvalid) || !errors.Is(hashErr, peerlane.ErrInvalid) {
			t.Errorf("%+v: %v; %v", q, loadErr, hashErr)
		}
	}
}

func TestWorkCutShortIsAnError(t *testing.T) {
	m, file, _ := sample(t, 3*page)
	ranges := []peerlane.Request{{File: file, Buffer: must(m.AllocHost(3 * page)), Length: 3 * page}}
	if err := os.Truncate("in", page); err != nil {
		t.Fatal(err)
	}
	if _, err := Load(t.Context(), m, ranges, nil); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("a file that shrank: %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := Save(ctx, m, ranges, must(m.Create("out", 0o600)), nil)
	if _, gone := os.Lstat("out"); !errors.Is(err, context.Canceled) || !errors.Is(gone, fs.ErrNotExist) {
		t.Errorf("a cancelled save: %v, and its file: %v", err, gone)
	}
}
