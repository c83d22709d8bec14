// SPDX-License-Identifier: Apache-2.0
/* A request's flags and extents. */
#include <dlfcn.h>
#include <sys/mman.h>

#include "cases.h"

CASE(host_extents_and_the_cache)
{
	struct peerlane_request request = whole_file(new_manager(PEERLANE_POLICY_AUTO), PEERLANE_HOST), part = request;
	struct peerlane_extent extents[] = { { SIZE, 5000 }, { 7, 0 }, { 3, SIZE - 5000 } };
	struct peerlane_result result;

	request.length = 0, request.extents = extents, request.extent_count = COUNT(extents);
	OK(peerlane_read(&request, &result));
	CHECK(result.bytes == SIZE && result.cached == SIZE);
	part.buffer_offset = SIZE, part.length = 5000;
	CHECK(arrived(&part));
	part.file_offset = 5000, part.buffer_offset = 3, part.length = SIZE - 5000;
	CHECK(arrived(&part));

	request.flags = PEERLANE_BYPASS_CACHE | PEERLANE_UNORDERED;
	OK(peerlane_read(&request, &result));
	CHECK(result.bytes == SIZE && !result.cached);

	request.flags = PEERLANE_IN_STREAM | PEERLANE_UNORDERED;
	FAILS(peerlane_read(&request, NULL), INVALID);
	request.flags = 8;
	FAILS(peerlane_read(&request, NULL), INVALID);
	request.flags = 0, request.extent_count = PEERLANE_MAX_EXTENTS + 1;
	FAILS(peerlane_read(&request, NULL), INVALID);
	request.extent_count = 0;
	OK(peerlane_read(&request, NULL));
	request.extent_count = 1, request.extents = NULL;
	FAILS(peerlane_read(&request, NULL), INVALID);
	request.extents = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	FAILS(peerlane_read(&request, NULL), INVALID);
	FAILS(peerlane_manager_create(&(struct peerlane_options){ .pool_limit = MIB }, &part.tag), INVALID);
}

CASE(host_a_write_that_is_turned_away_spoils_its_file)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request good = whole_file(manager, PEERLANE_HOST), bad;
	peerlane_batch batch;

	OK(peerlane_batch_create(manager, NULL, &batch));
	good.op = PEERLANE_OP_WRITE;
	for (int batched = 0; batched < 2; batched++) {
		OK(peerlane_file_create(manager, "saved", 0600, &good.file));
		bad = good, bad.buffer = 1;
		if (batched)
			FAILS(peerlane_batch_submit(batch, (struct peerlane_request[]){ { 0 }, good }, 2), HANDLE);
		else
			FAILS(peerlane_write(&bad, NULL), HANDLE);
		FAILS(peerlane_file_publish(good.file), HANDLE);
		SAYS("not whole");
		CHECK(access("saved", F_OK));
	}
}

static void wait_for_a_byte(void *fd)
{
	char byte;

	EQUAL(read((intptr_t)fd, &byte, 1), 1);
}

#define CUDA(name, ...) EQUAL(((int (*)())dlsym(cuda, #name))(__VA_ARGS__), 0)

/* The per-thread stream is that of the thread that submits. */
CASE(gpu_in_stream)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request request = whole_file(manager, 0);
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *per_thread = (void *)2, *context;
	struct peerlane_buffer_info info;
	peerlane_batch batch;
	int pipes[2];

	EQUAL(pipe(pipes), 0);
	OK(peerlane_batch_create(manager, NULL, &batch));
	OK(peerlane_buffer_describe(request.buffer, &info));
	request.flags = PEERLANE_IN_STREAM, request.stream = per_thread;
	OK(peerlane_read(&request, NULL));

	CUDA(cuDevicePrimaryCtxRetain, &context, 0);
	CUDA(cuCtxPushCurrent_v2, context);
	CUDA(cuLaunchHostFunc, per_thread, wait_for_a_byte, (void *)(intptr_t)pipes[0]);
	CUDA(cuMemsetD8Async, info.pointer, 0, (size_t)SIZE, per_thread);
	OK(peerlane_batch_submit(batch, &request, 1));
	CUDA(cuMemcpyDtoDAsync_v2, (char *)info.pointer + SIZE, info.pointer, (size_t)SIZE, per_thread);
	EQUAL(write(pipes[1], "", 1), 1);
	CUDA(cuStreamSynchronize, per_thread);
	request.buffer_offset = SIZE;
	CHECK(arrived(&request));
	EQUAL(next_result(batch).bytes, SIZE);
	OK(peerlane_manager_close(manager));
}
