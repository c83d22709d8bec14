/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The cuFile interface, for building a program against peerlane's libcufile without
 * NVIDIA's toolkit: `cc prog.c $(pkg-config --cflags --libs peerlane-cufile)`.
 *
 * Names, values and layouts are those of cuFile 1.17, so the program also runs on
 * NVIDIA's library. The two vectored calls come from a later version. The comments
 * say what peerlane does; its manual, cufile.md, has more.
 */
#ifndef PEERLANE_CUFILE_H
#define PEERLANE_CUFILE_H

#include <arpa/inet.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <time.h>

/* Programs count on this header for CUDA's, so it is included where there is one. */
#if !defined(PEERLANE_CUFILE_WITHOUT_CUDA_H) && defined(__has_include)
#if __has_include(<cuda.h>)
#include <cuda.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

#ifndef CUDA_VERSION
typedef struct CUstream_st *CUstream;
#endif

/* ---- Errors ---- */

#define CUFILEOP_BASE_ERR 5000

#define PEERLANE_CUFILE_ERRORS(X) \
	X(CU_FILE_SUCCESS, 0, "no error") \
	X(CU_FILE_DRIVER_NOT_INITIALIZED, 5001, "the driver is not open, or cannot be opened") \
	X(CU_FILE_DRIVER_INVALID_PROPS, 5002, "a property is wrong") \
	X(CU_FILE_DRIVER_UNSUPPORTED_LIMIT, 5003, "a limit is out of range") \
	X(CU_FILE_DRIVER_VERSION_MISMATCH, 5004, "the kernel module is of another version") \
	X(CU_FILE_DRIVER_VERSION_READ_ERROR, 5005, "the kernel module's version is unknown") \
	X(CU_FILE_DRIVER_CLOSING, 5006, "the driver is being closed") \
	X(CU_FILE_PLATFORM_NOT_SUPPORTED, 5007, "this library or machine cannot do that") \
	X(CU_FILE_IO_NOT_SUPPORTED, 5008, "the file cannot be used in that way") \
	X(CU_FILE_DEVICE_NOT_SUPPORTED, 5009, "the GPU cannot be used in that way") \
	X(CU_FILE_NVFS_DRIVER_ERROR, 5010, "a call to the kernel module failed") \
	X(CU_FILE_CUDA_DRIVER_ERROR, 5011, "a call to CUDA failed") \
	X(CU_FILE_CUDA_POINTER_INVALID, 5012, "no GPU memory lies at that address") \
	X(CU_FILE_CUDA_MEMORY_TYPE_INVALID, 5013, "that kind of memory cannot be used") \
	X(CU_FILE_CUDA_POINTER_RANGE_ERROR, 5014, "the range ends after its allocation does") \
	X(CU_FILE_CUDA_CONTEXT_MISMATCH, 5015, "the memory belongs to another CUDA context") \
	X(CU_FILE_INVALID_MAPPING_SIZE, 5016, "the size is more than may be pinned") \
	X(CU_FILE_INVALID_MAPPING_RANGE, 5017, "the range ends after the registered buffer does") \
	X(CU_FILE_INVALID_FILE_TYPE, 5018, "it is not a regular file or block device") \
	X(CU_FILE_INVALID_FILE_OPEN_FLAG, 5019, "the file was not opened for that") \
	X(CU_FILE_DIO_NOT_SET, 5020, "the descriptor lacks O_DIRECT") \
	X(CU_FILE_INVALID_VALUE, 5022, "an argument is wrong") \
	X(CU_FILE_MEMORY_ALREADY_REGISTERED, 5023, "a buffer is registered at that address already") \
	X(CU_FILE_MEMORY_NOT_REGISTERED, 5024, "no buffer is registered at that address") \
	X(CU_FILE_PERMISSION_DENIED, 5025, "the process may not do that") \
	X(CU_FILE_DRIVER_ALREADY_OPEN, 5026, "that must be done before the driver is opened") \
	X(CU_FILE_HANDLE_NOT_REGISTERED, 5027, "the handle is not that of a registered file") \
	X(CU_FILE_HANDLE_ALREADY_REGISTERED, 5028, "the descriptor has a handle already") \
	X(CU_FILE_DEVICE_NOT_FOUND, 5029, "there is no such GPU") \
	X(CU_FILE_INTERNAL_ERROR, 5030, "the library failed") \
	X(CU_FILE_GETNEWFD_FAILED, 5031, "no further descriptor could be opened") \
	X(CU_FILE_NVFS_SETUP_ERROR, 5033, "the kernel module could not be set up") \
	X(CU_FILE_IO_DISABLED, 5034, "the configuration rules out this file") \
	X(CU_FILE_BATCH_SUBMIT_FAILED, 5035, "the entries were not taken") \
	X(CU_FILE_GPU_MEMORY_PINNING_FAILED, 5036, "GPU memory could not be pinned") \
	X(CU_FILE_BATCH_FULL, 5037, "the batch has no room until events are collected") \
	X(CU_FILE_ASYNC_NOT_SUPPORTED, 5038, "the stream cannot take a transfer") \
	X(CU_FILE_INTERNAL_BATCH_SETUP_ERROR, 5039, "the batch could not be made") \
	X(CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR, 5040, "the batch could not start these entries") \
	X(CU_FILE_INTERNAL_BATCH_GETSTATUS_ERROR, 5041, "the batch's events could not be collected") \
	X(CU_FILE_INTERNAL_BATCH_CANCEL_ERROR, 5042, "the batch could not be cancelled") \
	X(CU_FILE_NOMEM_ERROR, 5043, "memory is short") \
	X(CU_FILE_IO_ERROR, 5044, "reading or writing failed") \
	X(CU_FILE_INTERNAL_BUF_REGISTER_ERROR, 5045, "the buffer could not be registered") \
	X(CU_FILE_HASH_OPR_ERROR, 5046, "one of the library's tables failed") \
	X(CU_FILE_INVALID_CONTEXT_ERROR, 5047, "the CUDA context cannot be used") \
	X(CU_FILE_NVFS_INTERNAL_DRIVER_ERROR, 5048, "the kernel module failed") \
	X(CU_FILE_BATCH_NOCOMPAT_ERROR, 5049, "the batch needs compatibility mode, which is forbidden") \
	X(CU_FILE_IO_MAX_ERROR, 5050, "the end of the list of errors")

