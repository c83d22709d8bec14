// SPDX-License-Identifier: Apache-2.0
/* Parameters and properties, which are two views of one store, and the manager's options that follow from them. */
#include <limits.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "internal.h"

#define UNLIMITED (SIZE_MAX / 1024 & ~(size_t)3)
#define MAX_SLAB_SIZES 64
#define LEAST_POOL_KIB 16384

/* The defaults and ranges are NVIDIA's, which does not enforce the ranges either. */
static struct {
	size_t value, least, most;
} sizes[] = {
	[CUFILE_PARAM_PROFILE_STATS] = { 0, 0, 3 },
	[CUFILE_PARAM_EXECUTION_MAX_IO_QUEUE_DEPTH] = { 128, 1, 256 },
	[CUFILE_PARAM_EXECUTION_MAX_IO_THREADS] = { 8, 0, 128 },
	[CUFILE_PARAM_EXECUTION_MIN_IO_THRESHOLD_SIZE_KB] = { 1024, 4, UINT_MAX },
	[CUFILE_PARAM_EXECUTION_MAX_REQUEST_PARALLELISM] = { 4, 0, 8 },
	[CUFILE_PARAM_PROPERTIES_MAX_DIRECT_IO_SIZE_KB] = { 16384, 64, 16384 },
	[CUFILE_PARAM_PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB] = { 131072, 0, UNLIMITED },
	[CUFILE_PARAM_PROPERTIES_PER_BUFFER_CACHE_SIZE_KB] = { 1024, 64, 16384 },
	[CUFILE_PARAM_PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB] = { UNLIMITED, 64, UNLIMITED },
	[CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE] = { 128, 1, 256 },
	[CUFILE_PARAM_POLLTHRESHOLD_SIZE_KB] = { 4, 4, UNLIMITED },
	[CUFILE_PARAM_PROPERTIES_BATCH_IO_TIMEOUT_MS] = { 5, 1, 1000 },
};
static size_t pool_kib; /* 0 until the program sets the parameter */

static struct {
	bool value, set;
	const char *variable; /* NVIDIA's, which counts until the program sets the parameter */
} switches[CUFILE_PARAM_STREAM_MEMOPS_BYPASS + 1] = {
	[CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE] = { true, .variable = "CUFILE_ALLOW_COMPAT_MODE" },
	[CUFILE_PARAM_FORCE_COMPAT_MODE] = { .variable = "CUFILE_FORCE_COMPAT_MODE" },
	[CUFILE_PARAM_EXECUTION_PARALLEL_IO] = { true },
	[CUFILE_PARAM_PROPERTIES_ALLOW_SYSTEM_MEMORY] = { true },
};

static char texts[CUFILE_PARAM_LOG_DIR + 1][PATH_MAX] = { [CUFILE_PARAM_LOGGING_LEVEL] = "ERROR" };

static struct slabs {
	int length;
	size_t kib[MAX_SLAB_SIZES], counts[MAX_SLAB_SIZES];
} host_slabs = { 3, { 4, 1024, 16384 }, { 128, 64, 64 } }, gpu_slabs;

static CUfileP2PFlags_t p2p_flags[CU_FILE_MAX_TARGET_TYPES];

#define KNOWN(which, table) ((unsigned)(which) < sizeof(table) / sizeof(*(table)))

/* Each runs a statement under the lock, and returns from the call. */
#define LOCKED(statement)                       \
	do {                                    \
		driver_lock();                  \
		statement;                      \
		driver_unlock();                \
		return ANSWER(CU_FILE_SUCCESS); \
	} while (0)
#define WHILE_CLOSED(statement)                                                      \
	do {                                                                         \
		bool open;                                                           \
		driver_lock();                                                       \
		if (!(open = driver_is_open())) {                                    \
			statement;                                                   \
		}                                                                    \
		driver_unlock();                                                     \
		return ANSWER(open ? CU_FILE_DRIVER_ALREADY_OPEN : CU_FILE_SUCCESS); \
	} while (0)

static bool switched_on(CUFileBoolConfigParameter_t which)
{
	const char *text = switches[which].variable && !switches[which].set ? getenv(switches[which].variable) : NULL;

	if (text && (!strcasecmp(text, "true") || !strcmp(text, "1")))
		return true;
	if (text && (!strcasecmp(text, "false") || !strcmp(text, "0")))
		return false;
	return switches[which].value;
}

