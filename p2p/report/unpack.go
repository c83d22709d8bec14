package report

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"compress/gzip"
	"errors"
	"fmt"
	"io"

	"github.com/ulikunitz/xz"
)

// maxUnpacked bounds the time that a report takes. It is only read, not kept.
const maxUnpacked = 8 << 30

var errTooLong = errors.New("the report unpacks to more than 8 GiB")

// A source is a stream that remembers how it ended. To its reader every end is a
// plain one, so that a damaged report still gives what it holds.
type source struct {
	io.Reader
	room   int64
	failed error
}

func (s *source) Read(p []byte) (int, error) {
	if s.failed != nil {
		return 0, io.EOF
	}
	n, err := s.Reader.Read(p)
	if s.room -= int64(n); s.room < 0 {
		err = errTooLong
	}
	if err != nil && err != io.EOF {
		s.failed, err = err, io.EOF
	}
	return n, err
}

func startsWith(r *bufio.Reader, offset int, magic string) bool {
	head, _ := r.Peek(offset + len(magic))
	return len(head) > offset && bytes.Equal(head[offset:], []byte(magic))
}

// unpacker returns what a compressed stream holds, or nil for any other stream.
func unpacker(r *bufio.Reader) (io.Reader, error) {
	switch {
	case startsWith(r, 0, "\x1f\x8b"):
		return gzip.NewReader(r)
	case startsWith(r, 0, "\xfd7zXZ\x00"):
		return xz.NewReader(r)
	case startsWith(r, 0, "BZh"):
		return bzip2.NewReader(r), nil
	case startsWith(r, 0, "PK\x03\x04"), startsWith(r, 0, "\x28\xb5\x2f\xfd"), startsWith(r, 0, "7z\xbc\xaf"):
		return nil, errors.New("this is a zip, zstd or 7z file; unpack it, and give the report that it holds")
	}
	return nil, nil
}

// read reads a report of any format, of at most room bytes once unpacked.
func read(r io.Reader, room int64) (*draft, error) {
	// Forums compress an attachment again.
	const maxLayers, tarMagicAt = 3, 257
	file := &source{Reader: r, room: room}
	layers, in := []*source{file}, bufio.NewReader(file)
	for range maxLayers {
		inner, err := unpacker(in)
		if err != nil {
			return nil, fmt.Errorf("unpacking: %w", err)
		} else if inner == nil {
			break
		}
		layer := &source{Reader: inner, room: room}
		layers, in = append(layers, layer), bufio.NewReader(layer)
	}
	parse := readText
	if startsWith(in, tarMagicAt, "ustar") {
		parse = readArchive
	}
	d, err := parse(in)

	damaged := false
	for _, layer := range layers {
		if layer.failed == errTooLong || layer == file && layer.failed != nil {
			return nil, layer.failed
		}
		damaged = damaged || layer.failed != nil
	}
	switch {
	case err != nil && damaged:
		return nil, fmt.Errorf("the archive is cut off or damaged: %w", err)
	case err != nil:
		return nil, err
	case len(d.functions) > maxFunctions:
		return nil, errTooMany
	case damaged:
		d.damaged("archive")
	}
	return d, nil
}