#define PEERLANE_CUFILE_ROW(name, value, text) name = value,
typedef enum CUfileOpError { PEERLANE_CUFILE_ERRORS(PEERLANE_CUFILE_ROW) } CUfileOpError;
#undef PEERLANE_CUFILE_ROW

static inline const char *cufileop_status_error(CUfileOpError code)
{
#define PEERLANE_CUFILE_ROW(name, value, text) code == name ? text:
	return PEERLANE_CUFILE_ERRORS(PEERLANE_CUFILE_ROW) "not one of cuFile's errors";
#undef PEERLANE_CUFILE_ROW
}

typedef struct CUfileError {
	CUfileOpError err;
	/* CUDA's own answer, if err is CU_FILE_CUDA_DRIVER_ERROR and that is known. */
#ifdef CUDA_VERSION
	CUresult cu_err;
#else
	unsigned cu_err;
#endif
} CUfileError_t;

/* These two take a code, negated or not. */
#define IS_CUFILE_ERR(code) (abs((int)(code)) > CUFILEOP_BASE_ERR)
#define CUFILE_ERRSTR(code) cufileop_status_error((CUfileOpError)abs((int)(code)))
/* These two take a CUfileError_t. */
#define IS_CUDA_ERR(answer) ((answer).err == CU_FILE_CUDA_DRIVER_ERROR)
#define CU_FILE_CUDA_ERR(answer) ((answer).cu_err)

/* ---- The driver ---- */

