// SPDX-License-Identifier: Apache-2.0
/* Batches. An entry holds a slot from its submission until its event is collected, or a cancel has forgotten it. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "internal.h"

#define MAX_ENTRIES PEERLANE_MAX_DEPTH
#define COLLECTED_AT_ONCE 16

struct slot {
	struct transfer transfer;
	void *cookie;
	unsigned epoch;
	int refusal; /* the error that kept it from starting */
	struct slot *next_free;
};

struct batch {
	uintptr_t handle; /* libpeerlane's, and the caller's */
	atomic_int references;
	/* Entries with nothing to move pass through the queue with this, so that they wake a waiting thread. */
	peerlane_buffer nothing;

	pthread_mutex_t submitting; /* guards requests */
	struct peerlane_request *requests;

	atomic_uint epoch; /* rises with each cancel; entries of an earlier one give no event */

	pthread_mutex_t pool; /* guards the rest of this paragraph, briefly */
	pthread_cond_t emptied;
	struct slot *free_slots;
	unsigned taken;
	struct round {
		int64_t started;
		uint64_t bytes[2];
		bool failed;
	} round; /* for the statistics: what has happened since it was last empty */

	unsigned capacity;
	struct slot slots[];
};

static void *batches;

static void put(void *batch)
{
	struct batch *b = batch;

	if (--b->references)
		return;
	free(b->requests);
	free(b);
}

static struct batch *get(CUfileBatchHandle_t handle)
{
	struct batch *b;

	driver_lock();
	if ((b = table_find(&batches, (uintptr_t)handle)))
		b->references++;
	driver_unlock();
	return b;
}

void batches_forget(void)
{
	table_clear(&batches, put);
}

static struct slot *take_slot(struct batch *b)
{
	struct slot *slot;

	pthread_mutex_lock(&b->pool);
	if ((slot = b->free_slots)) {
		b->free_slots = slot->next_free;
		if (!b->taken++)
			b->round = (struct round){ .started = statistics_clock() };
	}
	pthread_mutex_unlock(&b->pool);
	return slot;
}

/* event is NULL if the entry gives none. */
static void give_slot(struct batch *b, struct slot *slot, const CUfileIOEvents_t *event)
{
	pthread_mutex_lock(&b->pool);
	if (event && event->status == CUFILE_COMPLETE)
		b->round.bytes[slot->transfer.write] += event->ret;
	else if (event)
		b->round.failed = true;
	slot->next_free = b->free_slots;
	b->free_slots = slot;
	if (!--b->taken && event)
		statistics_completion(b->round.started, b->round.bytes, !b->round.failed);
	if (!b->taken)
		pthread_cond_broadcast(&b->emptied);
	pthread_mutex_unlock(&b->pool);
}

static void dispose(struct batch *b)
{
	peerlane_batch_close(b->handle);
	peerlane_buffer_close(b->nothing);
	put(b);
}

static int start(struct batch *b, CUfileBatchHandle_t *handle)
{
	static char byte;
	peerlane_manager manager;
	peerlane_batch queue;
	int status, code = driver_manager(&manager);

	if (code)
		return code;
	if ((status = peerlane_buffer_wrap(manager, &byte, 1, &b->nothing) ?: peerlane_batch_create(manager, NULL, &queue)))
		return report_status("cuFileBatchIOSetUp", status);
	b->handle = queue;
	driver_lock();
	if (!driver_still_has(manager))
		code = CU_FILE_DRIVER_NOT_INITIALIZED;
	else if (!table_add(&batches, b))
		code = CU_FILE_NOMEM_ERROR;
	else
		*handle = (CUfileBatchHandle_t)queue;
	driver_unlock();
	return code;
}

CUfileError_t cuFileBatchIOSetUp(CUfileBatchHandle_t *handle, unsigned capacity)
{
	struct batch *b;
	int code;

	if (!handle || !capacity || capacity > MAX_ENTRIES) {
		report_failure("cuFileBatchIOSetUp: it needs room for a handle, and 1 to %d entries, not %u", MAX_ENTRIES, capacity);
		return ANSWER(CU_FILE_INVALID_VALUE);
	}
	if (!(b = calloc(1, sizeof(*b) + capacity * sizeof(*b->slots))))
		return ANSWER(CU_FILE_NOMEM_ERROR);
	b->references = 1;
	b->capacity = capacity;
	pthread_mutex_init(&b->submitting, NULL);
	pthread_mutex_init(&b->pool, NULL);
	pthread_cond_init(&b->emptied, NULL);
	for (b->taken = capacity; b->taken;)
		give_slot(b, &b->slots[b->taken - 1], NULL);
	b->requests = calloc(capacity, sizeof(*b->requests));
	if ((code = b->requests ? start(b, handle) : CU_FILE_NOMEM_ERROR))
		dispose(b);
	COUNT(batch_setup_ops, !code);
	return ANSWER(code);
}

