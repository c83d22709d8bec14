/* Stream capture, and the calls that spoil it. A graph only counts its nodes, and cannot be launched. */
#include <unistd.h>

#include "state.h"

struct CUgraph_st {
	CUgraph next; /* among those still being captured */
	CUstream stream;
	CUstreamCaptureMode mode;
	pid_t thread;
	bool invalidated;
	size_t nodes;
};

static CUgraph captures;
static __thread CUstreamCaptureMode thread_mode;

/* Invalidates each capture c that meets a condition, and returns an error from the function if there is any. */
#define SPOIL(condition, error)                                  \
	do {                                                     \
		bool any = false;                                \
		for (CUgraph c = captures; c; c = c->next)       \
			if (condition)                           \
				any = c->invalidated = true;     \
		REQUIRE(!any, error);                            \
	} while (0)

static bool forbids_unsafe_calls(CUgraph c)
{
	if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED || c->mode == CU_STREAM_CAPTURE_MODE_RELAXED)
		return false;
	return c->thread == gettid() || (thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && c->mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

static bool depends_on(CUstream stream, CUgraph c)
{
	return stream == c->stream->ctx->legacy && c->stream->blocking;
}

CUresult capture_check_unsafe(void)
{
	SPOIL(forbids_unsafe_calls(c), STREAM_CAPTURE_UNSUPPORTED);
	return CUDA_SUCCESS;
}

CUresult capture_check_work(CUstream stream)
{
	SPOIL(depends_on(stream, c), STREAM_CAPTURE_IMPLICIT);
	REQUIRE(!stream->capture || !stream->capture->invalidated, STREAM_CAPTURE_INVALIDATED);
	return CUDA_SUCCESS;
}

CUresult capture_check_outside(CUstream stream)
{
	SPOIL(c->stream == stream, STREAM_CAPTURE_UNSUPPORTED);
	return CUDA_SUCCESS;
}

CUresult capture_check_context(CUcontext ctx)
{
	SPOIL(c->stream->ctx == ctx, STREAM_CAPTURE_UNSUPPORTED);
	return capture_check_unsafe();
}

bool capture_take(CUstream stream)
{
	return stream->capture && ++stream->capture->nodes;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode)
{
	ENTER_STREAM(stream);
	REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
	REQUIRE(stream != stream->ctx->legacy, STREAM_CAPTURE_UNSUPPORTED);
	REQUIRE(!stream->capture, ILLEGAL_STATE);
	stream->capture = must(malloc(sizeof(*stream->capture)));
	*stream->capture = (struct CUgraph_st){ captures, stream, mode, .thread = gettid() };
	captures = stream->capture;
	return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
	CUgraph c, *link = &captures;
	CUresult result;

	ENTER_STREAM(stream);
	REQUIRE((c = stream->capture), ILLEGAL_STATE);
	while (*link != c)
		link = &(*link)->next;
	*link = c->next;
	stream->capture = NULL;
	if (c->mode != CU_STREAM_CAPTURE_MODE_RELAXED && c->thread != gettid())
		result = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
	else
		result = c->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
	if (graph)
		*graph = result ? NULL : c;
	if (result || !graph)
		free(c);
	return result;
}

/* Asking is the one use of the legacy stream that leaves a blocking stream's capture whole. */
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
	ENTER_STREAM(stream);
	REQUIRE(status, INVALID_VALUE);
	for (CUgraph c = captures; c; c = c->next)
		REQUIRE(!depends_on(stream, c), STREAM_CAPTURE_IMPLICIT);
	if (!stream->capture)
		*status = CU_STREAM_CAPTURE_STATUS_NONE;
	else
		*status = stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	CUstreamCaptureMode before = thread_mode;

	ENTER();
	REQUIRE(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
	thread_mode = *mode;
	*mode = before;
	return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
	ENTER();
	REQUIRE(graph && count, INVALID_VALUE);
	REQUIRE(!nodes, NOT_SUPPORTED);
	*count = graph->nodes;
	return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph)
{
	ENTER();
	REQUIRE(graph, INVALID_VALUE);
	free(graph);
	return CUDA_SUCCESS;
}
