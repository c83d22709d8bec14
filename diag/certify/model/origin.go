package model

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/pending"
	"github.com/peerlane/peerlane/nvme"
)

// newFile starts m.file with an empty plain one. Unless the origin needs it to, that has no name.
func (m *model) newFile() (remove func(), err error) {
	f := &file{mirror: mirror{name: "the file", want: make([]byte, 0, m.Size)}}
	if m.file, remove = f, func() {}; m.Origin == Adopted || m.Origin == Temporary {
		f.plain, err = pending.Temp(m.Dir)
	} else if f.plain, err = os.CreateTemp(m.Dir, "peerlane-model-"); err == nil {
		name := f.plain.Name()
		remove = func() { os.Remove(name) }
	}
	if err == nil {
		f.volume, err = nvme.Inspect(f.plain)
	}
	return remove, err
}

// onOneFile is the run of an opened or adopted file.
func (m *model) onOneFile(ctx context.Context) error {
	remove, err := m.newFile()
	defer remove()
	if f := m.file; err == nil && m.Origin == Adopted {
		f.File, err = m.Manager.Adopt(f.plain)
	} else if err == nil {
		f.File, err = m.Manager.OpenFile(f.plain.Name(), os.O_RDWR, 0)
	}
	if err != nil {
		return err
	}
	return m.shared(ctx)
}

// shared takes the remaining steps on a file that other programs can reach.
func (m *model) shared(ctx context.Context) (err error) {
	start := m.Neighbour
	if start == nil {
		start = startGoroutine
	}
	conn, err := start(m.file.plain)
	if err != nil {
		return fmt.Errorf("starting the neighbour: %w", err)
	}
	m.file.real, m.file.neighbour = m.file.plain, newNeighbour(conn)
	for err == nil && m.step < m.Steps {
		if err = m.reshape(); err == nil {
			err = m.round(ctx, true)
		}
	}
	return err
}

// reshape gives the file another length behind peerlane's back, and may empty its page cache.
func (m *model) reshape() (err error) {
	f := m.file
	before, size := f.size(), m.position(m.Size-folio)
	if m.ReadOnly {
		size = m.Size - m.position(m.Size-2*folio)
	}
	if f.resize(size); size <= before || m.oneIn(4) && before > 0 {
		err = f.plain.Truncate(size)
	} else {
		copy(f.want[before:], m.fresh(size-before))
		_, err = f.plain.WriteAt(f.want[before:], before)
	}
	if err == nil && m.oneIn(2) {
		err = os.NewSyscallError("fadvise", unix.Fadvise(int(f.plain.Fd()), 0, 0, unix.FADV_DONTNEED))
	}
	return err
}

// onDrafts is the run of temporary or created files.
func (m *model) onDrafts(ctx context.Context) error {
	remove, err := m.newFile()
	defer remove()
	if err != nil {
		return err
	}
	f, path, last := m.file, m.file.plain.Name(), m.Steps
	if m.Origin == Created {
		last = (m.Steps/Round + 1) / 2 * Round
	}
	var published []byte
	for m.step < last {
		if err := f.close(); err != nil {
			return err
		}
		if m.Origin == Created {
			f.File, err = m.Manager.Create(path, 0o600)
		} else {
			f.File, err = m.Manager.CreateTemp(m.Dir)
		}
		if err != nil {
			return err
		}
		f.draft, f.spoiled, f.real, f.want = true, false, witness{m}, f.want[:0]
		// Every other created file is spared cancels, and so can be published. The last is one of them.
		if err := m.round(ctx, m.Origin == Temporary || (last-m.step)/Round%2 == 0); err != nil {
			return err
		}
		if m.Origin == Created {
			if published, err = m.publish(path, published); err != nil {
				return fmt.Errorf("on publishing: %w", err)
			}
		}
	}
	if m.step == m.Steps {
		return nil
	}
	return m.shared(ctx)
}

// publish returns what the path then holds, which after a cancelled write is what it held before.
func (m *model) publish(path string, before []byte) (after []byte, err error) {
	f := m.file
	if err := holds(path, before); err != nil {
		return nil, fmt.Errorf("beforehand: %w", err)
	}
	switch err := f.Publish(); {
	case f.spoiled && !errors.Is(err, context.Canceled):
		return nil, fmt.Errorf("a write was cancelled, and Publish returned %v", err)
	case f.spoiled:
		return before, holds(path, before)
	case err != nil:
		return nil, err
	}
	if f.plain, err = os.OpenFile(path, os.O_RDWR, 0); err != nil {
		return nil, err
	}
	f.draft, f.real = false, f.plain
	return slices.Clone(f.want), f.compareWhole()
}

func holds(path string, want []byte) error {
	got, err := os.ReadFile(path)
	if err == nil && !slices.Equal(got, want) {
		err = &fs.PathError{Op: "compare", Path: path, Err: errors.New("the earlier file has changed")}
	}
	return err
}
