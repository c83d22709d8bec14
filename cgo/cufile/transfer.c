// SPDX-License-Identifier: Apache-2.0
/* Reads and writes: from cuFile's arguments to a request, and from its result to a count. */
#include <errno.h>
#include <fcntl.h>

#include "internal.h"

/* Nothing says where plain host memory ends; the kernel refuses what is not there. */
#define HOST_ROOM ((size_t)1 << 46)

static uintptr_t address_of(const struct transfer *t)
{
	return (uintptr_t)t->base + t->buffer_offset;
}

/* Gives a transfer whose offset may yet change all the memory around it, from its base on. */
static void widen(struct transfer *t)
{
	uintptr_t base = (uintptr_t)t->base, last = t->origin + t->room - 1;
	struct allocation a = cuda_allocation(last);

	if (!a.start) {
		t->origin = base;
		t->room = last - base + 1 > HOST_ROOM ? last - base + 1 : HOST_ROOM;
	} else if (a.start <= t->origin) {
		t->origin = base > a.start ? base : a.start;
		t->room = cuda_mapped_end(last, &a) - t->origin;
	}
}

/* Fills in what follows from the request's buffer. */
static void aim(struct transfer *t)
{
	bool briefly = t->wait == FOR_LEGACY_STREAM || !t->write || driver_writes_wait_briefly();

	t->request.buffer_offset = address_of(t) - t->origin;
	t->request.flags = t->wait == FOR_NOTHING ? PEERLANE_UNORDERED : 0;
	/* With no stream it waits for the memory's context, and for memory that has none, not at all. */
	t->request.stream = briefly && t->gpu >= 0 ? LEGACY_STREAM : NULL;
}

/*
 * Unregistered memory is relayed, however large. A pin would cost time in
 * proportion to the whole allocation before the first byte could move, and one
 * kept for later would outlive the caller's cudaFree. The relay's copy inside the
 * GPU overlaps the drive's work.
 */
static int wrap(struct transfer *t)
{
	int status;

	t->origin = address_of(t);
	t->room = t->request.length;
	if (t->roaming)
		widen(t);
	if ((status = peerlane_buffer_wrap(t->manager, (void *)t->origin, t->room, &t->request.buffer)))
		return status;
	t->wrapped = true;
	t->gpu = gpu_of(t->request.buffer);
	aim(t);
	return PEERLANE_OK;
}

void transfer_release(struct transfer *t)
{
	if (t->wrapped)
		peerlane_buffer_close(t->request.buffer);
	t->wrapped = false;
}

static int find_memory(struct transfer *t, const char **why)
{
	enum coverage coverage;
	int status;

	if (!t->request.length)
		return 0;
	if ((coverage = buffer_find(t, address_of(t))) == REGISTERED) {
		aim(t);
		return 0;
	}
	if (coverage == OVERRUN) {
		*why = "the range ends after the registered buffer does";
		return CU_FILE_INVALID_MAPPING_RANGE;
	}
	if (!(status = wrap(t)))
		return 0;
	*why = peerlane_last_error();
	return status == PEERLANE_ERR_INVALID ? CU_FILE_CUDA_POINTER_RANGE_ERROR : code_of(status);
}

/* A read that overshoots its memory is sound if the file ends in time. */
static bool clip_to_file(struct transfer *t)
{
	uint64_t size, offset = t->request.file_offset, left;

	if (t->write || peerlane_file_size(t->request.file, &size))
		return false;
	left = size > offset ? size - offset : 0;
	if (left >= t->request.length)
		return false;
	t->request.length = left;
	return true;
}

#define REFUSE_IF(condition, error, text) \
	if (condition)                    \
	return *why = text, error

static int check_file(const struct transfer *t, const char **why)
{
	int flags = handle_flags(t->handle);

	REFUSE_IF(!t->handle || !t->base, EINVAL, "the handle or the buffer is null");
	REFUSE_IF(flags < 0, CU_FILE_HANDLE_NOT_REGISTERED, "the handle is not registered");
	REFUSE_IF((flags & O_ACCMODE) == (t->write ? O_RDONLY : O_WRONLY), CU_FILE_INVALID_FILE_OPEN_FLAG,
		  "the file is not open for that");
	return 0;
}

static int check_range(const struct transfer *t, const char **why)
{
	REFUSE_IF(t->file_offset < 0 || t->buffer_offset < 0, CU_FILE_INVALID_VALUE, "an offset is negative");
	REFUSE_IF((ssize_t)t->size < 0 || address_of(t) < (uintptr_t)t->base || address_of(t) + t->size < address_of(t),
		  CU_FILE_INVALID_VALUE, "the range overflows");
	return 0;
}

