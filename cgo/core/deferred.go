package main

/*
#include "call.h"

// Go's collector must see neither the caller's pointers nor its stream, so they travel as bytes.
struct deferred {
	uint64_t request[sizeof(struct peerlane_request) / 8], hooks[sizeof(struct peerlane_hooks) / 8];
};

struct settled {
	uint64_t file_offset, buffer_offset, length;
};

static struct deferred keep(uintptr_t request, uintptr_t hooks)
{
	struct deferred d;

	memcpy(d.request, (void *)request, sizeof(d.request));
	memcpy(d.hooks, (void *)hooks, sizeof(d.hooks));
	return d;
}

static struct settled call_begin(struct deferred d)
{
	struct peerlane_request request;
	struct peerlane_hooks hooks;

	memcpy(&request, d.request, sizeof(request));
	memcpy(&hooks, d.hooks, sizeof(hooks));
	hooks.begin(hooks.context, &request);
	return (struct settled){ request.file_offset, request.buffer_offset, request.length };
}

static void call_end(struct deferred d, struct peerlane_result result)
{
	struct peerlane_hooks hooks;

	memcpy(&hooks, d.hooks, sizeof(hooks));
	hooks.end(hooks.context, &result);
}
*/
import "C"

import (
	"context"

	"github.com/peerlane/peerlane"
)

func deferTransfer(c *call) error {
	var (
		r       resolver
		request peerlane.Request
	)
	from := at[C.struct_peerlane_request](c.in)
	start := (*peerlane.Manager).DeferRead
	if from.op == C.PEERLANE_OP_WRITE {
		start = (*peerlane.Manager).DeferWrite
	}
	if err := r.resolve(from, &request); err != nil {
		if from.op == C.PEERLANE_OP_WRITE {
			spoil(from, err)
		}
		return err
	}
	d := C.keep(c.in, c.out)
	hooks := peerlane.Hooks{End: func(result peerlane.Result, err error) {
		var to C.struct_peerlane_result
		putCompletion(&to, &peerlane.Completion{Tag: request.Tag, Result: result, Err: err}, new(peerlane.Summary))
		C.call_end(d, to)
	}}
	if *asNumber(&at[C.struct_peerlane_hooks](c.out).begin) != 0 {
		hooks.Begin = func() (int64, int64, int64) {
			s := C.call_begin(d)
			return int64(s.file_offset), int64(s.buffer_offset), int64(s.length)
		}
	}
	return start(r.file.owner.Manager, context.Background(), request, hooks)
}
