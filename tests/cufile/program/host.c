/* Cases in host memory. Every answer here is also that of NVIDIA's library. */
#include "program.h"

static _Alignas(4096) char memory[64 * KiB];

void test_driver(void)
{
	CUfileDrvProps_t properties;
	struct file file;
	int version;

	OK(cuFileGetVersion(&version));
	EQUAL(version, 1170);
	ANSWERS(cuFileGetVersion(NULL), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileDriverClose(), CU_FILE_DRIVER_NOT_INITIALIZED);
	ANSWERS(cuFileDriverGetProperties(NULL), CU_FILE_INVALID_VALUE);
	OK(cuFileDriverSetPollMode(true, 8));
	OK(cuFileDriverSetMaxDirectIOSize(2048));
	ANSWERS(cuFileDriverSetMaxDirectIOSize(0), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileDriverSetMaxDirectIOSize(1 << 30), CU_FILE_INVALID_VALUE);
	OK(cuFileDriverGetProperties(&properties));
	EQUAL(properties.nvfs.poll_thresh_size, 8);
	EQUAL(properties.nvfs.max_direct_io_size, 2048);
	EQUAL(properties.max_batch_io_size, 128);
	OK(cuFileDriverSetPollMode(false, 4));
	EQUAL(cuFileUseCount(), 0);

	file = open_file("data", O_RDONLY);
	EQUAL(cuFileUseCount(), 1);
	OK(cuFileDriverOpen());
	EQUAL(cuFileUseCount(), 2);
	OK(cuFileDriverClose());
	EQUAL(cuFileRead(file.handle, memory, 10, 0, 0), 10);
	expect(CUFILE_READ, HOST, 10);
	close_file(file);
	EQUAL(cuFileUseCount(), 1);
}

void test_handles(void)
{
	struct file file = open_file("data", O_RDONLY);
	int ends[2], directory = open(".", O_RDONLY), appending = open("data", O_WRONLY | O_APPEND);
	CUfileDescr_t windows = { .type = CU_FILE_HANDLE_TYPE_OPAQUE_WIN32, .handle.fd = file.fd };
	CUfileHandle_t other;

	TRUE(!pipe(ends));
	ANSWERS(register_descriptor(file.fd, &other), CU_FILE_HANDLE_ALREADY_REGISTERED);
	ANSWERS(register_descriptor(file.fd, NULL), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileHandleRegister(&other, NULL), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileHandleRegister(&other, &windows), CU_FILE_IO_NOT_SUPPORTED);
	ANSWERS(register_descriptor(-1, &other), CU_FILE_INVALID_VALUE);
	ANSWERS(register_descriptor(900, &other), CU_FILE_INVALID_VALUE);
	ANSWERS(register_descriptor(directory, &other), CU_FILE_INVALID_FILE_TYPE);
	ANSWERS(register_descriptor(ends[0], &other), CU_FILE_INVALID_FILE_TYPE);
	ANSWERS(register_descriptor(appending, &other), CU_FILE_INVALID_FILE_OPEN_FLAG);
	cuFileHandleDeregister(NULL);
	cuFileHandleDeregister(file.handle);
	OK(register_descriptor(file.fd, &file.handle));
	close_file(file);
	TRUE(!close(ends[0]) && !close(ends[1]) && !close(directory) && !close(appending));
}

void test_buffers(void)
{
	ANSWERS(cuFileBufRegister(NULL, 4096, 0), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileBufRegister(memory, 0, 0), CU_FILE_INVALID_VALUE);
	OK(cuFileBufRegister(memory, sizeof(memory), 0));
	ANSWERS(cuFileBufRegister(memory, sizeof(memory), 0), CU_FILE_MEMORY_ALREADY_REGISTERED);
	OK(cuFileBufRegister(memory + 4096, 4096, 0));
	ANSWERS(cuFileBufDeregister(NULL), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileBufDeregister(memory + 1), CU_FILE_MEMORY_NOT_REGISTERED);
	OK(cuFileBufDeregister(memory));
	ANSWERS(cuFileBufDeregister(memory), CU_FILE_MEMORY_NOT_REGISTERED);
	OK(cuFileBufDeregister(memory + 4096));
}

