// SPDX-License-Identifier: Apache-2.0
/* A caller's mistakes get errors, and leave the library usable. */
#include <sys/mman.h>

#include "cases.h"

static peerlane_manager manager;
static struct peerlane_request good;
static peerlane_batch batch;

/* Outputs that nobody looks at. */
static struct peerlane_buffer_info info;
static struct peerlane_result result;
static struct peerlane_gpu gpu;
static uint64_t number;
static size_t count;
static char byte;
static int fd;

static void open_all(void)
{
	manager = new_manager(PEERLANE_POLICY_AUTO);
	good = whole_file(manager, PEERLANE_HOST);
	OK(peerlane_batch_create(manager, NULL, &batch));
}

static void still_works(void)
{
	OK(peerlane_batch_wait(batch, &result, 1, &count, PEERLANE_FOREVER));
	EQUAL(count, 0);
	OK(peerlane_batch_submit(batch, &good, 1));
	OK(next_result(batch).status);
	CHECK(arrived(&good));
}

CASE(host_null_pointers)
{
	open_all();
	FAILS(peerlane_manager_create(NULL, NULL), INVALID);
	EQUAL(errno, EINVAL);
	FAILS(peerlane_best_gpus(manager, NULL, &gpu, 1, &count), INVALID);
	FAILS(peerlane_best_gpus(manager, ".", NULL, 1, &count), INVALID);
	FAILS(peerlane_best_gpus(manager, ".", &gpu, 1, NULL), INVALID);
	FAILS(peerlane_file_open(manager, NULL, O_RDONLY, 0, &number), INVALID);
	SAYS("peerlane_file_open: path is NULL");
	FAILS(peerlane_file_open(manager, "data", O_RDONLY, 0, NULL), INVALID);
	FAILS(peerlane_file_adopt(manager, 0, NULL), INVALID);
	FAILS(peerlane_file_size(good.file, NULL), INVALID);
	FAILS(peerlane_buffer_alloc(manager, PEERLANE_HOST, 1, NULL), INVALID);
	FAILS(peerlane_buffer_register(manager, NULL, 1, &number), INVALID);
	FAILS(peerlane_buffer_register(manager, &byte, 1, NULL), INVALID);
	FAILS(peerlane_buffer_wrap(manager, NULL, 1, &number), INVALID);
	FAILS(peerlane_buffer_wrap(manager, &byte, 1, NULL), INVALID);
	FAILS(peerlane_buffer_describe(good.buffer, NULL), INVALID);
	FAILS(peerlane_buffer_copy_in(good.buffer, 0, NULL, 1), INVALID);
	FAILS(peerlane_buffer_copy_out(good.buffer, 0, NULL, 1), INVALID);
	FAILS(peerlane_read(NULL, NULL), INVALID);
	FAILS(peerlane_write(NULL, &result), INVALID);
	EQUAL(result.status, PEERLANE_ERR_INVALID);
	FAILS(peerlane_batch_create(manager, NULL, NULL), INVALID);
	FAILS(peerlane_batch_submit(batch, NULL, 1), INVALID);
	FAILS(peerlane_batch_poll(batch, NULL, 1, &count), INVALID);
	FAILS(peerlane_batch_poll(batch, &result, 1, NULL), INVALID);
	FAILS(peerlane_batch_wait(batch, NULL, 1, &count, 0), INVALID);
	FAILS(peerlane_batch_wait(batch, &result, 1, NULL, 0), INVALID);
	FAILS(peerlane_batch_wait(batch, &result, 0, &count, 0), INVALID);
	FAILS(peerlane_batch_fd(batch, NULL), INVALID);

	OK(peerlane_manager_counters(manager, NULL, NULL));
	OK(peerlane_batch_submit(batch, NULL, 0));
	OK(peerlane_buffer_copy_out(good.buffer, 0, NULL, 0));
	still_works();
}