/* Opens are counted, and a first registration counts as one. The last close ends all that was registered. */
CUfileError_t cuFileDriverOpen(void);
CUfileError_t cuFileDriverClose(void);
CUfileError_t cuFileDriverClose_v2(void);
#define cuFileDriverClose cuFileDriverClose_v2
long cuFileUseCount(void);
/* 1000 * major + 10 * minor. */
CUfileError_t cuFileGetVersion(int *version);

/* The next four enumerations number bits. */
typedef enum CUfileDriverStatusFlags {
	CU_FILE_LUSTRE_SUPPORTED,
	CU_FILE_WEKAFS_SUPPORTED,
	CU_FILE_NFS_SUPPORTED,
	CU_FILE_GPFS_SUPPORTED,
	CU_FILE_NVME_SUPPORTED,
	CU_FILE_NVMEOF_SUPPORTED,
	CU_FILE_SCSI_SUPPORTED,
	CU_FILE_SCALEFLUX_CSD_SUPPORTED,
	CU_FILE_NVMESH_SUPPORTED,
	CU_FILE_BEEGFS_SUPPORTED,
	CU_FILE_NVME_P2P_SUPPORTED = 11,
	CU_FILE_SCATEFS_SUPPORTED,
	CU_FILE_VIRTIOFS_SUPPORTED,
	CU_FILE_MAX_TARGET_TYPES
} CUfileDriverStatusFlags_t;

typedef enum CUfileDriverControlFlags {
	CU_FILE_USE_POLL_MODE,
	CU_FILE_ALLOW_COMPAT_MODE,
	CU_FILE_POSIX_IO_MODE,
	CU_FILE_FALLBACK_IO_MODE = 4
} CUfileDriverControlFlags_t;

typedef enum CUfileFeatureFlags {
	CU_FILE_DYN_ROUTING_SUPPORTED,
	CU_FILE_BATCH_IO_SUPPORTED,
	CU_FILE_STREAMS_SUPPORTED,
	CU_FILE_PARALLEL_IO_SUPPORTED,
	CU_FILE_P2P_SUPPORTED
} CUfileFeatureFlags_t;

typedef enum CUfileP2PFlags { CUFILE_P2PDMA, CUFILE_NVFS, CUFILE_DMABUF, CUFILE_C2C, CUFILE_NVIDIA_PEERMEM } CUfileP2PFlags_t;
#define CU_FILE_P2P_FLAG_PCI_P2PDMA ((CUfileP2PFlags_t)1)
#define CU_FILE_P2P_FLAG_NVFS ((CUfileP2PFlags_t)2)
#define CU_FILE_P2P_FLAG_DMABUF ((CUfileP2PFlags_t)4)
#define CU_FILE_P2P_FLAG_C2C ((CUfileP2PFlags_t)8)

/* Sizes are in KiB. */
typedef struct CUfileDrvProps {
	struct {
		unsigned major_version, minor_version; /* peerlane's, or 0.0 without its module */
		size_t poll_thresh_size, max_direct_io_size;
		unsigned dstatusflags;  /* CUfileDriverStatusFlags_t */
		unsigned dcontrolflags; /* CUfileDriverControlFlags_t */
	} nvfs;
	unsigned fflags; /* CUfileFeatureFlags_t */
	unsigned max_device_cache_size, per_buffer_cache_size, max_device_pinned_mem_size;
	unsigned max_batch_io_size, max_batch_io_timeout_msecs;
} CUfileDrvProps_t;

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t *properties);
/* What these five set can be read back, and changes nothing. */
CUfileError_t cuFileDriverSetPollMode(bool poll, size_t threshold_kib);
CUfileError_t cuFileDriverSetMaxDirectIOSize(size_t kib);
CUfileError_t cuFileDriverSetMaxCacheSize(size_t kib);
CUfileError_t cuFileDriverSetMaxPinnedMemSize(size_t kib);
CUfileError_t cuFileDriverSetP2PFlags(CUfileDriverStatusFlags_t storage, CUfileP2PFlags_t flags);
CUfileError_t cuFileDriverGetP2PFlags(CUfileDriverStatusFlags_t storage, CUfileP2PFlags_t *flags);
CUfileError_t cuFileGetBARSizeInKB(int gpu, size_t *kib);
/* Not supported: the file would configure NVIDIA's library. */
CUfileError_t cuFileExportPCIeTopology(const char *path);

