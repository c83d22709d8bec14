/* Green contexts. Their memory and events are the primary context's, and they partition nothing. */
#include "state.h"

CUresult cuGreenCtxCreate(CUgreenCtx *out, CUdevResourceDesc resources, CUdevice device, unsigned flags)
{
	CUgreenCtx green;
	CUcontext primary;

	ENTER();
	(void)resources;
	REQUIRE(out && flags == CU_GREEN_CTX_DEFAULT_STREAM, INVALID_VALUE);
	TRY(context_retain(&primary, device));
	*out = green = must(calloc(1, sizeof(*green)));
	green->primary = primary;
	green->converted = context_create(device);
	green->converted->users = 1;
	green->converted->green = green;
	green->default_stream = engine_stream(primary, false);
	green->default_stream->green = green;
	return CUDA_SUCCESS;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green)
{
	ENTER();
	REQUIRE(green && green->converted->users, INVALID_CONTEXT);
	green->converted->users = 0;
	engine_retire(green->default_stream);
	context_release(green->primary);
	return CUDA_SUCCESS;
}

CUresult cuCtxFromGreenCtx(CUcontext *ctx, CUgreenCtx green)
{
	ENTER();
	REQUIRE(ctx, INVALID_VALUE);
	REQUIRE(green && green->converted->users, INVALID_CONTEXT);
	*ctx = green->converted;
	return CUDA_SUCCESS;
}

CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx green, unsigned flags, int priority)
{
	ENTER();
	REQUIRE(stream && flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE);
	REQUIRE(green && green->converted->users, INVALID_CONTEXT);
	*stream = stream_create(green->primary, green, flags, priority);
	(*stream)->needs_v2 = true;
	return CUDA_SUCCESS;
}
