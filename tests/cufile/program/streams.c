/* Cases about the stream-ordered calls. */
#include "program.h"

#define SOME (64 * KiB)

static struct call {
	size_t size;
	off_t file_offset, buffer_offset;
	ssize_t done;
} call;

#define ASYNC_WITH(c, function, file, base, stream) \
	function((file).handle, base, &(c).size, &(c).file_offset, &(c).buffer_offset, &(c).done, stream)
#define ASYNC(...) ASYNC_WITH(call, __VA_ARGS__)

static void change_arguments(void *unused)
{
	(void)unused;
	call.size = SOME;
	call.file_offset = 2 * SOME;
	call.buffer_offset = 3 * SOME;
}

/* The stream stays held, so a call that waited for it would hang. */
static void hold_and_change(CUstream stream)
{
	call = (struct call){ .size = 2 * SOME, .done = -7 };
	hold(stream);
	CUDA(cuLaunchHostFunc, P(stream), P(change_arguments), 0);
}

static void finish(CUstream stream)
{
	EQUAL(call.done, -7);
	let_go();
	CUDA(cuStreamSynchronize, P(stream));
}

/* A first transfer may wait for the GPU, to prove the drive, make a pool or load a kernel. */
static void warm_up(struct file in, struct file out, char *memory, CUstream stream, enum route route)
{
	call = (struct call){ .size = SOME };
	OK(ASYNC(cuFileReadAsync, in, memory, stream));
	OK(ASYNC(cuFileWriteAsync, out, memory, stream));
	CUDA(cuStreamSynchronize, P(stream));
	expect(CUFILE_READ, route, SOME);
	expect(CUFILE_WRITE, STAGED, SOME);
}

void test_stream_order(void)
{
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_RDWR | O_CREAT | O_TRUNC);
	char *memory = gpu_alloc(2 * MiB), *copy = memory + MiB, *host = calloc(4, SOME), *filled = memset(malloc(MiB), 0xee, MiB);
	CUstream stream = new_stream();

	memcpy(filled + 3 * SOME, data + 2 * SOME, SOME);
	for (int registered = 0; registered < 2; registered++) {
		if (registered)
			OK(cuFileBufRegister(memory, 2 * MiB, 0));
		warm_up(in, out, memory, stream, registered ? DIRECT : RELAY);
		TRUE(!ftruncate(out.fd, 0));

		/* A fill before the read, a copy after it, and a write of that copy. */
		hold_and_change(stream);
		CUDA(cuMemsetD8Async, P(memory), 0xee, MiB, P(stream));
		OK(ASYNC(cuFileReadAsync, in, memory, stream));
		CUDA(cuMemcpyDtoDAsync_v2, P(copy), P(memory), MiB, P(stream));
		OK(ASYNC(cuFileWriteAsync, out, copy, stream));
		CUDA(cuMemsetD8Async, P(copy), 0, MiB, P(stream));
		finish(stream);
		EQUAL(call.done, SOME);
		TRUE(gpu_holds(memory, filled, MiB) && file_holds("out", 2 * SOME, data + 2 * SOME, SOME));
		EQUAL(lseek(out.fd, 0, SEEK_END), 3 * SOME);
		expect(CUFILE_READ, registered ? DIRECT : RELAY, SOME);
		expect(CUFILE_WRITE, STAGED, SOME);
	}

	/* Fixed arguments are read at once, and the others late. */
	OK(cuFileStreamRegister(stream, CU_FILE_STREAM_FIXED_FILE_SIZE | CU_FILE_STREAM_FIXED_BUF_OFFSET));
	hold_and_change(stream);
	OK(ASYNC(cuFileReadAsync, in, memory, stream));
	finish(stream);
	EQUAL(call.done, 2 * SOME);
	TRUE(gpu_holds(memory, data + 2 * SOME, 2 * SOME));
	expect(CUFILE_READ, DIRECT, 2 * SOME);
	OK(cuFileStreamDeregister(stream));

	/* The default streams, with host memory. */
	for (int i = 0; i < 2; i++) {
		CUstream standard = i ? CU_STREAM_PER_THREAD : NULL;

		memset(host, 0, 4 * SOME);
		hold_and_change(standard);
		OK(ASYNC(cuFileReadAsync, in, host, standard));
		finish(standard);
		TRUE(call.done == SOME && !memcmp(host + 3 * SOME, data + 2 * SOME, SOME) && !host[0]);
		expect(CUFILE_READ, HOST, SOME);
	}

	/* The thread needs no context. */
	hold_and_change(stream);
	CUDA(cuCtxSetCurrent, 0);
	OK(ASYNC(cuFileReadAsync, in, copy, stream));
	use_gpu();
	finish(stream);
	TRUE(gpu_holds(copy + 3 * SOME, data + 2 * SOME, SOME));
	expect(CUFILE_READ, DIRECT, SOME);

	ANSWERS(cuFileStreamRegister(stream, 16), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileStreamDeregister(stream), CU_FILE_INVALID_VALUE);
	CUDA(cuStreamDestroy_v2, P(stream));
	OK(cuFileBufDeregister(memory));
	gpu_free(memory);
	free(host);
	free(filled);
	close_file(in);
	close_file(out);
}

