package safetensors

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"slices"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
)

// Layout is a way that a loader asks for tensors. Each is one request of one batch.
type Layout string

const (
	// Arena puts them all in one buffer, with one call.
	Arena Layout = "arena"
	// OneByOne does so with a call for each, and merges none.
	OneByOne Layout = "one-by-one"
	// InStep is Arena with each tensor as far into a page as it is in the file, so that it can go direct.
	InStep Layout = "in-step"
	// Owned gives each a buffer of its own, in memory that is not pinned, as a framework's tensors are.
	Owned Layout = "owned"
)

// Layouts lists them.
var Layouts = []Layout{Arena, OneByOne, InStep, Owned}

const (
	// alignment is that of the tensors of PyTorch's allocator.
	alignment = 512
	page      = 4096
	filler    = 0x5a
)

// places returns where each tensor lies in a buffer, and then the buffer's size. A gap follows each.
func (m Model) places(layout Layout) (places []int64) {
	var end int64
	for _, tensor := range m.tensors {
		at := (end/alignment + 1) * alignment
		if layout == InStep {
			at += (tensor.offset - at) & (page - 1)
		}
		places, end = append(places, at), at+tensor.length
	}
	return append(places, end+alignment)
}

// Load copies the model into a directory, loads every tensor into GPU 0's memory
// or the host's, and compares the hashes. It returns which way the bytes went.
func (m Model) Load(t *testing.T, dir string, policy peerlane.Policy, host bool, layout Layout) peerlane.Routes {
	manager := promises.NewManager(t, policy)
	file := promises.NewFile(t, manager, dir, m.content)
	places := m.places(layout)
	size, owner := places[len(m.tensors)], manager
	if layout == Owned {
		owner = promises.NewManager(t, peerlane.PolicyStaged)
	}
	var arena *peerlane.Buffer
	if host {
		arena = promises.Must(owner.AllocHost(size))
	} else {
		arena = promises.Must(owner.Alloc(t.Context(), 0, size))
	}
	promises.Must(arena.WriteAt(bytes.Repeat([]byte{filler}, int(size)), 0))

	requests := make([]peerlane.Request, len(m.tensors))
	for i, tensor := range m.tensors {
		q := peerlane.Request{File: file, FileOffset: tensor.offset, Buffer: arena, BufferOffset: places[i], Length: tensor.length, Tag: uint64(i)}
		if layout == Owned {
			q.Buffer, q.BufferOffset = promises.Must(manager.Wrap(arena.Pointer()+uintptr(places[i]), max(tensor.length, 1))), 0
			defer q.Buffer.Close()
		}
		requests[i] = q
	}
	batch, perCall := promises.Must(manager.NewBatch(&peerlane.BatchOptions{NoMerge: layout == OneByOne})), len(requests)
	defer batch.Close()
	if layout == OneByOne {
		perCall = 1
	}
	for call := range slices.Chunk(requests, perCall) {
		if err := batch.Read(t.Context(), call); err != nil {
			t.Fatal(err)
		}
	}

	done, memory := promises.Drain(t, batch), promises.Contents(t, arena)
	var routes peerlane.Routes
	for i, tensor := range m.tensors {
		c, ok := done[uint64(i)]
		if !ok || c.Err != nil || c.Bytes != tensor.length {
			t.Fatalf("%s: %d of %d bytes, %v", tensor.name, c.Bytes, tensor.length, c.Err)
		}
		data, gap := memory[places[i]:][:tensor.length], memory[places[i]+tensor.length:places[i+1]]
		if hash := fmt.Sprintf("%x", sha256.Sum256(data)); hash != tensor.hash {
			t.Fatalf("%s has the hash %s, and the library gives %s", tensor.name, hash, tensor.hash)
		}
		if bytes.Count(gap, []byte{filler}) != len(gap) {
			t.Fatalf("the bytes after %s have changed", tensor.name)
		}
		routes.Add(c.Routes)
	}
	return routes
}

// CheckWithoutModule loads each model in each layout, on the host and staged routes.
func CheckWithoutModule(t *testing.T, dir string) {
	for _, m := range Models(t) {
		for _, layout := range Layouts {
			for route, want := range map[peerlane.Route]peerlane.Routes{peerlane.Host: {Host: m.Bytes}, peerlane.Staged: {Staged: m.Bytes}} {
				t.Run(fmt.Sprint(m.Name, ",", layout, ",", route), func(t *testing.T) {
					if got := m.Load(t, dir, peerlane.PolicyStaged, route == peerlane.Host, layout); got != want {
						t.Errorf("routes %+v, want %+v", got, want)
					}
				})
			}
		}
	}
}
