// Package standin is a test's own CUDA code, and the controls of the stand-in
// GPU. All but Locate, Set, green contexts and the counts works on a real libcuda too.
//
// Functions fail the test on any error, and undo their work when it ends.
package standin

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

typedef uintptr_t word;

// Every driver call takes integers and pointers, and ignores spare ones.
static int call(void *function, word *a) {
	return ((int (*)(word, word, word, word, word, word))function)(a[0], a[1], a[2], a[3], a[4], a[5]);
}
*/
import "C"

import (
	"fmt"
	"runtime"
	"sync"
	"testing"
	"unsafe"
)

// A Result is a CUresult.
type Result int

// Missing is Call's result when the library or the function is absent.
const Missing Result = -1

var library = sync.OnceValue(func() unsafe.Pointer {
	name := C.CString("libcuda.so.1")
	defer C.free(unsafe.Pointer(name))
	return C.dlopen(name, C.RTLD_NOW)
})

// Call calls any function of libcuda by its exported name. It neither
// initialises CUDA nor makes a context current: see InContext.
//
//go:uintptrescapes
func Call(function string, args ...uintptr) Result {
	if library() == nil {
		return Missing
	}
	name := C.CString(function)
	defer C.free(unsafe.Pointer(name))
	symbol := C.dlsym(library(), name)
	if symbol == nil {
		return Missing
	}
	var words [6]C.word
	for i, arg := range args {
		words[i] = C.word(arg)
	}
	return Result(C.call(symbol, &words[0]))
}

func (r Result) String() string {
	if r == Missing {
		return "libcuda.so.1 is missing, or lacks this function"
	}
	var name *C.char
	Call("cuGetErrorName", uintptr(r), uintptr(unsafe.Pointer(&name)))
	return fmt.Sprintf("%s (%d)", C.GoString(name), int(r))
}

// Must is Call, and fails the test unless the call succeeds.
//
//go:uintptrescapes
func Must(t testing.TB, function string, args ...uintptr) {
	t.Helper()
	if result := Call(function, args...); result != 0 {
		t.Fatalf("%s: %v", function, result)
	}
}

// primaries maps a GPU to its primary context, which is retained for good.
var primaries sync.Map

func primary(t testing.TB, gpu int) uintptr {
	t.Helper()
	ctx, ok := primaries.Load(gpu)
	if !ok {
		var device int32
		var retained uintptr
		Must(t, "cuInit", 0)
		Must(t, "cuDeviceGet", uintptr(unsafe.Pointer(&device)), uintptr(gpu))
		Must(t, "cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&retained)), uintptr(device))
		primaries.Store(gpu, retained)
		ctx = retained
	}
	return ctx.(uintptr)
}

// InContext runs f on one OS thread with a GPU's primary context current.
func InContext(t testing.TB, gpu int, f func()) {
	t.Helper()
	within(t, primary(t, gpu), f)
}

func within(t testing.TB, ctx uintptr, f func()) {
	t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	Must(t, "cuCtxPushCurrent_v2", ctx)
	defer Call("cuCtxPopCurrent_v2", 0)
	f()
}

// on is Must in a GPU's primary context.
//
//go:uintptrescapes
func on(t testing.TB, gpu int, function string, args ...uintptr) {
	t.Helper()
	InContext(t, gpu, func() {
		t.Helper()
		Must(t, function, args...)
	})
}