/* A write takes its size from the count of the read before it, which meets the end of the file. */
void test_stream_chain(void)
{
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_RDWR | O_CREAT | O_TRUNC);
	char *memory = gpu_alloc(2 * MiB);
	CUstream stream = new_stream();

	/* The rest of the file's last sector must not reach the buffer. */
	OK(cuFileBufRegister(memory, 2 * MiB, 0));
	/* With 0 in the count at first, the write cannot know its greatest size, and waits. */
	for (ssize_t first = 0; first <= (ssize_t)SOME; first += SOME) {
		ssize_t written = -7;

		gpu_put(memory, data, SOME);
		CUDA(cuStreamSynchronize, 0);
		call = (struct call){ .size = SOME, .file_offset = WHOLE, .done = first };
		OK(ASYNC(cuFileReadAsync, in, memory, stream));
		OK(cuFileWriteAsync(out.handle, memory, (size_t *)&call.done, &call.buffer_offset, &call.buffer_offset, &written, stream));
		CUDA(cuStreamSynchronize, P(stream));
		TRUE(call.done == TAIL && written == TAIL && lseek(out.fd, 0, SEEK_END) == TAIL);
		TRUE(file_holds("out", 0, data + WHOLE, TAIL) && gpu_holds(memory + TAIL, data + TAIL, SOME - TAIL));
		TRUE(!ftruncate(out.fd, 0));
		expect(CUFILE_READ, RELAY, TAIL);
		expect(CUFILE_WRITE, STAGED, TAIL);
	}
	OK(cuFileBufDeregister(memory));
	CUDA(cuStreamDestroy_v2, P(stream));
	gpu_free(memory);
	close_file(in);
	close_file(out);
}

/* LMCache takes a call's success for a valid request. */
void test_stream_refusals(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = gpu_alloc(2 * MiB), *zeros = calloc(1, MiB);
	CUstream stream = new_stream();
	struct call grown = { .size = 10 }, moved = grown, negative = grown;

	OK(cuFileBufRegister(memory, SOME, 0));
	call = (struct call){ .size = SOME + 1 };
	ANSWERS(ASYNC(cuFileReadAsync, in, memory, stream), CU_FILE_INVALID_MAPPING_RANGE);
	EQUAL(call.done, -CU_FILE_INVALID_MAPPING_RANGE);
	call = (struct call){ .size = 1, .file_offset = -1 };
	ANSWERS(ASYNC(cuFileReadAsync, in, memory, stream), CU_FILE_INVALID_VALUE);
	call = (struct call){ .size = 1, .file_offset = DATA_SIZE, .done = -7 };
	OK(ASYNC(cuFileReadAsync, in, memory, stream));
	CUDA(cuStreamSynchronize, P(stream));
	EQUAL(call.done, 0);

	/* What no later argument could mend is refused without waiting. */
	hold(stream);
	ANSWERS(ASYNC(cuFileWriteAsync, in, memory, stream), CU_FILE_INVALID_FILE_OPEN_FLAG);
	EQUAL(call.done, -CU_FILE_INVALID_FILE_OPEN_FLAG);
	ANSWERS(ASYNC(cuFileReadAsync, in, NULL, stream), CU_FILE_INVALID_VALUE);
	ANSWERS(ASYNC(cuFileReadAsync, ((struct file){ .handle = &call }), memory, stream), CU_FILE_HANDLE_NOT_REGISTERED);
	OK(cuFileStreamRegister(stream, 15));
	call = (struct call){ .size = SOME + 1 };
	ANSWERS(ASYNC(cuFileReadAsync, in, memory, stream), CU_FILE_INVALID_MAPPING_RANGE);
	OK(cuFileStreamDeregister(stream));

	/* Arguments that go wrong later show in the count. */
	OK(ASYNC_WITH(grown, cuFileReadAsync, in, memory, stream));
	OK(ASYNC_WITH(moved, cuFileReadAsync, in, memory, stream));
	OK(ASYNC_WITH(negative, cuFileReadAsync, in, memory, stream));
	grown.size++;
	moved.buffer_offset = SOME - 9;
	negative.file_offset = -1;
	let_go();
	CUDA(cuStreamSynchronize, P(stream));
	EQUAL(grown.done, -CU_FILE_INVALID_VALUE);
	EQUAL(moved.done, -CU_FILE_INVALID_MAPPING_RANGE);
	EQUAL(negative.done, -CU_FILE_INVALID_VALUE);
	TRUE(gpu_holds(memory, zeros, MiB));

	CUDA(cuStreamDestroy_v2, P(stream));
	OK(cuFileBufDeregister(memory));
	gpu_free(memory);
	free(zeros);
	close_file(in);
}

