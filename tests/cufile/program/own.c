/* Cases in host memory where this library's answers are its own. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "program.h"

static char memory[8192];

static void reads_data(CUfileHandle_t handle)
{
	memset(memory, 0, 100);
	EQUAL(cuFileRead(handle, memory, 100, 0, 0), 100);
	TRUE(!memcmp(memory, data, 100));
	expect(CUFILE_READ, HOST, 100);
}

/* The caller closes a registered descriptor, and its number comes back for another file. */
void test_descriptors(void)
{
	struct file first = open_file("data", O_RDONLY);
	int other = open("out", O_RDWR | O_CREAT | O_TRUNC, 0600);
	CUfileHandle_t second, third;

	EQUAL(dup2(other, first.fd), first.fd);
	OK(register_descriptor(first.fd, &second));
	reads_data(first.handle);
	EQUAL(cuFileRead(second, memory, 100, 0, 0), 0);
	cuFileHandleDeregister(first.handle);
	cuFileHandleDeregister(first.handle);
	ANSWERS(register_descriptor(first.fd, &third), CU_FILE_HANDLE_ALREADY_REGISTERED);
	EQUAL(fcntl(first.fd, F_GETFL) & O_DIRECT, 0);
	cuFileHandleDeregister(second);
	TRUE(!close(first.fd) && !close(other));
}

