package peerlane

import (
	"io/fs"
	"os"
	"syscall"

	"github.com/peerlane/peerlane/internal/pending"
	"github.com/peerlane/peerlane/internal/route"
)

// File is a regular file or block device that transfers can use.
type File struct {
	file    *route.File
	pending *pending.File
}

// Open opens a file for reading.
func (m *Manager) Open(path string) (*File, error) { return m.OpenFile(path, os.O_RDONLY, 0) }

// OpenFile opens a file as [os.OpenFile] does. O_DIRECT is added where it works.
func (m *Manager) OpenFile(path string, flag int, perm fs.FileMode) (*File, error) {
	// Opening a pipe would wait for its other end, only to be refused then.
	if info, err := os.Stat(path); err == nil && info.Mode()&fs.ModeNamedPipe != 0 {
		flag |= syscall.O_NONBLOCK
	}
	f, err := os.OpenFile(path, flag, perm)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return m.Adopt(f)
}

// Adopt makes a File, with the same access, of one that is already open. It
// has its own descriptors: f stays the caller's, and its flags and position are
// left alone. As always, closing those descriptors drops the process's classic
// fcntl locks on the file.
func (m *Manager) Adopt(f *os.File) (*File, error) {
	if f == nil {
		return nil, ErrInvalid
	}
	file, err := m.router.Adopt(f)
	if err != nil {
		return nil, err
	}
	return &File{file: file}, nil
}

// Create starts a file that appears at path only when [File.Publish] is called.
func (m *Manager) Create(path string, perm fs.FileMode) (*File, error) {
	p, err := pending.Create(path, perm)
	if err != nil {
		return nil, err
	}
	f, err := m.Adopt(p.File)
	if err != nil {
		_ = p.Close()
		return nil, err
	}
	f.pending = p
	return f, nil
}

// Publish makes a file from [Manager.Create] durable, and gives it its name.
func (f *File) Publish() error {
	if f.pending == nil {
		return ErrInvalid
	}
	return f.pending.Publish()
}

// Name returns the name that the file was opened with.
func (f *File) Name() string { return f.file.Name }

// Size returns the present length of the file or device.
func (f *File) Size() (int64, error) { return f.file.Size() }

// Sync makes the writes that have completed durable.
func (f *File) Sync() error { return f.file.Sync() }

// Close closes the file. Transfers under way run to their end.
func (f *File) Close() error {
	if f.pending != nil {
		defer f.pending.Close()
	}
	return f.file.Close()
}
