/* Cases about threads and streams. */
#include <pthread.h>
#include <semaphore.h>

#include "program.h"

#define SOME (64 * KiB)
#define THREADS 8
#define ROUNDS 4

static char *shared;
static sem_t gate;

static void wait_at_gate(void *unused)
{
	(void)unused;
	while (sem_wait(&gate))
		;
}

/* These threads have no CUDA context, and each registers what it uses while the others transfer. */
static void *work(void *argument)
{
	size_t index = (uintptr_t)argument;
	char *mine = shared + index * ROUNDS * SOME;

	for (int round = 0; round < ROUNDS; round++) {
		struct file in = open_file("data", O_RDONLY);

		if (round % 2)
			OK(cuFileBufRegister(mine, ROUNDS * SOME, 0));
		EQUAL(cuFileRead(in.handle, mine, SOME, mine - shared + round * SOME, round * SOME), SOME);
		expect(CUFILE_READ, round % 2 ? DIRECT : RELAY, SOME);
		if (round % 2)
			OK(cuFileBufDeregister(mine));
		close_file(in);
	}
	return NULL;
}

static void *read_behind_gate(void *handle)
{
	EQUAL(cuFileRead(handle, shared, SOME, SOME, 0), SOME);
	expect(CUFILE_READ, RELAY, SOME);
	return NULL;
}

void test_threads(void)
{
	pthread_t threads[THREADS];
	struct file in = open_file("data", O_RDONLY), other;
	char byte;

	shared = gpu_alloc(4 * MiB);
	/* This keeps the allocation's one pin from coming and going. */
	OK(cuFileBufRegister(shared + 3 * MiB, 1, 0));
	for (uintptr_t i = 0; i < THREADS; i++)
		TRUE(!pthread_create(&threads[i], NULL, work, (void *)i));
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	TRUE(gpu_holds(shared, data, THREADS * ROUNDS * SOME));
	OK(cuFileBufDeregister(shared + 3 * MiB));

	/* One transfer is stuck behind GPU work. A lock held across it would hang the calls that follow. */
	sem_init(&gate, 0, 0);
	CUDA(cuLaunchHostFunc, 0, P(wait_at_gate), 0);
	TRUE(!pthread_create(&threads[0], NULL, read_behind_gate, in.handle));
	usleep(100000);
	other = open_file("data", O_RDONLY);
	OK(cuFileBufRegister(&byte, 1, 0));
	EQUAL(cuFileRead(in.handle, &byte, 1, 0, 0), 1);
	expect(CUFILE_READ, HOST, 1);
	OK(cuFileBufDeregister(&byte));
	close_file(other);
	sem_post(&gate);
	pthread_join(threads[0], NULL);
	TRUE(gpu_holds(shared, data + SOME, SOME));
	gpu_free(shared);
	close_file(in);
}

static struct {
	size_t size;
	off_t file_offset, buffer_offset;
	ssize_t done;
} call;

#define ASYNC(function, file, base, stream) \
	function((file).handle, base, &call.size, &call.file_offset, &call.buffer_offset, &call.done, stream)

/* Slow, so that the call that follows it in the stream has long been made. */
static void change_arguments(void *unused)
{
	(void)unused;
	usleep(200000);
	call.size = SOME;
	call.file_offset = 2 * SOME;
	call.buffer_offset = 3 * SOME;
}

static void queue_change(CUstream stream)
{
	call.size = 2 * SOME;
	call.file_offset = call.buffer_offset = call.done = 0;
	CUDA(cuLaunchHostFunc, P(stream), P(change_arguments), 0);
}

