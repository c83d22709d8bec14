/* The calls that each program makes, in its order and with its habits, as its source shows them. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "program.h"

/* Some programs look their calls up, and must find the library that the others are linked with. */
static void looks_up(const char *name, const char *calls)
{
	void *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
	char *list = strdup(calls), symbol[64];

	TRUE(library && dlsym(library, "cuFileRead") == (void *)cuFileRead);
	for (char *call = strtok(list, " "); library && call; call = strtok(NULL, " ")) {
		snprintf(symbol, sizeof(symbol), "cuFile%s", call);
		compare(dlsym(library, symbol) != NULL, true, symbol, __FILE__, __LINE__);
	}
	free(list);
	if (library)
		dlclose(library);
}

#define CORE "HandleRegister HandleDeregister BufRegister BufDeregister Read "

/* No driver open. Storages lie side by side in a segment, and registering them is optional. */
void test_pytorch(void)
{
	char *segment = segment_alloc(3), *saved = segment + 4096, *loaded = saved + 5 * MiB / 2;
	struct file file = open_file("checkpoint", O_RDWR | O_CREAT | O_TRUNC | O_DIRECT);

	gpu_put(saved, data, 2 * MiB);
	OK(cuFileBufRegister(saved, 2 * MiB, 0));
	OK(cuFileBufRegister(loaded, 2 * MiB, 0));
	EQUAL(cuFileWrite(file.handle, saved, 2 * MiB, 4096, 0), 2 * MiB);
	TRUE(file_holds("checkpoint", 4096, data, 2 * MiB));
	EQUAL(cuFileRead(file.handle, loaded, 2 * MiB, 4096, 0), 2 * MiB);
	TRUE(gpu_holds(loaded, data, 2 * MiB));
	expect(CUFILE_WRITE, STAGED, 2 * MiB); /* no aligned 2 MiB of the file is whole */
	expect(CUFILE_READ, DIRECT, 2 * MiB);
	OK(cuFileBufDeregister(saved));
	OK(cuFileBufDeregister(loaded));

	EQUAL(cuFileRead(file.handle, loaded, MiB, 4096 + MiB, 0), MiB);
	TRUE(gpu_holds(loaded, data + MiB, MiB));
	expect(CUFILE_READ, RELAY, MiB);
	close_file(file);
}

struct task {
	pthread_t thread;
	CUfileHandle_t handle;
	char *base;
	size_t size;
	off_t file_offset, buffer_offset;
	ssize_t count;
};

static void *run_task(void *argument)
{
	struct task *t = argument;

	t->count = cuFileRead(t->handle, t->base, t->size, t->file_offset, t->buffer_offset);
	return NULL;
}

static size_t run_tasks(struct task *tasks, int count)
{
	size_t total = 0;

	for (int i = 0; i < count; i++)
		TRUE(!pthread_create(&tasks[i].thread, NULL, run_task, &tasks[i]));
	for (int i = 0; i < count; i++) {
		pthread_join(tasks[i].thread, NULL);
		total += tasks[i].count;
	}
	return total;
}

