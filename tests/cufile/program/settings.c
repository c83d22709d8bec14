/* Cases about parameters and statistics. The first two also run on NVIDIA's library. */
#include "program.h"

static _Alignas(4096) char memory[MiB];

/* The driver must be closed. */
void test_parameters(void)
{
	size_t value = 0, least, most, kib[2] = { 0 }, counts[2] = { 0 };
	CUfileStatsLevel1_t statistics;
	char text[8];
	bool on = false;

	OK(cuFileSetParameterBool(CUFILE_PARAM_SKIP_TOPOLOGY_DETECTION, true));
	OK(cuFileGetParameterBool(CUFILE_PARAM_SKIP_TOPOLOGY_DETECTION, &on));
	TRUE(on);
	OK(cuFileSetParameterSizeT(CUFILE_PARAM_EXECUTION_MAX_IO_QUEUE_DEPTH, 64));
	OK(cuFileGetParameterSizeT(CUFILE_PARAM_EXECUTION_MAX_IO_QUEUE_DEPTH, &value));
	EQUAL(value, 64);
	OK(cuFileGetParameterMinMaxValue(CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE, &least, &most));
	TRUE(least == 1 && most == 256);
	OK(cuFileSetParameterString(CUFILE_PARAM_LOGGING_LEVEL, "WARN"));
	OK(cuFileGetParameterString(CUFILE_PARAM_LOGGING_LEVEL, text, sizeof(text)));
	TRUE(!strcmp(text, "WARN"));
	OK(cuFileSetParameterPosixPoolSlabArray((size_t[]){ 4, 1024 }, (size_t[]){ 8, 4 }, 2));
	OK(cuFileGetParameterPosixPoolSlabArray(kib, counts, 2));
	TRUE(kib[1] == 1024 && counts[1] == 4);

	ANSWERS(cuFileSetParameterBool(99, true), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileSetParameterSizeT(99, 1), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileSetParameterString(CUFILE_PARAM_LOG_DIR, NULL), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileGetParameterSizeT(CUFILE_PARAM_PROFILE_STATS, NULL), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileGetParameterString(CUFILE_PARAM_LOGGING_LEVEL, text, 4), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileGetParameterPosixPoolSlabArray(kib, counts, 1), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileGetParameterGpuBounceBufferSlabArray(kib, counts, 2), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileSetStatsLevel(4), CU_FILE_INVALID_VALUE);
	ANSWERS(cuFileStatsStart(), CU_FILE_DRIVER_NOT_INITIALIZED);
	ANSWERS(cuFileGetStatsL1(&statistics), CU_FILE_DRIVER_NOT_INITIALIZED);
}

void test_statistics(void)
{
	static CUfileStatsLevel3_t all;
	const CUfileStatsLevel1_t *s = &all.detailed.basic;
	const uint64_t *read_sizes = all.detailed.read_size_kb_hist;
	struct file in = open_file("data", O_RDONLY), out;
	CUfileIOParams_t entries[2];
	CUfileIOEvents_t events[2];
	CUfileBatchHandle_t batch;
	CUfileP2PFlags_t flags = 0;
	unsigned count = 2;
	int level = -1;

	ANSWERS(cuFileSetParameterBool(CUFILE_PARAM_PREFER_IO_URING, true), CU_FILE_DRIVER_ALREADY_OPEN);
	ANSWERS(cuFileSetParameterSizeT(CUFILE_PARAM_EXECUTION_MAX_IO_THREADS, 2), CU_FILE_DRIVER_ALREADY_OPEN);
	ANSWERS(cuFileDriverSetP2PFlags(CU_FILE_NVME_SUPPORTED, CU_FILE_P2P_FLAG_NVFS), CU_FILE_INVALID_VALUE);
	OK(cuFileDriverSetP2PFlags(CU_FILE_NVME_SUPPORTED, CU_FILE_P2P_FLAG_PCI_P2PDMA));
	OK(cuFileDriverGetP2PFlags(CU_FILE_NVME_SUPPORTED, &flags));
	EQUAL(flags, CU_FILE_P2P_FLAG_PCI_P2PDMA);

	OK(cuFileSetStatsLevel(1));
	ANSWERS(cuFileGetStatsL2(&all.detailed), CU_FILE_INVALID_VALUE);
	OK(cuFileSetStatsLevel(3));
	OK(cuFileStatsStart());
	OK(cuFileStatsReset());
	out = open_file("out", O_RDWR | O_CREAT | O_TRUNC);
	OK(cuFileBufRegister(memory, sizeof(memory), 0));
	EQUAL(cuFileRead(in.handle, memory, 100, 0, 0), 100);
	EQUAL(cuFileRead(in.handle, memory, 5000, 0, 0), 5000);
	EQUAL(cuFileRead(in.handle, memory, MiB, 0, 0), MiB);
	EQUAL(cuFileRead(in.handle, memory, 4096, -1, 0), -1);
	EQUAL(cuFileWrite(out.handle, memory, 64 * KiB, 0, 0), 64 * KiB);
	entries[0] = entry(CUFILE_READ, in, memory, 8192, 0, 0);
	entries[1] = entry(CUFILE_WRITE, out, memory, 4096, 0, 8192);
	OK(cuFileBatchIOSetUp(&batch, 2));
	OK(cuFileBatchIOSubmit(batch, 2, entries, 0));
	OK(cuFileBatchIOGetStatus(batch, 2, &count, events, NULL));
	cuFileBatchIODestroy(batch);
	OK(cuFileBufDeregister(memory));
	close_file(out);
	expect(CUFILE_READ, HOST, 5100 + MiB + 8192);
	expect(CUFILE_WRITE, HOST, 68 * KiB);

	OK(cuFileGetStatsL3(&all));
	TRUE(s->read_ops.ok == 3 && s->read_ops.err == 1 && s->write_ops.ok == 1 && !s->write_ops.err);
	TRUE(s->read_bytes == 5100 + MiB && s->write_bytes == 64 * KiB && s->read_lat_sum_us);
	TRUE(s->hdl_register_ops.ok == 1 && s->hdl_deregister_ops.ok == 1 && s->buf_register_ops.ok == 1 && s->buf_deregister_ops.ok == 1);
	TRUE(s->batch_setup_ops.ok == 1 && s->batch_submit_ops.ok == 1 && s->batch_complete_ops.ok == 1 && s->batch_destroy_ops.ok == 1);
	TRUE(s->batch_total_submit_ops.ok == 2 && s->batch_posix_processed_ops.ok == 2);
	TRUE(s->batch_read_bytes == 8192 && s->batch_write_bytes == 4096);
	TRUE(read_sizes[0] == 1 && read_sizes[1] == 1 && read_sizes[2] == 1 && read_sizes[9] == 1);
	TRUE(all.detailed.write_size_kb_hist[1] == 1 && all.detailed.write_size_kb_hist[5] == 1);

	OK(cuFileStatsReset());
	OK(cuFileGetStatsL1(&all.detailed.basic));
	TRUE(!s->read_ops.ok && !s->read_bytes);
	OK(cuFileStatsStop());
	OK(cuFileGetStatsLevel(&level));
	EQUAL(level, 0);
	ANSWERS(cuFileGetStatsL1(&all.detailed.basic), CU_FILE_INVALID_VALUE);
	close_file(in);
}