static void not_a_manager(uint64_t handle)
{
	number = 1;
	FAILS(peerlane_file_open(handle, "data", O_RDONLY, 0, &number), HANDLE);
	EQUAL(number, 0);
	FAILS(peerlane_file_adopt(handle, 0, &number), HANDLE);
	FAILS(peerlane_buffer_alloc(handle, PEERLANE_HOST, 1, &number), HANDLE);
	FAILS(peerlane_buffer_register(handle, &byte, 1, &number), HANDLE);
	FAILS(peerlane_buffer_wrap(handle, &byte, 1, &number), HANDLE);
	FAILS(peerlane_batch_create(handle, NULL, &number), HANDLE);
	FAILS(peerlane_best_gpus(handle, ".", &gpu, 1, &count), HANDLE);
	FAILS(peerlane_manager_counters(handle, NULL, NULL), HANDLE);
	FAILS(peerlane_manager_close(handle), HANDLE);
}

static void not_transferable(struct peerlane_request bad)
{
	FAILS(peerlane_read(&bad, NULL), HANDLE);
	FAILS(peerlane_write(&bad, &result), HANDLE);
	EQUAL(result.sys_errno, EBADF);
	FAILS(peerlane_batch_submit(batch, (struct peerlane_request[]){ good, bad }, 2), HANDLE);
}

static void not_a_file(uint64_t handle)
{
	FAILS(peerlane_file_size(handle, &number), HANDLE);
	FAILS(peerlane_file_sync(handle), HANDLE);
	FAILS(peerlane_file_close(handle), HANDLE);
	not_transferable((struct peerlane_request){ .file = handle, .buffer = good.buffer, .length = 1 });
}

static void not_a_buffer(uint64_t handle)
{
	FAILS(peerlane_buffer_describe(handle, &info), HANDLE);
	FAILS(peerlane_buffer_copy_in(handle, 0, &byte, 1), HANDLE);
	FAILS(peerlane_buffer_copy_out(handle, 0, &byte, 1), HANDLE);
	FAILS(peerlane_buffer_close(handle), HANDLE);
	not_transferable((struct peerlane_request){ .file = good.file, .buffer = handle, .length = 1 });
}

static void not_a_batch(uint64_t handle)
{
	FAILS(peerlane_batch_submit(handle, &good, 1), HANDLE);
	FAILS(peerlane_batch_poll(handle, &result, 1, &count), HANDLE);
	FAILS(peerlane_batch_wait(handle, &result, 1, &count, PEERLANE_FOREVER), HANDLE);
	FAILS(peerlane_batch_fd(handle, &fd), HANDLE);
	FAILS(peerlane_batch_cancel(handle), HANDLE);
	FAILS(peerlane_batch_close(handle), HANDLE);
}

static void (*const not_a[])(uint64_t) = { not_a_manager, not_a_file, not_a_buffer, not_a_batch };

static void nothing(uint64_t handle)
{
	for (size_t kind = 0; kind < COUNT(not_a); kind++)
		not_a[kind](handle);
}

CASE(host_made_up_handles)
{
	nothing(1); /* before the core is loaded */
	open_all();
	uint64_t real[] = { manager, good.file, good.buffer, batch };

	nothing(0);
	nothing(1);
	nothing(UINT64_MAX);
	nothing((uintptr_t)&byte);
	for (size_t i = 0; i < COUNT(real); i++) {
		nothing(real[i] + 1);
		nothing((uint32_t)real[i]);
		for (size_t kind = 0; kind < COUNT(not_a); kind++)
			if (kind != i)
				not_a[kind](real[i]);
	}
	still_works();
}

CASE(host_closed_handles_and_double_free)
{
	open_all();
	uint64_t closed[] = { manager, good.file, good.buffer, batch };

	OK(peerlane_batch_close(batch));
	OK(peerlane_buffer_close(good.buffer));
	OK(peerlane_file_close(good.file));
	for (size_t i = 1; i < COUNT(closed); i++)
		nothing(closed[i]);
	OK(peerlane_manager_close(manager));

	open_all(); /* whose handles must not be the old ones */
	for (size_t i = 0; i < COUNT(closed); i++)
		nothing(closed[i]);
	still_works();
}

CASE(host_closing_a_manager_closes_only_its_own)
{
	open_all();
	uint64_t closed[] = { manager, good.file, good.buffer, batch };

	open_all();
	FAILS(peerlane_read(&(struct peerlane_request){ .file = good.file, .buffer = closed[2] }, NULL), INVALID);
	SAYS("another manager");
	OK(peerlane_manager_close(closed[0]));
	for (size_t i = 0; i < COUNT(closed); i++)
		nothing(closed[i]);
	still_works();
}