/* A thread that has made no CUDA call yet may name its default stream in any of three ways. It could not wait for that, so the call does. */
void test_no_context(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = gpu_alloc(2 * MiB);
	CUstream streams[] = { NULL, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD };

	CUDA(cuCtxSetCurrent, 0);
	call.size = SOME;
	for (size_t i = 0; i < LENGTH(streams); i++) {
		call.file_offset = call.buffer_offset = call.done = i * SOME + 4096;
		OK(ASYNC(cuFileReadAsync, in, memory, streams[i]));
		EQUAL(call.done, SOME);
		expect(CUFILE_READ, RELAY, SOME);
	}
	use_gpu();
	TRUE(gpu_holds(memory + 4096, data + 4096, LENGTH(streams) * SOME));
	gpu_free(memory);
	close_file(in);
}

static void linger(void *unused)
{
	(void)unused;
	usleep(200000);
}

/* Everything is closed while a write waits in its stream. */
void test_close_behind_stream(void)
{
	struct file out = open_file("out", O_WRONLY | O_CREAT | O_TRUNC);
	char *memory = gpu_alloc(2 * MiB);
	CUstream stream = new_stream();

	gpu_put(memory, data, SOME);
	CUDA(cuStreamSynchronize, 0);
	OK(cuFileBufRegister(memory, 2 * MiB, 0));
	call = (struct call){ .size = SOME };
	CUDA(cuLaunchHostFunc, P(stream), P(linger), 0);
	OK(ASYNC(cuFileWriteAsync, out, memory, stream));
	OK(cuFileBufDeregister(memory));
	close_file(out);
	while (cuFileUseCount())
		OK(cuFileDriverClose());
	TRUE(call.done == SOME && file_holds("out", 0, data, SOME));
	expect(CUFILE_WRITE, STAGED, SOME);
	CUDA(cuStreamDestroy_v2, P(stream));
	gpu_free(memory);
}

/* Under a setting that keeps the call from being queued, it still keeps the stream's order. */
void test_unqueued(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = gpu_alloc(2 * MiB);
	CUstream stream = new_stream();

	call = (struct call){ .size = 2 * SOME };
	CUDA(cuLaunchHostFunc, P(stream), P(linger), 0);
	CUDA(cuLaunchHostFunc, P(stream), P(change_arguments), 0);
	OK(ASYNC(cuFileReadAsync, in, memory, stream));
	TRUE(call.done == SOME && gpu_holds(memory + 3 * SOME, data + 2 * SOME, SOME));
	close_file(in);
}