/* It registers whole allocations, cuts reads into tasks for a pool, and has streams and batches. */
void test_kvikio(void)
{
	char *memory = gpu_alloc(4 * MiB);
	size_t size = MiB;
	off_t file_offset = 4 * MiB, buffer_offset = 3 * MiB;
	CUfileDrvProps_t properties;
	CUfileBatchHandle_t batch;
	CUfileIOParams_t last;
	CUfileIOEvents_t event;
	struct task tasks[2];
	struct file file;
	unsigned count = 1;
	CUstream stream;
	ssize_t done = 0;

	looks_up("libcufile.so.0", CORE "Write DriverOpen DriverClose_v2 DriverGetProperties DriverSetPollMode "
		 "DriverSetMaxCacheSize DriverSetMaxPinnedMemSize GetVersion BatchIOSetUp BatchIOSubmit BatchIOGetStatus "
		 "BatchIOCancel BatchIODestroy ReadAsync WriteAsync StreamRegister StreamDeregister");
	OK(cuFileDriverOpen());
	OK(cuFileDriverSetPollMode(true, 16));
	OK(cuFileDriverSetMaxCacheSize(4096));
	OK(cuFileDriverSetMaxPinnedMemSize(8192));
	OK(cuFileDriverGetProperties(&properties));
	TRUE(properties.nvfs.dcontrolflags & 1 << CU_FILE_USE_POLL_MODE);
	EQUAL(properties.max_device_cache_size, 4096);
	EQUAL(properties.max_device_pinned_mem_size, 8192);
	EQUAL(properties.nvfs.major_version || properties.nvfs.minor_version, !access("/dev/peerlane", W_OK));

	file = open_file("data", O_RDONLY | O_DIRECT | O_CLOEXEC);
	OK(cuFileBufRegister(memory, 4 * MiB, 0));
	for (int i = 0; i < 2; i++)
		tasks[i] = (struct task){ .handle = file.handle, memory, MiB, (i + 1) * MiB, i * MiB, 0 };
	EQUAL(run_tasks(tasks, 2), 2 * MiB);

	CUDA(cuStreamCreate, P(&stream), CU_STREAM_NON_BLOCKING);
	OK(cuFileStreamRegister(stream, 15));
	OK(cuFileReadAsync(file.handle, memory, &size, &file_offset, &buffer_offset, &done, stream));
	CUDA(cuStreamSynchronize, P(stream));
	EQUAL(done, MiB);
	OK(cuFileStreamDeregister(stream));
	CUDA(cuStreamDestroy_v2, P(stream));

	last = entry(CUFILE_READ, file, memory, MiB, 3 * MiB, 2 * MiB);
	OK(cuFileBatchIOSetUp(&batch, 8));
	OK(cuFileBatchIOSubmit(batch, 1, &last, 0));
	OK(cuFileBatchIOGetStatus(batch, 1, &count, &event, NULL));
	TRUE(count == 1 && event.status == CUFILE_COMPLETE && event.ret == MiB);
	cuFileBatchIODestroy(batch);

	TRUE(gpu_holds(memory, data + MiB, 4 * MiB));
	expect(CUFILE_READ, DIRECT, 4 * MiB);
	OK(cuFileBufDeregister(memory));
	close_file(file);
	OK(cuFileDriverClose());
	gpu_free(memory);
}

#undef cuFileDriverClose
CUfileError_t cuFileDriverClose(void);

/* No O_DIRECT. It registers one allocation in blocks, rounds the length up past the file's end, and uses the old close. */
void test_fastsafetensors(void)
{
	size_t header = 3 * MiB + 4096, length = WHOLE + 4096 - header, block = 2 * MiB;
	char *memory = gpu_alloc(4 * MiB);
	struct task tasks[2];
	struct file file;
	int version;

	looks_up("libcufile.so.0", CORE "GetVersion DriverOpen DriverClose DriverSetMaxDirectIOSize DriverSetMaxPinnedMemSize");
	OK(cuFileGetVersion(&version));
	TRUE(version >= 1070);
	OK(cuFileDriverOpen());
	file = open_file("data", O_RDONLY);
	tasks[0] = (struct task){ .handle = file.handle, memory, block, header, 0, 0 };
	tasks[1] = (struct task){ .handle = file.handle, memory + block, length - block, header + block, 0, 0 };
	for (int i = 0; i < 2; i++)
		OK(cuFileBufRegister(tasks[i].base, tasks[i].size, 0));
	EQUAL(run_tasks(tasks, 2), DATA_SIZE - header);
	for (int i = 0; i < 2; i++)
		OK(cuFileBufDeregister(tasks[i].base));
	TRUE(gpu_holds(memory, data + header, DATA_SIZE - header));
	TRUE(gpu_holds(memory + DATA_SIZE - header, (char[4096]){ 0 }, 4096 - TAIL));
	expect(CUFILE_READ, DIRECT, WHOLE - header);
	expect(CUFILE_READ, RELAY, TAIL);
	close_file(file);
	OK(cuFileDriverClose());
	gpu_free(memory);
}

