package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/peerlane/peerlane"
)

// Every stampEvery bytes, a file holds its own offset amid the noise.
const stampEvery = 4096

var noise = sync.OnceValue(func() []byte {
	data := make([]byte, 1<<20)
	rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// fill puts in data what a file holds from an offset on. Both are in whole stamps.
func fill(data []byte, offset int64) {
	for ; len(data) > 0; data, offset = data[stampEvery:], offset+stampEvery {
		copy(data[:stampEvery], noise()[offset%(1<<20):])
		binary.LittleEndian.PutUint64(data, uint64(offset))
	}
}

// check compares every byte with what fill gives, and spoils the stamps, so that
// the same bytes cannot pass twice.
func check(data []byte, offset int64) error {
	for ; len(data) > 0; data, offset = data[stampEvery:], offset+stampEvery {
		if binary.LittleEndian.Uint64(data) != uint64(offset) || !bytes.Equal(data[8:stampEvery], noise()[offset%(1<<20)+8:][:stampEvery-8]) {
			return fmt.Errorf("the bytes at %d did not arrive", offset)
		}
		data[0] ^= 1
	}
	return nil
}

// checkBuffer is check for all of a buffer, wherever it lies.
func checkBuffer(b *peerlane.Buffer, offset int64) error {
	if b.Bytes() != nil {
		return check(b.Bytes(), offset)
	}
	piece := make([]byte, min(b.Size(), 16<<20))
	for at := int64(0); at < b.Size(); at += int64(len(piece)) {
		piece = piece[:min(int64(len(piece)), b.Size()-at)]
		if _, err := b.ReadAt(piece, at); err != nil {
			return err
		} else if err := check(piece, offset+at); err != nil {
			return err
		} else if _, err := b.WriteAt(piece, at); err != nil {
			return err
		}
	}
	return nil
}

// cold and warm judge where a read's bytes came from.
func cold(r peerlane.Result, err error) error {
	if err == nil && r.Cached != 0 {
		return fmt.Errorf("%d bytes of a cold read came from the page cache", r.Cached)
	}
	return err
}

func warm(r peerlane.Result, err error) error {
	if err == nil && r.Cached != r.Bytes {
		return fmt.Errorf("only %d of a warm read's %d bytes came from the page cache", r.Cached, r.Bytes)
	}
	return err
}
