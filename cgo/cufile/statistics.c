// SPDX-License-Identifier: Apache-2.0
/* The counters that programs read through cuFile's statistics. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "internal.h"

#define MAX_LEVEL 3
#define MAX_GPUS (int)(sizeof(all.per_gpu_stats) / sizeof(*all.per_gpu_stats))
#define MICROSECOND 1000

static atomic_int level;
/* A leaf, taken only while the level is above 0. Times are kept in nanoseconds. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUfileStatsLevel3_t all;
static CUfileStatsLevel1_t *const basic = &all.detailed.basic;
static int64_t since;

static bool enter(void)
{
	return level && !pthread_mutex_lock(&lock);
}

static void leave(void)
{
	pthread_mutex_unlock(&lock);
}

static void reset(void)
{
	memset(&all, 0, sizeof(all));
	since = now();
}

void statistics_in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	reset();
}

int64_t statistics_clock(void)
{
	return level ? now() : 0;
}

static uint64_t time_since(int64_t started)
{
	return started ? now() - started : 0;
}

static void tally(CUfileOpCounter_t *counter, bool ok)
{
	++*(ok ? &counter->ok : &counter->err);
}

void statistics_count(size_t offset, bool ok)
{
	if (enter()) {
		tally((CUfileOpCounter_t *)((char *)basic + offset), ok);
		leave();
	}
}

static CUfilePerGpuStats_t *of_gpu(int gpu)
{
	static CUfilePerGpuStats_t of_no_gpu;

	return gpu >= 0 && gpu < MAX_GPUS ? &all.per_gpu_stats[gpu] : &of_no_gpu;
}

void statistics_registration(int gpu, size_t size, bool made)
{
	CUfilePerGpuStats_t *g = of_gpu(gpu);

	if (!enter())
		return;
	if (made)
		g->n_mmap++, g->n_mmap_ok++, g->reg_bytes += size;
	else /* It may have been made before the counting began. */
		g->n_mmap_free++, g->reg_bytes -= size < g->reg_bytes ? size : g->reg_bytes;
	leave();
}

void statistics_submission(int64_t started, bool ok)
{
	if (!enter())
		return;
	tally(&basic->batch_submit_ops, ok);
	basic->batch_submit_lat_sum_us += ok ? time_since(started) : 0;
	leave();
}

void statistics_completion(int64_t started, const uint64_t bytes[2], bool ok)
{
	if (!enter())
		return;
	tally(&basic->batch_complete_ops, ok);
	basic->batch_completion_lat_sum_us += ok ? time_since(started) : 0;
	basic->last_batch_read_bytes = bytes[false];
	basic->last_batch_write_bytes = bytes[true];
	leave();
}

static void count_entry(bool ok, bool peer_to_peer)
{
	tally(peer_to_peer ? &basic->batch_enqueued_ops : &basic->batch_posix_enqueued_ops, ok);
	tally(peer_to_peer ? &basic->batch_processed_ops : &basic->batch_posix_processed_ops, ok);
	tally(peer_to_peer ? &basic->batch_p2p_submit_ops : &basic->batch_iouring_submit_ops, ok);
	tally(&basic->batch_total_submit_ops, ok);
}

static int bucket_of(uint64_t bytes)
{
	int bucket = bytes < 4096 ? 0 : 64 - __builtin_clzll(bytes / 4096);

	return bucket < 32 ? bucket : 31;
}

#define EITHER(object, of_reads, of_writes) (*(t->write ? &(object)->of_writes : &(object)->of_reads))

void statistics_transfer(const struct transfer *t, const struct peerlane_result *result)
{
	bool ok = result && result->status >= 0;
	bool peer_to_peer = result && result->routes[PEERLANE_ROUTE_DIRECT] + result->routes[PEERLANE_ROUTE_RELAY];
	uint64_t bytes = ok ? result->bytes : 0, took = ok ? time_since(t->started) : 0;
	CUfilePerGpuStats_t *g = of_gpu(t->gpu);

	if (!enter())
		return;
	if (t->batched) {
		count_entry(ok, peer_to_peer);
		EITHER(basic, batch_read_bytes, batch_write_bytes) += bytes;
	} else {
		tally(&EITHER(basic, read_ops, write_ops), ok);
		EITHER(basic, read_bytes, write_bytes) += bytes;
		EITHER(basic, read_lat_sum_us, write_lat_sum_us) += took;
	}
	EITHER(g, n_total_reads, n_total_writes)++;
	EITHER(g, n_reads_err, n_writes_err) += !ok;
	if (ok) {
		EITHER(&all.detailed, read_size_kb_hist, write_size_kb_hist)[bucket_of(bytes)]++;
		EITHER(g, read_bytes, writes_bytes) += bytes;
		EITHER(g, read_duration_us, write_duration_us) += took;
		EITHER(g, n_p2p_reads, n_p2p_writes) += peer_to_peer;
		EITHER(g, n_posix_reads, n_posix_writes) += !peer_to_peer;
		EITHER(g, n_unaligned_reads, n_unaligned_writes) +=
			!!(result->reason_set & (1 << PEERLANE_REASON_UNALIGNED | 1 << PEERLANE_REASON_RAGGED));
		g->n_sparse_regions += !!(result->reason_set & 1 << PEERLANE_REASON_HOLES);
	}
	leave();
}

