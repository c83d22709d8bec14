/* Cases about where GPU memory lies and how long it lives. */
#include <stdio.h>

#include "program.h"

#define SOME (64 * KiB)

/* Reads what no earlier call has, so that old bytes cannot pass. */
static void reads(struct file file, char *base, off_t offset, size_t size, enum route route)
{
	static off_t next;
	off_t from = next = (next + 4096) % MiB;

	EQUAL(cuFileRead(file.handle, base, size, from, offset), size);
	TRUE(gpu_holds(base + offset, data + from, size));
	expect(CUFILE_READ, route, size);
}

/* The stand-in driver counts its pins, which end a while after they are closed. Elsewhere there is no count. */
static void pins_come_to(int want)
{
	int pins = want;

	for (int tries = 0; tries < 2000; tries++, usleep(10000)) {
		FILE *file = fopen("/sys/module/nvidia/parameters/pins", "r");

		if (file)
			TRUE(fscanf(file, "%d", &pins) == 1 && !fclose(file));
		if (pins == want)
			break;
	}
	EQUAL(pins, want);
}
#define RELAY_POOL 1

void test_memory_kinds(void)
{
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_WRONLY | O_CREAT | O_TRUNC);
	char *small = gpu_alloc(SOME), *managed, *pinned;

	CUDA(cuMemAllocManaged, P(&managed), SOME, CU_MEM_ATTACH_GLOBAL);
	CUDA(cuMemHostAlloc, P(&pinned), SOME, 0);
	for (int registered = 0; registered < 2; registered++) {
		if (registered)
			TRUE(!cuFileBufRegister(small, SOME, 0).err && !cuFileBufRegister(managed, SOME, 0).err &&
			     !cuFileBufRegister(pinned, SOME, 0).err);
		reads(in, small, 0, SOME, registered ? DIRECT : RELAY);
		reads(in, managed, 0, SOME, STAGED);
		EQUAL(cuFileRead(in.handle, pinned, SOME, registered, 0), SOME);
		TRUE(!memcmp(pinned, data + registered, SOME));
		expect(CUFILE_READ, HOST, SOME);
		gpu_put(managed, data + registered, SOME);
		EQUAL(cuFileWrite(out.handle, managed, 1000, 3, 5), 1000);
		TRUE(file_holds("out", 3, data + registered + 5, 1000));
		expect(CUFILE_WRITE, STAGED, 1000);
	}
	TRUE(!cuFileBufDeregister(small).err && !cuFileBufDeregister(managed).err && !cuFileBufDeregister(pinned).err);
	gpu_free(small);
	gpu_free(managed);
	CUDA(cuMemFreeHost, P(pinned));
	close_file(in);
	close_file(out);
}

/* The route shows whether the registration that holds a range was found. */
void test_ranges(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = gpu_alloc(4 * MiB), *outer = memory + SOME, *inner = outer + SOME;

	ANSWERS(cuFileBufRegister(outer, 4 * MiB, 0), CU_FILE_CUDA_POINTER_RANGE_ERROR);
	FAILS(cuFileRead(in.handle, memory, SOME, 0, 4 * MiB - 1), CU_FILE_CUDA_POINTER_RANGE_ERROR);
	EQUAL(cuFileRead(in.handle, memory, SOME, WHOLE, 4 * MiB - TAIL), TAIL);
	TRUE(gpu_holds(memory + 4 * MiB - TAIL, data + WHOLE, TAIL));
	expect(CUFILE_READ, RELAY, TAIL);

	OK(cuFileBufRegister(outer, 31 * SOME, 0));
	OK(cuFileBufRegister(inner, 16 * SOME, 0));
	OK(cuFileBufRegister(inner + SOME, 4096, 0));
	reads(in, outer + 30 * SOME, 0, SOME, DIRECT);
	reads(in, inner, 15 * SOME, 2 * SOME, DIRECT);
	reads(in, memory, 3 * SOME, SOME, DIRECT);
	reads(in, memory, 0, 2 * SOME, RELAY);
	reads(in, outer + 30 * SOME, 0, 2 * SOME, RELAY);
	FAILS(cuFileRead(in.handle, outer, 2 * SOME, 0, 30 * SOME), CU_FILE_INVALID_MAPPING_RANGE);
	OK(cuFileBufDeregister(outer));
	reads(in, inner, SOME, SOME, DIRECT);
	OK(cuFileBufDeregister(inner));
	OK(cuFileBufDeregister(inner + SOME));
	reads(in, memory, 0, 4 * MiB, RELAY);
	pins_come_to(RELAY_POOL);
	gpu_free(memory);
	close_file(in);
}