void test_host_transfers(void)
{
	for (int registered = 0; registered < 2; registered++) {
		struct file in = open_file("data", O_RDONLY), out = open_file("out", O_RDWR | O_CREAT | O_TRUNC);

		memset(memory, 0, sizeof(memory));
		if (registered)
			OK(cuFileBufRegister(memory, sizeof(memory), 0));
		EQUAL(cuFileRead(in.handle, memory, 5000, 3, 7), 5000);
		TRUE(!memcmp(memory + 7, data + 3, 5000) && !memory[6] && !memory[5007]);
		EQUAL(cuFileWrite(out.handle, memory, 5000, 11, 7), 5000);
		TRUE(file_holds("out", 11, data + 3, 5000));
		EQUAL(lseek(out.fd, 0, SEEK_CUR), 0);
		EQUAL(lseek(out.fd, 0, SEEK_END), 5011);

		EQUAL(cuFileRead(in.handle, memory + 8192, 8192, WHOLE, 0), TAIL);
		TRUE(!memcmp(memory + 8192, data + WHOLE, TAIL) && !memory[8192 + TAIL]);
		EQUAL(cuFileRead(in.handle, memory, 4096, DATA_SIZE, 0), 0);
		EQUAL(cuFileRead(in.handle, memory, 4096, 100 * MiB, 0), 0);
		EQUAL(cuFileRead(in.handle, memory, 0, 0, 0), 0);
		EQUAL(cuFileWrite(out.handle, memory, 0, 0, 0), 0);
		expect(CUFILE_READ, HOST, 5000 + TAIL);
		expect(CUFILE_WRITE, HOST, 5000);
		if (registered)
			OK(cuFileBufDeregister(memory));
		close_file(in);
		close_file(out);
	}
}

void test_refusals(void)
{
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_WRONLY | O_CREAT);

	FAILS(cuFileRead(NULL, memory, 4096, 0, 0), EINVAL);
	FAILS(cuFileRead(in.handle, NULL, 4096, 0, 0), EINVAL);
	FAILS(cuFileRead(in.handle, memory, 4096, -1, 0), CU_FILE_INVALID_VALUE);
	FAILS(cuFileRead(out.handle, memory, 4096, 0, 0), CU_FILE_INVALID_FILE_OPEN_FLAG);
	FAILS(cuFileWrite(in.handle, memory, 4096, 0, 0), CU_FILE_INVALID_FILE_OPEN_FLAG);
	OK(cuFileBufRegister(memory, 8192, 0));
	FAILS(cuFileRead(in.handle, memory, 8192, 0, 1), CU_FILE_INVALID_MAPPING_RANGE);
	FAILS(cuFileWrite(out.handle, memory, 1, 0, 8192), CU_FILE_INVALID_MAPPING_RANGE);
	OK(cuFileBufDeregister(memory));
	close_file(out);
	close_file(in);
	/* NVIDIA's library takes this mistake for a close, so it needs a spare open. */
	OK(cuFileDriverOpen());
	FAILS(cuFileRead(in.handle, memory, 4096, 0, 0), CU_FILE_HANDLE_NOT_REGISTERED);
	if (cuFileUseCount() > 1)
		OK(cuFileDriverClose());
}

void test_host_batches(void)
{
	struct file in = open_file("data", O_RDONLY), out = open_file("out", O_RDWR | O_CREAT | O_TRUNC);
	ssize_t counts[] = { 4096, 1000, TAIL, 0 };
	CUfileIOParams_t entries[] = {
		entry(CUFILE_READ, in, memory, 4096, 8192, 0),
		entry(CUFILE_WRITE, out, data, 1000, 0, 5),
		entry(CUFILE_READ, in, memory, 4096, WHOLE, 4096),
		entry(CUFILE_READ, in, memory, 4096, 100 * MiB, 8192),
	};
	CUfileIOEvents_t events[4];
	CUfileBatchHandle_t batch;

	for (size_t i = 0; i < LENGTH(entries); i++)
		entries[i].cookie = &counts[i];
	OK(cuFileBatchIOSetUp(&batch, 4));
	for (int round = 0; round < 2; round++) {
		unsigned count = 4;

		memset(memory, 0, sizeof(memory));
		OK(cuFileBatchIOSubmit(batch, 4, entries, 0));
		OK(cuFileBatchIOGetStatus(batch, 4, &count, events, NULL));
		EQUAL(count, 4);
		for (unsigned i = 0; i < count; i++) {
			EQUAL(events[i].status, CUFILE_COMPLETE);
			EQUAL(events[i].ret, *(ssize_t *)events[i].cookie);
		}
		TRUE(!memcmp(memory, data + 8192, 4096) && !memcmp(memory + 4096, data + WHOLE, TAIL));
		TRUE(file_holds("out", 0, data + 5, 1000));
		expect(CUFILE_READ, HOST, 4096 + TAIL);
		expect(CUFILE_WRITE, HOST, 1000);
		OK(cuFileBatchIOGetStatus(batch, 0, &count, events, &(struct timespec){ 0, 1000 }));
		EQUAL(count, 0);
	}
	OK(cuFileBatchIOCancel(batch));
	cuFileBatchIODestroy(batch);
	close_file(in);
	close_file(out);
}

