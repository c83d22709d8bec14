/*
 * The one kernel that peerlane launches, gpu/list.cu, known by its name. Its effect is
 * imitated, and whatever a GPU could not reach fails the context.
 */
#include "state.h"

#define NAME "peerlane_copy_listed"

struct CUlib_st {
	const char *text; /* the caller's, since loading is lazy */
};

static struct CUkern_st {
	CUcontext loaded_in;
} the_kernel;

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *options, void **values, unsigned count,
			   CUlibraryOption *library_options, void **library_values, unsigned library_count)
{
	ENTER();
	REQUIRE(library && code && !options && !values && !count && !library_options && !library_values && !library_count, INVALID_VALUE);
	TRY(capture_check_unsafe());
	*library = must(malloc(sizeof(**library)));
	(*library)->text = code;
	return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name)
{
	ENTER();
	REQUIRE(kernel && library && name, INVALID_VALUE);
	REQUIRE(!strcmp(name, NAME) && strstr(library->text, ".entry " NAME "("), NOT_FOUND);
	*kernel = &the_kernel;
	return CUDA_SUCCESS;
}

/* Loading may wait for the context's work. */
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel)
{
	ENTER_CONTEXT(ctx);
	REQUIRE(function && kernel == &the_kernel, INVALID_HANDLE);
	if (kernel->loaded_in != ctx) {
		TRY(capture_check_unsafe());
		if (knobs.one_queue)
			TRY(engine_finish_all(ctx));
		kernel->loaded_in = ctx;
	}
	*function = NULL; /* nothing here launches one */
	return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
			unsigned threads_y, unsigned threads_z, unsigned shared, CUstream stream, void **parameters, void **extra)
{
	struct work work = { .kind = KERNEL };

	ENTER_STREAM(stream);
	REQUIRE(function == (CUfunction)&the_kernel, INVALID_HANDLE);
	REQUIRE(blocks * threads >= 16 && threads <= 1024 && blocks_y * blocks_z * threads_y * threads_z == 1, INVALID_VALUE);
	REQUIRE(!shared && parameters && !extra, INVALID_VALUE);
	TRY(capture_check_work(stream));
	REQUIRE(!strikes(&knobs.fail_copy), UNKNOWN);
	if (strikes(&knobs.fault_copy))
		work.kind = FAULT;
	work.from = *(CUdeviceptr *)parameters[0];
	work.size = *(uint64_t *)parameters[1];
	engine_submit(stream, work);
	return CUDA_SUCCESS;
}

/* Unlike a copy, a kernel reaches neither pageable memory nor another context's. */
static bool reaches(CUcontext ctx, CUdeviceptr address, size_t size)
{
	for (CUdeviceptr end = address + size; address < end;) {
		struct buffer *buffer = buffer_at(address);

		if (!buffer || (buffer->vram && (buffer->gpu != ctx->gpu || (buffer->ctx && buffer->ctx != ctx))))
			return false;
		address = buffer->range.base + buffer->range.size;
	}
	return true;
}

/* The list is a serial number, a count, and for each copy its target, source and length. They run backwards. */
bool kernel_run(CUcontext ctx, CUdeviceptr address, uint64_t serial)
{
	const uint64_t *list = (const uint64_t *)address;

	if (!reaches(ctx, address, 16) || buffer_at(address)->vram)
		return false;
	for (uint64_t i = list[0] == serial ? list[1] : 0; i--;) {
		const uint64_t *c = list + 2 + 3 * i;

		if (!reaches(ctx, (uintptr_t)c, 24) || !reaches(ctx, c[0], c[2]) || !reaches(ctx, c[1], c[2]) ||
		    !engine_move(&(struct work){ .kind = COPY, .to = c[0], .from = c[1], .size = c[2] }))
			return false;
	}
	return true;
}
