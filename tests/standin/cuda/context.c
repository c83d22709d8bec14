/* Contexts, and each thread's stack of current ones. */
#include "state.h"

#define MAX_DEPTH 64

static CUcontext contexts, primaries[STANDIN_MAX_GPUS];
static __thread CUcontext stack[MAX_DEPTH];
static __thread int depth;

CUresult context_current(CUcontext *ctx)
{
	REQUIRE(depth, INVALID_CONTEXT);
	*ctx = stack[depth - 1];
	REQUIRE((*ctx)->users, CONTEXT_IS_DESTROYED);
	return (*ctx)->error;
}

void context_forget_errors(void)
{
	for (CUcontext ctx = contexts; ctx; ctx = ctx->next)
		ctx->error = CUDA_SUCCESS;
}

static CUcontext create(int gpu)
{
	CUcontext ctx = must(malloc(sizeof(*ctx)));

	*ctx = (struct CUctx_st){ .next = contexts, .gpu = gpu };
	ctx->legacy = engine_stream(ctx, true);
	return contexts = ctx;
}

static bool is_live(CUcontext wanted)
{
	for (CUcontext ctx = contexts; ctx; ctx = ctx->next)
		if (ctx == wanted)
			return ctx->users;
	return false;
}

/* The last user takes the context's memory and streams with it. */
static void release(CUcontext ctx)
{
	if (ctx->users == 1)
		engine_finish_all(ctx);
	if (--ctx->users)
		return;
	for (CUstream stream = ctx->streams; stream; stream = stream->next)
		if (stream != ctx->legacy)
			engine_retire(stream);
	buffers_remove_all(ctx);
	ctx->error = CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *ctx, CUdevice device)
{
	ENTER();
	REQUIRE(ctx, INVALID_VALUE);
	REQUIRE(device >= 0 && device < gpu_count, INVALID_DEVICE);
	if (!primaries[device])
		primaries[device] = create(device);
	*ctx = primaries[device];
	(*ctx)->users++;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
	ENTER();
	REQUIRE(device >= 0 && device < gpu_count, INVALID_DEVICE);
	REQUIRE(is_live(primaries[device]), INVALID_CONTEXT);
	release(primaries[device]);
	return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *ctx, unsigned flags, CUdevice device)
{
	ENTER();
	REQUIRE(ctx && flags <= 0xff && depth < MAX_DEPTH, INVALID_VALUE);
	REQUIRE(device >= 0 && device < gpu_count, INVALID_DEVICE);
	*ctx = stack[depth++] = create(device);
	(*ctx)->users = 1;
	return CUDA_SUCCESS;
}

CUresult cuCtxDestroy_v2(CUcontext ctx)
{
	ENTER();
	REQUIRE(is_live(ctx) && ctx != primaries[ctx->gpu], INVALID_CONTEXT);
	release(ctx);
	if (depth && stack[depth - 1] == ctx)
		depth--;
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext ctx)
{
	ENTER();
	REQUIRE(is_live(ctx), INVALID_CONTEXT);
	REQUIRE(depth < MAX_DEPTH, OUT_OF_MEMORY);
	stack[depth++] = ctx;
	return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *ctx)
{
	ENTER();
	REQUIRE(depth, INVALID_CONTEXT);
	depth--;
	if (ctx)
		*ctx = stack[depth];
	return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
	ENTER();
	REQUIRE(!ctx || is_live(ctx), INVALID_CONTEXT);
	if (depth)
		depth--;
	if (ctx)
		stack[depth++] = ctx;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *ctx)
{
	ENTER();
	REQUIRE(ctx, INVALID_VALUE);
	*ctx = depth ? stack[depth - 1] : NULL;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
	ENTER_CONTEXT(ctx);
	REQUIRE(device, INVALID_VALUE);
	*device = ctx->gpu;
	return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
	ENTER_CONTEXT(ctx);
	TRY(capture_check_context(ctx));
	return engine_finish_all(ctx);
}