void test_batch_refusals(void)
{
	struct file in = open_file("data", O_RDONLY);
	CUfileIOParams_t good = entry(CUFILE_READ, in, memory, 4096, 0, 0), entries[] = { good, good, good };
	CUfileIOEvents_t events[2];
	CUfileBatchHandle_t batch;
	unsigned count = 2;

	ANSWERS(cuFileBatchIOSetUp(&batch, 0), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileBatchIOSetUp(&batch, 1 << 20), CU_FILE_INVALID_VALUE);
	OK(cuFileBatchIOSetUp(&batch, 2));
	ANSWERS(cuFileBatchIOSubmit(batch, 0, entries, 0), CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR);
	ANSWERS(cuFileBatchIOSubmit(batch, 3, entries, 0), CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR);
	entries[0].mode = 0;
	ANSWERS(cuFileBatchIOSubmit(batch, 1, entries, 0), CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR);
	entries[1].fh = NULL;
	ANSWERS(cuFileBatchIOSubmit(batch, 1, entries + 1, 0), CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR);
	ANSWERS(cuFileBatchIOGetStatus(batch, 3, &count, events, &(struct timespec){ 0, 1000 }), CU_FILE_INVALID_VALUE);
	cuFileBatchIODestroy(batch);
	ANSWERS(cuFileBatchIOSubmit(batch, 1, &good, 0), CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR);
	count = 2;
	ANSWERS(cuFileBatchIOGetStatus(batch, 0, &count, events, NULL), CU_FILE_INTERNAL_BATCH_GETSTATUS_ERROR);
	close_file(in);
}

/* NIXL cancels a batch to empty it for its next use. The first entries lie past the end of the file, so they move nothing either way. */
void test_cancel_forgets(void)
{
	struct file in = open_file("data", O_RDONLY);
	CUfileIOParams_t entries[4];
	CUfileIOEvents_t events[4];
	CUfileBatchHandle_t batch;
	unsigned count = 4;

	for (int i = 0; i < 4; i++)
		entries[i] = entry(CUFILE_READ, in, memory, 4096, 100 * MiB, i * 4096);
	OK(cuFileBatchIOSetUp(&batch, 4));
	OK(cuFileBatchIOSubmit(batch, 4, entries, 0));
	OK(cuFileBatchIOCancel(batch));
	OK(cuFileBatchIOGetStatus(batch, 0, &count, events, &(struct timespec){ 0, 1000000 }));
	EQUAL(count, 0);

	for (int i = 0; i < 4; i++) {
		entries[i].u.batch.file_offset = i * 4096;
		entries[i].cookie = memory;
	}
	OK(cuFileBatchIOSubmit(batch, 4, entries, 0));
	count = 4;
	OK(cuFileBatchIOGetStatus(batch, 4, &count, events, NULL));
	EQUAL(count, 4);
	for (unsigned i = 0; i < count; i++)
		TRUE(events[i].cookie == memory && events[i].status == CUFILE_COMPLETE && events[i].ret == 4096);
	TRUE(!memcmp(memory, data, 4 * 4096));
	expect(CUFILE_READ, HOST, 4 * 4096);
	cuFileBatchIODestroy(batch);
	close_file(in);
}
