// SPDX-License-Identifier: Apache-2.0
/* Transfers and batches, to host memory. */
#include <stdatomic.h>

#include "cases.h"

CASE(host_read_and_write)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request request = whole_file(manager, PEERLANE_HOST);
	struct peerlane_counters reads, writes;
	struct peerlane_buffer_info info;
	struct peerlane_result result;
	static char back[SIZE];
	int fd;

	request.file_offset = 3, request.buffer_offset = 5, request.length = SIZE - 10, request.tag = 42;
	memset(&result, 0xff, sizeof(result));
	OK(peerlane_read(&request, &result));
	CHECK(result.tag == 42 && !result.status && !result.sys_errno && !result.reason_count && !*result.error);
	EQUAL(result.bytes, SIZE - 10);
	EQUAL(result.routes[PEERLANE_ROUTE_HOST], SIZE - 10);
	OK(peerlane_buffer_describe(request.buffer, &info));
	CHECK(info.size == 2 * SIZE && info.gpu == PEERLANE_HOST);
	CHECK(!memcmp((char *)info.pointer + 5, data + 3, SIZE - 10));

	request.length = SIZE;
	EQUAL(peerlane_read(&request, &result), PEERLANE_EOF);
	CHECK(result.status == PEERLANE_EOF && result.bytes == SIZE - 3 && !result.sys_errno);
	request.file_offset = 2 * SIZE;
	EQUAL(peerlane_read(&request, &result), PEERLANE_EOF);
	EQUAL(result.bytes, 0);

	fd = open("copy", O_RDWR | O_CREAT, 0600);
	request = (struct peerlane_request){ .length = SIZE };
	OK(peerlane_file_adopt(manager, fd, &request.file));
	OK(peerlane_buffer_wrap(manager, data, SIZE, &request.buffer));
	OK(peerlane_write(&request, NULL));
	OK(peerlane_file_sync(request.file));
	OK(peerlane_file_close(request.file));
	EQUAL(read(fd, back, SIZE), SIZE);
	CHECK(!memcmp(back, data, SIZE));

	OK(peerlane_manager_counters(manager, &reads, &writes));
	CHECK(reads.requests == 3 && !reads.errors && reads.latency_ns && writes.requests == 1);
	EQUAL(reads.routes[PEERLANE_ROUTE_HOST], 2 * SIZE - 13);
	EQUAL(writes.routes[PEERLANE_ROUTE_HOST], SIZE);
	OK(peerlane_manager_close(manager));
}

CASE(host_saves_whole_or_not_at_all)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request request = whole_file(manager, PEERLANE_HOST);
	static char back[SIZE + 1];

	OK(peerlane_read(&request, NULL));
	OK(peerlane_file_create(manager, "saved", 0640, &request.file));
	OK(peerlane_write(&request, NULL));
	EQUAL(access("saved", F_OK), -1);
	OK(peerlane_file_publish(request.file));
	OK(peerlane_file_close(request.file));

	OK(peerlane_file_create(manager, "saved", 0640, &request.file));
	request.length = 10;
	OK(peerlane_write(&request, NULL));
	request.length = 3 * SIZE;
	FAILS(peerlane_write(&request, NULL), INVALID);
	FAILS(peerlane_file_publish(request.file), INVALID);
	SAYS("not whole");
	OK(peerlane_file_close(request.file));
	EQUAL(read(open("saved", O_RDONLY), back, sizeof(back)), SIZE);
	CHECK(!memcmp(back, data, SIZE));

	OK(peerlane_file_create_temp(manager, ".", &request.file));
	request.length = SIZE;
	OK(peerlane_write(&request, NULL));
	FAILS(peerlane_file_publish(request.file), INVALID);
	FAILS(peerlane_file_create(manager, NULL, 0600, &request.file), INVALID);
	FAILS(peerlane_file_create(manager, "absent/saved", 0600, &request.file), SYSTEM);
	EQUAL(errno, ENOENT);
}

static void *fail_differently(void *unused)
{
	CHECK(!*peerlane_last_error());
	FAILS(peerlane_file_sync(7), HANDLE);
	SAYS("0x7 is not an open file");
	return unused;
}

CASE(host_errors_say_why)
{
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request request = whole_file(manager, PEERLANE_HOST);
	struct peerlane_result result;
	char name[3000] = "";
	peerlane_file file;

	FAILS(peerlane_file_open(manager, "100%s absent", O_RDONLY, 0, &file), SYSTEM);
	EQUAL(errno, ENOENT);
	pthread_join(start(fail_differently, NULL), NULL);
	SAYS("100%s absent");

	FAILS(peerlane_file_adopt(manager, -1, &file), SYSTEM);
	EQUAL(errno, EBADF);
	FAILS(peerlane_file_open(manager, ".", O_RDONLY, 0, &file), SYSTEM);
	EQUAL(errno, EISDIR);

	OK(peerlane_file_adopt(manager, open("data", O_RDONLY), &request.file));
	FAILS(peerlane_write(&request, &result), SYSTEM);
	CHECK(result.sys_errno == EBADF && strstr(result.error, "/data"));

	/* Long texts are cut between characters, whichever byte the limit falls on. */
	for (int shift = 0; shift < 2; shift++) {
		strcpy(name, shift ? "x" : "");
		for (int i = 0; i < 1400; i++)
			strcat(name, "é");
		FAILS(peerlane_file_open(manager, name, O_RDONLY, 0, &file), SYSTEM);
		CHECK(!strcmp(strchr(peerlane_last_error(), 0) - 2, "é"));
	}
}

