/* The program's own CUDA code. It opens libcuda late, so that host cases run without one. */
#include <dlfcn.h>
#include <semaphore.h>
#include <stdio.h>

#include "program.h"

void call_cuda(const char *name, const uintptr_t *a)
{
	static void *library;
	int (*call)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t) = NULL;
	int result;

	if (library || (library = dlopen("libcuda.so.1", RTLD_NOW)))
		call = dlsym(library, name);
	if ((result = call ? call(a[0], a[1], a[2], a[3], a[4], a[5]) : -1)) {
		printf("%s gave %d\n", name, result);
		exit(1);
	}
}

void use_gpu(void)
{
	CUcontext context;

	CUDA(cuInit, 0);
	CUDA(cuDevicePrimaryCtxRetain, P(&context), 0);
	CUDA(cuCtxSetCurrent, P(context));
}

/* It would not wait for the fills and copies that are still on their way in the legacy stream, so this does. */
CUstream new_stream(void)
{
	CUstream stream;

	CUDA(cuStreamSynchronize, 0);
	CUDA(cuStreamCreate, P(&stream), CU_STREAM_NON_BLOCKING);
	return stream;
}

static sem_t *latest_gate;

static void wait_at(void *gate)
{
	while (sem_wait(gate))
		;
}

void hold(CUstream stream)
{
	sem_init(latest_gate = malloc(sizeof(*latest_gate)), 0, 0);
	CUDA(cuLaunchHostFunc, P(stream), P(wait_at), P(latest_gate));
}

void let_go(void)
{
	sem_post(latest_gate);
}

char *gpu_alloc(size_t size)
{
	char *memory;

	use_gpu();
	CUDA(cuMemAlloc_v2, P(&memory), size);
	/* An earlier case may have left the very bytes that this one looks for. */
	CUDA(cuMemsetD8_v2, P(memory), 0, size);
	return memory;
}

void gpu_free(char *memory)
{
	CUDA(cuMemFree_v2, P(memory));
}

void gpu_put(char *memory, const void *from, size_t length)
{
	CUDA(cuMemcpyHtoD_v2, P(memory), P(from), length);
}

bool gpu_holds(const char *memory, const void *want, size_t length)
{
	void *got = malloc(length);
	bool same;

	CUDA(cuMemcpyDtoH_v2, P(got), P(memory), length);
	same = !memcmp(got, want, length);
	free(got);
	return same;
}

char *segment_alloc(int pieces)
{
	CUmemLocation gpu = { .type = CU_MEM_LOCATION_TYPE_DEVICE };
	CUmemAllocationProp properties = {
		.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = gpu, .allocFlags.gpuDirectRDMACapable = 1,
	};
	CUmemAccessDesc access = { gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	char *segment;

	use_gpu();
	CUDA(cuMemAddressReserve, P(&segment), 16 * PIECE);
	for (int i = 0; i < pieces; i++) {
		CUmemGenericAllocationHandle handle;

		CUDA(cuMemCreate, P(&handle), PIECE, P(&properties));
		CUDA(cuMemMap, P(segment + i * PIECE), PIECE, 0, handle);
		CUDA(cuMemRelease, handle);
	}
	CUDA(cuMemSetAccess, P(segment), pieces * PIECE, P(&access), 1);
	CUDA(cuMemsetD8_v2, P(segment), 0, pieces * PIECE);
	return segment;
}

void segment_unmap(char *piece)
{
	CUDA(cuCtxSynchronize, 0);
	CUDA(cuMemUnmap, P(piece), PIECE);
}