CUfileError_t cuFileSetStatsLevel(int wanted)
{
	REQUIRE(wanted >= 0 && wanted <= MAX_LEVEL);
	pthread_mutex_lock(&lock);
	if (wanted && !since)
		reset();
	level = wanted;
	leave();
	return ANSWER(CU_FILE_SUCCESS);
}

CUfileError_t cuFileGetStatsLevel(int *out)
{
	REQUIRE(out);
	*out = level;
	return ANSWER(CU_FILE_SUCCESS);
}

#define NEED_DRIVER()          \
	if (!cuFileUseCount()) \
	return ANSWER(CU_FILE_DRIVER_NOT_INITIALIZED)

CUfileError_t cuFileStatsStart(void)
{
	NEED_DRIVER();
	if (level)
		return ANSWER(CU_FILE_SUCCESS);
	report_failure("cuFileStatsStart: the level is 0; call cuFileSetStatsLevel first");
	return ANSWER(CU_FILE_INTERNAL_ERROR);
}

CUfileError_t cuFileStatsStop(void)
{
	NEED_DRIVER();
	return cuFileSetStatsLevel(0);
}

CUfileError_t cuFileStatsReset(void)
{
	NEED_DRIVER();
	pthread_mutex_lock(&lock);
	reset();
	leave();
	return ANSWER(CU_FILE_SUCCESS);
}

static uint64_t rate(uint64_t count, int64_t nanoseconds)
{
	return nanoseconds > 0 ? count * 1e9 / nanoseconds : 0;
}

/* Turns a sum into microseconds, and returns its mean. */
static uint64_t settle(uint64_t *sum, uint64_t count)
{
	*sum /= MICROSECOND;
	return count ? *sum / count : 0;
}

static void derive(CUfileStatsLevel3_t *s, int64_t elapsed)
{
	CUfileStatsLevel1_t *b = &s->detailed.basic;

	b->read_bw_bytes_per_sec = rate(b->read_bytes, elapsed);
	b->write_bw_bytes_per_sec = rate(b->write_bytes, elapsed);
	b->read_ops_per_sec = rate(b->read_ops.ok, elapsed);
	b->write_ops_per_sec = rate(b->write_ops.ok, elapsed);
	b->batch_read_bw_bytes = rate(b->batch_read_bytes, elapsed);
	b->batch_write_bw_bytes = rate(b->batch_write_bytes, elapsed);
	b->batch_submit_ops_per_sec = rate(b->batch_submit_ops.ok, elapsed);
	b->batch_complete_ops_per_sec = rate(b->batch_complete_ops.ok, elapsed);
	b->read_lat_avg_us = settle(&b->read_lat_sum_us, b->read_ops.ok);
	b->write_lat_avg_us = settle(&b->write_lat_sum_us, b->write_ops.ok);
	b->batch_submit_lat_avg_us = settle(&b->batch_submit_lat_sum_us, b->batch_submit_ops.ok);
	b->batch_completion_lat_avg_us = settle(&b->batch_completion_lat_sum_us, b->batch_complete_ops.ok);
	for (CUfilePerGpuStats_t *g = s->per_gpu_stats; g < s->per_gpu_stats + MAX_GPUS; g++) {
		g->read_bw_bytes_per_sec = rate(g->read_bytes, elapsed);
		g->write_bw_bytes_per_sec = rate(g->writes_bytes, elapsed);
		g->read_duration_us /= MICROSECOND;
		g->write_duration_us /= MICROSECOND;
	}
}

/* Each level's struct is the start of the next one's. */
static CUfileError_t get(int needed, void *out, size_t size)
{
	CUfileStatsLevel3_t copy;
	int64_t elapsed;

	REQUIRE(out);
	NEED_DRIVER();
	REQUIRE(level >= needed);
	pthread_mutex_lock(&lock);
	copy = all;
	elapsed = now() - since;
	leave();
	derive(&copy, elapsed);
	while (needed == MAX_LEVEL && (int)copy.num_gpus < MAX_GPUS && cuda_uuid(copy.num_gpus, copy.per_gpu_stats[copy.num_gpus].uuid))
		copy.num_gpus++;
	memcpy(out, &copy, size);
	return ANSWER(CU_FILE_SUCCESS);
}

CUfileError_t cuFileGetStatsL1(CUfileStatsLevel1_t *out)
{
	return get(1, out, sizeof(*out));
}

CUfileError_t cuFileGetStatsL2(CUfileStatsLevel2_t *out)
{
	return get(2, out, sizeof(*out));
}

CUfileError_t cuFileGetStatsL3(CUfileStatsLevel3_t *out)
{
	return get(3, out, sizeof(*out));
}
