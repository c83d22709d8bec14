// SPDX-License-Identifier: Apache-2.0
/* A forked child has a copy of each host buffer, and the parent's transfers do not notice. */
#include <sys/wait.h>

#include "cases.h"

static unsigned char *bytes;

static unsigned char *pointer_of(peerlane_buffer buffer)
{
	struct peerlane_buffer_info info;

	OK(peerlane_buffer_describe(buffer, &info));
	return info.pointer;
}

/* Small reads of a batch have the kernel pin the buffer's pages, and keep them for the next. */
static void read_in_small_pieces(peerlane_batch batch, struct peerlane_request request)
{
	request.length = 64 << 10, request.flags = PEERLANE_BYPASS_CACHE;
	for (; request.file_offset < 2 * MIB; request.buffer_offset = request.file_offset += request.length) {
		OK(peerlane_batch_submit(batch, &request, 1));
		OK(next_result(batch).status);
	}
}

static void fork_with_a_buffer(void)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request request = whole_file(manager, PEERLANE_HOST);
	peerlane_batch batch;
	int go_on[2], status;
	pid_t child;
	char end;

	bytes = pointer_of(request.buffer);
	OK(peerlane_batch_create(manager, NULL, &batch));
	read_in_small_pieces(batch, request);
	memset(bytes, 0xee, MIB);
	EQUAL(pipe(go_on), 0);
	if (!(child = fork())) {
		close(go_on[1]);
		EQUAL(read(go_on[0], &end, 1), 0);
		CHECK(bytes[0] == 0xee && !memcmp(bytes, bytes + 1, MIB - 1) && !memcmp(bytes + MIB, data + MIB, MIB));
		memset(bytes, 0xcc, 2 * SIZE);
		_exit(0);
	}
	memset(bytes, 0, 2 * MIB);
	read_in_small_pieces(batch, request);
	close(go_on[1]);
	EQUAL(waitpid(child, &status, 0), child);
	EQUAL(status, 0);
	CHECK(!memcmp(bytes, data, 2 * MIB));
}

CASE(host_a_child_has_its_own_copy_of_a_buffer) { fork_with_a_buffer(); }
CASE(rig_a_child_has_its_own_copy_of_a_buffer) { fork_with_a_buffer(); }

/*
 * The argument is a slow device. After a fork, a store moves the parent to a new copy
 * of a page. The drive must not be left to finish its part of the old one.
 */
CASE(slow_a_fork_loses_no_bytes_in_flight)
{
	enum { PIECES = 8, STRIDE = 256 << 10, SECTOR = 512 };
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request request = { .length = STRIDE / 2 }, all[PIECES];
	int fd = open(argument, O_RDONLY), go_on[2];
	peerlane_batch batch;
	char end;

	EQUAL(read(fd, data, PIECES * STRIDE), PIECES * STRIDE);
	OK(peerlane_file_open(manager, argument, O_RDONLY, 0, &request.file));
	OK(peerlane_buffer_alloc(manager, PEERLANE_HOST, PIECES * STRIDE, &request.buffer));
	bytes = pointer_of(request.buffer);
	OK(peerlane_batch_create(manager, NULL, &batch));
	for (int i = 0; i < PIECES; i++) {
		all[i] = request;
		all[i].file_offset = all[i].buffer_offset = i * STRIDE + SECTOR;
	}
	EQUAL(pipe(go_on), 0);
	for (int round = 0; round < 8; round++) {
		memset(bytes, 0xee, PIECES * STRIDE);
		OK(peerlane_batch_submit(batch, all, PIECES));
		usleep(round * 3000);
		if (!fork())
			_exit(close(go_on[1]) || read(go_on[0], &end, 1));
		for (int i = 0; i < PIECES; i++)
			bytes[i * STRIDE] = 0;
		for (int i = 0; i < PIECES; i++)
			OK(next_result(batch).status);
		for (int i = 0; i < PIECES; i++)
			CHECK(!memcmp(bytes + all[i].buffer_offset, data + all[i].file_offset, all[i].length));
	}
}

/* Returns how many KiB of the process are mappings that no child gets. */
static long kept_from_children(void)
{
	FILE *maps = fopen("/proc/self/smaps", "r");
	long size = 0, total = 0;

	for (char line[4096]; fgets(line, sizeof(line), maps);)
		if (sscanf(line, "Size: %ld", &size) != 1 && !strncmp(line, "VmFlags:", 8) && strstr(line, " dc"))
			total += size;
	fclose(maps);
	return total;
}

/* A fork copies pinned memory at once, so a pool would make every fork slow. */
CASE(gpu_pools_stay_out_of_children)
{
	struct peerlane_request request = whole_file(new_manager(PEERLANE_POLICY_STAGED), 0);
	long before = kept_from_children();

	OK(peerlane_read(&request, NULL));
	CHECK(kept_from_children() - before >= 8 << 10);
}