/* ---- Files and buffers ---- */

typedef void *CUfileHandle_t;

/* Only the first is supported, so the types for file systems in user space merely let programs compile. */
enum CUfileFileHandleType { CU_FILE_HANDLE_TYPE_OPAQUE_FD = 1, CU_FILE_HANDLE_TYPE_OPAQUE_WIN32, CU_FILE_HANDLE_TYPE_USERSPACE_FS };

typedef struct sockaddr sockaddr_t;

typedef struct cufileRDMAInfo {
	int version, desc_len;
	const char *desc_str;
} cufileRDMAInfo_t;

typedef struct CUfileFSOps {
	const char *(*fs_type)(const void *);
	int (*getRDMADeviceList)(const void *, sockaddr_t **);
	int (*getRDMADevicePriority)(const void *, char *, size_t, off_t, const sockaddr_t *);
	ssize_t (*read)(const void *, char *, size_t, off_t, const cufileRDMAInfo_t *);
	ssize_t (*write)(const void *, const char *, size_t, off_t, const cufileRDMAInfo_t *);
} CUfileFSOps_t;

typedef struct CUfileDescr_t {
	enum CUfileFileHandleType type;
	union {
		int fd;
		void *handle;
	} handle;
	const CUfileFSOps_t *fs_ops;
} CUfileDescr_t;

/* The descriptor stays yours, needs no O_DIRECT, and may be closed at once. */
CUfileError_t cuFileHandleRegister(CUfileHandle_t *handle, CUfileDescr_t *description);
void cuFileHandleDeregister(CUfileHandle_t handle);

/* Flags of a buffer, which are ignored. */
#define CU_FILE_RDMA_REGISTER 1
#define CU_FILE_RDMA_RELAXED_ORDERING 2

/* Lets drives reach GPU memory in place. Transfers also work without it, and in host memory. */
CUfileError_t cuFileBufRegister(const void *base, size_t size, int flags);
CUfileError_t cuFileBufDeregister(const void *base);

/*
 * ---- Transfers that wait ----
 *
 * They return the count, which is short only at the end of the file, or -1 with a
 * system error or a CUfileOpError in errno. For memory that CUDA knows, a read first
 * waits for the legacy default stream, and a write for the memory's whole context.
 */

ssize_t cuFileRead(CUfileHandle_t handle, void *base, size_t size, off_t file_offset, off_t buffer_offset);
ssize_t cuFileWrite(CUfileHandle_t handle, const void *base, size_t size, off_t file_offset, off_t buffer_offset);

typedef struct CUfileIOVec {
	void *base;
	size_t len;
} CUfileIOVec_t;

/* The file's bytes from file_offset on belong to the vectors, in order. flags must be 0. */
ssize_t cuFileReadv(CUfileHandle_t handle, const CUfileIOVec_t *vectors, size_t count, off_t file_offset, unsigned flags);
ssize_t cuFileWritev(CUfileHandle_t handle, const CUfileIOVec_t *vectors, size_t count, off_t file_offset, unsigned flags);

/* ---- Batches ---- */

struct timespec;
typedef void *CUfileBatchHandle_t;
typedef enum CUfileOpcode { CUFILE_READ, CUFILE_WRITE } CUfileOpcode_t;
typedef enum cufileBatchMode { CUFILE_BATCH = 1 } CUfileBatchMode_t;