int transfer_prepare(struct transfer *t, const char **why)
{
	int error;

	t->wrapped = false;
	t->gpu = PEERLANE_HOST;
	t->started = statistics_clock();
	t->request = (struct peerlane_request){
		.op = t->write ? PEERLANE_OP_WRITE : PEERLANE_OP_READ,
		.file = (uintptr_t)t->handle,
		.file_offset = t->file_offset,
		.length = t->size,
	};
	*why = "the driver cannot be opened";
	error = check_file(t, why) ?: check_range(t, why) ?: driver_manager(&t->manager);
	if (!error && (error = find_memory(t, why)) && clip_to_file(t))
		error = find_memory(t, why);
	return error;
}

int transfer_begin(struct transfer *t)
{
	const char *why;
	int error = transfer_prepare(t, &why);

	if (error)
		report_refusal(t, why);
	return error;
}

static int check_settled(const struct transfer *t, const char **why)
{
	uintptr_t offset = address_of(t) - t->origin;

	REFUSE_IF(t->size > t->request.length, CU_FILE_INVALID_VALUE, "the size has risen since the call");
	REFUSE_IF(offset > t->room || t->size > t->room - offset, CU_FILE_INVALID_MAPPING_RANGE,
		  "the range has left the registration or allocation in which it lay during the call");
	return 0;
}

int transfer_settle(struct transfer *t)
{
	const char *why;
	int error = check_range(t, &why) ?: check_settled(t, &why);

	t->started = statistics_clock();
	if (error) {
		report_refusal(t, why);
		t->request.length = 0;
		return error;
	}
	t->request.file_offset = t->file_offset;
	t->request.buffer_offset = address_of(t) - t->origin;
	t->request.length = t->size;
	return 0;
}

static void move(struct transfer *t, struct peerlane_result *result)
{
	(t->write ? peerlane_write : peerlane_read)(&t->request, result);
}

static bool blames_registration(const struct transfer *t, const struct peerlane_result *result)
{
	switch (result->status) {
	case PEERLANE_ERR_SYSTEM: /* it was made of host memory, and GPU memory lies there now */
		return !t->wrapped && result->sys_errno == EFAULT;
	case PEERLANE_ERR_FREED:   /* the registration has outlived its memory, ... */
	case PEERLANE_ERR_INVALID: /* ... or part of it, */
	case PEERLANE_ERR_HANDLE:  /* or another thread has just ended it */
		return !t->wrapped;
	default:
		return false;
	}
}

void transfer_retry(struct transfer *t, struct peerlane_result *result)
{
	struct peerlane_result second;

	/* After a truncation, a second read gives the short count. */
	if (result->status != PEERLANE_ERR_TRUNCATED && !blames_registration(t, result))
		return;
	if (blames_registration(t, result) && wrap(t))
		return;
	move(t, &second);
	/* Freed memory looks like a bad host pointer, which explains less. */
	if (second.status >= 0 || result->status != PEERLANE_ERR_FREED)
		*result = second;
}

/* libpeerlane notices every stale registration but one of host memory. */
bool transfer_refresh(struct transfer *t)
{
	return t->wrapped || t->gpu >= 0 || !t->request.length || !cuda_allocation(address_of(t)).start || !wrap(t);
}

ssize_t transfer_end(struct transfer *t, const struct peerlane_result *result)
{
	transfer_release(t);
	report_transfer(t, result);
	if (result->status >= 0)
		return result->bytes;
	return result->status == PEERLANE_ERR_SYSTEM ? -result->sys_errno : -code_of(result->status);
}

ssize_t transfer_run(struct transfer *t)
{
	struct peerlane_result result = { 0 };
	int error = transfer_begin(t);

	if (error)
		return -error;
	if (t->request.length)
		move(t, &result);
	transfer_retry(t, &result);
	return transfer_end(t, &result);
}

/* NVIDIA's header speaks of negated codes, but its library returns -1 and puts them in errno. */
ssize_t count_or_errno(ssize_t count)
{
	if (count >= 0)
		return count;
	errno = -count;
	return -1;
}

static ssize_t run(bool write, CUfileHandle_t handle, const void *base, size_t size, off_t file_offset, off_t buffer_offset)
{
	return count_or_errno(transfer_run(&(struct transfer){
		.write = write, .handle = handle, .base = base, .size = size,
		.file_offset = file_offset, .buffer_offset = buffer_offset,
	}));
}

ssize_t cuFileRead(CUfileHandle_t handle, void *base, size_t size, off_t file_offset, off_t buffer_offset)
{
	return run(false, handle, base, size, file_offset, buffer_offset);
}

ssize_t cuFileWrite(CUfileHandle_t handle, const void *base, size_t size, off_t file_offset, off_t buffer_offset)
{
	return run(true, handle, base, size, file_offset, buffer_offset);
}
