package main

// #include "call.h"
import "C"

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"syscall"
	"unsafe"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
)

// statuses are in order of precedence, since an error may match several.
var statuses = []struct {
	err    error
	status C.int32_t
}{
	{peerlane.ErrNoPeerToPeer, C.PEERLANE_ERR_NO_P2P},
	{peerlane.ErrDisconnected, C.PEERLANE_ERR_DISCONNECTED},
	{peerlane.ErrOverrun, C.PEERLANE_ERR_OVERRUN},
	{context.Canceled, C.PEERLANE_ERR_CANCELLED},
	{peerlane.ErrClosed, C.PEERLANE_ERR_HANDLE},
	{peerlane.ErrInvalid, C.PEERLANE_ERR_INVALID},
	{peerlane.ErrFreed, C.PEERLANE_ERR_FREED},
	{peerlane.ErrNoGPU, C.PEERLANE_ERR_NO_GPU},
	{peerlane.ErrNoNIC, C.PEERLANE_ERR_NO_NIC},
	{peerlane.ErrOutOfMemory, C.PEERLANE_ERR_NO_MEMORY},
	{syscall.ENOMEM, C.PEERLANE_ERR_NO_MEMORY},
	{io.ErrUnexpectedEOF, C.PEERLANE_ERR_TRUNCATED},
}

func statusOf(err error) (status, errno C.int32_t) {
	switch err {
	case nil:
		return C.PEERLANE_OK, 0
	case io.EOF:
		return C.PEERLANE_EOF, 0
	}
	for _, known := range statuses {
		if errors.Is(err, known.err) {
			return withErrno(known.status)
		}
	}
	if _, ok := errors.AsType[*gpu.Error](err); ok {
		return withErrno(C.PEERLANE_ERR_CUDA)
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return C.PEERLANE_ERR_SYSTEM, C.int32_t(errno)
	}
	return withErrno(C.PEERLANE_ERR_OTHER)
}

func withErrno(status C.int32_t) (_, errno C.int32_t) {
	return status, C.pl_status(status).sys_errno
}

func putText(to []C.char, text string) {
	text = strings.ReplaceAll(text, "\n", "; ") // as between joined errors
	C.pl_copy_text(&to[0], C.size_t(len(to)), (*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.size_t(len(text)))
}

var routeCodes = map[peerlane.Route]C.uint32_t{
	peerlane.Direct: C.PEERLANE_ROUTE_DIRECT,
	peerlane.Relay:  C.PEERLANE_ROUTE_RELAY,
	peerlane.Staged: C.PEERLANE_ROUTE_STAGED,
	peerlane.Host:   C.PEERLANE_ROUTE_HOST,
}

func putRoutes(to *[C.PEERLANE_MAX_ROUTES]C.uint64_t, from peerlane.Routes) {
	to[C.PEERLANE_ROUTE_DIRECT] = C.uint64_t(from.Direct)
	to[C.PEERLANE_ROUTE_RELAY] = C.uint64_t(from.Relay)
	to[C.PEERLANE_ROUTE_STAGED] = C.uint64_t(from.Staged)
	to[C.PEERLANE_ROUTE_HOST] = C.uint64_t(from.Host)
}

// reasonCodes gives PEERLANE_REASON_OTHER for a name that the header lacks.
var reasonCodes = codesByName(func(code C.uint) *C.char { return C.pl_reason_name(code) })

func codesByName(name func(C.uint) *C.char) map[string]C.uint32_t {
	codes := map[string]C.uint32_t{}
	for code := C.uint(0); name(code) != nil; code++ {
		codes[C.GoString(name(code))] = code
	}
	return codes
}

func putReason(to *C.struct_peerlane_reason, from peerlane.Reason) {
	to.code, to.route, to.bytes = reasonCodes[from.Code], routeCodes[from.Route], C.uint64_t(from.Bytes)
	*asNumber(&to.text) = uintptr(unsafe.Pointer(intern(from.Text)))
}

// putResult fills in the counts and reasons of a zeroed result. s lends room for
// the reasons, which Result.Reasons would allocate.
func putResult(to *C.struct_peerlane_result, from *peerlane.Result, s *peerlane.Summary) {
	to.bytes, to.cached = C.uint64_t(from.Bytes), C.uint64_t(from.Cached)
	putRoutes(&to.routes, from.Routes)

	s.Reasons = s.Reasons[:0]
	s.Add(*from)
	for i, reason := range s.Reasons[:min(len(s.Reasons), len(to.reasons))] {
		putReason(&to.reasons[i], reason)
		to.reason_set |= 1 << to.reasons[i].code
		to.reason_count++
	}
}

func putCompletion(to *C.struct_peerlane_result, from *peerlane.Completion, s *peerlane.Summary) {
	clear(unsafe.Slice((*byte)(unsafe.Pointer(to)), unsafe.Offsetof(to.error)+1))
	putResult(to, &from.Result, s)
	to.tag, to.latency_ns = C.uint64_t(from.Tag), C.uint64_t(from.Latency)
	if to.status, to.sys_errno = statusOf(from.Err); to.status < 0 {
		putText(to.error[:], from.Err.Error())
	}
}

// maxTexts bounds the memory that texts keep for ever: some name a file.
const maxTexts = 4096

var (
	textMutex    sync.RWMutex
	texts        = map[string]*C.char{}
	tooManyTexts = C.CString("see the reason's code: this process has met too many different reasons to keep their texts")
)

// intern returns a C string that is never freed.
func intern(text string) *C.char {
	textMutex.RLock()
	known := texts[text]
	textMutex.RUnlock()
	if known != nil {
		return known
	}
	textMutex.Lock()
	defer textMutex.Unlock()
	if texts[text] == nil {
		if len(texts) == maxTexts {
			return tooManyTexts
		}
		texts[text] = C.CString(text)
	}
	return texts[text]
}