typedef struct CUfileIOParams {
	CUfileBatchMode_t mode;
	union {
		struct {
			void *devPtr_base;
			off_t file_offset, devPtr_offset;
			size_t size;
		} batch;
	} u;
	CUfileHandle_t fh;
	CUfileOpcode_t opcode;
	void *cookie; /* comes back in the event */
} CUfileIOParams_t;

/* Events are only ever complete or failed. */
typedef enum CUFILEStatus_enum {
	CUFILE_WAITING = 1,
	CUFILE_PENDING = 2,
	CUFILE_INVALID = 4,
	CUFILE_CANCELED = 8,
	CUFILE_COMPLETE = 16,
	CUFILE_TIMEOUT = 32,
	CUFILE_FAILED = 64
} CUfileStatus_t;

typedef struct CUfileIOEvents {
	void *cookie;
	CUfileStatus_t status;
	size_t ret; /* the count or, as an ssize_t, the negated error */
} CUfileIOEvents_t;

/* An entry takes up room from its submission until its event is collected. */
CUfileError_t cuFileBatchIOSetUp(CUfileBatchHandle_t *batch, unsigned capacity);
CUfileError_t cuFileBatchIOSubmit(CUfileBatchHandle_t batch, unsigned count, CUfileIOParams_t *entries, unsigned flags);
/* Collects up to *count events, and sets *count. It waits for least of them, or for all that are outstanding. */
CUfileError_t cuFileBatchIOGetStatus(CUfileBatchHandle_t batch, unsigned least, unsigned *count, CUfileIOEvents_t *events,
				     struct timespec *timeout);
/* Both forget every entry, and return once no device can still write. */
CUfileError_t cuFileBatchIOCancel(CUfileBatchHandle_t batch);
void cuFileBatchIODestroy(CUfileBatchHandle_t batch);

/*
 * ---- Transfers in a stream ----
 *
 * They return at once. The size and offsets are read when the stream gets there, and
 * *done is set before it goes on, so all four must last until then. Meanwhile *size
 * may fall, but not rise. *done is the count, a negated CUfileOpError, or -1.
 */

CUfileError_t cuFileReadAsync(CUfileHandle_t handle, void *base, size_t *size, off_t *file_offset, off_t *buffer_offset,
			      ssize_t *done, CUstream stream);
CUfileError_t cuFileWriteAsync(CUfileHandle_t handle, void *base, size_t *size, off_t *file_offset, off_t *buffer_offset,
			       ssize_t *done, CUstream stream);

/* Each of the first three has one argument read during the call instead. The last changes nothing. */
#define CU_FILE_STREAM_FIXED_BUF_OFFSET 1
#define CU_FILE_STREAM_FIXED_FILE_OFFSET 2
#define CU_FILE_STREAM_FIXED_FILE_SIZE 4
#define CU_FILE_STREAM_PAGE_ALIGNED_INPUTS 8

CUfileError_t cuFileStreamRegister(CUstream stream, unsigned flags);
CUfileError_t cuFileStreamDeregister(CUstream stream);

/*
 * ---- Parameters ----
 *
 * They can be set only while the driver is closed. Those without a comment can be
 * read back, and change nothing.
 */

typedef enum CUFileSizeTConfigParameter_t {
	CUFILE_PARAM_PROFILE_STATS, /* the level of statistics */
	CUFILE_PARAM_EXECUTION_MAX_IO_QUEUE_DEPTH,
	CUFILE_PARAM_EXECUTION_MAX_IO_THREADS,
	CUFILE_PARAM_EXECUTION_MIN_IO_THRESHOLD_SIZE_KB,
	CUFILE_PARAM_EXECUTION_MAX_REQUEST_PARALLELISM,
	CUFILE_PARAM_PROPERTIES_MAX_DIRECT_IO_SIZE_KB,
	CUFILE_PARAM_PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB, /* once set, bounds each of a GPU's pools */
	CUFILE_PARAM_PROPERTIES_PER_BUFFER_CACHE_SIZE_KB,
	CUFILE_PARAM_PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB,
	CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE,
	CUFILE_PARAM_POLLTHRESHOLD_SIZE_KB,
	CUFILE_PARAM_PROPERTIES_BATCH_IO_TIMEOUT_MS
} CUFileSizeTConfigParameter_t;

