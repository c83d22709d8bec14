//go:build !e2e

package standin

import (
	"testing"
	"unsafe"
)

const (
	captureUnsupported Result = 900
	captureInvalidated Result = 901
	captureImplicit    Result = 906
	capturedEvent      Result = 907
)

func TestWhatSpoilsAnotherThreadsCapture(t *testing.T) {
	ptr, other := Alloc(t, 1), NewStream(t, 0)
	var out, event uintptr
	on(t, 0, "cuEventCreate", uintptr(unsafe.Pointer(&event)), 0)
	var captured Stream
	free := func() Result { return Call("cuMemFree_v2", 0) }
	waitForOther := func() Result { return Call("cuStreamSynchronize", other.Handle) }
	waitForLegacy := func() Result { return Call("cuStreamSynchronize", 1) }
	for name, c := range map[string]struct {
		capture, caller CaptureMode
		blocking        bool
		call            func() Result
		want            Result
		spoils          bool
	}{
		"free":                          {CaptureGlobal, CaptureGlobal, false, free, captureUnsupported, true},
		"free, thread-local capture":    {CaptureThreadLocal, CaptureGlobal, false, free, 0, false},
		"free, thread-local caller":     {CaptureGlobal, CaptureThreadLocal, false, free, 0, false},
		"free, relaxed caller":          {CaptureGlobal, CaptureRelaxed, false, free, 0, false},
		"another stream":                {CaptureGlobal, CaptureGlobal, false, waitForOther, captureUnsupported, true},
		"another stream, relaxed":       {CaptureGlobal, CaptureRelaxed, true, waitForOther, 0, false},
		"legacy beside a blocking one":  {CaptureRelaxed, CaptureRelaxed, true, waitForLegacy, captureImplicit, true},
		"legacy beside a free one":      {CaptureGlobal, CaptureRelaxed, false, waitForLegacy, 0, false},
		"work in the legacy stream":     {CaptureRelaxed, CaptureRelaxed, true, func() Result { return Call("cuMemsetD8Async", ptr, 0, 1, 0) }, captureImplicit, true},
		"asking about the legacy one":   {CaptureGlobal, CaptureGlobal, true, func() Result { return Call("cuStreamIsCapturing", 1, uintptr(unsafe.Pointer(&out))) }, captureImplicit, false},
		"waiting for the whole context": {CaptureRelaxed, CaptureRelaxed, false, func() Result { return Call("cuCtxSynchronize") }, captureUnsupported, true},
		"waiting for the stream itself": {CaptureRelaxed, CaptureRelaxed, false, func() Result { return Call("cuStreamSynchronize", captured.Handle) }, captureUnsupported, true},
		"a captured event": {CaptureRelaxed, CaptureRelaxed, false, func() Result {
			Call("cuEventRecord", event, captured.Handle)
			return Call("cuEventQuery", event)
		}, capturedEvent, true},
	} {
		t.Run(name, func(t *testing.T) {
			if captured = NewStream(t, 0); c.blocking {
				captured = NewBlockingStream(t, 0)
			}
			end := captured.Capture(c.capture)
			InContext(t, 0, func() {
				Must(t, "cuThreadExchangeStreamCaptureMode", uintptr(unsafe.Pointer(&c.caller)))
				equal(t, "the call", c.call(), c.want)
				Must(t, "cuThreadExchangeStreamCaptureMode", uintptr(unsafe.Pointer(&c.caller)))
			})
			result, _ := end()
			equal(t, "the capture", result, map[bool]Result{true: captureInvalidated}[c.spoils])
		})
	}
}

func TestACaptureBindsItsOwnThread(t *testing.T) {
	stream := NewStream(t, 0)
	InContext(t, 0, func() {
		Must(t, "cuStreamBeginCapture_v2", stream.Handle, uintptr(CaptureThreadLocal))
		equal(t, "free", Call("cuMemFree_v2", 0), captureUnsupported)
		equal(t, "the capture", Call("cuStreamEndCapture", stream.Handle, 0), captureInvalidated)
	})
}

func TestCapturedWorkDoesNotRun(t *testing.T) {
	ptr, stream := Alloc(t, 1), NewStream(t, 0)
	Fill(t, ptr, '.', 1)
	end := stream.Capture(CaptureGlobal)
	stream.Fill(ptr, 'a', 1)
	_, nodes := end()
	stream.Synchronize()
	equal(t, "nodes", nodes, 1)
	equal(t, "memory", CopyOut(t, ptr, 1)[0], '.')
}