/* One registered pool. Each chunk is a file, with a buffered header, that is registered anew for each use. */
void test_lmcache(void)
{
	char *pool = gpu_alloc(4 * MiB);
	int fd = open("chunk.tmp", O_WRONLY | O_CREAT | O_TRUNC, 0600);
	struct file file;

	looks_up("libcufile.so", CORE "Write DriverOpen DriverClose");
	OK(cuFileDriverOpen());
	OK(cuFileBufRegister(pool, 4 * MiB, 0));
	gpu_put(pool + MiB, data + 4096, MiB);
	TRUE(write(fd, data, 4096) == 4096 && !close(fd));
	file = open_file("chunk.tmp", O_RDWR);
	EQUAL(cuFileWrite(file.handle, pool, MiB, 4096, MiB), MiB);
	close_file(file);
	TRUE(!rename("chunk.tmp", "chunk"));

	file = open_file("chunk", O_RDONLY);
	EQUAL(cuFileRead(file.handle, pool, MiB, 4096, 3 * MiB), MiB);
	close_file(file);
	TRUE(gpu_holds(pool + 3 * MiB, data + 4096, MiB) && file_holds("chunk", 0, data, 4096 + MiB));
	expect(CUFILE_WRITE, STAGED, MiB);
	expect(CUFILE_READ, DIRECT, MiB);
	OK(cuFileBufDeregister(pool));
	OK(cuFileDriverClose());
	gpu_free(pool);
}

/* A pool of batches, whose entries point into the middle of a registration. It waits for all and reads no event. */
void test_nixl(void)
{
	enum { ENTRIES = 128, SIZE = 16 * KiB };
	char *memory = gpu_alloc(4 * MiB);
	CUfileIOParams_t entries[ENTRIES];
	CUfileIOEvents_t events[ENTRIES];
	CUfileBatchHandle_t pool[16];
	struct file file;

	OK(cuFileDriverOpen());
	for (size_t i = 0; i < LENGTH(pool); i++)
		OK(cuFileBatchIOSetUp(&pool[i], ENTRIES));
	file = open_file("blocks", O_RDWR | O_CREAT | O_TRUNC);
	OK(cuFileBufRegister(memory, 4 * MiB, 0));
	gpu_put(memory, data, 2 * MiB);
	for (int op = CUFILE_WRITE; op >= CUFILE_READ; op--) {
		unsigned count = ENTRIES;

		for (int i = 0; i < ENTRIES; i++)
			entries[i] = entry(op, file, memory + (op == CUFILE_READ) * 2 * MiB + i * SIZE, SIZE, i * SIZE, 0);
		OK(cuFileBatchIOSubmit(pool[15], ENTRIES, entries, 0));
		OK(cuFileBatchIOGetStatus(pool[15], count, &count, events, NULL));
		EQUAL(count, ENTRIES);
		expect(op, DIRECT, 2 * MiB);
	}
	TRUE(gpu_holds(memory + 2 * MiB, data, 2 * MiB) && file_holds("blocks", 0, data, 2 * MiB));
	OK(cuFileBufDeregister(memory));
	close_file(file);
	for (size_t i = 0; i < LENGTH(pool); i++)
		cuFileBatchIODestroy(pool[i]);
	OK(cuFileDriverClose_v2());
	gpu_free(memory);
}

/* Nested driver scopes, and a registered staging buffer that it fills chunk by chunk, up to the file's last byte. */
void test_dali(void)
{
	char *staging = gpu_alloc(2 * MiB);
	long uses = cuFileUseCount();
	struct file file;

	looks_up("libcufile.so.0", CORE "DriverOpen DriverClose DriverClose_v2 UseCount");
	OK(cuFileDriverOpen());
	OK(cuFileBufRegister(staging, 2 * MiB, 0));
	OK(cuFileDriverOpen());
	file = open_file("data", O_RDONLY | O_DIRECT);
	OK(cuFileDriverClose_v2());
	EQUAL(cuFileUseCount(), uses + 1);
	EQUAL(cuFileRead(file.handle, staging, MiB, WHOLE - MiB, 0), MiB);
	EQUAL(cuFileRead(file.handle, staging, TAIL, WHOLE, MiB), TAIL);
	TRUE(gpu_holds(staging, data + WHOLE - MiB, MiB + TAIL));
	expect(CUFILE_READ, DIRECT, MiB);
	expect(CUFILE_READ, RELAY, TAIL);
	close_file(file);
	OK(cuFileBufDeregister(staging));
	OK(cuFileDriverClose_v2());
	EQUAL(cuFileUseCount(), uses);
	gpu_free(staging);
}