struct peerlane_options settings_options(void)
{
	struct peerlane_options options = { 0 };

	if (switched_on(CUFILE_PARAM_FORCE_COMPAT_MODE))
		options.policy = PEERLANE_POLICY_STAGED;
	else if (!switched_on(CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE))
		options.policy = PEERLANE_POLICY_P2P, options.flags = PEERLANE_ALLOW_HOST;
	/* A size that no GPU has means "no limit". */
	if (pool_kib && pool_kib < UINT_MAX / 2)
		options.pool_limit = (uint64_t)(pool_kib < LEAST_POOL_KIB ? LEAST_POOL_KIB : pool_kib) * 1024;
	return options;
}

static void set_size(CUFileSizeTConfigParameter_t which, size_t value)
{
	sizes[which].value = value;
	if (which == CUFILE_PARAM_PROFILE_STATS)
		cuFileSetStatsLevel(value);
	else if (which == CUFILE_PARAM_PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB)
		pool_kib = value ?: 1;
}

CUfileError_t cuFileSetParameterSizeT(CUFileSizeTConfigParameter_t which, size_t value)
{
	REQUIRE(KNOWN(which, sizes) && (which != CUFILE_PARAM_PROFILE_STATS || value <= sizes[which].most));
	WHILE_CLOSED(set_size(which, value));
}

CUfileError_t cuFileGetParameterSizeT(CUFileSizeTConfigParameter_t which, size_t *value)
{
	REQUIRE(KNOWN(which, sizes) && value);
	LOCKED(*value = sizes[which].value);
}

CUfileError_t cuFileGetParameterMinMaxValue(CUFileSizeTConfigParameter_t which, size_t *least, size_t *most)
{
	REQUIRE(KNOWN(which, sizes) && least && most);
	LOCKED(*least = sizes[which].least; *most = sizes[which].most);
}

CUfileError_t cuFileSetParameterBool(CUFileBoolConfigParameter_t which, bool value)
{
	REQUIRE(KNOWN(which, switches));
	WHILE_CLOSED(switches[which].value = value; switches[which].set = true);
}

CUfileError_t cuFileGetParameterBool(CUFileBoolConfigParameter_t which, bool *value)
{
	REQUIRE(KNOWN(which, switches) && value);
	LOCKED(*value = switched_on(which));
}

CUfileError_t cuFileSetParameterString(CUFileStringConfigParameter_t which, const char *text)
{
	REQUIRE(KNOWN(which, texts) && text && strlen(text) < sizeof(*texts));
	WHILE_CLOSED(strcpy(texts[which], text));
}

CUfileError_t cuFileGetParameterString(CUFileStringConfigParameter_t which, char *text, int size)
{
	bool fits;

	REQUIRE(KNOWN(which, texts) && text && size > 0);
	driver_lock();
	if ((fits = strlen(texts[which]) < (size_t)size))
		strcpy(text, texts[which]);
	driver_unlock();
	return ANSWER(fits ? CU_FILE_SUCCESS : CU_FILE_INVALID_VALUE);
}

static CUfileError_t set_slabs(struct slabs *slabs, const size_t *kib, const size_t *counts, int length)
{
	struct slabs given = { .length = length };

	REQUIRE(kib && counts && length > 0 && length <= MAX_SLAB_SIZES);
	memcpy(given.kib, kib, length * sizeof(*kib));
	memcpy(given.counts, counts, length * sizeof(*counts));
	WHILE_CLOSED(*slabs = given);
}

static CUfileError_t get_slabs(const struct slabs *slabs, size_t *kib, size_t *counts, int length)
{
	struct slabs now;

	driver_lock();
	now = *slabs;
	driver_unlock();
	REQUIRE(kib && counts && length && length == now.length);
	memcpy(kib, now.kib, length * sizeof(*kib));
	memcpy(counts, now.counts, length * sizeof(*counts));
	return ANSWER(CU_FILE_SUCCESS);
}

CUfileError_t cuFileSetParameterPosixPoolSlabArray(const size_t *kib, const size_t *counts, int length)
{
	return set_slabs(&host_slabs, kib, counts, length);
}

CUfileError_t cuFileGetParameterPosixPoolSlabArray(size_t *kib, size_t *counts, int length)
{
	return get_slabs(&host_slabs, kib, counts, length);
}

