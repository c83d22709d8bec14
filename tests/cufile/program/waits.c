/* Cases about the GPU work that the other calls wait for. */
#include <pthread.h>

#include "program.h"

#define SOME (64 * KiB)

static void linger(void *unused)
{
	(void)unused;
	usleep(200000);
}

static void fill_late(char *memory, int byte, CUstream stream)
{
	CUDA(cuLaunchHostFunc, P(stream), P(linger), 0);
	CUDA(cuMemsetD8Async, P(memory), byte, SOME, P(stream));
}

/* Each kind of read in turn. */
static void reads(int kind, struct file in, char *memory)
{
	CUfileIOParams_t one = entry(CUFILE_READ, in, memory, SOME, kind * SOME, 0);
	CUfileBatchHandle_t batch;
	CUfileIOEvents_t event;
	unsigned count = 1;

	if (kind == 0) {
		EQUAL(cuFileRead(in.handle, memory, SOME, 0, 0), SOME);
	} else if (kind == 1) {
		OK(cuFileBatchIOSetUp(&batch, 1));
		OK(cuFileBatchIOSubmit(batch, 1, &one, 0));
		OK(cuFileBatchIOGetStatus(batch, 1, &count, &event, NULL));
		EQUAL(event.ret, SOME);
		cuFileBatchIODestroy(batch);
	} else {
		EQUAL(cuFileReadv(in.handle, &(CUfileIOVec_t){ memory, SOME }, 1, kind * SOME, 0), SOME);
	}
}
#define KINDS 3

/* The held stream stands for a kernel that runs until the loader has done its part. */
void test_reads_wait_for_one_stream(void)
{
	struct file in = open_file("data", O_RDONLY);
	char *memory = gpu_alloc(2 * MiB), *pinned;
	CUstream training = new_stream();

	CUDA(cuMemHostAlloc, P(&pinned), SOME, 0);
	for (int kind = 0; kind < KINDS; kind++) {
		fill_late(memory, 0xee, NULL);
		reads(kind, in, memory);
		TRUE(gpu_holds(memory, data + kind * SOME, SOME));
		fill_late(pinned, 0xee, NULL);
		reads(kind, in, pinned);
		CUDA(cuCtxSynchronize, 0);
		TRUE(!memcmp(pinned, data + kind * SOME, SOME));

		hold(training);
		reads(kind, in, memory);
		reads(kind, in, pinned);
		let_go();
		expect(CUFILE_READ, RELAY, 2 * SOME);
		expect(CUFILE_READ, HOST, 2 * SOME);
	}
	CUDA(cuStreamDestroy_v2, P(training));
	CUDA(cuMemFreeHost, P(pinned));
	gpu_free(memory);
	close_file(in);
}

static void saves_after(CUstream stream, struct file out, char *memory)
{
	static char want[SOME];

	fill_late(memory, ++want[0], stream);
	EQUAL(cuFileWrite(out.handle, memory, SOME, 0, 0), SOME);
	TRUE(file_holds("out", 0, memset(want, want[0], SOME), SOME));
	expect(CUFILE_WRITE, STAGED, SOME);
}

void test_writes_wait_for_all(void)
{
	struct file out = open_file("out", O_WRONLY | O_CREAT | O_TRUNC);
	char *memory = gpu_alloc(2 * MiB);
	CUstream stream = new_stream();

	saves_after(stream, out, memory);
	CUDA(cuStreamDestroy_v2, P(stream));
	gpu_free(memory);
	close_file(out);
}

/* This needs PEERLANE_CUFILE_WRITE_WAIT=stream. */
void test_short_write_wait(void)
{
	struct file out = open_file("out", O_WRONLY | O_CREAT | O_TRUNC);
	char *memory = gpu_alloc(2 * MiB);

	saves_after(NULL, out, memory);
	hold(new_stream());
	saves_after(NULL, out, memory);
	let_go();
	close_file(out);
}

struct loader {
	char *memory;
	CUstream stream;
};

static void *load(void *argument)
{
	const struct loader *l = argument;
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_WRONLY | O_CREAT);
	off_t zero = 0;
	ssize_t done = 0, none = 1;

	use_gpu();
	OK(cuFileBufRegister(l->memory, 2 * MiB, 0));
	for (int kind = 0; kind < KINDS; kind++)
		reads(kind, in, l->memory);
	EQUAL(cuFileWrite(out.handle, l->memory, SOME, 0, 0), SOME);
	/* The first is queued, and the second waits for it. */
	OK(cuFileReadAsync(in.handle, l->memory, &(size_t){ SOME }, &zero, &zero, &done, l->stream));
	OK(cuFileReadAsync(in.handle, l->memory, &(size_t){ 0 }, &zero, &zero, &none, l->stream));
	TRUE(done == SOME && !none);
	OK(cuFileBufDeregister(l->memory));
	close_file(in);
	close_file(out);
	OK(cuFileDriverClose());
	return NULL;
}

/* Another thread goes through the driver's whole life during a capture. This needs the same variable. */
void test_beside_capture(void)
{
	struct loader loader = { gpu_alloc(2 * MiB), new_stream() };

	for (int flags = 0; flags <= CU_STREAM_NON_BLOCKING; flags++) {
		CUstream captured;
		pthread_t thread;
		void *graph;

		CUDA(cuStreamCreate, P(&captured), flags);
		CUDA(cuStreamBeginCapture_v2, P(captured), CU_STREAM_CAPTURE_MODE_GLOBAL);
		TRUE(!pthread_create(&thread, NULL, load, &loader) && !pthread_join(thread, NULL));
		CUDA(cuStreamEndCapture, P(captured), P(&graph));
		TRUE(gpu_holds(loader.memory, data, SOME));
	}
}
