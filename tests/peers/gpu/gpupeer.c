/*
 * Two ways to fill a GPU without peerlane. Each prints its speed.
 *
 *   gpupeer copy GPU SECONDS                  copies from pinned host memory
 *   gpupeer cufile LIBRARY GPU SECONDS FILE   NVIDIA's libcufile, in compatibility mode
 *
 * Both libraries are loaded at run time, so that it builds without them.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>

#include "cuda_api.h"

#define COPY_SIZE (64 << 20)

/* CUfileError_t and CUfileDescr_t. */
struct cufile_error {
	int code, cuda;
};
struct cufile_descriptor {
	int type;
	union {
		int fd;
		void *handle;
	};
	const void *operations;
};
enum { CUFILE_HANDLE_FD = 1 };

#define DECLARE(name, parameters) static pl_result(*name) parameters;
PL_REQUIRED_CALLS(DECLARE)
static struct cufile_error (*cuFileDriverOpen)(void);
static struct cufile_error (*cuFileHandleRegister)(void **, struct cufile_descriptor *);
static struct cufile_error (*cuFileBufRegister)(const void *, size_t, int);
static ssize_t (*cuFileRead)(void *, void *, size_t, off_t, off_t);

#define LOAD(name, ...) if (!(name = dlsym(library, #name))) errx(1, "%s", dlerror());
#define MUST(call) must(call, #call)

static size_t size;
static pl_pointer device;
static void *host, *file;
static pl_stream stream;

static void must(int code, const char *call)
{
	if (code)
		errx(1, "%.*s failed with %d", (int)strcspn(call, "("), call, code);
}

static void *open_library(const char *name)
{
	void *library = dlopen(name, RTLD_LAZY);

	if (!library)
		errx(1, "%s", dlerror());
	return library;
}

static void allocate(int ordinal)
{
	void *library = open_library("libcuda.so.1");
	pl_context context;
	int gpu;

	PL_REQUIRED_CALLS(LOAD)
	MUST(cuInit(0));
	MUST(cuDeviceGet(&gpu, ordinal));
	MUST(cuDevicePrimaryCtxRetain(&context, gpu));
	MUST(cuCtxPushCurrent_v2(context));
	MUST(cuMemAlloc_v2(&device, size));
}

static double now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static void measure(void (*pass)(void), double seconds)
{
	double start = now(), took, bytes = 0;

	do {
		pass();
		bytes += size;
	} while ((took = now() - start) < seconds);
	printf("%.0f bytes per second\n", bytes / took);
}

static void copy_pass(void)
{
	MUST(cuMemcpyHtoDAsync_v2(device, host, size, stream));
	MUST(cuStreamSynchronize(stream));
}

static void prepare_copy(int ordinal)
{
	size = COPY_SIZE;
	allocate(ordinal);
	host = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (host == MAP_FAILED)
		err(1, "mmap");
	madvise(host, size, MADV_HUGEPAGE);
	memset(host, 1, size);
	MUST(cuMemHostRegister_v2(host, size, 0));
	MUST(cuStreamCreateWithPriority(&stream, PL_CU_STREAM_NON_BLOCKING, 0));
	copy_pass();
}

static void cufile_pass(void)
{
	ssize_t got = cuFileRead(file, (void *)device, size, 0, 0);

	if (got != (ssize_t)size)
		errx(1, "cuFileRead of %zu bytes returned %zd", size, got);
	MUST(cuCtxSynchronize());
}

static int is_peerlane(struct dl_phdr_info *object, size_t length, void *data)
{
	(void)length, (void)data;
	return strstr(object->dlpi_name, "libpeerlane") != NULL;
}

static void prepare_cufile(const char *name, int ordinal, const char *path)
{
	struct cufile_descriptor descriptor = { .type = CUFILE_HANDLE_FD, .fd = open(path, O_RDONLY) };
	struct stat status;
	void *library;

	if (descriptor.fd < 0 || fstat(descriptor.fd, &status))
		err(1, "%s", path);
	size = status.st_size;
	setenv("CUFILE_FORCE_COMPAT_MODE", "true", 1);
	library = open_library(name);
	LOAD(cuFileDriverOpen)
	LOAD(cuFileHandleRegister)
	LOAD(cuFileBufRegister)
	LOAD(cuFileRead)
	allocate(ordinal);
	MUST(cuFileDriverOpen().code);
	MUST(cuFileHandleRegister(&file, &descriptor).code);
	/* Optional, and refused by GPUs that only compatibility mode serves. */
	cuFileBufRegister((void *)device, size, 0);
	cufile_pass();
	if (dl_iterate_phdr(is_peerlane, NULL))
		errx(1, "%s is peerlane's own; set LIBCUFILE to NVIDIA's", name);
}

int main(int argc, char **argv)
{
	if (argc == 4 && !strcmp(argv[1], "copy")) {
		prepare_copy(atoi(argv[2]));
		measure(copy_pass, atof(argv[3]));
	} else if (argc == 6 && !strcmp(argv[1], "cufile")) {
		prepare_cufile(argv[2], atoi(argv[3]), argv[5]);
		measure(cufile_pass, atof(argv[4]));
	} else {
		errx(2, "want copy GPU SECONDS, or cufile LIBRARY GPU SECONDS FILE");
	}
	return 0;
}
