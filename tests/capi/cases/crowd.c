// SPDX-License-Identifier: Apache-2.0
/* The descriptors and threads of the library do not grow with the number of threads that call it. */
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include "cases.h"

enum { CALLERS = 1000, PIECE = 256 << 10 };

static peerlane_manager manager;
static struct peerlane_request common;
static pthread_barrier_t together;
static atomic_int finished, first_call_sleeps;
static void (*work)(struct peerlane_request *);

/* It stays until all have finished: the kernel keeps io_uring's workers for as long as their thread. */
static void *call(void *number)
{
	struct peerlane_request request = common;
	struct rusage before, after;
	uint64_t size;

	pthread_barrier_wait(&together);
	getrusage(RUSAGE_THREAD, &before);
	OK(peerlane_file_size(request.file, &size));
	getrusage(RUSAGE_THREAD, &after);
	first_call_sleeps += after.ru_nvcsw - before.ru_nvcsw;

	request.file_offset = request.buffer_offset = (uintptr_t)number % (SIZE / PIECE) * PIECE;
	pthread_barrier_wait(&together);
	work(&request);
	finished++;
	pthread_barrier_wait(&together);
	return NULL;
}

static int most(int a, int b)
{
	return a > b ? a : b;
}

static void crowd(int gpu, uint64_t length, void (*each)(struct peerlane_request *))
{
	static pthread_t callers[CALLERS];
	int descriptors = 0, threads = 0;
	struct rlimit limit;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
	common = whole_file(manager = new_manager(PEERLANE_POLICY_AUTO), gpu);
	OK(peerlane_buffer_copy_in(common.buffer, 0, data, SIZE));
	common.length = length, work = each;
	pthread_barrier_init(&together, NULL, CALLERS + 1);
	for (uintptr_t i = 0; i < CALLERS; i++)
		callers[i] = start(call, (void *)i);
	pthread_barrier_wait(&together);
	pthread_barrier_wait(&together);
	for (bool last = false; !last; usleep(10000)) {
		last = finished == CALLERS;
		descriptors = most(descriptors, count_entries("/proc/self/fd"));
		threads = most(threads, count_entries("/proc/self/task") - CALLERS);
	}
	pthread_barrier_wait(&together);
	for (int i = 0; i < CALLERS; i++)
		pthread_join(callers[i], NULL);
	fprintf(stderr, "%d descriptors, %d threads, %d sleeps in first calls\n", descriptors, threads, first_call_sleeps);
	CHECK(descriptors < 300);
	CHECK(threads < 900);
	CHECK(first_call_sleeps < 20 * CALLERS);
	common.length = SIZE;
	OK(peerlane_read(&common, NULL));
	CHECK(arrived(&common));
}

static void do_read(struct peerlane_request *request)
{
	struct peerlane_result result;

	OK(peerlane_read(request, &result));
	EQUAL(result.bytes, request->length);
}

static void read_direct(struct peerlane_request *request)
{
	request->flags = PEERLANE_BYPASS_CACHE;
	do_read(request);
}

static void do_write(struct peerlane_request *request)
{
	OK(peerlane_write(request, NULL));
}

/* Each batch's write asks for a thread. */
static void use_a_batch(struct peerlane_request *request)
{
	peerlane_batch batch;

	request->op = PEERLANE_OP_WRITE;
	OK(peerlane_batch_create(manager, NULL, &batch));
	OK(peerlane_batch_submit(batch, request, 1));
	OK(next_result(batch).status);
}

CASE(host_a_crowd_reads_the_cache) { crowd(PEERLANE_HOST, PIECE, do_read); }
CASE(host_a_crowd_reads_the_drive) { crowd(PEERLANE_HOST, PIECE, read_direct); }
CASE(host_a_crowd_writes) { crowd(PEERLANE_HOST, 5000, do_write); }
CASE(host_a_crowd_has_batches) { crowd(PEERLANE_HOST, 4096, use_a_batch); }

static sem_t go_on;

static void hold_the_stream(void *unused)
{
	(void)unused;
	while (sem_wait(&go_on))
		;
}

static void *read_after_the_stream(void *unused)
{
	struct peerlane_request request = common;

	pthread_barrier_wait(&together);
	do_read(&request);
	finished++;
	return unused;
}

static void *do_everything_else(void *unused)
{
	struct peerlane_request request = whole_file(manager, PEERLANE_HOST);
	peerlane_batch batch;

	read_direct(&request);
	OK(peerlane_batch_create(manager, NULL, &batch));
	OK(peerlane_batch_submit(batch, &request, 1));
	OK(peerlane_batch_cancel(batch));
	OK(peerlane_batch_close(batch));
	OK(peerlane_file_close(request.file));
	EQUAL(finished, 0);
	sem_post(&go_on);
	return unused;
}

/* There are more of them than there are rings, or workers for a drive. */
CASE(gpu_a_waiting_crowd_holds_up_nobody)
{
	pthread_t callers[150];

	start_cuda();
	common = whole_file(manager = new_manager(PEERLANE_POLICY_AUTO), 0);
	common.length = 4096;
	do_read(&common);
	sem_init(&go_on, 0, 0);
	CU(cuStreamCreate, &common.stream, 1);
	CU(cuLaunchHostFunc, common.stream, hold_the_stream, NULL);
	pthread_barrier_init(&together, NULL, COUNT(callers) + 1);
	for (size_t i = 0; i < COUNT(callers); i++)
		callers[i] = start(read_after_the_stream, NULL);
	pthread_barrier_wait(&together);
	usleep(100000);
	pthread_join(start(do_everything_else, NULL), NULL);
	for (size_t i = 0; i < COUNT(callers); i++)
		pthread_join(callers[i], NULL);
	CHECK(arrived(&common));
}