CASE(host_overflowing_ranges)
{
	static const uint64_t ranges[][3] = {
		/* file offset, buffer offset, length */
		{ 0, 0, 2 * SIZE + 1 }, { 0, 2 * SIZE, 1 },      { 0, 0, UINT64_MAX },
		{ 0, 1, UINT64_MAX },   { 0, UINT64_MAX, 2 },    { 0, INT64_MAX, INT64_MAX },
		{ UINT64_MAX, 0, 2 },   { INT64_MAX, 0, 2 },     { 0, 1ull << 63, 1ull << 63 },
	};

	open_all();
	for (size_t i = 0; i < COUNT(ranges); i++) {
		struct peerlane_request bad = good;

		bad.file_offset = ranges[i][0], bad.buffer_offset = ranges[i][1], bad.length = ranges[i][2];
		FAILS(peerlane_read(&bad, NULL), INVALID);
		FAILS(peerlane_write(&bad, NULL), INVALID);
		OK(peerlane_batch_submit(batch, &bad, 1));
		result = next_result(batch);
		CHECK(result.status == PEERLANE_ERR_INVALID && result.sys_errno == EINVAL && *result.error && !result.bytes);
		if (!bad.file_offset) {
			FAILS(peerlane_buffer_copy_in(good.buffer, bad.buffer_offset, &byte, bad.length), INVALID);
			FAILS(peerlane_buffer_copy_out(good.buffer, bad.buffer_offset, &byte, bad.length), INVALID);
		}
	}
	FAILS(peerlane_buffer_alloc(manager, PEERLANE_HOST, 0, &number), INVALID);
	FAILS(peerlane_buffer_alloc(manager, PEERLANE_HOST, UINT64_MAX, &number), INVALID);
	FAILS(peerlane_buffer_alloc(manager, PEERLANE_HOST, 1ull << 56, &number), NO_MEMORY);
	FAILS(peerlane_buffer_register(manager, &byte, UINT64_MAX, &number), INVALID);
	FAILS(peerlane_buffer_wrap(manager, (void *)-4096, 8192, &number), INVALID);
	FAILS(peerlane_batch_submit(batch, &good, SIZE_MAX), INVALID);
	OK(peerlane_file_size(good.file, &number));
	EQUAL(number, SIZE);
	still_works();
}

CASE(host_unknown_fields)
{
	open_all();
	struct peerlane_request bad = good;

	FAILS(peerlane_manager_create(&(struct peerlane_options){ .policy = 4 }, &number), INVALID);
	FAILS(peerlane_manager_create(&(struct peerlane_options){ .flags = 8 }, &number), INVALID);
	FAILS(peerlane_manager_create(&(struct peerlane_options){ .reserved[5] = 1 }, &number), INVALID);
	FAILS(peerlane_batch_create(manager, &(struct peerlane_batch_options){ .depth = PEERLANE_MAX_DEPTH + 1 }, &number), INVALID);
	FAILS(peerlane_batch_create(manager, &(struct peerlane_batch_options){ .flags = 2 }, &number), INVALID);
	FAILS(peerlane_batch_create(manager, &(struct peerlane_batch_options){ .reserved[6] = 1 }, &number), INVALID);
	OK(peerlane_batch_create(manager, &(struct peerlane_batch_options){ .depth = PEERLANE_MAX_DEPTH }, &number));
	bad.op = 2;
	FAILS(peerlane_batch_submit(batch, (struct peerlane_request[]){ good, bad }, 2), INVALID);
	SAYS("request 1");
	bad.op = 0, bad.reserved[0] = 1;
	FAILS(peerlane_read(&bad, NULL), INVALID);
	FAILS(peerlane_batch_submit(batch, &bad, 1), INVALID);
	still_works();
}

/* As when a GPU pointer is given for a host pointer. In Go this is a panic. */
CASE(host_memory_that_the_cpu_cannot_use)
{
	void *closed = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	open_all();
	FAILS(peerlane_buffer_copy_in(good.buffer, 0, closed, 4096), INVALID);
	FAILS(peerlane_buffer_copy_out(good.buffer, 0, closed, 4096), INVALID);
	FAILS(peerlane_batch_submit(batch, closed, 1), INVALID);
	SAYS("cannot use address");
	still_works();
	OK(peerlane_manager_close(manager));
}
