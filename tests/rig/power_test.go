package main

import (
	"bytes"
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

func TestOnlyFlushedAndForcedWritesSurvive(t *testing.T) {
	log := make([]byte, sectorBytes)
	add := func(start, count int64, flags uint64, data string) {
		entry := make([]byte, sectorBytes)
		binary.Encode(entry, binary.LittleEndian, logEntry{wire.Sectors{Start: start, Count: count}, flags})
		log = append(append(log, entry...), bytes.Repeat([]byte(data), int(count)*sectorBytes)...)
	}
	add(0, 4, 0, "a")
	add(8, 9, logDiscard, "")
	add(1, 1, 0, "b")
	add(0, 0, logFlush, "")
	add(2, 1, 0, "c") // only cached
	add(3, 1, 0, "d")
	cut := int64(len(log))
	add(0, 1, 0, "e")
	add(0, 0, logFlush, "")

	image, err := os.Create(filepath.Join(t.TempDir(), "image"))
	if err != nil {
		t.Fatal(err)
	}
	defer image.Close()
	if err := replay(image, bytes.NewReader(log), cut, []wire.Sectors{{Start: 3, Count: 1}, {Start: 0, Count: 1}}); err != nil {
		t.Fatal(err)
	}
	data, _ := os.ReadFile(image.Name())
	var got []byte
	for at := 0; at < len(data); at += sectorBytes {
		got = append(got, data[at])
	}
	if string(got) != "abad" {
		t.Errorf("the sectors hold %q, want abad", got)
	}
}
