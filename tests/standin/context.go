package standin

import (
	"runtime"
	"testing"
	"unsafe"
)

// A Context is a CUcontext other than a primary one.
type Context struct {
	Handle uintptr
	t      testing.TB
	gpu    int
	green  uintptr
}

// NewContext makes a context with cuCtxCreate. It retains no primary context, nor do its methods.
func NewContext(t testing.TB, gpu int) *Context {
	t.Helper()
	c := &Context{t: t, gpu: gpu}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	Must(t, "cuInit", 0)
	Must(t, "cuCtxCreate_v2", uintptr(unsafe.Pointer(&c.Handle)), 0, uintptr(gpu))
	Must(t, "cuCtxPopCurrent_v2", 0)
	t.Cleanup(c.Destroy)
	return c
}

// NewGreenContext works only on the stand-in, which asks for no resources.
func NewGreenContext(t testing.TB, gpu int) *Context {
	t.Helper()
	const defaultStream = 1
	c := &Context{t: t, gpu: gpu}
	on(t, gpu, "cuGreenCtxCreate", uintptr(unsafe.Pointer(&c.green)), 0, uintptr(gpu), defaultStream)
	Must(t, "cuCtxFromGreenCtx", uintptr(unsafe.Pointer(&c.Handle)), c.green)
	t.Cleanup(c.Destroy)
	return c
}

// Destroy destroys the context before the test ends.
func (c *Context) Destroy() {
	c.t.Helper()
	if c.green != 0 {
		Must(c.t, "cuGreenCtxDestroy", c.green)
	} else if c.Handle != 0 {
		Must(c.t, "cuCtxDestroy_v2", c.Handle)
	}
	c.Handle, c.green = 0, 0
}

// Run runs f on one OS thread with the context current.
func (c *Context) Run(f func()) {
	c.t.Helper()
	within(c.t, c.Handle, f)
}

// GreenStream makes a stream in a green context, with cuGreenCtxStreamCreate.
func (c *Context) GreenStream() Stream {
	c.t.Helper()
	s := Stream{t: c.t, gpu: c.gpu}
	Must(c.t, "cuGreenCtxStreamCreate", uintptr(unsafe.Pointer(&s.Handle)), c.green, nonBlocking, 0)
	c.t.Cleanup(s.destroy)
	return s
}