typedef enum CUFileBoolConfigParameter_t {
	CUFILE_PARAM_PROPERTIES_USE_POLL_MODE,
	CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, /* false: what cannot go peer-to-peer from or to a GPU fails */
	CUFILE_PARAM_FORCE_COMPAT_MODE,            /* true: GPU memory is always staged */
	CUFILE_PARAM_FS_MISC_API_CHECK_AGGRESSIVE,
	CUFILE_PARAM_EXECUTION_PARALLEL_IO,
	CUFILE_PARAM_PROFILE_NVTX,
	CUFILE_PARAM_PROPERTIES_ALLOW_SYSTEM_MEMORY,
	CUFILE_PARAM_USE_PCIP2PDMA,
	CUFILE_PARAM_PREFER_IO_URING,
	CUFILE_PARAM_FORCE_ODIRECT_MODE,
	CUFILE_PARAM_SKIP_TOPOLOGY_DETECTION,
	CUFILE_PARAM_STREAM_MEMOPS_BYPASS
} CUFileBoolConfigParameter_t;

typedef enum CUFileStringConfigParameter_t {
	CUFILE_PARAM_LOGGING_LEVEL,
	CUFILE_PARAM_ENV_LOGFILE_PATH,
	CUFILE_PARAM_LOG_DIR
} CUFileStringConfigParameter_t;

typedef enum CUFileArrayConfigParameter_t {
	CUFILE_PARAM_POSIX_POOL_SLAB_SIZE_KB,
	CUFILE_PARAM_POSIX_POOL_SLAB_COUNT,
	CUFILE_PARAM_GPU_BOUNCE_BUFFER_SLAB_SIZE_KB,
	CUFILE_PARAM_GPU_BOUNCE_BUFFER_SLAB_COUNT
} CUFileArrayConfigParameter_t;

CUfileError_t cuFileSetParameterSizeT(CUFileSizeTConfigParameter_t which, size_t value);
CUfileError_t cuFileGetParameterSizeT(CUFileSizeTConfigParameter_t which, size_t *value);
CUfileError_t cuFileGetParameterMinMaxValue(CUFileSizeTConfigParameter_t which, size_t *least, size_t *most);
CUfileError_t cuFileSetParameterBool(CUFileBoolConfigParameter_t which, bool value);
CUfileError_t cuFileGetParameterBool(CUFileBoolConfigParameter_t which, bool *value);
CUfileError_t cuFileSetParameterString(CUFileStringConfigParameter_t which, const char *text);
CUfileError_t cuFileGetParameterString(CUFileStringConfigParameter_t which, char *text, int size);
/* To read a list back, give its exact length. */
CUfileError_t cuFileSetParameterPosixPoolSlabArray(const size_t *kib, const size_t *counts, int length);
CUfileError_t cuFileGetParameterPosixPoolSlabArray(size_t *kib, size_t *counts, int length);
CUfileError_t cuFileSetParameterGpuBounceBufferSlabArray(const size_t *kib, const size_t *counts, int length);
CUfileError_t cuFileGetParameterGpuBounceBufferSlabArray(size_t *kib, size_t *counts, int length);

/*
 * ---- Statistics ----
 *
 * Rates are over the time since counting began or was reset. Fields that describe
 * NVIDIA's own mechanisms stay 0.
 */

typedef struct CUfileOpCounter {
	uint64_t ok, err;
} CUfileOpCounter_t;

