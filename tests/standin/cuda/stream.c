/* Streams, events and host functions. */
#include <unistd.h>

#include "state.h"

struct CUevent_st {
	CUcontext ctx; /* NULL once destroyed */
	struct point recorded;
	bool captured;
};

static unsigned long long flushes;

static CUstream per_thread(CUcontext ctx)
{
	CUstream stream = ctx->streams;
	pid_t thread = gettid();

	while (stream && (stream->owner != thread || stream->destroyed))
		stream = stream->next;
	if (!stream)
		stream = engine_stream(ctx, true);
	stream->owner = thread;
	return stream;
}

/* Turns the special handles into the current context's streams, and checks the others. */
CUresult stream_resolve(CUstream *stream)
{
	CUgreenCtx green = context_current_green();
	CUcontext ctx;

	if (*stream && *stream != CU_STREAM_LEGACY && *stream != CU_STREAM_PER_THREAD) {
		REQUIRE(!(*stream)->destroyed, INVALID_HANDLE);
		return (*stream)->ctx->error;
	}
	TRY(context_current(&ctx));
	if (*stream == CU_STREAM_PER_THREAD) {
		REQUIRE(!green, INVALID_HANDLE);
		*stream = per_thread(ctx);
	} else {
		*stream = green ? green->default_stream : ctx->legacy;
	}
	return CUDA_SUCCESS;
}

#define ENTER_EVENT(event)  \
	ENTER_CONTEXT(ctx); \
	REQUIRE(event && event->ctx, INVALID_HANDLE)

static CUresult may_wait_for_stream(CUstream stream)
{
	TRY(capture_check_outside(stream));
	TRY(capture_check_work(stream));
	return capture_check_unsafe();
}

static CUresult may_wait_for_event(CUevent event)
{
	if (!event->captured)
		return capture_check_unsafe();
	capture_check_outside(event->recorded.stream);
	return CUDA_ERROR_CAPTURED_EVENT;
}

CUstream stream_create(CUcontext ctx, CUgreenCtx green, unsigned flags, int priority)
{
	CUstream stream = engine_stream(ctx, !flags && !green);

	stream->green = green;
	stream->priority = priority < GREATEST_PRIORITY ? GREATEST_PRIORITY : MIN(priority, LEAST_PRIORITY);
	return stream;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
	ENTER_CONTEXT(ctx);
	REQUIRE(stream && flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
	*stream = stream_create(ctx, context_current_green(), flags, priority);
	return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
	return cuStreamCreateWithPriority(stream, flags, LEAST_PRIORITY);
}

CUresult cuStreamGetPriority(CUstream stream, int *priority)
{
	ENTER_STREAM(stream);
	REQUIRE(priority, INVALID_VALUE);
	*priority = stream->priority;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
	ENTER_CONTEXT(ctx);
	if (least)
		*least = LEAST_PRIORITY;
	if (greatest)
		*greatest = GREATEST_PRIORITY;
	return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
	ENTER_STREAM(stream);
	REQUIRE(stream != stream->ctx->legacy && !stream->owner, INVALID_HANDLE);
	TRY(capture_check_outside(stream));
	engine_retire(stream);
	return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream)
{
	ENTER_STREAM(stream);
	TRY(may_wait_for_stream(stream));
	return engine_finish(stream == stream->ctx->legacy ? engine_mark(stream) : (struct point){ stream, stream->queued });
}

CUresult cuStreamQuery(CUstream stream)
{
	ENTER_STREAM(stream);
	TRY(may_wait_for_stream(stream));
	for (CUstream other = stream->ctx->streams; other; other = other->next)
		if (other == stream || (stream == stream->ctx->legacy && other->blocking))
			TRY(engine_poll((struct point){ other, other->queued }));
	return CUDA_SUCCESS;
}

/* This is how a caller finds the context to make current, so it needs none. */
CUresult cuStreamGetCtx(CUstream stream, CUcontext *ctx)
{
	ENTER();
	REQUIRE(ctx, INVALID_VALUE);
	TRY(stream_resolve(&stream));
	REQUIRE(!stream->needs_v2, NOT_SUPPORTED);
	*ctx = stream->green ? stream->green->converted : stream->ctx;
	return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *ctx, CUgreenCtx *green)
{
	ENTER();
	REQUIRE(ctx && green, INVALID_VALUE);
	TRY(stream_resolve(&stream));
	*ctx = stream->ctx;
	*green = stream->green;
	return CUDA_SUCCESS;
}

/* Streams are never freed, so an address is never used twice. */
CUresult cuStreamGetId(CUstream stream, unsigned long long *id)
{
	ENTER_STREAM(stream);
	REQUIRE(id, INVALID_VALUE);
	TRY(capture_check_outside(stream));
	*id = ~(uintptr_t)stream;
	return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
	ENTER_EVENT(event);
	TRY(stream_resolve(&stream));
	REQUIRE(!flags, INVALID_VALUE);
	TRY(capture_check_work(stream));
	TRY(capture_check_outside(stream));
	REQUIRE(!event->captured, CAPTURED_EVENT);
	engine_submit(stream, (struct work){ .kind = WAIT, .after = event->recorded });
	return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument)
{
	ENTER_STREAM(stream);
	REQUIRE(function, INVALID_VALUE);
	TRY(capture_check_work(stream));
	engine_submit(stream, (struct work){ .kind = CALL, .function = function, .argument = argument });
	return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
	ENTER_CONTEXT(ctx);
	REQUIRE(event && flags <= 7, INVALID_VALUE);
	*event = must(malloc(sizeof(**event)));
	**event = (struct CUevent_st){ ctx, { ctx->legacy, 0 }, false }; /* complete until first recorded */
	return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event)
{
	ENTER_EVENT(event);
	event->ctx = NULL;
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
	ENTER_EVENT(event);
	TRY(stream_resolve(&stream));
	REQUIRE(event->ctx == stream->ctx, INVALID_HANDLE);
	TRY(capture_check_work(stream));
	event->captured = stream->capture;
	event->recorded = engine_mark(stream);
	return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
	ENTER_EVENT(event);
	TRY(may_wait_for_event(event));
	return engine_poll(event->recorded);
}

CUresult cuEventSynchronize(CUevent event)
{
	ENTER_EVENT(event);
	TRY(may_wait_for_event(event));
	return engine_finish(event->recorded);
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target, CUflushGPUDirectRDMAWritesScope scope)
{
	ENTER_CONTEXT(ctx);
	REQUIRE(!target && (scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER ||
			    scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES),
		INVALID_VALUE);
	REQUIRE(knobs.flush, NOT_SUPPORTED);
	TRY(capture_check_unsafe());
	flushes++;
	return knobs.flush_waits ? engine_finish_all(ctx) : CUDA_SUCCESS;
}

CUresult standinFlushes(unsigned long long *count)
{
	ENTER();
	*count = flushes;
	return CUDA_SUCCESS;
}
