// SPDX-License-Identifier: Apache-2.0
/* Submitting, and waiting for results and jobs. It is done here, where the host's handlers can run. */
#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "loader.h"

#define SECOND 1000000000
/* Even for ever has a deadline: without one, SA_RESTART would hide a signal. */
#define NEVER INT64_MAX
/* The longest that a ring is polled with signals held back. Each break costs two system calls. */
#define SLICE (SECOND / 20)

_Alignas(64) struct pl_bell pl_bells[PL_BELLS];

static int64_t now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return (int64_t)t.tv_sec * SECOND + t.tv_nsec;
}

static int64_t deadline_after(int64_t nanoseconds)
{
	return nanoseconds < 0 || nanoseconds > NEVER / 2 ? NEVER : now() + nanoseconds;
}

/* Returns an errno, or 0 if the bell has rung since it showed rings. */
static int sleep_on(struct pl_bell *bell, uint32_t rings, int64_t deadline)
{
	struct timespec until = { deadline / SECOND, deadline % SECOND };
	long failed;

	__atomic_add_fetch(&bell->sleepers, 1, __ATOMIC_SEQ_CST);
	failed = syscall(SYS_futex, &bell->rings, FUTEX_WAIT_BITSET_PRIVATE, rings, &until, NULL, FUTEX_BITSET_MATCH_ANY);
	__atomic_sub_fetch(&bell->sleepers, 1, __ATOMIC_SEQ_CST);
	return failed && errno != EAGAIN ? errno : 0;
}

int pl_submit(enum pl_op op, uint64_t handle, const void *requests, size_t count)
{
	if (count > PEERLANE_MAX_REQUESTS)
		return pl_fail(PEERLANE_ERR_INVALID, "%zu requests in one call; the limit is %d", count, PEERLANE_MAX_REQUESTS);
	return pl_call(CALL(.op = op, .handle = handle, .in = (uintptr_t)requests, .count = count));
}

static int collect(enum pl_op op, uint64_t handle, struct peerlane_result *results, size_t capacity,
		   size_t *count, bool *outstanding)
{
	struct pl_call call = { .op = op, .handle = handle, .out = (uintptr_t)results, .count = capacity };
	int status;

	if (count)
		*count = 0;
	if (!count || !results || !capacity)
		return pl_fail(PEERLANE_ERR_INVALID, "collecting needs a count, and room for at least one result");
	if (!(status = pl_call(&call)))
		*count = call.count;
	*outstanding = call.number > 0;
	return status;
}

int pl_poll(enum pl_op op, uint64_t handle, struct peerlane_result *results, size_t capacity, size_t *count)
{
	bool outstanding;

	return collect(op, handle, results, capacity, count, &outstanding);
}

int pl_wait(enum pl_op op, uint64_t handle, struct peerlane_result *results, size_t capacity,
	    size_t *count, int64_t timeout_ns)
{
	struct pl_bell *bell = &pl_bells[handle % PL_BELLS];
	int64_t deadline = deadline_after(timeout_ns);
	bool last_look = timeout_ns == 0;

	for (;;) {
		uint32_t rings = __atomic_load_n(&bell->rings, __ATOMIC_SEQ_CST);
		bool outstanding = false;
		int status = collect(op, handle, results, capacity, count, &outstanding);

		if (status || *count || !outstanding)
			return status;
		if (last_look)
			return pl_fail(PEERLANE_ERR_TIMEOUT, "no request completed in time");
		status = sleep_on(bell, rings, deadline);
		if (status == EINTR)
			return pl_fail(PEERLANE_ERR_INTERRUPTED, "a signal interrupted the wait");
		last_look = status != 0;
	}
}

int pl_descriptor(enum pl_op op, uint64_t handle, int *fd)
{
	struct pl_call call = { .op = op, .handle = handle };
	int status = pl_call(&call);

	*fd = status ? -1 : call.number;
	return status;
}

static int stopped(int why)
{
	return pl_fail(why, why == PEERLANE_ERR_TIMEOUT     ? "the peer did not do its part in time" :
			    why == PEERLANE_ERR_INTERRUPTED ? "a signal interrupted the wait" :
							      "the progress function cancelled the range");
}

int pl_await(struct pl_call *call, const struct pl_patience *patience)
{
	const uint64_t job = call->handle;
	struct pl_bell *bell = &pl_bells[job % PL_BELLS];
	int64_t deadline = deadline_after(patience->timeout_ns);
	int why = PEERLANE_OK; /* the job is being cancelled */

	for (;;) {
		uint32_t rings = __atomic_load_n(&bell->rings, __ATOMIC_SEQ_CST);
		int64_t until = why ? NEVER : deadline;
		int status;

		call->op = PL_JOB_COLLECT, call->handle = job, call->number = why != PEERLANE_OK;
		status = pl_call(call);
		/* A job that ended well before the cancellation reached it keeps its success. */
		if (status || !call->number)
			return why && status == PEERLANE_ERR_CANCELLED ? stopped(why) : status;
		if (!why && patience->progress) {
			/* A handler that runs just before the sleep does not end it. */
			int64_t soon = now() + SECOND / 10;

			if (patience->progress(patience->context, call->count)) {
				why = PEERLANE_ERR_CANCELLED;
				continue;
			}
			until = soon < until ? soon : until;
		}
		if (sleep_on(bell, rings, until) == EINTR && patience->interruptible)
			why = why ?: PEERLANE_ERR_INTERRUPTED;
		else if (now() >= deadline)
			why = why ?: PEERLANE_ERR_TIMEOUT;
	}
}

static int64_t least(int64_t a, int64_t b)
{
	return a < b ? a : b;
}

/* Lets in the signals that are being held back, and reports whether a handler ran. */
static bool handler_ran(const struct pl_held *held)
{
	return syscall(SYS_ppoll, NULL, 0, &(struct timespec){ 0 }, &held->mask, sizeof(held->mask)) && errno == EINTR;
}

int pl_spin(struct pl_call *call, int64_t timeout_ns)
{
	const int64_t start = now(), deadline = deadline_after(timeout_ns);
	/* Held between the calls too, or a handler could run unnoticed. */
	const struct pl_held held = pl_hold();
	int64_t time = start, sleep_at = NEVER;
	int status;

	do {
		call->number = least(least(deadline, sleep_at) - time, SLICE);
		if ((status = pl_call(call)) || call->count)
			break;
		time = now();
		sleep_at = call->number < 0 ? NEVER : start + least(call->number, NEVER / 2);
		if (handler_ran(&held))
			status = stopped(PEERLANE_ERR_INTERRUPTED);
		else if (time >= deadline || !timeout_ns)
			status = stopped(PEERLANE_ERR_TIMEOUT);
	} while (!status && time < sleep_at);
	if (status || call->count) {
		pl_release(&held);
		return status;
	}
	call->number = PL_RING_SLEEP;
	status = pl_call(call);
	pl_release(&held);
	return status ?: pl_await(call, &(struct pl_patience){ .timeout_ns = deadline - time, .interruptible = true });
}