/* Plugs every gap below the allocation, so that the lowest free address is its own once it is freed. */
static char *alloc_lowest(size_t size)
{
	char *memory = gpu_alloc(size), *plug;

	while ((plug = gpu_alloc(2 * MiB)) < memory)
		;
	gpu_free(plug);
	return memory;
}

/* CUDA gives a freed address out again; the case means nothing if it does not. */
static void reallocate(char *memory, size_t size)
{
	gpu_free(memory);
	TRUE(gpu_alloc(size) == memory);
}

/* None of this deregisters before it frees. */
void test_reallocation(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = alloc_lowest(4 * MiB);

	OK(cuFileBufRegister(memory, 4 * MiB, 0));
	reads(in, memory, 0, SOME, DIRECT);
	reallocate(memory, 4 * MiB);
	reads(in, memory, 0, SOME, DIRECT);

	reallocate(memory, 2 * MiB);
	reads(in, memory, 0, SOME, RELAY);
	pins_come_to(RELAY_POOL);
	OK(cuFileBufRegister(memory, 2 * MiB, 0));
	reads(in, memory, 0, SOME, DIRECT);

	reallocate(memory, 4 * MiB);
	reads(in, memory, 3 * MiB, SOME, RELAY);
	gpu_free(memory);
	FAILS(cuFileRead(in.handle, memory, SOME, 0, 0), CU_FILE_CUDA_POINTER_INVALID);
	pins_come_to(RELAY_POOL);
	OK(cuFileBufDeregister(memory));
	close_file(in);
}

/* This needs a driver that gives every allocation the id 0. */
void test_no_identity(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = alloc_lowest(4 * MiB);

	OK(cuFileBufRegister(memory, SOME, 0));
	reallocate(memory, 4 * MiB);
	reads(in, memory, 0, 2 * SOME, RELAY);
	OK(cuFileBufRegister(memory, 4 * MiB, 0));
	reads(in, memory, 0, 2 * SOME, RELAY);
	close_file(in);
}

/* A registration made while CUDA did not know the address, as one left over from host memory was. */
void test_once_host(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = alloc_lowest(2 * MiB);
	CUfileIOParams_t one = entry(CUFILE_READ, in, memory, SOME, 2 * MiB, 0);
	CUfileBatchHandle_t batch;
	CUfileIOEvents_t event;
	unsigned count = 1;
	ssize_t done = 0;

	gpu_free(memory);
	OK(cuFileBufRegister(memory, 2 * MiB, 0));
	TRUE(gpu_alloc(2 * MiB) == memory);
	reads(in, memory, 0, SOME, RELAY);
	reads(in, memory, 1, 10, RELAY);

	OK(cuFileReadAsync(in.handle, memory, &(size_t){ SOME }, &(off_t){ 3 * MiB }, &(off_t){ 0 }, &done, NULL));
	CUDA(cuCtxSynchronize, 0);
	TRUE(done == SOME && gpu_holds(memory, data + 3 * MiB, SOME));
	expect(CUFILE_READ, RELAY, SOME);

	OK(cuFileBatchIOSetUp(&batch, 1));
	OK(cuFileBatchIOSubmit(batch, 1, &one, 0));
	OK(cuFileBatchIOGetStatus(batch, 1, &count, &event, NULL));
	TRUE(count == 1 && event.ret == SOME && gpu_holds(memory, data + 2 * MiB, SOME));
	expect(CUFILE_READ, RELAY, SOME);
	cuFileBatchIODestroy(batch);
	OK(cuFileBufDeregister(memory));
	gpu_free(memory);
	close_file(in);
}

