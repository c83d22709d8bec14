/* SPDX-License-Identifier: Apache-2.0 */
#ifndef PEERLANE_LOADER_H
#define PEERLANE_LOADER_H

#include <stdbool.h>

#include "../call.h"

#define CALL(...) (&(struct pl_call){ __VA_ARGS__ })

/* error.c */

extern _Thread_local char pl_error[PL_ERROR_SIZE];

/* Records this thread's error, sets errno and returns status. */
int pl_fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define REQUIRE(pointer) \
	do { \
		if (!(pointer)) \
			return pl_fail(PEERLANE_ERR_INVALID, "%s: %s is NULL", __func__, #pointer); \
	} while (0)

bool pl_all_zero(const void *bytes, size_t size);
#define RESERVED_IS_ZERO(s) pl_all_zero((s)->reserved, sizeof((s)->reserved))

/* core.c */

/* Guards the list of managers and the loading of the core. fork() waits for it. */
void pl_lock(void);
void pl_unlock(void);

/* Holds signals and cancellation back from this thread, until pl_release(). */
struct pl_held {
	uint64_t mask;
	int cancel_state;
	bool mask_changed;
};
struct pl_held pl_hold(void);
void pl_release(const struct pl_held *held);

/*
 * Loads the core if need be, and makes a call. It needs the lock, and signals
 * held, because the core's threads inherit the mask that it is loaded under.
 */
int pl_load_and_call(struct pl_call *call);

/* Makes a call on a handle that only the core can have made. */
int pl_call(struct pl_call *call);

/* fault.c */

/* These go round the loading of the core, which installs Go's handlers. */
void pl_faults_before_go(void);
void pl_faults_after_go(bool started);

/* manager.c */

/* Makes a call on a manager, which it first starts in the core if need be. */
int pl_manager_call(struct pl_call *call);

/* The same, for a call that makes a handle. *made is 0 after a failure. */
int pl_make(struct pl_call *call, uint64_t *made);

/* transfer.c */

/* These fill in what the core does not. result may be NULL. The second returns status. */
void pl_begin_result(struct peerlane_result *result);
int pl_end_result(struct peerlane_result *result, uint64_t tag, int status);

/* wait.c */

extern struct pl_bell pl_bells[PL_BELLS];

/* What batches and connections have in common. op says which the handle must be. */
int pl_submit(enum pl_op op, uint64_t handle, const void *requests, size_t count);
int pl_poll(enum pl_op op, uint64_t handle, struct peerlane_result *results, size_t capacity, size_t *count);
int pl_wait(enum pl_op op, uint64_t handle, struct peerlane_result *results, size_t capacity,
	    size_t *count, int64_t timeout_ns);
int pl_descriptor(enum pl_op op, uint64_t handle, int *fd);

/* What cancels a job. */
struct pl_patience {
	int64_t timeout_ns;
	bool interruptible;
	int (*progress)(void *context, uint64_t bytes);
	void *context;
};

/* Waits for the job that call has started, and collects it with the same call. */
int pl_await(struct pl_call *call, const struct pl_patience *patience);

/* Repeats one of a ring's polling calls until it finds something, and after the ring's spin sleeps for it. */
int pl_spin(struct pl_call *call, int64_t timeout_ns);

#endif