/* Far more streams than the relay pool has slabs wait for one event. This needs the direct route. */
void test_many_streams(void)
{
	enum { STREAMS = 40 };
	struct file in = open_file("data", O_RDONLY);
	char *memory = gpu_alloc(2 * MiB);
	struct call calls[STREAMS];
	CUstream first = new_stream();
	CUevent event;

	OK(cuFileBufRegister(memory, 2 * MiB, 0));
	CUDA(cuEventCreate, P(&event), 0);
	hold(first);
	CUDA(cuEventRecord, P(event), P(first));
	for (int i = 0; i < STREAMS; i++) {
		CUstream stream = new_stream();

		calls[i] = (struct call){ 4096, i * 4096, i * 4096, -7 };
		CUDA(cuStreamWaitEvent, P(stream), P(event), 0);
		OK(cuFileStreamRegister(stream, 15));
		OK(ASYNC_WITH(calls[i], cuFileReadAsync, in, memory, stream));
		expect(CUFILE_READ, DIRECT, 4096);
	}
	let_go();
	CUDA(cuCtxSynchronize, 0);
	for (int i = 0; i < STREAMS; i++)
		EQUAL(calls[i].done, 4096);
	TRUE(gpu_holds(memory, data, STREAMS * 4096));
	OK(cuFileBufDeregister(memory));
	gpu_free(memory);
	close_file(in);
}

/* The program has a context of its own, in which the pool grows behind the held stream. */
void test_own_context(void)
{
	struct file in = open_file("data", O_RDONLY);
	CUcontext context;
	CUstream stream;
	char *memory;

	CUDA(cuInit, 0);
	CUDA(cuCtxCreate_v2, P(&context), 0, 0);
	CUDA(cuMemAlloc_v2, P(&memory), 64 * MiB);
	stream = new_stream();
	for (size_t size = 1; size <= 64 * MiB; size *= 64 * MiB) {
		call = (struct call){ .size = size, .done = -7 };
		if (size > 1)
			hold(stream);
		OK(ASYNC(cuFileReadAsync, in, memory, stream));
		if (size > 1)
			let_go();
		CUDA(cuStreamSynchronize, P(stream));
	}
	TRUE(call.done == DATA_SIZE && gpu_holds(memory, data, DATA_SIZE));
	close_file(in);
}

/* Only the start of the registered range is mapped. */
void test_growing_segment(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *segment = segment_alloc(2);
	CUstream stream = new_stream();
	struct call beyond = { .size = SOME };

	OK(cuFileBufRegister(segment, 8 * PIECE, 0));
	hold_and_change(stream);
	OK(ASYNC(cuFileReadAsync, in, segment, stream));
	OK(ASYNC_WITH(beyond, cuFileReadAsync, in, segment, stream));
	beyond.buffer_offset = 2 * PIECE - 1;
	finish(stream);
	TRUE(call.done == SOME && gpu_holds(segment + 3 * SOME, data + 2 * SOME, SOME));
	EQUAL(beyond.done, -CU_FILE_INVALID_VALUE);
	close_file(in);
}

/* This needs the stand-in, since the green context has no resources. */
void test_green_stream(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = gpu_alloc(2 * MiB);
	CUstream stream;
	void *green;

	CUDA(cuStreamSynchronize, 0);
	CUDA(cuGreenCtxCreate, P(&green), 0, 0, CU_GREEN_CTX_DEFAULT_STREAM);
	CUDA(cuGreenCtxStreamCreate, P(&stream), P(green), CU_STREAM_NON_BLOCKING, 0);
	call = (struct call){ .done = -7 };
	OK(ASYNC(cuFileReadAsync, in, memory, stream));
	EQUAL(call.done, 0);
	hold_and_change(stream);
	OK(ASYNC(cuFileReadAsync, in, memory, stream));
	finish(stream);
	TRUE(call.done == SOME && gpu_holds(memory + 3 * SOME, data + 2 * SOME, SOME));
	close_file(in);
}

void test_capturing(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = gpu_alloc(2 * MiB);
	CUstream stream = new_stream();
	size_t nodes = 1;
	void *graph;

	call = (struct call){ .size = 10 };
	CUDA(cuStreamBeginCapture_v2, P(stream), CU_STREAM_CAPTURE_MODE_GLOBAL);
	ANSWERS(ASYNC(cuFileReadAsync, in, memory, stream), CU_FILE_ASYNC_NOT_SUPPORTED);
	EQUAL(call.done, -CU_FILE_ASYNC_NOT_SUPPORTED);
	CUDA(cuStreamEndCapture, P(stream), P(&graph));
	CUDA(cuGraphGetNodes, P(graph), 0, P(&nodes));
	EQUAL(nodes, 0);
	close_file(in);
}
