package standin

import (
	"runtime"
	"sync"
	"unsafe"
)

// A CaptureMode says which threads a capture forbids to make potentially unsafe calls.
type CaptureMode uintptr

const (
	CaptureGlobal      CaptureMode = iota // all of them, as PyTorch's captures do
	CaptureThreadLocal                    // the one that captures
	CaptureRelaxed                        // none
)

// Capture captures the stream into a graph, on a thread of its own, until end
// is called or the test ends. end returns cuStreamEndCapture's result, which is
// 0 unless something spoiled the capture, and how many nodes the graph has.
func (s Stream) Capture(mode CaptureMode) (end func() (Result, int)) {
	s.t.Helper()
	context := primary(s.t, s.gpu)
	var nodes uintptr
	results, stop := make(chan Result, 1), make(chan struct{})
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		Call("cuCtxPushCurrent_v2", context)
		defer Call("cuCtxPopCurrent_v2", 0)
		result := Call("cuStreamBeginCapture_v2", s.Handle, uintptr(mode))
		if results <- result; result != 0 {
			return
		}
		<-stop
		var graph uintptr
		if result = Call("cuStreamEndCapture", s.Handle, uintptr(unsafe.Pointer(&graph))); result == 0 {
			Call("cuGraphGetNodes", graph, 0, uintptr(unsafe.Pointer(&nodes)))
			Call("cuGraphDestroy", graph)
		}
		results <- result
	}()
	if result := <-results; result != 0 {
		s.t.Fatalf("cuStreamBeginCapture: %v", result)
	}
	end = sync.OnceValues(func() (Result, int) {
		close(stop)
		result := <-results
		return result, int(nodes)
	})
	s.t.Cleanup(func() { end() })
	return end
}
