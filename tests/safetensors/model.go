// Package safetensors tests loading the models that save_models.py has the real library save.
package safetensors

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/peerlane/peerlane/tests/capi"
	"github.com/peerlane/peerlane/tests/promises"
)

type tensor struct {
	name, hash     string
	offset, length int64
}

// Model is a saved file, with the library's hash of each tensor.
type Model struct {
	// Name is "padded" or "odd".
	Name string
	// Bytes counts those of the tensors.
	Bytes   int64
	content []byte
	// They are in the order of their names, which is not the file's.
	tensors []tensor
}

// Models returns both models, and fails the test if they have not been saved.
func Models(t *testing.T) []Model {
	dir := filepath.Join(capi.Root(t), "build", "safetensors")
	if _, err := os.Stat(filepath.Join(dir, "odd.json")); errors.Is(err, fs.ErrNotExist) {
		t.Fatal("the safetensors library has saved no model: run make build/safetensors")
	}
	return []Model{parse(t, dir, "padded", 0), parse(t, dir, "odd", 1)}
}

func parse(t *testing.T, dir, name string, parity int64) Model {
	m := Model{Name: name, content: promises.Must(os.ReadFile(filepath.Join(dir, name+".safetensors")))}
	start := 8 + int64(binary.LittleEndian.Uint64(m.content))
	var hashes map[string]string
	var header map[string]struct {
		Offsets [2]int64 `json:"data_offsets"`
	}
	err := json.Unmarshal(promises.Must(os.ReadFile(filepath.Join(dir, name+".json"))), &hashes)
	if err := errors.Join(err, json.Unmarshal(m.content[8:start], &header)); err != nil {
		t.Fatal(err)
	}
	for _, name := range slices.Sorted(maps.Keys(hashes)) {
		from, to := header[name].Offsets[0], header[name].Offsets[1]
		m.tensors, m.Bytes = append(m.tensors, tensor{name, hashes[name], start + from, to - from}), m.Bytes+to-from
	}
	if len(m.tensors) <= 600 || start%2 != parity || start%512 == 0 || start+m.Bytes != int64(len(m.content)) {
		t.Fatalf("%s has %d tensors, which take %d of the %d bytes from %d on", name, len(m.tensors), m.Bytes, len(m.content), start)
	}
	return m
}