void test_overshoot(void)
{
	struct file in = open_file("data", O_RDONLY);
	void *forbidden = mmap(NULL, 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	OK(cuFileBufRegister(memory, TAIL, 0));
	EQUAL(cuFileRead(in.handle, memory, MiB, WHOLE, 0), TAIL);
	TRUE(!memcmp(memory, data + WHOLE, TAIL));
	expect(CUFILE_READ, HOST, TAIL);
	EQUAL(cuFileRead(in.handle, memory, MiB, DATA_SIZE, 0), 0);
	FAILS(cuFileRead(in.handle, memory, MiB, WHOLE - 1, 0), CU_FILE_INVALID_MAPPING_RANGE);
	OK(cuFileBufDeregister(memory));

	FAILS(cuFileRead(in.handle, memory, SIZE_MAX, 0, 0), CU_FILE_INVALID_VALUE);
	FAILS(cuFileRead(in.handle, memory, 1, 0, -1), CU_FILE_INVALID_VALUE);
	FAILS(cuFileRead(in.handle, (void *)-100, 4096, 0, 0), CU_FILE_INVALID_VALUE);
	FAILS(cuFileRead((void *)1234, memory, 1, 0, 0), CU_FILE_HANDLE_NOT_REGISTERED);
	FAILS(cuFileRead(in.handle, forbidden, 4096, 0, 0), EFAULT);
	FAILS(cuFileRead(in.handle, forbidden, 10, 1, 1), EFAULT);
	close_file(in);
}

void test_unsupported(void)
{
	ANSWERS(cuFileExportPCIeTopology("topology.json"), CU_FILE_PLATFORM_NOT_SUPPORTED);
	TRUE(access("topology.json", F_OK));
}

/* NVIDIA's library cannot answer these without a GPU. */
void test_limits(void)
{
	CUfileDrvProps_t properties;

	ANSWERS(cuFileDriverSetMaxCacheSize(0), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileDriverSetMaxPinnedMemSize(0), CU_FILE_INVALID_VALUE);
	OK(cuFileDriverSetMaxPinnedMemSize(SIZE_MAX));
	OK(cuFileDriverGetProperties(&properties));
	EQUAL(properties.max_device_pinned_mem_size, UINT32_MAX);
}

void test_full_batch(void)
{
	struct file in = open_file("data", O_RDONLY);
	CUfileIOParams_t one = entry(CUFILE_READ, in, memory, 0, 0, 0), entries[] = { one, one, one };
	CUfileIOEvents_t events[3];
	CUfileBatchHandle_t batch;
	unsigned count = 3;

	OK(cuFileBatchIOSetUp(&batch, 3));
	OK(cuFileBatchIOSubmit(batch, 2, entries, 0));
	ANSWERS(cuFileBatchIOSubmit(batch, 2, entries, 0), CU_FILE_BATCH_FULL);
	OK(cuFileBatchIOSubmit(batch, 1, entries, 0));
	OK(cuFileBatchIOGetStatus(batch, 3, &count, events, &(struct timespec){ INT64_MAX, 0 }));
	EQUAL(count, 3);
	/* Waiting for ever for what was never submitted would hang. */
	OK(cuFileBatchIOGetStatus(batch, 3, &count, events, NULL));
	EQUAL(count, 0);
	OK(cuFileBatchIOSubmit(batch, 3, entries, 0));
	cuFileBatchIODestroy(batch);
	cuFileBatchIODestroy(batch);
	ANSWERS(cuFileBatchIOCancel(batch), CU_FILE_INTERNAL_BATCH_CANCEL_ERROR);
	close_file(in);
}

static void succeeds(pid_t child)
{
	int status = -1;

	waitpid(child, &status, 0);
	EQUAL(status, 0);
}

/* A child gets errors, not a hang, and its cleaning up leaves the parent's handles alone. */
void test_forked(void)
{
	struct file in = open_file("data", O_RDONLY);
	CUfileIOParams_t one = entry(CUFILE_READ, in, memory, 10, 0, 0);
	CUfileBatchHandle_t batch;
	pid_t child;

	OK(cuFileBatchIOSetUp(&batch, 1));
	if (!(child = fork())) {
		bool refused = cuFileRead(in.handle, memory, 10, 0, 0) == -1 && errno == CU_FILE_DRIVER_NOT_INITIALIZED &&
			       cuFileBufRegister(memory, 10, 0).err == CU_FILE_DRIVER_NOT_INITIALIZED &&
			       cuFileBatchIOSubmit(batch, 1, &one, 0).err == CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR;

		cuFileBatchIODestroy(batch);
		close_file(in);
		_exit(!refused || cuFileDriverClose().err);
	}
	succeeds(child);
	reads_data(in.handle);
	cuFileBatchIODestroy(batch);
	close_file(in);
}

/* This must be a process's first case. */
void test_fork_after_open(void)
{
	pid_t child;

	OK(cuFileDriverOpen());
	if (!(child = fork()))
		_exit(cuFileRead(open_file("data", O_RDONLY).handle, memory, 100, 0, 0) != 100 || memcmp(memory, data, 100));
	succeeds(child);
	OK(cuFileDriverClose());
}

void test_last_close(void)
{
	struct file in = open_file("data", O_RDONLY);
	CUfileBatchHandle_t batch;

	OK(cuFileBufRegister(memory, sizeof(memory), 0));
	OK(cuFileBatchIOSetUp(&batch, 1));
	while (cuFileUseCount())
		OK(cuFileDriverClose());
	FAILS(cuFileRead(in.handle, memory, 10, 0, 0), CU_FILE_HANDLE_NOT_REGISTERED);
	ANSWERS(cuFileBufDeregister(memory), CU_FILE_MEMORY_NOT_REGISTERED);
	cuFileBatchIODestroy(batch);
	OK(register_descriptor(in.fd, &in.handle));
	reads_data(in.handle);
	close_file(in);
}

static atomic_bool collecting;
static atomic_int cancels;

/* A cookie is the number of cancels before its entry. No event may come from an entry that one has followed. */
static void *collect_beside(void *batch)
{
	while (collecting) {
		CUfileIOEvents_t event;
		unsigned count = 1;
		int before = cancels;

		OK(cuFileBatchIOGetStatus(batch, 1, &count, &event, NULL));
		TRUE(!count || (event.status == CUFILE_COMPLETE && (intptr_t)event.cookie >= before));
	}
	return NULL;
}

/* Which entries a cancel catches varies, so this one cannot declare its routes. */
void test_cancel(void)
{
	enum { ENTRIES = 256, SIZE = MiB / 8, ROUNDS = 8 };
	struct file in = open_file("data", O_RDONLY | O_DIRECT);
	char *target = aligned_alloc(4096, ENTRIES * SIZE), *zeros = calloc(ENTRIES, SIZE);
	CUfileIOParams_t entries[ENTRIES];
	CUfileBatchHandle_t batch;
	pthread_t collector;

	OK(cuFileBatchIOSetUp(&batch, ENTRIES));
	for (int round = 0; round <= ROUNDS; round++) {
		collecting = round < ROUNDS;
		if (round == ROUNDS / 2)
			pthread_create(&collector, NULL, collect_beside, batch);
		if (round == ROUNDS)
			pthread_join(collector, NULL);
		for (int i = 0; i < ENTRIES; i++) {
			entries[i] = entry(CUFILE_READ, in, target, SIZE, i % 2 * 4096, i * SIZE);
			entries[i].cookie = (void *)(intptr_t)round;
		}
		OK(cuFileBatchIOSubmit(batch, ENTRIES, entries, 0));
		if (round < ROUNDS)
			OK(cuFileBatchIOCancel(batch));
		else
			cuFileBatchIODestroy(batch);
		cancels++;
		/* The memory is the program's again. */
		memset(target, 0, ENTRIES * SIZE);
		usleep(20000);
		TRUE(!memcmp(target, zeros, ENTRIES * SIZE));
	}
	free(target);
	free(zeros);
	close_file(in);
}

/* In a program that was started without standard error, the next file gets that number. */
void test_closed_stderr(void)
{
	int real = dup(STDERR_FILENO);
	struct file out;

	close(STDERR_FILENO);
	out = open_file("out", O_RDWR | O_CREAT | O_TRUNC);
	EQUAL(out.fd, STDERR_FILENO);
	EQUAL(cuFileWrite(out.handle, data, 4096, 0, 0), 4096);
	FAILS(cuFileRead(out.handle, memory, 1, -1, 0), CU_FILE_INVALID_VALUE);
	TRUE(file_holds("out", 0, data, 4096));
	close_file(out);
	EQUAL(dup2(real, STDERR_FILENO), STDERR_FILENO);
}
