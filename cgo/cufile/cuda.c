// SPDX-License-Identifier: Apache-2.0
/* The few CUDA calls that cuFile's rules need and libpeerlane does not make. */
#include <ctype.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

#include "cuda_calls.h"
#include "internal.h"

#define ENUMERATOR(name, value) name = value,
enum { CUDA_CONSTANTS(ENUMERATOR) };

#define PER_THREAD_STREAM ((CUstream)2)

#define MEMBER(name, parameters) unsigned(*_Atomic name) parameters;
static struct {
	CUDA_CALLS(MEMBER)
	CUDA_OPTIONAL_CALLS(MEMBER)
	atomic_bool found;
} cu;

/* Threads that race store the same values. */
static bool find(int flags)
{
	bool complete = true;
	void *library;

	if (cu.found)
		return true;
	if (!(library = dlopen("libcuda.so.1", RTLD_LAZY | flags)))
		return false;
#define RESOLVE(name, parameters) cu.name = dlsym(library, #name);
#define CHECK(name, parameters) complete &= cu.name != NULL;
	CUDA_CALLS(RESOLVE)
	CUDA_OPTIONAL_CALLS(RESOLVE)
	CUDA_CALLS(CHECK)
	return cu.found = complete;
}

/* A program that has not loaded libcuda has neither GPU memory nor streams. */
static bool present(void)
{
	return find(RTLD_NOLOAD);
}

/* Some programs leave this to cuFile. One that only opens libcuda at run time, as Python's do, keeps its freedom to fork. */
void cuda_start(void)
{
	if (dlsym(RTLD_DEFAULT, "cuInit") && present())
		cu.cuInit(0);
}

static uint64_t attribute(unsigned which, uintptr_t address)
{
	uint64_t value = 0;

	return present() && !cu.cuPointerGetAttribute(&value, which, address) ? value : 0;
}

struct allocation cuda_allocation(uintptr_t address)
{
	struct allocation a = { .start = attribute(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address) };

	if (a.start) {
		a.size = attribute(CU_POINTER_ATTRIBUTE_RANGE_SIZE, address);
		a.id = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address);
	}
	return a;
}

uintptr_t cuda_mapped_end(uintptr_t address, const struct allocation *a)
{
	uintptr_t end = attribute(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, address) + attribute(CU_POINTER_ATTRIBUTE_MAPPING_SIZE, address);

	return end > address && end < a->start + a->size ? end : a->start + a->size;
}

bool cuda_uuid(int gpu, char *uuid)
{
	int device;

	return present() && cu.cuDeviceGetUuid_v2 && !cu.cuDeviceGet(&device, gpu) && !cu.cuDeviceGetUuid_v2((void *)uuid, device);
}

/* The BAR that holds a GPU's memory is its largest. */
CUfileError_t cuFileGetBARSizeInKB(int gpu, size_t *kib)
{
	char address[32] = "", path[96];
	uint64_t first, last, largest = 0;
	unsigned result;
	FILE *resources;
	int device;

	REQUIRE(kib);
	if ((result = find(0) ? cu.cuInit(0) : CUDA_ERROR_NOT_INITIALIZED))
		return (CUfileError_t){ CU_FILE_CUDA_DRIVER_ERROR, result };
	REQUIRE(!cu.cuDeviceGet(&device, gpu) && !cu.cuDeviceGetPCIBusId(address, sizeof(address) - 1, device));
	for (char *c = address; *c; c++)
		*c = tolower(*c);
	snprintf(path, sizeof(path), "/sys/bus/pci/devices/%s/resource", address);
	if (!(resources = fopen(path, "re"))) {
		report_failure("cuFileGetBARSizeInKB: %s: %m", path);
		return ANSWER(CU_FILE_DEVICE_NOT_FOUND);
	}
	for (int bar = 0; bar < 6 && fscanf(resources, "%" SCNx64 " %" SCNx64 " %*x", &first, &last) == 2; bar++)
		if (last - first + 1 > largest)
			largest = last - first + 1;
	fclose(resources);
	*kib = largest / 1024;
	return ANSWER(CU_FILE_SUCCESS);
}

bool cuda_is_default(CUstream stream)
{
	return stream <= PER_THREAD_STREAM;
}

/* For a stream of a green context, this gives the regular context behind it. */
static unsigned context_of(CUstream stream, struct CUctx_st **context)
{
	struct CUgreenCtx_st *green;

	if (!present())
		return CUDA_ERROR_NOT_INITIALIZED;
	return cu.cuStreamGetCtx_v2 ? cu.cuStreamGetCtx_v2(stream, context, &green) : cu.cuStreamGetCtx(stream, context);
}

bool cuda_is_stream_of(CUstream stream, uintptr_t address, int gpu)
{
	struct CUctx_st *context;
	uintptr_t owner;
	int device, wanted;

	if (!cuda_is_default(stream))
		return true;
	if (context_of(stream, &context))
		return false;
	if (gpu < 0)
		return true;
	if ((owner = attribute(CU_POINTER_ATTRIBUTE_CONTEXT, address)))
		return owner == (uintptr_t)context;
	return !cu.cuCtxGetDevice(&device) && !cu.cuDeviceGet(&wanted, gpu) && device == wanted;
}

static CUfileError_t failure(const char *what, unsigned result)
{
	report_failure("a stream-ordered call could not %s: CUDA error %u", what, result);
	return (CUfileError_t){ CU_FILE_CUDA_DRIVER_ERROR, result };
}

static CUfileError_t drain(CUstream stream, const char *why)
{
	unsigned capturing = 0, mode = CU_STREAM_CAPTURE_MODE_RELAXED, result = cu.cuStreamIsCapturing(stream, &capturing);

	/* Waiting would ruin the capture, and the graph would lack the transfer. */
	if (capturing || result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
		report_failure("a stream-ordered call cannot be captured into a CUDA graph");
		return ANSWER(CU_FILE_ASYNC_NOT_SUPPORTED);
	}
	if (result)
		return failure("examine its stream", result);
	report_wait(why);
	/* In any other mode, it would ruin a capture on another thread. */
	cu.cuThreadExchangeStreamCaptureMode(&mode);
	result = cu.cuStreamSynchronize(stream);
	cu.cuThreadExchangeStreamCaptureMode(&mode);
	return result ? failure("wait for its stream", result) : ANSWER(CU_FILE_SUCCESS);
}

CUfileError_t cuda_drain(CUstream stream, const char *why)
{
	struct CUctx_st *context;
	unsigned result = context_of(stream, &context);
	CUfileError_t answer;

	if (cuda_is_default(stream) && !result)
		return drain(stream, why);
	/* A thread without a context has no default stream to wait for. */
	if (cuda_is_default(stream) &&
	    (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_INVALID_CONTEXT))
		return ANSWER(CU_FILE_SUCCESS);
	if (result || (result = cu.cuCtxPushCurrent_v2(context)))
		return failure("enter its stream's context", result);
	answer = drain(stream, why);
	cu.cuCtxPopCurrent_v2(&context);
	return answer;
}