CUfileError_t cuFileSetParameterGpuBounceBufferSlabArray(const size_t *kib, const size_t *counts, int length)
{
	return set_slabs(&gpu_slabs, kib, counts, length);
}

CUfileError_t cuFileGetParameterGpuBounceBufferSlabArray(size_t *kib, size_t *counts, int length)
{
	return get_slabs(&gpu_slabs, kib, counts, length);
}

CUfileError_t cuFileDriverSetP2PFlags(CUfileDriverStatusFlags_t storage, CUfileP2PFlags_t flags)
{
	REQUIRE(KNOWN(storage, p2p_flags) && !(flags & ~(CU_FILE_P2P_FLAG_PCI_P2PDMA | CU_FILE_P2P_FLAG_C2C)));
	LOCKED(p2p_flags[storage] = flags);
}

CUfileError_t cuFileDriverGetP2PFlags(CUfileDriverStatusFlags_t storage, CUfileP2PFlags_t *flags)
{
	REQUIRE(KNOWN(storage, p2p_flags) && flags);
	LOCKED(*flags = p2p_flags[storage]);
}

/* Programs say "no limit" with SIZE_MAX, which a property cannot hold. */
static unsigned narrow(CUFileSizeTConfigParameter_t which)
{
	return sizes[which].value < UINT_MAX ? sizes[which].value : UINT_MAX;
}

static CUfileDrvProps_t properties(bool module)
{
	return (CUfileDrvProps_t){
		.nvfs = {
			/* Programs take version 0.0 to mean that there is no kernel driver for the direct route. */
			.major_version = module ? PEERLANE_VERSION_MAJOR : 0,
			.minor_version = module ? PEERLANE_VERSION_MINOR : 0,
			.poll_thresh_size = sizes[CUFILE_PARAM_POLLTHRESHOLD_SIZE_KB].value,
			.max_direct_io_size = sizes[CUFILE_PARAM_PROPERTIES_MAX_DIRECT_IO_SIZE_KB].value,
			.dstatusflags = module << CU_FILE_NVME_SUPPORTED,
			.dcontrolflags = switched_on(CUFILE_PARAM_PROPERTIES_USE_POLL_MODE) << CU_FILE_USE_POLL_MODE |
					 switched_on(CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE) << CU_FILE_ALLOW_COMPAT_MODE,
		},
		.fflags = 1 << CU_FILE_BATCH_IO_SUPPORTED | 1 << CU_FILE_STREAMS_SUPPORTED | 1 << CU_FILE_PARALLEL_IO_SUPPORTED,
		.max_device_cache_size = narrow(CUFILE_PARAM_PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB),
		.per_buffer_cache_size = narrow(CUFILE_PARAM_PROPERTIES_PER_BUFFER_CACHE_SIZE_KB),
		.max_device_pinned_mem_size = narrow(CUFILE_PARAM_PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB),
		.max_batch_io_size = narrow(CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE),
		.max_batch_io_timeout_msecs = narrow(CUFILE_PARAM_PROPERTIES_BATCH_IO_TIMEOUT_MS),
	};
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t *out)
{
	bool module = !access("/dev/peerlane", R_OK | W_OK);

	REQUIRE(out);
	LOCKED(*out = properties(module));
}

CUfileError_t cuFileDriverSetPollMode(bool poll, size_t threshold)
{
	LOCKED(switches[CUFILE_PARAM_PROPERTIES_USE_POLL_MODE].value = poll; sizes[CUFILE_PARAM_POLLTHRESHOLD_SIZE_KB].value = threshold);
}

static CUfileError_t remember(CUFileSizeTConfigParameter_t which, size_t kib)
{
	REQUIRE(kib);
	LOCKED(sizes[which].value = kib);
}

CUfileError_t cuFileDriverSetMaxDirectIOSize(size_t kib)
{
	REQUIRE(kib <= sizes[CUFILE_PARAM_PROPERTIES_MAX_DIRECT_IO_SIZE_KB].most);
	return remember(CUFILE_PARAM_PROPERTIES_MAX_DIRECT_IO_SIZE_KB, kib);
}

CUfileError_t cuFileDriverSetMaxCacheSize(size_t kib)
{
	return remember(CUFILE_PARAM_PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB, kib);
}

CUfileError_t cuFileDriverSetMaxPinnedMemSize(size_t kib)
{
	return remember(CUFILE_PARAM_PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB, kib);
}