void test_stream_order(void)
{
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_RDWR | O_CREAT | O_TRUNC);
	char *memory = gpu_alloc(2 * MiB), *copy = memory + MiB, *host = malloc(4 * SOME);
	CUstream stream, stuck;

	OK(cuFileBufRegister(memory, 2 * MiB, 0));
	CUDA(cuStreamCreate, P(&stream), CU_STREAM_NON_BLOCKING);
	CUDA(cuStreamCreate, P(&stuck), CU_STREAM_NON_BLOCKING);

	/* A fill before the read, a copy after it, and a write of that copy. */
	CUDA(cuMemsetD8Async, P(memory), 0xee, MiB, P(stream));
	queue_change(stream);
	OK(ASYNC(cuFileReadAsync, in, memory, stream));
	CUDA(cuMemcpyDtoDAsync_v2, P(copy), P(memory), MiB, P(stream));
	OK(ASYNC(cuFileWriteAsync, out, copy, stream));
	CUDA(cuMemsetD8Async, P(copy), 0, MiB, P(stream));
	CUDA(cuStreamSynchronize, P(stream));
	EQUAL(call.done, SOME);
	TRUE(file_holds("out", 2 * SOME, data + 2 * SOME, SOME));
	expect(CUFILE_READ, DIRECT, SOME);
	expect(CUFILE_WRITE, STAGED, SOME);

	/* Fixed arguments are read at once, and the others late. */
	OK(cuFileStreamRegister(stream, CU_FILE_STREAM_FIXED_FILE_SIZE | CU_FILE_STREAM_FIXED_BUF_OFFSET));
	queue_change(stream);
	OK(ASYNC(cuFileReadAsync, in, memory, stream));
	CUDA(cuStreamSynchronize, P(stream));
	EQUAL(call.done, 2 * SOME);
	TRUE(gpu_holds(memory, data + 2 * SOME, 2 * SOME));
	expect(CUFILE_READ, DIRECT, 2 * SOME);
	OK(cuFileStreamDeregister(stream));

	/* The default stream, with host memory. */
	queue_change(NULL);
	OK(ASYNC(cuFileReadAsync, in, host, NULL));
	CUDA(cuStreamSynchronize, 0);
	TRUE(call.done == SOME && !memcmp(host + 3 * SOME, data + 2 * SOME, SOME));
	expect(CUFILE_READ, HOST, SOME);

	/* Another stream's work is not waited for, and the thread needs no context. */
	sem_init(&gate, 0, 0);
	CUDA(cuLaunchHostFunc, P(stuck), P(wait_at_gate), 0);
	OK(ASYNC(cuFileReadAsync, in, memory, CU_STREAM_PER_THREAD));
	expect(CUFILE_READ, DIRECT, SOME);
	CUDA(cuCtxSetCurrent, 0);
	OK(ASYNC(cuFileReadAsync, in, copy, stream));
	sem_post(&gate);
	use_gpu();
	CUDA(cuCtxSynchronize, 0);
	TRUE(gpu_holds(copy + 3 * SOME, data + 2 * SOME, SOME));
	expect(CUFILE_READ, DIRECT, SOME);

	OK(ASYNC(cuFileWriteAsync, in, memory, stream));
	EQUAL(call.done, -CU_FILE_INVALID_FILE_OPEN_FLAG);
	ANSWERS(ASYNC(cuFileReadAsync, in, NULL, stream), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileStreamRegister(stream, 16), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileStreamDeregister(stream), CU_FILE_INVALID_VALUE);
	CUDA(cuStreamDestroy_v2, P(stream));
	CUDA(cuStreamDestroy_v2, P(stuck));
	OK(cuFileBufDeregister(memory));
	gpu_free(memory);
	free(host);
	close_file(in);
	close_file(out);
}

/* A thread that has made no CUDA call yet may name its default stream in any of three ways. */
void test_no_context(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = gpu_alloc(2 * MiB);
	CUstream streams[] = { NULL, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD };

	CUDA(cuCtxSetCurrent, 0);
	call.size = SOME;
	for (size_t i = 0; i < LENGTH(streams); i++) {
		call.file_offset = call.buffer_offset = i * SOME;
		OK(ASYNC(cuFileReadAsync, in, memory, streams[i]));
		EQUAL(call.done, SOME);
		expect(CUFILE_READ, RELAY, SOME);
	}
	use_gpu();
	TRUE(gpu_holds(memory, data, LENGTH(streams) * SOME));
	gpu_free(memory);
	close_file(in);
}
