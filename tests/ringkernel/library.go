// Package ringkernel tests peerlane_ring.cuh and examples/ring against the Go side
// of a ring. The same sources are built twice: by nvcc into build/ring/gpu, and by
// g++, to run on the CPU, into build/ring/cpu.
package ringkernel

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>

static const char *call(const char *path, const char *name, uint64_t *words)
{
	void *library = dlopen(path, RTLD_NOW), *function = library ? dlsym(library, name) : 0;

	return function ? ((const char *(*)(uint64_t *))function)(words) : dlerror();
}
*/
import "C"

import (
	"fmt"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/capi"
)

// Build is "cpu" or "gpu".
type Build string

func (b Build) path(t testing.TB, file string) string {
	return filepath.Join(capi.Root(t), "build", "ring", string(b), file)
}

// library is kernels.cu.
type library struct {
	t    *testing.T
	path string
}

func (b Build) open(t *testing.T) library {
	l := library{t, b.path(t, "kernels.so")}
	l.call("start")
	return l
}

// Usable returns why GPU 0 or its driver is too old for the kernels, or nil.
func (b Build) Usable(t *testing.T) error {
	switch versions := (library{t, b.path(t, "kernels.so")}).call("versions"); {
	case versions[0]/1000 < versions[1]/1000:
		return fmt.Errorf("the driver is for CUDA %d, and the kernels were built with %d", versions[0]/1000, versions[1]/1000)
	case versions[2] < 8:
		return fmt.Errorf("the kernels were built for compute capability 8.0 and later, not %d", versions[2])
	}
	return nil
}

func (l library) call(name string, arguments ...uint64) (words [16]uint64) {
	copy(words[:], arguments)
	text := func(s string) *C.char { return (*C.char)(unsafe.Pointer(unsafe.StringData(s + "\x00"))) }
	if problem := C.call(text(l.path), text("ring_"+name), (*C.uint64_t)(&words[0])); problem != nil {
		l.t.Fatalf("%s: %s", name, C.GoString(problem))
	}
	return words
}

// host returns zeroed memory that kernels know by the same address. It is never freed.
func (l library) host(size int64) (uint64, []byte) {
	address := l.call("alloc_host", uint64(size))[0]
	memory := sys.Bytes(uintptr(address), size)
	clear(memory)
	return address, memory
}