void test_gpu_statistics(void)
{
	static CUfileStatsLevel3_t all;
	const CUfilePerGpuStats_t *g = &all.per_gpu_stats[0];
	struct file in = open_file("data", O_RDONLY);
	char *gpu = gpu_alloc(2 * MiB), *managed, uuid[CUFILE_GPU_UUID_LEN];
	bool peer_to_peer = !getenv("PEERLANE_ROUTE");
	size_t bar = 0;

	CUDA(cuMemAllocManaged, P(&managed), 4096, CU_MEM_ATTACH_GLOBAL);
	CUDA(cuDeviceGetUuid_v2, P(uuid), 0);
	OK(cuFileSetStatsLevel(3));
	OK(cuFileStatsReset());
	OK(cuFileBufRegister(gpu, MiB, 0));
	EQUAL(cuFileRead(in.handle, gpu, 8192, 0, 0), 8192);
	EQUAL(cuFileRead(in.handle, managed, 4096, 0, 0), 4096);
	EQUAL(cuFileRead(in.handle, memory, 4096, 0, 0), 4096);
	expect(CUFILE_READ, DIRECT, 8192);
	expect(CUFILE_READ, STAGED, 4096);
	expect(CUFILE_READ, HOST, 4096);
	OK(cuFileGetStatsL3(&all));
	TRUE(all.num_gpus >= 1 && !memcmp(g->uuid, uuid, sizeof(uuid)));
	TRUE(g->read_bytes == 3 * 4096 && g->n_total_reads == 2 && g->n_mmap_ok == 1 && g->reg_bytes == MiB);
	EQUAL(g->n_p2p_reads, peer_to_peer);
	EQUAL(g->n_posix_reads, 2 - peer_to_peer);
	OK(cuFileStatsStop());
	ANSWERS(cuFileGetBARSizeInKB(99, &bar), CU_FILE_INVALID_VALUE);
	if (getenv("PEERLANE_RIG")) {
		OK(cuFileGetBARSizeInKB(0, &bar));
		EQUAL(bar, 256 * KiB);
	}
	OK(cuFileBufDeregister(gpu));
	gpu_free(gpu);
	gpu_free(managed);
	close_file(in);
}

/* Managed memory never goes peer-to-peer. */
static void reads_only_into_host_memory(void)
{
	struct file in = open_file("data", O_RDONLY);
	CUfileDrvProps_t properties;
	off_t zero = 0;
	ssize_t done;
	char *managed;

	use_gpu();
	CUDA(cuMemAllocManaged, P(&managed), 4096, CU_MEM_ATTACH_GLOBAL);
	FAILS(cuFileRead(in.handle, managed, 4096, 0, 0), CU_FILE_IO_NOT_SUPPORTED);
	ANSWERS(cuFileReadAsync(in.handle, managed, &(size_t){ 4096 }, &zero, &zero, &done, NULL), CU_FILE_IO_NOT_SUPPORTED);
	EQUAL(cuFileRead(in.handle, memory, 4096, 0, 0), 4096);
	OK(cuFileDriverGetProperties(&properties));
	EQUAL(properties.nvfs.dcontrolflags & 1 << CU_FILE_ALLOW_COMPAT_MODE, 0);
	close_file(in);
	OK(cuFileDriverClose());
}

void test_compatibility_mode(void)
{
	struct file in;

	setenv("CUFILE_ALLOW_COMPAT_MODE", "false", 1);
	reads_only_into_host_memory();
	setenv("CUFILE_ALLOW_COMPAT_MODE", "true", 1);
	OK(cuFileSetParameterBool(CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, false));
	reads_only_into_host_memory();
	OK(cuFileSetParameterBool(CUFILE_PARAM_FORCE_COMPAT_MODE, true));
	in = open_file("data", O_RDONLY);
	EQUAL(cuFileRead(in.handle, gpu_alloc(2 * MiB), 4096, 0, 0), 4096);
	close_file(in);
}
