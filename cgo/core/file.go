package main

// #include "call.h"
import "C"

import (
	"fmt"
	"io/fs"
	"os"

	"github.com/peerlane/peerlane"
)

func openFile(c *call, m *manager) (*peerlane.File, error) {
	return m.OpenFile(C.GoString(at[C.char](c.in)), int(c.number), fs.FileMode(c.count).Perm())
}

func createFile(c *call, m *manager) (*peerlane.File, error) {
	return m.Create(C.GoString(at[C.char](c.in)), fs.FileMode(c.count).Perm())
}

func createTempFile(c *call, m *manager) (*peerlane.File, error) {
	return m.CreateTemp(C.GoString(at[C.char](c.in)))
}

func adoptFile(c *call, m *manager) (*peerlane.File, error) {
	name, err := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", c.number))
	if err != nil {
		name = fmt.Sprintf("descriptor %d", c.number)
	}
	return m.AdoptFD(int(c.number), name)
}

func sizeFile(c *call, f *peerlane.File) error {
	size, err := f.Size()
	c.count = C.uint64_t(size)
	return err
}