CASE(host_batch)
{
	enum { N = 200, PIECE = 5000 };
	static struct peerlane_request requests[N];
	static struct peerlane_result results[N];
	peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
	struct peerlane_request read = whole_file(manager, PEERLANE_HOST), write = { .op = PEERLANE_OP_WRITE };
	bool seen[N] = { false };
	peerlane_batch batch;
	size_t count;
	int fd, again;

	OK(peerlane_file_open(manager, "copy", O_RDWR | O_CREAT, 0600, &write.file));
	OK(peerlane_buffer_register(manager, data, SIZE, &write.buffer));
	for (int i = 0; i < N; i++) {
		requests[i] = i % 2 ? write : read;
		requests[i].file_offset = requests[i].buffer_offset = i * PIECE;
		requests[i].length = PIECE, requests[i].tag = i;
	}
	OK(peerlane_batch_create(manager, NULL, &batch));
	OK(peerlane_batch_fd(batch, &fd));
	CHECK(!readable(fd, 0));
	OK(peerlane_batch_submit(batch, requests, N));

	/* First one at a time: what is left behind must keep the descriptor readable. */
	for (size_t done = 0; done < N; done += count) {
		CHECK(readable(fd, 30000));
		OK(peerlane_batch_poll(batch, results, done < 20 ? 1 : N, &count));
		for (struct peerlane_result *r = results; r < results + count; r++) {
			CHECK(r->tag < N && !seen[r->tag] && !r->status && r->bytes == PIECE && r->latency_ns);
			seen[r->tag] = true;
		}
	}
	for (int spurious = 0; readable(fd, 50); spurious++) {
		OK(peerlane_batch_poll(batch, results, N, &count));
		CHECK(!count && spurious < 3);
	}
	for (int i = 0; i < N; i++) {
		if (i % 2) {
			requests[i].buffer = read.buffer;
			OK(peerlane_read(&requests[i], NULL));
		}
		CHECK(arrived(&requests[i]));
	}
	OK(peerlane_batch_fd(batch, &again));
	EQUAL(again, fd);
	OK(peerlane_batch_close(batch));
	EQUAL(fcntl(fd, F_GETFD), -1);

	/* A descriptor that is asked for late shows what is already waiting. */
	OK(peerlane_batch_create(manager, NULL, &batch));
	OK(peerlane_batch_submit(batch, &(struct peerlane_request){ .file = read.file, .buffer = read.buffer, .length = -1 }, 1));
	OK(peerlane_batch_fd(batch, &fd));
	CHECK(readable(fd, 0));
}

CASE(host_closing_leaves_no_descriptor)
{
	int before = 0, fd;

	/* The first round lets Go's runtime open those that it keeps. */
	for (int round = 0; round < 2; round++) {
		peerlane_manager manager = new_manager(PEERLANE_POLICY_AUTO);
		struct peerlane_request request;
		peerlane_batch batch;

		before = count_entries("/proc/self/fd");
		request = whole_file(manager, PEERLANE_HOST);
		OK(peerlane_batch_create(manager, NULL, &batch));
		OK(peerlane_batch_fd(batch, &fd));
		OK(peerlane_read(&request, NULL));
		OK(peerlane_batch_submit(batch, &request, 1));
		OK(peerlane_manager_close(manager));
	}
	EQUAL(count_entries("/proc/self/fd"), before);
}

enum { THREADS = 6, ROUNDS = 200 };
static peerlane_manager shared_manager;
static struct peerlane_request shared;
static peerlane_batch shared_batch;
static atomic_int collected, closes;

static void *share(void *index)
{
	struct peerlane_request request = shared;
	struct peerlane_result results[2];
	size_t count;

	request.length = 4000;
	for (int i = 0; i < ROUNDS; i++) {
		request.file_offset = 7 * i, request.buffer_offset = (uintptr_t)index * 8192;
		OK(peerlane_read(&request, NULL));
		CHECK(arrived(&request));
		/* Another thread may take this result, and must not leave this one asleep. */
		request.buffer_offset += 4096;
		OK(peerlane_batch_submit(shared_batch, &request, 1));
		OK(peerlane_batch_wait(shared_batch, results, COUNT(results), &count, PEERLANE_FOREVER));
		collected += count;
	}
	return NULL;
}

static void *use_until_closed(void *unused)
{
	struct peerlane_request request = shared;
	peerlane_batch batch;
	int status, fd;

	do
		status = peerlane_buffer_wrap(shared_manager, data, SIZE, &request.buffer) ?:
			 peerlane_batch_create(shared_manager, NULL, &batch) ?: peerlane_batch_fd(batch, &fd) ?:
			 peerlane_batch_submit(batch, &request, 1) ?: peerlane_read(&request, NULL) ?:
			 peerlane_batch_close(batch);
	while (!status && ++collected < 20);
	CHECK(!status || status == PEERLANE_ERR_HANDLE || status == PEERLANE_ERR_CANCELLED);
	closes += peerlane_manager_close(shared_manager) == PEERLANE_OK;
	return unused;
}

static void in_threads(void *(*run)(void *))
{
	pthread_t threads[THREADS];

	for (uintptr_t i = 0; i < THREADS; i++)
		threads[i] = start(run, (void *)i);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
}

CASE(host_threads)
{
	shared = whole_file(shared_manager = new_manager(PEERLANE_POLICY_AUTO), PEERLANE_HOST);
	OK(peerlane_batch_create(shared_manager, NULL, &shared_batch));
	in_threads(share);
	EQUAL(collected, THREADS * ROUNDS);
	collected = 0;
	in_threads(use_until_closed);
	EQUAL(closes, 1);
}