/* Returns why the whole submission must be refused, or NULL. */
static const char *fault_in(const struct batch *b, unsigned count, const CUfileIOParams_t *entries)
{
	if (!b)
		return "the batch does not exist in this process";
	if (!entries || !count || count > b->capacity)
		return "there are no entries, or more than the batch was set up for";
	for (unsigned i = 0; i < count; i++) {
		if (entries[i].mode != CUFILE_BATCH || (unsigned)entries[i].opcode > CUFILE_WRITE)
			return "an entry has an unknown mode or opcode";
		if (handle_flags(entries[i].fh) < 0)
			return "an entry's handle is not registered";
	}
	return NULL;
}

static void prepare(struct batch *b, const CUfileIOParams_t *entry, struct peerlane_request *request)
{
	uint64_t index = request->tag;
	struct slot *slot = &b->slots[index];

	slot->cookie = entry->cookie;
	slot->epoch = b->epoch;
	slot->transfer = (struct transfer){
		.write = entry->opcode == CUFILE_WRITE,
		.batched = true,
		.handle = entry->fh,
		.base = entry->u.batch.devPtr_base,
		.size = entry->u.batch.size,
		.file_offset = entry->u.batch.file_offset,
		.buffer_offset = entry->u.batch.devPtr_offset,
	};
	slot->refusal = transfer_begin(&slot->transfer);
	*request = slot->transfer.request;
	if (slot->refusal || !request->length)
		*request = (struct peerlane_request){ .op = request->op, .file = request->file, .buffer = b->nothing };
	request->tag = index;
}

static int submit(struct batch *b, unsigned count, const CUfileIOParams_t *entries)
{
	unsigned taken = 0;
	struct slot *slot;
	int status;

	while (taken < count && (slot = take_slot(b)))
		b->requests[taken++].tag = slot - b->slots;
	if (taken == count) {
		for (unsigned i = 0; i < count; i++)
			prepare(b, &entries[i], &b->requests[i]);
		if (!(status = peerlane_batch_submit(b->handle, b->requests, count)))
			return CU_FILE_SUCCESS;
		report_status("cuFileBatchIOSubmit", status);
	} else {
		report_failure("cuFileBatchIOSubmit: the batch is full; collect its events first");
	}
	for (unsigned i = 0; i < taken; i++) {
		slot = &b->slots[b->requests[i].tag];
		transfer_release(&slot->transfer);
		give_slot(b, slot, NULL);
	}
	return taken == count ? CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR : CU_FILE_BATCH_FULL;
}

CUfileError_t cuFileBatchIOSubmit(CUfileBatchHandle_t handle, unsigned count, CUfileIOParams_t *entries, unsigned flags)
{
	int64_t started = statistics_clock();
	struct batch *b = get(handle);
	const char *fault = fault_in(b, count, entries);
	int code = CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR;

	(void)flags; /* cuFile defines none */
	if (fault) {
		report_failure("cuFileBatchIOSubmit: %s", fault);
	} else {
		pthread_mutex_lock(&b->submitting);
		code = submit(b, count, entries);
		pthread_mutex_unlock(&b->submitting);
	}
	if (b)
		put(b);
	statistics_submission(started, !code);
	return ANSWER(code);
}

/* Returns whether the entry gives an event. */
static bool conclude(struct batch *b, struct peerlane_result *result, CUfileIOEvents_t *out)
{
	struct slot *slot = &b->slots[result->tag];
	struct transfer *t = &slot->transfer;
	CUfileIOEvents_t event = { .cookie = slot->cookie, .status = CUFILE_FAILED, .ret = -(ssize_t)slot->refusal };
	bool wanted = slot->epoch == b->epoch && result->status != PEERLANE_ERR_CANCELLED;

	if (!slot->refusal) {
		if (wanted && t->request.length)
			transfer_retry(t, result);
		event.ret = transfer_end(t, result);
		if (result->status >= 0)
			event.status = CUFILE_COMPLETE;
	}
	give_slot(b, slot, wanted ? &event : NULL);
	if (wanted)
		*out = event;
	return wanted;
}

