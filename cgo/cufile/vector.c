// SPDX-License-Identifier: Apache-2.0
/* Vectored reads and writes. Each vector is a request of one batch, in which neighbours merge. */
#include "internal.h"

#define COLLECTED_AT_ONCE 16

struct vectors {
	size_t count;
	struct transfer *transfers;
	struct peerlane_request *requests;
	ssize_t *moved; /* each one's count or negated error */
};

/* It is kept between calls, because a batch's queues are slow to make. */
static peerlane_batch spare;

void vectors_forget(void)
{
	spare = 0;
}

static int take_batch(peerlane_manager manager, peerlane_batch *batch)
{
	driver_lock();
	*batch = spare;
	spare = 0;
	driver_unlock();
	return *batch ? PEERLANE_OK : peerlane_batch_create(manager, NULL, batch);
}

static void give_batch(peerlane_manager manager, peerlane_batch batch)
{
	bool kept;

	driver_lock();
	if ((kept = !spare && driver_still_has(manager)))
		spare = batch;
	driver_unlock();
	if (!kept)
		peerlane_batch_close(batch);
}

/* Returns an error if any vector is wrong. Otherwise it sets *wanted to the number of requests. */
static int prepare(struct vectors *v, struct transfer like, const CUfileIOVec_t *vectors, size_t *wanted)
{
	for (size_t i = 0; i < v->count; i++) {
		struct transfer *t = &v->transfers[i];
		int error;

		if (!vectors[i].len)
			continue;
		*t = like;
		t->base = vectors[i].base;
		t->size = vectors[i].len;
		if ((error = transfer_begin(t)))
			return error;
		if (__builtin_add_overflow(like.file_offset, t->size, &like.file_offset))
			return CU_FILE_INVALID_VALUE;
		if (t->request.length) {
			t->request.tag = i;
			v->requests[(*wanted)++] = t->request;
		}
	}
	return 0;
}

static int collect(struct vectors *v, peerlane_batch batch)
{
	struct peerlane_result results[COLLECTED_AT_ONCE];
	size_t got;
	int status;

	do {
		status = peerlane_batch_wait(batch, results, COLLECTED_AT_ONCE, &got, PEERLANE_FOREVER);
		for (size_t i = 0; i < got; i++) {
			struct transfer *t = &v->transfers[results[i].tag];
			ssize_t *moved = &v->moved[results[i].tag];

			transfer_retry(t, &results[i]);
			*moved = transfer_end(t, &results[i]);
		}
	} while (got || status == PEERLANE_ERR_INTERRUPTED);
	return status;
}

static int move(struct vectors *v, size_t wanted)
{
	peerlane_manager manager = v->transfers[v->requests[0].tag].manager;
	peerlane_batch batch;
	int status = take_batch(manager, &batch);

	if (!status) {
		status = peerlane_batch_submit(batch, v->requests, wanted) ?: collect(v, batch);
		give_batch(manager, batch);
	}
	return status ? report_status("a vectored transfer", status) : 0;
}

static ssize_t total(const struct vectors *v)
{
	ssize_t sum = 0;

	for (size_t i = 0; i < v->count; i++) {
		if (v->moved[i] < 0)
			return v->moved[i];
		sum += v->moved[i];
		if ((size_t)v->moved[i] < v->transfers[i].size)
			break;
	}
	return sum;
}

static ssize_t run(bool write, CUfileHandle_t handle, const CUfileIOVec_t *vectors, size_t count, off_t file_offset, unsigned flags)
{
	/* With a base, so that it can be checked by itself. */
	struct transfer like = { .write = write, .handle = handle, .base = &like, .file_offset = file_offset };
	struct vectors v = { .count = count };
	size_t wanted = 0;
	ssize_t sum;
	int error;

	if (flags || (count && !vectors) || count > PEERLANE_MAX_REQUESTS) {
		report_failure("a vectored transfer needs flags of 0, and an array of at most %d vectors", PEERLANE_MAX_REQUESTS);
		return -CU_FILE_INVALID_VALUE;
	}
	if ((error = transfer_begin(&like)) || !count)
		return -error;
	v.transfers = calloc(count, sizeof(*v.transfers));
	v.requests = calloc(count, sizeof(*v.requests));
	v.moved = calloc(count, sizeof(*v.moved));
	error = v.transfers && v.requests && v.moved ? prepare(&v, like, vectors, &wanted) : CU_FILE_NOMEM_ERROR;
	if (!error && wanted)
		error = move(&v, wanted);
	sum = error ? -error : total(&v);
	for (size_t i = 0; v.transfers && i < count; i++)
		transfer_release(&v.transfers[i]);
	free(v.transfers);
	free(v.requests);
	free(v.moved);
	return sum;
}

ssize_t cuFileReadv(CUfileHandle_t handle, const CUfileIOVec_t *vectors, size_t count, off_t file_offset, unsigned flags)
{
	return count_or_errno(run(false, handle, vectors, count, file_offset, flags));
}

ssize_t cuFileWritev(CUfileHandle_t handle, const CUfileIOVec_t *vectors, size_t count, off_t file_offset, unsigned flags)
{
	return count_or_errno(run(true, handle, vectors, count, file_offset, flags));
}