void test_segments(void)
{
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_WRONLY | O_CREAT | O_TRUNC);
	char *segment = segment_alloc(3), *tensor = segment + PIECE - SOME - 512;

	reads(in, segment, PIECE - SOME, 2 * SOME, RELAY);
	OK(cuFileBufRegister(segment, 3 * PIECE, 0));
	reads(in, segment, PIECE - SOME, PIECE + 2 * SOME, DIRECT);
	/* PyTorch aligns to 512 bytes, so one page of this write lies in two pieces. */
	gpu_put(tensor, data, 2 * MiB + SOME);
	EQUAL(cuFileWrite(out.handle, tensor, 2 * MiB + SOME, 0, 0), 2 * MiB + SOME);
	TRUE(file_holds("out", 0, data, 2 * MiB + SOME));
	expect(CUFILE_WRITE, DIRECT, 2 * MiB - 4096);
	expect(CUFILE_WRITE, STAGED, SOME);
	expect(CUFILE_WRITE, RELAY, 4096);
	close_file(out);
	/* As torch.cuda.empty_cache() does. What is left still works. */
	segment_unmap(segment + 2 * PIECE);
	TRUE(cuFileRead(in.handle, segment, SOME, 0, 2 * PIECE) == -1);
	reads(in, segment, PIECE - SOME, 2 * SOME, DIRECT);
	OK(cuFileBufDeregister(segment));
	close_file(in);
}

/* A bad entry fails alone, and one whose registration is stale still completes. */
void test_failed_entries(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = alloc_lowest(4 * MiB);
	ssize_t counts[] = { SOME, -CU_FILE_CUDA_POINTER_RANGE_ERROR, -CU_FILE_INVALID_FILE_OPEN_FLAG, -CU_FILE_INVALID_VALUE };
	CUfileIOParams_t entries[] = {
		entry(CUFILE_READ, in, memory, SOME, 0, 0),
		entry(CUFILE_READ, in, memory, 5 * MiB, 0, 0),
		entry(CUFILE_WRITE, in, memory, SOME, 0, 0),
		entry(CUFILE_READ, in, memory, SOME, -1, 0),
	};
	CUfileIOEvents_t events[4];
	CUfileBatchHandle_t batch;
	unsigned count = 4;

	for (size_t i = 0; i < LENGTH(entries); i++)
		entries[i].cookie = &counts[i];
	OK(cuFileBufRegister(memory, 4 * MiB, 0));
	reallocate(memory, 2 * MiB);
	OK(cuFileBatchIOSetUp(&batch, 4));
	OK(cuFileBatchIOSubmit(batch, 4, entries, 0));
	OK(cuFileBatchIOGetStatus(batch, 4, &count, events, NULL));
	EQUAL(count, 4);
	for (unsigned i = 0; i < count; i++) {
		EQUAL(events[i].ret, *(ssize_t *)events[i].cookie);
		EQUAL(events[i].status, events[i].cookie == counts ? CUFILE_COMPLETE : CUFILE_FAILED);
	}
	TRUE(gpu_holds(memory, data, SOME));
	expect(CUFILE_READ, RELAY, SOME);
	cuFileBatchIODestroy(batch);
	OK(cuFileBufDeregister(memory));
	gpu_free(memory);
	close_file(in);
}

/* This needs PEERLANE_ROUTE=p2p. */
void test_refused_by_policy(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *managed;

	use_gpu();
	CUDA(cuMemAllocManaged, P(&managed), SOME, CU_MEM_ATTACH_GLOBAL);
	FAILS(cuFileRead(in.handle, managed, SOME, 0, 0), CU_FILE_IO_NOT_SUPPORTED);
	close_file(in);
}