/* Collects up to most events, waiting until the deadline for least of them or for all that are outstanding. */
static int collect(struct batch *b, unsigned least, unsigned most, int64_t deadline, CUfileIOEvents_t *events, unsigned *count)
{
	struct peerlane_result results[COLLECTED_AT_ONCE];

	while (*count < most) {
		int64_t patience = *count < least ? deadline - now() : 0;
		size_t got, room = most - *count < COLLECTED_AT_ONCE ? most - *count : COLLECTED_AT_ONCE;
		int status = patience > 0 ? peerlane_batch_wait(b->handle, results, room, &got, patience) :
					    peerlane_batch_poll(b->handle, results, room, &got);

		if (status == PEERLANE_ERR_INTERRUPTED || status == PEERLANE_ERR_TIMEOUT)
			continue;
		if (status || !got)
			return status;
		for (size_t i = 0; i < got; i++)
			*count += conclude(b, &results[i], &events[*count]);
	}
	return PEERLANE_OK;
}

CUfileError_t cuFileBatchIOGetStatus(CUfileBatchHandle_t handle, unsigned least, unsigned *count,
				     CUfileIOEvents_t *events, struct timespec *timeout)
{
	int64_t deadline = INT64_MAX;
	struct batch *b;
	unsigned most;
	int status;

	if (!count)
		return ANSWER(CU_FILE_INVALID_VALUE);
	/* NIXL adds up the count even after a failure. */
	most = *count;
	*count = 0;
	if (!events || least > most || (timeout && (timeout->tv_sec < 0 || timeout->tv_nsec < 0)))
		return ANSWER(CU_FILE_INVALID_VALUE);
	if (!(b = get(handle)))
		return ANSWER(CU_FILE_INTERNAL_BATCH_GETSTATUS_ERROR);
	if (timeout && timeout->tv_sec < INT32_MAX && timeout->tv_nsec < INT64_MAX / 2)
		deadline = now() + timeout->tv_sec * SECOND + timeout->tv_nsec;
	status = collect(b, least, most, deadline, events, count);
	put(b);
	if (!status)
		return ANSWER(CU_FILE_SUCCESS);
	report_status("cuFileBatchIOGetStatus", status);
	return ANSWER(CU_FILE_INTERNAL_BATCH_GETSTATUS_ERROR);
}

/* Stops every entry, and returns when all slots are free. No submission can run meanwhile. */
static int forget_entries(struct batch *b)
{
	struct peerlane_result result;
	int status, cancel_state;
	size_t got;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&b->submitting);
	b->epoch++;
	peerlane_batch_cancel(b->handle);
	/* They still have memory to release and failures to log. */
	do {
		status = peerlane_batch_wait(b->handle, &result, 1, &got, PEERLANE_FOREVER);
		if (got)
			conclude(b, &result, NULL);
	} while (got || status == PEERLANE_ERR_INTERRUPTED);
	/* Another thread may have collected some, and be trying one again. */
	pthread_mutex_lock(&b->pool);
	while (!status && b->taken)
		pthread_cond_wait(&b->emptied, &b->pool);
	pthread_mutex_unlock(&b->pool);
	pthread_mutex_unlock(&b->submitting);
	pthread_setcancelstate(cancel_state, NULL);
	return status;
}

CUfileError_t cuFileBatchIOCancel(CUfileBatchHandle_t handle)
{
	struct batch *b = get(handle);
	bool ok = b && !forget_entries(b);

	if (b)
		put(b);
	COUNT(batch_cancel_ops, ok);
	return ANSWER(ok ? CU_FILE_SUCCESS : CU_FILE_INTERNAL_BATCH_CANCEL_ERROR);
}

void cuFileBatchIODestroy(CUfileBatchHandle_t handle)
{
	struct batch *b;

	driver_lock();
	if ((b = table_find(&batches, (uintptr_t)handle)))
		table_remove(&batches, b);
	driver_unlock();
	COUNT(batch_destroy_ops, b);
	if (b) {
		forget_entries(b);
		dispose(b);
	}
}