typedef struct CUfileStatsLevel1 {
	/* Reads and writes here are those outside batches. */
	CUfileOpCounter_t read_ops, write_ops;
	CUfileOpCounter_t hdl_register_ops, hdl_deregister_ops, buf_register_ops, buf_deregister_ops;
	uint64_t read_bytes, write_bytes;
	uint64_t read_bw_bytes_per_sec, write_bw_bytes_per_sec;
	uint64_t read_lat_avg_us, write_lat_avg_us;
	uint64_t read_ops_per_sec, write_ops_per_sec;
	uint64_t read_lat_sum_us, write_lat_sum_us;

	/* Calls. A batch is complete each time that its last event is collected, with err if any failed. */
	CUfileOpCounter_t batch_submit_ops, batch_complete_ops, batch_setup_ops, batch_cancel_ops, batch_destroy_ops;
	/* Entries that have ended. "posix" is the routes staged and host, and "p2p" direct and relay. */
	CUfileOpCounter_t batch_enqueued_ops, batch_posix_enqueued_ops, batch_processed_ops, batch_posix_processed_ops;
	CUfileOpCounter_t batch_nvfs_submit_ops, batch_p2p_submit_ops, batch_aio_submit_ops, batch_iouring_submit_ops;
	CUfileOpCounter_t batch_mixed_io_submit_ops, batch_total_submit_ops;
	uint64_t batch_read_bytes, batch_write_bytes;
	uint64_t batch_read_bw_bytes, batch_write_bw_bytes;
	uint64_t batch_submit_lat_avg_us, batch_completion_lat_avg_us;
	uint64_t batch_submit_ops_per_sec, batch_complete_ops_per_sec;
	uint64_t batch_submit_lat_sum_us, batch_completion_lat_sum_us;
	uint64_t last_batch_read_bytes, last_batch_write_bytes;
} CUfileStatsLevel1_t;

typedef struct CUfileStatsLevel2 {
	CUfileStatsLevel1_t basic;
	/* Transfers by size: under 4 KiB, under 8 KiB, under 16 KiB, and so on. */
	uint64_t read_size_kb_hist[32], write_size_kb_hist[32];
} CUfileStatsLevel2_t;

#define CUFILE_GPU_UUID_LEN 16

/* A transfer is "p2p" if any of its bytes went that way, and otherwise "posix". */
typedef struct CUfilePerGpuStats {
	char uuid[CUFILE_GPU_UUID_LEN];
	uint64_t read_bytes, read_bw_bytes_per_sec, read_utilization, read_duration_us;
	uint64_t n_total_reads, n_p2p_reads, n_nvfs_reads, n_posix_reads, n_unaligned_reads, n_dr_reads;
	uint64_t n_sparse_regions, n_inline_regions, n_reads_err;
	uint64_t writes_bytes, write_bw_bytes_per_sec, write_utilization, write_duration_us;
	uint64_t n_total_writes, n_p2p_writes, n_nvfs_writes, n_posix_writes, n_unaligned_writes, n_dr_writes;
	uint64_t n_writes_err;
	/* Registrations. */
	uint64_t n_mmap, n_mmap_ok, n_mmap_err, n_mmap_free, reg_bytes;
} CUfilePerGpuStats_t;

typedef struct CUfileStatsLevel3 {
	CUfileStatsLevel2_t detailed;
	uint32_t num_gpus;
	CUfilePerGpuStats_t per_gpu_stats[16]; /* by CUDA's ordinal */
} CUfileStatsLevel3_t;

/* Any level from 1 to 3 starts the counting, and allows the calls up to its own. Stopping sets it to 0. */
CUfileError_t cuFileSetStatsLevel(int level);
CUfileError_t cuFileGetStatsLevel(int *level);
CUfileError_t cuFileStatsStart(void);
CUfileError_t cuFileStatsStop(void);
CUfileError_t cuFileStatsReset(void);
CUfileError_t cuFileGetStatsL1(CUfileStatsLevel1_t *statistics);
CUfileError_t cuFileGetStatsL2(CUfileStatsLevel2_t *statistics);
CUfileError_t cuFileGetStatsL3(CUfileStatsLevel3_t *statistics);

#ifdef __cplusplus
}
#endif

#endif
