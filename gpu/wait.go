package gpu

// #include "driver.h"
import "C"

import (
	"fmt"
	"io/fs"
)

// streamPerThread is CU_STREAM_PER_THREAD. It means nothing to a goroutine.
const streamPerThread = 2

// IsDefaultStream reports whether a handle stands for a context's default
// stream, legacy or per-thread, rather than for one stream.
func IsDefaultStream(stream uintptr) bool { return stream <= streamPerThread }

// Await waits for the work queued on a stream or, if stream is 0, in a whole
// context. owner is that CUcontext, or 0 for the device's.
//
// No wait for a stream spoils a graph capture. One for a whole context does, if
// the captured stream is non-blocking: CUDA has no way to find such a capture.
func (d *Device) Await(owner, stream uintptr) error {
	if context := d.contextOr(owner); context != d.context || !d.Lost() {
		return await(context, stream)
	}
	return nil
}

// AwaitStream is Await where the GPU is not known. The context is the calling
// thread's, and a thread without one has no default stream to wait for.
func AwaitStream(stream uintptr) error {
	if err := load(); err != nil {
		return err
	}
	return await(0, stream)
}

func await(context C.uintptr_t, stream uintptr) error {
	var result C.pl_result
	action := "wait for earlier GPU work"
	if stream == 0 || stream == streamPerThread {
		result = C.pl_context_wait(context)
	} else {
		action, result = "wait for the stream", C.pl_stream_wait(context, C.uintptr_t(stream))
	}
	switch result {
	case C.PL_CUDA_ERROR_INVALID_CONTEXT, C.PL_CUDA_ERROR_NOT_INITIALIZED, C.PL_CUDA_ERROR_NO_DEVICE:
		if context == 0 && IsDefaultStream(stream) {
			return nil
		}
	case C.PL_CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, C.PL_CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
		return fmt.Errorf("%w: cannot %s while a graph is being captured", fs.ErrInvalid, action)
	}
	return check(action, result)
}
