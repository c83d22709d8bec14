//go:build !e2e

package standin

import (
	"testing"
	"unsafe"
)

func TestAGreenContextHasOneThread(t *testing.T) {
	green := NewGreenContext(t, 0)
	green.Run(func() {
		other := make(chan Result)
		go func() { other <- Call("cuCtxPushCurrent_v2", green.Handle) }()
		equal(t, "on another thread", <-other, invalidContext)
		green.Run(func() {})
	})
	var regular, its uintptr
	stream := green.GreenStream()
	equal(t, "cuStreamGetCtx", Call("cuStreamGetCtx", stream.Handle, uintptr(unsafe.Pointer(&regular))), notSupported)
	Must(t, "cuStreamGetCtx_v2", stream.Handle, uintptr(unsafe.Pointer(&regular)), uintptr(unsafe.Pointer(&its)))
	equal(t, "its regular context", regular, primary(t, 0))
	equal(t, "its green context", its, green.green)
}

func TestASecondContextFailsOnRequest(t *testing.T) {
	primary(t, 0)
	Set(t, OneContext, true)
	var second uintptr
	equal(t, "cuCtxCreate", Call("cuCtxCreate_v2", uintptr(unsafe.Pointer(&second)), 0, 0), outOfMemory)
}
