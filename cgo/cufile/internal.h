/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A drop-in libcufile on libpeerlane's public API; see docs/cufile.md.
 *
 * An "error" here is an errno or one of cuFile's 5000-series codes.
 */
#ifndef PEERLANE_CUFILE_INTERNAL_H
#define PEERLANE_CUFILE_INTERNAL_H

#include <stddef.h>
#include <stdint.h>

#include "../peerlane.h"
#define PEERLANE_CUFILE_WITHOUT_CUDA_H
#include "cufile.h"

#define ANSWER(code) ((CUfileError_t){ .err = (code) })
#define REQUIRE(condition) \
	if (!(condition))  \
	return ANSWER(CU_FILE_INVALID_VALUE)

#define LEGACY_STREAM ((CUstream)1)
#define SECOND 1000000000

static inline int64_t now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * SECOND + t.tv_nsec;
}

/* table.c: ordered sets of structs whose first member is a uintptr_t key. */
void *table_find(void *const *table, uintptr_t key);
void *table_at_or_below(void *const *table, uintptr_t key);
bool table_add(void **table, void *entry); /* false if the key is taken or memory is short */
void table_remove(void **table, void *entry);
void table_clear(void **table, void (*release)(void *));

/* driver.c. The lock guards every table. No transfer, pin or open runs under it. */
void driver_lock(void);
void driver_unlock(void);
/* Opens the driver if nothing has. Returns 0 or a cuFile code. */
int driver_manager(peerlane_manager *manager);
/* With the lock held: has the driver stayed open since it gave this manager? */
bool driver_still_has(peerlane_manager manager);
bool driver_is_open(void); /* with the lock held */
/* Has PEERLANE_CUFILE_WRITE_WAIT shortened the wait before a write? */
bool driver_writes_wait_briefly(void);

/* settings.c, with the lock held. */
struct peerlane_options settings_options(void);

/* With the lock held, these forget what the manager's end has closed. */
void handles_forget(void);
void buffers_forget(void);
void batches_forget(void);
void streams_forget(void);
void vectors_forget(void);

/* stream.c: returns those with which it was registered, or 0. */
unsigned stream_flags(CUstream stream);

/* async.c */
void async_finish(void); /* waits for the calls that are in streams */
void async_in_child(void);

/* handle.c: returns the file's open flags, or -1 if the handle is not registered. */
int handle_flags(CUfileHandle_t handle);

/* transfer.c: one read or write, as the caller gave it and as libpeerlane takes it. */
struct transfer {
	bool write, batched;
	CUfileHandle_t handle;
	const void *base;
	size_t size;
	off_t file_offset, buffer_offset;
	bool roaming; /* buffer_offset may yet change */
	enum { AS_USUAL, FOR_LEGACY_STREAM, FOR_NOTHING } wait;

	peerlane_manager manager;
	struct peerlane_request request;
	/* Where request.buffer lies, and its GPU or -1. */
	uintptr_t origin;
	size_t room;
	int gpu;
	bool wrapped; /* that buffer is this transfer's own */
	int64_t started;
};
/* Fills in the request, whose length is 0 if there is nothing to move. Returns 0, or an error and why. */
int transfer_prepare(struct transfer *t, const char **why);
/* The same, and logs the error. */
int transfer_begin(struct transfer *t);
/* Brings the request into line with a size and offsets that have changed. After a logged error, it is empty. */
int transfer_settle(struct transfer *t);
/* Tries again, alone and with the memory looked up afresh, if that could end better. */
void transfer_retry(struct transfer *t, struct peerlane_result *result);
/* Does that looking up beforehand, for a transfer that can have no second try. Returns false if it fails. */
bool transfer_refresh(struct transfer *t);
void transfer_release(struct transfer *t);
/* Releases and reports. Like transfer_run(), it returns the bytes moved or a negated error. */
ssize_t transfer_end(struct transfer *t, const struct peerlane_result *result);
ssize_t transfer_run(struct transfer *t);
/* Turns that into what cuFileRead() returns. */
ssize_t count_or_errno(ssize_t count);

/* buffer.c */
enum coverage {
	UNREGISTERED,
	REGISTERED,
	OVERRUN, /* base is registered, but the range ends after that registration */
};
/* Gives the transfer its buffer, if a registration holds the request's length at address. */
enum coverage buffer_find(struct transfer *t, uintptr_t address);
int gpu_of(peerlane_buffer buffer);

/* cuda.c. None of these loads CUDA. */
/* Starts it, if the program is linked with libcuda. */
void cuda_start(void);
/* All zeros for memory that CUDA does not know. The id, unless it is 0, is never used again. */
struct allocation {
	uintptr_t start;
	size_t size;
	uint64_t id;
};
struct allocation cuda_allocation(uintptr_t address);
/* Returns how far an allocation is known to have memory behind it, from an address in it. */
uintptr_t cuda_mapped_end(uintptr_t address, const struct allocation *allocation);
bool cuda_uuid(int gpu, char *uuid);
bool cuda_is_default(CUstream stream);
/* Would libpeerlane, which takes a default stream to be the memory's, mean the same stream as this thread? */
bool cuda_is_stream_of(CUstream stream, uintptr_t address, int gpu);
/* Waits for a stream, and logs why. */
CUfileError_t cuda_drain(CUstream stream, const char *why);

/* statistics.c. These count only while the program wants statistics. */
#define COUNT(counter, ok) statistics_count(offsetof(CUfileStatsLevel1_t, counter), ok)
void statistics_count(size_t offset, bool ok);
int64_t statistics_clock(void);
/* result is NULL for one that was refused. */
void statistics_transfer(const struct transfer *t, const struct peerlane_result *result);
void statistics_registration(int gpu, size_t size, bool made);
void statistics_submission(int64_t started, bool ok);
void statistics_completion(int64_t started, const uint64_t bytes[2], bool ok);
void statistics_in_child(void);

/* report.c. None changes errno. */
__attribute__((format(printf, 1, 2))) void report_failure(const char *format, ...);
/* Logs this thread's latest libpeerlane failure, and returns the cuFile code for its status. */
int report_status(const char *call, int status);
int code_of(int status);
void report_transfer(const struct transfer *t, const struct peerlane_result *result);
void report_refusal(const struct transfer *t, const char *why);
/* Says, the first time, that a stream-ordered call has to wait. */
void report_wait(const char *why);
void report_reset(void);
/* Keeps the log out of a file, if standard error was closed and one of the file's descriptors has its number. */
void report_spare(dev_t device, ino_t inode);

#endif
